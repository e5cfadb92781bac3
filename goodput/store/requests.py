"""Steer a live job through `requests/` in its run directory.

Whoever may write there may steer the job, and neither side needs the other's address.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator

import msgspec

from goodput.errors import GoodputError, UsageError
from goodput.store.epochs import Epochs
from goodput.store.location import Location
from goodput.store.run_dir import RunDir
from goodput.store.status import accounting_for_report, read_cluster_status
from goodput.utils.console import plural
from goodput.utils.log import ignoring
from goodput.utils.redaction import redact

_FOLDER = "requests"


class Drain(msgspec.Struct, tag="drain", frozen=True):
    """Asks the leader to take a node out of use."""

    node: str


class Profile(msgspec.Struct, tag="profile", frozen=True):
    """Asks the leader to profile some steps."""

    name: str
    """Of the answer."""
    steps: int
    ranks: list[int] | None


class Rollback(msgspec.Struct, tag="rollback", frozen=True):
    """Asks this leader, or the next, to go back to the newest state at or before a step."""

    step: int
    skip: list[tuple[int, int]] = []
    name: str = ""
    """Of the request and its answer. Names sort by age."""
    is_awaited: bool = False
    """It is for the live run, and its command waits for the answer. A later launch does not carry it out."""


class _Order(msgspec.Struct, frozen=True):
    """A request that stays until it is answered, so that a leader which takes over finds it."""

    name: str
    epoch: int
    """The newest when it was sent. A later launch drops it."""


class Save(_Order, tag="save", frozen=True):
    """Asks for a checkpoint that is never pruned."""


class Stop(_Order, tag="stop", frozen=True):
    """Asks the job to end once it has done this many steps."""

    step: int = 0


class UpdateTerms(msgspec.Struct, frozen=True):
    """What an `Update` asks for."""

    name: str
    steps: int
    arguments: list[bytes] | None


class Update(_Order, tag="update", frozen=True):
    """Asks the job to move to the code on the disk."""

    sealed_terms: bytes

    def terms(self, run_dir: RunDir, job_key: bytes) -> UpdateTerms:
        """Raises unless the run's owner has sealed them, for this request."""
        with ignoring(ValueError, msgspec.DecodeError):
            terms = msgspec.msgpack.decode(run_dir.unseal(job_key, self.sealed_terms), type=UpdateTerms)
            if terms.name == self.name:
                return terms
        raise GoodputError("only the run's owner can ask for an update")


class Answer(msgspec.Struct, frozen=True):
    """The leader's answer to a request."""

    folder: str = ""
    """Of a profile, relative to the run directory; or of a checkpoint."""
    error: str = ""
    text: str = ""
    """What to print of an update."""
    is_kept: bool = False


Request = Drain | Profile
Order = Save | Stop | Update


def drain(run_dir: RunDir, node: str) -> None:
    """Returns once the node has no work. Refuses if the job could not go on without it."""

    def states() -> dict[str, str]:
        return {each.name: each.state for each in read_cluster_status(run_dir).nodes}

    def drained() -> bool:
        if (state := states().get(node)) == "lost":
            raise GoodputError(f"{node} went away before the drain was done")
        return state == "drained"

    _check_is_live(run_dir, "drain")
    before = states()
    needed = read_cluster_status(run_dir).least
    if before.get(node, "lost") == "lost":
        raise UsageError(f"the run has no live node {node!r}; `goodput status` lists its nodes")
    others = sum(state in ("active", "spare") for name, state in before.items() if name != node)
    if before[node] == "active" and others < needed:
        raise UsageError(f"the job needs {plural(needed, 'node')} and has no spare; start one first")
    with _requesting(run_dir, Drain(node)):
        _until(run_dir, drained)


def profile(run_dir: RunDir, steps: int, ranks: list[int] | None) -> Location:
    """Returns the folder of traces."""
    _check_is_live(run_dir, "profile")
    name = uuid.uuid4().hex
    with _requesting(run_dir, Profile(name, steps, ranks)):
        _until(run_dir, lambda: f"answer-{name}" in run_dir.store.list(_FOLDER))
    if (outcome := _take_answer(run_dir, name)).error:
        raise GoodputError(f"no profile was taken: {outcome.error}")
    return run_dir.path / outcome.folder


def roll_back(run_dir: RunDir, step: int, skip: list[tuple[int, int]]) -> bool:
    """Returns whether the run is live, and has done it. Otherwise its next launch will."""
    with run_dir.reading():
        is_live = Epochs(run_dir).is_live()
    request = Rollback(step, skip, f"{time.time_ns():016x}{uuid.uuid4().hex[:16]}", is_live)
    key = f"{_FOLDER}/rollback-{request.name}"
    answer_name = f"answer-{request.name}"
    try:
        with _writing(run_dir):
            run_dir.store.create(key, msgspec.json.encode(request))
        with run_dir.reading():
            while is_live and answer_name not in run_dir.store.list(_FOLDER):
                time.sleep(0.1)
                is_live = Epochs(run_dir).is_live() or answer_name in run_dir.store.list(_FOLDER)
            if is_live and (problem := _take_answer(run_dir, request.name).error):
                raise GoodputError(problem)
        if request.is_awaited and not is_live:
            with _writing(run_dir):
                run_dir.store.write(key, msgspec.json.encode(msgspec.structs.replace(request, is_awaited=False)))
    except BaseException:  # Ctrl-C too
        with ignoring(OSError):
            run_dir.store.delete(key)  # or a later launch would find it
        raise
    return is_live


def save(run_dir: RunDir) -> str:
    """Returns the checkpoint's folder."""
    return _place(run_dir, Save(uuid.uuid4().hex, _live_epoch(run_dir, "save"))).folder


def stop(run_dir: RunDir, step: int | None) -> None:
    """Returns once the job has ended or, with a step, once its ledger has the request."""
    _place(run_dir, Stop(uuid.uuid4().hex, _live_epoch(run_dir, "stop"), step or 0))
    epochs = Epochs(run_dir)
    with run_dir.reading():
        while step is None and epochs.is_live():
            time.sleep(0.1)


def update(run_dir: RunDir, steps: int, arguments: list[str] | None) -> Answer:
    """Returns when the update has its verdict."""
    epoch = _live_epoch(run_dir, "update")
    job_key = run_dir.job_key()
    if arguments and job_key is None:  # a bucket keeps nothing private; the leader knows the launch's own secrets
        arguments = redact(arguments)
    terms = UpdateTerms(uuid.uuid4().hex, steps, None if arguments is None else list(map(os.fsencode, arguments)))
    return _place(run_dir, Update(terms.name, epoch, run_dir.seal(job_key or b"", msgspec.msgpack.encode(terms))))


def send_order(run_dir: RunDir, order: Order) -> None:
    run_dir.store.create(_key_of(order), msgspec.json.encode(order), private=isinstance(order, Update))


def close_order(run_dir: RunDir, order: Order, outcome: Answer | None) -> None:
    """There is no answer if its command has gone."""
    if outcome and f"order-{order.name}" in run_dir.store.list(_FOLDER):
        run_dir.store.write(f"{_FOLDER}/answer-{order.name}", msgspec.json.encode(outcome))
    run_dir.store.delete(_key_of(order))


def _key_of(order: Order) -> str:
    return f"{_FOLDER}/order-{order.name}"


def _live_epoch(run_dir: RunDir, verb: str) -> int:
    _check_is_live(run_dir, verb)
    with run_dir.reading():
        return Epochs(run_dir).newest_number()


def _place(run_dir: RunDir, order: Order) -> Answer:
    """Wait for the answer, through any change of leader. Raises if that is an error."""
    answer_name = f"answer-{order.name}"
    epochs = Epochs(run_dir)
    try:
        with _writing(run_dir):
            send_order(run_dir, order)
        with run_dir.reading():
            is_live = True
            while answer_name not in run_dir.store.list(_FOLDER):
                if not is_live:
                    raise GoodputError("the job ended before it had done what was asked")
                time.sleep(0.1)
                is_live = epochs.is_live()
            outcome = _take_answer(run_dir, order.name)
    finally:
        with ignoring(OSError):
            run_dir.store.delete(_key_of(order))
    if outcome.error:
        raise GoodputError(outcome.error)
    return outcome


def is_pending(run_dir: RunDir, request: Rollback) -> bool:
    return f"rollback-{request.name}" in run_dir.store.list(_FOLDER)


def pending_rollbacks(run_dir: RunDir, names: list[str] | None = None) -> list[Rollback]:
    """Oldest first. `names` is the folder's listing, if the caller has it."""
    found = []
    for name in sorted(run_dir.store.list(_FOLDER) if names is None else names):
        if name.startswith("rollback-"):
            with ignoring(FileNotFoundError, msgspec.DecodeError):
                request = msgspec.json.decode(run_dir.store.read(f"{_FOLDER}/{name}"), type=Rollback)
                found.append(msgspec.structs.replace(request, name=name.removeprefix("rollback-")))
    return found


def close_rollback(run_dir: RunDir, request: Rollback, outcome: Answer) -> None:
    if request.is_awaited and is_pending(run_dir, request):
        answer(run_dir, request, outcome)
    run_dir.store.delete(f"{_FOLDER}/rollback-{request.name}")


def _take_answer(run_dir: RunDir, name: str) -> Answer:
    outcome = msgspec.json.decode(run_dir.store.read(f"{_FOLDER}/answer-{name}"), type=Answer)
    run_dir.store.delete(f"{_FOLDER}/answer-{name}")
    return outcome


def send_request(run_dir: RunDir, request: Request) -> str:
    """Returns its key."""
    run_dir.store.write(key := f"{_FOLDER}/request-{uuid.uuid4().hex}", msgspec.json.encode(request))
    return key


def take_requests(run_dir: RunDir) -> list[Request | Rollback | Order]:
    """A rollback stays until `close_rollback`, and an order until `close_order`."""
    names = run_dir.store.list(_FOLDER)
    requests: list[Request | Rollback | Order] = [*pending_rollbacks(run_dir, names)]
    for name in names:
        if name.startswith("request-"):
            with ignoring(OSError, ValueError, msgspec.DecodeError):
                text = run_dir.store.read(f"{_FOLDER}/{name}")
                run_dir.store.delete(f"{_FOLDER}/{name}")
                requests.append(msgspec.json.decode(text, type=Request))
        elif name.startswith("order-"):
            with ignoring(OSError, ValueError, msgspec.DecodeError):
                order: Order = msgspec.json.decode(run_dir.store.read(f"{_FOLDER}/{name}"), type=Order)
                if name == f"order-{order.name}":
                    requests.append(order)
    return requests


def answer(run_dir: RunDir, request: Profile | Rollback, outcome: Answer) -> None:
    with ignoring(OSError, ValueError):
        run_dir.store.write(f"{_FOLDER}/answer-{uuid.UUID(request.name).hex}", msgspec.json.encode(outcome))


def _check_is_live(run_dir: RunDir, verb: str) -> None:
    with run_dir.reading():
        live = Epochs(run_dir).is_live()
    if not live:
        status = accounting_for_report(run_dir).status
        raise UsageError(f"the run in {run_dir.path} has {status}, so there is nothing to {verb}")


@contextlib.contextmanager
def _writing(run_dir: RunDir) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {run_dir.path} ({error.strerror}); is this your run?") from error


@contextlib.contextmanager
def _requesting(run_dir: RunDir, request: Request) -> Iterator[None]:
    with _writing(run_dir):
        key = send_request(run_dir, request)
    try:
        yield
    finally:
        with ignoring(OSError):
            run_dir.store.delete(key)  # or a later launch would find it


def _until(run_dir: RunDir, done: Callable[[], bool]) -> None:
    epochs = Epochs(run_dir)
    with run_dir.reading():
        first = epochs.newest_number()
        while True:
            live = epochs.is_live() and epochs.newest_number() == first
            if done():
                return
            if not live:
                raise GoodputError("the job's leader went away before it had done what was asked")
            time.sleep(0.05)
