"""Where each role listens: small files in the run directory, which outlast any restart and any leader."""

from collections.abc import Collection

import msgspec

from goodput.store.run_dir import RunDir
from goodput.utils.log import ignoring


class Address(msgspec.Struct, frozen=True, order=True):
    """Where one rank of one replica of a role listens."""

    replica: int
    rank: int
    node: str
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def register(job: RunDir, role: str, address: Address) -> None:
    job.store.make_folder(_folder(role))
    job.store.write(_key(role, address), msgspec.json.encode(address))


def register_if_absent(job: RunDir, role: str, address: Address) -> None:
    """Leaves a successor's address alone."""
    try:
        job.store.read(_key(role, address))
    except FileNotFoundError:
        register(job, role, address)


def unregister(job: RunDir, role: str, replica: int, nodes: Collection[str] | None) -> None:
    """Remove a replica's addresses. A node that was cut off gives `nodes`, so as not to remove its successor's."""
    with ignoring(OSError):
        for address in find(job, role, replica):
            if nodes is None or address.node in nodes:
                job.store.delete(_key(role, address))


def find(job: RunDir, role: str, replica: int | None = None) -> list[Address]:
    found = []
    for name in job.store.list(_folder(role)):
        if replica is None or name.startswith(f"{replica}-"):
            with ignoring(OSError, msgspec.DecodeError):  # removed this moment
                found.append(msgspec.json.decode(job.store.read(f"{_folder(role)}/{name}"), type=Address))
    return sorted(found)


def _folder(role: str) -> str:
    return f"roles/{role}/addresses"


def _key(role: str, address: Address) -> str:
    return f"{_folder(role)}/{address.replica}-{address.rank}.json"
