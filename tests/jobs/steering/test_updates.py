"""`goodput update`, `save` and `stop` on one job, whose code is edited again and again."""

import os
import re
import signal

from tests.support.steering import assert_as_if_unbroken, trains_on, update, write_job, write_recipe

UPHILL = "[each.grad.mul_(-20) for each in model.parameters()]"


def test_bad_updates_are_turned_back_and_leave_no_trace_and_sound_ones_are_kept(lab):
    job = lab.run(write_job(lab))
    trains_on(lab, job)

    write_recipe(lab, "half edited", at_import="def (")
    os.kill(trains_on(lab, job)["pid"], signal.SIGKILL)
    job.until_said("resumed at step")
    trains_on(lab, job, "first")
    job.until_said("recipe.py changed on the disk")
    said = update(lab, "--trial=5", code=1)
    assert "Changes: recipe.py edited" in said and re.search("turned back: rank . on .* raised SyntaxError", said)
    trains_on(lab, job, "first")

    write_recipe(lab, "late", "assert done < 10, 'a late bug'")
    assert "raised AssertionError: a late bug at step" in update(lab, "--trial=14", code=1)
    write_recipe(lab, "diverging", UPHILL)
    assert "turned back, for its loss: differs from step" in update(lab, "--trial=12", code=1)
    write_recipe(lab, "slow", seconds=0.25)
    assert re.search(r"for its speed: identical for 10 steps, \d+% slower", update(lab, "--trial=10", code=1))
    trains_on(lab, job, "first")

    saved = lab.goodput("save", lab.run_dir).wait().strip()
    step = int(lab.goodput("stop", lab.run_dir).wait().split()[-2])
    assert f"stopped with step {step} saved" in job.wait(75)
    assert job.output.count("goodput update") == 1 and "not exact" not in job.output
    assert lab.events("step")[-1]["step"] == step - 1
    assert_as_if_unbroken(lab)
    report = lab.report()
    updates = [each for each in report["incidents"] if each["kind"] == "update"]
    assert [each["update"]["verdict"] for each in updates] == ["failed", "failed", "worse", "slower"]
    assert {(each["planned"], each["steps_lost"]) for each in updates} == {(True, 0)}
    assert report["steps"]["completed"] == step
    _, old, new = updates[2]["update"]["losses"][-1]
    assert new > 10 * old
    assert (lab.run_dir / "report.html").read_text().count('class="line new"') == 4

    write_recipe(lab, "second", seconds=0.1)
    job = lab.run("--keep=1", "job/train.py")
    trains_on(lab, job, "second")
    assert "the code has changed since the run last ran: recipe.py edited" in job.output
    write_recipe(lab, "faster", seconds=0.02)
    assert re.search(r"kept: identical for 10 steps, \d+% faster", update(lab, "--trial=10"))
    kept = trains_on(lab, job, "faster")
    said = update(lab, "--trial=4", "--", "--decay=0.01")
    assert "Changes: new arguments" in said and "kept: differs from step" in said
    assert trains_on(lab, job)["attempt"] == kept["attempt"] + 1
    end = trains_on(lab, job)["step"] + 100
    assert f"will stop at step {end}" in lab.goodput("stop", lab.run_dir, f"--at-step={end}").wait()
    job.wait(75)
    assert lab.checkpoints() == [int(saved.rpartition("-")[2]), end]
    assert lab.report()["steps"] == {"completed": end, "lost": report["steps"]["lost"]}
    assert len({each["code"] for each in lab.ledger("attempt_started")[-3:]}) == 2
    assert "nothing to stop" in lab.goodput("stop", lab.run_dir).wait(2)
