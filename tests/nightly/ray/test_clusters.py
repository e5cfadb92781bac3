"""Ray jobs with no profile: lost nodes, deaths that Ray mends, runtime environments, RLlib, and drills."""

import json
import re
import signal
import venv
from pathlib import Path

import psutil
import pytest

from tests.support.jobs import GOODPUT, SCRIPTS
from tests.support.machines import states
from tests.support.ray import SMALL_JOB, SMALL_NODE


@pytest.mark.parametrize("lost", ["n2", "n1"], ids=["a node", "the head"])
def test_a_lost_node_goes_to_a_spare(cluster, lab, lost):
    cluster.run([SMALL_NODE.replace("cpus=2", "cpus=1")], [SMALL_JOB], nodes=2, spares=1)
    cluster.steps(5)
    cluster.until(lambda: states(lab).get("n3") == "spare")
    assert not any(each.name() == "raylet" for each in psutil.Process(cluster.processes["n3"].pid).children(True))
    cluster.power_off(lost)
    cluster.steps(3, after=cluster.until(lambda: cluster.notes("learner")[3:])[0]["time"])
    cluster.ask_for("end")
    cluster.wait()
    assert {each["node"] for each in cluster.notes("learner")[2:]} == {"n1", "n2", "n3"} - {lost}
    assert [(each["kind"], each["nodes"]) for each in lab.report()["incidents"]] == [("node_lost", [lost])]


def test_a_death_that_ray_mends_is_recorded_and_a_dead_raylet_restarts_the_cluster(cluster, lab):
    cluster.run([SMALL_NODE], [SMALL_JOB, "--tool-restarts=1"])
    cluster.steps(5)
    cluster.ask_for("tool.kill")
    cluster.steps(3, after=cluster.until(lambda: cluster.notes("fault"))[0]["time"])
    cluster.until(lambda: "Ray starts it again" in cluster.output)
    next(each for each in cluster.descendants() if each.name() == "raylet").kill()
    cluster.steps(3, after=cluster.until(lambda: cluster.notes("driver")[1:])[0]["time"])
    cluster.ask_for("end")
    cluster.wait()
    found = [(each["cause"], each["action"]) for each in lab.report()["incidents"]]
    assert found == [("killed", "none"), ("ray_failed", "restart")], cluster.output


ENVIRONMENTS = """
import os, sys, ray, torch

@ray.remote(num_cpus=0)
class Actor:
    def look(self):
        import ray._private.ray_constants as constants
        model = torch.nn.Linear(1, 1)
        model(torch.ones(1)).backward()
        torch.optim.Adam(model.parameters()).step()
        return os.environ.get("OWN"), constants.RAY_DEDUP_LOGS, "/nowhere" in sys.path, sys.flags.optimize

ray.init(num_cpus=64)
def look(**runtime_env):
    return ray.get(Actor.options(runtime_env=runtime_env).remote().look.remote())

for _ in range(2):
    assert look(env_vars={"OWN": "a"}) == ("a", True, False, 0)
    assert look(env_vars={"RAY_DEDUP_LOGS": "0"}) == (None, False, False, 0)
    assert look(env_vars={"PYTHONPATH": "/nowhere"}) == (None, True, True, 0)
    assert look(py_executable=f"{sys.executable} -O") == (None, True, False, 1)
    assert look(py_executable=sys.argv[1]) == (None, True, False, 0)
"""


def test_each_actor_gets_the_runtime_environment_that_it_asks_for(cluster, lab):
    venv.create(other := lab.folder / "without-goodput", symlinks=True)
    (packages,) = other.glob("lib/*/site-packages")
    for path in Path(psutil.__file__).parents[1].iterdir():
        if not re.search("goodput|msgspec|psutil|xxhash", path.name):
            (packages / path.name).symlink_to(path)
    cluster.run([SMALL_NODE, "--max-restarts=0"], [lab.script(ENVIRONMENTS), other / "bin/python"])
    cluster.wait()
    assert "ray.init cannot set num_cpus on a running cluster; use --ray-start" in cluster.output
    assert lab.report()["incidents"] == []


def test_rllib_through_a_kill_and_a_hang(cluster, lab, use_extra):
    use_extra("rllib")
    cluster.environment["PYTHONPATH"] = lab.environment["PYTHONPATH"]
    cluster.environment["HOME"] = str(lab.folder)
    cluster.run([SMALL_NODE.replace("cpus=2", "cpus=4"), "--hang-timeout=6"], [SCRIPTS / "rllib_job.py"])
    cluster.steps(3)
    for count, fault in enumerate(
        (cluster.actors("_WrappedExecutable")[0].kill, lambda: cluster.ask_for("game.hang")), 2
    ):
        fault()
        cluster.until(lambda count=count: len({each["pid"] for each in cluster.notes("step")}) == count)
        cluster.steps(2)
    cluster.ask_for("end")
    cluster.wait()
    steps = [each["step"] for each in cluster.notes("step")]
    assert sorted(set(steps)) == steps
    kill, hang = (each["evidence"][0] for each in lab.report()["incidents"])
    assert "_WrappedExecutable" in kill and "killed by SIGKILL" in kill
    assert hang.startswith("SingleAgentEnvRunner on n1, in apply, hung") and "rllib_job.py" in hang


def test_a_signal_ends_the_job_and_all_of_ray(cluster, lab):
    cluster.run([SMALL_NODE], [SMALL_JOB])
    cluster.steps(3)
    processes = cluster.descendants()
    cluster.processes["n1"].send_signal(signal.SIGTERM)
    cluster.wait(75)
    assert not [each for each in processes if each.is_running()]
    cluster.run([SMALL_NODE], [SMALL_JOB])
    cluster.steps(3)
    processes = cluster.descendants()
    cluster.processes["n1"].kill()
    assert psutil.wait_procs(processes, 60)[1] == []


@pytest.mark.timeout(1200)
def test_a_drill(cluster, lab):
    script = SMALL_JOB.read_text().replace("OUT.mkdir", 'os.chdir(os.environ["GOODPUT_RUN_DIR"])\nOUT.mkdir')
    drill = [*GOODPUT, "drill", "--ray", SMALL_NODE, "--hang-timeout=5", "--steps=12", "--format=json"]
    cluster.start("n1", *drill, lab.script(script)).wait(1100)
    found = json.loads(cluster.output[cluster.output.index("{") :])
    assert {each["fault"]: each["passed"] for each in found["faults"]} == {
        **dict.fromkeys(("crash", "hang", "stop", "node_loss", "leader_loss", "preemption"), True),
        **dict.fromkeys(("slow_rank", "damaged_checkpoint")),
    }, found
    assert all(each["seconds"] > 0 for each in found["faults"] if each["passed"])
    assert not list(cluster.scratch.iterdir())
