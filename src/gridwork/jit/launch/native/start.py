"""Starts a kernel, as each runtime's `launch` does in Python. `words.py` compiles it."""

from __future__ import annotations

import ctypes

from gridwork.core import plan as abi
from gridwork.jit.launch.native import launches
from gridwork.jit.launch.native.launches import GRID, IS_BRIEF, SHARED, VALUES, WORKSPACE, ZEROED, Launch, cuda
from gridwork.jit.launch.native.objects import attribute, call, integer_attribute, item, length, pop, shared
from gridwork.jit.launch.native.words import FALSE, TRUE, Word, address_of, api, int32, load8, stack
from gridwork.runtime import messages, pool
from gridwork.runtime.cpu.queues import HostQueue
from gridwork.runtime.cuda import queues as cuda_queues
from gridwork.runtime.cuda import tensor_maps
from gridwork.runtime.cuda.tensor_maps import MAP_WORDS, MapWords
from gridwork.runtime.device import QueueState
from gridwork.runtime.pool import Lease

FAILED, DONE, _LEFT_TO_PYTHON = range(3)
_MOST_ON_THE_STACK = 32 * 1024
_RECORD_WORDS, _MAP_WORDS = messages.fault_words(), abi.TENSOR_MAP_BYTES // 8
_IDENT_MASK = ctypes.c_ulong(-1).value
_memset = address_of(ctypes.memset)


def state_of(queue: Word) -> Word:
    return integer_attribute(queue, "state_address")


def allocate(queue: Word, state: QueueState, size: Word) -> Word:
    """`queue.allocate`, with no Python if its pool has a block."""
    spares = size <= pool.LARGEST and length(state.pool) and item(state.pool, pool.size_class(size))
    if spares and length(spares):
        lease: Lease = api.PyType_GenericAlloc(state.lease_type, 0)
        if not lease:
            return 0
        if length(spares):  # Unless the garbage collector has let another thread take it.
            lease.block, lease.spares, lease.is_lent = pop(spares), shared(spares), shared(FALSE)
            lease.address = shared(attribute(lease.block, "address"))
            return lease
        lease.block, lease.spares, lease.is_lent = shared(None), shared(spares), shared(TRUE)
        api.Py_DecRef(lease)
    arguments = stack(2)
    arguments[0], arguments[1] = queue, api.PyLong_FromLongLong(size)
    made = arguments[1] and api.PyObject_VectorcallMethod("allocate", arguments, 2, 0)
    api.Py_DecRef(arguments[1])
    return made


def is_free(state: QueueState) -> Word:
    """Whether work can go straight to a queue: nobody waits for it, and no CUDA graph is being recorded from it."""
    if state.waiters or not state.may_be_captured:
        return not state.waiters
    status = stack(1)
    if load8(cuda.is_inherited) or int32(cuda.cuStreamIsCapturing(state.stream, status)):
        return 0
    return not int32(status[0])


def start(launch: Launch, queue: Word, state: QueueState, words: Word, waits: Word) -> Word:
    """It gives `DONE`, or `FAILED` with an error set. With `waits`, a fault is raised by the launch that has it."""
    outcome = _LEFT_TO_PYTHON
    if launch.where == launches.ON_A_GPU and _can_launch(state):
        outcome = _with_workspace(launch, queue, state, words, waits)
    elif launch.where == launches.ON_THE_CPU and words[IS_BRIEF] and not length(state.faults):
        outcome = _with_workspace(launch, queue, state, words, waits)
    if outcome != _LEFT_TO_PYTHON:
        return outcome
    return _call_with_words(launch.in_python, queue, words, launch.word_count, waits)


def _call_with_words(function: Word, queue: Word, words: Word, count: Word, waits: Word) -> Word:
    packed = api.PyBytes_FromStringAndSize(words, 8 * count)
    result = packed and call(function, queue, packed, TRUE if waits else FALSE)
    api.Py_DecRef(packed)
    api.Py_DecRef(result)
    return DONE if result else FAILED


def _can_launch(state: QueueState) -> Word:
    """A forked process does not have the fault record's memory, and a fault that is in it must be raised first."""
    return not load8(cuda.is_inherited) and state.status and not state.record[0] and is_free(state)


def _with_workspace(launch: Launch, queue: Word, state: QueueState, words: Word, waits: Word) -> Word:
    memory, address = 0, 0
    if words[WORKSPACE]:
        if not (memory := allocate(queue, state, words[WORKSPACE])):
            return FAILED
        address = integer_attribute(memory, "address")
    if launch.where == launches.ON_THE_CPU:
        outcome = _run_on_the_cpu(launch, queue, state, words, address, waits)
    else:  # Allocating may have let another thread in.
        outcome = _LEFT_TO_PYTHON if state.waiters else _start_on_a_gpu(launch, state, words, address)
    api.Py_DecRef(memory)
    return outcome


def _start_on_a_gpu(launch: Launch, state: QueueState, words: Word, workspace: Word) -> Word:
    hidden, previous = stack(3), stack(1)
    ident = api.PyThread_get_thread_ident() & _IDENT_MASK
    hidden[0], hidden[1], hidden[2] = workspace, state.status, launch.number | (ident ^ ident >> 32) << 32
    state.launching += 1
    thread = api.PyEval_SaveThread()
    error = int32(cuda.cuCtxGetCurrent(previous))
    is_switched = not error and previous[0] != launch.context
    error = error or (is_switched and int32(cuda.cuCtxSetCurrent(launch.context)))
    error = error or (words[ZEROED] and int32(cuda.cuMemsetD8Async(workspace, 0, words[ZEROED], state.stream)))
    if launch.map_count or launch.is_cooperative:
        error = error or int32(_launch_by_pointers(launch, state.stream, words, hidden))
    else:
        error = error or int32(_launch_packed(launch, state.stream, words, hidden))
    if is_switched and (previous[0] or launch.ordinal):  # As in `Gpu._attempt`.
        cuda.cuCtxSetCurrent(previous[0])
    api.PyEval_RestoreThread(thread)
    state.launching -= 1
    state.has_launched = 1
    return _LEFT_TO_PYTHON if error else DONE  # Python tries again, and explains.


def _parameter(launch: Launch, words: Word, hidden: Word, index: Word) -> Word:
    """Its address."""
    return words + 8 * (VALUES + index) if index < launch.value_count else hidden + 8 * (index - launch.value_count)


def _launch_packed(launch: Launch, stream: Word, words: Word, hidden: Word) -> Word:
    packed, extra, grid, block = stack(launch.value_count + 4), stack(6), words + 8 * GRID, launch.block
    for index in range(launch.value_count + 3):  # Each overwrites whatever of the last was not its own.
        (packed + launch.offsets[index])[0] = _parameter(launch, words, hidden, index)[0]
    extra[0], extra[1], extra[2] = cuda_queues.PARAMETER_BUFFER, packed, cuda_queues.PARAMETER_SIZE
    extra[3], extra[4], extra[5] = extra + 40, 0, launch.parameter_bytes
    x, y, z = grid[0], grid[1], grid[2]
    return cuda.cuLaunchKernel(launch.function, x, y, z, block[0], block[1], block[2], words[SHARED], stream, 0, extra)


def _launch_by_pointers(launch: Launch, stream: Word, words: Word, hidden: Word) -> Word:
    count, grid, block = launch.value_count + 3, words + 8 * GRID, launch.block
    pointers, maps = stack(count + launch.map_count), stack(launch.map_count * _MAP_WORDS)
    for index in range(count):
        pointers[index] = _parameter(launch, words, hidden, index)
    for index in range(launch.map_count):
        pointers[count + index] = maps + index * abi.TENSOR_MAP_BYTES
        described = words + 8 * (VALUES + launch.value_count + index * MAP_WORDS)
        if error := int32(_encode(pointers[count + index], described, hidden[0])):
            return error
    if launch.is_cooperative:
        return cuda.cuLaunchCooperativeKernel(
            launch.function, grid[0], grid[1], grid[2], block[0], block[1], block[2], words[SHARED], stream, pointers
        )
    config = stack(7)  # A `LaunchConfig`, whose first seven numbers have 32 bits.
    config[0], config[1], config[2] = grid[0] | grid[1] << 32, grid[2] | block[0] << 32, block[1] | block[2] << 32
    config[3], config[4], config[5], config[6] = words[SHARED], stream, cuda_queues.EARLY_START, launch.starts_early
    return cuda.cuLaunchKernelEx(config, launch.function, pointers, 0)


def _encode(encoded: Word, described: MapWords, workspace: Word) -> Word:
    return described.is_usable and cuda.cuTensorMapEncodeTiled(
        encoded,
        described.type,
        described.rank,
        described.address + workspace * described.is_in_workspace,
        described.shape,
        described.strides,
        described.box,
        tensor_maps.ONES,
        tensor_maps.NOT_INTERLEAVED,
        described.swizzle,
        tensor_maps.FETCH_128_BYTES,
        tensor_maps.PAD_WITH_ZEROS,
    )


def _run_on_the_cpu(launch: Launch, queue: Word, state: QueueState, words: Word, workspace: Word, waits: Word) -> Word:
    """On the caller's thread."""
    needed, memory, count = launch.scratch_bytes + words[SHARED], 0, launch.value_count
    if needed <= _MOST_ON_THE_STACK:
        scratch = stack(needed // 8 + 8)
    elif memory := allocate(queue, state, needed + 64):
        scratch = integer_attribute(memory, "address")
    else:
        return FAILED
    record, status, job = stack(_RECORD_WORDS), stack(abi.STATUS_WORDS), stack(abi.JOB_PARAMETERS + count + 3)
    for index in range(abi.STATUS_WORDS):
        status[index] = record if index == abi.FAULT_RECORD else 0
    for index in range(abi.JOB_PARAMETERS):
        job[index] = 0
    for axis in range(3):
        job[abi.JOB_GRID + axis], job[abi.JOB_BLOCK + axis] = words[GRID + axis], launch.block[axis]
    job[abi.JOB_CHUNK], parameters = words[GRID] * words[GRID + 1] * words[GRID + 2], job + 8 * abi.JOB_PARAMETERS
    for index in range(count):
        parameters[index] = words[VALUES + index]
    parameters[count], parameters[count + 1], parameters[count + 2] = workspace, status, launch.number
    if words[ZEROED]:
        _memset(workspace, 0, words[ZEROED])
    thread = api.PyEval_SaveThread()
    launch.function(job, scratch)
    api.PyEval_RestoreThread(thread)
    api.Py_DecRef(memory)
    return _call_with_words(_report, queue, record, _RECORD_WORDS, waits) if status[abi.FAULT_LOCK] else DONE


def _report(queue: HostQueue, record: bytes, waits: bool) -> None:
    fault = messages.fault_from(memoryview(record).cast("Q").tolist())
    if waits:
        raise fault
    queue._keep_fault(fault)
