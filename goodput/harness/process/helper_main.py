"""What `entry.py` starts. Each role imports only its own code, since a worker inherits all of it."""

import os
import signal

from goodput.utils.gc import gc_disabled


def main(role: str, arguments: list[str]) -> None:
    if role == "supervisor":
        from goodput.harness.process import supervisor

        supervisor.main(int(arguments[0]))
    elif role == "fork-server":
        from goodput.harness.process.fork_server import server as fork_server

        fork_server.main()
    elif role == "ray":
        from goodput.integrations.ray import node

        node.main(arguments)
    elif role == "agent":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)  # Slurm signals every process, and this one leaves when its guests do
        with gc_disabled():
            from goodput.harness.agent.launch import host_guests

        os._exit(host_guests(int(arguments[0])))
    else:
        from goodput.harness.worker.startup.boot import run_worker

        run_worker(os.environ)
