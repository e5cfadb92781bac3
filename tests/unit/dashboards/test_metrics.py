import contextlib
import json
import re
import subprocess
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.reports import long_run
from goodput.dashboards.prometheus import AccountingCollector, GpuCollector
from goodput.dashboards.targets import Targets
from goodput.ledger import events as e
from goodput.ledger.accounting.time import TimeAccounting
from goodput.store.run_dir import RunDir
from tests.support.ledgers import TEN_STEPS, crash, eventful, fold, healthy_and_faulty_gpus, launched

ODD = 'a"} 1\ngoodput_step{x="\\'


def exposition(accounting, node="n1"):
    registry = CollectorRegistry()
    registry.register(AccountingCollector(lambda: contextlib.nullcontext(accounting), 600))
    registry.register(GpuCollector(node, healthy_and_faulty_gpus))
    return generate_latest(registry).decode()


def samples(accounting, node="n1"):
    families = text_string_to_metric_families(exposition(accounting, node))
    return {(s.name.removeprefix("goodput_"), *s.labels.values()): s.value for each in families for s in each.samples}


def test_the_series_say_what_the_ledger_says():
    expected = {
        ("step",): 140,
        ("steps_done_total",): 150,
        ("steps_lost_total",): 10,
        ("tokens",): 140 * 64,
        ("recent_program_ratio",): 0.4,
        ("recent_tokens_per_second",): 64,
        ("snapshot_lag_seconds",): 45,
        ("incident_seconds_total", "detection"): 4,
        ("recovery_seconds_bucket", "3.0"): 0,
        ("recovery_seconds_bucket", "10.0"): 1,
        ("recovery_seconds_count",): 1,
        ("nodes", "drained"): 1,
        ("gpus", "active"): 8,
        ("spares_expected",): 1,
        ("held_gpu_seconds", "spare"): 115 * 8,
        ("gpu_throttled", "0", "n1", "power_cap"): 1,
        ("gpu_throttled", "0", "n1", "hw_thermal"): 0,
        ("gpu_xid_events_total", "1", "n1", "79"): 1,
        ("gpu_fault", "gpu_lost", "1", "n1"): 1,
    }
    found = samples(fold(*eventful()))
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_the_standbys_of_all_nodes_are_counted():
    accounting, seen = fold(*TEN_STEPS), []
    for node, state, count in (("n1", "active", 8), ("n9", "spare", 16), ("n1", "active", 7), ("n9", "lost", 0)):
        accounting.apply(e.NodeChanged(time=20, node=node, state=state, standbys=count))
        seen.append(samples(accounting)["standbys",])
    assert seen == [8, 24, 23, 7]


def test_a_stall_shows_until_the_job_goes_on_or_is_restarted():
    accounting, seen = fold(*TEN_STEPS), []
    for event in (
        e.Alive(time=21),
        e.Stalled(time=50, seconds=30),
        e.Stalled(time=60, seconds=40, over=True),
        e.Stalled(time=300, seconds=200),
        crash(1100, kind="hang", cause="idle"),
    ):
        accounting.apply(event)
        found = samples(accounting)
        seen.append((found["stalled",], found["stalls_total",]))
    assert seen == [(0, 0), (1, 1), (0, 1), (1, 2), (0, 2)]


def test_a_requeue_moves_the_launchs_time_and_a_takeover_does_not():
    requeued = [*TEN_STEPS, e.Ended(time=21, status="stopped"), launched(9000, epoch=2)]
    found = samples(fold(*requeued, launched(9500, epoch=3, takeover=True)))
    assert (found["step_timestamp_seconds",], found["launch_timestamp_seconds",]) == (20, 9000)


def test_what_was_not_measured_has_no_sample():
    for accounting in (TimeAccounting(), fold(launched(0)), fold(*TEN_STEPS)):
        found = samples(accounting)
        assert not {"program_ratio", "tokens", "cost", "gpus", "checkpoint_lag_seconds"} & {key[0] for key in found}
    assert {key[0] for key in found if key[0].startswith("gpu_") and "1" in key} == {
        "gpu_info",
        "gpu_fault",
        "gpu_xid_events_total",
    }


def test_names_follow_the_rules_and_text_stays_in_its_label(require):
    require("promtool", "prometheus")
    accounting = fold(*eventful(ODD))
    subprocess.run(["promtool", "check", "metrics"], input=exposition(accounting, ODD), text=True, check=True)
    found = samples(accounting, ODD)
    assert found["node_info", ODD, "drained"] == 1
    assert len(found) == len(samples(fold(*eventful())))


def test_every_series_is_in_the_docs():
    docs = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    names = re.findall(r"^# TYPE (\w+)", exposition(fold(*eventful())), re.MULTILINE)
    assert [name for name in names if not re.search(rf"`{name}\b", docs)] == []


def test_the_number_of_series_is_bounded_and_no_counter_falls():
    accounting, before, sizes = TimeAccounting(), {}, set()
    for number, event in enumerate(long_run(days=0.2, nodes=200, incidents=100)):
        accounting.apply(event)
        if number % 50 == 0:
            now = samples(accounting)
            assert all(now[key] >= value for key, value in before.items() if re.search("_(total|bucket|sum)$", key[0]))
            before = now
            sizes.add(len(now))
    assert max(sizes) < 180


def listed(folder):
    groups = [group for path in sorted(folder.iterdir()) for group in json.loads(path.read_text())]
    return [(group["labels"]["run"], group["labels"]["instance"], *group["targets"]) for group in groups]


def test_a_leader_that_wakes_after_it_was_replaced_leaves_its_successors_target(tmp_path):
    run, folder = RunDir(tmp_path / "llama"), tmp_path / "llama" / "prometheus"
    run.create()
    paused = Targets(run, run.run_id(), None).leader(1, "a", 1)
    paused.__enter__()
    with Targets(run, run.run_id(), None).leader(2, "::1", 2):
        assert listed(folder) == [("llama", "leader", "[::1]:2")]
        paused.__exit__(None, None, None)
        with Targets(run, run.run_id(), None).leader(1, "a", 1):  # paused before it had written
            pass
        assert listed(folder) == [("llama", "leader", "[::1]:2")]
    assert listed(folder) == []


def test_runs_of_one_name_share_a_folder(tmp_path):
    runs = [RunDir(tmp_path / place / "run") for place in "ab"]
    for run in runs:
        run.create()
    one, other = (Targets(run, run.run_id(), tmp_path / "targets") for run in runs)
    with one.leader(1, "a", 1), other.leader(2, "b", 1), one.node("../x", "a", 2), other.node("../x", "b", 2):
        one.remove_nodes()
        assert sorted(target for *_, target in listed(tmp_path / "targets")) == ["a:1", "b:1", "b:2"]


def test_a_target_that_cannot_be_written_is_reported(tmp_path, capsys):
    (tmp_path / "file").touch()
    with Targets(RunDir(tmp_path), "id", tmp_path / "file").leader(1, "a", 1):
        assert "training goes on" in capsys.readouterr().err


def test_a_checkpoint_that_a_rollback_gave_up_no_longer_counts():
    saved = e.Checkpointed(time=21, step=10, seconds=1, size=1)
    found = samples(
        fold(*TEN_STEPS, saved, e.RolledBack(time=22, attempt=0, step=5, checkpoint=4, skip=[], request=""))
    )
    assert found["checkpoint_step",] == 4 and found["checkpoint_lag_seconds",] > 0
