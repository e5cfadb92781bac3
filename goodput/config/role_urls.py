"""`${ROLE.url}` in a job file: which roles a role names, whether it may, and the text with their URLs. Pure."""

import difflib
import graphlib
import re
from collections.abc import Iterable, Mapping, Sequence

from goodput.config.roles import Role
from goodput.errors import UsageError

_REFERENCE = re.compile(r"\$(?P<escape>\$)?\{ *(?P<role>[\w-]+)\.url *\}", re.IGNORECASE)


def named_by(role: Role, roles: Sequence[Role]) -> list[str]:
    """The roles whose URLs `role` uses."""
    known = {each.name.lower(): each.name for each in roles}
    names = set()
    for name in _names([*role.words, *role.on_ready, *role.env.values()]):
        if name.lower() not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            remedy = f"did you mean {known[close[0]]}?" if close else f"to pass it on as text, write $${{{name}.url}}"
            raise UsageError(f"{role.place} uses ${{{name}.url}}, and there is no such role; {remedy}")
        names.add(known[name.lower()])
    return sorted(names)


def check(roles: Sequence[Role]) -> None:
    """Refuse a URL that would never come, and roles that would wait for each other, or restart each other, for ever."""
    first, *others = roles
    follows = {role.name: named_by(role, roles) for role in roles}
    for role in others:
        if role.command and not role.health and any(role.name in names for names in follows.values()):
            raise UsageError(f"{role.place} needs health, which says when ${{{role.name}.url}} is ready")
    if cycle := _cycle(follows):
        place = next(role.place for role in roles if role.name == cycle[0])
        raise UsageError(
            f"{place} would wait for its own URL ({' uses '.join(cycle)}); a role's own port is ${{port}}, "
            "and goodput.rl.find does not wait"
        )
    follows[first.name] += [role.name for role in others if role.restarts_trainer]
    if cycle := _cycle(follows):
        role = next(role for role in others if role.restarts_trainer and role.name in cycle)
        raise UsageError(
            f"{role.place} depends on ${{{first.name}.url}}, so each of the two would restart the other; "
            f"give {role.name} an on_ready"
        )


def is_in(text: str) -> bool:
    return _REFERENCE.search(text) is not None


def filled(text: str, urls: Mapping[str, str]) -> str:
    known = {name.lower(): url for name, url in urls.items()}
    return _REFERENCE.sub(lambda found: found[0][1:] if found["escape"] else known[found["role"].lower()], text)


def _names(texts: Iterable[str]) -> list[str]:
    return [found["role"] for text in texts for found in _REFERENCE.finditer(text) if not found["escape"]]


def _cycle(follows: Mapping[str, list[str]]) -> list[str]:
    try:
        graphlib.TopologicalSorter(follows).prepare()
    except graphlib.CycleError as error:
        return list(reversed(error.args[1]))
    return []
