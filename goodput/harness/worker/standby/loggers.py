"""Stand-ins for the runs that a standby opens in loggers. The real ones are opened when it is called."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from goodput.harness.worker.agent_client import AgentClient

# What a process tells W&B about itself. All else that the set-up sends, the run has had from the first workers.
_WANDB_DECLARATIONS = ("define_metric", "watch")
_MLFLOW_WRITES = ("log_", "set_tag", "delete_tag", "set_terminated", "update_run")


class WandbRun:
    """Passes for a run: for a disabled one at first, and then for the one that `open_run` gives."""

    def __init__(self, client: AgentClient, disabled: Any, open_run: Callable[[], Any]) -> None:
        wandb = sys.modules["wandb"]
        declared: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        own = vars(self)
        own["_run"] = disabled

        def declare(name: str, *args: Any, **kwargs: Any) -> None:
            declared.append((name, args, kwargs))

        def become_real() -> None:
            is_open = wandb.run is disabled
            disabled.finish()
            own.clear()
            own["_run"] = run = open_run() if is_open else disabled
            for name, args, kwargs in declared if is_open else ():
                getattr(run, name)(*args, **kwargs)

        for name in _WANDB_DECLARATIONS:
            own[name] = functools.partial(declare, name)
            setattr(wandb, name, own[name])  # as `wandb.init` does, and will do again
        client.when_called(become_real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._run)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_run"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._run, name, value)

    def __enter__(self) -> "WandbRun":
        return self

    def __exit__(self, *exception: object) -> Any:
        return self._run.__exit__(*exception)


def mute_mlflow(client: AgentClient) -> None:
    """A standby finds the live job's run, and writes nothing to it."""
    kind = sys.modules["mlflow.tracking.client"].MlflowClient

    def muted(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            return None if client.spec.is_standby else original(*args, **kwargs)

        return write

    for name, method in list(vars(kind).items()):
        if name.startswith(_MLFLOW_WRITES) and callable(method):
            setattr(kind, name, muted(method))


def mute_tensorboard(client: AgentClient) -> None:
    """TensorBoard stops following a folder's file once there is a newer one, so a standby must make none."""
    kind = sys.modules["torch.utils.tensorboard.writer"].FileWriter
    original = kind.__init__

    @functools.wraps(original)
    def start(writer: Any, log_dir: Any, *args: Any, **kwargs: Any) -> None:
        if not client.spec.is_standby:
            original(writer, log_dir, *args, **kwargs)
            return
        writer.event_writer = silent = _NoEvents(os.fspath(log_dir))
        client.when_called(lambda: None if silent.is_closed else original(writer, log_dir, *args, **kwargs))

    kind.__init__ = start


class _NoEvents:
    def __init__(self, folder: str) -> None:
        self.is_closed = False
        self._folder = folder

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: object) -> None:
        """It is dropped."""

    def flush(self) -> None:
        """Nothing is kept."""

    def close(self) -> None:
        self.is_closed = True
