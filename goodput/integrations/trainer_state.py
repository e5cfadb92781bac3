"""What transformers' `Trainer` carries from step to step, beyond its model, its optimizer and its scheduler."""

import contextlib
import dataclasses
import inspect
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn
from torch.utils.data import DataLoader
from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

import goodput
from goodput.attachment import has_state_to_restore
from goodput.checkpoint.state.loaders.accelerate import PreparedLoader, is_prepared_loader
from goodput.checkpoint.state.loaders.tracking import TrackedLoader
from goodput.checkpoint.state.sharding import is_dtensor
from goodput.errors import StateError
from goodput.integrations import trl
from goodput.utils.log import ignoring

_PROGRESS = (
    *("global_step", "epoch", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos", *trl.COUNTERS)
_SAVING = ("_save_checkpoint", "_save_optimizer_and_scheduler", "_save_rng_state")
_WRITERS = frozenset({"open", "dump", "save", "savez", "save_file", "save_to_json", "write_text", "write_bytes"})


@dataclass
class Position:
    """An epoch, and the number of samples used in it."""

    epoch: int = 0
    samples: int = 0
    """Of this epoch, over all ranks."""
    step_size: int = 0
    """The samples in one step when this was saved."""
    resized: bool = False
    """Whether the step size has changed within this epoch."""


def batch_sizes(samples: int, full: int, ranks: int, *, drop_last: bool) -> list[int]:
    """Cut the rest of an epoch into batches, over all ranks, that each have a sample for every rank if they can.

    Each size depends only on what is left, so a resume cuts the remainder in the same way.
    """
    sizes = []
    while samples >= (full if drop_last else 1):
        size = min(samples, full)
        if not drop_last and 0 < samples - size < ranks <= samples - ranks:
            size = samples - ranks
        sizes.append(size)
        samples -= size
    return sizes


def shard_batches(order: list[int], sizes: list[int], rank: int, ranks: int) -> list[list[int]]:
    """One rank's part of each batch. A batch with fewer samples than ranks repeats some."""
    batches = []
    start = 0
    for size in sizes:
        low, high = (start + size * edge // ranks for edge in (rank, rank + 1))
        batches.append(order[low : max(high, low + 1)])
        start += size
    return batches


class Progress:
    """The Trainer's counters and its callbacks' attributes, as it would write them to `trainer_state.json`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.position: Position | None = None
        """None until it is known: a checkpoint may have only the step."""
        self.stopped_in: int | None = None
        """The attempt in which a callback ended training early."""

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self._trainer.state, name) for name in _PROGRESS}
        callbacks = {name: callback.state().get("attributes", {}) for name, callback in self._callbacks().items()}
        position = self.position and dataclasses.asdict(self.position)
        text = json.dumps([counters, callbacks], default=float)
        return {"json": text, "position": position, "stopped_in": self.stopped_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state["position"]) if state.get("position") else None
        self.stopped_in = state.get("stopped_in")
        counters, callbacks = json.loads(state["json"])
        vars(self._trainer.state).update(counters)
        for name, callback in self._callbacks().items():
            vars(callback).update(callbacks.get(name, {}))

    @property
    def is_out_of_patience(self) -> bool:
        stoppers = [each for each in self._callbacks().values() if isinstance(each, EarlyStoppingCallback)]
        return any(0 < each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)

    def _callbacks(self) -> dict[str, ExportableState]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


class LoopState:
    """One rank's place in its loader, and the sums from which the Trainer logs and reports.

    The Trainer resets both after `attach`, so what is loaded is put in place only as its first epoch begins.
    """

    NAME = "trainer_loop"
    is_optional = True

    def __init__(self, trainer: Any, loader: Any) -> None:
        self.earlier_seconds = 0.0
        self._trainer = trainer
        self._began = time.monotonic()
        self._loaded: dict[str, Any] = {}
        self._last_totals: str | None = None
        self._prepared: PreparedLoader | None = None
        self._tracked: TrackedLoader | None = None
        if trainer.args.ignore_data_skip:
            return
        loader = trl.inner_loader(loader)
        if is_prepared_loader(loader):
            self._prepared = PreparedLoader(loader, trainer.args.world_size)
            self._tracked = self._prepared.tracked
        elif isinstance(loader, DataLoader):
            self._tracked = TrackedLoader(loader, trainer.args.world_size)

    def show_progress(self, heartbeat: Callable[[], None]) -> None:
        if self._tracked:
            self._tracked.on_read = heartbeat

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        data = None
        if self._prepared:
            data = self._prepared.state_dict()
        elif self._tracked:
            data = {"in_epoch": self._tracked.fetched > 0, "place": self._tracked.place().as_dict()}
        return {
            "data": data,
            "totals": self._last_totals or self._totals(),
            "loss": getattr(trainer, "_tr_loss", None),
            "seconds": self.earlier_seconds + time.monotonic() - self._began,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
        self.earlier_seconds = state["seconds"]

    def end_training(self) -> None:
        """The Trainer is about to add the rest of the loss to its total, which it will do again after a resume."""
        self._last_totals = self._totals()

    def _totals(self) -> str:
        totals = {name: getattr(self._trainer, name) for name in _TOTALS if hasattr(self._trainer, name)}
        is_trls = any(kind.__module__.startswith("trl.") for kind in type(self._trainer).__mro__)
        return json.dumps([totals, getattr(self._trainer, "_metrics", {}) if is_trls else {}], default=float)

    def resume_totals(self) -> None:
        if loaded := self._loaded:
            totals, metrics = json.loads(loaded["totals"])
            vars(self._trainer).update(totals)
            for mode in metrics.keys() & {"train", "eval"}:
                for name, values in metrics[mode].items():  # JSON has made lists of the pairs that stand for ratios
                    self._trainer._metrics[mode][name] = [tuple(v) if isinstance(v, list) else v for v in values]
            if loaded["loss"] is not None:
                self._trainer._tr_loss.copy_(loaded["loss"])

    def resume_data(self, *, in_epoch: bool) -> bool:
        """False if the place has to be found in the Trainer's own way, as after a change of size."""
        if not (self._tracked and (data := self._loaded.get("data")) and data["in_epoch"] == in_epoch):
            return False
        if self._prepared:
            self._prepared.load_state_dict(data)
        else:
            self._tracked.resume(data["place"])
        return True

    @staticmethod
    def resized(old: list[Any]) -> Any:
        return old[0] | {"data": None}


@contextlib.contextmanager
def without_skipping(trainer: Any) -> Iterator[None]:
    """For an epoch whose loader is at its place already."""
    with (
        mock.patch("transformers.trainer.skip_first_batches", lambda loader, _: loader),
        mock.patch.object(trainer, "get_resumed_dataloader", lambda loader, _: loader, create=True),
    ):
        yield


def start_evaluation_workers(trainer: Any) -> None:
    """Persistent ones draw a seed as they start, which a run that has evaluated has drawn already."""
    args = trainer.args
    datasets = trainer.eval_dataset
    has_evaluated = any(key.startswith("eval_") for each in trainer.state.log_history for key in each)
    if has_evaluated and args.dataloader_persistent_workers and args.dataloader_num_workers:
        for name in datasets if isinstance(datasets, dict) else [None]:
            loader = trainer.get_eval_dataloader(name)
            iter(getattr(loader, "base_dataloader", loader))


def callbacks_modules(trainer: Any) -> dict[str, Any]:
    """Those that a callback changes as training goes on, such as a reference model that follows the policy."""
    found = {}
    trained = set(map(id, trainer.model.parameters()))
    for callback in trainer.callback_handler.callbacks:
        for name, module in vars(callback).items():
            if isinstance(module, nn.Module) and trained.isdisjoint(map(id, module.parameters())):
                is_sharded = any(map(is_dtensor, module.parameters()))
                found[f"{type(callback).__name__}_{name}"] = module if is_sharded else goodput.replicated(module)
    return found


def whole_checkpoint(trainer: Trainer, given: Any) -> Any:
    """What to pass as `resume_from_checkpoint`. A kill in the middle of the Trainer's own save leaves half a folder."""
    if not given or has_state_to_restore():
        return None
    folder = get_last_checkpoint(trainer.args.output_dir) if given is True else given  # type: ignore[no-untyped-call]
    if not folder or not Path(folder).is_dir() or _is_whole(Path(folder)):
        return given
    earlier = [
        each for each in Path(folder).parent.glob("checkpoint-*") if each.name[11:].isdecimal() and _is_whole(each)
    ]
    return str(max(earlier, key=lambda each: int(each.name[11:]))) if earlier else given


def require_known_state(trainer: Trainer) -> None:
    """Raises if a subclass keeps state in the Trainer's checkpoints that a snapshot would lack."""
    for kind in type(trainer).__mro__[: type(trainer).__mro__.index(Trainer)]:
        if kind.__module__.startswith("trl.") and kind.__name__ in trl.KNOWN:
            continue
        for name in vars(kind).keys() & _SAVING:
            code = getattr(inspect.unwrap(vars(kind)[name]), "__code__", None)
            if code and not _WRITERS.isdisjoint(code.co_names):
                raise StateError(
                    f"{kind.__name__}.{name} saves state of its own, which goodput does not know, and a resume would "
                    'lose. Attach it, as in goodput.integrations.huggingface.attach(trainer, {"name": state}); '
                    "give {} if a resume needs none of it"
                )


def _is_whole(folder: Path) -> bool:
    """The Trainer writes this file last."""
    with ignoring(OSError, ValueError):
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    return False
