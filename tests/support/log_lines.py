"""Lines to build a job's log from, and short forms of what `goodput diagnose` makes of it."""

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242"
TIMEOUT = "[E101 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2)"
STORE = "[W101 09:00:00.0 TCPStore.cpp:1] [c10d] recvValue failed on SocketImpl(fd=3): Connection reset by peer"
LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"
DURING = "During handling of the above exception, another exception occurred:"
FINISHED = "Training finished."


def brief(incidents):
    return [(incident["cause"], incident["ranks"], incident["nodes"]) for incident in incidents]


def causes(incidents):
    return [incident["cause"] for incident in incidents]


def uncaught(last, prefix="", function="<module>"):
    lines = ["Traceback (most recent call last):", f'  File "a.py", line 1, in {function}', "    work()", last]
    return [prefix + line for line in lines]


def caught(last, prefix=""):
    return uncaught(last, prefix, "read")


def printed(count, prefix="", first=1):
    return [f"{prefix}step {step} loss 2.5" for step in range(first, first + count)]


def logged(count, prefix=""):
    return printed(count, f"{prefix}09:00:00 INFO ")


def failed(code, local=1):
    return f"E0101 09:00:00.0 1 api.py:869] failed (exitcode: {code}) local_rank: {local} (pid: 70) of binary: python"


def table(rank, host, code):
    listed = [f"  host      : {host}", f"  rank      : {rank} (local_rank: {rank % 8})"]
    return [*listed, f"  exitcode  : {code} (pid: {70 + rank})", "=" * 60]
