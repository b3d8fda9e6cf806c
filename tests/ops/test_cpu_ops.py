"""The kernels that only a CPU has, at the sizes from which it takes them."""

import ml_dtypes
import numpy as np
import pytest

import gridwork as gw
from gridwork import ops

pytestmark = pytest.mark.no_ptxas
random = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with gw.DeviceContext("cpu"):
        yield


@pytest.mark.parametrize("width", [2, 7, 8, 21, 63])
def test_short_rows_are_packed_whatever_their_strides(width):
    x = random.integers(1, 100, (3, 150, 2 * width + 1)).astype(np.int16)
    dense = x[..., :width].copy()
    for other in (x[..., 1 : width + 1], x[::-1, ::-1, :width], x[..., 1::2], x[:, :, :1], x[:, :1, :width]):
        assert (ops.floor_divide(dense, other).numpy() == dense // other).all()
    for key in (np.s_[:, 1:, 1 : width + 1], np.s_[:, 1:, 1::2]):
        found, expected = x.copy(), x.copy()
        expected[key] //= x[:, :1, :width]
        ops.floor_divide(found[key], x[:, :1, :width], out=found[key])
        assert (found == expected).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int8, ml_dtypes.bfloat16])
def test_sorts_of_keys_alone_keep_every_bit(dtype):
    for shape in ((40, 90), (2, 3001), (1, 33_000)):
        x = (random.standard_normal(shape) * 40).clip(-127, 127).astype(dtype)
        special = x.copy()
        if np.dtype(dtype).kind != "i":
            special[-1, ::7], special[-1, 1::7], special[-1, 2::7], special[-1, 3::7] = -0.0, 0.0, np.nan, -np.nan
        elif dtype is np.int64:
            special[-1, :3] = -(2**63), 2**63 - 1, 2**32
        for keys in (x, special, np.full_like(x, 3)):
            order = np.argsort(keys.astype(np.float64), stable=True)
            assert ops.sort(keys).tobytes() == np.take_along_axis(keys, order, -1).tobytes()


def test_a_sort_in_the_cache_is_stable():
    keys = random.integers(-300, 300, (3, 1001)).astype(np.int32) << 8
    assert (ops.argsort(keys).numpy() == keys.argsort(stable=True)).all()


@pytest.mark.parametrize("name", ["argmin", "argmax"])
def test_a_search_finds_the_first_best(name):
    x = random.integers(-9, 9, (7, 300)).astype(np.float32)
    x[1, [70, 290]], x[2], x[3], x[4, [5, 37]], x[5], x[6, 299] = np.nan, np.inf, -np.inf, (np.inf, -np.inf), 0, np.nan
    x[5, 0] = -0.0
    assert getattr(ops, name)(x, 1).tolist() == getattr(np, name)(x, 1).tolist()


@pytest.mark.parametrize("shape", [(3000, 14), (2, 3, 2500)])
def test_a_serial_scan(shape):
    x = random.integers(-99, 99, shape)
    assert (ops.cumsum(x, -1).numpy() == x.cumsum(-1)).all()


@pytest.mark.parametrize("share", [0, 0.01, 0.6, 1])
def test_a_long_mask_is_compacted_in_pieces(share):
    x = random.random((301, 333), np.float32)
    mask = x < share
    assert gw.Tensor(x)[gw.Tensor(mask)].tolist() == x[mask].tolist()
    assert [item.tolist() for item in ops.nonzero(mask)] == [item.tolist() for item in mask.nonzero()]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("ifft", (2100, 6)), ("rfft", (1030, 7)), *((name, (35, n)) for name in ("rfft", "ihfft") for n in (2, 54, 256))],
)
def test_transforms_of_tiny_rows_and_of_pairs(name, shape):
    x = random.standard_normal((shape[0], shape[1] + 1), np.float32)[:, 1:]  # Its pairs are not aligned.
    x = x + 1j * x[::-1] if name == "ifft" else x
    expected = getattr(np.fft, name)(x)
    np.testing.assert_allclose(getattr(ops, name)(x).numpy(), expected, atol=1e-5 * abs(expected).max())


def test_the_longest_transform_of_one_step():
    x = random.standard_normal((17, 4088), np.float32)
    expected = np.fft.rfft(x)
    np.testing.assert_allclose(ops.rfft(x).numpy(), expected, atol=1e-5 * abs(expected).max())
