"""A real job whose rank is slow on one node only."""

from tests.support.jobs import free_port
from tests.support.machines import PATIENT

SCRIPT = """
import os, time
import torch, torch.distributed as dist
import goodput

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
run = goodput.attach({"model": model, "optimizer": optimizer})
for step in run.steps(1000000):
    time.sleep(float(os.environ["STEP_SECONDS"]))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


def test_a_straggler_that_persists_changes_places_with_a_spare_and_the_swap_is_kept(lab):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--rdzv-conf={PATIENT}"]
    script = lab.script(SCRIPT)
    leader, *_ = (
        lab.run(*flags, f"--node-rank={rank}", f"--node-name=n{rank}", script, ranks=1, env={"STEP_SECONDS": seconds})
        for rank, seconds in enumerate(["0.02", "0.4", "0.02"])
    )
    leader.until_said("with n1, which stays out")
    assert [each["nodes"] for each in lab.ledger("attempt_started")] == [["n0", "n1"], ["n0", "n2"]]
    incidents = [(each["kind"], each["cause"], each["nodes"]) for each in lab.ledger("incident")]
    assert incidents == [("straggler", "slow_rank", ["n1"]), ("drain", "straggler", ["n1"])]
    assert "0 steps lost" in leader.output
