"""Where a run's time went: events -> books -> summary.

`events` is the stored format and `files` reads and appends it. `books` folds events, one at a time, into
seconds by category, and `summary` is the report. The report and the live metrics both come from that fold,
so they cannot disagree. The books lean on smaller folds: `work` (tokens and FLOPs), `incidents`, `nodes`,
`cost` and `history`. `advice` reads the summary.
"""
