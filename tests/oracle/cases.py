"""Runs tables of operations in PyTorch, and writes the fixtures that tests/autograd/ops_runner.cpp reads.

A fixture holds three pools of values, "f16", "f32" and "f64", and an index in its metadata with these lines:

    tensor DTYPE POOL OFFSET SIZE...                        tensors are numbered from 0, in this order
    op NAME
    sample FLAG... | INPUT... | NUMBER... | OUTPUT... | GRADIENT...    one gradient per input, or -1 for none
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from fixtures import save_fixture
from torch import Tensor

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "bool",
}
F64, F32, F16, BF16, I64, I32, U8, BOOL = DTYPES
NAN, INF = math.nan, math.inf

# Odd multiples of 1/128 in (-2, 2). Every floating dtype holds them exactly, so PyTorch's f64 result is the reference
# for all four; and they are distinct, and neither whole nor halves, so they avoid ties and kinks.
GRID = (torch.randperm(256, generator=torch.Generator().manual_seed(0)).double() * 2 - 255) / 128


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    from_grid: Callable[[Tensor], Tensor]
    dtype: torch.dtype = F64
    differentiable: bool = True

    def constant(self) -> "Input":
        return replace(self, differentiable=False)

    def make(self, position: int) -> Tensor:
        values = GRID[(position + torch.arange(math.prod(self.shape))) % len(GRID)].reshape(self.shape)
        return (
            self.from_grid(values).to(self.dtype).requires_grad_(self.differentiable and self.dtype.is_floating_point)
        )


def x(*shape: int, dtype: torch.dtype = F64) -> Input:
    """Values of both signs, as far as the dtype has them."""
    if dtype.is_floating_point:
        return Input(shape, lambda v: v, dtype)
    if dtype == BOOL:
        return Input(shape, lambda v: v > 0, dtype)
    return Input(shape, lambda v: (v.abs() if dtype == U8 else v).mul(4).floor(), dtype)


def positive(*shape: int, dtype: torch.dtype = F64) -> Input:
    """At least 0.25, or 1 for integers."""
    if dtype.is_floating_point:
        return Input(shape, lambda v: v.abs().where(v.abs() > 0.25, v.abs() + 0.5), dtype)
    return Input(shape, lambda v: v.abs().mul(2).ceil(), dtype)


def nonzero(*shape: int, dtype: torch.dtype = F64) -> Input:
    magnitude = positive(*shape, dtype=dtype)
    return replace(magnitude, from_grid=lambda v: magnitude.from_grid(v) * (1 if dtype == U8 else v.sign()))


def fractions(*shape: int) -> Input:
    return Input(shape, lambda v: v.abs() / 2)


def indices(count: int, *shape: int, dtype: torch.dtype = I64) -> Input:
    return Input(shape, lambda v: ((v + 2) / 4 * count).floor(), dtype)


def given(values: object, dtype: torch.dtype = F64) -> Input:
    tensor = torch.tensor(values, dtype=F64)
    return Input(tuple(tensor.shape), lambda _: tensor.clone(), dtype)


# The Inputs and whole numbers that an operation is called with.
Sample = Sequence[object]
Operation = Callable[..., Any]


def each(tensor: Input, *numbers: tuple[int, ...]) -> list[Sample]:
    """One sample of the tensor for each tuple of numbers."""
    return [[tensor, *choice] for choice in numbers]


def output_weights(output: Tensor, number: int) -> Tensor:
    """The gradient sent into an operation's output with this number."""
    steps = torch.arange(output.numel()) * 7 + 3 + number
    return ((steps % 11 - 4.5) / 4).reshape(output.shape).to(output.dtype)


class Table:
    def __init__(self) -> None:
        self.pools: dict[torch.dtype, list[Tensor]] = {
            dtype: [torch.zeros(0, dtype=dtype)] for dtype in (F16, F32, F64)
        }
        self.sizes = dict.fromkeys(self.pools, 0)
        self.numbers: dict[tuple[object, ...], int] = {}
        self.lines: list[str] = []

    def op(self, name: str, function: Operation, samples: Iterable[Sample], flags: str = "") -> None:
        """Flags: "widens" if 16-bit inputs give f32, "typed" if the samples must keep their dtypes, and "reads" if
        shapes depend on the data."""
        self.lines.append(f"op {name}")
        verdicts = [self.add_sample(function, sample, flags.split()) for sample in samples]
        if not any(verdicts):
            raise ValueError(f"{name}: PyTorch refuses every sample")

    def add_sample(self, function: Operation, sample: Sample, flags: list[str]) -> bool:
        numbers = [item for item in sample if isinstance(item, int)]
        leaves: list[Tensor] = []
        for item in sample:
            if isinstance(item, Input):
                leaves.append(item.make(sum(leaf.numel() for leaf in leaves)))
        if any(leaf.is_floating_point() and leaf.dtype != F64 for leaf in leaves):
            flags.append("typed")

        def call(*tensors: Tensor) -> tuple[Tensor, ...]:
            result = function(*tensors, *numbers)
            return (result,) if isinstance(result, Tensor) else tuple(result)

        inputs = [leaf.clone() for leaf in leaves]
        try:
            outputs = call(*inputs)
        except NotImplementedError:
            return False  # PyTorch has no kernel for the dtype, and so no opinion.
        except (RuntimeError, IndexError, ValueError):
            self.add_line([*flags, "throws"], leaves, numbers, [], [None] * len(leaves))
            return False

        if not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(inputs, leaves, strict=True)):
            flags.append("edits")
        for number, output in enumerate(outputs):
            if output.requires_grad:
                output.backward(output_weights(output, number), retain_graph=True)
        gradients = [gradient_of(leaf) for leaf in leaves]
        if "typed" not in flags and is_smooth(call, leaves, outputs):
            flags.append("smooth")
        self.add_line(flags, leaves, numbers, outputs, gradients)
        return True

    def add_line(
        self,
        flags: list[str],
        inputs: Sequence[Tensor],
        numbers: list[int],
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor | None],
    ) -> None:
        stored = [[-1 if t is None else self.store(t) for t in tensors] for tensors in (inputs, outputs, gradients)]
        fields: list[Sequence[object]] = [flags, stored[0], [int(n) for n in numbers], stored[1], stored[2]]
        self.lines.append("sample " + "|".join(" ".join(map(str, field)) for field in fields))

    def store(self, tensor: Tensor) -> int:
        """Keeps each distinct tensor once, in the narrowest pool that holds it exactly."""
        values = tensor.detach().double().contiguous().flatten()
        key = (tensor.dtype, tensor.shape, values.numpy().tobytes())
        if key not in self.numbers:
            pool = next(p for p in self.pools if (values.to(p).double().eq(values) | values.isnan()).all())
            words = ["tensor", DTYPES[tensor.dtype], DTYPES[pool], self.sizes[pool], *tensor.shape]
            self.lines.append(" ".join(map(str, words)))
            self.pools[pool].append(values.to(pool))
            self.sizes[pool] += len(values)
            self.numbers[key] = len(self.numbers)
        return self.numbers[key]

    def save(self, name: str) -> None:
        pools = {DTYPES[dtype]: torch.cat(parts) for dtype, parts in self.pools.items()}
        save_fixture(name, pools, {"index": "\n".join(self.lines)})


def gradient_of(leaf: Tensor) -> Tensor | None:
    if not leaf.requires_grad:
        return None
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad


def is_smooth(call: Operation, leaves: list[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether central differences agree with PyTorch's own gradient here, as they do away from kinks and ties."""
    differentiable = [output for output in outputs if output.requires_grad]
    if not differentiable or any(output.dtype != F64 or not output.isfinite().all() for output in differentiable):
        return False
    with warnings.catch_warnings(action="ignore"):
        return torch.autograd.gradcheck(
            lambda *tensors: tuple(y for y in call(*(t.clone() for t in tensors)) if y.is_floating_point()),
            tuple(leaves),
            raise_exception=False,
            check_undefined_grad=False,
            # The fast check cannot see through cancelling kinks, which only the small samples have.
            fast_mode=sum(leaf.numel() for leaf in leaves) > 24,
        )
