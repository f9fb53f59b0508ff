"""RandAugment's operations as Pillow does them, for tests/data/augment_test.cpp."""

from collections.abc import Callable

import numpy as np
import torch
from fixtures import noise, save_fixture
from PIL import Image, ImageEnhance, ImageOps

LEVELS = [0.93, -0.87, 0.31, -1.0]
FILL = (124, 116, 104)
BICUBIC = Image.Resampling.BICUBIC


def affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BICUBIC, fillcolor=FILL)


def posterize(image: Image.Image, bits: int) -> Image.Image:
    return ImageOps.posterize(image, bits) if bits > 0 else Image.new("RGB", image.size)


def solarize_add(image: Image.Image, amount: int) -> Image.Image:
    return image.point([min(255, value + amount) if value < 128 else value for value in range(256)] * 3)


# In the order of ImageOperation.
OPERATIONS: list[Callable[[Image.Image, float], Image.Image]] = [
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    lambda image, _: ImageOps.invert(image),
    lambda image, m: posterize(image, 4 - int(4 * abs(m))),
    lambda image, m: ImageOps.solarize(image, 256 - int(256 * abs(m))),
    lambda image, m: solarize_add(image, int(110 * abs(m))),
    lambda image, m: ImageEnhance.Color(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Contrast(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Brightness(image).enhance(1 + 0.9 * m),
    lambda image, m: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * m),
    lambda image, m: image.rotate(30 * m, BICUBIC, fillcolor=FILL),
    lambda image, m: affine(image, 1, 0.3 * m, 0, 0, 1, 0),
    lambda image, m: affine(image, 1, 0, 0, 0.3 * m, 1, 0),
    lambda image, m: affine(image, 1, 0, 0.45 * m * image.width, 0, 1, 0),
    lambda image, m: affine(image, 1, 0, 0, 0, 1, 0.45 * m * image.height),
]


def write() -> None:
    # Enough pixels for equalising to act; a dim image, a flat channel and a saturated one.
    spread = torch.tensor([128, 40, 90, 200]).view(4, 1, 1, 1)
    images = (128 + spread * noise((4, 3, 16, 21), 0)).clamp(0, 255).to(torch.uint8)
    images[2, 1] = 77
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    edited = np.array([[operation(*case) for case in zip(pictures, LEVELS, strict=True)] for operation in OPERATIONS])
    levels = torch.tensor(LEVELS, dtype=torch.float64)
    save_fixture("augment", {"images": images, "levels": levels, "edited": torch.from_numpy(edited).movedim(4, 2)})
