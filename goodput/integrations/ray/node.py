"""Runs `ray start` for an agent, and stays. It says what has become of actors, and ends if a daemon does."""

import os
import socket
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil

from goodput.harness.protocol.actors import NODE_FD, Death, Fate
from goodput.integrations.ray import private

# Any free ports, so that several jobs can share a machine. The user's own flags come later, and win.
_DEFAULTS = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
_HEAD_DEFAULTS = ["--include-dashboard=false", "--no-monitor"]
_TIME_TO_NOTICE = 10.0
_POLL = 0.25
_LOOKS_TO_BE_STOPPED = 8


def main(arguments: list[str]) -> None:
    own_ip, *flags = arguments
    line = socket.socket(fileno=NODE_FD)
    line.set_inheritable(False)
    private.check()
    flags, dashboard = _without(flags, "--include-dashboard")
    if "--head" in flags:
        flags = [*_HEAD_DEFAULTS, *flags, f"--include-dashboard={dashboard or 'false'}"]
    is_asked_for = dashboard.lower() in ("1", "true", "yes") or os.environ["RAY_USAGE_STATS_ENABLED"] == "1"
    stub = Path(__file__).with_name("stub.py")
    address = private.start_node(own_ip, [*_DEFAULTS, *flags], stub, needs_api_server=is_asked_for)
    line.send(b"\n")
    threading.Thread(target=_answer, args=(line, address), daemon=True).start()
    print(_until_a_daemon_fails(), file=sys.stderr)
    os._exit(1)


def _without(flags: list[str], name: str) -> tuple[list[str], str]:
    """The other flags, and this one's value. `ray start` refuses it on all nodes but the head."""
    words = iter(flags)
    others = []
    value = ""
    for word in words:
        if word.partition("=")[0] == name:
            value = word.partition("=")[2] or next(words, "")
        else:
            others.append(word)
    return others, value


def _answer(line: socket.socket, address: str) -> None:
    while asked := line.recv(1024):
        death = msgspec.json.decode(asked, type=Death)
        deadline = time.monotonic() + _TIME_TO_NOTICE
        while not (fate := private.fate_of(address, death.actor_id, death.pid)) and time.monotonic() < deadline:
            time.sleep(0.005)
        line.send(msgspec.json.encode(fate or Fate.LOST))


def _until_a_daemon_fails() -> str:
    stopped_looks = {each: 0 for each in psutil.Process().children() if each.name() in ("raylet", "gcs_server")}
    while True:
        time.sleep(_POLL)
        for daemon, looks in stopped_looks.items():
            if daemon.status() == psutil.STATUS_ZOMBIE:
                return f"its {daemon.name()} has ended"
            stopped_looks[daemon] = looks + 1 if daemon.status() == psutil.STATUS_STOPPED else 0
            if looks >= _LOOKS_TO_BE_STOPPED:
                return f"its {daemon.name()} is stopped"
