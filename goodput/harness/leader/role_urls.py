"""The URLs of the roles that this run's workers name: wait for them, and notice when one changes."""

import asyncio
import functools
from collections.abc import Callable, Mapping

from goodput.errors import GoodputError
from goodput.harness.leader.context import LeaderContext
from goodput.store import service_registry
from goodput.utils.aio import now, to_daemon_thread
from goodput.utils.console import say
from goodput.utils.log import ignoring
from goodput.utils.values import format_duration

_POLL_WHILE_WAITING = 0.1
_POLL_WHILE_RUNNING = 1.0
_SAY_AFTER = 2.0
_READ_TIMEOUT = 10.0


class RoleUrls:
    """Looks up the first replica of each role that is named in a `${ROLE.url}`."""

    def __init__(self, context: LeaderContext, is_live: Callable[[str], bool]) -> None:
        """`is_live` says whether an address on that node can be believed."""
        job = context.job
        self._roles = job.role.uses_urls if job.role else ()
        self._run_dir = job.whole_run(context.run_dir)
        # A server that is not ready in one --startup-timeout is started again.
        self._timeout = 2 * job.settings.startup_timeout
        self._is_live = is_live

    async def wait(self, is_moot: Callable[[], bool]) -> dict[str, str] | None:
        """None if the attempt is no longer to start."""
        began = now()
        has_said = False
        while True:
            urls = await self._look_up()
            missing = ", ".join(role for role in self._roles if role not in urls)
            if not missing:
                return urls
            if is_moot():
                return None
            if now() - began >= self._timeout:
                raise GoodputError(
                    f"{missing} has announced no URL in {format_duration(self._timeout)}; a role needs health, or a "
                    "call of goodput.rl.announce. If it is only slow, raise --startup-timeout"
                )
            if not has_said and now() - began >= _SAY_AFTER:
                has_said = True
                say(f"waiting for {missing} to be ready")
            await asyncio.sleep(min(_POLL_WHILE_WAITING + (now() - began) / 100, _POLL_WHILE_RUNNING))

    async def until_changed(self, urls: Mapping[str, str]) -> tuple[str, str]:
        """The role, and its new URL."""
        while True:
            await asyncio.sleep(_POLL_WHILE_RUNNING)
            for role, url in (await self._look_up()).items():
                if url != urls[role]:
                    return role, url

    async def _look_up(self) -> dict[str, str]:
        urls = {}
        for role in self._roles:
            with ignoring(OSError):
                find = functools.partial(service_registry.find, self._run_dir, role, 0)
                if live := [each for each in await to_daemon_thread(find, _READ_TIMEOUT) if self._is_live(each.node)]:
                    urls[role] = live[0].url
        return urls
