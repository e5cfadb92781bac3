"""Decide whether a job that makes no progress is hung, and which ranks hold it up.

The evidence is each rank's status page; the CPU time, I/O and TCP traffic of its processes; its flight recorder; NVML's
memory and tensor activity and its count of GPU allocations; its stderr and the kernel log; and its stack. Stacks come
from py-spy, or where ptrace is denied from a thread in the worker, or if the GIL is stuck too from `faulthandler`,
which the agent sets off with SIGURG.

A rank that is always ready to run, waits for a disk, or issues collectives counts as working. CPU time does not count
in one that waits in a collective or for its GPU with an unchanging stack, since both spin.
"""
