"""Tell the agent, and the user, of an exception in the script."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from types import TracebackType

from goodput.errors import CorruptCheckpointError, GoodputError, is_transient
from goodput.harness.protocol.worker import FromStorage, Raised
from goodput.harness.worker import exit_status
from goodput.harness.worker.agent_client import AgentClient
from goodput.utils.log import ignoring
from goodput.utils.values import is_url

_OUR_FRAMES = (str(Path(__file__).parent / "startup" / "boot.py"), "<frozen runpy>", runpy.__file__)


def report(agent: AgentClient, error: BaseException) -> None:
    at = monotonic()
    if isinstance(error, SystemExit) and (handled := error.__context__):
        # Hydra prints any error, and exits.
        is_hydras = any("/hydra/" in frame.filename for frame in traceback.extract_tb(error.__traceback__)[-2:])
        error = handled if is_hydras or isinstance(handled, GoodputError) else error
    frames = traceback.extract_tb(_scripts_part(error.__traceback__))
    frames[:] = [frame for frame in frames if frame.filename != exit_status.__file__]
    exited = isinstance(error, SystemExit)
    text = "" if exited else "".join(traceback.format_exception(None, error, _scripts_part(error.__traceback__)))
    summary = next((line for line in traceback.format_exception_only(error) if line[0] != " "), "")
    unloadable = isinstance(error, SyntaxError | ImportError) or not frames or (exited and error.args == (2,))
    agent.send(
        Raised(
            at=at,
            name=type(error).__qualname__,
            summary=_valid(summary.strip().partition("\n")[0][:300]),
            place=_valid(f"{frames[-1].filename}:{frames[-1].lineno}") if frames else "",
            traceback=_valid(text[-20_000:]),
            non_retryable=(isinstance(error, GoodputError) and not _may_pass(agent, error))
            or (unloadable and not (agent.page.fields.rows or agent.spec.handover)),
        )
    )


def _may_pass(agent: AgentClient, error: GoodputError) -> bool:
    """Damage in a bucket is first seen here. The leader then reads that checkpoint itself, and takes an earlier one."""
    is_remote = isinstance(source := agent.spec.source, FromStorage) and is_url(source.folder)
    return is_transient(error) or (is_remote and isinstance(error, CorruptCheckpointError))


def show(error: BaseException, path: str | None) -> None:
    """Call `sys.excepthook`, as the interpreter would have."""
    error.__traceback__ = _scripts_part(error.__traceback__)
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = error.__traceback__
    with _stderr_to(path):
        sys.excepthook(type(error), error, error.__traceback__)


def log(error: BaseException, path: str | None) -> None:
    """Print the traceback of an exception that does not end the script."""
    with _stderr_to(path):
        traceback.print_exception(error)


@contextlib.contextmanager
def _stderr_to(path: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if path:
            with ignoring(OSError):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(Path(path).open("a", encoding="utf-8", errors="backslashreplace"))
                stack.enter_context(contextlib.redirect_stderr(file))
        yield


def _scripts_part(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename in _OUR_FRAMES:
        frames = frames.tb_next
    return frames


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
