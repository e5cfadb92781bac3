"""`${ROLE.url}` across nodes and launches, between replicas, and when it never comes."""

import json
import signal

from goodput.drill.faults import find_workers, signal_tree
from tests.jobs.roles.test_urls import SERVER, sampled, start
from tests.support.jobs import free_port, wait_until
from tests.support.machines import PATIENT, until_states


def test_a_url_that_is_never_announced_fails_the_job_with_the_remedy(lab):
    (lab.folder / "loading").touch()
    assert "sampler has announced no URL in 4.00 s" in start(lab, "--startup-timeout=2", health=None).wait(1)


def test_a_relaunch_does_not_take_the_address_that_a_killed_launch_has_left(lab):
    job = start(lab)
    job.until(lambda: sampled(lab), "a sample")
    signal_tree(job.pid, signal.SIGKILL)
    wait_until(lambda: not lab.processes())
    (loading := lab.folder / "loading").touch()
    job = start(lab)
    job.until_said("waiting for sampler to be ready")
    (lab.folder / "done").touch()
    loading.unlink()
    job.wait()
    assert len(lab.ledger("attempt_started")) == 2


def run_with_users(lab, *flags):
    """The trainer and another role each note the URL that they were started with."""
    note = "echo $0 >> {}; until [ -e done ]; do sleep 0.1; done"
    worker = lab.script("import os, sys, time\nprint(sys.argv[1], file=open('env', 'a'), flush=True)\ntime.sleep(600)")
    roles = {
        "trainer": {"command": ["sh", "-c", note.format("trainer"), "${sampler.url}"], "nodes": 1},
        "sampler": {
            "script": str(lab.script(SERVER, "server.py")),
            "args": ["${port}"],
            "health": "/",
            "on_ready": "true",
        },
        "env": {"script": str(worker), "args": ["${sampler.url}"]},
    }
    config = lab.folder / "job.yaml"
    if not config.exists():
        config.write_text(json.dumps({"roles": roles}))
    return lab.goodput("run", "--run-dir", lab.run_dir, "--config", config, *flags)


def until_both_have(lab, count):
    def urls():
        found = [
            path.read_text().split() if path.exists() else [] for path in (lab.folder / "trainer", lab.folder / "env")
        ]
        return found[0] == found[1] and len(set(found[0])) == len(found[0]) == count

    wait_until(urls, f"both roles to have had {count} URLs")


def test_every_role_that_uses_a_url_follows_the_server_through_a_restart_and_to_a_spare(lab):
    flags = ["--nnodes=2", f"--master-port={free_port()}", f"--rdzv-conf={PATIENT}"]
    agents = [run_with_users(lab, *flags, f"--node-rank={k}", f"--node-name=n{k}") for k in range(2)]
    until_both_have(lab, 1)
    agents.append(run_with_users(lab, *flags, "--node-rank=2", "--node-name=n2"))
    until_states(lab, n0="active", n1="active", n2="spare")

    find_workers(lab.memory, "sampler")[0].crash()
    until_both_have(lab, 2)
    signal_tree(agents[1].pid, signal.SIGKILL)
    until_both_have(lab, 3)
    (lab.folder / "done").touch()
    agents[0].wait()
    agents[2].wait()
