"""Trains under the real torchrun or the real srun of a one-node Slurm, and compares each job with one rank on the CPU.

    real_launchers.py torchrun|slurm TESSERA [--torch FOLDER] [--simulator RUN] [--report FILE] [-k PATTERN]

Both launchers listen on every interface, so the tests run in a network namespace that has only loopback. A process
namespace ends every daemon with the script. GPUs are simulated. `tools/dev/setup launchers` installs the launchers.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

SKIPPED = 77
PATIENCE_SECONDS = 300
GPUS = 4
TRAINING = (
    "train --model mlp --data shapes --steps 4 --batch-size 16 --eval-batches 2 --eval-batch-size 16 "
    "--checkpoint-every 0 --precision fp32 --mode eager"
)
# The second address is for getaddrinfo's AI_ADDRCONFIG, which does not count the first.
# bash stays as process 1, to reap the orphans.
ISOLATED = (
    *("unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c"),
    'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && "$@"; exit $?',
    "isolated",
)

options = argparse.Namespace()


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(0.1)


def listening_ports() -> set[int]:
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}


class Process:
    """A command that runs in the background, with its output in a file."""

    def __init__(self, command: Sequence[object], variables: Mapping[str, str] | None = None) -> None:
        descriptor, name = tempfile.mkstemp(dir=".", suffix=".log")
        self.log = Path(name)
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            env={**os.environ, **(variables or {})},
        )
        os.close(descriptor)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def finish(self, succeeds: bool = True) -> str:
        try:
            self.process.wait(PATIENCE_SECONDS)
        finally:
            self.stop()
        if (self.process.returncode == 0) != succeeds:
            raise AssertionError(f"{self.process.args!r} ended with {self.process.returncode}:\n{self.output()}")
        return self.output()

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Job:
    """One `tessera train`, which has a folder of its own."""

    def __init__(self, flags: str) -> None:
        self.out = Path(tempfile.mkdtemp(dir=".")).resolve() / "run"
        self.command = [str(options.tessera), *TRAINING.split(), "--out", str(self.out), *flags.split()]

    def losses(self) -> list[float]:
        lines = [json.loads(line) for line in (self.out / "metrics.jsonl").read_text().splitlines()]
        return [line["loss"] if "loss" in line else line["test_loss"] for line in lines]

    def ranks(self) -> int:
        return len(json.loads((self.out / "summary.json").read_text())["ranks"])


class LauncherTest(unittest.TestCase):
    references: ClassVar[dict[int, list[float]]] = {}

    def start(self, command: Sequence[object], variables: Mapping[str, str] | None = None) -> Process:
        process = Process(command, variables)
        self.addCleanup(process.stop)
        return process

    def on_gpus(self) -> list[object]:
        if options.simulator is None:
            self.skipTest("this build has no simulated GPU")
        return [options.simulator, GPUS]

    def assert_as_one_rank(self, job: Job, ranks: int, seed: int = 0) -> None:
        if seed not in self.references:
            alone = Job(f"--device cpu --seed {seed}")
            self.start(alone.command).finish()
            self.references[seed] = alone.losses()
        self.assertEqual(job.ranks(), ranks)
        self.assertEqual(len(job.losses()), 5)
        for loss, expected in zip(job.losses(), self.references[seed], strict=True):
            self.assertTrue(math.isclose(loss, expected, rel_tol=1e-4), f"{loss} is not {expected}")


class Torchrun(LauncherTest):
    def torchrun(self, flags: str, command: Sequence[object], variables: Mapping[str, str] | None = None) -> Process:
        launcher = [*self.on_gpus(), options.torch / "bin/torchrun", *flags.split(), "--no-python"]
        return self.start([*launcher, *command], {"PYTHONPATH": str(options.torch), **(variables or {})})

    def test_standalone(self) -> None:
        job = Job("--device cuda --zero 3")
        self.torchrun("--standalone --nproc-per-node 2", job.command).finish()
        self.assert_as_one_rank(job, 2)

    def test_two_nodes_that_each_see_one_gpu(self) -> None:
        job = Job("--device cuda")
        flags = "--nnodes 2 --master-addr 127.0.0.1 --master-port 29400 --node-rank"
        nodes = [self.torchrun(f"{flags} {node}", job.command, {"CUDA_VISIBLE_DEVICES": str(node)}) for node in (0, 1)]
        for node in nodes:
            node.finish()
        self.assert_as_one_rank(job, 2)

    def test_jobs_on_neighbouring_ports(self) -> None:
        """Each torchrun starts while the earlier jobs' ranks 0 are listening, and then all the ranks 1 call at once."""
        gate = Path("gate").resolve()
        gated = ["sh", "-c", '[ "$RANK" = 0 ] || until [ -e "$0" ]; do sleep 0.1; done; exec "$@"', gate]
        jobs: list[tuple[Job, Process]] = []
        # The first has its store on the port that the second would try first.
        for seed, port in enumerate((29601, 29500, 29501)):
            job = Job(f"--device cuda --seed {seed}")
            launcher = self.torchrun(f"--nproc-per-node 2 --master-port {port}", [*gated, *job.command])
            jobs.append((job, launcher))
            wait_until(
                lambda: len(listening_ports()) == 2 * len(jobs) or jobs[-1][1].process.poll() is not None,
                "a store and a rank 0 to listen",
            )
        gate.touch()
        for seed, (job, launcher) in enumerate(jobs):
            # There is no DNS here, so a store cannot name even its own client.
            complaints = [
                line for line in launcher.finish().splitlines() if "[c10d]" in line and "hostname" not in line
            ]
            self.assertEqual(complaints, [])
            self.assert_as_one_rank(job, 2, seed)

    def test_cpu_ranks_are_refused(self) -> None:
        output = self.torchrun("--standalone --nproc-per-node 2", Job("--device cpu").command).finish(succeeds=False)
        self.assertIn("start the program with mpirun -n 2", output)


class Slurm(LauncherTest):
    @classmethod
    def setUpClass(cls) -> None:
        folder = Path("slurm").resolve()
        for name in ("state", "spool"):
            (folder / name).mkdir(parents=True)
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").symlink_to("/dev/null")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
        # No plugin here uses cgroups, but that of version 2 would set some up regardless.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        settings = f"""ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            TmpFS={folder}
            MailProg=/bin/true
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            GresTypes=gpu
            NodeName=localhost NodeAddr=127.0.0.1 CPUs={GPUS} Gres=gpu:{GPUS}
            PartitionName=all Nodes=localhost Default=YES"""
        (folder / "slurm.conf").write_text("".join(line.strip() + "\n" for line in settings.splitlines()))
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

        files = {"socket": "munge", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        munged = ["munged", "--foreground", *(f"--{flag}={folder / name}" for flag, name in files.items())]
        cls.start_daemon(munged, (folder / "munge").exists)
        cls.start_daemon(["slurmctld", "-D"], lambda: 6817 in listening_ports())
        cls.start_daemon(["slurmd", "-D"], lambda: "idle\n" in Process(["sinfo", "-h", "-o", "%T"]).finish())

    @classmethod
    def start_daemon(cls, command: list[str], is_ready: Callable[[], bool]) -> None:
        daemon = Process(command)
        cls.addClassCleanup(daemon.stop)
        wait_until(lambda: daemon.process.poll() is not None or is_ready(), command[0])
        if daemon.process.poll() is not None:
            raise AssertionError(f"{command[0]} ended:\n{daemon.output()}")

    def srun(self, flags: str, command: Sequence[object]) -> Process:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
        return self.start([*self.on_gpus(), "srun", *flags.split(), *command], address)

    def test_cpu_ranks_over_pmix(self) -> None:
        if "MPIEXEC" not in os.environ:
            self.skipTest("MPIEXEC does not name Open MPI's launcher; CTest sets it")
        if "pmix" not in self.start(["srun", "--mpi=list"]).finish():
            self.skipTest("this Slurm has no PMIx")
        job = Job("--device cpu --zero 1")
        # As in mpirun.sh.
        mpi = {"pml": "ob1", "btl": "self,vader", "btl_vader_single_copy_mechanism": "none"}
        variables = {f"OMPI_MCA_{name}": value for name, value in mpi.items()}
        self.start(["srun", "--ntasks=2", "--mpi=pmix", *job.command], variables).finish()
        self.assert_as_one_rank(job, 2)

    def test_tasks_that_see_all_the_gpus(self) -> None:
        job = Job("--device cuda --zero 3")
        self.srun(f"--ntasks={GPUS} --gpus-per-node={GPUS}", job.command).finish()
        self.assert_as_one_rank(job, GPUS)

    def test_one_gpu_for_each_task(self) -> None:
        job = Job("--device cuda")
        self.srun("--ntasks=2 --gpus-per-task=1", job.command).finish()
        self.assert_as_one_rank(job, 2)

    def test_tasks_that_all_call_their_gpu_number_0(self) -> None:
        """The simulator hides the other GPUs, as Slurm does with ConstrainDevices=yes."""
        confine = 'TESSERA_SIMULATED_HIDDEN_GPUS=$CUDA_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES=0 exec "$@"'
        job = Job("--device cuda")
        # Slurm 23.11 and later do not set this variable.
        command = ["env", "-u", "SLURM_GPUS_PER_TASK", "sh", "-c", confine, "confined", *job.command]
        self.srun("--ntasks=2 --gpus-per-task=1", command).finish()
        self.assert_as_one_rank(job, 2)

    def test_two_tasks_on_one_gpu_are_refused(self) -> None:
        output = self.srun("--ntasks=2 --gpus-per-node=1", Job("--device cuda").command).finish(succeeds=False)
        self.assertIn("ranks 0 and 1 would both use GPU", output)

    def test_two_jobs_with_one_master_port(self) -> None:
        gate = Path("gate").resolve()
        gated = ["sh", "-c", '[ "$SLURM_PROCID" = 0 ] || until [ -e "$0" ]; do sleep 0.1; done; exec "$@"', gate]
        jobs = [Job(f"--device cuda --seed {seed}") for seed in (0, 1)]
        steps = [self.srun("--ntasks=2 --gpus-per-task=1", [*gated, *job.command]) for job in jobs]
        wait_until(
            lambda: {29500, 29601} <= listening_ports() or any("tessera: " in step.output() for step in steps),
            "both ranks 0 to listen",
        )
        gate.touch()
        for seed, (job, step) in enumerate(zip(jobs, steps, strict=True)):
            step.finish()
            self.assert_as_one_rank(job, 2, seed)

    def in_interactive_shell(self, prefix: Sequence[object], flags: str, job: Job) -> None:
        srun = [*prefix, "srun", *flags.split(), "--pty", "bash", "-c", shlex.join(job.command) + "; exit $?"]
        # srun ignores --pty unless it has a terminal itself.
        self.start(["script", "--return", "--command", shlex.join(map(str, srun)), "/dev/null"]).finish()

    def test_cpu_ranks_inside_an_interactive_shell(self) -> None:
        for mpi in ("none", "pmi2"):
            job = Job("--device cpu --ranks 8")
            self.in_interactive_shell([], f"--mpi={mpi}", job)
            self.assert_as_one_rank(job, 8)

    def test_gpu_ranks_inside_an_interactive_shell(self) -> None:
        job = Job(f"--device cuda --ranks {GPUS}")
        self.in_interactive_shell(self.on_gpus(), f"--gpus={GPUS} --ntasks=1", job)
        self.assert_as_one_rank(job, GPUS)


def obstacle() -> str | None:
    """Why the tests cannot run here."""
    programs = ["ip"] + (["munged", "slurmctld", "slurmd", "srun"] if options.launcher == "slurm" else [])
    if missing := [program for program in programs if shutil.which(program) is None]:
        return f"{', '.join(missing)} cannot be found; run tools/dev/setup launchers"
    if options.launcher == "torchrun" and not (options.torch / "bin/torchrun").exists():
        return f"{options.torch} has no torchrun; run tools/dev/setup launchers"
    if os.geteuid() != 0:
        return "network namespaces need root"
    if subprocess.run([*ISOLATED, "true"], capture_output=True, check=False).returncode != 0:
        return "this system allows no network or process namespaces"
    return None


def report(passed: int, failed: int, reasons: list[str]) -> int:
    """Writes what the test programs write, and returns the exit status."""
    lines = [f"skipped {reasons.count(reason)} cases: {reason}\n" for reason in sorted(set(reasons))]
    text = "".join(lines) + f"{passed} passed, {failed} failed, {len(reasons)} skipped\n"
    print(text, end="")
    if options.report is not None:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text(text)
    return 1 if failed else 0 if passed else SKIPPED


def main() -> int:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher", choices=["torchrun", "slurm"])
    parser.add_argument("tessera", type=path)
    parser.add_argument("--torch", type=path, default=Path(__file__).resolve().parents[2] / "build/torch")
    parser.add_argument("--simulator", type=path)
    parser.add_argument("--report", type=path)
    parser.add_argument("-k", dest="pattern", default="")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.parse_args(namespace=options)
    loader = unittest.TestLoader()
    loader.testNamePatterns = [f"*{options.pattern}*"]
    tests = loader.loadTestsFromTestCase(Slurm if options.launcher == "slurm" else Torchrun)

    if not options.isolated:
        os.environ["PATH"] += ":/usr/sbin"
        if reason := obstacle():
            return report(0, 0, [reason] * tests.countTestCases())
        # The tests may themselves run in a job, whose cluster they must not find.
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SRUN", "PMI"))}
        own.pop("CUDA_VISIBLE_DEVICES", None)
        os.execvpe(ISOLATED[0], [*ISOLATED, sys.executable, "-B", *sys.argv, "--isolated"], own)

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o711)  # munged insists that everyone can reach its socket.
        os.chdir(folder)
        os.environ.update(TMPDIR=folder, OMP_WAIT_POLICY="passive")
        result = unittest.TextTestRunner(verbosity=2).run(tests)
    failed = len(result.failures) + len(result.errors)
    reasons = [reason for _, reason in result.skipped]
    return report(max(0, result.testsRun - failed - len(reasons)), failed, reasons)


if __name__ == "__main__":
    sys.exit(main())
