"""What the agent would do, for a script that attaches under plain `python` or `torchrun`.

Rank 0 keeps the ledger and decides; the others learn its decisions from the process group's store, at
snapshots. Each rank writes its own files from a thread, and rank 0 commits when all are there. Snapshots do
not outlive the process, so a crash goes back to the newest checkpoint.
"""

import atexit
import contextlib
import itertools
import os
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec
import torch.distributed as dist

from goodput import torch_private
from goodput.background import in_background
from goodput.checkpoint.cadence import Cadence
from goodput.checkpoint.choosing import Choice
from goodput.checkpoint.integrity import verify_checkpoint
from goodput.checkpoint.manifest import is_dcp_folder
from goodput.checkpoint.memory import SLOTS, Held, MemoryTier, Room
from goodput.checkpoint.retention import Stamp
from goodput.checkpoint.spread import World
from goodput.checkpoint.storage import CheckpointDir, write_part
from goodput.console import say
from goodput.errors import DamagedError, GoodputError
from goodput.harness.recorder import Recorder
from goodput.harness.timeline import Timeline
from goodput.harness.worker.page import Page
from goodput.harness.worker.protocol import Began, FromStorage, Left, Note, Taken, Warned, WorkerSpec
from goodput.ledger import events
from goodput.rundir import RunDir
from goodput.settings import Settings

T = TypeVar("T")

# How long rank 0 waits for the other ranks' files: in the ordinary way, and when they may have died.
_PATIENCE = 1800.0
_PATIENCE_AT_EXIT = 10.0


class _Opening(msgspec.Struct):
    run: str = ""
    epoch: int = 0
    attempt: int = 0
    source: str | None = None
    had_steps: bool = False
    error: str | None = None


class _Bookkeeper:
    """Rank 0's part: the lock on the run, the ledger, and the commits."""

    def __init__(self, settings: Settings, run_dir: RunDir, checkpoints: CheckpointDir, world: World) -> None:
        self._settings, self._checkpoints, self._world = settings, checkpoints, world
        began, node, self.run_id = time.monotonic(), socket.gethostname(), run_dir.create()
        self._leadership = run_dir.lead_alone(node)
        self.recorder = recorder = Recorder(run_dir, self._leadership.epoch)
        self.attempt = recorder.books.attempts
        recorder.launch(began, node, sys.argv, settings.resume_from, takeover=False)
        recorder.record(
            events.AttemptStarted(time=recorder.time(), attempt=self.attempt, nodes=[node], world_size=world.size)
        )
        self.timeline = Timeline(recorder, 1, began)
        self.lock = threading.Lock()

    def choose(self) -> Path | None:
        self._checkpoints.clear_leftovers()
        choice = Choice(self._checkpoints, self.run_id, self.recorder.epoch, self.recorder.books.resumed_from)
        for folder in choice.candidates():
            try:
                step = None if is_dcp_folder(folder) else verify_checkpoint(folder).step
            except DamagedError as error:
                say(choice.reject(folder, str(error)))
                continue
            for note in choice.accept(step):
                say(note)
            return folder
        choice.refuse_fresh_start()
        return None

    def commit(self, stamp: Stamp, began: float, patience: float, *, prune: bool) -> None:
        staging = self._checkpoints.staging(stamp)
        deadline = time.monotonic() + patience
        while len(list(staging.glob("part-*.json"))) < self._world.size and time.monotonic() < deadline:
            if any(staging.glob("failed-*")):
                break
            time.sleep(0.01)
        manifest = self._checkpoints.commit(stamp, self.recorder.books.began, self._settings.keep_every)
        now = self.recorder.time()
        seconds = time.monotonic() - began
        self.recorder.record(events.Checkpointed(time=now, step=stamp.step, seconds=seconds, size=manifest.size))
        if prune:
            self._checkpoints.prune(stamp, self._settings.keep)

    def end(self, page: Page, status: events.Status) -> None:
        with self.lock:
            self.timeline.add(0, page.read_rows())
            self.timeline.close()
            self.recorder.record(events.Ended(time=self.recorder.time(), status=status))

    def close(self) -> None:
        self.recorder.close()
        self._leadership.give_up()


class Standalone:
    _current: ClassVar["Standalone | None"] = None

    def __init__(self, settings: Settings, world: World, exchange: str) -> None:
        assert settings.run_dir is not None
        if Standalone._current:  # a notebook, or a test, that attaches again
            Standalone._current.close()
        run_dir = RunDir(settings.run_dir)
        self._checkpoints = CheckpointDir(settings.checkpoint_dir or run_dir.checkpoints)
        self._settings, self._world = settings, world
        self._store = dist.PrefixStore(exchange, _job_store(world)) if world.size > 1 else None
        self._turns = itertools.count()
        self._bookkeeper: _Bookkeeper | None = None
        self._opening = opening = self._open(run_dir)

        # Under no run's id, so that if this process is killed, the next start of any job clears it.
        name = f"{socket.gethostname()} rank {world.rank}"
        self._tier = MemoryTier.open(settings.snapshot_dir, run_dir, "", name, self._checkpoints)
        share = self._tier.capacity(settings.snapshot_memory) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.page = Page.create(None)
        self.spec = WorkerSpec(
            program=None,
            node=name,
            run_dir=str(run_dir.path),
            attempt=opening.attempt,
            source=FromStorage(opening.source) if opening.source else None,
            had_steps=opening.had_steps,
            room=Room(str(self._tier.path), str(self._tier.overflow), share, SLOTS),
            fixed_cadence=True,  # no rank may skip a snapshot, since they meet at each
            log=None,
        )
        self._cadence = Cadence(settings.snapshot_every, settings.checkpoint_every)
        self.page.fields.snapshot_every = self._cadence.every
        self._newest: Held | None = None
        self._written: Held | None = None
        self._writing: Future[bool] | None = None
        self._written_at = time.monotonic()
        self._restored_step: int | None = None
        self._diverged = False
        self._said: set[str] = set()
        self._pid, self._closed = os.getpid(), threading.Event()
        if self._bookkeeper:
            in_background(self._keep_ledger)
        Standalone._current = self
        atexit.register(self.close)

    def send(self, note: Note) -> None:
        match note:
            case Taken():
                self._taken(note)
            case Left():
                self._write_newest(_PATIENCE_AT_EXIT)
            case Began():
                self._restored_step = note.step if note.source == "storage" else None
                if self._bookkeeper:
                    self._bookkeeper.timeline.began(note)
                    if note.source == "storage":
                        say(f"resumed at step {note.step} from {self._opening.source}")
            case Warned(text) if self._world.rank == 0 and text not in self._said:
                self._said.add(text)
                say(text)

    def close(self) -> None:
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        self._closed.set()
        self._write_newest(_PATIENCE_AT_EXIT)
        self._tier.remove()
        if self._bookkeeper:
            self._bookkeeper.end(self.page, "failed" if hasattr(sys, "last_value") else "succeeded")
            self._bookkeeper.close()

    def _open(self, run_dir: RunDir) -> _Opening:
        opening = _Opening()
        if self._world.rank == 0:
            try:
                self._bookkeeper = keeper = _Bookkeeper(self._settings, run_dir, self._checkpoints, self._world)
                source, books = keeper.choose(), keeper.recorder.books
                opening = _Opening(
                    keeper.run_id,
                    keeper.recorder.epoch,
                    keeper.attempt,
                    str(source) if source else None,
                    books.step > 0,
                )
            except GoodputError as error:
                self._from_rank_0(_Opening(error=str(error)))
                if self._bookkeeper:
                    self._bookkeeper.end(Page.create(None), "failed")
                    self._bookkeeper.close()
                raise
        if (opening := self._from_rank_0(opening)).error:
            raise GoodputError(opening.error)
        return opening

    def _taken(self, note: Taken) -> None:
        self._newest, self._diverged = note.held, note.diverged
        if note.last:
            self._write_newest(_PATIENCE)
            if not self._from_rank_0(self._writing is None or self._writing.result()):
                raise GoodputError(f"the final checkpoint could not be written to {self._checkpoints.path}")
            self.page.fields.dismissals += 1
            if self._bookkeeper:
                self._bookkeeper.end(self.page, "succeeded")
        else:
            self._cadence.observe(note.cost, note.step_seconds)
            idle = self._writing is None or self._writing.done()  # rank 0's ends only after everyone's
            due = idle and time.monotonic() - self._written_at >= self._settings.checkpoint_every
            self.page.fields.snapshot_every, write = self._from_rank_0([self._cadence.every, int(due)])
            if write:
                self._start_writing(_PATIENCE)
        busy = self._writing is not None and not self._writing.done()
        needed = {held.slot for held in (self._newest, self._written if busy else None) if held}
        for slot in range(SLOTS):
            self.page.fields.busy[slot] = slot in needed

    def _write_newest(self, patience: float) -> None:
        if self._newest not in (None, self._written):
            self._start_writing(patience)
        wait([self._writing] if self._writing else [])

    def _start_writing(self, patience: float) -> None:
        wait([self._writing] if self._writing else [])
        held = self._written = self._newest
        self._written_at = time.monotonic()
        if held and held.version.step != self._restored_step:
            self._writing = in_background(lambda: self._write(held, patience))

    def _write(self, held: Held, patience: float) -> bool:
        opening, began = self._opening, time.monotonic()
        stamp = Stamp(
            step=held.version.step,
            world_size=self._world.size,
            run=opening.run,
            epoch=opening.epoch,
            attempt=opening.attempt,
        )
        staging = self._checkpoints.staging(stamp)
        try:
            write_part(staging, {held.rank: Path(held.folder)})
            if self._bookkeeper:
                self._bookkeeper.commit(stamp, began, patience, prune=not self._diverged)
        except (OSError, DamagedError) as error:
            say(f"the checkpoint of step {stamp.step} could not be written ({error})")
            with contextlib.suppress(OSError):
                (staging / f"failed-{held.rank}").touch()
            if self._bookkeeper:
                shutil.rmtree(staging, ignore_errors=True)
                time_ = self._bookkeeper.recorder.time()
                self._bookkeeper.recorder.record(
                    events.CheckpointFailed(time=time_, step=stamp.step, reason=str(error))
                )
            return False
        return True

    def _keep_ledger(self) -> None:
        assert self._bookkeeper is not None
        while not self._closed.wait(1.0):
            with self._bookkeeper.lock:
                self._bookkeeper.timeline.add(0, self.page.read_rows())
                self._bookkeeper.timeline.advance(time.monotonic())

    def _from_rank_0(self, value: T) -> T:
        """Rank 0's `value`. The last rank to read it deletes it, so nothing piles up in the store."""
        if self._store is None:
            return value
        key = str(next(self._turns))
        if self._world.rank == 0:
            self._store.set(key, msgspec.json.encode(value).decode())
            return value
        value = msgspec.json.decode(self._store.get(key), type=type(value))
        if self._store.add(f"{key}/read", 1) == self._world.size - 1:
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/read")
        return value


def _job_store(world: World) -> dist.Store:
    if dist.is_initialized():
        return torch_private.default_store()
    store: dist.Store = next(dist.rendezvous("env://", world.rank, world.size, timeout=timedelta(seconds=_PATIENCE)))[0]
    return store
