"""The built-in ops' implementations for OpenCL, on a device that offers as little as many do."""

import numpy as np
import pytest
from test_builtin_ops import close, random, reference_softmax, same

import gridwork as gw
from gridwork import ops
from gridwork.ops.dispatch import registry

pytestmark = pytest.mark.no_ptxas


@pytest.fixture(autouse=True)
def modest(opencl, pretend):
    """Apple's shared memory and features, and AMD's largest block."""
    arch = opencl.device.arch[:3] + "_32k"
    pretend(arch=arch, max_shared_bytes=32 * 1024, max_threads_per_block=256, features=frozenset())


def test_they_come_through_the_registry_after_any_other(opencl, monkeypatch):
    x, deep = opencl.zeros((2, 8)), opencl.zeros(4096)
    calls = [(ops.cumsum, x), (ops.sort, x), (ops.argsort, x), (ops.sort_pairs, x, x)]
    assert {op.explain(*args).chosen for op, *args in (*calls, (ops.matmul, deep, deep))} == {"gridwork.opencl"}
    assert (
        ops.matmul.explain(x, x.T).chosen == ops.cumsum.explain(gw.DeviceContext("cpu").zeros(2)).chosen == "reference"
    )

    name = ops.cumsum.name
    monkeypatch.setitem(registry.implementations, name, dict(registry.implementations[name]))
    monkeypatch.setattr(registry.ops[name], "routes", {})
    gw.implement(name, name="vendor.anywhere")(lambda a: "the vendor's")
    assert ops.cumsum(x) == "the vendor's"
    assert "lost  gridwork.opencl  it runs only when no other applies" in repr(ops.cumsum.explain(x))


def test_the_references_still_run():
    x = random(1 << 18, spread=5)
    same(ops.cumsum.reference(x), x.cumsum())
    keys = random(3000, np.int32)
    same(ops.sort_pairs.reference(keys, keys, bits=8)[1], keys[(keys & 255).argsort(stable=True)])


@pytest.mark.parametrize("shape", [(3, 300), (2, 4097), (1, 300_001)])
def test_cumsum(shape):
    x = random(shape, spread=5)
    same(ops.cumsum(x, 1), x.cumsum(1))


@pytest.mark.parametrize(("shape", "axis"), [((3, 5000), 1), ((4, 1 << 18), 1), ((1 << 18, 16), 0)])
def test_softmax_with_masks_and_nans(shape, axis):
    x = random(shape, spread=5)
    rows = np.moveaxis(x, axis, 1)
    rows[0, : rows.shape[1] // 2], rows[1, 7], rows[2] = -np.inf, np.nan, rows[2] + 1000
    np.testing.assert_allclose(ops.softmax(x, axis).numpy(), reference_softmax(x, axis), rtol=1e-5)


@pytest.mark.parametrize(("shape", "spread"), [((2, 4097), 1 << 30), (20_000, 2)])
def test_pairs(shape, spread, monkeypatch):
    monkeypatch.setattr("gridwork.ops.builtin.sort.ops._MOST_FOR_MERGING", 0)  # So that they go by digits.
    keys = random(shape, np.int32, spread)
    values, order = np.arange(keys.size, dtype=np.float32).reshape(shape), keys.argsort(stable=True)
    for found, given in zip(ops.sort_pairs(keys, values), (keys, values), strict=True):
        same(found, np.take_along_axis(given, order, -1))


def test_fft():
    x = random((2, 4096), np.complex64)
    close(ops.fft(x), np.fft.fft(x))


@pytest.mark.parametrize(("left", "right"), [(5001, 5001), ((20, 2500), (2500, 9)), ((130, 50), (50, 140))])
def test_products(left, right):
    a, b = random(left, spread=5), random(right, spread=4)
    same(ops.matmul(a, b), a @ b)


def test_a_deep_product_converts_its_sums_once():
    a, b = random((2, 3000), np.int8), random((3000, 4), np.int8)[:, ::2]
    same(ops.matmul(a, b, dtype=gw.i32), a.astype(np.int32) @ b)
    same(ops.matmul(a > 48, b > 48), (a > 48) @ (b > 48))
