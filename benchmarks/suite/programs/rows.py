"""Plain loops over rows of `bf16`, a block to each row."""

import numpy as np
from ml_dtypes import bfloat16

import gridwork as gw

from ..case import Case, Launch, poisoned
from .common import program


@gw.kernel
def normalise(x, weight, epsilon: gw.f32, out):
    row, width = gw.block_idx.x, x.shape[1]
    total = 0.0
    for i in gw.block.range(width):
        total += gw.f32(x[row, i]) ** 2
    scale = gw.rsqrt(gw.block.sum(total) / width + epsilon)
    for i in gw.block.range(width):
        out[row, i] = gw.f32(x[row, i]) * scale * gw.f32(weight[i])


@program((3, 1000), (1024, 4096), (16384, 4096))
def rms_norm(shape, random):
    x, weight = (random.standard_normal(size, np.float32).astype(bfloat16) for size in (shape, shape[1]))
    out = poisoned(shape, bfloat16)
    launch = Launch(normalise, (shape[0], 1), (256, 1), (x, weight, 1e-5, out), shape[1:], True)
    return Case(f"{shape[0]} x {shape[1]}", [launch], (out,), tolerance=1e-2)
