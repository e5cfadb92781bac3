"""Where a node's domain comes from, and how ranks and copies are placed by it."""

import itertools
import os
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from goodput.config import command_line
from goodput.harness.agent.domain import has_given_rank, with_domain
from goodput.scheduler.pool import NodeRange, assign_backups, assign_group_ranks, split_blocks
from goodput.scheduler.slurm import environment as slurm_env
from tests.support.nvml import StandInNvml

layouts = st.text("abc", min_size=1, max_size=14).map(lambda text: {f"n{n}": each for n, each in enumerate(text)})


@given(layouts, st.integers(1, 14))
def test_each_copy_is_in_another_domain_if_there_is_one_and_the_load_is_even(domains, count):
    active, spares = list(domains)[:count], list(domains)[count:]
    backups = assign_backups(active, spares, domains, {})
    assert set(backups) == (set(active) if len(domains) > 1 else set())
    for node, backup in backups.items():
        assert backup != node
        assert domains[backup] != domains[node] or len(set(domains.values())) == 1
    home, most = Counter(domains[name] for name in active).most_common(1)[0]
    outside = sum(domain != home for domain in domains.values())
    assert max(Counter(backups.values()).values(), default=0) <= (-(-most // outside) if outside else 1)


@given(layouts, st.integers(2, 14))
def test_with_room_for_one_copy_on_each_node_every_node_still_has_a_backup(domains, count):
    active, spares = list(domains)[:count], list(domains)[count:]
    backups = assign_backups(active, spares, domains, dict.fromkeys(domains, 1))
    assert len(set(backups.values())) == len(active) or len(domains) == 1
    assert all(node != backup for node, backup in backups.items())


def test_with_no_topology_a_copy_is_on_the_next_node_or_a_lone_nodes_on_a_spare():
    assert assign_backups(["x", "y", "z"], ["s"], {}, {}) == {"x": "y", "y": "z", "z": "x"}
    assert assign_backups(["x"], ["s", "t"], {}, {}) == {"x": "s"}


@given(layouts, st.integers(1, 14))
def test_at_the_first_start_the_first_nodes_work_with_each_domains_side_by_side(domains, most):
    active = assign_group_ranks([], list(domains), NodeRange(1, most), domains)
    assert sorted(active) == sorted(list(domains)[:most])
    runs = [domain for domain, _ in itertools.groupby(domains[name] for name in active)]
    assert len(runs) == len(set(runs))


@given(layouts, st.integers(2, 4), st.integers(1, 4), st.data())
def test_blocks_are_whole_where_they_can_be_and_stay_so(domains, multiple, blocks, data):
    size = NodeRange(multiple, blocks * multiple, multiple)

    def whole_blocks(nodes):
        return min(sum(count // multiple for count in Counter(map(domains.get, nodes)).values()), blocks)

    first = assign_group_ranks([], list(domains), size, domains)
    assert len(first) == size.usable(len(domains))
    split = len(split_blocks(first, multiple, domains))
    assert len(first) // multiple - split == whole_blocks(domains)

    left = data.draw(st.lists(st.sampled_from(list(domains)), unique=True))
    second = assign_group_ranks(first, left, size, domains)
    assert len(set(second)) == len(second)
    assert set(second) <= set(left)
    if first and split < len(first) // multiple:
        assert len(split_blocks(second, multiple, domains)) <= split
    if first and not split:
        assert len(second) == multiple * whole_blocks(left)
    for at in range(0, min(len(first), len(second)), multiple):
        if set(block := first[at : at + multiple]) <= set(left):
            assert second[at : at + multiple] == block


def test_a_node_of_last_resort_is_called_last_even_from_the_same_domain():
    domains = {"a1": "a", "a2": "a", "a3": "a", "b1": "b"}
    assert assign_group_ranks(["a1", "a2"], ["a1", "b1", "a3"], NodeRange(2, 2), domains) == ["a1", "a3"]
    assert assign_group_ranks(["a1", "a2"], ["a1", "b1", "a3"], NodeRange(2, 2), domains, {"a3"}) == ["a1", "b1"]


@pytest.mark.parametrize(
    ("address", "pattern", "node", "domain"),
    [
        ("core.leaf3.n17", "switch.switch.node", "n17", "leaf3"),
        ("b8.n17", "block.node", "n17", "b8"),
        ("core.leaf3.n17.lab.org", "switch.switch.node", "n17.lab.org", "leaf3"),
        ("core.row1.rack2.n17", "switch.switch.node", "n17", "row1.rack2"),
        (".leaf3.n17", "switch.switch.node", "n17", "leaf3"),
        ("..n17", "switch.switch.node", "n17", None),
        ("n17.lab.org", "node", "n17.lab.org", None),
    ],
)
def test_slurms_address_gives_the_domain(address, pattern, node, domain):
    environ = {"SLURM_TOPOLOGY_ADDR": address, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern, "SLURMD_NODENAME": node}
    assert slurm_env.domain(environ) == domain


def test_slurms_list_of_nodes_is_expanded_in_order():
    hosts = slurm_env.step_hosts({"SLURM_STEP_NODELIST": "gpu[08-10,12],big,r[1-2]n[1-2]"})
    assert hosts == ["gpu08", "gpu09", "gpu10", "gpu12", "big", "r1n1", "r1n2", "r2n1", "r2n2"]


@pytest.mark.parametrize(("variable", "flags", "domain"), [("", "", "leaf"), ("r1", "", "r1"), ("r1", "None", None)])
def test_the_setting_outranks_slurm(monkeypatch, variable, flags, domain):
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", "leaf.n1")
    monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", "switch.node")
    monkeypatch.setenv("GOODPUT_DOMAIN", variable)
    job = command_line.parse([*[f"--domain={flags}"] * bool(flags), __file__])
    assert with_domain(job).settings.domain == domain


@pytest.mark.parametrize(
    ("flags", "environ", "is_given"),
    [
        ("--node-rank=1 --master-addr=n1", {"JOB_COMPLETION_INDEX": "1"}, True),
        ("--rdzv-backend=c10d --rdzv-endpoint=n1 --rdzv-conf=seat=1", {}, True),
        ("--rdzv-backend=c10d --rdzv-endpoint=n1 --rdzv-conf=seat=1", {"JOB_COMPLETION_INDEX": "1"}, False),
        ("--rdzv-backend=c10d --rdzv-endpoint=n1", {}, False),
        ("", {"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}, False),
    ],
)
def test_a_schedulers_numbers_are_not_the_users_ranks(monkeypatch, flags, environ, is_given):
    monkeypatch.delenv("PET_MASTER_PORT", raising=False)
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert has_given_rank(command_line.parse(["--nnodes=2", *flags.split(), __file__])) is is_given


def test_nvml_gives_a_domain_only_once_the_gpus_have_joined_a_cluster(tmp_path, require):
    require("gcc", "gcc")
    gpus = StandInNvml(tmp_path)
    code = "import sys\nfrom goodput.monitors.gpu.fabric import *\nfor _ in sys.stdin: print(nvlink_domain())"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-uc", code], env=os.environ | gpus.environment, **options) as child:

        def domain(**values):
            gpus.set(1, **values)
            child.stdin.write("\n")
            return child.stdout.readline().strip()

        assert domain() == "None"
        assert domain(fabric_state=3, fabric_cluster=0, fabric_clique=7) == "None"
        assert domain(fabric_state=2, fabric_cluster=0xAB) == "None"
        assert domain(fabric_state=3) == "ab000000-0000-0000-0000-000000000000.7"
