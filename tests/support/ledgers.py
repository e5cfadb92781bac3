"""Made-up ledgers and readings."""

import msgspec

from goodput.ledger import events as e
from goodput.ledger.accounting.time import TimeAccounting
from goodput.ledger.log import ledger_key
from goodput.monitors.gpu.readings import GpuReading


def fold(*events):
    accounting = TimeAccounting()
    for event in events:
        accounting.apply(event)
    return accounting


def store(folder, *events):
    """Make `folder` a run directory with these events."""
    (folder / "ledger").mkdir(parents=True)
    (folder / ledger_key(1)).write_bytes(b"".join(msgspec.json.encode(event) + b"\n" for event in events))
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


def eventful(text="text"):
    """A run with every kind of fact, and `text` wherever a job or its user chooses the words."""
    shares = {"matmul": 0.6, "other_compute": 0.1, "exposed_communication": 0.2, "memory": 0.05, "idle": 0.05}
    rated = e.FlopsEstimated(
        time=0, source="given", flops_per_step=40, peak_flops=100, peak_source="given", device=text
    )
    return [
        launched(
            1000,
            roles=[text],
            gpu_hour_price=2.5,
            command=["goodput", "run", "--webhook", "https://hooks.invalid/SECRET"],
        ),
        started(1001, nodes=[text], world_size=8),
        node(1001, text, "active"),
        node(1001, "n2", "spare"),
        e.Resumed(time=1010, step=0, source="none"),
        rated,
        *steps(1010, 100, tokens=64, loss=2.5, data=3, checkpoint=1, phases={text: 3}),
        e.Called(time=1110, seconds={text: {"": 60, text: 50}}),
        e.Snapshotted(time=1110, step=90),
        e.Checkpointed(time=1110, step=50, seconds=2, size=1 << 30),
        e.Profiled(time=1110, step=60, folder=text, reason="requested", shares=shares),
        crash(1115, kind="gpu_fault", cause=text, undetected=4, step=100, ranks=[3], nodes=[text], evidence=[text]),
        node(1115, text, "drained"),
        started(1116, 1, nodes=["n2"], world_size=8, warm=True),
        e.Resumed(time=1120, step=90, source="memory", seconds=2),
        rated,
        *steps(1120, 50, tokens=64, loss=2.25, tallies=dict.fromkeys(e.TALLIES, 1)),
        crash(1170, kind="straggler", cause="slow_rank", action="none", excess=5, nodes=[text]),
    ]


def healthy_and_faulty_gpus():
    healthy = GpuReading(
        uuid="GPU-0",
        index=0,
        name="made up",
        rank=0,
        utilisation=1,
        tensor_activity=0.5,
        memory_used=1 << 30,
        memory_total=4 << 30,
        watts=600,
        joules=1e6,
        celsius=70,
        sm_hertz=1.5e9,
        max_sm_hertz=2e9,
        limits=("power_cap",),
        ecc_corrected=2,
        ecc_uncorrected=0,
        rows_remapped=1,
        remap_pending=False,
        remap_failed=False,
        nvlinks_up=18,
        nvlink_errors=0,
    )
    return [healthy, GpuReading(uuid="GPU-1", index=1, name="made up", xids={79: 1}, fault="gpu_lost")]
