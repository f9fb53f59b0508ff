"""Image files as programs save them, and what Pillow makes of each, for tests/data/image_file_test.cpp."""

import io

import numpy as np
import torch
from fixtures import noise, save_fixture
from PIL import ExifTags, Image, ImageOps
from torch import Tensor


def picture(width: int, height: int) -> Image.Image:
    coarse = (128 + 127 * noise((3, 4, 4), 0)).to(torch.uint8).numpy()
    return Image.fromarray(coarse).convert("RGB").resize((width, height), Image.Resampling.BICUBIC)


def saved(image: Image.Image, kind: str, **options: object) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def turned(orientation: int) -> Image.Exif:
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[ExifTags.Base.Make] = "camera"
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def files() -> dict[str, bytes]:
    rgb = picture(13, 9)
    rgba = rgb.copy()
    rgba.putalpha(rgb.getchannel(1).rotate(180))
    inks = Image.merge("CMYK", rgba.split())
    deep = Image.fromarray(np.array(rgb.getchannel(0)).astype(np.uint16) * 257)
    return {
        "rgb.png": saved(rgb, "PNG"),
        "grey.png": saved(rgb.convert("L"), "PNG"),
        "one bit.png": saved(rgb.convert("1"), "PNG"),
        "16 bits.png": saved(deep, "PNG"),
        "alpha.png": saved(rgba, "PNG"),
        "grey alpha.png": saved(rgba.convert("LA"), "PNG"),
        "palette.png": saved(rgb.quantize(16), "PNG", bits=4),
        "clear palette.png": saved(rgb.quantize(40), "PNG", transparency=3),
        "turned.png": saved(rgb, "PNG", exif=turned(6)),
        "one pixel.png": saved(picture(1, 1), "PNG"),
        "rgb.jpg": saved(rgb, "JPEG"),
        "progressive.jpg": saved(rgb, "JPEG", progressive=True),
        "grey.jpg": saved(rgb.convert("L"), "JPEG"),
        "cmyk.jpg": saved(inks, "JPEG"),
        "large.jpg": saved(picture(96, 64), "JPEG"),
    } | {f"turned {way}.jpg": saved(rgb, "JPEG", exif=turned(way)) for way in range(1, 9)}


def shown(contents: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(contents)))
    if image.mode == "I;16":  # Pillow would clip these, not scale them.
        image = Image.fromarray((np.array(image) // 257).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def planes(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write() -> None:
    tensors = {}
    for name, contents in files().items():
        tensors[f"file/{name}"] = torch.tensor(list(contents), dtype=torch.uint8)
        tensors[f"pixels/{name}"] = planes(shown(contents))
    square = shown(files()["large.jpg"]).crop((16, 0, 80, 64))
    tensors |= {f"fitted/{side}": planes(square.resize((side, side), Image.Resampling.BICUBIC)) for side in (8, 40, 80)}
    save_fixture("images", tensors)
