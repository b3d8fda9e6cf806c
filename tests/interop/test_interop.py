"""Other libraries' host arrays, in and out. Their GPU arrays are in test_cuda.py."""

import gc

import numpy as np
import pytest
from helpers import has_cuda

import gridwork as gw


@gw.kernel
def add_one(out, x):
    for i in gw.grid.range(x.size):
        out.flat[i] = x.flat[i] + 1


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack:
    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_anything_with_dlpack(ctx, wrap):
    x = np.arange(12.0).reshape(3, 4)
    for view in (x, x.T[::-1], x[1, 2, ...], x[:0]):
        out = np.zeros(view.shape)
        add_one[1, 32](wrap(out), wrap(view))
        np.testing.assert_array_equal(out, view + 1)


def test_dlpacks_read_only_flag_is_kept(ctx):
    x = np.zeros(3)
    x.flags.writeable = False
    with pytest.raises(gw.LaunchError, match="read-only"):
        add_one[1, 32](OnlyDLPack(x), x)
    assert not np.from_dlpack(gw.Tensor(x)).flags.writeable


def test_a_lent_tensor_shares_its_memory_and_keeps_it():
    tensor = gw.DeviceContext("cpu").tensor(np.arange(6.0).reshape(2, 3))
    borrowed, viewed = np.from_dlpack(tensor.T[1:]), np.asarray(tensor)
    add_one[1, 32](tensor, tensor)
    del tensor
    gc.collect()
    assert borrowed.tolist() == [[2, 5], [3, 6]] and np.shares_memory(borrowed, viewed)


def test_any_tensor_can_be_lent_to_the_host(ctx):
    assert np.from_dlpack(ctx.tensor([1, 2]), device="cpu").tolist() == [1, 2]


def test_torch_tensors(ctx, torch):
    x = torch.arange(24.0).reshape(4, 6)
    views = [x, x.T, x[1:, ::2], x[2, 3], x[:0], x[0].expand(3, 6), x.bfloat16(), torch.nn.Parameter(x, False)]
    for view in [*views, torch.frombuffer(bytearray(range(9)), dtype=torch.int32, offset=1)]:
        out = torch.zeros(view.shape, dtype=view.dtype)
        add_one[2, 32](out, view)
        assert torch.equal(out, view + 1)


def test_torch_borrows_tensors_and_lends_its_types(torch):
    cpu = gw.DeviceContext("cpu")
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        borrowed = torch.from_dlpack(cpu.full((2, 3), 1, dtype).T)
        assert borrowed.dtype == dtype and borrowed.tolist() == [[1, 1]] * 3


def test_torch_tensors_that_kernels_would_misread_are_refused(torch):
    out = np.zeros(2)
    for x, message in [
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.empty(2, dtype=torch.bits8), "bits8"),
    ]:
        with pytest.raises(gw.LaunchError, match=f"`x`.*{message}"):
            add_one[1, 32](out, x)
    with pytest.raises(gw.LaunchError, match=r"`x`.*no memory"):
        torch.vmap(lambda row: add_one[1, 32](out, row))(torch.eye(2))


def test_jax_arrays_are_read_only(ctx):
    jax = pytest.importorskip("jax", reason="needs JAX")
    x, out = jax.device_put(np.arange(6, dtype=np.float32), jax.devices("cpu")[0]), np.zeros(6, np.float32)
    add_one[1, 32](out, x)
    assert out.tolist() == [1, 2, 3, 4, 5, 6]
    assert jax.numpy.from_dlpack(gw.DeviceContext("cpu").tensor(x)).tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(gw.LaunchError, match="read-only"):
        add_one[1, 32](x, out)
    with pytest.raises(gw.LaunchError, match="`x`"):
        jax.jit(lambda traced: add_one[1, 32](out, traced))(x)


def test_dask_runs_kernels_on_its_chunks(ctx):
    dask = pytest.importorskip("dask.array", reason="needs Dask")

    def on_chunk(chunk):
        out = np.zeros_like(chunk)
        add_one[2, 32, ctx](out, chunk)
        return out

    lazy = dask.arange(1000.0, chunks=100)
    np.testing.assert_array_equal(lazy.map_blocks(on_chunk, dtype=float).compute(), np.arange(1000) + 1)
    with pytest.raises(gw.LaunchError, match=r"`x` is an Array.*np.asarray"):
        add_one[1, 32](np.zeros(1000), lazy)


def test_a_cuda_array_with_no_gpu_is_a_clear_error():
    if has_cuda():
        pytest.skip("needs a machine with no GPU")

    class Elsewhere:
        __cuda_array_interface__ = {"data": (256, False), "shape": (1,), "typestr": "<f4", "version": 3}  # noqa: RUF012

    with pytest.raises(gw.LaunchError, match=r"`x`.*no CUDA device"):
        add_one[1, 32](np.zeros(1), Elsewhere())


def test_a_tensor_is_read_only_while_jax_has_it():
    jnp = pytest.importorskip("jax.numpy", reason="needs JAX")
    t = gw.DeviceContext("cpu").zeros(64)
    first, second = jnp.from_dlpack(t), jnp.from_dlpack(t[:32])
    for _ in range(2):
        for write in (lambda: t.fill(1), lambda: add_one[1, 32](t[1:], t[1:])):
            with pytest.raises(gw.LaunchError, match="read-only"):
                write()
        first = None
    assert not np.asarray(second.copy()).any()
    del second
    gc.collect()
    t.fill(1)
    assert t[0] == 1
