"""The hook that every process of a Ray job starts with. It imports Ray no sooner than the process would."""

import functools
import importlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from goodput.config.program import Program
from goodput.errors import UsageError
from goodput.harness.protocol.imports import apply, environment_changes, stale_variable
from goodput.harness.protocol.worker import SPEC_VARIABLE, PreloadStale, Warned
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.startup.nested_launchers import Handover
from goodput.harness.worker.startup.tracing import ImportTracer
from goodput.utils.imports import after_import
from goodput.utils.log import ignoring, logger

# For each framework with a profile: the module that has its loop, the profile's module, and its trainers' class.
PROFILES = (("verl.trainer.ppo.v1.trainer_base", "goodput.integrations.ray.verl", "WorkerDict"),)

_SECOND_STAGE = "GOODPUT_RAY_WORKER"
_OF_THE_CLUSTER = ("num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "_system_config")
_COLD_ENTRY = str(Path(__file__).with_name("cold_entry.py"))
_TIME_TO_CLEAR = 60.0


def prepare(
    agent: AgentClient, launch: Mapping[str, str], tracer: ImportTracer, matters: Callable[[str], bool] | None
) -> None:
    """`matters` is given in a fork, and says which variables its preloaded modules depend on."""
    assert agent.spec.ray is not None
    if agent.spec.ray.is_driver:
        after_import("ray", functools.partial(_join_our_cluster, agent))
    elif words := os.environ.pop(_SECOND_STAGE, None):
        target, *arguments = shlex.split(words)
        agent.spec.program = Program(target, False, list(map(os.fsencode, arguments)))
    else:
        _stay_through_set_up(agent, launch, tracer, matters)
    trainers = {name for _, _, name in PROFILES} if agent.spec.auto_attach else set()
    after_import("ray", lambda: importlib.import_module("goodput.integrations.ray.calls").watch(agent, trainers))
    for module, profile, _ in PROFILES if agent.spec.auto_attach else ():
        after_import(module, functools.partial(_install, agent, profile))


def _install(agent: AgentClient, profile: str) -> None:
    importlib.import_module(profile).install(agent)


def _stay_through_set_up(
    agent: AgentClient, launch: Mapping[str, str], tracer: ImportTracer, matters: Callable[[str], bool] | None
) -> None:
    """Ray's first script applies the runtime environment, and ends with `bash -c "exec python WORKER ..."`.

    If that would start this same interpreter again, the worker runs here. Otherwise it starts cold, through our entry.
    """
    from goodput.integrations.ray.early_import import is_too_late_for

    execvp = os.execvp
    # What a fork server's imports have set waits, so that it is not taken for part of the runtime environment.
    of_imports = environment_changes(launch, os.environ)
    apply(environment_changes(os.environ, launch))

    def run_worker(file: str, args: list[str]) -> None:
        from goodput.integrations.ray.private import WORKER_SCRIPT

        os.execvp = execvp
        os.environ[SPEC_VARIABLE] = launch[SPEC_VARIABLE]  # some frameworks pass on all of the driver's
        words = shlex.split(args[-1])
        if (at := next((i for i, word in enumerate(words) if word.endswith(WORKER_SCRIPT)), None)) is None:
            execvp(file, args)
        changes = environment_changes(launch, os.environ)
        if variable := stale_variable(agent.spec.expected_environment, changes, matters):
            agent.send(PreloadStale(variable))
        variable = variable or next(filter(is_too_late_for, changes), None)
        if words[:at] == ["exec", sys.executable] and not variable:
            tracer.ready({})
            apply({name: value for name, value in of_imports.items() if name not in changes})
            raise Handover(Program(words[at], False, list(map(os.fsencode, words[at + 1 :]))), {})
        logger.debug("this worker starts cold, for %s", variable or words[:at])
        agent.page.fields.pid = 0  # so that the new interpreter claims it
        os.environ[_SECOND_STAGE] = shlex.join(words[at:])
        interpreter = args[-1].partition(shlex.quote(words[at]))[0]
        execvp(file, [*args[:-1], interpreter + shlex.join([_COLD_ENTRY, os.pathsep.join(sys.path)])])

    os.execvp = run_worker  # type: ignore[assignment]


def _join_our_cluster(agent: AgentClient) -> None:
    """Have `ray.init` return on a cluster that is whole, and as empty as a new one."""
    import ray

    context = agent.spec.ray
    assert context is not None
    init = ray.init

    @functools.wraps(init)
    def init_here(address: str | None = None, **options: Any) -> Any:
        if address not in (None, "auto", os.environ.get("RAY_ADDRESS")):
            raise UsageError(f"ray.init({address!r}) would leave the cluster that --ray has started; give no address")
        if given := [name for name in _OF_THE_CLUSTER if options.pop(name, None) is not None]:
            agent.send(Warned(f"ray.init cannot set {', '.join(given)} on a running cluster; use --ray-start"))
        started = init(**options)
        while sum(node["Alive"] for node in ray.nodes()) < context.nodes:
            time.sleep(0.02)
        if not context.is_first:
            clear_once()
        return started

    clear_once = functools.cache(_clear_cluster)
    ray.init = init_here


def _clear_cluster() -> None:
    """What an earlier driver has detached would otherwise come back, with its state lost."""
    import ray
    from ray.util.placement_group import PlacementGroup

    named: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for actor in named:
        with ignoring(ValueError):  # it has gone meanwhile
            ray.kill(ray.get_actor(actor["name"], actor["namespace"]))
    for name, group in ray.util.placement_group_table().items():
        if group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))
    deadline = time.monotonic() + _TIME_TO_CLEAR
    while time.monotonic() < deadline:
        total = ray.cluster_resources()
        available = ray.available_resources()
        if all(available.get(kind, 0) >= total.get(kind, 0) for kind in ("CPU", "GPU")):
            return
        time.sleep(0.02)
