"""What the machine under test has, and the environment in which the bundle's programs run there."""

import ctypes
import importlib.util
import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from jobs import Shell, Stop

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "build/bin"
TESSERA = PROGRAMS / "tessera"


@dataclass
class Host:
    environment: dict[str, str]
    info: dict[str, str]  # From `tessera info`.
    data: str  # cifar10 or shapes.
    notes: list[str]
    small: bool
    cores: int

    @property
    def simulated(self) -> bool:
        return "simulated" in self.info["cuda:0"].lower()

    def lacks(self, tool: str) -> str | None:
        """Why PyTorch, mpirun or compute-sanitizer cannot be used, if it cannot."""
        found = importlib.util.find_spec("torch") if tool == "PyTorch" else self.which(tool)
        if not found:
            return f"{tool} is not installed"
        if tool == "mpirun":
            return None if self.info["MPI"].startswith("Open MPI") else f"the tests need Open MPI: {self.info['MPI']}"
        return f"{tool} cannot use a simulated GPU" if self.simulated else None

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.environment["PATH"])


def link_missing_libraries(folder: Path) -> list[str]:
    """Links in only those spare libraries that the machine lacks, since its own programs would get them too."""
    missing = []
    for library in sorted((ROOT / "spare").iterdir()):
        try:
            ctypes.CDLL(library.name)
        except OSError:
            (folder / library.name).symlink_to(library)
            missing.append(library.name)
    return missing


def cudnn_versions(shell: Shell, library: str) -> tuple[int, int] | None:
    """cuDNN's version and its CUDA's major version. A process can load only one cuDNN, so another one asks."""
    code = "import ctypes, sys; c = ctypes.CDLL(sys.argv[1]); print(c.cudnnGetVersion(), c.cudnnGetCudartVersion())"
    output = shell.attempt([sys.executable, "-c", code, library])
    if output.status != 0:
        return None
    version, runtime = output.out.split()
    return int(version), int(runtime) // 1000


def newer_cudnn(shell: Shell) -> Path | None:
    """The folder of the cuDNN that came with PyTorch, if that is newer than the system's and for the same CUDA."""
    package = importlib.util.find_spec("nvidia")
    for place in (package.submodule_search_locations or []) if package else []:
        library = Path(place, "cudnn/lib/libcudnn.so.9")
        if library.exists() and (theirs := cudnn_versions(shell, str(library))):
            system = cudnn_versions(shell, library.name)
            if system is None or (theirs[0] > system[0] and theirs[1] == system[1]):
                return library.parent
    return None


def find_cifar(given: Path | None) -> Path | None:
    """The folder that holds cifar-10-batches-bin."""
    named = given or os.environ.get("TESSERA_DATA")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tessera")
    for place in [Path(named), Path(named).resolve().parent] if named else [cache]:
        if (place / "cifar-10-batches-bin/test_batch.bin").exists():
            return place.resolve()
    if given:
        raise Stop("fail", f"--data: {given} neither is nor holds cifar-10-batches-bin")
    return None


def examine(shell: Shell, data: Path | None, small: bool, cores: int) -> Host:
    """Leaves links in the shell's folder, which must therefore outlive the host. Raises Stop if there is no GPU."""
    environment = {**shell.environment, "TESSERA_OFFLINE": "1"}
    environment["PATH"] = f"{environment.get('PATH', os.defpath)}:/usr/local/cuda/bin"
    notes = []
    folders = [str(ROOT / "build/lib"), str(shell.folder), environment.get("LD_LIBRARY_PATH", "")]
    if missing := link_missing_libraries(shell.folder):
        notes.append(f"The bundle supplies {', '.join(missing)}.")
    if cudnn := newer_cudnn(shell):
        folders.insert(0, str(cudnn))
        notes.append(f"cuDNN comes from {cudnn}.")
    environment["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))

    environment.pop("TESSERA_DATA", None)
    if cifar := find_cifar(data):
        environment["TESSERA_DATA"] = str(cifar)
    else:
        notes.append("CIFAR-10 was not found, so training uses `shapes` and no accuracy is held to a target.")

    shell.environment = environment
    info = json.loads(shell.run([TESSERA, "info", "--json"]))
    if "cuda:0" not in info:
        raise Stop("fail", f"there is no usable GPU. CUDA: {info['CUDA']}")
    host = Host(environment, info, "cifar10" if cifar else "shapes", notes, small, cores)
    if host.simulated:
        notes.insert(0, "The GPU is simulated. This is not a GPU run, and it reports no timings or accuracies.")
    if small:
        notes.append("This is a rehearsal at small scale, which does not qualify a GPU.")
    return host
