"""A worker that is forked must not be able to tell."""

import json
import signal
import subprocess
import textwrap
import zipfile

import pytest

from tests.support.jobs import wait_until

PRELUDE = """
import json, os, signal, sys
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

def tell(**seen):
    with open(f"seen-{attempt}-{rank}.json", "w") as file:
        json.dump(seen, file)

def die_unless(last, ranks=2, preloaded=True):
    import glob, time
    while len(glob.glob(f"seen-{attempt}-*.json")) < ranks:
        time.sleep(0.01)
    if attempt < last and preloaded:
        next(finder for finder in sys.meta_path if type(finder).__name__ == "ImportTracer").ready({})  # without torch
        while not glob.glob("run/imports/*.json"):  # written once the fork servers have caught up
            time.sleep(0.01)
    if attempt < last:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def own_imports(lab):
    del lab.environment["GOODPUT_IMPORTS_DIR"]


def seen(lab, attempt, rank=0):
    return json.loads((lab.folder / f"seen-{attempt}-{rank}.json").read_text())


def fork_servers(lab):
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

    assert fork_servers(lab) == [False, True, True]
    for rank in (0, 1):
        assert seen(lab, 2, rank)["same"] == seen(lab, 0, rank)["same"]
        assert (lab.folder / f"atexit-{rank}").exists()
    assert (seen(lab, 2)["same"]["threads"], seen(lab, 2)["same"]["compile_disabled"]) == (2, True)
    assert [seen(lab, attempt)["own"] for attempt in (0, 1)] == ["first", "first"]
    draws = [draw for attempt in range(3) for rank in (0, 1) for draw in seen(lab, attempt, rank)["random"]]
    assert len(set(draws)) == len(draws)


MARK = "import os; PID = os.getpid()\n"


def restart_with(lab, modules, **expressions):
    """Import these, restart once, and return the output and what rank 1 then sees."""
    script = PRELUDE + textwrap.dedent(f"""
        import {", ".join(modules)}
        again = [name for name in {list(modules)} if sys.modules[name].PID == os.getpid()]
        tell(again=again, port=os.environ["MASTER_PORT"], {", ".join(f"{k}={v}" for k, v in expressions.items())})
        die_unless(1)
    """)
    environment = install(lab, **{name: MARK + text for name, text in modules.items()})
    output = lab.run(lab.script(script), env=environment).wait()
    assert fork_servers(lab) == [False, True]
    return output, seen(lab, 1, rank=1)


def test_modules_that_a_fork_cannot_share_are_found_in_one_pass_and_imported_again(lab, require):
    require("gcc", "gcc")
    source = (
        "static int up; int cuInit(int f) { return !(up = 1); } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"
    )
    driver = lab.folder / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", driver, lab.script(source, "c.c")], check=True)
    thread = "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    unsafe = {
        **{f"chain_{i}": f"import chain_{i + 1}" for i in range(16)},
        "chain_16": f"import ctypes; ctypes.CDLL({str(driver)!r}).cuInit(0)\nimport bystander",
        "starts_thread": thread,
        "starts_another": thread,
        "imports_it_later": "import starts_thread",
        "reads_port": "PORT = os.getenv('MASTER_PORT')",
        "parses_a_copy": "PORT = int(dict(os.environ)['MASTER_PORT'])",
        "formats_a_copy": "URL = f\"tcp://:{os.environ.copy()['MASTER_PORT']}\"",
        "keeps_a_list": "PAIRS = list(os.environ.items())",
    }
    safe = {
        "bystander": "os.environ['SET_BY_IMPORT'] = '1'",
        "loads_cuda": f"import ctypes; ctypes.CDLL({str(driver)!r})",
        "joins_thread": "import threading, time; t = threading.Thread(target=int); t.start(); t.join(); time.sleep(.1)",
    }
    output, told = restart_with(
        lab, unsafe | safe, set="os.environ.get('SET_BY_IMPORT')", kept="dict(keeps_a_list.PAIRS)['MASTER_PORT']"
    )

    assert (told["again"], told["set"], told["kept"]) == (list(unsafe), "1", told["port"])
    assert "chain_16 and what imports it are imported again at each restart, because it initialises CUDA" in output
    assert "reads_port and what imports it are imported again at each restart, because it reads MASTER_PORT" in output
    assert "chain_0 " not in output
    assert "imports_it_later " not in output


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
    assert fork_servers(lab) == [False, True, False]
    assert seen(lab, 2)["mode"] == "mode True"


def test_workers_end_when_their_agent_and_its_supervisor_are_both_killed(lab):
    script = PRELUDE + "import library, time\ntell()\ndie_unless(1)\nprint('waiting')\ntime.sleep(3600)"
    job = lab.run(lab.script(script), env=install(lab, library=""))
    job.until(lambda: len(fork_servers(lab)) == 2 and (lab.folder / "seen-1-1.json").exists())
    (supervisor,) = lab.processes("supervisor")
    supervisor.suspend()
    job.signal(signal.SIGKILL)
    supervisor.kill()
    wait_until(lambda: not lab.processes(), "the workers to end")


def test_restart_cold_never_forks(lab):
    script = PRELUDE + "import library\ntell(afresh=library.PID == os.getpid())\ndie_unless(1, preloaded=False)"
    lab.run("--restart", "cold", lab.script(script), env=install(lab, library="import os; PID = os.getpid()")).wait()
    assert seen(lab, 1)["afresh"]


def test_a_library_that_takes_what_the_script_has_replaced_is_not_preloaded(lab):
    variables = install(lab, base="def answer(): return 'theirs'", library="from base import answer")
    script = """
import os, base
def answer():
    return "the script's"
base.answer = answer
import library, torch
torch.optim.SGD([torch.ones(1)], lr=1).step()
print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"], "gets", library.answer(), flush=True)
while not os.path.exists("go"):
    __import__("time").sleep(0.05)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.kill(os.getpid(), 9)
"""
    job = lab.run(lab.script(script), ranks=1, env=variables | {"GOODPUT_IMPORTS_DIR": str(lab.folder / "imports")})
    job.until(lambda: list(lab.folder.glob("imports/*.json")), "the fork server")
    (lab.folder / "go").touch()
    output = job.wait()
    assert "attempt 1 gets the script's" in output and "takes the script's replacement for base.answer" in output
    assert lab.ledger("attempt_started")[1]["warm"]


def test_a_worker_that_raises_finishes_its_open_files(lab):
    script = PRELUDE + textwrap.dedent("""
        import library, zipfile

        class Holder:
            def __init__(self):
                self.itself = self
                self.file = open(f"in-a-cycle-{attempt}", "w")

        def train():
            local = open(f"local-{attempt}", "w")
            for file in (local, at_top, Holder.kept.file, library.FILE):
                file.write("written")
            archive.writestr("entry", "written")
            raise ValueError(attempt)

        at_top = open(f"global-{attempt}", "w")
        archive = zipfile.ZipFile(f"archive-{attempt}", "w")
        library.FILE = open(f"in-a-library-{attempt}", "w")
        Holder.kept = Holder()
        tell()
        if attempt == 0:
            next(each for each in sys.meta_path if type(each).__name__ == "ImportTracer").ready({})
            while not __import__("glob").glob("run/imports/*.json"):
                __import__("time").sleep(0.01)
        if attempt < 2:
            train()
    """)
    library = "import functools\n@functools.cache\ndef refers_to_its_module(): pass"
    lab.run("--max-restarts=2", lab.script(script), ranks=1, env=install(lab, library=library)).wait()

    assert fork_servers(lab)[:2] == [False, True]
    for attempt in (0, 1):
        for name in ("local", "global", "in-a-library", "in-a-cycle"):
            assert (lab.folder / f"{name}-{attempt}").read_text() == "written", name
        assert zipfile.Path(lab.folder / f"archive-{attempt}", "entry").read_text() == "written"


def test_a_worker_that_raises_with_no_file_open_ends_after_its_threads_and_exit_handlers(lab):
    script = """
import atexit, ctypes, threading

def late():
    threading.main_thread().join()
    print("the thread has ended")

class Finalised:
    def __del__(self):
        print("the interpreter has shut down")

kept = Finalised()
threading.Thread(target=late).start()
atexit.register(print, "the handler has run")
ctypes.CDLL(None).printf(b"from C")
raise ValueError
"""
    output = lab.run("--max-restarts=0", lab.script(script), ranks=1).wait(1)
    assert output.index("the thread has ended") < output.index("the handler has run")
    assert "from C" in output and "shut down" not in output
