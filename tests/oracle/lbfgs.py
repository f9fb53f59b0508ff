"""The twin of tests/optim/lbfgs_test.cpp."""

import torch
from fixtures import noise, save_fixture
from torch import Tensor


def trajectory(**options: object) -> Tensor:
    """A row for each step: its first loss, its number of evaluations, and the parameters after it."""
    a, b, unused = (noise(shape, seed).requires_grad_() for seed, shape in enumerate([(2, 2), (4,), ()]))
    optimizer = torch.optim.LBFGS([a, b, unused], **options)
    evaluations = 0

    def closure() -> Tensor:
        nonlocal evaluations
        evaluations += 1
        optimizer.zero_grad()
        loss = (10 * (b - a.flatten() ** 2) ** 2 + (1 - a.flatten()) ** 2 + torch.sin(5 * b) / 4).sum()
        loss.backward()
        return loss

    rows = []
    for _ in range(5):
        evaluations = 0
        loss = optimizer.step(closure)
        rows.append(
            torch.cat([tensor.flatten() for tensor in (loss, torch.tensor(evaluations), a, b, unused)]).detach()
        )
    return torch.stack(rows)


def write() -> None:
    wolfe = {"line_search_fn": "strong_wolfe"}
    trajectories = {
        "fixed steps": trajectory(lr=0.2, max_iter=4, history_size=3),
        "search": trajectory(max_iter=4, max_eval=30, **wolfe),
        "search from afar": trajectory(lr=30, max_iter=3, max_eval=30, history_size=2, **wolfe),
        "trials near an end": trajectory(lr=300, max_iter=2, max_eval=30, **wolfe),
        "search from nearby": trajectory(lr=1e-3, max_iter=3, max_eval=30, **wolfe),
        "few evaluations": trajectory(lr=5, max_iter=4, max_eval=3, **wolfe),
        "to the tolerances": trajectory(tolerance_grad=1e-3, tolerance_change=1e-6, **wolfe),
    }
    save_fixture("lbfgs", trajectories)
