"""Recognise where a launch begins in a file that several have appended to, as they do to nohup.out. Pure."""

import re
from collections import Counter

from goodput.analysis.logs.prefixes import Writer
from goodput.analysis.logs.progress import shows_progress
from goodput.monitors.signatures import Needle

# Each launcher prints its own once.
MARKERS = (
    "nohup: ignoring input",
    "Setting OMP_NUM_THREADS environment variable",  # torchrun
    "were not passed to `accelerate launch`",
    ":main] cmd = ",  # DeepSpeed
    "Started a local Ray instance",
)

_WORD = re.compile(r"[A-Za-z]{2,}")
_OF_AN_ERROR = re.compile(r'Traceback|File "|Error|Exception')
_FEWEST_WORDS = 3
_HEAD = 1000


def opening_line(text: str) -> str | None:
    """A log's first line, if it says enough to be known again and is not of the kind that a job goes on printing."""
    line = text[:_HEAD].partition("\n")[0]
    is_usual = shows_progress(line) or _OF_AN_ERROR.search(line)
    return line if len(_WORD.findall(line)) >= _FEWEST_WORDS and not is_usual else None


class Openings:
    """Counts the lines of one launch that a later launch would print too: the file's first, and launchers' banners."""

    def __init__(self) -> None:
        self._seen = Counter[tuple[Writer, bytes]]()

    def saw(self, writer: Writer, line: str) -> None:
        self._seen[writer, _shape(line)] += 1

    def begins_another(self, writer: Writer, line: str, *, was_reported: bool) -> bool:
        """For a line after a failure, which a launcher may have reported.

        A line that has come twice is printed by each rank or node, and one of those may just be late.
        """
        return self._seen[writer, _shape(line)] == 1 or (was_reported and any(marker in line for marker in MARKERS))


def _shape(line: str) -> bytes:
    banner = next((marker for marker in MARKERS if marker in line), None)
    return Needle.of(banner or line[:_HEAD]).shape
