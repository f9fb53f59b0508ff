"""Runs clang-tidy in parallel, and skips sources that were clean and whose inputs have not changed since.

Sources that the build compiles as one batch are checked as one too, so that their headers are parsed once.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# Flags that change what the code means. The rest are for g++ or nvcc alone, such as the precompiled header.
_MEANINGFUL = ("-D", "-U", "-I", "-isystem", "-std=", "-march=", "-fopenmp")
_ROOT_MARK = "<root>"
_FINDING_START = re.compile(r"^(?=\S+:\d+:\d+: (?:error|warning):)", re.MULTILINE)


def _output(*command: str) -> str:
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=environment).strip()


@functools.cache
def _digest(path: str) -> str:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return "absent"


@functools.cache
def _gcc_flags(compiler: str) -> list[str]:
    """Lets clang find what the project's g++ finds: its standard library, its omp.h and a conda environment."""
    report = _output(compiler, "-v", "-E", "-x", "c++", os.devnull)
    if "gcc version" not in report:
        return []
    search_path = report.partition("<...> search starts here:\n")[2].partition("End of search list")[0]
    flags = [f"-idirafter{Path(folder.strip()).resolve()}" for folder in search_path.splitlines()]
    flags.append(f"--gcc-install-dir={Path(_output(compiler, '-print-libgcc-file-name')).resolve().parent}")
    if sysroot := _output(compiler, "-print-sysroot"):
        flags.append(f"--sysroot={sysroot}")
    return flags


@functools.cache
def _cuda_flags(nvcc: str) -> list[str]:
    """Points clang at nvcc's toolkit. The host pass alone is enough, as it parses device code too."""
    plan = _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    toolkit = Path(re.findall(r"TOP=(.*)", plan)[0]).resolve()
    return [
        "-xcuda",
        "--cuda-host-only",
        "-nocudalib",
        "-Wno-unknown-cuda-version",
        f"--cuda-path={toolkit}",
        f"-isystem{toolkit}/include/cccl",
    ]


def _arguments(entry: dict[str, str]) -> list[str]:
    """The entry's command, with response files read and each -isystem joined to its folder."""
    words = iter(shlex.split(entry["command"]))
    arguments = []
    for word in words:
        if word == "--options-file":
            arguments += shlex.split(Path(entry["directory"], next(words)).read_text())
        elif word == "-isystem":
            arguments.append(word + next(words))
        else:
            arguments.append(word.replace("-isystem=", "-isystem"))
    return arguments


@dataclass
class Unit:
    """One compilation: its sources, by their paths from the root, and clang's flags."""

    sources: list[str]
    flags: list[str]


def read_units(root: Path, build: Path) -> list[Unit]:
    """What the build compiles. A source that it compiles twice is in the first unit only."""
    units = []
    seen: set[str] = set()
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.is_relative_to(build / "batches"):
            members = re.findall(r"#include <(.*)>", source.read_text())
        elif source.is_relative_to(root) and not source.is_relative_to(build):
            members = [str(source.relative_to(root))]
        else:
            continue
        compiler, *arguments = _arguments(entry)
        kept = [argument for argument in arguments if argument.startswith(_MEANINGFUL)]
        kept += _cuda_flags(compiler) if source.suffix == ".cu" else _gcc_flags(compiler)
        units.append(Unit([member for member in members if member not in seen], kept))
        seen.update(members)
    return units


class JoinedSources:
    """Several sources as the text of one, since some checks pass over a file that is only included."""

    def __init__(self, sources: dict[str, str]) -> None:
        self._places: list[str] = []
        lines = []
        included: set[str] = set()
        for path, text in sources.items():
            own = text.splitlines()
            self._places += [f"{path}:{number}" for number in range(1, len(own) + 1)]
            # Repeating what an earlier source included would be a finding.
            lines += ["" if line in included else line for line in own]
            included.update(line for line in own if line.startswith("#include"))
        self.text = "\n".join(lines) + "\n"

    def locate(self, report: str, name: str) -> str:
        """Turns each place in the joined file, which was called `name`, into the place in its source."""
        return re.sub(rf"{re.escape(name)}:(\d+)", lambda match: self._places[int(match[1]) - 1], report)


class Tidy:
    """Records in the cache name files relative to the root, so that all clones on a machine share them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tessera-lint")
        self._cache.mkdir(parents=True, exist_ok=True)
        self._version = _output("clang-tidy", "--version")

    def check(self, units: list[Unit]) -> bool:
        # The largest go first, so that the cores finish together.
        stale = sorted((unit for unit in units if not self._known_clean(unit)), key=lambda unit: -len(unit.sources))
        total, to_check = (sum(len(unit.sources) for unit in some) for some in (units, stale))
        print(f"clang-tidy: {to_check} sources to check, {total - to_check} unchanged", flush=True)
        seen: set[str] = set()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for report in pool.map(self._run, stale):
                # A finding in a header comes back from every source that includes it.
                for finding in _FINDING_START.split(report):
                    if finding and (headline := finding.partition("\n")[0]) not in seen:
                        seen.add(headline)
                        print(finding, end="", flush=True)
        return not seen

    def _portable(self, text: str) -> str:
        return text.replace(str(self._root), _ROOT_MARK)

    def _record(self, unit: Unit) -> Path:
        configs = [_digest(str(self._root / folder / ".clang-tidy")) for folder in Path(unit.sources[0]).parents]
        key = self._portable(json.dumps([self._version, configs, unit.sources, unit.flags]))
        return self._cache / hashlib.sha256(key.encode()).hexdigest()

    def _known_clean(self, unit: Unit) -> bool:
        try:
            inputs = json.loads(self._record(unit).read_text())
        except (OSError, ValueError):
            return False
        return all(_digest(path.replace(_ROOT_MARK, str(self._root))) == digest for path, digest in inputs.items())

    def _run(self, unit: Unit) -> str:
        """Returns the findings, or records the unit as clean."""
        paths = [self._root / source for source in unit.sources]
        with tempfile.TemporaryDirectory() as scratch:
            started = os.stat(scratch).st_mtime_ns
            listing = Path(scratch, "headers")
            listing.touch()
            joined = JoinedSources({str(path): path.read_text() for path in paths})
            main, options = paths[0], []
            if len(paths) > 1:
                main = Path(scratch, f"joined{paths[0].suffix}")
                main.write_text(joined.text)
                options = [f"--config-file={self._root / '.clang-tidy'}"]
            command = ["clang-tidy", "--quiet", *options, str(main), "--", *unit.flags]
            command += [
                word
                for flag in ("-header-include-file", str(listing), "-sys-header-deps")
                for word in ("-Xclang", flag)
            ]
            result = subprocess.run(command, cwd=self._root, capture_output=True, text=True, errors="replace")
            if result.returncode != 0:
                failure = f"{unit.sources[0]}: clang-tidy ended with status {result.returncode}\n{result.stderr}"
                return joined.locate(result.stdout, str(main)) or failure
            inputs = {*map(str, paths), *listing.read_text().splitlines()}
            # A file that was saved meanwhile may not be the one that was checked.
            if all(os.stat(path).st_mtime_ns <= started for path in inputs):
                self._record(unit).write_text(json.dumps({self._portable(path): _digest(path) for path in inputs}))
        return ""
