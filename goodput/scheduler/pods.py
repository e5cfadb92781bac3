"""An agent's view from inside a Kubernetes pod: the domain of its node, and how another pod is to be replaced."""

import http.client
import shlex
import ssl
import time
import urllib.parse
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path

import msgspec

from goodput.scheduler.kubernetes import LABEL_VARIABLE, NAMESPACE_VARIABLE, NODE_VARIABLE
from goodput.utils.console import warn
from goodput.utils.log import logger

DOMAIN_LABELS = (
    "nvidia.com/gpu.clique",
    "network.topology.nvidia.com/accelerator",
    "topology.kubernetes.io/rack",
    "oci.oraclecloud.com/host.rack_id",
    "cloud.google.com/gce-topology-subblock",
    "network.topology.nvidia.com/leaf",
    "topology.k8s.aws/network-node-layer-4",
    "topology.k8s.aws/network-node-layer-3",
)
"""NVLink domains, then racks, then the nearest switch. Not zones, between which snapshots' copies would be billed."""

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 5.0
_PAUSES = (1.0, 4.0)


class _Metadata(msgspec.Struct):
    labels: dict[str, str] = {}


class _Node(msgspec.Struct):
    metadata: _Metadata


def domain_in(labels: Mapping[str, str], wanted: str | None) -> str | None:
    """The value of the label that the user has named, or else of the first well-known one."""
    return next((labels[key] for key in ([wanted] if wanted else DOMAIN_LABELS) if labels.get(key)), None)


def node_domain(environ: Mapping[str, str]) -> str | None:
    """From the labels of this pod's node. None outside a pod, or if they give none. Blocks."""
    node = environ.get(NODE_VARIABLE)
    if not node or "KUBERNETES_SERVICE_HOST" not in environ:
        return None
    wanted = environ.get(LABEL_VARIABLE)
    try:
        if found := domain_in(_labels(node, environ), wanted):
            return found
        problem = f"it has no label {wanted or 'that names one'}"
    except (FileNotFoundError, PermissionError):
        problem = "this pod's service account may not get nodes"
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        warn(f"the domain of {node} is unknown, since Kubernetes does not give its labels ({error})")
        return None
    if wanted:
        warn(f"the domain of {node} is unknown: {problem}")
    else:  # as on most clusters
        logger.debug("the domain of %s is unknown: %s", node, problem)
    return None


def _labels(node: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The downward API cannot give them. A large job's pods all ask at once, and some may be turned away."""
    for pause in _PAUSES:
        try:
            return _get_node(node, environ).metadata.labels
        except (ConnectionError, TimeoutError):
            time.sleep(pause)
    return _get_node(node, environ).metadata.labels


def _get_node(node: str, environ: Mapping[str, str]) -> _Node:
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"}
    connection = http.client.HTTPSConnection(
        environ["KUBERNETES_SERVICE_HOST"],
        int(environ.get("KUBERNETES_SERVICE_PORT", http.client.HTTPS_PORT)),
        timeout=_TIMEOUT,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
    try:
        connection.request("GET", f"/api/v1/nodes/{urllib.parse.quote(node, safe='')}", headers=headers)
        reply = connection.getresponse()
        if reply.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise PermissionError
        if reply.status != HTTPStatus.OK:
            raise ConnectionError(f"HTTP {reply.status}")
        return msgspec.json.decode(reply.read(), type=_Node)
    finally:
        connection.close()


def how_to_replace(nodes: Sequence[str], environ: Mapping[str, str], *, are_lost: bool) -> list[str]:
    """A line that ends with the command for it, if these nodes are pods. Those that are not lost are drained."""
    places = [node.rpartition("@") for node in nodes if "@" in node and "KUBERNETES_SERVICE_HOST" in environ]
    if not places:
        return []
    pods = shlex.join(pod for pod, _, _ in places)
    machines = sorted({machine for _, _, machine in places})
    namespace = environ.get(NAMESPACE_VARIABLE)
    kubectl = shlex.join(["kubectl", "--namespace", namespace]) if namespace else "kubectl"
    if not are_lost:
        command = f"kubectl cordon {shlex.join(machines)}; {kubectl} delete pod {pods}"
        return [f"a drained pod keeps its place; to replace it on another machine: {command}"]
    # The Job waits for the pod's end, which a dead kubelet never reports, and its finalizer outlasts even --force.
    release = f"""{kubectl} patch pod {pods} --patch '{{"metadata":{{"finalizers":null}}}}'"""
    command = f"{kubectl} delete pod {pods} --force --wait=false; {release}"
    down = " or ".join(machines)
    return [f"Kubernetes replaces a pod that has ended, but none on a dead machine; if {down} is down: {command}"]
