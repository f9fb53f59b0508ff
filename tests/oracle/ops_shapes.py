"""The twin of tests/autograd/ops_shapes.cpp."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from cases import BOOL, DTYPES, F16, F32, F64, I32, I64, INF, NAN, U8, Sample, Table, each, given, indices, x
from torch import Tensor

ANY: list[Sample] = [[x()], [x(1)], [x(0, 3)], [x(3, 1, 5)], [x(2, 3, dtype=I64)], [x(2, 3, dtype=BOOL)]]
CUBE = x(2, 3, 5)
PAD_MODES = ["constant", "reflect", "replicate"]


def add_creation(table: Table) -> None:
    shapes = [[x(dtype=dtype), *shape] for dtype in (F64, I64, I32, U8, BOOL) for shape in ((), (0, 2), (3, 1, 2))]
    table.op("zeros ones full", lambda a, *s: (a.new_zeros(s), a.new_ones(s), a.new_full(s, 3)), shapes)
    table.op("empty", lambda a, *s: a.new_empty(s).zero_(), shapes)
    table.op("like", lambda a: (torch.zeros_like(a), torch.ones_like(a), torch.full_like(a, 2)), ANY)
    table.op("empty_like", lambda a: torch.empty_like(a).zero_(), ANY)
    table.op("eye", lambda a, n: torch.eye(n, dtype=a.dtype), [[x(dtype=d), n] for d in (F64, I32) for n in (0, 1, 3)])
    ranges = [(0, 5, 1), (3, 3, 1), (-2, 9, 4), (5, -3, -2), (5, 0, 1), (0, 5, 0)]
    table.op(
        "arange", lambda a, *n: torch.arange(*n, dtype=a.dtype), [*each(x(), *ranges), *each(x(dtype=I32), *ranges)]
    )
    table.op("arange fractions", lambda a: torch.arange(-1, 1, 0.3, dtype=a.dtype), [[x()]])
    table.op(
        "default dtypes",
        lambda _: (
            *(torch.zeros(2), torch.ones(2), torch.eye(2), torch.full((2,), 3), torch.full((2,), 0.5)),
            *(torch.full((2,), True), torch.arange(3), torch.arange(2.5), torch.arange(1, 4), torch.arange(0, 1, 0.25)),
        ),
        [[x()]],
    )
    table.op(
        "literals",
        lambda _: [torch.tensor(values) for values in ([1.5, 2.0], [1, 2], [True, False], [[1, 2, 3], [4, 5, 6]])],
        [[x()]],
    )
    table.op(
        "from_vector", lambda a: torch.tensor([[1, 0, 3], [4, 5, 6]], dtype=a.dtype), [[x(dtype=d)] for d in DTYPES]
    )


def add_conversions(table: Table) -> None:
    dtypes = list(DTYPES)
    table.op(
        "to",
        lambda a, n: a.to(dtypes[n]),
        [[given([0, 1, 2.75, 100], d), n] for d in dtypes for n in range(8)],
        "typed",
    )
    hard = given([0.1, -1 / 3, 1.00390625, 1.01171875, 2049, 65519, 65520, 1e-7, 1e-9, 1e39, NAN, -INF], F32).constant()
    table.op("to rounds", lambda a: (a.half().float(), a.bfloat16().float(), a.bool()), [[hard]])
    table.op("to truncates", lambda a: (a.long(), a.int()), [[x(3, 3)]])
    table.op("to device and dtype", lambda a: a.float(), [[x(2, 3)], [x(3, dtype=I32)]])
    table.op("clone", lambda a: a.clone(), ANY)
    table.op("contiguous", lambda a: a.contiguous(), ANY)
    table.op("detach", lambda a: a.detach() * a, ANY)


def add_views(table: Table) -> None:
    reshapes = [*each(CUBE, (30,), (5, -1), (2, 1, 15), (6, 5), (-1, 7), (-1, -1)), [x(), 1, 1], [x(1, 1)]]
    reshapes += each(x(0, 3), (3, 0), (-1, 3), (0, -1))
    table.op("view", lambda a, *s: a.view(s), reshapes)
    table.op("reshape", lambda a, *s: a.reshape(s), [*reshapes, [x(2, 3, dtype=U8), 3, 2]])
    table.op(
        "flatten",
        torch.flatten,
        [*each(CUBE, (0, -1), (1, 2), (0, 1), (1, 1), (2, 1)), [x(), 0, -1], [x(2, 0, 3), 1, 2]],
    )
    table.op(
        "unflatten",
        lambda a, d, *s: a.unflatten(d, s),
        [*each(x(2, 6), (1, 2, 3), (-1, -1, 2), (0, 1, 2), (1, 4, 2)), [x(0, 4), 1, 2, -1]],
    )
    table.op(
        "squeeze",
        lambda a, *d: a.squeeze(d) if d else a.squeeze(),
        [*ANY, *each(x(1, 3, 1), (0,), (1,), (0, -1)), [x(), 0]],
    )
    table.op("unsqueeze", torch.unsqueeze, [*each(x(2, 3), (0,), (1,), (2,), (-1,), (-3,), (3,)), [x(), 0], [x(0), -1]])
    table.op("transpose", torch.transpose, [*each(CUBE, (0, 2), (-1, 1), (1, 1)), [x(), 0, -1], [x(0, 3), 0, 1]])
    table.op("t", torch.t, ANY)
    table.op(
        "permute", lambda a, *d: a.permute(d), [*each(CUBE, (2, 0, 1), (-2, 0, -1), (0, 0, 1)), [x()], [x(0, 1), 1, 0]]
    )
    table.op(
        "expand",
        lambda a, *s: a.expand(s),
        [*each(x(3, 1), (3, 2), (2, -1, 3), (3, 0), (2, 2), (-1, 3, 1)), [x(), 2, 3], [x()]],
    )
    table.op(
        "narrow",
        torch.narrow,
        [*each(CUBE, (2, 1, 3), (0, 0, 2), (-2, -2, 1), (1, 3, 0), (1, 2, 2)), [x(0, 3), 1, 1, 2]],
    )
    slices = [(2, 1, 4, 1), (2, 0, 5, 2), (-1, -4, -1, 2), (1, -9, 9, 1), (1, 2, 1, 1), (0, 5, 9, 1), (2, 1, 5, 9)]
    table.op("slice", torch.ops.aten.slice, [*each(CUBE, *slices), [x(0, 3), 0, 0, 2, 2]])
    table.op("slice open", lambda a: (a[:, 1:], a[:, :-1], a[:, ::2]), [[CUBE], [x(2, 0)]])
    table.op(
        "select", torch.select, [*each(CUBE, (0, 1), (-1, -2), (1, 3)), [x(3), 0, 2], [x(0, 3), 1, 1], [x(0, 3), 0, 0]]
    )
    table.op("subscript", lambda a: (a[1], a[-1][0]), [[CUBE], [x(2, 1, dtype=I32)]])
    table.op("split", torch.split, [*each(CUBE, (2, 2), (1, 0), (9, -2), (0, 0)), [x(0, 3), 2, 0], [x(0, 3), 2, 1]])
    table.op(
        "split_with_sizes", lambda a, d, *s: a.split_with_sizes(s, d), each(CUBE, (2, 1, 0, 4), (-2, 3), (0, 1, 2))
    )
    table.op("chunk", torch.chunk, [*each(CUBE, (2, 2), (4, -1), (5, 1), (1, 0)), [x(0, 3), 2, 0]])
    table.op("unbind", torch.unbind, [*each(CUBE, (0,), (-2,)), [x(3), 0], [x(0, 3), 0], [x(0, 3), 1]])
    table.op("some pieces unused", lambda a: a.chunk(3, 2)[1] * a.unbind(1)[2][:, :1, None], [[CUBE]])


def add_copies(table: Table) -> None:
    table.op(
        "gather",
        lambda a, index, dim: a.gather(dim, index.long()),
        [
            [CUBE, indices(5, 2, 3, 7), 2],
            [CUBE, indices(3, 1, 4, 2, dtype=I32), -2],
            [CUBE, indices(2, 0, 3, 5), 0],
            [CUBE, indices(2, 2, 4, 5), 0],
            [x(), indices(1), 0],
            *([x(3, 2, dtype=dtype), indices(3, 4, 2), 0] for dtype in (I64, U8, BOOL)),
        ],
    )
    table.op(
        "index_select",
        lambda a, index, dim: a.index_select(dim, index),
        [
            *([CUBE, indices(2, count), dim] for count in (0, 4) for dim in (0, 1, -1)),
            [x(4), indices(4, 9, dtype=I32), 0],
            [x(3, 2), indices(3), 0],
            *([x(), indices(1, count), 0] for count in (1, 2)),
            [x(0, 3), indices(3, 2), 1],
            *([x(3, 2, dtype=dtype), indices(3, 4), 0] for dtype in (I32, BOOL)),
        ],
    )
    table.op(
        "flip",
        lambda a, *d: a.flip(d),
        [*each(CUBE, (0,), (-1, 1), (0, 1, 2), (1, 1)), [x(), 0], [x(0, 3), 0, 1], [x(3, dtype=U8), 0]],
    )

    mixed: list[Sample] = [
        [x(2, dtype=a), x(2, dtype=b), 0] for a, b in ((I32, F16), (F32, F64), (U8, I64), (BOOL, BOOL))
    ]
    joins: list[Sample] = [
        [x(2, 3), x(2, 3), 1],
        [x(2, 1), x(2, 3), -1],
        [x(0, 3), x(2, 3), 0],
        [x(0, 3), x(0, 3), 1],
        [x(), x(), 0],
        *mixed,
    ]
    table.op("cat", lambda a, b, dim: torch.cat([a, b, a], dim), [*joins, [x(2, 1, 2, 3), x(2, 2, 2, 3), 1]])
    table.op(
        "stack",
        lambda a, b, dim: torch.stack([a, b, a], dim),
        [*joins, [x(2, 3), x(2, 3), 2], [x(2), x(2).constant(), -1]],
    )
    table.op("join one", lambda a: (torch.cat([a]), torch.stack([a])), ANY[1:])

    amounts = [(1, 2), (0, 0), (2, 1, 1, 2), (-1, 2), (3, -2, -1, 0), (5, 0)]
    table.op(
        "pad",
        lambda a, mode, *n: F.pad(a if len(n) > 2 else a[0], n, PAD_MODES[mode]),
        [[x(1, 2, 3, 5), mode, *n] for mode in range(3) for n in amounts],
    )
    table.op(
        "pad value",
        lambda a, *n: F.pad(a, n, value=3),
        [*each(x(2, 3), (1, 0, 0, 2), (-3, 0), (-2, -2)), [x(0, 2), 0, 1, 1, 1], [x(2, dtype=I32), 1, 1]],
    )


def after(edit: Callable[..., object]) -> Callable[..., Tensor]:
    """An operation that edits a view of its first input, and returns that whole input."""

    def run(a: Tensor, *others: Tensor) -> Tensor:
        edit(a, *others)
        return a

    return run


def stale_view(a: Tensor, b: Tensor) -> Tensor:
    row = a[1]
    a.mul_(b)
    return row


def sibling_view(a: Tensor, b: Tensor) -> Tensor:
    column = a[:, 2]
    a[0].add_(b, alpha=2)
    return column.exp()


def add_edits_through_views(table: Table) -> None:
    pair: list[Sample] = [[x(2, 3), x(3)], [x(2, 3), x()], [x(2, 3).constant(), x(3)], [x(2, 3), x(3).constant()]]
    table.op("edit select", after(lambda a, b: a[1].mul_(b)), pair)
    table.op("edit slice", after(lambda a, b: a[::2].copy_(b)), pair)
    table.op("edit transpose", after(lambda a, b: a.t()[1:].t().sub_(b.sum())), pair)
    table.op("edit unsqueeze", after(lambda a, b: a.unsqueeze(0).permute(1, 0, 2).add_(b)), pair)
    table.op("edit twice", after(lambda a, b: (a[0].add_(b), a[:, 1].zero_())), pair)
    table.op("edit nothing", after(lambda a, b: a[1:1].mul_(b)), pair)
    table.op("edit from sibling", after(lambda a: a[0].add_(a[1])), [[x(2, 3)]])
    table.op("shift", after(lambda a: a[1:].copy_(a[:-1].clone())), [[x(37)], [x(37).constant()]])
    table.op("add shifted", after(lambda a: a[1:].add_(a[:-1].clone())), [[x(37)], [x(37).constant()]])
    table.op("edit flat view", lambda a: after(lambda c: c.view(-1)[1:5].mul_(3))(a.contiguous()), [[x(2, 3)]])
    table.op("view of an edited base", stale_view, pair)
    table.op("view of an edited sibling", sibling_view, pair)


def write() -> None:
    table = Table()
    add_creation(table)
    add_conversions(table)
    add_views(table)
    add_copies(table)
    add_edits_through_views(table)
    table.save("ops_shapes")
