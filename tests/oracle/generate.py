"""Regenerates tests/fixtures from PyTorch. Usage: python tests/oracle/generate.py [NAME ...]"""

import argparse
import importlib

import torch

NAMES = ["ops_elementwise", "ops_shapes", "ops_reductions", "ops_layers", "ops_products", "layers", "models", "optim"]
NAMES += ["ops_composed", "muon"]
NAMES += ["numpy_files"]
NAMES += ["ops_indexing", "ops_tensors"]
NAMES += ["ops_functional", "recurrent", "lbfgs", "forecaster"]
NAMES += ["ops_library", "ops_linear_loss"]
NAMES += ["gradient_examples"]
NAMES += ["tokenizer_styles"]  # This needs transformers.
NAMES += ["augment", "images"]  # These need Pillow.
NAMES += ["lora"]  # This needs PEFT, and the models of causal_lm.
NAMES += ["published"]  # This needs timm and transformers.
NAMES += ["causal_lm", "generation", "experts"]  # These need transformers.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    names = parser.parse_args().names or NAMES
    if unknown := sorted(set(names) - set(NAMES)):
        parser.error(f"no fixture is named {', '.join(unknown)}")
    torch.set_num_threads(1)
    for name in names:
        torch.manual_seed(0)
        importlib.import_module(name).write()


if __name__ == "__main__":
    main()
