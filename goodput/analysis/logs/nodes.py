"""The nodes that a message names: the one that it is from or about, and the peer at a connection's other end. Pure."""

import re

MARKERS = ("Bootstrap", "OOB ")

_NAME = r"[A-Za-z0-9][\w.-]*(?<!\.)"
_NODE = re.compile(
    rf"Node failure on ([\w.,\[\]-]*[\w\]])|srun: error: ({_NAME}): task|STEPD TERMINATED ON ({_NAME})"
    rf"|slurmstepd-({_NAME}): error: Detected"
    rf"|(?<![\w.:-])((?=[\d.-]*[A-Za-z]){_NAME})(?: kernel: |:\d+:\d+ \[\d+\] )"  # syslog, NCCL
    rf"|^(?:\[\d+\.\d+\] )?\[({_NAME}) *:\d+(?: *:\d+)*\] "  # Open MPI, UCX
    rf"|Remote daemon *: \S+ on node ({_NAME})|\[({_NAME})\] - Abort\("  # Open MPI, Cray's MPICH
    rf"|Rank \d+, node ({_NAME})|, node: ({_NAME})"  # Megatron
    r"|(?:\b(?i:ip)[:=] ?|IP address: |\baddress: )(\d+(?:\.\d+){3})"  # Ray
)
_PEER = re.compile(
    r"(?:\bpeer|\b[Cc]onnect to) ([\w.:-]+)(?:%\w+)?<\d+>"  # NCCL
    r"|(?:closed by peer|Read error) \[([\w.:]+)\]:\d"  # gloo
)
_OWN_ADDRESS = re.compile(r"NCCL INFO (?:Bootstrap ?: Using|.*; OOB) (?:\[\d+\])?[\w.-]+:([\w.:]+)(?:%\w+)?<")
_LOOPBACK = re.compile(r"127\.|::1$|localhost")
_LISTED = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]")
_MAX_LISTED = 4096
_HEAD = 1000


def stated_node(text: str) -> str | None:
    """The node that a message says it is from or about. Slurm's may be a list, for `expand`."""
    match = _NODE.search(text, 0, _HEAD)
    return match[match.lastindex or 0] if match else None


def stated_peer(text: str) -> str | None:
    """The name or address of the other node in an error of a connection."""
    match = _PEER.search(text, 0, _HEAD)
    peer = match[match.lastindex or 0] if match else None
    return None if peer is None or _LOOPBACK.match(peer) else peer


def stated_address(text: str) -> tuple[str, str] | None:
    """An address and its node, from the line in which NCCL says which interface it uses."""
    match = _OWN_ADDRESS.search(text, 0, _HEAD)
    return (match[1], node) if match and (node := stated_node(text)) else None


def expand(listed: str) -> list[str]:
    """The names in a list of Slurm's, such as `n[08-10,12],m1`."""
    pending = _LISTED.findall(listed)
    names: list[str] = []
    while pending and len(names) + len(pending) < _MAX_LISTED:
        name = pending.pop()
        if not (ranges := _RANGES.search(name)):
            names.append(name)
            continue
        for part in ranges[1].split(","):
            first, _, last = part.partition("-")
            numbers = range(int(first), int(last or first) + 1)[:_MAX_LISTED]
            pending += [f"{name[: ranges.start()]}{number:0{len(first)}}{name[ranges.end() :]}" for number in numbers]
    return [listed] if pending or not names else sorted(names)
