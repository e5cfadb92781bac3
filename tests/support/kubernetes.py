"""A real Kubernetes cluster with a real S3 server, and what tests do to the Job named `job` on it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import yaml

import goodput
from benchmarks.s3 import TOOLS, s3_server
from tests.support.jobs import GOODPUT, SCRIPTS, TIMEOUT, wait_until

CLUSTER = str(Path(__file__).parent.parent / "platforms/kube-cluster")
RUN = "s3://test/run"


def eventually(condition, what="the condition", timeout=TIMEOUT):
    """As `wait_until`, for a condition that is costly to ask."""
    return wait_until(lambda: condition() or time.sleep(0.5), what, timeout)


class Cluster:
    def __init__(self, lab, s3):
        self._lab, source = lab, str(Path(goodput.__file__).parent.parent)
        lab.environment |= s3.environment | {"PATH": f"{TOOLS}/conda/bin:{os.environ['PATH']}"}
        lab.out.mkdir()
        self.s3 = s3
        self._folder = Path(lab.environment["KUBE_DIR"])
        self._said = {}
        paths = {
            "/usr",
            "/etc/alternatives",
            "/etc/ssl",
            sys.base_prefix,
            sys.prefix,
            source,
            str(SCRIPTS),
            str(lab.out),
        }
        variables = s3.environment | {"PYTHONPATH": source, "LAB_MARK": lab.environment["LAB_MARK"]}
        container = {
            "name": "train",
            "image": "localhost/work:1",
            "imagePullPolicy": "Never",
            "env": [{"name": name, "value": value} for name, value in variables.items()],
            "volumeMounts": [{"name": f"v{n}", "mountPath": path} for n, path in enumerate(sorted(paths))],
        }
        volumes = [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(sorted(paths))]
        self.pod = {"spec": {"containers": [container], "volumes": volumes}}

    def kubectl(self, *words, stdin=None):
        command = [CLUSTER, "kubectl", *words]
        return subprocess.run(command, input=stdin, check=True, stdout=subprocess.PIPE, text=True).stdout

    def goodput(self, *words, code=0):
        return self._lab.start(CLUSTER, "exec", *GOODPUT, *words).wait(code)

    def submit(self, *words, code=0):
        template = self._lab.script(yaml.safe_dump(self.pod), "pod.yaml")
        ours = ["--scheduler=kubernetes", f"--pod-template={template}", f"--python={sys.executable}", "--job-name=job"]
        return self.goodput("submit", *ours, f"--run-dir={RUN}", *words, code=code)

    def nodes(self):
        status = json.loads(self.goodput("status", RUN, "--format=json"))
        return {node["name"]: node["state"] for node in status["nodes"]}

    def until_spare(self):
        """Returns the leader and the other active node. A spare may lead."""
        eventually(
            lambda: sorted(s for s in self.nodes().values() if s in ("active", "spare")) == ["active"] * 2 + ["spare"]
        )
        return [name for name, state in self.nodes().items() if state == "active"]

    def leader(self):
        code = "from goodput.store import epochs, location, run_dir\n"
        code += f"print(epochs.Epochs(run_dir.RunDir(location.locate({RUN!r}))).newest().lease.node)"
        return self._lab.start(CLUSTER, "exec", sys.executable, "-c", code).wait().strip()

    def evict(self, node):
        pod = node.partition("@")[0]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": "default"}}
        path = f"/api/v1/namespaces/default/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(body))

    def kill(self, node):
        for process in self._lab.processes("--rdzv-backend=c10d"):
            if process.environ().get("POD_NAME") == node.partition("@")[0]:
                process.send_signal(signal.SIGKILL)

    def until_job_is(self, condition):
        self.kubectl("wait", f"--for=condition={condition}", "job/job", "--timeout=200s")

    def pods(self):
        """Those that have not ended and are not being deleted, by name."""
        found = json.loads(self.kubectl("get", "pods", "--output=json"))["items"]
        alive = [pod for pod in found if pod["status"]["phase"] in ("Pending", "Running")]
        return {pod["metadata"]["name"]: pod for pod in alive if "deletionTimestamp" not in pod["metadata"]}

    def output(self):
        """Of all pods, those on a dead machine too."""
        logs = sorted(self._folder.glob("node-*/logs/pods/*/*/*.log"))
        for log in logs:
            with contextlib.suppress(FileNotFoundError):
                self._said[log.parent.parent.name] = log.read_text(errors="replace")
        return "".join(f"{pod}\n{text}" for pod, text in self._said.items())

    def incidents(self):
        return json.loads(self.goodput("report", RUN, "--format=json"))["incidents"]

    def shell(self, command):
        return self._lab.start(CLUSTER, "exec", "sh", "-ec", command).wait()

    def power_off(self, *machines):
        subprocess.run([CLUSTER, "power-off", *machines], check=True)


@contextlib.contextmanager
def kubernetes_cluster(lab, machines=1):
    with tempfile.TemporaryDirectory(prefix="kube-") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBE_DIR", f"{folder}/cluster")
        patch.setenv("KUBE_NODES", str(machines))
        lab.environment["KUBE_DIR"] = f"{folder}/cluster"
        try:
            subprocess.run([CLUSTER, "up"], check=True)
            with s3_server([CLUSTER, "exec"], "10.244.0.1") as s3:
                cluster = Cluster(lab, s3)
                try:
                    yield cluster
                finally:
                    print(cluster.output())
        finally:
            subprocess.run([CLUSTER, "down"], check=True)
