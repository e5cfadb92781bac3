"""`goodput diagnose` on prefixes, wrapped exceptions, reports of deaths, and the order of events."""

import subprocess
import sys

import pytest

from goodput.analysis.logs.advice import RESTARTED
from goodput.analysis.logs.diagnosis import UNKNOWN
from goodput.cli.main import main
from tests.support.log_lines import (
    DURING,
    FINISHED,
    LIMIT,
    OOM,
    PEER,
    STORE,
    TIMEOUT,
    brief,
    caught,
    causes,
    failed,
    logged,
    printed,
    table,
    uncaught,
)


@pytest.mark.parametrize(
    ("prefix", "ranks", "nodes"),
    [
        ("ERROR 01-01 09:00:00 [engine.py:12] ", [], []),
        ("(EngineCore_DP0 pid=12) ERROR 01-01 09:00:00 [engine.py:12] ", [], []),
        ("09:00:00 | app.train | E | ", [], []),
        ("trainer-1  | ", [], []),
        ("[09:00:00][rank 6] ", [6], []),
        ("2026-01-01T09:00:00.123456789Z stderr F ", [], []),
        ("[pod/worker-2/main] 2026-01-01T09:00:00Z [rank6]: ", [6], ["worker-2"]),
        ("[1,6]<stderr>:", [6], []),
        ("Thu Jan  1 09:00:00 2026[6]<stderr>:", [6], []),
        ("DGX-2: ", [], ["DGX-2"]),
        ("gpu-b: ", [], ["gpu-b"]),
        ("192.0.2.4: [rank6]: ", [6], ["192.0.2.4"]),
        ("(Actor(train-1) pid=12, ip=192.0.2.4) ", [], ["192.0.2.4"]),
        ("trainer/0 [default6]:", [6], []),
        ("wandb: ", [], []),
    ],
)
@pytest.mark.parametrize("header", [True, False])
def test_a_traceback_under_any_prefix(read, prefix, ranks, nodes, header):
    incidents = read(*uncaught("data.BadShard: no index", prefix)[not header :])
    assert brief(incidents) == [("exception", ranks, nodes)]
    assert incidents[0]["evidence"][0].endswith(": data.BadShard: no index")


def test_a_prefix_whose_numbers_change(read):
    lines = [f"E {9 + index}:{59 - index} x] {line}" for index, line in enumerate(uncaught("KeyError: 3"))]
    assert causes(read(*lines)) == ["exception"]


def test_a_traceback_in_a_box(read):
    lines = ["╭─ Traceback (most recent call last) ─╮", "│ /job/a.py:1 in <module> │", "╰──╯", "KeyError: 3"]
    assert causes(read(*lines)) == ["exception"]


def test_a_message_in_source_code_was_not_met(read):
    lines = uncaught("KeyError: 3")
    lines[2] = '    retry_on(["No space left on device"])'
    assert causes(read(*lines)) == ["exception"]


def test_a_log_whose_lines_end_with_cr(tmp_path, diagnose):
    (tmp_path / "job.out").write_bytes(f"a\rb\r{OOM}\r".encode())
    assert "job.out:3: " in diagnose(tmp_path / "job.out")[0]["evidence"][0]


@pytest.mark.parametrize(
    "code",
    [
        "try: inner()\nexcept Exception as error: raise RuntimeError('step failed') from error",
        "try: inner()\nexcept Exception as error: found = error\nraise ExceptionGroup('tasks', [found])",
        "from concurrent.futures import ProcessPoolExecutor\nProcessPoolExecutor(1).submit(inner).result()",
    ],
    ids=["chained", "group", "pool"],
)
def test_what_python_prints_for_a_wrapped_exception(read, tmp_path, code):
    (tmp_path / "a.py").write_text(f"def inner():\n    raise KeyError('label')\n{code}\n")
    job = subprocess.run([sys.executable, tmp_path / "a.py"], capture_output=True, text=True, check=False)
    (incident,) = read(job.stderr, *printed(5))
    assert incident["evidence"][0].endswith(": KeyError: 'label'")


@pytest.mark.parametrize(
    ("lines", "ranks", "nodes"),
    [
        (
            [
                *uncaught("torch.multiprocessing.spawn.ProcessRaisedException: "),
                "",
                "-- Process 2 terminated with the following error:",
                *caught("KeyError: Caught KeyError in DataLoader worker process 0."),
                "Original Traceback (most recent call last):",
                *caught("KeyError: 'label'")[1:],
            ],
            [2],
            [],
        ),
        (
            [
                *uncaught("ray.exceptions.RayTaskError(KeyError): ray::Driver.run() (pid=1, ip=192.0.2.1)"),
                *caught("ray.exceptions.RayTaskError(KeyError): ray::Actor.step() (pid=2, ip=192.0.2.2)")[1:],
                *caught("KeyError: 'label'")[1:],
            ],
            [],
            ["192.0.2.2"],
        ),
        (["terminate called after throwing an instance of 'c10::Error'", "  what():  KeyError: 'label'"], [], []),
        ([*uncaught("DistBackendError: [PG 0 Rank 3] Exception in abort: KeyError: 'label'"), LIMIT], [3], []),
        (
            [
                *uncaught("KeyError: 'label'"),
                *uncaught("CalledProcessError: Command '['python', 'a.py']' returned non-zero exit status 1."),
            ],
            [],
            [],
        ),
        (
            [
                *caught("KeyError: 'label'", "ERROR 09:00:00 [engine.py:1] "),
                *uncaught("RuntimeError: Engine core initialization failed. See root cause above."),
            ],
            [],
            [],
        ),
    ],
    ids=["spawn", "ray", "c++", "backend", "accelerate", "vllm"],
)
def test_the_error_inside_a_wrapper(read, lines, ranks, nodes):
    incidents = read(*lines)
    assert brief(incidents) == [("exception", ranks, nodes)]
    assert incidents[0]["evidence"][0].endswith("KeyError: 'label'")


def test_a_death_inside_a_wrapper(read):
    outer = uncaught("ray.exceptions.RayTaskError(ActorDiedError): ray::Driver.run() (pid=1, ip=192.0.2.1)")
    inner = [*caught("ray.exceptions.ActorDiedError: The actor died unexpectedly")[1:], "\tip: 192.0.2.2"]
    assert brief(read(*outer, *inner)) == [("worker_died", [], ["192.0.2.2"])]
    assert causes(read(f"(Actor pid=2) [rank1]:{TIMEOUT}", *outer, *inner)) == ["collective_timeout"]


def test_a_tool_that_the_job_ran_is_no_worker(read):
    lines = uncaught("CalledProcessError: Command '['ninja']' returned non-zero exit status 1.")
    assert causes(read(*lines)) == ["exception"]


def test_a_wrapped_error_of_nccl_stays_a_symptom(read):
    lines = uncaught("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:9, new", "[rank0]: ")
    assert brief(read(*lines)) == [("collective_failed", [], [])]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[ERROR] [launch.py:9:sigkill_handler] ['--local_rank=7'] exits with return code = -9", ("killed", [], [])),
        ("[ERROR] [launch.py:9:sigkill_handler] ['a.py'] exits with return code = 1", ("exit_code", [], [])),
        ("pdsh@n1: n2: ssh exited with exit code 247", ("killed", [], ["n2"])),
        ("CalledProcessError: Command '['python']' died with <Signals.SIGSEGV: 11>.", ("segfault", [], [])),
        ("ProcessExitedException: process 3 terminated with signal SIGKILL", ("killed", [3], [])),
        ("ProcessExitedException: process 3 terminated with exit code 4", ("exit_code", [3], [])),
        ("[rank: 2] Child process with PID 70 terminated with code 1. Forcefully\nKilled", ("exit_code", [2], [])),
        ("mpirun noticed that process rank 9 with PID 0 on node n2 exited on signal 7.", ("bus_error", [9], ["n2"])),
        ("processes exited with non-zero status\n Process name: [[51,1],4]\n Exit code: 1", ("exit_code", [4], [])),
        ("YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Killed (signal 9)", ("killed", [], [])),
        ("n2: rank 9 died from signal 11", ("segfault", [9], ["n2"])),
        ("srun: error: n2: task 3: Exited with exit code 139", ("segfault", [3], ["n2"])),
        ("srun: error: n2: tasks 0-7: Exited with exit code 2", ("exit_code", [], ["n2"])),
        ("srun: error: n2: tasks 0-7: Killed", ("killed", [], [])),
        (failed(3), ("exit_code", [1], [])),
        (failed(-15), ("terminated", [1], [])),
        ("ActorDiedError: The actor died unexpectedly\n\tpid: 1\n\tip: 192.0.2.4", ("worker_died", [], ["192.0.2.4"])),
        ("(raylet, ip=192.0.2.4) 2 Workers killed due to memory pressure (OOM)", ("host_oom", [], ["192.0.2.4"])),
        ("The node with address: 192.0.2.4 has been marked dead because", ("node_failure", [], ["192.0.2.4"])),
        ("    Reason:       OOMKilled\n    Exit Code:    137", ("host_oom", [], [])),
        ("command terminated with exit code 137", ("killed", [], [])),
        ("Message: The node was low on resource: ephemeral-storage.", ("evicted", [], [])),
        ("run.sh: line 4:   70 Killed                  python a.py", ("killed", [], [])),
        ("Segmentation fault (core dumped)", ("segfault", [], [])),
        (" 10%|#   | 1/10 [00:01<00:09,  1.00it/s]Killed", ("killed", [], [])),
        ("[rank2]: Fatal Python error: Segmentation fault", ("segfault", [2], [])),
        ("[n2:70   :0:70] Caught signal 11 (Segmentation fault: address not mapped)", ("segfault", [], ["n2"])),
        ("Jan  1 09:00:00 n2 kernel: python[70]: segfault at 0 ip 1 sp 2 error 4", ("segfault", [], ["n2"])),
        ("a.py: error: unrecognized arguments: --local-rank=0", ("bad_command", [], [])),
    ],
)
def test_reports_of_a_death(read, line, expected):
    assert brief(read(*printed(2), line)) == [expected]


def test_an_unknown_cause_quotes_the_end(read):
    closing = "W0101 api.py:1] Sending process 69 closing signal SIGTERM"
    (incident,) = read(*printed(9), "the licence has expired", closing, failed(3), *table(1, "n1", 3))
    assert incident["evidence"][1] == f"{UNKNOWN}; the output ends with:"
    assert incident["evidence"][4:6] == ["| step 9 loss 2.5", "| the licence has expired"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([*uncaught("ImportError: no"), *table(9, "n2", 1), *table(10, "n2", -15)], ("exception", [9], ["n2"])),
        (
            [*uncaught("AssertionError: Rank 3: found NaN in local grad. Device: 3, node: n1")],
            ("non_finite", [3], ["n1"]),
        ),
        (["RuntimeError: Rank 3, node n1, device 3: (message='found Inf in local grad')"], ("non_finite", [3], ["n1"])),
        (
            ["8h-2:7:8 [4] NCCL WARN NET/IB : Got completion from peer n3<4> with error 12,"],
            ("link_error", [], ["8h-2", "n3"]),
        ),
        (["n1:7:8 [0] NCCL WARN NET/OFI Request 0x1 completed with error. RC: 5."], ("link_error", [], ["n1"])),
        ([*uncaught("ConnectionResetError: [Errno 104]", "[rank0]: "), failed(-9)], ("killed", [1], [])),
        (
            [*uncaught(OOM, "[rank9]: "), failed(1), "srun: error: n2: task 1: Exited with exit code 1"],
            ("cuda_oom", [9], ["n2"]),
        ),
        (["[rank3]: ProcessGroupNCCL's watchdog got stuck for 480 seconds", failed(-6)], ("watchdog_stuck", [3], [])),
        ([PEER, "['a.py'] exits with return code = -9"], ("killed", [], [])),
        ([f"[rank0]:{TIMEOUT}", "['a.py'] exits with return code = -6"], ("collective_timeout", [], [])),
        ([f"[rank0]: {PEER}", *table(0, "n1", 1), *table(9, "n2", 3)], ("exit_code", [9], ["n2"])),
    ],
)
def test_who_the_log_names(read, lines, expected):
    assert brief(read(*lines)) == [expected]


@pytest.mark.parametrize(
    "lines",
    [
        [*caught("OSError: busy"), *printed(1)],
        [*caught(OOM), "halving the batch", *logged(3)],
        [*uncaught("SyntaxError: in a generated program"), *logged(3)],
        [*uncaught("SyntaxError: in a generated program"), *printed(1000)],
        [*uncaught("OSError: busy"), "\r".join(f" {n}%|# | {n}/100 [00:0{n}<01:00, 1.0it/s]" for n in range(5))],
        [*caught("OSError: busy"), FINISHED],
        [*printed(1), *uncaught("OSError: busy", function="_run_finalizers")],
        ["--- Logging error ---", *caught("ValueError: closed file")],
        ["Exception in thread Thread-1:", *caught("OSError: closed"), *printed(1)],
        caught("ImportError: no apex", "W0101 09:00:00.0 1 compile.py:1] "),
        [STORE],
        [*caught("OSError: busy"), "step:4 - pg_loss:0.25 - aborted_ratio:0.0 - data_loading:0.1"],
        ["Training completed. Do not forget to share the model", PEER],
        ["read failed: Stale file handle; retrying in 2 s"],
        ["n1:7:8 [0] NCCL WARN NET/IB : Got async event : port error", *printed(2)],
        ["n1:7:8 [0] NCCL WARN NET/IB : Got async event : client reregistration"],
        [FINISHED, "[E101 ProcessGroupNCCL.cpp:1] NCCL error: unhandled system error"],
        ["09:00:00 INFO Done.", PEER, *caught("BrokenPipeError: [Errno 32]")],
        ["compiler exited with code 1", *printed(2)],
        ["collect2: error: ld returned 1 exit status", "Process exited with exit code 0"],
        ["ImportError: no flash_attn", *["using the plain kernel"] * 10],
    ],
)
def test_a_job_that_went_on(read, lines):
    assert read(*lines) == []


@pytest.mark.parametrize(
    "lines",
    [
        [*uncaught(OOM), *printed(100)],
        [*caught(OOM), *printed(100), "srun: error: n1: task 0: Exited with exit code 1"],
        [*uncaught(OOM), *logged(50), failed(1)],
        [f"1: {OOM}", *logged(2, "0: "), *logged(2, "2: ")],
        [*uncaught(OOM, "[rank1]: "), *logged(50)],
        [*caught(OOM), " 50%|##  | 5/10 [00:05<00:05, 1.0it/s]"],
        [*caught(OOM), *(f"Loading shards: {n}0%|# | {n}/10 [00:01<00:01]" for n in range(9))],
        [*caught(OOM), "wandb: train/loss 2.5", "wandb: epoch 3", "saving a checkpoint at step 9", "max_steps=10"],
        [*caught(OOM), "Training finished.", "Done"],
        [*uncaught(OOM), *printed(5), "Training finished."],
        [*caught(OOM), DURING, *uncaught("NameError: name 'out' is not defined"), *printed(5)],
        [FINISHED, *uncaught(OOM)],
        [*caught("ImportError: no apex"), *uncaught(OOM)],
        [*caught("OSError: [Errno 28] No space left on device"), *logged(3), *uncaught(OOM)],
        [*caught(OOM), *logged(3), *uncaught(OOM)],
    ],
)
def test_what_does_not_excuse_an_error(read, lines):
    assert causes(read(*lines)) == ["cuda_oom"]


def test_an_error_that_was_survived_is_no_part_of_a_later_death(read):
    port = "[E socket.cpp:1] The server socket has failed to listen on any local network address."
    (incident,) = read(port, *printed(1), failed(-11))
    assert incident["cause"] == "segfault"
    assert "socket" not in str(incident["evidence"])
    assert causes(read(*caught(OOM), *logged(3), failed(1))) == ["exit_code"]
    assert causes(read(*caught(OOM), *printed(3), LIMIT)) == ["time_limit"]
    assert causes(read(STORE, failed(-9))) == ["killed"]


def test_errors_that_one_late_step_does_not_excuse(read):
    assert causes(read(TIMEOUT, *logged(1))) == ["collective_timeout"]
    assert causes(read("Memory access fault by GPU node-2", *printed(9), "Done")) == ["illegal_memory_access"]


def test_a_log_that_ends_with_the_death_of_a_thread(read):
    assert causes(read("Exception in thread Thread-1:", *caught("OSError: closed"))) == ["exception"]


def test_a_launcher_that_was_told_to_stop(read):
    (incident,) = read(*printed(2), "W0101 09:00:00.0 1 api.py:1] Received 15 death signal, shutting down workers")
    assert incident["cause"] == "terminated"
    assert "| step 2 loss 2.5" in incident["evidence"]


def test_the_first_fatal_error_is_the_cause(read):
    first, second = uncaught("KeyError: 3", "[rank1]: "), uncaught(OOM, "[rank2]: ")
    assert causes(read(*first, *second)) == ["exception", "cuda_oom"]
    assert causes(read(*second, *first)) == ["cuda_oom", "exception"]
    assert causes(read(LIMIT, *first)) == ["time_limit"]


def test_a_death_after_the_job_said_that_it_finished(read):
    (incident,) = read(FINISHED, failed(-11))
    assert "the job had already said that it finished" in incident["evidence"]
    assert causes(read(FINISHED, *logged(4), PEER)) == ["peer_closed"]
    assert causes(read("Loading completed successfully", PEER)) == ["peer_closed"]
    assert causes(read(FINISHED, "a.py exited with code 1")) == ["exit_code"]


@pytest.mark.parametrize("restart", [["2/3 attempts left; will restart worker group"], logged(3)])
def test_several_attempts(read, restart):
    first = [*uncaught(OOM, "[rank1]: "), failed(1), *restart]
    last, earlier = read(*first, failed(-11, 0))
    assert brief([last, earlier]) == [("segfault", [0], []), ("cuda_oom", [1], [])]
    assert RESTARTED in earlier["evidence"]
    assert RESTARTED not in last["evidence"]
    (recovered,) = read(*first, FINISHED)
    assert (recovered["cause"], recovered["action"]) == ("cuda_oom", "none")


def test_a_folder_for_each_attempt(tmp_path, diagnose):
    for attempt, error in (9, OOM), (10, "KeyError: 3"):
        (tmp_path / f"attempt_{attempt}/1").mkdir(parents=True)
        (tmp_path / f"attempt_{attempt}/1/stderr.log").write_text("\n".join(uncaught(error)))
    assert brief(diagnose(tmp_path)) == [("exception", [1], []), ("cuda_oom", [1], [])]


def test_stdout_and_stderr_in_two_files(tmp_path, diagnose):
    (tmp_path / "job.out").write_text(FINISHED)
    (tmp_path / "job.err").write_text("\n".join(caught("OSError: busy")))
    assert diagnose(tmp_path) == []
    (tmp_path / "job.err").write_text("\n".join(uncaught("OSError: busy")))
    assert causes(diagnose(tmp_path)) == ["exception"]


def test_a_healthy_log_lists_what_it_survived(read, tmp_path, capsys):
    read(STORE, *printed(2))
    assert main(["diagnose", str(tmp_path)]) == 0
    assert f"not fatal: {tmp_path}/job.out:1: {STORE}" in capsys.readouterr().out


def test_a_caught_exception_in_a_log_that_goes_on_without_any_steps(read):
    caught, chatter = uncaught("TypeError: no answer", "(Worker pid=7) ", "score"), ["(Worker pid=7) an answer"] * 400
    assert read(*caught, *chatter) == []
    assert causes(read(*chatter, *caught)) == ["exception"]


def test_a_launcher_that_is_signalled_and_a_script_that_refuses_its_arguments(read):
    assert causes(read("[INFO] [launch.py:9:sigkill_handler] Main process received SIGTERM, exiting")) == ["terminated"]
    refused = read("train.py: error: argument --lr: expected one argument", "['python'] exits with return code = 2")
    assert [(each["cause"], each["action"]) for each in refused] == [("bad_command", "stop")]
