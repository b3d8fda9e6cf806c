"""Makes a built-in function that repeats one kind of launch, and passes any other call on."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any

from gridwork.core.target import AUTO
from gridwork.jit import compiler
from gridwork.jit.launch import placement
from gridwork.jit.launch.native import Example, conditions, queues
from gridwork.jit.launch.native.arguments import Reader
from gridwork.jit.launch.native.expressions import Inputs
from gridwork.jit.launch.native.writer import DECLINE, DONE, FAIL, NULL, Unsupported, Writer, function_address, pointer
from gridwork.runtime import discovery, recording
from gridwork.runtime.cpu import queues as cpu
from gridwork.targets.llvm import toolchain
from gridwork.targets.llvm.text import Operand, word

_FAST_CALL_WITH_KEYWORDS, _ONE_ARGUMENT = 0x82, 0x8
_NAME = ctypes.c_char_p(b"launch")
_SIGNATURE = ctypes.c_char_p(b"launch(sizes, /, *args, **kwargs)\n--\n\n")  # As `inspect` reads it.
_ARGUMENTS, _COUNT, _KEYWORDS = Operand("ptr", "%arguments"), Operand("i64", "%count"), Operand("ptr", "%keywords")
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _define(address: int, flags: int) -> bytes:
    """A `PyMethodDef`."""
    name, doc = (ctypes.cast(text, ctypes.c_void_p).value for text in (_NAME, _SIGNATURE))
    return struct.pack("PPiP", name, address, flags, doc)


_BIND = _define(function_address(ctypes.pythonapi.PyMethod_New), _ONE_ARGUMENT)  # `types.MethodType`, but quicker.
for _needed_until_exit in (_NAME, _SIGNATURE, _BIND):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_needed_until_exit))


class Launcher:
    """`function(sizes, *args, **kwargs)` launches, or else calls `fallback[0]` in the same way."""

    def __init__(self, example: Example, fallback: Callable[..., None]) -> None:
        self.fallback = [fallback]
        code = Writer()
        _write_launch(code, example)
        _write_endings(code, self.fallback)
        self.text = code.function(f"ptr @launch(ptr %self, {_ARGUMENTS}, {_COUNT}, {_KEYWORDS}) nounwind")
        self._kept = code.kept

    def load(self) -> None:
        with compiler.lock:
            engine = cpu.load_object(toolchain.quick_object(self.text))
            address = engine.get_function_address("launch")
        definition = _define(address, _FAST_CALL_WITH_KEYWORDS)
        # As bytes in a tuple, the definition is something that the garbage collector cannot free too soon.
        self.function = _new_function(definition, (*self._kept, engine, definition), None)
        self.bind = _new_function(_BIND, self.function, None)


def _is_plain(example: Example) -> bool:
    """Whether the arrays are used where they lie, and no other queue must be waited for."""
    usable = (example.queue, None) if example.queue.uses_host_memory else (example.queue,)
    for place, (_, tensor) in example.arguments.tensors.items():
        memory = tensor._storage
        if memory.queue not in usable or (place in example.variant._plan.written and not memory.writable):
            return False
        if placement.must_be_copied(memory, example.queue):
            return False
    return not (example.arguments.copies or discovery.checks_everything())


def _write_launch(code: Writer, example: Example) -> None:
    (program, grid, block, shared_bytes), plan, queue = example.launch, example.variant._plan, example.queue
    if not _is_plain(example):
        raise Unsupported
    code.constant(program)

    code.expect(code.load("i64", pointer(ctypes.addressof(recording.count))), "eq", 0)
    sizes, given = _read_call(code, example)
    conditions.expect_block(code, sizes[1], example.sizes[1], block)
    blocks = conditions.read_grid(code, sizes[0], example.sizes[0], grid)
    reader = Reader(code, plan, example.arguments)
    for place, value, spec in zip(example.places, example.arguments.given, example.arguments.specs, strict=True):
        reader.read(code.constant(value) if place is None else given[place], value, spec)
    inputs = Inputs(reader.values, blocks, list(map(word, block)))

    conditions.expect_plan(code, plan, inputs)
    for limits in example.missed:
        code.expect(conditions.are_admitted(code, limits, inputs), "eq", 0)
    for guard in example.variant._guards:
        conditions.expect_unchanged(code, guard)
    shared = conditions.shared_size(code, plan, inputs, queue.device.max_shared_bytes)
    if example.sizes[0] is AUTO or plan.needs_residency:  # How many blocks fit depends on their shared memory.
        if plan.shared_bytes.leaves("grid_dim"):
            raise Unsupported
        code.expect(shared, "eq", shared_bytes)
    if plan.needs_residency:
        most = program.most_resident_blocks(math.prod(block), shared_bytes)
        code.expect(conditions.product(code, blocks), "ule", most)

    chosen = queues.choose(code, _named_queue(code, sizes, example.sizes), reader.queues, queue)
    for write in code.before_launch:
        write()
    queues.start(code, chosen, program, inputs, (block, shared_bytes), shared, waits=None in reader.queues)


def _read_call(code: Writer, example: Example) -> tuple[list[Operand], list[Operand]]:
    """The items of the sizes, and the arguments."""
    code.expect(_COUNT, "eq", 1 + len(example.args))
    code.expect(_KEYWORDS, "ne" if example.kwargs else "eq", NULL)
    if example.kwargs:
        for found, name in zip(code.expect_tuple(_KEYWORDS, tuple(example.kwargs)), example.kwargs, strict=True):
            code.expect_equal(found, name)
    sizes, *given = (code.field("ptr", _ARGUMENTS, 8 * at) for at in range(1 + len(example.args) + len(example.kwargs)))
    return code.expect_tuple(sizes, example.sizes), given


def _named_queue(code: Writer, sizes: list[Operand], example: tuple[Any, ...]) -> Operand | None:
    if len(example) < 3:
        return None
    code.expect_type(sizes[2], type(example[2]))
    return None if example[2] is None else code.attribute(sizes[2], "_queue")


def _write_endings(code: Writer, fallback: list[Callable[..., None]]) -> None:
    code.begin(DONE)
    code.release()
    code.c_call("void", "Py_IncRef", code.constant(None))
    code.do(f"ret {pointer(id(None))}")

    code.begin(DECLINE)
    with code.only_if(code.test(code.c_call("ptr", "PyErr_Occurred"), "ne", NULL)):
        # Python will meet the same error, and explain it. But Ctrl-C comes only once.
        code.expect(code.c_call("i32", "PyErr_ExceptionMatches", code.constant(Exception)), "ne", 0, FAIL)
        code.c_call("void", "PyErr_Clear")
    code.release()
    following = code.c_call("ptr", "PySequence_GetItem", code.helper(fallback), word(0))
    result = code.c_call("ptr", "PyObject_Vectorcall", following, _ARGUMENTS, _COUNT, _KEYWORDS)
    code.c_call("void", "Py_DecRef", following)
    code.do(f"ret {result}")

    code.begin(FAIL)
    code.release()
    code.do("ret ptr null")
