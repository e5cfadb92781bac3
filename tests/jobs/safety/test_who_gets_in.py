"""A stranger, a second job and a second process are all kept out of a live run."""

import contextlib
import socket
import textwrap

import psutil
import pytest

from goodput.checkpoint.snapshot.peer import Peer
from goodput.harness.control.c10d import C10dTransport
from goodput.harness.control.network import Interface
from goodput.store.job_identity import JobIdentity
from goodput.store.leader_disk import Application, LeaderDisk
from tests.support.jobs import GOODPUT, TRAINER, free_port

_OWN_DISK = 'mount -t tmpfs none "$0" && exec "$@"'


def listening(agent):
    return {each.laddr.port for each in psutil.Process(agent.pid).net_connections("tcp") if each.status == "LISTEN"}


def what_a_stranger_gets(port, run_dir, slot):
    """With goodput's own clients, and no key."""
    disk = LeaderDisk(f"goodput://127.0.0.1:{port}", str(run_dir).strip("/"))
    calls = [
        lambda: disk.read("secret"),
        lambda: disk.read("run.json"),
        lambda: disk.create("requests/rollback-0", b'{"type": "rollback", "step": 0}'),
        lambda: disk.apply(Application("stranger", JobIdentity(["train.py"]))),
        lambda: Peer(("127.0.0.1", port), b"").read(str(slot), "shard-00000.safetensors"),
    ]
    found = []
    for call in calls:
        with contextlib.suppress(OSError):
            found.append(call())
    return found


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_process_without_the_key_is_refused_by_every_listener(lab, nodes, monkeypatch):
    monkeypatch.setattr("goodput.utils.connections._TIMEOUT", 0.5)  # for the listeners that speak another protocol
    port, go = free_port(), lab.folder / "go"
    flags = f"--nnodes={nodes} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --snapshot-every=1".split()
    agents = [
        lab.goodput("run", *flags, f"--rdzv-conf=is_host={int(not node)}", TRAINER, "--out", lab.out, "--until", go)
        for node in range(nodes)
    ]
    agents[0].until(lambda: lab.reached(30), "steps")
    announced = C10dTransport(Interface.of("127.0.0.1")).connect(("127.0.0.1", port)).announcement
    assert (announced.url is None) == (nodes == 1)
    slot = next(lab.memory.glob("*/rank-0-slot-0"))
    ports = {each for agent in agents for each in listening(agent)}
    assert len(ports) >= 3 + nodes
    assert [found for each in ports for found in what_a_stranger_gets(each, announced.run_dir, slot)] == []
    go.touch()
    for agent in agents:
        agent.wait()
    assert len(lab.events("attached")) == nodes


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_a_second_job_on_a_live_runs_directory_is_refused_with_what_differs(lab, store, request):
    run_dir = request.getfixturevalue("bucket") if store == "bucket" else lab.run_dir
    lab.environment |= request.getfixturevalue("s3").environment if store == "bucket" else {}
    script = lab.script(
        "import os, sys, time\nprint('runs', sys.argv[1])\nwhile not os.path.exists('go'): time.sleep(0.05)"
    )

    def launch(port, name, language, *more):
        flags = (
            f"--nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-id={name} --run-dir={run_dir}"
        )
        return lab.goodput("run", *flags.split(), "--rdzv-conf=last_call_timeout=0", *more, script, language)

    first = launch(port := free_port(), "one", "english")
    first.until_said("runs english")
    second, spare = launch(other := free_port(), "two", "french", "--fresh"), launch(port, "one", "english")
    said = second.wait(2)
    for difference in (
        "english is now french",
        "--fresh is new",
        f":{port} is now 127.0.0.1:{other}",
        "one is now two",
    ):
        assert difference in said
    spare.until_said("joined the run")
    (lab.folder / "go").touch()
    assert "french" not in first.wait() + spare.wait()


def on_own_disks(lab, require, *scripts, flags=""):
    """Two nodes with one host name, as two containers on the host's network are."""
    require("unshare", "util-linux", root=True)
    common = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()} {flags}".split()
    for node, text in enumerate(scripts):
        lab.script(text, f"n{node}/train.py")
    own = ["sh", "-c", 'cd "$0" && exec "$@"']
    hiding = ["unshare", "-m", "sh", "-c", _OWN_DISK, lab.folder / "n0"]
    return [
        lab.start(*wrapper, *own, f"n{node}", *GOODPUT, "run", *common, f"--node-rank={node}", "train.py")
        for node, wrapper in enumerate([[], hiding])
    ]


def test_two_nodes_with_one_host_name_and_no_shared_storage_run(lab, require):
    agents = on_own_disks(lab, require, *["import os\nprint('rank', os.environ['RANK'], 'ran')"] * 2)
    assert [f"rank {node} ran" in agent.wait() for node, agent in enumerate(agents)] == [True, True]
    name = socket.gethostname()
    assert {path.name for path in lab.folder.glob("n0/goodput-runs/*/logs/agent-*")} == {
        f"agent-{name}.log",
        f"agent-{name}-2.log",
    }


def test_nodes_with_one_host_name_that_share_only_the_run_directory_run(lab):
    script = lab.script("import os\nprint('rank', os.environ['RANK'], 'ran')")
    flags = f"--nnodes=3 --master-addr=127.0.0.1 --master-port={free_port()}".split()
    agents = [
        lab.run(*flags, f"--node-rank={n}", f"--snapshot-dir={lab.memory / str(n)}", script, ranks=1) for n in range(3)
    ]
    assert all(f"rank {node} ran" in agent.wait() for node, agent in enumerate(agents))
    assert len(set(lab.ledger("attempt_started")[0]["nodes"])) == 3


SCALED = """
import os, pathlib, torch, goodput
SCALE = 1.0
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters())
run = goodput.attach({"model": model, "optimizer": optimizer})
for step in run.steps(30):
    with run.recoverable():
        if (step, run.attempt, rank, os.environ.get("EDITS")) == (15, 0, 1, "yes"):
            own = pathlib.Path(__file__)
            own.write_text(own.read_text().replace("SCALE = 1.0", "SCALE = 100.0", 1))
            os.kill(os.getpid(), 9)
        (SCALE * model(torch.randn(4, 8)).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
os.write(1, f"rank {rank} ends with {SCALE}\\n".encode())
"""


def test_after_an_edit_of_code_that_is_not_pinned_a_restart_in_place_becomes_warm(lab):
    flags = "--restart=in-place", "--snapshot-every=1", "--code=disk"
    said = lab.run(*flags, lab.script(SCALED), env={"EDITS": "yes"}).wait()
    assert "rank 0 ends with 100.0" in said and "rank 1 ends with 100.0" in said
    assert "restarting warm, and not in place" in said


def test_nodes_that_have_different_code_do_not_train(lab, require):
    first, second = on_own_disks(lab, require, SCALED, SCALED.replace("1.0", "2.0"))
    assert "the script differs between" in first.wait(1)
    second.wait(1)
    assert not list(lab.folder.glob("n0/goodput-runs/*/checkpoints/step-*"))


def test_no_process_attaches_in_anothers_place(lab):
    actor = """
        import pathlib, sys, time, torch, goodput
        run = goodput.attach({"weight": torch.zeros(1)})
        pathlib.Path("attached").touch()
        time.sleep(600)
        """
    driver = """
        import os, subprocess, sys, time
        first = subprocess.Popen([sys.executable, "actor.py"])
        while not os.path.exists("attached"):
            time.sleep(0.05)
        print("the second ends with", subprocess.run([sys.executable, "actor.py"], timeout=200).returncode)
        first.kill()
        """
    lab.script(textwrap.dedent(actor), "actor.py")
    said = lab.run(lab.script(textwrap.dedent(driver)), ranks=1).wait()
    assert "another process has attached as rank 0" in said and "the second ends with 1" in said
