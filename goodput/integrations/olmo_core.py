"""OLMo-core under `--auto-attach`."""

import functools
from typing import Any

import torch
from olmo_core import train
from olmo_core.distributed.utils import get_world_size
from olmo_core.train.callbacks import Callback

from goodput.attachment import OwnState, attach_framework
from goodput.integrations.adapters import Stateful, around, as_phase, is_unfinished, refuse_if
from goodput.run import FrameworkRun
from goodput.utils.versions import require_names

TESTED = "3.0"
_NAMES = (
    "_fit_epoch _iter_batches maybe_load_checkpoint checkpointer.find_checkpoints steps_to_skip global_train_petaflops "
    "record_metric train_module.optim_step data_loader _single_thread_pool _error _metrics _metrics_consistent"
)
_OF_THE_PROCESS = ("rng", "world_size")  # goodput saves the generators itself


def install() -> None:
    around(train.Trainer, "fit")(_fit)


def _fit(original: Any, trainer: Any) -> None:
    require_names(trainer, _NAMES, "ai2-olmo-core", TESTED)
    module = trainer.train_module
    refuse_if(not (hasattr(module, "model") and hasattr(module, "optim")), f"OLMo-core's {type(module).__name__}")
    trainer.add_callback("goodput", _Goodput())
    trainer.callbacks["goodput"].attach()
    original(trainer)


class _Goodput(Callback):  # type: ignore[misc]
    run: FrameworkRun
    _flops_per_token = 0.0

    def attach(self) -> None:
        trainer = self.trainer
        module = trainer.train_module
        state = {"model": module.model, "optimizer": module.optim, "trainer": Stateful(self._get, self._put)}
        own = OwnState(self._newest_step(), self._load_own)
        self.run = run = attach_framework(state, own, lambda: self._flops_per_token)
        trainer.load_strategy = train.LoadStrategy.never
        callbacks = trainer.callbacks.values()
        run.restart_warm_while(lambda: any(is_unfinished(getattr(each, "_future", None)) for each in callbacks))
        around(trainer, "_fit_epoch")(lambda epoch: run.drive(functools.partial(self._train, epoch)))
        around(trainer, "_iter_batches")(self._batches)
        around(trainer, "record_metric")(self._record_metric)
        around(module, "optim_step")(self._update)
        for name in ("save_checkpoint", "save_checkpoint_async"):
            around(trainer, name)(self._save_own)
        for callback in callbacks:
            if hasattr(callback, "perform_eval"):
                as_phase(run, "eval", callback, "perform_eval")

    def pre_step(self, batch: Any) -> None:
        trainer = self.trainer
        tokens = trainer.data_loader.global_num_tokens_in_batch(batch)
        if tokens:
            self._flops_per_token = (trainer.train_module.global_num_flops_in_batch(batch) or 0) / tokens
            self.run.record(tokens=tokens / get_world_size())

    def _train(self, epoch: Any) -> None:
        while not self.trainer.training_complete:
            epoch()
        self.run.reached(self.step)

    def _batches(self, original: Any) -> Any:
        """A step is complete when the next batch is asked for."""
        batches = original()
        is_resumed = self.trainer.data_loader.batches_processed > 0
        while True:
            self.run.reached(self.step)
            # A new iterator draws a seed, which in the middle of an epoch the saved run had drawn already.
            with self.run.phase("data"), torch.random.fork_rng([], enabled=is_resumed):
                batch = next(batches, None)
            is_resumed = False
            if batch is None:
                return
            if self.run.skip:
                skipped = train.common.StepSkipRange(self.step + 1, self.step + 2)
                self.trainer.steps_to_skip = [*(self.trainer.steps_to_skip or ()), skipped]
            yield batch

    def _update(self, original: Any) -> None:
        original()
        self.run.end_rehearsed_step()

    def _record_metric(self, original: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if name == train.common.TRAIN_CE_LOSS_METRIC:
            self.run.record(loss=value)
        original(name, value, *args, **kwargs)

    def _save_own(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.run.phase("own checkpoint"), self.run.unrecorded():  # it saves step 0 before its loop
            return original(*args, **kwargs)

    def _newest_step(self) -> int:
        trainer = self.trainer
        if trainer.no_checkpoints or trainer.load_strategy == train.LoadStrategy.never:
            return 0
        try:
            return max((step for step, _ in trainer.checkpointer.find_checkpoints(trainer.save_folder)), default=0)
        except FileNotFoundError:
            return 0

    def _load_own(self) -> int:
        """As `fit` begins."""
        trainer = self.trainer
        if not (
            trainer.no_checkpoints or trainer.checkpoint_loaded or trainer.load_strategy == train.LoadStrategy.never
        ):
            trainer.maybe_load_checkpoint(trainer.save_folder, load_trainer_state=True, load_optim_state=True)
            if trainer.load_path is not None and not trainer.checkpoint_loaded:
                trainer.maybe_load_checkpoint(trainer.load_path)
            if trainer.load_strategy == train.LoadStrategy.always and not trainer.checkpoint_loaded:
                raise FileNotFoundError(f"there is no checkpoint in {trainer.save_folder} or {trainer.load_path}")
        return int(self.step)

    def _get(self) -> dict[str, Any]:
        return {name: value for name, value in self.trainer.state_dict().items() if name not in _OF_THE_PROCESS}

    def _put(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        trainer.load_state_dict(trainer.state_dict() | state)
        if trainer._single_thread_pool:  # what it was reducing has failed with the step
            trainer._single_thread_pool.submit(int).result()
        trainer._error = None
        trainer._metrics.clear()
        trainer._metrics_consistent = None  # a replacement asks all ranks, so each must
