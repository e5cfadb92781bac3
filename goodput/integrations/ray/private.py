"""Every private name of Ray that goodput uses."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from goodput.harness.protocol.actors import Fate
from goodput.utils.versions import require_names

_TESTED = "2.61"
WORKER_SCRIPT = "default_worker.py"
# Ray's `ActorDiedErrorContext.Reason` for a dead process covers these too, which only its message tells apart.
_INTENDED = ("INTENDED_USER_EXIT", "INTENDED_SYSTEM_EXIT")


def check() -> None:
    """Raises StateError, which names what this version of Ray lacks."""
    import ray._private.function_manager
    import ray._private.node

    names = "_private.function_manager.FunctionActorManager._make_actor_method_executor _private.state.GlobalState"
    require_names(
        ray, f"{names} _private.node.Node.start_api_server _private.ray_constants.RAY_START_HOOK", "ray", _TESTED
    )


def start_node(own_ip: str, flags: list[str], stub: Path, *, needs_api_server: bool) -> str:
    """As `ray start`. Returns the address of the GCS.

    Even with the dashboard and usage reports off, the API server asks the clouds' metadata addresses,
    and sends one report.
    """
    from ray._private import node, ray_constants
    from ray.scripts import scripts

    chosen = []

    def configure(parameters: Any, _is_head: bool) -> None:
        parameters.node_ip_address = own_ip
        parameters.setup_worker_path = str(stub)
        if not any(flag.startswith("--ray-client-server-port") for flag in flags):
            parameters.ray_client_server_port = None
        chosen.append(parameters)

    globals()["configure"] = configure
    os.environ[ray_constants.RAY_START_HOOK] = f"{__name__}.configure"
    os.environ["GOODPUT_RAY_SET_UP"] = str(
        Path(node.__file__).with_name("workers") / ray_constants.SETUP_WORKER_FILENAME
    )
    if not needs_api_server:
        node.Node.start_api_server = lambda self, **_: setattr(self, "_webui_url", "")  # type: ignore[method-assign]
    scripts.start.main(flags, "ray start", standalone_mode=False)
    return str(chosen[0].gcs_address)


@functools.cache
def _state(address: str) -> Any:
    from ray._private.state import GlobalState
    from ray._raylet import GcsClientOptions  # type: ignore[attr-defined]

    state = GlobalState()
    options = GcsClientOptions.create(address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
    state._initialize_global_state(options)
    return state


def fate_of(address: str, actor_id: str, pid: int) -> Fate | None:
    """None while Ray has not noticed that this process has gone."""
    found = _state(address).actor_table(actor_id)
    if found["State"] != "DEAD":
        return None if found["State"] != "RESTARTING" and found["Pid"] in (pid, 0) else Fate.RESTARTED
    if found["DeathCause"].WhichOneof("context") != "actor_died_error_context":
        return Fate.LOST if found["DeathCause"].HasField("oom_context") else Fate.INTENDED
    context = found["DeathCause"].actor_died_error_context
    has_died = context.reason in (context.WORKER_DIED, context.NODE_DIED)
    return Fate.LOST if has_died and not any(kind in context.error_message for kind in _INTENDED) else Fate.INTENDED


def wrap_actor_methods(wrap: Callable[[str, Any], Any]) -> None:
    """In a worker: `wrap(name, method)` gives what is called in place of each method of its actor."""
    from ray._private.function_manager import FunctionActorManager

    make = FunctionActorManager._make_actor_method_executor
    FunctionActorManager._make_actor_method_executor = lambda self, name, method: make(self, name, wrap(name, method))  # type: ignore[method-assign,assignment]


def restarts_of(actor_id: str) -> int:
    """`was_current_actor_reconstructed` is only for the actor itself, and warns that what it calls is deprecated."""
    from ray._private.state import state

    return int(state.actor_table(actor_id)["NumRestarts"])


def actor_id(handle: Any) -> str:
    return str(handle._actor_id.hex())


def method_name(method: Any) -> str:
    """Of `handle.method`."""
    return str(method._method_name)


def class_name(handle: Any) -> str:
    return str(handle._ray_actor_creation_function_descriptor.class_name).rpartition(".")[2]
