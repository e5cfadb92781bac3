"""Find the folders that hold a program's own source, and its git commit. All of it blocks."""

import os
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from goodput.config.program import Program
from goodput.store.code import SourceTree
from goodput.utils.log import ignoring

_TIME_FOR_GIT = 5.0


def source_tree(program: Program, environment: Mapping[str, str]) -> SourceTree:
    """`environment` is the workers'."""
    target = Path(os.path.realpath(program.target))
    script = None
    if program.is_module or program.is_command:
        home = Path.cwd()
    elif target.is_dir():
        home = target
    else:
        home = target.parent
        script = str(target)
    # A home folder may be a checkout of its owner's settings.
    checkouts = (each for each in (home, *home.parents) if os.path.lexists(each / ".git"))
    project = next((each for each in checkouts if each not in (Path.home(), Path("/"))), home)
    on_path = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    libraries = [os.path.realpath(each) for each in (*on_path, *_editable_installs())]
    return SourceTree(str(home), script, str(project), [each for each in libraries if not _holds_packages(each)])


def git_commit(tree: SourceTree) -> str | None:
    """With `-dirty` at its end if a tracked file has been edited since."""
    commit = None
    with ignoring(OSError, subprocess.SubprocessError):
        if os.path.lexists(Path(tree.project, ".git")):
            commit = _git(tree, "rev-parse", "HEAD")
            commit += "-dirty" * bool(_git(tree, "status", "--porcelain", "--untracked-files=no"))
    return commit


def _git(tree: SourceTree, *words: str) -> str:
    """It takes no lock, which could get in the way of the user's own git."""
    command = ["git", "--no-optional-locks", "-C", tree.home, *words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_FOR_GIT, check=True)
    return done.stdout.decode(errors="replace").strip()


def _editable_installs() -> Iterator[str]:
    """As PEP 610 records them. Those of goodput and torch are not the user's code."""
    for folder in {*site.getsitepackages(), site.getusersitepackages()}.intersection(sys.path):
        for record in sorted(Path(folder).glob("*.dist-info/direct_url.json")):
            with ignoring(OSError, LookupError, TypeError, msgspec.DecodeError):
                origin = msgspec.json.decode(record.read_bytes())
                if origin["dir_info"]["editable"] and record.parent.name.partition("-")[0] not in ("goodput", "torch"):
                    yield unquote(urlsplit(origin["url"]).path)


def _holds_packages(folder: str) -> bool:
    is_named_so = not {"site-packages", "dist-packages"}.isdisjoint(Path(folder).parts)
    return is_named_so or folder == sysconfig.get_path("stdlib") or any(Path(folder).glob("*.dist-info"))
