"""`goodput run --ray` on a job that goodput knows nothing of."""

import re
import time

import pytest

from tests.support.ray import SMALL_JOB, SMALL_NODE

# What is asked for, and how the incident must begin.
FAULTS = {
    "update-1.kill": r"Learner rank 1 on n1, in update, was killed by SIGKILL",
    "driver.kill": r"the driver on n1 was killed by SIGKILL",
    "sample.stop": r"Sampler on n1, in sample, hung \(its process is stopped\)",
    "tool.hang": r"Tool on n1, in use, hung at step \d+ \(idle in ray_job.py:\d+ fail_if_asked",
    "update-1.hang": r"Learner rank 1 on n1, in update, hung at step \d+ \(idle in ray_job.py:\d+ fail_if_asked",
}


def survive(cluster, fault):
    asked = time.time()
    cluster.ask_for(fault)
    cluster.steps(3, after=cluster.until(lambda: cluster.notes("fault", asked))[0]["time"])


def test_each_fault_is_named_and_the_job_restarts_warm_on_the_live_cluster(cluster, lab):
    cluster.run([SMALL_NODE, "--hang-timeout=4"], [SMALL_JOB])
    cluster.steps(5)
    survive(cluster, "sample.work")  # which is long, and no hang
    for fault in FAULTS:
        survive(cluster, fault)
    processes = cluster.descendants()
    assert not any("dashboard.py" in " ".join(each.cmdline()) for each in processes)
    cluster.ask_for("end")
    cluster.wait()

    assert not [each for each in processes if each.is_running()]
    assert not list(cluster.scratch.iterdir())
    report = lab.report()
    assert len(report["incidents"]) == len(FAULTS), cluster.output
    for incident, headline in zip(report["incidents"], FAULTS.values(), strict=True):
        assert re.match(headline, incident["evidence"][0]), cluster.output
        assert (incident["restart"], incident["nodes"]) == ("warm", ["n1"])
    assert any(
        line.startswith("Sampler on n1, in sample, waits for Tool") for line in report["incidents"][3]["evidence"]
    )
    assert report["steps"]["completed"] == cluster.notes("step")[-1]["step"]
    assert report["actors"]["Sampler"]["calls"]["sample"] == pytest.approx(
        report["actors"]["Sampler"]["seconds"], abs=2
    )
    assert report["actors"]["Sampler"]["seconds"] > 10

    drivers = [each["variables"] for each in cluster.notes("driver")]
    assert len({each["RAY_ADDRESS"] for each in drivers}) == 1
    assert (drivers[0]["RAY_AUTH_MODE"], drivers[0]["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert not any(name == "RANK" or name.startswith("TORCHELASTIC") for name in drivers[0])
    assert drivers[0]["RAY_AUTH_TOKEN"] not in cluster.output
