"""What TRL's trainers carry from step to step, beyond a `Trainer`'s own state."""

import itertools
import os
from typing import Any

from torch import Tensor
from transformers.trainer_utils import has_length

import goodput
from goodput.checkpoint.state.generators import set_shufflers, shuffler_states
from goodput.errors import GoodputError
from goodput.utils.versions import require_names

COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")
KNOWN = ("GRPOTrainer", "AsyncGRPOTrainer")
"""Those that write files of their own into a checkpoint, all of which is saved here."""


def inner_loader(loader: Any) -> Any:
    """Of a wrapper that gives each batch once for each micro-step, and so has none left over at the end of a step."""
    return loader.dataloader if type(loader).__name__ == "_RepeatBatchDataLoader" else loader


def clear_server(trainer: Any) -> None:
    """Remove what earlier attempts of `AsyncGRPOTrainer` have left in a vLLM server that outlived them.

    This attempt gives their version numbers to other weights. vLLM refuses a second adapter of the same name, and it
    would take the prefixes that it has cached under a version for those of the new weights.
    """
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if not is_restart or not trainer.accelerator.is_main_process or goodput.rehearsing():
        return
    import requests  # it comes with TRL, which a plain Trainer's job may lack

    require_names(trainer, "vllm_client _lora_name", "trl", "1.20")
    client = trainer.vllm_client
    client.wait_for_server_ready()
    models = requests.get(f"{client.server_url}/v1/models", timeout=client.timeout)
    for model in models.json()["data"] if models.ok else ():
        if model.get("id", "").startswith(f"{trainer._lora_name}-v"):
            client.unload_lora_adapter(model["id"])
    reset = requests.post(f"{client.server_url}/reset_prefix_cache?reset_running_requests=true", timeout=client.timeout)
    if not reset.ok or b"false" in reset.content:  # newer servers answer {"success": ...}, and older ones nothing
        raise GoodputError(
            f"the server at {client.server_url} did not reset its prefix cache (status {reset.status_code}), which may "
            "hold what discarded weights have computed; it needs VLLM_SERVER_DEV_MODE=1, as TRL's weight sync does"
        )


class Rollouts:
    """Those that later steps will train on again, and the generator that shuffles the prompts."""

    NAME = "rollouts"

    def __init__(self, trainer: Any) -> None:
        require_names(trainer, "_buffered_inputs args.gradient_accumulation_steps", "trl", "1.20")
        self._trainer = trainer
        self._counter = "_step" if hasattr(trainer, "_step") else "_buffer_step"
        require_names(trainer, self._counter, "trl", "1.20")
        self._loader: Any = None
        self._epoch = -1
        self._shufflers: list[list[Tensor]] = [[], []]
        """Their states at the start of `_epoch`, and since it has been shuffled."""
        self._is_restored = False

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        step = getattr(trainer, self._counter)
        args = trainer.args
        reuse = getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps
        are_needed = step % (reuse * getattr(trainer, "num_iterations", 1))
        if self._loader is not None and not self._is_restored:
            self._shufflers[1] = shuffler_states([self._loader])
        inputs = trainer._buffered_inputs if are_needed else None
        return {"step": step, "inputs": inputs, "epoch": self._epoch, "shufflers": self._shufflers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        setattr(self._trainer, self._counter, state["step"])
        self._trainer._buffered_inputs = state["inputs"]
        self._epoch = state["epoch"]
        self._shufflers = state["shufflers"]
        self._is_restored = True

    def begin_epoch(self, epoch: int, loader: Any) -> None:
        """TRL's sampler is seeded once, so an epoch's order depends on the epochs before it."""
        if self._is_restored:
            set_shufflers([loader], self._shufflers[epoch != self._epoch])
        self._loader = loader
        self._epoch = epoch
        self._is_restored = False
        self._shufflers = [shuffler_states([loader]), []]

    def skip(self) -> None:
        """The next step that trains makes new ones."""
        setattr(self._trainer, self._counter, getattr(self._trainer, self._counter) + 1)
        self._trainer._buffered_inputs = None

    @staticmethod
    def resized(old: list[Any]) -> Any:
        """At another size, new rollouts are made."""
        return old[0] | {"inputs": None}


class AsyncRollouts:
    """Which prompts `AsyncGRPOTrainer` has used, and the version of its policy. Only its first rank knows."""

    NAME = "async_rollouts"
    is_optional = True

    def __init__(self, trainer: Any) -> None:
        require_names(trainer, "_trained_groups _dropped_groups model_version rollout_worker", "trl", "1.20")
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        if not trainer.accelerator.is_main_process:
            return {}
        used = trainer._trained_groups | trainer._dropped_groups
        gap = next(group for group in itertools.count() if group not in used)
        return {
            "next": trainer.rollout_worker._loop_kwargs["dataset_start_index"] + gap,
            "used_after": sorted(group - gap for group in used if group > gap),
            "version": trainer.model_version,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        if not (state and trainer.accelerator.is_main_process):
            return
        if has_length(trainer.train_dataset):  # it cannot seek in a stream
            arguments = {"dataset_start_index": state["next"], "consumed_groups": state["used_after"]}
            trainer.rollout_worker._loop_kwargs.update(arguments)
            trainer._dropped_groups.update(state["used_after"])
            trainer._groups_before_resume = state["next"]
        trainer.model_version = state["version"]
        trainer.rollout_worker.update_model_version(state["version"])
