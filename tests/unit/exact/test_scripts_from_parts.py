"""Each script that is written from parts resumes bit for bit, or is refused in its first steps."""

import linecache
import os

import pytest
import torch

from goodput.attachment import _closing
from goodput.errors import StateError
from tests.support.scripts_from_parts import LOOPS, REFUSED, choose, write
from tests.support.states import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:This DataLoader will create", "ignore:.*fork")


@pytest.fixture
def launch(alone, tmp_path, monkeypatch):
    """Runs a script in this process, and returns what it has seen and its weights."""

    def run(text, name, fault=""):
        (tmp_path / "script.py").write_text(text)
        linecache.checkcache()
        settings = {"GOODPUT_RUN_DIR": tmp_path / name, "OUT": tmp_path / name, "GOODPUT_SNAPSHOT_EVERY": 1}
        for variable, value in (settings | {"FAULT": fault}).items():
            monkeypatch.setenv(variable, str(value))
        variables = {}
        try:
            exec(compile(text, str(tmp_path / "script.py"), "exec"), variables)
        finally:
            _closing.close()
            variables["loader"]._iterator = None  # torch waits 5 s for each worker that the garbage collector ends
            variables.clear()
        return torch.load(tmp_path / f"{name}-0.pt")

    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCRIPTS", "60"))))
def test_in_one_process(launch, seed, monkeypatch):
    text = write(parts := choose(seed).copy()).replace("600", "8")
    print(parts)
    if parts["loop"] in REFUSED:
        with pytest.raises(StateError, match=r"run\.batches"):
            launch(text, "refused")
        return
    unbroken = launch(text, "unbroken")
    with pytest.raises(MemoryError):
        launch(text, "broken", "raise")
    assert_same(launch(text, "broken"), unbroken)

    is_isolated = parts["dataset"] in ("shuffle buffer", "stream with a state", "stream") and parts["workers"] == "none"
    if not is_isolated and "run.batches" not in LOOPS[parts["loop"]]:
        untouched = text.replace('"data": loader, ', "")
        assert_same(launch(untouched, "untouched"), unbroken)
