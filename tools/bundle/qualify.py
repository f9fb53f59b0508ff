#!/usr/bin/env python3
"""Qualifies this machine's GPU for Tessera, and writes report.json and log.txt.

The stages run in turn, each for less than nine minutes, and a failure stops nothing. A later call with the same --out
adds to the report. The exit status is 0 if all that ran passed or was skipped, 2 if nothing could run, and otherwise 1.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from host import ROOT, Host, examine
from jobs import Job, Result, Shell, Stop, run_jobs
from stages import STAGES, judge_speedrun

# This leaves time to end the jobs and write the report within nine minutes.
LONGEST_STAGE_SECONDS = 520
STATUSES = ("pass", "fail", "unfinished", "skip")
ALL_SEEDS = "all seeds"


class Report:
    """report.json, which is written again after every job so that a killed run loses little."""

    def __init__(self, folder: Path, host: Host, commit: str) -> None:
        self.path = folder / "report.json"
        self.log = folder / "log.txt"
        setting = {"commit": commit, "gpu": host.info["cuda:0"], "simulated": host.simulated}
        setting |= {"small": host.small, "data": host.data}
        earlier: Any = json.loads(self.path.read_text()) if self.path.exists() else {**setting, "stages": {}}
        for key, value in setting.items():
            if earlier.get(key) != value:
                raise Stop("fail", f"{self.path} has {key} {earlier.get(key)!r}, not {value!r}; give another --out")
        self.host = host
        self.stages: dict[str, dict[str, dict[str, Any]]] = earlier["stages"]
        self.head = {**setting, "notes": host.notes, "cores": host.cores, "info": host.info}
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, stage: str, job: str, result: Result, log: str) -> None:
        figures = {} if self.host.simulated else result.figures
        self.stages[stage][job] = dataclasses.asdict(dataclasses.replace(result, figures=figures))
        with self.log.open("a") as file:
            file.write(f"==== {stage}: {job}: {result.status}{' (simulated GPU)' * self.host.simulated}\n{log}\n")
        self.save()

    def save(self) -> None:
        for name, row in (bench := self.stages.get("bench", {})).items():
            if row["figures"] and (peer := bench.get(f"{name}, PyTorch", {}).get("figures")):
                row["figures"]["speedup"] = peer["step_ms"] / row["figures"]["step_ms"]
        if speedrun := self.stages.get("speedrun"):
            jobs = [row for name, row in speedrun.items() if name != ALL_SEEDS]
            speedrun[ALL_SEEDS] = dataclasses.asdict(judge_speedrun(self.host, jobs))
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps({**self.head, "stages": self.stages}, indent=1) + "\n")
        draft.replace(self.path)

    def table(self) -> str:
        rows = [(stage, name, row) for stage, jobs in self.stages.items() for name, row in jobs.items()]
        lines = [
            f"{stage}: {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in row["figures"].items())
            for stage, name, row in rows
            if row["figures"]
        ]
        for stage, name, row in rows:
            if "fallbacks" in (facts := row["facts"]):
                unchecked = ", ".join(check["name"] for check in facts["checks"] if check["status"] == "skip")
                lines.append(f"{stage}: {name}: fallbacks {facts['fallbacks']}; skipped {unchecked or 'nothing'}")
        skips = (f"{stage}: skipped: {row['detail'][:100]}" for stage, _, row in rows if row["status"] == "skip")
        lines += list(dict.fromkeys(skips))[:10]
        failures = [(stage, name, row["detail"]) for stage, name, row in rows if row["status"] == "fail"]
        lines += [f"{stage}: {name}: FAILED: {' '.join(why.split())[:160]}" for stage, name, why in failures[:10]]
        lines += ["", f"{'stage':<12}" + "".join(f"{status:>12}" for status in STATUSES)]
        for stage in STAGES:
            counts = Counter(row["status"] for row in self.stages.get(stage, {}).values())
            cells = "".join(f"{counts[status]:>12}" for status in STATUSES) if counts else f"{'not run':>12}"
            lines.append(f"{stage:<12}{cells}")
        notes: Any = self.head["notes"]
        return "\n".join([*lines, "", f"GPU: {self.head['gpu']}", *notes, f"Report: {self.path}"])


def run_stage(
    name: str, plan: Callable[[Host, Shell], Iterable[Job]], host: Host, shell: Shell, report: Report, resume: bool
) -> bool:
    """Ends by the shell's deadline, and says whether all went well."""
    jobs = list(plan(host, shell))
    earlier = report.stages.get(name, {}) if resume else {}
    waiting = dataclasses.asdict(Result("unfinished", "the script was stopped"))
    rows = report.stages[name] = {job.name: earlier.get(job.name, waiting) for job in jobs}
    report.save()
    pending = [job for job in jobs if rows[job.name]["status"] == "unfinished"]
    # What has not been tried goes first, or a job that hangs could use up every call.
    pending.sort(key=lambda job: "was stopped at" in rows[job.name]["detail"])
    run_jobs(
        pending,
        host.environment,
        host.cores,
        shell.deadline,
        lambda job, result, log: report.add(name, job.name, result, log),
    )
    return bool(rows) and all(row["status"] in ("pass", "skip") for row in rows.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="qualify", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("qualification"), help="a folder (default: qualification)")
    parser.add_argument("--data", type=Path, help="cifar-10-batches-bin or its parent (default: TESSERA_DATA)")
    parser.add_argument("--resume", action="store_true", help="run only the jobs that the report has not finished")
    parser.add_argument("--small", action="store_true", help="rehearse every stage at a scale that suits the simulator")
    parser.add_argument("--limit", type=float, default=LONGEST_STAGE_SECONDS, help="seconds a stage (default: 520)")
    arguments = parser.parse_args()
    if unknown := [stage for stage in arguments.stages if stage not in STAGES]:
        parser.error(f"'{unknown[0]}' is not a stage; use {', '.join(STAGES)}")
    if not 0 < arguments.limit <= LONGEST_STAGE_SECONDS:
        parser.error(f"--limit is {arguments.limit}; it must be above 0 and at most {LONGEST_STAGE_SECONDS}")
    if not (ROOT / "bundle.json").exists():
        parser.error("this script runs from an unpacked GPU bundle; `make gpu-bundle` makes one")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    # The jobs have sessions of their own, so only unwinding ends them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit("qualify: stopped by a signal; --resume carries on"))
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="tessera-") as folder:
        shell = Shell(Path(folder), os.environ, start + 120)
        try:
            host = examine(shell, arguments.data, arguments.small, len(os.sched_getaffinity(0)))
            report = Report(arguments.out.resolve(), host, json.loads((ROOT / "bundle.json").read_text())["commit"])
        except json.JSONDecodeError as error:
            print(f"qualify: {arguments.out}/report.json is not JSON ({error}); give another --out", file=sys.stderr)
            return 2
        except (Stop, OSError) as error:
            print(f"qualify: {error}", file=sys.stderr)
            return 2
        print("\n".join(host.notes), flush=True)
        verdicts = []
        for name in arguments.stages or STAGES:
            shell.deadline = start + arguments.limit
            verdicts.append(run_stage(name, STAGES[name], host, shell, report, arguments.resume))
            print(f"{name}: {'done' if verdicts[-1] else 'FAILED'} after {time.monotonic() - start:.0f} s", flush=True)
            start = time.monotonic()
    print(f"\n{report.table()}")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
