"""Which checkpoint a job resumes from, shared by the launcher and by scripts that run without it."""

from collections.abc import Iterator
from pathlib import Path

from goodput.checkpoint.manifest import MANIFEST, is_dcp_folder
from goodput.checkpoint.storage import CheckpointDir
from goodput.errors import DamagedError, UsageError
from goodput.ledger.books import ResumedFrom


def resolve_checkpoint(path: Path) -> Path:
    """A checkpoint; or the newest in a checkpoint directory or a run directory."""
    if (path / MANIFEST).exists() or is_dcp_folder(path):
        return path
    for checkpoints in (CheckpointDir(path), CheckpointDir(path / "checkpoints")):
        if steps := checkpoints.steps():
            return checkpoints.folder(steps[0])
    if path.name.startswith("step-") and path.is_dir():
        return path  # verification will say what it lacks
    problem = "holds no checkpoint" if path.exists() else "does not exist"
    raise UsageError(f"{path} {problem}; give a step-<N> folder, a folder of those, or a DCP folder")


class Choice:
    """Offers checkpoints, best first. Tell it of those that fail verification, and of the one that passes."""

    def __init__(self, checkpoints: CheckpointDir, run_id: str, epoch: int, resumed_from: ResumedFrom) -> None:
        self._checkpoints, self._run_id, self._epoch = checkpoints, run_id, epoch
        self._resumed_from = resumed_from
        self._problems: dict[Path, str] = {}
        self._own = checkpoints.steps()
        self._superseded = [step for step in self._own if self._is_superseded(step)]

    @property
    def newest_step(self) -> int:
        """Of the run's own checkpoints that may be resumed; -1 if there is none."""
        return max((step for step in self._own if step not in self._superseded), default=-1)

    @property
    def has_rejected(self) -> bool:
        return bool(self._problems)

    def candidates(self) -> Iterator[Path]:
        yield from (self._checkpoints.folder(step) for step in self._own if step not in self._superseded)
        if self._resumed_from.path and self.newest_step < 0:  # once the run has its own, they alone count
            yield resolve_checkpoint(Path(self._resumed_from.path))

    def reject(self, folder: Path, problem: str) -> str:
        """Returns what to tell the user."""
        self._problems[folder] = problem
        return f"{folder} is damaged ({problem}); looking for an earlier checkpoint"

    def accept(self, step: int | None) -> list[str]:
        """Set aside what is newer than the `step` chosen, so that the run's own steps can take those names."""
        notes = []
        for later in self._own:
            if step is not None and later > step:
                damaged = self._checkpoints.folder(later) in self._problems
                aside = self._checkpoints.set_aside(later, "damaged" if damaged else "superseded", self._epoch)
                notes.append(f"kept step-{later} as {aside.name}")
        return notes

    def refuse_fresh_start(self) -> None:
        """Call when no candidate is left."""
        if self._problems:
            folder, problem = next(iter(self._problems.items()))
            raise DamagedError(
                f"no intact checkpoint is left (the newest, {folder}: {problem}); not starting from scratch. "
                "Repair it, or use another --run-dir"
            )

    def _is_superseded(self, step: int) -> bool:
        """Whether it was written before the user asked to start from another checkpoint."""
        if self._resumed_from.path is None:
            return False
        if stamp := self._checkpoints.stamp(step):
            return stamp.run != self._run_id or stamp.epoch < self._resumed_from.epoch
        return self._resumed_from.epoch == self._epoch
