"""Commit, retention and the choice of what to resume, mostly through `goodput.attach` without the launcher."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import msgspec
import pytest
import torch

import goodput
from goodput.attachment import _closing
from goodput.checkpoint.format.contents import verify_checkpoint
from goodput.checkpoint.format.manifest import WITHDRAWN
from goodput.checkpoint.storage.checkpoints import CheckpointHeader, expired, is_milestone, write_part
from goodput.checkpoint.storage.directory import CheckpointDir, open_checkpoints
from goodput.checkpoint.storage.resume import ResumeSelector
from goodput.drill.faults import flip_a_bit
from goodput.errors import CorruptCheckpointError, UsageError
from goodput.harness.worker import guest
from goodput.harness.worker.guest import start_agent
from goodput.harness.worker.hooks.loss import PERSISTENT
from goodput.ledger.events import RolledBack
from goodput.ledger.run_state import Lineage
from goodput.store.location import RemotePath
from goodput.store.run_dir import RunDir
from tests.support.ranks import on_ranks
from tests.support.saving import Bench, restore


def count_to(total, **options):
    """Returns the step that it started from."""
    count = torch.zeros(100)
    run = goodput.attach({"count": count}, **options)
    began = run.step
    assert count.unique().tolist() == [began]
    for _ in run.steps(total):
        count += 1
    return began


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_keep(alone, monkeypatch):
    monkeypatch.setenv("GOODPUT_KEEP", "2")
    assert [count_to(total) for total in (1, 2, 3, 4)] == [0, 1, 2, 3]
    assert names(alone) == ["step-3", "step-4"]


def test_a_milestone_outlives_keep_and_a_later_keep_every(alone, monkeypatch):
    monkeypatch.setenv("GOODPUT_KEEP", "1")
    for total, keep_every in enumerate(["6h", "0.001ms", "6h", "6h"], 1):
        monkeypatch.setenv("GOODPUT_KEEP_EVERY", keep_every)
        count_to(total)
    assert names(alone) == ["step-2", "step-4"]


def header(step, epoch=1, **fields):
    return CheckpointHeader(step=step, world_size=1, run="run", epoch=epoch, attempt=0, **fields)


def test_milestones_are_keep_every_apart():
    headers = []
    for hour in range(1, 20):
        headers.append(header(hour, time=hour, milestone=is_milestone(hour, headers, 0, 6)))
        headers = [each for each in headers if each not in expired(headers, headers[-1], 2)]
    assert [each.step for each in headers] == [6, 12, 18, 19]


def test_a_replaced_leader_neither_prunes_nor_overwrites(bench):
    assert expired([header(1), header(2, epoch=2), header(3)], header(3), 1) == []
    bench.attach({}).checkpoint(4, epoch=2)
    with pytest.raises(CorruptCheckpointError, match="a later leader has already written step 4"):
        bench.checkpoint(4, epoch=1)
    assert verify_checkpoint(bench.checkpoints.folder(4)).epoch == 2


def test_a_loss_that_stays_not_finite_suspends_pruning(alone, monkeypatch):
    monkeypatch.setenv("GOODPUT_KEEP", "1")
    count_to(1)
    run = goodput.attach({"count": torch.zeros(100)})
    for _ in run.steps(1 + PERSISTENT):
        run.record(loss=float("nan"))
    assert names(alone) == ["step-1", f"step-{1 + PERSISTENT}"]


def test_damage_falls_back_and_says_so_and_keeps_the_evidence(alone, capfd):
    for total in (1, 2, 3):
        count_to(total)
    flip_a_bit(alone / "step-3" / "ranks" / "rank-00000.safetensors")
    (alone / "step-2" / "shard-00000.safetensors").unlink()
    assert count_to(3) == 1
    said = capfd.readouterr().err
    assert "step-3 is damaged (count in ranks/rank-00000.safetensors does not match its checksum)" in said
    assert "step-2 is damaged (shard-00000.safetensors is missing)" in said
    assert names(alone) == ["step-1", "step-2.damaged-4", "step-3", "step-3.damaged-4"]


def test_with_nothing_intact_it_stops_every_time(alone):
    count_to(1)
    (alone / "step-1" / "manifest.json").unlink()
    for _ in range(2):
        with pytest.raises(CorruptCheckpointError, match=r"no intact checkpoint is left .* not starting from scratch"):
            count_to(2)


def test_resume_from_applies_once_and_leaves_its_source_alone(alone, tmp_path, monkeypatch):
    count_to(5, run_dir=tmp_path / "other")
    monkeypatch.setenv("GOODPUT_RESUME_FROM", str(tmp_path / "other"))
    assert [count_to(7), count_to(8)] == [5, 7]
    assert names(tmp_path / "other" / "checkpoints") == ["step-5"]


def test_resume_from_an_earlier_step_of_the_same_run_sets_the_later_ones_aside(alone, monkeypatch):
    for total in (1, 2, 9):
        count_to(total)
    monkeypatch.setenv("GOODPUT_RESUME_FROM", str(alone / "step-2"))
    assert [count_to(3), count_to(4)] == [2, 3]
    assert "step-9.superseded-4" in names(alone)


def test_a_mistyped_resume_from_is_refused_and_then_forgotten(alone, tmp_path, monkeypatch):
    count_to(2)
    monkeypatch.setenv("GOODPUT_RESUME_FROM", str(tmp_path / "typo"))
    with pytest.raises(UsageError, match="typo does not exist"):
        count_to(3)
    monkeypatch.delenv("GOODPUT_RESUME_FROM")
    assert count_to(3) == 2


def test_a_commit_with_a_rank_missing_is_refused(bench):
    bench.attach({}).snapshot()
    of_two = CheckpointHeader(step=1, world_size=2, run="run", epoch=1, attempt=0)
    write_part(bench.checkpoints.staging(of_two), {0: bench.newest()})
    with pytest.raises(CorruptCheckpointError, match="rank 1 wrote no files"):
        bench.checkpoints.commit(of_two, 0, 1)
    assert bench.checkpoints.steps() == []


def test_everything_is_synced_before_the_rename_and_the_rename_before_the_prune(bench, monkeypatch):
    bench.attach({}).checkpoint(1)
    seen, fsync = [], os.fsync

    def note(fd):
        seen.append((os.fstat(fd).st_ino, bench.checkpoints.steps()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", note)
    folder = bench.checkpoint(2)
    assert {inode for inode, steps in seen if steps == [1]} == {p.stat().st_ino for p in (folder, *folder.rglob("*"))}
    assert seen[-1] == (folder.parent.stat().st_ino, [2, 1])


def test_a_file_too_large_to_be_copied_at_once_arrives_whole(bench):
    large = torch.arange(9_000_001, dtype=torch.int64)
    folder = bench.attach({"large": large}).checkpoint(1)
    assert torch.equal(restore(folder, {"large": torch.zeros_like(large)})["large"], large)


def test_storage_that_refuses_sendfile_is_written_all_the_same(bench, monkeypatch):
    def sendfile(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "sendfile", sendfile)
    folder = bench.attach({"values": torch.arange(1000)}).checkpoint(1)
    assert torch.equal(restore(folder, {"values": torch.zeros(1000, dtype=torch.int64)})["values"], torch.arange(1000))


def test_a_new_leader_fences_the_commit_of_one_that_was_paused(bench):
    bench.attach({}).snapshot()
    write_part(bench.checkpoints.staging(header(1)), {0: bench.newest()})
    bench.checkpoints.clear_leftovers(1)
    assert bench.checkpoints.staging(header(1)).exists()
    bench.checkpoints.clear_leftovers(2)
    with pytest.raises(CorruptCheckpointError, match="wrote no files"):
        bench.checkpoints.commit(header(1), 0, 1)


def test_a_prune_that_fails_does_not_fail_the_checkpoint(alone, monkeypatch, capfd):
    agent = """
import sys
from goodput.checkpoint.storage.directory import CheckpointDir
from goodput.harness.process import helper_main
def prune(*_):
    raise OSError(5, "Input/output error")
CheckpointDir.prune = prune
helper_main.main("agent", sys.argv[1:])
"""
    monkeypatch.setattr(guest, "helper_command", lambda _, listener: [sys.executable, "-c", agent, listener])
    monkeypatch.setattr(guest, "start_agent", start_agent)
    count_to(1)
    _closing.close()
    assert "cannot be pruned" in capfd.readouterr().err
    accounting = RunDir(alone.parent).read_accounting()
    assert (accounting.checkpoints, accounting.checkpoint_failures, accounting.status) == (1, 0, "succeeded")


def test_a_script_that_exits_with_a_code_has_failed(tmp_path):
    script = (
        "import sys, goodput\nfor step in goodput.attach({}, run_dir=sys.argv[1]).steps(9):\n    if step: sys.exit(1)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 1
    assert RunDir(tmp_path).read_state().status == "failed"


def interrupt_each_operation(folder, step, harm):
    """With keep=1, save `step` over step 1, in forks that come to harm one file operation later each time."""
    for position in itertools.count():
        count = torch.ones(100)
        bench = Bench(folder / str(position)).attach({"count": count})
        bench.checkpoint(1)
        count.fill_(step)
        bench.snapshot(step)  # here, because a fork does not inherit the slots' mappings
        if (child := os.fork()) == 0:
            operations, stored = itertools.count(), str(bench.checkpoints.path)

            def strike(event, args, operations=operations, position=position, stored=stored):
                touches = event in ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
                if touches and (stored in str(args[0]) or event != "open") and next(operations) == position:
                    if harm == "kill":
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError(errno.ENOSPC, "No space left on device")

            sys.addaudithook(strike)
            try:
                bench.store(step)
                bench.checkpoints.prune(bench.header, 1)
            finally:
                os._exit(next(operations) > position)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL if harm == "kill" else 1)
        checkpoints = CheckpointDir(bench.checkpoints.path)
        checkpoints.clear_leftovers()
        assert checkpoints.steps(), f"nothing is left after operation {position}"
        for found in checkpoints.steps():
            assert restore(checkpoints.folder(found), {"count": count})["count"].unique().tolist() == [found]
        assert not list(checkpoints.path.glob(".*"))
        shutil.rmtree(bench.folder)
        if code == 0:
            break
    return position


@pytest.mark.parametrize(("step", "harm"), [(2, "kill"), (1, "kill"), (2, "full"), (1, "full")])
def test_a_whole_checkpoint_survives_harm_at_every_stage_of_a_save(tmp_path, step, harm):
    assert on_ranks(1, interrupt_each_operation, tmp_path, step, harm)[0] > 20


def test_a_step_that_is_written_again_stays_a_milestone(bench):
    bench.attach({"x": torch.zeros(1)}).checkpoint(5, keep_every=1.0)
    bench.checkpoint(5)
    assert bench.checkpoints.header(5).milestone


def test_a_rolled_back_checkpoint_is_not_offered_because_its_header_cannot_be_read(bench, monkeypatch):
    bench.attach({"x": torch.zeros(1)})
    for step in (100, 200, 300):
        bench.checkpoint(step)
    (lineage := Lineage()).apply(RolledBack(time=0, attempt=0, step=100, checkpoint=100, skip=[], request=""))
    selector = ResumeSelector(bench.checkpoints, "run", 2, lineage)
    best = selector.next_candidate()
    assert best.step == 100
    selector.reject(best.folder, "torn")
    assert selector.next_candidate() is None

    def header_in(_, folder, step, readable=bench.checkpoints.header_in):
        if step == 200:
            raise OSError(errno.EIO, "Input/output error")
        return readable(folder, step)

    monkeypatch.setattr(CheckpointDir, "header_in", header_in)
    with pytest.raises(OSError, match="Input/output"):
        ResumeSelector(bench.checkpoints, "run", 2, lineage)


def test_choosing_among_219_checkpoints_in_a_bucket_takes_a_handful_of_requests():
    headers = (CheckpointHeader(step=step, world_size=1, run="r", epoch=1, attempt=0) for step in range(1, 220))
    manifests = {f"step-{each.step}-r-1-0-0/manifest.json": msgspec.json.encode(each) for each in headers}
    manifests["step-220-r-1-0-0/manifest.json"] = WITHDRAWN
    store = mock.Mock()
    store.list.return_value = [key.partition("/")[0] for key in manifests]
    store.size.side_effect = lambda key: len(manifests[key])
    store.read.side_effect = manifests.get

    selector = ResumeSelector(open_checkpoints(RemotePath("s3://bucket", "", store)), "r", 2, Lineage())
    best = selector.next_candidate()
    assert (best.step, selector.accept(219), len(store.method_calls)) == (219, [], 6)
    selector.reject(best.folder, "torn")
    assert (selector.next_candidate().step, len(store.method_calls)) == (218, 9)
    assert selector.at_or_before(7) == 7


def test_a_resume_between_two_loops_keeps_what_is_drawn_between_them(alone):
    def train(*totals):
        torch.manual_seed(0)
        run, drawn = goodput.attach({"x": torch.zeros(1)}), []
        for total in totals:
            drawn += [torch.rand(1).item() for _ in run.steps(total)]
            torch.rand(3)
        return drawn

    torch.manual_seed(0)
    expected = [torch.rand(size).tolist() for size in (1, 1, 3, 1, 1)]
    assert train(2) + train(2, 4) == [each for (each, *more) in expected if not more]


def diverge_on_the_last_rank(total):
    run = goodput.attach({"count": torch.zeros(100)})
    for _ in run.steps(total):
        if os.environ["RANK"] == "1":
            run.record(loss=float("nan"))


def test_a_loss_that_only_another_rank_has_suspends_pruning_too(tmp_path):
    variables = {"GOODPUT_RUN_DIR": str(tmp_path), "GOODPUT_KEEP": "1"}
    for total in (1, 1 + PERSISTENT):
        on_ranks(2, diverge_on_the_last_rank, total, env=variables)
    assert names(tmp_path / "checkpoints") == ["step-1", f"step-{1 + PERSISTENT}"]
