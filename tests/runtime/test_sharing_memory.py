"""Arrays go in, and tensors go out, at the same address. test_interop.py and test_cuda.py have more on order."""

import numpy as np
import pytest
from small_kernels import SLOW, add_one, poke, slowly_fill

import gridwork as gw
from gridwork.runtime.storage import address_of


class Numpy:
    def __init__(self, device):
        self.make, self.borrow, self.read = np.array, np.from_dlpack, np.array
        self.address = lambda array: array.ctypes.data


class Torch:
    def __init__(self, device):
        torch = pytest.importorskip("torch", reason="needs PyTorch")
        if device == "cuda" and not torch.cuda.is_available():
            pytest.skip("needs PyTorch with CUDA")
        self.make = lambda values: torch.tensor(values, device=device)
        self.borrow, self.address = torch.from_dlpack, torch.Tensor.data_ptr
        self.read = lambda array: array.cpu().numpy()


class Cupy:
    def __init__(self, device):
        cupy = pytest.importorskip("cupy", reason="needs CuPy")
        self.make, self.borrow, self.read = cupy.array, cupy.from_dlpack, cupy.asnumpy
        self.address = lambda array: array.data.ptr


class Jax:
    def __init__(self, device):
        self.jax = jax = pytest.importorskip("jax", reason="needs JAX")
        if device == "cuda" and jax.default_backend() != "gpu":
            pytest.skip("needs JAX with CUDA")
        self.make = lambda values: jax.device_put(values, jax.devices("gpu" if device == "cuda" else "cpu")[0])
        self.borrow, self.read = jax.numpy.from_dlpack, np.array
        self.address = lambda array: array.unsafe_buffer_pointer()


PAIRS = [(Numpy, "cpu"), (Torch, "cpu"), (Jax, "cpu"), (Torch, "cuda"), (Cupy, "cuda"), (Jax, "cuda")]


@pytest.fixture(params=PAIRS, ids=lambda pair: f"{pair[0].__name__.lower()}-{pair[1]}")
def library(request):
    kind, device = request.param
    context = request.getfixturevalue("gpu") if device == "cuda" else gw.DeviceContext("cpu")
    library = kind(device)
    library.ctx = context
    return library


def test_an_array_goes_in_with_no_copy(library):
    array, out = library.make(np.arange(64, dtype=np.float32)), library.ctx.zeros(64)
    assert address_of(gw.Tensor(array)) == library.address(array)
    add_one[1, 64](out, array)
    np.testing.assert_array_equal(out.numpy(), np.arange(64) + 1)
    if isinstance(library, Jax):
        for write in (lambda: poke[1, 1](array, 0), lambda: gw.Tensor(array)[1:].fill(0)):
            with pytest.raises((gw.LaunchError, ValueError), match="read-only"):
                write()
        np.testing.assert_array_equal(library.read(array), np.arange(64))
    else:  # If either argument were a copy, the second store would not see the first.
        store_twice[1, 1](array, array[:1])
        assert library.read(array)[:2].tolist() == [9, 10]


@gw.kernel
def store_twice(whole, first):
    first[0] = 9
    whole[1] = whole[0] + 1


def test_a_tensor_goes_out_with_no_copy_and_in_order(library):
    for value in (3, 4):  # The first time, compiling hides any disorder.
        tensor = library.ctx.zeros(64)
        slowly_fill[1, 32](tensor, value, SLOW if library.ctx.device.kind == "cuda" else 1)
        borrowed = library.borrow(tensor)
        assert library.read(borrowed * 2).tolist() == [2 * value] * 64
        assert library.address(borrowed) == address_of(tensor)


def test_a_launch_waits_for_what_jax_is_still_computing(gpu):
    jax = Jax("cuda").jax
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: jax.numpy.roll(y, 1) + 1, x))
    for start in (0.0, 100.0):
        out = gpu.zeros(1 << 24)
        add_one[gw.AUTO, 256](out, slow(jax.numpy.full(1 << 24, start, np.float32)))
        assert (out.numpy() == start + 51).all()


def test_a_named_context_is_ordered_with_cupy(gpu):
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    with cupy.cuda.Stream(non_blocking=True):
        x, y = cupy.zeros(64, cupy.float32), cupy.zeros(64, cupy.float32)
        for value in (3, 4):
            slowly_fill[1, 64](x, value, SLOW)
            add_one[1, 64, gpu](y, x)
            slowly_fill[1, 64, gpu](x, 0, SLOW)
            assert (x + y).get().tolist() == [value + 1] * 64


def test_a_graph_holds_new_kernels_and_torchs_own_work_in_order(gpu):
    Torch("cuda")
    import torch

    @gw.kernel
    def triple(x):
        x[gw.thread_idx.x] *= 3

    x, graph = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    (x + 1).mul_(2)
    with torch.cuda.graph(graph):
        y = x + 1
        triple[1, 64](y)  # It compiles during the capture.
        add_one[1, 64](y, y)
        y.mul_(2)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert y.unique().tolist() == [2 * (3 * (value + 1) + 1)]


def test_a_fault_in_a_replayed_graph_is_raised(gpu):
    Torch("cuda")
    import torch

    x, stream, graph = torch.zeros(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        poke[1, 1](x, 4)
    with torch.cuda.stream(stream):
        gw.DeviceContext.of(x).synchronize()  # Capturing ran nothing.
        graph.replay()
        with pytest.raises(IndexError, match="`out`"):
            gw.DeviceContext.of(x).synchronize()
