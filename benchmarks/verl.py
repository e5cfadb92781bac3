"""verl's GRPO under `--ray --auto-attach`, beside a cold relaunch on a live Ray cluster.

The relaunched job saves at every step, to a folder in memory, and is started again the moment that the fault is made.
Each figure is the time from a fault to the end of the next step. The engine is a stand-in for vLLM.
Targets: 20 times sooner for a trainer, 5 times for any other process or a node, a stopped actor named within 10 s, and
steps at most 2% slower.
"""

import contextlib
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks import verl_job
from benchmarks.outside import print_table
from benchmarks.ray_cluster import RayCluster, own_environment
from goodput.drill.faults import signal_tree
from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status

REPEATS = 3
_QUIET_STEPS = 15
_LONG = "trainer.total_training_steps=500"


@contextlib.contextmanager
def cluster_for_verl() -> Iterator[RayCluster]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with RayCluster(folder, own_environment() | verl_job.prepare(folder)) as cluster:
            yield cluster


def step_seconds(cluster: RayCluster) -> float:
    since = cluster.steps(3)["time"]
    cluster.steps(_QUIET_STEPS)
    return float(median(after["time"] - before["time"] for before, after in pairwise(cluster.notes("step", since))))


def asked(cluster: RayCluster, fault: str) -> float:
    """Returns when it was carried out."""
    since = time.time()
    cluster.ask_for(fault)
    return float(cluster.until(lambda: cluster.notes("fault", since))[0]["time"])


def signalled(cluster: RayCluster, actor: str, number: int) -> float:
    cluster.actors(actor)[-1].send_signal(number)
    return time.time()


def until_next_step(cluster: RayCluster, fault: Callable[[], float]) -> list[float]:
    found = []
    for _ in range(REPEATS):
        cluster.steps(2)
        at = fault()
        found.append(cluster.steps(after=at)["time"] - at)
    return found


def plain_verl(*settings: str) -> str:
    ray = Path(sys.executable).with_name("ray")
    start = f"{ray} start --head --include-dashboard=false --disable-usage-stats {verl_job.resources(2)}"
    job = " ".join([sys.executable, *(f"'{word}'" for word in verl_job.command()), _LONG, *settings])
    variables = "RAY_ADDRESS=auto RAY_AUTH_MODE=token RAY_AUTH_TOKEN=token"
    return f"export {variables}; {start}; while true; do {job}; done"


@contextlib.contextmanager
def relaunching(*settings: str) -> Iterator[RayCluster]:
    with cluster_for_verl() as cluster:
        # Ray's daemons leave their parent, and so get a namespace of process ids to end with.
        cluster.start(
            "n1", "unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", plain_verl(*settings)
        )
        yield cluster


def relaunch(cluster: RayCluster) -> float:
    at = asked(cluster, "update.kill")
    driver = next(each for each in cluster.descendants() if each.cmdline()[1:3] == verl_job.command()[:2])
    signal_tree(driver.pid, signal.SIGKILL)
    return at


def start(cluster: RayCluster, nodes: int = 1, spares: int = 0) -> None:
    flags = [f"--ray-start={verl_job.resources(2 // nodes)}", "--auto-attach", "--max-restarts=99"]
    cluster.run(flags, [*verl_job.command(nodes), _LONG], nodes, spares)


def kill_a_trainer(cluster: RayCluster) -> list[float]:
    since = cluster.steps()
    found = until_next_step(cluster, lambda: asked(cluster, "update.kill"))
    last = cluster.notes("step")[-1]
    made = [each for each in cluster.notes("rollout", since["time"]) if each["time"] < last["time"]]
    updates = cluster.notes("update", since["time"])
    if len(made) != (last["step"] - since["step"]) * verl_job.ROLLOUTS_IN_A_STEP:
        raise RuntimeError("a rollout was made twice")
    distinct = {(each["rank"], each["step"]) for each in updates}
    if not len(updates) > len(distinct) == len({each["digest"] for each in updates}):
        raise RuntimeError("an update that was done again differs")
    return found


def time_to_name(cluster: RayCluster, actor: str) -> float:
    cluster.steps(2)
    before = cluster.output.count("is stopped")
    at = signalled(cluster, actor, signal.SIGSTOP)
    cluster.until(lambda: cluster.output.count("is stopped") > before)
    return time.time() - at


def lose(node: str) -> float:
    """Less the time for which the node's heartbeats are waited for."""
    with cluster_for_verl() as cluster:
        start(cluster, nodes=2, spares=1)
        cluster.steps(3)
        run_dir = RunDir(cluster.folder / "run")
        cluster.until(lambda: read_cluster_status(run_dir).warm)
        cluster.steps(2)
        cluster.power_off(node)
        ended = cluster.steps()["time"]
        (incident,) = run_dir.read_accounting().incidents
        return float(ended - incident.time)


def main() -> None:
    with relaunching() as cluster:
        plain_step = step_seconds(cluster)
    with relaunching("trainer.save_freq=1", "trainer.default_local_dir=/dev/shm/own") as cluster:
        cold = median(until_next_step(cluster, lambda: relaunch(cluster)))
    times = {}
    with cluster_for_verl() as cluster:
        start(cluster)
        our_step = step_seconds(cluster)
        times["A trainer rank is killed in its update"] = median(kill_a_trainer(cluster))
        for what, actor in (("The driver", "TaskRunner"), ("An engine", "Engine"), ("An agent loop", "AgentLoop")):
            kills = until_next_step(cluster, lambda: signalled(cluster, actor, signal.SIGKILL))  # noqa: B023
            times[f"{what} is killed"] = median(kills)
        named = max(time_to_name(cluster, actor) for actor in ("WorkerDict", "Engine"))
        lost = max(each.steps_lost or 0 for each in RunDir(cluster.folder / "run").read_accounting().incidents)
    times["A node is lost, less its detection"] = lose("n2")
    times["The head is lost, less its detection"] = lose("n1")
    rows = [[what, f"{seconds:.2f} s", f"{cold / seconds:.1f}x"] for what, seconds in times.items()]
    print_table(["", "To the next step", "Sooner"], ["A cold relaunch", f"{cold:.1f} s", ""], *rows)
    print(f"\nAt most {lost} steps were lost. A stopped actor was named within {named:.1f} s.")
    print(f"A step takes {our_step:.3f} s, {our_step / plain_step - 1:+.1%} against verl alone with no saves.")


if __name__ == "__main__":
    main()
