"""Checks the project's rules on includes: layers only look down, and public headers stand alone."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

# What each folder may include besides itself. `optim` and `data` stand side by side.
_MODEL = {"core", "autograd", "nn"}
_LIBRARY = _MODEL | {"optim", "data", "distributed"}
BELOW: dict[str, set[str]] = {
    "core": set(),
    "autograd": {"core"},
    "nn": {"core", "autograd"},
    "optim": _MODEL,
    "data": _MODEL,
    "distributed": _MODEL | {"optim", "data"},
    "tools": _LIBRARY,
}
UMBRELLA = "tessera.h"

_INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
# Headers of the C++ standard library have neither a folder nor an extension.
_STANDARD = re.compile(r"[a-z_]+")


@dataclass(frozen=True)
class Include:
    source: str
    line: int
    spelling: str
    quoted: bool
    target: str | None  # The project's file that is meant, if any.
    relative: bool

    def problem(self, message: str) -> str:
        return f"{self.source}:{self.line}: includes {self.spelling}; {message}"


class IncludeGraph:
    """The includes of `sources`, which maps paths from the project's root to their text."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self.includes = {path: list(_parse(path, sources)) for path in sources}

    def reachable(self, starts: Iterable[str]) -> set[str]:
        pending = [path for path in starts if path in self.includes]
        seen = set(pending)
        while pending:
            for include in self.includes[pending.pop()]:
                if include.target is not None and include.target not in seen:
                    seen.add(include.target)
                    pending.append(include.target)
        return seen

    def problems(self) -> list[str]:
        public = self.reachable([UMBRELLA])
        return [
            include.problem(message)
            for path, includes in sorted(self.includes.items())
            for include in includes
            if (message := _layer_problem(include) or _spelling_problem(include, path in public))
        ]


def _parse(path: str, sources: Mapping[str, str]) -> Iterator[Include]:
    for number, line in enumerate(sources[path].splitlines(), start=1):
        if not (match := _INCLUDE.match(line)):
            continue
        quoted, spelling = match[1] == '"', match[2]
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), spelling))
        relative = quoted and beside in sources
        target = beside if relative else posixpath.normpath(spelling.removeprefix("tessera/"))
        yield Include(path, number, spelling, quoted, target if target in sources else None, relative)


def _layer_problem(include: Include) -> str | None:
    layer = include.source.split("/")[0]
    if include.target is None or layer not in BELOW:
        return None
    used = include.target.split("/")[0]
    if used == layer or used in BELOW[layer] or (layer, used) == ("tools", UMBRELLA):
        return None
    return f"{layer}/ may only include {', '.join(f'{name}/' for name in [layer, *sorted(BELOW[layer])])}"


def _spelling_problem(include: Include, public: bool) -> str | None:
    if include.source.startswith("examples/") and include.target and not include.relative:
        return None if include.spelling.startswith("tessera/") else "examples include <tessera/...>, as users do"
    if not public or include.relative:
        return None
    if include.target is not None:
        return "public headers include each other by relative path"
    if include.quoted or not _STANDARD.fullmatch(include.spelling):
        return "public headers include only each other and the C++ standard library"
    return None
