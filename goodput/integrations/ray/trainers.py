"""Restart a group of trainers behind the driver's handles, and do the broken call again.

The driver decides when a call has happened: only once every rank has answered. After a failure the agents end all
the ranks, and Ray starts new ones under the same handles. The driver then repeats their set-up, has them restore the
last step's snapshot, and repeats the updates since. That snapshot has the driver's own state too.
"""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import ray

from goodput.attachment import OwnState, attach_framework, replicated
from goodput.errors import StateError
from goodput.harness.protocol.actors import UNFINISHED_SYNC
from goodput.harness.protocol.worker import CallRepeated, NotRecoverable
from goodput.harness.worker.agent_client import AgentClient
from goodput.integrations.adapters import Stateful
from goodput.integrations.ray import calls, private
from goodput.run import FrameworkRun
from goodput.utils.log import ignoring

Submit = Callable[[], list[Any]]
"""Sends one call to the ranks, and returns the references to their answers."""
_POLL = 0.005
_LOOK_EVERY = 0.1
_REPEAT_EVERY = 0.2


class Profile(NamedTuple):
    """All that is known of a framework's trainers. Calls are matched by the ends of their names."""

    actor: str
    """The name of their class."""
    state: Callable[[Any], Mapping[str, Any]]
    """What an actor has to attach."""
    set_up: str
    """The calls that build that state. New ranks get them again."""
    updates: str
    """The calls that change it. New ranks get those since the last snapshot again."""
    syncs: str
    """The calls that give the engines weights. These would be left half-way, so a failure in one restarts the job."""


class Layout(NamedTuple):
    """How one job's trainers stand to its engines."""

    is_colocated: bool
    """They share their GPUs, so time in generation is no wait."""
    is_kept: bool
    """New ranks can take over from the old, beside the live engines."""


class _BrokenCallError(Exception):
    pass


def make_restartable(profile: Profile) -> None:
    """Have Ray start such actors again, without repeating their calls."""
    remote: Any = ray.remote

    @functools.wraps(remote)
    def remote_and_restartable(*args: Any, **options: Any) -> Any:
        if not args:
            return lambda target: remote_and_restartable(target, **options)
        if getattr(args[0], "__name__", None) == profile.actor:
            options |= {"max_restarts": -1, "max_task_retries": 0}
        return remote(**options)(*args) if options else remote(*args)

    ray.remote = remote_and_restartable


class TrainerGroup:
    """The driver's side."""

    def __init__(self, agent: AgentClient, profile: Profile, layout: Layout) -> None:
        self._agent = agent
        self._profile = profile
        self._layout = layout
        self._handles: list[Any] = []
        self._set_up: list[Submit] = []
        self._updates: list[Submit] = []
        self._attempt: int | None = None
        """That of the ranks, once they have attached."""
        self._step = 0
        """Of their newest snapshot."""
        self._restarts: int | None = None
        """How often Ray had started them again when they last answered. None while new ones are awaited."""

    def call(self, handles: Sequence[Any], name: str, submit: Submit) -> list[Any]:
        """Every call of a group goes through here. One of the trainers' returns only when all of them have answered."""
        if not handles or private.class_name(handles[0]) != self._profile.actor:
            return submit()
        if self._handles and self._handles != list(handles):
            raise StateError("--auto-attach can save one group of trainers, and this job has several")
        self._handles = list(handles)
        answers = self._answered(submit, is_sync=_is_one_of(self._profile.syncs, name))
        if _is_one_of(self._profile.set_up, name):
            self._set_up.append(submit)
        elif _is_one_of(self._profile.updates, name) and self._recovers:
            self._updates.append(submit)
        return answers

    def attach(self, own_step: int) -> tuple[int, dict[str, Any] | None]:
        """Returns the step, and the driver's state unless the ranks keep what the framework has loaded."""
        answers = ray.get(self._on_each(_attach, self._profile, own_step, self._layout))
        self._attempt, self._step, state = answers[0]
        self._restarts = self._count_restarts()
        return self._step, state

    def step_done(self, step: int, state: dict[str, Any], numbers: Mapping[str, float]) -> None:
        """Take the snapshot of `step` steps, with the driver's `state`."""
        self._run(_step_done, step, state, numbers)
        self._step = step
        self._updates = []

    def finish(self) -> None:
        """Returns when the last step is on storage."""
        self._run(_finish)

    @property
    def _recovers(self) -> bool:
        return self._layout.is_kept and self._attempt is not None

    def _on_each(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return [handle.__ray_call__.remote(function, *args) for handle in self._handles]

    def _run(self, function: Callable[..., Any], *args: Any) -> None:
        ray.get(self._answered(functools.partial(self._on_each, function, *args)))

    def _answered(self, submit: Submit, *, is_sync: bool = False) -> list[Any]:
        """The leader decides how often a call is done again. If it gives up on the trainers, it ends the driver too."""
        if not self._recovers:
            return submit()
        sent_at = time.monotonic()
        with ignoring(_BrokenCallError):
            return self._all_answered(submit())
        if is_sync:
            self._give_up(UNFINISHED_SYNC)
        while True:
            with ignoring(_BrokenCallError):
                self._recover(sent_at)
                return self._all_answered(submit())

    def _give_up(self, reason: str) -> NoReturn:
        while True:  # it is not heard between attempts
            self._agent.send(NotRecoverable(reason, ends_attempt=True))
            time.sleep(_REPEAT_EVERY)

    def _recover(self, sent_at: float) -> None:
        assert self._attempt is not None
        self._restarts = None
        began = time.monotonic()
        while len(attempts := set(self._attempts(began))) != 1 or min(attempts) <= self._attempt:
            time.sleep(_POLL)
        self._attempt = min(attempts)
        self._restarts = self._count_restarts()
        self._agent.send(CallRepeated(sent_at))
        self._all_answered(self._on_each(_accept_calls, self._attempt))
        for submit in self._set_up:
            self._all_answered(submit())
        _, step, _ = ray.get(self._all_answered(self._on_each(_attach, self._profile, 0, self._layout)))[0]
        if step == self._step:
            for submit in self._updates:
                self._all_answered(submit())
        elif step != self._step + 1:  # which is the snapshot that the broken call was taking
            self._give_up(f"the driver is past step {self._step}, and their newest snapshot is of step {step}")

    def _attempts(self, began: float) -> list[int]:
        """Ray holds a call that went to a dead process for over a second, and a later one is answered sooner."""
        patience = 2 * _LOOK_EVERY + (time.monotonic() - began) / 4  # which a large group may need
        try:
            return list(ray.get(self._on_each(_own_attempt), timeout=patience))
        except ray.exceptions.RayError:
            return []

    def _all_answered(self, answers: list[Any]) -> list[Any]:
        """It raises at the first error, since the other ranks may then wait for ever."""
        waiting = list(answers)
        while waiting:
            done, waiting = ray.wait(waiting, timeout=_LOOK_EVERY)
            if not done and self._restarts is not None and self._count_restarts() > self._restarts:
                raise _BrokenCallError  # which Ray would say only after one or two seconds
            if waiting:
                more, waiting = ray.wait(waiting, num_returns=len(waiting), timeout=0)
                done += more
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                raise _BrokenCallError from error
        return answers

    def _count_restarts(self) -> int:
        """All the ranks restart together, so one stands for them."""
        return private.restarts_of(private.actor_id(self._handles[0]))


def _is_one_of(calls: str, name: str) -> bool:
    return re.search(f"({calls})$", name) is not None


# The rest runs in the ranks.


class _Rank(NamedTuple):
    run: FrameworkRun
    driver: list[dict[str, Any] | None]


_ranks: list[_Rank] = []


def _own_attempt(_: object) -> int:
    return calls.own_watch().agent.spec.attempt


def _accept_calls(_: object, attempt: int) -> None:
    if _own_attempt(None) != attempt:
        raise calls.RestartedError
    calls.own_watch().needs_set_up = False


def _attach(actor: object, profile: Profile, own_step: int, layout: Layout) -> tuple[int, int, dict[str, Any] | None]:
    watch = _checked_watch()
    driver: list[dict[str, Any] | None] = [None]
    state = {**profile.state(actor), "driver": replicated(Stateful(lambda: {"state": driver[0]}, _into(driver)))}
    run = attach_framework(state, OwnState(own_step, lambda: own_step), overlap=False)
    run.restore_generators()
    _ranks.append(_Rank(run, driver))
    fields = watch.agent.page.fields
    between_calls = contextlib.ExitStack()

    @contextlib.contextmanager
    def around(name: str) -> Iterator[None]:
        between_calls.close()
        if not _is_one_of(profile.syncs, name):
            yield
            return
        fields.recoverable = False
        with run.phase("weight_sync"):
            yield
        fields.recoverable = layout.is_kept
        between_calls.enter_context(run.phase("rollout", wait=not layout.is_colocated))

    watch.around = around
    fields.recoverable = layout.is_kept
    return watch.agent.spec.attempt, run.step, driver[0]


def _into(driver: list[dict[str, Any] | None]) -> Callable[[dict[str, Any]], None]:
    return lambda stored: driver.__setitem__(0, stored["state"])


def _step_done(_: object, step: int, state: dict[str, Any], numbers: Mapping[str, float]) -> None:
    watch = _checked_watch()
    run, driver = _ranks[0]
    driver[0] = state
    if watch.actor and not watch.actor.rank and run.step < step:
        run.record(**numbers)
    try:
        run.reached(step)
    except SystemExit:  # the job stops at this step, and the driver must not hear of that as a failure
        time.sleep(3600)


def _finish(_: object) -> None:
    _checked_watch()
    _ranks[0].run.finish()


def _checked_watch() -> calls.ActorWatch:
    if (watch := calls.own_watch()).needs_set_up:
        raise calls.RestartedError
    return watch
