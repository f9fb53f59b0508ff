"""Tests `RunOptions::max_restarts` and `--max-restarts` on whole processes.

    restarts_test.py build/bin [UNITTEST ARGUMENTS]

Under the GPU simulator, or on two GPUs, `restarts_test.py build/bin Gpus` tests ranks that are processes.
"""

import fcntl
import json
import os
import shutil
import signal
import sys
import tempfile
import termios
import time
import unittest
from pathlib import Path
from typing import Any

from supervised import Job, language_flags, listed, write_tokens

KILLED = "the job's process died: it was killed by signal 9 (Killed)"
# Longer than the time within which a second request counts as an echo of the first.
AFTER_ECHO_SECONDS = 0.25


class JobTest(unittest.TestCase):
    programs = Path()

    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.started = 0

    def start(self, command: list[Any], **options: Any) -> Job:
        self.started += 1
        job = Job(command, self.folder / f"log-{self.started}", cwd=self.folder, **options)
        self.addCleanup(job.close)
        return job

    def wait(self, job: Job, condition: Any) -> None:
        self.assertTrue(job.wait_until(condition), job.out + job.err)

    def wait_for_relay(self, job: Job) -> None:
        """Returns once the supervisor has passed on the signals that it was sent, and their echoes are over."""
        self.wait(job, lambda: int(job.status("ShdPnd"), 16) == 0)
        # It sleeps once in each round.
        sleeps = int(job.status("voluntary_ctxt_switches"))
        self.wait(job, lambda: int(job.status("voluntary_ctxt_switches")) >= sleeps + 3)
        time.sleep(AFTER_ECHO_SECONDS)

    def check(self, job: Job, status: int, restarts: int, *texts: str) -> None:
        ended = job.finish()
        output = job.out + job.err
        self.assertEqual((ended, len(job.restarts())), (status, restarts), output)
        for text in texts:
            self.assertIn(text, output)

    def check_same(self, first: str, second: str, *names: str) -> None:
        for name in names:
            self.assertEqual((self.folder / first / name).read_bytes(), (self.folder / second / name).read_bytes())

    def check_orphans_end(self, job: Job) -> None:
        job.process.kill()
        job.process.wait()
        deadline = time.monotonic() + 30
        while job.processes() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertEqual(job.processes(), {})


class Library(JobTest):
    """The job takes 12 steps, and saves after steps 5 and 10."""

    def job(self, arguments: str, **options: Any) -> Job:
        return self.start([self.programs / "test_restarts", *arguments.split()], **options)

    def waiting_job(self, arguments: str, **options: Any) -> Job:
        job = self.job(arguments, **options)
        self.wait(job, lambda: "waiting" in job.out)
        return job

    def test_a_trainer_resumes_by_itself_after_each_kind_of_failure(self) -> None:
        for ranks in (1, 2):
            self.check(self.job(f"whole{ranks} trainer {ranks} 0 60"), 0, 0)
            job = self.job(f"broken{ranks} trainer {ranks} 9 60 kill@2 orphan@6 crash@7 exit@8 throw@9 kill@11")
            self.check(job, 0, 6)
            self.assertEqual(job.out, "attempt 6 began at step 10\n")
            causes = job.restarts()
            self.assertEqual(causes[0], f"restart 1 of 9, after step 2: {KILLED}")
            self.assertIn("after step 7: the job's process died: it was killed by signal 14", causes[2])
            self.assertIn("after step 8: the job's process died: it exited with status 3", causes[3])
            self.assertRegex(causes[4], "after step 9: .*a bug")
            self.check_same(f"whole{ranks}", f"broken{ranks}", "run/model.safetensors", "run/metrics.jsonl")

    def test_a_hand_written_loop_resumes_and_its_saves_count_as_progress(self) -> None:
        self.check(self.job("whole own 2 0 60"), 0, 0)
        job = self.job("broken own 2 9 60 throw@2 throw@3 throw@6 throw@7 throw@11")
        self.check(job, 0, 5, "attempt 5 began at step 10", "restart 4 of 9, after step 5: rank 1 failed: a bug")
        self.check_same("whole", "broken", "model.safetensors")

    def test_a_job_that_hangs_is_restarted_and_one_that_is_slow_is_not(self) -> None:
        # On a busy machine, a healthy job's save can take more than a second.
        expected = {
            "1 3 4 hang@7": "after step 7: the job hung: it ran no operation for 5.4 s",
            "1 3 4 hang@0": "restart 1 of 3: the job hung: it used no CPU time for 5.4 s",
            "2 3 4 hang@7": "after step 7: rank 1 stalled",
            "2 3 4 stop@7": "after step 7: the job's process is stopped",
            "1 3 4 stop@99": "after step 12: the job's process is stopped",
            "1 3 4 compute@7": "",
            "1 3 4 report@7": "",
        }
        jobs = [(self.job(f"run{index} trainer {words}"), expected[words]) for index, words in enumerate(expected)]
        suspended = self.waiting_job("suspended trainer 1 3 4 wait@7")
        os.killpg(suspended.process.pid, signal.SIGSTOP)
        for job, cause in jobs:
            self.check(job, 0, 1 if cause else 0, cause)
        suspended.end_input()
        os.killpg(suspended.process.pid, signal.SIGCONT)
        self.check(suspended, 0, 0)

    def test_bad_input_is_not_retried(self) -> None:
        for ranks in (1, 2):
            job = self.job(f"run{ranks} trainer {ranks} 9 60 input@7")
            self.check(job, 2, 0, "InputError: ", "a bad file")
            self.assertEqual(job.err, "")
        self.check(self.job("run trainer 1 9 60 input@0"), 2, 0, "InputError: a bad file")
        self.check(self.job("run trainer 1 -1 60"), 2, 0, "max_restarts is -1")
        self.check(self.job("run trainer 1 3 0"), 2, 0, "the time-out is 0 s")

    def test_three_failures_at_one_step_end_the_job(self) -> None:
        reason = "there is no restart, because the job has failed 3 times in a row"
        self.check(self.job("a trainer 1 9 60" + " throw@7" * 9), 1, 2, f"{reason} after step 7", "logic_error: a bug")
        self.check(self.job("b trainer 2 9 60 crash@7 kill@6 exit@7 crash@7"), 1, 3, f"(Alarm clock); {reason}")
        self.check(self.job("c trainer 1 9 60" + " crash@0" * 9), 1, 2, f"{reason} without reporting a step")

    def test_kills_and_failures_at_other_steps_are_no_repeats(self) -> None:
        self.check(self.job("a trainer 1 9 60" + " kill@0" * 4 + " kill@3" * 4), 0, 8, "attempt 8 began at step 0")
        self.check(self.job("b trainer 1 9 60 crash@3 crash@3 crash@2 crash@2 crash@3"), 0, 5)

    def test_the_limit_holds(self) -> None:
        reason = "there is no restart, because the job has reached its limit of 2 restarts"
        self.check(self.job("a trainer 1 2 60 kill@1 kill@2 kill@3"), 1, 2, f"error: {KILLED}; {reason}")
        self.check(self.job("b trainer 1 2 60 kill@1 kill@2 throw@3"), 1, 2, reason, "logic_error: a bug")

    def test_a_restart_takes_over_nothing_that_the_first_attempt_would_not(self) -> None:
        self.check(self.job("old trainer 1 0 60"), 0, 0)
        self.check(self.job("old trainer 1 3 60 kill@0"), 2, 1, "already holds a run")
        shutil.rmtree(self.folder / "old/run")
        self.check(self.job("old trainer 1 3 60 kill@2"), 2, 1, "cannot save step 5")

    def test_the_program_goes_on_in_the_attempt(self) -> None:
        job = self.job("a twice 1 3 60 kill@7")
        self.check(job, 0, 1)
        self.assertEqual(job.out, "attempt 0 began at step 0\nattempt 1 began at step 12\nattempt 1 began at step 5\n")
        self.check(self.job("b twice 1 1 60 kill@7 kill@8"), 1, 1, f"test_restarts: {KILLED}; there is no restart")
        self.check(self.job("c trainer 1 3 60 exit@99"), 3, 0)
        self.check(self.job("d trainer 1 3 60 crash@99"), -signal.SIGALRM, 0)

    def test_a_job_after_one_that_failed_for_good_is_run_and_restarted(self) -> None:
        job = self.job("run sweep 1 1 60 kill@7")
        self.check(job, 0, 2, "the first job failed: the job's process died", "attempt 1 began at step 5")

    def test_an_attempt_with_no_step_left_still_gives_the_final_loss(self) -> None:
        self.check(self.job("run trainer 1 3 60 kill@99"), 0, 1)
        summary = json.loads((self.folder / "run/run/summary.json").read_text())
        last = json.loads((self.folder / "run/run/metrics.jsonl").read_text().splitlines()[-1])
        self.assertEqual((summary["restarts"], summary["resumed_from"], summary["loss"]), (1, 12, last["loss"]))

    def test_each_attempt_reads_the_input_file_from_its_start(self) -> None:
        (self.folder / "input").write_text("first\nsecond\n")
        with (self.folder / "input").open() as lines:
            self.check(self.job("run trainer 1 3 60 read@2 read@3", stdin=lines), 0, 2, "read first\nread first\n")

    def test_a_request_to_the_whole_group_counts_once_however_late_it_is_relayed(self) -> None:
        job = self.waiting_job("run trainer 2 3 60 wait@7")
        job.process.send_signal(signal.SIGSTOP)
        os.killpg(job.process.pid, signal.SIGTERM)
        time.sleep(AFTER_ECHO_SECONDS)
        job.process.send_signal(signal.SIGCONT)
        self.wait_for_relay(job)
        job.end_input()
        self.check(job, 0, 0, "signal 15 at step 7")
        self.assertIn("step-00000007", listed(self.folder / "run/checkpoints"))

    def test_ctrl_c_arrives_once_and_the_terminal_can_be_read(self) -> None:
        keyboard, terminal = os.openpty()
        self.addCleanup(os.close, keyboard)
        self.addCleanup(os.close, terminal)
        job = self.waiting_job(
            "run own 1 3 60 count@7", stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        )
        # Two signals that are pending together would merge, so the supervisor is made late.
        job.process.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        time.sleep(AFTER_ECHO_SECONDS)
        job.process.send_signal(signal.SIGCONT)
        self.wait_for_relay(job)
        os.write(keyboard, b"\n")
        self.check(job, 0, 0, "1 interrupts")

    def test_nothing_restarts_after_a_request_to_stop(self) -> None:
        unguarded = self.waiting_job("a own 1 3 60 wait@7")
        unguarded.process.terminate()
        self.check(unguarded, -signal.SIGTERM, 0)

        twice, killed = (self.waiting_job(f"{name} trainer 1 3 60 wait@7") for name in "bc")
        twice.process.terminate()
        killed.process.terminate()
        self.wait_for_relay(twice)
        self.wait_for_relay(killed)
        twice.process.send_signal(signal.SIGINT)
        killed.send(killed.workers()[0], signal.SIGKILL)
        self.check(twice, -signal.SIGINT, 0)
        self.check(killed, 1, 0, "there is no restart, because the job was asked to stop")

    def test_signals_that_the_program_ignores_change_nothing(self) -> None:
        def ignore() -> None:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        job = self.waiting_job("run trainer 1 3 60 wait@7", preexec_fn=ignore)
        job.process.send_signal(signal.SIGHUP)
        self.wait_for_relay(job)
        job.send(job.workers()[0], signal.SIGKILL)
        self.check(job, 0, 1, KILLED, "attempt 1 began at step 5")

    def test_the_ranks_die_with_their_supervisor(self) -> None:
        job = self.waiting_job("run trainer 2 3 60 wait@7")
        self.assertEqual(len(job.workers()), 1)
        self.check_orphans_end(job)

    def test_under_a_launcher_nothing_restarts(self) -> None:
        job = self.job("run trainer 0 3 60 kill@7", env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"})
        self.check(job, -signal.SIGKILL, 0)


class ProgramTest(JobTest):
    device = "cpu"

    def train(self, flags: str, **options: Any) -> Job:
        tokens = self.folder / "tokens.bin"
        if not tokens.exists():
            write_tokens(tokens)
        command = [self.programs / "tessera", "train", *language_flags(tokens), "--device", self.device]
        return self.start([*command, *flags.split()], **options)

    def steps(self, out: str = "run") -> list[int]:
        file = self.folder / out / "metrics.jsonl"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [line["step"] for line in map(json.loads, lines) if "lr" in line]

    def kill_after(self, job: Job, steps: int, out: str = "run", worker: int = 0) -> None:
        """Returns once the next attempt has begun."""
        self.wait(job, lambda: len(self.steps(out)) >= steps and len(job.workers()) > worker)
        restarts = len(job.restarts())
        job.send(job.workers()[worker], signal.SIGKILL)
        self.wait(job, lambda: len(job.restarts()) > restarts)

    def stop_and_check(self, job: Job, restarts: int, *texts: str, out: str = "run") -> None:
        target = len(self.steps(out)) + 2
        self.wait(job, lambda: len(self.steps(out)) >= target)
        job.process.terminate()
        self.check(job, 1, restarts, "SIGTERM stopped the run", *texts)
        steps = self.steps(out)
        self.assertEqual(steps, list(range(1, len(steps) + 1)))
        self.assertIn(f"step-{len(steps):08}", listed(self.folder / out / "checkpoints"))


class Program(ProgramTest):
    ENDLESS = "--steps 1e9 --checkpoint-every 2 --max-restarts 3"

    def test_a_run_keeps_its_folder_and_its_piped_configuration(self) -> None:
        job = self.train("--steps 1e9 --config /dev/stdin")
        job.end_input(b"max-restarts = 3\ncheckpoint-every = 2\nranks = 2\n")
        self.kill_after(job, 5, "runs/llama-1")
        self.stop_and_check(job, 1, KILLED, "resuming from step", out="runs/llama-1")
        self.assertEqual(listed(self.folder / "runs"), {"llama-1"})
        self.assertEqual(job.out.count("2 ranks"), 2)
        self.assertIn("\nmax-restarts = 3\n", (self.folder / "runs/llama-1/config.toml").read_text())

    def test_a_run_without_the_flag_does_not_mention_it(self) -> None:
        self.check(self.train("--steps 1 --out run"), 0, 0)
        for name in ("config.toml", "summary.json"):
            self.assertNotRegex((self.folder / "run" / name).read_text(), 'max-restarts|"restarts"')

    def test_the_folder_stays_locked_between_attempts(self) -> None:
        job = self.train(f"{self.ENDLESS} --out run")
        self.kill_after(job, 3)
        self.wait(job, job.workers)
        job.process.send_signal(signal.SIGSTOP)
        self.wait(job, lambda: not any(job.send(pid, signal.SIGKILL) for pid in job.workers()))
        self.check(self.train(f"{self.ENDLESS} --out run --resume"), 2, 0, "another process is writing")
        job.process.send_signal(signal.SIGCONT)
        self.stop_and_check(job, 2)

    def test_a_restart_is_refused_a_folder_that_the_job_never_had(self) -> None:
        self.check(self.train("--steps 2 --out other"), 0, 0)
        job = self.train(f"{self.ENDLESS} --out run")
        self.wait(job, job.workers)
        job.send(job.workers()[0], signal.SIGSTOP)
        if (self.folder / "run").exists():
            self.skipTest("the attempt took its folder before it could be stopped")
        shutil.copytree(self.folder / "other", self.folder / "run")
        job.send(job.workers()[0], signal.SIGKILL)
        self.check(job, 2, 1, "run already holds a run")
        self.check_same("other", "run", "metrics.jsonl", "model.safetensors")

    def test_what_a_dead_attempt_wrote_neither_blocks_the_next_nor_piles_up(self) -> None:
        job = self.train("--steps 1e9 --checkpoint-every 0 --max-restarts 3 --out run")
        self.wait(job, self.steps)
        (self.folder / "run/model.safetensors").write_text("unfinished")
        abandoned, in_use = (f".tessera-{pid}-0.tmp" for pid in (job.workers()[0], os.getpid()))
        for name in (abandoned, in_use):
            (self.folder / "run" / name).touch()
        self.kill_after(job, 1)
        self.stop_and_check(job, 1, "starting afresh")
        self.assertEqual(listed(self.folder / "run") & {abandoned, in_use, "earlier-1"}, {in_use})

    def test_the_weights_of_a_run_that_is_extended_are_kept_once(self) -> None:
        self.check(self.train("--steps 2 --out run"), 0, 0)
        weights = (self.folder / "run/model.safetensors").read_bytes()
        job = self.train(f"{self.ENDLESS} --out run --resume")
        self.kill_after(job, 0)
        self.kill_after(job, 4)
        self.stop_and_check(job, 2)
        self.assertEqual([file.read_bytes() for file in self.folder.glob("run/earlier-*/model.safetensors")], [weights])

    def test_bad_input_and_divergence_are_not_retried(self) -> None:
        for flags, status, text in [
            ("--max-restarts -1", 2, "--max-restarts: -1 is out of range"),
            ("--max-restarts 3 --data missing.bin", 2, "missing.bin"),
            ("--max-restarts 3 --tp 3", 2, "3"),
            ("--max-restarts 3 --recipe plain --lr 1e30 --steps 20 --nan-patience 2", 1, "the loss became"),
        ]:
            job = self.train(f"{flags} --out run")
            self.check(job, status, 0, text)
            self.assertEqual(len(job.err.splitlines()), 1, job.err)

    def test_a_finished_run_reports_its_restarts(self) -> None:
        job = self.train("--steps 2 --max-restarts 3 --out run")
        self.check(job, 0, 0)
        self.assertEqual(job.err, "")
        self.assertEqual(json.loads((self.folder / "run/summary.json").read_text())["restarts"], 0)
        self.check(self.start([self.programs / "tessera", "train", "--out", "run", "--resume"]), 0, 0, "has already")

    def test_under_a_launcher_the_flag_only_warns(self) -> None:
        job = self.train("--steps 1 --max-restarts 3 --out run", env=os.environ | {"RANK": "0", "WORLD_SIZE": "1"})
        self.check(job, 0, 0, "--max-restarts has no effect under torchrun")


class Gpus(ProgramTest):
    device = "cuda"
    ENDLESS = "--steps 1e9 --checkpoint-every 1 --ranks 2 --lora-rank 2 --max-restarts 3 --out run"

    def test_either_rank_may_die(self) -> None:
        job = self.train(self.ENDLESS)
        self.kill_after(job, 2, worker=1)
        self.kill_after(job, 4, worker=0)
        self.stop_and_check(job, 2, "rank 1 died: it was killed by signal 9", KILLED, "resuming from step")

    def test_the_ranks_die_with_their_supervisor(self) -> None:
        job = self.train(self.ENDLESS)
        self.wait(job, self.steps)
        self.assertEqual(len(job.workers()), 2)
        self.check_orphans_end(job)


if __name__ == "__main__":
    JobTest.programs = Path(sys.argv.pop(1)).resolve()
    unittest.main(defaultTest=["Library", "Program"])
