"""What must hold whatever happens. It is judged from what the machines and the disks really hold."""

from collections import Counter, defaultdict
from pathlib import Path

from goodput.checkpoint.snapshot.records import SnapshotId
from goodput.checkpoint.storage.directory import step_in_name
from goodput.harness.protocol.worker import FromMemory
from goodput.ledger import events
from goodput.ledger.run_state import RunState
from tests.simulator.loop import Violation

_SETTLED_AFTER = 45.0  # by which every timeout that a fault has started has run out


def require(condition, invariant, detail):
    if not condition:
        raise Violation(f"{invariant}: {detail}")


class Invariants:
    def __init__(self, world):
        self._world = world
        self._newest_committer = 0
        self._divergences = []
        self._restored = {}
        self._taken = defaultdict(dict)
        """By snapshot and rank: the state, the machine that took it, and when. Only a fault removes an entry."""
        self._copied_at = {}
        self._full_starts = defaultdict(set)
        self._refusals = Counter()
        self._fresh_from = 0
        self._rollbacks = []
        self._held = None
        """The epoch, the step that a rollback has found, and how many faults there had been."""

    def recorded(self, epoch, event):
        world = self._world
        if isinstance(event, events.RolledBack):
            self._rollbacks.append(event)
            stored = world.checkpoints.committed
            is_there = event.checkpoint is None or any(event.checkpoint <= step <= event.step for step in stored)
            is_sure = epoch == max(world.events) and world.counts["faults"] == world.counts["rollback"]
            require(is_there or not is_sure, "a rollback holds its target", f"step {event.checkpoint} is gone")
            steps = [each.step for each in world.index.complete() if each.step <= event.step] if world.index else []
            self._held = epoch, max(steps, default=event.checkpoint or 0)

    def loop_returns(self, command, step):
        snapshot = SnapshotId(step, True, command.attempt, command.world_size, command.epoch)
        is_saved = step in self._world.checkpoints.committed or self._is_suspect(snapshot)
        # After a lost node the snapshot is not whole, and the attempt ends in a moment.
        is_sure = not self._world.counts.keys() & {"kill_agent", "power_off", "partition", "pause"}
        require(is_saved or not is_sure, "the loop returns only when its end is saved", f"step {step} is not")

    def committing(self, checkpoint):
        is_whole = checkpoint.header and len(checkpoint.shards) == checkpoint.header.world_size
        require(is_whole, "a checkpoint is whole", f"it has the shards {sorted(checkpoint.shards)}")
        epoch, states = checkpoint.header.epoch, checkpoint.shards
        detail = f"epoch {epoch} commits after epoch {self._newest_committer}"
        require(epoch >= self._newest_committer, "one leader commits at a time", detail)
        self._newest_committer = epoch
        is_whole = _is_one_state(checkpoint.header.step, [states[rank] for rank in sorted(states)])
        require(is_whole, "a checkpoint holds one state", states)

    def removed(self, checkpoint, reason):
        step = checkpoint.header.step
        is_superseded = reason == "pruned" and any(later > step for later in self._world.checkpoints.committed)
        is_allowed = is_superseded or not self._is_good(checkpoint)
        require(is_allowed, "no committed checkpoint is lost", f"step {step} was {reason}")

    def starting(self, process):
        require(not process.is_drained, "a drained node gets no work", process.machine.name)
        require(not process.machine.other_job, "another job's node gets no work", process.machine.name)

    def set_up(self, command, kept):
        """A node is starting its workers, of which these ranks are kept from an earlier attempt."""
        if not command.is_in_place:
            self._full_starts[command.attempt].add(command.world_size)
        else:
            is_sound = command.world_size in self._full_starts[command.set_up.attempt] and command.source is not None
            require(is_sound, "a restart in place goes on from a full start of its size", command)
        self._world.counts["kept"] += len(kept)

    def standbys_called(self, made, command, ranks):
        """These standbys, which the one command has made, become workers of the other's attempt."""
        names = ["world_size", "group_rank", "first_rank", "origin", "rollbacks", "swaps_groups"]
        names.append("set_up" if command.swaps_groups else "master")
        fits = all(getattr(made, name) == getattr(command, name) for name in names)
        require(fits and command.source, "a standby is called only for what it was made, and is restored", command)
        self._world.counts["called"] += len(ranks)

    def choosing(self, attempt, source):
        """The leader is about to start an attempt from this source."""
        world, context = self._world, attempt._context
        epoch, recorded = context.ledger.epoch, world.events[context.ledger.epoch]
        if epoch < max(world.events):  # it has been replaced, and its nodes will soon follow the next
            self._taken.clear()
            return
        self._keeps_blocks_whole(context.ledger.state.active_nodes, attempt.assignment.nodes)
        if isinstance(source, FromMemory):
            step, place = source.version.step, source.places[0]
            state, is_last_resort = world.machines[place.node].memory.get(place.folder), False
        else:
            step = step_in_name(Path(source.folder)) if source else 0
            state = found.state if source and (found := world.checkpoints.committed.get(step)) else None
            is_last_resort = not any(map(self._is_good, world.checkpoints.committed.values()))
        if state and state.poisoned_at is not None and not is_last_resort:
            rollbacks = [e.step for e in recorded if isinstance(e, events.Incident) and e.cause == "non_finite_loss"]
            is_known = any(state.poisoned_at <= at <= step for at in rollbacks) and self._is_suspect(state.snapshot)
            require(not is_known, "all ranks restore a valid state", f"step {step} is known to be poisoned")
        held, self._held = self._held, None
        if held and held[0] == epoch and world.counts["faults"] == world.counts["rollback"]:
            require(step >= held[1], "a rollback holds its target", f"step {step}, and not {held[1]}")
        own = [each for each in recorded if isinstance(each, events.RolledBack)]
        if state and any(state.snapshot.attempt <= each.attempt and step > each.step for each in own):
            raise Violation(f"a rollback is carried out: step {step} has been given up")
        newest = max(
            [0, *self._surviving_snapshots(context.agents), *self._known_checkpoints(context.agents, recorded)]
        )
        require(step >= newest, "the newest state that survives is restored", f"step {step}, and not {newest}")
        self._taken.clear()

    def restored(self, gang, epoch, step, states):
        require(_is_one_state(step, states), "all ranks restore one state", states)
        snapshot = states[0].snapshot if states else None
        require(self._restored.setdefault(gang, snapshot) == snapshot, "all ranks restore one state", states)
        is_before_fresh = snapshot and snapshot.epoch < self._fresh_from <= epoch
        require(not is_before_fresh, "all ranks restore a valid state", f"{snapshot} is from before --fresh")

    def diverged(self, attempt, step):
        self._divergences.append((attempt, step))

    def taken(self, machine, state):
        self._taken[state.snapshot][state.rank] = state, machine, self._world.now

    def memory_lost(self, machine):
        for ranks in self._taken.values():
            for rank, (state, holder, at) in ranks.items():
                ranks[rank] = state, None if holder is machine else holder, at

    def copying(self, machine):
        world = self._world
        if self._refusals[machine.name] >= 3:
            is_reported = any(isinstance(e, events.ReplicationFailed) for each in world.events.values() for e in each)
            require(is_reported, "a copy that keeps failing is reported", machine.name)

    def placing_copies(self, copies, pool):
        machines = self._world.machines
        is_roomy = self._world.scenario.room_for_slots >= 1000
        for copy in copies if is_roomy else ():
            home = machines[copy.source].domain
            has_choice = copy.source in pool.active and any(machines[name].domain != home for name in pool.ready)
            is_inside = machines[copy.target.name].domain == home
            detail = f"that of {copy.source} goes to {copy.target.name}"
            require(not (has_choice and is_inside), "a copy is kept in another domain", detail)

    def losing_domain(self, domain):
        """With no other fault, a snapshot that has been copied survives. That it is then restored is checked anyway."""
        world = self._world
        holders = defaultdict(lambda: defaultdict(list))
        for machine in world.machines.values():
            for state in machine.memory.values():
                holders[state.snapshot][state.rank].append(machine.domain)
        for snapshot, ranks in holders.items():
            is_copied = len(ranks) == snapshot.world_size and all(len(each) > 1 for each in ranks.values())
            if is_copied and world.counts["faults"] == 1 and len(set(world.scenario.domains)) > 1:
                world.counts["copied_before_outage"] += 1
                survives = all(set(each) != {domain} for each in ranks.values())
                require(survives, "a snapshot survives the loss of a domain", f"{snapshot} is in {dict(ranks)}")

    def copy_refused(self, machine):
        """Other faults may explain a refusal, or start the leader's count again."""
        counts = self._world.counts
        self._refusals[machine.name] += counts["faults"] == counts["firewall"]

    def fault_injected(self):
        self._refusals.clear()

    def copied(self, machine, states):
        self._refusals[machine.name] = 0
        self._copied_at |= {(machine.name, state): self._world.now for state in states}

    def starting_afresh(self):
        self._fresh_from = max(self._world.events) + 1
        self._taken.clear()

    def agent_ended(self, process, status):
        world, stored = self._world, self._world.checkpoints.committed.values()
        is_dead_end = stored and all(each.is_damaged or each.state.poisoned_at is not None for each in stored)
        is_settled = process.began > world.healed_at + _SETTLED_AFTER
        if status == "failed" and is_dead_end and world.now > world.healed_at and not self._fresh_from:
            world.sick_for(10)
            world.start_afresh()
        else:
            require(status == "succeeded" or not is_settled, "the job finishes", f"it has {status} with no fault")

    def finished(self):
        world, steps = self._world, self._world.scenario.steps
        final = world.checkpoints.committed.get(steps)
        require(final and final.state.poisoned_at is None, "the job finishes", f"its last checkpoint is {final}")
        damage, state = [], RunState()
        stored = list(world.run_dir.events(damage.append))
        for event in stored:
            if isinstance(event, events.RolledBack) and event.step < steps and not self._fresh_from:
                require(final.header.attempt > event.attempt, "a rollback is carried out", event)
        for event in stored:
            state.apply(event)
        accounting = world.run_dir.read_accounting()
        require(not damage, "the ledger sums", damage)
        require(state == world.run_dir.read_state(), "the ledger sums", "the saved state differs from the events")
        if stored:
            seconds, wall = sum(accounting.seconds().values()), max(e.time for e in stored) - stored[0].time
            # A launch counts from when its command started, and a killed one's end is known only roughly.
            skew = sum(max(max(e.time for e in stored[:i]) - each.time, 0) for i, each in _later_launches(stored))
            require(wall - 1e-3 <= seconds <= wall + skew + 1e-3, "the ledger sums", f"{seconds} s of {wall} s")
            require(wall <= world.now + 1, "the ledger sums", f"{wall} s in a run of {world.now} s")
        if stored and stored[-1] == world.events[max(world.events)][-1]:
            found = accounting.status, accounting.step, state.step
            require(found == ("succeeded", steps, steps) or final.header.epoch < state.epoch, "the ledger sums", found)

    def _keeps_blocks_whole(self, before, after):
        size, machines = self._world.job.settings.node_multiple, self._world.machines

        def are_whole(nodes):
            blocks = ({machines[name].domain for name in nodes[at : at + size]} for at in range(0, len(nodes), size))
            return all(len(domains) == 1 for domains in blocks)

        require(not (before and are_whole(before)) or are_whole(after), "a whole block is never split", after)

    def _is_suspect(self, snapshot):
        given_up = [*self._divergences, *((each.attempt, each.step + 1) for each in self._rollbacks)]
        return any(snapshot.attempt <= attempt and snapshot.step >= step for attempt, step in given_up)

    def _is_good(self, checkpoint):
        state = checkpoint.state
        is_current = state.snapshot.epoch >= self._fresh_from
        return (
            is_current
            and not checkpoint.is_damaged
            and state.poisoned_at is None
            and not self._is_suspect(state.snapshot)
        )

    def _surviving_snapshots(self, agents):
        """The steps of the last attempt's snapshots whose every shard a connected node has told the leader of."""
        heard_until = {}
        for agent in agents.connected():
            machine = self._world.machines[agent.name]
            if machine.is_up and machine.process.node._instance == agent.registration.instance:
                heard_until[machine] = agent.heard_at - agent.lags[-1] - machine.clock_offset - 1e-3

        def survives(state, taker, at):
            copies = ((machine, self._copied_at.get((machine.name, state))) for machine in heard_until)
            copied = any(at and at < heard_until[each] and state in each.memory.values() for each, at in copies)
            # The leader may release a snapshot for a later one, and for no other reason.
            is_newest = state.snapshot == max(whole) and not self._world.scenario.buffers  # a lone slot is used again
            is_kept = is_newest or (taker and state in taker.memory.values())
            return copied or (is_kept and at < heard_until.get(taker, 0))

        whole = [snapshot for snapshot, ranks in self._taken.items() if len(ranks) == snapshot.world_size]
        for snapshot in whole:
            is_current = (snapshot.epoch, snapshot.attempt) == max(self._world.gangs) and not self._is_suspect(snapshot)
            if is_current and all(survives(*each) for each in self._taken[snapshot].values()):
                yield snapshot.step

    def _known_checkpoints(self, agents, recorded):
        """Those that this leader has committed, or that it could have listed when it began."""
        world, own = self._world, {e.step for e in recorded if isinstance(e, events.Checkpointed)}
        began = world.elected_at[recorded[0].epoch]
        could_list = not world.machines[agents.own_name].checkpoint_mount.has_been_sick
        for step, checkpoint in world.checkpoints.committed.items():
            if self._is_good(checkpoint) and (step in own or (could_list and checkpoint.committed_at < began)):
                yield step


def _is_one_state(step, states):
    first = states[0] if states else None
    return all(state == first._replace(rank=state.rank) and state.snapshot.step == step for state in states) and sorted(
        state.rank for state in states
    ) == list(range(first.snapshot.world_size if first else 0))


def _later_launches(stored):
    return [(index, event) for index, event in enumerate(stored) if index and isinstance(event, events.Launched)]
