"""Three racks in a real Slurm's topology.conf, with each node in a network namespace of its own."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.support.jobs import GOODPUT, TRAINER, wait_until
from tests.support.machines import PATIENT, until_states
from tests.support.slurm import Slurm

STEPS = 40
# Neighbours by name are in different racks, so that Slurm's own order would not do.
TOPOLOGY = """\
SwitchName=rack-a Nodes=n[1,3]
SwitchName=rack-b Nodes=n[2,4]
SwitchName=rack-c Nodes=n[5,6]
SwitchName=core Switches=rack-a,rack-b,rack-c
"""


@pytest.fixture
def racks(lab, require):
    require("slurmctld", "slurm-wlm munge iproute2", root=True)
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # short, because it holds unix sockets
    slurm = Slurm(lab, folder, {"SLURM_BRIDGE": "1", "SLURM_TOPOLOGY": TOPOLOGY, "GLOO_SOCKET_IFNAME": "eth0"})
    try:
        slurm("up", 6)
        yield slurm
    finally:
        slurm("down")
        shutil.move(folder, lab.folder / "slurm")  # for its logs


def test_a_rack_loses_power_and_the_job_resumes_from_memory_bit_for_bit(lab, racks, unbroken):
    flags = ["--nodes=4", "--spares=2", "--node-multiple=2", "--snapshot-every=1", "--partition=low"]
    flags += [f"--rdzv-conf={PATIENT}", f"--run-dir={lab.run_dir}"]
    script = [TRAINER, f"--out={lab.out}", f"--steps={STEPS}", "--step-seconds=0.1", f"--until={lab.folder / 'go'}"]
    racks("on", "ctl", *GOODPUT, "submit", *flags, *script)
    until_states(lab, n5="spare", n6="spare")
    wait_until(lambda: lab.reached(STEPS - 2), "the last step")
    assert lab.ledger("attempt_started")[0]["nodes"] == ["n1", "n3", "n2", "n4"]
    for node in ("n2", "n4"):
        racks("crash", node)
    wait_until(lambda: len(lab.events("attached", attempt=1)) == 4, "the restart")
    assert not lab.checkpoints()
    (lab.folder / "go").touch()
    wait_until(lambda: lab.ledger("ended"), "the job to end")

    assert lab.ledger("attempt_started")[1]["nodes"] == ["n1", "n3", "n5", "n6"]
    assert lab.digests() == unbroken(STEPS, ranks=4)
    (incident,) = lab.report()["incidents"]
    assert (incident["nodes"], incident["domains"], incident["restored_from"]) == (["n2", "n4"], ["rack-b"], "memory")
    status = lab.goodput("status", lab.run_dir).wait()
    assert "n2  rack-b  lost" in status
    assert "(domain rack-b)" in status


def test_the_links_are_checked_under_srun_with_no_flags(racks):
    report = json.loads(racks("on", "ctl", "srun", "--nodes=3", *GOODPUT, "check", "--peers", "--format=json"))
    assert (report["nodes"], report["pairs"], report["findings"]) == (3, 3, [])
