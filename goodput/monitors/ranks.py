"""Sets of ranks, as people read them."""

from collections.abc import Iterable
from itertools import groupby

_SHOWN_RANGES = 12


def format_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-6,8`. A scattered set is cut short, so that it fits a line."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_SHOWN_RANGES])
    if more := sum(map(len, runs[_SHOWN_RANGES:])):
        text += f" and {more:,} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
