"""What a kernel gets for a `gw.Texture`. Where there is no texture unit, this code does what NVIDIA's does."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32, i64
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.nvidia.textures import has_texture_unit, sample_in_hardware
from gridwork.lang.python.compile_time import static_assert
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.assignment import array

REPEATING = ("wrap", "mirror")  # The hardware has these only for coordinates that run from 0 to 1.
_WEIGHT_STEPS = 256  # The hardware's weights have eight fractional bits.
_FURTHEST = 2.0**40


class Sampler(NamedTuple):
    texels: Any  # With the channels as the last axis. Only its shape counts if there is a handle.
    handle: Any  # A CUDA texture object, or 0.
    filter: str
    address: str
    channels: int  # 0 if the array has no axis for them.

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.texels.shape[:-1] + (self.channels,) * (self.channels > 0)

    def sample(self, *coordinates: Any) -> Any:
        """The value at `x[, y[, z]]`: an `f32`, or a small tensor of them if the texture has channels."""
        rank, count = self.texels.ndim - 1, max(self.channels, 1)
        static_assert(len(coordinates) == rank, f"This texture takes {rank} coordinates, not {len(coordinates)}.")
        point = [f32(coordinate) for coordinate in coordinates]
        if has_texture_unit() and self.handle != 0:
            values = sample_in_hardware(self.handle, _for_hardware(self, point))[:count]
        else:
            point = [min(max(x if x == x else f32(0), -_FURTHEST), _FURTHEST) for x in point[::-1]]
            values = _filtered(self, self.texels.unchecked(), point, count)
        return array(values) if self.channels else values[0]


def _for_hardware(sampler: Sampler, point: list[Any]) -> list[Any]:
    if sampler.address not in REPEATING:
        return point
    if sampler.filter == "nearest":  # Aim at the centre, so that rounding the quotient cannot cross an edge.
        point = [f32(math.floor(x)) + 0.5 for x in point]
    return [x / f32(extent) for x, extent in zip(point, sampler.texels.shape[-2::-1], strict=True)]


def _filtered(sampler: Sampler, texels: Tensor, point: list[Any], count: int) -> tuple[Any, ...]:
    """Filter along the first axis what filtering along the others gives."""
    if not point:
        return tuple([texels[channel] for channel in unroll(range(count))])
    if sampler.filter == "nearest":
        return _slice(sampler, texels, i64(math.floor(point[0])), point[1:], count)
    below = i64(math.floor(point[0] - 0.5))
    weight = f32(math.floor((point[0] - 0.5 - f32(below)) * _WEIGHT_STEPS + 0.5)) / _WEIGHT_STEPS
    low, high = [_slice(sampler, texels, below + step, point[1:], count) for step in (0, 1)]
    return tuple([_blend(a, b, weight) for a, b in zip(low, high, strict=True)])


def _blend(a: Any, b: Any, weight: Number) -> Any:
    """Interpolate between two texels. One with no weight has no effect, even if it is not finite."""
    return a if weight == 0 else b if weight == 1 else a * (1 - weight) + b * weight


def _slice(sampler: Sampler, texels: Tensor, index: Any, point: list[Any], count: int) -> tuple[Any, ...]:
    extent = len(texels)
    if sampler.address == "wrap":
        inside = index % extent
    elif sampler.address == "mirror":
        inside = min(index % (2 * extent), (-1 - index) % (2 * extent))
    else:
        inside = min(max(index, 0), extent - 1)
    values = _filtered(sampler, texels[inside], point, count)
    if sampler.address == "border":
        return tuple([value if inside == index else f32(0) for value in values])
    return values
