"""How long the compiled job pauses to take new code: `goodput update`, against a stop and a relaunch under torchrun.

Any words on the command line are flags for `goodput run`. Target: with --standby, 10 times less than torchrun.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

from benchmarks.launchers import Launch
from benchmarks.outside import Step, launcher_command, print_table
from goodput.utils.threads import run_in_daemon_thread

_TRIALS = int(os.environ.get("TRIALS", "5"))
_STEPS_BETWEEN = 300  # by which the fork server has caught up
_TRIAL_STEPS = 50


@contextlib.contextmanager
def own_copy() -> Iterator[Launch]:
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Launch(Path(name))) as job:
        shutil.copy(Path(__file__).with_name("compiled_job.py"), job.folder / "train.py")
        yield job


def launch(job: Launch, launcher: str, flags: Sequence[str] = ()) -> None:
    saving = "own" if launcher == "torchrun" else "goodput"
    node = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job.start([*launcher_command(launcher, job.folder), *node, *flags, "train.py", job.folder, f"--saving={saving}"])


def pause(job: Launch, switch: Callable[[], None]) -> float:
    """From the old code's last step to the new code's first. The edit leaves the compiler's cache valid for both."""
    with (job.folder / "train.py").open("a") as script:
        script.write("# edited\n")
    last: Step = max(old := job.run_for(_STEPS_BETWEEN), key=lambda step: step.at)
    switch()
    while (step := job.next_step()).pid in {each.pid for each in old}:
        last = step
    return step.at - last.at


def under_torchrun() -> float:
    """The steps since its last checkpoint are lost as well, which is not counted."""
    with own_copy() as job:

        def launch_after(old: "subprocess.Popen[bytes]") -> None:
            old.wait()
            launch(job, "torchrun")

        def relaunch() -> None:
            job.processes[-1].terminate()
            # On a thread, since steps are timed as they are read.
            run_in_daemon_thread(lambda: launch_after(job.processes[-1]))

        launch(job, "torchrun")
        return median(pause(job, relaunch) for _ in range(_TRIALS))


def under_goodput(flags: Sequence[str], trial: int) -> float:
    with own_copy() as job:

        def update() -> None:
            job.start([sys.executable, "-m", "goodput", "update", job.folder / "run", f"--trial={trial}"])

        launch(job, "goodput", flags)
        pauses = []
        for _ in range(_TRIALS):
            pauses.append(pause(job, update))
            while job.processes[-1].poll() is None:
                job.next_step()
            if job.processes[-1].returncode:
                print(f"An update was not kept:\n{(job.folder / 'output').read_text()[-1000:]}", file=sys.stderr)
        return median(pauses)


def main(flags: Sequence[str]) -> None:
    torchrun = under_torchrun()
    rows = [["torchrun: stop and launch again", f"{torchrun:.2f} s", ""]]
    for trial in (0, _TRIAL_STEPS):
        ours = under_goodput(flags, trial)
        rows.append([f"`goodput update --trial {trial}` {' '.join(flags)}", f"{ours:.2f} s", f"{torchrun / ours:.1f}x"])
    print_table([f"The pause at the switch, median of {_TRIALS}", "", "Less than torchrun"], *rows)


if __name__ == "__main__":
    main(sys.argv[1:])
