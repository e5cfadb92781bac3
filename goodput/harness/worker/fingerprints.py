"""In a drill: write down the state's checksums after each step, and stand still where a fault is to strike."""

import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import torch
import xxhash
from torch.nn.parallel import DistributedDataParallel

from goodput.checkpoint.entries.generators import ProcessGenerators
from goodput.checkpoint.spread import World, local
from goodput.checkpoint.state import State
from goodput.harness.worker.link import AgentLink
from goodput.harness.worker.meter import Meter
from goodput.harness.worker.protocol import Fingerprint
from goodput.kernels.checksum import checksums


class Fingerprints:
    def __init__(self, link: AgentLink, meter: Meter, state: State, attached: Iterable[object]) -> None:
        self._link, self._meter, self._state = link, meter, state
        self._folder = Path(link.spec.drill or "")
        modules = (inner for each in attached if isinstance(each, torch.nn.Module) for inner in each.modules())
        self._regroups = state.world.size > 2 and any(
            isinstance(each, DistributedDataParallel) and not each.find_unused_parameters for each in modules
        )

    def at_boundary(self) -> None:
        link, fields, world = self._link, self._link.page.fields, self._state.world
        line = Fingerprint(
            link.spec.attempt,
            world.rank,
            world.size,
            fields.step,
            time.monotonic(),
            link.attached,
            self._regroups,
            self._sums(),
        )
        with (self._folder / f"attempt-{line.attempt}-rank-{line.rank}.jsonl").open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")
        while (self._folder / f"pause-{fields.step}").exists():
            fields.waiting_for_agent = True
            time.sleep(0.005)
        fields.waiting_for_agent = False
        self._meter.begin(fields.step)

    def _sums(self) -> dict[str, int]:
        """Without the process's generators: a script need not seed those that it does not use."""
        capture = self._state.capture(loaders=False)
        sums = dict(zip(capture.tensors, checksums(list(map(local, capture.tensors.values()))).tolist(), strict=True))
        sums |= {key: xxhash.xxh3_64_intdigest(msgspec.json.encode(value)) for key, value in capture.values.items()}
        return {key: each for key, each in sums.items() if not key.startswith(ProcessGenerators.NAME)}


def of_optimizer(link: AgentLink, meter: Meter, optimizer: torch.optim.Optimizer) -> Fingerprints:
    """For a script that attaches nothing."""
    weights = torch.nn.ParameterList(each for group in optimizer.param_groups for each in group["params"])
    return Fingerprints(link, meter, State({"parameters": weights, "optimizer": optimizer}, World.current()), ())
