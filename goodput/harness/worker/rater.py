"""Tell the leader what this rank's steps are worth, and what its device could do."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Literal

from torch import nn

from goodput.harness.worker.link import Link
from goodput.harness.worker.meter import Meter
from goodput.harness.worker.protocol import Rating, Warned
from goodput.health.flops import flops_per_token
from goodput.health.peak import Peak, rank_peak


@dataclass(frozen=True)
class Workload:
    """What the script has said; see `attach`."""

    flops_per_step: float | Literal["count"] | None = None
    flops_per_token: float | None = None
    tokens_per_step: float | None = None
    sequence_length: int | None = None
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            is_amount = isinstance(value, numbers.Real) and 0 < float(value) < math.inf
            if not (value is None or is_amount or (name, value) == ("flops_per_step", "count")):
                raise ValueError(f"{name} must be a number above zero, not {value!r}")
        if self.flops_per_step and self.flops_per_token:
            raise ValueError("give flops_per_step or flops_per_token, not both")


class Rater:
    """It works between steps, and after the first, so that a recovery does not wait for it."""

    def __init__(self, link: Link, meter: Meter, modules: Sequence[nn.Module], workload: Workload) -> None:
        self._link, self._meter, self._modules, self._workload = link, meter, modules, workload
        self._boundaries: Iterator[None] | None = self._rate()

    def at_boundary(self) -> None:
        if self._boundaries is None:
            return
        try:
            next(self._boundaries)
        except Exception as error:  # measuring must not end the job
            self._boundaries = None
            if not isinstance(error, StopIteration):
                self._link.send(Warned(f"there will be no MFU: {type(error).__name__}: {error}"))
        self._meter.begin(self._link.page.fields.step)

    def _rate(self) -> Iterator[None]:
        workload, spec = self._workload, self._link.spec
        per_step = workload.flops_per_step or (None if workload.flops_per_token else spec.flops_per_step)
        rating, dtype = Rating(tokens_per_step=_amount(workload.tokens_per_step)), None
        if per_step == "count":
            from goodput.health.counting import FlopCounter

            yield  # a compiled model may still be warming up in its second step
            with FlopCounter() as counter:
                yield
            rating.counted, dtype = counter.flops or 0.0, counter.dtype
        elif per_step or workload.flops_per_token:
            rating.flops_per_step, rating.flops_per_token = _amount(per_step), _amount(workload.flops_per_token)
        elif shape := flops_per_token(self._modules, int(workload.sequence_length or 0) or self._meter.sequence_length):
            rating.stage, rating.flops_per_token = shape.stage, shape.total

        measured = Peak(spec.measured_peak, "measured", "CPU") if spec.measured_peak else None
        if given := _amount(workload.peak_flops) or spec.peak_flops:
            rating.peak, rating.peak_source = given, "given"
        elif peak := measured or rank_peak(self._modules, dtype):
            rating.peak, rating.peak_source, rating.device = peak
        self._link.send(rating)


def _amount(value: float | str | None) -> float | None:
    return None if value is None else float(value)  # NumPy's numbers are no JSON
