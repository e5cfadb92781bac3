"""Find the steps of a script that does not call `attach`, through torch's global optimizer hooks."""

import inspect
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from goodput.harness.protocol.worker import Restored
from goodput.harness.worker.agent_client import AgentClient
from goodput.harness.worker.hooks import Step, StepHook
from goodput.harness.worker.hooks.profiler import Profiler
from goodput.harness.worker.hooks.timing import StepTimer
from goodput.harness.worker.startup.own_checkpoints import OwnCheckpoints

_STEPS_TO_SWITCH_OPTIMIZER = (
    100  # steps of another optimizer, with none of the counted one, that make it the counted one
)


class OptimizerSteps:
    """Counts the first optimizer that steps, and its successor when that one is dropped or falls silent."""

    def __init__(
        self,
        agent: AgentClient,
        torch: ModuleType,
        optimizers: ModuleType,
        started: float,
        own_checkpoints: OwnCheckpoints,
    ) -> None:
        self._own_checkpoints = own_checkpoints
        self._agent = agent
        self._torch = torch
        self._started = started
        self._timer = StepTimer(agent.page)
        self._counted: weakref.ref[Any] | None = None
        self._hooks: list[StepHook] = [Profiler(agent, self._timer)]
        self._primed: set[int] = set()
        self._stepping: set[int] = set()
        self._uncounted: Counter[int] = Counter()
        self._while_tracing: Callable[[], None] = lambda: None
        optimizers.register_optimizer_step_pre_hook(self._before)
        optimizers.register_optimizer_step_post_hook(self._after)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        # While a step is traced for torch.compile, any effect of ours would become part of its graph.
        if self._torch.compiler.is_compiling():
            self._while_tracing()
        elif self._is_needed() and (self._counted is not None or self._adopt_first(optimizer)):
            self._stepping.add(id(optimizer))

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        # A subclass that calls its parent's step runs the hooks twice.
        if self._torch.compiler.is_compiling() or id(optimizer) not in self._stepping or self._counted is None:
            return
        self._stepping.remove(id(optimizer))
        self._uncounted[id(optimizer)] += 1
        steps = self._uncounted[id(optimizer)]
        counted = self._counted()
        if counted is optimizer or counted is None or steps >= _STEPS_TO_SWITCH_OPTIMIZER:
            self._counted = weakref.ref(optimizer)
            self._uncounted.clear()
            self._timer.step_done(1 if counted is None else steps)
            self._own_checkpoints.step_done()
            for hook in self._hooks:
                hook.after_step(Step(self._agent.page.fields.step - 1))
        else:
            self._timer.heartbeat()

    def _is_needed(self) -> bool:
        """With state to restore, the script is going to attach, and its steps until then are set-up."""
        return not self._agent.attached and not self._agent.spec.will_restore and os.getpid() == self._agent.pid

    def _mark_steps_hidden(self) -> None:
        """The steps go on inside a compiled graph, and their silence must not be taken for a hang."""
        self._agent.page.fields.steps_hidden = not self._agent.attached

    def _adopt_first(self, optimizer: Any) -> bool:
        if _is_priming(optimizer, is_first=id(optimizer) not in self._primed):
            self._primed.add(id(optimizer))
            return False
        self._counted = weakref.ref(optimizer)
        parameters = (each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])
        self._agent.ready(next((each.device for each in parameters if each.is_cuda), None))
        # Such a function runs once, at tracing time, and leaves no trace in the graph.
        self._while_tracing = self._torch.compiler.assume_constant_result(lambda: self._mark_steps_hidden())  # noqa: PLW0108
        step = _steps_taken(optimizer, fresh=self._agent.spec.attempt == 0)
        offset = 1 if self._primed and step == 1 else self._agent.spec.counter_offset if step else 0
        step = step and step - offset
        self._own_checkpoints.hook()
        if not step and self._own_checkpoints.reloaded:  # it has resumed, but not its optimizer's counter
            step = None
        elif not step:
            self._own_checkpoints.check_start()
        self._own_checkpoints.audit()
        self._timer.begin(step or 0, at=self._started)
        self._agent.send(Restored(step, "script", self._started, counter_offset=offset))
        if self._agent.spec.flops_per_step:
            from goodput.harness.worker.hooks.flops import FlopsEstimator, Workload

            weights = self._torch.nn.ParameterList(p for group in optimizer.param_groups for p in group["params"])
            self._hooks.append(FlopsEstimator(self._agent, self._timer, [weights], Workload()))
        if self._agent.spec.drill:
            from goodput.harness.worker.hooks.checksums import of_optimizer

            self._hooks.append(of_optimizer(self._agent, self._timer, optimizer))
        return True


def _is_priming(optimizer: Any, *, is_first: bool) -> bool:
    """Whether this step only makes the optimizer's state, so that a checkpoint can be loaded into that."""
    from goodput.checkpoint.state.sharding import local
    from goodput.torch_private import PRIMING_FUNCTION

    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != PRIMING_FUNCTION:
        frame = frame.f_back
    groups = getattr(optimizer, "param_groups", ())
    if frame is not None or not is_first or any(group.get("lr", 1) for group in groups):
        return frame is not None
    # A schedule may begin at a rate of 0 too, but then there are gradients.
    gradients = [each.grad for group in groups for each in group["params"] if each.grad is not None]
    return bool(gradients) and not any(each.is_sparse or local(each).any() for each in gradients)


def _steps_taken(optimizer: Any, *, fresh: bool) -> int | None:
    """What the optimizer's own counter says; None if it may have resumed and keeps none."""
    from goodput.checkpoint.state.optimizers import is_custom, with_wrapped

    optimizers = with_wrapped(optimizer)
    holders = [shard for each in optimizers for shard in (*each.state.values(), *each.param_groups)]
    counters = [shard["step"] for shard in holders if isinstance(shard, Mapping) and "step" in shard]
    if counters:
        return max(int(counter) for counter in counters[:64])  # each read may wait for the device
    # SGD without momentum has no state at any step; torch's other optimizers have none only before their first.
    innermost = optimizers[-1]
    stateless = is_custom(innermost) or not any(group.get("momentum", True) for group in innermost.param_groups)
    return 0 if fresh or not (stateless or any(each.state for each in optimizers)) else None
