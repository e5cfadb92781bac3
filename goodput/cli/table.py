"""Rows of text in columns."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """`align` has `<` or `>` for each column. The first row is the heading, and the rest are indented under it."""
    rows = [rows[0], *([f"  {first}", *rest] for first, *rest in rows[1:])]
    widths = [max(len(row[column]) for row in rows) for column in range(len(align))]
    return [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)).rstrip()
        for row in rows
    ]
