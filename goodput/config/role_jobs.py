"""Turn a job file's roles into jobs: the first is the job itself, and each replica of the others a small one."""

import argparse
import copy
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec
import torch

from goodput.config import role_urls
from goodput.config.job import Job, RolePlacement, RoleSpec, build_job_config
from goodput.config.roles import PlacedReplica, Role, gpus_of, place
from goodput.config.settings import Settings
from goodput.errors import UsageError
from goodput.monitors.generation import Probe
from goodput.monitors.gpu.readings import visible_names
from goodput.store.run_dir import RunDir

HEALTH_TIMEOUT = 30.0
PORT = "${port}"
_LLAMA_METRICS = "LLAMA_ARG_ENDPOINT_METRICS"  # llama-server shows no counters unless it is asked to


def first_role(args: argparse.Namespace, settings: Settings, typed: set[str], roles: list[Role]) -> Job:
    """Refuses a job file that could not run, before anything starts."""
    first, *others = roles
    if settings.standby:
        raise UsageError("--standby cannot be used with roles, to which a standby could send weights; drop --standby")
    role_urls.check(roles)
    uses_urls = {role.name: role_urls.named_by(role, roles) for role in roles}
    if first.max_restarts is not None:
        settings = dataclasses.replace(settings, max_restarts=first.max_restarts)
    job = _job_of(first, args, settings, typed, first.words, first.nproc_per_node or args.nproc_per_node)
    nodes, gpus = job.config.max_nodes, torch.cuda.device_count()  # which asks NVML, and leaves CUDA alone
    if job.config.min_nodes != nodes:
        raise UsageError("a job of several roles cannot be resized; give --nnodes one number")
    if (first_nodes := first.nodes or nodes) > nodes:
        raise UsageError(f"{first.place} asks for {first_nodes} nodes, and --nnodes is {nodes}")
    own = gpus_of(first, job.config.nproc_per_node, gpus)
    job.config.min_nodes = job.config.max_nodes = first_nodes
    job = dataclasses.replace(
        job,
        roles=RolePlacement(place(others, nodes, first_nodes, own, gpus), gpus, uses_urls),
        role=RoleSpec(first.name, [role.name for role in roles], uses_urls=uses_urls[first.name]),
        environment=_visible(range(own), gpus) | first.env,
    )
    for role in others:
        replica(job, PlacedReplica(role, 0, range(0)), RunDir(Path()), port=1)
    return job


def replica(job: Job, placed: PlacedReplica, run_dir: RunDir, port: int) -> Job:
    assert job.roles and job.role
    role = placed.role
    index = placed.replica

    # Each start of such a server has a new port, or a client that kept its address could get there before `on_ready`.
    shown_port = PORT if role.on_ready else str(port)

    def filled(text: str) -> str:
        return text.replace(PORT, shown_port).replace("${replica}", str(index))

    args = copy.copy(job.args)
    args.standalone = True
    args.nnodes = "1"
    args.node_rank = 0
    args.numa_binding = None
    health = role.health and filled(f"http://127.0.0.1:{PORT}{role.health}" if role.health[0] == "/" else role.health)
    # A health check that fails names its own cause, so the watch for hangs must not come first.
    timeout = 2 * (role.heartbeat_timeout or HEALTH_TIMEOUT) if health else role.heartbeat_timeout
    elsewhere = job.settings.checkpoint_dir
    settings = dataclasses.replace(
        job.settings,
        run_dir=run_dir.replica(role.name, index).path,
        checkpoint_dir=elsewhere and RunDir(elsewhere).replica(role.name, index).path,
        resume_from=None,
        init_from=None,
        max_restarts=role.max_restarts,
        hang_timeout=timeout or job.settings.hang_timeout,
        hang_ceiling=timeout or job.settings.hang_ceiling,
        node_multiple=1,
        flops_per_step=None,
        profile="never",
        check="never",
    )
    small = _job_of(role, args, settings, set(), [filled(word) for word in role.words], role.nproc_per_node or 1)
    variables = {"GOODPUT_REPLICA": str(index), "GOODPUT_REPLICAS": str(role.replicas), "GOODPUT_PORT": shown_port}
    if health and _LLAMA_METRICS not in os.environ:
        variables[_LLAMA_METRICS] = "1"
    return dataclasses.replace(
        small,
        arguments=job.arguments,  # its own have a port in them, which changes
        role=RoleSpec(
            role.name,
            job.role.roles,
            index,
            health,
            role.heartbeat_timeout or HEALTH_TIMEOUT,
            on_ready=[filled(word) for word in role.on_ready],
            restarts_trainer=role.restarts_trainer,
            probe=Probe(role.probe, role.probe_body) if role.probe else None,
            uses_urls=job.roles.uses_urls[role.name],
        ),
        environment=_visible(placed.gpus, job.roles.gpus) | variables | {k: filled(v) for k, v in role.env.items()},
    )


def for_one_start(job: Job, urls: Mapping[str, str], port: int | None) -> Job:
    """With the other roles' URLs filled in, and the port of a replica that takes a new one each time."""
    assert job.role

    def filled(text: str) -> str:
        return role_urls.filled(text if port is None else text.replace(PORT, str(port)), urls)

    program = job.program and msgspec.structs.replace(
        job.program, args=[os.fsencode(filled(os.fsdecode(word))) for word in job.program.args]
    )
    health = job.role.health and filled(job.role.health)
    return dataclasses.replace(
        job,
        command=list(map(filled, job.command)),
        program=program,
        role=job.role._replace(health=health, on_ready=list(map(filled, job.role.on_ready))),
        environment={name: filled(value) for name, value in job.environment.items()},
    )


def variables_of_a_start(job: Job) -> list[str]:
    """Those that `for_one_start` fills in, and that a fork server must therefore not read."""
    return [name for name, value in job.environment.items() if PORT in value or role_urls.is_in(value)]


def _job_of(
    role: Role, args: argparse.Namespace, settings: Settings, typed: set[str], words: list[str], workers: int | str
) -> Job:
    args.role, args.nproc_per_node, args.max_restarts = role.name, str(workers), settings.max_restarts or 0
    args.training_script, *args.training_script_args = words
    args.no_python, args.module, args.run_path = bool(role.command), bool(role.module), False
    try:
        return build_job_config(args, settings, typed)
    except UsageError as error:
        raise UsageError(f"{role.place}: {error}") from error


def _visible(positions: range, gpus: int) -> dict[str, str]:
    names = visible_names(os.environ, gpus)
    return {"CUDA_VISIBLE_DEVICES": ",".join(names[position] for position in positions)} if gpus else {}
