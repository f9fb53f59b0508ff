"""The twin of tests/nn/models_parity.cpp: five SGD steps of each bundled model."""

import torch
import torch.nn.functional as F
from fixtures import fill_parameters, noise, save_fixture, twins
from torch import Tensor, nn

STEPS = 5
SAMPLES = 48
RUNS = {"f64": (torch.float64, 0.01, 4), "f32": (torch.float32, 0.001, 8)}  # dtype, rate, batch


def summarise(change: Tensor) -> Tensor:
    """Elements from all over the tensor, then the norm of the whole."""
    flat = change.flatten()
    places = torch.arange(SAMPLES) * 1_000_003 % len(flat)
    return torch.cat([flat[places], flat.norm()[None]])


def train(model: nn.Module, side: int, dtype: torch.dtype, rate: float, batch: int) -> tuple[Tensor, Tensor]:
    """The losses, and a summary of each tensor's change in order of name."""
    fill_parameters(model.to(dtype))
    before = {name: tensor.double().clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    losses = []
    for step in range(STEPS):
        images = noise((batch, 3, side, side), 1000 + step).to(dtype)
        labels = (torch.arange(batch) * 3 + step) % 10
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    changes = [summarise(tensor.double() - before[name]) for name, tensor in sorted(model.state_dict().items())]
    return torch.stack(losses), torch.stack(changes).to(dtype)


def write() -> None:
    tensors: dict[str, Tensor] = {}
    shapes = []
    for name, (make, side, _) in twins().items():
        state = sorted(make().state_dict().items())
        shapes += [f"{name} {key} {list(tensor.shape)}\n" for key, tensor in state]
        moments = [torch.stack(torch.std_mean(tensor.float(), correction=0)) for _, tensor in state]
        tensors[f"{name}/initial"] = torch.stack(moments)
        for precision, (dtype, rate, batch) in RUNS.items():
            losses, changes = train(make(), side, dtype, rate, batch)
            tensors |= {f"{name}/{precision}/losses": losses, f"{name}/{precision}/changes": changes}
    save_fixture("models", tensors, {"shapes": "".join(shapes)})
