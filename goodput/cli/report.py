"""`goodput report`."""

import argparse
from pathlib import Path

from goodput.cli.output import add_format_flag, as_json
from goodput.dashboards.text import render
from goodput.errors import UsageError
from goodput.rundir import RunDir


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="goodput report", description="Show where the time of a live or finished run went."
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    add_format_flag(parser)
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="write to FILE instead of stdout")
    args = parser.parse_args(argv)

    summary = RunDir(args.run_dir).books_for_report().summary()
    text = as_json(summary) if args.format == "json" else render(summary)
    if args.output is None:
        print(text)
        return 0
    try:
        args.output.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {args.output} ({error.strerror})") from error
    return 0
