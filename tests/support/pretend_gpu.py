"""A pytest plugin that stands in for the CUDA driver, so that the CUDA runtime's own logic runs with no GPU.

Device memory is the host's, every call finishes at once, and a kernel is compiled again for the CPU. So this says
nothing about PTX, or about the order of streams.
"""

import ctypes
import functools
import importlib
import itertools
import struct
import threading
import time
import types

import numpy as np

from gridwork.runtime import messages
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.cuda import driver as cuda_driver
from gridwork.targets import parse_target

_kernels = importlib.import_module("gridwork.jit.kernel")
_compile = _kernels.compile_kernel
_DEVICE_ATTRIBUTES = {1: 1024, 12: 65536, 16: 4, 75: 9, 76: 0, 97: 227 * 1024}  # Any other is 1.
_FUNCTION_ATTRIBUTES = {0: 1024, 3: 0, 4: 32}
_INVALID_CONTEXT, _UNKNOWN = 201, 999
_compiled_from, _memory, _times, _captures, _graphs = {}, {}, {}, {}, {}
_handles = itertools.count(100)
_thread = threading.local()


def _compile_and_remember(*inputs):
    compiled = _compile(*inputs)
    _compiled_from[id(compiled._plan)] = inputs, compiled
    return compiled


@functools.cache
def _on_the_cpu(plan_id, block):
    *before, _, grid, _ = _compiled_from[plan_id][0]
    compiled = _compile(*before, parse_target("cpu"), grid, block)
    return cpu.CpuProgram(compiled._binary, compiled._plan)


def _queue(stream, work):
    """Do some work, unless its stream is being recorded into a graph."""
    _captures[stream].append(work) if stream in _captures else work()


def _end_capture(stream, graph):
    ctypes.c_void_p.from_address(graph).value = handle = next(_handles)
    _graphs[handle] = _captures.pop(stream)


def _instantiate(graph, flags):
    _graphs[executable := next(_handles)] = _graphs[graph]
    return executable


def _launch(function, *sizes_and_more):
    grid, block, (shared_bytes, stream, _, extra) = sizes_and_more[:3], sizes_and_more[3:6], sizes_and_more[6:]
    _, address, _, size, _ = (ctypes.c_uint64 * 5).from_address(extra)
    packed = ctypes.string_at(address, ctypes.c_size_t.from_address(size).value)
    plan = messages.plan_of(struct.unpack("Q", packed[-8:])[0])
    *values, _ = messages.packer(messages.parameter_format(plan)).unpack(packed)
    program = _on_the_cpu(id(plan), block)

    def run():
        job = program.job_type()
        program.packer.pack_into(job, 0, *cpu._JOB_START, 1, *grid, 0, cpu._YIELD, *block, *values, program.number)
        cpu._mine.worker.run(program, job, program.scratch_bytes + shared_bytes)

    _queue(stream, run)


def _allocate(size, *_):
    memory = cpu.HostAllocation(size)
    memory.buffer[:] = 0xAB
    _memory[memory.address] = memory
    return memory.address


def _free(address, *_):
    _memory.pop(address).buffer[:] = 0xCD


def _fill(dtype, address, value, count, stream):
    pattern = np.full(count, value, dtype)
    _queue(stream, lambda: ctypes.memmove(address, pattern.ctypes.data, pattern.nbytes))


_ANSWERS = {  # Each gives what the driver would write through the first parameter.
    "cuDeviceGetCount": lambda: 1,
    "cuDeviceGet": lambda ordinal: ordinal,
    "cuDeviceGetAttribute": lambda number, _: _DEVICE_ATTRIBUTES.get(number, 1),
    "cuDeviceTotalMem_v2": lambda _: 2**30,
    "cuCtxGetCurrent": lambda: getattr(_thread, "context", None),
    "cuFuncGetAttribute": lambda number, _: _FUNCTION_ATTRIBUTES[number],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": lambda *_: 2,
    "cuGraphInstantiateWithFlags": _instantiate,
    "cuEventElapsedTime": lambda start, end: 1000 * (_times[end] - _times[start]),
    **dict.fromkeys(["cuMemAllocFromPoolAsync", "cuMemAlloc_v2", "cuMemHostAlloc"], _allocate),
}
_ACTIONS = {
    "cuCtxSetCurrent": lambda context: setattr(_thread, "context", context),
    "cuEventRecord": lambda event, _: _times.update({event: time.perf_counter()}),
    "cuLaunchKernel": _launch,
    "cuMemcpyAsync": lambda *copy: _queue(copy[3], lambda: ctypes.memmove(*copy[:3])),
    "cuStreamBeginCapture_v2": lambda stream, _: _captures.update({stream: []}),
    "cuStreamEndCapture": _end_capture,
    "cuGraphLaunch": lambda executable, _: [work() for work in _graphs[executable]],
    **dict.fromkeys(["cuGraphDestroy", "cuGraphExecDestroy"], lambda graph: _graphs.pop(graph)),
    **dict.fromkeys(["cuMemFreeAsync", "cuMemFreeHost"], _free),
    **{f"cuMemsetD{bits}Async": functools.partial(_fill, f"uint{bits}") for bits in (8, 16, 32)},
}


def _function(name, parameters):
    def call(*arguments):
        if name.startswith(("cuMem", "cuModule", "cuLaunch", "cuStream")) and not getattr(_thread, "context", None):
            return _INVALID_CONTEXT
        try:
            if name in _ACTIONS:
                _ACTIONS[name](*arguments)
            elif name in _ANSWERS:
                arguments[0][0] = _ANSWERS[name](*arguments[1:])
            elif parameters[:1] == [ctypes.POINTER(ctypes.c_void_p)]:
                arguments[0][0] = next(_handles)
        except Exception:  # ctypes would swallow it.
            return _UNKNOWN
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(call)


_library = types.SimpleNamespace(**{name: _function(name, kinds) for name, kinds in cuda_driver._SIGNATURES.items()})
cuda_driver._open_library = lambda: _library
_kernels.compile_kernel = _compile_and_remember
