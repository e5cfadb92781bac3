"""Find the cause of a failure in logs: the workers', the launcher's and the kernel's.

`job_files` reads the files, and `file_scan` turns their lines into `mentions` of errors. For that, `prefixes` says who
wrote a line, `tracebacks` follows exceptions, `deaths` knows how a death is reported, and `progress` records how the
job went on. `printed_data` sets aside what the job only quotes, and `nodes` finds the nodes that a message names.
`candidates` then drops the errors that the job survived, `diagnosis` weighs the rest, and `advice` says what to do.
"""
