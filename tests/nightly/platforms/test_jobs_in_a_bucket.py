"""Drains, outages, damage, roles and spares, for jobs whose run is in a real bucket."""

import itertools
import signal
import sys
import time
from collections import defaultdict

import pytest

from goodput.checkpoint.format.contents import verify_checkpoint
from goodput.checkpoint.storage.directory import open_checkpoints
from tests.jobs.roles import test_roles as roles
from tests.platforms.stores.test_jobs_in_a_bucket import STEPS
from tests.support.clouds import forward, stand_in
from tests.support.jobs import SCRIPTS, TRAINER, free_port, wait_until
from tests.support.machines import PATIENT, until_states, until_training

pytestmark = pytest.mark.usefixtures("run_in_a_bucket")


def checkpoints(lab):
    return open_checkpoints(lab.run_dir / "checkpoints")


def test_a_node_is_drained_and_steps_are_profiled(lab):
    flags = f"--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf {PATIENT}"
    for name, state in {"a": "active", "b": "spare"}.items():
        lab.train(f"{flags} --node-name {name}", "--steps 1000000 --step-seconds 0.03", ranks=1)
        until_states(lab, **{name: state})
    wait_until(lambda: lab.reached(5), "some steps")
    assert "1 trace on CPU" in lab.goodput("profile", lab.run_dir).wait()
    lab.goodput("drain", lab.run_dir, "a").wait()
    until_states(lab, a="drained", b="active")


def test_training_goes_on_while_the_server_is_frozen_and_then_restarted_in_mid_upload(lab, s3):
    def until_uploading():
        before = checkpoints(lab).steps()
        wait_until(lambda: checkpoints(lab).steps() not in (before, []), "a new checkpoint")
        log = lab.run_dir / "checkpoints"
        wait_until(lambda: any(not (each / "manifest.json").exists() for each in log.iterdir()), "an upload")
        return checkpoints(lab).steps()

    def until_it_has_trained_on():
        steps = len(lab.events("step", rank=0))
        job.until(lambda: len(lab.events("step", rank=0)) > steps + 100, "more steps")

    job = lab.train("--checkpoint-every 1s --keep 99", "--steps 1000000 --step-seconds 0.03 --ballast 20")
    committed = set(until_uploading())
    with s3.frozen():
        until_it_has_trained_on()
    committed |= set(until_uploading())
    s3.do("crash")
    try:
        until_it_has_trained_on()
    finally:
        s3.do("start")
    until_uploading()
    job.signal(signal.SIGTERM)
    job.wait(75)
    assert [each["kind"] for each in lab.report()["incidents"]] == ["preemption"]
    assert len(lab.events("attached")) == 2
    assert committed < set(steps := checkpoints(lab).steps())
    assert [verify_checkpoint(checkpoints(lab).folder(step)).step for step in steps] == steps


def test_damage_that_a_worker_finds_leads_to_the_checkpoint_before(lab, unbroken):
    lab.start(sys.executable, TRAINER, "--out", lab.out, "--steps=10", env={"GOODPUT_RUN_DIR": str(lab.run_dir)}).wait()
    lab.train("", "--steps 20", ranks=1).wait()
    shard = checkpoints(lab).folder(20) / "shard-00000.safetensors"
    shard.write_bytes((data := shard.read_bytes())[:-1] + bytes([data[-1] ^ 1]))
    output = lab.train("", f"--steps {STEPS}", ranks=1).wait()
    assert "does not match its checksum); looking" in output and "resumed at step 10" in output
    assert lab.digests() == unbroken(STEPS, 1)


def test_roles_find_each_other_and_the_weights(lab):
    job = roles.start(lab, roles.job_file(lab, "", "replicas: 2"))
    job.until(lambda: all(len(roles.rollouts(lab, replica=replica)) > 5 for replica in (0, 1)), "rollouts")
    assert roles.finish(lab, job)["roles"].keys() == {"trainer", "rollout"}
    assert (lab.run_dir / "roles/rollout/1/ledger").is_dir()


def test_a_spare_rehearses_from_a_record_in_the_bucket_and_joins_in_place(lab):
    flags = f"--nnodes 2 --master-port {free_port()} --rdzv-conf {PATIENT} --restart in-place"
    script = [SCRIPTS / "recoverable.py", "--out", lab.out, "--steps=1000000"]
    for rank in range(3):
        lab.run(*flags.split(), f"--node-rank={rank}", f"--node-name=n{rank}", *script, ranks=1)
    until_states(lab, n2="spare")
    wait_until((lab.run_dir / "set-up/rank-1.pt").is_file, "the record")
    lab.goodput("drain", lab.run_dir, "n1").wait()
    until_training(lab, 1)
    assert len({note["pid"] for note in lab.events("step", rank=0)}) == 1


def test_a_job_through_a_crash_writes_no_key_twice_in_a_second(lab, s3, unbroken):
    def respond(request):
        arrived = time.monotonic()
        answer = forward(request, s3)
        if request.command == "PUT" and "partNumber" not in request.path:
            written[request.path].append(arrived)
        return answer

    written = defaultdict(list)
    flags = f"--nnodes 2 --master-port {free_port()} --rdzv-conf {PATIENT} --checkpoint-every 1s --keep 1"
    script = f"--steps {STEPS} --step-seconds 0.2 --fault raise,rank=1,step=20,attempt=0"
    with stand_in(respond) as url:
        agents = []
        for rank, name in enumerate("abc"):  # in turn: agents that race for a key all try it, though only one writes it
            own = f"{flags} --node-rank {rank} --node-name {name}"
            agents.append(lab.train(own, script, ranks=1, env={"AWS_ENDPOINT_URL": url}))
            agents[0].until_said("run directory")
        for agent in agents:
            agent.wait()

    assert lab.digests() == unbroken(STEPS)
    gaps = {key: min(b - a for a, b in itertools.pairwise(times)) for key, times in written.items() if len(times) > 1}
    assert {key: gap for key, gap in gaps.items() if gap < 1} == {}
    assert {"000001", "epoch-000001.jsonl", "nodes.json"} <= {key.rpartition("/")[2] for key in gaps}


def test_an_agent_that_starts_in_an_outage_waits_for_its_end(lab, s3):
    s3.do("crash")
    try:
        job = lab.train(f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}", "--steps 5", ranks=1)
        job.until_said("trying again for up to 900 s")
    finally:
        s3.do("start")
    assert "connection refused by 127.0.0.1" in job.wait()
