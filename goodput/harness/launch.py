"""`goodput run`: be this node's agent until the job ends, leading it or following whoever does."""

import asyncio
import itertools
import os
import signal
import socket
import traceback
from collections.abc import Callable
from typing import Any

from goodput.checkpoint.memory import MemoryTier, NameTakenError
from goodput.checkpoint.storage import CheckpointDir
from goodput.console import say
from goodput.errors import EXIT_FAILED, EXIT_STOPPED, UsageError
from goodput.harness import messages as m
from goodput.harness.agent.node import Node
from goodput.harness.agent.uplink import Uplink
from goodput.harness.job import Job
from goodput.harness.leader.cluster import Cluster
from goodput.harness.leader.office import Office, Predecessor
from goodput.harness.loop import off_loop, spawn
from goodput.harness.mailbox import LEADERS_QUEUE, Mailbox
from goodput.harness.recorder import Recorder
from goodput.harness.rendezvous import JobEndedError, Rendezvous, Term, interface_for, locate_run
from goodput.ledger.events import Status
from goodput.scheduler import slurm

_EXIT_CODES: dict[Status, int] = {"succeeded": 0, "failed": EXIT_FAILED, "stopped": EXIT_STOPPED}
_TICK = 0.25


def launch(job: Job, began: float) -> int:
    """Returns the exit code. `began` is when the command started, on the monotonic clock."""
    return asyncio.run(Agent(job, began).run())


class Agent:
    def __init__(self, job: Job, began: float) -> None:
        self._job, self._began = job, began
        self._interface = interface_for(job)
        self._run_dir = locate_run(job)
        self._run_id = self._run_dir.create()
        self._name = job.settings.node_name or slurm.node_name(os.environ) or socket.gethostname()
        self._leadership = None if job.clustered else self._run_dir.lead_alone(self._name)
        self._tier = self._open_tier()
        self._signal: int | None = None
        self._exit_code: int | None = None
        self._joined = False

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        try:
            self._node = node = Node(self._job, self._name, self._run_dir, self._tier, self._interface)
        except UsageError:
            if not self._tier.held():
                self._tier.remove()
            raise
        self._serving = asyncio.create_task(self._serve())
        loop.set_exception_handler(self._crashed)
        for number in self._job.stop_signals:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as nohup asks
                loop.add_signal_handler(number, self._interrupted, number)
        spawn(self._tick())
        leave = None
        try:
            leave = await self._serving
        except asyncio.CancelledError:
            pass
        finally:
            node.close(keep_snapshots=leave is None or leave.keep_snapshots)
        return self._exit_code or _EXIT_CODES[leave.status if leave else "stopped"]

    async def _serve(self) -> m.Leave:
        if self._leadership:
            leave = await self._lead(self._leadership.epoch, None, None, None)
            assert leave is not None
            return leave
        rendezvous = Rendezvous(self._job, self._run_dir, self._run_id, self._name, self._interface)
        predecessor: Predecessor | None = None
        while True:
            try:
                term = await off_loop(rendezvous.next_rendezvous)
            except JobEndedError as ended:
                return m.Leave(ended.status, keep_snapshots=False)
            if term.leadership:
                leave, predecessor = await self._lead(term.epoch, term, rendezvous, predecessor), None
            else:
                leave, predecessor = await self._follow(term, rendezvous)
            self._node.send = lambda _: None
            if leave:
                return leave
            await self._node.halt()  # a node that is cut off stops its own workers

    async def _lead(
        self, epoch: int, term: Term | None, rendezvous: Rendezvous | None, predecessor: Predecessor | None
    ) -> m.Leave | None:
        node, loop = self._node, asyncio.get_running_loop()
        cluster = Cluster(self._name, node.receive, self._job.beats_to_miss)
        recorder = Recorder(self._run_dir, epoch, predecessor.clock_offset if predecessor else None)
        office = Office(self._job, self._run_dir, self._run_id, cluster, recorder)
        if term:
            cluster.mailbox = Mailbox(term.store, self._key(epoch), LEADERS_QUEUE, cluster.from_store)
        began = loop.time() if self._joined else self._began
        self._join(cluster.from_own_agent)
        try:
            leave = await office.hold(began, self._interface.advertised, predecessor)
            if rendezvous and leave:
                rendezvous.set_closed(leave.status)
                await office.see_off(leave)
            elif rendezvous:
                say(f"{self._name} {'is cut off from the others' if office.cut_off else 'has been replaced as leader'}")
                rendezvous.resign()
        finally:
            if cluster.mailbox:
                cluster.mailbox.close()
        self._exit_code = office.error.exit_code if office.error else None
        return leave

    async def _follow(self, term: Term, rendezvous: Rendezvous) -> tuple[m.Leave | None, Predecessor]:
        uplink = Uplink(term.store, self._key(term.epoch), self._name, self._node.receive)
        say(f"{self._name} joined the run in {self._run_dir.path}, which {term.holder.node} leads")
        self._join(uplink.send)
        await uplink.follow(self._job.beat, self._job.beats_to_miss)
        if uplink.leave is None:
            await off_loop(lambda: rendezvous.lost_leader(uplink.last_beat, uplink.heard_at))
        elif uplink.leave.status == "failed":
            say(
                f"the job has failed; {term.holder.node} has said why, and so does: goodput report {self._run_dir.path}"
            )
        return uplink.leave, Predecessor(term.holder.node, uplink.heard_at, uplink.clock_offset)

    def _join(self, send: Callable[[m.Report], None]) -> None:
        self._joined, self._node.send = True, send
        # After the leader's first line in the ledger, which it writes before it next yields.
        asyncio.get_running_loop().call_soon(self._greet)

    def _greet(self) -> None:
        self._node.send(self._node.hello())
        if self._signal:
            self._node.send(m.Interrupted(self._signal))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._node.tick()

    def _interrupted(self, number: int) -> None:
        again, self._signal = self._signal is not None and number == signal.SIGINT, number
        if again:
            say("ending at once; what is not on storage stays in memory for the same command to resume")
            self._exit_code = 128 + number
        if again or not self._joined:
            self._serving.cancel()
        else:
            self._node.send(m.Interrupted(number))

    def _crashed(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A bug of ours. Going on could leave the job waiting for ever."""
        if (error := context.get("exception")) and "handle" in context:
            traceback.print_exception(error)
            self._exit_code = EXIT_FAILED
            self._serving.cancel()

    def _key(self, epoch: int) -> bytes:
        return self._run_dir.secret() + epoch.to_bytes(8)

    def _open_tier(self) -> MemoryTier:
        settings, base = self._job.settings, self._name
        checkpoints = CheckpointDir(settings.checkpoint_dir or self._run_dir.checkpoints)
        for number in itertools.count(2):
            try:
                return MemoryTier.open(settings.snapshot_dir, self._run_dir, self._run_id, self._name, checkpoints)
            except NameTakenError:
                if settings.node_name:
                    raise
                if self._job.config.max_nodes == 1 and not self._job.preferred_seat:
                    raise self._run_dir.in_use() from None
                self._name = f"{base}-{number}"  # torchrun lets several agents share a machine, unnamed
        raise AssertionError
