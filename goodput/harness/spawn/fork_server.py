"""The fork server: it has imported what the workers import, so a new worker is one `fork` away."""

import atexit
import gc
import os
import socket
import sys

from goodput.collector import collector_paused
from goodput.harness.spawn.preload import Preloader, apply
from goodput.harness.spawn.recipe import read_natively
from goodput.harness.spawn.wire import SERVER_FD, Preload, Preloaded, Service, Spawn, Spawned
from goodput.harness.worker.boot import run_worker, script_argv, script_path_entry
from goodput.harness.worker.protocol import Program


def main() -> None:
    """Returns only in a worker, whose interpreter then shuts down as any other: threads, atexit and all."""
    service = Service(socket.socket(fileno=SERVER_FD))
    preloader: Preloader | None = None
    for request, fds in service.requests():
        if isinstance(request, Preload):
            preloader = preloader or _preloader_for(request.program)
            with collector_paused():
                preloader.preload(request.recipe)
                gc.freeze()  # or each worker's first collection would copy every page that it shares with us
            service.reply(Preloaded(preloader.skipped, preloader.spoilt))
        elif isinstance(request, Spawn) and preloader:
            if (pid := os.fork()) == 0:
                service.become(request, fds)
                return _run(request, preloader)
            for fd in fds:
                os.close(fd)
            service.reply(Spawned(pid))
    os._exit(0)  # the exit handlers of the preloaded modules are the workers' business


def _preloader_for(program: Program) -> Preloader:
    sys.argv[:] = script_argv(program)  # some libraries look at it as they load
    return Preloader(program.target.partition(".")[0] if program.is_module else None, script_path_entry(program))


def _run(request: Spawn, preloader: Preloader) -> None:
    for name in os.environb.keys() - request.environment.keys():
        del os.environb[name]
    os.environb.update(request.environment)
    launch = dict(os.environ)
    apply(preloader.environment_set)
    sys.path += preloader.path_added
    _reseed()
    atexit.register(gc.unfreeze)  # or what was preloaded is never finalised, which Triton reports as a leak
    run_worker(launch, lambda name: name in preloader.variables_read or read_natively(name))


def _reseed() -> None:
    """Give this worker the fresh entropy that importing would have. `random` sees to its own."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)
