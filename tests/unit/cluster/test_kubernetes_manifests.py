import shlex

import pytest
import yaml

from goodput.cli.main import main
from goodput.config import command_line
from goodput.harness.control.retries import relaunches
from goodput.scheduler import pods
from goodput.scheduler.kubernetes import node_name

POD = """\
apiVersion: v1
kind: Pod
metadata: {name: mine, labels: {team: a}}
spec:
  terminationGracePeriodSeconds: 900

  containers:
    - {name: proxy, image: proxy}
    - {name: goodput, image: theirs, resources: {limits: {memory: 1Gi}}, env: null}
"""


@pytest.fixture
def submit(capsys):
    def run(*words, code=0):
        assert main(["submit", "--scheduler=Kubernetes", "--dry-run", "--run-dir=s3://b/r", *map(str, words)]) == code
        return capsys.readouterr().err if code else list(yaml.safe_load_all(capsys.readouterr().out))

    return run


def test_the_job_has_its_spares_gpus_memory_and_the_users_words_as_text(submit):
    flags = "--image=i --nodes=2:4 --spares=1 --gpus-per-node=8 --shm-size=1G --keep=5 --rdzv-conf=join_timeout=9"
    service, job = submit(*flags.split(), "2_Train.py", "--note", "$(POD_IP) $$")
    assert (service["metadata"]["name"], service["spec"]["clusterIP"], job["spec"]["parallelism"]) == (
        "train",
        "None",
        5,
    )
    spec = job["spec"]["template"]["spec"]
    (container,) = spec["containers"]
    assert container["command"][7:] == [
        "--rdzv-conf=is_host=1,relaunch=1,seat=$(JOB_COMPLETION_INDEX),join_timeout=9",
        *["--nnodes=2:4", "--on-sigterm=leave", "--metrics-port=9464", "--nproc-per-node=8", "--run-dir=s3://b/r"],
        *["--keep=5", "2_Train.py", "--note", "$$(POD_IP) $$$$"],
    ]
    assert container["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert spec["volumes"][0]["emptyDir"] == {"medium": "Memory", "sizeLimit": str(1 << 30)}


@pytest.mark.parametrize("saved", [POD.encode(), POD.replace("\n", "\r\n").encode("utf-8-sig"), POD.encode("utf-16")])
def test_the_users_pod_is_kept_however_it_was_saved(submit, tmp_path, saved):
    (tmp_path / "pod.yaml").write_bytes(saved)
    pod = submit("--pod-template", tmp_path / "pod.yaml", "--gpus-per-node=1", "t.py")[1]["spec"]["template"]
    proxy, ours = pod["spec"]["containers"]
    assert (proxy, ours["image"]) == ({"name": "proxy", "image": "proxy"}, "theirs")
    assert ours["resources"]["limits"] == {"memory": "1Gi", "nvidia.com/gpu": 1}
    assert (pod["spec"]["terminationGracePeriodSeconds"], pod["metadata"]["labels"]["team"]) == (900, "a")


@pytest.mark.parametrize(
    ("flags", "pod", "problem"),
    [
        ("", None, "give an --image"),
        ("--image=i --partition=gpu", None, "--partition is no flag"),
        ("--image=i --job-name=A_b", None, "lower-case letters"),
        ("--image=i --run-dir=runs/one", None, "a pod's files go with it"),
        ("--image=i --master-addr=x", None, "is set for each pod"),
        ("--image=i --scheduler=slurm", None, "--image is for --scheduler kubernetes"),
        ("", "spec: {containers: [{image: i, resources: {limits: {nvidia.com/gpu: 0.5}}}]}", "a whole number"),
        ("", "spec: {containers: [{image: i, resources: {limits: [1]}}]}", "`limits` must be a mapping"),
        ("--queue=q --scheduler=slurm", None, "--queue is for --scheduler kubernetes"),
        ("", "kind: Deployment\nspec: {}", "expected a Pod"),
        ("", "spec: {containers: {image: i}}", "`containers` must be a list"),
        ("", "spec: {containers: [{image: i, command: [x]}]}", "a command"),
        ("", "spec: {}\nvolumes: []", "under `spec`"),
    ],
)
def test_a_mistake_is_named(submit, tmp_path, flags, pod, problem):
    (tmp_path / "pod.yaml").write_text(pod or "")
    assert problem in submit(*flags.split(), *[f"--pod-template={tmp_path}/pod.yaml"] * bool(pod), "t.py", code=2)


def test_a_node_is_named_after_its_pod_and_its_machine():
    assert node_name({"KUBERNETES_SERVICE_HOST": "h", "HOSTNAME": "job-0", "NODE_NAME": "gpu7"}) == "job-0@gpu7"
    assert node_name({"HOSTNAME": "job-0", "NODE_NAME": "gpu7"}) is None


def test_no_default_overrides_the_config_file(submit, tmp_path):
    (config := tmp_path / "job.yaml").write_text("nnodes: 3\non_sigterm: stop\nnproc_per_node: 2\n")
    _, job = submit("--image=i", "--gpus-per-node=8", f"--config={config}", "train.py")
    command = job["spec"]["template"]["spec"]["containers"][0]["command"]
    assert {"--nnodes=3", "--on-sigterm=stop", "--nproc-per-node=2"} <= set(command)


def container_of(job):
    return job["spec"]["template"]["spec"]["containers"][0]


@pytest.fixture
def with_container(submit, tmp_path):
    def run(text, *flags):
        (tmp_path / "pod.yaml").write_text(f"spec: {{containers: [{{image: i, {text}}}]}}")
        return container_of(submit(f"--pod-template={tmp_path}/pod.yaml", *flags, "t.py")[1])

    return run


@pytest.mark.parametrize(
    ("text", "flags", "workers", "limits"),
    [
        ("resources: {limits: {nvidia.com/gpu: 8}}", "", ["8"], {"nvidia.com/gpu": 8}),
        ("resources: {limits: {amd.com/gpu: '4'}, requests: {amd.com/gpu: 4}}", "", ["4"], {"amd.com/gpu": "4"}),
        ("resources: {limits: {a.io/tpu: 2}}", "--gpu-resource=a.io/tpu", ["2"], {"a.io/tpu": 2}),
        ("resources: {limits: {nvidia.com/gpumem: 9000}}", "", [], {"nvidia.com/gpumem": 9000}),
        ("resources: {limits: {nvidia.com/gpu: 8}}", "--nproc-per-node=1", ["1"], {"nvidia.com/gpu": 8}),
        ("resources: {limits: {amd.com/gpu: 8}}", "--gpus-per-node=2", ["2"], {"amd.com/gpu": 2}),
        ("resources: {limits: {amd.com/gpu: 8}}", "--gpus-per-node=0", [], {}),
        ("env: [{name: PET_NPROC_PER_NODE, value: '2'}]", "--gpus-per-node=8", [], {"nvidia.com/gpu": 8}),
        ("resources: {limits: {nvidia.com/gpu: 8}}", "--ray", [], {"nvidia.com/gpu": 8}),
        ("resources: {limits: {nvidia.com/gpu: 8}}", "--ray=no", ["8"], {"nvidia.com/gpu": 8}),
    ],
)
def test_each_gpu_gets_a_worker_unless_the_number_is_anothers_to_choose(with_container, text, flags, workers, limits):
    container = with_container(text, *flags.split())
    assert [word.partition("=")[2] for word in container["command"] if word.startswith("--nproc-per-node")] == workers
    assert container["resources"]["limits"] == limits


def test_a_flag_replaces_the_templates_request_for_gpus_which_must_equal_the_limit(with_container):
    container = with_container("resources: {requests: {nvidia.com/gpu: 8, cpu: 4}}", "--gpus-per-node=2")
    assert container["resources"] == {"requests": {"cpu": 4}, "limits": {"nvidia.com/gpu": 2}}


def test_devices_that_cannot_be_counted_are_pointed_out(tmp_path, capsys):
    (tmp_path / "pod.yaml").write_text("spec: {containers: [{image: i, resources: {claims: [{name: gpus}]}}]}")
    flags = ["--scheduler=kubernetes", "--dry-run", "--run-dir=s3://b/r", f"--pod-template={tmp_path}/pod.yaml"]
    assert main(["submit", *flags, "t.py"]) == 0
    assert "add --nproc-per-node gpu" in capsys.readouterr().err


def test_ray_gets_its_flags_one_driver_and_the_gpus_under_both_schedulers(submit, tmp_path, capsys):
    (driver := tmp_path / "driver.py").touch()
    flags = ["--nodes=2", "--gpus-per-node=8", "--ray", """--ray-start=--num-cpus 4 --resources='{"a": 1}'""", driver]
    container = container_of(submit("--image=i", *flags)[1])
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}
    assert main(["submit", "--dry-run", *map(str, flags)]) == 0
    script = capsys.readouterr().out
    assert "#SBATCH --gpus-per-node=8\n" in script and "#SBATCH --ray" not in script
    (line,) = [line for line in script.splitlines() if " goodput run " in line]
    for command in (container["command"], shlex.split(line)[:-1]):
        assert command[-3:] == list(map(str, flags[2:])) and not any("nproc" in word for word in command)


def test_the_agents_accept_what_their_pod_gives_them(submit, tmp_path):
    (script := tmp_path / "t.py").touch()
    words = container_of(submit("--image=i", "--nodes=2", script)[1])["command"][4:]
    job = command_line.parse([word.replace("$(JOB_COMPLETION_INDEX)", "17") for word in words])
    assert relaunches(job) and job.preferred_group_rank == 17


def test_a_queue_and_other_labels_go_on_the_job_itself(submit, tmp_path):
    _, job = submit("--image=i", "--queue=team", "--job-label=a.io/b=c", "--job-label", "d=", "t.py")
    wanted = {"app.kubernetes.io/name": "goodput", "a.io/b": "c", "d": "", "kueue.x-k8s.io/queue-name": "team"}
    assert (job["metadata"]["labels"], job["spec"]["suspend"]) == (wanted, True)
    (tmp_path / "pod.yaml").write_text("metadata: {labels: {kueue.x-k8s.io/queue-name: theirs}}\nspec: {}")
    _, job = submit("--image=i", f"--pod-template={tmp_path}/pod.yaml", "t.py")
    assert (job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], job["spec"]["suspend"]) == ("theirs", True)
    assert job["spec"]["template"]["metadata"]["labels"] == {"app.kubernetes.io/name": "goodput"}
    assert "suspend" not in submit("--image=i", "t.py")[1]["spec"]


@pytest.mark.parametrize("flag", ["--queue=a b", "--job-label=a", "--job-label=a/b/c=d", "--domain-label=$(X)"])
def test_a_label_that_kubernetes_would_refuse_is_named(submit, capsys, flag):
    with pytest.raises(SystemExit):
        submit("--image=i", flag, "t.py")
    assert f"{flag.partition('=')[0]}: expected" in capsys.readouterr().err


@pytest.mark.parametrize("nodes", [1, 8, 5000])
def test_no_loss_of_a_pod_is_ignored_and_an_index_is_left_for_each(submit, nodes):
    spec = submit("--image=i", f"--nodes={nodes}", "t.py")[1]["spec"]
    assert [rule["action"] for rule in spec["podFailurePolicy"]["rules"]] == ["Count", "FailJob"]
    assert spec["backoffLimitPerIndex"] == 1 and nodes + spec["maxFailedIndexes"] == spec["completions"] <= 100_000


def test_the_domain_is_the_named_label_or_the_nearest_known_one():
    labels = {"topology.k8s.aws/network-node-layer-3": "far", "topology.k8s.aws/network-node-layer-4": "near", "a": "b"}
    assert [pods.domain_in(labels, wanted) for wanted in (None, "a", "absent")] == ["near", "b", None]
    assert pods.domain_in({"topology.kubernetes.io/zone": "z", "nvidia.com/gpu.clique": ""}, None) is None
    assert pods.node_domain({"NODE_NAME": "gpu7"}) is None


def test_only_pods_come_with_a_command_that_replaces_them():
    environ = {"KUBERNETES_SERVICE_HOST": "h", "POD_NAMESPACE": "ml"}
    (line,) = pods.how_to_replace(["job-0-x@gpu7"], environ, are_lost=False)
    assert line.endswith(": kubectl cordon gpu7; kubectl --namespace ml delete pod job-0-x")
    assert pods.how_to_replace(["n1"], environ, are_lost=True) == pods.how_to_replace(["a@b"], {}, are_lost=True) == []
