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
class Round:
    tessera_ms: float
    torch_ms: float


def step_ms(command: list[str], environment: dict[str, str]) -> float:
    try:
        result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare: {error}")
    return float(json.loads(result.stdout.splitlines()[-1])["step_ms"])


def measure(workload: str, args: argparse.Namespace) -> list[Round]:
    environment = dict(os.environ)
    if args.threads:
        environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(args.threads)
    shared = [workload, "--device", args.device]
    tessera = [str(args.tessera), "bench", *shared, "--mode", args.mode, "--json"]
    torch = [args.python, str(HERE / "bench.py"), *shared, "--modes", args.torch_mode]
    rounds = []
    for number in range(1, args.rounds + 1):
        # Swapping the order keeps a steady drift from favouring either side.
        if number % 2:
            ours, theirs = step_ms(tessera, environment), step_ms(torch, environment)
        else:
            theirs, ours = step_ms(torch, environment), step_ms(tessera, environment)
        rounds.append(Round(ours, theirs))
        print(f"{workload} round {number}: Tessera {ours} ms, PyTorch {theirs} ms", file=sys.stderr)
    return rounds


def table(results: dict[str, list[Round]], args: argparse.Namespace) -> str:
    lines = [
        f"| Workload | Tessera {args.mode} (ms) | PyTorch {args.torch_mode} (ms) | Median ratio | Range |",
        "|---|---|---|---|---|",
    ]
    medians = []
    for workload, rounds in results.items():
        ours = statistics.median(each.tessera_ms for each in rounds)
        theirs = statistics.median(each.torch_ms for each in rounds)
        ratios = [each.torch_ms / each.tessera_ms for each in rounds]
        medians.append(statistics.median(ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        lines.append(f"| `{workload}` | {ours:.3f} | {theirs:.3f} | {medians[-1]:.2f} | {spread} |")
    lines.append(f"| Geometric mean | | | {statistics.geometric_mean(medians):.2f} | |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--mode", default="eager", help="Tessera's mode")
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
