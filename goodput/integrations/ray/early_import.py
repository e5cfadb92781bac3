"""Import Ray as a worker does before it has its runtime environment, and note which variables that reads.

A fork server does not see these reads. They are of the raylet's variables, which all of a node's workers share.
"""

import importlib
import os

from goodput.harness.process.fork_server.variables import VariableWatch

_watch = VariableWatch(list, lambda *_: None)
_watched = type(os.environ)
os.environ.__class__ = os._Environ
try:
    with _watch.watching((), ()):
        importlib.import_module("ray")
finally:
    os.environ.__class__ = _watched


def is_too_late_for(variable: str) -> bool:
    """Whether only a new interpreter would obey it. Ray's native settings are in lower case."""
    is_native = variable.startswith("RAY_") and not variable.isupper()
    return variable in _watch.read or is_native or variable.startswith(("PYTHON", "LD_"))
