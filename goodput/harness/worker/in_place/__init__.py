"""A worker's side of `--restart in-place`.

The script's process groups are stand-ins that pass each collective on to a real group (`groups`). After a fault the
real ones are aborted, and the worker parks until its agent gives it the next attempt. It then connects new real groups,
and restores into the objects that it already has (`recovery`, `live_state`).

A replacement has no peers during its set-up, since they have done theirs. It is given the answers that its rank
got the first time (`set_up`), and rehearses two steps on made-up answers (`collectives`) before it joins.

Stand-ins are needed because torch cannot replace a group's backend, and its `enable_reconfigure` needs 2.14 and leaves
out `new_group`.

To the leader this is an ordinary attempt, so the policy, the ledger and the choice of a snapshot are the same in all
modes. It sends `StopWorkers` with a time in which to park, hears of the `Survivors`, and keeps them if the size is the
same, a step is saved and nobody refuses. On `StartWorkers` the agents hand parked workers a new spec, and fork one for
each other rank.
"""

from typing import TYPE_CHECKING

from goodput.harness.worker.agent_client import AgentClient

if TYPE_CHECKING:  # it leans on more of torch's internals than a job with warm restarts should
    from goodput.harness.worker.in_place.recovery import Recovery

_recoveries: dict[object, "Recovery"] = {}


def prepare(client: AgentClient) -> None:
    """Call once torch is imported, before the script makes a process group."""
    from goodput.harness.worker.in_place.recovery import Recovery

    _recoveries[client] = Recovery(client)


def recovery_of(client: object) -> "Recovery | None":
    return _recoveries.get(client)
