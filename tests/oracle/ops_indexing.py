"""The twin of tests/autograd/ops_indexing.cpp."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cases import BOOL, I32, I64, INF, NAN, U8, Input, Sample, Table, each, given, indices, x
from torch import Tensor

# An index is written as one of these kinds, followed by its numbers. ABSENT is a slice's missing bound.
NONE, ELLIPSIS, INTEGER, SLICE, FLAG, TENSOR = range(6)
ABSENT = 99


def decode(arguments: Sequence[Any]) -> tuple[Any, ...]:
    tensors = iter(item for item in arguments if isinstance(item, Tensor))
    numbers = iter(item for item in arguments if isinstance(item, int))
    readers: dict[int, Callable[[], object]] = {
        NONE: lambda: None,
        ELLIPSIS: lambda: ...,
        INTEGER: lambda: next(numbers),
        SLICE: lambda: slice(*(None if (bound := next(numbers)) == ABSENT else bound for _ in range(3))),
        FLAG: lambda: bool(next(numbers)),
        TENSOR: lambda: next(tensors),
    }
    return tuple(readers[kind]() for kind in numbers)


def filled(dice: random.Random, shape: Sequence[int], choices: Sequence[int], dtype: torch.dtype) -> Input:
    values = torch.tensor(dice.choices(choices, k=torch.Size(shape).numel())).reshape(shape)
    return Input(tuple(shape), lambda _: values.clone(), dtype)


def draw_index(dice: random.Random, shape: Sequence[int], reads: bool) -> list[object]:
    """With `reads`, it may hold masks and scalar tensors. A few are invalid."""
    items: list[object] = []
    common = dice.choice([(1,), (2,), (2,), (3,), (2, 2), (0,)])
    skipped_at = dice.randrange(2 * len(shape) + 1)
    dim = 0
    while dim < len(shape) and dice.random() > 0.05:
        size = shape[dim]
        kinds = ["none", "integer", "integer", "slice", "slice", "slice", "flag"]
        if sum(isinstance(item, Input) for item in items) < 3:
            kinds += ["tensor"] * 5 + ["mask", "mask", "mask", "scalar"] * reads
        kind = dice.choice(kinds)
        if dim == skipped_at:
            items.append(ELLIPSIS)
            dim, skipped_at = dice.randint(dim, len(shape)), -1
        elif kind == "none":
            items.append(NONE)
        elif kind == "flag":
            items += [FLAG, int(dice.random() < 0.8)] if dice.random() < 0.5 else []
        elif kind == "integer":
            items += [INTEGER, size if dice.random() < 0.03 else dice.randrange(-size, size)]
            dim += 1
        elif kind == "slice":
            start, stop = dice.choice([ABSENT, ABSENT, 0, 1, -2, -9]), dice.choice([ABSENT, ABSENT, 2, -1, 9])
            items += [SLICE, start, stop, dice.choice([ABSENT, ABSENT, 1, 2])]
            dim += 1
        elif kind == "mask":
            covered = shape[dim : dim + dice.choice([0, 1, 1, 1, 2, 2])]
            items += [TENSOR, filled(dice, covered, [0, 1, 1], BOOL)]
            dim += len(covered)
        else:
            own = () if kind == "scalar" else dice.choice([common, common, common[-1:], (*common[:-1], 1), (2, 1)])
            # Every dimension has these positions, since only a host read could tell that one is out of range.
            positions = range(-min(shape), min(shape))
            items += [TENSOR, filled(dice, own, positions, dice.choice([I64, I64, I32]))]
            dim += 1
    return items


def selected_positions(shape: Sequence[int], items: Sequence[object]) -> Tensor | None:
    index = decode([item.make(0) if isinstance(item, Input) else item for item in items])
    try:
        return torch.arange(torch.Size(shape).numel()).view(shape)[index]
    except IndexError:
        return None


def draw_samples(seed: int, count: int, reads: bool, values: str = "") -> Iterator[Sample]:
    """`values` is "" for none, "any", or "distinct" where no element may be named twice."""
    dice = random.Random(seed)
    while count > 0:
        shape = dice.choice([(4,), (3, 3), (2, 3), (3, 2, 3), (2, 3, 2), (2, 2, 2, 2), (2, 2, 3, 2)])
        items = draw_index(dice, shape, reads)
        positions = selected_positions(shape, items)
        has_scalar_or_mask = any(isinstance(i, Input) and (i.dtype == BOOL or not i.shape) for i in items)
        if reads != has_scalar_or_mask or (positions is not None and (positions.dim() > 6 or positions.numel() > 48)):
            continue
        if not values:
            yield [x(*shape), *items]
        elif positions is None or (values == "distinct" and positions.unique().numel() < positions.numel()):
            continue
        else:
            sizes = [size if dice.random() < 0.7 else 1 for size in positions.shape]
            yield [x(*shape), x(*sizes[dice.choice([0, 0, 1, 2]) :]), *items]
        count -= 1


def assign(a: Tensor, value: Tensor | float, *index: Any) -> Tensor:
    a = a.clone()
    a[decode(index)] = value
    return a


def accumulate(a: Tensor, value: Tensor, *index: Any) -> Tensor:
    positions = torch.arange(a.numel()).view(a.shape)[decode(index)]
    terms = value.expand(positions.shape).flatten()
    return a.flatten().index_put((positions.flatten(),), terms, accumulate=True).view(a.shape)


def index_and_edit(a: Tensor, *index: Any) -> tuple[Tensor, Tensor]:
    """The second result shows whether the first is a view."""
    copy = a.clone()
    copy[decode(index)].mul_(2)
    return a[decode(index)], copy


def add_expressions(table: Table) -> None:
    for reads, suffix, flags in ((False, "", ""), (True, " with masks", "reads")):
        table.op("index" + suffix, index_and_edit, draw_samples(1, 70, reads), flags)
        table.op("assign" + suffix, assign, draw_samples(2, 30, reads, "distinct"), flags)
        table.op("assign a number" + suffix, lambda a, *i: assign(a, 2.5, *i), draw_samples(3, 20, reads), flags)
        table.op("accumulate" + suffix, accumulate, draw_samples(4, 25, reads, "any"), flags)


def add_writes(table: Table) -> None:
    special = given([NAN, INF, -INF, 1]).constant()
    scatters: list[Sample] = [
        [x(3, 2), given([[2, 0], [0, 1]], I64), x(2, 2), 0],
        [x(3, 4), given([[3, 0], [1, 2]], I32), x(2, 2), -1],
        [x(3, 2), given([[1], [2]], I64), x(3, 3).constant(), 0],
        [special, given([2, 0], I64), given([NAN, 5]).constant(), 0],
        [x(4, dtype=I64), given([1, 3, 1], I64), x(3, dtype=I64), 0],
        [x(4, dtype=BOOL), given([1, 3], I64), x(2, dtype=BOOL), 0],
        [x(), indices(1), x(), 0],
        [x(3, 2), indices(3, 2, 3), x(2, 3), 0],
        [x(3, 2), indices(3, 2, 2), x(1, 2), 0],
    ]
    table.op("scatter", lambda a, i, s, dim: a.scatter(dim, i, s), scatters)
    table.op("scatter_ a number", lambda a, i, _, dim: a.clone().scatter_(dim, i, 3), scatters[:-1])

    slices: list[Sample] = [
        [x(4, 2), given([3, 0], I64), x(2, 2), 0],
        [x(2, 3, 2), given([1, 2, 0], I64), x(2, 3, 2), -2],
        [x(3), indices(3, 0), x(0), 0],
        [x(), indices(1, 1), x(), 0],
        [special, given([1], I64), x(1).constant(), 0],
        [x(3, 2, dtype=U8), given([2, 2], I64), x(2, 2, dtype=U8), 0],
        [x(4, 2), given([3, 0], I64), x(2, 3), 0],
    ]
    table.op("index_copy", lambda a, i, s, dim: a.index_copy(dim, i, s), slices)
    repeated: list[Sample] = [[x(3, 2), indices(3, 5), x(5, 2), 0]]
    table.op("index_add", lambda a, i, s, dim: a.index_add(dim, i, s, alpha=2), slices + repeated)
    fills: list[Sample] = [[x(2, 4), given([-1, 1, 3], I64), x(), 1], [x(), indices(1), x(), 0]]
    table.op(
        "index_fill", lambda a, i, v, dim: a.index_fill(dim, i, v), [*fills[1:], [x(2, 4), given([3, 1], I64), x(), 1]]
    )
    table.op("index_fill_ a number", lambda a, i, _, dim: a.clone().index_fill_(dim, i, 3), fills)

    masks = [x(*shape, dtype=BOOL) for shape in ((2, 3), (3,), (2, 1), (), (2, 2, 3), (2,))]
    table.op("masked_fill_", lambda a, m, v: a.clone().masked_fill_(m, v), [[x(2, 3), m, x()] for m in masks])
    table.op("masked_scatter", torch.masked_scatter, [[x(2, 3), m, x(13)] for m in masks])
    table.op("masked_select", torch.masked_select, [[x(2, 3), m] for m in masks], "reads")


def add_searches(table: Table) -> None:
    sparse = [x(2, 3, 4, dtype=BOOL), x(37, dtype=U8), given([0, NAN, -0.0, 2]), given([0, 0]), x(), given(0), x(2, 0)]
    table.op("nonzero", lambda a: (a.nonzero(), *torch.where(a != 0)), [[a] for a in sparse], "reads")

    ascending = given([-1, 0, 0, 0.5, 2])
    searches: list[Sample] = [
        [ascending, given([[0, -2, 2], [NAN, 0.25, 3]])],
        [ascending, x()],
        [given([[1, 2, 2], [0, 4, 8]], I64), given([[2, 0], [4, 9]], I64)],
        [x(0), x(2)],
        [given([[1, 2], [3, 4]]), x(3, 1)],
    ]
    sides = [[*sample, right] for sample in searches for right in (0, 1)]
    table.op("searchsorted", lambda s, v, right: torch.searchsorted(s, v, right=bool(right)), sides)
    table.op(
        "searchsorted by a sorter", lambda s, v: torch.searchsorted(s, v, sorter=s.argsort()), [[x(2, 9), x(2, 4)]]
    )
    table.op("bucketize", lambda s, v, right: torch.bucketize(v, s, right=bool(right), out_int32=True), sides)

    repeats = [indices(3, 3, 7), indices(2, 9, 5), indices(2, 3, 4, 2), given([0.5, -1, 0.5, 0.5]).constant()]
    for name, function in (("unique", torch.unique), ("unique_consecutive", torch.unique_consecutive)):
        table.op(
            name,
            lambda a, dim=None, f=function: f(a, return_inverse=True, return_counts=True, dim=dim),
            [[a, *dim] for a in repeats for dim in ((), (0,), (-1,))]
            + [[indices(2, 0)], [indices(2)], [x(2).constant(), 1]],
            "reads",
        )

    labels: list[Sample] = [[indices(4, 2, 3)], [indices(4)], [indices(4, 0)], [x(2).constant()]]
    table.op("one_hot", lambda a: torch.nn.functional.one_hot(a, 5), labels)
    table.op("one_hot of any width", torch.nn.functional.one_hot, labels, "reads")
    table.op(
        "bincount",
        lambda a, n: a.bincount(minlength=n),
        [*each(indices(5, 9), (0,), (8,), (-1,)), [indices(2, 0), 2]],
        "reads",
    )
    table.op("bincount of weights", torch.bincount, [[indices(4, 9), x(9).constant()]], "reads typed")
    values = [x(4, 9).constant(), given([1, 1]).constant(), given([-2, 0, 1, 2, 3]).constant(), x(0).constant()]
    table.op("histc", torch.histc, [[a, *n] for a in values for n in ((4, -2, 2), (3, 0, 0), (2, 1, 0))])


def write() -> None:
    table = Table()
    for add in (add_expressions, add_writes, add_searches):
        add(table)
    table.save("ops_indexing")
