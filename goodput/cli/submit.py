"""`goodput submit`."""

import argparse
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from goodput import settings
from goodput.errors import UsageError
from goodput.scheduler import exclude, sbatch, slurm

_OTHER_FLAGS = """\
Flags of `goodput run` and of torchrun go to the agents. Every other flag goes to sbatch, as in
--partition gpu --account lab --time 4:00:00 --gpus-per-node 8. Flags of one letter are sbatch's, except -m."""
# By name, whether each takes a value.
_OWN = dict.fromkeys(["nodes", "nnodes", "spares", "exclude-file"], True)
_OWN |= dict.fromkeys(["dry-run", "drain-bad-nodes", "help"], False)


@dataclass
class _Words:
    """The command line, sorted by who reads it."""

    own: list[str] = field(default_factory=list)
    run: dict[str, str | None] = field(default_factory=dict)
    sbatch: dict[str, str | None] = field(default_factory=dict)
    script: list[str] = field(default_factory=list)


def main(argv: list[str]) -> int:
    parser = _parser()
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv[:1])
    words = _sort(argv)
    args = parser.parse_args(words.own)
    if not (size := re.fullmatch(r"(?:([1-9]\d*):)?([1-9]\d*)", args.nnodes)) or int(size[1] or 0) > int(size[2]):
        raise UsageError(f"--nodes is {args.nnodes!r}: expected N or MIN:MAX")
    if args.spares < 0:
        raise UsageError(f"--spares is {args.spares}: expected 0 or more")
    _check(words)
    if listed := [name for path in args.exclude_file for name in exclude.read(path)]:
        words.sbatch["exclude"] = exclude.merge(words.sbatch.get("exclude"), listed)

    flags = [f"--{name}" if value is None else f"--{name}={value}" for name, value in words.run.items()]
    text = sbatch.script(
        int(size[2]) + args.spares,
        {"job-name": Path(words.script[0]).stem} | words.sbatch,
        [sys.executable, "-m", "goodput", "run", f"--nnodes={args.nnodes}", *flags, *words.script],
        {slurm.DRAIN_VARIABLE: "1"} if args.drain_bad_nodes else {},
    )
    if args.dry_run:
        sys.stdout.buffer.write(os.fsencode(text))
        return 0
    job = slurm.submit(text)
    run_dir = words.run.get("run-dir") or os.environ.get("GOODPUT_RUN_DIR") or f"goodput-runs/slurm-{job}"
    print(f"Submitted batch job {job}; follow it with: goodput status {run_dir} --watch")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput submit",
        usage="goodput submit [flags] SCRIPT [args]",
        description="Write a Slurm batch script for a job and its spares, and submit it.",
        epilog=_OTHER_FLAGS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--nnodes", "--nodes", "-N", metavar="N|MIN:MAX", default="1", help="nodes that work")
    parser.add_argument("--spares", metavar="N", type=int, default=0, help="further nodes that wait as hot spares")
    parser.add_argument(
        "--exclude-file",
        metavar="FILE",
        type=Path,
        action="append",
        default=[],
        help="keep off the nodes in FILE, such as `goodput fleet` writes, as well as those of --exclude",
    )
    parser.add_argument("--drain-bad-nodes", action="store_true", help="drain a node with a hardware fault in Slurm")
    parser.add_argument("--dry-run", action="store_true", help="print the script instead of submitting it")
    return parser


def _sort(argv: list[str]) -> _Words:
    from torch.distributed.run import get_args_parser  # takes seconds, which --help should not

    # By name, whether each takes a value.
    runs = {flag[2:]: action.nargs != 0 for action in get_args_parser()._actions for flag in action.option_strings}
    runs |= {settings.flag_of(name)[2:]: True for name in (*settings.FIELDS, "config")}
    words, rest = _Words(), list(argv)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, value = _name_and_value(word)
        if value is None and (runs | _OWN).get(name, name not in sbatch.SWITCHES):
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"{word} needs a value")
            value = rest.pop(0)
        if name in _OWN:
            words.own.append(f"--{name}" if value is None else f"--{name}={value}")
        else:
            (words.run if name in runs else words.sbatch)[name] = value
    words.script = rest
    return words


def _name_and_value(word: str) -> tuple[str, str | None]:
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name.replace("_", "-"), value if equals else None
    if (long := (sbatch.SHORT | {"m": "module", "h": "help"}).get(word[1:2])) is None:
        raise UsageError(f"unknown flag {word[:2]}; use its long name")
    return long, word[2:] or None


def _check(words: _Words) -> None:
    """Find now what would otherwise be found after hours in the queue."""
    if not words.script:
        raise UsageError("no script was given; the usage is: goodput submit [flags] SCRIPT [args]")
    is_file = not words.run.keys() & {"module", "no-python"}
    if is_file and not Path(words.sbatch.get("chdir") or "", words.script[0]).exists():
        raise UsageError(f"cannot run {words.script[0]}: there is no such file")
    if same := sorted(words.run.keys() & {"standalone", "node-rank", "node-name"}):
        raise UsageError(f"--{same[0]} would be the same on every node; under Slurm, leave it out")
    settings.resolve({n.replace("-", "_"): settings.Given(text or "", f"--{n}") for n, text in words.run.items()})
