"""Ask every node of an attempt for evidence on its ranks."""

from collections.abc import Sequence

import msgspec

from goodput.harness import messages as m
from goodput.harness.leader.cluster import Cluster


class Probes:
    def __init__(self, cluster: Cluster, seats: Sequence[str]) -> None:
        self._cluster, self._seats = cluster, seats

    async def ask(self, order: m.Probe) -> m.Probed | None:
        """None unless every node answers: one that is silent is the heartbeat's business."""
        replies = await self._cluster.ask(dict.fromkeys(self._seats, order))
        if len(replies) < len(self._seats) or not all(reply.value for reply in replies.values()):
            return None
        joined = m.Probed([], {})
        for node, reply in replies.items():
            probed = msgspec.convert(reply.value, m.Probed)
            for sighting in probed.sightings:
                sighting.node_clock = self._cluster.members[node].on_our_clock(0.0)
            joined.sightings.extend(probed.sightings)
            joined.groups.update(probed.groups)
        return joined
