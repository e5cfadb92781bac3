"""How long `goodput check --peers` takes to name a bad link among 8 nodes, and whether it blames a sound one.

Each node is a network namespace on this machine, so it needs root. A time runs from the start of the 8 commands, with
their imports of torch, until the report.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.namespaces import ENVIRONMENT, Network

NODES = [f"n{number}" for number in range(1, 9)]
TARGET_SECONDS = 30

_SINK = """
import socket
with socket.create_server(("", 9000)) as listener:
    connection = listener.accept()[0]
    while connection.recv(1 << 20):
        pass
"""
_FLOOD = """
import socket, sys, time
while (connection := socket.socket()).connect_ex((sys.argv[1], 9000)):
    time.sleep(0.1)
while True:
    connection.sendall(bytes(1 << 20))
"""


class Case(NamedTuple):
    """A fault, and the one finding that names it."""

    inject: Callable[[Network], None]
    finding: tuple[str, str, list[str]]


CASES = {
    "a link is cut": Case(lambda net: net.drop("n3", "n6"), ("link", "dead", ["n3", "n6"])),
    "a link drops large packets": Case(
        lambda net: net.drop("n2", "n7", over_bytes=1000), ("link", "lossy", ["n2", "n7"])
    ),
    "a link is slow": Case(lambda net: net.slow_down("n4", "n8", megabits=20), ("link", "slow", ["n4", "n8"])),
    "a node is cut off": Case(lambda net: net.cut_off("n5"), ("node", "dead", ["node rank 4"])),
    "a node drops large packets": Case(lambda net: net.drop("n5", over_bytes=1000), ("node", "lossy", ["n5"])),
    "a node drops a tenth of its packets": Case(
        lambda net: net.drop("n5", over_bytes=1000, percent=10), ("node", "lossy", ["n5"])
    ),
    "a node is slow": Case(lambda net: net.slow_down("n5", megabits=20), ("node", "slow", ["n5"])),
}


def check(network: Network, *flags: str) -> tuple[dict[str, Any], float]:
    """The report of `goodput check --peers` on all nodes, and the seconds until it came."""
    began = time.monotonic()
    with contextlib.ExitStack() as stack:
        commands = [
            ["-m", "goodput", "check", "--peers", "--format=json", f"--nnodes={len(NODES)}", f"--node-rank={rank}"]
            for rank in range(len(NODES))
        ]
        first, *_ = (
            stack.enter_context(_python_on(network, name, *command, "--master-addr=n1", *flags))
            for name, command in zip(NODES, commands, strict=True)
        )
        report = json.loads(first.communicate()[0])
        assert first.returncode == (report["status"] == "fail")
        return report, time.monotonic() - began


def findings(report: dict[str, Any]) -> list[tuple[str, str, list[str]]]:
    return [(each["what"], each["defect"], each["nodes"]) for each in report["findings"]]


@contextlib.contextmanager
def under_load(network: Network) -> Iterator[None]:
    """Twice as many busy processes as there are cores, and two streams of traffic between nodes."""
    with contextlib.ExitStack() as stack:
        for _ in range(2 * len(os.sched_getaffinity(0))):
            stack.enter_context(_python_on(network, "n2", "-c", "while True: pass"))
        for sender, receiver in (("n3", "n6"), ("n6", "n4")):
            stack.enter_context(_python_on(network, receiver, "-c", _SINK))
            stack.enter_context(_python_on(network, sender, "-c", _FLOOD, receiver))
        yield


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[Network]:
    with contextlib.closing(Network(folder)) as network:
        for name in NODES:
            network.boot(name)
        yield network


@contextlib.contextmanager
def _python_on(network: Network, name: str, *words: str) -> Iterator["subprocess.Popen[bytes]"]:
    environment = os.environ | ENVIRONMENT | {"RES_OPTIONS": "attempts:0"}
    command = [*network.boot(name), sys.executable, *words]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="of each fault")
    parser.add_argument("--healthy", type=int, default=10, help="checks of a sound cluster under load")
    args = parser.parse_args()
    print(f"| Among 8 nodes | Right | Rounds | Median | Longest (target: {TARGET_SECONDS} s) |\n|---|---|---|---|---|")

    def row(title: str, runs: list[tuple[dict[str, Any], float]], expected: list[tuple[str, str, list[str]]]) -> None:
        right = sum(findings(report) == expected for report, _ in runs)
        rounds = max(report["rounds"] for report, _ in runs)
        seconds = [each for _, each in runs]
        times = f"{statistics.median(seconds):.1f} s | {max(seconds):.1f} s"
        print(f"| {title.capitalize()} | {right} of {len(runs)} | {rounds} | {times} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        for title, case in CASES.items():
            with cluster(Path(folder)) as network:
                case.inject(network)
                row(title, [check(network) for _ in range(args.repeats)], [case.finding])
        with cluster(Path(folder)) as network:
            row("no fault", [check(network) for _ in range(args.repeats)], [])
            with under_load(network):
                row("no fault, under load", [check(network) for _ in range(args.healthy)], [])


if __name__ == "__main__":
    main()
