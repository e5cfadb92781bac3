"""For transformers' `Trainer`:

from goodput.integrations.huggingface import attach
attach(trainer).train()
"""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

import goodput
from goodput.errors import StateError

T = TypeVar("T", bound=Trainer)

_PROGRESS = (
    *("global_step", "epoch", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


def attach(trainer: T, state: Mapping[str, Any] | None = None, **options: Any) -> T:
    """Have `trainer.train()` restore the run's newest state, and keep saving it. Call on all ranks.

    `state` is anything else to attach, and `options` are those of `goodput.attach`.
    """
    if not hasattr(trainer, "_run_epoch"):
        raise StateError("this transformers is too old for goodput's integration; upgrade it to 5.27 or later")
    if trainer.is_deepspeed_enabled:
        raise StateError("DeepSpeed keeps its own state, which goodput cannot attach; use DDP or FSDP2")
    trainer.add_callback(_Attachment(trainer, state or {}, options))
    return trainer


class _Progress:
    """The Trainer's counters and its callbacks' attributes, as it would write them to `trainer_state.json`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, str]:
        counters = {name: getattr(self._trainer.state, name) for name in _PROGRESS}
        callbacks = {name: callback.state().get("attributes", {}) for name, callback in self._callbacks().items()}
        return {"json": json.dumps([counters, callbacks], default=float)}

    def load_state_dict(self, state: dict[str, str]) -> None:
        counters, callbacks = json.loads(state["json"])
        vars(self._trainer.state).update(counters)
        for name, callback in self._callbacks().items():
            vars(callback).update(callbacks.get(name, {}))

    def _callbacks(self) -> dict[str, ExportableState]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


class _Attachment(TrainerCallback):
    """A step is complete when the next is about to fetch its data, so it includes its logging and evaluation."""

    def __init__(self, trainer: Trainer, state: Mapping[str, Any], options: dict[str, Any]) -> None:
        self._trainer: Any = trainer
        self._state, self._options = state, options
        self._run: goodput.Run | None = None
        self._resuming = self._stepped = False
        self._loss: Tensor | float = 0.0
        self._wrap("_prepare_for_training", self._prepare)
        self._wrap("_run_epoch", self._run_epoch)
        self._wrap("_load_rng_state", self._load_generators)
        self._wrap("get_batch_samples", self._fetch)
        self._wrap("training_step", self._train)
        self._wrap("evaluate", functools.partial(self._in_phase, "eval"))
        self._wrap("_save_checkpoint", functools.partial(self._in_phase, "save"))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._attached.record(loss=self._loss)
        self._loss, self._stepped = 0.0, True

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._complete_step()
        self._attached.finish()

    @property
    def _attached(self) -> goodput.Run:
        assert self._run is not None
        return self._run

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self._trainer, name)
        setattr(self._trainer, name, functools.wraps(original)(functools.partial(around, original)))

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared, trainer = original(*args, **kwargs), self._trainer
        state = {
            "model": trainer.model_wrapped,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),  # inside Accelerate's wrapper
            "scheduler": trainer.lr_scheduler,
            "trainer": goodput.replicated(_Progress(trainer)),
        }
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        self._run = goodput.attach({**state, **self._state}, **self._options)
        self._resuming = self._run.restored
        return prepared

    def _run_epoch(self, original: Callable[..., None], **loop: Any) -> None:
        """On a resume, steer the Trainer's own way of skipping what it has done."""
        self._complete_step()
        trainer = self._trainer
        if self._resuming:
            epochs, steps = divmod(trainer.state.global_step, loop["num_update_steps_per_epoch"])
            if trainer.state.global_step >= trainer.state.max_steps:
                trainer.control.should_training_stop = True
            if loop["epoch"] < epochs or trainer.control.should_training_stop:
                return
            batches = 0 if trainer.args.ignore_data_skip else steps * trainer.args.gradient_accumulation_steps
            loop |= {"epochs_trained": epochs, "steps_trained_in_current_epoch": batches, "resume_from_checkpoint": ""}
        original(**loop)
        self._resuming = False

    def _load_generators(self, original: Callable[[str], None], checkpoint: str) -> None:
        if self._resuming:
            self._attached.restore_generators()
        else:
            original(checkpoint)

    def _fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._complete_step()
        return self._in_phase("data", original, *args, **kwargs)

    def _train(self, original: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        text = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        if isinstance(text, Tensor):
            self._attached.record(tokens=text.numel(), sequence_length=text.shape[-1])
        loss = original(model, inputs, *args, **kwargs)
        self._loss = self._loss + loss.detach()  # each is already divided by the number that a step accumulates
        return loss

    def _in_phase(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._run is None:
            return original(*args, **kwargs)
        with self._run.phase(name):
            return original(*args, **kwargs)

    def _complete_step(self) -> None:
        if self._stepped:
            self._stepped = False
            self._attached.step_done()
