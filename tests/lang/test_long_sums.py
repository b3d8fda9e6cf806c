"""One thread's sums stay accurate however long they are."""

import numpy as np
import pytest

import gridwork as gw


@gw.kernel
def means(x, ones, out):
    n, pairs = len(x), gw.Tensor(x.ptr, gw.Layout((len(x), 2), (x.strides[0], 0)))
    out[0], out[1], out[2] = x.mean(), x @ ones / n, np.linalg.norm(x) / n**0.5
    out[3], out[4] = pairs.sum() / (2 * n), sum(x[i] for i in range(n)) / n
    out[5:7] = pairs.mean(axis=0)
    out[7:] = ones @ pairs / n


@pytest.mark.no_ptxas
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_many_equal_terms(ctx, dtype):
    """Each addition then rounds the same way. A plain loop is wrong by 1e-5 at 3,000, and tenfold at 2**25."""
    count = {"check": 3001, "cpu": 2**25 + 3}.get(ctx.device.kind, 2**20 + 3)
    x, ones, out = np.broadcast_to(dtype(0.1), count), np.broadcast_to(dtype(1), count), np.zeros(9, np.float32)
    means[1, 1](x, ones, out)
    np.testing.assert_allclose(out, float(dtype(0.1)), rtol=3e-6)


def test_every_term_counts_once_and_infinity_stays(ctx):
    @gw.kernel
    def sums(x, counts, out):
        i = gw.thread_idx.x
        row = x[i, : counts[i]]
        out[i] = row.sum(), sum(row[::-1]), sum(row[k] for k in range(counts[i] - 1, -1, -1))

    counts = np.int32([0, 1, 128, 256, 257, 512, 1031, 1031])
    x, out = np.random.default_rng(0).integers(1, 99, (8, 1032)).astype(np.float32), np.zeros((8, 3), np.float32)
    x[-1, 500] = np.inf
    sums[1, 8](x, counts, out)
    assert out.tolist() == [[row[:count].sum()] * 3 for row, count in zip(x, counts, strict=True)]


@pytest.mark.no_ptxas
def test_norms_and_keepdims(ctx):
    @gw.kernel
    def normalise(m, out):
        out[...] = m / np.linalg.norm(m, axis=1, keepdims=True)
        out -= out.max(axis=1, keepdims=True) + np.sum(m, keepdims=True)

    m, out = np.float16([[300, 400], [0, -700]]), np.zeros((2, 2), np.float32)
    normalise[1, 1](m, out)
    np.testing.assert_allclose(out, [[-0.2, 0], [0, -1]], atol=1e-6)


@pytest.mark.no_ptxas
def test_no_f64_is_needed():
    x = np.zeros(1000, np.float32)
    code = gw.kernel(lambda x, y: y.fill(x.mean() + x @ x + sum(x))).compile(x, x, target="cuda:sm_89").code
    assert ".f64" not in code
