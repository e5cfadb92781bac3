"""A real Prometheus, with the exported configuration, follows a real job through a crash and a failover."""

import contextlib
import json
import re
import signal
import time
import urllib.error
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest
import yaml

from goodput.dashboards import grafana
from goodput.dashboards.prometheus import AccountingCollector, GpuCollector, serve
from goodput.dashboards.targets import Targets
from goodput.drill.faults import signal_tree
from goodput.ledger.accounting.time import TimeAccounting
from goodput.store.run_dir import RunDir
from tests.support.jobs import TRAINER, Lab, free_port, wait_until
from tests.support.ledgers import eventful, fold, healthy_and_faulty_gpus
from tests.support.machines import PATIENT, until_states
from tests.support.servers import serving

# Panels that read these are answered by a second, made-up run, because the job takes no profile, and has no actors.
MADE_UP = re.compile(r"device_time_ratio|call_seconds")


class Prometheus:
    def __init__(self, lab, targets):
        grafana.export(lab.folder / "stack", [targets], force=False)
        path, self._address = lab.folder / "stack" / "prometheus" / "prometheus.yml", f"127.0.0.1:{free_port()}"
        hurried = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}}
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | hurried))
        flags = [f"--config.file={path}", "--storage.tsdb.path=tsdb", f"--web.listen-address={self._address}"]
        lab.start("prometheus", *flags).until_said("Server is ready")

    def ask(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            pytest.fail(f"{parameters}: {error.read().decode()}")

    def query(self, expr, **at):
        return self.ask("query", query=expr, **at)["result"]

    def until(self, expr):
        wait_until(lambda: self.query(expr) or time.sleep(0.2), expr)


@pytest.fixture(scope="module")
def scene(tmp_path_factory, require):
    """The job has ended. `at` is a moment after the failover at which it was running."""
    require("prometheus", "prometheus")
    lab, posts = Lab(tmp_path_factory.mktemp("prometheus")), []
    with contextlib.ExitStack() as stack:
        stack.callback(lab.close)
        targets, hook = lab.folder / "targets", stack.enter_context(serving(lambda _, body: (200, posts.append(body))))
        prometheus = Prometheus(lab, targets)

        run, made_up = RunDir(lab.run_dir), RunDir(lab.folder / "made-up")
        run.create()
        made_up.create()
        port = stack.enter_context(serve(GpuCollector("n1", healthy_and_faulty_gpus), "127.0.0.1", 0))
        stack.enter_context(Targets(run, run.run_id(), targets).node("n1", "127.0.0.1", port))
        port = stack.enter_context(
            serve(AccountingCollector(lambda: contextlib.nullcontext(fold(*eventful()))), "127.0.0.1", 0)
        )
        stack.enter_context(Targets(made_up, made_up.run_id(), targets).leader(1, "127.0.0.1", port))

        flags = f"--nnodes 2 --master-port {free_port()} --rdzv-conf {PATIENT} --checkpoint-every 2s"
        flags += f" --metrics-targets {targets} --gpu-hour-price 2 --webhook {hook}/SECRET"
        script = "--steps 1000000 --step-seconds 0.05 --fault kill,rank=1,attempt=0,step=30"
        roles = f"roles:\n  trainer: {{script: {TRAINER}, args: '--out {lab.out} {script}'}}\n"
        roles += f"  idle: {{script: {lab.script('import time; time.sleep(600)')}}}"
        flags += f" --config {lab.script(roles, 'job.yaml')}"
        agents = {f"n{k}": lab.run(*f"{flags} --node-rank {k} --node-name n{k}".split(), ranks=1) for k in range(3)}
        until_states(lab, n2="spare")
        prometheus.until('goodput_recovery_seconds_count{run="run"} == 1')
        signal_tree(agents.pop(lab.ledger("launched")[0]["node"]).pid, signal.SIGKILL)
        prometheus.until('count_over_time((goodput_recovery_seconds_count{run="run"} == 2)[1m:1s]) > 3')
        at = time.time() - 1  # every scrape up to then has been stored
        agents["n2"].signal(signal.SIGTERM)
        output = "".join(agent.wait(75) for agent in agents.values())
        yield SimpleNamespace(lab=lab, prometheus=prometheus, at=at, output=output, posts=posts, targets=targets)


def figures(summary):
    found = {("provisional_seconds", name): seconds for name, seconds in summary.seconds.items()}
    found |= {("cost", name): money for name, money in summary.cost.money.items()}
    for kind in ("crash", "node_lost"):
        found["incidents_total", kind] = sum(incident.kind == kind for incident in summary.incidents)
    return found | {
        ("runtime_ratio",): summary.goodput.runtime,
        ("scheduling_ratio",): summary.goodput.scheduling,
        ("program_ratio",): summary.goodput.program,
        ("step",): summary.steps.completed,
        ("steps_lost_total",): summary.steps.lost,
        ("attempts_total",): summary.attempts,
        ("tokens_per_second",): summary.tokens and summary.tokens.per_second,
        ("recovery_seconds_sum",): sum(incident.downtime_seconds or 0 for incident in summary.incidents),
    }


def test_its_figures_are_those_of_the_report_at_that_moment(scene):
    scraped = {}
    for series in scene.prometheus.query('{__name__=~"goodput_.*", run="run", instance="leader"}', time=scene.at):
        labels = series["metric"]
        key = (
            labels["__name__"].removeprefix("goodput_"),
            *(labels[k] for k in ("role", "category", "kind") if k in labels),
        )
        scraped[key] = float(series["value"][1])
    accounting, reports = TimeAccounting(), []
    for event in RunDir(scene.lab.run_dir).events(pytest.fail):
        accounting.apply(event)
        reports.append(figures(accounting.summary()))
    assert pytest.approx({key: scraped.get(key) for key in reports[-1]}) in reports
    assert [scraped["incidents_total", kind] for kind in ("crash", "node_lost")] == [1, 1]


def test_series_carry_on_under_the_new_leader_and_no_counter_falls(scene):
    assert len({launch["node"] for launch in scene.lab.ledger("launched")}) == 2
    (attempts,) = scene.prometheus.query('goodput_attempts_total{run="run"}[10m]')
    assert {"2", "3"} <= {value for _, value in attempts["values"]}
    counters = scene.prometheus.query('{__name__=~"goodput_.*_(total|bucket|sum|count)", run="run"}[10m]')
    assert len(counters) > 40
    for series in counters:
        values = [float(value) for _, value in series["values"]]
        assert values == sorted(values), series["metric"]


@pytest.mark.parametrize("board", grafana.dashboards(), ids=lambda board: board["uid"])
def test_every_query_of_a_dashboard_returns_data(scene, board):
    def filled(expr):
        values = {"run": "made-up" if MADE_UP.search(expr) else "run", "node": ".+", "__range": "10m"}
        return re.sub(r"\$(\w+)", lambda match: (values | {"__rate_interval": "5s"})[match[1]], expr)

    queries = [query for panel in board["panels"] for query in panel.get("targets", ())]
    for query in [*queries, *board["annotations"]["list"]]:
        expr = filled(query["expr"])
        if query.get("instant"):
            values = [series["value"][1] for series in scene.prometheus.query(expr, time=scene.at)]
        else:
            found = scene.prometheus.ask("query_range", query=expr, start=scene.at - 300, end=scene.at, step=1)
            values = [value for series in found["result"] for _, value in series["values"]]
        assert values and not {"NaN", "+Inf", "-Inf"} & set(values), expr
    for variable in board["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
        assert scene.prometheus.ask(f"label/{label}/values", **{"match[]": series})


def test_the_rules_run_without_an_error(scene):
    rules = [rule for group in scene.prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    assert scene.prometheus.query('run:goodput_runtime:ratio_1h{run="run"} > 0', time=scene.at)


def test_the_last_leader_posts_writes_the_post_mortem_and_takes_the_targets_away(scene):
    posted = [post["incident"] | {"run": post["run"]} for post in scene.posts]
    assert [(each["run"], each["role"], each["kind"]) for each in posted] == [
        ("run", "trainer", "crash"),
        ("run", "trainer", "node_lost"),
        ("run", "idle", "node_lost"),
        ("run", "trainer", "preemption"),
    ]
    pages = [(scene.lab.run_dir / name).read_text() for name in ("report.md", "report.html")]
    assert all("node_lost (no_heartbeat)" in page for page in pages)
    assert "SECRET" not in "".join([scene.output, *pages])
    assert [json.loads(path.read_text())[0]["labels"]["run"] for path in scene.targets.iterdir()] == ["made-up"]
