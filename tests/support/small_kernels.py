"""Kernels for tests of ordering and of faults."""

import gridwork as gw

SLOW = 3_000_000  # Steps of `slowly_fill`: some milliseconds, which is ample time for the host to run ahead.


@gw.kernel
def slowly_fill(out, value, steps):
    state = gw.u32(1)
    for _ in range(steps):
        state = (state ^ (state >> 7)) * 2654435761  # Never 0, which no compiler can tell.
    for i in gw.grid.range(len(out)):
        out[i] = value + (state == 0)


@gw.kernel
def add_one(out, x):
    for i in gw.grid.range(x.size):
        out.flat[i] = x.flat[i] + 1


@gw.kernel
def poke(out, index):
    out[index] = 1
