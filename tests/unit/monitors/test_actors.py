"""Who holds up a Ray job, and the table of an actor's calls."""

import importlib.metadata
import time

import pytest

from goodput.config.command_line import parse
from goodput.errors import UsageError
from goodput.harness.protocol.actors import ANY_CALL, CallTable
from goodput.monitors.hangs.actors import DRIVER, Actor, ActorStatus, OpenCall, find_holdup, waits_for_its_agent
from goodput.monitors.hangs.rank_status import Frame, RankStatus

COLLECTIVE = [Frame("torch/distributed/distributed_c10d.py", 1, "all_reduce")]


def actor(name, *calls, rank=None, stack=None):
    status = RankStatus(rank=rank or 0, state="sleeping", moved_at=0.0, stack=stack)
    return ActorStatus(Actor(name, group=name, rank=rank), "n1", hash((name, rank)), status, list(calls))


def culprits(*statuses):
    return [(each.actor.name, each.actor.rank) for each in find_holdup(statuses, 20, 25).culprits]


def test_waits_are_followed_to_their_end_and_a_call_that_has_always_been_open_is_passed_over():
    assert culprits(
        actor("Runner", OpenCall("run", 900, ["rollout"])),
        actor("Loop", OpenCall("rollout", 22, ["generate"])),
        actor("Engine", OpenCall("generate", 21)),
        actor("Server", OpenCall("serve", 900)),
    ) == [("Engine", None)]


def test_a_call_that_was_looked_at_a_moment_later_is_still_the_one_that_is_waited_for():
    caller = actor("Sampler", OpenCall("sample", 21, ["use"]))
    assert culprits(caller, actor("Tool", OpenCall("use", 21.1))) == [("Tool", None)]


@pytest.mark.parametrize("calls", [[OpenCall("update", 21)], []], ids=["is stuck", "has left its call"])
def test_the_rank_outside_the_collective(calls):
    waiting = [actor("Learner", OpenCall("update", 21), rank=rank, stack=COLLECTIVE) for rank in (0, 2)]
    assert culprits(*waiting, actor("Learner", *calls, rank=1)) == [("Learner", 1)]


def test_the_driver_is_named_only_if_no_call_is_open_and_nobody_in_a_cycle():
    assert culprits(actor(DRIVER), actor("Engine", OpenCall("poll", 1))) == [(DRIVER, None)]
    assert culprits(actor(DRIVER), actor("A", OpenCall("a", 21, ["b"])), actor("B", OpenCall("b", 21, ["a"]))) == []


def test_calls_that_overlap_count_once_and_another_process_can_read_them(tmp_path):
    table = CallTable(tmp_path)
    began = table.begin("generate")
    table.begin("generate")
    table.sent("score")
    reader = CallTable(tmp_path)
    assert [(each.name, each.sent) for each in reader.open_calls(time.monotonic())] == [("generate", ["score"])]
    table.end("generate")
    ended = table.end("generate")
    assert reader.seconds(ended + 5) == pytest.approx(dict.fromkeys((ANY_CALL, "generate"), ended - began))


def test_more_methods_than_rows_share_the_last(tmp_path):
    table = CallTable(tmp_path)
    for number in range(400):
        table.begin(f"é{number}" * 30)
        table.end(f"é{number}" * 30)
    assert "(further calls)" in table.seconds(0) and table.open_calls(0) == []


@pytest.mark.parametrize(("version", "message"), [(None, "Ray, which is not installed"), ("3.0.0", "know Ray 3.0.0")])
def test_a_missing_or_unknown_ray_is_named(monkeypatch, version, message):
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: real(name) if name != "ray" else version or real("-x")
    )
    with pytest.raises(UsageError, match=message):
        parse(["--ray", __file__])


def test_a_group_that_goodput_holds_is_not_hung_unless_one_of_its_ranks_is_elsewhere():
    learners = [actor("Learner", OpenCall("update", 21), rank=rank) for rank in (0, 1)]
    everyone = [actor(DRIVER), *learners]
    for learner in learners:
        assert not waits_for_its_agent(everyone)
        learner.status.waits_for_agent = True
    assert waits_for_its_agent(everyone)
