"""Import a recipe's third-party modules in the fork server, and notice those that a fork cannot share."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from goodput.harness.spawn.hazards import being_imported, has_threads, has_touched_cuda, watch_environment
from goodput.harness.spawn.recipe import PER_WORKER, Recipe, Stage
from goodput.harness.worker.journal import Changes, changes


class Preloader:
    """An import cannot be undone, so after one that went wrong this process is of no more use (`spoilt`)."""

    def __init__(self, own_package: str | None, own_folders: list[str]) -> None:
        self.skipped: dict[str, str] = {}
        self.spoilt: str | None = None
        self.variables_read: set[str] = set()
        self.environment_set: Changes = {}  # by the modules, as they were imported
        self.path_added: list[str] = []
        self._own_package, self._own_folders = own_package, own_folders
        self._launch, self._launch_path = dict(os.environ), list(sys.path)
        self._tried: set[str] = set()
        self._stamps: dict[Path, int] = {}
        self._varying: set[str] = set()
        self._objections: dict[str, str] = {}

    def preload(self, recipe: Recipe) -> None:
        self.skipped |= recipe.skipped
        self._varying = {*PER_WORKER, *recipe.varying}
        if late := self._varying & self.variables_read:
            self.spoilt = f"{min(late)} differs between workers"
        elif changed := self.changed_folder():
            self.spoilt = f"the packages in {changed} have changed"
        else:
            for stage in recipe.stages:
                self._run(stage)
            apply(changes(os.environ, self._launch))
            sys.path[:] = self._launch_path

    def changed_folder(self) -> Path | None:
        """A folder in which a package has been installed, upgraded or removed since it was preloaded from."""
        return next((folder for folder, stamp in self._stamps.items() if _stamp(folder) != stamp), None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Sees the imports that a preloaded module makes in its turn."""
        self._tried.add(name)
        if name in self.skipped:
            self._object(f"imports {name}, which {self.skipped[name]}", being_imported())
        elif path is None and (spec := PathFinder.find_spec(name)) and not self._is_installed(spec):
            self._object(f"imports {name}, which is not an installed package", being_imported())

    def _run(self, stage: Stage) -> None:
        for module in stage.modules:
            if module in sys.modules or module in self._tried or module in self.skipped:
                continue
            self._tried.add(module)
            parent = module.rpartition(".")[0]
            if parent and (parent not in sys.modules or parent in self.skipped):
                continue
            wanted = {name: value for name, value in (self._launch | stage.environment).items() if value is not None}
            apply(changes(os.environ, wanted))
            sys.path[:] = stage.path
            if parent or ((spec := importlib.util.find_spec(module)) and self._is_installed(spec)):
                self._import(module)
                self.environment_set |= changes(wanted, os.environ)
                self.path_added += [entry for entry in sys.path if entry not in stage.path]

    def _import(self, module: str) -> None:
        loaded = len(sys.modules)
        try:
            with self._watching():
                importlib.import_module(module)
        except BaseException as error:
            if len(sys.modules) > loaded:  # else it left nothing behind, and the worker will meet the same error
                self._objections.setdefault(module, f"raises {type(error).__name__} when imported alone")
        if not self.spoilt:  # a thread or a driver that is already there would be blamed on every module
            if has_threads():
                self._objections.setdefault(module, "starts a thread")
            elif has_touched_cuda():
                self._objections.setdefault(module, "touches CUDA")
        if self._objections:
            name, reason = next(iter(self._objections.items()))
            self.skipped |= self._objections
            self.spoilt, self._objections = self.spoilt or f"{name} {reason}", {}

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            with watch_environment(self._varying, self.variables_read, self._object):
                yield
        finally:
            sys.meta_path.remove(self)

    def _object(self, reason: str, modules: list[str]) -> None:
        for module in modules:
            self._objections.setdefault(module, reason)

    def _is_installed(self, spec: ModuleSpec) -> bool:
        """False for the user's own code, which must be read afresh at each start."""
        if spec.name == "goodput" or spec.origin in ("built-in", "frozen"):
            return True
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        folders = {Path(place).parent for place in places}
        if spec.name == self._own_package or any(str(folder) in self._own_folders for folder in folders):
            return False
        if installed := all(map(_holds_installed_packages, folders)):
            self._stamps |= {folder: _stamp(folder) for folder in folders - self._stamps.keys()}
        return installed


def apply(environment: Changes) -> None:
    for name, value in environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    standard = Path(sysconfig.get_path("stdlib"))
    named = folder.name in ("site-packages", "dist-packages")
    return named or folder in (standard, standard / "lib-dynload") or any(folder.glob("*.dist-info"))


def _stamp(folder: Path) -> int:
    return hash(frozenset(name for name in os.listdir(folder) if name.endswith(".dist-info")))  # noqa: PTH208
