"""Times Tessera and PyTorch in turn, and prints the median speed ratios as a Markdown table.

    python tools/bench/compare.py --device cpu mlp:128 convnet:128 resnet9:32 vit:32

Run it with a Python that has PyTorch, or name one with --python. A shared machine's speed drifts, so each round times
both programs back to back, and the table gives the median of the rounds' ratios. Above 1, Tessera is faster.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass
class Run:
    step_ms: float
    startup_s: float
    tflops: float
    peak_mib: float | None


@dataclass
class Round:
    ours: Run
    theirs: Run


def run(command: list[str], environment: dict[str, str]) -> Run:
    try:
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")
    row = json.loads(result.stdout.splitlines()[-1])
    return Run(row["step_ms"], row["startup_s"], row["tflops"], row.get("peak_mib"))


def measure(workload: str, args: argparse.Namespace) -> list[Round]:
    environment = dict(os.environ)
    if args.threads:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(args.threads)
    shared = [workload, "--device", args.device]
    tessera = [str(args.tessera), "bench", *shared, "--mode", args.mode, "--json", *["--autotune"] * args.autotune]
    torch = [args.python, str(HERE / "bench.py"), *shared, "--modes", args.torch_mode]
    rounds = []
    for number in range(1, args.rounds + 1):
        # Swapping the order keeps a steady drift from favouring either side.
        if number % 2:
            ours, theirs = run(tessera, environment), run(torch, environment)
        else:
            theirs, ours = run(torch, environment), run(tessera, environment)
        rounds.append(Round(ours, theirs))
        print(f"{workload} round {number}: Tessera {ours.step_ms} ms, PyTorch {theirs.step_ms} ms", file=sys.stderr)
    return rounds


def medians(rounds: list[Round], field: str, digits: int) -> str:
    ours = statistics.median(getattr(each.ours, field) for each in rounds)
    theirs = statistics.median(getattr(each.theirs, field) for each in rounds)
    return f"{ours:.{digits}f} / {theirs:.{digits}f}"


def table(results: dict[str, list[Round]], args: argparse.Namespace) -> str:
    """Each pair of figures is Tessera's and then PyTorch's."""
    columns = {"Step (ms)": ("step_ms", 3), "TFLOP/s": ("tflops", 3), "Start-up (s)": ("startup_s", 2)}
    if args.device == "cuda":
        columns["Peak (MiB)"] = ("peak_mib", 0)
    rows = [[f"Tessera {args.mode} / PyTorch {args.torch_mode}", "Median ratio", "Range", *columns]]
    rows.append(["---"] * len(rows[0]))
    middles = []
    for workload, rounds in results.items():
        ratios = [each.theirs.step_ms / each.ours.step_ms for each in rounds]
        middles.append(statistics.median(ratios))
        pairs = [medians(rounds, field, digits) for field, digits in columns.values()]
        rows.append([f"`{workload}`", f"{middles[-1]:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}", *pairs])
    rows.append(["Geometric mean", f"{statistics.geometric_mean(middles):.2f}", *[""] * (len(columns) + 1)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mode", choices=["eager", "graph"], default="graph", help="Tessera's mode")
    parser.add_argument("--autotune", action="store_true", help="let Tessera time its GPU kernels, as PyTorch does")
    parser.add_argument("--torch-mode", choices=["eager", "graph", "compile", "autotune"], default="eager")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="CPU threads for both programs")
    parser.add_argument("--tessera", type=Path, default=HERE.parents[1] / "build/bin/tessera", help="the program")
    parser.add_argument("--python", default=sys.executable, help="a Python that has PyTorch")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; it must be at least 1")
    args.tessera = args.tessera.absolute()
    print(table({workload: measure(workload, args) for workload in args.workloads}, args))


if __name__ == "__main__":
    main()
