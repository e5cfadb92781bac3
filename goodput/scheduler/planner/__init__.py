"""Simulate a planned run under the real recovery policy, beside checkpoint-and-requeue.

`inputs` settles each figure and where it came from. `faults` draws what goes wrong, or `trace` reads it.
`simulation` takes one job through one such history, and `plan` searches the intervals and spares.
"""
