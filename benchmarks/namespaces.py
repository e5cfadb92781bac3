"""Machines on one host: network namespaces on a private bridge, each with its own name and /dev/shm. Needs root."""

import os
import subprocess
import uuid
from pathlib import Path

ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "eth0", "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
_BOOT = 'mount -t tmpfs tmpfs /dev/shm && mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
_CUT = """
table inet cut {
    chain inward { type filter hook input priority 0; iifname eth0 drop; }
    chain outward { type filter hook output priority 0; oifname eth0 drop; }
}
"""


class Network:
    """Machine `nK` is 10.0.0.K. No namespace has a route to anywhere else."""

    def __init__(self, folder: Path) -> None:
        self._prefix, self._hosts = f"goodput-{uuid.uuid4().hex[:8]}", folder / "hosts"
        self._made: list[str] = []
        self._hosts.write_text("127.0.0.1 localhost\n" + "".join(f"10.0.0.{k} n{k}\n" for k in range(1, 10)))
        self._add("switch")
        self._on("switch", "ip link add bridge0 up type bridge")

    def boot(self, name: str) -> list[str]:
        """The words that run a command on that machine, with an empty memory. Give it `ENVIRONMENT`."""
        if name not in self._made:
            self._add(name)
            self._on("switch", f"ip link add {name} up master bridge0 type veth peer eth0 netns {self._prefix}-{name}")
            for step in (f"addr add {_address(name)}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self._on(name, f"ip {step}")
        return [*self._inside(name), "unshare", "--mount", "--uts", "sh", "-c", _BOOT, str(self._hosts), name]

    def cut_off(self, name: str) -> None:
        self._on(name, "nft -f -", _CUT)

    def drop(self, name: str, peer: str | None = None, *, over_bytes: int = 0, percent: int = 100) -> None:
        """Lose packets between two machines, or else on the first one's own link. No sender is told."""
        for receiver, sender in [(name, peer), (peer, name)] if peer else [(name, None), *self._hearing(name)]:
            rule = f"iifname eth0 meta length > {over_bytes} numgen random mod 100 <= {percent - 1}"
            rule += f" ip saddr {_address(sender)}" if sender else ""
            chain = f"chain inward {{ type filter hook input priority 0; {rule} drop; }}"
            self._on(receiver, "nft -f -", f"table inet lossy {{ {chain}; }}")

    def slow_down(self, name: str, peer: str | None = None, *, megabits: int) -> None:
        """Limit what a machine sends to another, or else to all."""
        self._on(name, "tc qdisc add dev eth0 root handle 1: htb")
        self._on(name, f"tc class add dev eth0 parent 1: classid 1:1 htb rate {megabits}mbit quantum 1514")
        to = _address(peer) if peer else "0.0.0.0/0"
        self._on(name, f"tc filter add dev eth0 parent 1: protocol ip u32 match ip dst {to} flowid 1:1")

    def heal(self, name: str) -> None:
        self._on(name, "nft flush ruleset")
        self._on(name, "tc qdisc replace dev eth0 root noqueue")

    def close(self) -> None:
        for name in self._made:
            _run(["ip", "netns", "delete", f"{self._prefix}-{name}"])

    def _add(self, name: str) -> None:
        _run(["ip", "netns", "add", f"{self._prefix}-{name}"])
        self._made.append(name)

    def _hearing(self, name: str) -> list[tuple[str, str | None]]:
        return [(other, name) for other in self._made if other not in ("switch", name)]

    def _inside(self, name: str) -> list[str]:
        return ["ip", "netns", "exec", f"{self._prefix}-{name}"]

    def _on(self, name: str, command: str, stdin: str = "") -> None:
        _run([*self._inside(name), *command.split()], stdin)


def _address(name: str) -> str:
    return f"10.0.0.{name[1:]}"


def _run(words: list[str], stdin: str = "") -> None:
    subprocess.run(words, input=stdin, text=True, check=True, env=os.environ | ENVIRONMENT)
