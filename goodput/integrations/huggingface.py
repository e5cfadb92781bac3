"""For transformers' `Trainer`:

attach(trainer).train()
"""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, skip_first_batches
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import BatchSampler
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import has_length

import goodput
from goodput.attachment import attach_trainer
from goodput.errors import StateError
from goodput.integrations.resizing import with_own_key
from goodput.integrations.trainer_state import (
    LoopState,
    Position,
    Progress,
    batch_sizes,
    callbacks_modules,
    require_known_state,
    shard_batches,
    start_evaluation_workers,
    whole_checkpoint,
    without_skipping,
)
from goodput.integrations.trl import AsyncRollouts, Rollouts, clear_server
from goodput.utils.console import say
from goodput.utils.versions import require_names

T = TypeVar("T", bound=Trainer)

_PRIVATE_NAMES = (
    "_prepare_for_training _run_epoch _load_rng_state _save_checkpoint _clip_grad_norm _get_grad_norm "
    "_finalize_training get_batch_samples get_total_train_batch_size"
)
_LOOP_ARGUMENTS = {"epoch", "train_dataloader", "steps_in_epoch", "num_update_steps_per_epoch", "epochs_trained"}
_LOOP_ARGUMENTS |= {"steps_trained_in_current_epoch", "resume_from_checkpoint"}


def attach(trainer: T, state: Mapping[str, Any] | None = None, **options: Any) -> T:
    """Have `trainer.train()` restore the run's newest state, and keep saving it. Call on all ranks.

    It attaches the model, optimizer, scheduler and gradient scaler, `trainer.state`'s counters and log history, the
    state of callbacks, any model that a callback updates, and the sums from which the Trainer reports its loss.

    At another batch size or number of ranks, a run of `num_train_epochs` takes as many steps as its remaining samples
    need, and the Trainer's own learning-rate schedules keep their place. An iterable dataset can skip only whole
    batches, so some of its samples may be repeated.

    `state` is anything else to attach, and `options` are those of `goodput.attach`. Give it, if only as `{}`, for a
    subclass that writes files of its own into its checkpoints.
    """
    require_names(trainer, _PRIVATE_NAMES, "transformers", "5.8 to 5.27")
    if missing := _LOOP_ARGUMENTS - inspect.signature(Trainer._run_epoch).parameters.keys():
        raise StateError(f"this transformers' Trainer._run_epoch takes no {min(missing)}; use transformers 5.8 to 5.27")
    if trainer.args.auto_find_batch_size:
        raise StateError("auto_find_batch_size starts training again, which goodput cannot follow; set a batch size")
    if state is None:
        require_known_state(trainer)
    trainer.add_callback(_Attachment(trainer, state or {}, options))
    return trainer


def is_attached(trainer: Trainer) -> bool:
    return any(isinstance(each, _Attachment) for each in trainer.callback_handler.callbacks)


class _Attachment(TrainerCallback):
    """A step is complete when the next is about to fetch its data, so it includes its logging and evaluation."""

    def __init__(self, trainer: Trainer, state: Mapping[str, Any], options: dict[str, Any]) -> None:
        self._trainer: Any = trainer
        self._state = state
        self._options = options
        self._run: goodput.Run | None = None
        self._begin_training()
        self._wrap("train", self._train_from_whole_checkpoint)
        self._wrap("_finalize_training", self._finalize)
        self._wrap("_prepare_for_training", self._prepare)
        self._wrap("_run_epoch", self._run_epoch)
        self._wrap("_load_rng_state", self._load_generators)
        self._wrap("get_batch_samples", self._fetch)
        self._wrap("training_step", self._train)
        self._wrap("compute_loss", self._count_rollout_tokens)
        self._wrap("_clip_grad_norm", self._unless_skipped)
        self._wrap("_get_grad_norm", self._unless_skipped)
        self._wrap("evaluate", functools.partial(self._in_phase, "eval"))
        self._wrap("_save_checkpoint", functools.partial(self._in_phase, "save"))

    def _begin_training(self) -> None:
        self._progress = Progress(self._trainer)
        self._position = Position()
        self._steps_left: list[int] = []  # the samples in each, last first; empty if the epoch has no known length
        self._resuming = False
        self._stepped = False
        self._rewinds = False
        self._is_over = False
        self._has_exact_place = False
        self._loss: Tensor | float = 0.0
        self._rollouts = Rollouts(self._trainer) if hasattr(self._trainer, "_buffered_inputs") else None
        self._batches: Any = None
        """The epoch's iterator, which is kept so that a run which ends in mid-epoch keeps its place."""

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._attached.skip:  # a gradient scaler refuses a step without gradients
            optimizer = self._trainer.optimizer
            self._undo_skip = functools.partial(setattr, optimizer, "step", optimizer.step)
            optimizer.step = lambda: None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._attached.skip:
            self._undo_skip()
        else:
            self._attached.record(loss=self._loss)
        self._loss = 0.0
        self._stepped = True
        if len(self._steps_left) == 1:
            self._begin_epoch(self._position.epoch + 1)
        else:
            self._position.samples += self._steps_left.pop() if self._steps_left else self._position.step_size

    def on_train_end(self, *_: Any, **__: Any) -> None:
        state = self._trainer.state
        if self._trainer.control.should_training_stop and state.global_step < state.max_steps:
            self._progress.stopped_in = self._attached.attempt
        self._complete_step()
        self._attached.finish()
        self._batches = None

    @property
    def _attached(self) -> goodput.Run:
        assert self._run is not None
        return self._run

    def _wrap(self, name: str, around: Callable[..., Any]) -> None:
        original = getattr(self._trainer, name)
        setattr(self._trainer, name, functools.wraps(original)(functools.partial(around, original)))

    def _train_from_whole_checkpoint(
        self, original: Callable[..., Any], resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self._begin_training()
        return original(whole_checkpoint(self._trainer, resume_from_checkpoint), *args, **kwargs)

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        trainer = self._trainer
        self._loop = loop = LoopState(trainer, prepared[1])
        state = {
            "model": trainer.model_wrapped,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),  # inside Accelerate's wrapper
            "scheduler": trainer.lr_scheduler,
            "trainer": goodput.replicated(self._progress),
            LoopState.NAME: goodput.per_rank(loop),
            **callbacks_modules(trainer),
        }
        options = dict(self._options)
        options["on_resize"] = with_own_key(options.get("on_resize"), LoopState.NAME, LoopState.resized)
        if trainer.is_deepspeed_enabled:  # the engine has it
            del state["optimizer"]
        if trainer.accelerator.scaler is not None:
            state["scaler"] = trainer.accelerator.scaler
        if self._rollouts:
            state[Rollouts.NAME] = goodput.per_rank(self._rollouts)
            options["on_resize"] = with_own_key(options["on_resize"], Rollouts.NAME, Rollouts.resized)
        if hasattr(trainer, "_trained_groups"):
            clear_server(trainer)
            state[AsyncRollouts.NAME] = goodput.per_rank(AsyncRollouts(trainer))
            options["on_resize"] = with_own_key(options["on_resize"], AsyncRollouts.NAME, lambda old: old[0])
        stage = attach_trainer({**state, **self._state}, **options)
        self._run = stage.run
        self._is_over = stage.holds_to_stop(self._progress.stopped_in) or self._progress.is_out_of_patience
        self._progress.stopped_in = None
        self._resuming = self._run.restored
        loop.show_progress(self._run.heartbeat)
        return prepared

    def _finalize(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        self._loop.end_training()
        return original(trial, samples, start_time - self._loop.earlier_seconds)

    def _run_epoch(self, original: Callable[..., None], **loop: Any) -> None:
        """The Trainer counts its epochs from 0, and those that are done are passed over."""
        self._complete_step()
        trainer = self._trainer
        state = self._trainer.state
        if self._progress.position is not self._position:
            self._find_position(loop)
            self._resume_loop()
        # With fewer steps to an epoch than it had, a run of a given number of steps needs more epochs.
        goes_on = loop["epoch"] + 1 >= state.num_train_epochs and trainer.args.max_steps > 0 and self._attached.restored
        while self._position.epoch <= loop["epoch"] or goes_on:
            epoch = self._position.epoch
            if state.global_step >= state.max_steps or self._is_over:
                trainer.control.should_training_stop = True
            if trainer.control.should_training_stop:
                return
            if self._rollouts:
                self._rollouts.begin_epoch(epoch, loop["train_dataloader"])
            with without_skipping(trainer) if self._has_exact_place else contextlib.nullcontext():
                original(**self._rest_of_epoch(loop | {"epoch": epoch}))
            self._resuming = False
            self._has_exact_place = False
            if not trainer.control.should_training_stop:
                self._begin_epoch(epoch + 1)

    def _begin_epoch(self, epoch: int) -> None:
        self._progress.position = self._position = Position(epoch, 0, self._position.step_size)
        self._steps_left = []
        self._batches = None

    def _resume_loop(self) -> None:
        position = self._position
        if self._resuming:
            self._loop.resume_totals()
            self._has_exact_place = not position.resized and self._loop.resume_data(in_epoch=position.samples > 0)
            self._rewinds = hasattr(self._trainer, "_trained_groups")  # whose one epoch of rollouts begins again
            start_evaluation_workers(self._trainer)
            self._attached.restore_generators()

    def _find_position(self, loop: dict[str, Any]) -> None:
        trainer = self._trainer
        state = self._trainer.state
        per_epoch = loop["num_update_steps_per_epoch"]
        step_size = trainer.get_total_train_batch_size(trainer.args)
        epochs, steps = divmod(state.global_step, per_epoch)
        position = self._progress.position or Position(epochs, steps * step_size, step_size)
        resized = position.step_size != step_size
        position.step_size = step_size
        position.samples *= not trainer.args.ignore_data_skip
        position.resized = position.samples > 0 and (position.resized or resized)
        self._progress.position = self._position = position
        if self._resuming and trainer.args.max_steps <= 0:  # the Trainer has counted as if it always had this size
            self._rest_of_epoch(loop | {"epoch": position.epoch}, quiet=True)
            counted = (position.epoch + 1) * per_epoch - len(self._steps_left)
            state.max_steps += state.global_step - counted
            if resized and isinstance(schedule := trainer.lr_scheduler, LambdaLR):
                schedule.last_epoch = counted - 1
                with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
                    schedule.step()

    def _rest_of_epoch(self, loop: dict[str, Any], *, quiet: bool = False) -> dict[str, Any]:
        """The arguments with which `Trainer._run_epoch` goes on from the position."""
        position = self._position
        accumulated = self._trainer.args.gradient_accumulation_steps
        loader = loop["train_dataloader"]
        batch = position.step_size // accumulated
        skipped = position.samples // batch
        sizes = [batch] * (loop["steps_in_epoch"] - skipped) if has_length(loader) else []
        if position.resized:
            if dealt := _reshard_rest_of_epoch(loader, position, batch):
                loader, sizes = dealt
            else:
                loader = getattr(self._trainer, "get_resumed_dataloader", skip_first_batches)(loader, skipped)
                if (again := position.samples % batch) and self._trainer.is_world_process_zero() and not quiet:
                    say(f"this data loader can skip only whole batches, so {again} samples are trained on twice")
            batches = len(sizes) or loop["steps_in_epoch"]
            steps = math.ceil(batches / accumulated)
            skipped = 0
            self._rewinds = True
            loop = loop | {"train_dataloader": loader, "steps_in_epoch": batches, "num_update_steps_per_epoch": steps}
        self._steps_left = [sum(sizes[at : at + accumulated]) for at in range(0, len(sizes), accumulated)][::-1]
        if not self._resuming:
            return loop
        return loop | {
            "epochs_trained": position.epoch,
            "steps_trained_in_current_epoch": skipped,
            "resume_from_checkpoint": "",
        }

    def _load_generators(self, original: Callable[[str], None], checkpoint: str) -> None:
        if not self._resuming:
            original(checkpoint)
        elif not self._has_exact_place:
            self._attached.restore_generators()

    def _fetch(self, original: Callable[..., Any], epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self._complete_step()
        self._batches = epoch_iterator
        batches = self._in_phase("data", original, epoch_iterator, *args, **kwargs)
        if self._rewinds:  # a new iterator draws a seed, which the saved run had drawn already
            self._rewinds = False
            self._attached.restore_generators()
        return batches

    def _train(self, original: Callable[..., Tensor], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._attached.skip:
            if self._rollouts:
                self._rollouts.skip()
            return torch.zeros((), device=self._trainer.args.device)
        text = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
        if isinstance(text, Tensor):
            self._attached.record(tokens=text.numel(), sequence_length=text.shape[-1])
        loss = original(model, inputs, *args, **kwargs)
        self._loss = self._loss + loss.detach()  # each is already divided by the number that a step accumulates
        return loss

    def _count_rollout_tokens(
        self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._run and model.training and isinstance(inputs, Mapping) and "input_ids" not in inputs:
            parts = [part for name in ("prompt_ids", "completion_ids") if isinstance(part := inputs.get(name), Tensor)]
            if parts:
                self._run.record(tokens=sum(map(Tensor.numel, parts)), sequence_length=sum(p.shape[-1] for p in parts))
        return original(model, inputs, *args, **kwargs)

    def _unless_skipped(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return None if self._attached.skip else original(*args, **kwargs)

    def _in_phase(self, name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._run is None:
            return original(*args, **kwargs)
        with self._run.phase(name):
            return original(*args, **kwargs)

    def _complete_step(self) -> None:
        if self._stepped:
            self._stepped = False
            self._attached.step_done()


def _reshard_rest_of_epoch(loader: Any, position: Position, batch: int) -> tuple[Any, list[int]] | None:
    """A loader of the samples that the epoch has left, and the sizes of its batches over all ranks."""
    shard = whole = getattr(loader, "batch_sampler", None)
    rank = 0
    ranks = 1
    if isinstance(shard, BatchSamplerShard):
        whole = shard.batch_sampler
        rank = shard.process_index
        ranks = shard.num_processes
    if not (isinstance(loader, DataLoaderShard) and isinstance(whole, BatchSampler)):
        return None
    loader.set_epoch(position.epoch)
    order = list(whole.sampler)[position.samples :]  # which does not depend on the number of ranks
    if not (sizes := batch_sizes(len(order), batch, ranks, drop_last=whole.drop_last)):
        return None
    rest = skip_first_batches(loader, 0)
    rest.batch_sampler.batch_sampler = shard_batches(order, sizes, rank, ranks)
    return rest, sizes
