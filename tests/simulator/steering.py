"""Updates, saves, stops and `--on-checkpoint` in the simulator, and what must hold of them.

An update's one argument says how its code behaves. `python -m tests.simulator.steering SEED` replays a seed.
"""

import asyncio
import dataclasses
import random
import sys
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import msgspec

from goodput.harness.protocol import commands, reports, worker
from goodput.ledger import events
from goodput.monitors.fingerprints import PARTS, RECORD, Fingerprints
from goodput.monitors.signatures import Finding
from goodput.store import requests
from goodput.store.code import SourceCopy, SourceFile
from goodput.utils.aio import now
from tests.simulator import faults, workers
from tests.simulator.invariants import Invariants, require

TRIAL = 7
VERDICTS = {
    "same": "identical",
    "different": "different",
    "slow": "slower",
    "diverging": "worse",
    "nan": "worse",
    "broken_at_import": "failed",
    "broken_later": "failed",
    "hanging": "failed",
    "too_short": "failed",
}
SOUND = ("same", "different")
_TREE = SimpleNamespace(home="/simulated", read=lambda: SourceCopy({"train.py": SourceFile.of(b"")}))
_RAISED = Finding("exception", "root", "retry", "crash", "raised")


def steerable(world):
    """Call before time begins."""
    world.invariants = SteeringInvariants(world)
    for name, stand_in in {
        "goodput.harness.leader.pinned_code.source_tree": lambda *_: _TREE,
        "goodput.harness.leader.pinned_code.git_commit": lambda _: None,
        "tests.simulator.world.Workers": SteeredWorkers,
        "tests.simulator.workers.Rank": SteeredRank,
    }.items():
        world.patches.enter_context(mock.patch(name, stand_in))


class Order(NamedTuple):
    """What the user asks for at the time `at`: a behaviour of `VERDICTS` for an update, "save" or "stop"."""

    what: str
    at: float
    steps: int = TRIAL
    """Of the trial, or at which to stop."""

    def __call__(self, world):
        world.after(self.at, self._send, world)

    def _send(self, world):
        world.sick_for(15)
        world.counts["orders"] += 1
        name, epoch = f"{self.what}{world.counts['orders']}", max(world.events, default=0)
        if self.what == "save":
            order = requests.Save(name, epoch)
        elif self.what == "stop":
            order = requests.Stop(name, epoch, self.steps)
        else:
            terms = msgspec.msgpack.encode(requests.UpdateTerms(name, self.steps, [self.what.encode()]))
            order = requests.Update(name, epoch, world.run_dir.seal(b"", terms))
        requests.send_order(world.run_dir, order)


def answers(world):
    """By the order's name."""
    stored = {key.removeprefix("requests/answer-"): text for key, text in world.disk.files.items() if "/answer-" in key}
    return {name: msgspec.json.decode(text, type=requests.Answer) for name, text in stored.items()}


class SteeredWorkers(workers.Workers):
    hold_at = None

    async def start(self, command, report):
        self.hold_at = None
        self._world.invariants.runs_code(command)
        return await super().start(command, report)

    async def handle(self, command):
        if isinstance(command, commands.HoldAt):
            self.hold_at = command.step
        elif isinstance(command, commands.RunOnCheckpoint):
            await asyncio.sleep(self._world.random.uniform(0, 4))
            return 0
        return await super().handle(command)


class SteeredRank(workers.Rank):
    def __init__(self, node, gang, rank, command, report):
        super().__init__(node, gang, rank, command, report)
        self._behaviour = behaviour_of(command)
        self._steps_done = 0
        self._drift = 0
        """How many steps of this state's past were done by code that computes otherwise."""

    async def _restore(self):
        if self._behaviour == "broken_at_import":
            await self._raise()
        await super()._restore()
        if self.step:
            invariants = self._world.invariants
            self._drift = invariants.drift[invariants.restored_by(self.gang)]

    async def _collective(self, number):
        is_late = self._steps_done == 3
        self.is_hung |= is_late and self._behaviour == "hanging"
        if is_late and self._behaviour == "broken_later":
            await self._raise()
        if is_late and self._behaviour == "nan":
            self._poisoned_at = self.step
        if number and self._behaviour == "slow":
            await asyncio.sleep(3 * workers.STEP_SECONDS)
        await super()._collective(number)

    async def _at_boundary(self):
        command, node = self._command, self._workers
        self._steps_done += 1
        self._drift += {"different": 1, "diverging": 10_000}.get(self._behaviour, 0)
        loss = 1 + 1 / self.step + self._drift * 1e-4
        record = RECORD.pack(self.step - 1, self.rank, 1, loss, loss, *[self.step] * len(PARTS))
        batch = Fingerprints(command.attempt, self.machine.name, command.world_size, record)
        self._report(reports.Progress(command.attempt, [], batch))
        if self._behaviour == "too_short" and self._steps_done == 3:
            await self._take_last_snapshot(final=True)
        if node.hold_at and self.step >= node.hold_at and not node.stopping and self.step < self._world.scenario.steps:
            self._send(worker.ReachedHold(self.step))
            await self._wait(lambda: node.stopping or not node.hold_at or self.step < node.hold_at)

    def _send(self, event):
        if isinstance(event, worker.SnapshotTaken):
            self._world.invariants.drift[event.shard.version] = self._drift
        super()._send(event)

    async def _raise(self):
        step = None if self.step < 0 else self.step
        failure = reports.WorkerFailed(self._command.attempt, self.rank, now(), step, _RAISED, "raised", "bug", "trace")
        self._report(failure)
        self.gang.is_broken, self.is_recoverable = True, False
        self.exit(1)
        await asyncio.sleep(0)


def behaviour_of(command):
    return command.code.arguments[0].decode() if command.code and command.code.arguments else "same"


class SteeringInvariants(Invariants):
    """An attempt on trial is left out of the others, so that they hold the job to what the old code has saved."""

    def __init__(self, world):
        super().__init__(world)
        self.drift = {}
        self._trials = set()
        """By epoch and attempt."""
        self._behaviours = {}
        self._set_ups = {}
        self._awaited = set()

    def restored_by(self, gang):
        return self._restored[gang]

    def recorded(self, epoch, event):
        super().recorded(epoch, event)
        self._world.note(type(event).__name__)
        match event:
            case events.OnTrial():
                self._trials.add((epoch, event.attempt))
            case events.UpdateEnded():
                self._world.counts[event.comparison.verdict] += 1
                if event.comparison.is_kept:
                    self._trials.discard((epoch, event.attempt))
                    require(event.request.startswith(SOUND), "bad code is never kept", event)
            case events.Checked():
                require(event.exact is not False, "an update makes no resume look inexact", event)
            case events.CommandDue():
                self._awaited.add((epoch, event.step))
            case events.CommandEnded():
                self._awaited.discard((epoch, event.step))
                self._world.counts["commands"] += event.exit_code == 0

    def runs_code(self, command):
        behaviour = behaviour_of(command)
        key = command.epoch, command.attempt
        require(behaviour in SOUND or key in self._trials, "bad code runs only on trial", command)
        require(self._behaviours.setdefault(key, behaviour) == behaviour, "all ranks run one code", command)
        require(
            self._set_ups.setdefault(command.set_up, command.code) == command.code, "all ranks run one code", command
        )

    def choosing(self, attempt, source):
        if (attempt._context.ledger.epoch, attempt.number) in self._trials:
            self._held = None
            return
        super().choosing(attempt, source)
        if isinstance(source, worker.FromMemory):
            self._require_sound(source.version)

    def committing(self, checkpoint):
        super().committing(checkpoint)
        self._require_sound(checkpoint.state.snapshot)

    def removed(self, checkpoint, reason):
        super().removed(checkpoint, reason)
        header = checkpoint.header
        if reason == "pruned":
            require(not header.milestone, "a checkpoint of `goodput save` is kept", header)
            is_awaited = (header.epoch, header.step) in self._awaited and header.epoch == max(self._world.events)
            require(not is_awaited, "a checkpoint is kept for its command", header)

    def diverged(self, attempt, step):
        if all(attempt != each for _, each in self._trials):
            super().diverged(attempt, step)

    def taken(self, machine, state):
        if (state.snapshot.epoch, state.snapshot.attempt) not in self._trials:
            super().taken(machine, state)

    def agent_ended(self, process, status):
        if status != "stopped" or not self._world.counts["StopScheduled"]:
            super().agent_ended(process, status)

    def _require_sound(self, snapshot):
        is_trials = (snapshot.epoch, snapshot.attempt) in self._trials
        require(not is_trials, "nothing that a trial has saved counts", snapshot)

    def _surviving_snapshots(self, agents):
        own = {key: gang for key, gang in self._world.gangs.items() if key not in self._trials}
        with mock.patch.object(self._world, "gangs", own):
            return list(super()._surviving_snapshots(agents))


def scenario_from(seed):
    """The faults of that seed, in a longer job that is steered meanwhile. Half of them wait for an update."""
    draw = random.Random(f"steering {seed}")
    scenario = faults.scenario_from(seed)
    orders = [Order(draw.choice([*VERDICTS, *SOUND]), draw.uniform(2, 16)) for _ in range(draw.randint(1, 3))]
    orders += [Order(draw.choice(["same", "broken_at_import"]), draw.uniform(2, 16), 0)] * (seed % 4 == 0)
    orders += [Order("save", draw.uniform(2, 25))] * (seed % 3 == 0)
    orders += [Order("stop", draw.uniform(2, 25), draw.choice([0, 25]))] * (seed % 5 == 0)
    moments = ["UpdateBegan", "HoldAt", "OnTrial", "MeasureMemory", "UpdateEnded"]
    injections = [
        each._replace(at=0.0, after=draw.choice(moments), delay=draw.choice([0, 0.01, draw.uniform(0, 5)]))
        if draw.random() < 0.5
        else each
        for each in scenario.faults
    ]
    flags = f"{scenario.flags} --code=pinned" + " --on-checkpoint=true" * (seed % 2)
    flags += " --checkpoint-every=5steps" * (seed % 6 == 1)
    return dataclasses.replace(scenario, steps=36, flags=flags, faults=[steerable, *orders, *injections])


if __name__ == "__main__":
    scenario_from(int(sys.argv[1])).run(echo=True)
