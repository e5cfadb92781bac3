"""For Lightning's `Trainer`:

trainer = lightning.Trainer(callbacks=[Goodput()])
"""

import contextlib
import functools
import signal
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from goodput import torch_private
from goodput.attachment import attach_trainer
from goodput.checkpoint.state.generators import (
    generators_as_json,
    inside_loaders,
    set_generators_from_json,
    set_shufflers,
    shuffler_states,
)
from goodput.checkpoint.state.loaders.tracking import TrackedLoader
from goodput.integrations.resizing import with_own_key
from goodput.utils.console import warn
from goodput.utils.versions import require_names

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
else:
    Callback = object
    Trainer = Any

_OURS = "lightning"
_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_PRIVATE_NAMES = (
    "_checkpoint_connector._loaded_checkpoint fit_loop._combined_loader fit_loop._data_fetcher "
    "fit_loop._load_combined_loader_states fit_loop._should_accumulate fit_loop.epoch_loop._batches_that_stepped "
    "fit_loop.epoch_loop.on_run_start fit_loop.epoch_loop.automatic_optimization.optim_progress"
)


class Position:
    """Lightning's counters and the place in the data, as they are before the batch that is about to be trained on.

    A `DataLoader` is put back at its place. For any other iterable, a resume begins the epoch again with the generators
    as they were then. One that has a state is given it, and the rest are read up to the place.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit_generators = generators_as_json()
        self._epoch_generators = ""
        self._shufflers: list[Tensor] = []
        self._loader_states: dict[int, list[Any]] = {}  # by the number of batches that had been fetched
        self._restored: dict[str, Any] | None = None
        self._tracked: list[TrackedLoader] = []
        self._places: list[Any] | None = None
        """From a restore, until the loaders have been put there."""
        self._is_at_place = False
        self._metrics: dict[str, Tensor] = {}
        """From a restore, until Lightning has cleared its own for the last time."""
        self._sums: dict[str, list[Tensor]] = {}
        """Of the metrics that are averaged over the epoch: the part from before the restore."""
        self._heartbeat: Callable[[], None] = lambda: None
        self.stopped_in: int | None = None
        """The attempt in which a callback ended training early."""
        self.in_epoch = False

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        counters = {name: each.state_dict() for name, each in self._counters().items()}
        if self.in_epoch:
            counters["batch"]["is_last_batch"] = False
            for span in ("total", "current"):
                counters["batch"][span]["ready"] -= 1
                counters["epoch"][span]["ready"] -= 1
                counters["epoch"][span]["started"] -= 1
        return {
            "counters": counters,
            "in_epoch": self.in_epoch,
            "logged_steps": trainer.fit_loop.epoch_loop._batches_that_stepped,
            "generators": [self._fit_generators, self._epoch_generators],
            "shufflers": self._shufflers,
            "loaders": self._loader_states.get(counters["batch"]["current"]["ready"]),
            "places": self._places or self._current_places(),
            "metrics": self._metrics
            | {name: value for name, value in trainer.callback_metrics.items() if isinstance(value, Tensor)},
            "sums": self._current_sums() if self.in_epoch else {},
            "stopped_in": self.stopped_in,
            "tracking": [each.track_running_stats for each in self._norms()],
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state if state["in_epoch"] else None
        self._fit_generators, self._epoch_generators = state["generators"]
        self._places = state.get("places")
        self._sums = state.get("sums", {})
        self._metrics = state.get("metrics", {})
        self.stopped_in = state.get("stopped_in")
        self._trainer.fit_loop.epoch_loop._batches_that_stepped = state["logged_steps"]
        for name, counter in self._counters().items():
            counter.load_state_dict(state["counters"][name])
        for name, part in self._parts().items():
            if saved := state["parts"].get(name):
                part.load_state_dict(saved)
        for norm, tracks in zip(self._norms(), state.get("tracking", ()), strict=False):
            norm.track_running_stats = tracks
        for callback in self._trainer.callbacks:
            if hasattr(callback, "finetune_function"):
                callback._restarting = False  # or it would put back the optimizer's groups as they first were
                if self._restored:  # it has done its work for this epoch
                    callback.on_train_epoch_start = lambda *_, done=callback: delattr(done, "on_train_epoch_start")

    @staticmethod
    def resized(old: list[Any]) -> Any:
        return old[0] | {"places": None, "sums": {}}

    def before_loaders(self, heartbeat: Callable[[], None], *, is_restored: bool) -> None:
        fit = self._trainer.fit_loop
        self._heartbeat = heartbeat
        if is_restored:  # a random split must come out as it did
            set_generators_from_json(self._fit_generators)
        load = type(fit)._load_combined_loader_states

        def before_first_iterator() -> None:
            load(fit)
            self._track()
            if self._restored and not self._trainer.current_epoch:  # that iterator is the first epoch's
                self._load_loaders()

        fit._load_combined_loader_states = before_first_iterator
        fit._combined_loader = None  # a Tuner leaves one behind, which is being iterated

    def start_epoch(self, start: Callable[[], None]) -> None:
        fit = self._trainer.fit_loop
        restored = self._restored
        fetcher = fit._data_fetcher
        loaders = fit._combined_loader.flattened
        self._trainer._logger_connector._callback_metrics.update(self._metrics)
        self._metrics = {}
        if self._trainer.current_epoch:
            self._load_loaders()
        if restored and not self._is_at_place:
            set_generators_from_json(self._epoch_generators)
            set_shufflers(loaders, restored["shufflers"])
        self._epoch_generators, self._shufflers = generators_as_json(), shuffler_states(loaders)
        self._loader_states = {}
        self._restored = None
        self.in_epoch = True
        start()
        if not restored:
            self._sums = {}
            return
        done = restored["counters"]["batch"]["current"]["ready"]
        if self._is_at_place or restored["loaders"]:
            fetcher.fetched += done
        else:
            for _ in range(done):
                next(fetcher, None)
                self._heartbeat()
        for name, counter in self._counters().items():
            if name != "epoch":  # the start of the epoch has reset the others
                counter.load_state_dict(restored["counters"][name])

    def add_earlier_metrics(self) -> None:
        """Call after each batch. Lightning makes a metric only when it is first logged."""
        results = self._trainer.fit_loop.epoch_loop._results
        for name in self._sums.keys() & results.keys() if self._sums else ():
            metric, (value, samples) = results[name], self._sums.pop(name)
            meta = metric.meta
            combine = torch.maximum if meta.is_max_reduction else torch.minimum if meta.is_min_reduction else torch.add
            metric.value = combine(value.to(metric.value), metric.value)
            if meta.is_mean_reduction:
                metric.cumulated_batch_size = metric.cumulated_batch_size + samples.to(metric.cumulated_batch_size)

    def note_loaders(self) -> None:
        fit = self._trainer.fit_loop
        loaders = fit._combined_loader.flattened
        # That wrapper hides its sampler's state, and shuffles anew each time that a loader's state is loaded.
        if any(
            type(each).__name__ == "DistributedSamplerWrapper" for each in inside_loaders(loaders, DistributedSampler)
        ):
            return
        states = fit._combined_loader._state_dicts()
        fetched = fit._data_fetcher.fetched
        if len(states) == len(loaders):
            self._loader_states = {at: each for at, each in self._loader_states.items() if at >= fetched - 2}
            self._loader_states[fetched] = states

    def _load_loaders(self) -> None:
        places = self._places
        self._places = None
        if places and len(places) == len(self._tracked):
            self._is_at_place = True
            for tracked, place in zip(self._tracked, places, strict=True):
                tracked.resume(place)
        elif self._restored and self._restored["loaders"]:
            self._trainer.fit_loop._combined_loader._load_state_dicts(self._restored["loaders"])

    def _track(self) -> None:
        """Among several loaders, one without a length could end the epoch at another batch than it did."""
        loaders = self._trainer.fit_loop._combined_loader.flattened
        are_loaders = all(isinstance(each, DataLoader) for each in loaders) and len(set(map(id, loaders))) == len(
            loaders
        )
        self._tracked = []
        if are_loaders and (
            len(loaders) == 1 or not any(isinstance(each.dataset, IterableDataset) for each in loaders)
        ):
            for loader in loaders:
                torch_private.forget_iterator(loader)
                self._tracked.append(tracked := TrackedLoader(loader, self._trainer.world_size, reads_ahead=2))
                tracked.on_read = self._heartbeat

    def _current_places(self) -> list[Any] | None:
        """The batch that is about to be trained on has been fetched, and so may the next."""
        fetcher = self._trainer.fit_loop._data_fetcher
        if not self.in_epoch:
            return [each.between_passes().as_dict() for each in self._tracked]
        prefetched = getattr(fetcher, "batches", None)
        return None if prefetched is None else [each.place(1 + len(prefetched)).as_dict() for each in self._tracked]

    def _current_sums(self) -> dict[str, list[Tensor]]:
        results = self._trainer.fit_loop.epoch_loop._results
        sums = {
            name: each for name, each in results.items() if each.is_tensor and each.meta.on_epoch and not each.has_reset
        }
        none = torch.zeros(())
        return self._sums | {
            name: [each.value, getattr(each, "cumulated_batch_size", none)] for name, each in sums.items()
        }

    def _norms(self) -> list[Any]:
        """A fine-tuning callback switches their statistics on and off."""
        return [each for each in self._trainer.lightning_module.modules() if hasattr(each, "track_running_stats")]

    def _counters(self) -> dict[str, Any]:
        loop = self._trainer.fit_loop.epoch_loop
        return {
            "epoch": self._trainer.fit_loop.epoch_progress,
            "batch": loop.batch_progress,
            "scheduler": loop.scheduler_progress,
            "automatic": loop.automatic_optimization.optim_progress,
            "manual": loop.manual_optimization.optim_step_progress,
        }

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {"precision": trainer.precision_plugin, "datamodule": trainer.datamodule}
        return {name: part for name, part in parts.items() if part} | {c.state_key: c for c in trainer.callbacks}


class Goodput(Callback):
    """The Lightning callback. It has `trainer.fit` restore the run's newest state, and keep saving it.

    It attaches the model, optimizers and schedulers, the loop's counters, the logged metrics, and the state of the
    precision plugin, the data module and the other callbacks. An iterable that is no `DataLoader` is given its state if
    it has a `state_dict`, and is otherwise read again up to its place.

    Args:
        state: Anything else to attach.
        tokens: Counts those in a batch. By default they are its `input_ids`, if it has any.
        options: Those of `goodput.attach`.
    """

    def __new__(cls, *_: Any, **__: Any) -> Self:
        """Lightning comes under two names, and each accepts only its own `Callback`."""
        packages = [sys.modules[name] for name in _PACKAGES if name in sys.modules]
        bases = [each.Callback for each in packages if not issubclass(cls, each.Callback)]
        return object.__new__(type(cls.__name__, (cls, *bases), {}))

    def __init__(
        self, state: Mapping[str, Any] | None = None, tokens: Callable[[Any], int] | None = None, **options: Any
    ) -> None:
        self._state = state or {}
        self._tokens = tokens
        self._options = options
        self._phase = contextlib.ExitStack()
        self._loss: Tensor | None = None
        self._completed = 0  # Lightning's count of optimizer steps, when our last step ended

    def on_fit_start(self, trainer: Trainer, _: Any) -> None:
        require_names(trainer, _PRIVATE_NAMES, type(trainer).__module__.partition(".")[0], "2.6")
        self._is_searching = is_searching(trainer)
        if self._is_searching:
            return
        self._position = position = Position(trainer)
        state: dict[str, Any] = {"model": trainer.strategy.model, _OURS: position}
        state |= {f"optimizer{index or ''}": each for index, each in enumerate(trainer.optimizers)}
        state |= {f"scheduler{index or ''}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)}
        state |= _callbacks_modules(trainer)
        options = dict(self._options)
        on_resize = with_own_key(options.pop("on_resize", None), _OURS, Position.resized)
        stage = attach_trainer({**state, **self._state}, on_resize=on_resize, **options)
        self.run = run = stage.run
        stoppers = [each for each in trainer.early_stopping_callbacks if 0 < each.wait_count >= each.patience]
        trainer.should_stop = stage.holds_to_stop(position.stopped_in) or bool(
            stoppers and position.stopped_in is not None
        )
        position.stopped_in = self.run.attempt if trainer.should_stop else None
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._resuming = run.restored
        if run.restored:
            trainer._checkpoint_connector._loaded_checkpoint = {}  # a `ckpt_path` is for the first start
        position.before_loaders(run.heartbeat, is_restored=run.restored)
        loop: Any = trainer.fit_loop.epoch_loop
        loop.on_run_start = functools.partial(self._start_epoch, type(loop).on_run_start.__get__(loop))
        optimization = loop.automatic_optimization
        optimization.run = functools.partial(
            self._unless_skipped, trainer, type(optimization).run.__get__(optimization)
        )

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._completed = trainer.global_step
        if callable(self._on_sigterm):  # Lightning's handler would leave before the step that all ranks agree on
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def on_train_batch_start(self, trainer: Trainer, _: Any, batch: Any, index: int) -> None:
        """A step is complete here, so that it includes the validation and the end of an epoch that follow it."""
        self._position.note_loaders()
        if self._resuming:
            self._resuming = False
            self.run.restore_generators()
        self._complete_step(trainer)
        if self._tokens:
            self.run.record(tokens=self._tokens(batch))
        elif isinstance(text := batch.get("input_ids") if isinstance(batch, Mapping) else None, Tensor):
            self.run.record(tokens=text.numel(), sequence_length=text.shape[-1])

    def on_train_batch_end(self, trainer: Trainer, _: Any, outputs: Any, batch: Any, index: int) -> None:
        self._position.add_earlier_metrics()
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1:  # already divided by the number that a step accumulates
            self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()

    def on_validation_start(self, trainer: Trainer, _: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._phase.enter_context(self.run.phase("eval"))

    def on_validation_end(self, *_: Any) -> None:
        self._phase.close()

    def on_train_end(self, trainer: Trainer, _: Any) -> None:
        self._position.in_epoch = False
        self._position.stopped_in = self.run.attempt if trainer.should_stop else None
        self._complete_step(trainer)
        self.run.finish()

    def on_fit_end(self, *_: Any) -> None:
        """A `fit` that had nothing left to do has no `on_train_end`."""
        if not self._is_searching:
            self.run.finish()

    def _start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._position.start_epoch(lambda: original(fetcher))
        fetching = contextlib.ExitStack()
        before = fetcher._start_profiler
        after = fetcher._stop_profiler

        def start_fetching() -> None:
            fetching.enter_context(self.run.phase("data"))
            before()
            fetching.callback(after)

        fetcher._start_profiler = start_fetching
        fetcher._stop_profiler = fetching.close

    def _unless_skipped(self, trainer: Trainer, optimize: Callable[..., Any], *args: Any) -> Any:
        if not self.run.skip:
            return optimize(*args)
        if not trainer.fit_loop._should_accumulate():  # the step counts, as it does for `run`
            steps = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step
            steps.increment_ready()
            steps.increment_completed()
        return {}

    def _complete_step(self, trainer: Trainer) -> None:
        if trainer.global_step != self._completed:
            self.run.record(loss=self._loss)
            self._completed = trainer.global_step
            self._loss = None
            self.run.step_done()


def is_searching(trainer: Any) -> bool:
    """Whether this `fit` is a Tuner's search, which runs without the other callbacks and is undone."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def _callbacks_modules(trainer: Any) -> dict[str, nn.Module]:
    """Such as the averaged model of an EMA, which Lightning saves through hooks that only its own checkpoints call."""
    found: dict[str, nn.Module] = {}
    for callback in trainer.callbacks:
        kind = type(callback)
        if kind.on_save_checkpoint.__qualname__ == "Callback.on_save_checkpoint":
            continue
        held = {name: each for name, each in vars(callback).items() if isinstance(each, nn.Module)}
        held = {name: each for name, each in held.items() if each is not trainer.lightning_module}
        found |= {f"{kind.__name__}{name if name[0] == '_' else f'_{name}'}": each for name, each in held.items()}
        if not held and trainer.is_global_zero and not kind.__module__.startswith(_PACKAGES):
            warn(f"what {kind.__name__} adds in on_save_checkpoint is not saved; give it state_dict() as well")
    return found
