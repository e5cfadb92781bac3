"""The other layouts of `benchmarks.gpu`, on gloo."""

import sys

import pytest

from tests.jobs.gpu.test_benchmark import ROOT, assert_recovers, rows


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "groups"])
def test_recovery(lab, layout):
    assert_recovers(lab, layout)


def test_standbys(lab):
    assert [ours.partition("; ")[2] for _, ours, *_ in rows(lab, "standbys")[2:4]] == ["bit-identical"] * 2


def test_the_frameworks(lab):
    found = lab.start(sys.executable, "-m", "benchmarks.gpu", "frameworks", env={"PYTHONPATH": str(ROOT)}).wait()
    assert found.count("in_place, exact: True") == 6
