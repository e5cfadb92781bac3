"""Watch a worker start: what it imports, which compiled files it uses, and where its time goes."""

import _thread
import functools
import itertools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec

from goodput.harness.protocol.imports import ImportRecord, environment_changes
from goodput.harness.protocol.status_page import WorkerState
from goodput.harness.protocol.worker import INDUCTOR_CACHE, TRITON_CACHE, StartProfile, UsedCompiled
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.debug_thread import stacks
from goodput.ledger.events import StartPart
from goodput.utils.imports import after_import
from goodput.utils.log import ignoring

_COMPILER = "torch._inductor.compile_fx"
_COMPILER_WARM_UP = "goodput.harness.worker.startup.compiler_warm_up"

# The audit events that name a file, and which of their arguments does.
_PATH_ARGUMENT = {"open": 0, "os.rename": 1, "import": 1, "ctypes.dlopen": 0}

_LONGEST = 3600.0  # a program may have no steps
# The first that is anywhere on a stack decides. The compiler's own imports count as imports.
_SIGNS: tuple[tuple[StartPart, str, str], ...] = (
    ("imports", "<frozen importlib._bootstrap>", "_find_and_load"),
    ("compilation", "torch/_dynamo/convert_frame.py", ""),
    ("compilation", "torch/_inductor/compile_fx.py", ""),
    ("compilation", "torch/_inductor/codecache.py", ""),
    ("compilation", "triton/compiler/compiler.py", ""),
    ("restore", "worker/session.py", "load"),
    ("process_groups", "torch/distributed/distributed_c10d.py", "init_process_group"),
    ("process_groups", "torch/distributed/distributed_c10d.py", "new_group"),
    ("process_groups", "in_place/recovery.py", "_connect"),
)


class ImportTracer:
    """A finder for `sys.meta_path` that finds nothing, and so sees every import that is not yet cached."""

    def __init__(self, path: Path, launch_environment: Mapping[str, str], on_import: Callable[[str], None]) -> None:
        self._fd: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._launch = launch_environment
        self._on_import = on_import
        self._raw_environment: object = None
        self._path: list[str] = []
        os.register_at_fork(after_in_child=self._stop)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self._write(module=name)
        if name == _COMPILER:
            self._write(module=_COMPILER_WARM_UP)
        self._on_import(name)

    def ready(self, patched: dict[str, str]) -> None:
        self._write(ready=True, patched=patched)

    def _write(self, module: str | None = None, ready: bool = False, patched: dict[str, str] | None = None) -> None:
        if self._fd is None:
            return
        environment = path = None
        # Thousands of imports pass here, and decoding the environment for each would add half a second.
        if (raw := vars(os.environ).get("_data")) != self._raw_environment:
            self._raw_environment, environment = dict(raw or {}), environment_changes(self._launch, os.environ)
        if sys.path != self._path:
            self._path, path = list(sys.path), [str(entry) for entry in sys.path]
        with ignoring(OSError, UnicodeError):  # a log with gaps costs only time
            os.write(
                self._fd, msgspec.json.encode(ImportRecord(module, environment, path, ready, patched or {})) + b"\n"
            )

    def _stop(self) -> None:
        self._fd = None


class CompiledFiles:
    """Watches Inductor through Python's audit events, and Triton through its cache manager."""

    def __init__(self, client: AgentClient) -> None:
        self._client = client
        self._told: set[str] = set()

    def watch(self) -> None:
        # Any optimizer imports Triton, and an audit hook slows every call of `id`, so only Inductor gets one.
        after_import("torch._inductor.compile_fx", lambda: sys.addaudithook(self._on_audit))
        after_import("triton.runtime.cache", self._watch_triton)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _PATH_ARGUMENT:
            path = arguments[_PATH_ARGUMENT[event]]
            # Inductor sets the variable when it first needs the folder.
            if isinstance(path, str | os.PathLike) and (folder := os.environ.get(INDUCTOR_CACHE)):
                self._note(INDUCTOR_CACHE, os.path.abspath(folder), os.fsdecode(path))  # noqa: PTH100

    def _watch_triton(self) -> None:
        if (manager := getattr(sys.modules["triton.runtime.cache"], "FileCacheManager", None)) is None:
            return
        original = manager.__init__

        @functools.wraps(original)
        def start(own: Any, *args: Any, **kwargs: Any) -> None:
            original(own, *args, **kwargs)
            if folder := getattr(own, "cache_dir", None):
                inductors = os.path.abspath(os.environ.get(INDUCTOR_CACHE) or os.devnull)  # noqa: PTH100
                if folder.startswith(f"{inductors}/"):  # where it is unless the user has chosen
                    self._note(INDUCTOR_CACHE, inductors, folder)
                else:
                    self._note(TRITON_CACHE, folder.rpartition("/")[0], folder)

        manager.__init__ = start

    def _note(self, variable: str, folder: str, path: str) -> None:
        is_new = path.startswith(f"{folder}/") and path not in self._told
        if is_new and path.isprintable() and os.getpid() == self._client.pid:
            self._told.add(path)
            self._client.send(UsedCompiled(variable, folder, path[len(folder) + 1 :]))


def classify(frames: Iterable[FrameType]) -> StartPart:
    """By the frames of all threads. On a GPU the backward pass is compiled on autograd's own."""
    codes = {frame.f_code for frame in frames}
    for part, file, function in _SIGNS:
        if any(code.co_filename.endswith(file) and function in ("", code.co_name) for code in codes):
            return part
    return "set_up"


def start_sampling(client: AgentClient) -> None:
    """The thread is unknown to `threading`, so the script sees the threads that it expects."""
    _thread.start_new_thread(_sample, (client,))


def _sample(client: AgentClient) -> None:
    seconds: dict[StartPart, float] = defaultdict(float)
    began = last = time.monotonic()
    while not client.page.fields.stepped_at:
        time.sleep(min(0.02 + (last - began) / 200, 0.5))
        part = classify(itertools.chain(*stacks().values()))
        now = time.monotonic()
        seconds[part] += 0.0 if client.page.fields.state == WorkerState.PARKED else now - last
        if (last := now) > began + _LONGEST:
            return
    client.send(StartProfile(dict(seconds)))
