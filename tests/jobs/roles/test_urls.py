"""`${ROLE.url}` in real jobs."""

import json
import os
import signal

import pytest

from goodput.store import service_registry
from goodput.store.run_dir import RunDir

SERVER = """
import http.server, os, sys, time
weights = "base"
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global weights
        weights = self.path.partition("/set/")[2] or weights
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(f"{os.getpid()} {weights}".encode())
while os.path.exists("loading"):
    time.sleep(0.02)
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
CLIENT = """
import os, sys, time, urllib.request
import settings_of_a_package
ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
assert settings_of_a_package.URL == sys.argv[1]
ask(sys.argv[1] + "/set/trained")
while not os.path.exists("done"):
    try:
        line = ask(sys.argv[1] + "/generate").read().decode()
    except Exception:
        line = None
    if line:
        with open("sampled", "a") as file:
            print(line, file=file)
    time.sleep(0.02)
"""


def start(lab, *flags, **server):
    lab.script("import os; URL = os.environ['URL']", "site-packages/settings_of_a_package.py")
    roles = {
        "trainer": {"script": str(lab.script(CLIENT)), "args": ["${sampler.url}"], "env": {"URL": "${sampler.url}"}},
        "sampler": {"script": str(lab.script(SERVER, "server.py")), "args": ["${port}"], "health": "/"} | server,
    }
    config = lab.script(json.dumps({"roles": roles}), "job.yaml")
    packages = f"{lab.folder / 'site-packages'}:{os.environ.get('PYTHONPATH', '')}"
    return lab.goodput("run", "--run-dir", lab.run_dir, "--config", config, *flags, env={"PYTHONPATH": packages})


def sampled(lab):
    path = lab.folder / "sampled"
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.parametrize("has_on_ready", [False, True])
def test_the_trainer_waits_for_its_server_and_follows_it_through_a_restart(lab, has_on_ready):
    (loading := lab.folder / "loading").touch()
    send = ["curl", "-sf", "--noproxy", "*", "http://127.0.0.1:${port}/set/trained"]
    run_dir = RunDir(lab.run_dir)
    job = start(lab, **({"on_ready": send} if has_on_ready else {}))
    job.until_said("waiting for sampler to be ready")
    assert not lab.ledger("attempt_started")
    loading.unlink()
    first = job.until(lambda: sampled(lab), "a sample")[0][0]
    before = service_registry.find(run_dir, "sampler")

    os.kill(int(first), signal.SIGKILL)
    job.until(lambda: sampled(lab)[-1][0] != first, "a sample of the next server")
    assert (service_registry.find(run_dir, "sampler") != before) == has_on_ready
    (lab.folder / "done").touch()
    job.wait()
    assert {weights for _, weights in sampled(lab)} == {"trained"}
    assert [(each["cause"], each["planned"]) for each in lab.report()["incidents"]] == [("server_restarted", True)]


def test_a_wait_for_a_url_ends_when_the_job_is_stopped(lab):
    (lab.folder / "loading").touch()
    job = start(lab)
    job.until_said("waiting for sampler to be ready")
    job.signal(signal.SIGTERM)
    job.wait(75)
    assert not lab.processes()
