"""Kills the ranks of `tessera train --max-restarts` at random, and checks that it ends as an unbroken run does.

    kill_under_restarts.py build/bin/tessera --kills 300 --in-save 50 --simulator build/simulated_gpu/run

Nothing helps the job: its command is started once for each run. The kills are divided among several layouts. If a run
finishes before its layout's kills are spent, it is compared and another starts afresh.
"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from supervised import TINY_LLAMA, Job, language_flags, listed, write_tokens

SAVE_POLL_SECONDS = 0.0002
SAVING = "--steps 15 --checkpoint-every 3 --eval-every 6"
CPU_LAYOUTS = [
    SAVING,
    f"{SAVING} --ranks 4 --tp 2 --zero 3 --whole-tensor-size 0",
    f"{SAVING} --ranks 2 --zero 1 --optimizer muon --mode eager",
    f"{SAVING} --ranks 4 --pp 2 --zero 2 --micro-batch-size 1",
    f"{SAVING} --ranks 2 --zero 3 --lora-rank 2 --lora-dropout 0.1 --precision fp16 --recompute",
    "--steps 4 --checkpoint-every 0 --ranks 2",
    f"{SAVING} --ranks 4 --cp 2 --pp 2 --pp-schedule zbv --micro-batch-size 2",
    f"{SAVING} --ranks 2 --ep 2 --zero 1 --model {TINY_LLAMA.with_name('mixtral')}",
]
# Each rank is a process here, so a kill may hit any one of them.
GPU_LAYOUT = "--steps 4 --checkpoint-every 1 --ranks 2 --zero 1 --lora-rank 2 --eval-batches 0 --device cuda"


def unfinished_saves(out: Path) -> set[str]:
    """Returns the hidden names under which checkpoints and the final files are written."""
    names = listed(out / "checkpoints") | listed(out)
    return {name for name in names if name.startswith((".saving-", ".tessera-"))}


def results(out: Path) -> dict[str, object]:
    files = {file.name: file.read_bytes() for file in [out / "metrics.jsonl", *out.glob("*.safetensors")]}
    summary = json.loads((out / "summary.json").read_text())
    # Each attempt has an event file of its own.
    names = {"the files' names": {name for name in listed(out) if not name.startswith("events.")}}
    return files | names | {f"summary.json's {key}": summary.get(key) for key in ("steps", "loss", "test_loss")}


@dataclass
class Killer:
    start: Callable[[Path], Job]
    chance: random.Random
    kills: int
    in_save: int
    tally: Counter[str]
    # The longest wait before a kill. It adapts to the machine, so that about one wait in eight outlasts its run.
    horizon: float = 0
    # The longest wait from the start of a save to its kill. It adapts, so that most kills are in time.
    save_horizon: float = 0.002

    def wants_more(self) -> bool:
        return self.tally["kills"] < self.kills or self.tally["in_save"] < self.in_save

    def workers_in_save(self, job: Job, out: Path, old_saves: set[str]) -> list[int]:
        workers: list[int] = []

        def is_saving() -> bool:
            # Listing the processes may take longer than a save, so it comes first.
            workers[:] = job.workers()
            return bool(workers and unfinished_saves(out) - old_saves)

        job.wait_until(is_saving, SAVE_POLL_SECONDS)
        # Sleeping could give the core away for the rest of the save.
        moment = time.monotonic() + self.save_horizon * self.chance.random() ** 2
        while time.monotonic() < moment:
            pass
        return workers

    def workers_at_random_moment(self, job: Job) -> list[int]:
        moment = time.monotonic() + self.chance.uniform(0, self.horizon)
        self.horizon *= 1.04 if job.wait_until(lambda: time.monotonic() > moment) else 0.75
        return job.workers() if job.wait_until(job.workers) else []

    def kill_once(self, job: Job, out: Path) -> None:
        restarts = len(job.restarts())
        old_saves = unfinished_saves(out)
        kills_left = self.kills - self.tally["kills"]
        aims_at_save = self.chance.random() * kills_left < 1.5 * (self.in_save - self.tally["in_save"])
        workers = self.workers_in_save(job, out, old_saves) if aims_at_save else self.workers_at_random_moment(job)
        if not workers or not job.send(self.chance.choice(workers), signal.SIGKILL):
            return
        # A process that had all but exited does not count.
        if not job.wait_until(lambda: len(job.restarts()) > restarts):
            return
        if left := set(workers) & set(job.processes(zombies=True)):
            raise AssertionError(f"the processes {left} outlived their attempt:\n{job.err}")
        self.tally["kills"] += 1
        is_in_save = bool(unfinished_saves(out) - old_saves)
        self.tally["in_save"] += is_in_save
        if aims_at_save:
            self.save_horizon *= 1.2 if is_in_save else 0.5
        if self.tally["kills"] > 4 * self.kills + 20:
            raise AssertionError(f"only {self.tally['in_save']} of {self.tally['kills']} kills fell inside a save")

    def run(self, out: Path, is_killed: bool) -> dict[str, object]:
        kills_before = self.tally["kills"]
        job = self.start(out)
        try:
            while is_killed and self.wants_more() and job.process.poll() is None:
                self.kill_once(job, out)
            if (status := job.finish()) != 0:
                raise AssertionError(f"the job ended with status {status}:\n{job.out}{job.err}")
        finally:
            job.close()
        causes = job.restarts()
        if len(causes) != self.tally["kills"] - kills_before or not all("signal 9" in cause for cause in causes):
            raise AssertionError(f"{self.tally['kills'] - kills_before} kills do not explain these:\n{job.err}")
        self.tally["resumes"] += job.out.count("resuming from step")
        found = results(out)
        shutil.rmtree(out)
        return found

    def check(self, out: Path, wants_resume: bool) -> None:
        began = time.monotonic()
        expected = self.run(out, is_killed=False)
        self.horizon = (time.monotonic() - began) / 2
        while self.wants_more():
            found = self.run(out, is_killed=True)
            if wrong := [name for name in expected | found if found.get(name) != expected.get(name)]:
                raise AssertionError(f"after {self.tally['kills']} kills, {wrong} differ from the unbroken run's")
            self.tally["runs"] += 1
            if self.tally["runs"] > 10 * self.kills + 20:
                raise AssertionError("the job keeps finishing before it is killed")
            # A few kills may all come before the first checkpoint.
            if wants_resume and not self.tally["resumes"] and not self.wants_more() and self.kills < 100:
                self.kills += 3


def describe(tally: Counter[str]) -> str:
    return (
        f"{tally['kills']} kills, {tally['in_save']} inside a save; {tally['resumes']} resumes from a checkpoint; "
        f"{tally['runs']} finished runs bit-equal to the unbroken one"
    )


def check_layouts(options: argparse.Namespace, scratch: Path) -> Counter[str]:
    write_tokens(scratch / "tokens.bin")
    train = [options.program, "train", *language_flags(scratch / "tokens.bin"), "--max-restarts", "10000"]
    layouts: list[tuple[list[str], str]] = [([], f"{flags} --device cpu") for flags in CPU_LAYOUTS[: options.layouts]]
    if options.simulator:
        layouts.append(([options.simulator, "2"], GPU_LAYOUT))
    chance = random.Random(options.seed)
    total: Counter[str] = Counter()
    for index, (launcher, flags) in enumerate(layouts):

        def start(out: Path, command: tuple[str, ...] = (*launcher, *train, *flags.split())) -> Job:
            return Job([*command, "--out", out], scratch / "log")

        kills, in_save = ((count + index) // len(layouts) for count in (options.kills, options.in_save))
        killer = Killer(start, chance, kills, in_save, Counter())
        print(f"{flags}: ", end="", flush=True)
        killer.check(scratch / "run", wants_resume=index == 0)
        print(describe(killer.tally), flush=True)
        total += killer.tally
    if total["resumes"] == 0:
        raise AssertionError("no kill came after a checkpoint, so nothing was resumed; ask for more kills")
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="the tessera program")
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--in-save", type=int, default=50, help="kills that must leave a save unfinished")
    parser.add_argument("--layouts", type=int, default=len(CPU_LAYOUTS), help="how many of the CPU's layouts to use")
    parser.add_argument("--simulator", help="the GPU simulator's `run` script, for one more layout")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            total = check_layouts(options, Path(scratch))
    except AssertionError as error:
        print(f"kill_under_restarts: {error}", file=sys.stderr)
        return 1
    print(f"in all, {describe(total)}; no process was left behind")
    return 0


if __name__ == "__main__":
    sys.exit(main())
