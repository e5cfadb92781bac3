"""End a script that has raised, and tell from an `atexit` handler whether the script is ending with an error.

Python keeps no trace of an exit code for those handlers, so `sys.exit` is wrapped to leave one. A bare
`raise SystemExit(1)` is not seen.
"""

import atexit
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from goodput.utils.log import ignoring

_last_code: object = None
_listeners: list[Callable[[], None]] = []


@functools.cache
def watch() -> None:
    original = sys.exit

    @functools.wraps(original)
    def exit_and_remember(code: str | int | None = None, /) -> NoReturn:
        global _last_code  # noqa: PLW0603 - a process has one
        if threading.current_thread() is threading.main_thread():
            _last_code = code
        original(code)

    sys.exit = exit_and_remember


def on_clean_exit(listener: Callable[[], None]) -> None:
    """It replaces an earlier one."""
    _listeners[:] = [listener]


def note_clean_exit() -> None:
    """For whoever has seen the script end by `sys.exit(0)`, and not in answer to an exception."""
    for listener in _listeners:
        listener()


def note_failure() -> None:
    """For whoever has seen the script's exception."""
    global _last_code  # noqa: PLW0603
    _last_code = 1


def exit_after_exception(own_folders: Sequence[Path]) -> NoReturn:
    """As the interpreter would: join the threads, run the exit handlers, and exit with 1.

    The rest of its shutdown takes a second with torch loaded, and the restart waits for it. That is left out unless it
    may yet finish a file, which is one that is open for writing outside `own_folders`.
    """
    threading._shutdown()  # type: ignore[attr-defined]  # what multiprocessing calls in its children
    atexit._run_exitfuncs()
    with ignoring(OSError, ValueError, AttributeError, psutil.Error):
        written = (Path(each.path) for each in psutil.Process().open_files() if each.flags & os.O_ACCMODE)
        if all(any(path.is_relative_to(folder.resolve()) for folder in own_folders) for path in written):
            sys.stdout.flush()
            sys.stderr.flush()
            ctypes.CDLL(None).fflush(None)
            os._exit(1)
    sys.exit(1)


def has_failed() -> bool:
    return hasattr(sys, "last_value") or _last_code not in (None, 0)
