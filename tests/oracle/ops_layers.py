"""The twin of tests/autograd/ops_layers.cpp."""

import torch
import torch.nn.functional as F
from cases import F16, F32, I32, INF, NAN, U8, Sample, Table, each, fractions, given, indices, positive, x
from torch import Tensor

REDUCTIONS = ["none", "mean", "sum"]


def add_pooling(table: Table) -> None:
    # kernel, stride and padding, each as height and width, then ceil mode
    windows = [
        (2, 2, 2, 2, 0, 0, 0),
        (2, 2, 2, 2, 0, 0, 1),
        (3, 3, 2, 2, 1, 1, 0),
        (3, 2, 1, 3, 1, 0, 1),
        (2, 2, 2, 2, 1, 1, 1),
        (3, 4, 3, 3, 1, 2, 1),
        (1, 1, 2, 4, 0, 0, 1),
        (5, 6, 1, 1, 0, 0, 0),
        (6, 7, 2, 2, 0, 0, 1),
        (6, 6, 1, 1, 0, 0, 0),
        (2, 2, 1, 1, 2, 2, 0),
    ]
    images = [x(2, 4, 5), x(0, 2, 4, 4), x(2, 9, 2, 3), given([[[1, 1, 0, 2], [1, 1, 2, 2]]])]
    images.append(given([[[NAN, 1, -INF, -INF, INF, 0], [2, 0, -INF, -INF, 1, 1]]]).constant())
    pools = [*each(x(1, 2, 5, 6), *windows), *([image, *windows[0]] for image in images)]
    table.op("max_pool2d", lambda a, *n: F.max_pool2d(a, n[:2], n[2:4], n[4:6], ceil_mode=bool(n[6])), pools)
    table.op("avg_pool2d", lambda a, *n: F.avg_pool2d(a, n[:2], n[2:4], n[4:6], bool(n[6])), pools)
    table.op(
        "avg_pool2d without padding",
        lambda a, *n: F.avg_pool2d(a, n[:2], n[2:4], n[4:6], bool(n[6]), False),
        pools[1:6],
    )
    table.op("pool defaults", lambda a: (F.max_pool2d(a, 2), F.avg_pool2d(a, (2, 3))), [[x(2, 1, 4, 7)]])
    adaptive = [*each(x(2, 2, 3, 5), (1, 1), (2, 3), (3, 5), (4, 7)), *([image, 1, 2] for image in images)]
    table.op("adaptive_max_pool2d", lambda a, *size: F.adaptive_max_pool2d(a, size), adaptive)
    table.op("adaptive_avg_pool2d", lambda a, *size: F.adaptive_avg_pool2d(a, size), adaptive)


def batch_norm(a: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, training: int) -> list[Tensor]:
    return [F.batch_norm(a, mean, var, weight, bias, bool(training), 0.25, 0.01), mean, var]


def add_normalization(table: Table) -> None:
    rows = [*each(x(2, 3, 3), (0,), (1,), (-1,)), [x(2, 19), 1], [x(), 0], [x(3, 1), 1], [x(0, 3), 1], [x(0, 3), 0]]
    rows += [
        [given([[1000, 1004, 996], [-1000, -1004, -INF]]), 1],
        [given([[-INF, -INF], [NAN, 1], [INF, 1]]).constant(), 1],
    ]
    table.op("softmax", torch.softmax, rows)
    table.op("log_softmax", torch.log_softmax, rows)

    shapes = [((2, 3, 5), (5,)), ((2, 3, 4), (3, 4)), ((2, 19), (19,)), ((5,), (5,)), ((3, 1), (1,)), ((0, 3), (3,))]
    affine: list[Sample] = [[x(*a), x(*w), x(*w)] for a, w in shapes]
    affine += [[x(2, 5).constant(), x(5), x(5)], [x(2, 5), x(5).constant(), x(5)], [x(2, 5), x(4), x(4)]]
    affine += [[x(2, 5, dtype=F16), x(5, dtype=F32), x(5, dtype=F32)]]
    table.op("layer_norm", lambda a, w, b: F.layer_norm(a, w.shape, w, b, 0.01), affine)
    table.op("layer_norm plain", lambda a, *s: F.layer_norm(a, s), [[x(*a), *w] for a, w in shapes[:4]])
    table.op(
        "layer_norm one of two",
        lambda a, b: (F.layer_norm(a, (5,), b), F.layer_norm(a, (5,), None, b)),
        [[x(2, 5), x(5)]],
    )

    batches = [(5, 3), (2, 3, 4), (2, 3, 2, 3), (1, 2, 2, 1, 3), (4, 19), (3, 1, 1, 2), (1, 3), (0, 3, 2)]
    table.op(
        "batch_norm",
        batch_norm,
        [
            [x(*shape), x(shape[1]).constant(), positive(shape[1]).constant(), x(shape[1]), x(shape[1]), training]
            for shape in batches
            for training in (0, 1)
        ],
    )
    table.op("batch_norm plain", lambda a: F.batch_norm(a, None, None, training=True), [[x(*s)] for s in batches[:3]])
    table.op(
        "batch_norm one of two",
        lambda a, b: [F.batch_norm(a, None, None, *p, True) for p in ((b, None), (None, b))],
        [[x(5, 3), x(3)]],
    )


def cross_entropy(logits: Tensor, target: Tensor, reduction: int, tenths: int, ignored: int) -> Tensor:
    target = target if target.is_floating_point() else target.long()
    return F.cross_entropy(logits, target, None, None, ignored, None, REDUCTIONS[reduction], tenths / 10)


def add_losses(table: Table) -> None:
    options = [(reduction, tenths) for reduction in range(3) for tenths in (0, 2)]
    classes: list[Sample] = [
        *([x(4, 3), given([2, -100, 0, 2], torch.int64), *option, -100] for option in options),
        *([x(2, 3, 2, 2), indices(3, 2, 2, 2), *option, 1] for option in options),
        *([x(3), indices(3), reduction, 1, -100] for reduction in range(3)),
        *([x(0, 3), indices(3, 0), reduction, 0, -100] for reduction in range(3)),
        *([x(2, 3), given([1, 1], torch.int64), reduction, 0, 1] for reduction in range(3)),
        *([x(2, 19), indices(19, 2, dtype=dtype), 1, 10, -100] for dtype in (I32, U8)),
        [x(3, 1), indices(1, 3), 1, 0, -100],
        [given([[1000, 1004, 996], [-INF, 1, 2]]), given([2, 1], torch.int64), 0, 0, -100],
    ]
    table.op("cross_entropy classes", cross_entropy, classes, "widens")
    soft: list[Sample] = [
        *([x(4, 3), fractions(4, 3), *option, -100] for option in options),
        *([x(*shape), fractions(*shape), reduction, 1, -100] for shape in ((3,), (2, 3, 2)) for reduction in (0, 1)),
        [x(2, 19), fractions(2, 19).constant(), 1, 1, -100],
        [x(0, 3), fractions(0, 3), 2, 0, -100],
    ]
    table.op("cross_entropy probabilities", cross_entropy, soft, "widens")

    pairs: list[Sample] = [[x(*s), fractions(*s), r] for s in ((), (0, 2), (3, 1, 3)) for r in range(3)]
    pairs += [[given([100, -100, 0, 20]), given([0, 1, 0.5, 1]), 0], [x(19), fractions(19).constant(), 1]]
    table.op("mse_loss", lambda a, b, r: F.mse_loss(a, b, reduction=REDUCTIONS[r]), pairs, "widens")
    table.op("bce", lambda a, b, r: F.binary_cross_entropy_with_logits(a, b, reduction=REDUCTIONS[r]), pairs, "widens")
    table.op(
        "loss defaults",
        lambda a, b, c: (F.cross_entropy(a, c), F.mse_loss(a, b), F.binary_cross_entropy_with_logits(a, b)),
        [[x(3, 4), fractions(3, 4), given([1, -100, 3], torch.int64)]],
        "widens",
    )


def write() -> None:
    table = Table()
    add_pooling(table)
    add_normalization(table)
    add_losses(table)
    lookups: list[Sample] = [[indices(4, *shape), x(4, 3)] for shape in ((), (0,), (7,), (2, 1, 3))]
    lookups += [[indices(2, 5, dtype=I32), x(2, 19)], [indices(2, 3), x(2, 0)]]
    table.op("embedding", F.embedding, lookups)
    table.op("embedding padding", F.embedding, [[indices(4, 9), x(4, 3), row] for row in (0, 2, -1)])
    table.op("dropout off", lambda a: (a, a, a * 0, a, a, a * 0), [[x(2, 3)], [x(0, 3)], [x(1)]])
    table.save("ops_layers")
