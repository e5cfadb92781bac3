"""Find the cause of a failure in logs: the workers', the launcher's and the kernel's.

`job_files` reads the files, and `file_scan` turns their lines into `mentions` of errors. For that, `prefixes` says who
wrote a line, `nodes` whom it names, and `printed_data` whether the job only quotes it. `tracebacks` follows exceptions,
`deaths` knows how a death is reported, `progress` records how the job went on, and `launches` where another began.
`candidates` then drops the errors that the job survived, `diagnosis` weighs the rest, and `advice` says what to do.
"""
