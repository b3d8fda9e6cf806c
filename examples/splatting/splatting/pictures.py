"""Pictures as (height, width, 3) arrays from 0 to 1. Pillow is imported on first use, since rendering needs none."""

import os
from typing import Any

import numpy as np

import gridwork as gw


def write_png(path: str | os.PathLike[str], image: Any) -> None:
    """Takes an array of any library, on any device. Values outside 0 to 1 are clipped."""
    from PIL import Image

    pixels = image if isinstance(image, np.ndarray) else gw.Tensor(image).numpy()
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"A PNG needs the shape (height, width, 3) and at least one pixel, not {pixels.shape}.")
    if pixels.dtype.kind in "iu":
        raise TypeError(f"The image must hold floats from 0 to 1, not {pixels.dtype}.")
    Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8)).save(path, "PNG")


def read_picture(path: str | os.PathLike[str], longest_side: int) -> np.ndarray:
    """Upright, over black where it is transparent, and shrunk if it is larger than `longest_side`."""
    from PIL import Image, ImageOps

    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture = picture.convert("RGBA")
    picture.thumbnail((longest_side, longest_side))
    pixels = np.asarray(picture, np.float32) / 255
    return pixels[..., :3] * pixels[..., 3:]
