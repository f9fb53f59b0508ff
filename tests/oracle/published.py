"""The twin of tests/nn/published_parity.cpp: timm's ResNet-18 and the transformers library's ViT."""

import tempfile

import timm
import torch
import transformers
from fixtures import fill_parameters, noise, save_fixture
from safetensors.torch import load_file


def write() -> None:
    resnet = timm.create_model("resnet18", num_classes=7).double()
    fill_parameters(resnet)
    images = noise((2, 3, 45, 37), 1000)
    tensors = {"resnet/training": resnet(images), "resnet/evaluation": resnet.eval()(images)}

    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.ViTConfig(**sizes, image_size=8, patch_size=4, num_labels=3)
    vit = transformers.ViTForImageClassification(config).eval()
    fill_parameters(vit)
    with tempfile.TemporaryDirectory() as folder:
        vit.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors")
        tensors |= {f"vit/weights/{name}": tensor.clone() for name, tensor in saved.items()}
    with torch.no_grad():
        tensors["vit/logits"] = vit(noise((2, 3, 8, 8), 1000).float()).logits
    save_fixture("published", tensors)
