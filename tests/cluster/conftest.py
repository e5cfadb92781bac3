import pytest

from tests.cluster.machines import Machines


@pytest.fixture
def machines(lab, require):
    require("ip", "iproute2", root=True)
    require("nft", "nftables", root=True)
    machines = Machines(lab)
    yield machines
    machines.close()
