"""`goodput drill`."""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from goodput.cli.arguments import path_argument
from goodput.cli.output import add_format_flag, as_json
from goodput.config.flags import format_flags, leading_flags, takes_a_value
from goodput.drill.drill import FAULTS, FEWEST_STEPS, IN_PLACE_FAULTS, Drill, DrillPlan
from goodput.drill.verdict import Outcome
from goodput.errors import EXIT_FAILED, UsageError
from goodput.monitors.gpu.readings import visible_names
from goodput.monitors.hangs.timeouts import REPORT_AFTER, ROLES_FACTOR
from goodput.utils.console import printable, say

_OWN = dict.fromkeys(["steps", "faults", "spares", "scratch-dir", "format"], True) | {"help": False}
# All nodes run on this machine, so where the real job's are does not matter.
_PLACES = {"standalone", "node-rank", "master-addr", "master-port", "rdzv-backend", "rdzv-endpoint", "rdzv-id"}
_MOST_NODES = 16


def main(argv: list[str]) -> int:
    parser = _parser()
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv[:1])
    valued = takes_a_value() | _OWN
    short = {"m": "module", "r": "redirects", "t": "tee", "h": "help"}
    flags, script = leading_flags(argv, short, lambda name: valued.get(name, False))
    args = parser.parse_args(format_flags(flag for flag in flags if flag[0] in _OWN))
    plan = _plan(args, format_flags(flag for flag in flags if flag[0] not in _OWN.keys() | _PLACES), script)
    try:
        args.scratch_dir.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix="drill-", dir=args.scratch_dir)).absolute()
    except OSError as error:
        raise UsageError(
            f"cannot write to {args.scratch_dir} ({error.strerror}); choose another --scratch-dir"
        ) from error

    say("drill: running the job twice without faults, for comparison")
    drill = Drill(plan, scratch)
    outcomes = []
    for fault in args.faults or (*FAULTS, *IN_PLACE_FAULTS * plan.in_place):
        say(f"drill: running the job with a fault: {fault.replace('_', ' ')}")
        outcomes.append(drill.run(fault))
    passed = all(each.passed is not False for each in outcomes)
    noise = drill.baseline.first_difference
    if passed:
        shutil.rmtree(scratch, ignore_errors=True)
    if all(each.passed is None for each in outcomes):
        raise UsageError(f"no fault could be tried: {outcomes[0].note}")
    if args.format == "json":
        first = noise._asdict() if noise else None
        print(as_json({"passed": passed, "deterministic": not noise, "clean_runs_differ": first, "faults": outcomes}))
    else:
        lines = _table(outcomes)
        if noise:
            lines += ["", f"The job is not deterministic: two clean runs differ in {noise.key} at step {noise.step}."]
        print(printable("\n".join([*lines, "", "Passed" if passed else f"Failed; the runs are kept in {scratch}"])))
    return 0 if passed else EXIT_FAILED


def _plan(args: argparse.Namespace, flags: list[str], script: list[str]) -> DrillPlan:
    import torch

    from goodput.config.command_line import parse

    if not script and not any(flag.startswith("--config") for flag in flags):
        raise UsageError("no script was given; the usage is: goodput drill [flags] SCRIPT [args]")
    job = parse([*flags, "--", *script])
    nodes = len(job.roles.placement) if job.roles else job.config.max_nodes
    if args.steps < FEWEST_STEPS or args.spares < 0:
        raise UsageError(f"--steps must be {FEWEST_STEPS} or more, and --spares 0 or more")
    if nodes + args.spares > _MOST_NODES:
        raise UsageError(f"a drill runs all its nodes on this machine, at most {_MOST_NODES}; lower --nnodes")
    gpus = visible_names(os.environ, torch.cuda.device_count())
    warm = job.settings.restart != "cold" and job.program is not None
    if (timeout := job.settings.hang_timeout) is None:  # by default each hang would take five minutes
        timeout = REPORT_AFTER * (ROLES_FACTOR if job.roles else 1)
        flags = [f"--hang-timeout={timeout:g}", *flags]
    return DrillPlan(
        flags,
        ["--", *script],
        job.args.rdzv_conf,
        nodes,
        args.spares,
        args.steps,
        gpus,
        warm,
        timeout,
        job.restarts_in_place,
        job.settings.ray,
        job.settings.standby,
    )


def _table(outcomes: list[Outcome]) -> list[str]:
    words = {True: "yes", False: "NO", None: "-"}
    lines = [f"{'Fault':<20}{'Recovered':>9}{'in':>9}{'Steps lost':>12}{'Right culprit':>15}{'Same state':>12}"]
    for each in outcomes:
        seconds = "-" if each.seconds is None else f"{each.seconds:.1f} s"
        lost = "-" if each.steps_lost is None else each.steps_lost
        lines.append(
            f"{each.fault.replace('_', ' '):<20}{words[each.recovered]:>9}{seconds:>9}{lost:>12}"
            f"{words[each.right_culprit]:>15}{words[each.same_state]:>12}"
        )
        lines += [f"  {each.note}"] if each.note else []
    return lines


def _faults(text: str) -> list[str]:
    names = [name.strip().lower().replace("-", "_") for name in text.split(",") if name.strip()]
    if not names or not set(names) <= {*FAULTS, *IN_PLACE_FAULTS}:
        raise argparse.ArgumentTypeError(
            f"expected one or more of {', '.join(FAULTS + IN_PLACE_FAULTS)}, with commas between them"
        )
    return list(dict.fromkeys(names))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput drill",
        usage="goodput drill [flags] SCRIPT [args]",
        description="Run a job on this machine without faults, then with each kind of fault, and check that it"
        " recovers to the same state.",
        epilog="Flags of `goodput run` and torchrun are passed to the job. Exits with 1 if any recovery fails.",
    )
    add = parser.add_argument
    add("--steps", metavar="N", type=int, default=40, help="steps in each run (default: %(default)s)")
    add(
        "--faults",
        metavar="A,B",
        type=_faults,
        help=f"faults to inject, of {', '.join(FAULTS + IN_PLACE_FAULTS)} (default: all that apply)",
    )
    add("--spares", metavar="N", type=int, default=1, help="spare nodes, to replace a lost one (default: 1)")
    add(
        "--scratch-dir",
        metavar="DIR",
        type=path_argument,
        default=Path("goodput-runs"),
        help="folder for the runs, which are kept if the drill fails (default: %(default)s)",
    )
    add_format_flag(parser)
    return parser
