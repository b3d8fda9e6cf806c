"""Makes a built-in function that repeats one kind of launch, and passes any other call on."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from typing import Any

from gridwork.core import settings
from gridwork.core.target import AUTO
from gridwork.jit import compiler
from gridwork.jit.launch import placement
from gridwork.jit.launch.example import Example, Unsupported
from gridwork.jit.launch.native import arrays, conditions, launches, library, linking, objects, start
from gridwork.jit.launch.native.arguments import Reader
from gridwork.jit.launch.native.expressions import Inputs, evaluate
from gridwork.jit.launch.native.words import api
from gridwork.jit.launch.native.writer import DECLINE, DONE, FAIL, NULL, Writer, pointer
from gridwork.runtime import discovery, recording
from gridwork.runtime.cuda.devices import CudaProgram
from gridwork.runtime.device import Queue, QueueState
from gridwork.targets.llvm.records import as_word
from gridwork.targets.llvm.text import Operand, word

_ARGUMENTS, _COUNT, _KEYWORDS = Operand("ptr", "%arguments"), Operand("i64", "%count"), Operand("ptr", "%keywords")
_BIND = library.immortal(library.define(api.PyMethod_New, library.ONE_ARGUMENT))  # `types.MethodType`, but quicker.


class Launcher:
    """`function(sizes, *args, **kwargs)` launches, or else calls `fallback[0]` in the same way."""

    def __init__(self, example: Example, fallback: Callable[..., None]) -> None:
        self.fallback = [fallback]
        code = Writer()
        code.kept.append(fallback)  # `kernel_of` finds the kernel by it.
        _write_launch(code, example)
        _write_endings(code, self.fallback)
        self.text = code.function(f"ptr @launch(ptr %self, {_ARGUMENTS}, {_COUNT}, {_KEYWORDS}) nounwind")
        self._kept = code.kept

    def load(self) -> None:
        with compiler.lock:
            engine = linking.load(self.text)
            address = engine.get_function_address("launch")
        definition = library.define(address, library.FAST_CALL_WITH_KEYWORDS)
        # As bytes in a tuple, the definition is something that the garbage collector cannot free too soon.
        self.function = library.built_in(definition, (*self._kept, engine, definition))
        self.bind = library.built_in(_BIND, self.function)


def _is_plain(example: Example) -> bool:
    """Whether the arrays are used where they lie, and no other queue must be waited for."""
    for position, (_, tensor) in example.arguments.tensors.items():
        is_writable = tensor._storage.writable or position not in example.variant._plan.written
        if not (is_writable and placement.is_at_home(tensor._storage, example.queue)):
            return False
    return not (example.arguments.copies or discovery.checks_everything())


def _write_launch(code: Writer, example: Example) -> None:
    (program, grid, block, shared_bytes), plan, queue = example.launch, example.variant._plan, example.queue
    if not _is_plain(example):
        raise Unsupported
    code.expect(code.load("i64", pointer(ctypes.addressof(recording.count))), "eq", 0)
    sizes, given = _read_call(code, example)
    conditions.expect_block(code, sizes[1], example.sizes[1], block)
    blocks = conditions.read_grid(code, sizes[0], example.sizes[0], grid)
    reader = Reader(code, plan, example.arguments)
    for place, value, spec in zip(example.positions, example.arguments.given, example.arguments.specs, strict=True):
        reader.read(code.constant(value) if place is None else given[place], value, spec)
    inputs = Inputs(reader.values, blocks, list(map(word, block)))

    conditions.expect_plan(code, example, inputs)
    shared, *others = (as_word(code, evaluate(code, item, inputs)) for item in launches.size_words(program))
    launch = launches.describe(program, block, shared_bytes)
    if isinstance(program, CudaProgram) and launch.function:
        code.expect(shared, "ule", program.shared_allowed(launch.function))
    if example.sizes[0] is AUTO or plan.needs_residency:  # How many blocks fit depends on their shared memory.
        if plan.shared_bytes.leaves("grid_dim"):
            raise Unsupported
        code.expect(shared, "eq", shared_bytes)
    if plan.needs_residency:
        most = program.most_resident_blocks(math.prod(block), shared_bytes)
        code.expect(conditions.product(code, blocks), "ule", most)

    chosen, state = _choose_queue(code, [_named_queue(code, sizes, example.sizes), *reader.queues], queue)
    for view in reader.written:
        code.expect(code.library(arrays.note_write, view), "ne", 0, FAIL)
    words = [*blocks, shared, *others, *(as_word(code, value) for value in reader.values)]
    words += [as_word(code, evaluate(code, item, inputs)) for item in launches.map_words(program)]
    code.kept.append(launch)
    described = code.c_call("ptr", "PyLong_AsVoidPtr", code.helper(ctypes.addressof(launch)))
    code.expect(code.constant(program), "ne", NULL)  # So that launchers of different programs differ in their text.
    waits = word(int(word(0) in reader.queues))
    code.expect(code.library(start.start, described, chosen, state, code.array(words), waits), "ne", start.FAILED, FAIL)
    code.jump(DONE)


def _choose_queue(code: Writer, given: list[Operand], example: Queue) -> tuple[Operand, Operand]:
    """The queue and its state, in the plain case: all that have a queue have the same one."""
    queue, *others = [item for item in given if item != word(0)] or [code.library(objects.current_queue)]
    for other in others:
        code.expect(other, "eq", queue)
    if set(given) == {word(0)} and not placement.current.queues:
        setting = ctypes.PYFUNCTYPE(ctypes.c_int64)(library.address_of(objects.device_setting))()
        code.expect(code.library(objects.device_setting), "eq", setting)
        code.expect(queue, "eq", 0)
        default = discovery.default_queue(settings.default_device() or "cpu")
        queue = code.convert("ptrtoint", code.constant(default), "i64")
    code.expect(queue, "ne", 0)
    state = code.library(start.state_of, queue)
    device = code.field("i64", code.convert("inttoptr", state, "ptr"), QueueState.device.offset)
    code.expect(device, "eq", id(example.device))
    return queue, state


def _read_call(code: Writer, example: Example) -> tuple[list[Operand], list[Operand]]:
    """The items of the sizes, and the arguments."""
    code.expect(_COUNT, "eq", 1 + len(example.args))
    code.expect(_KEYWORDS, "ne" if example.kwargs else "eq", NULL)
    if example.kwargs:
        for found, name in zip(code.expect_tuple(_KEYWORDS, tuple(example.kwargs)), example.kwargs, strict=True):
            code.expect_equal(found, name)
    sizes, *given = (code.field("ptr", _ARGUMENTS, 8 * at) for at in range(1 + len(example.args) + len(example.kwargs)))
    return code.expect_tuple(sizes, example.sizes), given


def _named_queue(code: Writer, sizes: list[Operand], example: tuple[Any, ...]) -> Operand:
    """0 for none."""
    if len(example) == 3:
        code.expect_type(sizes[2], type(example[2]))
    if len(example) < 3 or example[2] is None:
        return word(0)
    return code.convert("ptrtoint", code.attribute(sizes[2], "_queue"), "i64")


def _write_endings(code: Writer, fallback: list[Callable[..., None]]) -> None:
    code.begin(DONE)
    code.release()
    code.c_call("void", "Py_IncRef", code.constant(None))
    code.do(f"ret {pointer(id(None))}")

    code.begin(DECLINE)
    code.expect(code.library(objects.recover), "ne", 0, FAIL)
    code.release()
    following = code.c_call("ptr", "PySequence_GetItem", code.helper(fallback), word(0))
    result = code.c_call("ptr", "PyObject_Vectorcall", following, _ARGUMENTS, _COUNT, _KEYWORDS)
    code.c_call("void", "Py_DecRef", following)
    code.do(f"ret {result}")

    code.begin(FAIL)
    code.release()
    code.do("ret ptr null")
