"""The fork server: it has imported what the workers import, so a new worker is one `fork` away."""

import atexit
import contextlib
import functools
import gc
import importlib
import importlib.util
import os
import socket
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from msgspec.structs import replace

from goodput.config.program import Program, script_argv, script_path_entry
from goodput.harness.process.descendants import die_with_parent, kill_descendants
from goodput.harness.process.fork_server.fork_safety import ImportStack, Seeds, has_touched_cuda, lasting, threads
from goodput.harness.process.fork_server.plan import PER_WORKER, read_natively
from goodput.harness.process.fork_server.variables import VariableWatch
from goodput.harness.process.supervisor import Service
from goodput.harness.process.wire import SERVER_FD, Preload, Preloaded, Spawn, Spawned
from goodput.harness.protocol.imports import (
    EnvironmentChanges,
    ImportGroup,
    PreloadPlan,
    UnsafeImport,
    apply,
    environment_changes,
    is_same_value,
)
from goodput.harness.worker.startup.boot import run_worker
from goodput.utils.gc import gc_disabled


class Preloader:
    """Imports a plan's modules. An import cannot be undone, so after an unsafe one it only looks for more."""

    def __init__(self, main_modules: list[str], own_folders: list[str]) -> None:
        """`main_modules` are those that `-m` runs, for which an import would start the program."""
        self.found: dict[str, UnsafeImport] = {}
        """The modules that should not have been imported."""
        self.environment_set: EnvironmentChanges = {}  # by the modules, as they were imported
        self.path_added: list[str] = []
        self.seeds = Seeds()
        self._stack = ImportStack(self._check_fork_safety, self._note_import)
        self.variables = VariableWatch(lambda: list(self._stack.modules), self._note_use)
        self._own_folders = own_folders
        self._launch = dict(os.environ)
        self._launch_path = list(sys.path)
        self._skipped: dict[str, UnsafeImport] = {}
        self._tried = set(main_modules)
        self._headers: dict[Path, int] = {}
        self._varying: frozenset[str] = frozenset()
        self._threads: dict[str, list[str]] = {}  # and the modules that started each
        self._touched_cuda = False

    def outdated(self, plan: PreloadPlan) -> bool:
        """Whether a variable that was read has turned out to vary, or a package was installed, upgraded or removed."""
        changed = any(_header(folder) != header for folder, header in self._headers.items())
        return changed or not self.variables.read.isdisjoint(plan.varying)

    def preload(self, plan: PreloadPlan, fixed: Mapping[str, str]) -> None:
        """`fixed` are the per-worker variables that are the same in all workers of this server."""
        self._skipped, self._varying = plan.skipped, (PER_WORKER - fixed.keys()) | set(plan.varying)
        self._launch |= fixed
        self.variables.correct_copies(fixed)
        with self.seeds.watching():
            lacks_values = False
            for stage in plan.stages:
                if not stage.is_stored:
                    self._run(stage)
                elif not lacks_values and (environment := self._with_values(stage.environment)) is not None:
                    self._run(replace(stage, environment=environment))
                else:  # a later stage might import these modules, under the wrong variables
                    lacks_values |= not self._tried.union(sys.modules).issuperset(stage.modules)
        self.variables.find_copies()
        apply(environment_changes(os.environ, self._launch))
        sys.path[:] = self._launch_path

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Sees the imports that a preloaded module makes in its turn."""
        self._tried.add(name)
        if path is None and (spec := PathFinder.find_spec(name)) and not self._is_installed(spec):
            importers = [module for module in self._stack.modules if module != name]
            self._blame(importers, f"imports {name}, which is not an installed package")

    def _with_values(self, changes: EnvironmentChanges) -> EnvironmentChanges | None:
        """A digest's value is known only if an earlier import has set it. Otherwise a worker must show it first."""
        resolved = dict(changes)
        for name, value in changes.items():
            if value:
                resolved[name] = self.environment_set.get(name)
                if not is_same_value(resolved[name], value):
                    return None
        return resolved

    def _run(self, stage: ImportGroup) -> None:
        wanted = {name: value for name, value in (self._launch | stage.environment).items() if value is not None}
        for module in stage.modules:
            if module in sys.modules or module in self._tried or self._unsafe_import_of(module):
                continue
            self._tried.add(module)
            parent = module.rpartition(".")[0]
            if parent and parent not in sys.modules:
                continue
            apply(environment_changes(os.environ, wanted))
            sys.path[:] = stage.path
            if parent or ((spec := importlib.util.find_spec(module)) and self._is_installed(spec)):
                self._import(module, stage)
                self.environment_set |= environment_changes(wanted, os.environ)
                self.path_added += [entry for entry in sys.path if entry not in stage.path]

    def _import(self, module: str, stage: ImportGroup) -> None:
        loaded = len(sys.modules)
        self._threads = {thread: [] for thread in threads()}
        try:
            with self._watching(stage):
                importlib.import_module(module)
        except BaseException as error:
            if len(sys.modules) > loaded:  # else it left nothing behind, and the worker will meet the same error
                self._blame([module], f"raises {type(error).__name__} when it is imported alone")
        for thread in lasting({thread for thread, modules in self._threads.items() if modules}):
            self._blame(self._threads[thread], "starts a thread")

    @contextlib.contextmanager
    def _watching(self, stage: ImportGroup) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            with self._stack.watching(), self.variables.watching(self._varying, PER_WORKER - stage.environment.keys()):
                yield
        finally:
            sys.meta_path.remove(self)

    def _check_fork_safety(self) -> None:
        for thread in threads() - self._threads.keys():
            self._threads[thread] = list(self._stack.modules)
        if self.seeds.has_seeded_anew():
            self._blame(self._stack.modules, "seeds a global random generator")
        if not self._touched_cuda and has_touched_cuda():
            self._touched_cuda = True
            self._blame(self._stack.modules, "initialises CUDA")

    def _note_import(self, name: str) -> None:
        if unsafe := self._unsafe_import_of(name):
            self._spread(unsafe, self._stack.modules)

    def _note_use(self, variable: str, modules: list[str]) -> None:
        self._blame(modules, f"reads {variable}", variable)

    def _blame(self, modules: list[str], reason: str, variable: str | None = None) -> None:
        if modules:
            self._spread(UnsafeImport(modules[-1], reason, variable), modules)

    def _spread(self, unsafe: UnsafeImport, modules: list[str]) -> None:
        for module in modules:
            self.found.setdefault(module, unsafe)
            self._stack.see_cached_imports()

    def _unsafe_import_of(self, name: str) -> UnsafeImport | None:
        """Importing a module imports its packages too."""
        while name and not (unsafe := self.found.get(name) or self._skipped.get(name)):
            name = name.rpartition(".")[0]
        return unsafe if name else None

    def _is_installed(self, spec: ModuleSpec) -> bool:
        """False for the user's own code, which must be read again at each start."""
        if spec.name == "goodput" or spec.origin in ("built-in", "frozen"):
            return True
        places = list(spec.submodule_search_locations or [spec.origin or ""])
        folders = {Path(place).parent for place in places}
        if any(str(folder) in self._own_folders for folder in folders):
            return False
        if installed := all(map(_holds_installed_packages, folders)):
            self._headers |= {folder: _header(folder) for folder in folders - self._headers.keys()}
        return installed


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    standard = Path(sysconfig.get_path("stdlib"))
    named = folder.name in ("site-packages", "dist-packages")
    return named or folder in (standard, standard / "lib-dynload") or any(folder.glob("*.dist-info"))


def _header(folder: Path) -> int:
    return hash(frozenset(name for name in os.listdir(folder) if name.endswith(".dist-info")))  # noqa: PTH208


def main() -> None:
    """Returns only in a worker, whose interpreter then shuts down as any other: threads, atexit and all."""
    service = Service(socket.socket(fileno=SERVER_FD))
    preloader: Preloader | None = None
    while received := service.next_request():
        request, fds = received
        if isinstance(request, Preload):
            preloader = preloader or _preloader_for(request.program)
            service.reply(_preload(preloader, request))
            die_with_parent(0)  # from here on it must live to end its workers, should the supervisor be killed too
        elif isinstance(request, Spawn) and preloader:
            if pid := service.fork():
                for fd in fds:
                    os.close(fd)
                service.reply(Spawned(pid))
                continue
            service.set_up_child(request, fds)
            if SERVER_FD not in request.fds:
                service.unblock_signals()
                return _run(request, preloader)
            service = Service(socket.socket(fileno=SERVER_FD))
    kill_descendants((), service.reap, timeout=2.0)
    os._exit(0)  # the exit handlers of the preloaded modules are the workers' business


def _preloader_for(program: Program) -> Preloader:
    sys.argv[:] = script_argv(program)  # some libraries look at it as they load
    main_modules = [f"{program.target}.__main__", program.target] if program.is_module else []
    return Preloader(main_modules, script_path_entry(program))


def _preload(preloader: Preloader, request: Preload) -> Preloaded:
    if preloader.outdated(request.plan):
        return Preloaded(outdated=True)
    if request.plan.stages:
        with gc_disabled():
            preloader.preload(request.plan, request.fixed)
            gc.freeze()  # or each worker's first collection would copy every page that it shares with us
    return Preloaded(preloader.found)


def _run(request: Spawn, preloader: Preloader) -> None:
    for name in os.environb.keys() - request.environment.keys():
        del os.environb[name]
    os.environb.update(request.environment)
    launch = dict(os.environ)
    apply(preloader.environment_set)
    preloader.variables.correct_copies(launch)
    sys.path += preloader.path_added
    preloader.seeds.reseed()
    atexit.register(gc.unfreeze)  # or what was preloaded is never finalised, which Triton reports as a leak
    run_worker(launch, lambda name: name in preloader.variables.read or read_natively(name))
