"""Domains in the scorecard and the planner."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goodput.analysis.planner.nodes import SimBlockPool
from goodput.cli.main import main
from goodput.ledger import events
from goodput.scheduler.pool import NodeRange, assign_group_ranks
from tests.unit.fleet.ledgers import DAY, Story, ask, refusal

DOMAINS = {"a1": "a", "a2": "a", "b1": "b", "b2": "b"}


@pytest.fixture
def run(tmp_path):
    """Rack b goes down three times, and a1 once by itself."""
    story = Story(tmp_path / "run", ["a1", "a2", "b1", "b2"])
    for node in story.nodes:
        story.add(events.NodeChanged, node=node, state="active", domain=DOMAINS[node])
    for _ in range(3):
        story.train(DAY).fail("node_lost", "no_heartbeat", ["b1", "b2"], "replace_node", domains=["b"]).start(40)
    return story.train(DAY).lose("a1").end().write()


def test_an_outage_counts_against_the_domain_and_none_of_its_nodes(capsys, run):
    card = ask(capsys, "fleet", run)
    assert [(d["name"], d["nodes"], d["outages"], d["node_faults"]) for d in card["domains"]] == [
        ("b", 2, 3, 0),
        ("a", 2, 0, 1),
    ]
    assert [node["name"] for node in card["faulty_nodes"]] == ["a1"]
    assert main(["fleet", str(run)]) == 0
    assert "Domains  nodes  node-days  outages  node faults" in capsys.readouterr().out


def test_the_planner_measures_domains_apart_from_nodes(capsys, run):
    inputs = ask(capsys, "plan", "--from", run, "--duration=1d", "--spares=0")["inputs"]
    assert inputs["domain_nodes"]["value"] == 2
    assert inputs["domain_failure_rate"]["value"] == pytest.approx(1000 * 3 / 8, rel=0.01)
    assert inputs["failure_rate"]["value"] == pytest.approx(1000 * 1 / 16, rel=0.01)


def test_an_outage_costs_the_steps_since_a_checkpoint_only_if_the_job_has_no_other_domain(capsys):
    def lost_per_outage(domain_nodes):
        flags = (
            "--nodes=8 --failure-rate=0 --domain-failure-rate=200 --spares=0 --snapshot-every=1 --checkpoint-every=1h"
        )
        ours = ask(capsys, "plan", *flags.split(), f"--domain-nodes={domain_nodes}")["with_goodput"]
        return ours["seconds"]["lost_work"] / ours["actions"]["replace_node"]

    assert lost_per_outage(4) < 60
    assert lost_per_outage(64) > 1000


@pytest.mark.parametrize(("domain_nodes", "helps"), [(5, True), (4, False)])
def test_single_spares_help_only_where_they_fit_beside_a_block(capsys, domain_nodes, helps):
    flags = f"--nodes=8 --node-multiple=4 --domain-nodes={domain_nodes} --failure-rate=30 --spares=2 --rejoin=no"
    plan = ask(capsys, "plan", *flags.split())
    without, with_two = plan["by_spares"][0]["actions"]["requeue"], plan["with_goodput"]["actions"]["requeue"]
    assert (with_two < 0.7 * without) == helps


@given(st.integers(2, 3), st.integers(3, 7), st.integers(0, 6), st.lists(st.integers(0, 27), unique=True))
def test_the_planners_count_of_blocks_is_the_leaders(multiple, width, spares, failing):
    size = NodeRange(multiple, 3 * multiple, multiple)
    pool = SimBlockPool(28, size, spares, True, width)
    domains = {str(node): str(node // width) for node in range(28)}
    assert pool.allocate()
    for node in failing:
        pool.activate()
        assert len(pool.active) == pool.usable
        previous = list(map(str, sorted(pool.active)))
        pool.fail(node)
        available = list(map(str, [*pool.active, *pool._spares]))
        assert pool.usable == len(assign_group_ranks(previous, available, size, domains))
        if not pool.usable:
            break


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--node-multiple=3", "no multiple of"),
        ("--node-multiple=4 --domain-nodes=2", "does not fit"),
        ("--domain-failure-rate=1", "needs the size of a domain"),
        ("--node-multiple=4 --domain-nodes=6 --cluster-nodes=9", "only 1 block"),
    ],
)
def test_inputs_that_contradict_each_other_are_refused(capsys, flags, cause):
    assert cause in refusal(capsys, "plan", "--nodes=8", *flags.split())
