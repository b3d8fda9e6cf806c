"""Unpacks SuperSplat's compressed `.ply`.

A gaussian is four 32-bit words. Each field of a word is a fraction of a range, which the `chunk` element gives for
each run of 256 gaussians. The higher harmonics, if there are any, are bytes in the `sh` element.
"""

import math

import numpy as np

from splatting import harmonics
from splatting.gaussians import Gaussians

_CHUNK = 256
_WORDS = ["packed_position", "packed_rotation", "packed_scale", "packed_color"]


def is_compressed(elements) -> bool:
    return "packed_position" in elements["vertex"].names


def unpack(elements) -> Gaussians:
    vertices, chunks, sh = elements["vertex"], elements.get("chunk"), elements.get("sh")
    count = vertices.count
    if chunks is None or chunks.count < -(-count // _CHUNK):
        raise ValueError(f"it is compressed, so it needs a `chunk` for each {_CHUNK} of its {count} vertices.")
    if sh is not None and sh.count != count:
        raise ValueError(f"it has {count} vertices, but {sh.count} rows of `sh`.")
    position, rotation, scale, colour = vertices.columns(_WORDS, np.uint32).T

    def spread(fractions, names):
        low, high = (chunks.columns([f"{end}_{name}" for name in names]) for end in ("min", "max"))
        chunk = np.arange(count) // _CHUNK
        return low[chunk] * (1 - fractions) + high[chunk] * fractions

    means = spread(_fractions(position, (11, 10, 11)), "xyz")
    scales = np.exp(spread(_fractions(scale, (11, 10, 11)), ["scale_x", "scale_y", "scale_z"]))
    rgba = _fractions(colour, (8, 8, 8, 8))
    colours = spread(rgba[:, :3], "rgb") if "min_r" in chunks.names else rgba[:, :3]  # Early files have no range.
    steps = np.empty((count, 0, 3), np.float32) if sh is None else sh.higher_harmonics()
    # A byte stands for the middle of its step from -4 to 4, but the first and last stand for the ends.
    higher = np.where(steps % 255 == 0, steps / 255, (steps + 0.5) / 256) * 8 - 4
    coefficients = np.concatenate([harmonics.for_colours(colours), higher], axis=1)
    return Gaussians(means, scales, _rotations(rotation), rgba[:, 3], coefficients)


def _fractions(words, widths):
    """The first field is the highest, and the last ends at bit 0."""
    widths = np.array(widths, np.uint32)
    shifts, tops = np.cumsum(widths[::-1], dtype=np.uint32)[::-1] - widths, (1 << widths) - 1
    return (words[:, None] >> shifts & tops).astype(np.float32) / tops.astype(np.float32)


def _rotations(words):
    """Two bits say which part of the unit quaternion is largest. It is positive, and the other three are stored."""
    others = (_fractions(words, (10, 10, 10)) - 0.5) * math.sqrt(2)
    is_largest = np.arange(4) == words[:, None] >> 30
    rotations = np.empty(is_largest.shape, np.float32)
    rotations[is_largest] = np.sqrt(np.maximum(1 - (others**2).sum(axis=1), 0))
    rotations[~is_largest] = others.ravel()
    return rotations
