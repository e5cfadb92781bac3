"""Nodes for tests: agents on loopback, or in network namespaces on a private bridge, each with its own /dev/shm."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import uuid

import psutil

from goodput.rundir import RunDir
from goodput.status import read_roster
from tests.support.jobs import GOODPUT, TRAINER, wait_until

# Five seconds of silence, so that a starved agent is not taken for a lost one.
PATIENT = "keep_alive_max_attempt=10"
_SBIN = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def states(lab):
    return {node.name: node.state for node in read_roster(RunDir(lab.run_dir)).nodes}


def until_states(lab, **wanted):
    wait_until(lambda: wanted.items() <= states(lab).items(), f"the nodes to be {wanted}")


def until_training(lab, attempt, steps=8):
    wait_until(lambda: len(lab.events("step", rank=0, attempt=attempt)) >= steps, f"steps in attempt {attempt}")


def signal_tree(agent, number):
    """Signal an agent and all that it started. They are frozen first, so that none sees another go."""
    root = psutil.Process(agent.pid)
    tree = [root, *root.children(recursive=True)]
    for each in (signal.SIGSTOP, number):
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(each)


class Machines:
    """Machine `nK` is 10.0.0.K. No namespace has a route to anywhere else."""

    def __init__(self, lab):
        self._lab, self._prefix = lab, f"goodput-{uuid.uuid4().hex[:8]}"
        self._made, self.agents = [], {}
        self._hosts = lab.script("127.0.0.1 localhost\n" + "".join(f"10.0.0.{k} n{k}\n" for k in range(1, 10)), "hosts")
        self._add("switch")
        self._on("switch", "ip link add bridge0 up type bridge")

    def start(self, name, *command, wrapper=(), env=None):
        if name not in self._made:
            self._add(name)
            self._on("switch", f"ip link add {name} up master bridge0 type veth peer eth0 netns {self._prefix}-{name}")
            for step in (f"addr add 10.0.0.{name[1:]}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self._on(name, f"ip {step}")
        boot = 'mount -t tmpfs tmpfs /dev/shm && mount --bind "$0" /etc/hosts && hostname "$1" && shift && exec "$@"'
        inside = ["ip", "netns", "exec", f"{self._prefix}-{name}", "unshare", "--mount", "--uts", "sh", "-c", boot]
        env = {"GLOO_SOCKET_IFNAME": "eth0", "PATH": _SBIN["PATH"]} | (env or {})
        self.agents[name] = self._lab.start(*inside, self._hosts, name, *wrapper, *command, env=env)
        return self.agents[name]

    def train(self, name, flags, script_flags, **how):
        ours = ["--rdzv-backend=c10d", "--rdzv-endpoint=n1:29400", f"--run-dir={self._lab.run_dir}", *flags.split()]
        return self.start(name, *GOODPUT, "run", *ours, TRAINER, f"--out={self._lab.out}", *script_flags.split(), **how)

    def other_clocks(self, seconds):
        """Arguments for `start` that set a machine's monotonic clock ahead, and its wall clock behind."""
        shim = f"import time\nnow = time.time\ntime.time = lambda: now() - {seconds}\n"
        folder = self._lab.script(shim, f"clock-{seconds}/sitecustomize.py").parent
        enter = "import ctypes, os, sys\nassert ctypes.CDLL(None).unshare(0x80) == 0\n"  # CLONE_NEWTIME
        enter += f"with open('/proc/self/timens_offsets', 'w') as f: f.write('monotonic {seconds} 0')\n"
        enter += "sys.exit(os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]))"
        return {"wrapper": [sys.executable, "-c", enter], "env": {"PYTHONPATH": str(folder)}}

    def cut_off(self, name):
        chains = (
            f"chain {hook}s {{ type filter hook {hook} priority 0; {way} eth0 drop; }}"
            for hook, way in (("input", "iifname"), ("output", "oifname"))
        )
        self._on(name, "nft -f -", "table inet cut {\n" + "\n".join(chains) + "\n}\n")

    def heal(self, name):
        self._on(name, "nft flush ruleset")

    def power_off(self, *names):
        """No connection is closed, and the memory goes with the last process."""
        for name in names:
            self.cut_off(name)
        for name in names:
            signal_tree(self.agents[name], signal.SIGKILL)

    def close(self):
        for name in self._made:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{name}"], check=True, env=_SBIN)

    def _add(self, name):
        subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True, env=_SBIN)
        self._made.append(name)

    def _on(self, name, command, stdin=""):
        words = ["ip", "netns", "exec", f"{self._prefix}-{name}", *command.split()]
        subprocess.run(words, input=stdin, text=True, check=True, env=_SBIN)
