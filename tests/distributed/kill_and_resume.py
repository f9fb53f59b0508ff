"""Kills a training command again and again, and checks that it ends bit-equal to an unbroken run.

    kill_and_resume.py --kills 50 --in-save 10 -- build/bin/resumable_training {out}

The command must resume by itself from {out}/checkpoints, print the step that it resumed from, and end by writing
{out}/model.safetensors. If a run finishes before the kills are spent, it is compared and another starts afresh.
"""

import argparse
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 0.0002


class CheckFailedError(Exception):
    pass


def checkpoint_names(out: Path) -> list[str]:
    try:
        return os.listdir(out / "checkpoints")
    except FileNotFoundError:
        return []


def newest_step(out: Path) -> int | None:
    matches = (re.fullmatch(r"step-(\d+)(\.replaced)?", name) for name in checkpoint_names(out))
    return max((int(match[1]) for match in matches if match), default=None)


def saves_under_way(out: Path) -> set[str]:
    return {name for name in checkpoint_names(out) if name.startswith(".saving-")}


class Attempt:
    """One start of the command, in a process group of its own so that a kill reaches every rank."""

    def __init__(self, options: argparse.Namespace, out: Path) -> None:
        self.out = out
        self.start_step = newest_step(out)
        self.leftovers = saves_under_way(out)
        self.log = out.with_suffix(".log")
        self.pattern: str = options.resumed_pattern
        self.deadline: float = time.monotonic() + options.timeout
        with self.log.open("wb") as log:
            command = [word.replace("{out}", str(out)) for word in options.command]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def is_saving(self) -> bool:
        return bool(saves_under_way(self.out) - self.leftovers)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Also returns when the command ends."""
        while self.process.poll() is None and not condition():
            if time.monotonic() > self.deadline:
                raise CheckFailedError(f"the command ran past its time limit:\n{self.output()}")
            time.sleep(POLL_SECONDS)

    def wait_for(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def finish(self) -> None:
        self.wait_for(self.deadline - time.monotonic())
        self.wait_until(lambda: False)

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def check(self) -> bool:
        """Returns whether the command got far enough to say where it resumed."""
        if self.process.returncode not in (0, -signal.SIGKILL):
            raise CheckFailedError(f"the command failed with status {self.process.returncode}:\n{self.output()}")
        if self.start_step is not None and (newest_step(self.out) or 0) < self.start_step:
            raise CheckFailedError(f"step {self.start_step} was published, and is gone")
        match = re.search(self.pattern, self.output())
        went_on = self.process.returncode == 0 or self.is_saving() or newest_step(self.out) != self.start_step
        if match is None and not went_on:
            return False
        resumed = int(match[1]) if match else None
        if resumed != self.start_step:
            raise CheckFailedError(
                f"it resumed from {resumed}, but the newest step was {self.start_step}:\n{self.output()}"
            )
        return resumed is not None


@dataclass
class Pace:
    """In seconds, from the unbroken run."""

    until_first_save: float
    one_save: float
    between_saves: float


@dataclass
class Tally:
    kills: int = 0
    in_save: int = 0
    resumes: int = 0
    runs: int = 0


def run_unbroken(options: argparse.Namespace, out: Path) -> Pace:
    attempt = Attempt(options, out)
    times = [time.monotonic()]
    try:
        attempt.wait_until(lambda: attempt.is_saving() or newest_step(out) is not None)
        times.append(time.monotonic())
        attempt.wait_until(lambda: newest_step(out) is not None)
        times.append(time.monotonic())
        first = newest_step(out)
        attempt.wait_until(lambda: newest_step(out) != first)
        times.append(time.monotonic())
        attempt.finish()
    finally:
        attempt.kill()
    attempt.check()
    if newest_step(out) == first:
        raise CheckFailedError("the command must publish at least two checkpoints")
    return Pace(times[1] - times[0], times[2] - times[1], times[3] - times[2])


def run_with_kills(options: argparse.Namespace, out: Path, pace: Pace, chance: random.Random, tally: Tally) -> None:
    while True:
        kills_left = options.kills - tally.kills
        saves_left = options.in_save - tally.in_save
        attempt = Attempt(options, out)
        try:
            if kills_left <= 0 and saves_left <= 0:
                attempt.finish()
            elif chance.random() * kills_left < 2 * saves_left:
                attempt.wait_until(attempt.is_saving)
                # The square favours early moments, since the length of a save varies.
                time.sleep(pace.one_save * chance.random() ** 2)
            else:
                attempt.wait_for(chance.uniform(0, pace.until_first_save + 3 * pace.between_saves))
        finally:
            attempt.kill()
        tally.resumes += attempt.check()
        if attempt.process.returncode == 0:
            return
        tally.kills += 1
        tally.in_save += attempt.is_saving()
        if tally.kills > 4 * (options.kills + options.in_save):
            raise CheckFailedError(f"only {tally.in_save} of {tally.kills} kills fell inside a save")


def check_command(options: argparse.Namespace, scratch: Path) -> Tally:
    pace = run_unbroken(options, scratch / "unbroken")
    expected = (scratch / "unbroken" / options.result).read_bytes()
    chance = random.Random(options.seed)
    tally = Tally()
    while tally.kills < options.kills or tally.in_save < options.in_save:
        out = scratch / "killed"
        run_with_kills(options, out, pace, chance, tally)
        if (out / options.result).read_bytes() != expected:
            raise CheckFailedError(f"after {tally.kills} kills, {options.result} differs from the unbroken run's")
        shutil.rmtree(out)
        tally.runs += 1
        if tally.runs > 4 * options.kills:
            raise CheckFailedError("the command keeps finishing before it is killed; give it more steps")
    if tally.resumes == 0:
        raise CheckFailedError("no kill came after a published step, so nothing was resumed; ask for more kills")
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--in-save", type=int, default=10, help="kills that must leave a save unfinished")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each start of the command")
    parser.add_argument("--result", default="model.safetensors", help="the file to compare, within {out}")
    parser.add_argument("--resumed-pattern", default=r"(?i)resum\w+ (?:from|at|after) step (\d+)")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    if not any("{out}" in word for word in options.command):
        parser.error("the command must name its folder as {out}")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            tally = check_command(options, Path(scratch))
    except (CheckFailedError, OSError) as error:
        print(f"kill_and_resume: {error}", file=sys.stderr)
        return 1
    print(
        f"{tally.kills} kills, {tally.in_save} inside a save; {tally.resumes} resumes from the newest step; "
        f"{tally.runs} finished runs bit-equal to the unbroken one"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
