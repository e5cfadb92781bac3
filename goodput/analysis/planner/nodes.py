"""The nodes of a simulated job. Node n is in domain n // `domain_nodes`. Pure."""

from collections import Counter, OrderedDict, defaultdict

from goodput.policy import SpareCapacity
from goodput.scheduler.pool import NodeRange


class SimNodePool:
    """The working, spare and broken nodes of a simulated job."""

    def __init__(self, cluster_nodes: int, size: NodeRange, spares: int, rejoin: bool) -> None:
        self._size = size
        self._wanted = size.max_nodes + spares
        self._rejoin = rejoin
        self.active: set[int] = set()
        self._spares: OrderedDict[int, None] = OrderedDict()  # these two in the order in which they are called
        self._free = OrderedDict.fromkeys(range(cluster_nodes))
        self._away: set[int] = set()  # failed while the job held them

    @property
    def usable(self) -> int:
        """How many nodes the next attempt would have; 0 if there are too few."""
        return self._size.usable(self._held)

    @property
    def _held(self) -> int:
        return len(self.active) + len(self._spares)

    def holds_outside(self, nodes: range) -> bool:
        return any(node not in nodes for held in (self.active, self._spares) for node in held)

    def options(self, nodes_before: int) -> SpareCapacity:
        return SpareCapacity(can_replace=self.usable >= nodes_before, can_shrink=self.usable > 0, others_may_join=True)

    def fail(self, node: int) -> bool:
        """Returns whether the node was at work."""
        was_active = node in self.active
        if was_active or node in self._spares:
            self._away.add(node)
        self.active.discard(node)
        self._spares.pop(node, None)
        self._free.pop(node, None)
        return was_active

    def repair(self, node: int) -> None:
        returns = self._rejoin and node in self._away and self._held < self._wanted
        self._away.discard(node)
        (self._spares if returns else self._free)[node] = None

    def allocate(self) -> bool:
        """Make up the job's nodes and spares from the cluster's sound ones. False if those are too few to run on."""
        while self._free and self._held < self._wanted:
            self._spares[self._free.popitem(last=False)[0]] = None
        if self._held == self._wanted:
            self._away.clear()
        return self.usable > 0

    def activate(self) -> None:
        for _ in range(self.usable - len(self.active)):
            self.active.add(self._spares.popitem(last=False)[0])


class SimBlockPool(SimNodePool):
    """One whose blocks of `size.multiple` nodes must each be in one domain.

    It counts what `assign_group_ranks` would choose, since calling that at every fault would take minutes.
    """

    def __init__(self, cluster_nodes: int, size: NodeRange, spares: int, rejoin: bool, domain_nodes: int) -> None:
        super().__init__(cluster_nodes, size, spares, rejoin)
        self._width = domain_nodes
        self._held_in: Counter[int] = Counter()
        self._blocks = 0
        self._damaged: set[int] = set()
        """The domains that have lost an active node since the last start."""

    @property
    def usable(self) -> int:
        return self._size.usable(self._blocks * self._size.multiple)

    def fail(self, node: int) -> bool:
        if node in self.active:
            self._damaged.add(node // self._width)
        if node in self.active or node in self._spares:
            self._count(node, -1)
        return super().fail(node)

    def repair(self, node: int) -> None:
        super().repair(node)
        if node in self._spares:
            self._count(node, 1)

    def allocate(self) -> bool:
        """Whole blocks, and then spares in turn in each domain that has one, where they can be used."""
        multiple = self._size.multiple
        self._free |= self._spares
        self._spares.clear()
        sound: dict[int, list[int]] = defaultdict(list)
        for node in [*self.active, *self._free]:
            sound[node // self._width].append(node)
        chosen: list[int] = []
        for nodes in sound.values():
            while len(nodes) >= multiple and len(chosen) < self._size.max_nodes:
                chosen += nodes[:multiple]
                del nodes[:multiple]
        used = dict.fromkeys(node // self._width for node in chosen)
        beside = [sound[domain][turn] for turn in range(self._width) for domain in used if turn < len(sound[domain])]
        elsewhere = [node for domain, nodes in sound.items() if domain not in used for node in nodes]
        chosen += (beside + elsewhere)[: self._wanted - len(chosen)]
        self._free |= dict.fromkeys(self.active)
        self.active = set()
        self._held_in.clear()
        self._blocks = 0
        for node in chosen:
            self._spares[node] = self._free.pop(node)
            self._count(node, 1)
        if self._held == self._wanted:
            self._away.clear()
        return self.usable > 0

    def activate(self) -> None:
        multiple = self._size.multiple
        for domain in self._damaged:  # what is left of a block goes back among the spares
            working = [n for n in range(domain * self._width, (domain + 1) * self._width) if n in self.active]
            for node in working[: len(working) % multiple]:
                self.active.remove(node)
                self._spares[node] = None
                self._spares.move_to_end(node, last=False)
        self._damaged.clear()
        waiting: dict[int, list[int]] = defaultdict(list)
        for node in list(self._spares):
            (block := waiting[node // self._width]).append(node)
            if len(block) == multiple and len(self.active) < self.usable:
                self.active.update(block)
                while block:
                    del self._spares[block.pop()]

    def _count(self, node: int, change: int) -> None:
        domain = node // self._width
        before = self._held_in[domain]
        self._held_in[domain] += change
        self._blocks += self._held_in[domain] // self._size.multiple - before // self._size.multiple
