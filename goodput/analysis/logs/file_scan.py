"""Read one log's lines in order, and keep each writer's errors with what the job did after them."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from msgspec.structs import replace

from goodput.analysis.logs import deaths, launches, nodes, prefixes, progress, tracebacks
from goodput.analysis.logs.deaths import Death, read_death
from goodput.analysis.logs.launches import Openings, opening_line
from goodput.analysis.logs.mentions import (
    EXCEPTION,
    EXIT_CODE,
    LoggedError,
    Severity,
    is_warning,
    printed_severity,
    stated_rank,
)
from goodput.analysis.logs.nodes import stated_node, stated_peer
from goodput.analysis.logs.prefixes import Launchers, Line, Prefixes, Writer
from goodput.analysis.logs.printed_data import is_data, without_samples
from goodput.analysis.logs.progress import Mark, Progress, says_restarted
from goodput.analysis.logs.tracebacks import Raised, Tracebacks
from goodput.monitors.flight_recorder import DEFAULT_GROUP, CollectiveRecord, Dump, operation_name
from goodput.monitors.signatures import Finding, Needle, ShapedText, Signatures, excerpt

_WORK = re.compile(r"WorkNCCL\(SeqNum=(\d{1,18}), OpType=(\w{1,40})")
_COUNTERS = re.compile(
    r"last enqueued (?:NCCL )?work: (\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})", re.IGNORECASE
)
# An id is local to its process, so only the default group's identifies it across ranks.
_GROUP = re.compile(r"\[PG (?:ID )?(\d+)(?: PG GUID (\w{1,64}))?")
_UNORDERED = {"send", "recv", "coalesced"}

_DEATHS = [Needle.of(marker) for marker in deaths.MARKERS]
_BANNERS = [Needle.of(marker) for marker in launches.MARKERS]
_STEPS = [Needle.of(marker) for marker in progress.STEP_MARKERS]
_ENDS = [Needle.of(marker) for marker in progress.END_MARKERS]
_OTHERS = [
    Needle.of(marker)
    for marker in (*prefixes.MARKERS, *nodes.MARKERS, *tracebacks.MARKERS, *progress.RESTART_MARKERS, "ip: ")
]
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NEXT_WRITER = re.compile(r"(?=\[rank\d+\]:)")
_LOOK_BACK = 80
_QUOTED = 4
_PIECE = 4096
_OVERLAP = 512  # of two pieces of a line, so that a message on the cut is whole in one
_LONG_LINE = 4 * _PIECE
# What a launcher prints as it winds up, which says nothing about why.
_WINDING_UP = re.compile(
    r'^\W*$|closing signal|Killing subprocess|Traceback \(|File "|Primary job|Job step aborted|(?:^|: |\] ) {3,}'
)

KEPT_ATTEMPTS = 8

_WRAPPERS = {"collective_failed", "nccl_aborted"}
# An error that says none of this is the rank's own, whatever wraps it.
_ABOUT_PEERS = re.compile(
    r"nccl (?:error|comm|oper)|nccl[A-Z]|gloo|socket|connect|time[ds]? ?out"
    r"|peer|store|remote|watchdog caught|entire process|abort\w* *$",
    re.IGNORECASE,
)
_KILLED_PID = re.compile(r"(?:Killed process |Xid .{1,60}, pid=)(\d{1,10})")
_DETAIL_LINES = 12  # Ray gives a dead worker's address this soon after the error
_LAST_LINES = 8
_LINES_TO_DIE = 300
_EXCEPTION_NAMES = 16  # for each writer; any more share one entry

_HABITS = 256
_HABIT_CHARS = 40  # the rest of a message often quotes the input
# As in `goodput run`, which does not retry a script that cannot be loaded.
_UNLOADABLE = {"SyntaxError", "IndentationError", "TabError", "ImportError", "ModuleNotFoundError"}

_Key = tuple[Writer, str, str, str, str | None, str | None]


class Watchdogs:
    """Collects the watchdog's lines of each rank, and turns them into dumps."""

    def __init__(self) -> None:
        self._timed_out: dict[int, tuple[int, str]] = {}
        self._counters: dict[int, dict[str, tuple[int, int]]] = {}

    def read(self, rank: int, text: str) -> None:
        if match := _WORK.search(text):
            self._timed_out[rank] = int(match[1]), operation_name(match[2].lower())
        if (counters := _COUNTERS.search(text)) and (group := _GROUP.search(text)):
            name = group[2] or (DEFAULT_GROUP if group[1] == "0" else f"unnamed on rank {rank}")
            self._counters.setdefault(rank, {})[name] = int(counters[1]), max(int(counters[2]), 0)

    def add(self, other: "Watchdogs") -> None:
        """Take in the lines of another file of the same attempt."""
        self._timed_out |= other._timed_out
        for rank, groups in other._counters.items():
            self._counters.setdefault(rank, {}).update(groups)

    def waiting_together(self) -> tuple[set[int], str]:
        """The ranks that timed out, if all did so in one collective, and which that was."""
        works = set(self._timed_out.values())
        if len(works) != 1:
            return set(), ""
        seq, op = works.pop()
        return (set(), "") if op in _UNORDERED else (set(self._timed_out), f"{op} #{seq}")

    def dumps(self) -> dict[int, Dump]:
        """Of the ranks that printed counters. They show one group or two, where a real dump shows all."""
        entries = {rank: self._entries(rank) for rank in self._counters}
        return {rank: Dump(known, active_only=True) for rank, known in entries.items() if known}

    def _entries(self, rank: int) -> list[CollectiveRecord]:
        seq, op = self._timed_out.get(rank, (None, ""))
        if op in _UNORDERED:  # the counters then count this rank's transfers, and compare with no other's
            return []
        entries = [
            CollectiveRecord(group, completed + 1, op if seq == completed + 1 else "collective", done=False)
            if enqueued > completed
            else CollectiveRecord(group, completed, "collective", done=True)
            for group, (enqueued, completed) in self._counters[rank].items()
        ]
        waits_elsewhere = seq is not None and all(entry.done for entry in entries)
        return [] if waits_elsewhere else entries


class Block:
    """Part of a log. Each redraw of a progress bar is a line, which starts with CR and shares its number."""

    def __init__(self, text: str, first: int, signatures: Signatures, before: list[str], opening: str | None) -> None:
        self._first = first
        self._before = before
        self._signatures = signatures
        self._text = ShapedText(text)
        self.end = first + len(self._text.shapes) - 1 - (text.count("\n\r") if "\r" in text else 0)
        """The number of the line that follows."""
        self.last_line = text[-_PIECE:].rstrip().rpartition("\n")[2]
        """Of those that are not blank."""
        self._findings = dict(signatures.scan(self._text))
        self._deaths = self._text.holding_any(_DEATHS)
        self._openings = self._text.holding_any(_BANNERS)
        if opening:
            self._openings |= {Needle.of(opening).shape}.intersection(self._text.shapes)
        self._marked = self._openings | self._deaths | self._text.holding_any(_OTHERS) | self._finishes()
        self._index = 0

    def lines(
        self, in_traceback: Callable[[int], bool], wants_steps: Callable[[], bool]
    ) -> Iterator[tuple[int, str, Finding | None]]:
        """The lines that may matter, each with its number in the file."""
        number = self._first
        if not (self._findings or self._marked or in_traceback(number) or wants_steps()):
            return
        for index, (line, shape) in enumerate(zip(self._text.lines, self._text.shapes, strict=True)):
            number += index > 0 and not line.startswith("\r")
            found = self._findings.get(index)
            if not (found or shape in self._marked or in_traceback(number) or (wants_steps() and shape in self._steps)):
                continue
            self._index = index
            if line.count("[rank") < 2:
                yield number, line, found
                continue
            before, first, *others = [*_NEXT_WRITER.split(line), ""]  # ranks that wrote into one line
            for piece in filter(None, [before + first, *others]):
                yield number, piece, found and self._signatures.classify(piece)

    @property
    def may_report_death(self) -> bool:
        """Of the line that `lines` gave last."""
        return self._text.shapes[self._index] in self._deaths

    @property
    def may_open_launch(self) -> bool:
        """Of the line that `lines` gave last."""
        return self._text.shapes[self._index] in self._openings

    def preceding(self) -> tuple[str, ...]:
        """The last few lines that say something, before the one that `lines` gave last."""
        lines = (self._before + self._text.lines[max(0, self._index - _LOOK_BACK) : self._index])[-_LOOK_BACK:]
        shown = [excerpt(line) for line in lines if not _WINDING_UP.search(line, 0, 500)]
        return tuple(shown[-_QUOTED:])

    @cached_property
    def _steps(self) -> set[bytes]:
        return self._text.holding_any(_STEPS)

    def _finishes(self) -> set[bytes]:
        # Tried on the shapes, since a script may print `done` at every step.
        return {shape for shape in self._text.holding_any(_ENDS) if progress.may_say_finished(shape.decode())}


def read_blocks(texts: Iterable[str], signatures: Signatures) -> Iterator[Block]:
    """The blocks of one file, from texts that each end where a line does."""
    number = 1
    ends_with_cr = None
    before: list[str] = []
    opening = None
    for raw in texts:
        if ends_with_cr is None:
            ends_with_cr = "\r" in raw and "\n" not in raw
        text = _COLOUR.sub("", raw) if "\x1b" in raw else raw
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n" if ends_with_cr else "\n\r")
        text = _cut_long_lines(without_samples(text), signatures)
        opening = opening_line(text) if number == 1 else opening
        block = Block(text.replace("\xa0", " "), number, signatures, before, opening)
        yield block
        number = block.end
        before = text[-8192:].split("\n")[1:]


def _cut_long_lines(text: str, signatures: Signatures) -> str:
    stride = _LONG_LINE // 2
    if all(text.find("\n", at, at + stride) >= 0 for at in range(0, len(text) - stride, stride)):
        return text
    return "\n".join(line if len(line) < _LONG_LINE else _cut(line, signatures) for line in text.split("\n"))


def _cut(line: str, signatures: Signatures) -> str:
    """A long line's two ends, and the pieces between that hold a known message, as redraws of one line."""
    if is_data(line):
        return line[:_PIECE]
    pieces = [line[at : at + _PIECE] for at in range(_PIECE - _OVERLAP, len(line) - _PIECE, _PIECE - _OVERLAP)]
    known = [pieces[index] for index, _ in signatures.scan(ShapedText("\n".join(pieces)))]
    return "\n\r".join([line[:_PIECE], *known, line[-_PIECE:]])


@dataclass
class Entry:
    """A mention whose rank and aftermath are not settled yet."""

    writer: Writer
    mention: LoggedError
    mark: Mark
    is_habitual: bool


@dataclass
class Attempt:
    """The errors of one attempt, one for each writer and cause."""

    entries: dict[_Key, Entry] = field(default_factory=dict)
    watchdogs: Watchdogs = field(default_factory=Watchdogs)
    died_at: Mark | None = None
    """Where a launcher last reported a death."""
    openings: Openings = field(default_factory=Openings)
    launched_at: Mark | None = None
    """Where it began, if only a line that opens a launch says that it did."""

    @property
    def has_failed(self) -> bool:
        mentions = (entry.mention for entry in self.entries.values())
        return any(each.severity >= Severity.UNCAUGHT or each.finding.kind == "preemption" for each in mentions)

    @property
    def has_only_consequences(self) -> bool:
        findings = [entry.mention.finding for entry in self.entries.values()]
        return bool(findings) and all(each.causality == "symptom" or each.cause == EXIT_CODE for each in findings)


class FileScan:
    """Collects the mentions in one file, attempt by attempt."""

    def __init__(self, path: PurePath, name: str, launchers: Launchers) -> None:
        self.attempts = deque([Attempt()], maxlen=KEPT_ATTEMPTS)
        self.progress = Progress()
        self._name = name
        self._launchers = launchers
        self._prefixes = Prefixes(path)
        self._tracebacks = Tracebacks()
        self._chains: dict[Writer, list[_Key]] = {}  # each writer's last exception, and those chained to it
        self._names: dict[Writer, set[str]] = {}
        self._last: dict[Writer, LoggedError] = {}
        self._first_seen: dict[tuple[str, bytes], Mark] = {}  # of each caught error, by its cause and its shape
        self._number = 0
        self._end = 0
        self._last_line = ""

    def read(self, block: Block) -> None:
        self._end = block.end
        self._last_line = block.last_line or self._last_line
        for number, raw, finding in block.lines(self._tracebacks.is_open, lambda: self.progress.watching):
            self._number = number
            line = self._prefixes.split(raw)
            if block.may_open_launch and not finding:
                self._take_opening(line.writer, raw)
            self._take(line, raw, finding, block)

    @property
    def ends_abruptly(self) -> bool:
        """True if the last word is that of multiprocessing's resource tracker, which outlives its process."""
        return "resource_tracker: There appear" in self._last_line and not self.progress.now.finished

    def settle(self) -> None:
        """Record what has followed each error of this attempt. Call it at the end of the file."""
        launched_at = self.attempts[-1].launched_at
        if launched_at and self.attempts[-1].has_only_consequences and not self.progress.has_trained_since(launched_at):
            late = self.attempts.pop()  # it was a rank or a node of the same launch
            self.attempts[-1].entries = late.entries | self.attempts[-1].entries
        last = self._prefixes.split(self._last_line)
        self.progress.read_last(last.text)
        for entry in self.attempts[-1].entries.values():
            later = self._end - entry.mention.number
            after = self.progress.after(entry.mark, entry.writer)
            entry.mention.aftermath = replace(
                after, last=later <= _LAST_LINES, outlived=later > _LINES_TO_DIE, habitual=entry.is_habitual
            )

    def _take(self, line: Line, raw: str, finding: Finding | None, block: Block) -> None:
        reported = self._launchers.read(line.writer, line.text)
        line = line._replace(writer=self._launchers.saw(line.writer))
        part = self._tracebacks.read(line, self._number)
        raised = part if isinstance(part, Raised) else None
        if part == "source" and not reported:  # code quotes messages without having met them
            return
        if not (reported or raised or line.ranked) and is_data(line.text):
            if not part and self.progress.watching and "loss" in line.text:  # a record of metrics with a sample in it
                self.progress.read(line.writer, line.text, raw)
            return
        if not reported and block.may_report_death and not (finding and finding.causality == "root"):
            reported = self._read_death(line, raised)
        if reported:
            self._note_death(*reported, line.text, block)
        if raised and not reported:
            self._note_exception(line, raised, finding)
        elif finding:
            self._keep(line.writer, self._mention(finding, line.text, printed_severity(finding, raw)), "")
        elif not reported and not part:
            self._take_plain(line, raw)
        if raised and reported:
            self._unwrap(self._chains.pop(line.writer, []), raised)
        if finding and finding.kind == "hang":
            rank = stated_rank(line.text) if line.writer.rank is None else line.writer.rank
            if rank is not None:
                self.attempts[-1].watchdogs.read(rank, line.text)

    def _take_opening(self, writer: Writer, raw: str) -> None:
        attempt = self.attempts[-1]
        was_reported = attempt.died_at is not None
        if attempt.openings.begins_another(writer, raw, was_reported=was_reported) and attempt.has_failed:
            self._start_attempt()
            self.attempts[-1].launched_at = self.progress.now
        self.attempts[-1].openings.saw(writer, raw)

    def _take_plain(self, line: Line, raw: str) -> None:
        last = self._last.get(line.writer)
        if last and not last.node and self._number - last.number <= _DETAIL_LINES and "ip: " in line.text.lower():
            last.node = stated_node(line.text)
        died_at = self.attempts[-1].died_at
        if died_at and says_restarted(line.text):
            self._start_attempt()
            return
        self.progress.read(line.writer, line.text, raw)
        if died_at and self.progress.is_sustained(died_at):
            self._start_attempt()

    def _start_attempt(self) -> None:
        attempt = self.attempts[-1]
        for entry in attempt.entries.values():  # the progress since the death is the next attempt's
            entry.mention.aftermath = self.progress.after(entry.mark, entry.writer, until=attempt.died_at)
        self.attempts.append(Attempt())
        self._chains.clear()
        self._first_seen.clear()

    def _read_death(self, line: Line, raised: Raised | None) -> tuple[Writer, Death] | None:
        """The death that a line reports, and whose it is."""
        if not (death := read_death(line.text, raised=raised is not None)):
            return None
        if raised:
            death = death._replace(severity=max(death.severity, min(raised.severity, Severity.UNCAUGHT)))
        if death.own:
            return line.writer, death
        return self._launchers.saw(line.writer.launcher._replace(actor=None, local=death.local)), death

    def _note_death(self, writer: Writer, death: Death, text: str, block: Block) -> None:
        attempt = self.attempts[-1]
        mention = self._mention(death.finding, text, death.severity)
        mention.death, mention.pid, mention.node = True, death.pid, death.node or mention.node
        mention.rank = mention.rank if death.own else death.rank
        mention.context = block.preceding() if attempt.died_at is None else ()
        self._keep(writer, mention, "death")
        if death.severity == Severity.REPORTED:
            attempt.died_at = self.progress.now

    def _note_exception(self, line: Line, raised: Raised, finding: Finding | None) -> None:
        writer = line.writer
        entries = self.attempts[-1].entries
        previous = [key for key in self._chains.get(writer, ()) if key in entries]
        chain = previous if raised.relation != "first" else []
        severity = Severity.WARNING if raised.ignored else raised.severity
        if finding and finding.cause in _WRAPPERS and _has_own_error(raised.text):
            finding = None
        if not finding and (raised.ignored or (raised.bare and self._continues(previous))):
            return
        if raised.bare and is_warning(line.text):
            severity = Severity.WARNING
        if raised.relation == "wraps" and chain:
            for key in chain:  # the first was caught, but only to raise this one
                inner = entries[key].mention
                inner.severity = max(inner.severity, severity)
                if inner.finding.line != raised.text:
                    inner.context = (excerpt(raised.text),)
            if not finding:
                return
        mention = self._mention(finding or _unknown(raised), line.text, severity)
        mention.raised = severity == Severity.FATAL or not (raised.bare or raised.ignored or is_warning(line.text))
        mention.rank = raised.rank if mention.rank is None else mention.rank
        if outer := self._unwrap(chain, raised):
            mention.severity = max(mention.severity, outer.severity)
            mention.node = mention.node or outer.node
            mention.context = outer.context or (outer.finding.line,)
        about = writer if raised.local is None else self._launchers.saw(writer._replace(local=raised.local))
        names = self._names.setdefault(writer, set())
        if len(names) < _EXCEPTION_NAMES:
            names.add(raised.name)
        key = self._keep(about, mention, raised.name if not finding and raised.name in names else "")
        self._chains[writer] = [*chain[-8:], key]

    def _unwrap(self, chain: list[_Key], inner: Raised) -> LoggedError | None:
        """Take out the exception that only quotes this one, if there is one."""
        entries = self.attempts[-1].entries
        outer = entries.get(chain[-1]) if chain and inner.relation == "inside" else None
        return entries.pop(chain.pop()).mention if outer and outer.mention.finding.cause == EXCEPTION else None

    def _continues(self, chain: list[_Key]) -> bool:
        """True if a line that looks like an exception is more of the message of the one just before."""
        entries = self.attempts[-1].entries
        return any(key[0].is_one_process and self._number - entries[key].mention.number < 30 for key in chain)

    def _mention(self, finding: Finding, text: str, severity: Severity) -> LoggedError:
        pid = _KILLED_PID.search(finding.line)
        return LoggedError(
            finding=finding,
            file=self._name,
            number=self._number,
            severity=severity,
            rank=stated_rank(text),
            node=stated_node(text),
            peer=stated_peer(text),
            pid=int(pid[1]) if pid else None,
        )

    def _keep(self, writer: Writer, mention: LoggedError, variant: str) -> _Key:
        """Keep the first of a writer's like mentions since the job last made progress, or the gravest."""
        who = writer._replace(rank=mention.rank) if writer.rank is None else writer
        key = who, mention.finding.cause, mention.finding.causality, variant, mention.node, mention.peer
        entries = self.attempts[-1].entries
        mark = self.progress.mark()
        old = entries.get(key)
        if old is None or mention.severity > old.mention.severity or self._is_superseded(old, mention):
            entries[key] = Entry(writer, mention, mark, self._is_habitual(mention, mark))
        self._last[writer] = entries[key].mention
        return key

    def _is_habitual(self, mention: LoggedError, mark: Mark) -> bool:
        """True if the job has trained on since any of its processes first caught and printed this error."""
        if mention.severity > Severity.ERROR or mention.finding.kind != "crash":
            return False
        error = mention.finding.cause, Needle.of(mention.finding.line).shape[:_HABIT_CHARS]
        if len(self._first_seen) < _HABITS:
            self._first_seen.setdefault(error, mark)
        return self.progress.has_trained_since(self._first_seen.get(error, mark))

    def _is_superseded(self, old: Entry, new: LoggedError) -> bool:
        if old.mention.severity > max(new.severity, Severity.ERROR) or old.mention.severity == Severity.REPORTED:
            return False
        return old.mark != self.progress.now


def _unknown(raised: Raised) -> Finding:
    if raised.name == "KeyboardInterrupt":
        return Finding("interrupted", "symptom", "stop", "crash", raised.name)
    return Finding(
        EXCEPTION, "root", "stop" if raised.name in _UNLOADABLE else "retry_once", "crash", excerpt(raised.text)
    )


def _has_own_error(text: str) -> bool:
    """True if a wrapper of torch.distributed's holds an error that is not about the rank's peers."""
    inner = text.rpartition(": ")[2]
    return "DistStoreError" not in text and bool(inner.strip()) and not _ABOUT_PEERS.search(text.partition(": ")[2])
