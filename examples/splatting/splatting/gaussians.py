"""What is rendered."""

from typing import Any, NamedTuple

import numpy as np

import gridwork as gw

N = gw.Dim("N")
HARMONIC_COUNTS = (1, 4, 9, 16)  # For degrees 0 to 3.


class Gaussians(NamedTuple):
    """Arrays of any library, with a row for each of N gaussians."""

    means: Any  # (N, 3).
    scales: Any  # (N, 3): standard deviations along its own axes.
    rotations: Any  # (N, 4): quaternions (w, x, y, z), of any length.
    opacities: Any  # (N,): from 0 to 1.
    harmonics: Any  # (N, K, 3): coefficients of red, green and blue.


class GaussianTensors(NamedTuple):
    """The same, as kernels take them."""

    means: gw.Tensor[gw.f32, N, 3]
    scales: gw.Tensor[gw.f32, N, 3]
    rotations: gw.Tensor[gw.f32, N, 4]
    opacities: gw.Tensor[gw.f32, N]
    harmonics: gw.Tensor[gw.f32, N, gw.DYNAMIC, 3]


def check_shapes(gaussians: Any) -> None:
    if not isinstance(gaussians, Gaussians):
        raise TypeError(f"`gaussians` must be a `splatting.Gaussians`, not {type(gaussians).__name__}.")
    for name, array in zip(Gaussians._fields, gaussians, strict=True):
        if not hasattr(array, "shape"):
            raise TypeError(f"`{name}` must be an array, not {type(array).__name__}.")
    shapes = [tuple(array.shape) for array in gaussians]
    n = shapes[0][0] if shapes[0] else 1
    allowed: list[Any] = [[(n, 3)], [(n, 3)], [(n, 4)], [(n,)], [(n, count, 3) for count in HARMONIC_COUNTS]]
    for name, shape, choices in zip(Gaussians._fields, shapes, allowed, strict=True):
        if shape not in choices:
            wanted = " or ".join(map(str, choices))
            raise ValueError(f"For {n} gaussians, `{name}` must have the shape {wanted}, but it has {shape}.")


def as_numpy(gaussians: Gaussians) -> Gaussians:
    return Gaussians(*[x if isinstance(x, np.ndarray) else gw.Tensor(x).numpy() for x in gaussians])
