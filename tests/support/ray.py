"""Ray jobs in tests, always on machines that have no route to anywhere else."""

import pytest

from benchmarks import verl_job
from benchmarks.ray_cluster import RayCluster
from tests.support.jobs import SCRIPTS

SMALL_JOB = SCRIPTS / "ray_job.py"
SMALL_NODE = "--ray-start=--num-cpus=2 --object-store-memory=100000000"


@pytest.fixture
def cluster(lab, require):
    require("nft", "iproute2 nftables", root=True)
    del lab.environment["GOODPUT_SNAPSHOT_DIR"]  # each machine has a memory of its own
    with RayCluster(lab.folder, lab.environment) as cluster:
        yield cluster


class Verl:
    """verl's GRPO under `--auto-attach`, and what must hold of it after any faults."""

    def __init__(self, cluster, lab):
        self.cluster = cluster
        self.lab = lab

    def start(self, settings="", flags="", *, nodes=1, spares=0, prompts=2048):
        self.cluster.environment |= verl_job.prepare(self.lab.folder, prompts)
        self.cluster.run(
            [f"--ray-start={verl_job.resources(2 // nodes)}", "--auto-attach", *flags.split()],
            [*verl_job.command(nodes), *settings.split()],
            nodes,
            spares,
        )

    def faults(self):
        return [each for each in self.lab.report()["incidents"] if not each["planned"]]

    def prompts(self):
        """Those of each step, as it was last done."""
        return {each["step"]: set(map(tuple, each["prompts"])) for each in self.cluster.notes("batch")}

    def assert_sound(self, steps, *, is_on_policy=True):
        notes = self.cluster.notes
        used = [prompt for prompts in self.prompts().values() for prompt in prompts]
        assert len(used) == len(set(used)) == steps * verl_job.PROMPTS_IN_A_STEP
        syncs = notes("sync")
        for rollout in notes("rollout"):
            earlier = [
                each for each in syncs if each["time"] < rollout["time"] and each["version"] == rollout["version"]
            ]
            assert earlier[-1]["digest"] == rollout["digest"]
        if is_on_policy:  # by verl's own comparison of the engine's probabilities with the trainer's
            assert max(each["gap"] for each in notes("step")) < 1e-5
        report = self.lab.report()
        assert report["steps"]["completed"] == steps
        assert all(each["steps_lost"] <= 1 for each in report["incidents"])
        return report


@pytest.fixture
def verl(cluster, lab):
    if not verl_job.PACKAGES.exists():
        pytest.skip("needs verl: make .venv/.stacks")
    return Verl(cluster, lab)
