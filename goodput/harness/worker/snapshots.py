"""A worker's side of snapshots and planned stops: what it does at each step boundary."""

import math
import os
import time
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from goodput import torch_private
from goodput.checkpoint.snapshot.buffers import BufferPlan
from goodput.checkpoint.snapshot.records import SnapshotId, SnapshotShard
from goodput.checkpoint.snapshot.snapshotter import SnapshotCost, Snapshotter
from goodput.checkpoint.state.attached import AttachedState, FlatStateDict
from goodput.errors import EXIT_STOPPED, GoodputError
from goodput.harness.protocol.status_page import Interrupted, Verdict
from goodput.harness.protocol.worker import LoopExited, LoopResumed, NoFreeSlot, ReachedHold, SnapshotTaken, Warned
from goodput.harness.worker import exit_status
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.hooks import Step, StepHook
from goodput.harness.worker.hooks.checksums import ReplicaChecksums
from goodput.harness.worker.hooks.joining import DdpJoinTracker
from goodput.harness.worker.hooks.loss import LossGuard, MetricBuffer
from goodput.harness.worker.hooks.timing import StepTimer
from goodput.harness.worker.hooks.unattached import UnattachedOptimizers
from goodput.harness.worker.loop_exit import HeldSnapshot, LoopExit

_Call = tuple[tuple[Any, ...], dict[str, Any]]

# How long a snapshot waits for the agent to free a slot, if the user fixed the cadence and if not.
_SLOT_TIMEOUT_FIXED = 1.0
_SLOT_TIMEOUT_AUTO = 0.002


class OptimizerFence:
    """Waits in the step of every optimizer, since a framework may hide the real one inside its own."""

    def __init__(self, *, is_checked: bool) -> None:
        """`is_checked` says that a snapshot whose state changes before the fence is found out."""
        self._wait: Callable[[], None] = lambda: None
        self._is_checked = is_checked
        self._hook = register_optimizer_step_pre_hook(self._before_step)

    def hold_for(self, wait: Callable[[], None]) -> None:
        self._wait = wait

    def remove(self) -> None:
        self._hook.remove()

    def _before_step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if self._is_checked and torch.compiler.is_compiling():  # a fence would break the compiled step in two
            return None
        if not (self._is_checked and (closure := kwargs.get("closure"))):
            self._wait()
            return None

        def closure_then_wait() -> Any:  # under Lightning, the closure is the whole forward and backward pass
            loss = closure()
            self._wait()
            return loss

        return args, kwargs | {"closure": closure_then_wait}


class SnapshotHook(StepHook):
    """Runs at each step boundary: takes a snapshot if one is due, and stops there if the agent asks."""

    def __init__(
        self,
        state: AttachedState,
        agent: AgentClient,
        timer: StepTimer,
        metrics: MetricBuffer,
        guard: LossGuard,
        joining: DdpJoinTracker,
        *,
        overlap: bool | None,
        previous: "SnapshotHook | None" = None,
    ) -> None:
        """After a restart in place, it takes over the slots of the `previous` hook, which stay pinned."""
        self.joining = joining
        self._agent = agent
        self._timer = timer
        self._metrics = metrics
        self._guard = guard
        self._fields = agent.page.fields
        self._state = state
        self._world_size = state.world.size
        self._since: tuple[int, float] | None = None
        """The step and the time at which training went on after the latest snapshot."""
        self._step_seconds = 0.0
        self._last = False
        self._holds_back = False
        self._is_put_off = False
        self._held: HeldSnapshot | None = None
        self._had_no_free_slot = False
        self._was_dropped = False
        self._checked: set[str] = set()
        self._pid = os.getpid()
        self._unattached = UnattachedOptimizers(state, lambda text: self._warn_once([text]))
        self._checksums = ReplicaChecksums(state.world, agent.spec.compare_replicas)
        self._snapshotter: Snapshotter = Snapshotter(
            state,
            agent.spec.buffers,
            overlap=overlap,
            on_captured=self._checksums.start,
            on_taken=self._taken,
            on_dropped=self._dropped,
            warn=lambda text: self._warn_once([text]),
            slots=previous._snapshotter.slots if previous else None,
        )
        self._fence: OptimizerFence | None = previous._fence if previous else None
        if overlap or (overlap is None and state.cuda_devices):
            self._fence = self._fence or OptimizerFence(is_checked=bool(state.cuda_devices))
            self._fence.hold_for(self._wait_for_copy)

    def prepare(self, capture: FlatStateDict) -> None:
        self._snapshotter.prepare(capture, self._unclaimed())
        self._checksums.warm_up(capture, lambda text: self._warn_once([text]))

    def before_first_step(self) -> None:
        self._state.generators.rewind()

    def after_step(self, step: Step) -> None:
        self._state.step_done()
        self._unattached.step_done()
        if not step.is_last or self.joining.inside:
            self._at_boundary(step.number + 1)

    def take_final_snapshot(self, step: int, *, final: bool) -> None:
        """Take a snapshot that must not be skipped, and stay until the job has no more need of this rank."""
        self.discard_held()
        self._snapshotter.synchronize(always=True)
        began = monotonic()
        verdict = Verdict.AGAIN
        while verdict == Verdict.AGAIN:
            acks = self._fields.final_snapshot_acks
            self._take_without_fail(step, final=final)
            self._wait(lambda: self._fields.final_snapshot_acks > acks)  # noqa: B023 - it is called at once
            verdict = self._fields.verdict
        self._timer.stalled(began)
        self._timer.leave_loop()
        if verdict == Verdict.NOT_SAVED:
            raise GoodputError(f"the final checkpoint, of step {step}, could not be written")

    def has_done_its_step(self, how: LoopExit) -> bool:
        """For a step in which the loop was left. Where optimizers show nothing, `break` is taken to come at its end."""
        gradients = self._state.gradients
        return gradients.has_stepped or (how is not LoopExit.EXHAUSTED and not gradients.stepped)

    def hold_snapshot(self, step: int) -> None:
        """Take the state with which the script has left its loop. `offer_held` makes it count."""
        self.discard_held()
        exit_status.watch()
        began = monotonic()
        self._holds_back = True
        try:
            self._snapshotter.synchronize(always=True)
            self._take_without_fail(step, final=True)
        except Interrupted:
            return
        except Exception as error:  # nothing can be raised from the end of a `for` statement
            self._warn_once([f"the state in which the loop was left is not saved ({error})"])
        finally:
            self._holds_back = False
        self._timer.stalled(began)
        self._agent.send(LoopExited(step if self._held else None))

    def offer_held(self) -> None:
        if held := self._held:
            self._held = None
            held.seal()
            self._timer.catch_up(held.event.shard.version.step)
            self._guard.send_after_verdict(held.event)

    def discard_held(self) -> None:
        if held := self._held:
            self._held = None
            self._fields.busy[held.event.shard.slot] = False

    def abandon(self) -> None:
        """The script has left the loop in the middle of a step."""
        self._snapshotter.finish()
        self._agent.send(LoopExited())

    def save_per_rank(self) -> None:
        """The ranks have taken different numbers of steps, or their replicas differ by design."""
        self._state.save_per_rank()
        self._snapshotter.invalidate_save_plan()
        self._checksums.regroup()

    def on_loop_resumed(self) -> None:
        self.discard_held()
        self._agent.send(LoopResumed())

    def check_group_timeout(self, phase: str, seconds: float) -> None:
        if phase in self._checked or self._world_size == 1:
            return
        self._checked.add(phase)
        if (limit := torch_private.collective_timeout()) and seconds > limit:
            self._agent.send(
                Warned(
                    f"the phase {phase!r} may take {seconds:g} s, but ranks that wait for it give up after the process "
                    f"group's {limit:g} s; pass init_process_group(timeout=timedelta(seconds={math.ceil(seconds)}))"
                )
            )

    def finish_snapshot(self) -> None:
        self._snapshotter.finish()

    def close(self) -> None:
        if os.getpid() == self._pid and not exit_status.has_failed():
            self.offer_held()
        if self._fence:
            self._fence.remove()
        self._snapshotter.close()

    def _at_boundary(self, step: int) -> None:
        """`step` steps are complete, and the page already says so."""
        fields = self._fields
        if fields.dismissed:
            self._agent.require_agent()
        if 0 < fields.hold_at <= step and not fields.stopping:
            self._agent.send(ReachedHold(step))
            self._wait(lambda: fields.stopping or not 0 < fields.hold_at <= step)
        if fields.stopping and not self._is_uneven(step) and not self._state.is_accumulating():
            # The agent reads every rank's step after it raises the flag, so no rank can be past the one chosen.
            self._wait(lambda: fields.stop_at >= 0)
            if step >= fields.stop_at:
                self.take_final_snapshot(step, final=False)
                raise SystemExit(EXIT_STOPPED)
        fixed = self._agent.spec.fixed_interval
        # A snapshot with needless gradients would make every slot grow.
        is_due = step % fields.snapshot_every == 0 and (fixed or not self._state.gradients.undecided)
        if (every := self._agent.spec.checkpoint_steps) and step % every == 0:
            is_due = fixed = True
        if is_due or self._is_put_off:
            self._is_put_off = self._state.is_accumulating()
            is_due = not self._is_put_off
        if is_due := is_due and not self._is_uneven(step):
            self._snapshotter.synchronize()
            self._metrics.collect()
        if self._guard.judge() and is_due:
            began = monotonic()
            self._snapshotter.finish()
            self._step_seconds = self._measure_steps(step, began)
            if (reduced := self._reduced_buffers()) and not self._free():
                self._agent.send(NoFreeSlot(last=False, buffers=reduced))
            # A lone slot comes free only when it is asked for.
            timeout = _SLOT_TIMEOUT_FIXED if fixed or (reduced and reduced.slots == 1) else _SLOT_TIMEOUT_AUTO
            # After one wait in vain, training does not pause again until a slot has come back.
            self._had_no_free_slot = not self._wait(self._free, 0.0 if self._had_no_free_slot else timeout)
            if not self._had_no_free_slot:
                self._take(step, final=False, required=fixed)
            self._timer.stalled(began)
            self._since = step, monotonic()

    def _take_without_fail(self, step: int, *, final: bool) -> None:
        self._agent.require_agent()
        self._snapshotter.finish()
        self._metrics.collect(wait=True)
        self._guard.judge()
        self._last = True
        self._was_dropped = is_taken = False
        try:
            while not is_taken:  # state that has grown may leave fewer slots than there were
                if not self._free():
                    self._agent.send(NoFreeSlot(buffers=self._reduced_buffers()))
                self._wait(self._free)
                if not (is_taken := self._take(step, final=final, required=True)) and self._free():
                    raise OSError(f"goodput: no room for the snapshot of step {step}, in memory or on disk")
        finally:
            self._last = False
        if self._was_dropped:
            raise RuntimeError(f"goodput: the state of step {step} is not saved, because NCCL has failed")

    def _take(self, step: int, *, final: bool, required: bool) -> bool:
        if self._fields.saves_per_rank and not self._state.is_per_rank:
            self.save_per_rank()
        self._warn_once(self._state.unsaved())
        spec = self._agent.spec
        version = SnapshotId(step, final, spec.attempt, self._world_size, spec.epoch)
        return self._snapshotter.take(version, self._unclaimed(), self._claim, required=required, last=self._last)

    def _warn_once(self, warnings: list[str]) -> None:
        for text in warnings:
            if text not in self._checked:
                self._checked.add(text)
                self._agent.send(Warned(text))

    def _is_uneven(self, step: int) -> bool:
        if self.joining.inside:
            self._snapshotter.synchronize()
        return self.joining.is_uneven(step)

    def _measure_steps(self, step: int, now: float) -> float:
        """The host can be many steps ahead of a GPU, so only the time between two snapshots shows their length."""
        if self._snapshotter.device and self._since and step > self._since[0]:
            return (now - self._since[1]) / (step - self._since[0])
        return self._timer.step_seconds

    def _reduced_buffers(self) -> BufferPlan | None:
        plan = self._snapshotter.slots.plan
        wanted = self._agent.spec.buffers
        return None if (plan.slots, plan.copies, plan.place) == (wanted.slots, wanted.copies, "memory") else plan

    def _free(self) -> list[int]:
        return [slot for slot in self._unclaimed() if slot < self._snapshotter.slots.plan.slots]

    def _unclaimed(self) -> list[int]:
        busy = self._fields.busy
        return [slot for slot in range(self._agent.spec.buffers.slots) if not busy[slot]]

    def _claim(self, slot: int) -> None:
        self._fields.busy[slot] = True

    def _dropped(self, slot: int) -> None:
        self._fields.busy[slot] = False
        self._was_dropped = True

    def _taken(self, shard: SnapshotShard, cost: SnapshotCost) -> None:
        self._metrics.collect()
        if cost.device:
            self._timer.device_stalled(cost.device)
        taken = SnapshotTaken(
            shard=shard,
            cost=cost.host + cost.device,
            step_seconds=self._step_seconds,
            last=self._last and not self._holds_back,
            is_per_rank=self._state.is_per_rank,
            checksums=self._checksums.result(),
            shares=self._snapshotter.shares,
            buffers=self._reduced_buffers(),
            duration=cost.duration,
        )
        if self._holds_back:
            self._held = HeldSnapshot(taken)
        else:
            self._guard.send_after_verdict(taken)

    def _wait_for_copy(self) -> None:
        began = monotonic()
        self._snapshotter.fence()
        self._timer.stalled(began)

    def _wait(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        began = monotonic()
        try:
            while not condition():
                if self._fields.interruption:
                    raise Interrupted
                self._agent.require_agent()
                if (waited := monotonic() - began) >= timeout:
                    return False
                self._fields.waiting_for_agent = True
                time.sleep(min(0.0002 + waited / 20, 0.02))
        finally:
            self._fields.waiting_for_agent = False
        return True
