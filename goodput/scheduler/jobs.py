"""Tell a launch that a scheduler has repeated from one that a person has made."""

from collections.abc import Mapping

from goodput.scheduler import kubernetes
from goodput.scheduler.slurm import environment as slurm_env


def job_name(environ: Mapping[str, str]) -> str | None:
    """The same in each launch of one Slurm or Kubernetes job."""
    return _kubernetes_job(environ) or slurm_env.run_name(environ)


def is_requeue_of(job: str | None, environ: Mapping[str, str]) -> bool:
    """In one allocation of Slurm's, a person or a batch script may launch many times."""
    return job is not None and job == job_name(environ) and (is_restarted_after_stop(environ) or _is_requeued(environ))


def is_restarted_after_stop(environ: Mapping[str, str]) -> bool:
    """Kubernetes replaces a pod that exits with 75, whatever the reason."""
    return _kubernetes_job(environ) is not None


def _is_requeued(environ: Mapping[str, str]) -> bool:
    return slurm_env.requeues(environ) > 0


def _kubernetes_job(environ: Mapping[str, str]) -> str | None:
    uid = environ.get(kubernetes.JOB_VARIABLE)
    return f"kubernetes-{uid}" if uid and "KUBERNETES_SERVICE_HOST" in environ else None
