"""TRL's `AsyncGRPOTrainer` from a job file, with no edit, beside a stand-in for vLLM."""

from tests.support.jobs import SCRIPTS
from tests.support.tiny_llama import write_tiny_llama

JOB = f"""
auto_attach: true
snapshot_every: 8
roles:
  trainer:
    script: {SCRIPTS / "async_grpo.py"}
    args: [tiny, "${{sampler.url}}"]
  sampler:
    script: {SCRIPTS / "async_grpo.py"}
    args: [serve, "${{port}}"]
    health: /health
"""


def test_it_goes_on_with_the_right_weights_and_prompts_when_its_server_and_then_itself_are_killed(lab):
    lab.out.mkdir()
    write_tiny_llama(lab.folder / "tiny")
    variables = {"HF_HUB_OFFLINE": "1", "NO_PROXY": "localhost", "OMP_NUM_THREADS": "1"}
    config = lab.script(JOB, "job.yaml")
    output = lab.goodput("run", "--run-dir", lab.run_dir, "--config", config, env=variables).wait(timeout=590)

    report = lab.report()
    assert report["steps"]["completed"] == 30
    assert [(each["cause"] == "server_restarted", each["restored_from"]) for each in report["incidents"]] == [
        (True, "memory"),
        (False, "memory"),
    ], output
    assert not any("generators" in each["differs"] for each in report["incidents"])
    assert "sampler 0: sampler 0" not in output
    served = lab.events("served")
    assert served and not any(each["is_stale"] for each in served)
    assert not lab.events("refused", attempt=0)

    for attempt, step in ((1, 8), (2, 16)):
        before, resumed = lab.events("step", step=step)
        assert resumed == lab.events("step", attempt=attempt)[0]
        assert resumed["version"] == before["version"] + 1  # it syncs as it starts
        used = {prompt for k in range(attempt) for prompt in lab.events("step", attempt=k, step=8 * (k + 1))[0]["used"]}
        asked = {each["prompt"] for each in lab.events("rewarded", attempt=attempt)}
        assert used and not used & asked
        assert used | asked >= set(range(max(used) + 10))

    sampler = report["roles"]["sampler"]
    assert 0 < sampler["tokens"]["total"] <= 2 * len(served)
    assert sampler["goodput"]["runtime"] > 0
    assert not lab.processes()
