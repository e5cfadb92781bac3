"""How long to bear with storage that fails or does not answer, and what a later launch may get past."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from typing import TypeVar

from goodput.config.job import Job
from goodput.errors import GoodputError
from goodput.harness.protocol.reports import ErrorKind, Failure, RequestError
from goodput.ledger.events import Status
from goodput.utils.log import logger

T = TypeVar("T")

RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0, 8.0)
STALL_TIMEOUT = 300.0
"""Seconds without a sign of progress after which an operation on storage has failed."""
# A bucket's credentials are among them, since they come from a server too.
_AWAY = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.ENOTCONN,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
    errno.ENOKEY,
    errno.EKEYEXPIRED,
}


async def retry(operation: Callable[[], Awaitable[T]]) -> T:
    """Repeat an operation while it fails in a way that may pass, and then raise its last error."""
    for delay in RETRY_DELAYS:
        try:
            return await operation()
        except (OSError, GoodputError) as error:
            if Failure.of(error).kind is not ErrorKind.UNAVAILABLE:
                raise
            logger.debug("trying again in %g s, after: %s", delay, error)
        await asyncio.sleep(delay)
    return await operation()


class NobodyAnswersError(GoodputError):
    """An agent has waited in vain for the others, or for the store through which it finds them."""


def is_outage(error: BaseException | None) -> bool:
    """Whether it comes down to storage or nodes that are away, and so says nothing against the job."""
    while error is not None:
        if isinstance(error, OSError):
            return error.errno in _AWAY or isinstance(error, ConnectionError | TimeoutError)
        if isinstance(error, RequestError):
            return error.failure.kind in (ErrorKind.UNAVAILABLE, ErrorKind.TIMEOUT, ErrorKind.LOST)
        if isinstance(error, NobodyAnswersError):
            return True
        error = error.__cause__
    return False


def relaunches(job: Job) -> bool:
    """Whether its agents start again by themselves after a stop or an outage, as in a pod of `goodput submit`."""
    return bool(job.option(0, "relaunch")) and job.replica is None


def status_after(error: BaseException, job: Job) -> Status:
    """How a launch ends for this error. Under Kubernetes, one agent that fails ends the Job for good."""
    return "stopped" if relaunches(job) and is_outage(error) else "failed"
