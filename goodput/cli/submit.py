"""`goodput submit`."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from goodput.cli.arguments import argument_type, path_argument
from goodput.config import settings, yaml_file
from goodput.config.flags import format_flags, leading_flags, takes_a_value
from goodput.config.roles import read_roles
from goodput.errors import UsageError
from goodput.scheduler import kubernetes
from goodput.scheduler.kubernetes import JobRequest, Manifest
from goodput.scheduler.slurm import client as slurm
from goodput.scheduler.slurm import environment as slurm_env
from goodput.scheduler.slurm import exclude, sbatch
from goodput.utils.console import warn
from goodput.utils.values import RawValue, int_in_range, is_url, parse_size, positive_duration, switch

FLAGS = (
    "image",
    "namespace",
    "pod-template",
    "gpu-resource",
    "shm-size",
    "grace-period",
    "queue",
    "job-label",
    "domain-label",
)
"""Those that sbatch does not have."""
_SET_FOR_EACH_POD = {"local-addr", "master-addr", "master-port", "rdzv-backend", "rdzv-endpoint"}

_OTHER_FLAGS = """\
Flags of `goodput run` and of torchrun go to the agents. Under Slurm, every other flag goes to sbatch, as in
--partition gpu --account lab --time 4:00:00 --gpus-per-node 8. Flags of one letter are sbatch's, except -m.
--container-* flags go to srun."""
_NO_SCRIPT = "no script was given; the usage is: goodput submit [flags] SCRIPT [args]"
# By name, whether each takes a value.
_OWN = dict.fromkeys(["nodes", "nnodes", "spares", "exclude-file", "python", "scheduler", *FLAGS], True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("with --scheduler kubernetes").add_argument
    add("--image", help="a container image that has goodput and your script (default: the pod template's)")
    add("--job-name", metavar="NAME", help="the name of the Job and its Service (default: the script's name)")
    add("--namespace", metavar="NAME", help="the Kubernetes namespace (default: kubectl's)")
    add(
        "--pod-template", metavar="FILE", type=path_argument, help="a Pod in YAML, with your volumes, secrets and so on"
    )
    add(
        "--queue", metavar="NAME", type=argument_type(kubernetes.label_value), help="a LocalQueue of Kueue's to wait in"
    )
    add(
        "--job-label",
        metavar="KEY=VALUE",
        type=argument_type(kubernetes.label),
        action="append",
        default=[],
        help="a label for the Job itself; repeatable",
    )
    add(
        "--domain-label",
        metavar="KEY",
        type=argument_type(kubernetes.label_key),
        help="the label of a node that names its domain (default: a well-known one)",
    )
    add(
        "--gpus-per-node",
        metavar="N",
        type=argument_type(int_in_range(0)),
        help="GPUs, and so workers, in each pod (default: the pod template's)",
    )
    add(
        "--gpu-resource",
        metavar="NAME",
        help="the resource name of a GPU (default: the pod template's, or nvidia.com/gpu)",
    )
    add(
        "--shm-size",
        metavar="SIZE",
        type=argument_type(parse_size),
        help="the size of /dev/shm (default: the pod's memory)",
    )
    add(
        "--grace-period",
        metavar="DURATION",
        type=argument_type(positive_duration),
        help="time between SIGTERM and SIGKILL, in which a checkpoint must fit (default: 5m)",
    )


def submit(
    args: argparse.Namespace,
    pods: int,
    run: Mapping[str, str | None],
    configured: Mapping[str, str],
    script: Sequence[str],
) -> None:
    """`run` has the flags for the agents, and `configured` what their config file sets."""
    if taken := sorted(run.keys() & _SET_FOR_EACH_POD):
        raise UsageError(f"--{taken[0]} is set for each pod; leave it out")
    if not (run_dir := run.get("run-dir") or configured.get("run-dir")) or not (is_url(run_dir) or args.pod_template):
        raise UsageError(
            "a pod's files go with it; give a --run-dir in a bucket, or on a volume that your --pod-template mounts"
        )
    defaults = {"on-sigterm": "leave", "metrics-port": str(kubernetes.METRICS_PORT)}
    template = _read_template(args.pod_template) if args.pod_template else {}
    if workers := _default_workers(args, template, {**configured, **run}):
        defaults["nproc-per-node"] = str(workers)
    defaults = {key: configured.get(key, value) for key, value in defaults.items()}
    flags = {key: run[key] for key in run.keys() & {"rdzv-conf"}} | {"nnodes": args.nnodes} | defaults | dict(run)
    request = JobRequest(
        name=args.job_name or kubernetes.default_name(Path(script[0] if script else run["config"] or "").stem),
        pods=pods,
        python=args.python or "python",
        arguments=[*format_flags(flags.items()), *script],
        metrics_port=int(flags["metrics-port"] or 0) or kubernetes.METRICS_PORT,
        namespace=args.namespace,
        image=args.image,
        gpus=args.gpus_per_node,
        gpu_resource=args.gpu_resource,
        shm_size=args.shm_size,
        grace_period=args.grace_period,
        labels=dict(args.job_label) | ({kubernetes.QUEUE_LABEL: args.queue} if args.queue else {}),
        domain_label=args.domain_label,
    )
    service = kubernetes.service(request)
    job = kubernetes.job(request, template)
    if args.dry_run:
        print(kubernetes.as_yaml(service, job), end="")
    else:
        kubernetes.submit(service, job)
        queue = job["metadata"]["labels"].get(kubernetes.QUEUE_LABEL)
        where = f" in the queue {queue}" if queue else ""
        print(f"Created the Job {request.name}{where}; follow it with: goodput status {shlex.quote(run_dir)} --watch")


def _default_workers(args: argparse.Namespace, template: Manifest, given: Mapping[str, str | None]) -> int:
    """One for each GPU of a pod. 0 if there is none, or if the number is not ours to choose."""
    is_ray = "ray" in given and RawValue(given["ray"] or "yes", "--ray").parsed(switch)  # Ray hands out the GPUs
    if is_ray or kubernetes.sets_variable(template, "PET_NPROC_PER_NODE"):
        return 0
    if args.gpus_per_node is not None:
        return int(args.gpus_per_node)
    gpus = kubernetes.gpus_in(template, args.gpu_resource)
    if not gpus and "nproc-per-node" not in given and kubernetes.claims_devices(template):
        warn("the pod template claims devices, and each pod gets 1 worker; if they are GPUs, add --nproc-per-node gpu")
    return gpus


def _read_template(path: Path) -> Manifest:
    """From a Pod, a PodTemplate, or just the `metadata` and the `spec`."""
    try:
        root = yaml.MappingNode("tag:yaml.org,2002:map", yaml_file.read_mapping(path))
        found = yaml.constructor.SafeConstructor().construct_document(root)
    except yaml.YAMLError as error:
        raise UsageError(f"{path}: not valid YAML ({str(error).splitlines()[0]})") from error
    pod = found.get("template") if found.get("kind") == "PodTemplate" else found
    if found.get("kind") not in (None, "Pod", "PodTemplate") or not isinstance(pod, dict) or "spec" not in pod:
        raise UsageError(f"{path}: expected a Pod, with its `spec`")
    if unknown := sorted(map(str, pod.keys() - {"apiVersion", "kind", "metadata", "spec", "status"})):
        raise UsageError(f"{path}: a Pod has no `{unknown[0][:80]}`; does it belong under `spec`?")
    metadata = pod.get("metadata") or {}
    kept = {key: metadata[key] for key in ("labels", "annotations") if isinstance(metadata, dict) and key in metadata}
    return {"metadata": kept, "spec": pod["spec"]}


_OWN |= dict.fromkeys(["dry-run", "drain-bad-nodes", "help"], False)


@dataclass
class _Words:
    """The command line, sorted by who reads it."""

    own: list[str] = field(default_factory=list)
    run: dict[str, str | None] = field(default_factory=dict)
    sbatch: dict[str, str | None] = field(default_factory=dict)
    script: list[str] = field(default_factory=list)

    @property
    def has_container(self) -> bool:
        return any(map(sbatch.is_for_srun, self.sbatch))


def main(argv: list[str]) -> int:
    parser = _parser()
    if argv[:1] in (["-h"], ["--help"]):
        parser.parse_args(argv[:1])
    words = _sort(argv)
    configured = _configured(words)
    parser.set_defaults(nnodes=configured.get("nnodes", "1"))
    args = parser.parse_args(words.own)
    if not (size := re.fullmatch(r"(?:([1-9]\d*):)?([1-9]\d*)", args.nnodes)) or int(size[1] or 0) > int(size[2]):
        raise UsageError(f"--nodes is {args.nnodes!r}: expected N or MIN:MAX")
    if args.spares < 0:
        raise UsageError(f"--spares is {args.spares}: expected 0 or more")
    if args.scheduler == "kubernetes":
        args, unknown = parser.parse_known_args([*words.own, *format_flags(words.sbatch.items())])
        unknown += [flag for flag in words.own if flag.startswith(("--exclude-file", "--drain-bad-nodes"))]
        if unknown:
            raise UsageError(f"{unknown[0].partition('=')[0]} is no flag of goodput's or torchrun's for Kubernetes")
        if not (words.script or "config" in words.run):
            raise UsageError(_NO_SCRIPT)
        _check_run_flags(words.run)
        submit(args, int(size[2]) + args.spares, words.run, configured, words.script)
        return 0
    if stray := [flag for flag in words.own if flag[2:].partition("=")[0] in FLAGS]:
        raise UsageError(f"{stray[0].partition('=')[0]} is for --scheduler kubernetes")
    _check(words)
    if listed := [name for path in args.exclude_file for name in exclude.read(path)]:
        words.sbatch["exclude"] = exclude.merge(words.sbatch.get("exclude"), listed)

    flags = format_flags(words.run.items())
    text = sbatch.script(
        int(size[2]) + args.spares,
        {"job-name": Path(words.script[0] if words.script else words.run["config"] or "").stem} | words.sbatch,
        [
            args.python or ("python" if words.has_container else sys.executable),
            "-m",
            "goodput",
            "run",
            f"--nnodes={args.nnodes}",
            *flags,
            *words.script,
        ],
        {slurm_env.DRAIN_VARIABLE: "1"} if args.drain_bad_nodes else {},
    )
    if args.dry_run:
        sys.stdout.buffer.write(os.fsencode(text))
        return 0
    job = slurm.submit(text, format_flags(flag for flag in words.sbatch.items() if not sbatch.is_for_srun(flag[0])))
    run_dir = words.run.get("run-dir") or os.environ.get("GOODPUT_RUN_DIR") or configured.get("run-dir")
    run_dir = run_dir or f"goodput-runs/slurm-{job}"
    print(f"Submitted batch job {job}; follow it with: goodput status {run_dir} --watch")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goodput submit",
        usage="goodput submit [flags] SCRIPT [args]",
        description="Submit a job and its spares: as a batch script to Slurm, or as a Job to Kubernetes.",
        allow_abbrev=False,
        epilog=_OTHER_FLAGS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--scheduler",
        choices=["slurm", "kubernetes"],
        type=str.lower,
        default="slurm",
        help="where to submit the job (default: slurm)",
    )
    parser.add_argument(
        "--nnodes",
        "--nodes",
        "-N",
        metavar="N|MIN:MAX",
        help="nodes that train, without the spares (default: the config file's, or 1)",
    )
    parser.add_argument(
        "--spares", metavar="N", type=int, default=0, help="extra nodes that wait as hot spares (default: 0)"
    )
    parser.add_argument(
        "--exclude-file",
        metavar="FILE",
        type=path_argument,
        action="append",
        default=[],
        help="add the nodes in FILE to sbatch's --exclude; `goodput fleet` writes such a file; repeatable",
    )
    parser.add_argument(
        "--python", metavar="PATH", help="Python to run on the nodes (default: this one; in a container, `python`)"
    )
    parser.add_argument(
        "--drain-bad-nodes", action="store_true", help="have Slurm drain any node on which a hardware fault is found"
    )
    parser.add_argument("--dry-run", action="store_true", help="print what would be submitted, and submit nothing")
    add_flags(parser)
    return parser


def _sort(argv: list[str]) -> _Words:
    runs = takes_a_value()
    short = sbatch.SHORT | {"m": "module", "h": "help"}
    flags, script = leading_flags(argv, short, lambda name: (runs | _OWN).get(name, name not in sbatch.SWITCHES))
    words = _Words(own=format_flags(flag for flag in flags if flag[0] in _OWN), script=script)
    for name, value in flags:
        if name not in _OWN:
            (words.run if name in runs else words.sbatch)[name] = value
    return words


def _configured(words: _Words) -> dict[str, str]:
    """The values in the job's config files, by flag. A default of ours must not override them."""

    def values(name: str | None) -> dict[str, str]:
        path = Path(words.sbatch.get("chdir") or "", name or "")
        pairs = yaml_file.read_mapping(path) if path.is_file() else []  # it may be only in the job's image
        scalars = [(key, node) for key, node in pairs if isinstance(node.value, str) and not node.tag.endswith(":null")]
        return {yaml_file.name_of(key).replace("_", "-"): node.value.strip() for key, node in scalars}

    ours = values(words.run.get("config") or os.environ.get("GOODPUT_CONFIG"))
    machines = values(words.run.get("config-file") or ours.get("config-file")).get("num-machines")
    return ({"nnodes": machines} if machines else {}) | ours


def _check(words: _Words) -> None:
    """Find now what would otherwise be found after hours in the queue."""
    folder = Path(words.sbatch.get("chdir") or "")
    config = words.run.get("config")
    roles = read_roles(folder / config) if config else []
    if bool(roles) == bool(words.script):
        raise UsageError(f"{config} names the roles' scripts, so give no other script" if roles else _NO_SCRIPT)
    scripts = {f"{role.place}: ": role.script for role in roles}
    if not roles and not words.run.keys() & {"module", "no-python"}:
        scripts[""] = words.script[0]
    for place, script in scripts.items():
        if script and not words.has_container and not (folder / script).exists():
            raise UsageError(f"{place}cannot run {script}: there is no such file")
    if words.has_container and not ("run-dir" in words.run or config or os.environ.get("GOODPUT_RUN_DIR")):
        raise UsageError("files in a container are not shared; give a --run-dir on a shared file system that it mounts")
    _check_run_flags(words.run)


def _check_run_flags(run: dict[str, str | None]) -> None:
    if same := sorted(run.keys() & {"standalone", "node-rank", "node-name"}):
        raise UsageError(f"--{same[0]} would be the same on every node; leave it out")
    given = {name: "yes" if text is None else text for name, text in run.items()}
    settings.resolve({name.replace("-", "_"): RawValue(text, f"--{name}") for name, text in given.items()})
