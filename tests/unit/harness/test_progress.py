import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goodput.harness.progress import Merger, Row, Windows, total
from goodput.harness.worker.meter import Meter
from goodput.harness.worker.page import MAX_PHASES, Page


def rows(count, **fields):
    return [Row(done, 1, time=float(done), seconds=1.0, **fields) for done in range(1, count + 1)]


def test_a_step_waits_for_its_slowest_rank_and_sums_its_tokens():
    merger = Merger(2)
    merger.add(0, rows(3, data=0.1, tokens=10))
    merger.add(1, rows(2, data=0.4, tokens=5, phases={"eval": 0.2}))
    assert [(r.done, r.data, r.tokens, r.phases) for r in merger.drain(3)] == [
        (d, 0.4, 15, {"eval": 0.2}) for d in (1, 2)
    ]


def test_a_rank_that_takes_no_steps_does_not_hold_the_others_back():
    merger = Merger(2)
    merger.add(1, rows(5))
    assert [row.done for row in merger.drain(5)] == [1, 2, 3]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 5)), min_size=1), st.floats(0, 50))
def test_each_step_counts_once_however_the_reports_interleave(batches, now):
    merger, reached, merged = Merger(3), [0, 0, 0], []
    for source, count in batches:
        merger.add(source, rows(reached[source] + count)[reached[source] :])
        reached[source] += count
        merged += merger.drain(now)
    merged += merger.drain(math.inf)
    assert [row.done for row in merged] == list(range(1, max(reached) + 1))
    assert sum(row.steps for row in merged) == max(reached)


def test_the_first_step_and_any_odd_one_get_windows_of_their_own():
    windows, closed = Windows(), []
    for done, seconds in enumerate([1, 1, 1, 9, 1, 1], 1):
        closed += windows.add(Row(done, 1, 0.0, seconds))
    assert [(window.steps, window.seconds) for window in closed + windows.close()] == [(1, 1), (2, 2), (1, 9), (2, 2)]


def test_a_reader_that_falls_behind_the_page_loses_no_step_and_no_token():
    page = Page.create(None)
    meter = Meter(page)
    meter.begin(0)
    for _ in range(5000):
        meter.tokens += 3
        meter.step_done()
    read = total(page.read_rows())
    assert (read.steps, read.tokens, page.fields.step, page.read_rows()) == (5000, 15000, 5000, [])


def test_nested_waits_count_once_and_endless_phase_names_are_bounded():
    page = Page.create(None)
    meter = Meter(page)
    meter.begin(0)
    meter.enter("data", True, 0)
    for index in range(3 * MAX_PHASES):
        meter.enter(f"shard {index}", True, 0)
        meter.exit()
    meter.exit()
    meter.step_done()
    (row,) = page.read_rows()
    assert row.data == pytest.approx(row.phases["data"])
    assert len(row.phases) == MAX_PHASES
