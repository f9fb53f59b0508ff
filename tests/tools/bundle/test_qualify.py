"""The GPU bundle's script, on jobs that need no GPU."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from pathlib import Path
from unittest import mock

import host
import stages
from jobs import Job, Output, Result, Shell, Stop
from qualify import Report, run_stage


def command_job(name: str, script: str, **options: float) -> Job:
    return Job(name, lambda shell: Result(detail=shell.run(["sh", "-c", script])), **options)


def timed_job(name: str, step_ms: float) -> Job:
    return Job(name, lambda _: Result(figures={"step_ms": step_ms}))


def is_running(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


class QualifyTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.host = host.Host(dict(os.environ), {"cuda:0": "NVIDIA H100"}, "cifar10", [], small=False, cores=1)

    def shell(self, seconds: float = 300) -> Shell:
        return Shell(self.folder, os.environ, time.monotonic() + seconds)

    def run_jobs(self, stage: str, jobs: list[Job], seconds: float = 300, resume: bool = False) -> bool:
        self.report = Report(self.folder, self.host, "abc")
        return run_stage(stage, lambda *_: jobs, self.host, self.shell(seconds), self.report, resume)

    def saved(self, stage: str, key: str = "status") -> dict[str, object]:
        jobs = json.loads((self.folder / "report.json").read_text())["stages"][stage]
        return {name: job[key] for name, job in jobs.items()}

    def test_a_failure_stops_nothing(self) -> None:
        jobs = [
            command_job("exits", "echo why >&2; exit 3"),
            command_job("dies", "kill -9 $$"),
            Job("absent", lambda shell: Result(detail=shell.run(["./no-such-program"]))),
            command_job("works", "true"),
        ]
        self.assertFalse(self.run_jobs("basics", jobs))
        self.assertEqual(list(self.saved("basics").values()), ["fail", "fail", "fail", "pass"])
        self.assertIn("exits: FAILED: sh exited with status 3: why", self.report.table())
        self.assertIn("killed by signal 9", self.saved("basics", "detail")["dies"])

    def test_the_limit_ends_a_job_with_its_descendants_and_resume_carries_on(self) -> None:
        record = self.folder / "pid"
        stubborn = f"trap '' TERM; bash -c 'set -m; sleep 600 & echo $! >{record}; wait'"
        jobs = [command_job("a", "true"), command_job("b", stubborn, share_of_time=1), command_job("c", "true")]
        self.assertFalse(self.run_jobs("basics", jobs, seconds=3))
        self.assertEqual(self.saved("basics"), {"a": "pass", "b": "unfinished", "c": "unfinished"})

        again = [command_job("a", "false"), command_job("b", "true"), command_job("c", "true")]
        self.assertTrue(self.run_jobs("basics", again, resume=True))
        self.assertFalse(is_running(int(record.read_text())))
        self.assertFalse(self.run_jobs("basics", again))

    def test_jobs_fill_the_cores_and_an_exclusive_one_runs_alone(self) -> None:
        self.host.cores = 3
        meeting = threading.Barrier(3, timeout=60)
        running = set()

        def meet(_: Shell) -> Result:
            running.add(threading.get_ident())
            meeting.wait()
            time.sleep(0.05)
            running.remove(threading.get_ident())
            return Result()

        alone = Job("alone", lambda shell: Result(detail=f"{len(running)} {shell.environment['OMP_NUM_THREADS']}"), 99)
        self.assertTrue(self.run_jobs("basics", [*(Job(name, meet) for name in "abc"), alone]))
        self.assertEqual(self.saved("basics", "detail")["alone"], "0 3")

    def test_a_later_call_adds_to_the_report_of_the_same_gpu_only(self) -> None:
        self.run_jobs("basics", [command_job("a", "true")])
        self.run_jobs("bench", [timed_job("mlp:128 eager", 0.5), timed_job("mlp:128 eager, PyTorch", 1.5)])
        self.assertEqual(self.saved("basics"), {"a": "pass"})
        self.assertEqual(self.saved("bench", "figures")["mlp:128 eager"], {"step_ms": 0.5, "speedup": 3})
        self.host.info["cuda:0"] = "NVIDIA H200"
        self.assertRaisesRegex(Stop, "H100.*H200.*another --out", self.run_jobs, "bench", [])

    def test_a_simulator_gives_no_figures(self) -> None:
        self.host.info["cuda:0"] = "Simulated GPU"
        self.run_jobs("bench", [timed_job("mlp:128 eager", 0.5)])
        self.assertEqual(self.saved("bench", "figures"), {"mlp:128 eager": {}})
        self.assertNotIn("step_ms", self.report.table())

    def test_the_table_counts_the_doctors_fallbacks_and_names_its_skips(self) -> None:
        for fallbacks, count in (("no operation left its fast path", 0), ("these left their fast paths:\na\nb", 2)):
            checks = [
                {"name": "convolution", "status": "skip", "detail": "cuDNN has no engine"},
                {"name": "fallbacks", "status": "pass", "detail": fallbacks},
            ]
            with mock.patch.object(Shell, "attempt", return_value=Output(0, json.dumps({"checks": checks}), "")):
                self.run_jobs("basics", [next(stages.basics(self.host, self.shell()))])
            self.assertIn(f"basics: doctor: fallbacks {count}; skipped convolution", self.report.table())

    def test_missing_tools_are_skips(self) -> None:
        self.host.environment["PATH"] = str(self.folder)
        for stage, tool in (("nccl-4", "mpirun"), ("sanitizer", "compute-sanitizer")):
            self.assertTrue(self.run_jobs(stage, list(stages.STAGES[stage](self.host, self.shell()))))
            self.assertEqual(set(self.saved(stage).values()), {"skip"})
            self.assertIn(f"{stage}: skipped: {tool} is not installed", self.report.table())

    def test_runs_are_held_to_their_bounds(self) -> None:
        def verdict(judge: object, *runs: stages.Run) -> str:
            with mock.patch("stages.train", side_effect=runs):
                return judge(self.shell()).status

        def run(losses: list[float], top1: float = 0) -> stages.Run:
            return stages.Run(losses, {"skipped_steps": 0, "top1": top1, "train_seconds": 1}, 2)

        def match(shell: Shell) -> Result:
            return stages.matches(self.host, "", "", "", 1e-2, shell)

        self.assertEqual(verdict(match, run([3, 4]), run([3, 4.04])), "pass")
        self.assertEqual(verdict(match, run([3, 4]), run([3, 4.06])), "fail")
        vit = next(stages.accuracy(self.host, self.shell())).run
        self.assertEqual(verdict(vit, run([2, 1], 0.802)), "pass")
        self.assertEqual(verdict(vit, run([2, 1], 0.8)), "fail")
        self.host.data = "shapes"
        self.assertEqual(verdict(vit, run([2, 1])), "pass")
        self.assertEqual(verdict(vit, run([2, 3])), "fail")

    def test_the_speedrun_keeps_finished_seeds_and_is_judged_by_the_mean_of_all(self) -> None:
        def attempt(scores: list[float], resume: bool = False) -> tuple[bool, list[int]]:
            """Runs out of time at the first seed without a score."""
            trained = []

            def train(_host: host.Host, _shell: Shell, flags: str) -> stages.Run:
                if (seed := int(flags.split()[-1])) >= len(scores):
                    raise Stop("unfinished", "tessera was stopped at the time limit")
                trained.append(seed)
                return stages.Run([1], {"top1": scores[seed], "train_seconds": 1}, 2)

            jobs = list(stages.speedrun(self.host, self.shell()))
            with mock.patch("stages.train", train):
                return self.run_jobs("speedrun", jobs, resume=resume), trained

        scores = [0.939] * 10 + [0.942] * 10
        self.assertEqual(attempt(scores[:9]), (False, list(range(9))))
        self.assertEqual(attempt(scores, resume=True), (True, list(range(8, 20))))
        self.assertAlmostEqual(self.report.stages["speedrun"]["all seeds"]["figures"]["top1"], 0.9405)
        self.assertFalse(attempt([0.941] * 10 + [0.938] * 10)[0])
        self.assertIn("all seeds: FAILED: the mean top-1 of 20 seeds must reach 0.94", self.report.table())
        self.assertEqual(attempt(scores, resume=True), (False, []))
        attempt([1] * 19)
        self.assertEqual(self.saved("speedrun")["all seeds"], "unfinished")

        (self.folder / "report.json").unlink()
        self.host.info["cuda:0"] = "Simulated GPU"
        self.assertTrue(attempt([0.123] * 20)[0])
        self.assertNotIn("0.123", (self.folder / "report.json").read_text())

    @unittest.skipUnless(shutil.which("c++"), "needs a C++ compiler")
    def test_pytorchs_cudnn_is_taken_if_it_is_newer_and_for_the_same_cuda(self) -> None:
        def build(folder: Path, version: int, runtime: int) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            code = f"int cudnnGetVersion() {{ return {version}; }} int cudnnGetCudartVersion() {{ return {runtime}; }}"
            command = ["c++", "-xc", "-", "-shared", "-fPIC", "-o", folder / "libcudnn.so.9"]
            subprocess.run(command, input=code, text=True, check=True)

        build(self.folder / "system", 91400, 13000)
        shell = self.shell()
        shell.environment = {**os.environ, "LD_LIBRARY_PATH": str(self.folder / "system")}
        theirs = self.folder / "nvidia/cudnn/lib"
        for version, runtime, expected in ((91900, 13010, theirs), (91000, 13000, None), (91900, 12080, None)):
            build(theirs, version, runtime)
            with mock.patch.object(sys, "path", [str(self.folder)]):
                self.assertEqual(host.newer_cudnn(shell), expected)
