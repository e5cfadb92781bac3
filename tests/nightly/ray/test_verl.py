"""Unchanged verl through many faults, and in each of its modes. The engine is a stand-in for vLLM."""

import itertools
import os
import random
import re
import signal
import time
from statistics import mean

import pytest

from goodput.store.run_dir import RunDir
from goodput.store.status import read_cluster_status

OF_TRAINERS = ("update.kill", "update.raise", "update.stop", "update.hang", "WorkerDict KILL", "WorkerDict STOP")
OF_OTHERS = (
    *("sync.kill", "generate.kill", "generate.hang", "Engine STOP", "TaskRunner KILL", "AgentLoopWorker KILL"),
    *("AgentLoopWorker STOP", "RewardLoopWorker KILL", "TransferQueueController KILL", "SimpleStorageUnit KILL"),
)


def survive(cluster, fault, delay=0.0):
    """Returns once a step has ended after the restart."""
    restarts = cluster.output.count(" steps lost") + cluster.output.count(" step lost")
    time.sleep(delay)  # so that faults fall anywhere in a step
    if " " in fault:
        name, number = fault.split()
        cluster.actors(name)[-1].send_signal(signal.Signals[f"SIG{number}"])
    else:
        cluster.ask_for(fault)
    cluster.until(lambda: cluster.output.count(" steps lost") + cluster.output.count(" step lost") > restarts)
    cluster.steps(1)


def stop(cluster):
    """Returns the step that is saved."""
    for process in cluster.processes.values():
        process.send_signal(signal.SIGTERM)
    cluster.wait(75)
    return cluster.notes("batch")[-1]["step"]


@pytest.mark.timeout(3600)
def test_many_mixed_faults(verl, cluster):
    count = int(os.environ.get("RAY_FAULTS", "50"))
    chance = random.Random(0)
    kinds = list(OF_TRAINERS + OF_OTHERS)
    chance.shuffle(kinds)
    verl.start("trainer.total_training_steps=500", f"--hang-timeout=8 --max-restarts={2 * count}")
    cluster.steps(3)
    for fault in itertools.islice(itertools.cycle(kinds), count):
        survive(cluster, fault, chance.uniform(0, 2.5))
    verl.assert_sound(stop(cluster))
    assert len(verl.faults()) == count
    rewards = [each["reward"] for each in cluster.notes("step")]
    assert mean(rewards[-10:]) > mean(rewards[:10]) + 0.1


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "settings",
    [
        "actor_rollout_ref.actor.strategy=fsdp",
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.use_kl_in_reward=true actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=8",
    ],
)
def test_other_modes(verl, cluster, settings):
    verl.start(f"trainer.total_training_steps=500 {settings}")
    cluster.steps(2)
    for fault in ("update.kill", "generate.kill", "WorkerDict KILL"):
        survive(cluster, fault)
    verl.assert_sound(stop(cluster), is_on_policy="async" not in settings)
    assert [each["restart"] for each in verl.faults()][:2] == ["in_place", "warm"]


@pytest.mark.timeout(1200)
def test_a_stop_and_a_failure_at_an_epochs_end_keep_the_order_of_the_data(verl, cluster):
    settings = "trainer.total_epochs=3 trainer.save_freq=2"
    verl.start(settings, prompts=12)
    cluster.wait()
    unbroken = verl.prompts()
    for path in cluster.folder.glob("out/*"):
        path.unlink()
    for name in ("run", "own"):
        (cluster.folder / name).rename(cluster.folder / f"unbroken-{name}")

    verl.start(settings, prompts=12)
    cluster.steps(3)
    survive(cluster, "generate.kill")
    stop(cluster)
    verl.start(settings, prompts=12)
    cluster.wait()
    assert verl.prompts() == unbroken


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("lost", ["n2", "n1"], ids=["a node", "the head"])
def test_a_lost_node_costs_at_most_a_step(verl, cluster, lab, lost):
    verl.start("trainer.total_training_steps=500", nodes=2, spares=1)
    cluster.steps(3)
    survive(cluster, "update.kill")
    cluster.until(lambda: read_cluster_status(RunDir(lab.run_dir)).warm)
    cluster.power_off(lost)
    cluster.until(lambda: "resumed at step" in cluster.output)
    verl.assert_sound(stop(cluster))
    assert [(each["kind"], each["restart"], each["restored_from"]) for each in verl.faults()] == [
        ("crash", "in_place", "memory"),
        ("node_lost", "warm", "memory"),
    ]


def test_an_error_in_an_actor_is_named_although_hydra_exits_on_it(verl, cluster):
    verl.start("actor_rollout_ref.actor.strategy=unknown")
    cluster.wait(1)
    assert re.search(r"the driver on n1 raised \w+Error: .*unknown.*; stopping: it failed the same way", cluster.output)
