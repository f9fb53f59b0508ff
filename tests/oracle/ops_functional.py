"""The twin of tests/autograd/ops_functional.cpp."""

import torch
import torch.nn.functional as F
from cases import I32, I64, INF, Operation, Sample, Table, each, fractions, given, indices, positive, x
from torch import Tensor

REDUCTIONS = ["none", "mean", "sum", "batchmean"]
MODES = ["nearest", "nearest-exact", "bilinear", "bicubic", "linear", "trilinear", "area"]


def add_activations(table: Table) -> None:
    values: list[Sample] = [[x(2, 3)], [x()], [x(0, 2)], [given([-200, -6, -3, 0, 3, 6, 7, 200])]]
    for name in ("softplus", "logsigmoid", "elu", "leaky_relu", "relu6", "hardswish"):
        table.op(name, getattr(F, name), values)
    # PyTorch's own gradient has a single-precision 1/6.
    table.op("hardsigmoid", lambda a: F.relu6(a + 3) / 6, values)
    table.op("activation options", lambda a: (F.softplus(a, 2, 1), F.elu(a, 0.5), F.leaky_relu(a, -2)), values[:1])
    table.op("glu", F.glu, [*each(x(2, 3, 2), (0,), (1,), (-1,)), [x(0, 2), 1], [x(), 0]])
    table.op("dropout of channels off", lambda a: (a, a * 0, a), [[x(2, 2, 1, 2)]])


def add_directions(table: Table) -> None:
    vectors = [*each(x(2, 3), (2, 1), (2, 0), (1, -1), (3, 1), (2, 2)), [given([[0, 0], [0.125, 0]]), 2, 1]]
    table.op("normalize", lambda a, p, dim: F.normalize(a, p, dim, 0.25), vectors)
    pairs: list[Sample] = [[x(2, 3), x(2, 3), 1], [x(2, 1, 3), x(2, 3), -2], [x(3), x(3), 0], [x(2, 3), x(2, 2), 1]]
    table.op("cosine_similarity", F.cosine_similarity, pairs)
    table.op("weight_norm", torch._weight_norm, [[x(2, 3, 2), x(1, 3, 1), 1], [x(2, 3), x(2, 1), 0]])


def add_convolutions(table: Table) -> None:
    # stride, padding, dilation, groups
    signals: list[Sample] = [[x(2, 2, 5), x(2, 2, 2), x(2), 2, 1, 2, 1], [x(2, 4), x(4, 1, 3), x(4), 1, 0, 1, 2]]
    signals += [[x(0, 2, 4), x(1, 2, 1), x(1), 1, 0, 1, 1], [x(2, 2), x(1, 2, 3), x(1), 1, 0, 1, 1]]
    table.op("conv1d", F.conv1d, signals)
    # stride, padding and dilation, each for three axes, then groups
    volumes: list[Sample] = [
        [x(2, 1, 3, 2, 2), x(2, 1, 2, 2, 1), x(2), 1, 1, 1, 0, 0, 0, 1, 1, 1, 1],
        [x(4, 4, 1, 2), x(2, 2, 2, 1, 2), x(2), 2, 1, 2, 1, 0, 1, 2, 1, 1, 2],
        [x(0, 1, 2, 2, 2), x(1, 1, 1, 1, 1), x(1), 1, 1, 1, 0, 0, 0, 1, 1, 1, 1],
        [x(1, 1, 2, 2), x(1, 1, 2, 1, 1), x(1), 1, 1, 1, 0, 0, 0, 1, 1, 1, 1],
    ]
    table.op("conv3d", lambda a, w, b, *n: F.conv3d(a, w, b, n[:3], n[3:6], n[6:9], n[9]), volumes)
    table.op(
        "same padding",
        lambda a, w, dilation: getattr(F, f"conv{w.dim() - 2}d")(a, w, None, 1, "same", dilation),
        [[x(1, 5), x(1, 1, 4), 1], [x(1, 3, 4), x(1, 1, 3, 2), 3], [x(1, 2, 2, 3), x(1, 1, 2, 1, 3), 1]],
    )
    # stride, padding, output padding, groups, dilation
    table.op(
        "conv_transpose1d",
        F.conv_transpose1d,
        [
            [x(2, 2, 3), x(2, 1, 3), x(2), 2, 1, 1, 2, 1],
            *([x(1, 3), x(1, 2, 2), x(2), 1, 0, extra, 1, 2] for extra in (1, 2)),
        ],
    )
    table.op(
        "conv_transpose3d",
        lambda a, w, b, *n: F.conv_transpose3d(a, w, b, n[:3], n[3:6], n[6:9], n[9], n[10]),
        [
            [x(2, 2, 2, 1, 2), x(2, 1, 3, 2, 1), x(2), 2, 1, 2, 1, 0, 0, 1, 0, 1, 2, 1],
            [x(1, 3, 1, 1), x(1, 2, 2, 1, 2), x(2), 1, 1, 1, 0, 0, 0, 1, 0, 0, 1, 2],
        ],
    )


def both_ways(pool: Operation, *arguments: object) -> tuple[Tensor, ...]:
    return (pool(*arguments), *pool(*arguments, return_indices=True))


def add_pooling(table: Table) -> None:
    # kernel, stride, padding, dilation, ceil mode
    def max_pool(a: Tensor, *n: int) -> tuple[Tensor, ...]:
        return both_ways(getattr(F, f"max_pool{a.dim() - 1}d"), a, *n[:4], bool(n[4]))

    ties = given([[[[1, 2], [2, 0]], [[2, 2], [0, 1]]]])
    maxima = each(x(2, 7), (2, 2, 0, 1, 1), (3, 2, 1, 2, 0), (2, 1, 2, 1, 0), (8, 1, 0, 1, 0))
    maxima += [[x(1, 4, 5), 2, 2, 1, 2, 1], [x(1, 3, 3, 3), 2, 2, 1, 1, 0], [x(1, 3, 4, 3), 2, 1, 0, 2, 0]]
    maxima += [[ties, 2, 2, 0, 1, 0], [x(1, 2, 4, dtype=I32), 2, 2, 0, 1, 0]]
    table.op("max_pool", max_pool, maxima)

    # kernel, stride, padding, ceil mode, count_include_pad
    means = [(2, 2, 0, 1, 1), (3, 2, 1, 1, 0), (3, 2, 1, 0, 1)]
    table.op("avg_pool1d", lambda a, *n: F.avg_pool1d(a, *n[:3], bool(n[3]), bool(n[4])), each(x(2, 1, 5), *means))
    table.op("avg_pool3d", lambda a, *n: F.avg_pool3d(a, *n[:3], bool(n[3]), bool(n[4])), each(x(1, 3, 4, 3), *means))
    table.op(
        "divisor_override",
        lambda a, d: (
            F.avg_pool2d(a[0], 3, 2, 1, True, divisor_override=d),
            F.avg_pool3d(a, (2, 1, 2), divisor_override=d),
        ),
        each(x(1, 2, 4, 3), (-4,), (0,)),
    )

    def adaptive(a: Tensor, *size: int) -> tuple[Tensor, ...]:
        rank = len(size)
        return (
            *both_ways(getattr(F, f"adaptive_max_pool{rank}d"), a, size),
            getattr(F, f"adaptive_avg_pool{rank}d")(a, size),
        )

    table.op("adaptive pools", adaptive, [*each(x(2, 1, 5), (3,), (1,), (7,), (1, 3)), [x(1, 3, 2, 4), 2, 1, 3]])


def add_resampling(table: Table) -> None:
    def interpolate(a: Tensor, mode: int, align: int, **how: object) -> Tensor:
        return F.interpolate(a, mode=MODES[mode], align_corners=bool(align) or None, **how)

    sized = each(x(1, 2, 4), (0, 0, 7), (1, 0, 3), (4, 0, 7), (4, 1, 3), (6, 0, 3), (2, 0, 3), (0, 0, 2, 2))
    sized += each(x(1, 1, 2, 3, 2), (0, 0, 3, 2, 1), (5, 0, 3, 2, 3), (5, 1, 1, 4, 2), (6, 0, 1, 2, 3))
    sized += [[x(1, 1, 3, 4), 6, 0, 2, 3]]
    table.op("interpolate to sizes", lambda a, m, align, *size: interpolate(a, m, align, size=size), sized)
    table.op(
        "interpolate by tenths",
        lambda a, m, again, *n: interpolate(
            a, m, 0, scale_factor=[t / 10 for t in n], recompute_scale_factor=bool(again)
        ),
        [*each(x(1, 1, 4), (4, 0, 17), (4, 1, 17)), [x(1, 1, 3, 4), 2, 0, 20, 6]],
    )
    amounts = each(x(1, 2, 3), (1, 2), (3, 0), (-1, 2), (1, 0, 2, 1), (4, 0))
    table.op("circular padding", lambda a, *n: F.pad(a, n, "circular"), amounts)

    def grid_sample(a: Tensor, grid: Tensor, mode: int, padding: int, align: int) -> Tensor:
        modes, paddings = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]
        return F.grid_sample(a, grid, modes[mode], paddings[padding], bool(align))

    grids: list[Sample] = [[x(1, 1, 2, 3), x(1, 1, 3, 2), m, p, (m + p) % 2] for m in range(3) for p in range(3)]
    grids += [[x(2, 2, 1, 2, 2), given([[[[[0.25, -0.625, 0.125]]]], [[[[-0.75, 0.375, 0.5]]]]]), 0, 0, 0]]
    grids += [[x(1, 1, 2, 2), x(1, 1, 1, 3), 0, 0, 0]]
    table.op("grid_sample", grid_sample, grids)

    # kernel, dilation, padding and stride, each as height and width
    windows = [(2, 2, 1, 1, 0, 0, 1, 1), (2, 1, 2, 1, 1, 0, 1, 2), (4, 1, 1, 1, 0, 0, 1, 1)]
    patches = [*each(x(1, 2, 3, 3), *windows), [x(1, 2, 3), *windows[0]], [x(0, 1, 2, 2), *windows[0]]]
    table.op("unfold", lambda a, *n: F.unfold(a, n[:2], n[2:4], n[4:6], n[6:]), patches)
    columns: list[Sample] = [[x(1, 4, 4), *windows[0]], [x(4, 6), *windows[1]], [x(4, 5), *windows[0]]]
    table.op("fold", lambda a, *n: F.fold(a, 3, n[:2], n[2:4], n[4:6], n[6:]), columns)
    table.op("pixel_shuffle", F.pixel_shuffle, [[x(2, 4, 1, 2), 2], [x(8, 2, 1), 2], [x(1, 1, 2), 1], [x(3, 1, 1), 2]])
    table.op("pixel_unshuffle", F.pixel_unshuffle, [[x(2, 1, 2, 4), 2], [x(2, 4, 2), 2], [x(1, 3, 2), 2]])


def add_losses(table: Table) -> None:
    pairs: list[Sample] = [[x(2, 3), x(2, 3), r, tenths] for r, tenths in ((0, 10), (1, 5), (2, 0), (1, -5))]
    pairs += [[x(), x(), 0, 20]]
    table.op(
        "smooth_l1_loss",
        lambda a, b, r, t: F.smooth_l1_loss(a, b, reduction=REDUCTIONS[r], beta=t / 10),
        pairs,
        "widens",
    )
    table.op("huber_loss", lambda a, b, r, t: F.huber_loss(a, b, REDUCTIONS[r], t / 10), pairs, "widens")

    classes: list[Sample] = [[x(3, 3), given([2, -100, 0], I64), r, -100] for r in range(3)]
    classes += [[x(2, 3, 2), indices(3, 2, 2), 1, 1], [x(3), indices(3), 1, -100], [x(1, 3), given([1], I64), 1, 1]]
    classes += [[given([[-INF, 1], [2, 3]]), given([5, 0], I64), 2, 5], [x(2, 3), indices(3, 3), 1, -100]]
    table.op(
        "nll_loss", lambda a, t, r, i: F.nll_loss(a, t, ignore_index=i, reduction=REDUCTIONS[r]), classes, "widens"
    )
    table.op(
        "weighted nll_loss",
        lambda a, t, w, r: F.nll_loss(a, t, w, reduction=REDUCTIONS[r]),
        [[x(3, 3), given([2, -100, 0], I64), positive(3).constant(), r] for r in range(2)],
        "widens",
    )
    divergences: list[Sample] = [[x(2, 3), positive(2, 3), r, r % 2] for r in range(4)]
    divergences += [[x(2), given([0, 1]).constant(), 0, 0]]
    table.op(
        "kl_div",
        lambda a, b, r, log: F.kl_div(a, b, reduction=REDUCTIONS[r], log_target=bool(log)),
        divergences,
        "widens",
    )

    def weighted(a: Tensor, b: Tensor, weight: Tensor, positives: Tensor, r: int) -> list[Tensor]:
        common = {"weight": weight, "reduction": REDUCTIONS[r]}
        bce = F.binary_cross_entropy_with_logits
        return [
            F.mse_loss(a, b, **common),
            F.l1_loss(a, b, **common),
            bce(a, b, **common),
            bce(a, b, pos_weight=positives, **common),
        ]

    tensors = [x(2, 3), fractions(2, 3), positive(2, 3).constant(), positive(3).constant()]
    table.op("weighted losses", weighted, [[*tensors, 0], [*tensors, 1]], "widens")


def write() -> None:
    table = Table()
    for add in (add_activations, add_directions, add_convolutions, add_pooling, add_resampling, add_losses):
        add(table)
    table.save("ops_functional")
