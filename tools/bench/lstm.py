"""Times a training step of a two-layer LSTM (batch 32, length 64, width 128) in Tessera and in PyTorch, on the CPU.

    python tools/bench/lstm.py [--threads N]

Run it with a Python that has PyTorch, after `make test` has built build/bin/bench_lstm. Each round times both sides
back to back, and the result is the median of the rounds' ratios. Above 1, Tessera is faster.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import torch

WARM_UP = 5
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def pytorch_ms(args: argparse.Namespace) -> float:
    """The twin of lstm.cpp."""
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(128, 128, num_layers=2)
    optimizer = torch.optim.SGD(lstm.parameters(), lr=0.01)
    x, target = torch.randn(64, 32, 128), torch.randn(64, 32, 128)
    clock = CLOCKS[args.clock]
    times = []
    for _ in range(WARM_UP + args.steps):
        start = clock()
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(lstm(x)[0], target).backward()
        optimizer.step()
        times.append(clock() - start)
    return 1e3 * statistics.median(times[WARM_UP:])


def tessera_ms(args: argparse.Namespace) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(args.threads)}
    return float(json.loads(subprocess.check_output([args.program, str(args.steps)], env=environment))[args.clock])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--program", type=Path, default=Path(__file__).resolve().parents[2] / "build/bin/bench_lstm")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=30, help="timed steps in each round")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="on a busy machine, use cpu and one thread")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    ratios = []
    for number in range(1, args.rounds + 1):
        # Swapping the order keeps a steady drift from favouring either side.
        if number % 2:
            ours, theirs = tessera_ms(args), pytorch_ms(args)
        else:
            theirs, ours = pytorch_ms(args), tessera_ms(args)
        ratios.append(theirs / ours)
        print(f"round {number}: Tessera {ours:.1f} ms, PyTorch {theirs:.1f} ms")
    print(f"speed ratio {statistics.median(ratios):.2f} (threads: {args.threads}, PyTorch {torch.__version__})")


if __name__ == "__main__":
    main()
