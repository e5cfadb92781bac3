"""What a standby frees, which files it may touch, and when there is room for it."""

import gc
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from goodput.checkpoint.state.attached import AttachedState
from goodput.checkpoint.state.sharding import World
from goodput.config.command_line import parse
from goodput.errors import UsageError
from goodput.harness.agent.workers import standby_room
from goodput.harness.agent.workers.standby_room import Memory
from goodput.harness.leader.standby_plan import Setbacks, order_of_cover
from goodput.harness.protocol.standbys import StandbyProblem
from goodput.harness.worker.standby.tensors import SleepingTensors, covers
from goodput.monitors.gpu.readings import GpuReading

GIB = 1 << 30
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=5), st.integers(1, 16))
def test_spans_cover_a_storage_if_each_byte_is_in_one(spans, size):
    assert covers(spans, size) == all(any(at <= byte < at + length for at, length in spans) for byte in range(size))


def tensor_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided and not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_asleep_it_has_under_a_twentieth_of_its_state_and_it_trains_on_exactly(one_rank, device):
    before = tensor_bytes()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for _ in range(3):
            model(torch.ones(2, 256, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    train()
    state = AttachedState({"model": model, "optimizer": optimizer}, World.current())
    live = [each.detach() for each in state.capture().tensors.values()]
    saved = [each.tolist() for each in live]
    train()
    expected = [each.tolist() for each in live]
    sleeping = SleepingTensors(state)
    awake = tensor_bytes() - before
    sleeping.release()
    assert awake > 4 * 4 * 256 * 256  # the weights, two moments and the buckets
    assert tensor_bytes() - before < 0.05 * sum(each.nbytes for each in live)
    sleeping.allocate()
    for each, values in zip(live, saved, strict=True):
        each.copy_(torch.tensor(values))
    train()
    assert [each.tolist() for each in live] == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_what_a_restore_might_not_refill_keeps_its_values(device):
    class Table:
        values = torch.ones(1000, device=device)

        def state_dict(self):
            return {"values": self.values}

        def load_state_dict(self, state):
            """It never changes."""

    whole = torch.ones(2000, device=device)
    sleeping = SleepingTensors(AttachedState({"table": Table(), "half": whole[:1000]}, World.current()))
    sleeping.release()
    sleeping.allocate()
    assert Table.values.sum() + whole.sum() == 3000


GUARDED = """
import os, shutil, sys, tempfile, types
from pathlib import Path
from goodput.harness.worker.standby.files import FileGuard

def refuse(reason):
    print(reason, flush=True)
    os._exit(3)

page = types.SimpleNamespace(fields=types.SimpleNamespace(is_called=False))
saves = []
FileGuard(types.SimpleNamespace(folder=Path("control"), page=page, before_save=saves.append), refuse).watch()
for code in sys.argv[1:]:
    if not (pid := os.fork()):
        exec(code)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), Path("live/log.txt").read_text().strip(), flush=True)
"""
HARMFUL = [
    "open('live/log.txt', 'w')",
    "open('live/log.txt', 'r+')",
    "open('link', 'w')",
    "os.open('live/log.txt', os.O_WRONLY)",
    "os.open('live/log.txt', os.O_WRONLY | os.O_APPEND | os.O_TRUNC)",
    "os.truncate('live/log.txt', 0)",
    "Path('live/log.txt').unlink()",
    "os.remove('log.txt', dir_fd=os.open('live', os.O_RDONLY))",
    "Path('new').write_text('x'); os.replace('new', 'live/log.txt')",
    "os.rename('live', 'live.old')",
    "shutil.rmtree('live')",
    "shutil.copy(sys.executable, 'live/log.txt')",
    "os.makedirs('live', exist_ok=True); open('live/log.txt', 'w')",
    "saves[0]('live/log.txt')",
]
HARMLESS = [
    "open('live/log.txt').read(); open('live/log.txt', 'a')",
    "open('live/own', 'w'); open('live/own', 'w'); os.rename('live/own', 'live/moved'); os.remove('live/moved')",
    "os.makedirs('a/b'); Path('a/b/c').touch(); shutil.rmtree('a')",
    "with tempfile.TemporaryDirectory() as name: Path(name, 'x').touch()",
    "tempfile.NamedTemporaryFile().close()",
    "open(os.devnull, 'w'); open('live/data.lock', 'w')",
    "page.fields.is_called = True; open('live/log.txt', 'r+')",
]


def test_a_standby_is_ended_before_it_changes_a_file_that_it_did_not_make(tmp_path):
    (tmp_path / "live").mkdir()
    (tmp_path / "live/log.txt").write_text("intact")
    (tmp_path / "live/data.lock").touch()
    (tmp_path / "link").symlink_to("live/log.txt")
    words = [sys.executable, "-c", GUARDED, *HARMFUL, *HARMLESS]
    lines = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.splitlines()
    outcomes = dict(zip(HARMFUL + HARMLESS, (line for line in lines if line[0].isdigit()), strict=True))
    assert outcomes == dict.fromkeys(HARMFUL, "3 intact") | dict.fromkeys(HARMLESS, "0 intact")
    assert lines[0].startswith(f"the script would change {tmp_path.resolve()}/live/log.txt")


def gpu(used):
    return GpuReading(uuid="GPU-0", index=0, name="H100", memory_used=used * GIB, memory_total=80 * GIB)


@pytest.mark.parametrize(
    ("free", "gpus", "fits"),
    [
        (100, [], (True, True, True)),
        (21, [], (False, True, True)),
        (1, [], (False, False, False)),
        (100, [gpu(30)], (True, True, True)),
        (100, [gpu(30), gpu(50)], (True, False, True)),
        (100, [gpu(78)], (False, False, True)),
        (100, [gpu(80)], (False, False, False)),
        (100, [GpuReading(uuid="GPU-0", index=0, name="unmeasured")], (True, True, True)),
    ],
)
def test_room_to_set_up_to_rehearse_and_to_stay(free, gpus, fits):
    memory = Memory(free * GIB, [10 * GIB] * 2, gpus)
    lacks = standby_room.no_room_to_set_up(memory, 2, 10 * GIB), standby_room.no_room_to_rehearse(memory)
    assert tuple(each is None for each in (*lacks, standby_room.shortage(memory))) == fits


def test_only_the_scripts_own_failures_end_the_tries():
    unlucky = failing = Setbacks()
    for _ in range(2000):
        unlucky = unlucky.after(StandbyProblem("no room", may_pass=True), 0.0)
    assert (unlucky.allows_try(599), unlucky.allows_try(600)) == (False, True)
    allowed = [(failing := failing.after(StandbyProblem("it raised"), 0.0)).allows_try(600) for _ in range(3)]
    assert allowed == [True, True, False]


def test_spares_cover_suspects_first():
    assert order_of_cover(["a", "b", "c"], ["gone", "c", "c"]) == ["c", "a", "b"]


@pytest.mark.parametrize("flag", ["--restart=cold", "--ray", "--no-python"])
def test_flags_that_rule_standbys_out_are_refused(flag):
    with pytest.raises(UsageError, match=f"--standby .*{flag.partition('=')[0]}"):
        parse(["--standby", flag, __file__])
