"""Write one attempt's steps to the ledger, in the order that the accounting needs."""

import math
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from goodput.harness.leader.ledger import Ledger
from goodput.harness.protocol.steps import StepAggregator, StepRecord, total
from goodput.harness.protocol.worker import FlopsEstimate, NewHyperparameters, NextStage, Restored
from goodput.ledger.events import (
    FlopsEstimated,
    FlopsSource,
    HyperparametersChanged,
    Repeated,
    Resumed,
    Snapshotted,
    StageEnded,
    StartPart,
    StartProfiled,
    Worked,
)
from goodput.utils.console import say

_CHANGES_SHOWN = 6
_TIME_TO_REPORT = 1.0  # for the other ranks' start profiles


def aggregate_flops(ranks: Sequence[FlopsEstimate], time: float) -> FlopsEstimated:
    first = ranks[0]
    peaks = [rank.peak for rank in ranks if rank.peak]
    per_step = first.flops_per_step
    per_token = first.flops_per_token
    source: FlopsSource = "given"
    if first.counted is not None:
        source = "counted"
        per_step = sum(rank.counted or 0.0 for rank in ranks) or None
    elif stages := {rank.stage: rank.flops_per_token or 0.0 for rank in ranks if rank.stage}:
        source, per_token = "model_shape", sum(stages.values())  # replicas and shards of a stage count once
    has_peak = len(peaks) == len(ranks)
    return FlopsEstimated(
        time=time,
        source=source if per_step or per_token else None,
        flops_per_step=per_step,
        flops_per_token=per_token,
        tokens_per_step=first.tokens_per_step,
        # What else ran on a CPU while one rank measured it can only have lowered that rank's figure.
        peak_flops=(max(peaks) * len(peaks) if first.peak_source == "measured" else sum(peaks)) if has_peak else None,
        peak_source=first.peak_source if has_peak else None,
        device=first.device,
    )


class StepBatcher:
    """Packs rows into ledger events. A rollback splits an event evenly, so each holds like steps.

    A step that a dead rank did not finish has fewer tokens than the others, and is kept apart.
    """

    def __init__(self) -> None:
        self._open: list[StepRecord] = []
        self._seconds = 0.0
        self._steps = 0
        self._stepped = False

    def add(self, row: StepRecord) -> list[Worked]:
        first = bool(row.steps) and not self._stepped  # kept apart, to be compared with those after it
        self._stepped |= first
        closed = self.close() if self._open and not self._resembles(row) else []
        self._open.append(row)
        self._seconds += row.seconds
        self._steps += row.steps
        return closed + self.close() if first or not row.steps else closed

    def close(self) -> list[Worked]:
        if not self._open:
            return []
        row = total(self._open)
        self._open = []
        self._seconds = 0.0
        self._steps = 0
        return [
            Worked(
                time=row.time,
                steps=row.steps,
                seconds=row.seconds,
                data=row.data,
                checkpoint=row.stall,
                phases=row.phases,
                tokens=row.tokens,
                loss=row.loss,
                tallies=row.tallies,
            )
        ]

    def _resembles(self, row: StepRecord) -> bool:
        if not row.steps or row.ranks != self._open[-1].ranks:
            return False
        short, long = sorted((self._seconds / self._steps, row.seconds / row.steps))
        return long <= 2 * short + 0.1


class AttemptRecorder:
    """Merges the nodes' step records and batches them into events. All times given to it are on the loop's clock."""

    def __init__(self, ledger: Ledger, sources: int, started: float) -> None:
        self._ledger = ledger
        self._started = started
        self._aggregator = StepAggregator(sources)
        self._windows = StepBatcher()
        self._began: Restored | None = None
        self._resumed = False
        self._set_up = 0  # steps that a script took before it attached
        self._flushed = started
        self._snapshot: int | None = None
        self._straggling = 0.0
        self._noted: list[NewHyperparameters | NextStage] = []
        self._start: dict[StartPart, float] | None = None
        self._start_due = math.inf
        self._has_recorded_start = False
        self._repeats: int | None = None
        """While the attempt is on trial: how many of its steps the run has already."""
        self._on_trial: list[StepRecord] = []
        self.done = 0
        """Steps completed in this attempt."""

    def begin_trial(self, repeats: int) -> None:
        """Record no step, unless `keep_trial` is called."""
        self._repeats = repeats

    def keep_trial(self) -> None:
        """The attempt has done its repeats. To the ledger, it resumes where they end."""
        repeats = self._repeats or 0
        rows = self._on_trial
        self._repeats = None
        self._on_trial = []
        repeated = [row for row in rows if repeats and row.done <= repeats]
        self._record_repeated(repeated)
        if self._began and repeats:
            at = repeated[-1].time if repeated else self._began.at
            self._began = replace(self._began, step=(self._began.step or 0) + repeats, at=at, seconds=0.0)
        self._resume()
        for row in rows[len(repeated) :]:
            self._record(self._windows.add(replace(row, steps=min(row.steps, row.done - repeats))))

    def began(self, event: Restored) -> None:
        """The rank whose restore ends last stands for the job."""
        if self._began is not None and self._began.source == "script" != event.source:
            self._record(self._windows.close())
            self._windows = StepBatcher()
            self._resumed = False
            self._on_trial = []
            self._set_up = event.done
            self.done = 0
        if self._began is None or (event.source != "script" and event.at > self._began.at):
            self._began = event

    def add(self, source: int, rows: Sequence[StepRecord]) -> None:
        self._aggregator.add(source, rows)

    def record_flops(self, ranks: Sequence[FlopsEstimate]) -> None:
        self._ledger.record(aggregate_flops(ranks, self._ledger.time()))

    def start_profiled(self, seconds: dict[StartPart, float], now: float) -> None:
        """A rank that is slow to start shows on the others as time spent on process groups."""
        if seconds and (self._start is None or seconds.get("process_groups", 0) < self._start.get("process_groups", 0)):
            self._start, self._start_due = seconds, min(self._start_due, now + _TIME_TO_REPORT)

    def note(self, event: NewHyperparameters | NextStage) -> None:
        """Every rank says the same."""
        if event in self._noted:
            return
        self._noted.append(event)
        if isinstance(event, NextStage):
            self._ledger.record(StageEnded(time=self._ledger.time(), step=event.step))
        else:
            self._ledger.record(
                HyperparametersChanged(time=self._ledger.time(), step=event.step, changes=event.changes)
            )
            more = f", and {len(event.changes) - _CHANGES_SHOWN} more" * (len(event.changes) > _CHANGES_SHOWN)
            say(f"the script has changed {'; '.join(event.changes[:_CHANGES_SHOWN])}{more}; the new values are used")

    def snapshotted(self, step: int) -> None:
        # This snapshot may be committed at once, and a resume that is recorded after a later checkpoint discards it.
        self._resume()
        self._snapshot = step

    def advance(self, now: float) -> list[StepRecord]:
        """Record what is ready, and return the job's new rows."""
        rows = [row for row in self._aggregator.drain(now) if row.done > self._set_up or not row.steps]
        for row in rows:
            self.done = max(self.done, row.done - self._set_up)
            if self._repeats is None:
                self._record(self._windows.add(row))
            else:
                self._on_trial.append(row)
        if self._start and not self._has_recorded_start and now >= self._start_due:
            rounded = {part: round(self._start.get(part, 0.0), 3) for part in get_args(StartPart)}
            self._ledger.record(StartProfiled(time=self._ledger.time(), seconds=rounded))
            self._has_recorded_start = True
        # Events are frequent at first, for those who are watching, and sparse over a run of months.
        longest = min((now - self._started) / 100, 10.0)
        if now - self._flushed >= longest or now == math.inf:
            self._flushed = now
            self._record(self._windows.close())
            if self._resumed:  # a snapshot ends after its step, and the next step may be long in coming
                self._note_snapshot()
        return rows

    def set_straggling(self, share: float) -> None:
        """From now on, this share of each step goes to waiting for a straggler."""
        self._record(self._windows.close())
        self._straggling = share

    def close(self) -> None:
        self.advance(math.inf)
        self._record_repeated(self._on_trial)
        self._resume()
        self._note_snapshot()

    def _record(self, windows: list[Worked]) -> None:
        for window in windows:
            self._resume()
            excess = max(self._straggling * window.seconds - window.data, 0.0) if window.steps else 0.0
            self._ledger.record(replace(window, time=self._ledger.time(window.time), straggler=excess))
        if windows:
            self._note_snapshot()

    def _record_repeated(self, rows: Sequence[StepRecord]) -> None:
        """The first step is left to the start, since it may compile."""
        if len(rows) > 1:
            self._ledger.record(Repeated(time=self._ledger.time(rows[-1].time), seconds=rows[-1].time - rows[0].time))

    def _resume(self) -> None:
        if (began := self._began) and not self._resumed and self._repeats is None:
            self._resumed = True
            self._ledger.record(
                Resumed(
                    time=self._ledger.time(began.at),
                    step=began.step,
                    source=began.source,
                    seconds=began.seconds,
                    counter_offset=began.counter_offset,
                )
            )

    def _note_snapshot(self) -> None:
        if self._snapshot is not None:
            self._ledger.record(Snapshotted(time=self._ledger.time(), step=self._snapshot))
            self._snapshot = None
