"""What the leader watches during an attempt: hangs, stragglers, corruption and slowdowns.

When no step has been reported for a second, `HangMonitor` sends `CollectDiagnostics` until a rank moves, and has
`HangDetector` judge each answer. `NeedsDump` makes the next request ask for dumps and stacks too. A `Stall` is a
warning. A `Hang` becomes the attempt's `Fault`, and is handled as a crash from there on.
"""
