"""What the tests build. `format_1.gwk` was built from it for cpu:x86-64 and cuda:sm_75. Never build that again."""

from typing import NamedTuple

import gridwork as gw

N = gw.Dim("N")
Matrix = gw.Tensor[gw.f32, gw.DYNAMIC, gw.DYNAMIC]


class Particle(NamedTuple):
    mass: gw.f32
    charge: gw.i16


class Range(NamedTuple):
    low: gw.i16
    high: float


def secret_helper(secret_view, secret_index):
    return secret_view[secret_index]  # A secret comment.


@gw.kernel
def saxpy(a: gw.f32, x: gw.Tensor[gw.f32, N], y: gw.Tensor[gw.f32, N], shift: int = 0):
    """A secret docstring."""
    secret_place = gw.global_idx.x
    assert shift != secret_place - 5000
    assert shift != 77, f'Not */ "77"??/, said thread {secret_place - 1}'
    if secret_place < len(y):
        y[secret_place] += a * secret_helper(x[:], secret_place + shift)


@gw.kernel
def mirror(source: Matrix, out: Matrix, extra: gw.f32 | None = None):
    """Turns each block's patch round."""
    secret_tile = gw.shared(gw.f32, (gw.block_dim.y, gw.block_dim.x))
    secret_tile[gw.thread_idx.y, gw.thread_idx.x] = source[gw.global_idx.y, gw.global_idx.x]
    gw.barrier()
    down, across = gw.block_dim.y - 1 - gw.thread_idx.y, gw.block_dim.x - 1 - gw.thread_idx.x
    out[gw.global_idx.y, gw.global_idx.x] = secret_tile[down, across] + (0 if extra is None else extra)


@gw.kernel
def weigh(
    particles: gw.Tensor[Particle, gw.DYNAMIC],
    charges: Range,
    total: gw.Pointer[gw.f32],
    *,
    scale: gw.f64 = 1,
    twice: gw.Static[bool] = True,
):
    mine = gw.f32(0)
    for i in gw.grid.range(len(particles)):
        mine += particles[i].mass * (charges.low <= particles[i].charge < charges.high)
    everyone = gw.grid.sum(mine) * (1 + twice)
    if gw.grid.rank == 0:
        total[0] = everyone * scale


@gw.kernel
def _unlisted(anything):
    pass
