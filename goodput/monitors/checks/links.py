"""Which pairs of nodes to probe, and which node, link or domain the results blame. Pure.

In a round each node has at most one partner, so that a fault slows only its own pair. The survey comes first. Then
nodes that have passed with nobody are paired with good ones, and last the pairs that are still in doubt are probed
again. Each part has a fixed number of rounds, whatever the size of the job.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from goodput.utils.console import plural
from goodput.utils.values import format_size

SURVEY_ROUNDS = 7
"""Enough for every pair of 8 nodes."""
_CROSS_CHECKS = 2
_RETRIES = 3
MOST_ROUNDS = SURVEY_ROUNDS + _CROSS_CHECKS + _RETRIES

_PATIENCE_WHEN_BUSY = 3
_MOST_RESENT = 0.02  # of TCP's segments
_FEWEST_TO_COMPARE = 3

Backend = Literal["gloo", "nccl"]
Defect = Literal["dead", "lossy", "slow"]
Pair = tuple[str, str]

# One pass clears a pair. A speed is noisier than a timeout, and so must be seen more often.
_TIMES_TO_BE_SURE: dict[Defect, int] = {"dead": 2, "lossy": 2, "slow": 3}


class Profile(NamedTuple):
    """How a backend is probed."""

    sizes: tuple[int, ...]
    """The second is more than an ordinary packet holds, and the third more than a jumbo frame."""
    timeout: float
    slower: float
    margin: float
    """A slow pair takes `slower` times as long as the usual one, and this many seconds more."""


PROFILES: dict[Backend, Profile] = {
    "gloo": Profile((64, 4 << 10, 64 << 10, 512 << 10, 4 << 20), 3.0, 3.0, 0.02),
    # Its start takes seconds. Its times are steady enough to show a port at half its rate.
    "nccl": Profile((64, 4 << 10, 64 << 10, 8 << 20, 256 << 20), 20.0, 1.6, 0.001),
}


class Probe(msgspec.Struct, frozen=True):
    """One node's part in the probe of a pair."""

    store: tuple[str, int]
    name: str
    """Under which the two meet in that store."""
    side: int
    backend: Backend
    lanes: int
    """With NCCL, each of so many GPUs is paired with its like, since each may have a network of its own."""
    timeout: float


class Timing(msgspec.Struct, frozen=True, array_like=True):
    """The quickest exchange of one size of message."""

    seconds: float
    unexcused: float
    """Less the time for which either side waited for a CPU core."""


class ProbeResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a probe saw. It is small, since it may have to cross a link that drops large packets."""

    timings: list[Timing] = []
    """For the sizes that arrived, smallest first."""
    is_finished: bool = False
    is_garbled: bool = False
    resent: float = 0.0
    """The share of TCP's segments that had to be sent again."""
    error: str = ""
    excuse: str = ""
    """Why its failure says nothing of the network."""


class Finding(msgspec.Struct, frozen=True):
    """Something that is at fault."""

    what: Literal["node", "link", "domain"]
    defect: Defect
    nodes: list[str]
    """The node, the link's two ends, or the nodes of the domain."""
    detail: str
    domains: list[str] = []
    """The domain; or two, if the job has no others, and the fault is somewhere between them."""

    def describe(self) -> str:
        if self.what == "node":
            subject = f"the link of {self.nodes[0]}"
        elif self.what == "link":
            subject = f"the link between {self.nodes[0]} and {self.nodes[1]}"
        else:
            subject = f"the link {'of domain' if len(self.domains) == 1 else 'between domains'} "
            subject += " and ".join(self.domains)
        return f"{subject} is {self.defect}: {self.detail}"


class LinkReport(msgspec.Struct, frozen=True, kw_only=True):
    """The shape of `goodput check --peers --format json`."""

    format: int = 1
    status: Literal["pass", "warn", "fail"]
    backend: Backend
    nodes: int
    pairs: int
    passed: int
    rounds: int
    bytes_per_second: float | None
    """Each way, of the median pair."""
    findings: list[Finding]
    doubts: list[str]
    """What could be neither cleared nor blamed."""


class _Failure(NamedTuple):
    defect: Defect
    detail: str


def join_sides(one: ProbeResult, other: ProbeResult) -> ProbeResult:
    """The sides share their figures after each exchange, so the one that got further speaks for both."""
    further = max(one, other, key=lambda side: (side.is_finished, len(side.timings)))
    return msgspec.structs.replace(further, error=one.error or other.error, excuse=one.excuse or other.excuse)


def survey_rounds(nodes: Sequence[str]) -> list[list[Pair]]:
    """Every pair of up to 8 nodes. Of more: neighbours, which rings use, and then nodes that are further apart."""
    count = len(nodes)
    if count <= SURVEY_ROUNDS + 1:
        odd = count - 1 + count % 2  # a round robin, in which the last node meets whoever is left over
        places = [
            [(i, j) for j in range(count) for i in range(j) if (2 * i if j == odd else i + j) % odd == turn]
            for turn in range(odd)
        ]
    else:
        ring = [(i, i + 1) for i in range(count - 1)] + [(0, count - 1)]
        across = [(i, i + count // 2) for i in range(count // 2)]
        near = [(i, i + far) for far in (2, 4, 8, 16) for i in range(count - far) if not i & far]
        places = [[] for _ in range(SURVEY_ROUNDS)]
        taken: dict[int, set[int]] = defaultdict(set)
        for i, j in dict.fromkeys(ring + across + near):
            if free := set(range(SURVEY_ROUNDS)) - taken[i] - taken[j]:
                places[min(free)].append((i, j))
                taken[i].add(min(free))
                taken[j].add(min(free))
    return [[(nodes[i], nodes[j]) for i, j in pairs] for pairs in places if pairs]


class LinkSurvey:
    """Probe the pairs of each of `rounds()` and `record` their results, before asking for the next. Then `report`."""

    def __init__(self, nodes: Sequence[str], backend: Backend, domains: Mapping[str, str]) -> None:
        self._nodes = list(nodes)
        self._place = {name: place for place, name in enumerate(nodes)}
        self._backend = backend
        self._profile = PROFILES[backend]
        self._domains = domains
        self._results: dict[Pair, list[ProbeResult]] = {}
        self._rounds = 0
        self._has_been_busy = False
        self._passed: set[Pair] = set()
        self._failed: dict[Pair, list[_Failure]] = {}
        """The pairs that have never passed."""
        self._good: set[str] = set()
        """The nodes that have passed with someone."""

    def rounds(self) -> Iterator[list[Pair]]:
        for pairs in self._candidate_rounds():
            if pairs:
                self._rounds += 1
                yield pairs
                self._judge()

    @property
    def timeout(self) -> float:
        """For the next round. Where one node has been too busy, others may be."""
        return self._profile.timeout * (_PATIENCE_WHEN_BUSY if self._has_been_busy else 1)

    def record(self, pair: Pair, result: ProbeResult) -> None:
        self._results.setdefault(pair, []).append(result)
        self._has_been_busy |= bool(result.excuse)

    def report(self, doubts: Sequence[str] = ()) -> LinkReport:
        findings, open_pairs = self._findings()
        doubts = [*doubts, *(f"{one} and {other}: {self._doubt((one, other))}" for one, other in open_pairs)]
        sizes = self._profile.sizes
        timed = (self._results[pair][-1].timings for pair in self._passed)
        rates = [sizes[len(timings) - 1] / max(timings[-1].seconds, 1e-9) for timings in timed if timings]
        return LinkReport(
            status="fail" if findings else "warn" if doubts else "pass",
            backend=self._backend,
            nodes=len(self._nodes),
            pairs=len(self._results),
            passed=len(self._passed),
            rounds=self._rounds,
            bytes_per_second=statistics.median(rates) if rates else None,
            findings=findings,
            doubts=doubts,
        )

    def _candidate_rounds(self) -> Iterator[list[Pair]]:
        for pairs in survey_rounds(self._nodes):
            # Each further try with such a node would cost a whole timeout.
            failures = Counter(name for pair, seen in self._failed.items() if seen for name in pair)
            hopeless = {name for name, count in failures.items() if count > 1} - self._good
            yield [pair for pair in pairs if hopeless.isdisjoint(pair)]
        blamed: set[str] = set()
        for _ in range(_CROSS_CHECKS):
            yield self._with_good_nodes(blamed)
            blamed = {finding.nodes[0] for finding in self._findings()[0] if finding.what == "node"}
        for _ in range(_RETRIES):
            open_pairs = self._findings()[1]
            yield _disjoint(sorted(open_pairs, key=lambda pair: -len(self._failed[pair])))

    def _with_good_nodes(self, blamed: set[str]) -> list[Pair]:
        failures = Counter(name for pair in self._failed for name in pair)
        good = sorted(self._good, key=lambda name: (failures[name], self._place[name]))
        return _disjoint(
            pair
            for suspect in self._nodes
            if suspect not in self._good and suspect not in blamed
            for partner in good
            if (pair := self._pair(suspect, partner)) not in self._results
        )

    def _pair(self, one: str, other: str) -> Pair:
        return (one, other) if self._place[one] < self._place[other] else (other, one)

    def _is_inside(self, pair: Pair) -> bool:
        return self._domains.get(pair[0]) == self._domains.get(pair[1])

    def _judge(self) -> None:
        """Pairs inside a domain are compared only with each other, since NVLink is many times as fast as the rest."""
        seconds: dict[tuple[bool, int], list[float]] = defaultdict(list)
        for pair, results in self._results.items():
            for size, timing in enumerate(results[0].timings):
                seconds[self._is_inside(pair), size].append(timing.seconds)
        usual = {key: statistics.median_low(each) for key, each in seconds.items() if len(each) >= _FEWEST_TO_COMPARE}
        self._passed = set()
        self._failed = {}
        for pair, results in self._results.items():
            inside = self._is_inside(pair)
            failures = [self._failure(each, usual.get((inside, len(each.timings) - 1))) for each in results]
            if any(each.is_finished and not failure for each, failure in zip(results, failures, strict=True)):
                self._passed.add(pair)
            else:
                self._failed[pair] = list(filter(None, failures))
        self._good = {name for pair in self._passed for name in pair}

    def _failure(self, result: ProbeResult, usual: float | None) -> _Failure | None:
        """`usual` is the time of the largest size that arrived."""
        profile = self._profile
        size = profile.sizes[len(result.timings) - 1]
        if result.is_garbled:
            return _Failure("lossy", "messages arrive with other bytes than were sent")
        if result.resent > _MOST_RESENT:
            return _Failure("lossy", f"{result.resent:.0%} of the packets had to be sent again")
        if usual and result.timings[-1].unexcused > max(usual * profile.slower, usual + profile.margin):
            rate, usual_rate = (format_size(int(size / each)) for each in (result.timings[-1].seconds, usual))
            return _Failure("slow", f"{rate}/s in messages of {format_size(size)}, where {usual_rate}/s is usual")
        if result.is_finished or result.excuse:
            return None
        error = f" ({result.error})" if result.error else ""
        if not result.timings:
            return _Failure("dead", f"no message arrives{error}")
        if size == profile.sizes[-1]:
            return _Failure("lossy", f"messages of {format_size(size)} arrive only at times{error}")
        lost = format_size(profile.sizes[len(result.timings)])
        return _Failure("lossy", f"messages of {format_size(size)} arrive, and those of {lost} do not{error}")

    def _findings(self) -> tuple[list[Finding], list[Pair]]:
        """The widest explanation first. Also the pairs that are neither cleared nor explained."""
        findings = list(self._bad_domains())
        cut_off = {name for finding in findings for name in finding.nodes}
        left = [pair for pair in self._failed if self._is_inside(pair) or cut_off.isdisjoint(pair)]
        bad_nodes = list(self._bad_nodes(left))
        blamed = {finding.nodes[0] for finding in bad_nodes}
        findings += bad_nodes
        open_pairs = []
        for pair in filter(blamed.isdisjoint, left):
            if failure := _confirmed(self._failed[pair]):
                findings.append(Finding("link", failure.defect, list(pair), failure.detail))
            else:
                open_pairs.append(pair)
        return findings, open_pairs

    def _bad_domains(self) -> Iterator[Finding]:
        """Those whose nodes pass with each other, and with no others."""
        members: dict[str, list[str]] = defaultdict(list)
        for name in filter(self._domains.__contains__, self._nodes):
            members[self._domains[name]].append(name)
        reaches_out = {self._domains.get(name) for pair in self._passed if not self._is_inside(pair) for name in pair}
        outward = [pair for pair in self._failed if not self._is_inside(pair) and self._good.issuperset(pair)]
        are_two = len(members) == 2 and sum(map(len, members.values())) == len(self._nodes)
        for domain in sorted(members.keys() - reaches_out)[: 1 if are_two else None]:
            pairs = [pair for pair in outward if domain in map(self._domains.get, pair)]
            failures = [each for pair in pairs for each in self._failed[pair]]
            if len(pairs) > 1 and (failure := _confirmed(failures)):
                domains = sorted(members) if are_two else [domain]
                nodes = [name for each in domains for name in members[each]]
                yield Finding("domain", failure.defect, nodes, failure.detail, domains)

    def _bad_nodes(self, pairs: Iterable[Pair]) -> Iterator[Finding]:
        """Those that fail with several partners, each of which does better than they do."""
        partners: dict[str, list[str]] = defaultdict(list)
        for one, other in pairs:
            if self._failed[one, other]:
                partners[one].append(other)
                partners[other].append(one)
        for name in self._nodes:
            own = partners.get(name, [])
            is_good = name in self._good
            witnesses = [n for n in own if n in self._good and (not is_good or len(partners[n]) < len(own))]
            failures = [each for other in witnesses for each in self._failed[self._pair(name, other)]]
            if len(witnesses) >= (3 if is_good else 2) and (failure := _confirmed(failures)):
                detail = f"{failure.detail}, with each of {plural(len(witnesses), 'good node')}"
                yield Finding("node", failure.defect, [name], detail)

    def _doubt(self, pair: Pair) -> str:
        if failures := self._failed[pair]:
            return f"{failures[-1].detail}, which was seen too seldom to be sure"
        return self._results[pair][-1].excuse


def _confirmed(failures: Sequence[_Failure]) -> _Failure | None:
    """The commonest of these, if they are enough."""
    for defect, _ in Counter(failure.defect for failure in failures).most_common(1):
        if len(failures) >= _TIMES_TO_BE_SURE[defect]:
            return next(failure for failure in failures if failure.defect == defect)
    return None


def _disjoint(pairs: Iterable[Pair]) -> list[Pair]:
    """The first that have no node in common."""
    taken: set[str] = set()
    chosen = []
    for pair in pairs:
        if taken.isdisjoint(pair):
            taken.update(pair)
            chosen.append(pair)
    return chosen
