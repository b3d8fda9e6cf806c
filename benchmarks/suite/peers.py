"""Each way to run a case. A runner gives a function that launches once, and one that reads the result."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gridwork as gw

from . import kernels

_WORDS = {  # In CUDA C, and in OpenCL C.
    "KERNEL": ('extern "C" __global__ void', "__kernel void"),
    "GLOBAL": ("", "__global"),
    "SHARED": ("__shared__", "__local"),
    "BARRIER": ("__syncthreads()", "barrier(CLK_LOCAL_MEM_FENCE)"),
    "GLOBAL_X": ("(blockIdx.x * blockDim.x + threadIdx.x)", "get_global_id(0)"),
    "GLOBAL_Y": ("(blockIdx.y * blockDim.y + threadIdx.y)", "get_global_id(1)"),
    "THREAD_X": ("threadIdx.x", "get_local_id(0)"),
    "THREAD_Y": ("threadIdx.y", "get_local_id(1)"),
    "BLOCK_X": ("blockIdx.x", "get_group_id(0)"),
    "BLOCK_Y": ("blockIdx.y", "get_group_id(1)"),
    "BLOCK_WIDTH": ("blockDim.x", "get_local_size(0)"),
    "GRID_WIDTH": ("gridDim.x", "get_num_groups(0)"),
    "ATOMIC_ADD": ("atomicAdd", "atomic_add"),
    "RSQRT": ("rsqrtf", "rsqrt"),
    "TANH": ("tanhf", "tanh"),
}


def c_source(opencl):
    definitions = "".join(f"#define {word} {meanings[opencl]}\n" for word, meanings in _WORDS.items())
    return definitions + Path(__file__).with_name("kernels.cu").read_text()


def _placed(case, place):
    """The arguments, with a fresh copy of each array."""
    return [place(item) if isinstance(item, np.ndarray) else item for item in case.arguments]


def _c_arguments(case, arguments):
    scalars = {float: np.float32, int: np.int32}
    return [scalars[type(item)](item) if type(item) in scalars else item for item in (*arguments, *case.extents)]


def gridwork(name, case, checked=True):
    """On the CPU, with NumPy arrays."""
    arguments = _placed(case, np.copy)
    launch = gw.kernel(getattr(kernels, name), checked=checked)[case.grid, case.block]
    return lambda: launch(*arguments), lambda: arguments[case.output]


def gridwork_on_gpu(name, case, checked=True):
    """On CuPy's arrays and stream, like the CUDA C."""
    import cupy

    arguments = _placed(case, lambda array: gw.Tensor(cupy.asarray(array)))
    launch = gw.kernel(getattr(kernels, name), checked=checked)[case.grid, case.block]
    return lambda: launch(*arguments), arguments[case.output].numpy


@functools.cache
def _cuda_module():
    import cupy

    return cupy.RawModule(code=c_source(opencl=False))


def cuda_c(name, case):
    import cupy

    arguments, kernel = _c_arguments(case, _placed(case, cupy.asarray)), _cuda_module().get_function(name)
    return lambda: kernel(case.grid, case.block, tuple(arguments)), arguments[case.output].get


@functools.cache
def pocl_queue():
    import pyopencl as cl

    platforms = [platform for platform in cl.get_platforms() if "PoCL" in platform.version]
    devices = [device for platform in platforms for device in platform.get_devices(cl.device_type.CPU)]
    if not devices:
        raise ImportError("no PoCL platform has a CPU device")
    queue = cl.CommandQueue(cl.Context(devices[:1]))
    return queue, cl.Program(queue.context, c_source(opencl=True)).build()


def pocl(name, case):
    import pyopencl as cl

    launch, read = _opencl(name, case, *pocl_queue(), cl.mem_flags.USE_HOST_PTR)
    return lambda: launch().wait(), read


class Queued(NamedTuple):
    """A launch that does not wait, and the context whose events can time it."""

    launch: Callable
    ctx: gw.DeviceContext

    def __call__(self):
        self.launch()


def gridwork_on(ctx, name, case, checked=True):
    arguments = _placed(case, ctx.tensor)
    launch = gw.kernel(getattr(kernels, name), checked=checked)[case.grid, case.block]
    return Queued(lambda: launch(*arguments), ctx), arguments[case.output].numpy


@functools.cache
def _opencl_program(queue):
    import pyopencl as cl

    return cl.Program(queue.context, c_source(opencl=True)).build()


def opencl_c(ctx, name, case):
    """On the context's own command queue."""
    import pyopencl as cl

    queue = ctx._queue.commands
    launch, read = _opencl(name, case, queue, _opencl_program(queue), cl.mem_flags.COPY_HOST_PTR)
    return Queued(launch, ctx), read


def _opencl(name, case, queue, program, placement):
    import pyopencl as cl

    hosts = _placed(case, np.copy)
    flags = cl.mem_flags.READ_WRITE | placement
    buffers = [
        cl.Buffer(queue.context, flags, hostbuf=item) if isinstance(item, np.ndarray) else item for item in hosts
    ]
    kernel, size = cl.Kernel(program, name), tuple(np.multiply(case.grid, case.block).tolist())
    kernel.set_args(*_c_arguments(case, buffers))

    def read():
        result = np.empty_like(hosts[case.output])
        cl.enqueue_copy(queue, result, buffers[case.output])
        return result

    return lambda: cl.enqueue_nd_range_kernel(queue, kernel, size, case.block), read


def numba(name, case):
    from . import numba_kernels

    if not hasattr(numba_kernels, name):
        return None
    arguments = _placed(case, np.copy)
    return lambda: getattr(numba_kernels, name)(*arguments), lambda: arguments[case.output]
