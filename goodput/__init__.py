"""Keep a training job making progress through failures, and account for every second.

run = goodput.attach({"model": model, "optimizer": optimizer})
for step in run.steps(10_000):
    ...
"""

import importlib
from typing import TYPE_CHECKING, Any

from goodput.errors import GoodputError, StateError

if TYPE_CHECKING:
    from goodput.attachment import attach, per_rank, replicated, sharded
    from goodput.run import Run

__all__ = ["GoodputError", "Run", "StateError", "attach", "per_rank", "rehearsing", "replicated", "sharded"]


def rehearsing() -> bool:
    """True in a process that is not yet, or not now, part of the live job. It may be called before `attach`."""
    return bool(importlib.import_module("goodput.harness.worker.agent_client").is_rehearsing())


def __getattr__(name: str) -> Any:
    # These need torch, which the commands must not wait for, and which a script may yet want to configure.
    if name in __all__:
        return getattr(importlib.import_module("goodput.attachment"), name)
    raise AttributeError(f"module 'goodput' has no attribute {name!r}")
