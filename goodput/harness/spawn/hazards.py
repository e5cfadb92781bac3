"""Notice what an import does that a forked worker could not inherit."""

import contextlib
import ctypes
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

_CUDA_ERROR_NOT_INITIALIZED = 3


def being_imported() -> list[str]:
    """The modules whose top level is running, innermost first."""
    names, frame = [], inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")) in sys.modules:
            names.append(name)
        frame = frame.f_back
    return [name for name in names if name != "__main__"]


@contextlib.contextmanager
def watch_environment(
    varying: Collection[str], read: set[str], object_to: Callable[[str, list[str]], None]
) -> Iterator[None]:
    """Add the variables that are looked up to `read`, and object to the modules that use a `varying` one.

    Many libraries walk the whole environment for their own prefix. That is harmless unless they go on to use
    or keep a varying value, so for such a walk those values are handed out as strings that tell.
    """
    environ: Any = os.environ
    plain: Any = type(environ)
    handed_out: list[tuple[weakref.ref[str], str, list[str]]] = []

    def telltale(name: str, value: str) -> str:
        def telling(method: Callable[..., Any]) -> Callable[..., Any]:
            def use(_: str, *others: Any) -> Any:
                object_to(f"reads {name}", being_imported())
                return method(value, *others)

            return use

        methods = {"__int__": telling(int), "__eq__": telling(str.__eq__), "__hash__": str.__hash__}
        text: str = type("Telltale", (str,), methods)(value)
        handed_out.append((weakref.ref(text), name, being_imported()))
        return text

    def getitem(mapping: Any, name: str) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name in ("__iter__", "copy") and caller.f_globals["__name__"] in ("os", "collections.abc"):
            value = plain.__getitem__(mapping, name)
            return telltale(name, value) if name in varying else value
        read.add(name)
        if name in varying:
            object_to(f"reads {name}", being_imported())
        return plain.__getitem__(mapping, name)

    # The class is swapped, not the object, so that `from os import environ` is watched too.
    environ.__class__ = type("_Environ", (plain,), {"__getitem__": getitem})
    try:
        yield
    finally:
        environ.__class__ = plain
        for kept, name, modules in handed_out:
            if kept() is not None:
                object_to(f"keeps a copy of {name}", modules)


def has_threads() -> bool:
    def others() -> bool:
        names = []
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text())
        return sum(not name.startswith("jemalloc") for name in names) > 1  # jemalloc restarts its own

    if not others():
        return False
    # OpenBLAS starts a pool as NumPy loads, and safely takes it down before any fork. What remains is not safe.
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)
    return others()


def has_touched_cuda() -> bool:
    """After `cuInit`, which even `torch.cuda.is_available()` calls, CUDA does not work in a forked child."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
    cuda = sys.modules.get("torch.cuda")  # a ROCm build has no libcuda
    return bool(cuda and cuda.is_initialized())
