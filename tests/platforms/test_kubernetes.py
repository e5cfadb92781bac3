"""Jobs on a real cluster, with the run on a real S3 server. The pods share only the folder for the test's own notes."""

import json

import pytest
import yaml

from tests.support.jobs import GOODPUT, TRAINER, wait_until
from tests.support.kubernetes import RUN, kubernetes_cluster
from tests.support.machines import PATIENT

STEPS = 40


@pytest.fixture
def cluster(lab, require, platform_tools):
    require("nsenter", "util-linux", root=True)
    with kubernetes_cluster(lab) as cluster:
        yield cluster


@pytest.mark.timeout(1200)
def test_a_job_gets_through_an_eviction_two_kills_and_its_own_deletion(lab, cluster, unbroken):
    def submit(steps, code=0):
        flags = ["--nodes=2", "--spares=1", "--snapshot-every=5", f"--rdzv-conf={PATIENT}", "--grace-period=2m"]
        return cluster.submit(*flags, TRAINER, f"--out={lab.out}", f"--steps={steps}", "--step-seconds=0.3", code=code)

    def until_resumed(attempts):
        wait_until(lambda: len(lab.events("attached")) == 2 * attempts, f"attempt {attempts}")
        since = lab.events("attached")[-1]["time"]
        wait_until(lambda: sum(note["time"] > since for note in lab.events("step", rank=0)) > 7, "steps")

    def steps_done():
        return [note["step"] for note in lab.events("step", rank=0)]

    submit(10**6)
    assert "there is a Job named job already" in submit(10**6, code=2)
    until_resumed(1)
    cluster.evict(evicted := cluster.until_spare()[0])
    until_resumed(2)
    assert (done := steps_done()) == list(range(len(done)))
    cluster.kill(killed := next(name for name in cluster.until_spare() if name != cluster.leader()))
    until_resumed(3)
    cluster.until_spare()
    cluster.kill(leader := cluster.leader())
    until_resumed(4)
    cluster.kubectl("delete", "job/job", "--cascade=foreground")
    submit(steps := steps_done()[-1] + 11)
    cluster.until_job_is("Complete")

    assert lab.events("attached")[-1]["step"] == steps - 10
    assert lab.digests() == unbroken(steps)
    report = json.loads(cluster.goodput("report", RUN, "--format=json"))
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_seconds"])
    incidents = [(each["kind"], each["nodes"]) for each in report["incidents"]]
    assert incidents[:3] == [("drain", [evicted]), ("node_lost", [killed]), ("node_lost", [leader])]
    assert {kind for kind, _ in incidents[3:]} <= {"drain", "preemption"} and evicted.endswith("@node-0")


def test_pods_with_only_the_variables_of_a_training_operator_finish_without_any_shared_storage(lab, cluster, unbroken):
    """Kubeflow's own controller is not here, so the Job is ours, with the variables that it sets."""
    service, job = yaml.safe_load_all(cluster.submit("--nodes=2", "--dry-run", TRAINER))
    job["spec"] = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": job["spec"]["template"]}
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container["command"] = [*GOODPUT, "run", str(TRAINER), f"--out={lab.out}", f"--steps={STEPS}"]
    given = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "job-0.job", "MASTER_PORT": "29500"}
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    container["env"] += [{"name": f"PET_{name}", "value": value} for name, value in given.items()]
    container["env"].append({"name": "PET_NODE_RANK", "valueFrom": index})
    cluster.kubectl("create", "--filename=-", stdin=yaml.safe_dump_all([service, job]))
    cluster.until_job_is("Complete")
    assert lab.digests() == unbroken(STEPS)
