"""Space out the writes of each key in a bucket: Google's store and Cloudflare's R2 refuse more than one a second."""

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator

INTERVAL = 1.0
"""From the answer to one write until the start of the next, so that the server cannot see them closer together."""


class Pacer:
    """Gives the writers of a key their turns. Other keys are not held up."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._free_at: OrderedDict[str, float] = OrderedDict()
        """For the keys that were written lately, the soonest first."""
        self._under_way: set[str] = set()

    @contextlib.contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Blocks. A write that fails counts too, since it may have arrived."""
        with self._changed:
            while key in self._under_way or self._free_at.get(key, 0.0) > time.monotonic():
                self._changed.wait(None if key in self._under_way else self._free_at[key] - time.monotonic())
            self._under_way.add(key)
        try:
            yield
        finally:
            with self._changed:
                now = time.monotonic()
                while self._free_at and next(iter(self._free_at.values())) <= now:
                    self._free_at.popitem(last=False)
                self._free_at[key] = now + INTERVAL
                self._under_way.remove(key)
                self._changed.notify_all()
