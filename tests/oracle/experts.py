"""A small random Mixtral and Qwen3-MoE as transformers saves them, with their logits and their losses in training.

The twin of tests/nn/mixture_models_test.cpp and tests/tools/cli_experts_test.cpp.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from causal_lm import COMMON, FOLDER, SIZES, STEPS
from fixtures import save_fixture
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

BALANCE = 0.5  # Far above the usual coefficient, so that a mistake in its gradient shows.
MODELS: dict[str, dict[str, Any]] = {
    "mixtral": SIZES | {"intermediate_size": 8, "num_local_experts": 8, "router_aux_loss_coef": 0.02},
    # Only layers 1 and 5 have experts.
    "qwen3_moe": SIZES
    | {
        "vocab_size": 512,
        "tie_word_embeddings": True,
        "num_hidden_layers": 6,
        "intermediate_size": 12,
        "moe_intermediate_size": 4,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
}


def load(name: str, **settings: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(FOLDER / name, experts_implementation="eager", **settings)


def train(model: Any, optimizer: Any, batches: Iterable[tuple[Tensor, Tensor]], balance: float) -> tuple[Tensor, int]:
    """Returns the losses, and how often an expert got no token. What follows a sample's last label is padding."""
    losses = []
    idle = 0
    for tokens, labels in batches:
        optimizer.zero_grad()
        mask = (labels != -100).flip(1).cummax(1).values.flip(1)
        output = model.train()(tokens, attention_mask=mask.long(), output_router_logits=True)
        loss = F.cross_entropy(output.logits.flatten(0, 1), labels.flatten()) + balance * output.aux_loss
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        for logits in output.router_logits:
            idle += logits.size(1) - len(logits.topk(model.config.num_experts_per_tok).indices.unique())
    return torch.stack(losses), idle


def results_of(name: str) -> dict[str, Tensor]:
    text = torch.randint(61, (STEPS, 3, 13))
    tokens, labels = text[..., :-1], text[..., 1:].clone()
    labels[:, 0, :3] = -100
    labels[:, 1, 7:] = -100
    results = {"tokens": tokens, "labels": labels, "logits": load(name)(tokens[0]).logits[:, -1, :61]}
    renormalised = load(name) if name == "mixtral" else load(name, norm_topk_prob=True)
    results["renormalised"] = renormalised(tokens[0]).logits[:, -1, :61]
    results["generated"] = load(name).generate(tokens[0, :1], max_new_tokens=8, do_sample=False, eos_token_id=None)[
        0, 12:
    ]

    for size, part in {"whole": (slice(None),) * 3, "few": (slice(None), slice(2, 3), slice(2))}.items():
        for kind, balance in {"plain": 0, "balanced": BALANCE}.items():
            model = load(name)
            # Two tokens leave some gradients near zero, and the usual eps would turn their rounding into whole steps:
            # with it, PyTorch's own losses in f32 and f64 differ by 4e-5.
            optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), eps=1e-4, weight_decay=0.1)
            losses, idle = train(model, optimizer, zip(tokens[part], labels[part], strict=True), balance)
            assert size == "whole" or idle >= 2 * STEPS
            results[f"{size}/{kind}/losses"] = losses
            results[f"{size}/{kind}/logits"] = model(tokens[0]).logits[:, -1, :61]

    # The program's plain recipe, with batches of 4 and sequences of 8.
    stream = results["stream"] = torch.randint(61, (STEPS * 32 + 1,))
    for kind, balance in {"plain": 0, "balanced": BALANCE}.items():
        model = load(name)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        batches = zip(stream[:-1].view(STEPS, 4, 8), stream[1:].view(STEPS, 4, 8), strict=True)
        results[f"program/{kind}/losses"] = train(model, optimizer, batches, balance)[0]
        logits = model(stream[:-1].view(-1, 8)).logits
        results[f"program/{kind}/test_loss"] = F.cross_entropy(logits.flatten(0, 1), stream[1:])
    return {f"{name}/{key}": value for key, value in results.items()}


def write() -> None:
    tensors: dict[str, Tensor] = {}
    for name, settings in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **COMMON, **settings))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.dim() == 1:
                    parameter.add_(torch.randn_like(parameter) / 8)
        model.save_pretrained(FOLDER / name)
        (FOLDER / name / "generation_config.json").unlink()
        tensors |= results_of(name)
    save_fixture("experts", tensors)
