"""Keep a recipe for the next launch, whose nodes then import once each, and not once for each worker."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
import xxhash

from goodput.harness.spawn.recipe import Recipe
from goodput.harness.worker.boot import script_path_entry
from goodput.harness.worker.protocol import Program
from goodput.publish import publish


class RecipeFile:
    """It is named for what the recipe rests on, so an edited script or another Python starts cold."""

    def __init__(self, folder: Path, program: Program, role: str, workers: int, environment: Mapping[str, str]) -> None:
        search = [(name, environment.get(name)) for name in ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")]
        basis = sys.executable, search, script_path_entry(program), program.target, role, workers
        name = xxhash.xxh3_128(ascii(basis).encode())
        with contextlib.suppress(OSError):  # a module or a folder
            name.update(Path(program.target).read_bytes())
        self._path = folder / f"{name.hexdigest()}.json"
        self._kept: Recipe | None = None

    def read(self) -> Recipe | None:
        """Only this user's, since a recipe says which code to run."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError), self._path.open("rb") as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():
                self._kept = msgspec.json.decode(file.read(), type=Recipe)
        return self._kept

    def write(self, recipe: Recipe) -> None:
        if recipe != self._kept:
            self._kept = recipe
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                publish(self._path, msgspec.json.encode(recipe), mode=0o600)  # scripts put tokens in their environment
