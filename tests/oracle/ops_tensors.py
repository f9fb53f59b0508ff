"""The twin of tests/autograd/ops_tensors.cpp."""

import torch
from cases import BOOL, F64, I32, I64, INF, NAN, U8, Sample, Table, each, given, positive, x
from torch import Tensor

EQUATIONS: dict[str, list[tuple[int, ...]]] = {
    "ij,jk->ik": [(2, 3), (3, 4)],
    "bhqd, bhkd -> bhqk": [(2, 2, 3, 2), (2, 1, 2, 2)],
    "...ij,...j": [(2, 1, 2, 3), (3, 3)],
    "iji->j": [(3, 2, 3)],
    "ii": [(3, 3)],
    "bA": [(2, 3)],
    "i...->i": [(2, 3, 2)],
    "i,j->ji": [(2,), (3,)],
    "ij,jk,k->i": [(2, 3), (3, 4), (4,)],
    "abc,ad,ab->db": [(2, 3, 2), (2, 2), (2, 3)],
    "ij,j->": [(2, 0), (0,)],
    ",i->i": [(), (3,)],
}
ORDERS = [1, 2, 3, 0.5, -1, INF, -INF, 0]


def add_rearranging(table: Table) -> None:
    counts: list[Sample] = [*each(x(2, 3), (2, 1), (1, 1), (2, 1, 2), (0, 2), (2,), (1, -1)), [x(), 3], [x(1, 0), 2, 2]]
    table.op("repeat", lambda a, *n: a.repeat(n), counts)
    table.op("tile", lambda a, *n: a.tile(n), counts)
    table.op("repeat_interleave", torch.repeat_interleave, each(x(2, 3), (2,), (2, 0), (3, -1), (0, 1), (1, 1), (2, 2)))
    table.op(
        "repeat_interleave by counts",
        torch.repeat_interleave,
        [[x(2, 3), given(c, I64), *dim] for c, dim in (([2, 0, 1], [1]), ([2], []), ([1, 2], [1]), ([1, -1], [0]))],
        "reads",
    )
    table.op(
        "repeat_interleave to a size",
        lambda a, c: a.repeat_interleave(c, 0, output_size=6),
        [[x(3, 2), given([2, 0, 4], I64)]],
    )
    table.op(
        "roll",
        lambda a, *n: a.roll(n[::2], n[1::2]),
        [*each(x(3, 4), (1, 0), (-5, 1), (2, 0, 9, -1), (1, 2)), [x(0, 2), 1, 0]],
    )
    table.op("roll flattened", torch.roll, [[x(3, 4), 5], [x(), 1]])
    windows = [*each(x(2, 7, 2), (1, 3, 2), (1, 2, 3), (0, 2, 1), (-1, 0, 1), (1, 8, 1), (1, 2, 0)), [x(), 0, 1, 1]]
    table.op("unfold", Tensor.unfold, windows)
    table.op("tensor_split", torch.tensor_split, each(x(2, 7), (3, 1), (4, 0), (0, 0)))
    table.op("tensor_split at", lambda a, *n: a.tensor_split(n, 1), each(x(2, 7), (2,), (1, -2, 9), (5, 2)))
    diagonals = [*each(x(3, 2, 4), (0, 0, 2), (1, 2, 0), (-1, 0, 1), (2, 0, -1), (9, 0, 1), (0, 1, 1)), [x(3), 0, 0, 1]]
    table.op("diagonal", torch.diagonal, diagonals)

    def edit_diagonal(a: Tensor, *n: int) -> Tensor:
        a = a.clone()
        a.diagonal(*n).mul_(3)
        return a

    table.op("diagonal edited", edit_diagonal, diagonals)
    table.op(
        "atleast",
        lambda a: (torch.atleast_1d(a), torch.atleast_2d(a), torch.atleast_3d(a)),
        [[x(*shape)] for shape in ((), (2,), (2, 3), (1, 2, 1, 2))],
    )
    table.op(
        "meshgrid",
        lambda a, b, c, xy: torch.meshgrid(a, b, c, indexing="xy" if xy else "ij"),
        [[x(2), x(3), last, xy] for last in (x(), x(2), x(1, 1)) for xy in (0, 1)],
    )
    table.op(
        "linspace",
        lambda a, start, end, steps: torch.linspace(start / 10, end / 10, steps, dtype=a.dtype),
        [
            [a, *n]
            for a in (x().constant(), x(dtype=I64))
            for n in ((0, 30, 7), (43, -21, 4), (5, 9, 1), (0, 1, 0), (0, 1, -1))
        ],
    )
    table.op(
        "eye", lambda a, n, m: torch.eye(n, m, dtype=a.dtype), each(x().constant(), (2, 4), (3, 1), (0, 2), (2, -1))
    )


def add_scans(table: Table) -> None:
    rows = [*each(x(2, 5, 3), (0,), (1,), (-1,), (3,)), [x(11), 0], [x(), 0], [x(0, 3), 0], [x(3, 1), 1]]
    rows += [[given([[2, 0, 3, 1], [0, 1.5, 0, 2]]), 1]] + [[x(2, 5, dtype=dtype), 1] for dtype in (I32, U8, BOOL)]
    table.op("prod", lambda a, dim: (a.prod(dim), a.prod(dim, True)), rows)
    table.op("prod of all", torch.prod, [[x(2, 3)], [x()], [x(0)]])
    table.op("cumprod", torch.cumprod, rows)
    ties = [[given([1, 3, 3, 1, 1, NAN, 4, NAN]).constant(), 0], [given([2, 1, 2, 2, 0, 5]), 0]]
    table.op("cummax and cummin", lambda a, dim: (*a.cummax(dim), *a.cummin(dim)), rows + ties)
    table.op("median", lambda a, dim: (*a.median(dim), *a.median(dim, True)), rows + ties)
    medians = [x(2, 3), x(7), x(), given([-2, -2, 1, -3]), given([1, NAN, 0]).constant(), x(4, dtype=I64)]
    table.op("median of all", torch.median, [[a] for a in medians])
    table.op(
        "diff",
        torch.diff,
        [*each(x(2, 5), (1, -1), (2, 1), (0, 0), (3, 0), (-1, 0)), [x(5, dtype=BOOL), 1, 0], [x(), 1, 0]],
    )
    table.op("diff with ends", lambda a, b, c: a.diff(2, 1, b, c), [[x(2, 3), x(n, 1), x(2, 2)] for n in (2, 1)])


def add_products(table: Table) -> None:
    for equation, shapes in EQUATIONS.items():
        table.op(f"einsum {equation}", lambda *t, e=equation: torch.einsum(e, *t), [[x(*shape) for shape in shapes]])
    pairs = [((2, 3), (3, 4)), ((2, 2, 3), (2, 3, 1)), ((1, 2, 3), (2, 3, 1)), ((2,), (3,))]
    for name in ("mm", "bmm", "outer"):
        table.op(name, getattr(torch, name), [[x(*a), x(*b)] for a, b in pairs])
    table.op(
        "baddbmm",
        lambda a, b, c, beta: torch.baddbmm(a, b, c, beta=beta / 2, alpha=0.25),
        [
            [a, x(2, 2, 3), x(2, 3, 2), beta]
            for a, beta in ((x(2, 2, 2), 1), (x(2), 2), (given([NAN, 1]), 0), (x(3), 1))
        ],
    )
    table.op(
        "solve_triangular",
        lambda a, b, upper, left, unit: torch.linalg.solve_triangular(
            a, b, upper=bool(upper), left=bool(left), unitriangular=bool(unit)
        ),
        [[positive(2, 3, 3), x(3, 3), upper, left, 0] for upper in (0, 1) for left in (0, 1)]
        + [[x(n, n), x(2, n, 2), 0, 1, 1] for n in (0, 1, 5)]
        + [[x(3, 3), x(2, 3), 0, 1, 0]],
    )
    table.op(
        "vector_norm",
        lambda a, order, *dims: torch.linalg.vector_norm(a, ORDERS[order], dims or None, bool(dims)),
        [[a, order, *dims] for order in range(7) for a, dims in ((x(2, 3), []), (x(2, 3, 2), [0, 2]), (x(2, 0), [1]))]
        + [[given([[0, 0], [0, -2]]), order, 1] for order in range(4)]
        + [[given([[0, NAN, 3], [0, -2, 0]]).constant(), order, 1] for order in (4, 7)],
    )


def add_elementwise(table: Table) -> None:
    table.op(
        "xlogy",
        torch.xlogy,
        [
            [x(2, 3), positive(3)],
            [given([0, 0]), given([2, 0.5])],
            [given([0, 0, 0, 1]).constant(), given([0, -1, NAN, 0]).constant()],
        ],
    )
    special = [[given([1.5, NAN, INF, -INF])], [x(3, dtype=I32)]]
    table.op("nan_to_num", lambda a: a.nan_to_num(2, 3, -4), special)
    table.op(
        "nan_to_num to the limits",
        torch.nan_to_num,
        [[given([NAN, INF, -INF], t).constant()] for t in (F64, torch.float32, torch.float16, torch.bfloat16)],
        "typed",
    )
    bounds: list[Sample] = [[x(2, 3), x(3), positive(2, 1)], [x(3, dtype=I32), x(3, dtype=I64), positive(1, dtype=I64)]]
    table.op(
        "clamp by tensors",
        lambda a, b, c: (a.clamp(b, c), a.clamp(b), a.clamp(None, c), a.clone().clamp_(b, c)),
        bounds,
    )
    table.op(
        "add and sub with alpha",
        lambda a, b: (a.add(b, alpha=3), a.sub(b, alpha=3)),
        [[x(2, 3), x(3)], [x(3, dtype=I32), x(dtype=I64)]],
    )


def write() -> None:
    table = Table()
    for add in (add_rearranging, add_scans, add_products, add_elementwise):
        add(table)
    table.save("ops_tensors")
