import shlex
import sys
from pathlib import Path

import pytest

from goodput.cli.main import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "/usr/bin/python")


def test_each_flag_reaches_whoever_reads_it_and_text_stays_text(capsys):
    words = """-N4 --spares 1 --dry-run --drain-bad-nodes -p gpu --time 4:00:00 --gpus-per-node=8 --exclusive
        --nproc_per_node 8 --keep 5 --comment 'a "b" #c' train.py --time '$(date); x'"""
    assert main(["submit", *shlex.split(words)]) == 0
    assert capsys.readouterr().out == Path(__file__).with_name("golden.sbatch").read_text()


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("--comment 'a\nb' train.py", 2, "line break"),
        ("--nodes 4:2 train.py", 2, "N or MIN:MAX"),
        ("--spares=-1 train.py", 2, "0 or more"),
        ("--ntasks-per-node 8 train.py", 2, "one agent"),
        ("--keep 0 train.py", 2, "--keep"),
        ("absent.py", 2, "no such file"),
        ("--dry-run", 2, "no script"),
        ("train.py", 1, "cannot run sbatch"),
    ],
)
def test_bad_input_is_named_before_anything_is_queued(capsys, words, code, cause):
    assert main(["submit", *shlex.split(words)]) == code
    assert cause in capsys.readouterr().err
