"""Runs a stage's jobs side by side, within a number of cores and a deadline."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

Command = Sequence[str | Path]
ALL_CORES = 1 << 20
LOGGED_CHARACTERS = 100_000


@dataclass
class Result:
    status: str = "pass"  # Or fail, skip or unfinished.
    detail: str = ""
    # Timings and accuracies go here and never into `detail`, so that a simulator's can be left out.
    figures: dict[str, float] = field(default_factory=dict)
    facts: dict[str, object] = field(default_factory=dict)


class Stop(Exception):
    """Ends a job early, with this result."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.result = Result(status, detail)


@dataclass
class Output:
    status: int
    out: str
    err: str

    def failure(self) -> str:
        ending = f"was killed by signal {-self.status}" if self.status < 0 else f"exited with status {self.status}"
        return f"{ending}: {(self.out[-1500:] + self.err[-1500:]).strip()}"


def plain_text(file: IO[bytes]) -> str:
    """Without colours: mpirun gives its ranks a terminal."""
    file.seek(0)
    return re.sub(r"\x1b\[[0-9;]*m|\r", "", file.read().decode(errors="replace"))


def end_session(leader: subprocess.Popen[bytes]) -> None:
    """Ends all that a command started. mpirun gives each rank a process group, but they stay in its session."""
    if leader.poll() is None:
        leader.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            leader.wait(2)
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(entry.name)) == leader.pid:
                os.kill(int(entry.name), signal.SIGKILL)
    # A process that is stuck inside a driver cannot be killed.
    with contextlib.suppress(subprocess.TimeoutExpired):
        leader.wait(2)


@dataclass
class Shell:
    """Runs one job's commands in its own folder."""

    folder: Path
    environment: Mapping[str, str]
    deadline: float  # On the monotonic clock.
    cancelled: threading.Event = field(default_factory=threading.Event)
    log: list[str] = field(default_factory=list)

    def attempt(self, command: Command, **variables: str) -> Output:
        words = [str(word) for word in command]
        # Files, since a pipe stays open for as long as any descendant lives.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            process = subprocess.Popen(
                words,
                cwd=self.folder,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
            try:
                while process.poll() is None and time.monotonic() < self.deadline and not self.cancelled.wait(0.01):
                    pass
                status = process.poll()
            finally:
                end_session(process)
            output = Output(status or 0, plain_text(out), plain_text(err))
        self.log.append(f"$ {shlex.join(words)}\n{(output.out + output.err)[-LOGGED_CHARACTERS:]}")
        if status is None:
            raise Stop("unfinished", f"{Path(words[0]).name} was stopped at the time limit")
        return output

    def run(self, command: Command, **variables: str) -> str:
        """Fails the job unless the command succeeds, and returns its standard output."""
        output = self.attempt(command, **variables)
        if output.status != 0:
            raise Stop("fail", f"{Path(command[0]).name} {output.failure()}")
        return output.out


@dataclass
class Job:
    name: str
    run: Callable[[Shell], Result]
    cores: int = 1  # ALL_CORES also gives it the GPU to itself.
    share_of_time: float = 0.6  # Of the stage's limit, so that one hang leaves time for the other jobs.


def outcome_of(job: Job, shell: Shell) -> Result:
    try:
        return job.run(shell)
    except Stop as stop:
        return stop.result
    except Exception as error:  # Such as a missing program, or output that cannot be read.
        return Result("fail", f"{type(error).__name__}: {error}")


def run_jobs(
    jobs: Sequence[Job],
    environment: Mapping[str, str],
    cores: int,
    deadline: float,
    on_result: Callable[[Job, Result, str], None],
) -> None:
    """Starts the jobs in order. `on_result` gets each one's result and log, never on two threads at once."""
    changed = threading.Condition()
    cancelled = threading.Event()
    limit = deadline - time.monotonic()
    free = cores

    def work(job: Job, taken: int) -> None:
        nonlocal free
        try:
            with tempfile.TemporaryDirectory(prefix="tessera-", ignore_cleanup_errors=True) as folder:
                own = {**environment, "OMP_NUM_THREADS": str(taken), "XDG_CACHE_HOME": folder, "TMPDIR": folder}
                shell = Shell(Path(folder), own, min(deadline, time.monotonic() + limit * job.share_of_time), cancelled)
                result = outcome_of(job, shell)
            with changed:
                on_result(job, result, "\n".join(shell.log))
        finally:
            with changed:
                free += taken
                changed.notify()

    threads = []
    try:
        for job in jobs:
            wanted = min(job.cores, cores)
            with changed:
                while free < wanted:
                    changed.wait()
                if time.monotonic() >= deadline:
                    on_result(job, Result("unfinished", "not started within the time limit"), "")
                    continue
                free -= wanted
            threads.append(threading.Thread(target=work, args=(job, wanted)))
            threads[-1].start()
        with changed:
            changed.wait_for(lambda: free == cores)
    finally:
        cancelled.set()
        for thread in threads:
            thread.join()
