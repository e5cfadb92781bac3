"""Find a job's logs, error files and flight-recorder dumps, tell them apart by content, and read them.

Logs are reduced a block at a time. Memory grows with the number of processes that wrote, never with how much they
wrote.
"""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from goodput.analysis.logs.file_scan import FileScan, Watchdogs, read_blocks
from goodput.analysis.logs.mentions import LoggedError
from goodput.analysis.logs.prefixes import Launchers, Writer, attempt_folder
from goodput.errors import UsageError
from goodput.monitors.flight_recorder import MAX_BYTES, Dump, DumpError, parse_dump
from goodput.monitors.signatures import Signatures

_KERNEL = re.compile(r"^\[ *\d+\.\d{6}\] |^\[\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\] | kernel: ", re.MULTILINE)

_BLOCK = 1 << 20
_OVERLAP = 1024  # kept when a line outgrows a block, so that a message on the cut is still seen whole
_HEAD = 4096
_PICKLED_DUMP = re.compile(rb"\x80[\x02-\x05].{0,40}(?:version|entries|pg_config)", re.DOTALL)
_JSON_DUMP = re.compile(rb'\s*\{.*"(?:comm_lib_version|nccl_comm_state|pg_config|collective_seq_id)"', re.DOTALL)
_NUMBERED = re.compile(r"(.*?)(\d{1,7})((?:\.[A-Za-z]+)*)")
# Other pickles, zip (as in a checkpoint), xz, zstd and bzip2.
_OTHER_FORMATS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03", b"\xfd7zXZ", b"(\xb5/\xfd", b"BZh9")
_LOG_SUFFIXES = {".log", ".out", ".err", ".txt"}
# These quote error messages without having met them.
_SOURCE_SUFFIXES = {".py", ".ipynb", ".sh", ".sbatch", ".yaml", ".yml", ".toml", ".md", ".rst", ".c", ".cpp", ".h"}

_Stream: TypeAlias = "io.BufferedReader[_Counted] | gzip.GzipFile"
_Series = tuple[Path, str, str]
"""Files named alike but for a number: their folder, and what comes before and after it."""


class _Found(NamedTuple):
    writer: Writer
    mention: LoggedError
    folder: tuple[str, int] | None
    """If the file is in a folder of one attempt."""


class LogScan:
    """Collects the mentions in a job's logs."""

    def __init__(self, signatures: Signatures) -> None:
        self.launchers = Launchers()
        self.has_kernel_log = False
        self.finished = False
        """Some log ends with the job's word that it finished."""
        self.abrupt: list[PurePath] = []
        """The logs that end as they do when a process is killed, though some that exit leave the same."""
        self._signatures = signatures
        self._found: list[_Found] = []
        self._watchdogs: list[tuple[Watchdogs, tuple[str, int] | None]] = []
        self._last_attempt: dict[str, int] = {}

    def read(self, path: PurePath, texts: Iterable[str]) -> None:
        """Take in one file, as texts that each end where a line does."""
        file = FileScan(path, os.fsencode(path).decode(errors="replace"), self.launchers)
        try:
            for block in read_blocks(self._look_for_kernel(texts), self._signatures):
                file.read(block)
        finally:  # a damaged file counts up to the damage
            file.settle()
            if file.ends_abruptly:
                self.abrupt.append(path)
            self._keep(file, attempt_folder(path))

    def mentions(self) -> list[LoggedError]:
        """In the order of each file's lines, with the ranks and nodes that any of the logs gave."""
        resolved = []
        for writer, mention, folder in self._found:
            candidates = (writer.rank, mention.rank, self.launchers.rank(writer), self.launchers.pids.get(mention.pid))
            rank = next((rank for rank in candidates if rank is not None), None)
            node = mention.node or self.launchers.host(writer, rank)
            age = mention.age + (self._last_attempt[folder[0]] - folder[1] if folder else 0)
            peer = mention.peer and self.launchers.addresses.get(mention.peer, mention.peer)
            resolved.append(replace(mention, rank=rank, node=node, peer=peer, age=age))
        return resolved

    def watchdogs(self) -> Watchdogs:
        """The watchdogs' lines in the last attempt."""
        merged = Watchdogs()
        for lines, folder in self._watchdogs:
            if folder is None or folder[1] == self._last_attempt[folder[0]]:
                merged.add(lines)
        return merged

    def _keep(self, file: FileScan, folder: tuple[str, int] | None) -> None:
        self.finished |= file.progress.now.finished
        self._watchdogs.append((file.attempts[-1].watchdogs, folder))
        if folder:
            self._last_attempt[folder[0]] = max(folder[1], self._last_attempt.get(folder[0], 0))
        for age, attempt in enumerate(reversed(file.attempts)):
            for entry in sorted(attempt.entries.values(), key=lambda entry: entry.mention.number):
                self._found.append(_Found(entry.writer, replace(entry.mention, age=age), folder))

    def _look_for_kernel(self, texts: Iterable[str]) -> Iterator[str]:
        for index, text in enumerate(texts):
            self.has_kernel_log |= index == 0 and bool(_KERNEL.search(text, 0, 4096))
            yield text


class _Trace(msgspec.Struct):
    py_callstack: str = ""


class _Failure(msgspec.Struct):
    message: str
    extra: _Trace = msgspec.field(name="extraInfo")


class _ErrorFile(msgspec.Struct):
    message: _Failure


def find_files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file once, with whether it was named outright."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path in paths:
        if not os.access(path, os.R_OK):
            raise UsageError(
                f"cannot read {path}: {'permission denied' if path.exists() else 'no such file or folder'}"
            )
        if path.is_char_device() and not _ends(path):
            raise UsageError(f"cannot read {path}: it is a device, not a log")
        if not path.is_dir():
            found[path.resolve()] = path, True
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(folder, name) for name in sorted(names)):
                if file.is_file() and file.suffix not in _SOURCE_SUFFIXES:
                    found.setdefault(file.resolve(), (file, False))
    return dict(found.values())


def _ends(device: Path) -> bool:
    """False for a device such as /dev/zero, which could be read for ever."""
    with device.open("rb", buffering=0) as file:
        return file.isatty() or device.samefile(os.devnull)


class JobFiles:
    """Sends logs to the scan and keeps the dumps. A file that is damaged is noted, and the rest are read."""

    def __init__(self, scan: LogScan, advance: Callable[[int], object] = lambda size: None) -> None:
        self.logs = 0
        self.problems: list[str] = []
        self._scan = scan
        self._advance = advance
        self._dumps: dict[_Series, dict[int, Dump | None]] = {}
        self._empty: list[Path] = []

    def read(self, path: Path, named: bool) -> None:
        try:
            with io.BufferedReader(_Counted(path, self._advance)) as file:
                zipped = file.peek(2).startswith(b"\x1f\x8b")
                self._read(path, gzip.GzipFile(fileobj=file) if zipped else file, named)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.problems.append(f"{path}: the gzip stream is cut off or damaged; read up to there")
        except OSError as error:
            self.problems.append(f"{path}: {error.strerror}")

    def dump_sets(self) -> list[dict[int, Dump | None]]:
        """Dumps by rank, one set for each failure. Folders that hold different ranks are nodes of one job."""
        for series, rank in filter(None, map(_numbered, self._empty)):
            if series in self._dumps:
                self._dumps[series].setdefault(rank, None)
        sets: list[tuple[str, dict[int, Dump | None]]] = []
        for (_, prefix, _), dumps in self._dumps.items():
            merged = next((old for name, old in sets if name == prefix and old.keys().isdisjoint(dumps)), None)
            if merged is None:
                sets.append((prefix, dict(dumps)))
            else:
                merged.update(dumps)
        return [dumps for _, dumps in sets if any(dumps.values())]

    def _read(self, path: Path, stream: _Stream, named: bool) -> None:
        head = stream.peek(_HEAD)[:_HEAD]
        # A log can hold runs of zeros, left by a crash or a rotation, but not zeros all through its text.
        is_log = named or not _LOG_SUFFIXES.isdisjoint(path.suffixes)
        binary = len(re.findall(rb"\0+", head)) * 10 > len(head) if is_log else b"\0" in head
        if not head:
            self._empty.append(path)
            self.logs += named
        elif _PICKLED_DUMP.match(head) or _JSON_DUMP.match(head):
            self._read_dump(path, stream.read(MAX_BYTES + 1))
        elif binary or head.startswith(_OTHER_FORMATS):
            if is_log:
                self.problems.append(f"{path}: not UTF-8 text, gzip or a flight-recorder dump")
        elif re.match(rb'\s*\{\s*"message":\s*\{', head) and ".json" in path.suffixes:
            self._read_error_file(path, stream.read(MAX_BYTES))
        else:
            self.logs += 1
            self._scan.read(path, _blocks(stream))

    def _read_dump(self, path: Path, data: bytes) -> None:
        if not (numbered := _numbered(path)):
            self.problems.append(f"{path}: a dump does not hold its rank; end its name with it, as in trace_3")
            return
        series, rank = numbered
        dumps = self._dumps.setdefault(series, {})
        try:
            dumps[rank] = parse_dump(data)
        except DumpError as error:
            dumps[rank] = None
            self.problems.append(f"{path}: {error}")

    def _read_error_file(self, path: Path, data: bytes) -> None:
        try:
            failure = msgspec.json.decode(data, type=_ErrorFile).message
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            self.problems.append(f"{path}: not a whole torchrun error file: {error}")
            return
        self.logs += 1
        self._scan.read(path, [f"{failure.extra.py_callstack}\n{failure.message}\n"])


class _Counted(io.FileIO):
    """Reports the bytes taken from the disk, which is what a compressed file's progress is measured in."""

    def __init__(self, path: Path, advance: Callable[[int], object]) -> None:
        super().__init__(path)
        self._advance = advance

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer) or 0
        self._advance(size)
        return size


def _numbered(path: Path) -> tuple[_Series, int] | None:
    match = _NUMBERED.fullmatch(path.name)
    return ((path.parent, match[1], match[3]), int(match[2])) if match else None


def _blocks(stream: _Stream) -> Iterator[str]:
    buffer = bytearray()
    try:
        # One read at a time, so that damage to a compressed file loses nothing before it.
        while data := stream.read1(_BLOCK):
            buffer += data
            if len(buffer) >= _BLOCK:
                end = buffer.rfind(b"\n") + 1 or buffer.rfind(b"\r") + 1
                yield buffer[: end or None].decode(errors="replace")
                del buffer[: end or -_OVERLAP]
    except (EOFError, OSError, zlib.error):
        yield buffer.decode(errors="replace")
        raise
    yield buffer.decode(errors="replace")
