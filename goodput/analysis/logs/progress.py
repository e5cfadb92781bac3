"""Record how the job went on in one log: its steps, its restarts, and its word that it finished."""

import re
from collections import deque
from typing import NamedTuple

from goodput.analysis.logs.mentions import ProgressAfterError
from goodput.analysis.logs.prefixes import Writer

STEP_MARKERS = ("step", "iter", "epoch", "batch", "update", "loss", "%|", "it/s", "s/it")
END_MARKERS = ("finish", "complete", "done", "succe", "train_runtime", "fit` stopped", "training ended")
RESTART_MARKERS = ("restart worker group", "restart_count=")

_COUNTER = re.compile(
    r"(?<![a-z_-])(?:global[_ ]|train[_/ ]|num_)?(?:step|iter|iteration|epoch|batch|update)\b['\"]?[ :=\[(]*(\d[\d.]*)",
    re.IGNORECASE,
)
_LOSS = re.compile(r"loss['\"]?[ :=]+(-?\d+\.\d+)", re.IGNORECASE)
_BAR = re.compile(r"(\d+)/\d+ \[\d+:\d\d|(\d+)it \[\d+:\d\d|(\d+)%\|")
# Ranks load and download without each other, and a job that is dying still saves and prints its summary.
_NOT_TRAINING = re.compile(
    r"error|exception|fail|abort|signal|wandb:|loading|download|fetching|\bmap\b|\bsav(?:e|ed|ing)\b|resum"
    r"|job step|srun: |slurmstepd",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d\d:\d\d:\d\d")
_FINISHED = re.compile(
    r"\b(?:(?:pre-?)?training|fine-?tuning) (?:(?:is|has|was|successfully) )*"
    r"(?:finished|completed?|done|ended|succeeded)\b(?! (?:for|on)\b)"
    r"|\b(?:finished|completed|done) training\b(?! (?:for |of )?(?:epoch|step))"
    r"|\bINFO\b\W*(?:all )?(?:done|finished)\W*$|(?:finished|completed|exits) successfully\W*$"
    r"|'train_runtime'|fit` stopped: |worker group successfully finished|Job '[^']*' succeeded",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"\W*(?:all )?(?:done|finished)\W*", re.IGNORECASE)
_IN_A_SENTENCE = re.compile(
    r"\b(?:once|when|after|before|until|if|whether|had|having|an?|my|your|his|her|our|their|\w+'s) (?:[a-z]+ ){0,2}$",
    re.IGNORECASE,
)
_STEP_OF_AN_ANSWER = re.compile(r"[\s#*]*Step \d{1,2}[:.*]+ +[A-Z][a-z]+(?: [a-z]+){2}")
_PART_OF_THE_JOB = re.compile(
    r"epoch \d|step \d|load|checkpoint|init|setup|compil|\bnot (?:fin|com|don)|error|fail", re.IGNORECASE
)
_RESTARTED = re.compile(r"will restart worker group|restart_count=[1-9]")
_SUSTAINED_STEPS = 3  # ranks that train together are at most a step or two apart
_BUFFERED_CHARS = 16 << 10  # Python holds up to 8 KiB of stdout as text, and as much again as bytes
_MAX_LINE = 2000


class Mark(NamedTuple):
    """A place in a log, as the totals of the progress before it."""

    lines: int = 0
    chars: int = 0
    steps: int = 0
    """Lines that show a step which the lines before them did not."""
    flushed_steps: int = 0
    """Those of them that cannot have waited in a buffer: a logger's and a progress bar's."""
    finishes: int = 0
    finished: bool = False
    """The job has said that it finished, and has not trained since."""


class Progress:
    """Counts a log's lines of progress. It needs to see steps only while it is `watching`."""

    def __init__(self) -> None:
        self.now = Mark()
        self.watching = False
        self._since = self.now
        self._finished_at = self.now
        self._recent: deque[tuple[str, ...]] = deque(maxlen=16)
        self._last_line: dict[Writer, int] = {}
        self._bars: set[Writer] = set()

    def mark(self) -> Mark:
        """The present place. What follows it is watched until progress is beyond doubt."""
        self.watching, self._since = True, self.now
        self._bars.clear()
        return self.now

    def read(self, writer: Writer, text: str, line: str) -> None:
        """Take in a line that is no error. `line` is `text` with its prefixes."""
        text = text[:_MAX_LINE]
        if says_finished(text):
            self._finish()
        elif self.watching and (step := _step(text)):
            bar = bool(_BAR.search(text))
            if bar and writer not in self._bars:  # a bar is drawn once more when its process dies
                self._bars.add(writer)
                self._recent.append(step)
            elif step not in self._recent or not bar:
                self._count(writer, step, len(text), flushed=bar or bool(_CLOCK.search(line, 0, 200)))

    def read_last(self, text: str) -> None:
        """Take in the log's last line. Anywhere else a bare `done` may end a part of the job, or a printed sample."""
        if _LAST_WORD.fullmatch(text[:_MAX_LINE]):
            self._finish()

    def after(self, mark: Mark, writer: Writer, until: Mark | None = None) -> ProgressAfterError:
        """What has followed an error that `writer` printed at `mark`."""
        end = until or self.now
        moved = end.lines > mark.lines

        def wrote(other: Writer) -> bool:
            return moved and self._last_line.get(other, 0) > mark.lines

        # Without prefixes, a line may be anyone's.
        perhaps_own = any(map(wrote, (writer, writer.launcher, Writer(writer.scope))))
        steps = end.steps - mark.steps
        return ProgressAfterError(
            progressed=perhaps_own or (moved and not writer.is_one_process) or steps >= _SUSTAINED_STEPS,
            sustained=_is_sustained(mark, end),
            by_writer=wrote(writer),
            finished=end.finishes > mark.finishes,
            at_exit=mark.finished,
        )

    def is_sustained(self, mark: Mark) -> bool:
        return _is_sustained(mark, self.now)

    def has_trained_since(self, mark: Mark) -> bool:
        """True if more steps have followed than a rank that is behind can explain."""
        return self.now.steps - mark.steps >= _SUSTAINED_STEPS - 1

    def _finish(self) -> None:
        self.now = self._finished_at = self.now._replace(finishes=self.now.finishes + 1, finished=True)
        self.mark()

    def _count(self, writer: Writer, step: tuple[str, ...], chars: int, flushed: bool) -> None:
        now = self.now
        new = step not in self._recent
        if new:
            self._recent.append(step)
        finished = now.finished and now.steps + new - self._finished_at.steps < _SUSTAINED_STEPS
        flushed_steps = now.flushed_steps + (new and flushed)
        self.now = Mark(now.lines + 1, now.chars + chars, now.steps + new, flushed_steps, now.finishes, finished)
        self._last_line[writer] = self.now.lines
        self.watching = not self.is_sustained(self._since)


def may_say_finished(line: str) -> bool:
    """A first test, for a line that still has its prefixes."""
    return bool(_FINISHED.search(line[:_MAX_LINE]))


def says_finished(text: str) -> bool:
    match = _FINISHED.search(text)
    if match is None or _IN_A_SENTENCE.search(text, max(0, match.start() - 40), match.start()):
        return False
    return not _PART_OF_THE_JOB.search(text, max(0, match.start() - 30), match.end() + 12)


def shows_progress(text: str) -> bool:
    return bool(_step(text))


def says_restarted(text: str) -> bool:
    return _RESTARTED.search(text) is not None


def _is_sustained(start: Mark, end: Mark) -> bool:
    beyond_buffer = end.chars - start.chars > _BUFFERED_CHARS
    return (end.steps - start.steps if beyond_buffer else end.flushed_steps - start.flushed_steps) >= _SUSTAINED_STEPS


def _step(text: str) -> tuple[str, ...]:
    """What tells this step from others; empty if the line shows no progress."""
    bars = [digits for groups in _BAR.findall(text) for digits in groups if digits]
    counters = _COUNTER.findall(text) + bars
    losses = _LOSS.findall(text)
    # A line of metrics may have any word among their names.
    if not (counters and losses) and (_NOT_TRAINING.search(text) or _STEP_OF_AN_ANSWER.match(text)):
        return ()
    return tuple(counters or losses)
