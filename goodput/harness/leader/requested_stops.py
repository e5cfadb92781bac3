"""`goodput stop`: end the job now, or at a step, and keep its scheduler from starting it again."""

import logging
import os

from goodput.errors import GoodputError, UsageError
from goodput.harness.leader.context import LeaderContext, StopReason, StopRequest
from goodput.ledger.events import StopScheduled
from goodput.scheduler import jobs
from goodput.store.requests import Stop
from goodput.utils.console import say


class RequestedStops:
    """The request is in the ledger, so it holds under a new leader and after a requeue, but not in a launch by hand."""

    def __init__(self, context: LeaderContext) -> None:
        self.step: int | None = None
        """The job is to end once it has done this many."""
        self._context = context
        self._state = context.ledger.state
        self._has_asked = False
        self._was_stopped_before = False
        if (stop := self._state.steering.stop) and (launch := self._state.lineage.launch):
            is_requeue = stop.epoch < launch.epoch and jobs.is_requeue_of(stop.job, os.environ)
            is_past = stop.step <= self._state.step
            self._was_stopped_before = is_requeue and is_past and jobs.is_restarted_after_stop(os.environ)
            if stop.epoch >= launch.epoch or (is_requeue and not is_past) or self._was_stopped_before:
                self.step = stop.step

    @property
    def is_due(self) -> bool:
        return self._has_asked or (self.step is not None and self.step <= self._state.step)

    def schedule(self, order: Stop) -> None:
        """It replaces any earlier request. Raises if it is refused."""
        ledger = self._context.ledger
        if self._context.job.has_guests:
            raise GoodputError("only a job that `goodput run` has started can be stopped; `goodput save` saves any")
        if order.step == self.step:
            return
        if self._has_asked and order.step:
            raise GoodputError("the job is stopping already")
        if 0 < order.step <= self._state.step:
            raise GoodputError(f"the job is already at step {self._state.step}; without --at-step, it stops now")
        self.step = order.step
        job = jobs.job_name(os.environ)
        ledger.record(StopScheduled(time=ledger.time(), step=order.step, epoch=ledger.epoch, job=job))
        if order.step:
            say(f"the job is to stop at step {order.step}, for `goodput stop`")

    def reached(self, step: int) -> None:
        """Call with the step at which a stop that is asked for now would come, or an earlier one."""
        context = self._context
        if self.step is not None and step >= self.step and not self._has_asked:
            self._has_asked = True
            if not context.stop.ends_job:
                context.stop.ask(StopRequest(StopReason.REQUESTED, "requested"))
                context.incidents.report_planned_stop("preemption", "requested", "stop", "goodput stop: stopping", step)

    def end_for_good(self) -> None:
        """Call in place of a requeue. A Kubernetes Job ends only by an exit code that is neither 0 nor 75."""
        if self._was_stopped_before:
            error = UsageError(
                "`goodput stop` has ended this Job's run; to resume it, delete the Job and submit it again"
            )
            say(str(error), logging.ERROR)
            self._context.stop.fail(error)
