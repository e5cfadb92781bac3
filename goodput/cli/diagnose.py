"""`goodput diagnose`: the cause and the culprit, from the logs or dumps of any job."""

import argparse
import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from goodput.analysis.logs.advice import advise
from goodput.analysis.logs.candidates import SHOWN_NODES, format_who
from goodput.analysis.logs.diagnosis import UNKNOWN, diagnose
from goodput.analysis.logs.job_files import JobFiles, LogScan, find_files
from goodput.cli.arguments import location_argument, path_argument
from goodput.cli.output import add_format_flag, as_json, encodable
from goodput.errors import UsageError
from goodput.ledger.accounting.summary import IncidentSummary
from goodput.ledger.events import Action
from goodput.ledger.log import ledger_epochs
from goodput.monitors.signatures import Signatures
from goodput.store.location import Location, local_copy
from goodput.store.run_dir import RunDir
from goodput.store.status import accounting_for_report
from goodput.utils.console import plural, printable, say
from goodput.utils.log import ignoring

_SHOWN = 8
_DONE: dict[Action, str] = {
    "restart": "restarted the workers",
    "replace_node": "replaced the node",
    "resize": "changed the number of nodes",
    "requeue": "stopped the job, to be submitted again",
    "stop": "stopped the job",
    "none": "let the job go on",
}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    signatures = Signatures.load(args.signatures)
    runs = [path for path in dict.fromkeys(args.paths) if _is_run_dir(path)]
    others = [path for path in args.paths if path not in runs]
    results = [_from_ledger(run) for run in runs]
    if others:
        with contextlib.ExitStack() as copies:
            results.append(_from_files([copies.enter_context(local_copy(path)) for path in others], signatures))
    if args.format == "json":
        print(as_json({"incidents": [incident for result in results for incident in result.incidents]}))
    else:
        text = "\n\n".join(result.text for result in results)
        print(encodable(text))
    return 0


class _Result(NamedTuple):
    incidents: list[IncidentSummary]
    text: str


def _is_run_dir(path: Location) -> bool:
    with ignoring(OSError):
        return path.is_dir() and bool(ledger_epochs(RunDir(path).store))
    return False


def _from_ledger(path: Location) -> _Result:
    """The incidents that `goodput report` lists. The agents saw more than the logs hold, such as who was killed."""
    run = RunDir(path)
    accounting = accounting_for_report(run)
    ledgers = [accounting, *(replica for role in accounting.replicas.values() for replica in role.values())]
    incidents = sorted((each for ledger in ledgers for each in ledger.incidents), key=lambda each: each.time or 0)
    texts = [_render_recorded(incident, path) for incident in incidents]
    if accounting.status == "failed" and not any(last.action == "stop" for last in accounting.incidents[-1:]):
        evidence = [f"{UNKNOWN}: the run failed, and no incident in its ledger ended it", f"its logs: {path / 'logs'}"]
        unknown = IncidentSummary(kind="crash", cause="unknown", action="restart", evidence=evidence)
        incidents.append(unknown)
        texts.append(_render(unknown))
    return _Result(incidents, "\n\n".join(texts) or printable(f"No failure found in the ledger of {path}."))


def _from_files(given: Sequence[Path], signatures: Signatures) -> _Result:
    paths = find_files(given)
    scan = LogScan(signatures)
    size = sum(path.stat().st_size for path in paths)
    with tqdm(total=size, unit="B", unit_scale=True, delay=2, leave=False, disable=None) as progress:
        files = JobFiles(scan, progress.update)
        for path, named in paths.items():
            files.read(path, named)
    dump_sets = files.dump_sets()
    if not files.logs and not dump_sets:
        where = ", ".join(map(str, given[:_SHOWN]))
        raise UsageError(files.problems[0] if files.problems else f"no logs or flight-recorder dumps in {where}")
    for problem in files.problems[:_SHOWN]:
        say(problem)
    if hidden := files.problems[_SHOWN:]:
        say(f"{plural(len(hidden), 'more file')} could not be read in full")

    if incidents := diagnose(scan, dump_sets, signatures.precedence):
        return _Result(incidents, "\n\n".join(map(_render, incidents)))
    read = f"{plural(files.logs, 'log')} and {plural(sum(map(len, dump_sets)), 'dump')}"
    survived = {mention.finding.cause: mention for mention in scan.mentions()}.values()
    notes = [f"not fatal: {mention.place}: {mention.finding.line}" for mention in survived][:_SHOWN]
    if not scan.finished:
        notes += [f"{path} ends with the clean-up after a process, which may have been killed" for path in scan.abrupt]
    return _Result([], printable("\n  ".join([f"No failure found in {read}.", *notes])))


def _render(incident: IncidentSummary) -> str:
    nodes = [f"the nodes are {', '.join(incident.nodes)}"] if len(incident.nodes) > SHOWN_NODES else []
    return printable("\n  ".join([_heading(incident), *incident.evidence, *nodes, f"next: {advise(incident)}"]))


def _render_recorded(incident: IncidentSummary, run_dir: Location) -> str:
    when = [time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(incident.time))] if incident.time else []
    if incident.replica is not None:
        when.append(f"{incident.role} {incident.replica}")
    if incident.attempt is not None:
        when.append(f"attempt {incident.attempt}")
    if incident.step is not None:
        when.append(f"step {incident.step:,}")
    log = [f"its log: {run_dir / incident.log}"] if incident.log else []
    lines = [_heading(incident), ", ".join(when), *incident.evidence, *log, f"goodput {_DONE[incident.action]}"]
    return printable("\n  ".join(filter(None, lines)))


def _heading(incident: IncidentSummary) -> str:
    culprit = format_who(incident.ranks, incident.nodes)
    return f"{incident.kind}: {incident.cause}" + (f"{', ' if incident.ranks else ' on '}{culprit}" if culprit else "")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput diagnose",
        description="Name the cause and the culprit of a failure, in a job that ran under any launcher.",
    )
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        type=location_argument,
        help="a run directory; or one job's logs, error.json files, dmesg output, flight-recorder dumps, "
        "or folders of them, gzipped or not",
    )
    add_format_flag(parser)
    parser.add_argument("--signatures", metavar="FILE", type=path_argument, help="YAML that adds to the known causes")
    return parser
