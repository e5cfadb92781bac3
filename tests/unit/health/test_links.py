"""Which node, link or domain a survey blames, on modelled networks; and the command, on real processes."""

import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goodput.harness.leader.link_check import concerns, nodes_to_move
from goodput.ledger.events import RestartHistory
from goodput.monitors.checks.links import (
    MOST_ROUNDS,
    PROFILES,
    Finding,
    LinkSurvey,
    ProbeResult,
    Timing,
    survey_rounds,
)
from goodput.policy import AttemptProgress, Fault, SpareCapacity, decide
from tests.support.jobs import free_port


def at_rate(rate, excused=0.0):
    seconds = [1e-4 + size / rate for size in PROFILES["gloo"].sizes]
    return ProbeResult([Timing(each, each * (1 - excused)) for each in seconds], is_finished=True)


SOUND = at_rate(1e9)
DEFECTS = {"dead": ProbeResult(), "lossy": ProbeResult(SOUND.timings[:1]), "slow": at_rate(1e7)}
defects = st.sampled_from(list(DEFECTS))


def nodes(count):
    return [f"n{number}" for number in range(count)]


def survey(count, result_of, domains=None):
    checking = LinkSurvey(nodes(count), "gloo", domains or {})
    for pairs in checking.rounds():
        assert len(set(itertools.chain(*pairs))) == 2 * len(pairs)
        for pair in pairs:
            checking.record(pair, result_of(set(pair)))
    report = checking.report()
    assert report.rounds <= MOST_ROUNDS
    return report


def named(report):
    return [(each.what, each.defect, each.domains or each.nodes) for each in report.findings]


@pytest.mark.parametrize("count", [*range(2, 12), 63, 1024])
def test_the_survey_has_every_pair_of_a_small_job_and_the_ring_of_a_large_one(count):
    names = nodes(count)
    pairs = [pair for each in survey_rounds(names) for pair in each]
    wanted = itertools.combinations(names, 2) if count <= 8 else [*itertools.pairwise(names), (names[0], names[-1])]
    assert len(pairs) == len(set(pairs))
    assert set(wanted) <= set(pairs)
    assert survey(count, lambda _: SOUND).status == "pass"


@pytest.mark.parametrize("defect", DEFECTS)
def test_each_link_among_8_nodes_is_named(defect):
    for link in itertools.combinations(nodes(8), 2):
        report = survey(8, lambda pair, link=link: DEFECTS[defect] if pair == set(link) else SOUND)
        assert named(report) == [("link", defect, list(link))]


@given(st.integers(8, 70), st.data(), defects)
def test_bad_nodes_are_named_and_not_their_partners(count, data, defect):
    bad = data.draw(st.sets(st.sampled_from(nodes(count)), min_size=1, max_size=count // 8 + (defect != "slow")))
    report = survey(count, lambda pair: DEFECTS[defect] if pair & bad else SOUND)
    assert sorted(named(report)) == [("node", defect, [name]) for name in sorted(bad)]


def test_the_rounds_do_not_grow_with_the_job():
    reports = [survey(count, lambda pair: DEFECTS["dead"] if "n5" in pair else SOUND) for count in (128, 2048)]
    assert reports[0].rounds == reports[1].rounds
    assert named(reports[1]) == [("node", "dead", ["n5"])]


@pytest.mark.parametrize(("layout", "blamed"), [("aabbbccc", ["b"]), ("aaaabbbb", ["a", "b"])])
def test_a_domain_that_reaches_no_other_is_named(layout, blamed):
    domains = dict(zip(nodes(8), layout, strict=True))
    report = survey(8, lambda pair: DEFECTS["dead"] if sum(domains[n] == "b" for n in pair) == 1 else SOUND, domains)
    assert named(report) == [("domain", "dead", blamed)]


def test_links_between_domains_are_not_slow_beside_nvlink_but_a_node_whose_only_fault_is_outward_is_named():
    domains = dict(zip(nodes(8), "aaaaaabb", strict=True))

    def result_of(pair, bad=""):
        is_inside = len({domains[name] for name in pair}) == 1
        return SOUND if is_inside else DEFECTS["dead"] if bad in pair else at_rate(5e7)

    assert survey(8, result_of, domains).status == "pass"
    assert named(survey(8, lambda pair: result_of(pair, "n7"), domains)) == [("node", "dead", ["n7"])]


def test_a_node_that_is_short_of_cores_is_not_blamed():
    assert survey(8, lambda pair: at_rate(1e7, excused=0.99) if "n3" in pair else SOUND).status == "pass"
    report = survey(8, lambda pair: ProbeResult(excuse="too busy") if "n3" in pair else SOUND)
    assert (report.status, report.findings, min(report.doubts)) == ("warn", [], "n0 and n3: too busy")


def test_a_mishap_that_does_not_repeat_blames_nobody():
    draw = random.Random(0)
    for _ in range(100):
        mishaps = {frozenset(draw.sample(nodes(8), 2)): DEFECTS[draw.choice(list(DEFECTS))] for _ in range(2)}
        assert survey(8, lambda pair, mishaps=mishaps: mishaps.pop(frozenset(pair), SOUND)).status == "pass"


def test_one_end_of_each_link_moves_and_an_end_that_two_share_is_enough():
    links = [Finding("link", "dead", list(ends), "") for ends in ("ab", "bc", "de")]
    assert nodes_to_move(links, lambda name: (name == "d",)) == ["b", "d"]


def test_a_fault_between_the_job_and_its_spares_does_not_explain_a_hang():
    domains = {"a1": "a", "a2": "a", "b1": "b"}
    for finding in (Finding("domain", "dead", ["a1", "a2"], "", ["a"]), Finding("link", "dead", ["a1", "b1"], "")):
        assert not concerns(finding, ["a1", "a2"], domains)
        assert concerns(finding, ["a1", "b1"], domains)


@pytest.mark.parametrize(
    ("cause", "nodes", "actions"),
    [
        ("link_dead", SpareCapacity(can_replace=True), ["replace_node"]),
        ("link_dead", SpareCapacity(can_shrink=True), ["restart", "resize"]),
        ("link_lossy", SpareCapacity(), ["restart", "requeue"]),
        ("link_slow", SpareCapacity(), ["restart", "restart"]),
    ],
)
def test_with_no_spare_a_link_gets_one_more_try(cause, nodes, actions):
    history = RestartHistory()
    for action in actions:
        decision = decide(Fault("hang", cause, "", nodes=["n1"]), AttemptProgress(5, 1.0), history, nodes, None)
        assert decision.action == action
        history = decision.history


def test_the_command_checks_the_nodes_that_come_and_names_the_one_that_does_not(lab):
    flags = ["check", "--peers", "--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    flags += ["--rdzv-conf=last_call_timeout=0.1", "--format=json"]
    first, second = (lab.goodput(*flags, f"--node-rank={rank}", f"--node-name=n{rank}") for rank in (0, 1))
    report = json.loads(first.wait(1))
    assert (report["passed"], report["backend"]) == (1, "gloo")
    assert [each["nodes"] for each in report["findings"]] == [["node rank 2"]]
    assert "the link of node rank 2 is dead" in second.wait(1)
    assert "needs two nodes or more" in lab.goodput("check", "--peers").wait(2)
