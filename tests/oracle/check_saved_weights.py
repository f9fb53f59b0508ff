"""Saves models in the ways that PyTorch, safetensors and transformers do, and compares Tessera's logits with theirs.

python tests/oracle/check_saved_weights.py build/bin/tessera
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from fixtures import fill_parameters, twins
from images import picture, planes
from safetensors.torch import load_file, save_file, save_model
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

VIT = ["--model", "vit-base", "--image-size", 32, "--patch-size", 8, "--width", 8, "--heads", 2, "--depth", 2]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]

# The weights' path, the flags of their model, and PyTorch's logits.
Case = tuple[Path, list[object], Tensor]


def vit_classifier() -> transformers.ViTForImageClassification:
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, num_labels=10)
    vit = transformers.ViTForImageClassification(config).eval()
    fill_parameters(vit)
    return vit


def transformers_cases(work: Path, pixels: Tensor) -> Iterator[Case]:
    vit = vit_classifier()
    logits = vit(pixels).logits
    vit.save_pretrained(work / "shards", max_shard_size="2KB")
    vit.save_pretrained(work / "variant", max_shard_size="2KB", variant="fp32")
    save_model(nn.DataParallel(vit), work / "state_dict")
    for name in ["shards", "shards/model.safetensors", "shards/model.safetensors.index.json", "variant", "state_dict"]:
        yield work / name, VIT, logits


def pytorch_cases(work: Path, pixels: Tensor) -> Iterator[Case]:
    model = twins()["resnet9"][0]().eval()
    fill_parameters(model)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    states = {
        "no_counters": {name: value for name, value in state.items() if "num_batches" not in name},
        "vector_counters": {name: torch.atleast_1d(value) for name, value in state.items()},
    }
    for dtype in [torch.float64, torch.float16, torch.bfloat16, *FLOAT8]:
        states[str(dtype)] = {name: value.to(dtype) for name, value in state.items()}
    for name, saved in states.items():
        save_file(saved, work / name)
        model.load_state_dict(load_file(work / name), strict=True)
        yield work / name, ["--model", "resnet9"], model(pixels)

    logits = model(pixels)
    for name, child in list(model.named_children()):
        setattr(model, name, torch.compile(checkpoint_wrapper(child)))
    save_model(torch.compile(nn.DataParallel(model)), work / "wrapped")
    yield work / "wrapped", ["--model", "resnet9"], logits


def run(tessera: Path, *words: object) -> str:
    return subprocess.check_output([str(word) for word in [tessera, *words, "--precision", "fp32"]], text=True)


def keeps_backbone(tessera: Path, work: Path) -> bool:
    backbone = transformers.ViTModel(vit_classifier().config)
    fill_parameters(backbone)
    backbone.save_pretrained(work / "backbone", max_shard_size="2KB")
    training = ["--data", "shapes", "--steps", 1, "--lr", 0, "--eval-batches", 0, "--out", work / "run"]
    said = run(tessera, "train", *VIT, *training, "--init", work / "backbone")
    trained = load_file(work / "run/model.safetensors")
    return "new head" in said and torch.equal(trained["norm.weight"], backbone.layernorm.weight)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tessera", type=Path, help="the program")
    tessera = parser.parse_args().tessera
    torch.manual_seed(0)
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        picture(32, 32).save(work / "image.png")
        pixels = planes(picture(32, 32))[None] / 127.5 - 1
        for path, model, expected in [*transformers_cases(work, pixels), *pytorch_cases(work, pixels)]:
            line = run(tessera, "predict", work / "image.png", *model, "--weights", path, "--top", 10, "--json")
            guesses = sorted(json.loads(line)["top"], key=lambda guess: guess["index"])
            logits = torch.tensor([guess["logit"] for guess in guesses])
            results[str(path.relative_to(work))] = torch.allclose(logits, expected[0], rtol=1e-5, atol=1e-5)
        results["ViTModel"] = keeps_backbone(tessera, work)
    for name, same in results.items():
        print(f"{'same' if same else 'DIFFERENT'}: {name}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
