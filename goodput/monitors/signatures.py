"""Name the cause of a failure from what was printed, or from the signal that ended the process.

    finding = Signatures.load().classify(stderr_tail)

Most of what a failed job prints comes from ranks that only lost a peer, so a finding has a causality: a `root` cause
beats an `ambiguous` one, which beats a `symptom`. No rank is blamed on a symptom.

A block of text is searched by its lines' shapes. A line's shape is the line in lower case and without its digits. In
that form a log is a few lines repeated, and only those need searching.
"""

import difflib
import re
import signal
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec
import yaml

from goodput.errors import UsageError
from goodput.ledger.events import IncidentKind
from goodput.utils.yaml_nodes import place_of, read_nodes

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# Case is folded for ASCII alone, so the other bytes go with the digits.
_VARYING = string.digits.encode() + bytes(range(128, 256))

MAX_BYTES = 256 << 10

Causality = Literal["root", "ambiguous", "symptom"]
Remedy = Literal["retry", "retry_once", "replace_node", "requeue", "stop"]

_CHOICES: dict[str, tuple[str, ...]] = {
    "role": (*get_args(Causality), "ignore"),
    "remedy": get_args(Remedy),
    "kind": get_args(IncidentKind),
}

# In a traceback only the lines that name an exception are not indented, apart from a group's margin.
_EXCEPTION = re.compile(r"^(?:\[rank\d+\]: | *\| )?((?:\w+\.)*[A-Za-z]\w*(?::.*)?)$", re.MULTILINE)
_STATUS = r"(?:408|429|50[0234]|52\d)"
_TRANSIENT = re.compile(
    r"^[\w.]*(?:Connect|Timeout|TimedOut|RateLimit|Throttl|TooManyRequests|Unavailable|InternalServer"
    r"|Disconnected|IncompleteRead|ChunkedEncoding|MaxRetry|ProtocolError|BrokenPipe)\w*\b"
    r"|\bconnection (?:was |is )?(?:reset|refused|aborted|closed|error)|\b(?:could not|cannot|failed to) connect"
    r"|\btimed out\b|\btemporar(?:y failure|ily unavailable)|\b(?:network|host) is unreachable|\bno route to host"
    r"|\btoo many requests|\brate limit|\bSlowDown\b|\bservice unavailable|\bbad gateway|\binternal server error"
    r"|\bgateway time-?out|\bstale file handle|\bStatusCode\.(?:UNAVAILABLE|DEADLINE_EXCEEDED)"
    rf"|\b(?:HTTP(?: ?Error)?|status(?:[ _]code)?|error code)\W{{1,3}}{_STATUS}\b|\b{_STATUS} (?:Server|Client) Error",
    re.IGNORECASE,
)

_EXCERPT = 300
_PREVIOUS_XID = "caused by previous Xid"

_SIGNALS: dict[int, tuple[str, Causality, Remedy]] = {
    signal.SIGKILL: ("killed", "ambiguous", "retry"),  # the OOM killer, the scheduler or a person
    signal.SIGABRT: ("aborted", "ambiguous", "retry"),  # usually NCCL's watchdog, after a timeout
    signal.SIGTERM: ("terminated", "ambiguous", "retry"),
    signal.SIGSEGV: ("segfault", "root", "retry"),
    signal.SIGBUS: ("bus_error", "root", "retry_once"),  # usually a full /dev/shm
    signal.SIGILL: ("illegal_instruction", "root", "retry_once"),
    signal.SIGFPE: ("arithmetic_error", "root", "retry_once"),
    signal.SIGXFSZ: ("file_size_limit", "root", "stop"),
    signal.SIGXCPU: ("cpu_time_limit", "root", "retry_once"),
}


class Needle(NamedTuple):
    """The shape of a fragment to search for."""

    shape: bytes
    longest_word: bytes

    @classmethod
    def of(cls, fragment: str) -> Self:
        shape = _shape(fragment)
        return cls(shape, max(shape.split(), key=len, default=b""))


class ShapedText:
    """A text's lines and their shapes. A line that holds a needle's shape may or may not hold its fragment."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.shapes = _shape(text).split(b"\n")
        self._distinct = set(self.shapes)
        self._haystack = b"\n".join(self._distinct)
        # Even where no line repeats, words do.
        self._words = b" ".join(set(self._haystack.split()))

    @cached_property
    def lines(self) -> list[str]:
        return self._text.split("\n")

    def holding(self, needle: Needle) -> list[bytes]:
        """The distinct shapes that hold the needle."""
        if needle.longest_word not in self._words or needle.shape not in self._haystack:
            return []
        return [shape for shape in self._distinct if needle.shape in shape]

    def holding_any(self, needles: Iterable[Needle]) -> set[bytes]:
        return {shape for needle in needles for shape in self.holding(needle)}


def _shape(text: str) -> bytes:
    return text.encode(errors="ignore").translate(_LOWER, _VARYING)


class Signature(msgspec.Struct, frozen=True):
    """One entry of the table. A line matches if it meets all of `text`, `xid` and `regex` that are given."""

    cause: str
    role: Causality | Literal["ignore"] = "root"
    remedy: Remedy = "retry"
    kind: IncidentKind = "crash"
    text: tuple[str, ...] = ()
    """Fragments, of which the line holds any."""
    xid: tuple[int, ...] = ()
    """Codes, of which the line reports any."""
    regex: re.Pattern[str] | None = None


def read_table(path: Path, base: Sequence[Signature] = ()) -> list[Signature]:
    """The file's signatures, then those of `base`. An entry with nothing to match amends its cause there."""
    added: list[Signature] = []
    kept = list(base)
    for node in _entries(path):
        fields = _fields(node)
        if fields.keys() & {"text", "xid", "regex"}:
            added.append(Signature(**fields))
            continue
        causes = [signature.cause for signature in base]
        if fields["cause"] not in causes:
            hint = _suggest(fields["cause"], causes)
            raise _mistake(node, f"{fields['cause']} is not a built-in cause, so it needs text, regex or xid{hint}")
        kept = [msgspec.structs.replace(old, **fields) if old.cause == fields["cause"] else old for old in kept]
    return added + kept


def _entries(path: Path) -> list[yaml.Node]:
    if (root := read_nodes(path, "the file of signatures", MAX_BYTES)) is None:
        return []
    if not isinstance(root, yaml.SequenceNode):
        raise _mistake(root, "expected a list of signatures, each starting with `- cause: NAME`")
    return list(root.value)


def _fields(entry: yaml.Node) -> dict[str, Any]:
    if not isinstance(entry, yaml.MappingNode):
        raise _mistake(entry, "expected a signature such as {cause: bad_shard, text: checksum failed}")
    fields: dict[str, Any] = {}
    for key_node, node in entry.value:
        key = _choice(key_node, "key", Signature.__struct_fields__)
        if key in fields:
            raise _mistake(key_node, f"{key} is given twice; start each signature with `-`")
        fields[key] = _value(key, node)
    if "cause" not in fields:
        raise _mistake(entry, "this signature needs a cause")
    return fields


def _value(key: str, node: yaml.Node) -> object:
    if key in _CHOICES:
        return _choice(node, key, _CHOICES[key])
    if key == "text":
        # Text pasted from a web page has no-break spaces and the like, which the log may or may not have.
        return tuple(dict.fromkeys(form for text in _each(node, key) for form in (text, _plain(text))))
    if key == "xid":
        codes = [_plain(code) for code in _each(node, key)]
        if not all(re.fullmatch(r"[0-9]{1,4}", code) for code in codes):
            raise _mistake(node, "xid must be a number or a list of numbers, such as [48, 79]")
        return tuple(map(int, codes))
    if key == "regex":
        try:
            pattern = re.compile(_scalar(node, key).replace("\xa0", r"\s"), re.IGNORECASE)
        except (re.error, OverflowError) as error:
            raise _mistake(node, f"bad regex ({error}); to match plain words, use text") from None
        if pattern.search(""):
            raise _mistake(node, "this regex matches an empty line; make it require some text")
        return pattern
    cause = _word(node, key)
    if not re.fullmatch(r"\w{1,64}", cause):
        raise _mistake(node, "cause must be a short name such as bad_shard")
    return cause


def _each(node: yaml.Node, key: str) -> Iterator[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) and node.value else [node]
    return (_scalar(item, key) for item in items)


def _scalar(node: yaml.Node, key: str) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
        raise _mistake(node, f"{key} needs a value; quote it if it holds `: `, `#` or brackets")
    value: str = node.value.strip("\n")
    if "\n" in value:
        raise _mistake(node, f"{key} must be one line, since lines are matched one at a time")
    return value


def _word(node: yaml.Node, key: str) -> str:
    return re.sub(r"[\s-]+", "_", _plain(_scalar(node, key)).strip().lower())


def _plain(text: str) -> str:
    """Without full-width letters, unusual spaces or invisible characters."""
    return "".join(char for char in unicodedata.normalize("NFKC", text) if unicodedata.category(char) != "Cf") or text


def _choice(node: yaml.Node, key: str, choices: Sequence[str]) -> str:
    word = _word(node, key)
    if word not in choices:
        hint = _suggest(word, choices) or f"; use one of {', '.join(choices)}"
        raise _mistake(node, f"unknown {key} {node.value[:40]!r}{hint}")
    return word


def _suggest(word: str, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _mistake(node: yaml.Node, message: str) -> UsageError:
    return UsageError(f"{place_of(node)}: {message}")


def looks_transient(traceback: str) -> bool:
    """Whether any exception in the chain is about a connection, a timeout, or HTTP's 408, 429 or 5xx."""
    return any(_TRANSIENT.search(line) for line in _EXCEPTION.findall(traceback))


class Finding(msgspec.Struct, frozen=True):
    """A line that matched a signature, and what the signature says it means."""

    cause: str
    causality: Causality
    remedy: Remedy
    kind: IncidentKind
    line: str
    """The line that shows it, shortened. Pass it through `console.printable` before showing it."""


class Signatures:
    """The table of known failure messages: the built-in ones and the user's."""

    def __init__(self, table: Sequence[Signature]) -> None:
        self._tests = [(signature, _patterns(signature)) for signature in table]
        self._needles = [
            (Needle.of(fragment), index)
            for index, signature in enumerate(table)
            for fragment in signature.text or ["NVRM: Xid" if signature.xid else ""]
        ]
        self._order: dict[tuple[str, str], int] = {}
        for index, signature in enumerate(table):
            self._order.setdefault((signature.cause, signature.role), index)

    @classmethod
    def load(cls, extra: Path | None = None) -> Self:
        """The built-in table, behind the user's own if there is one."""
        table = read_table(Path(__file__).with_suffix(".yaml"))
        return cls(read_table(extra, table) if extra else table)

    def classify(self, text: str) -> Finding | None:
        """The strongest finding in a traceback or the tail of stderr; None if no signature matches."""
        lines = ShapedText(text.replace("\r", "\n"))
        return min((finding for _, finding in self.scan(lines)), key=self.precedence, default=None)

    def precedence(self, finding: Finding) -> tuple[int, int]:
        """A sort key that puts the strongest finding first."""
        place = self._order.get((finding.cause, finding.causality), len(self._tests))
        return get_args(Causality).index(finding.causality), place

    def scan(self, text: ShapedText) -> Iterator[tuple[int, Finding]]:
        """Each line that means something, as its index and its finding."""
        tests: dict[bytes, list[int]] = {}
        for needle, index in self._needles:
            for shape in text.holding(needle):
                tests.setdefault(shape, []).append(index)
        if not tests:
            return
        for number, shape in enumerate(text.shapes):
            if shape in tests and (finding := self._match(text.lines[number], tests[shape])):
                yield number, finding

    def _match(self, line: str, indices: list[int]) -> Finding | None:
        for index in indices:
            signature, (first, *others) = self._tests[index]
            if (match := first.search(line)) and all(pattern.search(line) for pattern in others):
                if signature.role == "ignore":
                    return None
                shown = excerpt(line, match.start())
                return Finding(signature.cause, signature.role, signature.remedy, signature.kind, shown)
        return None


def signal_finding(signum: int) -> Finding:
    """What death by this signal says, for a process that goodput did not signal itself."""
    name = next((known.name for known in signal.Signals if known == signum), f"signal {signum}")
    cause, causality, remedy = _SIGNALS.get(signum, ("signal", "ambiguous", "retry"))
    return Finding(cause, causality, remedy, "crash", f"killed by {name}")


def excerpt(line: str, at: int = 0) -> str:
    """As much of a line as fits in a report, keeping what is at index `at`."""
    start = 0 if at < _EXCERPT * 2 // 3 or len(line) <= _EXCERPT else at - _EXCERPT // 3
    end = start + _EXCERPT
    return ("..." if start else "") + line[start:end].strip() + ("..." if end < len(line) else "")


def _patterns(signature: Signature) -> list[re.Pattern[str]]:
    sources = []
    if signature.text:
        sources.append("|".join(map(re.escape, signature.text)))
    if signature.xid:
        # Xid 45 is the clean-up after another, and means what that one does if it names it.
        codes = "|".join(map(str, signature.xid))
        sources.append(rf"NVRM: Xid \([^)]*\): (?:45,.*{_PREVIOUS_XID} |(?!45,.*{_PREVIOUS_XID}))(?:{codes})\b")
    patterns = [re.compile(source, re.IGNORECASE) for source in sources]
    return [*patterns, signature.regex] if signature.regex else patterns
