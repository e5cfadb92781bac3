"""`goodput diagnose` on causes and their consequences, survived errors, printed data, advice, and nodes."""

import json

import pytest

from goodput.analysis.logs import file_scan
from goodput.analysis.logs.advice import RESTARTED
from goodput.analysis.logs.diagnosis import NOBODY, UNKNOWN
from goodput.analysis.logs.nodes import expand
from goodput.cli.main import main
from tests.support.log_lines import FINISHED, LIMIT, OOM, PEER, brief, caught, causes, failed, logged, printed, uncaught

STEP = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***"
SRUN_ENDS = ["srun: Job step aborted", STEP, "srun: error: n1: task 0: Killed", "srun: Terminating job step 7.0"]
BANNER = "W0101 09:00:00.0 1 run.py:1] Setting OMP_NUM_THREADS environment variable for each process"
XID = "Jan  1 09:00:00 {} kernel: NVRM: Xid (PCI:0000:01:00): {}"


@pytest.fixture
def said(read, tmp_path, capsys):
    """The lines that the command prints."""

    def run(*lines):
        read(*lines)
        assert main(["diagnose", str(tmp_path)]) == 0
        return [line.strip() for line in capsys.readouterr().out.splitlines()]

    return run


def signalled(name):
    return f"W0101 09:00:00.0 1 api.py:1] Received {name} death signal, shutting down workers"


def timed_out(rank, seq=12, op="ALLREDUCE"):
    return f"[rank{rank}]:[E101 x] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op},"


def link(node, peer):
    return f"{node}:7:8 [0] NCCL WARN NET/IB : Got completion from peer {peer}<4242> with error 12, opcode 0"


def uses(node, address):
    return f"{node}:7:7 [0] NCCL INFO Bootstrap : Using eth0:{address}<0>"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [
                "2: [1700000000.100000] [n2:70:1]  ib_md.c:1  UCX  ERROR ibv_reg_mr(length=9) failed: Bad address",
                "2: [n2:70] *** An error occurred in MPI_Bcast",
            ],
            ("ucx_error", [2], ["n2"]),
        ),
        (["2: [n2:70] *** An error occurred in MPI_Bcast"], ("mpi_error", [2], ["n2"])),
        (
            ["MPICH ERROR [Rank 2] [n2] - Abort(9) (rank 2 in comm 0): Fatal error in PMPI_Wait:"],
            ("mpi_error", [], ["n2"]),
        ),
        ([f"[{node}:70] *** An error occurred in MPI_Bcast" for node in ("n1", "n2")], ("mpi_error", [], [])),
        (
            ["  HNP daemon   : [[5,0],0] on node n1", "  Remote daemon: [[5,0],1] on node n2"],
            ("daemon_lost", [], ["n2"]),
        ),
        (uncaught("KeyError: 3", "2: "), ("exception", [2], [])),
        ([STEP.replace("STEP 7.0", "JOB 7")], ("cancelled", [], [])),
    ],
)
def test_a_cancelled_step_follows_its_cause(read, lines, expected):
    assert brief(read(*lines, *SRUN_ENDS)) == [expected]


def test_a_step_that_is_cancelled_for_no_reason_that_the_log_gives(read):
    (incident,) = read("the licence has expired", *SRUN_ENDS)
    assert not incident["planned"]
    assert {f"{UNKNOWN}; the output ends with:", "| the licence has expired"} <= set(incident["evidence"])
    assert read(FINISHED, STEP) == []


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (LIMIT, "time_limit"),
        (signalled("1"), "hangup"),
        (signalled("Signals.SIGHUP"), "hangup"),
        (signalled("2"), "interrupted"),
        (signalled("15"), "terminated"),
        ("run.sh: line 4:   70 Hangup                  python a.py", "hangup"),
    ],
)
@pytest.mark.parametrize("error", ["OSError: closed", "RuntimeError: DataLoader worker (pid 5) exited unexpectedly"])
def test_errors_of_a_job_that_was_told_to_stop(read, stop, expected, error):
    assert brief(read(*printed(2), stop, *uncaught(error, "[rank1]: "), failed(1))) == [(expected, [], [])]


def test_the_signal_in_an_exit_code(read):
    assert causes(read("a.py exited with code 129")) == ["hangup"]
    assert causes(read("a.py exited with code 255")) == ["exit_code"]
    assert causes(read("srun: error: n1: task 0: Exited with exit code 127")) == ["bad_command"]
    assert causes(read("Detected KeyboardInterrupt, attempting graceful shutdown ...")) == ["interrupted"]


def rollouts(steps, error="TypeError: no answer in reply {}"):
    """Each step's error is caught by another process."""
    errors = [caught(error.format(step), f"(Worker pid={step}) ") for step in range(steps + 1)]
    return [line for step in range(steps) for line in (*errors[step], f"(Trainer pid=99) step:{step}")] + errors[-1]


def test_an_error_that_the_job_has_survived_before(read):
    assert read(*rollouts(4)) == []
    assert causes(read(*rollouts(4), LIMIT)) == ["time_limit"]
    assert causes(read(*rollouts(4), failed(-9))) == ["killed"]


def test_what_a_habit_does_not_excuse(read):
    assert causes(read(*rollouts(1))) == ["exception"]
    assert causes(read(*rollouts(4), *caught("KeyError: 3"))) == ["exception"]
    assert causes(read(*rollouts(4), *uncaught("TypeError: no answer in reply 9"))) == ["exception"]
    assert causes(read(*rollouts(4), failed(1))) == ["exception"]


@pytest.mark.parametrize(
    "sample",
    [
        ["<tool_response>", *uncaught("NameError: name 'x' is not defined"), "</tool_response>"],
        ["<|im_start|>user", "my job says", OOM, "Killed", "<|im_end|>"],
        ["<think>", "```output", *uncaught("KeyError: 3"), "```", "it exited with code 1", "</think>"],
        [f"(Trainer pid=9) [prompt] Why do I get {OOM}?"],
        ["09:00:00 - INFO - Sample 3: the container was OOMKilled"],
        ["observation: " + "\n".join(uncaught("KeyError: 3"))],
        [json.dumps({"id": 3, "response": "\n".join(uncaught(OOM))})],
        ["+ grep -q 'No space left on device' job.out"],
    ],
)
def test_printed_data_is_no_failure(read, sample):
    assert read(*printed(2), *sample) == []
    (incident,) = read(*sample, *uncaught("OSError: real"))
    assert f":{len(' '.join(sample).splitlines()) + len(sample) + 3}: OSError: real" in incident["evidence"][0]


@pytest.mark.parametrize(
    "lines",
    [
        ["<think>", "cut short", *uncaught(OOM), "<think>", "the next", "</think>"],
        ["<think>", *uncaught(OOM, "[rank1]: "), "</think>"],
        [f"ERROR the server failed - response: {OOM}"],
        [f"prompt: an unfinished line[rank1]: {OOM}"],
        [*caught(OOM), *(f"Step {step}: Add the two numbers" for step in range(1, 5))],
    ],
)
def test_printed_data_hides_no_failure(read, lines):
    assert causes(read(*lines)) == ["cuda_oom"]


@pytest.mark.parametrize(
    "sample",
    ["finished.", "Done", "Once training is finished, run the tests", "her training ended", "[answer] Training done"],
)
def test_printed_data_does_not_finish_the_job(read, sample):
    assert causes(read(sample, PEER)) == ["peer_closed"]
    assert "finished" not in str(read(sample, failed(-11))[0]["evidence"])


def test_a_bare_word_finishes_the_job_on_its_last_line(read):
    assert read(*caught("OSError: busy"), "Done.", "") == []


@pytest.mark.parametrize(
    ("error", "action", "advice"),
    [
        ("IndentationError: unexpected indent", "stop", "fix the script or its environment"),
        ("ModuleNotFoundError: No module named 'apex'", "stop", "fix the script or its environment"),
        ("ImportError: libcudart.so.12: cannot open shared object file", "stop", "fix the script or its environment"),
        ("KeyError: 'label'", "restart", "fix the error in the script or its input"),
        ("requests.HTTPError: 503 Server Error", "restart", "restart the job once that service answers"),
        (OOM, "restart", "use less GPU memory"),
        ("RuntimeError: Ran out of memory in memory space hbm", "restart", "use less of the device's memory"),
        ("OSError: [Errno 28] No space left on device", "stop", "free some space"),
        ("KeyboardInterrupt", "stop", "nothing, if somebody meant to"),
    ],
)
def test_the_advice_fits_the_cause(read, said, error, action, advice):
    assert read(*uncaught(error))[0]["action"] == action
    assert said(*uncaught(error))[-1].startswith(f"next: {advice}")


@pytest.mark.parametrize("opening", ["09:00:0{} reading the settings", "nohup: ignoring input", BANNER])
def test_launches_that_were_appended_to_one_file(read, said, opening):
    ends = [uncaught("KeyError: 3"), [LIMIT], uncaught(OOM), ["Killed"]]
    lines = [line for launch, end in enumerate(ends) for line in (opening.format(launch), "starting", *end)]
    assert causes(read(*lines)) == ["killed", "cuda_oom", "time_limit", "exception"]
    assert said(*lines)[-1] == "next: nothing, unless it comes again"


def test_a_launch_on_several_nodes_after_one_that_failed(read):
    launches = [[BANNER, BANNER, *uncaught(error, "[rank1]: "), failed(1)] for error in ("KeyError: 3", OOM)]
    assert causes(read(*launches[0], *launches[1])) == ["cuda_oom", "exception"]


@pytest.mark.parametrize(
    "lines",
    [
        ["reading the settings", *uncaught(OOM), "reading the settings", *uncaught(PEER), failed(1)],
        ["reading the settings", "reading the settings", *uncaught(OOM), "reading the settings"],
        [BANNER, *uncaught(OOM), failed(1), BANNER, *uncaught("RendezvousTimeoutError")],
        ["the loss at step 1 is 2.5", *uncaught(OOM), "the loss at step 2 is 2.5"],
    ],
)
def test_a_late_rank_is_no_new_launch(read, lines):
    (incident,) = read(*lines)
    assert incident["cause"] == "cuda_oom"
    assert RESTARTED not in incident["evidence"]


def test_a_traceback_that_a_message_quotes(read):
    outer = uncaught("RuntimeError: the actor could not be made:")
    (incident,) = read(*outer, "", *caught("ImportError: no kernel"), *printed(1))
    assert incident["evidence"][0].endswith(": ImportError: no kernel")
    assert incident["action"] == "stop"
    (incident,) = read(*outer, "\tits name is taken", *caught("OSError: closed"))
    assert incident["evidence"][0].endswith("could not be made:")


def test_an_exception_that_a_notebook_logged(read):
    assert read(*(line.replace("a.py", "/tmp/ipykernel_70/123.py") for line in uncaught("KeyError: 3"))) == []


def test_a_tool_that_a_library_ran_is_not_the_job(read):
    assert read("ERROR Cmd('git') failed due to: exit code(128)") == []
    assert causes(read("/home/git/a.py failed with exit code 3")) == ["exit_code"]


def test_a_log_that_ends_with_the_resource_tracker(said):
    leak = "resource_tracker.py:1: UserWarning: resource_tracker: There appear to be 9 leaked semaphore objects"
    assert said(*printed(2), leak)[-1].endswith("which may have been killed")
    assert said(*printed(2), FINISHED, leak) == ["No failure found in 1 log and 0 dumps."]


def test_the_only_rank_that_did_not_time_out(read):
    assert brief(read(*map(timed_out, (1, 2, 3)), failed(-6, 3))) == [("absent_rank", [0], [])]
    assert brief(read("world_size: 4", *map(timed_out, (0, 1, 2)))) == [("absent_rank", [3], [])]
    barrier = "[rank0]: RuntimeError: [Rank 0]: Ranks 1, 6 failed to pass monitoredBarrier in 9 ms"
    assert brief(read(barrier)) == [("absent_rank", [1, 6], [])]


@pytest.mark.parametrize(
    "lines",
    [
        [*map(timed_out, (0, 1, 2, 3))],
        [*map(timed_out, (1, 2))],
        [*map(timed_out, range(8, 16))],
        [*map(timed_out, (1, 2)), timed_out(3, seq=9)],
        [timed_out(rank, op="RECV") for rank in (1, 2, 3)],
        ["world size = 8", *map(timed_out, (1, 2, 3))],
    ],
)
def test_silence_that_proves_nothing(read, lines):
    assert brief(read(*lines)) == [("collective_timeout", [], [])]


def test_a_rank_whose_file_was_not_passed_is_not_absent(tmp_path, diagnose):
    for rank in 1, 2, 3:
        (tmp_path / f"rank{rank}.log").write_text(timed_out(rank))
    assert brief(diagnose(tmp_path)) == [("collective_timeout", [], [])]


@pytest.mark.parametrize(
    ("lines", "nodes"),
    [
        (["srun: error: Node failure on n[08-10],m1"], ["m1", "n08", "n09", "n10"]),
        ([XID.format("n1", "79, gone"), XID.format("n2", "45, pid=1, caused by previous Xid 79")], ["n1", "n2"]),
        ([XID.format("n1", "45, pid=1, caused by previous Xid 149")], ["n1"]),
        ([uses("n2", "192.0.2.2"), link("n1", "192.0.2.2")], ["n1", "n2"]),
        ([link("n1", "n3"), link("n2", "n3")], ["n3"]),
        ([link("n1", "n3"), link("n2", "n3"), link("n3", "n1")], ["n3"]),
        ([link("n1", "n2"), link("n3", "n4")], ["n1", "n2", "n3", "n4"]),
        (["n1:7:8 [0] NCCL WARN socketStartConnect: Connect to 192.0.2.2<9> failed"], ["192.0.2.2", "n1"]),
        (["slurmstepd-n2: error: Detected 1 oom-kill event(s) in StepId=7.0"], ["n2"]),
        (
            [f"[rank1]: {OOM}", f"[rank9]: {OOM}"]
            + [f"srun: error: n{task}: task {task}: Exited with exit code 1" for task in (0, 1)],
            ["n0", "n1"],
        ),
    ],
)
def test_every_node_that_the_log_implicates(read, lines, nodes):
    assert [incident["nodes"] for incident in read(*lines)] == [nodes]


def test_the_peer_that_the_others_lost(read):
    lost = "{}:7:8 [0] NCCL WARN socketProgress: Connection closed by remote peer {}<4242>"
    (incident,) = read(lost.format("n1", "n2"), lost.format("n2", "n3"))
    assert incident["nodes"] == []
    assert "look first at n3, to which connections were lost" in incident["evidence"]
    assert NOBODY not in incident["evidence"]


def test_nodes_beyond_the_heading_and_of_other_causes_are_named(said):
    lines = said("srun: error: Node failure on n[10-29]", link("m1", "m2"))
    assert f"the nodes are {', '.join(f'n{number}' for number in range(10, 30))}" in lines
    assert any(line.startswith("also link_error on m1, m2: ") for line in lines)


def test_lists_of_nodes():
    assert expand("r[1-2]n[9,11]") == ["r1n11", "r1n9", "r2n11", "r2n9"]
    for odd in "n[1-", "n[9-1]", "n[1-999999999]", "a[0-999]b[0-999]":
        assert len(expand(odd)) <= 2


def test_a_file_without_line_breaks_is_searched_in_pieces(read, monkeypatch):
    searched = []
    read_death = file_scan.read_death
    monkeypatch.setattr(file_scan, "read_death", lambda text, raised: searched.append(text) or read_death(text, raised))
    filler = '{"signal": 3, "rank": "[rank1]: ", "exit code": 0}, ' * 40_000
    (incident,) = read(*logged(1), f"{filler}[rank5]: {OOM} {filler}")
    assert (incident["cause"], incident["ranks"]) == ("cuda_oom", [5])
    assert "job.out:2: " in incident["evidence"][0]
    assert 0 < sum(map(len, searched)) < len(filler) / 20


def test_a_device_that_never_ends(capsys):
    assert main(["diagnose", "/dev/zero"]) == 2
    assert "/dev/zero: it is a device, not a log" in capsys.readouterr().err
