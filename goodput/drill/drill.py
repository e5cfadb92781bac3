"""`goodput drill`: run a job clean and under each fault, each time in a scratch run directory.

`crash` and `stop` send the last rank SIGKILL and SIGSTOP. `hang` puts it to sleep in a step, `slow_rank` doubles the
time of its steps, and `exception` raises in its `run.recoverable()`. `node_loss` and `leader_loss` take away an agent,
its workers and its memory, and a spare takes over. `preemption` sends an agent SIGTERM. `damaged_checkpoint` stops the
job and flips a bit in its newest checkpoint. After those two, the job is launched again.
"""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from goodput.drill.cluster import LocalCluster
from goodput.drill.faults import Target, flip_a_bit
from goodput.drill.verdict import Baseline, ChecksumLog, Culprit, Outcome, check_culprit
from goodput.errors import GoodputError
from goodput.harness.protocol.worker import DRILL_VARIABLE
from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status

FAULTS = ("crash", "hang", "stop", "slow_rank", "node_loss", "leader_loss", "preemption", "damaged_checkpoint")
IN_PLACE_FAULTS = ("exception",)
FEWEST_STEPS = 6
_STEPS_TO_NAME_A_STRAGGLER = 200
_TIME_TO_WARM_UP = 60.0


@dataclass(frozen=True)
class DrillPlan:
    """The job that a drill runs, and its size."""

    flags: Sequence[str]
    script: Sequence[str]
    rdzv_conf: str
    nodes: int
    spares: int
    steps: int
    gpus: Sequence[str]
    """The names of this machine's, which several nodes divide."""
    warm: bool
    hang_timeout: float
    in_place: bool = False
    is_ray: bool = False
    standby: bool = False


@dataclass
class _Trial:
    cluster: LocalCluster
    checksum_log: ChecksumLog
    timeout: float = float("inf")

    def until(self, condition: Callable[[], object]) -> bool:
        def read_and_check() -> object:
            self.checksum_log.read()
            return condition()

        return self.cluster.until(read_and_check, self.timeout)

    def pause(self, step: int) -> Path:
        return self.checksum_log.folder / f"pause-{step}"


class Drill:
    """Runs the job without faults for a baseline, and then once with each fault."""

    def __init__(self, plan: DrillPlan, scratch: Path) -> None:
        """Makes the two clean runs. Raises GoodputError if they are no basis for a drill."""
        self._plan = plan
        self._scratch = scratch
        began = time.monotonic()
        first = self._run_clean("clean-1")
        self._time_to_set_up = plan.nodes * (time.monotonic() - began) + _TIME_TO_WARM_UP
        self._timeout = 3 * (time.monotonic() - began) + 4 * plan.hang_timeout + 120
        second = self._run_clean("clean-2")
        if first.steps[0] != second.steps[0]:
            raise GoodputError(
                "the second clean run went on from the first one's state; have the script keep its own checkpoints "
                "under $GOODPUT_RUN_DIR, which is new for each run of a drill"
            )
        self.baseline = Baseline(first, second, plan.steps)
        times = sorted(each.at for each in first.all if each.rank == 0)
        self._step_seconds = statistics.median(after - before for before, after in pairwise(times))

    def run(self, fault: str) -> Outcome:
        if reason := self._why_not(fault):
            return Outcome(fault=fault, note=f"skipped: {reason}")
        steps = self.baseline.steps
        spares = self._plan.spares if fault.endswith("_loss") else 0
        at = steps[len(steps) // 2]
        with self._trial(fault) as trial:
            trial.timeout = self._timeout
            trial.pause(at).touch()
            if fault == "damaged_checkpoint":
                trial.pause(steps[0]).touch()
            self._launch(trial, spares, fault)
            outcome = self._slow(trial, at) if fault == "slow_rank" else self._interrupt(trial, fault, at)
            if outcome.recovered:
                outcome.same_state, difference = self.baseline.compare(trial.checksum_log)
                outcome.note = "; ".join(filter(None, [outcome.note, difference]))
        if not outcome.recovered:
            outcome.note = f"it did not get to step {steps[-1]}; its output is in {self._scratch / fault}"
        outcome.passed = False not in (outcome.recovered, outcome.right_culprit, outcome.same_state, outcome.exact)
        return outcome

    def _why_not(self, fault: str) -> str | None:
        if fault == "slow_rank" and self.baseline.example.world_size == 1:
            return "a lone rank keeps nobody waiting"
        if fault == "slow_rank" and self._plan.is_ray:
            return "stragglers are not looked for among Ray's actors"
        if fault in IN_PLACE_FAULTS and not (self._plan.in_place and self.baseline.example.attached):
            return "it is raised in run.recoverable(), under --restart in-place"
        if fault == "damaged_checkpoint" and not self.baseline.example.attached:
            return "the script keeps its own checkpoints"
        return "there is no spare" if fault.endswith("_loss") and not self._plan.spares else None

    def _interrupt(self, trial: _Trial, fault: str, at: int) -> Outcome:
        outcome = Outcome(fault=fault, recovered=False)
        cluster = trial.cluster
        checksum_log = trial.checksum_log
        if fault == "damaged_checkpoint":  # an earlier one, to fall back to
            if not trial.until(lambda: checksum_log.has(self.baseline.steps[0])):
                return outcome
            self._preempt(trial, self.baseline.steps[0])
            self._launch(trial, 0, fault)
        if not trial.until(lambda: checksum_log.has(at)):
            return outcome
        if fault.endswith("_loss") and self._plan.warm:
            cluster.until(lambda: read_cluster_status(cluster.run_dir).warm, _TIME_TO_WARM_UP)
        if not (workers := cluster.workers()):
            return outcome
        has_standby = self._has_standby(trial, fault, workers[-1])
        known = len(cluster.run_dir.read_accounting().incidents)
        began = time.monotonic()
        culprit = self._inject(trial, fault, workers[-1], at)
        trial.pause(at).unlink(missing_ok=True)

        attempt = workers[-1].attempt + 1
        ended = self.baseline.steps[-1]
        if not trial.until(lambda: checksum_log.has(ended) and checksum_log.first_of(attempt)) or not (
            back := checksum_log.first_of(attempt)
        ):
            return outcome
        reached = max(each.step for each in checksum_log.all if each.attempt < attempt)
        outcome.recovered, outcome.seconds, outcome.steps_lost = True, back.at - began, max(reached + 1 - back.step, 0)
        incidents = cluster.run_dir.read_accounting().incidents[known:]
        outcome.right_culprit, outcome.note = check_culprit(incidents, culprit)
        if checked := [each for each in incidents if each.exact is not None]:
            outcome.exact = checked[-1].exact
            outcome.note = outcome.note or ("" if outcome.exact else checked[-1].evidence[-1])
        if has_standby is not None and incidents and not incidents[-1].standby:
            why = "it was not used" if has_standby else "none was ready in time"
            outcome.note = outcome.note or f"the restart had no standby: {why}"
        elif has_standby:
            outcome.note = outcome.note or "a standby took over"
        if self._plan.in_place and culprit.kind != "preemption" and incidents and incidents[-1].restart:
            outcome.note = outcome.note or f"the restart was {incidents[-1].restart.replace('_', ' ')}"
        if fault == "damaged_checkpoint" and not any(cluster.run_dir.local.glob("checkpoints/step-*.damaged-*")):
            outcome.right_culprit = False
            outcome.note = "the damaged checkpoint was not set aside"
        return outcome

    def _has_standby(self, trial: _Trial, fault: str, worker: Target) -> bool | None:
        """Waits for the one that this fault should call. None if it should call none."""
        cluster = trial.cluster
        plan = self._plan
        needs_one = fault in ("crash", "stop") or (fault.endswith("_loss") if plan.in_place else fault == "hang")
        if not (plan.standby and self.baseline.example.attached and needs_one):
            return None
        node = cluster.leader if fault == "leader_loss" else worker.node

        def is_covered() -> bool:
            status = read_cluster_status(cluster.run_dir)
            ranks = {rank for each in status.nodes if each.name == node for rank in each.ranks}
            holders = [each.name for each in status.nodes if each.state == "spare"] if "_loss" in fault else [node]
            return any(ranks <= set(status.standbys.get(holder, ())) for holder in holders)

        return cluster.until(is_covered, self._time_to_set_up)

    def _inject(self, trial: _Trial, fault: str, worker: Target, at: int) -> Culprit:
        cluster = trial.cluster
        if fault.endswith("_loss"):
            node = cluster.leader if fault == "leader_loss" else worker.node
            cluster.power_off(node)
            return Culprit("node_lost", [], [node])
        if fault in ("preemption", "damaged_checkpoint"):
            self._preempt(trial, at)
            if fault == "damaged_checkpoint":
                newest = cluster.run_dir.local / f"checkpoints/step-{cluster.run_dir.read_accounting().step}"
                for path in sorted(newest.rglob("*.safetensors"), key=lambda path: path.stat().st_size)[-1:]:
                    flip_a_bit(path)
            self._launch(trial, 0, fault)
            return Culprit("preemption", [], [])
        {"crash": worker.crash, "exception": worker.raise_error, "hang": worker.hang, "stop": worker.stop}[fault]()
        return Culprit("crash" if fault in ("crash", "exception") else "hang", worker.ranks, [worker.node])

    def _preempt(self, trial: _Trial, at: int) -> None:
        cluster = trial.cluster
        workers = trial.cluster.workers()
        cluster.signal("n1", signal.SIGTERM)
        if self.baseline.example.attached:  # or they would race ahead of the order to stop
            trial.until(lambda: all(worker.page.fields.stop_at >= 0 for worker in workers))
        trial.pause(at).unlink()
        trial.until(lambda: False)
        for name in list(cluster.agents):
            cluster.power_off(name)

    def _slow(self, trial: _Trial, at: int) -> Outcome:
        outcome = Outcome(fault="slow_rank", recovered=False)
        cluster = trial.cluster
        checksum_log = trial.checksum_log
        if not trial.until(lambda: checksum_log.has(at)) or not (workers := cluster.workers()):
            return outcome
        worker = workers[-1]
        enough = at + _STEPS_TO_NAME_A_STRAGGLER
        delay = max(self._step_seconds, 0.02)
        worker.slow_down(delay)
        trial.pause(at).unlink()
        trial.timeout += 3 * delay * _STEPS_TO_NAME_A_STRAGGLER
        trial.until(lambda: checksum_log.has(enough) or cluster.run_dir.read_accounting().incidents)
        worker.slow_down(0)
        outcome.recovered = trial.until(lambda: checksum_log.has(self.baseline.steps[-1]))
        outcome.steps_lost = 0
        if (incidents := cluster.run_dir.read_accounting().incidents) or checksum_log.has(enough):
            outcome.right_culprit, outcome.note = check_culprit(
                incidents, Culprit("straggler", worker.ranks, [worker.node])
            )
        else:
            outcome.note = "the job ended before a straggler could be told from noise"
        return outcome

    def _run_clean(self, name: str) -> ChecksumLog:
        with self._trial(name) as trial:
            self._launch(trial, 0, name)
            complete = trial.until(lambda: len(trial.checksum_log.steps) >= self._plan.steps)
            if not complete and trial.cluster.wait():
                raise GoodputError(f"the job fails without any fault; its output is in {self._scratch / name}")
        if (steps := len(trial.checksum_log.steps)) < FEWEST_STEPS:
            raise GoodputError(f"the job showed {steps} steps, and a drill needs {FEWEST_STEPS} of a torch optimizer")
        return trial.checksum_log

    @contextlib.contextmanager
    def _trial(self, name: str) -> Iterator[_Trial]:
        plan = self._plan
        folder = self._scratch / name
        run_dir = RunDir(folder / "run")
        checksum_log = ChecksumLog(folder / "checksums")
        checksum_log.folder.mkdir(parents=True)
        # Nothing of a drill may reach the real run's storage, dashboards or pager.
        flags = [*plan.flags, f"--checkpoint-dir={run_dir.checkpoints}", f"--metrics-targets={folder / 'targets'}"]
        flags += ["--metrics-port=0", "--webhook=none", "--check=never", "--profile=never"]
        # Both clean runs start cold, so that the others also show whether a warm start changes anything.
        flags += [f"--imports-dir={self._scratch / ('clean-2' if name == 'clean-2' else 'clean-1') / 'imports'}"]
        environment = os.environ | {DRILL_VARIABLE: str(checksum_log.folder), "GOODPUT_RUN_DIR": str(run_dir.path)}
        with LocalCluster(
            run_dir, plan.nodes, flags, plan.script, environment, rdzv_conf=plan.rdzv_conf, logs=folder
        ) as cluster:
            yield _Trial(cluster, checksum_log)

    def _launch(self, trial: _Trial, spares: int, fault: str) -> None:
        plan = self._plan
        lost = 0 if fault == "leader_loss" else plan.nodes - 1

        def gpus(group_rank: int) -> Mapping[str, str]:
            share = len(plan.gpus) // plan.nodes
            group_rank = group_rank if group_rank < plan.nodes else lost
            return {"CUDA_VISIBLE_DEVICES": ",".join(plan.gpus[group_rank * share :][:share])} if share else {}

        # A lone node would lead, so for a loss that is not the leader's, the spare does.
        trial.cluster.launch(spares, "n2" if fault == "node_loss" and plan.nodes == 1 else "n1", gpus)
