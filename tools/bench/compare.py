"""Times Tessera and PyTorch in turn, and prints the table of docs/performance.md for each precision.

    python tools/bench/compare.py --threads 2 mlp:128 convnet:128 resnet9:32 vit:32 llama:2

Run it with a Python that has PyTorch, or name one with --python. A shared machine's speed drifts, so each round times
all the programs back to back. The peer is the PyTorch mode with the lowest median, and the speedup is the median of the
rounds' ratios. Above 1, Tessera is faster.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

HERE = Path(__file__).resolve().parent
OURS = "Tessera"


@dataclass
class Run:
    step_ms: float
    startup_s: float
    tflops: float | None
    peak_mib: float  # Of the GPU, or else of the whole process.


Runs = dict[str, list[Run]]  # By OURS or PyTorch's mode, with one run for each round.


def last_line_and_memory(command: list[str]) -> tuple[dict[str, float], float]:
    """The JSON that a program prints last, and its peak resident memory in MiB."""
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    except OSError as error:
        sys.exit(f"compare: {error}")
    assert process.stdout is not None
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"compare: {' '.join(command)} ended with status {process.returncode}")
    return json.loads(output.splitlines()[-1]), usage.ru_maxrss / 1024


def run(command: list[str]) -> Run:
    row, resident_mib = last_line_and_memory(command)
    return Run(row["step_ms"], row["startup_s"], row.get("tflops"), row.get("peak_mib", resident_mib))


def measure(workload: str, precision: str, args: argparse.Namespace) -> Runs:
    shared = [workload, "--device", args.device, "--precision", precision]
    if workload.startswith("llama:"):
        shared += ["--seq-len", str(args.seq_len)]
    tuning = ["--autotune"] if args.autotune else []
    commands = {OURS: [str(args.tessera), "bench", *shared, "--mode", args.mode, "--json", *tuning]}
    for mode in args.torch_mode or ["eager", "compile"]:
        commands[mode] = [args.python, str(HERE / "bench.py"), *shared, "--modes", mode]
    runs: Runs = {name: [] for name in commands}
    for number in range(1, args.rounds + 1):
        # Reversing the order keeps a steady drift from favouring either side.
        for name in commands if number % 2 else reversed(commands):
            runs[name].append(run(commands[name]))
        times = ", ".join(f"{name} {own[-1].step_ms} ms" for name, own in runs.items())
        print(f"{workload} {precision} round {number}: {times}", file=sys.stderr)
    return runs


def peak_if_known(precision: str, args: argparse.Namespace) -> list[float]:
    """bench_peak is built with the tests, so an installed program has none beside it."""
    program = args.tessera.with_name("bench_peak")
    return [last_line_and_memory([str(program)])[0][precision]] if args.device == "cpu" and program.exists() else []


def middle(runs: list[Run], field: str) -> float:
    return float(median(getattr(each, field) for each in runs))


def speedup_and_row(runs: Runs, peak_tflops: float | None) -> tuple[float, dict[str, str]]:
    ours = runs[OURS]
    modes = [name for name in runs if name != OURS]
    peer = min(modes, key=lambda mode: middle(runs[mode], "step_ms"))
    ratios = [theirs.step_ms / own.step_ms for own, theirs in zip(ours, runs[peer], strict=True)]

    def figures(field: str, names: list[str], digits: int) -> str:
        return " / ".join(f"{middle(runs[name], field):,.{digits}f}" for name in [OURS, *names])

    row = {
        "Speedup": f"{median(ratios):.2f}",
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Step (ms)": figures("step_ms", modes, 2 if middle(ours, "step_ms") < 100 else 0),
        "TFLOP/s": figures("tflops", [], 3),
    }
    if peak_tflops is not None:
        row["Share of peak"] = f"{middle(ours, 'tflops') / peak_tflops:.0%}"
    row["Memory (MiB)"] = figures("peak_mib", modes, 0)
    row["Start-up (s)"] = figures("startup_s", modes, 2)
    return median(ratios), row


def table(results: dict[str, Runs], precision: str, peak_tflops: float | None) -> str:
    measured = {workload: speedup_and_row(runs, peak_tflops) for workload, runs in results.items()}
    columns = list(next(iter(measured.values()))[1])
    mean = geometric_mean(speedup for speedup, _ in measured.values())
    rows = [[precision, *columns], ["---"] * (len(columns) + 1)]
    rows += [[f"`{workload}`", *row.values()] for workload, (_, row) in measured.items()]
    rows.append(["Geometric mean", f"{mean:.2f}", *[""] * (len(columns) - 1)])
    order = " / ".join(next(iter(results.values())))
    peak = "" if peak_tflops is None else f" The peak is {peak_tflops:.3f} TFLOP/s."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", f"Figures are {order}.{peak}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16"], action="append", help="default: both on a CPU, and bf16 on a GPU"
    )
    parser.add_argument("--mode", choices=["eager", "graph"], default="graph", help="Tessera's mode")
    parser.add_argument("--autotune", action="store_true", help="let Tessera time its GPU kernels, as PyTorch does")
    parser.add_argument(
        "--torch-mode",
        choices=["eager", "graph", "compile", "autotune"],
        action="append",
        help="default: eager and compile",
    )
    parser.add_argument("--seq-len", type=int, default=256, help="tokens in a sample of llama")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="CPU threads for all the programs")
    parser.add_argument("--tessera", type=Path, default=HERE.parents[1] / "build/bin/tessera", help="the program")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; it must be at least 1")
    if args.threads:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(args.threads)
    args.tessera = args.tessera.absolute()
    for precision in args.precision or (["fp32", "bf16"] if args.device == "cpu" else ["bf16"]):
        results: dict[str, Runs] = {}
        peaks: list[float] = []
        for workload in args.workloads:
            # A busy moment gives too low a peak, so it is measured often.
            peaks += peak_if_known(precision, args)
            results[workload] = measure(workload, precision, args)
        print(table(results, precision, max(peaks, default=None)), flush=True)


if __name__ == "__main__":
    main()
