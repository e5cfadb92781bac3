"""Unchanged verl, with a stand-in for vLLM. More faults and more of its modes are in tests/nightly/ray."""

from benchmarks.verl_job import ROLLOUTS_IN_A_STEP


def test_trainers_restart_alone_and_any_other_failure_restarts_the_job_from_memory(verl, cluster):
    verl.start("trainer.total_training_steps=7")
    cluster.steps(2)
    cluster.ask_for("update.kill")
    cluster.steps(1)
    updates = [each for each in cluster.notes("update") if each["step"] == 3]
    assert len({each["pid"] for each in updates}) > len({each["digest"] for each in updates}) == 2
    assert len([each for each in cluster.notes("rollout") if each["version"] == 2]) == ROLLOUTS_IN_A_STEP
    cluster.ask_for("sync.kill")
    cluster.steps(1)
    cluster.ask_for("generate.kill")
    cluster.wait()

    report = verl.assert_sound(7)
    assert [(each["restart"], each["restored_from"]) for each in verl.faults()] == [
        ("in_place", "memory"),
        ("warm", "memory"),
        ("warm", "memory"),
    ]
    assert verl.faults()[0]["seconds"]["lost_work"] == 0
    assert verl.faults()[2]["evidence"][0].startswith("Engine on n1, in generate, was killed")
    assert report["rl"]["seconds"]["rollout"] > report["rl"]["seconds"]["weight_sync"] > 0
    assert report["goodput"]["program"] > 0
    assert report["actors"]["WorkerDict"]["calls"]["actor_rollout_update_actor"] > 0
