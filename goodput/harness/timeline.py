"""Write one attempt's steps to the ledger, in the order that the books need."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from goodput.harness.progress import Merger, Row, Windows
from goodput.harness.rating import rate_job
from goodput.harness.recorder import Recorder
from goodput.harness.worker.protocol import Began, Rating
from goodput.ledger.events import Resumed, Snapshotted, Worked


class Timeline:
    """All times given to it are on this process's monotonic clock."""

    def __init__(self, recorder: Recorder, sources: int, started: float) -> None:
        self._recorder, self._started = recorder, started
        self._merger, self._windows = Merger(sources), Windows()
        self._began: Began | None = None
        self._resumed = False
        self._set_up = 0  # steps that a script took before it attached
        self._flushed = started
        self._snapshot: int | None = None
        self.straggling = 0.0
        """The share of each step that now goes to waiting for a straggler."""
        self.done = 0
        """Steps completed in this attempt."""

    def began(self, note: Began) -> None:
        """The rank whose restore ends last stands for the job."""
        if self._began is not None and self._began.source == "script" != note.source:
            self.flush()
            self._windows, self._resumed, self._set_up, self.done = Windows(), False, note.done, 0
        if self._began is None or (note.source != "script" and note.at > self._began.at):
            self._began = note

    def add(self, source: int, rows: Sequence[Row]) -> None:
        self._merger.add(source, rows)

    def rated(self, ranks: Sequence[Rating]) -> None:
        self._recorder.record(rate_job(ranks, self._recorder.time()))

    def snapshotted(self, step: int) -> None:
        self._snapshot = step

    def advance(self, now: float) -> list[Row]:
        """Record what is ready, and return the job's new rows."""
        rows = [row for row in self._merger.drain(now) if row.done > self._set_up or not row.steps]
        for row in rows:
            self.done = max(self.done, row.done - self._set_up)
            self._record(self._windows.add(row))
        # Events are frequent at first, for those who are watching, and sparse over a run of months.
        longest = min((now - self._started) / 100, 10.0)
        if now - self._flushed >= longest or now == math.inf:
            self._flushed = now
            self._record(self._windows.close())
        return rows

    def flush(self) -> None:
        self._record(self._windows.close())

    def close(self) -> None:
        self.advance(math.inf)
        self._resume()
        self._note_snapshot()

    def _record(self, windows: list[Worked]) -> None:
        for window in windows:
            self._resume()
            excess = max(self.straggling * window.seconds - window.data, 0.0) if window.steps else 0.0
            self._recorder.record(replace(window, time=self._recorder.time(window.time), straggler=excess))
        if windows:
            self._note_snapshot()

    def _resume(self) -> None:
        if (began := self._began) and not self._resumed:
            self._resumed = True
            self._recorder.record(
                Resumed(
                    time=self._recorder.time(began.at),
                    step=began.step,
                    source=began.source,
                    seconds=began.seconds,
                    counter_offset=began.counter_offset,
                )
            )

    def _note_snapshot(self) -> None:
        if self._snapshot is not None:
            self._recorder.record(Snapshotted(time=self._recorder.time(), step=self._snapshot))
            self._snapshot = None
