"""The shipped dashboards and rules, and the commands that hand them over."""

import itertools
import json
import re
import socket
import subprocess
from pathlib import Path
from typing import get_args

import jsonschema
import pytest
import yaml

from goodput.cli.main import main
from goodput.dashboards.grafana import STACK, dashboards
from goodput.ledger.events import IncidentKind
from tests.support.servers import serving
from tools.grafana import build

SCHEMAS = Path(__file__).parents[4] / "shared" / "data" / "grafana"
BOARDS = pytest.mark.parametrize("board", dashboards(), ids=lambda board: board["uid"])


def test_the_shipped_json_is_what_the_script_builds():
    shipped = {path.name: path.read_text() for path in STACK.glob("grafana/dashboards/*")}
    assert shipped == build(), "run: python -m tools.grafana"


def validate(value, file, definition):
    definitions = json.loads((SCHEMAS / f"{file}.jsonschema.json").read_text())["definitions"]
    jsonschema.Draft7Validator({"definitions": definitions, "$ref": f"#/definitions/{definition}"}).validate(value)


@BOARDS
@pytest.mark.skipif(not SCHEMAS.exists(), reason="needs other people's data: Grafana's schemas")
def test_it_is_valid_by_grafanas_schemas(board):
    panels = [panel for panel in board["panels"] if panel["type"] != "row"]
    validate(board, "dashboard", "Dashboard")
    for panel in panels:
        plugin = panel["type"].replace("-", "")
        validate(panel["options"], plugin, "Options")
        if custom := panel["fieldConfig"]["defaults"].get("custom"):
            validate(custom, plugin, "FieldConfig")
        for query in panel["targets"]:
            validate(query, "prometheus", "Dataquery")


@BOARDS
def test_panels_fill_the_grid_and_each_has_a_unit_and_the_chosen_data_source(board):
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = [
        cell
        for b in boxes
        for cell in itertools.product(range(b["x"], b["x"] + b["w"]), range(b["y"], b["y"] + b["h"]))
    ]
    assert sorted(cells) == list(itertools.product(range(24), range(len(cells) // 24)))
    for panel in (each for each in board["panels"] if each["type"] != "row"):
        assert panel["fieldConfig"]["defaults"]["unit"] and panel["description"]
        assert panel["datasource"]["uid"] == "${datasource}"


def test_the_rules_pass_their_unit_tests(require):
    require("promtool", "prometheus")
    tests = Path(__file__).with_name("rules_test.yml")
    subprocess.run(["promtool", "test", "rules", tests], check=True)
    groups = yaml.safe_load((STACK / "prometheus" / "rules.yml").read_text())["groups"]
    assert all(f"alertname: {rule['alert']}\n" in tests.read_text() for rule in groups[1]["rules"])


def test_export_gives_a_configuration_that_prometheus_accepts(tmp_path, require):
    require("promtool", "prometheus")
    out, targets = tmp_path / "out", tmp_path / "a: $b #c"
    assert main(["dashboards", "export", str(out), "--targets", str(targets)]) == 0
    subprocess.run(["promtool", "check", "config", out / "prometheus" / "prometheus.yml"], check=True)
    services = yaml.safe_load((out / "compose.yaml").read_text())["services"]
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    assert all((out / each.partition(":")[0]).is_dir() for each in volumes if str(each).startswith("./"))
    assert [each["source"] for each in volumes if isinstance(each, dict)] == [str(targets).replace("$", "$$")]


def test_export_can_be_repeated_and_keeps_what_the_user_changed(tmp_path, capsys):
    command, rules = ["dashboards", "export", str(tmp_path)], tmp_path / "prometheus" / "rules.yml"
    assert main(command) == main(command) == 0
    rules.write_text("mine")
    assert (main(command), rules.read_text()) == (2, "mine")
    assert "--force" in capsys.readouterr().err
    assert main([*command, "--force", "--format", "json"]) == 0
    assert str(rules) in json.loads(capsys.readouterr().out)["files"] and "GoodputLow" in rules.read_text()
    assert main(["dashboards", "export", str(rules)]) == main([*command, "--targets", f"{tmp_path}/*"]) == 2


class Grafana:
    """Stands in for the folder and dashboard calls of Grafana's HTTP API, served under /grafana."""

    def __init__(self):
        self.folders, self.boards = {}, {}
        self.conflict, self.provisioned = 409, False

    def __call__(self, request, body):
        if request.headers["Authorization"] != "Bearer good":
            return 401, {"message": "Invalid API key"}
        match request.command, request.path.partition("?")[0]:
            case "GET", "/grafana/api/folders":
                return 200, list(self.folders.values())[:1000]
            case "POST", "/grafana/api/folders":
                if body["uid"] in self.folders:
                    return self.conflict, {"message": "a folder with the same uid already exists"}
                return 200, self.folders.setdefault(body["uid"], body)
            case "POST", "/grafana/api/dashboards/db":
                uid = body["dashboard"]["uid"]
                if body["folderUid"] not in self.folders or body["dashboard"].get("id"):
                    return 400, {"message": "not found"}
                if self.provisioned:
                    return 400, {"message": "Cannot save provisioned dashboard"}
                if uid in self.boards and not body.get("overwrite"):
                    return 412, {"status": "version-mismatch"}
                self.boards[uid] = body["dashboard"]
                return 200, {"uid": uid, "url": f"/grafana/d/{uid}/slug", "status": "success"}
        return 200, "<html>Log in</html>"


def test_push_can_be_repeated(monkeypatch, capsys):
    monkeypatch.setenv("GRAFANA_TOKEN", "good\r\n")
    with serving(grafana := Grafana()) as url:
        for address in (f"{url}/grafana", f"{url}/grafana/"):
            assert main(["dashboards", "push", address]) == 0
            assert f"{url}/grafana/d/goodput-job/slug" in capsys.readouterr().out.splitlines()
    assert (list(grafana.folders), list(grafana.boards.values())) == (["goodput"], dashboards())


@pytest.mark.parametrize("conflict", [403, 409, 412])
def test_push_uses_its_folder_among_more_than_a_page_of_others(conflict, monkeypatch):
    monkeypatch.setenv("GRAFANA_TOKEN", "good")
    with serving(grafana := Grafana()) as url:
        grafana.folders = {uid: {"uid": uid} for uid in (*map(str, range(1000)), "goodput")}
        grafana.conflict = conflict
        assert main(["dashboards", "push", f"{url}/grafana"]) == 0
    assert list(grafana.boards.values()) == dashboards()


def test_a_push_to_the_exported_stack_says_to_export_again(monkeypatch, capsys):
    monkeypatch.setenv("GRAFANA_TOKEN", "good")
    with serving(grafana := Grafana()) as url:
        grafana.provisioned = True
        assert main(["dashboards", "push", f"{url}/grafana"]) == 1
    assert "`goodput dashboards export DIR --force`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("token", "address", "code", "said"),
    [
        ("", "{url}/grafana", 2, "set GRAFANA_TOKEN"),
        ("SECRET", "{url}/grafana", 1, "Editor role"),
        ("good", "{url}/d/home", 1, "does not answer as Grafana does"),
        ("good", "http://{deaf}", 1, "cannot reach"),
        ("good", "{deaf}", 2, "expected Grafana's address"),
        ("good", "http://admin:SECRET@{deaf}", 2, "no password"),
    ],
)
def test_a_push_that_fails_says_why_in_one_line(token, address, code, said, monkeypatch, capsys):
    monkeypatch.setenv("GRAFANA_TOKEN", token)
    with serving(Grafana()) as url, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main(["dashboards", "push", address.format(url=url, deaf=f"127.0.0.1:{deaf.getsockname()[1]}")]) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and "SECRET" not in line


def test_every_count_of_failures_leaves_out_the_same_planned_kinds():
    failures = {"crash", "hang", "desync", "node_lost", "gpu_fault", "corruption"}
    text = "".join(path.read_text() for path in STACK.rglob("*") if path.is_file())
    (left_out,) = set(re.findall(r'kind!~\\?"([a-z_|]+)', text))
    assert set(left_out.split("|")) == set(get_args(IncidentKind)) - failures
