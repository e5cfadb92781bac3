"""What to change, and what that would have saved in this run. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from goodput.ledger import events
from goodput.ledger.accounting.nodes import NodeTimes
from goodput.ledger.accounting.summary import Advice, IncidentSummary, Summary
from goodput.ledger.events import LEADER_KILLED, StartPart
from goodput.utils.console import plural
from goodput.utils.values import format_duration

MARGIN = 5
_SHORTEST_TIMEOUT = 30
_SHORTEST_WITH_ROLES = 90  # a trainer may be waiting for a replica that is being restarted
# The other causes of a hang are proved at once, or have a deadline of their own.
_IDLE_CAUSES = {"absent_rank", "idle", "all_idle", "stuck_collective", "device_stuck"}

WORTH_SAYING = 0.002  # of the wall time
_MOST = 5
_REPEATS = 3
_STALL_BUDGET = 0.01  # what `--snapshot-every auto` keeps to
_GATHERING = 5.0  # seconds by which a verdict can follow any timeout, while evidence is gathered
_SLOW_START = 10.0
_SLOW_PROFILED_START = 2.0
_IN_PLACE = "with `--restart in-place`, only a worker that has died repeats it"
_REMEDIES: dict[StartPart, tuple[str, str]] = {
    "imports": (
        "imports",
        "Fix the modules that are imported again at each restart; the launcher's output names them",
    ),
    "set_up": ("the script's set-up", f"Shorten the script's set-up; {_IN_PLACE}"),
    "process_groups": ("making process groups", "Make fewer process groups, and check the network between the nodes"),
    "restore": ("the restore", "Give snapshots more memory, and a faster network with `--peer-interface`"),
    "compilation": ("compilation", f"Compile one block in place of the whole model, to shorten tracing; {_IN_PLACE}"),
}
# A compilation takes at least this many seconds, and this many steps' time. Allocators and NCCL warm up sooner.
_COMPILE_SECONDS = 10.0
_COMPILE_STEPS = 3


class LongestWaits:
    """The longest step and survived stall of a run, and the hangs that `--hang-timeout` governs."""

    def __init__(self) -> None:
        self.longest_step = 0.0
        """Or phase between steps. An attempt's first step has the start-up timeout, and is left out."""
        self.longest_stall = 0.0
        self.idle_hangs: list[IncidentSummary] = []

    def note_steps(self, event: events.Worked) -> None:
        self.longest_step = max(self.longest_step, event.seconds / (event.steps or 1))

    def note_stall(self, event: events.Stalled) -> None:
        if event.over:
            self.longest_stall = max(self.longest_stall, event.seconds)

    def note_incident(self, incident: IncidentSummary, *, stepping: bool) -> None:
        if stepping and incident.kind == "hang" and incident.cause in _IDLE_CAUSES:
            self.idle_hangs.append(incident)

    def allowed_timeout(self, *, has_roles: bool) -> int | None:
        """In whole seconds. None until a step after a first one has been seen."""
        wanted = MARGIN * max(self.longest_step, self.longest_stall)
        if not self.longest_step or not math.isfinite(wanted):
            return None
        return max(math.ceil(round(wanted, 3)), _SHORTEST_WITH_ROLES if has_roles else _SHORTEST_TIMEOUT)


def advise(summary: Summary, pace: LongestWaits, pool: NodeTimes) -> list[Advice]:
    """The largest gain first. Each is estimated separately, so two may claim the same seconds."""
    candidates = chain(
        _saving(summary),
        _hangs(summary, pace),
        _heartbeats(summary),
        _restarting(summary),
        _warming_up(summary),
        _nodes(summary),
        _steps(summary, pool),
    )
    found = [each for each in candidates if each.seconds > WORTH_SAYING * summary.wall_seconds]
    best = sorted(found, key=lambda each: -each.seconds)[:_MOST]
    productive = summary.seconds["productive"]
    held = summary.wall_seconds - summary.seconds["waiting"]
    for each in best:
        if each.topic in ("spares", "queue") or held <= 0:  # GPUs that a job waits for are not paid for
            continue
        if each.topic != "communication" and summary.goodput.runtime:
            each.runtime = productive / max(held - each.seconds, productive)
        if summary.cost.total is not None:
            each.money = summary.cost.total * min(each.seconds / held, 1.0)
    return best


def _spent(incidents: Iterable[IncidentSummary], *parts: str) -> float:
    """On these parts; by default, on all."""
    return sum(each.seconds[part] for each in incidents if each.seconds for part in parts or each.seconds)


def _saving(summary: Summary) -> Iterator[Advice]:
    if unattached := [each for each in summary.incidents if each.restored_from == "script"]:
        how = "from its own checkpoints"
        if any(each.step and each.steps_lost == each.step for each in unattached):
            how = "from step 0 or from its own checkpoints"
        yield Advice(
            topic="attach",
            change="Add `goodput.attach` to the script",
            reason=f"It resumed {how} {plural(len(unattached), 'time')}. A snapshot would have been more recent.",
            seconds=_spent(unattached, "lost_work"),
            at_most=True,
        )
        return
    stall = summary.snapshot_stall_seconds
    lost = _spent(
        (each for each in summary.incidents if each.restored_from == "memory" and each.steps_lost), "lost_work"
    )
    if stall and lost:
        # Stalls go as 1/interval and lost work as the interval, so their sum is least where they are equal.
        factor = math.sqrt(stall / lost)
        if not 0.5 < factor < 2:
            yield Advice(
                topic="snapshots",
                change=f"Multiply the steps between snapshots by {factor:.2g} with `--snapshot-every`",
                reason=f"Snapshots stalled the job for {format_duration(stall)} and rollbacks discarded "
                f"{format_duration(lost)}. The sum is least when the two are equal.",
                seconds=(math.sqrt(stall) - math.sqrt(lost)) ** 2,
                at_most=True,
            )
    elif stall > 2 * (budget := _STALL_BUDGET * summary.wall_seconds):
        yield Advice(
            topic="snapshots",
            change="Snapshot less often, with `--snapshot-every auto`",
            reason=f"Snapshots stalled the job for {format_duration(stall)}, against a budget of 1% of the time.",
            seconds=stall - budget,
        )
    if slow := [each for each in summary.incidents if each.restored_from == "storage" and not each.planned]:
        yield Advice(
            topic="checkpoints",
            change="Halve `--checkpoint-every`",
            reason=f"After {plural(len(slow), 'failure')} no snapshot was usable, so the job loaded a checkpoint.",
            seconds=_spent(slow, "lost_work") / 2,
        )


def _hangs(summary: Summary, pace: LongestWaits) -> Iterator[Advice]:
    if (timeout := pace.allowed_timeout(has_roles=bool(summary.roles))) is None:
        return
    if not (late := [each for each in pace.idle_hangs if _spent([each], "detection") > timeout + _GATHERING]):
        return
    seconds = _spent(late, "detection")
    longest = f"The longest step took {format_duration(pace.longest_step)}"
    if pace.longest_stall > pace.longest_step:
        longest = f"The longest stall that ended by itself took {format_duration(pace.longest_stall)}"
    yield Advice(
        topic="hangs",
        change=f"Set `--hang-timeout {timeout}s`",
        reason=f"The job sat idle for {format_duration(seconds)} in {plural(len(late), 'hang')}. {longest}, and "
        f"this allows at least {MARGIN} times that. A longer idle wait needs a phase with its own timeout.",
        seconds=seconds - timeout * len(late),
    )


def _heartbeats(summary: Summary) -> Iterator[Advice]:
    if losses := [each for each in summary.incidents if each.cause == "no_heartbeat"]:
        seconds = _spent(losses, "detection")
        yield Advice(
            topic="heartbeats",
            change="Halve `keep_alive_interval` in `--rdzv-conf`, if the network is steady",
            reason=f"{plural(len(losses), 'lost node')} went unnoticed for {format_duration(seconds)} in all.",
            seconds=seconds / 2,
        )


def _ends_launch(incident: IncidentSummary) -> bool:
    return incident.action in ("stop", "requeue") or incident.cause == LEADER_KILLED


def _restarting(summary: Summary) -> Iterator[Advice]:
    # The start of a new launch is not a restart, and has the topic `startup`.
    failures = [each for each in summary.incidents if not each.planned and not _ends_launch(each)]
    warm = [each for each in failures if each.restart in ("warm", "in_place")]
    if cold := [each for each in failures if each.restart == "cold"]:
        yield Advice(
            topic="cold_restarts",
            change="Let restarts be warm: the launcher's output says why they were not",
            reason=f"{plural(len(cold), 'restart')} began with a new interpreter and all its imports.",
            seconds=_spent(cold, "start") - (len(cold) * _spent(warm, "start") / len(warm) if warm else 0),
            at_most=not warm,
        )
    yield from _standbys(warm)
    yield from _largest_part([each.start_seconds for each in warm if each.start_seconds])
    if slow := [each for each in warm if not each.start_seconds and _spent([each], "start") >= _SLOW_START]:
        yield Advice(
            topic="slow_restarts",
            change="Shorten the script's set-up, which every restart repeats",
            reason=f"{plural(len(slow), 'warm restart')} took {format_duration(_spent(slow, 'start'))} to reach a "
            "step. The launcher's output names any module that is imported again at each restart.",
            seconds=_spent(slow, "start"),
            at_most=True,
        )
    yield Advice(
        topic="startup",
        change="Do more steps in each launch, or shorten the script's set-up",
        reason="A launch pays for imports, set-up and a first step's warm-up before any work is done.",
        seconds=summary.seconds["startup"] if summary.steps.completed else 0,
        at_most=True,
    )


def _standbys(restarts: list[IncidentSummary]) -> Iterator[Advice]:
    """For a run that has used none. A standby for a warm restart still compiles, and is of no use to a new node."""
    if any(each.standby for each in restarts):
        return
    hidden = []
    for each in restarts:
        is_in_place = each.restart == "in_place"
        if each.restored_from == "memory" and each.start_seconds and (is_in_place or each.action == "restart"):
            parts: tuple[StartPart, ...] = ("imports", "set_up", "compilation" if is_in_place else "process_groups")
            hidden.append(sum(each.start_seconds.get(part, 0.0) for part in parts))
    if slow := [seconds for seconds in hidden if seconds >= _SLOW_PROFILED_START]:
        yield Advice(
            topic="standbys",
            change="Add `--standby`",
            reason=f"In {plural(len(slow), 'restart')}, new workers took {format_duration(sum(slow))} to set up, "
            "which standbys do while the job trains.",
            seconds=sum(slow),
            at_most=True,
        )


def _largest_part(starts: list[dict[StartPart, float]]) -> Iterator[Advice]:
    if slow := [start for start in starts if sum(start.values()) >= _SLOW_PROFILED_START]:
        totals = {part: sum(start.get(part, 0.0) for start in slow) for part in _REMEDIES}
        part = max(totals, key=totals.__getitem__)
        whole = sum(totals.values())
        what, change = _REMEDIES[part]
        yield Advice(
            topic="slow_restarts",
            change=change,
            reason=f"In {plural(len(slow), 'restart')}, new workers took {format_duration(whole)} to finish a step, "
            f"and {format_duration(totals[part])} of that went to {what}.",
            seconds=totals[part],
            at_most=True,
        )


def _warming_up(summary: Summary) -> Iterator[Advice]:
    """For ledgers without start profiles. A restart on the same nodes already finds their caches."""
    step = summary.seconds["productive"] / (summary.steps.completed or 1)
    compiled = [
        each
        for each in summary.incidents
        if (each.action != "restart" or _ends_launch(each))
        and each.restored_from != "script"
        and each.start_seconds is None
        and _spent([each], "warm_up") >= max(_COMPILE_SECONDS, _COMPILE_STEPS * step)
    ]
    if seconds := _spent(compiled, "warm_up"):
        yield Advice(
            topic="warm_up",
            change="If the model is compiled, put `TORCHINDUCTOR_CACHE_DIR` where every node finds it",
            reason=f"After {plural(len(compiled), 'move')} to other nodes or a new launch, the first step took "
            f"{format_duration(seconds / len(compiled))} longer than usual, as it does when a model is compiled again.",
            seconds=seconds,
            at_most=True,
        )


def _nodes(summary: Summary) -> Iterator[Advice]:
    failures = [each for each in summary.incidents if not each.planned and each.seconds]
    short = [each for each in failures if each.kind in ("node_lost", "gpu_fault") and _spent([each], "waiting")]
    yield Advice(
        topic="spares",
        change="Hold one more spare; `goodput plan` weighs its price",
        reason=f"The job waited for a node after {plural(len(short), 'failure')}.",
        seconds=_spent(short, "waiting"),
        at_most=True,
    )
    # Other waits, such as until someone launches a stopped run again, are not the scheduler's doing.
    requeues = [each for each in summary.incidents if each.action == "requeue"]
    yield Advice(
        topic="queue",
        change="Ask for longer allocations, or a reservation",
        reason="The job waited in the queue after it was requeued.",
        seconds=_spent(requeues, "waiting") - _spent((each for each in short if each.action == "requeue"), "waiting"),
        at_most=True,
    )
    blamed = defaultdict(list)
    for each in failures:
        if len(each.nodes) == 1 and each.kind in ("node_lost", "gpu_fault"):
            blamed[each.nodes[0]].append(each)
    node, own = max(blamed.items(), key=lambda item: len(item[1]), default=("", []))
    if len(own) >= _REPEATS:
        yield Advice(
            topic="bad_node",
            change="Exclude the node that keeps failing",
            reason=f"{node} failed {len(own)} times. All but the first could have been avoided.",
            seconds=_spent(own[1:]) - _spent(own[1:], "waiting"),
        )


def _steps(summary: Summary, pool: NodeTimes) -> Iterator[Advice]:
    topic = "data"
    change = "Load data ahead of the step: more loader workers, or a deeper prefetch"
    reason = "Steps waited for their input."
    if others := list((summary.roles or {}).items())[1:]:
        topic = "starved"
        change = "Give the trainer more rollouts: more replicas, or a looser bound on staleness"
        reason = "The trainer was starved of rollouts. " + " ".join(
            f"The role {name} worked for {role.goodput.runtime:.0%} of its time, on "
            f"{plural(role.replicas, 'replica')}, with {plural(len(role.incidents), 'incident')}."
            for name, role in others
            if role.goodput.runtime is not None
        )
    yield Advice(topic=topic, change=change, reason=reason, seconds=summary.seconds["data"], at_most=True)
    stragglers = [each for each in summary.incidents if each.kind == "straggler"]
    slow = sorted({node for each in stragglers for node in each.nodes})
    yield Advice(
        topic="straggler",
        change="Move the slow rank to a spare with `goodput drain`"
        if stragglers and pool.had_spare_after(stragglers[0].time or 0.0)
        else "Find out why the rank is slow: `goodput profile` compares the ranks",
        reason=f"The other ranks waited for it{' on ' + ', '.join(slow[:5]) if slow else ''}.",
        seconds=summary.seconds["straggler"],
        at_most=True,
    )
    if summary.profile and (share := summary.profile.shares.get("exposed_communication")):
        yield Advice(
            topic="communication",
            change="Overlap communication with compute",
            reason=f"At step {summary.profile.step:,}, {share:.0%} of device time was communication with no compute.",
            seconds=share * summary.seconds["productive"],
            at_most=True,
        )
