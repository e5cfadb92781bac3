"""What can go wrong, and the scenario that a seed stands for."""

import asyncio
import functools
import random
import signal
from typing import NamedTuple
from unittest import mock

import msgspec

from goodput.checkpoint.snapshot.buffers import BufferPlan
from goodput.store.requests import Drain, Rollback, send_request
from tests.simulator.workers import KILLED, Rank
from tests.simulator.world import Scenario

ONE_SLOT = BufferPlan(1, 0, "memory", 1 << 30, 1 << 30)
# A fault may wait for one of these, which puts it in the middle of a recovery, a save or an election.
MOMENTS = [
    "StartWorkers",
    "StopWorkers",
    "OpenStore",
    "VerifySnapshot",
    "VerifyCheckpoint",
    "WriteShards",
    "ReplicateSnapshot",
    "RunCheck",
    "PauseAtStep",
    "finishing",
    "committing",
    "publishing",
    "elected",
]
# Some faults do their harm only at one moment, which chance alone would seldom find.
_BAD_MOMENTS = {"frozen_checkpoints": "publishing", "full_checkpoints": "finishing", "rollback": "finishing"}


def _on_a_rank(action):
    def fault(world, machine, seconds):
        if machine.is_up and (ranks := [rank for rank in machine.process.workers.ranks if not rank.has_exited]):
            machine.process.loop.call_soon(action, world, world.random.choice(ranks))

    return fault


@_on_a_rank
def crash(world, rank):
    if "--standby" in world.scenario.flags and world.scenario.faults[1:] and world.random.random() < 0.3:
        world.after(world.random.uniform(0, 0.6), rank.machine.process.workers.standbys.drop)
    rank.exit(-9, KILLED)


@_on_a_rank
def hang(world, rank):
    rank.is_hung = True


@_on_a_rank
def nan(world, rank):
    """The weights go bad in a coming step. The last steps are spared, since no later loss would show it."""
    if rank.gang.poison_at is None and 0 <= rank.step < world.scenario.steps - 10:
        rank.gang.poison_at = rank.step + 2


@_on_a_rank
def loss_spike(world, rank):
    if rank.step > 2:
        rank.report_spike()


def rollback(world, machine, seconds):
    """To a step that is close, or far back."""
    step = max((rank.step for gang in world.gangs.values() for rank in gang.ranks.values()), default=0)
    back = world.random.choice([0, 1, world.random.randint(2, 12)])
    request = Rollback(max(step - back, 0), [], f"{world.counts['faults']:032x}", is_awaited=True)
    world.run_dir.store.write(f"requests/rollback-{request.name}", msgspec.json.encode(request))


def second_launch(world, machine, seconds):
    world.launch_another_job()


def unreadable_memory(world, machine, seconds):
    """With a crash, so that the snapshots are needed meanwhile."""
    machine.unreadable_until = world.now + seconds
    crash(world, machine, seconds)


def kill_agent(world, machine, seconds):
    machine.kill_agent(restart_after=seconds)


def power_off(world, machine, seconds):
    machine.kill_agent(restart_after=seconds)
    machine.lose_memory()
    partition(world, machine, seconds)


def domain_power_off(world, machine, seconds):
    """Its machines go down within a second of each other."""
    world.invariants.losing_domain(machine.domain)
    world.counts["power_off"] += 1
    for each in world.machines.values():
        if each.domain == machine.domain:
            world.after(world.random.uniform(0, 0.8), power_off, world, each, seconds)


def cut_link(world, machine, seconds):
    """To the next machine. As in a ring, every rank then waits, and not only those at its ends."""

    async def through_every_link(rank, number, collective=Rank._collective):
        is_used = pair <= {each.machine.name for each in rank.gang.ranks.values()}
        while is_used and world.now < world.network.cut_links.get(pair, 0.0):
            await asyncio.sleep(0.3)
        await collective(rank, number)

    names = list(world.machines)
    pair = frozenset((machine.name, names[(names.index(machine.name) + 1) % len(names)]))
    world.counts["partition"] += 1
    world.network.cut_links[pair] = world.now + seconds
    world.patches.enter_context(mock.patch.object(Rank, "_collective", through_every_link))


def partition(world, machine, seconds):
    machine.cut_off_until = max(machine.cut_off_until, world.now + seconds)


def pause(world, machine, seconds):
    if machine.is_up:
        machine.process.loop.pause()
        world.after(seconds, machine.process.loop.resume)


def drain(world, machine, seconds):
    send_request(world.run_dir, Drain(machine.name))


def stop(world, machine, seconds):
    if machine.is_up and machine.process.agent.has_joined:
        machine.process.loop.call_soon(machine.process.agent.interrupt, signal.SIGTERM)


def gpu_fault(world, machine, seconds):
    if machine.is_up:
        machine.process.loop.call_soon(machine.process.workers.fail_gpu)


def sweep_memory(world, machine, seconds):
    machine.lose_memory()


def firewall(world, machine, seconds):
    machine.firewalled_until = world.sick_for(seconds + 8)


def damage_checkpoint(world, machine, seconds):
    if len(stored := world.checkpoints.committed) > 1:
        stored[max(stored)].is_damaged = True


def full_run_dir(world, machine, seconds):
    world.disk.full_until, world.disk.free = world.now + seconds, 0


def full_checkpoints(world, machine, seconds):
    world.checkpoints.full_until = world.now + seconds


def _sick_mount(which, how):
    def fault(world, machine, seconds):
        mount = getattr(machine, which)
        mount.has_been_sick = True
        setattr(mount, f"{how}_until", world.now + seconds)

    return fault


FAULTS = {each.__name__: each for each in (kill_agent, power_off, partition, pause, drain, stop, gpu_fault, firewall)}
FAULTS |= {each.__name__: each for each in (sweep_memory, damage_checkpoint, full_run_dir, full_checkpoints)}
FAULTS |= {"crash": crash, "hang": hang, "nan": nan, "loss_spike": loss_spike}
FAULTS |= {each.__name__: each for each in (rollback, second_launch, unreadable_memory)}
FAULTS |= {
    f"{how}_{name}": _sick_mount(which, how)
    for name, which in (("run_dir", "run_mount"), ("checkpoints", "checkpoint_mount"))
    for how in ("slow", "frozen", "failing")
}
TOPOLOGY_FAULTS = {each.__name__: each for each in (domain_power_off, cut_link)}


class Injection(NamedTuple):
    """A fault at the time `at`, or `delay` seconds after the next `after` from then on."""

    kind: str
    machines: list[str]
    """Their names, or "leader"."""
    at: float
    seconds: float = 5.0
    after: str | None = None
    delay: float = 0.0

    def __call__(self, world):
        strike = functools.partial(world.after, self.delay, self._strike, world)
        world.after(self.at, functools.partial(world.on, self.after, strike) if self.after else strike)

    def _strike(self, world):
        world.sick_for(self.seconds)
        world.counts.update(["faults", self.kind])
        world.invariants.fault_injected()
        leader = next((each[0].node for _, each in sorted(world.events.items(), reverse=True) if each), "n0")
        for name in self.machines:
            machine = world.machines[leader if name == "leader" else name]
            world.say(f"FAULT {self.kind} on {machine.name}, for {self.seconds:.1f} s")
            (FAULTS | TOPOLOGY_FAULTS)[self.kind](world, machine, self.seconds)


def _at_a_bad_moment(draw, kind):
    return Injection(
        kind, ["leader"], draw.uniform(0, 8), draw.uniform(6, 25), _BAD_MOMENTS[kind], draw.uniform(0, 0.004)
    )


def scenario_from(seed):
    draw = random.Random(f"scenario {seed}")
    nnodes, machines = draw.choice([("1", 1), ("1", 2), ("2", 2), ("2", 3), ("3", 3), ("3", 4), ("1:3", 3), ("2:3", 4)])
    names = [f"n{number}" for number in range(machines)]
    flags = [
        f"--snapshot-every={draw.choice([1, 1, 2, 'auto'])}",
        f"--checkpoint-every={draw.choice([1, 4, 4, 600])}",
        f"--check={draw.choice(['auto', 'first'])}",
        f"--restart={'in-place' if seed % 5 == 2 else 'warm'}",
        *["--standby"] * (seed % 3 == 2),
        f"--on-sigterm={'leave' if seed % 4 == 3 else 'stop'}",
        f"--loss-spike={draw.choice(['warn', 'rollback'])}",
    ]
    # A few kinds for each seed, so that those meet each other often.
    kinds = draw.sample(
        [*FAULTS, "power_off", "partition", "nan", "drain", "failing_checkpoints", "rollback"], draw.randint(1, 5)
    )
    faults = [
        Injection(
            draw.choice(kinds),
            draw.choice([["leader"], draw.sample(names, 1), draw.sample(names, draw.randint(1, machines))]),
            at=draw.uniform(0, 18),
            seconds=draw.choice([draw.uniform(0.1, 3), draw.uniform(3, 8), draw.uniform(8, 20)]),
            after=draw.choice([None, draw.choice(MOMENTS)]),
            delay=draw.choice([0, draw.uniform(0, 0.01), draw.uniform(0, 0.5)]),
        )
        for _ in range(draw.randint(1, 8))
    ]
    faults += [_at_a_bad_moment(draw, kind) for kind in kinds if kind in _BAD_MOMENTS and draw.random() < 0.5]
    workers, copy_seconds = draw.choice([1, 1, 2]), draw.choice([0.05, 1.0])
    scenario = Scenario(seed, machines, nnodes, workers, 22, " ".join(flags), copy_seconds, faults)
    if seed % 7 == 1:
        scenario.buffers = ONE_SLOT
    scenario.is_impatient = seed % 3 == 1
    return scenario


def scenario_with_domains(seed):
    """A larger cluster, in racks. Half of the seeds begin with the loss of one, once snapshots have been copied."""
    draw = random.Random(f"domains {seed}")
    nnodes, multiple, machines = draw.choice([("2", 1, 4), ("3", 1, 5), ("4", 2, 6), ("2:4", 2, 5), ("2:5", 1, 5)])
    domains = "".join(draw.sample("aabbcc" if seed % 3 else "aaaabb", machines))
    names = [f"n{number}" for number in range(machines)]
    kinds = draw.sample([*TOPOLOGY_FAULTS, *TOPOLOGY_FAULTS, "power_off", "drain", "gpu_fault", "crash", "stop"], 3)
    faults = [
        Injection(
            draw.choice(kinds),
            draw.choice([["leader"], draw.sample(names, 1)]),
            at=draw.uniform(10 * (seed % 2), 18),
            seconds=draw.choice([draw.uniform(1, 8), draw.uniform(8, 50)]),
            after=draw.choice([None, None, draw.choice(MOMENTS)]),
        )
        for _ in range(draw.randint(1, 4))
    ]
    faults += [Injection("domain_power_off", draw.sample(names, 1), draw.uniform(7, 10), 15)] * (seed % 2)
    flags = f"--snapshot-every=1 --checkpoint-every=600 --node-multiple={multiple} --hang-timeout=8"
    flags += f" --restart={'in-place' if seed % 5 == 2 else 'warm'}"
    return Scenario(seed, machines, nnodes, 1, 22, flags, faults=faults, domains=domains)
