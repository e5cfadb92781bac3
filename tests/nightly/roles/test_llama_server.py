"""A real `llama-server` as a role, with a small random model."""

import concurrent.futures
import contextlib
import ctypes
import json
import os
import signal
import sys
import urllib.request
from pathlib import Path

import numpy
import psutil
import pytest

from goodput.monitors.generation import read_counters
from goodput.store import service_registry
from goodput.store.run_dir import RunDir
from tests.support.jobs import wait_until

EXTRAS = Path(sys.prefix, "extras")
SERVER = EXTRAS / "llama" / "bin" / "llama-server"
TRAINER = "echo $0 >> urls; until [ -e done ]; do sleep 0.1; done"
REQUEST = {"prompt": "abc", "n_predict": 50, "ignore_eos": True, "grammar": "root ::= [a-z]{200}"}
PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207


@pytest.fixture
def model(lab, monkeypatch):
    if not SERVER.exists():
        pytest.skip("needs llama-server: make .venv/.llama")
    monkeypatch.syspath_prepend(EXTRAS / "gguf")
    import gguf

    width = 64
    letters = "abcdefghijklmnopqrstuvwxyz▁"
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path := lab.folder / "tiny.gguf", "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(letters)])
    shapes = {
        "token_embd": (len(tokens), width),
        "output_norm": width,
        "blk.0.attn_norm": width,
        "blk.0.ffn_norm": width,
    }
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (width, width)
    draw = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", draw.normal(0, 0.1, shape).astype("float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def start(lab, model, **keys):
    command = [str(SERVER), "-m", str(model), "--port", "${port}", "-t", "1", "--offline"]
    roles = {
        "trainer": {"command": ["sh", "-c", TRAINER, "${sampler.url}"]},
        "sampler": {"command": command, "health": "/health", "heartbeat_timeout": "4s"} | keys,
    }
    return lab.goodput(
        "run", "--run-dir", lab.run_dir, "--config", lab.script(json.dumps({"roles": roles}), "job.yaml")
    )


def url_of_start(lab, job, number):
    path = lab.folder / "urls"
    return job.until(lambda: path.exists() and path.read_text().split()[number:], f"the trainer's start {number}")[0]


def ask(url, body=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, body and json.dumps(body).encode(), timeout=60) as answer:
        return json.load(answer)


def generate(url, requests):
    return sum(ask(f"{url}/completion", REQUEST)["tokens_predicted"] for _ in range(requests))


def accounts(lab, replica=0):
    return RunDir(lab.run_dir).replica("sampler", replica).read_accounting()


def pid_of_server(lab):
    port = service_registry.find(RunDir(lab.run_dir), "sampler", 0)[0].port
    (process,) = [each for each in lab.processes(str(port)) if each.name() == SERVER.name]
    return process.pid


@contextlib.contextmanager
def generation_frozen(pid):
    """Stop only the main thread, which generates. The threads that answer HTTP go on, as when a GPU hangs."""
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    with concurrent.futures.ThreadPoolExecutor(1) as threads:

        def hold():
            for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
                assert ptrace(request, pid, None, None) == 0, os.strerror(ctypes.get_errno())
            while os.WIFSTOPPED(os.waitpid(pid, 0)[1]):  # its parent learns of its end only after the tracer has
                pass

        holding = threads.submit(hold)
        try:
            wait_until(lambda: holding.done() or psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP)
            yield
        finally:
            if not holding.done():
                os.kill(pid, signal.SIGKILL)
        holding.result()


def finish(lab, job):
    (lab.folder / "done").touch()
    job.wait()
    assert not lab.processes()
    return lab.report()["roles"]["sampler"]


def test_its_tokens_are_counted_and_an_idle_replica_has_no_goodput_even_when_probed(lab, model):
    probe = {"probe": "/completion", "probe_body": json.dumps(REQUEST | {"n_predict": 3})}
    job = start(lab, model, replicas=2, **probe)
    made = generate(url_of_start(lab, job, 0), 200)
    job.until(lambda: accounts(lab).work.totals().tokens >= made, "its tokens to be booked")
    job.until(lambda: accounts(lab, 1).seconds()["data"] > 10, "more idle time than a frozen server is allowed")
    idle = service_registry.find(RunDir(lab.run_dir), "sampler", 1)[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{idle.url}/metrics") as page:
        assert read_counters(page.read().decode()).tokens >= 3
    report = finish(lab, job)
    assert (report["tokens"]["total"], report["incidents"]) == (made, [])
    assert accounts(lab).goodput().runtime > 0
    assert accounts(lab, 1).goodput().runtime == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("has_counters", [True, False])
def test_it_is_restarted_when_its_generation_freezes_while_health_answers(lab, model, has_counters):
    probed = {"env": {"LLAMA_ARG_ENDPOINT_METRICS": "0"}, "probe": "/completion", "probe_body": json.dumps(REQUEST)}
    job = start(lab, model, **({} if has_counters else probed))
    url = url_of_start(lab, job, 0)
    assert generate(url, 50) == 2500
    with generation_frozen(pid_of_server(lab)):
        assert ask(f"{url}/health") == {"status": "ok"}
        assert generate(url_of_start(lab, job, 1), 1) == 50
    report = finish(lab, job)
    (incident,) = report["incidents"]
    assert (incident["kind"], incident["cause"]) == ("hang", "not_generating")
    assert incident["seconds"]["detection"] >= 4
    assert "and will be restarted" in job.output
    assert (report["goodput"]["runtime"] is not None, report["tokens"] is not None) == (has_counters, has_counters)


def test_it_serves_again_after_a_kill_and_after_a_stop(lab, model):
    job = start(lab, model)
    for number, fault in enumerate((signal.SIGKILL, signal.SIGSTOP)):
        assert generate(url_of_start(lab, job, number), 1) == 50
        os.kill(pid_of_server(lab), fault)
    assert generate(url_of_start(lab, job, 2), 1) == 50
    assert [each["kind"] for each in finish(lab, job)["incidents"]] == ["crash", "hang"]
