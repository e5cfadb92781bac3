"""Standbys under other layouts and frameworks, on spares, beside loggers, and through many faults."""

import contextlib
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest

from goodput.drill.faults import signal_tree
from tests.support.jobs import SCRIPTS, free_port
from tests.support.machines import PATIENT
from tests.support.standbys import SCRIPT, StandbyJob

MODES = pytest.mark.parametrize("mode", ["warm", "in-place"])


def kill(job, rank, attempt):
    job.worker(rank).kill()
    job.until_stepping(attempt)


@MODES
@pytest.mark.parametrize("flags", ["--layout=fsdp", "--compile"])
def test_other_layouts_wake_exactly(lab, mode, flags):
    job = StandbyJob(lab, flags)
    job.start(f"--restart {mode}")
    job.until_asleep()
    kill(job, 1, 1)
    job.stop()
    assert job.restarts() == [(mode.replace("-", "_"), True)]
    job.assert_exact()


@MODES
def test_a_sleeper_has_given_back_the_memory_of_its_state(lab, mode):
    width = 4096
    weights = 4 * width * width
    noting = "import psutil; note('set up', own=(it := psutil.Process().memory_info()).rss - it.shared)"
    job = StandbyJob(lab, f"--width={width}", f"--set-up={noting}")
    job.start(f"--restart {mode} --snapshot-every 3")
    for sleeper in job.until_asleep():
        (awake,) = lab.events("set up", pid=sleeper.pid)  # with the weights; DDP has yet to touch its buckets
        assert sleeper.memory_info().rss - sleeper.memory_info().shared < awake["own"] - 0.75 * weights
        assert Path(f"/proc/{sleeper.pid}/oom_score_adj").read_text() == "1000\n"
    kill(job, 1, 1)
    scores = {Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in (job.worker(1).pid, "self")}
    assert len(scores) == 1


def test_a_script_that_counts_its_epochs_gets_a_standby_that_has_not_begun_to(lab):
    job = StandbyJob(lab, "--counts-epochs", "--uses-epoch")
    job.start("--restart in-place", ranks=1)
    job.until_asleep(1)
    assert not lab.events("attached", rehearsing=True)
    job.until_stepping(0, len(lab.events("step")) + 12, ranks=1)
    job.worker(0).kill()
    job.until_stepping(1, ranks=1)
    job.stop()
    assert job.restarts() == [("in_place", True)]
    job.assert_exact(ranks=1)


@MODES
def test_a_standby_that_is_dead_or_stale_is_not_waited_for(lab, mode):
    script = lab.script(SCRIPT.read_text())
    hold = "while goodput.rehearsing() and Path('hold').exists(): time.sleep(0.05)"
    job = StandbyJob(lab, f"--set-up={hold}", script=script)
    agent = job.start(f"--restart {mode}")
    job.until_asleep()
    script.write_text(f"{script.read_text()}\n# edited\n")
    kill(job, 1, 2)
    assert "has been edited" in agent.output

    sleepers = job.until_asleep()
    (lab.folder / "hold").touch()
    began = len(lab.events("began"))
    for each in sleepers:
        each.kill()
    job.until(lambda: len(lab.events("began")) >= began + 2, "their successors")
    held = [psutil.Process(note["pid"]) for note in lab.events("began")[-2:] if mode == "warm" or note["rank"] == 1]
    job.worker(1).kill()
    job.until(lambda: not any(each.is_running() for each in held), "the end of those that are not ready")
    (lab.folder / "hold").unlink()
    job.until_stepping(3)
    job.stop()
    assert job.restarts() == [("warm", False), (mode.replace("-", "_"), False)]
    job.assert_exact()


@MODES
def test_a_set_up_that_would_overwrite_the_live_jobs_file_is_caught_first(lab, mode):
    job = StandbyJob(lab, "--set-up=Path(f'pid-{rank}').write_text(str(os.getpid()))")
    agent = job.start(f"--restart {mode}")
    agent.until_said("are given up for this launch: the script would change")
    assert [int((lab.folder / f"pid-{rank}").read_text()) for rank in (0, 1)] == [job.worker(r).pid for r in (0, 1)]
    kill(job, 1, 1)
    job.stop()
    assert job.restarts() == [(mode.replace("-", "_"), False)]


@MODES
def test_a_standby_opens_its_tensorboard_file_only_when_it_is_called(lab, mode):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    opening = "from torch.utils.tensorboard import SummaryWriter; board = SummaryWriter(f'board-{rank}')"
    job = StandbyJob(
        lab, f"--set-up={opening}", "--each-step=board.add_scalar('pid', os.getpid(), step); board.flush()"
    )
    job.start(f"--restart {mode}")
    job.until_asleep()
    assert len(list(lab.folder.glob("board-1/*"))) == 1
    kill(job, 1, 1)
    job.stop()
    logged = EventAccumulator(str(lab.folder / "board-1")).Reload().Scalars("pid")
    assert {each.value for each in logged} == {note["pid"] for note in lab.events("step", rank=1)}


SHORT_OF_MEMORY = """
import sys
from pathlib import Path
from goodput.cli.main import main
from goodput.harness.agent.workers import standbys

standbys.free_memory = lambda: 0 if Path("short").exists() else 1 << 40
sys.exit(main())
"""


def test_standbys_are_the_first_to_go_in_a_shortage_and_come_back_after_it(lab):
    job = StandbyJob(lab)
    flags = ["--standby", "--nproc-per-node=2", f"--run-dir={lab.run_dir}", SCRIPT, "--out", lab.out]
    job.agents.append(agent := lab.start(sys.executable, lab.script(SHORT_OF_MEMORY), "run", *flags))
    sleepers = job.until_asleep()
    (lab.folder / "short").touch()
    agent.until_said("were dropped: 0 B of memory is free")
    agent.until_said("will be tried again: there is no room")
    assert not any(each.is_running() for each in sleepers) and len(lab.events("began")) == 4
    (lab.folder / "short").unlink()
    job.until_asleep()
    job.stop()
    assert job.restarts() == []


def test_a_spare_keeps_standbys_for_both_nodes_and_takes_the_leaders_place(lab):
    job = StandbyJob(lab)
    flags = f"--restart in-place --nnodes 2 --master-port {free_port()} --rdzv-conf {PATIENT}"
    agents = [job.start(f"{flags} --node-rank {k} --node-name n{k}", ranks=1) for k in range(4)]

    def spares_have(count):
        return sum(len(ranks) for node, ranks in job.covered().items() if node in spares) == count

    spares = {"n2", "n3"}
    job.until(lambda: spares_have(2), "standbys on the spares")
    sleepers = job.until_asleep(4)
    assert "; it can replace n" in lab.goodput("status", lab.run_dir).wait()
    signal_tree(agents[1].pid, signal.SIGKILL)
    job.until_stepping(1)
    assert job.worker(1) in sleepers
    spares -= {lab.ledger("attempt_started")[-1]["nodes"][1]}
    job.until(lambda: spares_have(2), "standbys for both nodes on the last spare")
    sleepers = job.until_asleep(4)
    signal_tree(agents[0].pid, signal.SIGKILL)
    job.until_stepping(2)
    assert job.worker(0) in sleepers
    job.stop()
    assert job.restarts() == [("in_place", True)] * 2
    job.assert_exact()


def test_the_warm_standbys_of_two_nodes_take_over_together(lab):
    job = StandbyJob(lab)
    flags = f"--nnodes 2 --master-port {free_port()} --rdzv-conf {PATIENT}"
    for k in range(2):
        job.start(f"{flags} --node-rank {k} --node-name n{k}", ranks=1)
    sleepers = job.until_asleep()
    kill(job, 1, 1)
    assert {job.worker(0), job.worker(1)} == set(sleepers)
    job.stop()
    job.assert_exact()


@MODES
def test_a_drill_waits_for_the_standby(lab, mode):
    faults = "crash,node_loss" if mode == "in-place" else "crash"
    words = ["--standby", f"--restart={mode}", f"--faults={faults}", "--nproc-per-node=2", "--steps=12"]
    output = lab.goodput("drill", *words, SCRIPTS / "standby.py", "--out", lab.out).wait(timeout=900)
    assert output.count("a standby took over") == len(faults.split(",")), output


@MODES
def test_many_mixed_faults_with_faults_of_the_standbys_among_them(lab, mode):
    draw, count = random.Random(os.environ.get("SEED", "0") + mode), int(os.environ.get("FAULTS_WITH_STANDBYS", "16"))
    job = StandbyJob(lab, "--pause=0.05")
    agent = psutil.Process(job.start(f"--restart {mode}").pid)
    readings, expected = [], 0
    for _ in range(count):
        sleepers = job.until_asleep()
        own = (agent.num_fds(), agent.num_threads(), agent.memory_info().rss, len(lab.processes()))
        readings.append((*own, len(list(lab.memory.glob("*/workers/*"))), max(s.memory_info().rss for s in sleepers)))
        rank, before = draw.randrange(2), lab.events("step")[-1]["attempt"]
        (standby,), worker = job.sleepers(rank), job.worker(rank)
        fault = draw.choice(["kill", "kill", "kill", "raise", "both ranks", "standby", "standby too", "waking"])
        if fault.startswith("standby"):
            standby.kill()
        if fault == "standby":
            job.until(lambda: not standby.is_running(), "the standby's end")  # noqa: B023
            continue
        other = job.worker(1 - rank)
        worker.send_signal(signal.SIGUSR2 if fault == "raise" else signal.SIGKILL)
        if fault == "both ranks":
            with contextlib.suppress(psutil.NoSuchProcess):  # a warm restart may have ended it already
                other.kill()
        if fault == "waking":
            job.until(lambda: standby.status() != psutil.STATUS_STOPPED, "its call")  # noqa: B023
            standby.kill()
            job.until(lambda: not standby.is_running(), "the standby's end")  # noqa: B023
            before = max(before, lab.ledger("attempt_started")[-1]["attempt"] - 1)
        expected += fault in ("kill", "both ranks", "waking")

        def is_back():
            newest = [lab.events("step", rank=each)[-6:] for each in (0, 1)]
            is_new = all(note["attempt"] > before for notes in newest for note in notes)  # noqa: B023
            return is_new and all(psutil.pid_exists(notes[0]["pid"]) for notes in newest)

        job.until(is_back, f"steps after {fault}")
    job.stop()
    assert sum(standby for _, standby in job.restarts()) >= expected * 0.9  # a second fault may find none
    job.assert_exact()
    assert not lab.processes()
    early, late = readings[1 : count // 2], readings[count // 2 :]
    print(f"{mode}, {count} faults:", readings[1], readings[-1])
    slack = {"descriptors": 8, "threads": 4, "memory": 8 << 20, "processes": 0, "folders": 0, "a sleeper": 8 << 20}
    for at, (resource, allowed) in enumerate(slack.items()):
        assert min(each[at] for each in late) <= min(each[at] for each in early) + allowed, resource
