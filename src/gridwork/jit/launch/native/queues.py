"""Finds a launch's queue, as `jit/placement.py` does, and starts the kernel on it."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any

from gridwork.core import plan as layout
from gridwork.core import settings
from gridwork.core.plan import LaunchPlan
from gridwork.jit.launch import dimensions, placement
from gridwork.jit.launch.native.conditions import product
from gridwork.jit.launch.native.expressions import Inputs, evaluate
from gridwork.jit.launch.native.writer import DONE, FAIL, NULL, Writer, function_address, pointer
from gridwork.runtime import discovery, messages
from gridwork.runtime.cpu import queues as cpu
from gridwork.runtime.cuda import queues as cuda
from gridwork.runtime.cuda.devices import CudaProgram
from gridwork.runtime.device import Queue, Triple
from gridwork.targets.llvm.records import as_word
from gridwork.targets.llvm.text import Operand, word

_MOST_SCRATCH = 64 * 1024  # More would be slow to get from `malloc`.


def choose(code: Writer, named: Operand | None, of_arrays: list[Operand | None], example: Queue) -> Operand:
    """Only the plain case: the arrays that have a queue all have the launch's."""
    _expect_same_default_device(code)
    given = [queue for queue in (named, *of_arrays) if queue is not None]
    queue = given[0] if given else _ambient(code)
    for other in dict.fromkeys(given[1:]):
        code.expect(other, "eq", queue)
    if code.known(queue) is not example:
        code.expect_is(code.attribute(queue, "device"), example.device)
    return queue


def _expect_same_default_device(code: Writer) -> None:
    key = settings.STORED_DEVICE
    found = code.c_call("ptr", "PyDict_GetItem", code.constant(settings.stored), code.helper(key))
    if key in settings.stored:
        code.expect(found, "ne", NULL)
        code.expect_equal(found, settings.stored[key])
    else:
        code.expect(found, "eq", NULL)


def _ambient(code: Writer) -> Operand:
    queues = code.attribute(code.constant(placement.current), "queues")
    count = code.c_call("i64", "PyList_Size", queues)
    if not placement.current.queues:
        code.expect(count, "eq", 0)
        return code.constant(discovery.default_queue(settings.default_device() or "cpu"))
    code.expect(count, "sgt", 0)
    return code.c_call("ptr", "PyList_GetItem", queues, code.binary("sub", count, word(1)))


def start(code: Writer, queue: Operand, program: Any, inputs: Inputs, sizes: Any, shared: Operand, waits: bool) -> None:
    """`sizes` has the example's block and shared bytes. With `waits`, a fault is raised by the launch that has it."""
    plan, (block, _) = program.plan, sizes
    if not (plan.prints or plan.workspace or plan.tensor_maps):
        if isinstance(program, CudaProgram):
            _start_on_gpu(code, queue, program, inputs, sizes, shared)
            return
        if isinstance(program, cpu.CpuProgram) and plan.loops is not None and not plan.needs_residency:
            _run_if_small(code, queue, program, inputs, math.prod(block), shared, waits)
    numbers = [*inputs.grid_dim, shared, *(as_word(code, value) for value in inputs.parameter)]
    packed = code.c_call("ptr", "PyBytes_FromStringAndSize", code.array(numbers), word(8 * len(numbers)))
    codes = ["Q"] * 4 + messages.parameter_format(plan)[: len(plan.parameters)]
    finish = functools.partial(_start_in_python, program, block, waits, messages.packer(codes, slot_bytes=8))
    code.own(code.python_call(code.helper(finish), queue, code.own(packed)), if_null=FAIL)
    code.jump(DONE)


def _start_in_python(program: Any, block: Triple, waits: bool, packer: Any, queue: Queue, packed: bytes) -> None:
    x, y, z, shared_bytes, *values = packer.unpack(packed)
    if program.plan.workspace:
        dimensions.expect_workspace(program.plan.workspace, queue.device, values, (x, y, z), block)
    (queue.launch_and_wait if waits else queue.launch)(program, (x, y, z), block, shared_bytes, values)


def _start_on_gpu(code: Writer, queue: Operand, program: Any, inputs: Inputs, sizes: Any, shared: Operand) -> None:
    gpu, (block, shared_bytes) = program.gpu, sizes
    function = program.function(math.prod(block), shared_bytes)
    code.expect(shared, "ule", program.shared_allowed(function))
    code.expect(code.load("i8", pointer(ctypes.addressof(gpu.driver.inherited))), "eq", 0)
    context = code.scratch("i64")
    code.expect(code.c_call("i32", function_address(gpu.driver.functions["cuCtxGetCurrent"]), context), "eq", 0)
    code.expect(code.load("i64", context), "eq", gpu.context)

    if known := code.known(queue):
        state = pointer(known.state_address)
    else:
        state = code.convert("inttoptr", code.integer(code.attribute(queue, "state_address")), "ptr")
    place = {name: code.at(state, getattr(cuda.QueueState, name).offset) for name, *_ in cuda.QueueState._fields_}
    status = code.load("i64", place["status"])
    code.expect(status, "ne", 0)
    code.expect(code.load("i64", place["waiters"]), "eq", 0)
    code.expect(code.load("i64", code.load("ptr", place["record"])), "eq", 0)  # No fault waits to be raised.
    stream = code.load("i64", place["stream"])
    with code.only_if(code.test(code.load("i64", place["may_be_captured"]), "ne", 0)):
        captured = code.scratch("i32")  # Python sees to it that a graph keeps what it needs.
        asked = code.c_call("i32", function_address(gpu.driver.functions["cuStreamIsCapturing"]), stream, captured)
        code.expect(code.binary("or", asked, code.load("i32", captured)), "eq", 0)

    buffer = code.alloca(f"[{program.packer.size} x i8]")
    addresses = [code.at(buffer, offset) for offset in program.offsets]
    hidden = word(0), status, _with_thread(code, program.number)
    for value, address in zip([*inputs.parameter, *hidden], addresses, strict=True):
        code.store(code.convert("zext", value, "i8") if value.type == "i1" else value, address)
    extents = [code.convert("trunc", size, "i32") for size in (*inputs.grid_dim, *inputs.block_dim, shared)]
    arguments = [word(function), *extents, stream]
    if program.plan.needs_residency:
        name, rest = "cuLaunchCooperativeKernel", [code.array(addresses)]
    else:
        size = code.array([word(program.packer.size)])
        extra = [word(cuda.PARAMETER_BUFFER), buffer, word(cuda.PARAMETER_SIZE), size, word(0)]
        name, rest = "cuLaunchKernel", [NULL, code.array(extra)]

    def count_launches(change: int) -> None:
        code.store(code.binary("add", code.load("i64", place["launching"]), word(change)), place["launching"])

    count_launches(1)
    error = code.without_the_gil("i32", function_address(gpu.driver.functions[name]), *arguments, *rest)
    count_launches(-1)
    code.expect(error, "eq", 0)  # Python tries again, and explains.
    code.store(word(1), place["has_launched"])
    code.jump(DONE)


def _with_thread(code: Writer, number: int) -> Operand:
    """`messages.with_thread`, for this thread."""
    ident = code.c_call(f"i{8 * ctypes.sizeof(ctypes.c_ulong)}", "PyThread_get_thread_ident")
    ident = code.convert("zext", ident, "i64")
    folded = code.binary("xor", ident, code.binary("lshr", ident, word(32)))
    return code.binary("or", code.binary("shl", folded, word(32)), word(number))


def _is_brief(code: Writer, plan: LaunchPlan, inputs: Inputs, threads: Operand) -> Operand:
    def clamped(number: Operand) -> Operand:
        number = code.select(code.test(number, "slt", 1), word(1), number)
        return code.select(code.test(number, "slt", cpu.WORTH_SHARING), number, word(cpu.WORTH_SHARING))

    total = word(0)
    for nest in plan.loops or ():
        work = clamped(threads)
        for loop in nest:
            work = clamped(code.binary("mul", work, clamped(evaluate(code, loop, inputs))))
        total = code.binary("add", total, work)
    return code.binary("and", *(code.test(count, "ult", cpu.WORTH_SHARING) for count in (threads, total)))


def _run_if_small(
    code: Writer, queue: Operand, program: cpu.CpuProgram, inputs: Inputs, threads: int, shared: Operand, waits: bool
) -> None:
    """On the caller's thread. It ends too soon to need other cores, or Ctrl-C."""
    blocks = product(code, inputs.grid_dim)
    needed = code.binary("add", shared, word(program.work_bytes + program.scratch_bytes))
    is_brief = _is_brief(code, program.plan, inputs, code.binary("mul", blocks, word(threads)))
    with code.only_if(code.binary("and", is_brief, code.test(needed, "ule", _MOST_SCRATCH))):
        code.expect(code.c_call("i64", "PyDict_Size", code.attribute(queue, "_faults")), "eq", 0)
        record_bytes = 8 * messages.fault_words()
        record = code.c_call("ptr", "PyMem_RawMalloc", code.binary("add", needed, word(record_bytes + 128)))
        code.expect(record, "ne", NULL)
        start = code.convert("ptrtoint", record, "i64")
        scratch = code.binary("and", code.binary("add", start, word(record_bytes + 63)), word(-64))
        status = code.array([record if at == layout.FAULT_RECORD else word(0) for at in range(layout.STATUS_WORDS)])
        job = [word(0)] * layout.JOB_PARAMETERS
        job[layout.JOB_CHUNK], job[layout.JOB_GRID : layout.JOB_GRID + 3] = blocks, inputs.grid_dim
        job[layout.JOB_BLOCK : layout.JOB_BLOCK + 3] = inputs.block_dim
        job += [*(as_word(code, value) for value in inputs.parameter), word(0), status, word(program.number)]
        code.without_the_gil("void", function_address(program.run), code.array(job), scratch)

        has_failed = code.test(code.field("i64", status, 8 * layout.FAULT_LOCK), "ne", 0)
        copy = code.either(
            has_failed,
            lambda: code.c_call("ptr", "PyBytes_FromStringAndSize", record, word(record_bytes)),
            lambda: NULL,
        )
        code.c_call("void", "PyMem_RawFree", record)
        code.jump_unless(has_failed, DONE)
        report = code.helper(functools.partial(_report, waits))
        code.own(code.python_call(report, queue, code.own(copy, if_null=FAIL)), if_null=FAIL)
        code.jump(DONE)
        code.begin(code.fresh("never"))


def _report(waits: bool, queue: cpu.HostQueue, record: bytes) -> None:
    fault = messages.fault_from(memoryview(record).cast("Q").tolist())
    if waits:
        raise fault
    queue._keep_fault(fault)
