"""The recovery policy: one pure function from a fault and the job's history to what happens next."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from goodput.ledger.events import Action, IncidentKind, RestartHistory
from goodput.monitors.signatures import Remedy

MAX_RESTARTS_WITHOUT_PROGRESS = 3
# Where no step counter can show progress, an attempt that lasts this long has made some.
LONG_ATTEMPT = 600.0
FAULTS_BEFORE_REPLACEMENT = 3
FEW_STEPS = 5
MAX_RECURRENCES = 4
"""So many attempts in a row may end with one exception within `FEW_STEPS` of their start."""
_FAULTS_REMEMBERED = 64
CRASH_LOOP_SECONDS = 60.0  # a replica that fails this soon after its start has failed quickly
MAX_CRASH_LOOP_RESTARTS = 10  # after this many of those in a row, it is not restarted
_BACK_OFF = 0.25
_LONGEST_BACK_OFF = 30.0
# Before each retry of an error that looks transient: ten minutes in all.
OUTAGE_PAUSES = (0.0, 2.0, 4.0, 8.0, 16.0, 30.0, *[60.0] * 9)
NON_FINITE_LOSS = "non_finite_loss"
EXIT_HANG = "exit_hang"
STUCK_COLLECTIVE = "stuck_collective"
BAD_LINKS = {"dead": "link_dead", "lossy": "link_lossy", "slow": "link_slow"}
"""The cause of a fault, by what the check of the links has found."""
_ENDED_AFTER_SCRIPT = "it has been ended, so its exit work may be unfinished"


@dataclass(frozen=True)
class Fault:
    """Why an attempt ended early, as far as the evidence says."""

    kind: IncidentKind
    cause: str
    headline: str
    """What happened and where, as the user reads it."""
    remedy: Remedy = "retry"
    ranks: list[int] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    step: int | None = None
    signature: str = ""
    """What must recur, at the same step, for a second fault to count as the same one."""
    began: float | None = None
    """On the leader's monotonic clock; None if it was noticed at once."""
    evidence: list[str] = field(default_factory=list)
    traceback: str = ""
    """If the user has yet to see it."""
    raised: bool = False
    is_transient: bool = False
    """It looks like an outage elsewhere, which will pass."""
    deadline_grows: bool = False
    """For a hang: if it comes again, it gets longer."""
    excess: float = 0.0
    """For a straggler: the seconds that the others have spent waiting for it."""
    domains: list[str] = field(default_factory=list)
    """Those whose nodes have failed together."""
    backend: str | None = None
    """For a hang: gloo, if the flight recorders show that the job uses nothing else."""


@dataclass(frozen=True)
class AttemptProgress:
    """How far the attempt got."""

    step: int | None
    """Its highest completed step; None if it completed none."""
    seconds: float
    counted: bool = True
    """False if the steps are invisible, or cannot be compared with another attempt's."""
    warm: bool = False
    in_place: bool = False
    steps: int | None = None
    """How many it completed, if that is known."""

    @property
    def is_short(self) -> bool:
        return self.steps is not None and 0 < self.steps <= FEW_STEPS and self.seconds < LONG_ATTEMPT


@dataclass(frozen=True)
class SpareCapacity:
    """What the pool could do without the nodes at fault."""

    can_replace: bool = False
    can_shrink: bool = False
    others_may_join: bool = False
    would_split_block: bool = False
    """There are spares enough, but in other domains than the block that needs them."""


@dataclass(frozen=True)
class Decision:
    """What to do about a fault."""

    action: Action
    reason: str
    history: RestartHistory
    drain: bool = False
    """The nodes at fault get no more work."""
    deprioritize: bool = False
    """Spares take their places, and they become the last spares to be called."""
    check: bool = False
    """They are checked before they work again. If the fault names none, all nodes are."""
    cold: bool = False
    delay: float = 0.0


def decide(
    fault: Fault, progress: AttemptProgress, history: RestartHistory, nodes: SpareCapacity, max_restarts: int | None
) -> Decision:
    advanced = (progress.step is not None and progress.step > history.highest_step) or (
        not progress.counted and progress.seconds >= LONG_ATTEMPT
    )
    if fault.cause == EXIT_HANG:
        return Decision("none", _ENDED_AFTER_SCRIPT, history)
    if fault.remedy == "requeue":
        return Decision("requeue", "stopping with the state saved", history)
    if may_be_the_restart_in_place(fault, progress) and fault.remedy != "replace_node":
        # The next restart is warm, and only that shows whether the script is to blame.
        return Decision("restart", "restarting", replace(history, restarts=history.restarts + 1))
    after = _remember(fault, progress, history, advanced=advanced)
    if fault.kind == "node_lost" and fault.nodes:
        return _without_node(fault, nodes, after)
    if reason := _why_to_stop(fault, progress, history, after, max_restarts, advanced=advanced):
        return Decision("stop", f"stopping: {reason}", after, drain=fault.remedy == "replace_node")

    if fault.remedy == "replace_node" and fault.nodes:
        return _without_node(fault, nodes, after)
    if fault.cause in BAD_LINKS.values() and fault.nodes:
        if nodes.can_replace:
            return Decision("replace_node", f"a spare takes the place of {_few(fault.nodes)}", after, deprioritize=True)
        # The link may have come back. If it has not, the same nodes would only hang again.
        if fault.cause != BAD_LINKS["slow"] and _is_blamed_again(fault, after, 2):
            return _without_node(fault, nodes, after)
    if nodes.can_replace and _is_blamed_again(fault, after, FAULTS_BEFORE_REPLACEMENT):
        reason = f"{fault.nodes[0]} has failed {FAULTS_BEFORE_REPLACEMENT} times in a row, so a spare takes its place"
        return Decision("replace_node", reason, replace(after, blamed=()), deprioritize=True, check=True)
    if fault.is_transient and (pause := OUTAGE_PAUSES[min(after.outage_retries, len(OUTAGE_PAUSES)) - 1]):
        return Decision("restart", f"it looks like an outage, so restarting in {pause:g} s", after, delay=pause)
    # A check takes seconds, which are well spent only if the job could do without the node.
    suspect = fault.cause == "replicas_differ" or _is_blamed_again(fault, after, 2)
    if fault.cause == STUCK_COLLECTIVE and history.has_unexplained_hang:
        return Decision("restart", "it has happened twice in a row, so the nodes are checked first", after, check=True)
    reason = "rolling back" if fault.kind == "corruption" else "restarting"
    return Decision(
        "restart", reason, after, check=suspect and nodes.can_shrink, cold=_may_be_the_fork(fault, progress)
    )


def after_rollback(history: RestartHistory) -> RestartHistory:
    """The user has given up the later steps, so steps below the old highest are progress again."""
    return replace(history, highest_step=-1, restarts_without_progress=0)


def _few(nodes: list[str]) -> str:
    return ", ".join(nodes) if len(nodes) < 5 else f"{len(nodes)} nodes"


def _is_blamed_again(fault: Fault, after: RestartHistory, times: int) -> bool:
    """True if the fault names one node, and that node has now been blamed this many times in a row."""
    return len(fault.nodes) == 1 and after.blamed[-times:] == (fault.nodes[0],) * times


def _remember(fault: Fault, progress: AttemptProgress, history: RestartHistory, *, advanced: bool) -> RestartHistory:
    after = replace(history, restarts_without_progress=0) if advanced else history
    if advanced and not progress.is_short:  # an outage that lets a step through now and then is not over
        after = replace(after, outage_retries=0)
    after = replace(
        after,
        highest_step=max(history.highest_step, -1 if progress.step is None else progress.step),
        has_unexplained_hang=fault.cause == STUCK_COLLECTIVE,
        blamed=history.blamed if progress.seconds < LONG_ATTEMPT else (),
    )
    if fault.kind == "node_lost":  # the script is not to blame
        return after
    after = replace(after, restarts=history.restarts + 1)
    if fault.is_transient:
        return replace(after, outage_retries=after.outage_retries + 1)
    seen = (*history.seen, (fault.signature, fault.step)) if fault.remedy == "retry_once" else history.seen
    is_quick = fault.raised and progress.is_short
    recurrences = history.recurrences if fault.signature == history.recurring else 0
    return replace(
        after,
        recurring=fault.signature if is_quick else "",
        recurrences=recurrences + 1 if is_quick else 0,
        restarts_without_progress=0 if advanced or not history.restarts else history.restarts_without_progress + 1,
        seen=seen[-_FAULTS_REMEMBERED:],
        blamed=(*after.blamed, *fault.nodes)[-FAULTS_BEFORE_REPLACEMENT:] if _may_be_the_node(fault) else after.blamed,
    )


def _why_to_stop(
    fault: Fault,
    progress: AttemptProgress,
    before: RestartHistory,
    after: RestartHistory,
    max_restarts: int | None,
    *,
    advanced: bool,
) -> str | None:
    # Without steps to tell two faults apart, only a fault that comes early is the same one again.
    repeated = (fault.signature, fault.step) in before.seen and (progress.counted or not advanced)
    suspect_fork = _may_be_the_fork(fault, progress)
    if fault.cause == NON_FINITE_LOSS and repeated:
        return "it was no better after a rollback; the checkpoints are kept"
    if max_restarts is not None:
        is_spent = before.restarts >= max(max_restarts, suspect_fork)
        return f"--max-restarts {max_restarts} is used up" if is_spent else None
    if fault.remedy == "stop" and not suspect_fork:
        return "a restart cannot help"
    if fault.is_transient:
        has_lasted = after.outage_retries > len(OUTAGE_PAUSES)
        return f"the outage has lasted for over {sum(OUTAGE_PAUSES) / 60:g} minutes" if has_lasted else None
    if fault.remedy == "retry_once" and repeated:
        return "it failed the same way at the same step before"
    if after.recurrences >= MAX_RECURRENCES:
        return f"it has failed the same way within {FEW_STEPS} steps of each of its last {after.recurrences} starts"
    if after.restarts_without_progress >= MAX_RESTARTS_WITHOUT_PROGRESS and not fault.deadline_grows:
        return f"{after.restarts_without_progress} restarts in a row reached no new highest step"
    return None


def decide_for_replica(
    fault: Fault, progress: AttemptProgress, history: RestartHistory, max_restarts: int | None
) -> Decision:
    """A replica has no spare, and its input differs each time. So it is restarted, less eagerly as it keeps failing."""
    quick = history.restarts_without_progress + 1 if progress.seconds < CRASH_LOOP_SECONDS else 1
    after = RestartHistory(restarts=history.restarts + 1, restarts_without_progress=quick)
    suspect_fork = _may_be_the_fork(fault, progress)
    if fault.cause == EXIT_HANG:
        return Decision("none", _ENDED_AFTER_SCRIPT, history)
    if fault.kind == "node_lost":
        return Decision("replace_node", "the replica starts again here", history)
    if max_restarts is not None:
        if history.restarts >= max(max_restarts, suspect_fork):
            return Decision("stop", f"not restarting it: max_restarts {max_restarts} is used up", after)
    elif fault.remedy == "stop" and progress.step is None and not suspect_fork:
        return Decision("stop", "not restarting it: a restart cannot help", after)
    elif quick > MAX_CRASH_LOOP_RESTARTS:
        return Decision(
            "stop", f"not restarting it: {MAX_CRASH_LOOP_RESTARTS} restarts in a row each lasted under a minute", after
        )
    delay = min(_BACK_OFF * 2.0 ** min(quick - 2, 16), _LONGEST_BACK_OFF) if quick > 1 else 0.0
    return Decision(
        "restart", f"restarting in {delay:g} s" if delay else "restarting", after, cold=suspect_fork, delay=delay
    )


def may_be_the_restart_in_place(fault: Fault, progress: AttemptProgress) -> bool:
    """True if workers that were kept raised, crashed or hung before they finished a step."""
    is_their_own = fault.raised or (fault.kind in ("crash", "hang", "desync") and fault.cause != "killed")
    return progress.in_place and progress.step is None and is_their_own and fault.cause not in BAD_LINKS.values()


def _may_be_the_fork(fault: Fault, progress: AttemptProgress) -> bool:
    """True if a forked worker raised before its first step.

    The fork may be the cause, so the job tries once in a new interpreter, even with --max-restarts 0.
    """
    return progress.warm and progress.step is None and fault.raised


def _may_be_the_node(fault: Fault) -> bool:
    """Exceptions and mismatched collectives follow the code, and spend no spare."""
    return len(fault.nodes) == 1 and fault.remedy == "retry" and fault.kind != "desync"


def _without_node(fault: Fault, nodes: SpareCapacity, after: RestartHistory) -> Decision:
    drain = fault.kind != "node_lost"  # a lost node is out already, and welcome back
    if nodes.can_replace:
        reason = "a spare takes its place" if len(fault.nodes) == 1 else "spares take their places"
        return Decision("replace_node", reason, after, drain=drain)
    no_spare = "the spares would split a block of --node-multiple" if nodes.would_split_block else "there is no spare"
    if nodes.can_shrink:
        return Decision("resize", f"{no_spare}, so the job goes on with fewer nodes", after, drain=drain)
    if nodes.others_may_join and not drain:
        return Decision("replace_node", f"{no_spare}, so the job waits for a node", after)
    return Decision("requeue", f"{no_spare}; stopping with the state saved", after, drain=drain)
