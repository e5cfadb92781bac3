"""What real jobs say of their resumes, and what a restart in place must leave alone."""

import signal
import textwrap

import pytest
import torch

from goodput.drill.faults import signal_tree
from tests.support.jobs import free_port, wait_until
from tests.support.machines import PATIENT, until_states
from tests.support.states import assert_same

START = """
import os, sys, time, torch, goodput
torch.distributed.init_process_group("gloo")
rank, FAULT = torch.distributed.get_rank(), os.environ.get("FAULT")
torch.manual_seed(0)
layers = torch.nn.Linear(8, 700), torch.nn.Dropout(0.5), torch.nn.Linear(700, 700), torch.nn.Linear(700, 1)
net = torch.nn.Sequential(*layers)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
torch.manual_seed(1 + rank)
state = {"model": model, "optimizer": optimizer}

def train(offset=0.0):
    loss = model(torch.randn(4, 8) + offset).square().mean()
    run.record(loss=loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def is_due(step, at):
    return FAULT and (step, run.attempt, rank) == (at, 0, 0)
"""
END = "\nrank or torch.save(net.state_dict(), os.environ.get('OUT', 'out') + '.pt')"
IN_PLACE = ["--restart=in-place", "--snapshot-every=1"]
HIDDEN_COUNTER = """
    run, count = goodput.attach(state), 0
    for step in run.steps(12):
        count += 0.01
        train(count)
        time.sleep(0.02)
        if is_due(step, 7):
            os.kill(os.getpid(), 9)
    """


def script(lab, body):
    return lab.script(START + textwrap.dedent(body) + END)


def pair(lab, body, *flags, ranks=2):
    """Asserts that the job with its fault ends as the one without. Returns what it said, and its incidents."""
    for name, fault in (("unbroken", ""), ("broken", "yes")):
        lab.run_dir = lab.folder / name
        variables = {"OUT": name, "FAULT": fault}
        said = lab.run(*flags, "--imports-dir=imports", script(lab, body), ranks=ranks, env=variables).wait()
    assert_same(*(torch.load(lab.folder / f"{name}.pt") for name in ("broken", "unbroken")))
    return said, lab.report()["incidents"]


def test_an_inexact_resume_is_said_and_reported(lab):
    said = lab.run("--snapshot-every=5", script(lab, HIDDEN_COUNTER), ranks=1, env={"FAULT": "yes"}).wait()
    assert "step 5 differs in the model's first inputs on rank 0" in said and "lost; not exact" in said
    (incident,) = lab.report()["incidents"]
    assert (incident["exact"], incident["differs"][0]) == (False, "inputs")
    assert "Attach the loader" in incident["evidence"][-1]
    assert "1 resume did not repeat what came before" in (lab.run_dir / "report.md").read_text()


def test_or_stops_the_job_at_the_state_from_before_it(lab):
    flags = "--snapshot-every=5", "--inexact-resume=stop"
    assert "Stopping, for" in lab.run(*flags, script(lab, HIDDEN_COUNTER), env={"FAULT": "yes"}).wait(1)
    # A later checkpoint may have landed before the verdict. The ledger has it as invalid.
    assert lab.checkpoints()[0] == 5
    assert f"resumed at step 5 from {lab.run_dir}/checkpoints/step-5" in lab.run("script.py").wait()


def test_fingerprints_outlive_their_node_although_it_led(lab):
    flags = f"--nnodes=2 --master-port={free_port()} --rdzv-conf={PATIENT} --snapshot-every=1000".split()
    body = """
        run, offset = goodput.attach(state), rank or time.time() % 1
        for step in run.steps(9999):
            train(offset)
            time.sleep(0.05)
        """
    agents = [lab.run(*flags, f"--node-rank={n}", f"--node-name=n{n}", script(lab, body), ranks=1) for n in range(3)]
    until_states(lab, n0="active", n1="active", n2="spare")
    wait_until(lambda: sum(each["steps"] for each in lab.ledger("worked")) > 20, "steps")
    signal_tree(agents[0].pid, signal.SIGKILL)
    (checked,) = wait_until(lambda: lab.ledger("checked"), "the verdict")
    assert checked["exact"] is False and "first inputs on rank 0" in checked["evidence"][0]


@pytest.mark.parametrize("attached", ["model", "net"])
def test_ddp_on_three_ranks(lab, attached):
    body = f"""
        run = goodput.attach({{"model": {attached}, "optimizer": optimizer}})
        for step in run.steps(6):
            train()
            if is_due(step, {1 if attached == "net" else 3}):
                os.kill(os.getpid(), 9)
        """
    said, (incident,) = pair(lab, body, "--snapshot-every=1", ranks=3)
    assert incident["exact"] and "lost; exact" in said


def test_a_nan_that_does_not_come_back_points_at_the_node_and_one_that_does_at_the_data(lab):
    body = """
        run = goodput.attach(state)
        for step in run.steps(12):
            if step == 8 and (FAULT == "always" or not run.attempt):
                net[0].bias.data.fill_(float("nan"))
            train()
        """
    for fault, code, words in (("once", 0, "may be faulty"), ("always", 1, "it is the data or the code")):
        said = lab.run("--snapshot-every=5", "--fresh", script(lab, body), fault, ranks=1, env={"FAULT": fault})
        assert words in said.wait(code) and "not exact" not in said.output


def test_in_place_a_fault_in_an_evaluation_leaves_no_eval_mode(lab):
    body = """
        run = goodput.attach(state)
        for step in run.steps(8):
            with run.recoverable():
                train()
                model.eval()
                if is_due(step, 4):
                    raise MemoryError
                model.train()
        """
    _, (incident,) = pair(lab, body, *IN_PLACE)
    assert (incident["restart"], incident["exact"]) == ("in_place", True)


def test_in_place_a_load_that_adds_to_a_used_object_restarts_warm(lab):
    body = """
        class Schedule:
            steps = 0
            def state_dict(self):
                return {"steps": self.steps}
            def load_state_dict(self, state):
                self.steps += state["steps"]
        schedule = Schedule()
        run = goodput.attach(state | {"schedule": schedule})
        for step in run.steps(8):
            with run.recoverable():
                if is_due(step, 4):
                    raise MemoryError
                schedule.steps += 1
                train(schedule.steps / 100)
        """
    said, _ = pair(lab, body, *IN_PLACE)
    assert "not in place: schedule.steps does not come back as it was stored" in said


@pytest.mark.parametrize("where", ["after the block", "after the block, if not rehearsing", "in a rehearsal"])
def test_in_place_no_broken_or_rehearsed_step_is_saved(lab, where):
    body = f"""
        def save(step):
            if step == 4 and not rank and not os.path.exists(path := os.environ["OUT"] + "-4.pt"):
                torch.save(net.state_dict(), path)
        run, where = goodput.attach(state), {where!r}
        for step in run.steps(8):
            with run.recoverable():
                if is_due(step, 4):
                    net[0].weight.data.fill_(7)
                    os.kill(os.getpid(), 9) if "in a" in where else 1 / 0
                train()
                if "in a" in where:
                    save(step)
            if "after" in where and not ("if" in where and goodput.rehearsing()):
                save(step)
        """
    said, _ = pair(lab, body, *IN_PLACE)
    assert_same(*(torch.load(lab.folder / f"{name}-4.pt") for name in ("broken", "unbroken")))
    assert ("in a step that does not count" in said) == ("if" not in where)


def test_in_place_a_rehearsal_may_write_in_a_temporary_folder_of_its_own(lab):
    body = """
        import pathlib, tempfile
        run = goodput.attach(state)
        for step in run.steps(8):
            with run.recoverable():
                if is_due(step, 4):
                    os.kill(os.getpid(), 9)
                with tempfile.TemporaryDirectory() as folder:
                    pathlib.Path(folder, "header.hpp").write_text("as Inductor does")
                train()
        """
    said, _ = pair(lab, body, *IN_PLACE)
    assert "resumed in place" in said


def test_in_place_an_exception_that_the_script_handles_is_no_fault(lab):
    body = """
        run, rows = goodput.attach(state), range(5)
        try:
            for step in run.steps(99):
                with run.recoverable():
                    train(rows[step])
        except IndexError:
            print("the data ran out at", run.step)
        """
    assert lab.run(*IN_PLACE, script(lab, body)).wait().count("the data ran out at 5") == 2
    assert not lab.report()["incidents"]


def test_in_place_a_rate_that_was_set_after_attach_survives_a_return_to_the_restored_step(lab):
    body = """
        run = goodput.attach(state)
        optimizer.param_groups[0]["lr"] = float(sys.argv[2])
        for step in run.steps(int(sys.argv[1])):
            with run.recoverable():
                if step == 5 and run.attempt == 1:
                    raise MemoryError
                train()
        print("the rate is", optimizer.param_groups[0]["lr"])
        """
    lab.run(script(lab, body), 3, 0.01, ranks=1).wait()
    said = lab.run("--restart=in-place", "--snapshot-every=100", script(lab, body), 8, 0.001, ranks=1).wait()
    assert "the rate is 0.001" in said


@pytest.mark.parametrize(
    ("flag", "body", "words"),
    [
        ("--auto-attach", "model(torch.ones(8)).sum().backward(); optimizer.step()", "--auto-attach will have no"),
        ("--auto-attach", "pass", "no step was seen, so --auto-attach had no effect"),
        ("--restart=in-place", "run = goodput.attach(state)\nfor _ in run.steps(2): train()", "in-place has no effect"),
    ],
)
def test_a_flag_that_has_no_effect_says_so(lab, flag, body, words):
    assert words in lab.run(flag, script(lab, body), ranks=1).wait()


def test_a_tapped_model_compiles_once_and_is_copied_and_saved_without_goodput(lab):
    body = """
        import copy, pickle
        from torch._dynamo.testing import CompileCounter
        counter = CompileCounter()
        model = torch.compile(net, backend=counter, fullgraph=True)
        run = goodput.attach({"model": model if sys.argv[1] == "outer" else net, "optimizer": optimizer})
        for step in run.steps(4):
            train()
        assert counter.frame_count == 1 and b"goodput" not in pickle.dumps(net)
        assert torch.jit.script(copy.deepcopy(net).eval())(torch.ones(8)) == net.eval()(torch.ones(8))
        """
    for which in ("outer", "inner"):
        lab.run("--fresh", "--max-restarts=0", script(lab, body), which, ranks=1).wait()
