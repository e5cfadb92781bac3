"""Standbys beside the workers of one node."""

import pytest

from tests.support.standbys import StandbyJob


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


@pytest.mark.parametrize(("mode", "restart"), [("warm", "warm"), ("in-place", "in_place")])
def test_a_standby_takes_over_exactly_and_is_made_again(lab, mode, restart):
    job = StandbyJob(lab)
    agent = job.start(f"--restart {mode}")
    for attempt, rank in enumerate([1, 0]):
        sleepers = job.until_asleep()
        (standby,) = job.sleepers(rank)
        used = cpu_seconds(sleepers)
        job.until_stepping(attempt, steps=len(lab.events("step", rank=0, attempt=attempt)) + 10)
        assert cpu_seconds(sleepers) == used
        job.worker(rank).kill()
        job.until_stepping(attempt + 1)
        assert job.worker(rank) == standby
    job.until_asleep()
    assert "Standbys\n" in (status := lab.goodput("status", lab.run_dir).wait()) and status.count("ranks 0-1") == 2
    job.stop()
    assert job.restarts() == [(restart, True)] * 2
    assert "rehearsing: True" not in agent.output and not lab.processes()
    assert not lab.events("step", rehearsing=True)
    job.assert_exact()
