"""Jobs that keep standbys."""

import contextlib
import signal

import psutil

from goodput.ledger.log_names import agent_log
from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status
from tests.support.jobs import SCRIPTS, Lab

SCRIPT = SCRIPTS / "standby.py"


class StandbyJob:
    """Runs tests/scripts/standby.py, on one node or several."""

    def __init__(self, lab, *script_flags, script=SCRIPT):
        self.lab = lab
        self.agents = []
        self._words = [script, *script_flags]

    def start(self, flags="", ranks=2):
        flags = f"--standby --snapshot-every 1 --max-restarts 1000 {flags}".split()
        self.agents.append(self.lab.run(*flags, *self._words, "--out", self.lab.out, ranks=ranks))
        return self.agents[-1]

    def until(self, condition, what):
        return self.agents[-1].until(condition, what)

    def covered(self):
        return read_cluster_status(RunDir(self.lab.run_dir)).standbys

    def sleepers(self, rank=None):
        """The stopped processes that began as standbys."""
        found = []
        for note in self.lab.events("began", rehearsing=True):
            with contextlib.suppress(psutil.Error):
                if rank in (None, note["rank"]) and psutil.Process(note["pid"]).status() == psutil.STATUS_STOPPED:
                    found.append(psutil.Process(note["pid"]))
        return found

    def until_asleep(self, count=2):
        """With restarts in place a standby sleeps twice, so this waits until the leader has nothing more to ask."""

        def are_ready():
            is_done = True
            for node in self.covered():
                lines = (self.lab.run_dir / agent_log(node)).read_text().splitlines()
                newest = [line for line in lines if "StandbysChanged" in line][-1:]
                is_done &= bool(newest) and "can_rehearse=True" not in newest[0]
            return is_done and sum(map(len, self.covered().values())) == len(self.sleepers()) == count

        self.until(are_ready, f"{count} standbys")
        return self.sleepers()

    def worker(self, rank):
        return psutil.Process(self.lab.events("step", rank=rank)[-1]["pid"])

    def until_stepping(self, attempt, steps=8, ranks=2):
        def has_stepped():
            return all(len(self.lab.events("step", rank=rank, attempt=attempt)) >= steps for rank in range(ranks))

        self.until(has_stepped, f"steps in attempt {attempt}")

    def restarts(self):
        return [(each["restart"], each["standby"]) for each in self.lab.report()["incidents"] if each["restart"]]

    def stop(self):
        self.agents[-1].signal(signal.SIGTERM)
        return self.agents[-1].wait(75)

    def assert_exact(self, ranks=2):
        """Every step that any process has done left the state that it leaves in an unbroken run."""
        done = self.lab.events("step")
        with contextlib.closing(Lab(self.lab.folder / "unbroken")) as lab:
            lab.folder.mkdir()
            lab.environment["GOODPUT_IMPORTS_DIR"] = self.lab.environment["GOODPUT_IMPORTS_DIR"]
            steps = max(note["step"] for note in done) + 1
            lab.run(*self._words, "--out", lab.out, "--steps", steps, "--pause", 0, ranks=ranks).wait(timeout=3000)
            expected = {(note["rank"], note["step"]): note["digest"] for note in lab.events("step")}
        differing = [note for note in done if note["digest"] != expected[note["rank"], note["step"]]]
        assert not differing, differing[:2]
