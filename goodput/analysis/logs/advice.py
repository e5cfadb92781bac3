"""What to do about an incident that was found in logs. Pure."""

from goodput.ledger.accounting.summary import IncidentSummary
from goodput.ledger.events import Action

OUTAGE = "it looks like an outage of a service that the job depends on"
RESTARTED = "the job was restarted after this"

_BY_ACTION: dict[Action, str] = {
    "restart": "restart the job; if it fails the same way again, a restart is not the cure",
    "replace_node": "restart the job without the faulty node",
    "requeue": "submit the job again",
    "stop": "fix the cause first; a restart would fail the same way",
    "none": "nothing; the job went on to finish",
}
_LINKS = "check the adapters, cables and switch ports of these nodes, and restart the job"
# By the action too, since a user's signatures can give a cause another remedy.
_BY_CAUSE: dict[tuple[str, Action], str] = {
    ("exception", "stop"): "fix the script or its environment; a restart would fail the same way",
    ("exception", "restart"): "fix the error in the script or its input; a restart helps only if it came by chance",
    ("bad_command", "stop"): "fix the command line; a restart would fail the same way",
    ("cuda_oom", "restart"): "use less GPU memory, as with a smaller batch, unless another process was holding it",
    ("xla_oom", "restart"): "use less of the device's memory, as with a smaller batch",
    ("killed", "restart"): "look for the OOM killer in the kernel log or the scheduler's record, and restart the job",
    ("host_oom", "restart"): "ask for more host memory, or use less, as with fewer loader workers",
    ("shm_full", "restart"): "enlarge /dev/shm, or use fewer loader workers",
    ("shm_too_small", "stop"): "enlarge /dev/shm; a restart would fail the same way",
    ("disk_full", "stop"): "free some space or raise the quota, and restart the job",
    ("device_assert", "stop"): "look for an index or a label out of range, with CUDA_LAUNCH_BLOCKING=1",
    ("duplicate_gpu", "stop"): "give each rank a GPU of its own; a restart would fail the same way",
    ("non_finite", "restart"): "go back to an earlier checkpoint; if it recurs at that step, suspect the data or code",
    ("torn_checkpoint", "restart"): "resume from an earlier checkpoint, or fetch that file again",
    ("port_in_use", "restart"): "choose another port, or end the process that holds this one",
    ("link_error", "restart"): _LINKS,
    ("ucx_error", "restart"): "check UCX's settings, the limit on locked memory and the adapters, and restart the job",
    ("connect_failed", "restart"): "check that the nodes reach each other on the interface that the job chose",
    ("nvlink", "restart"): "find the earlier Xid in the kernel log; if it says Fatal, restart without that node",
    ("absent_rank", "restart"): "find what kept that rank; if it had long work of its own, raise the timeout",
    ("time_limit", "requeue"): "submit the job again, to resume from a checkpoint or with a longer limit",
    ("cancelled", "requeue"): "submit the job again, unless somebody meant to cancel it",
    ("hangup", "restart"): "start the job where a closing terminal cannot reach it: under setsid, tmux or a scheduler",
    ("interrupted", "stop"): "nothing, if somebody meant to interrupt the job",
}


def advise(incident: IncidentSummary) -> str:
    if incident.action in ("restart", "requeue", "stop") and RESTARTED in incident.evidence:
        return "nothing, unless it comes again"
    if incident.action == "restart" and OUTAGE in incident.evidence:
        return "restart the job once that service answers"
    if incident.action == "replace_node" and len(incident.nodes) > 1:
        return "restart the job without the faulty nodes"
    return _BY_CAUSE.get((incident.cause, incident.action), _BY_ACTION[incident.action])
