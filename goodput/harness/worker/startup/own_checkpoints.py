"""Watch a script that does not attach save and load, so that it is not left to overwrite its files from step 0.

Python's audit events show each file that Python code opens. Native code shows none, so the usual native writers are
wrapped, and what any other has written is looked for if the script does come back at step 0.
"""

import functools
import io
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from goodput.harness.protocol.worker import INDUCTOR_CACHE, TRITON_CACHE, SavedItself, StartedOver
from goodput.harness.worker.agent_client import AgentClient
from goodput.utils.log import ignoring

_TIME_TO_LOOK = 5.0
_HEAD = 4096
# Code, logs, and what compilers, loggers and libraries keep for themselves.
_NO_WORK = re.compile(
    r"^/(dev|proc|sys)/"
    r"|/(__pycache__|\.git|\.cache|\.triton|\.nv|torchinductor_[^/]*|site-packages|wandb|mlruns|goodput-runs)(/|$)"
    r"|\.(py|pyc|so|lock|log|out|err|swp|wandb|tfevents\.[^/]*)$"
    r"|/core(\.\d+)?$"
)

_CLOCK_SKEW = 2.0  # between this node and the file system
_MOST_PENDING = 256
# Each takes the object and then the file. Lightning, transformers and DCP all write through these.
_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))
_READERS = (("torch", "load"), ("safetensors.torch", "safe_open"))


def could_be_work(path: str, run_dir: str) -> bool:
    """Whether training from step 0 might overwrite something of worth there."""
    whole = os.path.abspath(path)  # noqa: PTH100 - it runs for each file that the script opens
    caches = filter(None, map(os.environ.get, (INDUCTOR_CACHE, TRITON_CACHE, "HF_HOME")))
    ours = [f"{run_dir}/{name}/" for name in ("logs", "loggers", "profiles", "code", "compiled", "snapshots", "set-up")]
    return not (_NO_WORK.search(whole) or whole.startswith((*ours, *(f"{each}/" for each in caches))))


def find_written(places: Iterable[str], after: float, before: float, run_dir: str) -> str | None:
    """A binary file in or below these places that was written between the two times, and has not been read since.

    Text is left out, since Python code writes that, and other programs' logs are text too.
    """
    for path, status in _files(places, run_dir):
        if after < status.st_mtime < before and status.st_size:
            if status.st_atime > before:  # the script has loaded it
                return None
            with ignoring(OSError), path.open("rb") as file:
                if b"\0" in file.read(_HEAD):
                    return str(path)
    return None


def _files(places: Iterable[str], run_dir: str) -> Iterator[tuple[Path, os.stat_result]]:
    """The shallowest first, for a limited time: a folder of data may be among them."""
    deadline = time.monotonic() + _TIME_TO_LOOK
    seen = set()
    waiting = deque(Path(place).absolute() for place in places if place)
    while waiting and time.monotonic() < deadline:
        path = waiting.popleft()
        with ignoring(OSError, ValueError):
            status = path.stat()
            if (status.st_dev, status.st_ino) not in seen and could_be_work(str(path), run_dir):
                seen.add((status.st_dev, status.st_ino))
                if path.is_dir():
                    waiting.extend(path.iterdir())
                elif path.is_file():
                    yield path, status


class OwnCheckpoints:
    """Notices saves and loads, and reports a script that starts over."""

    def __init__(self, agent: AgentClient) -> None:
        self.reloaded = False
        """Whether the script has read what may be a checkpoint of this run's."""
        self._agent = agent
        self._began = time.time()
        self._told = False
        self._is_auditing = False
        self._pending: list[str] = []
        """Files that this step has opened to write. Only those that are then there, and not empty, count."""
        self._folders: list[str] = []
        """Those that the script has made, or made sure of."""
        self._unhooked: dict[tuple[str, str], Callable[..., None]] = {
            **dict.fromkeys(_WRITERS, self._saving),
            **dict.fromkeys(_READERS, self._loading),
        }
        if agent.spec.script_saved:
            self.audit()

    def hook(self) -> None:
        """Call after imports, until the script has made them all."""
        for module, name in list(self._unhooked):
            if function := getattr(sys.modules.get(module), "__dict__", {}).get(name):
                setattr(sys.modules[module], name, _observed(function, self._unhooked.pop((module, name))))

    def audit(self) -> None:
        """An audit hook cannot be removed, so it is added only to a script that steps without having attached."""
        if not self._is_auditing:
            self._is_auditing = True
            sys.addaudithook(self._on_audit)

    def step_done(self) -> None:
        if self._pending:
            pending = self._pending
            self._pending = []
            for path in pending:
                with ignoring(OSError):
                    if (status := Path(path).stat()).st_size and Path(path).is_file():
                        self._tell(status.st_mtime)

    def check_start(self) -> None:
        """Call if nothing else shows that the script has resumed. Ends this worker if it would do harm."""
        spec = self._agent.spec
        if not (saved := spec.script_saved) or self.reloaded or self._agent.attached:
            return
        file = ""
        if saved.rank is None:
            places = [".", *(word.rpartition("=")[2] for word in sys.argv[1:]), *self._folders]
            found = None if spec.local_rank else find_written(places, saved.at, self._began, spec.run_dir)
            if found is None:
                return
            file = found
        elif saved.rank != int(os.environ.get("RANK", "0")):
            return
        self._agent.send(StartedOver(file))
        if saved.protected:
            os._exit(1)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_ACCMODE == os.O_RDONLY:
                self._reading(path)
            elif not flags & os.O_APPEND and self._is_watched(path):
                self._writing(path)
        elif event == "os.rename" and self._is_watched(arguments[1]):
            self._writing(arguments[1])
        elif event == "os.mkdir" and len(self._folders) < _MOST_PENDING and self._is_watched(arguments[0]):
            self._folders.append(os.fsdecode(arguments[0]))

    def _is_watched(self, path: object) -> bool:
        if self._agent.attached or not isinstance(path, str | bytes | os.PathLike):
            return False
        return os.getpid() == self._agent.pid and could_be_work(os.fsdecode(path), self._agent.spec.run_dir)

    def _reading(self, path: Any) -> None:
        """What this very process has written, such as a copy of its settings, is no checkpoint."""
        saved = self._agent.spec.script_saved
        if saved and self._agent.page.fields.step < 0 and self._is_watched(path) and Path(os.fsdecode(path)).is_file():
            self.reloaded |= saved.at < _written_at(path, 0.0) < self._began

    def _writing(self, path: Any) -> None:
        if self._agent.page.fields.step >= 0 and not self._told and len(self._pending) < _MOST_PENDING:
            self._pending.append(os.fsdecode(path))

    def _saving(self, saved: Any = None, file: Any = None, *_: Any, **named: Any) -> None:
        agent = self._agent
        file = named.get("f", file)
        agent.saving(file)
        if agent.attached or os.getpid() != agent.pid:
            return
        if agent.page.fields.step < 0:
            if agent.spec.script_saved and _written_at(file, 0.0) > agent.spec.script_saved.at:
                self.check_start()
        elif isinstance(saved, Mapping) or not isinstance(file, io.BytesIO):
            self._tell(time.time())

    def _tell(self, at: float) -> None:
        if not self._told:
            self._told = True
            self._agent.send(SavedItself(at - _CLOCK_SKEW))

    def _loading(self, file: Any = None, *_: Any, **named: Any) -> None:
        if saved := self._agent.spec.script_saved:
            self.reloaded |= _written_at(named.get("f", file), float("inf")) > saved.at


def _observed(function: Callable[..., Any], before: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return function(*args, **kwargs)

    # Pickle finds a function by these, and must find this very one.
    observed.__module__ = "torch" if function.__module__ == "torch.serialization" else observed.__module__
    return observed


def _written_at(file: Any, unknown: float) -> float:
    with ignoring(OSError, TypeError, ValueError, AttributeError):
        return os.stat(file if isinstance(file, str | bytes | os.PathLike) else file.fileno()).st_mtime  # noqa: PTH116
    return unknown
