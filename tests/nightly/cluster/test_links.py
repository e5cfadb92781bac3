"""Bad links among nodes in network namespaces: `goodput check --peers`, and the same check after a job's hang."""

import pytest

from benchmarks import links
from goodput.monitors.checks.links import MOST_ROUNDS
from tests.support.jobs import wait_until
from tests.support.machines import PATIENT, until_states

STEPS = 40


@pytest.fixture
def network(tmp_path, require):
    require("tc", "iproute2", root=True)
    require("nft", "nftables", root=True)
    with links.cluster(tmp_path) as network:
        yield network


@pytest.mark.parametrize("case", links.CASES)
def test_the_fault_is_named_and_nothing_else(network, case):
    links.CASES[case].inject(network)
    report, _ = links.check(network)
    assert links.findings(report) == [links.CASES[case].finding], report
    assert report["rounds"] <= MOST_ROUNDS


def test_a_sound_cluster_under_load_is_not_blamed(network):
    with links.under_load(network):
        report, _ = links.check(network)
    assert (report["findings"], report["pairs"]) == ([], 28)
    assert report["passed"] > 0


def test_after_a_hang_with_no_culprit_an_end_of_the_dead_link_goes_to_a_spare(lab, machines, unbroken):
    flags = f"--nnodes 3 --snapshot-every 1 --hang-timeout 10 --rdzv-conf {PATIENT}"
    script = f"--steps {STEPS} --step-seconds 0.03 --fault sleep,step=20,attempt=0,seconds=3"
    for rank, name in enumerate(("n1", "n2", "n3", "n4")):
        machines.train(name, f"{flags},seat={rank}", script)
    until_states(lab, n1="active", n2="active", n3="active", n4="spare")
    wait_until(lambda: lab.events("fault"), "step 20")
    machines.drop("n2", "n3")
    for agent in machines.agents.values():
        agent.wait()
    (incident,) = lab.report()["incidents"]
    assert (incident["cause"], incident["nodes"], incident["action"]) == ("link_dead", ["n3"], "replace_node")
    assert "the link between n2 and n3 is dead" in incident["evidence"][0]
    assert lab.ledger("attempt_started")[-1]["nodes"] == ["n1", "n2", "n4"]
    assert lab.digests() == unbroken(STEPS, ranks=3)
