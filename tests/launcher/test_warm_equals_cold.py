"""A worker that is forked must not be able to tell."""

import json
import re
import subprocess
import textwrap

PRELUDE = """
import json, os, signal, sys
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

def tell(**seen):
    with open(f"seen-{attempt}-{rank}.json", "w") as file:
        json.dump(seen, file)

def die_unless(last, ranks=2):
    import glob, time
    while len(glob.glob(f"seen-{attempt}-*.json")) < ranks:
        time.sleep(0.01)
    if attempt < last:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def seen(lab, attempt, rank=0):
    return json.loads((lab.folder / f"seen-{attempt}-{rank}.json").read_text())


def warmth(lab):
    return [attempt.get("warm", False) for attempt in lab.ledger("attempt_started")]


def install(lab, **modules):
    """Make these importable as an installed package's are. Returns the environment for it."""
    for name, text in modules.items():
        lab.script(textwrap.dedent(text), f"site-packages/{name}.py")
    return {"PYTHONPATH": str(lab.folder / "site-packages")}


def test_a_warm_worker_is_as_a_cold_one(lab):
    lab.script("VERSION = 'first'", "job/own.py")
    script = PRELUDE + textwrap.dedent("""
        os.environ["OMP_NUM_THREADS"] = "2"
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import atexit, multiprocessing, random, threading
        import numpy, torch, torch._dynamo
        import own

        def square(x):
            return x * x

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                squared = pool.apply(square, (3,))
            atexit.register(lambda: open(f"atexit-{rank}", "w").close())
            per_attempt = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "GOODPUT_WORKER")
            tell(
                same=dict(
                    argv=sys.argv, path=sys.path, file=__file__, squared=squared, cwd=os.getcwd(),
                    threads=torch.get_num_threads(), compile_disabled=torch._dynamo.config.disable,
                    environment={k: v for k, v in os.environ.items() if k not in per_attempt},
                    python_threads=threading.active_count(), own_session=os.getsid(0) == os.getpid(),
                    signals=[str(signal.getsignal(number)) for number in range(1, 32)],
                    sum=torch.ones(1 << 20).sum().item(),
                ),
                random=[random.random(), numpy.random.rand(), torch.rand(1).item()],
                own=own.VERSION,
            )
            die_unless(0)
            with open(own.__file__, "w") as file:
                file.write("VERSION = 'edited since'")
            die_unless(2)
    """)
    lab.run(lab.script(script, "job/train.py").relative_to(lab.folder), "--id", "${local_rank}").wait()

    assert warmth(lab) == [False, True, True]
    for rank in (0, 1):
        assert seen(lab, 2, rank)["same"] == seen(lab, 0, rank)["same"]
        assert (lab.folder / f"atexit-{rank}").exists()
    assert (seen(lab, 2)["same"]["threads"], seen(lab, 2)["same"]["compile_disabled"]) == (2, True)
    assert [seen(lab, attempt)["own"] for attempt in (0, 1)] == ["first", "edited since"]
    draws = [draw for attempt in range(3) for rank in (0, 1) for draw in seen(lab, attempt, rank)["random"]]
    assert len(set(draws)) == len(draws)


def test_modules_that_a_fork_cannot_share_are_imported_afresh(lab, require):
    require("gcc", "gcc")
    driver = lab.script(
        "static int up; int cuInit(int f) { return !(up = 1); } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }",
        "cuda.c",
    )
    subprocess.run(
        ["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", lab.folder / "libcuda.so.1", driver], check=True
    )
    mark = "import os; PID = os.getpid()\n"
    modules = {
        "harmless": mark
        + "OPTIONS = {k: v for k, v in os.environ.items() if k.startswith('HARMLESS_')}\n"
        + "os.environ['SET_BY_IMPORT'] = '1'",
        "reads_rank": mark + "RANK = os.getenv('LOCAL_RANK')",
        "copies_environment": mark + "ENVIRONMENT = os.environ.copy()",
        "imports_a_reader": mark + "from reads_rank import RANK",
        "starts_thread": mark
        + "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "touches_cuda": mark + f"import ctypes; ctypes.CDLL({str(lab.folder / 'libcuda.so.1')!r}).cuInit(0)",
        "loads_cuda": mark + f"import ctypes; ctypes.CDLL({str(lab.folder / 'libcuda.so.1')!r})",
    }
    script = PRELUDE + textwrap.dedent(f"""
        import {", ".join(modules)}
        afresh = [name for name in {list(modules)} if sys.modules[name].PID == os.getpid()]
        tell(afresh=afresh, rank=imports_a_reader.RANK, set=os.environ.get("SET_BY_IMPORT"))
        die_unless(1)
    """)
    output = lab.run(lab.script(script), env=install(lab, **modules)).wait()

    assert warmth(lab) == [False, True]
    unsafe = [name for name in modules if name not in ("harmless", "loads_cuda")]
    assert seen(lab, 1, rank=1) == {"afresh": unsafe, "rank": "1", "set": "1"}
    assert "reads_rank is imported afresh at each restart, because it reads LOCAL_RANK" in output


def test_a_native_setting_that_differs_by_rank_makes_restarts_cold_and_says_why(lab):
    script = (
        PRELUDE + "os.environ['OMP_NUM_THREADS'] = str(1 + rank)\nimport library\ntell(saw=library.SAW)\ndie_unless(1)"
    )
    environment = install(
        lab,
        library="import ctypes; libc = ctypes.CDLL(None); libc.getenv.restype = ctypes.c_char_p\n"
        "SAW = int(libc.getenv(b'OMP_NUM_THREADS'))",
    )
    output = lab.run(lab.script(script), env=environment).wait()

    assert "restarts are cold: the script sets OMP_NUM_THREADS differently" in output
    assert warmth(lab) == [False, False]
    assert [seen(lab, 1, rank)["saw"] for rank in (0, 1)] == [1, 2]


def test_a_setting_that_changes_between_attempts_is_not_ignored(lab):
    script = PRELUDE + textwrap.dedent("""
        os.environ["LIBRARY_MODE"] = f"mode {attempt > 0}"
        import library, goodput
        goodput.attach({})
        tell(mode=library.MODE)
        die_unless(1, ranks=1)
    """)
    environment = install(lab, library="import os; MODE = os.environ['LIBRARY_MODE']")
    output = lab.run("--max-restarts", 1, lab.script(script), ranks=1, env=environment).wait()

    assert "the script now sets LIBRARY_MODE differently" in output
    assert warmth(lab) == [False, True, False]
    assert seen(lab, 2)["mode"] == "mode True"


def test_an_import_that_hangs_in_the_fork_server_makes_restarts_cold(lab):
    library = "import time\nif b'fork-server' in open('/proc/self/cmdline', 'rb').read(): time.sleep(3600)"
    script = lab.script(PRELUDE + "import library\ntell()\ndie_unless(2, ranks=1)")
    output = lab.run("--startup-timeout", 3, script, ranks=1, env=install(lab, library=library)).wait()
    assert output.count("the fork server's imports did not end") == 1
    assert warmth(lab) == [False, False, False]


def test_restart_cold_never_forks(lab):
    script = PRELUDE + "import library\ntell(afresh=library.PID == os.getpid())\ndie_unless(1)"
    lab.run("--restart", "cold", lab.script(script), env=install(lab, library="import os; PID = os.getpid()")).wait()
    assert seen(lab, 1)["afresh"]


def test_a_later_launch_starts_warm_unless_the_script_or_what_it_sets_has_changed(lab):
    script = textwrap.dedent("""
        import glob, os, time
        os.environ["LIBRARY_MODE"] = open("mode").read()
        import library, goodput
        goodput.attach({})
        print("library:", library.MODE, "afresh" if library.PID == os.getpid() else "preloaded")
        while not any(library.MODE in open(path).read() for path in glob.glob("run/imports/*.json")):
            time.sleep(0.01)
    """)
    environment = install(lab, library="import os; MODE, PID = os.environ['LIBRARY_MODE'], os.getpid()")

    def launch(mode, text=script):
        lab.script(mode, "mode")
        job = lab.run("--max-restarts", 0, lab.script(text), ranks=1, env=environment | {"GOODPUT_IMPORTS_DIR": ""})
        return re.findall("library: (.*)", job.wait())

    assert launch("mode-a") == ["mode-a afresh"]
    assert launch("mode-a") == ["mode-a preloaded"]
    assert launch("mode-b") == ["mode-b afresh"]
    assert launch("mode-b") == ["mode-b preloaded"]
    assert launch("mode-b", f"{script}# edited") == ["mode-b afresh"]
    assert warmth(lab) == [False, True, True, False, True, False]
    assert {path.stat().st_mode & 0o777 for path in lab.run_dir.glob("imports/*.json")} == {0o600}
