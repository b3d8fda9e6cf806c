"""Each way to run a case. A runner gives a function that makes its launches, and one that reads the results."""

import ctypes
import functools
import importlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gridwork as gw

from . import kernels

_HERE = Path(__file__).parent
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


def _family(case):
    """The name of a program's module, which its peers' files share. None for the small kernels."""
    module = case.launches[0].kernel.__module__
    return None if module == kernels.__name__ else module.rpartition(".")[2]


def c_source(case, opencl=False):
    if family := _family(case):
        return "".join((_HERE / "programs/in_c" / name).read_text() for name in ("common.cuh", f"{family}.cu"))
    definitions = "".join(f"#define {word} {meanings[opencl]}\n" for word, meanings in _WORDS.items())
    return definitions + (_HERE / "kernels.cu").read_text()


def placed(case, place):
    """The launches and the outputs, with one fresh copy of each array."""
    copies = {}
    return [_copy(launch, place, copies) for launch in case.launches], _copy(case.outputs, place, copies)


def _copy(item, place, copies):
    if isinstance(item, tuple):
        return tuple.__new__(type(item), (_copy(part, place, copies) for part in item))
    if isinstance(item, np.ndarray) and id(item) not in copies:
        assert item.flags.c_contiguous, "C would read this array in another order"
        copies[id(item)] = place(item)
    return copies.get(id(item), item)


def _spread(items):
    return [leaf for item in items for leaf in (_spread(item) if isinstance(item, tuple) else [item])]


def _c_arguments(launch):
    scalars = {float: np.float32, int: np.int32}
    items = _spread([launch.arguments, launch.extents])
    return tuple(scalars[type(item)](item) if type(item) in scalars else item for item in items)


def _in_order(calls):
    def run():
        for function, arguments in calls:
            last = function(*arguments)
        return last

    return run


as_kernel = functools.cache(gw.kernel)


def gridwork(case, checked=True, place=np.copy):
    """On the CPU, with NumPy arrays, unless `place` puts them elsewhere."""
    launches, outputs = placed(case, place)
    calls = [(as_kernel(item.kernel, checked=checked)[item.grid, item.block], item.arguments) for item in launches]
    return _in_order(calls), lambda: [output.numpy() if isinstance(output, gw.Tensor) else output for output in outputs]


def _on_gpu(array):
    """CuPy has no structs and no bf16, and C needs only the address."""
    import cupy

    return cupy.asarray(array.reshape(-1).view(np.uint8))


@functools.cache
def _cuda_module(source):
    import cupy

    return cupy.RawModule(code=source, options=("--std=c++17",))


def cuda_c(case):
    import cupy

    launches, outputs = placed(case, _on_gpu)
    calls = []
    for launch in launches:
        kernel, grid = _cuda_module(c_source(case)).get_function(launch.kernel.__name__), launch.grid
        if grid is gw.AUTO:
            each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.kernel.ptr, launch.block[0], 0)
            grid = (each * cupy.cuda.Device().attributes["MultiProcessorCount"],)
        calls.append((kernel, (grid, launch.block, _c_arguments(launch))))
    pairs = list(zip(outputs, case.outputs, strict=True))
    return _in_order(calls), lambda: [output.get().view(like.dtype).reshape(like.shape) for output, like in pairs]


@functools.cache
def _serial_library(source):
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", f"{folder}/c.so"]
        subprocess.run(command, input=(_HERE / "serial.h").read_text() + source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/c.so")


def serial_c(case):
    """A program's CUDA C on the CPU, as blocks of one thread."""
    if not _family(case):
        return None
    library, (launches, outputs) = _serial_library(c_source(case)), placed(case, np.copy)

    def run(launch):
        arguments = [
            np.ctypeslib.as_ctypes_type(item.dtype)(item) if np.isscalar(item) else item.ctypes
            for item in _c_arguments(launch)
        ]
        grid = (1, 1) if launch.grid is gw.AUTO else launch.grid
        across, down = grid if launch.is_by_blocks else np.multiply(grid, launch.block).tolist()
        for y, x in np.ndindex(down, across):
            library.place(x, y, across, down)
            library[launch.kernel.__name__](*arguments)

    return _in_order([(run, [launch]) for launch in launches]), lambda: outputs


@functools.cache
def pocl_queue():
    import pyopencl as cl

    platforms = [platform for platform in cl.get_platforms() if "PoCL" in platform.version]
    devices = [device for platform in platforms for device in platform.get_devices(cl.device_type.CPU)]
    if not devices:
        raise ImportError("no PoCL platform has a CPU device")
    return cl.CommandQueue(cl.Context(devices[:1]))


def pocl(case):
    import pyopencl as cl

    if made := _opencl(case, pocl_queue(), cl.mem_flags.USE_HOST_PTR):
        return lambda: made[0]().wait(), made[1]


class Queued(NamedTuple):
    """Launches that do not wait, and the context whose events can time them."""

    launch: Callable
    ctx: gw.DeviceContext

    def __call__(self):
        self.launch()


def gridwork_on(ctx, case, checked=True):
    launch, read = gridwork(case, checked, ctx.tensor)
    return Queued(launch, ctx), read


def opencl_c(ctx, case):
    """On the context's own command queue."""
    import pyopencl as cl

    if made := _opencl(case, ctx._queue.commands, cl.mem_flags.COPY_HOST_PTR):
        return Queued(made[0], ctx), made[1]


@functools.cache
def _opencl_program(queue, source):
    import pyopencl as cl

    return cl.Program(queue.context, source).build()


def _opencl(case, queue, placement):
    """Only the small kernels are OpenCL C too."""
    import pyopencl as cl

    if _family(case):
        return None
    flags = cl.mem_flags.READ_WRITE | placement
    (launch,), (output,) = placed(case, lambda array: cl.Buffer(queue.context, flags, hostbuf=array.copy()))
    kernel = cl.Kernel(_opencl_program(queue, c_source(case, opencl=True)), launch.kernel.__name__)
    kernel.set_args(*_c_arguments(launch))
    size = tuple(np.multiply(launch.grid, launch.block).tolist())

    def read(buffers=launch.arguments):  # The default keeps them alive.
        result = np.empty_like(case.outputs[0])
        cl.enqueue_copy(queue, result, output)
        return [result]

    return lambda: cl.enqueue_nd_range_kernel(queue, kernel, size, launch.block), read


def numba(case):
    family = _family(case)
    module = importlib.import_module(f".programs.in_numba.{family}" if family else ".numba_kernels", __package__)
    if not hasattr(module, case.launches[0].kernel.__name__):
        return None

    def plain(item):
        if isinstance(item, np.ndarray):
            return item.view(np.uint16) if item.dtype.name == "bfloat16" else item
        return np.float32(item) if isinstance(item, float) else item

    launches, outputs = placed(case, np.copy)
    calls = [(getattr(module, item.kernel.__name__), list(map(plain, _spread(item.arguments)))) for item in launches]
    return _in_order(calls), lambda: outputs
