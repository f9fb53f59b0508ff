"""The twin of tests/optim/muon_parity.cpp."""

import math

import torch
from fixtures import noise, save_fixture
from torch import Tensor

STEPS = 4
SHAPES = [(6, 10), (12, 5), (6, 10), (4, 3, 2, 2)]


def gradient(step: int, seed: int, shape: tuple[int, ...]) -> Tensor:
    return noise(shape, 10 * step + seed).flatten(1)


def by_pytorch(nesterov: bool, scaling: str) -> Tensor:
    weights = [noise(shape, seed).flatten(1).float() for seed, shape in enumerate(SHAPES)]
    optimizer = torch.optim.Muon(weights, lr=0.1, weight_decay=0.2, nesterov=nesterov, adjust_lr_fn=scaling)
    for step in range(STEPS):
        for seed, weight in enumerate(weights):
            weight.grad = gradient(step, seed, SHAPES[seed]).float()
        optimizer.step()
    return torch.cat([weight.flatten() for weight in weights])


def by_singular_values() -> Tensor:
    """In f64, with normalised weights. The iteration is an odd polynomial of each singular value."""
    results = []
    for seed, shape in enumerate(SHAPES):
        weight = noise(shape, seed).flatten(1)
        velocity = torch.zeros_like(weight)
        for step in range(STEPS):
            grad = gradient(step, seed, shape)
            velocity = 0.6 * velocity + grad
            left, values, right = torch.linalg.svd(grad + 0.6 * velocity, full_matrices=False)
            values = values / values.norm()
            for _ in range(3):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            rows, columns = weight.shape
            weight = weight * math.sqrt(rows) / weight.norm()
            weight = weight - 0.24 * math.sqrt(max(1, rows / columns)) * (left * values) @ right
        results.append(weight.flatten())
    return torch.cat(results)


def write() -> None:
    tensors = {"default": by_pytorch(True, "original"), "options": by_pytorch(False, "match_rms_adamw")}
    save_fixture("muon", tensors | {"exact": by_singular_values()})
