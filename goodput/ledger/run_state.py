"""What a new leader needs to know of the ledger. It is small, and quick to fold."""

from typing import NamedTuple

import msgspec

from goodput.ledger import events
from goodput.ledger.steering import SteeringState
from goodput.utils.redaction import redact


class Origin(NamedTuple):
    """The newest `--resume-from` or `--fresh` that applied. What was saved before it no longer counts."""

    epoch: int
    path: str | None
    """None for a start from step 0."""


class Lineage(msgspec.Struct):
    """Follows launches, restores and corruption, to tell which saved states still belong to the run."""

    origin: Origin | None = None
    launch: events.Launched | None = None
    """The newest launch. Neither here nor in `previous_launch` does a takeover count."""
    previous_launch: events.Launched | None = None
    first_launch: events.Launched | None = None
    checkpoint: int | None = None
    """The step of the newest checkpoint since the origin."""
    script_saved: events.ScriptSaved | None = None
    attempt: int = -1
    resumes: list[tuple[int, int]] = []
    """Attempts, and the steps at which they began. Both rise."""
    corruptions: list[tuple[int, int]] = []
    """Attempts, and the steps at which their state was corrupt."""
    rollbacks: list[events.RolledBack] = []
    skipped: list[tuple[int, int]] = []
    """The ranges of steps that are not trained on."""
    before_spike: int | None = None
    """The last good step, while a loss spike lasts."""
    stages: list[int] = []
    """The steps at which trainers have ended, of a script that has several."""
    first_loss: float | None = None
    """The first that was recorded since the origin. It gives the scale by which a loss is near zero."""
    trials: list[int] = []
    """The attempts that have run an update's code, and were not kept."""

    @property
    def begins_anew(self) -> bool:
        """Whether the newest launch is the origin."""
        return self.origin is not None and self.launch is not None and self.origin.epoch == self.launch.epoch

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Launched():
                self._launched(event)
            case events.AttemptStarted():
                self.attempt = event.attempt
            case events.Resumed(step=int(step)):
                self._resumed(self.attempt, step)
            case events.Checkpointed():
                self.checkpoint = event.step
            case events.ScriptSaved():
                self.script_saved = event
            case events.Invalidated():
                self.corruptions.append((event.attempt, event.step))
            case events.RolledBack():
                self.rollbacks.append(event)
                self.skipped = sorted({*self.skipped, *event.skip})
                self.checkpoint = event.checkpoint
                self.before_spike = None
                self.script_saved = None
            case events.OnTrial():
                self.trials.append(event.attempt)
            case events.UpdateEnded() if event.comparison.is_kept and event.attempt in self.trials:
                self.trials.remove(event.attempt)
            case events.StageEnded():
                self.stages = sorted({*self.stages, event.step})
            case events.LossSpiked():
                self.before_spike = None if event.over else event.step

    def is_invalid(self, attempt: int, step: int) -> bool:
        """Whether the state that this attempt saved at this step is taken for corrupt, or has been given up."""
        is_corrupt = any(attempt <= found_in and step >= found_at for found_in, found_at in self.corruptions)
        return is_corrupt or attempt in self.trials or self.is_rolled_back(attempt, step)

    def is_rolled_back(self, attempt: int, step: int) -> bool:
        return any(attempt <= each.attempt and step > each.step for each in self.rollbacks)

    def is_abandoned(self, attempt: int, step: int) -> bool:
        """Whether a later attempt began at an earlier step than this snapshot's."""
        return next((began < step for later, began in self.resumes if later > attempt), False)

    def _launched(self, event: events.Launched) -> None:
        if event.takeover:
            return
        last = self.launch
        self.previous_launch = self.launch
        self.launch = event
        self.first_launch = self.first_launch or event
        fresh = event.fresh and not (last and last.fresh and _asked_for(last) == _asked_for(event))
        if fresh or event.resume_from not in (None, self.origin and self.origin.path):
            self.origin = Origin(event.epoch, event.resume_from)
            self.checkpoint = None
            self.script_saved = None
            self.corruptions = []
            self.rollbacks = []
            self.before_spike = None
            self.first_loss = None
            self.skipped = [] if fresh else self.skipped
            self.stages = [] if fresh else self.stages
            self._resumed(self.attempt + 1, -1)

    def _resumed(self, attempt: int, step: int) -> None:
        while self.resumes and self.resumes[-1][1] >= step:
            self.resumes.pop()
        self.resumes.append((attempt, step))


def _asked_for(launch: events.Launched) -> object:
    """A stored ledger may have secrets where a new launch has their digests."""
    return launch.arguments and redact(launch.arguments), launch.resume_from, launch.init_from


class RunState(msgspec.Struct):
    """The run as far as its ledger has recorded it. Feed every event to `apply`, in order."""

    status: events.Status = "running"
    began: float = 0.0
    epoch: int = 0
    """Of the newest leader that has written to the ledger."""
    step: int = 0
    highest_step: int = 0
    saved_step: int | None = None
    """The newest step in a snapshot or a checkpoint. None if the script saves for itself."""
    unattached_steps: tuple[int, float] | None = None
    """Of a script that does not attach: the newest attempt that has taken a step, and when its first ended."""
    is_unattached: bool = False
    attempts: int = 0
    finished_attempts: int = 0
    """How many there had been when a launch last ran the script to its end."""
    attempt_seconds: float = 0.0
    """How long the newest attempt has worked."""
    counter_offset: int = 0
    checkpoint_seconds: float = 0.0
    """How long the newest checkpoint took."""
    lineage: Lineage = msgspec.field(default_factory=Lineage)
    steering: SteeringState = msgspec.field(default_factory=SteeringState)

    # The rest is about the newest launch.
    first_attempt: int = 0
    restarts: int = 0
    remembered: events.Remembered | None = None
    active_nodes: list[str] = []
    workers_per_node: list[int] = []
    """In the order of `active_nodes`."""
    domains: dict[str, str] = {}
    """By node."""
    lost_nodes: set[str] = set()
    recently_lost: set[str] = set()
    """The nodes that were lost since the newest attempt began."""

    def ranks_of(self, node: str) -> range:
        """The global ranks that a node had in the newest attempt."""
        group_rank = self.active_nodes.index(node)
        sizes = self.workers_per_node
        return range(sum(sizes[:group_rank]), sum(sizes[: group_rank + 1]))

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.Worked):  # as most events of a long run are
            self.step += event.steps
            self.highest_step = max(self.step, self.highest_step)
            self.attempt_seconds += event.seconds
            if self.is_unattached and event.steps and (self.unattached_steps or (-1,))[0] != self.attempts - 1:
                self.unattached_steps = self.attempts - 1, event.time
            if self.lineage.first_loss is None:
                self.lineage.first_loss = event.loss
        elif isinstance(event, events.Snapshotted):
            self.saved_step = max(event.step, self.saved_step or 0)
        else:
            self.lineage.apply(event)
            self.steering.apply(event)
            self._apply_rare(event)

    def _apply_rare(self, event: events.Event) -> None:
        match event:
            case events.Launched():
                if self.status == "succeeded":
                    self.finished_attempts = self.attempts
                self.status, self.began, self.epoch = "running", self.began or event.time, event.epoch
                if not event.takeover:
                    self.first_attempt = self.attempts
                    self.restarts = 0
                    self.remembered = None
                    self.domains = {}
                    self.active_nodes, self.lost_nodes, self.recently_lost = [], set(), set()
                    if event.fresh and self.lineage.begins_anew:
                        self.unattached_steps = None
            case events.AttemptStarted():
                self.attempts, self.active_nodes, self.recently_lost = event.attempt + 1, event.nodes, set()
                self.workers_per_node = event.workers_per_node
                self.attempt_seconds = 0.0
            case events.Invalidated() | events.RolledBack() | events.OnTrial():
                self.attempts = max(self.attempts, event.attempt + 1)
            case events.Resumed():
                self.step = self.step if event.step is None else event.step
                self.saved_step = None if event.source == "script" else event.step
                self.counter_offset = event.counter_offset
                self.is_unattached = event.source == "script"
                if not self.is_unattached:
                    self.unattached_steps = None
            case events.Checkpointed():
                self.saved_step = max(event.step, self.saved_step or 0)
                self.checkpoint_seconds = event.seconds
            case events.Incident():
                self.restarts += event.is_restart
                if event.kind == "node_lost":
                    self.lost_nodes.update(event.nodes)
                    self.recently_lost.update(event.nodes)
            case events.NodeChanged(domain=str(domain)):
                self.domains[event.node] = domain
            case events.Remembered():
                self.remembered = event
            case events.Ended():
                self.status = event.status
                if event.status != "succeeded" and self.saved_step is not None:
                    self.step = min(self.saved_step, self.step)
