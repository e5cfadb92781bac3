"""Find the job's leader, or become it.

Whoever takes the next epoch in the store leads, and its lease says where to connect. The endpoint on the command line
matters only at the start: it picks the first leader, and lets a node that does not share the store find that out.
"""

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from goodput.config.job import Job
from goodput.errors import GoodputError, UsageError, is_transient
from goodput.harness.control.context import RunContext, identity_of
from goodput.harness.control.pulse import LONGEST_SILENCE
from goodput.harness.control.retries import NobodyAnswersError
from goodput.harness.control.transport import Announcement, Endpoint, Transport
from goodput.harness.protocol.commands import Address
from goodput.ledger.events import Status
from goodput.store.epochs import LONGEST_RENEWAL, Epoch, Epochs, Lease, LeaseState
from goodput.store.job_identity import mismatches
from goodput.utils.aio import Condition, create_task, now, to_daemon_thread
from goodput.utils.log import ignoring, logger

_TIMEOUT = 5.0

CONNECT_TIMEOUT = 60.0  # c10d looks up the name of each socket's address, and a resolver can take many seconds
# A leader that has stopped renewing its lease may only have a frozen mount. It gets this long to accept a connection.
_FIRST_CONNECT_TIMEOUT = 15.0
_PROBE_TIMEOUT = 2.5


class LeaseKeeper:
    """Renews one epoch's lease in the background, from the moment that it is made."""

    def __init__(self, epochs: Epochs, epoch: Epoch, interval: float = LONGEST_RENEWAL) -> None:
        self.beat = 0
        self.replaced = asyncio.Event()
        """Set once a later epoch is known to exist."""
        self._epochs = epochs
        self._epoch = epoch
        self._interval = epochs.renewal_interval(interval)
        self._state: LeaseState = "running"
        self._changes = Condition()
        self._renewing = create_task(self._renew())

    async def confirm(self) -> bool:
        """Raise if this leader has been replaced. False if the store does not say."""
        confirmed = False
        with ignoring(OSError):
            await self._look_for_successor(_TIMEOUT)
            confirmed = True
        if self.replaced.is_set():
            raise GoodputError("another leader has taken over the run")
        return confirmed

    async def release(self, state: LeaseState) -> None:
        """Write the lease's last state. If the store is frozen, that is left to happen in the background."""
        self._state = state
        self._changes.notify()
        await asyncio.wait([self._renewing], timeout=_TIMEOUT)

    def abandon(self) -> None:
        self._renewing.cancel()

    async def _renew(self) -> None:
        """One write at a time, so that a slow renewal cannot undo the last state."""
        while not await self._changes.until(lambda: self._state != "running", self._interval):
            self.beat += 1
            await self._write()
            with ignoring(OSError):
                await self._look_for_successor(None)
        for _ in range(3):
            if await self._write():
                return
            await asyncio.sleep(self._interval)

    async def _write(self) -> bool:
        epoch = Epoch(self._epoch.number, replace(self._epoch.lease, beat=self.beat, state=self._state))
        with ignoring(OSError):  # followers read the lease only after they lose their connection
            await to_daemon_thread(lambda: self._epochs.renew(epoch))
            return True
        return False

    async def _look_for_successor(self, timeout: float | None) -> None:
        if await to_daemon_thread(self._epochs.newest_number, timeout) > self._epoch.number:
            self.replaced.set()


class Term(NamedTuple):
    """One leader's epoch, as one agent takes part in it."""

    epoch: Epoch
    leads: bool
    endpoint: Endpoint | None
    """None in a job that no other agent can join."""
    job_key: bytes | None = None
    """The leader's, for an agent that follows."""


class _Connection(NamedTuple):
    endpoint: Endpoint
    job_key: bytes


class JobEndedError(Exception):
    """The job ended while this agent had no leader."""

    def __init__(self, status: Status) -> None:
        self.status = status


class RunElsewhereError(UsageError):
    """The agent at the endpoint leads another run than this node has."""

    def __init__(self, message: str, announcement: Announcement) -> None:
        super().__init__(message)
        self.announcement = announcement


class LeaderElection:
    """One agent's part in the elections of a launch."""

    def __init__(self, run: RunContext, transport: Transport) -> None:
        self._run = run
        self._job = run.job
        self._transport = transport
        self._identity = identity_of(run.job, run.node)
        self._epochs = Epochs(run.run_dir)
        self._lease_timeout = max(
            run.job.heartbeat_timeout, run.job.max_missed_heartbeats * self._epochs.renewal_interval(run.job.beat)
        )
        """How long the lease of a leader that does not answer may be still. A bucket slows its renewals."""
        self._last_term = 0
        """The last epoch that this agent took part in."""
        self._earlier_launch: int | None = None
        """The epochs up to this one had ended before this agent came."""
        self._seen: Epoch | None = None
        self._lease_unchanged_since = 0.0
        """Since when the lease has been as in `_seen`."""
        self._connecting: asyncio.Task[_Connection | None] | None = None
        self._refused_by = 0
        """The last epoch whose leader could not be reached."""
        self._silent_leader: tuple[int, float] | None = None
        """The last beat and the last moment at which the leader of `_last_term` was heard."""
        self._abstain_until = 0.0
        self._probe_at = now() + 1
        self._problem = ""

    async def next_term(self) -> Term:
        """Wait until there is a leader. Raises JobEndedError if the job ends first."""
        job = self._job
        self._seen = None
        try:
            async with asyncio.timeout(job.join_timeout):
                while (term := await self._try_poll()) is None:
                    # Every agent polls at once when a leader dies, and a shared file system has to bear that.
                    pause = job.beat * min(max(job.config.max_nodes / 1024, 0.1), 1)
                    connecting = self._connecting and not self._connecting.done() and self._connecting
                    await (asyncio.wait([connecting], timeout=pause) if connecting else asyncio.sleep(pause))
        except TimeoutError:
            lease = self._seen.lease if self._seen and self._last_term else None
            host, port = (lease.host, lease.port) if lease else job.endpoint or ("?", 0)
            raise NobodyAnswersError(
                f"no leader answered at {host}:{port} in {job.join_timeout:.0f} s{self._problem}"
            ) from None
        logger.debug("epoch %d is led by %s", term.epoch.number, term.epoch.lease.node)
        self._last_term = term.epoch.number
        self._silent_leader = None
        self._connecting = None
        self._abstain_until = 0.0
        return term

    def leader_fell_silent(self, last_beat: int, heard_at: float) -> None:
        self._silent_leader = last_beat, heard_at

    def abstain(self) -> None:
        """Leave the next epoch to the others for a while."""
        self._abstain_until = now() + self._lease_timeout + 1

    def leave_to_witnesses(self) -> None:
        """A spare cannot see whether the job still steps. The nodes that can will take over if it does not."""
        self._abstain_until = now() + min(LONGEST_SILENCE, self._job.join_timeout / 2)

    async def _try_poll(self) -> Term | None:
        try:
            term = await self._poll()
            self._problem = ""
            return term
        except OSError as error:
            if not self._last_term and not is_transient(error):
                with self._run.run_dir.writing():
                    raise
            if (problem := f"; the run directory failed ({error.strerror or error})") != self._problem:
                logger.debug("the election waits%s", problem)
            self._problem = problem
            if self._run.run_dir.is_on_leaders_disk:  # which may have been started again, with a new run
                await self._check_store_is_shared()
            return None

    async def _poll(self) -> Term | None:
        asked_at = now()
        epoch = await to_daemon_thread(self._epochs.newest)
        await self._check_is_not_over(epoch)
        if epoch and epoch.lease.state == "running":
            self._observe(epoch)
            if not epoch.lease.port:  # a job of one node
                await to_daemon_thread(self._epochs.require_no_live_run)
            elif not self._is_silent(epoch) and (connection := self._connection(epoch)):
                await self._require_same_job(epoch.lease)
                return Term(epoch, False, connection.endpoint, connection.job_key)
            elif not await self._is_dead(epoch, asked_at - self._lease_unchanged_since):
                return None
        may_lead = now() >= self._abstain_until and not self._run.run_dir.is_on_leaders_disk
        if may_lead and (self._last_term or await self._hosts_endpoint()):
            return await self._lead(epoch.number + 1 if epoch else 1)
        if not self._last_term and now() > self._probe_at:
            await self._check_store_is_shared()
            self._probe_at = now() + 1
        return None

    async def _check_is_not_over(self, epoch: Epoch | None) -> None:
        state = epoch.lease.state if epoch else "running"
        if epoch is None or state == "running" or state == "resigned":
            self._earlier_launch = self._earlier_launch or 0
            return
        if self._earlier_launch is None:
            is_earlier = await to_daemon_thread(lambda: self._epochs.age(epoch)) > now() - self._run.began
            self._earlier_launch = epoch.number if is_earlier else 0
        if epoch.number > self._earlier_launch:
            raise JobEndedError(state)

    def _observe(self, epoch: Epoch) -> None:
        if epoch != self._seen:
            self._lease_unchanged_since = now()
            if self._seen is None or self._seen.number != epoch.number:
                self._connecting = None
            else:
                self._silent_leader = None  # it is alive, and we are the ones who were cut off
        if self._silent_leader and self._is_silent(epoch):
            last_beat, heard_at = self._silent_leader
            # If the lease has no more beats than reached us, the leader has been silent there just as long.
            self._lease_unchanged_since = heard_at if epoch.lease.beat <= last_beat + 1 else self._lease_unchanged_since
        self._seen = epoch

    def _is_silent(self, epoch: Epoch) -> bool:
        """Such a leader's port may accept connections although nobody reads from them."""
        return self._silent_leader is not None and epoch.number == self._last_term

    async def _require_same_job(self, lease: Lease) -> None:
        found = mismatches(lease.job, self._identity) if lease.job else {}
        if "endpoint" in found and (self._last_term or await self._is_led_at_own_endpoint()):
            del found["endpoint"]  # one host can have several names
        if found:
            raise UsageError(
                f"{self._run.run_dir.path} is in use by another live job, which {lease.node} leads "
                f"({'; '.join(found.values())}); stop that job, or choose another --run-dir"
            )

    async def _is_led_at_own_endpoint(self) -> bool:
        found = self._job.endpoint and await self._ask(self._job.endpoint, CONNECT_TIMEOUT)
        return bool(found and found.announcement.run == self._run.run_id)

    def _connection(self, epoch: Epoch) -> _Connection | None:
        """It connects in the background: a leader without power refuses nothing, and another may take its place."""
        if self._connecting and self._connecting.done():
            if connection := self._connecting.result():
                return connection
            self._connecting = None
            self._refused_by = epoch.number
        self._connecting = self._connecting or create_task(self._connect(epoch))
        return None

    async def _connect(self, epoch: Epoch) -> _Connection | None:
        found = await self._ask((epoch.lease.host, epoch.lease.port), CONNECT_TIMEOUT)
        run = self._run
        if found and (found.announcement.run, found.announcement.epoch) == (run.run_id, epoch.number):
            with ignoring(OSError):
                key = await to_daemon_thread(lambda: run.job_key.fetch(epoch.lease, run.run_dir.store), CONNECT_TIMEOUT)
                return _Connection(found, key)
        return None

    async def _is_dead(self, epoch: Epoch, still_for: float) -> bool:
        unreachable = self._refused_by == epoch.number or self._is_silent(epoch)
        if still_for > self._lease_timeout + (0 if unreachable else _FIRST_CONNECT_TIMEOUT):
            return True
        # An agent that has just started need not wait for a launch that was killed on this machine.
        return not self._last_term and await to_daemon_thread(lambda: self._epochs.is_process_alive(epoch)) is False

    async def _lead(self, number: int) -> Term | None:
        run = self._run
        endpoint = None
        url = run.disk_server.url if run.disk_server else None
        announcement = Announcement(str(run.run_dir.path), run.run_id, number, self._job.run_name, url)
        if (given := self._job.endpoint) and not self._last_term:
            with ignoring(OSError):  # the lease says where we are, so any port will do
                endpoint = await to_daemon_thread(lambda: self._transport.listen(given[1], announcement))
            if endpoint is None:
                await self._check_store_is_shared()
        endpoint = endpoint or await to_daemon_thread(lambda: self._transport.listen(0, announcement))
        lease = Lease.of_this_process(run.node, *endpoint.address)
        epoch = Epoch(number, replace(lease, job=self._identity, key=run.job_key.digest, key_port=run.job_key.port))
        return Term(epoch, True, endpoint) if await to_daemon_thread(lambda: self._epochs.take(epoch)) else None

    async def _hosts_endpoint(self) -> bool:
        return await to_daemon_thread(lambda: hosts_endpoint(self._job, self._transport))

    async def _check_store_is_shared(self) -> None:
        address = self._job.endpoint
        if (
            address
            and (found := await self._ask(address, _PROBE_TIMEOUT))
            and found.announcement.run != self._run.run_id
        ):
            raise RunElsewhereError(
                f"the leader at {address[0]}:{address[1]} runs in {found.announcement.run_dir}, which is not this "
                f"node's {self._run.run_dir.path}; give all nodes one --run-dir on a shared file system or in a bucket",
                found.announcement,
            )

    async def _ask(self, address: Address, timeout: float) -> Endpoint | None:
        with ignoring(OSError):
            return await to_daemon_thread(lambda: self._transport.connect(address), timeout)
        return None


def hosts_endpoint(job: Job, transport: Transport) -> bool:
    """Whether this agent may be the first leader."""
    if job.endpoint is None:  # under Slurm, any node will do
        return True
    if job.config.rdzv_backend == "static":
        return job.preferred_group_rank == 0
    if "is_host" in job.config.rdzv_configs:
        return str(job.config.rdzv_configs["is_host"]).lower() in ("1", "true", "t", "yes", "y")
    return transport.is_this_machine(job.endpoint[0])
