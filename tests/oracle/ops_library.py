"""The twin of tests/autograd/ops_library.cpp."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from cases import (
    BOOL,
    F32,
    I32,
    I64,
    INF,
    NAN,
    U8,
    Input,
    Sample,
    Table,
    each,
    fractions,
    given,
    indices,
    nonzero,
    positive,
    x,
)
from ops_layers import REDUCTIONS
from torch import Tensor

INTERPOLATIONS = ["linear", "lower", "higher", "midpoint", "nearest"]


def within_one(*shape: int) -> Input:
    return Input(shape, lambda v: v / 2)


def signs(*shape: int) -> Input:
    return Input(shape, lambda v: v.sign()).constant()


def exact_digamma(a: Tensor) -> Tensor:
    """PyTorch's own derivative has only nine digits, so this takes it from the zeta function."""
    fixed = a.detach()
    return a.digamma() if not a.requires_grad else fixed.digamma() + torch.special.zeta(2, fixed) * (a - fixed)


def add_functions(table: Table) -> None:
    domains: dict[str, Callable[[int], Input]] = dict.fromkeys(
        ["atan", "sinh", "cosh", "asinh", "exp2", "erfc", "lgamma", "trunc", "frac", "deg2rad", "rad2deg"], x
    )
    domains |= dict.fromkeys(["tan", "asin", "acos", "atanh", "erfinv"], within_one)
    domains |= {"log2": positive, "log10": positive, "logit": fractions}
    for name, domain in domains.items():
        table.op(name, getattr(torch, name), [[domain(7)], [given([0, 1, 2], I64)]])
    table.op("acosh", torch.acosh, [[given([1.25, 2, 40])]])
    table.op("digamma", exact_digamma, [[given([-2.5, -0.25, 0.5, 1, 3.5, 24])], [given([0, -1, INF]).constant()]])
    table.op("logit clamped", lambda a: a.logit(0.25), [[fractions(9)]])
    table.op("round to decimals", lambda a, d: a.round(decimals=d), each(given([1.125, -27.25, 151]), (1,), (-1,)))

    pairs: list[Sample] = [[x(2, 3), nonzero(3)], [x(), nonzero(2)], [x(0, 3), x(3)], [x(2), x(3)]]
    whole: list[Sample] = [[x(7, dtype=I64), nonzero(7, dtype=I32)], [given([2**40 + 1, -7], I64), given([3, 2], I64)]]
    for name in ("atan2", "hypot", "logaddexp", "copysign"):
        table.op(name, getattr(torch, name), pairs)
    table.op("fmod", torch.fmod, pairs + whole)
    table.op("div", lambda a, b: [a.div(b, rounding_mode=mode) for mode in ("trunc", "floor")], pairs[:1] + whole)
    holes = [given([1, NAN, NAN, 2]).constant(), given([NAN, 3, NAN, 1]).constant()]
    table.op("fmax and fmin", lambda a, b: (a.fmax(b), a.fmin(b)), [*pairs, *whole, holes])
    triples: list[Sample] = [[x(2, 3), x(3), nonzero(2, 1)], [x(3, dtype=I64), x(3, dtype=I64), nonzero(3, dtype=I64)]]
    table.op("addcmul", lambda a, b, c: a.addcmul(b, c, value=2), triples)
    table.op("addcdiv", lambda a, b, c: a.addcdiv(b, c, value=0.5), triples)
    table.op("lerp", lambda a, b, c: (a.lerp(b, c), a.clone().lerp_(b, c)), [[x(2, 3), x(3), fractions(2, 1)]])


def add_predicates(table: Table) -> None:
    bits: list[Sample] = [[x(2, 5, dtype=dtype), x(5, dtype=dtype)] for dtype in (I64, I32, U8, BOOL)]
    table.op(
        "and, or, xor and not", lambda a, b: (a & b, a | b, a ^ b, ~a), [*bits, [x(3, dtype=BOOL), x(3, dtype=I32)]]
    )
    counts = given([0, 1, 3, 31, 70], I64)
    table.op("shifts", lambda a, b: (a << b, a >> b), [[given([5, -5, -9, 3, -3], I64), counts]])
    extremes = given([-INF, -1, -0.0, 0, 1, INF]).constant()
    table.op(
        "signbit and infinities", lambda a: (a.signbit(), a.isposinf(), a.isneginf()), [[extremes], [x(3, dtype=I32)]]
    )
    table.op("logical_xor", torch.logical_xor, [[given([[0], [2]]).constant(), given([0, 1, 3], I64)]])
    near = [given([1, 1, NAN, INF, INF]).constant(), given([1.25, 1.5, NAN, INF, 1]).constant()]
    table.op("isclose", lambda a, b, nan: a.isclose(b, 0.125, 0.125, bool(nan)), [[*near, 0], [*near, 1]])
    table.op("isin", torch.isin, [[x(3, 4, dtype=I64), x(*s, dtype=I64)] for s in ((5,), (2, 2), (), (0,))])


def add_statistics(table: Table) -> None:
    holes = each(given([[1, NAN, 0], [NAN, 2, 4]]), (0,), (-1,), (2,))
    table.op("count, nansum and nanmean", lambda a, d: (a.count_nonzero(d), a.nansum(d), a.nanmean(d, True)), holes)
    rows = each(x(3, 4), (0,), (1,))
    table.op("var_mean", lambda a, d: torch.var_mean(a, d, correction=0), rows)
    table.op("std_mean", lambda a, d: torch.std_mean(a, d, keepdim=True), rows)
    table.op("aminmax", lambda a, d: torch.aminmax(a.detach(), dim=d), each(x(3, 4).constant(), (0,), (1,)))
    picks = [*each(x(3, 5), (2, 1, 0), (3, 0, 1), (4, 0, 0), (0, 0, 0)), [x(), 1, 0, 1]]
    table.op("kthvalue", lambda a, k, d, keep: a.kthvalue(k, d, bool(keep)), picks)
    shares = given([0, 0.375, 0.75, 1]).constant()
    table.op(
        "quantile",
        lambda a, q, d, i: a.quantile(q, d, keepdim=d == 0, interpolation=INTERPOLATIONS[i]),
        [[x(2, 6), shares, 1, i] for i in range(5)] + [[given([[1, NAN], [2, 3]]).constant(), shares, 0, 0]],
    )
    table.op("quantile of all", lambda a: a.quantile(0.25), [[x(2, 3)], [x()], [x(0)]])


def add_matrices(table: Table) -> None:
    table.op("dot", torch.dot, [[x(5), x(5)], [x(0), x(0)], [x(5), x(4)], [x(1, 5), x(5)]])
    table.op("mv", torch.mv, [[x(2, 5), x(5)], [x(5), x(5)]])
    sums = [[x(*s), x(2, 3), x(3, 4), beta] for s, beta in (((4,), 2), ((2, 4), 0), ((3, 2, 4), 1))]
    table.op("addmm", lambda a, b, c, beta: a.addmm(b, c, beta=beta, alpha=0.5), sums)
    table.op("addmv", torch.addmv, [[x(2), x(2, 3), x(3)]])
    table.op("inner", torch.inner, [[x(2, 3), x(4, 3)], [x(), x(2)], [x(2, 3), x(1)]])
    table.op("tensordot", torch.tensordot, [[x(2, 3, 2), x(3, 2, 2), 2], [x(2), x(3), 0], [x(2, 3), x(2, 3), 1]])
    table.op(
        "tensordot pairs",
        lambda a, b: torch.tensordot(a, b, ([2, 0], [0, 1])),
        [[x(2, 3, 4), x(k, 2)] for k in (4, 1, 3)],
    )
    table.op(
        "bilinear", F.bilinear, [[x(*s, 2), x(*s, 3), x(2, 2, k), x(2)] for s, k in (((2,), 3), ((), 3), ((2,), 2))]
    )
    table.op(
        "kron", torch.kron, [[x(2, 2), x(2, 3)], [x(2), x(2, 1, 2)], [x(), x(0)], [x(2, dtype=I64), x(3, dtype=I64)]]
    )
    table.op(
        "cross", lambda a, b, d: a.cross(b, d), [[x(2, 3), x(1, 3), 1], [x(3, 2), x(3, 2), 0], [x(2, 3), x(2, 3), 0]]
    )
    table.op("trace", torch.trace, [[x(3, 4)], [x(3, 3, dtype=I32)], [x(3)]])
    table.op("diag", torch.diag, [[x(*s), d] for s in ((3,), (3, 4)) for d in (0, -1)] + [[x(2, 2, 2), 0]])
    table.op("diag_embed", torch.diag_embed, each(x(2, 2), (0, -2, -1), (1, 2, 0), (-1, 0, 1), (0, 1, 1)))
    table.op(
        "block_diag", torch.block_diag, [[x(2, 2), x(3), x()], [x(2, 2), x(0, 1), x(1, 2)], [x(1, 1, 1), x(), x()]]
    )
    table.op("cdist", torch.cdist, [[x(2, 2, 3), x(3, 3), p] for p in (0, 1, 2, 3)] + [[x(2, 3), x(2, 2), 2]])
    table.op("cdist by product", lambda a, b: torch.cdist(a, b, 2, "use_mm_for_euclid_dist"), [[x(2, 4), x(3, 4)]])
    table.op("pairwise_distance", F.pairwise_distance, [[x(2, 3), x(3), 1], [x(2, 3), x(2, 3), 2]])


def add_rearrangements(table: Table) -> None:
    table.op("movedim", lambda a, *n: a.movedim(n[:2], n[2:]), each(x(2, 3, 2), (0, -1, 1, 0), (0, 0, 1, 2)))
    table.op("broadcast_tensors", torch.broadcast_tensors, [[x(2, 1), x(3)], [x(2), x(3)]])
    for name in ("vsplit", "hsplit", "dsplit"):
        table.op(name, getattr(torch, name), [[x(2, 2, 2), 2], [x(4), 2], [x(2, 2, 2), 3]])
    table.op("hsplit at", lambda a: a.hsplit([2]), [[x(2, 3)]])
    for name in ("vstack", "hstack", "dstack", "column_stack"):
        shapes = [((), ()), ((2,), (2,)), ((2, 2), (2, 2)), ((2, 2), (2,))]
        table.op(name, lambda a, b, name=name: getattr(torch, name)([a, b]), [[x(*a), x(*b)] for a, b in shapes])
    table.op("cartesian_prod", torch.cartesian_prod, [[x(2), x(n), x(2)] for n in (3, 0)])
    table.op("flipud and fliplr", lambda a: (a.flipud(), a.fliplr()), [[x(2, 3)], [x(3)]])
    table.op("rot90", lambda a, k: a.rot90(k, (2, 0)), each(x(2, 1, 3), (0,), (1,), (2,), (-1,)))
    table.op("channel_shuffle", F.channel_shuffle, each(x(1, 6, 2), (2,), (4,)))
    table.op("take", torch.take, [[x(2, 3), given([[5, -1], [-6, 2]], I64)]])
    table.op("take_along_dim", torch.take_along_dim, [[x(2, 3), indices(3, 1, 4), 1], [x(3, 1), indices(3, 2, 2), 0]])
    table.op(
        "triangle indices",
        lambda _, *n: (torch.tril_indices(*n), torch.triu_indices(*n)),
        each(x().constant(), (3, 4, 0), (4, 3, -2), (3, 3, 1), (2, 2, 5), (0, 3, 0), (-1, 3, 0)),
    )


def add_layers(table: Table) -> None:
    for name in ("mish", "selu", "softsign", "hardtanh", "hardshrink", "softshrink", "tanhshrink"):
        table.op(name, getattr(F, name), [[x(9)], [given([-100, -1, 0, 1, 100])]])
    table.op("celu", lambda a: F.celu(a, 0.5), [[x(9)], [given([-100, 100])]])
    table.op("threshold", lambda a: F.threshold(a, 0.5, 3), [[x(9)]])
    table.op("softmin", F.softmin, each(x(2, 3), (0,), (2,)))
    table.op("prelu", F.prelu, [[x(2, 3, 2), x(3)], [x(4), x(1)], [x(), x()], [x(2, 3), x(2)]])
    table.op(
        "instance_norm",
        lambda a, w, b: F.instance_norm(a, None, None, w, b),
        [[x(2, 2, n), x(2), x(2)] for n in (5, 1)],
    )

    def moving(a: Tensor, mean: Tensor, var: Tensor, own: int) -> tuple[Tensor, ...]:
        return F.instance_norm(a, mean, var, use_input_stats=bool(own), momentum=0.25), mean, var

    statistics = [x(2, dtype=F32).constant(), positive(2, dtype=F32).constant()]
    table.op("instance_norm moving", moving, [[x(2, 2, 2, 3, dtype=F32), *statistics, own] for own in (0, 1)])
    table.op("local_response_norm", lambda a, n: F.local_response_norm(a, n, 0.5), each(x(1, 4, 2), (2,), (3,)))


def add_losses(table: Table) -> None:
    def loss(name: str, inputs: list[Input], **options: object) -> None:
        def call(*arguments: Tensor | int) -> Tensor:
            *tensors, choice = arguments
            return getattr(F, name)(*tensors, **options, reduction=REDUCTIONS[int(choice)])

        table.op(name, call, [[*inputs, 0], [*inputs, 1]], "widens")

    loss("margin_ranking_loss", [x(6), x(6), signs(6)], margin=0.25)
    loss("hinge_embedding_loss", [x(8), signs(8)])
    loss("cosine_embedding_loss", [x(4, 3), x(4, 3), given([1, -1, -1, 1]).constant()], margin=-0.5)
    loss("soft_margin_loss", [x(2, 3), signs(2, 3)])
    loss("multilabel_soft_margin_loss", [x(2, 3), fractions(2, 3), positive(3)])
    loss("triplet_margin_loss", [x(4, 3), x(4, 3), x(4, 3)], swap=True)
    loss("binary_cross_entropy", [fractions(2, 3), fractions(2, 3), positive(3).constant()])
    loss("poisson_nll_loss", [x(6), positive(6)], full=True)
    loss("gaussian_nll_loss", [x(2, 3), x(2, 3), positive(2)], full=True)
    table.op(
        "multi_margin_loss",
        lambda a, t, w, p: F.multi_margin_loss(a, t, p, 0.75, w, reduction="none"),
        [[x(3, 4), indices(4, 3), positive(4).constant(), p] for p in (1, 2, 3)],
        "widens",
    )


def write() -> None:
    table = Table()
    for add in (
        add_functions,
        add_predicates,
        add_statistics,
        add_matrices,
        add_rearrangements,
        add_layers,
        add_losses,
    ):
        add(table)
    table.save("ops_library")
