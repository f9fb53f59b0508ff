"""Trains a PyTorch twin on CIFAR-10 with its baseline recipe and prints the test accuracy.

    python accuracy.py PATH/cifar-10-batches-bin convnet --device cpu

Every recipe: mean and std 0.5, random 4-pixel zero-padded crop, horizontal flip, label smoothing 0.1,
linear warm-up over the first 15% of the steps, then cosine decay to zero; the last short batch is dropped.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from models import MODELS
from torch import Tensor

# name -> (epochs, batch, peak learning rate, weight decay); SGD uses Nesterov momentum 0.9
RECIPES = {
    "mlp": (20, 128, 0.05, 5e-4),
    "convnet": (20, 128, 0.05, 5e-4),
    "resnet9": (24, 512, 0.4, 5e-4),
    "vit": (50, 512, 1e-3, 0.05),
}


def load(files: list[Path], device: str) -> tuple[Tensor, Tensor]:
    records = torch.from_numpy(np.concatenate([np.fromfile(f, np.uint8) for f in files])).view(-1, 3073).to(device)
    return records[:, 1:].reshape(-1, 3, 32, 32) / 127.5 - 1, records[:, 0].long()


def augment(images: Tensor) -> Tensor:
    count, device = len(images), images.device
    rows, cols = torch.randint(9, (2, count, 1), device=device) + torch.arange(32, device=device)
    cols = torch.where(torch.rand(count, 1, device=device) < 0.5, cols, cols.flip(1))
    sample = torch.arange(count, device=device)[:, None, None]
    return F.pad(images, (4, 4, 4, 4))[sample, :, rows[:, :, None], cols[:, None, :]].permute(0, 3, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    epochs, batch, rate, decay = RECIPES[args.model]
    epochs = args.epochs or epochs
    build, _, optimizer_name = MODELS[args.model]
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    images, labels = load(sorted(args.data.glob("data_batch_*.bin")), args.device)
    model = build().to(args.device, memory_format=torch.channels_last)
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=decay, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay, fused=True)
    steps = epochs * (len(images) // batch)
    warm = int(0.15 * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: (t + 1) / warm if t < warm else (1 + math.cos(math.pi * (t - warm) / (steps - warm))) / 2
    )
    autocast = torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda")
    start = time.perf_counter()
    for _ in range(epochs):
        for chosen in torch.randperm(len(images), device=args.device).split(batch)[: len(images) // batch]:
            optimizer.zero_grad()
            with autocast:
                loss = F.cross_entropy(model(augment(images[chosen])), labels[chosen], label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            schedule.step()
    images, labels = load([args.data / "test_batch.bin"], args.device)
    with torch.no_grad(), autocast:
        guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(1000)])
    accuracy = (guesses == labels).float().mean().item()
    print(f"{args.model}: {accuracy:.2%} after {epochs} epochs, {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
