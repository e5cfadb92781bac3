"""What the leader and the agents say about standbys."""

import msgspec

from goodput.harness.protocol.worker import SetUp


class StandbyKey(msgspec.Struct, frozen=True, kw_only=True):
    """What a node's standbys were made for. An attempt uses them only if it has an equal key for that node."""

    code: str | None
    """The version of the pinned code that they run."""
    arguments: tuple[bytes, ...] | None
    """Those that an update has given it."""
    world_size: int
    nodes: int
    group_rank: int
    first_rank: int
    workers: int
    history: tuple[int, int]
    """The run's origin and its rollbacks, after which the loggers name their runs."""
    set_up: SetUp | None = None
    """For a restart in place: the set-up that each has replayed by itself."""
    store: tuple[str, int] | None = None
    """For a warm restart: where all the job's standbys have met. They are then of use only all together."""

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.workers)

    def __repr__(self) -> str:
        return f"StandbyKey({self.ranks}, {self.set_up or self.store})"  # arguments may hold tokens


class ReadyStandbys(msgspec.Struct, frozen=True):
    """Those of one key that are asleep on a node."""

    key: StandbyKey
    ranks: list[int]
    can_rehearse: bool = False
    """Some wait in `attach`, and have yet to run a step."""

    @property
    def is_whole(self) -> bool:
        return len(self.ranks) == self.key.workers


class StandbyProblem(msgspec.Struct, frozen=True):
    """Why standbys were not made."""

    reason: str
    """Empty if they were ended on purpose."""
    may_pass: bool = False
    """It is no fault of the script's: there was no room, or they were killed."""
    are_kept: bool = False
    """Only their rehearsal is put off."""
    is_replay: bool = False
    """See `NotRecoverable.is_replay`."""
