"""`f16` in kernels with barriers, where PoCL 3.0 mistakes whose variable a pointer is to."""

import numpy as np

import gridwork as gw


@gw.kernel
def convert(halves, singles, widened, narrowed, totals):
    for first in range(0, len(halves), gw.block.size):
        gw.barrier()
        for i in range(first + gw.block.rank, len(singles), len(halves)):
            if singles[i] != 12345:
                narrowed[i] = singles[i]
        widened[first + gw.block.rank] = halves[first + gw.block.rank]
        gw.atomic.add(totals, gw.block.rank, gw.block.rank % 2 + 1)


def test_every_half_and_every_tie_is_converted_between_barriers(opencl):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = (exact + np.roll(exact, -1)) / 2
        ties[:4] = 65520, 1e30, 2.0**-25, 1e-40
        singles = np.concatenate([exact, ties, *(np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf))])
        wanted = singles.astype(np.float16)
    widened, narrowed, totals = np.zeros_like(exact), np.zeros_like(wanted), np.zeros(64, np.float16)
    convert[1, 64](halves, singles, widened, narrowed, totals)
    for found, right in ((widened, exact), (narrowed, wanted)):
        np.testing.assert_array_equal(found, right)
        assert (np.signbit(found) == np.signbit(right))[right == right].all()
    assert totals.tolist() == [1024, 2048] * 32
