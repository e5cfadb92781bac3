"""Stops, queues, outages, failures and dead machines, on a real cluster with the run on a real S3 server."""

import json
import re
import sys
import time
from datetime import datetime

import pytest
import yaml

from tests.support.guides import DOCS
from tests.support.jobs import TRAINER
from tests.support.kubernetes import RUN, eventually, kubernetes_cluster
from tests.support.machines import PATIENT

pytestmark = pytest.mark.timeout(1500)

ENDLESS = 10**6


@pytest.fixture
def cluster(request, lab, require, platform_tools):
    require("nsenter", "util-linux", root=True)
    with kubernetes_cluster(lab, getattr(request, "param", 1)) as cluster:
        yield cluster


def train(lab, cluster, flags, steps=ENDLESS, script_flags="", conf=PATIENT):
    script = [TRAINER, f"--out={lab.out}", f"--steps={steps}", "--step-seconds=0.3", *script_flags.split()]
    return cluster.submit(*flags.split(), f"--rdzv-conf={conf}", "--grace-period=2m", *script)


def until_steps(lab, after=0.0, count=3):
    """Rank 0's first steps of an attempt that has attached after this time."""

    def steps():
        began = min((note["time"] for note in lab.events("attached", rank=0) if note["time"] > after), default=None)
        found = [note for note in lab.events("step", rank=0) if began and note["time"] > began]
        return found if len(found) >= count else None

    return eventually(steps, "steps", 600)


def until_pods(cluster, phase, count):
    def names():
        found = [name for name, pod in cluster.pods().items() if pod["status"]["phase"] == phase]
        return found if len(found) == count else None

    return eventually(names, f"{count} pods that are {phase}")


def no_step_is_lost(lab):
    done = [note["step"] for note in lab.events("step", rank=0)]
    return done == list(range(len(done)))


def command_in(incident):
    (line,) = [line for line in incident["evidence"] if ": kubectl " in line]
    return line[line.index("kubectl ") :]


def test_eight_pods_with_no_spare_stop_keep_their_places_and_resume_when_capacity_returns(lab, cluster, unbroken):
    steps = 40
    train(lab, cluster, "--nodes=8", steps, f"--until={lab.out}/go", conf="keep_alive_max_attempt=40")
    until_steps(lab)
    evicted, *others = cluster.pods()
    cluster.kubectl("cordon", "node-0")
    cluster.evict(evicted)
    until_pods(cluster, "Pending", 1)
    is_back = re.compile(r"starts again\n(?:.* stderr .*\n)*?.*(joined the run|run directory)")
    eventually(lambda: len(is_back.findall(cluster.output())) == 7, "the others to wait in their pods")
    cluster.kubectl("uncordon", "node-0")
    returned = time.monotonic()
    print(f"the first step came {until_steps(lab, returned)[0]['time'] - returned:.1f} s after capacity returned")

    assert cluster.pods().keys() > set(others)
    (lab.out / "go").touch()
    cluster.until_job_is("Complete")
    assert no_step_is_lost(lab)
    assert lab.digests() == unbroken(steps, 8)


def test_the_wait_for_a_replacement_does_not_grow(lab, cluster):
    """By the plain rules of a Job, the eighth would take ten minutes."""
    cluster.submit("--nodes=1", "--no-python", "sleep", "1000")
    created = []
    for _ in range(8):
        (name,) = until_pods(cluster, "Running", 1)
        metadata = cluster.pods()[name]["metadata"]
        created.append(datetime.fromisoformat(metadata["creationTimestamp"]))
        counts = [int(value) for key, value in metadata["annotations"].items() if key.endswith("failure-count")]
        assert sum(counts) <= 1  # the controller's wait is 10 s, doubled that many times less one
        cluster.evict(name)
    print("pods were made at", [(each - created[0]).seconds for each in created], "s")
    until_pods(cluster, "Running", 1)


def test_a_queued_job_waits_out_missing_capacity_and_a_dead_bucket_and_its_preemption(lab, cluster, unbroken):
    """Kueue is not here. It admits and preempts a Job by setting `suspend`, and so does this test."""

    def suspend(is_so):
        cluster.kubectl("patch", "job/job", "--patch", json.dumps({"spec": {"suspend": is_so}}))

    steps = 40
    cluster.kubectl("create", "quota", "room", "--hard=pods=1")
    said = train(lab, cluster, "--nodes=2 --queue=team", steps, f"--until={lab.out}/go", f"{PATIENT},join_timeout=20")
    assert "in the queue team" in said
    cluster.until_job_is("Suspended")
    assert (
        cluster.kubectl("get", "jobs", "--selector=kueue.x-k8s.io/queue-name=team", "--output=name")
        and not cluster.pods()
    )
    cluster.s3.do("crash")
    suspend(False)
    eventually(lambda: re.search("connection refused.*waited for 20 s.*starts again", cluster.output(), re.DOTALL))
    (first,) = cluster.pods()
    cluster.s3.do("start")
    eventually(lambda: re.search("only 1 node of 2 joined.*starts again", cluster.output(), re.DOTALL))
    cluster.kubectl("delete", "quota", "room")
    cluster.kubectl("annotate", "job/job", "room=made")  # the controller then tries again at once
    until_steps(lab)
    assert first in cluster.pods()

    suspend(True)
    eventually(lambda: not cluster.kubectl("get", "pods", "--output=name"), "the pods to end")
    (lab.out / "go").touch()
    suspend(False)
    cluster.until_job_is("Complete")
    assert no_step_is_lost(lab)
    assert lab.digests() == unbroken(steps)


@pytest.mark.parametrize(("script", "code"), [("broken.py", 1), ("missing.py", 2)])
def test_a_job_that_fails_is_not_retried(lab, cluster, script, code):
    (lab.out / "broken.py").write_text("raise ValueError('a bug')")
    cluster.submit("--nodes=2", "--max-restarts=0", lab.out / script)
    cluster.until_job_is("Failed")
    status = json.loads(cluster.kubectl("get", "job/job", "--output=json"))["status"]
    assert f"exit code {code} matching FailJob" in status["conditions"][-1]["message"]
    assert status["failed"] == 2 and not cluster.pods()


@pytest.mark.parametrize("cluster", [3], indirect=True)
def test_the_leader_is_scraped_and_the_incidents_commands_replace_a_drained_pod_and_a_dead_one(lab, cluster):
    def replaced(node, kind, since):
        (incident,) = eventually(lambda: [each for each in cluster.incidents() if each["kind"] == kind], kind)
        assert incident["nodes"] == [node]
        until_steps(lab, since)
        pod, _, machine = node.partition("@")
        before = cluster.pods()
        assert pod in before
        cluster.shell(command_in(incident))
        (new,) = eventually(lambda: {n for n, s in cluster.nodes().items() if s == "spare"}, "a new spare")
        assert new.partition("@")[0] not in before and not new.endswith(machine)

    def place_pods_on(*machines):
        cluster.kubectl("cordon", "--selector=kubernetes.io/os=linux")
        cluster.kubectl("uncordon", *machines)

    cluster.pod["spec"]["topologySpreadConstraints"] = [spread("kubernetes.io/hostname")]
    train(lab, cluster, "--nodes=2 --spares=1 --snapshot-every=5")
    until_steps(lab)
    drained, _ = cluster.until_spare()

    leader = cluster.pods()[cluster.leader().partition("@")[0]]
    url = f"http://{leader['status']['podIP']}:{leader['metadata']['annotations']['prometheus.io/port']}/metrics"
    assert re.search(r"^goodput_snapshot_step\b.* [1-9]", cluster.shell(f"curl -sf --noproxy '*' {url}"), re.MULTILINE)

    since = time.monotonic()
    cluster.goodput("drain", RUN, drained)
    replaced(drained, "drain", since)
    machines = [node.partition("@")[2] for node, state in cluster.nodes().items() if state in ("active", "spare")]
    dead = next(node for node in cluster.until_spare() if machines.count(node.partition("@")[2]) == 1)
    place_pods_on(drained.partition("@")[2])
    since = time.monotonic()
    cluster.power_off(dead.partition("@")[2])
    replaced(dead, "node_lost", since)


def spread(label):
    ours = {"matchLabels": {"app.kubernetes.io/name": "goodput"}}
    return {"maxSkew": 1, "topologyKey": label, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": ours}


def let_pods_read_nodes(cluster):
    """By the guide's own commands."""
    cluster.kubectl("create", "serviceaccount", "trainer")
    cluster.pod["spec"]["serviceAccountName"] = "trainer"
    cluster.shell(
        "\n".join(re.findall("^kubectl create clusterrole.*", (DOCS / "kubernetes.md").read_text(), re.MULTILINE))
    )


@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_a_pod_reads_its_domain_from_its_nodes_labels_or_says_why_not(lab, cluster):
    def domains(*flags):
        code = "import os, time; from goodput.scheduler import pods\n"
        code += "print(os.environ['NODE_NAME'], 'is in', pods.node_domain(os.environ), flush=True); time.sleep(999)"
        service, job = yaml.safe_load_all(cluster.submit("--nodes=2", "--dry-run", *flags, TRAINER))
        job["spec"]["template"]["spec"]["containers"][0]["command"] = [sys.executable, "-c", code]
        before = cluster.output()
        cluster.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all([service, job]))
        eventually(lambda: cluster.output().count(" is in ") == before.count(" is in ") + 2, "both pods")
        said = cluster.output().removeprefix(before)
        cluster.kubectl("delete", "job/job", "--cascade=foreground")
        return dict(re.findall(r"(\S+) is in (\S+)", said)), said

    cluster.pod["spec"]["topologySpreadConstraints"] = [spread("kubernetes.io/hostname")]
    cluster.kubectl(
        "label", "node/node-0", "nvidia.com/gpu.clique=7b96.1", "topology.kubernetes.io/rack=r0", "our/row=a"
    )
    cluster.kubectl("label", "node/node-1", "topology.kubernetes.io/rack=r1")
    found, said = domains("--domain-label=our/row")
    assert found == {"node-0": "None", "node-1": "None"} and "may not get nodes" in said
    let_pods_read_nodes(cluster)
    assert domains()[0] == {"node-0": "7b96.1", "node-1": "r1"}
    found, said = domains("--domain-label=our/row")
    assert found == {"node-0": "a", "node-1": "None"} and "node-1 is unknown: it has no label our/row" in said


@pytest.mark.parametrize("cluster", [6], indirect=True)
def test_a_whole_rack_loses_power_and_the_job_resumes_from_memory(lab, cluster, unbroken):
    """Four nodes train in two racks, with neighbouring ranks together. Two spares are in a third."""
    steps = 30
    racks = {f"node-{number}": f"rack-{number // 2}" for number in range(6)}
    for machine, rack in racks.items():
        cluster.kubectl("label", f"node/{machine}", f"topology.kubernetes.io/rack={rack}")
    let_pods_read_nodes(cluster)
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": spread("")["labelSelector"]}
    cluster.pod["spec"]["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    cluster.kubectl("cordon", "node-4", "node-5")
    cluster.kubectl("create", "quota", "room", "--hard=pods=4")
    flags = "--nodes=4 --spares=2 --snapshot-every=5 --checkpoint-every=10h"
    train(lab, cluster, flags, steps, f"--until={lab.out}/go", conf="keep_alive_max_attempt=20")
    until_steps(lab, count=12)
    cluster.kubectl("uncordon", "node-4", "node-5")
    cluster.kubectl("delete", "quota", "room")
    cluster.kubectl("annotate", "job/job", "room=made")
    eventually(lambda: list(cluster.nodes().values()).count("spare") == 2, "the spares")
    eventually(lambda: lab.reached(steps - 2), "the last step")
    lost = sorted(node for node in cluster.nodes() if racks[node.partition("@")[2]] == "rack-0")
    cluster.power_off("node-0", "node-1")
    resumed = eventually(lambda: [note for note in lab.events("attached") if note["attempt"]], "the resume")[0]
    (lab.out / "go").touch()
    eventually(lambda: len(lab.digests()) == 4, "the end")

    assert resumed["step"] >= 10 and re.search(
        rf"resumed at step {resumed['step']} from .*(memory|snapshot)", cluster.output()
    )
    assert lab.digests() == unbroken(steps, 4)
    (incident,) = cluster.incidents()
    assert (incident["kind"], sorted(incident["nodes"])) == ("node_lost", lost) and "rack-0" in json.dumps(incident)
