"""The `roles` of a job file, and how its nodes and GPUs are divided among them.

Every value is read as the text that was typed, so `1e-5`, `007` and `no` stay so.
"""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from goodput.config import yaml_file
from goodput.errors import UsageError
from goodput.utils.console import plural
from goodput.utils.values import RawValue, int_in_range, positive_duration
from goodput.utils.yaml_nodes import place_of

MAX_REPLICAS = 4096


@dataclass(frozen=True)
class Role:
    """One entry under `roles` in a job file."""

    name: str
    place: str
    """Where it stands in the file, for messages."""
    script: str | None = None
    module: str | None = None
    command: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    nproc_per_node: int | None = None
    gpus: int | None = None
    """For each replica, or for the first role on each node. By default one for each worker, if there are any."""
    max_restarts: int | None = None
    nodes: int | None = None
    replicas: int = 1
    health: str | None = None
    heartbeat_timeout: float | None = None
    on_ready: list[str] = field(default_factory=list)
    """What must pass after each start of a replica, before it is announced."""
    probe: str | None = None
    """The path of a request that generates."""
    probe_body: str | None = None

    @property
    def words(self) -> list[str]:
        return [*(self.command or [self.script or self.module or ""]), *self.args]

    @property
    def restarts_trainer(self) -> bool:
        """Whether a restart may lose the weights that the trainer has sent it, with nothing to send them again."""
        return bool(self.command or self.health) and not self.on_ready


def _health(text: str) -> str:
    found = re.fullmatch(r"/[!-~]*|(?i:http)://[\w.-]+(?::(?:([0-9]{1,5})|\$\{port\}))?(?:/[!-~]*)?", text, re.ASCII)
    if not found or int(found[1] or 0) > 65535:
        raise ValueError("expected a path such as /health, or an http:// URL")
    return text


def _path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]*", text):
        raise ValueError("expected a path such as /v1/completions")
    return text


def _json(text: str) -> str:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("""expected JSON, such as '{"prompt": "Hi", "max_tokens": 1}'""") from None
    return text


_SCALARS: dict[str, Callable[[str], Any]] = {
    "script": str,
    "module": str,
    "nproc_per_node": int_in_range(1, 1024),
    "gpus": int_in_range(0, 1024),
    "max_restarts": int_in_range(0),
    "nodes": int_in_range(1),
    "replicas": int_in_range(1, MAX_REPLICAS),
    "health": _health,
    "heartbeat_timeout": positive_duration,
    "probe": _path,
    "probe_body": _json,
}
_NOT_FOR_THE_FIRST = ("replicas", "health", "heartbeat_timeout", "on_ready", "probe", "probe_body")
_KEYS = [each.name for each in fields(Role)[2:]]


def read_roles(path: Path) -> list[Role]:
    """In the file's order; none if it has no `roles`."""
    found = [(key, value) for key, value in yaml_file.read_mapping(path) if yaml_file.name_of(key) == "roles"]
    if not found:
        return []
    key, listed = found[0]
    if not isinstance(listed, yaml.MappingNode) or not listed.value:
        raise UsageError(f"{place_of(key)}: roles takes a mapping, such as `trainer: {{script: a.py}}`")
    roles: dict[str, Role] = {}
    for key, value in listed.value:
        role = _read_role(path, key, value, first=not roles)
        if roles.setdefault(role.name.lower(), role) is not role:
            raise UsageError(f"{role.place} is there a second time; keep one")
    return list(roles.values())


def _read_role(path: Path, key: yaml.Node, body: yaml.Node, *, first: bool) -> Role:
    line = place_of(key)
    name = yaml_file.text_of(key, f"{line}: a role's name")
    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"{line}: {name[:80]!r} cannot name a role; use letters, digits, - and _")
    place = f"{line}: the role {name}"
    if not isinstance(body, yaml.MappingNode):
        raise UsageError(f"{place} takes a mapping, such as {{script: train.py}}")
    values: dict[str, Any] = {}
    for what, (node, where) in yaml_file.keyed(body.value, _KEYS, f"a role takes {', '.join(_KEYS)}").items():
        if what in (_NOT_FOR_THE_FIRST if first else ("nodes",)):
            raise UsageError(f"{where} is {'not' if first else 'only'} for the first role, which is the job's trainer")
        if what == "env":
            values[what] = _variables(node, where)
        elif what in ("args", "command", "on_ready"):
            values[what] = _words(node, where)
        elif what == "probe_body" and not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{where} is sent as it is typed, so put the JSON in single quotes")
        else:
            values[what] = RawValue(yaml_file.text_of(node, where), where).parsed(_SCALARS[what])
    if sum(bool(values.get(what)) for what in ("script", "module", "command")) != 1:
        raise UsageError(f"{place} needs exactly one of script, module and command")
    for what in ("on_ready", "probe"):
        if values.get(what) and not values.get("health"):
            raise UsageError(f"{place} has {what}, and so needs health, which says when it is ready")
    if values.get("probe_body") and not values.get("probe"):
        raise UsageError(f"{place} has probe_body, and so needs probe, the path to post it to")
    if (script := values.get("script")) and not Path(script).exists() and (path.parent / script).exists():
        values["script"] = str(path.parent / script)
    return Role(name, place, **values)


def _words(node: yaml.Node, where: str) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [yaml_file.text_of(item, f"{where}: each item") for item in node.value]
    try:
        return shlex.split(yaml_file.text_of(node, where))
    except ValueError as error:
        raise UsageError(f"{where} has a quote that is not closed") from error


def _variables(node: yaml.Node, where: str) -> dict[str, str]:
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{where} takes a mapping, such as {{OMP_NUM_THREADS: 4}}")
    variables = {yaml_file.text_of(key, where): yaml_file.text_of(value, where) for key, value in node.value}
    if bad := next((name for name in variables if not name or "=" in name), None):
        raise UsageError(f"{where}: {bad[:80]!r} cannot name a variable")
    return variables


class PlacedReplica(NamedTuple):
    """One replica of a role, and the GPUs of its node that it gets."""

    role: Role
    replica: int
    gpus: range
    """Positions among the GPUs that the node's agent can see."""


def gpus_of(role: Role, workers: int, gpus_per_node: int) -> int:
    wanted = (workers if gpus_per_node else 0) if role.gpus is None else role.gpus
    if wanted > gpus_per_node:
        raise UsageError(f"{role.place} needs {plural(wanted, 'GPU')} on one node, and this node has {gpus_per_node}")
    return wanted


def place(
    others: Sequence[Role], nodes: int, first_nodes: int, first_gpus: int, gpus: int
) -> list[list[PlacedReplica]]:
    """The replicas of each node. The first role has the first `first_nodes` nodes, and on each its first GPUs.

    Replicas are spread evenly: over the nodes that the first role leaves, for as long as they have room.
    """
    used = [first_gpus if node < first_nodes else 0 for node in range(nodes)]
    placed: list[list[PlacedReplica]] = [[] for _ in range(nodes)]
    needs = [(gpus_of(role, role.nproc_per_node or 1, gpus), role) for role in others]
    for need, role in sorted(needs, key=lambda each: -each[0]):  # the largest first, while there are gaps for them
        for replica in range(role.replicas):
            roomy = [node for node in range(nodes) if used[node] + need <= gpus]
            if not roomy:
                total = first_nodes * first_gpus + sum(need * role.replicas for need, role in needs)
                raise UsageError(
                    f"{role.place} does not fit: the roles need {plural(total, 'GPU')}, no replica spans nodes, and "
                    f"the job has {plural(nodes, 'node')} of {gpus}. Give `gpus: 0` to a role that needs none"
                )
            node = min(roomy, key=lambda node: (node < first_nodes, len(placed[node])))
            placed[node].append(PlacedReplica(role, replica, range(used[node], used[node] + need)))
            used[node] += need
    return placed
