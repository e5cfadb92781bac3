"""Have this process import the user's modules from their pinned copy, under the names that they have on the disk."""

import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import IO, Any

import msgspec

from goodput.store.code import SourceFile
from goodput.utils.imports import after_import
from goodput.utils.log import ignoring

# A child of `multiprocessing` runs this before it has its parent's `sys.path`.
_IN_A_CHILD = """
import sys
sys.path.append(home)
from goodput.harness.worker.pinned_code import PinnedCode
sys.path.pop()
PinnedCode(file).install()
"""


class PinnedCode:
    """The files that an agent has handed to its workers. It is also the finder for those that the disk has lost."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._sources = msgspec.msgpack.decode(Path(file).read_bytes(), type=dict[str, SourceFile])
        self._names = {name for path in self._sources for name in path.removesuffix(".py").split("/")}
        self._folders = {path.rpartition("/")[0] for path in self._sources}

    def find(self, path: str) -> SourceFile | None:
        if path.rpartition("/")[2].removesuffix(".py") not in self._names and path.endswith(".py"):
            return None
        return self._sources.get(os.path.abspath(path)) or self._sources.get(os.path.realpath(path))  # noqa: PTH100

    def read(self, path: str) -> bytes | None:
        """Its pinned content, which tracebacks and `inspect` then show too."""
        if (source := self.find(path)) is None:
            return None
        content = source.content
        with ignoring(SyntaxError, UnicodeError):  # the compiler says what is wrong
            lines = io.StringIO(importlib.util.decode_source(content)).readlines()
            if lines and not lines[-1].endswith("\n"):
                lines[-1] += "\n"
            linecache.cache[path] = len(content), None, lines, path  # with no time, it is never read again
        return content

    def install(self) -> None:
        """The loader's class is changed, since editable installs and scripts make loaders of their own."""
        from_disk = SourceFileLoader.get_code
        open_code = io.open_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            return self._compile(loader, lambda: from_disk(loader, name))

        def open_pinned(path: str) -> IO[bytes]:  # for `runpy.run_path`
            return open_code(path) if (content := self.read(path)) is None else io.BytesIO(content)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
        io.open_code = open_pinned
        finders: list[Any] = sys.meta_path
        finders.insert(finders.index(PathFinder), self)
        after_import("multiprocessing.spawn", self._pass_on_to_children)

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        """Goes through the path as `PathFinder` does, and leaves to that whatever it would find unchanged."""
        if (tail := name.rpartition(".")[2]) not in self._names:
            return None
        lost_portions = []
        for entry in (each for each in (sys.path if path is None else path) if isinstance(each, str)):
            base = str(Path(entry, tail).absolute())
            found = PathFinder.find_spec(tail, [entry])
            origin = found.origin if found else None
            pinned = next(filter(self.find, (f"{base}/__init__.py", f"{base}.py")), None)
            if pinned and origin != pinned and not (origin or "").endswith(tuple(EXTENSION_SUFFIXES)):
                return importlib.util.spec_from_file_location(name, pinned)
            if origin:
                return None
            if found is None and os.path.realpath(base) in self._folders:
                lost_portions.append(base)
        if not lost_portions:
            return None
        namespace = ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = lost_portions
        return namespace

    def _compile(self, loader: SourceFileLoader, from_disk: Callable[[], CodeType | None]) -> CodeType | None:
        """While the disk has the same text, its cached bytecode saves the compiling."""
        if (content := self.read(loader.path)) is None:
            return from_disk()
        with ignoring(OSError, SyntaxError):
            if loader.get_data(loader.path) == content:
                code = from_disk()
                if loader.get_data(loader.path) == content:
                    return code
        return loader.source_to_code(content, loader.path)

    def _pass_on_to_children(self) -> None:
        """A child that is not forked, such as a loader's worker, imports the script again."""
        spawn: Any = sys.modules["multiprocessing.spawn"]
        preparation_data = spawn.get_preparation_data
        spawn.get_preparation_data = lambda name: preparation_data(name) | {"goodput_code": self}

    def __reduce__(self) -> tuple[Any, ...]:
        if not Path(self._file).exists():  # the agent has gone, and left this process to finish its work
            return type(None), ()
        return exec, (_IN_A_CHILD, {"home": str(Path(__file__).parents[3]), "file": self._file})
