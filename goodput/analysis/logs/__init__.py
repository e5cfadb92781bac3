"""Find the cause of a failure in logs: the workers', the launcher's and the kernel's.

`job_files` reads the files, and `file_scan` turns their lines into `mentions` of errors. For that, `prefixes` says who
wrote a line, `nodes` whom it names, and `printed_data` whether the job only quotes it. `tracebacks` follows exceptions,
`deaths` knows how a death is reported, `progress` records how the job went on, and `launches` where another began.
`candidates` then drops the errors that the job survived, `diagnosis` weighs the rest, and `advice` says what to do.

Progress is a line with a step, an iteration, an epoch or a loss, or a bar that advances. It is sustained once three new
steps show in timed lines, in a bar, or in more than 16 KiB of plain lines. Less may be stdout that was flushed as the
process died, or a rank that was a step behind. The job has survived:

- a warning or a retry, unless it points at a node's hardware and nothing follows it
- an exception in `__del__`, a finalizer or `logging`
- another printed error or caught exception, if progress follows, or the job has trained on after it before
- an exception that did not reach the top of its program, if the log goes on for over 300 lines and reports no death
- a traceback from the top of a program, a GPU fault, an OOM kill or a watchdog's timeout, if sustained progress
  follows; under torch's `[rankN]:`, that must be from the same rank or up to the end of training

A death that a launcher reports is never survived. If nothing else explains it, an exception that looked survived counts
again. A new attempt starts where torchrun says that it restarts, where sustained progress follows a reported death, or
where another launch begins after a failure.
"""
