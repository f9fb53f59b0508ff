"""The twin of tests/optim/optimizers_parity.cpp."""

from collections.abc import Callable
from typing import Any

import torch
from fixtures import noise, save_fixture
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim import lr_scheduler as schedulers

STEPS = 8
SHAPES = [(3, 5), (19,), ()]

Make = Callable[[list[Tensor]], Optimizer]
# Runs before a step, given the optimizer and the step's number from 1, and may return gradient norms.
Prepare = Callable[[Optimizer, int], list[Tensor]]


def groups(p: list[Tensor]) -> list[dict[str, Any]]:
    return [{"params": p[:1], "weight_decay": 0}, {"params": p[1:], "lr": 0.03}]


def clip_all(optimizer: Optimizer, _: int) -> list[Tensor]:
    return [clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 3.5)]


def clip_groups(optimizer: Optimizer, _: int) -> list[Tensor]:
    return [clip_grad_norm_(group["params"], 2.5) for group in optimizer.param_groups]


def grow_beta2(optimizer: Optimizer, step: int) -> list[Tensor]:
    optimizer.param_groups[0]["betas"] = (0.9, max(0.5, 1 - step**-0.8))
    return []


def change_settings(optimizer: Optimizer, step: int) -> list[Tensor]:
    optimizer.param_groups[0] |= {"lr": 0.1 / step, "weight_decay": 0.05 * step}
    return []


def trajectory(make: Make, prepare: Prepare | None = None, gaps: bool = True) -> Tensor:
    """A row for each step: the weights after it, then any norms. With gaps, the last tensor misses two steps."""
    parameters = [noise(shape, seed).requires_grad_() for seed, shape in enumerate(SHAPES)]
    optimizer = make(parameters)
    rows = []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for seed, p in enumerate(parameters[:-1] if gaps and step in (1, 4) else parameters):
            p.grad = noise(tuple(p.shape), 10 * step + seed) + p.detach() / 2
        norms = prepare(optimizer, step) if prepare else []
        optimizer.step()
        rows.append(torch.cat([tensor.detach().flatten() for tensor in parameters + norms]))
    return torch.stack(rows)


def rates(make: Callable[[Optimizer], schedulers.LRScheduler]) -> Tensor:
    """Two groups' rates at steps 0 to 12."""
    optimizer = SGD(groups([torch.zeros(1), torch.zeros(1)]), lr=0.5)
    scheduler = make(optimizer)
    rows = []
    for _ in range(13):
        rows.append(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()
    return torch.tensor(rows, dtype=torch.float64)


def warmup_then_cosine(optimizer: Optimizer) -> schedulers.LRScheduler:
    parts = [schedulers.LinearLR(optimizer, 1 / 4, 1, 3), schedulers.CosineAnnealingLR(optimizer, 8)]
    return schedulers.SequentialLR(optimizer, parts, [4])


def linear_then_step(optimizer: Optimizer) -> schedulers.LRScheduler:
    parts = [schedulers.LinearLR(optimizer, 0.1, 1, 5), schedulers.StepLR(optimizer, 3)]
    return schedulers.SequentialLR(optimizer, parts, [5])


def write() -> None:
    trajectories = {
        "SGD": trajectory(SGD),
        "SGD momentum": trajectory(lambda p: SGD(p, 0.1, 0.9, weight_decay=0.05)),
        "SGD Nesterov": trajectory(lambda p: SGD(p, 0.1, 0.8, weight_decay=0.05, nesterov=True)),
        "SGD groups": trajectory(lambda p: SGD(groups(p), 0.1, 0.9, weight_decay=0.2)),
        "SGD clipped": trajectory(lambda p: SGD(groups(p), 0.1, 0.9, weight_decay=0.2), clip_all),
        "SGD clipped by group": trajectory(lambda p: SGD(groups(p), 0.1, 0.9), clip_groups),
        "SGD clip_grad_norm_": trajectory(lambda p: SGD(p, 0.1), clip_all),
        "RMSprop": trajectory(RMSprop),
        "RMSprop options": trajectory(lambda p: RMSprop(groups(p), 0.02, 0.9, 0.01, 0.1, 0.5, True), clip_all),
        "Adam": trajectory(Adam),
        "Adam options": trajectory(lambda p: Adam(p, 0.05, (0.8, 0.95), 0.01, 0.1)),
        "AdamW": trajectory(AdamW),
        "AdamW groups": trajectory(lambda p: AdamW(groups(p), 0.05, (0.8, 0.95), 0.01, 0.2)),
        "AdamW clipped": trajectory(lambda p: AdamW(groups(p), 0.05), clip_all),
        "AdamW growing beta2": trajectory(lambda p: AdamW(p, 0.05), grow_beta2, gaps=False),
        "AdamW changing settings": trajectory(AdamW, change_settings),
    }
    schedules = {
        "constant": rates(lambda o: schedulers.ConstantLR(o, 0.5, 100)),
        "cosine": rates(lambda o: schedulers.CosineAnnealingLR(o, 12)),
        "linear": rates(lambda o: schedulers.LinearLR(o, 1, 0, 8)),
        "linear rising": rates(lambda o: schedulers.LinearLR(o, 0.2, 0.9, 7)),
        "step": rates(lambda o: schedulers.StepLR(o, 5, 0.3)),
        "warm-up": rates(lambda o: schedulers.LinearLR(o, 1 / 5, 1, 4)),
        "warm-up then cosine": rates(warmup_then_cosine),
        "linear then step": rates(linear_then_step),
    }
    save_fixture(
        "optim",
        {f"trajectory/{name}": rows for name, rows in trajectories.items()}
        | {f"schedule/{name}": rows for name, rows in schedules.items()},
    )
