"""Checks the given files, or the whole project: formatting, include rules, snippets, clang-tidy, ruff and mypy."""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

from layers import BELOW, UMBRELLA, IncludeGraph
from snippets import untraced_snippets
from tidy import Tidy, Unit, read_units

ROOT = Path(__file__).resolve().parents[2]
SOURCES = (".cpp", ".cu")
HEADERS = (".h", ".cuh")
# The documented first program keeps its exact text.
UNFORMATTED = {"examples/first_model.cpp"}


def project_files() -> list[str]:
    paths = [
        ROOT / UMBRELLA,
        *(path for folder in [*BELOW, "tests", "examples"] for path in (ROOT / folder).rglob("*")),
    ]
    suffixes = (*SOURCES, *HEADERS, ".py")
    return sorted(str(path.relative_to(ROOT)) for path in paths if path.suffix in suffixes and path.is_file())


def run(command: list[str], files: list[str]) -> bool:
    return not files or subprocess.run([*command, *files], cwd=ROOT).returncode == 0


def report(problems: list[str]) -> bool:
    for problem in problems:
        print(problem, flush=True)
    return not problems


def manual_pages() -> dict[str, str]:
    return {str(path.relative_to(ROOT)): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def check_tidy(graph: IncludeGraph, files: list[str], build: Path) -> bool:
    if not files:
        return True
    if not (build / "compile_commands.json").exists():
        print(f"clang-tidy: {build} is not configured; run `make configure`")
        return False
    units = read_units(ROOT, build)
    flags = {source: unit.flags for unit in units for source in unit.sources}
    # A stand-in for an absent library is not compiled where the library is present, and needs no more than its folder.
    for stand_in in (path for path in files if Path(path).name.startswith("no_") and path not in flags):
        siblings = [path for path in flags if Path(path).parent == Path(stand_in).parent and path.endswith(".cpp")]
        if siblings:
            flags[stand_in] = flags[siblings[0]]
            units.append(Unit([stand_in], flags[stand_in]))

    sources = [path for path in files if path in flags]
    covered = graph.reachable(sources)
    # A header is checked through a source that includes it.
    for header in (path for path in files if path.endswith(HEADERS)):
        if header not in covered:
            sources += itertools.islice((path for path in flags if header in graph.reachable([path])), 1)
            covered = graph.reachable(sources)
    if left_out := [path for path in files if path not in covered]:
        print(f"clang-tidy: skipped, as this build does not compile them: {' '.join(left_out)}")
    chosen = [Unit([source for source in unit.sources if source in sources], unit.flags) for unit in units]
    return Tidy(ROOT).check([unit for unit in chosen if unit.sources])


def check_types(files: list[str]) -> bool:
    # Scripts import their neighbours by bare name, so each folder is a program of its own.
    checked = [path for path in files if not Path(path).name.startswith("test_")]
    folders = sorted({Path(path).parent for path in checked})
    results = [
        run(["mypy", "--no-error-summary"], [path for path in checked if Path(path).parent == folder])
        for folder in folders
    ]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev/lint", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="files or folders (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="a configured build folder")
    parser.add_argument("--format", action="store_true", help="reformat the files instead of checking them")
    arguments = parser.parse_args()

    everything = project_files()
    chosen = [path.resolve() for path in arguments.files] or [ROOT]
    for path in chosen:
        if not path.exists() or not path.is_relative_to(ROOT):
            parser.error(f"{os.path.relpath(path)} is not a file or folder of this project")
    files = [path for path in everything if any((ROOT / path).is_relative_to(choice) for choice in chosen)]
    python = [path for path in files if path.endswith(".py")]
    cpp = [path for path in files if path not in python]
    formatted = [path for path in cpp if path not in UNFORMATTED]

    if arguments.format:
        results = {
            "clang-format": run(["clang-format", "-i"], formatted),
            "import order": run(["ruff", "check", "--quiet", "--select", "I", "--fix"], python),
            "ruff format": run(["ruff", "format", "--quiet"], python),
        }
    else:
        sources = {path: (ROOT / path).read_text() for path in everything if not path.endswith(".py")}
        graph = IncludeGraph(sources)
        results = {
            "clang-format": run(["clang-format", "--dry-run", "--Werror"], formatted),
            "includes": report([problem for problem in graph.problems() if problem.partition(":")[0] in cpp]),
            "snippets": report(untraced_snippets(manual_pages(), sources.values())),
            "ruff": run(["ruff", "check", "--quiet"], python),
            "ruff format": run(["ruff", "format", "--quiet", "--diff"], python),
            "mypy": check_types(python),
            "clang-tidy": check_tidy(graph, cpp, arguments.build.resolve()),
        }
    failed = [name for name, passed in results.items() if not passed]
    print(f"lint: failed: {', '.join(failed)}" if failed else f"lint: {len(files)} files are in order")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
