"""Follow the passes over one loader, and open one again at a place."""

import contextlib
import dis
import enum
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset

from goodput import torch_private
from goodput.checkpoint.state.generators import read_generator, write_generator
from goodput.checkpoint.state.loaders.places import Place, Point, SamplerEpoch, Start, way_to_seek
from goodput.checkpoint.state.loaders.randomness import (
    Generators,
    States,
    StreamGenerators,
    WorkerSide,
    from_worker,
    process_states,
)
from goodput.utils.log import ignoring

_STREAM = "stream"


class Stage(enum.Enum):
    """How far the script is. Until it trains on a pass, it may have opened that only to look at a batch."""

    SET_UP = "set-up"
    FIRST_STEP = "first step"
    """It has begun, and has fetched nothing yet."""
    TRAINING = "training"


class _Fetch(NamedTuple):
    """The moment before a batch was fetched."""

    point: Point
    generators: States
    own: Any


@dataclass
class _Pass:
    start: Start
    recent: deque[_Fetch]
    done: int = 0
    workers: dict[str, States] = field(default_factory=dict)
    base: Point = field(default_factory=Point)
    stream: StreamGenerators | None = None
    own: Any = None
    """torchdata's state at `base`, if that is the way to seek and the loader has workers."""
    has_ended: bool = False
    to_fetch_again: deque[States] = field(default_factory=deque)

    @property
    def point(self) -> Point:
        return replace(self.base, done=self.done)


class TrackedLoader:
    """Makes a loader's iterators from now on, and knows the place of the one that training draws on."""

    def __init__(self, loader: DataLoader[Any], ranks: int, *, reads_ahead: int = 0) -> None:
        """`reads_ahead` is the most batches that the loader's user may hold, and not yet have trained on."""
        self._loader = weakref.ref(loader)  # which holds this, and should end its workers when it is dropped
        self.passes = 0
        self.reads_ahead = reads_ahead
        self.on_read: Callable[[], None] = lambda: None
        """Called for each batch that is read only to reach a place."""
        self.on_open: Callable[[Iterator[Any]], None] = lambda _: None
        self.expects_next_epoch: Callable[[], bool] = lambda: False
        """Whether the script, restored at the end of a pass, is known to ask for the next one."""
        self.is_stateful = torch_private.is_stateful_loader(loader)
        self.pending: Place | None = None
        """Where the next batch is to come from."""
        self.stored_own: Any = None
        """What torchdata's iterator takes, of the pending place."""
        self.restores = 0
        self.stage = Stage.TRAINING
        self.epoch = SamplerEpoch(loader)
        self.generators = Generators(
            generator=loader.generator,
            sampler=loader.sampler,
            batch_sampler=loader.batch_sampler,
            dataset=loader.dataset,
            collate=loader.collate_fn,
        )
        self.seeding: str | None = None
        self.workers: dict[str, States] = {}
        self.had_workers = False
        """Persistent ones, in the process that saved the state."""
        self._batch_size = ranks * (loader.batch_size or getattr(loader.batch_sampler, "batch_size", None) or 1)
        self._iterators: list[weakref.ref[Batches]] = []
        """The one that gave a batch last is last."""
        self._last: _Pass | None = None
        self._at_boundary: tuple[_Pass, int] | None = None
        self._resumed: Place | None = None
        self.generators.find()
        torch_private.make_iterators_with(loader, self)

    def __call__(self) -> "Batches":
        batches = Batches(self)
        self.on_open(batches)
        return batches

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader is an ordinary one."""
        return torch_private.own_iterators, (self.loader,)

    @property
    def loader(self) -> DataLoader[Any]:
        loader = self._loader()
        assert loader is not None
        return loader

    @property
    def is_persistent(self) -> bool:
        return self.loader.persistent_workers and self.loader.num_workers > 0

    @property
    def fetched(self) -> int:
        """The batches that the pass which is under way has given."""
        return current.done if (current := self._current()) else 0

    @property
    def iterator(self) -> "Batches | None":
        """The newest that the script still holds, and that has not ended."""
        live = (ref() for ref in reversed(self._iterators))
        return next((each for each in live if each is not None and each.current and not each.current.has_ended), None)

    def place(self, ahead: int = 0) -> Place:
        """Before the last `ahead` batches that were fetched."""
        if self.pending:
            return self.pending
        current = self._last if ahead else self._current()
        fetches = list(current.recent)[-ahead:] if current and ahead else []
        owed = list(current.to_fetch_again) if current else []
        return replace(
            self.between_passes(),
            passes=self.passes - bool(current and current.has_ended),
            start=current.start if current else None,
            point=fetches[0].point if fetches else current.point if current else Point(),
            fetched_ahead=[each.generators for each in fetches] + owed,
            own=(fetches[0].own if fetches else current and current.own) or self.own_state(),
        )

    def between_passes(self) -> Place:
        """Without any pass that is under way."""
        return Place(
            self.passes, self._batch_size, self.epoch.value, self.generators.held(), self.seeding, self.workers
        )

    def own_state(self) -> Any:
        return torch_private.loader_state(self.loader) if self.is_stateful else None

    def resume(self, stored: Place | dict[str, Any]) -> None:
        """The next batch comes from there, through a new iterator or through one that the script holds."""
        place = stored if isinstance(stored, Place) else msgspec.convert(stored, Place)
        self.restores += 1
        self._last = None
        self._at_boundary = None
        self.passes = place.passes
        self.seeding = place.seeding
        self.workers = place.workers
        self.had_workers = place.seeding is not None
        self.generators.find()
        self.generators.set(place.held)
        self._resumed = self.pending = place.for_batch_size(self._batch_size) if place.start else None
        if not place.start:
            self.epoch.set(place.epoch)
        if place.own and self.is_stateful:  # a subclass may keep more in it
            self.stored_own = torch_private.load_loader_state(self.loader, place.own)

    def first_step(self) -> None:
        """Call as the first step begins. A script that has fetched for it is taken to stay that far ahead."""
        iterator = self.iterator
        self.pass_over_ahead()
        if not self.pending and iterator is not None and iterator.current:
            ahead = iterator.current.done - (self._resumed.point.done if self._resumed else 0)
            iterator.catch_up()
            self.reads_ahead = max(ahead, 0)
            iterator.current.recent = deque(iterator.current.recent, self.reads_ahead)
        self.stage = Stage.FIRST_STEP

    def before_pass(self) -> None:
        if self.stage is not Stage.TRAINING and self._last and not self._last.has_ended:
            self.reads_ahead = 0
            if self._resumed:
                self.resume(self._resumed)

    def pass_over_ahead(self) -> None:
        """The script has the batches that were fetched ahead of the pending place, and will not ask again."""
        self.pending = self.pending and replace(self.pending, passes_over_ahead=True)

    def step_done(self) -> None:
        self._resumed = None
        self.stage = Stage.TRAINING
        if (iterator := self.iterator) is not None and iterator.current:
            self._iterators = [weakref.ref(iterator)]
            self._at_boundary = iterator.current, iterator.current.done

    def advanced(self, iterator: "Batches") -> None:
        self._last = iterator.current
        if self.stage is Stage.FIRST_STEP:
            self.stage = Stage.TRAINING
        if not self._iterators or self._iterators[-1]() is not iterator:
            others = [ref for ref in self._iterators if (each := ref()) is not None and each is not iterator]
            self._iterators = [*others, weakref.ref(iterator)]

    def _current(self) -> _Pass | None:
        if (iterator := self.iterator) is not None:
            return iterator.current
        last = self._last  # which the script may have left by `break`, straight after a step
        is_as_it_was = self._at_boundary and last is self._at_boundary[0] and last.done == self._at_boundary[1]
        return last if last and is_as_it_was and not last.has_ended else None


class Batches(torch_private.LoaderIterator):
    """What `iter(loader)` gives. It stands around torch's own iterator, which it may replace."""

    def __init__(self, tracked: TrackedLoader) -> None:
        self.current: _Pass | None = None
        self._tracked = tracked
        self._inner: Any = None
        self._restores = tracked.restores
        self.restart()

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return len(self._tracked.loader)

    def __next__(self) -> Any:
        tracked = self._tracked
        if tracked.pending and tracked.stage is Stage.SET_UP and _needs_a_batch(sys._getframe(1)):
            with contextlib.suppress(StopIteration):
                return self._next()
            self._begin()
        return self._next()

    def _next(self) -> Any:
        tracked = self._tracked
        current = self._open()
        tracked.advanced(self)
        again = current.to_fetch_again.popleft() if current.to_fetch_again else None
        with contextlib.nullcontext() if again is None else tracked.generators.as_they_were(again):
            before = self._note_fetch(current) if tracked.reads_ahead else None
            batch = self._fetch(current)
        if before:
            current.recent.append(before)
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    def restart(self) -> None:
        self._tracked.before_pass()
        if self._tracked.pending:  # at the first batch, since a framework may make an iterator only to drop it
            self.current = None
            torch_private.make_current(self._tracked.loader, self)
        else:
            self._begin()

    def state_dict(self) -> Any:
        self._open()
        return self.own_state()

    def own_state(self) -> Any:
        return self._inner.state_dict()

    def catch_up(self) -> None:
        """Pass over the batches that had been fetched ahead, and that the script has not asked for again."""
        while self.current and self.current.to_fetch_again:
            next(self, None)

    def _open(self) -> _Pass:
        tracked = self._tracked
        if self.current is None or self._restores != tracked.restores:
            place = tracked.pending
            tracked.pending = None
            torch_private.make_current(tracked.loader, self)
            if place and place.start and not self._is_left_behind(place, place.start):
                self._resume(place, place.start)
            else:
                tracked.passes += place is not None
                tracked.stored_own = None
                self._begin()
        assert self.current is not None
        return self.current

    def _is_left_behind(self, place: Place, start: Start) -> bool:
        """Whether the script has worked out that this pass is over, and wants the next."""
        tracked = self._tracked
        is_at_end = None
        with ignoring(TypeError):  # it has no length
            is_at_end = place.point.done >= len(tracked.loader)
        is_next = self.current is None and start.epoch is not None and tracked.epoch.value == start.epoch + 1
        if self.current and start.epoch is not None and tracked.epoch.value != start.epoch + 1:
            return False  # the script has worked that out for the step of a standby's rehearsal
        return (is_next and is_at_end is not False) or bool(is_at_end and tracked.expects_next_epoch())

    def _begin(self) -> None:
        tracked = self._tracked
        loader = self._tracked.loader
        before = self.current
        spent = tracked.stored_own
        tracked.stored_own = None
        if spent and way_to_seek(loader, lambda: spent) == "state" and before is None:
            with tracked.generators.as_they_were({}):  # a dataset may carry something from one pass to the next
                self._make_inner(Start(), tracked.workers, own=spent)
            self._restores = tracked.restores
        has_workers = tracked.is_persistent and self._inner is not None and self._restores == tracked.restores
        reuses_workers = has_workers or (tracked.is_persistent and tracked.had_workers)
        if tracked.is_persistent and not reuses_workers:
            tracked.seeding = read_generator(loader.generator or torch.default_generator)
            tracked.workers = {}
        tracked.epoch.begin_pass()
        tracked.generators.find()
        start = Start(tracked.epoch.value, tracked.generators.get(), {}, reuses_workers, tracked.workers)
        own = torch_private.take_loader_state(loader) if tracked.is_stateful else None
        # Workers that have read ahead in a pass that was left have drawn numbers of which nothing is known.
        if has_workers and not (tracked.workers and before and not self._has_given_all(before)):
            torch_private.restart_iterator(self._inner, loader)
        else:
            self._make_inner(start, start.workers, own=own)
        seek = "state" if own else way_to_seek(loader, self.own_state)
        self._enter(replace(start, seek=seek), Point(generators=start.workers))
        if own and torch_private.has_finished(self._inner):
            self._begin()

    def _resume(self, place: Place, start: Start) -> None:
        tracked = self._tracked
        point = place.point
        tracked.epoch.resume(start.epoch)
        with tracked.generators.as_they_were(start.opened):
            own = tracked.stored_own if start.seek == "state" else None
            tracked.stored_own = None
            self._make_inner(start, point.generators, own=own, skipped=0 if own else point.base)
            tracked.generators.set(start.first)
            current = self._enter(start, replace(point, done=point.base))
            current.own = place.own if own and tracked.loader.num_workers else None
            while current.done < point.done and not current.has_ended:
                with contextlib.suppress(StopIteration):
                    self._fetch(current)
                tracked.on_read()
        current.to_fetch_again += place.fetched_ahead
        if own and torch_private.has_finished(self._inner):
            self._begin()
        elif place.passes_over_ahead:
            self.catch_up()

    def _make_inner(self, start: Start, workers: dict[str, States], *, own: Any, skipped: int = 0) -> None:
        tracked = self._tracked
        loader = self._tracked.loader
        changes: dict[str, Any] = {"in_order": True}
        if loader.num_workers:
            side = WorkerSide(loader.worker_init_fn, loader.collate_fn, workers)
            changes |= {"worker_init_fn": side.start, "collate_fn": side.collate}
        if start.reuses_workers and tracked.seeding:
            changes["generator"] = write_generator(None, tracked.seeding)
        twin = torch_private.loader_twin(loader, own, **changes)
        self._inner = None  # which ends its workers
        if own or not (skipped or start.reuses_workers):
            self._inner = torch_private.new_iterator(twin)
            return
        with torch_private.prefetch_held_back(twin):
            self._inner = torch_private.new_iterator(twin)
            if start.reuses_workers:  # such a pass draws no seed, and asks its sampler only once
                tracked.generators.set(start.opened)
                torch_private.restart_iterator(self._inner, twin)
        tracked.generators.set(start.first)
        torch_private.skip_and_prefetch(self._inner, skipped)

    def _enter(self, start: Start, point: Point) -> _Pass:
        tracked = self._tracked
        workers = {name: states for name, states in point.generators.items() if name != _STREAM}
        self.current = _Pass(start, deque(maxlen=tracked.reads_ahead), point.done, workers, point)
        if _STREAM in point.generators:
            self.current.stream = StreamGenerators(point.generators[_STREAM])
        self._restores = tracked.restores
        tracked.had_workers = False
        return self.current

    def _note_fetch(self, current: _Pass) -> _Fetch:
        tracked = self._tracked
        generators = {} if tracked.loader.num_workers else tracked.generators.get()
        own = (current.own or tracked.own_state()) if current.start.seek == "state" else None
        return _Fetch(current.point, generators, own)

    def _fetch(self, current: _Pass) -> Any:
        tracked = self._tracked
        loader = self._tracked.loader
        is_first = current.done == 0 and not loader.num_workers
        keeps_own = current.start.seek == "state" and loader.num_workers > 0
        if keeps_own and current.own is None:
            current.own = tracked.own_state()
        if is_first:  # torch's samplers draw their seeds only now
            changed = tracked.generators.get().items() - current.start.opened.items()
            current.start = replace(current.start, first=dict(changed))
        if current.stream is None and not loader.num_workers and isinstance(loader.dataset, IterableDataset):
            current.stream = StreamGenerators(process_states())
        try:
            batch = current.stream.draw(self._inner.__next__) if current.stream else next(self._inner)
        except StopIteration:
            tracked.passes += not current.has_ended
            current.has_ended = True
            raise
        except Exception:  # a script may go on past a bad sample
            current.done += 1
            raise
        current.done += 1
        if is_first:
            tracked.generators.find()
        if loader.num_workers:
            batch, drawn = from_worker(batch)
            current.workers = current.workers | drawn
            tracked.workers = current.workers if tracked.is_persistent else {}
        # torchdata would start again the stream of a worker that has come to its end.
        if self._can_seek_here(current) and not (keeps_own and torch_private.has_ended_stream(self.own_state())):
            current.own = tracked.own_state() if keeps_own else None
            generators = {_STREAM: current.stream.states} if current.stream else current.workers
            current.base = Point(current.done, current.done, generators)
        return batch

    def _can_seek_here(self, current: _Pass) -> bool:
        loader = self._tracked.loader
        if current.start.seek == "read":
            return False
        stride = loader.num_workers if current.start.seek == "index" else getattr(loader, "snapshot_every_n_steps", 1)
        return not (loader.num_workers and stride and current.done % stride)

    def _has_given_all(self, current: _Pass) -> bool:
        with ignoring(TypeError):
            return current.has_ended or current.done >= len(self)
        return False


def _needs_a_batch(frame: FrameType) -> bool:
    """Whether it is in a bare `next(iter(loader))`, which unlike a loop or a `try` cannot do with an empty pass."""
    code = frame.f_code
    at = frame.f_lasti
    is_guarded = any(each.start <= at < each.end for each in dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]
    return "CALL" in dis.opname[code.co_code[at]] and code.co_code[at + 1] == 1 and not is_guarded
