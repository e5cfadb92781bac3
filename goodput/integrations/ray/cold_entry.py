"""`cold_entry.py PATH` starts a worker in the interpreter that its runtime environment asks for.

That one need not have goodput or its dependencies, which are then taken from `PATH`, the agent's. It is run by path,
and the worker's script takes over this module's namespace.
"""

if __name__ == "__main__":
    import functools
    import importlib
    import os
    import sys
    import types
    from importlib.machinery import PathFinder

    if not sys.flags.safe_path:
        del sys.path[0]

    def find_spec(finder: type[PathFinder], places: list[str], name: str, *_: object) -> object:
        return finder.find_spec(name, places) if name in ("goodput", "msgspec", "psutil", "xxhash", "yaml") else None

    places = [__file__.rsplit(os.sep, 4)[0], *sys.argv[1].split(os.pathsep)]
    sys.meta_path.append(types.SimpleNamespace(find_spec=functools.partial(find_spec, PathFinder, places)))
    importlib.import_module("goodput.harness.process.helper_main").main("worker", [])
