"""`goodput check --peers`, on one node. The node at the endpoint directs the others, as a leader would."""

import asyncio
import contextlib
import os
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import msgspec
import psutil

from goodput.config.job import Job
from goodput.errors import GoodputError, UsageError
from goodput.harness.agent.link_prober import LinkProber
from goodput.harness.control.agents import AgentConnections, AgentHandle
from goodput.harness.control.c10d import C10dTransport
from goodput.harness.control.election import CONNECT_TIMEOUT, hosts_endpoint
from goodput.harness.control.link_rounds import check_links
from goodput.harness.control.network import Interface
from goodput.harness.control.transport import Announcement, Endpoint, LeaderClient
from goodput.harness.protocol import commands
from goodput.harness.protocol.reports import Failure, Register, Reply, Report
from goodput.monitors.checks.links import Finding, LinkReport
from goodput.scheduler.pool import by_domain
from goodput.scheduler.slurm import environment as slurm_env
from goodput.utils.aio import create_task, now, to_daemon_thread
from goodput.utils.console import say
from goodput.utils.log import ignoring
from goodput.utils.sealing import derive

_RUN = "check --peers"
_LAST_CALL = 10.0
_JOIN_TIMEOUT = 120.0
_PATIENCE = 40  # heartbeats; a probe is the judge of a link, and a busy node is not to be taken for a lost one
_FAREWELL_TIMEOUT = 3.0
_LAST_LINE_LENGTH = 400  # it may have to cross a link that drops large packets
_SLURM_PORTS = range(20000, 29000)


class PeerCheck:
    """One node's part in the check."""

    def __init__(self, job: Job, name: str, interface: Interface, line: socket.socket) -> None:
        """`line` is from `fork_child`."""
        self._job = replace(job, config=replace(job.config, rdzv_configs=_patient(job.config.rdzv_configs)))
        self._join_timeout = job.option(_JOIN_TIMEOUT, "join_timeout")  # not `timeout`, which torch sets to 15 minutes
        self._name = name
        self._transport = C10dTransport(interface)
        self._prober = LinkProber(interface, os.environ, line)
        self._hosts = slurm_env.step_hosts(os.environ) if job.endpoint is None else []
        self._key = derive(os.environ.get("GOODPUT_SECRET", "").encode(errors="surrogateescape"), _RUN)
        self._send: Callable[[Report], None] = lambda _: None

    async def run(self, backend: str | None, lanes: int | None) -> LinkReport | commands.Shutdown:
        """The report, on the node that directs. The others get its verdict."""
        job = self._job
        address = job.endpoint or self._address_in_slurm()
        is_first = hosts_endpoint(job, self._transport) if job.endpoint else job.preferred_group_rank == 0
        with contextlib.closing(self._prober):
            if is_first and (endpoint := await self._listen(address[1])):
                return await self._direct(endpoint, backend, lanes)
            return await self._follow(await self._connect(address))

    async def _listen(self, port: int) -> Endpoint | None:
        announcement = Announcement("", _RUN, 0, self._job.run_name)
        with ignoring(OSError):  # another node on this machine has the port, and directs
            return await to_daemon_thread(lambda: self._transport.listen(port, announcement))
        return None

    def _address_in_slurm(self) -> commands.Address:
        """There is no run directory to meet in, so the port follows from the step."""
        if not self._hosts:
            raise UsageError("SLURM_STEP_NODELIST is not set, so give --rdzv-endpoint")
        step = f"{slurm_env.run_name(os.environ)} {slurm_env.step_name(os.environ)}"
        return self._hosts[0], _SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)]

    async def _direct(self, endpoint: Endpoint, backend: str | None, lanes: int | None) -> LinkReport:
        agents = AgentConnections(self._job, self._name, self._handle, lambda: commands.HeartbeatAck(0, 0.0))
        agents.subscribe(lambda *_: None)
        agents.serve(endpoint, self._key)
        self._register(agents.from_own_agent)
        beating = create_task(self._beat(agents))
        try:
            joined = await self._gather(agents)
            domains = {agent.name: agent.registration.domain for agent in joined}
            report = await check_links(agents.request, domains, backend, lanes)
            if absent := self._absent(joined):
                report = msgspec.structs.replace(report, status="fail", findings=absent + report.findings)
            last_line = "; ".join(finding.describe() for finding in report.findings)[:_LAST_LINE_LENGTH]
            farewell = commands.Shutdown("failed" if report.status == "fail" else "succeeded", False, last_line)
            await agents.request(dict.fromkeys(agents.handles.keys() - {self._name}, farewell), _FAREWELL_TIMEOUT)
            return report
        finally:
            beating.cancel()
            agents.close()

    async def _beat(self, agents: AgentConnections) -> None:
        while True:
            await asyncio.sleep(self._job.beat)
            agents.count_beat()

    async def _gather(self, agents: AgentConnections) -> list[AgentHandle]:
        """In the order in which a job would give them ranks. The wait is short: a node on a dead link never comes."""
        job = self._job
        deadline = now() + self._join_timeout
        # Where this node was slow to start, as on a cold file system, others may be slower still.
        usual = max(_LAST_CALL, time.time() - psutil.Process().create_time())
        last_call = job.option(usual, "last_call_timeout", "join_timeout")

        def is_over() -> bool:
            arrivals = [agent.joined_at for agent in agents.handles.values()]
            return len(arrivals) >= job.config.max_nodes or (len(arrivals) > 1 and now() > max(arrivals) + last_call)

        await agents.changes.until(is_over, deadline - now())
        if len(agents.handles) < 2:
            raise GoodputError(f"no other node has reached {self._name}; start the same command on each")
        handles = agents.handles
        names = sorted(handles, key=lambda name: (handles[name].registration.preferred_group_rank or 0, name))
        domains = {name: domain for name in names if (domain := handles[name].registration.domain)}
        return [handles[name] for group in by_domain(names, domains) for name in group]

    def _absent(self, joined: list[AgentHandle]) -> list[Finding]:
        """Of the nodes that the job needs. Their names are known only in Slurm."""
        needed = self._job.config.min_nodes
        ranks = {agent.registration.preferred_group_rank for agent in joined}
        if len(joined) >= needed:
            return []
        if None in ranks:
            names = [f"a node other than {', '.join(agent.name for agent in joined)}"]
        else:
            missing = [rank for rank in range(needed) if rank not in ranks]
            names = [self._hosts[rank] if rank < len(self._hosts) else f"node rank {rank}" for rank in missing]
        detail = f"it has not reached {self._name}, or was not started; {len(joined)} of {needed} nodes have"
        return [Finding("node", "dead", [name], detail) for name in names]

    async def _connect(self, address: commands.Address) -> Endpoint:
        timeout = self._join_timeout
        deadline = now() + timeout
        while True:
            try:
                endpoint = await to_daemon_thread(lambda: self._transport.connect(address), CONNECT_TIMEOUT)
            except OSError as error:
                if now() > deadline:
                    raise GoodputError(
                        f"{self._name} has not reached {address[0]}:{address[1]} in {timeout:.0f} s "
                        f"({error.strerror or error}); the link is dead, or the check was not started there"
                    ) from error
                await asyncio.sleep(0.2)
                continue
            if (endpoint.announcement.run, endpoint.announcement.name) != (_RUN, self._job.run_name):
                raise UsageError(f"{address[0]}:{address[1]} is in use by another job or check; choose another port")
            return endpoint

    async def _follow(self, endpoint: Endpoint) -> commands.Shutdown:
        name = self._name
        while True:
            client = LeaderClient(endpoint, self._key, name, self._handle)
            self._register(client.send)
            ending = await client.follow(self._job.beat, self._job.max_missed_heartbeats, lambda: False)
            if isinstance(ending, commands.Shutdown):
                return ending
            if not isinstance(ending, commands.NameTaken):
                raise GoodputError(
                    f"{name} does not hear {endpoint.address[0]}, which directs the check: the link between them is "
                    "dead, or they differ in GOODPUT_SECRET"
                )
            name = f"{self._name}-{uuid.uuid4().hex[:4]}"
            say(f"another node is named {self._name}, so this one is {name}")
            endpoint = await self._connect(endpoint.address)

    def _register(self, send: Callable[[Report], None]) -> None:
        job = self._job
        self._send = send
        send(Register(uuid.uuid4().hex, 0, job.preferred_group_rank, domain=job.settings.domain))

    def _handle(self, envelope: commands.CommandEnvelope) -> None:
        if isinstance(envelope.command, commands.LinkCommand):
            create_task(self._answer(envelope.command, envelope.request_id or 0))

    async def _answer(self, command: commands.LinkCommand, request_id: int) -> None:
        try:
            self._send(Reply(request_id, msgspec.to_builtins(await self._prober.handle(command))))
        except OSError as error:
            self._send(Reply(request_id, failure=Failure.of(error)))


def _patient(options: Mapping[str, object]) -> dict[str, object]:
    return {"keep_alive_max_attempt": _PATIENCE, **options}
