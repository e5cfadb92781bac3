"""Checksum the state that other ranks should hold too, so that the leader can compare."""

import zlib
from collections import defaultdict
from time import monotonic

import torch
from torch import Tensor

from goodput.checkpoint.spread import local
from goodput.checkpoint.state import Capture, State
from goodput.kernels.checksum import checksums

# A CPU reads all of a replica for this but copies only its share, so a large one would double a snapshot's cost.
_CHEAP_ON_A_CPU = 64 << 20


class ReplicaChecksums:
    def __init__(self, state: State, when: str) -> None:
        self._state, self._when = state, when if state.world.size > 1 else "never"
        self.cost = 0.0
        """What the last `start` held training up for."""
        self._keys: list[str] = []
        self._groups: dict[str, list[str]] = {}
        self._sums: dict[str, Tensor] = {}
        self._arrivals: list[torch.cuda.Event] = []

    def start(self) -> None:
        self.cost = 0.0
        if self._when == "never":
            return
        began, capture = monotonic(), self._state.capture(loaders=False)
        if self._keys != list(capture.tensors):
            self._keys, self._groups = list(capture.tensors), self._group(capture)
            self._when = self._when if self._groups else "never"
        groups = self._groups.items()
        sums = {label: checksums([local(capture.tensors[key]) for key in keys]) for label, keys in groups}
        self._sums = {label: each.to("cpu", non_blocking=True) for label, each in sums.items()}
        self._arrivals = [torch.cuda.current_stream(t.device).record_event() for t in sums.values() if t.is_cuda]
        self.cost = monotonic() - began

    def result(self) -> dict[str, int]:
        for arrival in self._arrivals:
            arrival.synchronize()
        # Sorted, because optimizer state need not appear in the same order on every rank.
        return {label: hash(tuple(sorted(each.tolist()))) for label, each in self._sums.items()}

    def _group(self, capture: Capture) -> dict[str, list[str]]:
        groups: dict[tuple[str, tuple[int, ...], str], list[str]] = defaultdict(list)
        on_cpu = 0
        for entry, key, tensor in capture.items():
            if (spread := entry.spread(key, tensor)) and len(spread.replicas) > 1:
                groups[entry.name, spread.replicas, tensor.device.type].append(key)
                on_cpu += local(tensor).nbytes * tensor.is_cpu
        return {
            f"{name}/{device}-{zlib.crc32(repr(ranks).encode()):x}-{ranks[0]}": keys
            for (name, ranks, device), keys in groups.items()
            if device != "cpu" or on_cpu <= _CHEAP_ON_A_CPU or self._when == "always"
        }
