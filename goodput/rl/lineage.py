"""Which versions of the weights belong to the trainer's past, and which to a future that it has discarded. Pure."""

from collections.abc import Mapping
from typing import NamedTuple


class Version(NamedTuple):
    """Names published weights. It is three numbers, and may travel as a list of them. Newer ones compare greater."""

    attempt: int
    number: int
    """Counts the attempt's publications."""
    step: int
    """The step in which the trainer was."""


def is_discarded(version: Version, resumes: Mapping[int, int]) -> bool:
    """`resumes` has the step from which each attempt went on.

    Weights that were published in a step may hold its update, so they go when that step is done again.
    """
    return any(attempt > version.attempt and step <= version.step for attempt, step in resumes.items())
