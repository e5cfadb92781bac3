"""The commands of "Change a running job", as they stand there."""

import re

from goodput.store.run_dir import RunDir
from tests.support import guides
from tests.support.jobs import GOODPUT


def test_each_command_prints_what_is_shown_under_it(lab, monkeypatch):
    page = (guides.DOCS / "steering.md").read_text()
    for code, name in guides.FILE.findall(page):
        lab.script(code, name)
    job = lab.start(*GOODPUT, *re.search(r"goodput (run .* live\.py .*)", page)[1].split())
    job.until(lambda: RunDir(lab.folder / "runs/live").read_state().step, "a step")
    # A live job's step is a matter of time.
    varying = r"(from step|with step|live/checkpoints/step)[ -]\d+|is \S+, against \S+"
    monkeypatch.setattr(guides, "TIMED", re.compile(f"{varying}|{guides.TIMED.pattern}"))
    guides.follow(lab, "steering")
    job.wait(75)
