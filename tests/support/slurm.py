"""A real Slurm cluster, on this machine."""

import re
import subprocess
from pathlib import Path

from tests.support.jobs import GOODPUT, TRAINER, wait_until
from tests.support.machines import PATIENT

CONF = """\
SlurmdTimeout=300
KillWait=30
MessageTimeout=10
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=low Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    def __init__(self, lab, folder, variables=None):
        self._lab, self._folder, self._variables = lab, folder, variables or {}

    def __call__(self, verb, *words):
        command = [Path(__file__).with_name("slurm-cluster"), verb, self._folder, *map(str, words)]
        environment = self._lab.environment | {"SLURM_EXTRA_CONF": CONF} | self._variables
        environment.pop("PET_MASTER_PORT", None)  # with a port, the nodes would not meet through Slurm
        done = subprocess.run(
            command, cwd=self._lab.folder, env=environment, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *flags):
        script = [TRAINER, f"--out={self._lab.out}", "--steps=1000000", "--step-seconds=0.05"]
        ours = [f"--rdzv-conf={PATIENT}", f"--run-dir={self._lab.run_dir}", "--partition", "low"]
        self.job = re.search(r"job (\d+)", self("on", "ctl", *GOODPUT, "submit", *ours, *flags, *script))[1]

    def show(self, field):
        return self("on", "ctl", "squeue", "--noheader", "--states=all", f"--jobs={self.job}", f"--format={field}")

    def until(self, state):
        wait_until(lambda: self.show("%T") == state, f"the job to be {state}")

    def release(self):
        """Skip the two minutes for which a requeued job is held, but not the second in which its credential is void."""
        self("on", "ctl", "scontrol", "update", f"JobId={self.job}", "StartTime=now+3")
