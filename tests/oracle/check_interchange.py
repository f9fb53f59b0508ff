"""Shows that weights pass between Tessera and PyTorch in both directions, and score the same.

python tests/oracle/check_interchange.py build/bin/tessera PATH/cifar-10-batches-bin convnet
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from fixtures import twins
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

Scores = dict[str, float]


def read_cifar(path: Path) -> tuple[Tensor, Tensor]:
    records = torch.from_numpy(np.fromfile(path, np.uint8)).view(-1, 3073)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long()


def prepare(images: Tensor, side: int) -> Tensor:
    values = images / 127.5 - 1
    return values if side == 32 else F.interpolate(values, side, mode="bicubic", antialias=True)


@torch.no_grad()
def score_in_pytorch(model: nn.Module, side: int, args: argparse.Namespace) -> Scores:
    images, labels = read_cifar(args.data / "test_batch.bin")
    model.eval()
    logits = torch.cat([model(prepare(batch, side)) for batch in images.split(args.batch_size)[: args.eval_batches]])
    labels = labels[: len(logits)]
    hits = (logits.topk(5).indices == labels[:, None]).double()
    loss = F.cross_entropy(logits.double(), labels)
    return {
        "top1": hits[:, 0].mean().item(),
        "top5": hits.sum(1).mean().item(),
        "loss": loss.item(),
        "samples": len(labels),
    }


def train_in_pytorch(model: nn.Module, side: int, args: argparse.Namespace) -> None:
    images, labels = read_cifar(args.data / "data_batch_1.bin")
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    for chosen in torch.randint(len(images), (args.steps, args.batch_size)):
        optimizer.zero_grad()
        F.cross_entropy(model(prepare(images[chosen], side)), labels[chosen]).backward()
        optimizer.step()


def run_tessera(command: str, name: str, args: argparse.Namespace, *flags: object) -> str:
    words = [args.tessera, command, "--model", name, "--data", args.data, "--precision", "fp32", *flags]
    return subprocess.run([str(word) for word in words], check=True, stdout=subprocess.PIPE, text=True).stdout


def score_in_tessera(name: str, weights: Path, args: argparse.Namespace) -> Scores:
    limit = ["--eval-batches", args.eval_batches] if args.eval_batches else []
    flags = ["--weights", weights, "--eval-batch-size", args.batch_size, "--json", *limit]
    return json.loads(run_tessera("eval", name, args, *flags))


def agree(title: str, ours: Scores, theirs: Scores) -> bool:
    # Rounding may swap two near-equal logits, so a few samples in 10,000 may fall the other way.
    margins = {"top1": 3e-4, "top5": 3e-4, "loss": 1e-4 * theirs["loss"], "samples": 0}
    same = all(abs(ours[key] - theirs[key]) <= margin for key, margin in margins.items())
    pairs = ", ".join(f"{key} {ours[key]:.7g} / {theirs[key]:.7g}" for key in margins)
    print(f"{'same' if same else 'DIFFERENT'}: {title}: {pairs}", flush=True)
    return same


def check(name: str, folder: Path, args: argparse.Namespace) -> bool:
    make, side, _ = twins()[name]
    flags = ["--recipe", "plain", "--steps", args.steps, "--batch-size", args.batch_size, "--lr", args.lr]
    run_tessera("train", name, args, *flags, "--eval-batches", 0, "--out", folder / "run")
    ours = folder / "run" / "model.safetensors"
    model = make()
    model.load_state_dict(load_file(ours), strict=True)
    outward = agree(
        f"{name} trained in Tessera", score_in_tessera(name, ours, args), score_in_pytorch(model, side, args)
    )

    model = make()
    train_in_pytorch(model, side, args)
    theirs = folder / "pytorch.safetensors"
    save_file(model.state_dict(), theirs)
    inward = agree(
        f"{name} trained in PyTorch", score_in_tessera(name, theirs, args), score_in_pytorch(model, side, args)
    )
    return outward and inward


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tessera", type=Path, help="the program")
    parser.add_argument("data", type=Path, help="the folder of CIFAR-10's .bin files")
    parser.add_argument("models", nargs="+", choices=list(twins()))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--eval-batches", type=int, help="default: the whole test set")
    args = parser.parse_args()
    torch.manual_seed(0)
    print("Scores are Tessera's / PyTorch's.")
    with tempfile.TemporaryDirectory() as folder:
        results = [check(name, Path(folder) / name, args) for name in args.models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
