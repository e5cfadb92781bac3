"""The snapshots in this node's memory, its workers' and a peer's: keep, check, serve and copy them."""

import asyncio
import contextlib
import errno
import functools
import shutil
import socket
import time
from collections.abc import Callable, Collection
from pathlib import Path

from goodput.checkpoint.format.contents import verify_checkpoint, verify_snapshot
from goodput.checkpoint.snapshot import peer
from goodput.checkpoint.snapshot.buffers import COPY_SLOTS, MemoryBudget
from goodput.checkpoint.snapshot.memory_tier import WEIGHTS, MemoryTier, read_snapshot_id, slot_name
from goodput.checkpoint.snapshot.peer import PeerServer
from goodput.checkpoint.snapshot.records import ShardLocation, SnapshotId, SnapshotShard
from goodput.checkpoint.storage.checkpoints import write_part, write_trial_part
from goodput.errors import CorruptCheckpointError, GoodputError
from goodput.harness.control.network import Interface
from goodput.harness.control.retries import RETRY_DELAYS, STALL_TIMEOUT
from goodput.harness.protocol import commands
from goodput.harness.protocol.commands import Address
from goodput.store.location import Location
from goodput.utils.aio import create_task, to_daemon_thread, until_stalled
from goodput.utils.log import ignoring
from goodput.utils.threads import map_in_threads

OnBytes = Callable[[int], None]


class SnapshotFiles:
    """The file and network operations behind a `SnapshotStore`. Most of them block."""

    def __init__(
        self, tier: MemoryTier, budget: MemoryBudget, secret: Callable[[], bytes], interface: Interface | None
    ) -> None:
        """With an `interface`, it serves the snapshots to other nodes there."""
        self.found_at_start = _read_shards(tier)
        self.address: Address | None = None
        self._tier = tier
        self._budget = budget
        self._secret = secret
        self._server: PeerServer | None = None
        self._copying: dict[socket.socket, Address] = {}
        if interface:
            listener = interface.listen()
            folders = (tier.path, tier.overflow)
            self._server = PeerServer(listener, secret, (*folders, *(folder / WEIGHTS for folder in folders)))
            self.address = interface.advertised, listener.getsockname()[1]

    def folder(self, rank: int, slot: int) -> str:
        return str(self._tier.path / slot_name(rank, slot))

    def discard(self, shard: SnapshotShard) -> None:
        self._tier.discard(shard)

    def remove_slots(self, is_unneeded: Callable[[int, int], bool]) -> None:
        for rank, slot, folder in self._tier.slots():
            if is_unneeded(rank, slot):
                shutil.rmtree(folder, ignore_errors=True)

    def has_room_for(self, slots: int) -> bool:
        """Judged by the size of the slots that are there."""
        return slots * self._budget.used() <= self._budget.limit * len(list(self._tier.slots()))

    def publish(self, snapshot: SnapshotId, places: dict[int, ShardLocation]) -> None:
        if self._server:
            self._server.directory.publish(snapshot, places)

    def verify(self, shards: list[SnapshotShard]) -> None:
        verify_snapshot(_folders(shards), shards[0].version.world_size)
        _verify_copies(shards)

    def verify_checkpoint(self, folder: Location, share: tuple[int, int], on_bytes: OnBytes, *, tensors: bool) -> int:
        return verify_checkpoint(folder, share, on_bytes, tensors=tensors).step

    def write(self, staging: Location, shards: list[SnapshotShard], on_bytes: OnBytes) -> None:
        write_part(staging, _folders(shards), on_bytes)
        _verify_copies(shards, on_bytes)  # afterwards, so that damage at any time until now refuses the checkpoint

    def write_trial(self, staging: Location, number: int) -> None:
        write_trial_part(staging, number, self._tier.owner_file)

    async def copy(self, address: Address, originals: list[SnapshotShard], copies: list[SnapshotShard]) -> None:
        """Each over a connection of its own, since one cannot fill a fast network."""
        copying = (self._copy(address, *pair) for pair in zip(originals, copies, strict=True))
        if errors := [error for error in await asyncio.gather(*copying, return_exceptions=True) if error]:
            for copy in copies:
                await to_daemon_thread(functools.partial(shutil.rmtree, copy.folder, ignore_errors=True))
            raise errors[0]

    def cancel_copies(self, address: Address | None) -> None:
        """A peer without power never closes its connections, and until they time out no newer copy is made."""
        for connection, source in self._copying.items():
            if address in (None, source):
                with ignoring(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    async def _copy(self, address: Address, original: SnapshotShard, copy: SnapshotShard) -> None:
        def receive() -> None:
            with contextlib.closing(peer.Peer(address, self._secret(), connection)) as source:
                source.copy_slot(original.folder, original.rank, Path(copy.folder), self._budget)
            # Its id is copied last, and a worker removes that before it fills the slot again.
            if read_snapshot_id(Path(copy.folder), copy.rank) != copy.version:
                raise OSError(errno.ESTALE, "the snapshot was overwritten while it was copied")

        with peer.new_socket(address) as connection:
            self._copying[connection] = address
            try:
                await to_daemon_thread(receive)
            finally:
                del self._copying[connection]


def _read_shards(tier: MemoryTier) -> list[SnapshotShard]:
    for delay in RETRY_DELAYS:
        with ignoring(OSError):
            return tier.shards()
        time.sleep(delay)
    try:
        return tier.shards()
    except OSError as error:
        raise GoodputError(
            f"{error.filename or tier.path} may hold a snapshot, but cannot be read now ({error.strerror}); "
            "mend that storage, and run the same command again"
        ) from error


def _verify_copies(shards: list[SnapshotShard], on_bytes: OnBytes = lambda _: None) -> None:
    for _ in map_in_threads(lambda shard: peer.verify_copy(Path(shard.folder), on_bytes), shards):
        pass


def _folders(shards: list[SnapshotShard]) -> dict[int, Path]:
    return {shard.rank: Path(shard.folder) for shard in shards}


class SnapshotStore:
    """Knows which slot holds what. A shard stays untouched from when it is added until the leader releases it."""

    def __init__(self, files: SnapshotFiles, own_slots: int, locate: Callable[[str], Location] = Path) -> None:
        """Slots from `own_slots` on are for copies. `locate` finds the folders that the leader names."""
        self._locate = locate
        self.address = files.address
        self._files = files
        self._own_slots = own_slots
        self._shards = {(shard.rank, shard.slot): shard for shard in files.found_at_start}
        self._replicating = asyncio.Lock()

    @property
    def shards(self) -> list[SnapshotShard]:
        return list(self._shards.values())

    def add(self, shard: SnapshotShard) -> None:
        self._shards[shard.rank, shard.slot] = shard

    def release(self, is_released: Callable[[SnapshotShard], bool]) -> None:
        for shard in filter(is_released, self.shards):
            self._files.discard(self._shards.pop((shard.rank, shard.slot)))

    async def free_memory(self, ranks: Collection[int]) -> None:
        """Remove the empty slots that these ranks will not use. Only while no worker runs."""
        await self._remove_empty(lambda rank, slot: slot < self._own_slots and rank not in ranks)

    def free_copy_slots(self) -> None:
        """This node's own ranks need the memory of the empty ones."""
        if not self._replicating.locked():
            create_task(self._free_copy_slots())

    def cancel_replication(self) -> None:
        self._files.cancel_copies(None)

    async def handle(self, command: commands.SnapshotCommand) -> object:
        files = self._files
        match command:
            case commands.VerifySnapshot(shards):
                self._require(shards)
                await to_daemon_thread(lambda: files.verify(shards), STALL_TIMEOUT)
            case commands.PublishLocations(snapshot, places):
                files.publish(snapshot, places)
            case commands.VerifyCheckpoint(folder, share, tensors):
                verify = functools.partial(files.verify_checkpoint, self._locate(folder), share, tensors=tensors)
                return await until_stalled(verify, STALL_TIMEOUT)
            case commands.WriteShards(staging, shards):
                self._require(shards)
                await until_stalled(functools.partial(files.write, self._locate(staging), shards), STALL_TIMEOUT)
            case commands.WriteTrial(staging, number):
                await to_daemon_thread(lambda: files.write_trial(self._locate(staging), number), STALL_TIMEOUT)
            case commands.ReplicateSnapshot():
                async with self._replicating:  # one that the leader has given up may still be writing to a slot
                    return await self._replicate(command)
            case commands.CancelReplication(address):
                files.cancel_copies(address)
        return None

    def _require(self, shards: list[SnapshotShard]) -> None:
        for shard in shards:
            if self._shards.get((shard.rank, shard.slot)) != shard:
                raise CorruptCheckpointError(f"the shard of rank {shard.rank} is no longer there")

    async def _replicate(self, command: commands.ReplicateSnapshot) -> list[SnapshotShard]:
        if command.slots_needed and not await to_daemon_thread(lambda: self._files.has_room_for(command.slots_needed)):
            return []
        ranks = {shard.rank for shard in command.shards}
        copy_slots = range(self._own_slots, self._own_slots + COPY_SLOTS)
        self.release(lambda each: each.slot in copy_slots and each.rank in ranks and each.version not in command.keep)
        copies = []
        for shard in command.shards:
            holders = {slot: self._shards.get((shard.rank, slot)) for slot in copy_slots}
            same = [slot for slot, holder in holders.items() if holder and holder.version == shard.version]
            if not (usable := same or [slot for slot, holder in holders.items() if holder is None]):
                raise OSError(errno.EBUSY, f"both slots for copies of rank {shard.rank} are in use")
            self._shards.pop((shard.rank, usable[0]), None)
            copies.append(
                SnapshotShard(shard.version, shard.rank, usable[0], self._files.folder(shard.rank, usable[0]))
            )
        held = ranks.union(command.other_ranks)
        await self._remove_empty(lambda rank, slot: slot in copy_slots and rank not in held)
        await self._files.copy(command.address, command.shards, copies)
        for copy in copies:
            self.add(copy)
        return copies

    async def _free_copy_slots(self) -> None:
        async with self._replicating:
            await self._remove_empty(lambda _, slot: slot >= self._own_slots)

    async def _remove_empty(self, is_unneeded: Callable[[int, int], bool]) -> None:
        in_use = set(self._shards)
        await to_daemon_thread(
            lambda: self._files.remove_slots(lambda rank, slot: (rank, slot) not in in_use and is_unneeded(rank, slot))
        )
