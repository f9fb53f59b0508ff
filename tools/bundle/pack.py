"""Packs a build into a GPU bundle: an archive, laid out as a checkout is, that qualifies a GPU on another machine."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAME = "tessera-gpu-bundle"
LARGEST_MIB = 50
EXAMPLES = ["custom_dataset", "custom_kernel", "inference"]
# What the script and the tests read.
SOURCES = [
    "docs/cli.md",
    "docs/qualifying.md",
    "examples/configs/*",
    "tests/distributed/*.sh",
    "tests/fixtures/**/*",
    "tests/release/flags.txt",
    "tests/simulated_gpu/run",
    "tools/bench/*.py",
    "tools/bundle/*.py",
]
# Libraries that the other machine must have, with all that they need: the C and C++ runtimes, NVIDIA's, MPI and curl.
ON_EVERY_HOST = re.compile(
    r"ld-linux.*|lib(c|m|mvec|dl|rt|pthread|stdc\+\+|gcc_s|cuda|cudart|cublas\w*|cudnn\w*|nvrtc|nccl|mpi|curl)\.so.*"
)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def spare_libraries(binaries: list[Path]) -> dict[str, Path]:
    """The shared libraries of other projects that these need, by the names that they are asked for."""
    found: dict[str, Path] = {}
    own = {path.name for path in binaries}
    pending = [path for path in binaries if not path.is_symlink()]
    while pending:
        binary = pending.pop()
        places = dict(re.findall(r"(\S+) => (/.*) \(0x", output_of("ldd", binary)))
        for name in re.findall(r"NEEDED\s+(\S+)", output_of("objdump", "-p", binary)):
            if name in own or name in found or ON_EVERY_HOST.fullmatch(name):
                continue
            if name not in places:
                sys.exit(f"pack: {binary} needs {name}, which was not found")
            found[name] = Path(places[name])
            pending.append(found[name])
    return found


def commit() -> str:
    try:
        return output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def lay_out(build: Path, bundle: Path) -> None:
    # A test program is named after its folder. The others are helpers, or test the simulator.
    folders = {path.name for pattern in ("tests/*/", "tests/core/*/") for path in ROOT.glob(pattern)}
    tests = sorted(path.name for path in build.glob("bin/test_*") if path.name.removeprefix("test_") in folders)
    programs = [build / "bin" / name for name in ["tessera", *tests, "test_job", *EXAMPLES]]
    binaries = [*programs, *build.glob("lib/*.so*"), *build.glob("simulated_gpu/*.so*")]
    for binary in binaries:
        copy = bundle / "build" / binary.relative_to(build)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if binary.is_symlink():
            copy.symlink_to(binary.readlink())
        else:
            subprocess.run(["strip", "--strip-unneeded", "-o", copy, binary], check=True)

    files = {f"spare/{name}": path for name, path in spare_libraries(binaries).items()}
    for pattern in SOURCES:
        if not (paths := [path for path in ROOT.glob(pattern) if path.is_file()]):
            sys.exit(f"pack: nothing matches {pattern}")
        files |= {str(path.relative_to(ROOT)): path for path in paths}
    for name, path in files.items():
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, bundle / name)
    (bundle / "qualify").symlink_to("tools/bundle/qualify.py")
    (bundle / "bundle.json").write_text(json.dumps({"commit": commit(), "tests": tests}) + "\n")


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder in which everything has been built")
    parser.add_argument("archive", type=Path, help="the .tar.gz to write")
    parser.add_argument("--largest", type=float, default=LARGEST_MIB, metavar="MIB", help="fail above this size (50)")
    arguments = parser.parse_args()
    arguments.archive.parent.mkdir(parents=True, exist_ok=True)
    arguments.archive.unlink(missing_ok=True)
    if not (arguments.build / "lib/libtessera_cuda.so").exists():
        sys.exit(f"pack: {arguments.build} has no CUDA backend; build it where the CUDA toolkit is installed")

    with tempfile.TemporaryDirectory() as folder:
        lay_out(arguments.build.resolve(), Path(folder, NAME))
        draft = Path(folder, "draft")
        with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
            archive.add(Path(folder, NAME), NAME, filter=without_owner)
        size = draft.stat().st_size / (1 << 20)
        if size > arguments.largest:
            sys.exit(f"pack: the bundle takes {size:.1f} MiB, and at most {arguments.largest:g} MiB are allowed")
        shutil.move(draft, arguments.archive)
    print(f"{arguments.archive}: {size:.1f} MiB")


if __name__ == "__main__":
    main()
