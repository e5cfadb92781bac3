"""Incidents in words, the same in every form of the report and in the webhook's messages."""

import shlex

from goodput.dashboards.reports import digest
from goodput.dashboards.reports.phrases import label, moment
from goodput.ledger.accounting.summary import IncidentSummary, Summary
from goodput.ledger.events import Stalled
from goodput.utils.console import format_ranks, plural
from goodput.utils.values import format_duration

NO_LOG = "No worker had started, so there is no log."
_CUT_SHORT = "The process was ended after the script's last line. Its exit work, such as an upload, may be unfinished."
_NODES_NAMED = 8
_ACTIONS = {
    "restart": "The workers were restarted",
    "replace_node": "The job moved to another node",
    "resize": "The job changed its size",
    "requeue": "The job stopped, to go on in a new allocation",
    "stop": "The job stopped",
    "none": "The job was not interrupted",
}
_DECISIONS = {
    "restart": "Restarting the workers",
    "replace_node": "Moving to another node",
    "resize": "Changing the job's size",
    "requeue": "Stopping, to go on in a new allocation",
    "stop": "Stopping",
    "none": "The job goes on",
}
_SOURCES = {
    "memory": "from memory",
    "storage": "from storage",
    "script": "from the script's own checkpoint",
    "none": "from the beginning",
}


def name(kind: str, cause: str) -> str:
    """The kind `preemption` covers every request to stop, and a signal does not say who sent it."""
    if kind == "preemption" and cause.startswith("sig"):
        return f"stop request ({cause.upper()})"
    if kind == "preemption" and cause in ("time_limit", "batch_host_lost"):
        return f"planned stop ({cause})"
    if kind == "preemption" and cause == "requested":
        return "stop request (goodput stop)"
    if kind == "update":
        return "update"
    return "loss spike" if kind == "loss_spike" else f"{kind} ({cause})"


def headline(incident: IncidentSummary) -> str:
    text = name(incident.kind, incident.cause)
    if incident.replica is not None:
        text = f"{incident.role} {incident.replica}: {text}"
    if blamed := _culprit(incident):
        text += f" {'of' if incident.ranks else 'on'} {blamed}"
    if incident.domains:
        text += f" (domain {', '.join(incident.domains)})"
    return text if incident.step is None else f"{text} at step {incident.step}"


def decision(incident: IncidentSummary) -> str:
    """What is being done about it, for a message that is sent at once."""
    return _CUT_SHORT if incident.cause == digest.EXIT_HANG else f"{_DECISIONS[incident.action]}."


def response(incident: IncidentSummary) -> str:
    """What was done about it, and what that cost in steps."""
    if incident.cause == digest.EXIT_HANG:
        return _CUT_SHORT
    text = _ACTIONS[incident.action]
    if incident.update:
        text = f"The update was {incident.update.outcome}. {text}"
    lost_all = incident.restored_from == "script" and incident.step and incident.steps_lost == incident.step
    if source := _SOURCES.get("none" if lost_all else incident.restored_from or ""):
        text += f"; training resumed {source}, " + (
            "in place" if incident.restart == "in_place" else f"after a {incident.restart or 'cold'} start"
        )
        text += " on standbys" * incident.standby
    if incident.steps_lost is not None and incident.action != "none":
        text += f", with {plural(incident.steps_lost, 'step')} lost"
    if incident.exact is not None:
        text += ". The resume was " + (
            "exact" if incident.exact else f"not exact, in its {' and '.join(incident.differs)}"
        )
    return f"{text}."


def parts(incident: IncidentSummary) -> str:
    """The time that it cost, in all and by part. Empty if it cost none."""
    spent = [(part, seconds) for part, seconds in (incident.seconds or {}).items() if seconds >= 0.005]
    listed = ", ".join(f"{label(part)} {format_duration(seconds)}" for part, seconds in spent)
    text = listed and f"{format_duration(digest.seconds_lost(incident))} lost: {listed}"
    if started := [(part, seconds) for part, seconds in (incident.start_seconds or {}).items() if seconds >= 0.05]:
        split = ", ".join(f"{label(part)} {format_duration(seconds)}" for part, seconds in started)
        text += f" (a new worker's time until its first step had ended: {split})"
    return text


def logs_command(incident: IncidentSummary, run_dir: str) -> str:
    """The command that prints the incident's `log`."""
    words = ["goodput", "logs", f"./{run_dir}" if run_dir.startswith("-") else run_dir]
    if incident.replica is not None:
        words += ["--role", incident.role, "--replica", str(incident.replica)]
    if incident.ranks:
        words += ["--rank", str(incident.ranks[0])]
    return shlex.join([*words, "--attempt", str(incident.attempt)])


def ending(summary: Summary) -> str | None:
    """Why a run that failed or was stopped has ended."""
    if last := digest.final_incident(summary):
        return f"It ended at {moment(last.time)}: {headline(last)}."
    if summary.status == "failed":
        return "No incident explains the failure: its agent was killed, or stopped on an error that it printed."
    return None


def warnings(summary: Summary, stall: Stalled | None) -> list[str]:
    """What the run's status does not show, and the reader must not miss."""
    found = []
    if stall and summary.status == "running":
        where = f" ({blamed})" if (blamed := _culprit(stall)) else ""
        found.append(f"The job is stalled: it has been idle since {moment(stall.time - stall.seconds)}{where}.")
    if inexact := [each for each in summary.incidents if each.exact is False]:
        found.append(
            f"{plural(len(inexact), 'resume')} did not repeat what came before. The last: {inexact[-1].evidence[-1]}."
        )
    if cut_short := digest.exit_hangs(summary):
        found.append(unfinished_exit(cut_short))
    return found


def unfinished_exit(incidents: list[IncidentSummary]) -> str:
    last = incidents[-1]
    who = _culprit(last) or "a process"
    if last.replica is not None:
        who += f" of {last.role} {last.replica}"
    others = f" This happened {len(incidents):,} times." if len(incidents) > 1 else ""
    return (
        f"Exit work may be unfinished: goodput ended {who} after the script's last line, at {moment(last.time)}."
        f"{others} Check that uploads and final saves are complete."
    )


def _culprit(event: IncidentSummary | Stalled) -> str:
    """Empty if the evidence names none."""
    nodes = ", ".join(event.nodes[:_NODES_NAMED])
    if (more := len(event.nodes) - _NODES_NAMED) > 0:
        nodes += f" and {more:,} more"
    return " on ".join(filter(None, [format_ranks(event.ranks) if event.ranks else "", nodes]))
