"""Be this node's agent until the job ends: as `goodput run`, or beside a script that has attached without it."""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import signal
import socket
import sys
import time
import traceback
from typing import Any, NamedTuple

from goodput.config import settings
from goodput.config.job import Job, job_of_guests
from goodput.dashboards import prometheus
from goodput.dashboards.prometheus import GpuCollector
from goodput.dashboards.targets import Targets
from goodput.errors import EXIT_FAILED, EXIT_STOPPED, GoodputError, NameTakenError
from goodput.harness.agent.agent import OpenedRun, make_agent, open_run
from goodput.harness.agent.domain import with_domain
from goodput.harness.agent.node_service import Reporter
from goodput.harness.agent.output import AgentLog
from goodput.harness.agent.role_replicas import RoleReplicaManager
from goodput.harness.agent.workers.launchers import Guests
from goodput.harness.control.c10d import C10dTransport
from goodput.harness.control.context import JobKey
from goodput.harness.control.election import LeaderElection, RunElsewhereError
from goodput.harness.control.network import Interface, interface_for
from goodput.harness.control.run_location import admitted_name, create_run, locate_run, run_to_join, serve_run
from goodput.harness.process.processes import raise_open_file_limit
from goodput.harness.protocol.commands import AssignReplicas, Shutdown
from goodput.ledger.events import Status
from goodput.scheduler import kubernetes
from goodput.scheduler.slurm import environment as slurm_env
from goodput.store.epochs import Epoch, Epochs
from goodput.store.outbox import outbox
from goodput.store.run_dir import RunDir, remove_local_copies
from goodput.utils.aio import create_task, to_daemon_thread
from goodput.utils.console import say, warn
from goodput.utils.log import LEVELS, ignoring, logger

_PUSH_EVERY = 2.0
_LAST_PUSH_TIMEOUT = 20.0
_NODES_A_SECOND = 16  # that send their logs, in a large job
_EXIT_CODES: dict[Status, int] = {"succeeded": 0, "failed": EXIT_FAILED, "stopped": EXIT_STOPPED}


class Outcome(NamedTuple):
    """How an agent has ended."""

    exit_code: int
    error: GoodputError | None = None
    is_saved: bool = False
    is_leaving: bool = False
    """It has had a signal, or is drained."""


def host_guests(listener: int) -> int:
    """The agent that `attach` starts under plain `python` or torchrun."""
    began = time.monotonic()
    try:
        guests = Guests(socket.socket(fileno=listener))
    except TimeoutError:  # a rank has died since
        return EXIT_FAILED
    sys.argv[:] = guests.node.arguments  # for the ledger
    chosen = settings.resolve(settings.from_environment(os.environ | {"GOODPUT_NODE_NAME": guests.node.name}))
    outcome = launch(job_of_guests(chosen, guests.node), began, guests)
    guests.say_farewell(outcome.error, is_saved=outcome.is_saved)
    return outcome.exit_code


def launch(job: Job, began: float, guests: Guests | None = None) -> Outcome:
    """`began` is when the command started, on the monotonic clock."""
    with contextlib.ExitStack() as stack:
        stack.callback(remove_local_copies)
        log = stack.enter_context(contextlib.closing(AgentLog(LEVELS[job.settings.log_level])))
        try:
            raise_open_file_limit()
            job = with_domain(job)
            interface = interface_for(job)
            name = _node_name(job)
            run_dir = locate_run(job, name, C10dTransport(interface))
            _warn_of_too_few_cpus(job)
            while True:
                try:
                    return _run_agent(job, name, run_dir, interface, log, began, guests)
                except RunElsewhereError as error:
                    if (theirs := run_to_join(job, name, run_dir, error.announcement)) is None:
                        raise
                    run_dir = theirs
        except GoodputError as error:
            say(str(error), logging.ERROR)
            return Outcome(error.exit_code, error)


def _node_name(job: Job) -> str:
    environ = os.environ
    return (
        job.settings.node_name or slurm_env.node_name(environ) or kubernetes.node_name(environ) or socket.gethostname()
    )


def _run_agent(
    job: Job, name: str, run_dir: RunDir, interface: Interface, log: AgentLog, began: float, guests: Guests | None
) -> Outcome:
    run_id = create_run(job, run_dir)
    epoch = None if job.clustered else Epochs(run_dir).take_alone(name)
    key = JobKey.open(run_dir, interface if job.clustered else None)
    disk = serve_run(job, name, run_dir, interface, C10dTransport(interface))
    node = name
    for number in itertools.count(2):
        try:
            node = admitted_name(job, node, run_dir)
            opened = open_run(job, node, run_dir, run_id, interface, began, key, disk)
            log.write_to(run_dir, node)
            return asyncio.run(_run(opened, epoch, log, guests))
        except NameTakenError:  # torchrun needs no names, so agents may share a machine, and machines a name
            if job.settings.node_name:
                raise
            if job.config.max_nodes == 1 and not job.preferred_group_rank:
                raise Epochs(run_dir).in_use() from None
            node = f"{node if run_dir.is_on_leaders_disk else name}-{number}"
    raise AssertionError


def _warn_of_too_few_cpus(job: Job) -> None:
    cpus = len(os.sched_getaffinity(0))
    workers = job.config.nproc_per_node
    if slurm_env.current_step(os.environ) and cpus < workers:
        warn(f"Slurm has given this node's {workers} workers {cpus} CPU; ask for --exclusive or --cpus-per-task")


async def _run(opened: OpenedRun, epoch: Epoch | None, log: AgentLog, guests: Guests | None) -> Outcome:
    return await _AgentProcess(opened, epoch, log, guests).run()


class _AgentProcess:
    """The agent as a process: its signals, its GPU metrics, its clean-up and its exit code."""

    def __init__(self, opened: OpenedRun, epoch: Epoch | None, log: AgentLog, guests: Guests | None) -> None:
        """`epoch` is given if the job has no other agents."""
        reporter = Reporter()
        self._run = opened.run
        self._interface = opened.interface
        self._replicas = RoleReplicaManager(opened.run, opened.interface, reporter)
        self._agent, self._node, self._workers = make_agent(opened, reporter, self._replicas, guests=guests)
        self._serving = asyncio.create_task(self._serve(epoch))
        self._log = log
        self._pushing = create_task(self._keep_pushing())
        self._gpu_metrics = contextlib.ExitStack()
        self._exit_code: int | None = None
        self._was_signalled = False

    async def run(self) -> Outcome:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._crashed)
        for number in self._run.job.stop_signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup asks
                loop.add_signal_handler(number, self._interrupted, number)
        create_task(self._serve_gpu_metrics())
        await asyncio.wait([self._serving])
        shutdown = None if self._serving.cancelled() or self._serving.exception() else self._serving.result()
        await self._replicas.close()
        is_saved = shutdown is not None and not shutdown.keep_snapshots
        await self._workers.close(keep_snapshots=not is_saved)
        with ignoring(TimeoutError):
            await to_daemon_thread(self._gpu_metrics.close, timeout=5.0)
        if shutdown and shutdown.last_line:
            warn(shutdown.last_line)
        self._pushing.cancel()
        with ignoring(OSError):
            await to_daemon_thread(self._push_last, _LAST_PUSH_TIMEOUT)
        if not self._serving.cancelled():
            self._serving.result()  # raises what ended it
        is_leaving = self._was_signalled or self._node.is_drained
        if error := self._agent.error:
            return Outcome(error.exit_code, error, is_saved, is_leaving)
        code = self._exit_code or _EXIT_CODES[shutdown.status if shutdown else "stopped"]
        return Outcome(code, None, is_saved, is_leaving)

    async def _serve(self, epoch: Epoch | None) -> Shutdown:
        if epoch is None:
            shutdown = await self._agent.run(LeaderElection(self._run, C10dTransport(self._interface)))
            await self._replicas.assign(AssignReplicas(None, shutdown.status))  # in case the leader has not said so
        elif (alone := await self._agent.run_alone(epoch)) is None:
            raise GoodputError(f"another launch has taken over {self._run.run_dir.path}, so this one ends")
        else:
            shutdown = alone
        return shutdown

    async def _keep_pushing(self) -> None:
        logs_every = max(_PUSH_EVERY, self._run.job.config.max_nodes / _NODES_A_SECOND)
        attempt = 0
        while True:
            await asyncio.sleep(_PUSH_EVERY)
            # The logs of an attempt that has just ended are the ones that someone is about to read.
            has_ended = self._agent.attempts != attempt
            attempt = self._agent.attempts
            with ignoring(OSError):
                await to_daemon_thread(functools.partial(outbox.push, 0.0 if has_ended else logs_every))

    def _push_last(self) -> None:
        self._log.flush()
        outbox.push()
        if (server := self._run.disk_server) and server.is_used:  # the other nodes' last logs are on their way
            began = time.monotonic()
            while time.monotonic() < max(server.used_at, began) + _PUSH_EVERY:
                time.sleep(0.1)

    async def _serve_gpu_metrics(self) -> None:
        while not self._workers.gpu_count:
            await asyncio.sleep(0.25)
        await to_daemon_thread(self._open_gpu_metrics)

    def _open_gpu_metrics(self) -> None:
        run = self._run
        host = self._run.job.metrics_host
        try:
            port = self._gpu_metrics.enter_context(
                prometheus.serve(GpuCollector(run.node, self._workers.gpus.readings), host, 0)
            )
        except OSError as error:
            warn(f"cannot serve the GPUs' metrics on {host} ({error.strerror}); training goes on")
            return
        shown = self._interface.advertised if host in ("0.0.0.0", "::") else host
        targets = Targets(run.run_dir, run.run_id, run.job.settings.metrics_targets)
        self._gpu_metrics.enter_context(targets.node(run.node, shown, port))

    def _interrupted(self, number: int) -> None:
        self._was_signalled = True
        if is_second := self._agent.signal is not None and number == signal.SIGINT:
            say("exiting at once; unsaved snapshots stay in memory, and the same command resumes from them")
            self._exit_code = 128 + number
        if is_second or not self._agent.has_joined:
            self._serving.cancel()
        else:
            self._agent.interrupt(number)

    def _crashed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A bug of ours. Going on could leave the job waiting for ever."""
        if (error := context.get("exception")) and "handle" in context:
            say("".join(traceback.format_exception(error)), logging.ERROR)
            self._exit_code = EXIT_FAILED
            self._serving.cancel()
        else:
            logger.debug("%s: %r", context["message"], context.get("exception"))
