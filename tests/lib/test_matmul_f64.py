"""`matmul` of f64 on tensor cores: lane by lane on `check`, on a GPU if there is one, and through `ptxas`."""

import re

import assembling
import numpy as np
import pytest
from helpers import has_cuda
from matrices import exact, operands
from test_matmul import multiply
from test_matmul_gpu_paths import in_order

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


@pytest.fixture(params=["check:sm_90", "cuda"])
def ctx(request):
    if request.param == "cuda" and not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_each_order_keeps_full_precision(ctx, orders):
    (a, b), out = normal((131, 133), (133, 70)), np.zeros((131, 70))
    multiply[1, 256](gw.block, in_order(a, orders[0]), in_order(b, orders[1]), out)
    np.testing.assert_allclose(out, a @ b, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("m", "n", "blocks"), [(128, 128, 1), (128, 128, 2), (130, 60, 3), (20, 9, 2)])
def test_each_of_a_grids_tiles_with_lines_that_are_not_aligned(ctx, m, n, blocks):
    (a, b), out = operands(m, n + 1, 515 if m == 20 else 101, np.float64), np.zeros((m, n))
    multiply[blocks, 256](gw.grid, a, b[:, 1:], out)
    np.testing.assert_array_equal(out, exact(a, b[:, 1:]))


def test_strides_another_type_and_an_epilogue(ctx):
    @gw.kernel
    def scaled(a, b, out):
        gw.block.matmul(a, b, out, alpha=2, beta=3, epilogue=lambda value, row, col: value + row - 2 * col)

    (a, b), out = operands(37, 21, 90, np.float64), np.ones((37, 21), order="F")
    scaled[1, 96](a[:, ::2], b[::2].astype(np.int32), out)
    np.testing.assert_array_equal(out, 2 * a[:, ::2] @ b[::2] + 3 + np.arange(37)[:, None] - 2 * np.arange(21))


@pytest.mark.parametrize("scope", [gw.warp, gw.block], ids=str)
def test_operands_that_are_read_in_place(ctx, scope):
    @gw.kernel
    def layers(x, w, out):
        weights, hidden = gw.shared(gw.f64, (24, 28))[:, :24], gw.shared(gw.f64, (20, 28))[:, :24]
        gw.block.copy(weights, w)
        if scope is not gw.warp or gw.warp.index == 0:
            scope.matmul(x, weights[:7], hidden)
            scope.matmul(hidden, weights.T, out)

    (x, w), out = normal((20, 7), (24, 24)), np.zeros((20, 24))
    layers[1, 64](x, w, out)
    np.testing.assert_allclose(out, x @ w[:7] @ w.T, rtol=0, atol=1e-12)


def test_sm_80_takes_8_rows_at_once():
    (a, b), out = operands(70, 40, 100, np.float64), np.zeros((70, 40))
    multiply[1, 256, gw.DeviceContext("check:sm_80")](gw.block, a, b, out)
    np.testing.assert_array_equal(out, exact(a, b))


@pytest.mark.parametrize(("arch", "orders", "shape"), [("sm_80", "FC", "m8n8k4"), ("sm_90", "CF", "m16n8k4")])
def test_it_uses_tensor_cores_with_no_tile_spilled(arch, orders, shape):
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    a, b, out = (np.zeros((8, 8), order=order) for order in orders + "C")
    code = multiply.compile(gw.grid, a, b, out, target=f"cuda:{arch}", block=256).code
    assert f"{shape}.row.col.f64" in code
    # A few numbers that only the choice among tiles needs may wait on the stack.
    assert int(re.search(r"(\d+) bytes spill stores", assembling.assemble(code, arch))[1]) <= 64
