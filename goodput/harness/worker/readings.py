"""Read the numbers given to `run.record` without ever waiting for the device."""

import math
from collections import deque
from typing import Any

import torch

from goodput.checkpoint.spread import local
from goodput.harness.worker.meter import Meter


class Readings:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._in_flight: deque[tuple[str, torch.Tensor, torch.Event]] = deque()
        self.diverged = False

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise TypeError(f"record takes numbers or 0-d tensors, and {name} has shape {list(value.shape)}")
            value = local(value.detach())
        elif not hasattr(value, "__float__"):
            raise TypeError(f"record takes numbers or 0-d tensors, and {name} is a {type(value).__name__}")
        if name not in ("loss", "tokens"):
            return
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            # A non-blocking copy lands in pinned memory when the stream gets there; the event says when.
            copy, arrived = value.to("cpu", non_blocking=True), torch.Event(value.device)
            arrived.record(torch.accelerator.current_stream(value.device))
            self._in_flight.append((name, copy, arrived))
        else:
            self._note(name, float(value))

    def collect(self) -> None:
        """Take in the values that have reached the host."""
        while self._in_flight and self._in_flight[0][2].query():
            name, copy, _ = self._in_flight.popleft()
            self._note(name, float(copy))

    def _note(self, name: str, value: float) -> None:
        if name == "loss":
            self._meter.loss = value
            self.diverged |= not math.isfinite(value)
        elif math.isfinite(value):
            self._meter.tokens += value
