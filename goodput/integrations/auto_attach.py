"""`--auto-attach`: attach the framework of a script that does not do so itself."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from goodput.harness.protocol.worker import AutoAttached, Warned
from goodput.harness.worker.agent_client import AgentClient
from goodput.utils.imports import after_import
from goodput.utils.versions import installed

# The module that has the framework's loop, the adapter, and what pip calls the framework.
_PRETRAINING = (
    ("megatron.training.training", "megatron.loop", "megatron-core"),
    ("torchtitan.trainer", "torchtitan", "torchtitan"),
    ("olmo_core.train", "olmo_core", "ai2-olmo-core"),
)


def watch(agent: AgentClient) -> None:
    """It imports no framework, and acts only when training starts."""

    def before(module: str, method: str, attach: Callable[[Any, bool], bool]) -> None:
        kind = sys.modules[module].Trainer
        original = getattr(kind, method)

        @functools.wraps(original)
        def attach_first(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            from goodput.attachment import can_attach_another

            if not attach(trainer, not agent.attached or can_attach_another()):
                agent.send(Warned("--auto-attach cannot attach a Trainer while other attached state is being trained"))
            else:
                agent.send(AutoAttached(f"the {type(trainer).__name__} of {installed(module.partition('.')[0])}"))
            return original(trainer, *args, **kwargs)

        setattr(kind, method, attach_first)

    for module, method, attach in (
        ("transformers.trainer", "train", _huggingface),
        ("lightning.pytorch.trainer.trainer", "fit", _lightning),
        ("pytorch_lightning.trainer.trainer", "fit", _lightning),
    ):
        after_import(module, functools.partial(before, module, method, attach))
    for module, adapter, distribution in _PRETRAINING:
        after_import(module, functools.partial(_install, agent, adapter, distribution))


def _install(agent: AgentClient, adapter: str, distribution: str) -> None:
    importlib.import_module(f"goodput.integrations.{adapter}").install()
    agent.when_ready(lambda: agent.send(AutoAttached(installed(distribution))) if agent.attached else None)


def _huggingface(trainer: Any, is_free: bool) -> bool:
    from goodput.integrations.huggingface import attach, is_attached

    if is_free and not is_attached(trainer):
        attach(trainer)
    return is_attached(trainer)


def _lightning(trainer: Any, is_free: bool) -> bool:
    from goodput.integrations.lightning import Goodput

    has_it = any(isinstance(each, Goodput) for each in trainer.callbacks)
    if is_free and not has_it:
        trainer.callbacks.append(Goodput())
    return is_free or has_it
