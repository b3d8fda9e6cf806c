"""What the stages pass to each other."""

from typing import NamedTuple, TypeAlias

import gridwork as gw

TILE = 16  # Pixels along a side.
LEAST_ALPHA, MOST_ALPHA = 1 / 255, 0.99
LEAST_LIGHT = 1e-4  # A pixel is finished at the first splat that would let less than this through.


class Splat(NamedTuple):
    """A gaussian on the image. At (dx, dy) from its centre, alpha is `opacity * 2**(xx dx² + xy dx dy + yy dy²)`."""

    x: gw.f32
    y: gw.f32
    xx: gw.f32
    xy: gw.f32
    yy: gw.f32
    opacity: gw.f32
    red: gw.f32
    green: gw.f32
    blue: gw.f32

    def falloff(self, dx, dy):
        return gw.fast.exp2(dx * (self.xx * dx + self.xy * dy) + self.yy * dy * dy)


FIELDS = len(Splat._fields)
PADDED = 12  # So that a splat moves 16 bytes at a time.

Splats: TypeAlias = gw.Tensor[gw.f32, gw.DYNAMIC, PADDED]
Boxes: TypeAlias = gw.Tensor[gw.i32, gw.DYNAMIC, 4]  # The tiles that each splat reaches: left, top, columns, rows.
Image: TypeAlias = gw.Tensor[gw.f32, gw.DYNAMIC, gw.DYNAMIC, 3]


def key_for(depth, index):
    """Positive floats sort as their bits do. No two keys are equal, so a tile's order is the same on every run."""
    return gw.u64(gw.bitcast(depth, gw.u32)) << 32 | gw.u64(index)


def index_in(key):
    return gw.i32(key)
