"""Passes LoRA adapters from PEFT to Tessera and back, and compares the logits.

    python tests/oracle/check_lora.py LORA_RUNNER [MODEL_FOLDER ...]

Without folders it uses the small models in tests/fixtures/language. A published model gets PEFT's default adapter, and
its checkpoint must be under five times the adapter's size.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from causal_lm import FOLDER
from lora import SETTINGS, adapt
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def check(runner: str, base: Path, settings: dict[str, Any], ranks: int, work: Path) -> tuple[float, float]:
    """Returns the largest error in a logit, and the size of the checkpoint over that of the adapter."""
    theirs = adapt(base, work / "peft", settings)
    subprocess.run([runner, base, work / "peft", work, str(ranks)], check=True)
    ours = load_file(work / "logits.safetensors")
    if torch.allclose(ours["loaded"], ours["trained"], atol=1e-2):
        sys.exit(f"{base.name}: training did not change the logits")
    errors = {"PEFT's adapter here": theirs(ours["tokens"]).logits - ours["loaded"]}
    theirs = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    with warnings.catch_warnings():
        # PEFT only warns of missing or unknown keys, and of a wrong fan_in_fan_out.
        warnings.filterwarnings("error", module="peft")
        theirs = PeftModel.from_pretrained(theirs, work / "adapter")
    errors["ours in PEFT"] = theirs(ours["tokens"]).logits - ours["trained"]
    errors["merged"] = theirs.merge_and_unload()(ours["tokens"]).logits - ours["merged"]
    largest = {name: error.abs().max().item() for name, error in errors.items()}
    ratio = bytes_in(work / "checkpoints") / bytes_in(work / "adapter")
    shown = ", ".join(f"{name} {error:.1e}" for name, error in largest.items())
    print(f"{base.name} on {ranks} ranks: {shown}; the checkpoint is {ratio:.2f} times the adapter")
    return torch.tensor(list(largest.values())).max().item(), ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runner")
    parser.add_argument("folders", nargs="*", type=Path, metavar="MODEL_FOLDER")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    published = [(folder, {"lora_alpha": 1}, 2) for folder in arguments.folders]
    small = [(FOLDER / name, settings, 4) for name, settings in SETTINGS.items()]
    small += [(FOLDER / name, {"r": 2, "target_modules": ["q_proj", "o_proj"]}, 4) for name in ("mixtral", "qwen3_moe")]
    for base, settings, ranks in published or small:
        with tempfile.TemporaryDirectory() as work, torch.no_grad():
            error, ratio = check(arguments.runner, base, settings, ranks, Path(work))
        if not error < 1e-3:
            sys.exit("an error is over 1e-3")
        if published and ratio >= 5:
            sys.exit("the checkpoint is too large")


if __name__ == "__main__":
    main()
