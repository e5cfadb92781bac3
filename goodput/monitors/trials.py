"""Compare the same steps on the old code and on the new, and say whether an update is to be kept. Pure."""

import math
import statistics
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from goodput.ledger.events import CodeComparison, UpdateVerdict
from goodput.monitors.fingerprints import PARTS, Fingerprint
from goodput.utils.console import plural

WORSE_BY = 0.05
SLOWER_BY = 0.10
_SMALLEST_LOSS = 1e-3
_STANDARD_ERRORS = 3
_WARM_UP_STEPS = 2
_FEWEST_TIMES = 5
_NOTICED_TIME = 0.02
_NOTICED_MEMORY = 0.05
_MOST_POINTS = 200


@dataclass
class _Step:
    """All the ranks' fingerprints of one step, summed."""

    ranks: int = 0
    loss: float = 0.0
    loss_ranks: int = 0
    loss_digest: int = 0
    digests: list[int] = field(default_factory=lambda: [0] * len(PARTS))
    digest_ranks: list[int] = field(default_factory=lambda: [0] * len(PARTS))


class Measurements:
    """What one version of the code did in some steps."""

    def __init__(self, steps: range, world_size: int) -> None:
        self.steps = steps
        self.memory: int | None = None
        """Bytes, of the rank that uses most."""
        self.seconds: list[float] = []
        """Of each step after the first few, without the stalls for snapshots."""
        self._world_size = world_size
        self._seen: dict[int, _Step] = defaultdict(_Step)

    def add_fingerprints(self, fingerprints: Iterable[Fingerprint]) -> None:
        for each in (each for each in fingerprints if each.step in self.steps):
            step = self._seen[each.step]
            step.ranks += 1
            if each.losses:
                step.loss += statistics.fmean(each.losses) if all(map(math.isfinite, each.losses)) else math.nan
                step.loss_ranks += 1
                bits = struct.pack(f"{len(each.losses)}d", *each.losses)
                step.loss_digest += hash((each.rank, int.from_bytes(bits)))
            for part, digest in enumerate(each.parts):
                if digest:
                    step.digests[part] += hash((each.rank, digest))
                    step.digest_ranks[part] += 1

    def add_time(self, step: int, seconds: float) -> None:
        if step in self.steps[_WARM_UP_STEPS:]:
            self.seconds.append(seconds)

    def whole(self, step: int) -> _Step | None:
        """None unless every rank has reported it."""
        found = self._seen.get(step)
        return found if found and found.ranks >= self._world_size else None

    def loss(self, step: int) -> float | None:
        found = self.whole(step)
        return found.loss / found.loss_ranks if found and found.loss_ranks else None

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self.seconds) if len(self.seconds) >= _FEWEST_TIMES else None


def judge(old: Measurements, new: Measurements) -> CodeComparison:
    """For new code that has done all the steps."""
    if not old.steps:
        return _comparison("untried", "switched with no trial", old, new)
    pairs = [(step, first, again) for step in old.steps if (first := old.whole(step)) and (again := new.whole(step))]
    difference = next(filter(None, (_difference(*pair) for pair in pairs)), None)
    losses = [(old.loss(step), new.loss(step)) for step in old.steps]
    compared = [(was, now) for was, now in losses if was is not None and now is not None and math.isfinite(was)]
    late = compared[len(compared) // 2 :]
    verdict: UpdateVerdict = "different"
    if not compared:
        loss = f"{difference or 'no difference was seen'}, but no loss was recorded to compare"
        verdict = "different" if difference else "untried"
    elif difference is None:
        loss = f"identical for {plural(len(pairs), 'step')}"
        verdict = "identical"
    else:
        was, now = (sum(each) / len(late) for each in zip(*late, strict=True))
        loss = f"{difference}; the loss is {now:.4g}, against {was:.4g}, over the last {plural(len(late), 'step')}"
        verdict = "worse" if _is_clearly_worse(late) else "different"
    if verdict != "worse" and _is_clearly_slower(old.seconds, new.seconds):
        verdict = "slower"
    return _comparison(verdict, ", ".join(filter(None, [loss, _speed(old, new), _memory(old, new)])), old, new)


def unfinished(
    verdict: UpdateVerdict, reason: str, old: Measurements | None = None, new: Measurements | None = None
) -> CodeComparison:
    """For an update that ends before its trial has."""
    return _comparison(verdict, reason, old, new) if old and new else CodeComparison(verdict=verdict, summary=reason)


def _difference(step: int, old: _Step, new: _Step) -> str | None:
    """A digest that a rank has not made in time says nothing."""
    for part, (kind, _) in enumerate(PARTS):
        if old.digest_ranks[part] == new.digest_ranks[part] and old.digests[part] != new.digests[part]:
            return f"differs from step {step}, in its {kind}"
    if old.loss_ranks and new.loss_ranks and old.loss_digest != new.loss_digest:
        return f"differs from step {step}, in its loss"
    return None


def _is_clearly_worse(losses: Sequence[tuple[float, float]]) -> bool:
    """By a share of the old loss, and by more than the differences vary from step to step."""
    gaps = [now - was for was, now in losses]
    if not all(map(math.isfinite, gaps)):
        return True
    margin = max(WORSE_BY * statistics.fmean(abs(was) for was, _ in losses), _SMALLEST_LOSS)
    if min(gaps) > margin:  # a loss that explodes varies as much as it rises
        return True
    mean = sum(gap / len(gaps) for gap in gaps)
    noise = _STANDARD_ERRORS * math.hypot(*(gap - mean for gap in gaps)) / len(gaps)
    ends_high = len(gaps) >= 4 and min(gaps[-2:]) > max(margin / WORSE_BY, 2 * max(map(abs, gaps[: len(gaps) // 2])))
    return mean > max(margin, noise) or ends_high


def _is_clearly_slower(old: Sequence[float], new: Sequence[float]) -> bool:
    """Its quick steps must be slower than the old code's slow ones, or a busy moment would turn an update back."""
    if min(len(old), len(new)) < _FEWEST_TIMES:
        return False
    _, old_median, old_slow = statistics.quantiles(old, method="inclusive")
    new_quick, new_median, _ = statistics.quantiles(new, method="inclusive")
    return new_median > (1 + SLOWER_BY) * old_median and new_quick > old_slow


def _speed(old: Measurements, new: Measurements) -> str | None:
    if not (old.step_seconds and new.step_seconds):
        return None
    ratio = new.step_seconds / old.step_seconds
    if abs(ratio - 1) < _NOTICED_TIME:
        return "as fast"
    return f"{ratio - 1:.0%} slower" if ratio > 1 else f"{1 / ratio - 1:.0%} faster"


def _memory(old: Measurements, new: Measurements) -> str | None:
    if not (old.memory and new.memory) or abs(change := new.memory / old.memory - 1) < _NOTICED_MEMORY:
        return None
    return f"{abs(change):.0%} {'more' if change > 0 else 'less'} memory"


def _comparison(verdict: UpdateVerdict, summary: str, old: Measurements, new: Measurements) -> CodeComparison:
    def finite(loss: float | None) -> float | None:
        return loss if loss is not None and math.isfinite(loss) else None

    steps = old.steps[:: len(old.steps) // _MOST_POINTS + 1]
    return CodeComparison(
        verdict=verdict,
        summary=summary,
        losses=[(step, finite(old.loss(step)), finite(new.loss(step))) for step in steps],
        step_seconds=(old.step_seconds, new.step_seconds),
        memory_bytes=(old.memory, new.memory),
    )
