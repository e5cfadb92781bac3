"""Run `goodput check` on this node, in a process of its own, since the agent must never touch CUDA."""

import asyncio
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec

from goodput.config.settings import Settings
from goodput.harness.agent.link_prober import LinkProber
from goodput.harness.control.network import Interface
from goodput.harness.process.processes import run_child
from goodput.monitors.checks.verdicts import CheckReport
from goodput.store.location import Location
from goodput.utils.log import ignoring

_TIMEOUT = 900.0  # each check bounds its own time, so this is a last resort


class CheckRunner:
    """Runs one check of the node at a time, and takes part in checks of the links."""

    def __init__(
        self,
        settings: Settings,
        checkpoints: Location,
        snapshots: Path,
        interface: Interface,
        environment: Mapping[str, str],
    ) -> None:
        self.links = LinkProber(interface, environment)
        self._command = [sys.executable, "-m", "goodput", "check", "--format=json"]
        self._command += [f"--snapshot-dir={snapshots}"]
        self._command += [f"--checkpoint-dir={checkpoints}"] if isinstance(checkpoints, Path) else []
        self._command += [f"--command={settings.check_command}"] if settings.check_command else []
        self._running: asyncio.Task[bytes] | None = None

    async def failures(self) -> list[str]:
        """Empty too if the check could not be run, or was cut short: that says nothing against the node."""
        if self._running:
            self._running.cancel()
        self._running = running = asyncio.create_task(run_child(self._command, _TIMEOUT))
        await asyncio.wait([running])
        if not running.cancelled():
            with ignoring(OSError, msgspec.DecodeError):
                return msgspec.json.decode(running.result(), type=CheckReport).failures()
        return []

    def cancel(self) -> None:
        """Workers need the GPUs."""
        self.links.close()
        if self._running:
            self._running.cancel()
