"""What a leader must know of the user's requests: which code the job runs, and what is yet to be done."""

import msgspec

from goodput.ledger import events


class SteeringState(msgspec.Struct):
    """Feed every event to `apply`, in order."""

    code: events.CodeVersion | None = None
    """What the job runs, but for a trial."""
    pinned_in: str | None = None
    """The scheduler's job whose launch has pinned it."""
    is_pinned: bool = False
    """Whether the newest launch has said which code it runs."""
    code_since: int = 0
    """The workers of earlier attempts have other code."""
    update: events.UpdateBegan | None = None
    """The one that has no verdict yet."""
    trials: int = 0
    """How many that one has had."""
    verdict: events.UpdateEnded | None = None
    """Of the newest that has one."""
    stop: events.StopScheduled | None = None
    commands_due: list[int] = []
    """The steps of the checkpoints for which `--on-checkpoint` is yet to run, oldest first."""

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Launched(takeover=False):
                self.is_pinned = False
            case events.Pinned():
                self.is_pinned = True
                self.code = event.code
                self.pinned_in = event.job
            case events.UpdateBegan():
                self.update = event
                self.trials = 0
            case events.OnTrial():
                self.trials += 1
            case events.UpdateEnded():
                if event.comparison.is_kept and self.update:
                    self.code = self.update.code
                    self.code_since = event.attempt
                self.update = None
                self.verdict = event
            case events.StopScheduled():
                self.stop = event
            case events.CommandDue() if event.step not in self.commands_due:
                self.commands_due = [*self.commands_due, event.step]
            case events.CommandEnded():
                self.commands_due = [step for step in self.commands_due if step != event.step]
