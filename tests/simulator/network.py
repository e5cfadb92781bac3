"""The transport. As with TCP, messages keep their order, and those that a partition holds up arrive when it heals."""

import asyncio
import errno
import itertools
from collections import deque

from goodput.harness.control.transport import LEADERS_QUEUE
from goodput.harness.protocol import commands
from goodput.monitors.checks.links import ProbeResult, Timing
from tests.simulator.storage import os_error


class Network:
    def __init__(self, world):
        self.world = world
        self.listeners = {}
        self.cut_links = {}
        """Until when each pair of machines cannot talk."""
        self.ports = itertools.count(1000)

    def blocked_until(self, one, other):
        """A moment in the past if the two machines can talk now."""
        link = self.cut_links.get(frozenset((one.name, other.name)), 0.0)
        return 0.0 if one is other else max(one.cut_off_until, other.cut_off_until, link)


class Prober:
    """Stands in for `LinkProber`."""

    def __init__(self, machine):
        self._machine, self._world = machine, machine.world

    async def handle(self, command):
        match command:
            case commands.OpenProber():
                await asyncio.sleep(0.5)
                return commands.Prober((self._machine.name, 1), 0)
            case commands.ProbeLink(probe):
                # The first side hosts the store, and so only the second knows who its partner is.
                is_heard = self._world.machines[probe.store[0]].answers(self._machine)
                await asyncio.sleep(0.05 if is_heard else probe.timeout)
                is_done = is_heard and probe.side == 1
                return ProbeResult([Timing(0.001, 0.001)] * 5, is_finished=True) if is_done else ProbeResult()
        return None


class Transport:
    def __init__(self, network, process):
        self._network, self._process = network, process

    def listen(self, port, announcement):
        self._process.loop.block(0.001)
        address = self._process.machine.name, next(self._network.ports)
        self._network.listeners[address] = endpoint = Endpoint(self._network, self._process, address, announcement, {})
        return endpoint

    def connect(self, address):
        network, loop = self._network, self._process.loop
        loop.block(0.002)
        if (server := network.listeners.get(tuple(address))) is None:
            raise os_error(errno.ECONNREFUSED)
        if network.blocked_until(self._process.machine, server.process.machine) > network.world.now:
            loop.block(2.0)
            raise os_error(errno.ETIMEDOUT)
        while server.process.loop.deferred is not None and not server.process.loop.is_killed:
            loop.block(0.5)
        if server.process.loop.is_killed:
            raise os_error(errno.ECONNREFUSED)
        return Endpoint(network, self._process, server.address, server.announcement, server.inboxes)

    def is_this_machine(self, host):
        return True


class Endpoint:
    def __init__(self, network, process, address, announcement, inboxes):
        self.network, self.process, self.address = network, process, address
        self.announcement, self.inboxes = announcement, inboxes

    def open(self, key, inbox, deliver):
        self.inboxes[inbox] = channel = Channel(self, inbox, deliver)
        return channel


class Channel:
    def __init__(self, endpoint, inbox, deliver):
        self.process, self.deliver, self.is_open = endpoint.process, deliver, True
        self._endpoint, self._inbox, self._world = endpoint, inbox, endpoint.network.world
        self._in_flight = {}

    def send(self, queue, body):
        in_flight = self._in_flight.setdefault(queue, deque())
        in_flight.append(body)
        if len(in_flight) == 1:
            self._world.after(self._world.random.uniform(0.0002, 0.004), self._arrive, queue)

    def close(self):
        self.is_open = False

    def join(self, timeout):
        self.process.loop.block(0.005)

    def _arrive(self, queue):
        world = self._world
        if (receiver := self._endpoint.inboxes.get(queue)) is None:
            assert queue == LEADERS_QUEUE
            if not self.process.loop.is_killed and self.is_open:  # the leader has yet to open its end
                world.after(0.2, self._arrive, queue)
        elif (until := self._held_until(receiver)) > world.now:
            if not self.process.loop.is_killed:
                world.after(until - world.now + 1e-6, self._arrive, queue)
        else:
            for body in self._in_flight.pop(queue):
                receiver.process.loop.call_soon(receiver.receive, body)

    def _held_until(self, receiver):
        ours, theirs = self.process.machine, receiver.process.machine
        return max(self._world.network.blocked_until(ours, theirs), ours.late_until, theirs.late_until)

    def receive(self, body):
        if self.is_open:
            self.deliver(body)
