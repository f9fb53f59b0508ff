"""Runs clang-tidy in parallel, and skips sources that were clean and whose inputs have not changed since."""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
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


def read_flags(root: Path, build: Path) -> dict[str, list[str]]:
    """Clang's flags for each source that the build compiles, by its path from the root."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if not source.is_relative_to(root) or source.is_relative_to(build):
            continue
        compiler, *arguments = _arguments(entry)
        kept = [argument for argument in arguments if argument.startswith(_MEANINGFUL)]
        kept += _cuda_flags(compiler) if source.suffix == ".cu" else _gcc_flags(compiler)
        flags[str(source.relative_to(root))] = kept
    return flags


class Tidy:
    """Records in the cache name files relative to the root, so that all clones on a machine share them."""

    def __init__(self, root: Path, flags: dict[str, list[str]]) -> None:
        self._root = root
        self._flags = flags
        self._cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tessera-lint")
        self._cache.mkdir(parents=True, exist_ok=True)
        self._version = _output("clang-tidy", "--version")

    def check(self, sources: Iterable[str]) -> bool:
        sources = list(sources)
        stale = [source for source in sources if not self._known_clean(source)]
        print(f"clang-tidy: {len(stale)} sources to check, {len(sources) - len(stale)} unchanged", flush=True)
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

    def _record(self, source: str) -> Path:
        configs = [_digest(str(self._root / folder / ".clang-tidy")) for folder in Path(source).parents]
        key = self._portable(json.dumps([self._version, configs, source, self._flags[source]]))
        return self._cache / hashlib.sha256(key.encode()).hexdigest()

    def _known_clean(self, source: str) -> bool:
        try:
            inputs = json.loads(self._record(source).read_text())
        except (OSError, ValueError):
            return False
        return all(_digest(path.replace(_ROOT_MARK, str(self._root))) == digest for path, digest in inputs.items())

    def _run(self, source: str) -> str:
        """Returns the findings, or records the source as clean."""
        with tempfile.NamedTemporaryFile("r") as listing, tempfile.NamedTemporaryFile() as start:
            list_headers = ["-header-include-file", listing.name, "-sys-header-deps"]
            command = ["clang-tidy", "--quiet", str(self._root / source), "--", *self._flags[source]]
            command += [word for flag in list_headers for word in ("-Xclang", flag)]
            result = subprocess.run(command, cwd=self._root, capture_output=True, text=True, errors="replace")
            if result.returncode != 0:
                return result.stdout or f"{source}: clang-tidy ended with status {result.returncode}\n{result.stderr}"
            inputs = {str(self._root / source), *listing.read().splitlines()}
            # A file that was saved meanwhile may not be the one that was checked.
            started = os.stat(start.name).st_mtime_ns
            if all(os.stat(path).st_mtime_ns <= started for path in inputs):
                self._record(source).write_text(json.dumps({self._portable(path): _digest(path) for path in inputs}))
        return ""
