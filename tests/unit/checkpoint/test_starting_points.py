"""`GOODPUT_FRESH`, `GOODPUT_RESUME_FROM` and `GOODPUT_INIT_FROM` without the launcher, and paths that are URLs."""

import pytest
import torch

import goodput
from goodput.attachment import _closing
from goodput.cli.main import main
from goodput.config import command_line
from goodput.errors import GoodputError, UsageError
from goodput.store.run_dir import RunDir


@pytest.fixture
def launch(alone, monkeypatch, capfd):
    """Returns the weight, the steps that the state has seen, and what was said."""

    def run(steps, add=1, **settings):
        model, progress = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), {"seen": 0}
        model.weight.zero_()
        with monkeypatch.context() as patched:
            patched.setattr("sys.argv", ["train.py", str(add)])
            for name, value in settings.items():
                patched.setenv(f"GOODPUT_{name.upper()}", str(value))
            for _ in goodput.attach({"model": model, "progress": progress}).steps(steps):
                model.weight += add
                progress["seen"] += 1
            _closing.close()
        return model.weight.item(), progress["seen"], capfd.readouterr().err

    return run


def test_a_resume_from_that_no_longer_applies_says_so_and_can_be_repeated(launch, alone):
    launch(2)
    launch(4)
    assert launch(4, 10, resume_from=alone / "step-2")[:2] == (22, 4)
    said = launch(4, 100, resume_from=alone / "step-2")[2]
    assert "was applied in an earlier launch" in said
    assert "nothing was left to do" in said
    assert launch(4, 100, resume_from=alone / "step-2", fresh="Yes")[:2] == (202, 4)
    accounting = RunDir(alone.parent).read_accounting()
    assert ([each.steps_lost for each in accounting.incidents], accounting.steps_lost) == ([2, 2], 4)


def test_missing_checkpoints_stop_a_launch_until_it_is_fresh(launch, alone, tmp_path):
    launch(3)
    alone.rename(tmp_path / "away")
    with pytest.raises(GoodputError, match="this run saved step 3"):
        launch(4)
    assert launch(2, fresh=1, init_from=tmp_path / "away")[:2] == (5, 2)
    assert launch(3, fresh=1, init_from=tmp_path / "away")[:2] == (6, 3)


@pytest.mark.parametrize("flag", ["--snapshot-dir", "--imports-dir", "--log-dir"])
def test_a_url_is_no_directory(flag):
    with pytest.raises(UsageError, match=f"{flag} is 's3://bucket/run': expected a path, not a URL"):
        command_line.parse([flag, "s3://bucket/run", __file__])


@pytest.mark.parametrize("flag", ["--run-dir", "--checkpoint-dir", "--resume-from", "--init-from"])
@pytest.mark.parametrize("url", ["https://host/run", "s3:/bucket/run", "s3://key:secret@bucket/run", "s3://b/../c"])
def test_a_url_that_is_no_buckets_is_refused(flag, url):
    with pytest.raises(UsageError, match=f"{flag} is .*: expected a"):
        command_line.parse([flag, url, __file__])


def test_the_two_starting_points_exclude_each_other():
    with pytest.raises(UsageError, match="give one of them"):
        command_line.parse(["--resume-from=a", "--init-from=b", __file__])


def test_a_parameter_that_was_made_during_the_other_run_is_trained_after_init_from(alone, tmp_path, monkeypatch):
    model = torch.nn.Linear(1, 1)
    for _ in goodput.attach({"model": model}, run_dir=tmp_path / "other").steps(1):
        model.gain = torch.nn.Parameter(torch.full((2,), 3.0))
    monkeypatch.setenv("GOODPUT_INIT_FROM", str(tmp_path / "other"))
    goodput.attach({"model": (model := torch.nn.Linear(1, 1))})
    assert (model.gain.tolist(), model.gain.requires_grad) == ([3, 3], True)


@pytest.mark.parametrize(
    "command",
    ["checkpoint export . --to dcp -o", "demo --run-dir", "report . -o"],
)
def test_no_command_takes_a_url_for_a_path(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), "s3://bucket/run"])
    assert "expected a path, not a URL" in capsys.readouterr().err
