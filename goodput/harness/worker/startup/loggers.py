"""Have Weights & Biases, MLflow and TensorBoard each go on with one run across restarts.

None of them is imported here. What the script or the user's variables say about resuming always wins, and a failure of
ours leaves the script with the run that it would have had anyway.

After a rollback, the first two get a new run, which begins with the points of the steps that were kept. No logger takes
back what it has been given, so those come from a copy of the numbers. Each start of a worker has a file
`loggers/<curve>-<attempt>.jsonl`.
"""

import atexit
import functools
import hashlib
import numbers
import os
import queue
import re
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from goodput.harness.protocol.worker import FromMemory, Warned, WorkerSpec
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.standby import loggers as standby
from goodput.store.base import Store
from goodput.store.location import locate
from goodput.store.run_dir import RunDir
from goodput.utils.imports import after_import
from goodput.utils.log import ignoring, logger
from goodput.utils.threads import run_in_daemon_thread

FOLDER = "loggers"
MOST_POINTS = 20_000
"""A longer curve is drawn again from evenly spaced points."""
_PAUSE, _LONGEST_PAUSE = 0.2, 2.0  # between writes; a slow store gets the longer
_TIME_TO_FLUSH = 5.0

MLFLOW_TAG = "goodput.run"
_WANDB_ARGUMENTS = ("id", "run_id", "resume_from", "fork_from")
_WANDB_VARIABLES = ("WANDB_RUN_ID", "WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM", "WANDB_SWEEP_ID")
# What differs from start to start in a folder's name: torch's time and host, a date with its time, Lightning's count.
_OF_THIS_START = re.compile(
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(_[^/_]*)?|20\d\d-?[01]\d-?[0-3]\d[-_T/]?\d\d[-:]?\d\d([-:]?\d\d)?|\bversion_\d+"
)
_STORE_TIMEOUT = 10.0
_READ_TIMEOUT = 120.0
_MLFLOW_BATCH = 1000  # the most metrics that it takes at once


class Point(msgspec.Struct, array_like=True):
    """One call of a logger. One without values marks the step at which a worker began."""

    step: int
    """The job's next step at that moment."""
    x: int = 0
    """The logger's own step."""
    values: dict[str, Any] = {}


def kept_points(points: Iterable[Point]) -> list[Point]:
    """Without those that the job has later gone back past. Pure."""
    kept: list[Point] = []
    for point in points:
        if not point.values or (kept and point.step < kept[-1].step):
            while kept and kept[-1].step >= point.step:
                kept.pop()
        if point.values:
            kept.append(point)
    return kept


def numbers_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """Text, tables and media are not copied."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            found |= {str(name): inner} if (inner := numbers_in(value)) else {}
        elif isinstance(value, numbers.Real) or _is_single_number(value):
            found[str(name)] = repr(float(value.item() if hasattr(value, "item") else value))  # JSON has no NaN
    return found


def as_floats(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: as_floats(value) if isinstance(value, Mapping) else float(value) for name, value in values.items()}


class Curve:
    """Writes in the background, so that the script never waits for the run directory."""

    def __init__(self, store: Store, name: str, attempt: int, first_step: int) -> None:
        self._store = store
        self._name = name
        self._attempt = attempt
        self._first_step = first_step
        self._pid = os.getpid()
        self._waiting: queue.SimpleQueue[Point] = queue.SimpleQueue()
        self._unwritten = b""
        self._offset = 0
        self._is_closed = threading.Event()
        self._waiting.put(Point(first_step))
        self._writing = run_in_daemon_thread(self._keep_writing)
        atexit.register(self._flush_at_exit)

    def add(self, step: int, x: int, values: Mapping[str, Any]) -> None:
        if found := numbers_in(values):
            self._waiting.put(Point(max(step, self._first_step), x, found))

    def earlier(self) -> list[Point]:
        """What earlier workers have logged in the steps that are kept. Blocks, and raises OSError."""
        names = (name.removeprefix(f"{self._name}-").removesuffix(".jsonl") for name in self._store.list(FOLDER))
        points = []
        for attempt in sorted(int(name) for name in names if name.isdecimal() and int(name) < self._attempt):
            for line in self._store.read(self._key(attempt)).splitlines():
                with ignoring(msgspec.DecodeError):  # cut off by a kill
                    points.append(msgspec.json.decode(line, type=Point))
        kept = kept_points([*points, Point(self._first_step)])
        places = sorted({point.x for point in kept}, reverse=True)
        shown = set(places[:: -(-len(places) // MOST_POINTS) or 1])
        return [point for point in kept if point.x in shown]

    def _key(self, attempt: int) -> str:
        return f"{FOLDER}/{self._name}-{attempt}.jsonl"

    def _keep_writing(self) -> None:
        while not self._is_closed.is_set():
            began = time.monotonic()
            self._write()
            self._is_closed.wait(min(max(_PAUSE, 20 * (time.monotonic() - began)), _LONGEST_PAUSE))
        self._write()

    def _write(self) -> None:
        with ignoring(OSError):
            while not self._waiting.empty():
                self._unwritten += msgspec.json.encode(self._waiting.get()) + b"\n"
            if self._unwritten:
                self._store.make_folder(FOLDER)
                self._store.write_at(self._key(self._attempt), self._offset, self._unwritten, sync=False)
                self._offset += len(self._unwritten)
                self._unwritten = b""

    def _flush_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self._is_closed.set()
            with ignoring(TimeoutError):
                self._writing.result(_TIME_TO_FLUSH)


def _is_single_number(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex()


class Loggers:
    """Gives the n-th run that a rank opens in a logger the same identity in every attempt."""

    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._spec = client.spec
        self._opened: Counter[str] = Counter()
        self._curves: dict[str, Curve] = {}
        """By the logger's id for the run."""
        self._next_x: dict[str, int] = {}
        client.obstacles.append(self._needs_new_run)

    def watch(self) -> None:
        after_import("wandb", self._resume_wandb)
        after_import("mlflow.tracking.client", self._resume_mlflow)
        after_import("torch.utils.tensorboard.writer", self._resume_tensorboard)
        if self._spec.is_standby:
            self._client.when_called(self._called)

    def _called(self) -> None:
        self._spec = self._client.spec

    def _needs_new_run(self) -> str | None:
        has_gone_back = self._curves and self._client.spec.rollbacks != self._spec.rollbacks
        return "after a rollback, the script's logger needs a new run" if has_gone_back else None

    def _identity(self, what: str) -> str:
        self._opened[what] += 1
        parts = self._spec.history, os.environ.get("RANK"), what, self._opened[what]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    def _since_rollback(self, identity: str) -> str:
        return f"{identity}-{self._spec.rollbacks}" if self._spec.rollbacks else identity

    def _follow(self, run_id: str, identity: str, draw: Callable[[list[Point]], None] | None) -> None:
        """Copy what is logged from now on. `draw` is first given the points that a rollback has kept."""
        spec = self._spec
        store = RunDir(locate(self._spec.run_dir)).store
        if spec.is_standby:
            self._client.when_called(functools.partial(self._follow, run_id, identity, None))
        if spec.is_replica or spec.is_standby or run_id in self._curves:
            return
        curve = Curve(store, identity, spec.attempt, _first_step(spec))
        try:
            if draw and spec.rollbacks:
                draw(run_in_daemon_thread(curve.earlier).result(_READ_TIMEOUT))
        except Exception as error:
            self._client.send(Warned(f"the logger's new run lacks the steps before the rollback ({error!r})"))
        self._curves[run_id] = curve

    def _note(self, run_id: str, x: int, values: Any) -> None:
        with ignoring(Exception):
            if curve := self._curves.get(run_id):
                curve.add(self._client.page.fields.step, x, values)

    def _resume_wandb(self) -> None:
        wandb: Any = sys.modules["wandb"]
        if not (original := getattr(wandb, "init", None)):  # a folder of that name, in the working directory
            return

        @functools.wraps(original)
        def init(*args: Any, **kwargs: Any) -> Any:
            if self._spec.is_standby:
                disabled = original(*args, **kwargs | {"mode": "disabled"})
                return standby.WandbRun(self._client, disabled, functools.partial(init, *args, **kwargs))
            if wandb.run or _has_chosen_a_run(kwargs):
                return original(*args, **kwargs)
            identity = self._identity("wandb")
            try:
                run = original(*args, **kwargs | {"id": self._since_rollback(identity), "resume": "allow"})
            except Exception as error:  # the server refuses the id of a run that was deleted
                logger.debug("wandb.init has failed with our id: %s", type(error).__name__)
                return original(*args, **kwargs)
            with ignoring(Exception):
                self._adopt_wandb(run, identity)
            return run

        wandb.init = init
        with ignoring(AttributeError):
            self._watch_wandb(wandb.sdk.wandb_run.Run)

    def _adopt_wandb(self, run: Any, identity: str) -> None:
        def draw(points: list[Point]) -> None:
            # A run that was resumed has some or all of them.
            first = run.step
            for point in [point for point in points if point.x >= first]:
                run.log(as_floats(point.values), step=point.x, commit=point is points[-1] or None)

        if self._spec.attempt:
            _allow_changes(run.config.__class__)
        self._follow(run.id, identity, draw)
        self._next_x[run.id] = run.step

    def _watch_wandb(self, kind: Any) -> None:
        original = kind.log

        @functools.wraps(original)
        def log(run: Any, data: Any, step: Any = None, commit: Any = None, *more: Any, **kwargs: Any) -> Any:
            with ignoring(KeyError, TypeError, ValueError):  # it is counted here, since `run.step` asks a server
                x = self._next_x[run.id] if step is None else max(int(step), self._next_x[run.id])
                self._note(run.id, x if step is None else int(step), data)
                self._next_x[run.id] = x + bool(step is None if commit is None else commit)
            return original(run, data, step, commit, *more, **kwargs)

        kind.log = log

    def _resume_mlflow(self) -> None:
        """`mlflow.start_run` and the frameworks' loggers all come to `create_run`, unless they are given a run."""
        kind = sys.modules["mlflow.tracking.client"].MlflowClient
        create = kind.create_run
        log_batch = kind.log_batch
        log_param = kind.log_param
        log_metric = kind.log_metric
        logged: dict[str, dict[str, str]] = {}

        @functools.wraps(create)
        def create_run(
            client: Any, experiment_id: str, start_time: Any = None, tags: Any = None, *more: Any, **kwargs: Any
        ) -> Any:
            if "mlflow.parentRunId" in (tags := tags or {}):
                return create(client, experiment_id, start_time, tags, *more, **kwargs)
            identity = self._identity(f"mlflow {experiment_id}")
            tags = {**tags, MLFLOW_TAG: self._since_rollback(identity)}
            with ignoring(Exception):
                for run in client.search_runs([experiment_id], f"tags.`{MLFLOW_TAG}` = '{tags[MLFLOW_TAG]}'"):
                    logged[run.info.run_id] = run.data.params
                    client.update_run(run.info.run_id, status="RUNNING")
                    self._follow(run.info.run_id, identity, None)
                    return client.get_run(run.info.run_id)
            run = create(client, experiment_id, start_time, tags, *more, **kwargs)
            self._follow(run.info.run_id, identity, functools.partial(_draw_in_mlflow, client, run.info.run_id))
            return run

        # MLflow refuses another value for a parameter, such as a folder with the time in its name.
        @functools.wraps(log_batch)
        def log_new(client: Any, run_id: str, metrics: Any = (), params: Any = (), *more: Any, **kwargs: Any) -> Any:
            params = [each for each in params if each.key not in logged.get(run_id, ())]
            for metric in (metrics := list(metrics)):
                self._note(run_id, metric.step, {metric.key: metric.value})
            return log_batch(client, run_id, metrics, params, *more, **kwargs)

        @functools.wraps(log_param)
        def log_if_new(client: Any, run_id: str, key: str, value: Any, *more: Any, **kwargs: Any) -> Any:
            return value if key in logged.get(run_id, ()) else log_param(client, run_id, key, value, *more, **kwargs)

        @functools.wraps(log_metric)
        def log_and_note(
            client: Any,
            run_id: str,
            key: str,
            value: Any,
            timestamp: Any = None,
            step: Any = None,
            *more: Any,
            **kwargs: Any,
        ) -> Any:
            self._note(run_id, step or 0, {key: value})
            return log_metric(client, run_id, key, value, timestamp, step, *more, **kwargs)

        kind.create_run = create_run
        kind.log_batch = log_new
        kind.log_param = log_if_new
        kind.log_metric = log_and_note
        if self._spec.is_standby:
            standby.mute_mlflow(self._client)

    def _resume_tensorboard(self) -> None:
        """To TensorBoard, a run is a folder."""
        kind = sys.modules["torch.utils.tensorboard.writer"].SummaryWriter
        original = kind.__init__

        @functools.wraps(original)
        def start(writer: Any, log_dir: Any = None, comment: str = "", *more: Any, **kwargs: Any) -> None:
            folder = os.fspath(log_dir or f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
            first = self._first_folder(folder)
            original(writer, log_dir if first == folder and log_dir else first, comment, *more, **kwargs)

        kind.__init__ = start
        if self._spec.is_standby:
            standby.mute_tensorboard(self._client)

    def _first_folder(self, folder: str) -> str:
        if (pattern := _OF_THIS_START.sub("*", folder.replace(socket.gethostname(), "host"))).count("*") == 0:
            return folder
        key = f"loggers/{self._identity(f'tensorboard {pattern}')}"

        def settle() -> str:
            store = RunDir(locate(self._spec.run_dir)).store
            store.make_folder("loggers")
            return folder if store.create(key, os.fsencode(folder)) else os.fsdecode(store.read(key))

        with ignoring(OSError):
            return run_in_daemon_thread(settle).result(_STORE_TIMEOUT)
        return folder


def _first_step(spec: WorkerSpec) -> int:
    """The one at which this worker is going to resume."""
    if isinstance(source := spec.source, FromMemory):
        return source.version.step
    named = source and not source.weights_only and re.search(r"step-(\d+)[^/]*$", source.folder)
    return int(named[1]) if named else 0


def _has_chosen_a_run(arguments: dict[str, Any]) -> bool:
    """Lightning passes `resume="allow"` without an id, which resumes nothing."""
    settings = arguments.get("settings") or {}
    given = (settings if isinstance(settings, dict) else vars(settings)) | {
        name: value for name, value in arguments.items() if value is not None
    }
    is_named = any(map(given.get, _WANDB_ARGUMENTS)) or any(map(os.environ.get, _WANDB_VARIABLES))
    return is_named or given.get("resume") not in (None, "allow")


@functools.cache
def _allow_changes(config: Any) -> None:
    """A resumed run has its earlier config, and would refuse a new value, such as a folder with the time in it."""
    update = config.update

    def update_freely(own: Any, d: Any, allow_val_change: Any = None) -> None:
        update(own, d, allow_val_change=True)

    config.update = update_freely
    config.__setitem__ = config.__setattr__ = lambda own, key, value: update_freely(own, {key: value})


def _draw_in_mlflow(client: Any, run_id: str, points: list[Point]) -> None:
    metric = sys.modules["mlflow.entities"].Metric
    now = int(time.time() * 1000)
    metrics = [metric(name, value, now, each.x) for each in points for name, value in as_floats(each.values).items()]
    for start in range(0, len(metrics), _MLFLOW_BATCH):
        client.log_batch(run_id, metrics[start : start + _MLFLOW_BATCH])
