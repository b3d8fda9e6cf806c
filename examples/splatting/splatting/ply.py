"""Reads and writes the `.ply` files of 3DGS. They have the scales' logarithms, and the opacities' logits."""

import os
from pathlib import Path

import numpy as np

from splatting import supersplat
from splatting.elements import read_elements
from splatting.gaussians import Gaussians, as_numpy, check_shapes

_MEANS, _NORMALS, _COLOURS = ["x", "y", "z"], ["nx", "ny", "nz"], ["f_dc_0", "f_dc_1", "f_dc_2"]
_SCALES, _ROTATIONS = ["scale_0", "scale_1", "scale_2"], ["rot_0", "rot_1", "rot_2", "rot_3"]
_LEAST = 1e-30  # In place of 0 before a logarithm, since other programs trip on infinities.


def read_ply(path: str | os.PathLike[str]) -> Gaussians:
    """A trainer's file, or SuperSplat's compressed one, as NumPy arrays."""
    try:
        elements = read_elements(Path(path).read_bytes())
        with np.errstate(over="ignore", invalid="ignore"):
            found = supersplat.unpack(elements) if supersplat.is_compressed(elements) else _plain(elements["vertex"])
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    return Gaussians(*[np.ascontiguousarray(array, np.float32) for array in found])


def _plain(vertices):
    vertices.expect([*_MEANS, *_SCALES, *_ROTATIONS, "opacity", *_COLOURS])
    means, log_scales, rotations, logits, colours = map(
        vertices.columns, (_MEANS, _SCALES, _ROTATIONS, ["opacity"], _COLOURS)
    )
    coefficients = np.concatenate([colours[:, None], vertices.higher_harmonics()], axis=1)
    return Gaussians(means, np.exp(log_scales), rotations, 1 / (1 + np.exp(-logits[:, 0])), coefficients)


def write_ply(path: str | os.PathLike[str], gaussians: Gaussians) -> None:
    """Takes arrays of any library. The file is laid out as the original trainer's are, which every viewer opens."""
    check_shapes(gaussians)
    means, scales, rotations, opacities, coefficients = as_numpy(gaussians)
    count, higher = len(means), 3 * (coefficients.shape[1] - 1)
    rest = coefficients[:, 1:].transpose(0, 2, 1).reshape(count, higher)
    logits = np.log(np.maximum(opacities, _LEAST)) - np.log(np.maximum(1 - opacities, _LEAST))
    log_scales = np.log(np.maximum(abs(scales), _LEAST))
    table = np.column_stack([means, np.zeros_like(means), coefficients[:, 0], rest, logits, log_scales, rotations])
    names = [*_MEANS, *_NORMALS, *_COLOURS, *(f"f_rest_{k}" for k in range(higher)), "opacity", *_SCALES, *_ROTATIONS]
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {count}"]
    header += [*(f"property float {name}" for name in names), "end_header", ""]
    Path(path).write_bytes("\n".join(header).encode() + table.astype("<f4").tobytes())
