"""The twin of tests/autograd/ops_reductions.cpp. Most samples end in `keepdim` and the dimensions."""

import torch
from cases import BOOL, I32, I64, INF, NAN, U8, Sample, Table, each, given, x
from torch import Tensor

CUBE = x(2, 3, 3)
TIES = given([[1, 2, 2, 1], [0, 0, 0, 0], [-1, 2, -1, 0.5]])
SPECIAL = given([[1, NAN, 2, NAN], [INF, 1, -INF, 0], [-INF, -INF, -INF, -INF], [1, INF, 0, 2]]).constant()

OVER_ONE: list[Sample] = [
    *each(CUBE, (0, 0), (1, 1), (0, -1), (0, 3)),
    *each(x(3, 1), (0, 1)),
    *each(x(), (0, 0), (1, -1)),
    *each(x(0, 3), (0, 0), (0, 1)),
    *each(x(2, 19), (0, 0), (0, 1)),
    *each(TIES, (0, 0), (0, 1)),
    *each(SPECIAL, (0, 0), (0, 1)),
]
OVER_MANY: list[Sample] = [
    *OVER_ONE,
    *each(CUBE, (0,), (1,), (0, 0, 2), (1, -1, 1), (0, 1, 1)),
    *([tensor, 0] for tensor in (x(), x(0, 3), x(67), TIES)),
]
WHOLE: list[Sample] = [[x(3, 4, dtype=dtype), 0, dim] for dtype in (I64, I32, U8, BOOL) for dim in (0, 1)]


def or_all(a: Tensor, dims: tuple[int, ...]) -> tuple[int, ...]:
    return dims or tuple(range(a.dim())) or (0,)


def add_reduction(table: Table, name: str, samples: list[Sample]) -> None:
    reduce = torch.linalg.vector_norm if name == "norm" else getattr(torch, name)
    table.op(name, lambda a, keep, *dims: reduce(a, dim=or_all(a, dims), keepdim=bool(keep)), samples)


def first_topk(a: Tensor, k: int, dim: int, largest: int) -> tuple[Tensor, Tensor]:
    """PyTorch leaves the order of equal values open; Tessera's is that of a stable sort."""
    shape = a.topk(k, dim).indices.shape
    order = a.argsort(dim=dim, descending=bool(largest), stable=True)[tuple(slice(size) for size in shape)]
    return a.gather(dim, order), order


def write() -> None:
    table = Table()
    for name in ("sum", "amax", "amin"):
        add_reduction(table, name, [*OVER_MANY, *WHOLE])
    for name in ("mean", "norm", "logsumexp"):
        add_reduction(table, name, OVER_MANY)
    table.op(
        "logsumexp large", lambda a: a.logsumexp(1), [[given([[1000, 1004], [-1000, -1004], [-INF, 1]]).constant()]]
    )
    truths = [*OVER_MANY, *WHOLE]
    table.op("any", lambda a, keep, *dims: a.bool().any(or_all(a, dims), bool(keep)), truths)
    table.op("all", lambda a, keep, *dims: a.bool().all(or_all(a, dims), bool(keep)), truths)
    for name in ("var", "std"):
        add_reduction(table, name, OVER_MANY)
    table.op(
        "correction",
        lambda a, n: (a.var(1, correction=n / 2), a.std(0, correction=n / 2)),
        each(x(3, 5), (0,), (1,), (4,)),
    )

    ordered = [*OVER_ONE, *WHOLE]
    table.op("max", lambda a, keep, dim: a.max(dim, bool(keep)), ordered)
    table.op("min", lambda a, keep, dim: a.min(dim, bool(keep)), ordered)
    table.op("argmax", lambda a, keep, dim: a.argmax(dim, bool(keep)), ordered[:-2])
    table.op("argmin", lambda a, keep, dim: a.argmin(dim, bool(keep)), ordered[:-2])
    everything = [[tensor] for tensor in (CUBE, x(), x(0, 3), TIES, SPECIAL, x(3, 4, dtype=I32))]
    table.op("max and min of all", lambda a: (a.max(), a.min()), everything)
    table.op("argmax and argmin of all", lambda a: (a.argmax(), a.argmin(), a.argmax(keepdim=True)), everything)
    table.op(
        "topk",
        first_topk,
        [
            *each(CUBE, (2, -1, 1), (3, 1, 0), (1, 0, 1), (0, 1, 1), (4, 1, 1)),
            *each(x(2, 19), (5, 1, 1), (5, 1, 0)),
            *each(x(0, 3), (2, 1, 1)),
            *each(x(), (1, 0, 1)),
            *(
                [tensor, 3, 1, largest]
                for tensor in (TIES, SPECIAL, x(2, 7, dtype=I64), x(2, 7, dtype=U8))
                for largest in (0, 1)
            ),
        ],
    )
    table.save("ops_reductions")
