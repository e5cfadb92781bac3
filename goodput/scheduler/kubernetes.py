"""Run a job on Kubernetes: the Indexed Job and the Service that `goodput submit` applies, and an agent's name."""

import copy
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from goodput.errors import EXIT_FAILED, EXIT_USAGE, GoodputError, UsageError

POD_VARIABLE = "POD_NAME"
NODE_VARIABLE = "NODE_NAME"
NAMESPACE_VARIABLE = "POD_NAMESPACE"
LABEL_VARIABLE = "GOODPUT_DOMAIN_LABEL"
JOB_VARIABLE = "JOB_UID"

Manifest = dict[str, Any]

CONTAINER = "goodput"
METRICS_PORT = 9464
_ENDPOINT_PORT = 29400
_LONGEST_NAME = 52  # a pod's host name adds its index, and may have 63 characters
_MOST_INDEXES = 100_000  # that Kubernetes allows with a limit for each
_POD_FIELDS = {
    POD_VARIABLE: "metadata.name",
    NODE_VARIABLE: "spec.nodeName",
    NAMESPACE_VARIABLE: "metadata.namespace",
    JOB_VARIABLE: "metadata.labels['batch.kubernetes.io/controller-uid']",
    "POD_IP": "status.podIP",
}
_KUEUE = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{_KUEUE}queue-name"
_LABEL_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DEFAULT_GPU = "nvidia.com/gpu"
_GPU = re.compile(r"[\w.-]+/gpu(\.shared)?|nvidia\.com/mig-.+")

_TIMEOUT = 120.0


def node_name(environ: Mapping[str, str]) -> str | None:
    """`POD@NODE`, if the pod's template passes on its Kubernetes node."""
    pod = environ.get(POD_VARIABLE) or environ.get("HOSTNAME")
    node = environ.get(NODE_VARIABLE)
    return f"{pod}@{node}" if pod and node and "KUBERNETES_SERVICE_HOST" in environ else None


def machine_of(name: str) -> str:
    """The `NODE` of `POD@NODE`. Any other name is a machine's already."""
    return name.rpartition("@")[2]


@dataclass(frozen=True)
class JobRequest:
    """What the user has asked for. What is None is left to the pod template."""

    name: str
    pods: int
    python: str
    arguments: Sequence[str]
    """Of `goodput run`."""
    metrics_port: int = METRICS_PORT
    namespace: str | None = None
    image: str | None = None
    gpus: int | None = None
    gpu_resource: str | None = None
    shm_size: int | None = None
    grace_period: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """Of the Job itself."""
    domain_label: str | None = None


def label_key(text: str) -> str:
    if not re.fullmatch(rf"([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_LABEL_WORD}", text):
        raise ValueError("expected the key of a label, such as example.com/rack")
    return text


def label_value(text: str) -> str:
    if not re.fullmatch(_LABEL_WORD, text):
        raise ValueError("expected up to 63 letters, digits, `-`, `_` and `.`, with a letter or a digit at each end")
    return text


def label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ValueError("expected KEY=VALUE")
    return label_key(key), value and label_value(value)


def default_name(text: str) -> str:
    return re.sub(r"^[^a-z]+|[^a-z0-9]+", "-", text.lower())[:_LONGEST_NAME].strip("-") or "goodput"


def service(request: JobRequest) -> Manifest:
    """It gives each pod a name, before that pod is ready."""
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": {"batch.kubernetes.io/job-name": request.name},
        "ports": [{"name": "metrics", "port": request.metrics_port}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(request), "spec": spec}


def job(request: JobRequest, template: Manifest) -> Manifest:
    """Before it replaces a pod, the Job controller waits 10 s, doubled for each earlier loss, up to ten minutes.

    With `backoffLimitPerIndex` it counts the losses of each index alone, and gives an index that is used up the next
    one at once. So there are far more indexes than pods, each is good for two, and the wait is never above 10 s.
    No loss may be ignored, since an ignored one doubles the wait without using up the index.
    """
    pod = copy.deepcopy(template)
    container = _fill_pod(pod, request)
    on_pod = pod["metadata"]["labels"]
    labels = {key: on_pod.pop(key) for key in list(on_pod) if str(key).startswith(_KUEUE)} | dict(request.labels)
    metadata = _metadata(request)
    metadata["labels"] |= labels
    extra_indexes = min(1000 + 50 * request.pods, _MOST_INDEXES - request.pods)
    disrupted = {"action": "Count", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    failed = {"containerName": container, "operator": "In", "values": [EXIT_FAILED, EXIT_USAGE]}
    spec: Manifest = {
        "completionMode": "Indexed",
        "completions": request.pods + extra_indexes,
        "parallelism": request.pods,
        "backoffLimitPerIndex": 1,  # with 0, a node that rejects every pod would use up all indexes in minutes
        "maxFailedIndexes": extra_indexes,
        "podFailurePolicy": {"rules": [disrupted, {"action": "FailJob", "onExitCodes": failed}]},
        # An agent exits with 0 only when the whole job has succeeded, and a late replacement must not start it again.
        "successPolicy": {"rules": [{"succeededCount": 1}]},
        "template": pod,
    }
    if QUEUE_LABEL in labels:
        spec["suspend"] = True  # until Kueue admits it
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def gpus_in(template: Manifest, resource: str | None) -> int:
    """How many the agent's container requests, under this name or else under any vendor's."""
    count = 0
    for name, quantity in _gpu_requests(_agents_container(copy.deepcopy(template)), resource).items():
        if not re.fullmatch(r"[0-9]+", str(quantity)):
            raise UsageError(f"in the pod template, {name} is {str(quantity)[:80]!r}: expected a whole number")
        count += int(quantity)
    return count


def claims_devices(template: Manifest) -> bool:
    """Whether the agent's container gets devices by a ResourceClaim, which does not say here how many."""
    return bool(_part(_agents_container(copy.deepcopy(template)), "resources", {}).get("claims"))


def sets_variable(template: Manifest, name: str) -> bool:
    return any(each.get("name") == name for each in _part(_agents_container(copy.deepcopy(template)), "env", []))


def _agents_container(pod: Manifest) -> Manifest:
    containers: list[Manifest] = _part(_part(pod, "spec", {}), "containers", [{}])
    return next((each for each in containers if each.get("name") == CONTAINER), containers[0])


def _gpu_requests(container: Manifest, resource: str | None) -> dict[str, Any]:
    resources = _part(copy.deepcopy(container), "resources", {})
    asked = _part(resources, "requests", {}) | _part(resources, "limits", {})
    return {name: asked[name] for name in asked if (name == resource if resource else _GPU.fullmatch(str(name)))}


def _metadata(request: JobRequest) -> Manifest:
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", request.name) or len(request.name) > _LONGEST_NAME:
        raise UsageError(
            f"--job-name is {request.name[:80]!r}: expected up to {_LONGEST_NAME} lower-case letters, digits and "
            "hyphens, with a letter first"
        )
    namespace = {"namespace": request.namespace} if request.namespace else {}
    return {"name": request.name, **namespace, "labels": {"app.kubernetes.io/name": "goodput"}}


def _fill_pod(pod: Manifest, request: JobRequest) -> str:
    """Returns the name of the agent's container."""
    metadata = _part(pod, "metadata", {})
    spec = _part(pod, "spec", {})
    _part(metadata, "labels", {}).setdefault("app.kubernetes.io/name", "goodput")
    for key, value in {"prometheus.io/scrape": "true", "prometheus.io/port": str(request.metrics_port)}.items():
        _part(metadata, "annotations", {}).setdefault(key, value)
    spec |= {"subdomain": request.name, "restartPolicy": "Never"}
    # Otherwise the agent would be PID 1, which misses a SIGTERM while it starts, and inherits every orphan.
    spec.setdefault("shareProcessNamespace", not spec.get("hostPID"))
    spec.setdefault("terminationGracePeriodSeconds", 300)
    if request.grace_period is not None:
        spec["terminationGracePeriodSeconds"] = round(request.grace_period)
    container = _agents_container(pod)
    _fill_container(container, request)
    if not any(mount.get("mountPath") == "/dev/shm" for mount in _part(container, "volumeMounts", [])):
        limit = {"sizeLimit": str(request.shm_size)} if request.shm_size else {}
        container["volumeMounts"].append({"name": "goodput-shm", "mountPath": "/dev/shm"})
        _part(spec, "volumes", []).append({"name": "goodput-shm", "emptyDir": {"medium": "Memory", **limit}})
    elif request.shm_size:
        raise UsageError("the pod template mounts /dev/shm itself; leave out --shm-size, or that mount")
    return str(container["name"])


def _fill_container(container: Manifest, request: JobRequest) -> None:
    container.setdefault("name", CONTAINER)
    container["image"] = request.image or container.get("image")
    if not container["image"]:
        raise UsageError("give an --image that has goodput and your script, or a --pod-template that names one")
    if container.get("command") or container.get("args"):
        raise UsageError(f"the pod template gives {container['name']} a command, which `goodput run` would replace")
    ours = [
        f"--rdzv-endpoint={request.name}-0.{request.name}:{_ENDPOINT_PORT}",
        "--rdzv-backend=c10d",
        "--local-addr=$(POD_IP)",
    ]
    # Kubernetes expands $(NAME) in a command, and turns $$ into $.
    python, *theirs = (word.replace("$", "$$") for word in (request.python, *request.arguments))
    # Any pod may lead, since the run directory decides which does.
    placement = "--rdzv-conf=is_host=1,relaunch=1,seat=$(JOB_COMPLETION_INDEX)"
    if theirs[0].startswith("--rdzv-conf="):
        placement += "," + theirs.pop(0).partition("=")[2]
    container["command"] = [python, "-m", "goodput", "run", *ours, placement, *theirs]
    variables = _part(container, "env", [])
    for name, path in _POD_FIELDS.items():
        if not any(each.get("name") == name for each in variables):
            variables.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    if request.domain_label:
        variables[:] = [each for each in variables if each.get("name") != LABEL_VARIABLE]
        variables.append({"name": LABEL_VARIABLE, "value": request.domain_label})
    ports = _part(container, "ports", [])
    if not any(each.get("name") == "metrics" for each in ports):
        ports.append({"name": "metrics", "containerPort": request.metrics_port})
    if request.gpus is not None:
        _request_gpus(container, request.gpus, request.gpu_resource)


def _request_gpus(container: Manifest, count: int, resource: str | None) -> None:
    """In place of the template's own request. Kubernetes refuses one that differs from the limit."""
    theirs = list(_gpu_requests(container, resource))
    resources = _part(container, "resources", {})
    for name in theirs:
        for kind in ("requests", "limits"):
            (resources.get(kind) or {}).pop(name, None)
    if count:
        _part(resources, "limits", {})[resource or next(iter(theirs), _DEFAULT_GPU)] = count


def _part(parent: Manifest, key: str, default: Any) -> Any:
    """What the template has at `key`, or else the default, which is put there."""
    found = parent[key] = parent.get(key) or default
    if isinstance(default, list) and not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
        raise UsageError(f"in the pod template, `{key}` must be a list of mappings")
    if isinstance(default, dict) and not isinstance(found, dict):
        raise UsageError(f"in the pod template, `{key}` must be a mapping")
    return found


def as_yaml(*manifests: Manifest) -> str:
    return yaml.safe_dump_all(manifests, sort_keys=False, width=1000)


def submit(service: Manifest, job: Manifest) -> None:
    """The Job is created and not applied, which would do nothing to a finished one of the same name."""
    _send("apply", service)
    _send("create", job)


def _send(verb: str, manifest: Manifest) -> None:
    command = ["kubectl", verb, "--filename=-"]
    text = as_yaml(manifest)
    try:
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=_TIMEOUT, check=False)
    except FileNotFoundError:
        raise UsageError("kubectl is not on PATH; install it, or take the manifests from --dry-run") from None
    except subprocess.TimeoutExpired:
        raise GoodputError(f"kubectl {verb} did not finish in {_TIMEOUT:.0f} s") from None
    if "(AlreadyExists)" in done.stderr:
        name = manifest["metadata"]["name"]
        raise UsageError(f"there is a Job named {name} already; give another --job-name, or: kubectl delete job {name}")
    if done.returncode:
        raise GoodputError(f"kubectl {verb} failed: {done.stderr.strip()}")
