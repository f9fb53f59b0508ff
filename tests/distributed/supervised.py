"""Starts jobs with restarts, and finds their processes, for the tests that kill them."""

import contextlib
import os
import random
import signal
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.002
PATIENCE_SECONDS = 120
TINY_LLAMA = Path(__file__).resolve().parents[1] / "fixtures/language/llama"


def write_tokens(path: Path) -> None:
    """Writes tokens that all the tiny models have, in llm.c's format, which is the data that opens fastest."""
    tokens = random.Random(0).choices(range(61), k=2000)
    path.write_bytes(struct.pack(f"<256i{len(tokens)}H", 20240520, 1, len(tokens), *[0] * 253, *tokens))


def language_flags(tokens: Path) -> list[str]:
    flags = "--seq-len 8 --batch-size 4 --holdout 0.1 --eval-batches 1 --precision fp32 --deterministic --threads 1"
    return ["--model", str(TINY_LLAMA), "--data", str(tokens), *flags.split()]


def listed(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))
    except FileNotFoundError:
        return set()


class Job:
    """A command in a session of its own, so that its processes can be told from all others, orphans included."""

    def __init__(self, command: list[Any], log: Path, **options: Any) -> None:
        self.out_file = log.with_suffix(".out")
        self.err_file = log.with_suffix(".err")
        with self.out_file.open("wb") as out, self.err_file.open("wb") as err:
            options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, **options}
            self.process = subprocess.Popen([str(word) for word in command], start_new_session=True, **options)

    @property
    def out(self) -> str:
        return self.out_file.read_text(errors="replace")

    @property
    def err(self) -> str:
        return self.err_file.read_text(errors="replace")

    def end_input(self, last_bytes: bytes = b"") -> None:
        if self.process.stdin and not self.process.stdin.closed:
            with self.process.stdin as pipe:
                pipe.write(last_bytes)

    def restarts(self) -> list[str]:
        return [line.split(": ", 1)[1] for line in self.err.splitlines() if ": restart " in line]

    def status(self, field: str) -> str:
        """Returns a field of the supervisor's /proc/PID/status."""
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return dict(line.split(":", 1) for line in lines)[field].strip()

    def processes(self, zombies: bool = False) -> dict[int, int]:
        """Returns the parent of each process in the session."""
        parents = {}
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self.process.pid:
                    state, parent = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[:2]
                    if zombies or state != "Z":
                        parents[pid] = int(parent)
        return parents

    def workers(self) -> list[int]:
        """Returns the attempt's process, and then its children."""
        parents = self.processes()
        return sorted(set(parents) - {self.process.pid}, key=lambda pid: (parents[pid] != self.process.pid, pid))

    def send(self, pid: int, number: int) -> bool:
        """Signals a process only if it is this job's. Returns whether it was still there."""
        try:
            handle = os.pidfd_open(pid)
        except ProcessLookupError:
            return False
        try:
            if os.getsid(pid) != self.process.pid:
                return False
            signal.pidfd_send_signal(handle, number)
            return True
        except ProcessLookupError:
            return False
        finally:
            os.close(handle)

    def wait_until(self, condition: Callable[[], Any], interval: float = POLL_SECONDS) -> bool:
        """Returns False if the job ends first."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None:
                return bool(condition())
            if time.monotonic() > deadline:
                raise AssertionError(f"the job makes no progress:\n{self.out}{self.err}")
            time.sleep(interval)
        return True

    def finish(self) -> int:
        """Returns the exit status. It fails if any process is left, even as a zombie."""
        status = self.process.wait(PATIENCE_SECONDS)
        if left := self.processes(zombies=True):
            raise AssertionError(f"the processes {list(left)} were left behind:\n{self.out}{self.err}")
        return status

    def close(self) -> None:
        for pid in self.processes():
            self.send(pid, signal.SIGKILL)
        self.process.wait()
        self.end_input()
