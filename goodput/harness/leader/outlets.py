"""Where a leader shows its books to the outside."""

import contextlib

from goodput.console import say
from goodput.dashboards import exporter
from goodput.harness.job import Job
from goodput.harness.recorder import Recorder
from goodput.rundir import RunDir


class Outlets:
    def __init__(self, job: Job, run_dir: RunDir, recorder: Recorder) -> None:
        self._job, self._run_dir, self._recorder = job, run_dir, recorder
        self._open = contextlib.ExitStack()
        self.metrics_url: str | None = None

    def open(self, advertised: str) -> None:
        """`advertised` is the address under which other machines know this one."""
        settings = self._job.settings
        host = settings.metrics_host or ("127.0.0.1" if self._job.is_on_one_machine else "0.0.0.0")
        collector = exporter.BooksCollector(self._recorder.books, self._recorder.lock)
        try:
            port = self._open.enter_context(exporter.serve(collector, host, settings.metrics_port or 0))
        except OSError as error:
            say(f"cannot serve metrics on {host}:{settings.metrics_port or 0} ({error.strerror}); training goes on")
            return
        shown = advertised if host in ("0.0.0.0", "::") else host
        self.metrics_url = f"http://{f'[{shown}]' if ':' in shown else shown}:{port}/metrics"

    def close(self) -> None:
        """The ledger is closed. The run has ended, unless the books say that it is running under another leader."""
        self._open.close()
