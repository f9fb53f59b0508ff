"""The twin of tests/autograd/ops_products.cpp."""

import torch
import torch.nn.functional as F
from cases import BOOL, INF, Sample, Table, given, x
from torch import Tensor


def add_matrices(table: Table) -> None:
    products = [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((3,), (3, 5)),
        ((3, 5), (5, 2)),
        ((1, 1), (1, 1)),
        ((3, 1), (1, 4)),
        ((7, 19), (19, 17)),
        ((2, 3, 4), (2, 4, 5)),
        ((2, 3, 4), (4, 5)),
        ((3, 4), (2, 4, 5)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 2, 3), (3, 3, 2)),
        ((1, 2, 3), (2, 2, 3, 1)),
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
        ((2, 3), (3, 0)),
        ((0,), (0,)),
        ((0, 2, 3), (1, 3, 2)),
        ((2, 2, 0), (2, 0, 3)),
        ((), (3,)),
        ((2, 3), (2, 3)),
        ((2, 1, 3), (3, 3, 1)),
    ]
    one_sided: list[Sample] = [[x(2, 3).constant(), x(3, 3)], [x(2, 3), x(3, 3).constant()]]
    table.op("matmul", torch.matmul, [*([x(*a), x(*b)] for a, b in products), *one_sided])
    table.op("matmul with itself", lambda a: a @ a.transpose(-1, -2), [[x(3, 4)], [x(2, 2, 3)]])
    layers = [
        ((5,), 3),
        ((4, 5), 3),
        ((2, 1, 3, 5), 2),
        ((1, 1), 1),
        ((7, 19), 17),
        ((0, 5), 3),
        ((2, 0), 3),
        ((2, 3), 0),
    ]
    samples: list[Sample] = [[x(*shape), x(out, shape[-1]), x(out)] for shape, out in layers]
    table.op(
        "linear",
        F.linear,
        [*samples, *(sample[:2] for sample in samples), *one_sided, [x(2, 3), x(4, 3).constant(), x(4)]],
    )


def add_convolution(table: Table) -> None:
    # image, weight, then stride, padding and dilation as height and width, and groups
    plain = (1, 1, 0, 0, 1, 1, 1)
    cases = [
        ((2, 3, 5, 4), (2, 3, 3, 3), plain),
        ((2, 2, 4, 5), (3, 2, 3, 3), (1, 1, 1, 1, 1, 1, 1)),
        ((1, 2, 7, 6), (3, 2, 3, 2), (2, 3, 0, 0, 1, 1, 1)),
        ((1, 2, 3, 4), (2, 2, 2, 3), (1, 1, 3, 1, 1, 1, 1)),
        ((1, 2, 7, 6), (2, 2, 3, 2), (1, 1, 0, 0, 2, 3, 1)),
        ((2, 4, 4, 3), (6, 2, 2, 2), (1, 1, 0, 0, 1, 1, 2)),
        ((1, 3, 4, 4), (3, 1, 3, 3), (1, 1, 1, 1, 1, 1, 3)),
        ((1, 2, 4, 4), (4, 1, 3, 3), (2, 2, 1, 1, 1, 1, 2)),
        ((2, 4, 6, 5), (2, 2, 3, 2), (2, 1, 2, 1, 2, 3, 2)),
        ((2, 9, 2, 3), (17, 9, 1, 1), plain),
        ((1, 3, 3, 4), (2, 3, 1, 1), (2, 2, 1, 0, 1, 1, 1)),
        ((2, 3, 4, 5), (4, 3, 2, 2), (2, 2, 0, 0, 1, 1, 1)),
        ((2, 2, 3, 3), (3, 2, 3, 3), plain),
        ((1, 1, 1, 1), (1, 1, 3, 3), (1, 1, 1, 1, 1, 1, 1)),
        ((2, 4, 3), (3, 2, 2, 2), plain),
        ((0, 2, 4, 4), (3, 2, 3, 3), plain),
        ((1, 2, 2, 4), (3, 2, 3, 3), plain),
        ((1, 4, 3, 3), (3, 2, 1, 1), (1, 1, 0, 0, 1, 1, 2)),
    ]
    table.op(
        "conv2d",
        lambda a, w, b, *n: F.conv2d(a, w, b, n[:2], n[2:4], n[4:6], n[6]),
        [[x(*image), x(*weight), x(weight[0]), *options] for image, weight, options in cases],
    )
    image, weight = x(2, 2, 3, 4), x(3, 2, 2, 2)
    table.op(
        "conv2d defaults",
        F.conv2d,
        [[image, weight], [image.constant(), weight, x(3)], [image, weight.constant(), x(3)]],
    )


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: int) -> Tensor:
    """Tessera combines a mask with causality, which PyTorch leaves to the caller."""
    if mask is not None and causal:
        future = ~torch.ones(query.shape[-2], key.shape[-2], dtype=BOOL).tril()
        mask, causal = mask.masked_fill(future, False if mask.dtype == BOOL else -INF), 0
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(causal))


def heads(batch: tuple[int, ...], queries: int, keys: int, depth: int, width: int) -> Sample:
    return [x(*batch, queries, depth), x(*batch, keys, depth), x(*batch, keys, width)]


def add_attention(table: Table) -> None:
    shapes = [
        heads((2, 2), 3, 3, 2, 2),
        heads((1, 2), 3, 5, 8, 8),
        heads((2,), 5, 2, 3, 4),
        heads((), 17, 19, 3, 2),
        heads((2, 1, 2), 1, 2, 1, 1),
        heads((0, 2), 2, 2, 2, 2),
        heads((2,), 0, 2, 2, 2),
        heads((2,), 2, 0, 2, 2),
        [x(2, 2, 3, 2), x(2, 1, 3, 2), x(1, 1, 3, 2)],
        [x(2, 3, 2), x(2, 3, 2).constant(), x(2, 3, 2).constant()],
    ]
    table.op(
        "attention", lambda q, k, v, causal: attention(q, k, v, None, causal), [[*s, c] for s in shapes for c in (0, 1)]
    )
    masks = [
        x(3, 4, dtype=BOOL),
        x(2, 1, 1, 4, dtype=BOOL),
        given([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], BOOL),
        x(3, 4).constant(),
        x(2, 3, 4),
        x(1, 4),
        given([[0, -INF, 1, 0], [-INF, -INF, -INF, -INF], [-INF, 0.5, 0, 2]]).constant(),
    ]
    table.op(
        "attention mask", attention, [[*heads((2, 2), 3, 4, 2, 1), mask, causal] for mask in masks for causal in (0, 1)]
    )
    table.op("attention scale", lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.3), shapes[:1])
    table.op(
        "attention packed", lambda a: F.scaled_dot_product_attention(*a.permute(2, 0, 3, 1, 4)), [[x(2, 3, 3, 2, 2)]]
    )


def write() -> None:
    table = Table()
    add_matrices(table)
    add_convolution(table)
    add_attention(table)
    table.save("ops_products")
