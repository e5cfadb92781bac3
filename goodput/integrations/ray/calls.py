"""Follow the calls that a process of a Ray job takes and makes, and tell the agent which actor it is."""

import contextlib
import functools
import inspect
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from typing import Any

import ray

from goodput.harness.protocol import worker as protocol
from goodput.harness.protocol.actors import CallTable
from goodput.harness.protocol.status_page import WorkerState
from goodput.harness.protocol.worker import ActorStarts
from goodput.harness.worker import raised
from goodput.harness.worker.agent_client import AgentClient
from goodput.integrations.ray import private
from goodput.monitors.hangs.actors import Actor

_LONG_CALL = 1.0  # the end of a shorter one is no progress, since a driver may poll for ever
_TIME_TO_BE_SEEN = 0.1  # for the agent to find the call still open, and name it
_CANNOT_ATTACH = (
    "goodput.attach cannot be called in a Ray actor, whose state belongs with the driver's; "
    "let the framework save, or use --auto-attach with one that it knows"
)


class RestartedError(Exception):
    """A trainer is new, and the driver has yet to set it up."""


class ActorWatch:
    """Runs around each call of this worker's actor."""

    def __init__(self, agent: AgentClient, table: CallTable, trainers: Collection[str]) -> None:
        self.agent = agent
        self.actor: Actor | None = None
        self.needs_set_up = False
        self.around: Callable[[str], contextlib.AbstractContextManager[None]] = lambda _: contextlib.nullcontext()
        """Is entered for each call, and given its name."""
        self._table = table
        self._trainers = trainers
        self._name = ""

    def wrap(self, name: str, method: Any) -> Any:
        """Ray tells the four kinds of function apart, so each is wrapped in its own kind."""
        if not inspect.isfunction(method):
            return method

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self._call(name, args):
                return method(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Iterator[Any]:
            with self._call(name, args):
                yield from method(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self._call(name, args):
                return await method(*args, **kwargs)

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with self._call(name, args):
                async with contextlib.aclosing(method(*args, **kwargs)) as items:
                    async for item in items:
                        yield item

        kinds: dict[Callable[[Any], object], Callable[..., Any]] = {
            inspect.isasyncgenfunction: async_generator,
            inspect.iscoroutinefunction: coroutine,
            inspect.isgeneratorfunction: generator,
        }
        return functools.wraps(method)(next((each for is_kind, each in kinds.items() if is_kind(method)), plain))

    def introduce(self) -> None:
        """An actor may learn its rank in its constructor, or only from its process group."""
        if not self._name:
            return
        actor_id = self.actor.id if self.actor else ray.get_runtime_context().get_actor_id() or ""
        is_trainer = self._name in self._trainers
        place = _place()
        actor = Actor(
            name=self._name,
            id=actor_id,
            group=f"{self._name} {os.environ.get('MASTER_PORT', '')}" if place else actor_id,
            rank=place[0] if place else None,
            world_size=place[1] if place else 1,
            is_trainer=is_trainer,
            is_restarted=self.actor.is_restarted if self.actor else is_trainer and private.restarts_of(actor_id) > 0,
        )
        if actor != self.actor:
            self.actor = actor
            self.agent.send(ActorStarts(actor))

    @contextlib.contextmanager
    def _call(self, name: str, args: tuple[Any, ...]) -> Iterator[None]:
        fields = self.agent.page.fields
        if name == "__init__":
            self._begin(type(args[0]).__name__)
        elif self.needs_set_up and not name.startswith("__"):
            raise RestartedError
        fields.thread = threading.get_ident()
        began = self._table.begin(name)
        try:
            with self.around(name):
                yield
        except Exception as error:
            # The driver does a trainer's broken call again, so only the leader can decide when to give up.
            is_kept = self.actor and self.actor.is_trainer and (self.agent.attached or self.actor.is_restarted)
            if is_kept and not isinstance(error, RestartedError):
                raised.report(self.agent, error)
                time.sleep(_TIME_TO_BE_SEEN)
            raise
        else:
            if (now := time.monotonic()) - began > _LONG_CALL or name == "__init__":
                fields.moved_at = now
        finally:
            self._table.end(name)
        if name == "__init__":
            self.introduce()

    def _begin(self, name: str) -> None:
        fields = self.agent.page.fields
        self._name = name
        if (torch := sys.modules.get("torch")) and (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            torch.set_num_threads(int(threads))  # Ray sets it for each actor, after a fork server has loaded torch
        if name in self._trainers:
            fields.state = WorkerState.PARKED
        self.introduce()
        if self.actor and self.actor.is_trainer:
            while fields.state == WorkerState.PARKED:
                time.sleep(0.002)
            self.agent.spec = protocol.read_spec(self.agent.folder)
            self.agent.attach_refusal = ""
            self.needs_set_up = self.actor.is_restarted
            fields.recoverable = self.actor.is_restarted


_watches: list[ActorWatch] = []


def own_watch() -> ActorWatch:
    return _watches[0]


def watch(agent: AgentClient, trainers: Collection[str]) -> None:
    """Call once Ray is imported."""
    private.check()
    table = CallTable(agent.folder)
    send: Any = ray.actor.ActorMethod.remote

    @functools.wraps(send)
    def note_and_send(method: Any, *args: Any, **kwargs: Any) -> Any:
        table.sent(private.method_name(method))
        return send(method, *args, **kwargs)

    ray.actor.ActorMethod.remote = note_and_send  # type: ignore[method-assign,assignment]
    if agent.spec.ray and not agent.spec.ray.is_driver:
        _watches.append(own := ActorWatch(agent, table, trainers))
        private.wrap_actor_methods(own.wrap)
        agent.when_ready(own.introduce)
        agent.attach_refusal = _CANNOT_ATTACH


def _place() -> tuple[int, int] | None:
    """This process's rank, and the size of its group."""
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = os.environ.get("RANK", "")
    size = os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None
