"""What a worker has imported, and the plan by which a fork server imports the same."""

import os
from collections.abc import Callable, Mapping

import msgspec

from goodput.utils.redaction import hidden

EnvironmentChanges = dict[str, str | None]
"""How an environment differs from the one that the worker was started with. None is a removal."""


class ImportRecord(msgspec.Struct, omit_defaults=True, frozen=True):
    """One line of a worker's import log. The fields that are given hold from this line on."""

    module: str | None = None
    environment: EnvironmentChanges | None = None
    path: list[str] | None = None
    ready: bool = False
    patched: dict[str, str] = {}
    """Modules that have taken a name from another package after the script had replaced it, with that name."""


def environment_changes(before: Mapping[str, str], after: Mapping[str, str]) -> EnvironmentChanges:
    removed: EnvironmentChanges = dict.fromkeys(before.keys() - after.keys())
    return removed | {name: value for name, value in after.items() if before.get(name) != value}


def apply(environment: EnvironmentChanges) -> None:
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def is_same_value(value: str | None, expected: str | None) -> bool:
    """`expected` may be a digest."""
    return value == expected or (value is not None and hidden(value) == expected)


def stale_variable(
    expected: EnvironmentChanges | None, found: EnvironmentChanges, matters: Callable[[str], bool] | None
) -> str | None:
    """One that a warm worker has set otherwise than its preloaded modules saw it. `matters` is None in a cold one."""
    if matters is None or expected is None:
        return None
    names = filter(matters, found.keys() | expected.keys())
    return next((name for name in names if not is_same_value(found.get(name, ""), expected.get(name, ""))), None)


class ImportGroup(msgspec.Struct, frozen=True):
    """Modules that were imported one after another, under one environment and `sys.path`."""

    environment: EnvironmentChanges
    path: list[str]
    modules: list[str]
    is_stored: bool = False
    """It comes from an earlier launch, so a digest stands for each value in `environment`."""


class UnsafeImport(msgspec.Struct, frozen=True):
    """Why a module cannot be preloaded: what `module`, which is itself or one that it imports, does as it loads."""

    module: str
    reason: str
    variable: str | None = None
    """If the reason is that it reads this."""


class PreloadPlan(msgspec.Struct, frozen=True):
    """What a fork server imports, in which order and under which environment."""

    stages: list[ImportGroup] = []
    varying: list[str] = []
    """Variables that the script sets differently on different ranks, or in different attempts."""
    skipped: dict[str, UnsafeImport] = {}
    """Modules that an earlier server found it cannot preload."""
    blocker: str | None = None
    """A variable that varies and is read natively, and so kept the imports after it out of `stages`."""
    when_ready: list[EnvironmentChanges] = []
    """What the script had set by its first step, or digests of that, for each local rank; empty until all are there."""
    actors: "PreloadPlan | None" = None
    """That of a Ray job's actors, beside its driver's."""
