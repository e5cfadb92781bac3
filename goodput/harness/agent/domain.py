"""Find this node's domain: the nodes with which it can fail, or shares a fast link."""

import os
from dataclasses import replace

from goodput.config.job import Job
from goodput.monitors.gpu.fabric import nvlink_domain
from goodput.scheduler import pods
from goodput.scheduler.slurm import environment as slurm_env
from goodput.utils.log import ignoring
from goodput.utils.threads import run_in_daemon_thread

_NVML_TIMEOUT = 10.0


def with_domain(job: Job) -> Job:
    """The job, with `--domain` filled in if it was not given. `none` turns the topology off."""
    domain = job.settings.domain or slurm_env.domain(os.environ) or pods.node_domain(os.environ)
    if domain is None and job.clustered:
        with ignoring(TimeoutError):  # the watch on the GPUs reports a driver that does not answer
            domain = run_in_daemon_thread(nvlink_domain).result(_NVML_TIMEOUT)
    return replace(job, settings=replace(job.settings, domain=None if (domain or "").lower() == "none" else domain))


def has_given_rank(job: Job) -> bool:
    """Whether the user chose this node's group rank. Slurm and Kubernetes only number the nodes that they give."""
    if job.preferred_group_rank is None or job.endpoint is None:
        return job.has_guests
    is_pods_index = str(job.preferred_group_rank) == os.environ.get("JOB_COMPLETION_INDEX")
    return job.config.rdzv_backend == "static" or not is_pods_index
