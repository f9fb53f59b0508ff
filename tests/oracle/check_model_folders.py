"""Checks that model folders pass between transformers and Tessera, whole and in shards.

Usage: check_model_folders.py PRETRAINED_RUNNER [PUBLISHED_FOLDER ...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from fixtures import ROOT
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import logging

WHOLE = 5_000_000_000


def check(runner: str, source: Path, out: Path, max_shard_size: int, ranks: int, tolerance: float) -> None:
    subprocess.run([runner, source, out, str(max_shard_size), str(ranks)], check=True)
    shards = len(list(out.glob("model*.safetensors")))
    assert (shards == 1) == (max_shard_size == WHOLE), f"{out} has {shards} files of weights"
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    assert model.dtype == torch.float32, model.dtype
    if (source / "generation_config.json").exists():
        assert model.generation_config.eos_token_id == GenerationConfig.from_pretrained(source).eos_token_id

    ours = load_file(out / "logits.safetensors")
    with torch.no_grad():
        error = (model(ours["tokens"]).logits - ours["logits"]).abs().max().item()
    print(f"{source.name}: {ranks} rank(s), {shards} file(s), largest logit error {error:.1e}")
    assert error < tolerance


def main() -> None:
    runner, *published = sys.argv[1:]
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("llama", "llama_biases", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe"):
            # The source is in transformers' own shards, and each save replaces the one before it.
            source = Path(scratch) / name
            model = AutoModelForCausalLM.from_pretrained(ROOT / "tests/fixtures/language" / name, dtype=torch.bfloat16)
            model.generation_config.eos_token_id = [2, 5]
            model.save_pretrained(source, max_shard_size=8000)
            for max_shard_size, ranks in ((WHOLE, 1), (10_000, 4), (10_000, 1), (WHOLE, 4)):
                check(runner, source, Path(scratch) / "out", max_shard_size, ranks, 1e-4)
        for folder in published:
            check(runner, Path(folder), Path(scratch) / "out", 200_000_000, 2, 1e-3)


if __name__ == "__main__":
    main()
