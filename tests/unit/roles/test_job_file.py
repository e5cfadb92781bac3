"""Job files with roles: what they come to, and what is refused before anything starts."""

import re
from pathlib import Path

import pytest
import torch

from goodput.cli.main import main
from goodput.config import role_jobs
from goodput.config.command_line import parse
from goodput.errors import UsageError
from goodput.store.run_dir import RunDir
from goodput.store.service_registry import Address

CLEAN = """roles:
  trainer: {script: a.py, args: [--lr, 1e-5, 007, no, '', é]}
  rollout:
    script: a.py
    replicas: 2
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # or torchrun's code sets it for the rest of the tests
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    Path("a.py").touch()

    def read(text, *flags, gpus=0):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse(["--config=job.yaml", *flags])

    return read


def replicas(job):
    return [[role_jobs.replica(job, placed, RunDir(Path("run")), 7) for placed in node] for node in job.roles.placement]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("roles", "Roles").replace("script", "SCRIPT").encode(),
    ],
)
def test_arguments_stay_as_typed_however_the_file_is_saved(job, saved):
    read = job(saved)
    assert read.command[2:] == ["a.py", "--lr", "1e-5", "007", "no", "", "é"]
    assert [each.role[:3] for each in replicas(read)[0]] == [("rollout", ["trainer", "rollout"], k) for k in (0, 1)]


def test_gpus_are_divided_and_replicas_prefer_the_nodes_that_the_trainer_leaves(job, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    read = job(
        "roles:\n  trainer: {script: a.py, nproc_per_node: 3, nodes: 1}\n  judge: {script: a.py, gpus: 0}\n"
        "  reward: {script: a.py}\n  sampler: {command: 'sh ${port}', gpus: 2, replicas: 2, env: {N: '${replica}'}}",
        "--nnodes=2",
        gpus=4,
    )
    assert read.environment == {"CUDA_VISIBLE_DEVICES": "4,5,6"}
    assert [[(r.role.role, r.environment["CUDA_VISIBLE_DEVICES"]) for r in node] for node in replicas(read)] == [
        [("reward", "7")],
        [("sampler", "4,5"), ("sampler", "6,7"), ("judge", "")],
    ]
    second = replicas(read)[1][1]
    assert (second.command, second.environment["N"]) == (["sh", "7"], "1")


@pytest.mark.parametrize(
    ("second_role", "message"),
    [
        ("r: {script: a.py, replica: 2}", "job.yaml:3: unknown key 'replica'; did you mean replicas?"),
        ("r: {script: gone.py}", "job.yaml:3: the role r: cannot run gone.py: there is no such file"),
        ("r: {command: [no-such-program]}", "job.yaml:3: the role r: cannot run no-such-program"),
        ("r: {script: a.py, gpus: 3}", "job.yaml:3: the role r needs 3 GPUs on one node, and this node has 2"),
        ("r: {script: a.py, replicas: 2}", "job.yaml:3: the role r does not fit: the roles need 3 GPUs"),
        ("r: {script: a.py, command: ls}", "the role r needs exactly one of script, module and command"),
        ("r: {script: a.py, replicas: 0}", "job.yaml:3: replicas is '0': expected a whole number, from 1 to 4,096"),
        ("r: {script: a.py, args: [[1]]}", "job.yaml:3: args: each item takes a single value"),
        ("r: {script: a.py, args: it's}", "job.yaml:3: args has a quote that is not closed"),
        ("r: {script: a.py, health: 'ftp://x'}", "job.yaml:3: health is 'ftp://x'"),
        ("r: {script: a.py, nodes: 1}", "job.yaml:3: nodes is only for the first role"),
        (
            "r: {script: a.py, args: ['${tt.url}']}",
            "the role r uses ${tt.url}, and there is no such role; did you mean t?",
        ),
        ("r: {script: a.py, env: {A: '${db.url}'}}", "no such role; to pass it on as text, write $${db.url}"),
        ("r: {script: a.py, args: ['${r.url}']}", "job.yaml:3: the role r would wait for its own URL (r uses r)"),
        ("r: {script: a.py, args: ['${s.url}']}\n  s: {script: a.py, args: ['${r.url}']}", "(r uses s uses r)"),
        ("r: {command: ls}\n  s: {script: a.py, args: ['${r.url}']}", "job.yaml:3: the role r needs health"),
        ("r: {command: 'ls ${t.url}'}", "the role r depends on ${t.url}, so each of the two would restart the other"),
        ("r: {script: a.py, probe: /x}", "the role r has probe, and so needs health"),
        ("r: {script: a.py, health: /, probe: x}", "job.yaml:3: probe is 'x': expected a path"),
        ("r: {script: a.py, health: /, probe_body: '{}'}", "the role r has probe_body, and so needs probe"),
        ("r: {script: a.py, health: /, probe: /x, probe_body: '{a'}", "job.yaml:3: probe_body is '{a': expected JSON"),
        ("r: {script: a.py, health: /, probe: /x, probe_body: {a: 1}}", "put the JSON in single quotes"),
        ("r: a.py", "job.yaml:3: the role r takes a mapping"),
        ("../r: {script: a.py}", "job.yaml:3: '../r' cannot name a role"),
        ("T: {script: a.py}", "job.yaml:3: the role T is there a second time"),
    ],
)
def test_a_mistake_is_named_with_its_place(job, second_role, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        job(f"roles:\n  t: {{script: a.py}}\n  {second_role}", gpus=2)
    assert sorted(path.name for path in Path().iterdir()) == ["a.py", "job.yaml"]


def test_urls_and_a_new_port_are_filled_in_at_each_start_and_other_text_is_left(job):
    read = job(
        "roles:\n  t: {script: a.py, args: ['--at=${S.url}/v1', '$${db.url}', '${a.b}'], env: {AT: '${s.url}', B: c}}\n"
        "  s: {script: a.py, args: ['${port}'], health: /up, on_ready: [echo, '${port}']}"
    )
    assert (read.role.uses_urls, role_jobs.variables_of_a_start(read)) == (["s"], ["AT"])
    started = role_jobs.for_one_start(read, {"s": Address(0, 0, "n1", "::1", 80).url}, None)
    assert started.command[3:] == ["--at=http://[::1]:80/v1", "${db.url}", "${a.b}"]
    assert started.program.args == [word.encode() for word in started.command[3:]]
    assert started.environment == {"AT": "http://[::1]:80", "B": "c"}

    server = role_jobs.for_one_start(replicas(read)[0][0], {}, 81)
    assert (server.program.args, server.role.on_ready) == ([b"81"], ["echo", "81"])
    assert (server.role.health, server.environment["GOODPUT_PORT"]) == ("http://127.0.0.1:81/up", "81")


def test_a_script_beside_roles_is_refused(job):
    with pytest.raises(UsageError, match=r"leave a\.py out"):
        job(CLEAN, "a.py")


def test_submit_takes_a_job_file_and_checks_its_scripts(job, capsys):
    job(CLEAN)
    assert main(["submit", "--dry-run", "--nodes=2", "--config=job.yaml"]) == 0
    assert "run --nnodes=2 --config=job.yaml &\n" in capsys.readouterr().out
    Path("a.py").unlink()
    assert main(["submit", "--dry-run", "--config=job.yaml"]) == 2
    assert "job.yaml:2: the role trainer: cannot run a.py" in capsys.readouterr().err
