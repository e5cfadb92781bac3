"""Real jobs of several roles."""

import json
import signal
import sys
import urllib.request

import pytest

from goodput.drill.faults import find_workers
from goodput.store import service_registry
from goodput.store.run_dir import RunDir
from tests.support.guides import follow
from tests.support.jobs import SCRIPTS

ROLES = SCRIPTS / "roles.py"
SERVER = """
import http.server, os, sys, time
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(503 if os.path.exists("loading") or os.path.exists(f"ill-{os.getpid()}") else 200)
        self.end_headers()
with open("servers", "a") as file:
    print(os.getpid(), file=file)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def job_file(lab, trainer="", rollout="", train_args="", rollout_args=""):
    text = f"roles:\n  trainer: {{script: {ROLES}, args: [train, {train_args}], {trainer}}}\n"
    return lab.script(f"{text}  rollout: {{script: {ROLES}, args: [sample, {rollout_args}], {rollout}}}\n", "job.yaml")


def start(lab, config, *flags):
    return lab.goodput("run", "--run-dir", lab.run_dir, "--config", config, *flags)


def rollouts(lab, **matching):
    return lab.events("rollout", **matching)


def finish(lab, *agents):
    (lab.out / "done").touch()
    for agent in agents:
        agent.wait()
    assert not lab.processes()
    return lab.report()


def test_each_role_fails_alone(lab):
    config = job_file(
        lab, "nproc_per_node: 2", "replicas: 2, heartbeat_timeout: 3s", "--lr, 1e-5, 007, no", "'${replica}'"
    )
    job = start(lab, config, "--snapshot-every", 50)
    job.until(lambda: all(len(rollouts(lab, replica=replica)) > 5 for replica in (0, 1)), "rollouts")
    assert lab.events("attached", role="trainer")[0]["argv"] == ["--lr", "1e-5", "007", "no"]
    assert sorted((n["argv"], n["world"]) for n in lab.events("attached", role="rollout")) == [
        (["0"], "1"),
        (["1"], "1"),
    ]

    first, second = find_workers(lab.memory, "rollout")
    first.crash()
    second.hang()
    job.until(lambda: all(rollouts(lab, replica=replica, attempt=1) for replica in (0, 1)), "both to be back")
    steps = [note["step"] for note in lab.events("step", rank=0)]
    assert steps == list(range(len(steps)))

    # Frozen ten steps past a snapshot, so that rollouts pile up which come from a future that it will discard.
    trainer = find_workers(lab.memory)[0]
    job.until(
        lambda: trainer.page.fields.step > 50 and 10 < trainer.page.fields.step % 50 < 35, "steps past a snapshot"
    )
    trainer.stop()
    job.until(
        lambda: rollouts(lab, trainer=[1001, 1001]) and lab.reached(0, attempt=1), "the trainer to be found again"
    )
    resumed = lab.events("attached", role="trainer", attempt=1)[0]["step"]
    status = json.loads(lab.goodput("status", lab.run_dir, "--format=json").wait())
    with urllib.request.urlopen(status["metrics_url"]) as response:
        metrics = response.read().decode()
    report = finish(lab, job)

    dropped = [note["version"] for note in lab.events("dropped")]
    used = [note["version"] for note in lab.events("step", rank=0, attempt=1)]
    assert dropped and all(attempt == 0 and step >= resumed for attempt, _, step in dropped)
    assert all(attempt == 1 or step < resumed for attempt, _, step in used)
    assert all(rollouts(lab, replica=replica)[-1]["version"][0] == 1 for replica in (0, 1))
    assert len(lab.events("attached", role="rollout")) == 4

    trainer, rollout = report["roles"]["trainer"], report["roles"]["rollout"]
    assert trainer["seconds"] == report["seconds"]
    assert [(i["kind"], i["role"], i["ranks"]) for i in report["incidents"] if i["action"] != "none"] == [
        ("hang", "trainer", [0])
    ]
    assert [(i["kind"], i["role"], i["replica"], i["restart"]) for i in rollout["incidents"]] == [
        ("crash", "rollout", 0, "warm"),
        ("hang", "rollout", 1, "warm"),
    ]
    assert (rollout["status"], rollout["replicas"], rollout["attempts"]) == ("succeeded", 2, 4)
    assert sum(rollout["seconds"].values()) == pytest.approx(rollout["wall_seconds"])
    assert 0 < rollout["goodput"]["runtime"] < 1
    counts = report["rl"]["rollouts"]
    assert counts["made"] == pytest.approx(len(rollouts(lab)), abs=4)
    assert (counts["used"], counts["discarded"]) == (
        pytest.approx(len(lab.events("step", rank=0)), abs=2),
        len(dropped),
    )
    assert report["rl"]["logprob_gap"]["overall"] == 0.5
    assert report["rl"]["seconds"]["rollout"] >= 0.02 * counts["made"]
    assert status["roles"]["rollout"]["up"] == 2
    assert 'goodput_role_incidents_total{kind="crash",role="rollout"} 1.0' in metrics
    assert "goodput_rl_logprob_gap 0.5" in metrics
    assert all("rollout 1: hang" in (lab.run_dir / name).read_text() for name in ("report.md", "report.html"))
    assert not list(lab.memory.iterdir())


def test_a_starved_trainer_is_left_alone_and_its_report_says_why(lab):
    job = start(
        lab, job_file(lab, rollout="heartbeat_timeout: 1m", rollout_args="--rollout-seconds, 3"), "--hang-timeout=1"
    )

    def starved_for_longer_than_it_took_to_start():
        seconds = RunDir(lab.run_dir).read_accounting().seconds()
        return seconds["data"] > seconds["startup"]

    job.until(lambda: lab.reached(2), "three steps")
    job.until(starved_for_longer_than_it_took_to_start, "starvation to be the largest loss")
    job.signal(signal.SIGTERM)
    job.wait(75)
    report = lab.report()
    assert [incident["kind"] for incident in report["incidents"]] == ["preemption"]
    assert report["roles"]["rollout"]["incidents"] == []
    assert report["goodput"]["runtime"] < 0.1
    assert report["rl"]["seconds"]["starved"] == report["seconds"]["data"] > 8
    assert report["advice"][0]["topic"] == "starved"
    assert "starved of rollouts" in lab.goodput("report", lab.run_dir).wait()


def test_a_server_is_announced_when_ready_and_restarted_when_ill(lab):
    (loading := lab.folder / "loading").touch()
    server = f"[{sys.executable}, {lab.script(SERVER)}, '${{port}}']"
    text = "roles:\n  main: {command: [sh, -c, 'until [ -e out/done ]; do sleep 0.1; done']}\n"
    config = lab.script(f"{text}  server: {{command: {server}, health: /health, heartbeat_timeout: 1}}", "job.yaml")
    lab.out.mkdir()
    job, run_dir, servers = start(lab, config), RunDir(lab.run_dir), lab.folder / "servers"
    job.until(lambda: servers.exists() and servers.read_text(), "the server to start")
    assert service_registry.find(run_dir, "server") == []
    loading.unlink()
    (address,) = job.until(lambda: service_registry.find(run_dir, "server"), "its address")
    job.until(lambda: run_dir.replica("server", 0).read_accounting().step > 2, "good answers")

    (lab.folder / f"ill-{servers.read_text().strip()}").touch()
    job.until(
        lambda: len(servers.read_text().split()) == 2 and service_registry.find(run_dir, "server"), "a new server"
    )
    with urllib.request.urlopen(f"http://127.0.0.1:{address.port}/health") as response:
        assert response.status == 200
    report = finish(lab, job)
    (incident,) = report["roles"]["server"]["incidents"]
    assert (incident["kind"], incident["cause"]) == ("hang", "unhealthy")
    assert [(each["cause"], each["planned"]) for each in report["incidents"]] == [("server_restarted", True)]
    assert "status 503" in incident["evidence"][0]
    assert report["roles"]["server"]["goodput"]["runtime"] is None
    assert report["roles"]["server"]["seconds"]["productive"] == pytest.approx(0, abs=1e-3)
    assert "server: 0 of 1 up; runtime goodput n/a" in lab.goodput("status", lab.run_dir).wait()


def test_the_job_in_the_manual(lab):
    follow(lab, "rl")
    lab.run_dir = lab.folder / "runs" / "rl"
    report = lab.report()
    assert (report["steps"]["completed"], report["rl"]["rollouts"]["used"]) == (40, 80)
    assert report["roles"]["rollout"]["incidents"] == []
