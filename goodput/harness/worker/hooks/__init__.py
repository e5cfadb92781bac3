"""What times, measures and checks a worker's steps. Each is a `StepHook`, and `Run` calls them in turn.

`AttachedRank` makes the list for each attempt, with the snapshot last. A module's inputs are seen through its call,
since a forward hook would be copied, pickled and scripted with the model.
"""

from typing import NamedTuple


class Step(NamedTuple):
    """A step that has just been completed."""

    number: int
    is_last: bool = False
    """The final snapshot comes next."""
    is_skipped: bool = False
    """Its batch was to be read and not trained on."""
    is_scripts_loop: bool = False
    """The script counts the steps, and not `run.steps`."""


class StepHook:
    """Runs on the training thread, between two steps."""

    def before_first_step(self) -> None:
        """All that has run since `attach` was set-up."""

    def after_step(self, step: Step) -> None:
        raise NotImplementedError
