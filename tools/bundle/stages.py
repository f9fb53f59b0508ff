"""What qualifying a GPU consists of. docs/qualifying.md describes each stage."""

import json
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from host import PROGRAMS, ROOT, TESSERA, Host
from jobs import ALL_CORES, Command, Job, Result, Shell, Stop

GPU_CASES = "[device]~[.],[cuda]~[.]"
GRAPH_CASES = re.compile(r"graph|fuse|\btun(e|ing)|both modes", re.IGNORECASE)
# A crash loses the rest of a process's cases, and each process pays for a context.
CASES_PER_JOB = 6
NOTHING_RAN = 77
WORKLOADS = ["mlp:128", "convnet:128", "resnet9:512", "vit:512", "vit-small:8", "vit-small:128"]
# Model, epochs, PyTorch's top-1 on CIFAR-10 with the same recipe, and how far below it a run may end.
ACCURACIES = [
    ("vit", 50, 0.811, 0.01),
    ("resnet9", 24, 0.937, 0.01),
    ("mlp", 20, 0.602, 0.01),
    ("convnet", 20, 0.714, 0.01),
    ("convnet", 3, 0.577, 0.02),
]
SPEEDRUN_SEEDS = 20
# A job that is stopped loses its seeds, and each job tunes its kernels anew.
SEEDS_PER_JOB = 4
SPEEDRUN_TOP1 = 0.94

# What a rehearsal keeps: cases that are quick on the simulator, and models cut down to a few seconds there.
SMALL_CASES = re.compile(
    r"a stream that waits|relu|A fused map equals|graph: temporaries|optimizers follow|Trainer follows"
    r"|every collective gives|The bundled models carry|checkpoint holds users|doctor passes"
)
SMALL_VIT = "--model vit --depth 6 --width 16 --heads 2 --patch-size 16"
SMALL_RUN = "--batch-size 4 --eval-batches 1 --eval-batch-size 4"


def skipped(name: str, reason: str) -> Job:
    return Job(name, lambda _: Result("skip", reason))


# Test programs


def list_cases(shell: Shell, program: str, spec: str) -> list[str]:
    # Catch2 2.13 exits with the number of cases, and Catch2 3 has another flag.
    output = shell.attempt([PROGRAMS / program, spec, "--list-test-names-only"])
    if "--list-test-names-only" in output.err:
        output = shell.attempt([PROGRAMS / program, spec, "--list-tests", "--verbosity", "quiet"])
    if output.status < 0 or output.err:
        raise Stop("fail", f"{program} {output.failure()}")
    return output.out.splitlines()


def run_cases(command: Command, names: list[str], variables: dict[str, str], shell: Shell) -> Result:
    spec = ",".join(re.sub(r'([\\,\[\]"~])', r"\\\1", name) for name in names)
    output = shell.attempt([*command, spec, "--device", "cuda"], **variables)
    facts: dict[str, object] = {"cases": names}
    tally = re.search(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", output.out, re.MULTILINE)
    if output.status not in (0, NOTHING_RAN) or not tally or "no usable GPU" in output.out:
        return Result("fail", output.failure(), facts=facts)
    if sum(map(int, tally.groups())) != len(names):
        return Result("fail", f"{len(names)} cases were named, but {tally[0]}", facts=facts)
    reasons = re.findall(r"^skipped .*", output.out, re.MULTILINE)
    return Result("pass" if output.status == 0 else "skip", "; ".join([tally[0], *reasons]), facts=facts)


def case_jobs(
    host: Host,
    shell: Shell,
    program: str,
    spec: str,
    keep: Callable[[str], object] = bool,
    prefix: Command = (),
    label: str = "",
    ranks: int = 0,
) -> Iterator[Job]:
    """Deals out the cases, so that neighbours, which tend to be slow together, run side by side."""
    if program == "test_cudnn" and host.simulated:
        yield skipped(program, f"{program} needs the real cuDNN and nvcc's kernels")
        return
    try:
        names = list(filter(keep, list_cases(shell, program, spec)))
    except Stop as stop:
        result = stop.result
        yield Job(f"{label}{program}", lambda _: result)
        return
    if host.small:
        names = list(filter(SMALL_CASES.search, names))[:2]
    command = [*prefix, PROGRAMS / program]
    variables = {}
    if ranks:
        command = [ROOT / "tests/distributed/cases_on_processes.sh", *command, "report"]
        variables = {"TESSERA_TEST_RANKS": str(ranks), "OMP_NUM_THREADS": "1"}
    count = math.ceil(len(names) / CASES_PER_JOB)
    for part in range(count):
        run = partial(run_cases, command, names[part::count], variables)
        yield Job(f"{label}{program} {part + 1}/{count}", run, cores=max(ranks, 1))


def test_programs() -> list[str]:
    programs: list[str] = json.loads((ROOT / "bundle.json").read_text())["tests"]
    return programs


# Training runs


@dataclass
class Run:
    losses: list[float]
    summary: dict[str, float]
    process_seconds: float


def train(host: Host, shell: Shell, flags: str, config: str = "") -> Run:
    out = shell.folder / f"run-{len(shell.log)}"
    command: list[str] = [str(TESSERA), "train", "--data", host.data, "--device", "cuda", "--out", str(out)]
    command += ["--config", str(ROOT / "examples/configs" / config)] if config else []
    start = time.monotonic()
    shell.run([*command, "--checkpoint-every", "0", *flags.split()])
    seconds = time.monotonic() - start
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    losses = [row["loss"] for row in rows if "loss" in row]
    if not losses or None in losses:
        raise Stop("fail", f"the loss is not finite with {flags}")
    return Run(losses, json.loads((out / "summary.json").read_text()), seconds)


def matches(
    host: Host, shared: str, reference: str, trial: str, bound: float, shell: Shell, config: str = ""
) -> Result:
    """Two runs of a few steps must have the same losses, within `bound` in relative norm."""
    expected = train(host, shell, f"{shared} {reference}", config)
    actual = train(host, shell, f"{shared} {trial}", config)
    if steps := actual.summary["skipped_steps"]:
        return Result("fail", f"{steps} steps overflowed and were skipped")
    error = math.dist(actual.losses, expected.losses) / math.hypot(*expected.losses)
    detail = f"the losses are {error:.1e} from those with {reference}; {bound} is allowed"
    return Result("pass" if error <= bound else "fail", detail)


def model_flags(host: Host, model: str) -> str:
    return SMALL_VIT if host.small and model == "vit" else f"--model {model}"


def few_steps(host: Host, model: str) -> str:
    size = "--steps 5 --batch-size 2" if host.small else "--steps 8 --batch-size 32"
    # With BatchNorm, two right runs soon drift apart at the usual rate.
    return f"{model_flags(host, model)} --recipe plain --eval-batches 0 {size}" + " --lr 0.001" * (model == "resnet9")


def learns(host: Host, model: str, epochs: int, lowest: float, shell: Shell) -> Result:
    length = f"--steps 2 {SMALL_RUN}" if host.small else f"--epochs {epochs}"
    run = train(host, shell, f"{model_flags(host, model)} {length}")
    figures = {key: run.summary[key] for key in ("top1", "train_seconds")}
    if host.small or host.simulated:
        return Result(detail=f"ran on {host.data}", figures=figures)
    if host.data != "cifar10":
        falls = statistics.mean(run.losses[len(run.losses) // 2 :]) < run.losses[0]
        return Result("pass" if falls else "fail", f"the loss on {host.data} must fall", figures)
    return Result("pass" if figures["top1"] >= lowest else "fail", f"top-1 must reach {lowest:.3f}", figures)


# The stages


def doctor(host: Host, prefix: Command, shell: Shell) -> Result:
    patience = ["--timeout", "300"] if prefix or host.simulated else []
    start = time.monotonic()
    output = shell.attempt([*prefix, TESSERA, "doctor", "--device", "cuda", "--json", *patience])
    lines = [line for line in output.out.splitlines() if line.startswith('{"checks"')]
    if not lines:
        return Result("fail", output.failure())
    checks = json.loads(lines[0])["checks"]
    failures = [f"{check['name']}: {check['detail']}" for check in checks if check["status"] == "fail"]
    passed = f"{sum(check['status'] == 'pass' for check in checks)} of {len(checks)} checks passed"
    detail = "; ".join([passed, *failures]) if failures or output.status == 0 else output.failure()
    figures = {} if prefix else {"seconds": time.monotonic() - start}
    # That row has a heading, and then a line for each.
    fallbacks = sum(check["detail"].count("\n") for check in checks if check["name"] == "fallbacks")
    return Result("pass" if output.status == 0 else "fail", detail, figures, {"checks": checks, "fallbacks": fallbacks})


def example(name: str, shell: Shell) -> Result:
    shell.run([PROGRAMS / name])
    return Result()


def basics(host: Host, shell: Shell) -> Iterator[Job]:
    yield Job("doctor", partial(doctor, host, ()), ALL_CORES)
    for model in ("convnet", "vit"):
        run = partial(matches, host, few_steps(host, model) + " --precision fp32", "--device cpu", "", 1e-4)
        yield Job(f"{model} against the CPU", run, cores=2)
        yield Job(f"{model} learns", partial(learns, host, model, 1, 0.2))
    for program in test_programs():
        yield from case_jobs(host, shell, program, GPU_CASES, lambda name: not GRAPH_CASES.search(name))
    # These check their own results.
    for name in ["custom_kernel", "inference", "custom_dataset"] if not (host.small or host.simulated) else []:
        yield Job(f"example {name}", partial(example, name))


def graphs(host: Host, shell: Shell) -> Iterator[Job]:
    for model in ["convnet", "vit"] if host.small else ["mlp", "convnet", "resnet9", "vit"]:
        for flags in ("--mode graph", "--mode eager --autotune", "--mode graph --autotune"):
            yield Job(f"{model} {flags}", partial(matches, host, few_steps(host, model), "--mode eager", flags, 1e-2))
    for program in test_programs():
        yield from case_jobs(host, shell, program, GPU_CASES, GRAPH_CASES.search)


def time_step(command: Command, shell: Shell) -> Result:
    row = json.loads(shell.run(command).splitlines()[-1])
    return Result(figures={key: row[key] for key in ("step_ms", "startup_s", "tflops", "peak_mib")})


def bench(host: Host, _: Shell) -> Iterator[Job]:
    """A process for each figure, so that peaks and start-up times are its own."""
    for workload in ["convnet:1"] if host.small else WORKLOADS:
        for ours, flags, theirs in (("eager", [], "eager"), ("graph", ["--autotune"], "compile")):
            command: Command = [TESSERA, "bench", workload, "--device", "cuda", "--json", "--mode", ours, *flags]
            yield Job(f"{workload} {ours}", partial(time_step, command), ALL_CORES, 0.2)
            command = [sys.executable, ROOT / "tools/bench/bench.py", workload, "--device", "cuda", "--modes", theirs]
            name = f"{workload} {ours}, PyTorch"
            reason = host.lacks("PyTorch")
            yield skipped(name, reason) if reason else Job(name, partial(time_step, command), ALL_CORES, 0.3)


def nccl(ranks: int, host: Host, shell: Shell) -> Iterator[Job]:
    if reason := host.lacks("mpirun"):
        yield skipped("test_distributed", reason)
        return
    # Eight ranks that share a GPU take about 0.1 s for a collective, so they run the cases that need that many.
    spec = "[ranks]~[.]"
    chosen = re.compile("collective|mesh|subgroups|8 ranks|three axes|Each schedule|^Random comb" if ranks == 8 else "")
    yield from case_jobs(
        host, shell, "test_distributed", spec, lambda name: chosen.search(name) and "all 144" not in name, ranks=ranks
    )


def scenarios(host: Host, shell: Shell) -> Iterator[Job]:
    shared = "--share-gpus --eval-batches 1 --eval-batch-size 8"
    if host.small:
        shared += f" {SMALL_VIT} --steps 2 --batch-size 4 --micro-batch-size 1 --eval-batches 0"
    one_rank = "--ranks 1 --tp 1 --pp 1 --zero 0 --mode eager"
    for config in sorted((ROOT / "examples/configs").glob("*.toml")):
        yield Job(config.stem, partial(matches, host, shared, one_rank, "", 1e-2, config=config.name), cores=4)
    yield from case_jobs(host, shell, "test_optim", "[slow][device]")


def sanitizer(host: Host, shell: Shell) -> Iterator[Job]:
    for tool in ("memcheck", "racecheck"):
        if reason := host.lacks("compute-sanitizer"):
            yield skipped(tool, reason)
            continue
        # One case runs out of memory on purpose, which is an API error.
        prefix = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
        yield Job(f"{tool} doctor", partial(doctor, host, [*prefix, "--target-processes", "all"]))
        yield from case_jobs(host, shell, "test_core", GPU_CASES, prefix=prefix, label=f"{tool} ")
        if tool == "memcheck":
            for program in ("test_autograd", "test_optim"):
                yield from case_jobs(host, shell, program, GPU_CASES, GRAPH_CASES.search, prefix, "memcheck ")
            if "test_cudnn" in test_programs():
                yield from case_jobs(host, shell, "test_cudnn", GPU_CASES, prefix=prefix, label="memcheck ")


def accuracy(host: Host, _: Shell) -> Iterator[Job]:
    for model, epochs, peer, margin in ACCURACIES[:: 4 if host.small else 1]:
        name = model if host.small else f"{model}, {epochs} epochs"
        yield Job(name, partial(learns, host, model, epochs, peer - margin), ALL_CORES)


def speedrun_seeds(host: Host, seeds: range, shell: Shell) -> Result:
    flags = "--model speedrun --mode graph --autotune"
    if host.small:
        flags += " --steps 1 --batch-size 2 --eval-batches 1 --eval-batch-size 1 --tta none"
    runs = [train(host, shell, f"{flags} --seed {seed}") for seed in seeds]
    records = [
        {
            "seed": seed,
            "top1": run.summary["top1"],
            "train_seconds": run.summary["train_seconds"],
            "process_seconds": run.process_seconds,
        }
        for seed, run in zip(seeds, runs, strict=True)
    ]
    return Result(detail=f"ran on {host.data}", facts={} if host.simulated else {"runs": records})


def speedrun(host: Host, _: Shell) -> Iterator[Job]:
    seeds = range(1 if host.small else SPEEDRUN_SEEDS)
    for first in seeds[::SEEDS_PER_JOB]:
        part = seeds[first : first + SEEDS_PER_JOB]
        yield Job(f"seeds {first} to {part[-1]}", partial(speedrun_seeds, host, part), ALL_CORES)


def judge_speedrun(host: Host, jobs: list[dict[str, Any]]) -> Result:
    """The verdict on all seeds, from the report's rows for the stage's jobs."""
    for status, words in (("fail", "failed"), ("unfinished", "are unfinished")):
        if any(job["status"] == status for job in jobs):
            return Result(status, f"there is no mean, as some seeds {words}")
    if host.simulated:
        return Result(detail=f"ran on {host.data}")
    runs = [run for job in jobs for run in job["facts"]["runs"]]
    scores = [run["top1"] for run in runs]
    figures = {
        "top1": statistics.mean(scores),
        "top1_deviation": statistics.pstdev(scores),
        "train_seconds": statistics.median(run["train_seconds"] for run in runs),
        # Each job starts with an empty cache, so most runs but not all are warm.
        "cold_process_seconds": runs[0]["process_seconds"],
        "process_seconds": statistics.median(run["process_seconds"] for run in runs),
    }
    if host.small or host.data != "cifar10":
        return Result(detail=f"ran on {host.data}", figures=figures)
    status = "pass" if figures["top1"] >= SPEEDRUN_TOP1 else "fail"
    return Result(status, f"the mean top-1 of {len(runs)} seeds must reach {SPEEDRUN_TOP1}", figures)


STAGES: dict[str, Callable[[Host, Shell], Iterator[Job]]] = {
    "basics": basics,
    "graphs": graphs,
    "bench": bench,
    "nccl-2": partial(nccl, 2),
    "nccl-4": partial(nccl, 4),
    "nccl-8": partial(nccl, 8),
    "scenarios": scenarios,
    "sanitizer": sanitizer,
    "accuracy": accuracy,
    "speedrun": speedrun,
}
