"""Checks that the C++ in the manual is taken from sources, which the build compiles."""

import re
from collections.abc import Iterable, Mapping

_BLOCK = re.compile(r"^```cpp\n(.*?)^```", re.MULTILINE | re.DOTALL)
_GAP = re.compile(r"^\s*// \.\.\.$", re.MULTILINE)
_NOT_CODE = re.compile(r"//.*|\s")


def untraced_snippets(pages: Mapping[str, str], sources: Iterable[str]) -> list[str]:
    """A message for each block of `pages`, which maps paths to their text, that no one source holds."""
    codes = [_NOT_CODE.sub("", source) for source in sources]
    problems = []
    for path, page in pages.items():
        for block in _BLOCK.finditer(page):
            parts = [_NOT_CODE.sub("", part) for part in _GAP.split(block[1])]
            if not any(all(part in code for part in parts) for code in codes):
                line = page.count("\n", 0, block.start()) + 1
                problems.append(f"{path}:{line}: this code is in no source; put it in tests/docs/manual_code.cpp")
    return problems
