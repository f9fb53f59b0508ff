"""The twin of tests/autograd/ops_elementwise.cpp."""

import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from cases import (
    BF16,
    BOOL,
    DTYPES,
    F16,
    F32,
    F64,
    I32,
    I64,
    INF,
    NAN,
    U8,
    Input,
    Sample,
    Table,
    given,
    nonzero,
    positive,
    x,
)

Maker = Callable[..., Input]

SHAPES = [(), (1,), (0, 3), (3, 1, 2), (37,)]
BROADCASTS = [
    ((3, 3), (3, 3)),
    ((), ()),
    ((2, 1, 3), (2, 1)),
    ((), (3,)),
    ((2, 3), ()),
    ((0, 3), (1, 3)),
    ((19,), (19,)),
]
MIXED = [(I64, I64), (I32, U8), (U8, U8), (I32, F16), (F16, BF16), (F32, F64), (BOOL, F32), (BOOL, I32)]
SPECIAL = given([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 20, -20, 100, -100]).constant()
EDGES = [NAN, INF, -INF, 0, 1, -1, 2, -0.5]
EDGE_PAIRS = (given([[edge] for edge in EDGES]).constant(), given(EDGES).constant())
KINKS = given([0, 1, -1, 0.5, -0.5])
TIES = (given([0, 1, -1, 2, 0]), given([0, 1, 1, 0, 2]))


def unary(make: Maker = x, dtypes: tuple[torch.dtype, ...] = (I64, I32, U8)) -> list[Sample]:
    return [*([make(*shape)] for shape in SHAPES), *([make(5, dtype=dtype)] for dtype in dtypes), [SPECIAL]]


def binary(left: Maker = x, right: Maker = x) -> list[Sample]:
    return [
        *([left(*a), right(*b)] for a, b in BROADCASTS),
        *([left(4, dtype=a), right(4, dtype=b)] for a, b in MIXED),
        [left(3, dtype=F16), right(dtype=F64)],
        [left(3, dtype=I32), right(dtype=I64)],
        [left(3).constant(), right(2, 3)],
        [left(3), right(2, 3).constant()],
        [left(2), right(3)],
        EDGE_PAIRS,
    ]


def with_number(make: Maker = x) -> list[Sample]:
    return [[make(2, 3)], [make()], [make(0)], *([make(3, dtype=dtype)] for dtype in (I64, I32, U8)), [SPECIAL]]


def add_unary(table: Table) -> None:
    table.op("neg", operator.neg, unary())
    for name in ("abs", "sign", "floor", "ceil", "round", "square", "relu"):
        table.op(name, getattr(torch, name), [*unary(), [KINKS]])
    for name in ("exp", "expm1", "sin", "cos", "tanh", "erf", "sigmoid", "isnan", "isinf", "isfinite", "logical_not"):
        table.op(name, getattr(torch, name), [*unary(x, (I64, U8, BOOL)), [KINKS]])
    for name in ("sqrt", "rsqrt", "log", "log1p"):
        table.op(name, getattr(torch, name), unary(positive))
    table.op("reciprocal", torch.reciprocal, unary(nonzero))

    # PyTorch has no integer kernels for these, and its value at an infinity depends on the kernel that it picks.
    gates: list[Sample] = [*unary()[:-1], [given([0, 5, -5, 20, -20, 100, -100])], [given([NAN]).constant()]]
    table.op("silu", lambda a: F.silu(a * 1.0), gates)
    table.op("gelu", lambda a: F.gelu(a * 1.0), gates)
    table.op("gelu tanh", lambda a: F.gelu(a * 1.0, approximate="tanh"), gates)


def add_arithmetic(table: Table) -> None:
    pairs = [(a, b) for a in DTYPES for b in DTYPES]
    table.op("add", operator.add, binary())
    table.op("promote tensors", operator.add, [[x(2, dtype=a), x(2, dtype=b)] for a, b in pairs])
    table.op("promote 0-dim", operator.mul, [[x(2, dtype=a), positive(dtype=b)] for a, b in pairs])
    table.op("promote 0-dims", operator.mul, [[positive(dtype=a), positive(dtype=b)] for a, b in pairs])
    table.op(
        "promote numbers", lambda a: (a + True, a * 2, 0.5 * a), [[x(*s, dtype=d)] for d in DTYPES for s in ((), (2,))]
    )
    table.op("sub", operator.sub, [sample for sample in binary() if all(t.dtype != BOOL for t in tensors_of(sample))])
    table.op("mul", operator.mul, [*binary(), [x(4, dtype=BOOL), x(4, dtype=BOOL)]])
    table.op("div", operator.truediv, binary(x, nonzero))
    table.op("floor_divide", lambda a, b: a.detach() // b.detach(), binary(x, nonzero))
    table.op("remainder", torch.remainder, binary(x, nonzero))
    table.op("pow", torch.pow, [*binary(positive, x), TIES])
    table.op("maximum", torch.maximum, [*binary(), TIES])
    table.op("minimum", torch.minimum, [*binary(), TIES])
    table.op("same operand twice", lambda a: (a * a, a + a), [[nonzero(2, 3)]])

    table.op("add number", lambda a: (a + 3, 0.25 + a), with_number())
    table.op("sub number", lambda a: (a - 3, 0.25 - a, 2 - a), with_number())
    table.op("mul number", lambda a: (a * 3, -0.3 * a), with_number())
    table.op("div number", lambda a: (a / 3, 0.75 / a), with_number(nonzero))
    table.op(
        "floor_divide number", lambda a: (a.detach() // 2, a.detach() // -0.75, 5 // a.detach()), with_number(nonzero)
    )
    table.op("remainder number", lambda a: (a % 2, a % -0.75), with_number(nonzero))
    table.op("remainder of number", lambda a: torch.tensor(5) % a, with_number(nonzero))
    table.op("pow whole", lambda a, n: a**n, [[t, n] for n in range(4) for t in (x(2, 3), KINKS, x(3, dtype=I32))])
    table.op("pow halves", lambda a, n: a ** (n / 2), [[positive(2, 3), n] for n in (-4, -2, -1, 1, 2, 3, 4)])
    table.op("pow of number", lambda a: (2**a, 0.5**a), with_number(positive)[:-1])
    table.op("maximum number", lambda a: a.maximum(torch.tensor(1)), [*with_number(), [KINKS]])
    table.op("minimum number", lambda a: torch.tensor(0.5).minimum(a), [*with_number(), [KINKS]])

    table.op("clamp", lambda a: a.clamp(-0.5, 1), [*unary(), [KINKS]])
    table.op("clamp one side", lambda a: (a.clamp(min=1), a.clamp(max=0.5)), [*with_number(), [KINKS]])
    table.op("clamp crossed", lambda a: a.clamp(1, 0), with_number())
    table.op("lerp", lambda a, b: (a.lerp(b, 0.25), a.lerp(b, 1.5)), [[x(*a), x(*b)] for a, b in BROADCASTS])


def tensors_of(sample: Sample) -> list[Input]:
    return [item for item in sample if isinstance(item, Input)]


def add_logic(table: Table) -> None:
    comparisons = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    table.op("compare", lambda a, b: [compare(a, b) for compare in comparisons], [*binary(), TIES])
    table.op(
        "compare number", lambda a: (a == 1, a != 0.5, a < 0.5, a >= 1, a < 1.5, a <= 0), [*with_number(), [KINKS]]
    )
    logical = [*binary(), TIES, [x(2, 1, dtype=BOOL), x(5, dtype=BOOL)]]
    table.op("logical", lambda a, b: (a.logical_and(b), a.logical_or(b)), logical)
    table.op(
        "where",
        torch.where,
        [
            *([x(*c, dtype=BOOL), x(*a), x(*b)] for a, b in BROADCASTS for c in (a, b)),
            [x(2, 1, 1, dtype=BOOL), x(3, 1), x(2)],
            *([x(4, dtype=BOOL), x(4, dtype=a), x(4, dtype=b)] for a, b in MIXED),
            [x(8, 8, dtype=BOOL), *EDGE_PAIRS],
        ],
    )
    table.op(
        "where number",
        lambda c, a: (torch.where(c, a, 2), torch.where(c, -0.5, a), torch.where(c, 1, 0), torch.where(c, 0.5, 2)),
        [[x(2, 3, dtype=BOOL), x(3, dtype=dtype)] for dtype in (F64, I32, BOOL)],
    )


def add_in_place(table: Table) -> None:
    def into(right: Maker = x) -> list[Sample]:
        return [
            *([x(*a), right(*b)] for a, b in [*BROADCASTS, ((2, 3, 2), (3, 1))]),
            *(
                [x(4, dtype=a), right(4, dtype=b)]
                for a, b in [(I64, I32), (I32, I64), (F16, F32), (F32, I64), (I32, F32)]
            ),
            [x(2, 3).constant(), right(3)],
        ]

    table.op("copy_", lambda a, b: a.copy_(b), into())
    table.op("add_", lambda a, b: a.add_(b), into())
    table.op("sub_", lambda a, b: a.sub_(b), into())
    table.op("mul_", lambda a, b: a.mul_(b), into())
    table.op("div_", lambda a, b: a.div_(b), into(nonzero))
    table.op("add_ alpha", lambda a, b: a.add_(b, alpha=3), into())
    table.op("sub_ alpha", lambda a, b: a.sub_(b, alpha=0.5), into()[:8])
    table.op("lerp_", lambda a, b: a.lerp_(b, 0.75), into()[:8])
    table.op("fill_", lambda a: a.fill_(3), unary(x, (I64, I32, U8, BOOL)))
    table.op("zero_", lambda a: a.zero_(), unary(x, (I64, BOOL)))
    table.op("clamp_", lambda a: a.clamp_(0, 1), [*unary(), [KINKS]])
    table.op("edit by whole numbers", lambda a: a.add_(2, alpha=3).mul_(2).sub_(1), with_number())
    table.op("edit by fractions", lambda a: a.add_(0.5).div_(4), with_number())
    table.op("compound assignment", lambda a, b: a.add_(b).mul_(b).sub_(1).div_(2), [[x(2, 3), x(3)]])
    table.op("edit by itself", lambda a: a.add_(a), [[x(2, 3)]])
    # PyTorch refuses these two, or leaves them undefined. Tessera reads the operand as it was before the edit.
    table.op("scale by itself", lambda a: a.mul_(a.clone()), [[x(2, 3)], [x(2, 3).constant()]])
    table.op("edit by own transpose", lambda a: a.sub_(a.t().clone()), [[x(3, 3)], [x(3, 3).constant()]])


def write() -> None:
    table = Table()
    add_unary(table)
    add_arithmetic(table)
    add_logic(table)
    add_in_place(table)
    table.save("ops_elementwise")
