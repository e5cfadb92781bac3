from hypothesis import given
from hypothesis import strategies as st

from goodput.monitors.replicas import compare_replicas

STATE = {f"layer{n}": n for n in range(6)}


@given(st.integers(3, 40), st.data())
def test_any_minority_is_named_exactly(size, data):
    odd = data.draw(st.sets(st.integers(0, size - 1), min_size=1, max_size=(size - 1) // 2))
    sums = dict.fromkeys(range(size), STATE)
    for rank in odd:
        sums[rank] = STATE | {data.draw(st.sampled_from(list(STATE))): data.draw(st.integers(-3, -1))}
    (found,) = compare_replicas(sums, [range(size)] * 2)
    assert (found.ranks, found.outvoted) == (tuple(sorted(odd)), True)


def test_the_evidence_names_the_first_keys():
    (found,) = compare_replicas({0: STATE, 1: dict.fromkeys(STATE, 0), 2: STATE}, [(0, 1, 2)])
    assert found.evidence == "rank 1 differs from 2 other replicas in layer1, layer2, layer3 and 2 more"


def test_two_that_disagree_are_both_suspects_and_other_groups_are_left_alone():
    sums = {0: {"w": 1}, 1: {"w": 2}, 2: {"w": 1}, 3: {"w": 3}}
    (found,) = compare_replicas(sums, [(0, 2), (1, 3)])
    assert (found.ranks, found.outvoted, found.keys) == ((1, 3), False, ("w",))


def test_what_is_missing_is_not_a_difference():
    assert compare_replicas({0: STATE, 1: {"layer1": 1}, 2: {}}, [(0, 1, 2, 3), (4, 5), (0,)]) == []
