"""Ledgers written by hand."""

import msgspec

from goodput.ledger import events as e
from goodput.ledger.books import Books
from goodput.ledger.files import ledger_file


def fold(*events):
    books = Books()
    for event in events:
        books.apply(event)
    return books


def store(folder, *events):
    """Make `folder` a run directory with these events."""
    (folder / "ledger").mkdir(parents=True)
    ledger_file(folder / "ledger", 1).write_bytes(b"".join(msgspec.json.encode(event) + b"\n" for event in events))
    return folder


def launched(time, epoch=1, **fields):
    return e.Launched(time=time, format=1, epoch=epoch, node="n1", **fields)


def started(time, attempt=0, nodes=("n1",), world_size=1, **fields):
    return e.AttemptStarted(time=time, attempt=attempt, nodes=list(nodes), world_size=world_size, **fields)


def node(time, name, state, gpus=8):
    return e.NodeChanged(time=time, node=name, state=state, gpus=gpus)


def crash(time, **fields):
    return e.Incident(time=time, **{"kind": "crash", "cause": "killed", "action": "restart"} | fields)


# Ten seconds of start-up, two of them in the first step, and then steps of one second.
TEN_STEPS = (
    launched(0),
    started(1),
    e.Resumed(time=8, step=0, source="none"),
    e.Worked(time=11, steps=1, seconds=3),
    e.Worked(time=20, steps=9, seconds=9),
)


def steps(time, count, each=1.0, tokens=None, **fields):
    """An attempt's first `count` steps, from `time` on, with no warm-up. `tokens` are those of one step."""
    return [
        e.Worked(time=time + each, steps=1, seconds=each, tokens=tokens),
        e.Worked(
            time=time + count * each,
            steps=count - 1,
            seconds=(count - 1) * each,
            tokens=tokens and tokens * (count - 1),
            **fields,
        ),
    ]
