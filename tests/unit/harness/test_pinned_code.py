"""What a launch copies of the user's source, and what a process then imports."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import pytest

import goodput
from goodput.config.program import Program
from goodput.config.settings import resolve
from goodput.config.source_tree import source_tree
from goodput.errors import UsageError
from goodput.store import code
from goodput.store.run_dir import RunDir
from goodput.utils.values import RawValue


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def copy_of(script, **environment):
    return source_tree(Program(str(script), False, []), environment).read()


def test_the_checkout_and_the_path_are_copied_but_no_environment_data_or_run(tmp_path):
    ours = ["bin/train", "bin/a.py", "lib/b/__init__.py", "third-party/c.py"]
    others = [".git/x.py", ".venv/x.py", "env/pyvenv.cfg", "env/x.py", "run/epochs/1", "run/x.py", "bin/a.yaml"]
    write(tmp_path / "project", dict.fromkeys([*ours, *others], ""))
    write(tmp_path, dict.fromkeys(["path/d.py", "target/e.py", "target/e-1.dist-info/METADATA", "beside.py"], ""))
    (tmp_path / "project/lib/loop").symlink_to(tmp_path / "project")
    copy = copy_of(tmp_path / "project/bin/train", PYTHONPATH=f"{tmp_path}/path:{tmp_path}/target")
    found = {path for path in copy.placed_at("/elsewhere/bin") if path.startswith(("/elsewhere", str(tmp_path)))}
    assert found == {*(f"/elsewhere/{name}" for name in ours), f"{tmp_path}/path/d.py"} and copy.is_whole


def test_a_limit_leaves_out_what_is_furthest_from_the_script(tmp_path, monkeypatch):
    write(tmp_path, {"train.py": "1" * 40, "a.py": "2" * 40, "deep/b.py": "3" * 40})
    monkeypatch.setattr(code, "MOST_BYTES", 100)
    copy = copy_of(tmp_path / "train.py")
    assert {"train.py", "a.py"} <= copy.files.keys() and "deep/b.py" not in copy.files and not copy.is_whole


def test_a_stored_copy_is_private_and_says_what_has_changed(tmp_path):
    write(tmp_path / "job", {"train.py": "", "a.py": "", "b.py": ""})
    old = copy_of(tmp_path / "job/train.py")
    (run_dir := RunDir(tmp_path / "run")).create()
    code.store_copy(run_dir, run_dir.job_key(), old)
    assert code.load_copy(run_dir, run_dir.job_key(), old.version) == old
    assert code.load_copy(run_dir, b"another's key", old.version) is None
    assert (run_dir.path / "code" / old.version).stat().st_mode & 0o777 == 0o600
    write(tmp_path / "job", {"train.py": "pass", "c.py": ""})
    (tmp_path / "job/b.py").unlink()
    assert code.describe_changes(old, copy_of(tmp_path / "job/train.py")) == "train.py edited; c.py added; b.py removed"
    files = {path: file for path, file in old.placed_at(str(tmp_path / "job")).items() if str(tmp_path) in path}
    assert sorted(Path(path).name for path in code.EditWatch().edited(files)) == ["b.py", "train.py"]


MAIN = """
    import inspect, multiprocessing, traceback
    import edited, package.removed, space.removed

    def values(_=None):
        return edited.VALUE, package.removed.VALUE, space.removed.VALUE

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(values(), pool.map_async(values, [0]).get(60)[0])
        print(inspect.getsource(edited.fail), end="")
        try:
            edited.fail()
        except KeyError:
            print(traceback.format_exc())
"""


def test_a_process_and_its_children_import_the_copy_under_the_names_on_the_disk(tmp_path):
    job = tmp_path / "job"
    modules = {"edited.py": "VALUE = 1\ndef fail():\n    raise KeyError('old')", "package/__init__.py": ""}
    write(job, {"train.py": MAIN, "package/removed.py": "VALUE = 2", "space/removed.py": "VALUE = 3"} | modules)
    (pinned := tmp_path / "pinned").write_bytes(msgspec.msgpack.encode(copy_of(job / "train.py").placed_at(str(job))))
    write(job, {"train.py": "half an edit (", "edited.py": "VALUE = 9"})
    shutil.rmtree(job / "package")
    shutil.rmtree(job / "space")
    start = f"""
        import runpy, sys
        sys.path[:0] = {str(job)!r}, {str(Path(goodput.__file__).parents[1])!r}
        from goodput.harness.worker.pinned_code import PinnedCode
        PinnedCode({str(pinned)!r}).install()
        runpy.run_path({str(job / "train.py")!r}, run_name="__main__")
    """
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(start)], text=True)
    assert printed.startswith("(1, 2, 3) (1, 2, 3)\ndef fail():\n    raise KeyError('old')\n")
    assert f"File \"{job}/edited.py\", line 3, in fail\n    raise KeyError('old')" in printed
    assert subprocess.check_output([sys.executable, "-c", "import edited; print(edited.VALUE)"], cwd=job) == b"9\n"


@pytest.mark.parametrize(
    ("text", "expected"), [("90s", (90, None)), ("500steps", (float("inf"), 500)), ("1h, 1 step", (3600, 1))]
)
def test_checkpoints_by_the_clock_by_steps_or_both(text, expected):
    settings = resolve({"checkpoint_every": RawValue(text, "--checkpoint-every")})
    assert (settings.checkpoint_every, settings.checkpoint_steps) == expected


@pytest.mark.parametrize("text", ["0steps", "steps", "1.5steps", "5steps,6steps", "1m,2m", "5steps,"])
def test_a_bad_cadence_is_refused(text):
    with pytest.raises(UsageError, match=r"--checkpoint-every.*steps such as 500steps"):
        resolve({"checkpoint_every": RawValue(text, "--checkpoint-every")})
