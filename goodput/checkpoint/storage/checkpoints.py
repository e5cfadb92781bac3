"""A folder of checkpoints, on a file system or in a bucket: how one is put together, and which are deleted."""

import abc
import contextlib
import fnmatch
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import xxhash

from goodput.checkpoint.format.contents import add_rank, describe_rank, read_values
from goodput.checkpoint.format.index import SHARES, Index, Shares, unequal_shares
from goodput.checkpoint.format.manifest import (
    FORMAT,
    INDEX,
    MANIFEST,
    MAX_JSON_BYTES,
    Manifest,
    Table,
    files_of,
    read_limited,
    table_file,
)
from goodput.errors import CorruptCheckpointError, is_transient
from goodput.store.location import Location, RemotePath, store_at
from goodput.utils.log import logger
from goodput.utils.threads import map_in_threads, run_in_daemon_thread

P = TypeVar("P", Path, RemotePath)


class CheckpointHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The head of a manifest: who wrote a checkpoint, and when."""

    step: int
    world_size: int
    run: str
    epoch: int
    attempt: int
    time: float = 0.0
    milestone: bool = False
    run_dir: str = ""


def is_milestone(time: float, earlier: Sequence[CheckpointHeader], run_began: float, keep_every: float) -> bool:
    """Whether `keep_every` has passed since the last milestone or, before the first, since the run began."""
    return time - max((header.time for header in earlier if header.milestone), default=run_began) >= keep_every


def expired(
    headers: Sequence[CheckpointHeader], newest: CheckpointHeader, keep: int, before_spike: int | None = None
) -> list[CheckpointHeader]:
    """What may go now that `newest` is committed. Another run's checkpoints never do."""
    if any(header.run == newest.run and header.epoch > newest.epoch for header in headers):
        return []  # this leader was replaced while it was paused, and its view is out of date
    older = sorted(
        (header for header in headers if header.run == newest.run and header.step <= newest.step),
        key=lambda header: header.step,
    )
    good = max(
        (header.step for header in older if before_spike is not None and header.step <= before_spike), default=None
    )
    return [header for header in older[:-keep] if not header.milestone and header.step != good]


class Part(msgspec.Struct):
    """The summary of some ranks' files. On disk, a second line has the keys of its index."""

    tables: dict[int, str] = {}
    """The checksum of each rank's table."""
    size: int = 0
    shares: list[Shares] = []
    index: Index = msgspec.field(default_factory=Index)

    def add(self, rank: int, table: Table, values: Mapping[str, msgspec.Raw]) -> bytes:
        """Returns the content of the rank's table file."""
        text = msgspec.json.encode(table)
        self.tables[rank] = xxhash.xxh3_64_hexdigest(text)
        self.size += len(text) + sum(file.size for file in table.values())
        self.shares.append(msgspec.json.decode(values.get(SHARES, b"{}"), type=Shares))
        add_rank(self.index, rank, table, values)
        return text

    def write(self, staging: Location) -> None:
        lines = msgspec.structs.replace(self, index=self.index.without_keys()), self.index.keys
        store_at(staging).write(f"part-{min(self.tables)}.json", msgspec.json.Encoder().encode_lines(lines))


def write_part(
    staging: Location, folders: Mapping[int, Path], on_bytes: Callable[[int], None] = lambda _: None
) -> None:
    """Copy these ranks' snapshot files into `staging`, durably, and leave their checksums beside them."""
    store = store_at(staging)
    store.make_folder("ranks")
    begun = f"part-{min(folders)}.begun"
    store.write(begun, b"")  # so that a bucket lists the folder, and it is cleared away, even if no upload finishes
    part = Part()
    for rank, folder in folders.items():

        def summarise(rank: int = rank, folder: Path = folder) -> None:
            table = part.add(rank, describe_rank(folder, rank, checksums=True), read_values(folder, rank))
            store.write(table_file(rank), table, sync=True)

        summarised = run_in_daemon_thread(summarise)
        for name in files_of(rank):
            store.upload(name, folder / name, on_bytes)
        summarised.result()
    store.sync("ranks")
    store.delete(begun)
    part.write(staging)


def names_in(staging: Location, pattern: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return sorted(fnmatch.filter((path.name for path in staging.iterdir()), pattern))
    return []


def take_parts(staging: Location) -> Part:
    """Join the summaries in `staging`, and remove them."""

    def take(name: str) -> bytes:
        text = (staging / name).read_bytes()
        (staging / name).unlink()
        return text

    whole = Part()
    names = names_in(staging, "part-*.json")
    for text in map_in_threads(take, names):
        summary, _, keys = text.partition(b"\n")
        part = msgspec.json.decode(summary, type=Part)
        if not part.index.groups.keys() <= whole.index.keys.keys():
            part.index.keys = msgspec.json.decode(keys, type=dict[str, list[str]])
        whole.tables |= part.tables
        whole.size += part.size
        whole.shares += part.shares
        whole.index.merge(part.index)
    return whole


def write_trial_part(staging: Location, number: int, sample: Path) -> None:
    """Do to a small file in memory what `write_part` does to a snapshot."""
    store = store_at(staging)
    store.make_folder("")
    store.upload(f"sample-{number}", sample, lambda _: None)
    store.write(f"trial-{number}", b"", sync=True)


@dataclass(frozen=True)
class Checkpoints(abc.ABC, Generic[P]):
    """Writers fill a staging folder, `commit` publishes it, and only then are old ones pruned. Methods block."""

    path: P

    @abc.abstractmethod
    def folder(self, step: int) -> P: ...

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, newest first."""

    @abc.abstractmethod
    def listed(self) -> list[tuple[int, P]]:
        """Each folder that may be a checkpoint, with its step, newest first. It takes one request."""

    def is_committed(self, folder: P) -> bool:
        """For a folder that was listed."""
        return True

    @abc.abstractmethod
    def headers(self) -> list[CheckpointHeader]:
        """Those that can be read."""

    @abc.abstractmethod
    def staging(self, header: CheckpointHeader, number: int = 0) -> P:
        """Each try has its own `number`, since the writers of an earlier one may be stuck, and wake later."""

    @abc.abstractmethod
    def trial_staging(self, epoch: int) -> P: ...

    @abc.abstractmethod
    def commit_trial(self, staging: P, parts: int) -> None:
        """Do to the files of `write_trial_part` what `commit` and `prune` do to a checkpoint."""

    @abc.abstractmethod
    def quarantine(self, step: int, reason: str, epoch: int) -> P:
        """Have a checkpoint no longer count, and keep its files."""

    @abc.abstractmethod
    def discard(self, staging: P) -> None: ...

    @abc.abstractmethod
    def clear_leftovers(self, epoch: float = math.inf) -> None:
        """Undo what the writers before `epoch` left. One that was only paused can then no longer commit."""

    @abc.abstractmethod
    def _delete(self, folder: P) -> None: ...

    @abc.abstractmethod
    def _publish(self, staging: P, header: CheckpointHeader, index: bytes, manifest: bytes) -> None: ...

    def header(self, step: int) -> CheckpointHeader | None:
        return self.header_in(self.folder(step), step)

    def commit(self, header: CheckpointHeader, run_began: float, keep_every: float, number: int = 0) -> Manifest:
        """Publish the staged parts, or raise and leave what is stored as it was."""
        staging = self.staging(header, number)
        whole = take_parts(staging)
        ranks = range(header.world_size)
        if missing := [rank for rank in ranks if rank not in whole.tables]:
            raise CorruptCheckpointError(f"rank {missing[0]} wrote no files to {self.path}; do all nodes share it?")
        if problem := unequal_shares(whole.shares):
            raise CorruptCheckpointError(problem)
        whole.index.check(header.world_size)
        if len(index := msgspec.json.encode(whole.index)) > MAX_JSON_BYTES:
            raise CorruptCheckpointError(f"{INDEX} would be over the limit of 1 GiB, and could not be read back")
        now = time.time()
        head = msgspec.structs.asdict(header)
        earlier = self.headers()
        replaces_milestone = any(each.milestone and each.step == header.step for each in earlier)
        is_for_good = header.milestone or replaces_milestone or is_milestone(now, earlier, run_began, keep_every)
        head.update(time=now, milestone=is_for_good)
        manifest = Manifest(
            format=FORMAT,
            size=whole.size + len(index),
            index=xxhash.xxh3_64_hexdigest(index),
            tables=[whole.tables[rank] for rank in ranks],
            **head,
        )
        self._publish(staging, header, index, msgspec.json.encode(manifest))
        return manifest

    def prune(
        self, newest: CheckpointHeader, keep: int, before_spike: int | None = None, needed: Collection[int] = ()
    ) -> None:
        for header in expired(self.headers(), newest, keep, before_spike):
            if header.step not in needed:
                self.delete(header.step)

    def delete(self, step: int) -> None:
        self._delete(self.folder(step))

    def header_in(self, folder: P, step: int) -> CheckpointHeader | None:
        """None if the manifest is damaged, or may not be read. Raises OSError if storage fails."""
        try:
            header = msgspec.json.decode(read_limited(folder / MANIFEST), type=CheckpointHeader)
        except (OSError, CorruptCheckpointError, ValueError, RecursionError, msgspec.DecodeError) as error:
            if is_transient(error):
                raise
            logger.debug("%s has no header: %s", folder, error)
            return None
        return header if header.step == step else None

    def _require_trial_parts(self, staging: P, parts: int) -> None:
        if (found := len(names_in(staging, "trial-*"))) < parts:
            raise CorruptCheckpointError(f"only {found} of {parts} nodes' files reached it; do all nodes share it?")

    def _require_no_later_leader(self, there: CheckpointHeader | None, header: CheckpointHeader) -> None:
        if there and there.run == header.run and there.epoch > header.epoch:
            raise CorruptCheckpointError(f"a later leader has already written step {header.step}")
