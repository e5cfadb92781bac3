"""Updates, saves, stops and pinned code: on several nodes, in place, in a bucket, and through a requeue."""

import os
import signal
import subprocess
import textwrap

import pytest

from goodput.drill.faults import signal_tree
from goodput.store.run_dir import RunDir
from tests.support.jobs import GOODPUT, free_port, wait_until
from tests.support.machines import PATIENT, until_states
from tests.support.steering import assert_as_if_unbroken, trains_on, update, write_job, write_recipe


def start_nodes(lab, *words):
    """`a` leads, `b` is active too, and the others are spares."""
    flags = f"--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()} --rdzv-conf={PATIENT}".split()
    agents = {}
    for name, state in {"a": "spare", "b": "active", "c": "spare"}.items():
        agents[name] = lab.run(*flags, f"--node-name={name}", *words, ranks=1)
        until_states(lab, **{name: state})
    return agents


def test_an_update_outlives_its_leader_and_the_spare_runs_the_pinned_code(lab):
    agents = start_nodes(lab, write_job(lab))
    trains_on(lab, agents["a"])
    write_recipe(lab, "diverging", "[each.grad.mul_(-5) for each in model.parameters()]", seconds=0.2)
    command = lab.goodput("update", lab.run_dir, "--trial=20")
    command.until(lambda: len(lab.events("step", name="diverging")) > 8, "the trial")
    signal_tree(agents.pop("a").pid, signal.SIGKILL)
    assert "turned back, for its loss" in command.wait(1)
    trains_on(lab, agents["b"], "first")
    lab.goodput("stop", lab.run_dir).wait()
    assert "not exact" not in "".join(agent.wait(75) for agent in agents.values())
    assert [each["kind"] for each in lab.report()["incidents"]] == ["update", "node_lost", "update", "preemption"]
    assert_as_if_unbroken(lab)


def test_in_place_a_replacement_runs_what_the_survivors_do_before_and_after_an_update(lab):
    job = lab.run("--restart=in-place", "--hang-timeout=4", write_job(lab))

    def kill_a_rank(name):
        before = trains_on(lab, job)
        os.kill(lab.events("step", rank=1)[-1]["pid"], signal.SIGKILL)
        job.until(lambda: len(lab.events("step", rank=1, attempt=before["attempt"] + 1)) > 2, "the restart")
        assert trains_on(lab, job, name)["pid"] == before["pid"]
        assert lab.events("step", rank=1)[-1]["name"] == name

    trains_on(lab, job)
    write_recipe(lab, "hanging", "done == 3 and os.environ['RANK'] == '1' and time.sleep(600)")
    kill_a_rank("first")
    assert "hung" in update(lab, "--trial=6", code=1)
    kill_a_rank("first")
    write_recipe(lab, "second")
    assert "kept: switched with no trial" in update(lab, "--trial=0")
    (lab.folder / "job/recipe.py").unlink()
    kill_a_rank("second")
    lab.goodput("stop", lab.run_dir).wait()
    job.wait(75)
    assert_as_if_unbroken(lab, "second")


@pytest.mark.parametrize("scheduler", ["slurm", "kubernetes"])
def test_a_requeue_keeps_the_code_the_arguments_and_the_stop_and_a_launch_by_hand_does_not(lab, scheduler):
    script = write_job(lab)
    git = ["git", "-C", script.parent, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout.strip()
    first = again = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_UID": "1"}
    if scheduler == "slurm":  # with none of its commands, as in a container
        first = {"SLURM_JOB_ID": "1", "PATH": str(lab.script("", "bin/.keep").parent)}
        (lab.folder / "bin/git").symlink_to(subprocess.getoutput("command -v git"))
        again = first | {"SLURM_RESTART_COUNT": "1"}

    job = lab.run(script, env=first)
    trains_on(lab, job)
    write_recipe(lab, "second")
    update(lab, "--trial=0", "--", "--token=hunter2")
    end = trains_on(lab, job)["step"] + 250
    lab.goodput("stop", lab.run_dir, f"--at-step={end}").wait()
    job.signal(signal.SIGTERM)
    job.wait(75)
    assert [each["commit"] for each in lab.ledger("attempt_started")] == [commit, f"{commit}-dirty"]

    write_recipe(lab, "third")
    job = lab.run(script, env=again)
    assert trains_on(lab, job, "second")["token"] == "hunter2"
    assert f"stopped with step {end} saved" in job.wait(75)
    if scheduler == "kubernetes":
        assert "has ended this Job's run" in lab.run(script, env=again).wait(2)
        assert lab.events("step")[-1]["step"] == end - 1

    job = lab.run(script)
    assert trains_on(lab, job, "third")["token"] is None
    assert "recipe.py edited" in job.output and "no longer those of `goodput update`" in job.output
    lab.goodput("stop", lab.run_dir).wait()
    job.wait(75)
    assert not any(b"hunter2" in path.read_bytes() for path in lab.run_dir.rglob("*") if path.is_file())


@pytest.mark.usefixtures("run_in_a_bucket")
def test_in_a_bucket(lab):
    hook = 'echo "$GOODPUT_CHECKPOINT"'
    job = lab.run(f"--on-checkpoint={hook}", write_job(lab), "--token=hunter2")
    trains_on(lab, job)
    write_recipe(lab, "second")
    assert "looks like a new secret" in update(lab, "--", "--token=hunter3", code=1)
    assert "kept: identical for 4 steps" in update(lab, "--trial=4", "--", "--token=hunter2")
    assert trains_on(lab, job, "second")["token"] == "hunter2"
    saved = lab.goodput("save", lab.run_dir).wait().strip()
    lab.goodput("stop", lab.run_dir).wait()
    job.wait(75)
    assert saved.startswith("s3://") and "intact" in lab.goodput("checkpoint", "verify", saved).wait()
    stored = {key: (lab.run_dir / key).read_bytes() for key in lab.run_dir.store.keys(lab.run_dir.key)}
    assert f"{saved}\n".encode() in [text for key, text in stored.items() if key.startswith("logs/on-checkpoint/")]
    assert not any(b"hunter" in text for text in stored.values())


def test_the_command_runs_on_a_spare_gives_way_and_keeps_its_checkpoint(lab):
    hook = """
        echo "$GOODPUT_STEP" >> begun; (setsid sleep 600 &)
        until [ -e go ]; do sleep 0.1; done
        ls "$GOODPUT_CHECKPOINT"; exit 3
    """
    agents = start_nodes(lab, "--checkpoint-every=40steps", "--keep=1", f"--on-checkpoint={hook}", write_job(lab))
    leader = agents["a"]
    leader.until(lambda: len(lab.checkpoints()) >= 2 and (lab.folder / "begun").exists(), "two checkpoints")
    lab.goodput("drain", lab.run_dir, "b").wait()
    leader.until(lambda: (lab.folder / "begun").read_text() == "40\n40\n", "the command to run again")
    wait_until(lambda: len(lab.processes("600")) == 1, "what the first has left to be ended")
    trains_on(lab, leader)
    (lab.folder / "go").touch()
    lab.goodput("stop", lab.run_dir).wait()
    assert "--on-checkpoint exited with 3 for step 40" in leader.wait(75)
    ended = lab.ledger("command_ended")
    assert [each["step"] for each in ended] == [each["step"] for each in lab.ledger("checkpointed")]
    assert all(each["exit_code"] == 3 and "manifest.json" in (lab.run_dir / each["log"]).read_text() for each in ended)
    assert {path.name for path in lab.run_dir.glob("logs/on-checkpoint/step-40-*")} == {
        "step-40-c.log",
        "step-40-a.log",
    }
    assert not lab.processes("600")


def test_on_the_leaders_disk(lab, require):
    require("unshare", "util-linux", root=True)
    flags = f"--nnodes=2 --master-addr=127.0.0.1 --master-port={free_port()} --rdzv-conf={PATIENT}".split()
    write_job(lab)
    own_disk = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none goodput-runs && exec "$@"', "sh"]
    (lab.folder / "goodput-runs").mkdir()
    command = [*GOODPUT, "run", *flags]
    agents = [
        lab.start(*wrapper, *command, f"--node-rank={node}", f"--node-name=n{node}", "job/train.py")
        for node, wrapper in enumerate([[], own_disk])
    ]
    trains_on(lab, agents[0])
    (lab.run_dir,) = lab.folder.glob("goodput-runs/*")
    write_recipe(lab, "broken", at_import="import missing")
    assert "ModuleNotFoundError" in update(lab, "--trial=3", code=1)
    trains_on(lab, agents[0], "first")
    assert lab.goodput("save", lab.run_dir).wait().startswith(f"{lab.run_dir}/checkpoints/step-")
    lab.goodput("stop", lab.run_dir).wait()
    assert "this node holds the run" in "".join(agent.wait(75) for agent in agents)
    assert_as_if_unbroken(lab)


def test_a_script_that_does_not_attach_can_be_stopped_and_switched_but_not_saved_or_tried(lab):
    text = textwrap.dedent("""
        import time, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        print("version one")
        while True:
            optimizer.step()
            time.sleep(0.02)
    """)
    job = lab.run(lab.script(text), ranks=1)
    job.until(lambda: RunDir(lab.run_dir).read_state().step, "a step")
    lab.script(text.replace("one", "two"))
    assert "nothing to save" in lab.goodput("save", lab.run_dir).wait(1)
    assert "a trial needs a script that attaches" in update(lab, code=1)
    assert "version two" not in job.output
    update(lab, "--trial=0")
    job.until_said("version two")
    assert lab.goodput("stop", lab.run_dir).wait() == "The job has stopped\n"
    job.wait(75)


def test_with_standbys_the_new_code_sets_up_while_the_old_trains_on(lab):
    job = lab.run("--standby", write_job(lab))
    trains_on(lab, job)
    write_recipe(lab, "broken", at_import="def (")
    assert "raised SyntaxError" in update(lab, "--trial=5", code=1)
    write_recipe(lab, "diverging", "[each.grad.mul_(-20) for each in model.parameters()]")
    assert "turned back, for its loss" in update(lab, "--trial=12", code=1)
    trains_on(lab, job, "first")
    write_recipe(lab, "second", at_import="open('imported', 'a').write(f'{time.time()}\\n')")
    assert "kept: identical for 5 steps" in update(lab, "--trial=5")
    kept = trains_on(lab, job, "second")
    imported = float((lab.folder / "imported").read_text().split()[0])
    assert sum(each["time"] > imported for each in lab.events("step", rank=0, name="first")) >= 5

    switched = lab.ledger("attempt_started")[-1]["time"]
    job.until(lambda: (node := lab.ledger("node_changed")[-1])["time"] > switched and node.get("standbys"), "standbys")
    os.kill(kept["pid"], signal.SIGKILL)
    job.until(lambda: lab.events("step", attempt=kept["attempt"] + 1), "the restart")
    trains_on(lab, job, "second")
    lab.goodput("stop", lab.run_dir).wait()
    job.wait(75)
    assert [each.get("standby", False) for each in lab.ledger("attempt_started")[-4:]] == [True, False, True, True]
    assert_as_if_unbroken(lab, "second")
