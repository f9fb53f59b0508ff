"""The twin of tests/nn/layers_parity.cpp."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from fixtures import fill_parameters, noise, save_fixture
from torch import Tensor, nn


def attend(inputs: list[Tensor], parts: list[nn.Linear], out: nn.Linear, mask: Tensor | None, causal: bool) -> Tensor:
    """torch.nn.MultiheadAttention with two heads, on weights that are named as in Tessera."""
    query, key, value = inputs
    twin = nn.MultiheadAttention(out.in_features, 2, bias=out.bias is not None, batch_first=True)
    weights = {"in_proj_weight": torch.cat([part.weight for part in parts]), "out_proj.weight": out.weight}
    if out.bias is not None:
        weights |= {"in_proj_bias": torch.cat([part.bias for part in parts]), "out_proj.bias": out.bias}
    if causal:
        mask = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).tril()
    # PyTorch's module takes true for "hidden", unlike its own function and Tessera.
    hidden = ~mask if mask is not None and mask.dtype == torch.bool else mask
    result: Tensor = torch.func.functional_call(twin, weights, (query, key, value), {"attn_mask": hidden})[0]
    return result


class SelfAttention(nn.Module):
    def __init__(self, width: int, bias: bool = True, causal: bool = False) -> None:
        super().__init__()
        self.causal = causal
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.proj = nn.Linear(width, width, bias)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return attend([x, x, x], [self.qkv], self.proj, mask, self.causal)


class GroupedAttention(nn.Module):
    """Four query heads of size 2, on two heads of keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        heads = [part.unflatten(-1, (-1, 2)).transpose(1, 2) for part in self.qkv(x).split([8, 4, 4], -1)]
        return self.proj(F.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2))


class MultiheadAttention(nn.Module):
    def __init__(self, width: int, bias: bool = True, causal: bool = False) -> None:
        super().__init__()
        self.causal = causal
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width, bias) for _ in range(4))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        return attend([query, key, value], [self.q_proj, self.k_proj, self.v_proj], self.out_proj, mask, self.causal)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, gelu: str, eps: float, bias: bool, causal: bool) -> None:
        super().__init__()
        self.gelu = gelu
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps, bias=bias) for _ in range(2))
        self.attn = SelfAttention(width, bias, causal)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden, bias), "fc2": nn.Linear(hidden, width, bias)})

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        x = x + self.attn(self.norm1(x), mask)
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)), approximate=self.gelu))


def record(module: nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    """Two calls in training mode and one in evaluation: their outputs, the summed gradients, and the buffers."""
    fill_parameters(module.double())
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    results = {}
    for call in range(3):
        module.train(call < 2)
        first = leaves[0] * (call + 1) if leaves[0].is_floating_point() else leaves[0]
        output = module(first, *leaves[1:])
        output.backward(noise(tuple(output.shape), 50 + call))
        results[f"output {call}"] = output
    named = [*((f"input {i}", leaf) for i, leaf in enumerate(leaves)), *module.named_parameters()]
    results |= {f"gradient of {name}": tensor.grad for name, tensor in named if tensor.grad is not None}
    return results | dict(module.named_buffers())


def layers() -> dict[str, tuple[nn.Module, list[Tensor]]]:
    rows, images = noise((5, 3), 100), noise((2, 4, 5, 3), 101)
    tokens, keys, values = noise((2, 3, 4), 102), noise((2, 5, 4), 103), noise((2, 5, 4), 104)
    words = torch.tensor([[1, 4, 1], [0, 2, 4]])
    allowed = torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]]).bool()
    activations = nn.Sequential(
        nn.SiLU(), nn.GELU(), nn.Tanh(), nn.GELU("tanh"), nn.ReLU(), nn.Identity(), nn.Sigmoid()
    )
    return {
        "Linear": (nn.Linear(3, 2), [rows]),
        "Linear without bias": (nn.Linear(4, 3, bias=False), [tokens]),
        "Conv2d": (nn.Conv2d(4, 2, 3), [images]),
        "Conv2d options": (nn.Conv2d(4, 2, (2, 3), (2, 1), (1, 2), (1, 2), 2, False), [images]),
        "ConvTranspose2d": (nn.ConvTranspose2d(4, 6, (2, 3), (2, 1), (0, 1), (1, 0), 2, True, (1, 2)), [images]),
        "Upsample": (nn.Upsample(scale_factor=2, mode="bilinear"), [images]),
        "GroupNorm": (nn.GroupNorm(2, 4, 0.01), [images]),
        "RMSNorm": (nn.RMSNorm(4, 0.01), [tokens]),
        "SelfAttention grouped": (GroupedAttention(), [noise((2, 3, 8), 106)]),
        "MaxPool2d": (nn.MaxPool2d(3, 2, 1, ceil_mode=True), [images]),
        "AvgPool2d": (nn.AvgPool2d((3, 2), padding=1, count_include_pad=False), [images]),
        "AdaptiveMaxPool2d": (nn.AdaptiveMaxPool2d((2, 1)), [images]),
        "AdaptiveAvgPool2d": (nn.AdaptiveAvgPool2d(2), [images]),
        "activations": (activations, [rows]),
        "Flatten": (nn.Flatten(), [tokens]),
        "Embedding": (nn.Embedding(5, 3), [words]),
        "Embedding with padding": (nn.Embedding(5, 3, -1), [words]),
        "BatchNorm1d": (nn.BatchNorm1d(3), [rows]),
        "BatchNorm2d": (nn.BatchNorm2d(4, 0.01, 0.3), [images]),
        "BatchNorm without weights": (nn.BatchNorm1d(3, affine=False), [tokens]),
        "BatchNorm without statistics": (nn.BatchNorm1d(3, track_running_stats=False), [rows]),
        "LayerNorm": (nn.LayerNorm(4), [tokens]),
        "LayerNorm without bias": (nn.LayerNorm([3, 4], 0.01, bias=False), [tokens]),
        "LayerNorm without weights": (nn.LayerNorm(4, elementwise_affine=False), [tokens]),
        "SelfAttention": (SelfAttention(4), [tokens]),
        "SelfAttention masked": (SelfAttention(4), [tokens, allowed]),
        "SelfAttention causal": (SelfAttention(4, bias=False, causal=True), [tokens]),
        "MultiheadAttention": (MultiheadAttention(4), [tokens, keys, values]),
        "MultiheadAttention masked": (MultiheadAttention(4), [tokens, keys, values, noise((3, 5), 105)]),
        "MultiheadAttention causal": (MultiheadAttention(4, bias=False, causal=True), [tokens, keys, values]),
        "TransformerBlock": (Block(4, 16, "none", 1e-5, bias=True, causal=False), [tokens, allowed]),
        "TransformerBlock options": (Block(4, 6, "tanh", 0.01, bias=False, causal=True), [tokens]),
    }


def signal_and_volume_layers() -> dict[str, tuple[nn.Module, list[Tensor]]]:
    signals, images, volumes = noise((2, 2, 6), 107), noise((1, 2, 4, 4), 108), noise((1, 2, 3, 2, 4), 109)
    scores, other, classes = noise((3, 4), 110), noise((3, 4), 111), torch.tensor([3, 0, 1])
    weight = torch.tensor([1.0, 2.0, 0.5, 4.0])
    activations = nn.Sequential(
        nn.ELU(0.5), nn.Hardswish(), nn.LeakyReLU(0.2), nn.GLU(0), nn.Softplus(2, 1), nn.ReLU6(), nn.LogSigmoid()
    )
    return {
        "Conv1d": (nn.Conv1d(2, 4, 3, 2, 2, groups=2, padding_mode="circular"), [signals]),
        "Conv1d with weight norm": (nn.utils.weight_norm(nn.Conv1d(2, 3, 2, padding="same")), [signals]),
        "Conv2d reflecting": (nn.Conv2d(2, 1, (2, 3), padding="same", padding_mode="reflect"), [images]),
        "Conv3d": (nn.Conv3d(2, 2, (2, 1, 3), (1, 1, 2), (1, 0, 0), bias=False), [volumes]),
        "ConvTranspose1d": (nn.utils.weight_norm(nn.ConvTranspose1d(2, 1, 3, 2, 1, 1), dim=None), [signals]),
        "ConvTranspose3d": (nn.ConvTranspose3d(2, 1, (2, 1, 1), (2, 1, 1)), [volumes]),
        "1-D pools": (
            nn.Sequential(nn.MaxPool1d(2, 1), nn.AvgPool1d(2, 1), nn.AdaptiveMaxPool1d(3), nn.AdaptiveAvgPool1d(2)),
            [signals],
        ),
        "3-D pools": (
            nn.Sequential(nn.AvgPool3d(2, 1, 1), nn.MaxPool3d(2, 1), nn.AdaptiveAvgPool3d(3), nn.AdaptiveMaxPool3d(2)),
            [volumes],
        ),
        "patches": (
            nn.Sequential(nn.PixelUnshuffle(2), nn.Unfold(2, 1, 1), nn.Fold(4, 2), nn.PixelShuffle(2)),
            [images],
        ),
        "more activations": (activations, [signals]),
        "CosineSimilarity": (nn.CosineSimilarity(0), [scores, other]),
        "MSELoss": (nn.MSELoss(reduction="sum"), [scores, other]),
        "L1Loss": (nn.L1Loss(), [scores, other]),
        "SmoothL1Loss": (nn.SmoothL1Loss(beta=0.5), [scores, other]),
        "HuberLoss": (nn.HuberLoss(delta=0.5), [scores, other]),
        "KLDivLoss": (nn.KLDivLoss(reduction="batchmean", log_target=True), [scores, other]),
        "CrossEntropyLoss": (nn.CrossEntropyLoss(weight), [scores, classes]),
        "NLLLoss": (nn.NLLLoss(weight, ignore_index=0), [scores, classes]),
        "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss(pos_weight=weight), [scores, other]),
    }


def initial_values() -> dict[str, Tensor]:
    def filled(initialiser: Callable[..., Tensor], *arguments: object) -> Tensor:
        return initialiser(torch.empty(300, 40, 2, 2), *arguments)

    init = nn.init
    return {
        "Linear weight": nn.Linear(100, 500).weight,
        "Linear bias": nn.Linear(3, 50_000).bias,
        "Conv2d weight": nn.Conv2d(40, 400, (3, 2), groups=2).weight,
        "Conv2d bias": nn.Conv2d(4, 50_000, (1, 3), groups=2).bias,
        "ConvTranspose2d weight": nn.ConvTranspose2d(400, 40, (3, 2), groups=2).weight,
        "Embedding": nn.Embedding(500, 100).weight,
        "constant_": filled(init.constant_, 0.25),
        "zeros_": filled(init.zeros_),
        "ones_": filled(init.ones_),
        "uniform_": filled(init.uniform_, -1, 3),
        "normal_": filled(init.normal_, 2, 0.5),
        "trunc_normal_": filled(init.trunc_normal_, 1, 2, -0.5, 4),
        "xavier_uniform_": filled(init.xavier_uniform_, 2),
        "xavier_normal_": filled(init.xavier_normal_),
        "kaiming_uniform_": filled(init.kaiming_uniform_, 0.5),
        "kaiming_normal_": filled(init.kaiming_normal_, 0, "fan_out"),
        "orthogonal_": filled(init.orthogonal_, 3),
    }


def write() -> None:
    tensors: dict[str, Tensor] = {}
    for name, (module, inputs) in layers().items():
        tensors |= {f"layer/{name}/{key}": value for key, value in record(module, inputs).items()}
    levels = torch.tensor([0.02, 0.16, 0.5, 0.84, 0.98])
    tensors |= {f"quantiles/{name}": values.quantile(levels) for name, values in initial_values().items()}
    for name, (module, inputs) in signal_and_volume_layers().items():
        tensors |= {f"layer/{name}/{key}": value for key, value in record(module, inputs).items()}
    save_fixture("layers", tensors)
