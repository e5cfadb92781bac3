"""Run the user's script as `__main__`. Cold and warm workers both come through here, so they cannot differ."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic

from goodput.config.program import Program, script_argv, script_path_entry
from goodput.errors import EXIT_STOPPED
from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.imports import environment_changes, stale_variable
from goodput.harness.protocol.worker import PreloadStale
from goodput.harness.worker import exit_status, in_place, raised, standby
from goodput.harness.worker.agent_client import AgentClient, agent_client
from goodput.harness.worker.startup import nested_launchers
from goodput.harness.worker.startup.loggers import Loggers
from goodput.harness.worker.startup.optimizer_hooks import OptimizerSteps
from goodput.harness.worker.startup.own_checkpoints import OwnCheckpoints
from goodput.harness.worker.startup.tracing import CompiledFiles, ImportTracer, start_sampling
from goodput.utils.gc import gc_disabled
from goodput.utils.imports import after_import, around_import


def run_worker(launch_environment: Mapping[str, str], matters: Callable[[str], bool] | None = None) -> None:
    """`matters` is given in a warm worker: it says which variables the preloaded modules depend on."""
    agent = agent_client()
    assert agent is not None
    launch = dict(launch_environment)
    if agent.spec.code:
        agent.sources.pin(agent.spec.code)
    tracer = _observe(agent, launch, matters)
    if agent.spec.ray:
        from goodput.integrations.ray import startup

        startup.prepare(agent, launch, tracer, matters)
    assert agent.spec.program is not None
    try:
        _run_program(agent, agent.spec.program)
        _note_end(agent)
    except SystemExit as exit_:
        if exit_.code in (None, 0):
            if exit_.__context__ is None and os.getpid() == agent.pid:
                exit_status.note_clean_exit()
            _note_end(agent)
        elif not (exit_.code == EXIT_STOPPED and agent.page.fields.stopping):
            _note_failure(agent, exit_)
        raise
    except BaseException as error:
        _note_failure(agent, error)
        raised.show(error, agent.spec.log if os.getpid() == agent.pid else None)
    else:
        return
    finally:
        if agent.spec.is_standby and os.getpid() == agent.pid:  # its exit handlers might upload, or close a live run
            os._exit(1)
    exit_status.exit_after_exception([agent.folder, Path(agent.spec.buffers.memory)])


def _run_program(agent: AgentClient, program: Program) -> None:
    if program.is_command:
        nested_launchers.watch(lambda: agent.attached or agent.page.fields.step >= 0)
    while True:
        try:
            return _run_as_main(program, agent.sources.read)
        except nested_launchers.Handover as handover:
            os.environ.update(handover.variables)
            program = handover.program


def _run_as_main(program: Program, read: Callable[[str], bytes]) -> None:
    # The same module object, because multiprocessing may already hold it as `__mp_main__`.
    namespace = vars(sys.modules["__main__"])
    namespace.clear()
    namespace.update(dict.fromkeys(("__doc__", "__package__", "__spec__")))
    namespace.update(__name__="__main__", __builtins__=builtins, __annotations__={})
    sys.argv[:] = script_argv(program)
    sys.orig_argv[:] = [sys.executable, "-u", *["-m"] * program.is_module, program.target, *sys.argv[1:]]
    sys.path[:0] = script_path_entry(program)
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` itself calls
    if program.is_module:
        run_module(program.target)
    elif pkgutil.get_importer(program.target) is not None:
        run_module("__main__", alter_argv=False)
    else:
        path = str(Path(program.target).absolute())
        compiled = path.endswith(".pyc")
        loader = (importlib.machinery.SourcelessFileLoader if compiled else importlib.machinery.SourceFileLoader)(
            "__main__", path
        )
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        code = loader.get_code("__main__") if compiled else compile(read(path), path, "exec")
        exec(code or "", namespace)


def _observe(agent: AgentClient, launch: Mapping[str, str], matters: Callable[[str], bool] | None) -> ImportTracer:
    is_actor = agent.spec.ray is not None and not agent.spec.ray.is_driver
    started = monotonic()
    hooked = False
    own_checkpoints = OwnCheckpoints(agent)
    sources = agent.sources
    if (program := agent.spec.program) and not program.is_module:
        sources.add("__main__", str(Path(program.target).absolute()))

    def hook_torch() -> None:
        # Called at each import, so this happens as soon as torch has the hooks, and never imports it early.
        nonlocal hooked
        optimizers = None if hooked else sys.modules.get("torch.optim.optimizer")
        if optimizers and hasattr(optimizers, "Optimizer"):
            hooked = True
            OptimizerSteps(agent, sys.modules["torch"], optimizers, started, own_checkpoints)
        own_checkpoints.hook()

    def on_import(module: str) -> None:
        sources.importing(module)
        hook_torch()

    def on_ready() -> None:
        if variable := stale_variable(
            agent.spec.expected_environment, environment_changes(launch, os.environ), matters
        ):
            agent.send(PreloadStale(variable))
            os._exit(1)
        if main := vars(sys.modules["__main__"]).get("__file__"):  # of a module; a script's has been read
            sources.add("__main__", main)
        tracer.ready(sources.patched_imports())
        agent.report_sources()

    tracer = ImportTracer(agent.folder / protocol.IMPORTS, launch, on_import)
    sys.meta_path.insert(0, tracer)
    if not is_actor:  # whose script is Ray's, and which may never take a step
        agent.when_ready(on_ready)
    if agent.spec.is_standby:
        standby.begin(agent)
        agent.when_called(lambda: start_sampling(agent))
    elif not is_actor:
        start_sampling(agent)
    hook_torch()
    Loggers(agent).watch()
    CompiledFiles(agent).watch()
    if agent.spec.auto_attach and not is_actor:
        from goodput.integrations import auto_attach

        auto_attach.watch(agent)
    for large in ("torch", "torch._dynamo"):  # collections find nothing there, and take a tenth of the time
        around_import(large, gc_disabled)
    after_import("torch", lambda: _torch_imported(agent))
    return tracer


def _torch_imported(agent: AgentClient) -> None:
    if os.getpid() != agent.pid:
        return
    if agent.spec.set_up is not None:
        in_place.prepare(agent)
    agent.start_debug_thread()


def _note_failure(agent: AgentClient, error: BaseException) -> None:
    # Else a child that the script forked has fallen out of it. Ray's workers end in this way when they are told to.
    if os.getpid() == agent.pid and not (agent.spec.ray and not agent.spec.ray.is_driver):
        agent.page.fields.recoverable = False
        exit_status.note_failure()
        raised.report(agent, error)


def _note_end(agent: AgentClient) -> None:
    if os.getpid() == agent.pid:
        agent.page.fields.script_ended = True
        agent.page.fields.moved_at = monotonic()
