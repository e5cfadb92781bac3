"""Act on a module's import without bringing that import forward, and on what has been imported."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as this module has been imported, which may be now or never."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def around_import(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Run this module's code inside `context()`, unless it has run already."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Watcher(name, lambda: None, context))


def namespace_of(module: object) -> dict[str, Any]:
    """A lazy module would load itself for `vars`, and a library of cffi's only claims to be a module."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def replace_everywhere(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """In each module that has it under its own name, as after `from ... import`."""
    for module in list(sys.modules.values()):
        namespace = namespace_of(module)
        if namespace.get(function.__name__) is function:
            namespace[function.__name__] = replacement


class _Watcher:
    def __init__(
        self, name: str, action: Callable[[], None], context: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._name = name
        self._context = context
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        loader: Any = spec and spec.loader
        execute: Any = loader and loader.exec_module  # which may be another watcher's

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            with self._context():
                execute(module)
            sys.meta_path.remove(self)
            self._action()

        if loader:
            loader.exec_module = exec_module
        return spec
