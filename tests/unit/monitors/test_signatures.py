import re
import signal

import pytest

from goodput.errors import UsageError
from goodput.monitors.signatures import Signatures, signal_finding

BUILT_IN = Signatures.load()
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
WATCHDOG = "Process group watchdog thread terminated with exception: "
ABORTING = "Aborting process on rank 3 due to "  # torch 2.16
XID = "[ 12.000001] NVRM: Xid (PCI:0000:01:00): "
COMPLETION = "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4242> with "
SLURM = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 "


def load(tmp_path, content):
    path = tmp_path / "mine.yaml"
    path.write_bytes(content.encode())
    return Signatures.load(path)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (OOM, "cuda_oom root retry_once"),
        (f"3: (Worker pid=9) [rank3]: {OOM.upper()}", "cuda_oom root retry_once"),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "corrupt_size symptom retry"),
        ("ncclUnhandledCudaError: failed.\nLast error:\nCuda failure 2 'out of memory'", "cuda_oom root retry_once"),
        (WATCHDOG + "CUDA error: uncorrectable ECC error encountered", "gpu_ecc root replace_node"),
        (WATCHDOG + "Watchdog caught collective operation timeout", "collective_timeout symptom retry"),
        (ABORTING + "timeout - timeout watchdog detected operation timeout", "collective_timeout symptom retry"),
        (ABORTING + "error - timeout watchdog detected operation error", "nccl_aborted symptom retry"),
        (WATCHDOG + "something new", "nccl_aborted symptom retry"),
        ("CUDA error: device-side assert triggered", "device_assert root stop"),
        (PEER, "peer_closed symptom retry"),
        ("Read error [127.0.0.1]:9: Connection reset by peer", "peer_closed symptom retry"),
        ("DistStoreError: Timed out after 3 seconds waiting for clients. 1/2", "store_timeout symptom retry"),
        ("DistNetworkError: Failed to recv, got 0 bytes.", "store_lost symptom retry"),
        ("DataLoader worker (pid 5) is killed by signal: Killed.", "host_oom root retry_once"),
        ("DataLoader worker (pid 5) is killed by signal: Bus error.", "shm_full root retry_once"),
        ("DataLoader worker (pid(s) 5) exited unexpectedly", "dataloader_died root retry_once"),
        ("[enforce fail at inline_container.cc:603] . unexpected pos 64 vs 0", "disk_full root stop"),
        (COMPLETION + "status=IBV_WC_RETRY_EXC_ERR(12) opcode=0", "link_error ambiguous retry"),
        (COMPLETION + "error 4, opcode 0, len 0, vendor err 81", "link_misconfigured root stop"),
        (XID + "79, pid='<unknown>', name=<unknown>", "gpu_lost root replace_node"),
        ("NVRM: Xid (0000:01:00 GPU-I:05): 13, Graphics Exception", "illegal_memory_access root retry_once"),
        (XID + "145, RLW_SRC_TRACK Fatal XC0", "nvlink root replace_node"),
        (XID + "154, changed from 0x0 (None) to 0x4 (Drain and Reset)", "gpu_needs_reset root replace_node"),
        (XID + "45, pid=1, Ch 00000010 caused by previous Xid 79", "gpu_lost root replace_node"),
        (XID + "45, pid=1, Ch 00000010 caused by previous Xid 145", "nvlink ambiguous retry"),
        (XID + "45, pid=1, Ch 00000010 caused by previous Xid 799", "unknown_xid ambiguous retry"),
        (XID + "799, new", "unknown_xid ambiguous retry"),
        (SLURM + "DUE TO TIME LIMIT ***", "time_limit root requeue"),
        (SLURM + "***", "cancelled ambiguous requeue"),
        (SLURM + "DUE TO TASK FAILURE ***", "worker_failed symptom retry"),
        ("srun: error: n2: task 3: Out Of Memory", "host_oom root retry_once"),
        ("HIP out of memory. Tried to allocate 2.00 GiB", "cuda_oom root retry_once"),
        ("HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang", "gpu_hang root retry"),
        ("Memory access fault by GPU node-2 on address (nil)", "illegal_memory_access root retry_once"),
        ("amdgpu 0000:01:00.0: amdgpu: ASIC reset failed with error, -121", "gpu_lost root replace_node"),
        ("Cuda failure 802 'system not yet initialized'", "gpu_not_ready root replace_node"),
        ("DistBackendError: in abort: CUDA error: invalid device ordinal", "cuda_error root stop"),
        (WATCHDOG + "CUDA error: misaligned address", "cuda_error root retry_once"),
        ("CUDA error: Invalid access of peer GPU memory over nvlink", "peer_gpu_access ambiguous retry"),
        ("NCCL WARN NET/IB : mlx5_0:1 Got async event : port error", "link_error root retry"),
        ("NCCL WARN NET/OFI Request 0x1 completed with error. RC: 5.", "link_error ambiguous retry"),
        ("NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory", "network_setup ambiguous retry"),
        ("Exception: Current loss scale already at minimum - cannot decrease", "non_finite root retry_once"),
    ],
)
def test_known_messages(line, expected):
    finding = BUILT_IN.classify(f"step 1\n{line}\nstep 2\n")
    assert f"{finding.cause} {finding.causality} {finding.remedy}" == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.",
        "This is most likely caused by a GIL deadlock or other reasons such as network errors",
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        "DataLoader worker (pid 5) is killed by signal: Terminated.",
        COMPLETION + "error 5, opcode 0, len 0, vendor err 249",
        XID + "45, pid=1, Ch 00000010",
        XID + "45, pid=1, Ch 00000010 caused by previous Xid 43",
        XID + "145, RLW_SRC_TRACK Nonfatal XC0",
        XID + "154, changed from 0x1 (GPU Reset Required) to 0x0 (None)",
        "NCCL WARN NET/IB : Got async event : GID table change",
        "NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
        "amdgpu: ring gfx_0.0.0 timeout, but soft recovered",
        "amdgpu: 0 uncorrectable hardware errors detected in umc block",
        "the logging system not yet initialized",
        "\udcff\x00 İstanbul",
    ],
)
def test_text_that_names_no_cause(text):
    assert BUILT_IN.classify(text) is None


@pytest.mark.parametrize("order", [1, -1])
def test_causes_beat_ambiguous_ones_which_beat_symptoms(order):
    lines = [PEER, "ncclSystemError: System call failed", OOM]
    causes = [BUILT_IN.classify("\n".join(lines[:count][::order])).cause for count in (1, 2, 3)]
    assert causes == ["peer_closed", "nccl_system_error", "cuda_oom"]


def test_a_long_line_is_cut_around_the_message():
    assert BUILT_IN.classify(f"10%|#\r20%|##\r{OOM}").line == OOM
    line = BUILT_IN.classify("x" * 9000 + OOM + "y" * 9000).line
    assert OOM in line
    assert len(line) < 400


def test_signals():
    assert (signal_finding(signal.SIGKILL).cause, signal_finding(9).causality) == ("killed", "ambiguous")
    assert (signal_finding(signal.SIGSEGV).cause, signal_finding(11).line) == ("segfault", "killed by SIGSEGV")
    assert signal_finding(40).line == "killed by signal 40"


def test_the_users_table_extends_overrides_and_wins(tmp_path):
    signatures = load(
        tmp_path,
        "\ufeff- Cause: Bad Shard\r\n  REGEX: 'shard \\d+ is bad'\r\n  Remedy: Replace-Node\r\n"
        "- {cause: cuda_oom, remedy: stop}\r\n"
        "- {cause: noise, role: ignore, text: Stale file handle}\r\n",
    )
    finding = signatures.classify(f"{OOM}\nShard 12 is bad")
    assert (finding.cause, finding.remedy) == ("bad_shard", "replace_node")
    assert signatures.classify(OOM).remedy == "stop"
    assert signatures.classify("[Errno 116] Stale file handle") is None
    assert signatures.classify(PEER).cause == "peer_closed"


def test_a_table_pasted_from_a_web_page(tmp_path):
    signatures = load(tmp_path, "- {cause: bad_shard, text: checksum\xa0failed, kind: \uff27\uff30\uff35\xa0fault}")
    assert signatures.classify("checksum failed").kind == "gpu_fault"
    assert signatures.classify("checksum\xa0failed").cause == "bad_shard"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- cause: a\n  text: b\n  remdy: stop", ":3: unknown key 'remdy'; did you mean remedy?"),
        ("- {cause: a, text: b, remedy: reqeue}", "did you mean requeue?"),
        ("- {cause: a, text: b, kind: zzz}", "use one of crash, hang"),
        ("- {cause: cuda_om, remedy: stop}", "did you mean cuda_oom?"),
        ("- {cause: a, regex: '('}", ":1: bad regex"),
        ("- {cause: a, regex: 'x|'}", "matches an empty line"),
        ("- {cause: a, text: ''}", "text needs a value"),
        ("- {cause: a, xid: high}", "xid must be a number"),
        ("- cause: a\n  text: b\n  cause: c", ":3: cause is given twice"),
        ("- text: b", "needs a cause"),
        ("cause: a", "expected a list of signatures"),
        ("- cause: a\n  text: Error: b", ":2: not valid YAML"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "too large", id="large"),
    ],
)
def test_mistakes_name_their_place(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"mine\.yaml.*{re.escape(message)}"):
        load(tmp_path, content)


def test_a_missing_table(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        Signatures.load(tmp_path / "none.yaml")
