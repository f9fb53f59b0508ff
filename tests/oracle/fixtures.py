"""What the fixture scripts share."""

import importlib
import math
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

ROOT = Path(__file__).resolve().parents[2]


def twins() -> dict[str, tuple[Callable[[], torch.nn.Module], int, str]]:
    """The bundled models in PyTorch, by name: constructor, image side and optimizer."""
    sys.path.append(str(ROOT))
    return importlib.import_module("tools.bench.models").MODELS


def save_fixture(name: str, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    path = ROOT / "tests" / "fixtures" / f"{name}.safetensors"
    save_file({key: value.detach().contiguous().clone() for key, value in tensors.items()}, path, metadata)
    print(f"{path.name}: {path.stat().st_size} bytes")


def noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """Uniform in [-1, 1) and exact in f32, from an integer hash that tests/nn/parity.h repeats."""
    bits = torch.arange(math.prod(shape)) + seed * 7919
    for _ in range(3):
        bits = (bits ^ bits >> 16) * 0x45D9F3B & 0xFFFFFFFF
    return ((bits >> 8).double() / 2**23 - 1).reshape(shape)


def fill_parameters(module: torch.nn.Module) -> None:
    """Sets parameters by formula, at about their usual scale. Each is seeded by its place in order of name."""
    with torch.no_grad():
        for seed, (name, parameter) in enumerate(sorted(module.named_parameters())):
            values = noise(tuple(parameter.shape), seed)
            if parameter.dim() > 1:
                parameter.copy_(values / math.sqrt(parameter[0].numel()))
            else:
                parameter.copy_(values / 8 + (1 if name.endswith("weight") else 0))
