"""What must hold for a specialisation to serve a launch: its sizes, its limits and its guards."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from gridwork.core.arithmetic import to_bits
from gridwork.core.plan import SMALL, SMALL_GRID, LaunchPlan, Limits
from gridwork.core.target import AUTO, MAX_BLOCKS, MAX_GRID
from gridwork.frontend.evaluations import Evaluations
from gridwork.frontend.guards import Guard
from gridwork.jit.launch.native.expressions import Inputs, evaluate
from gridwork.jit.launch.native.writer import DECLINE, NULL, Unsupported, Writer
from gridwork.runtime.device import Triple
from gridwork.targets.llvm.records import as_word
from gridwork.targets.llvm.text import TRUE, Operand, word

_MOST_GUARDS = 64  # Of `gw.comptime`, in a launcher's own code.


def _read_size(code: Writer, found: Operand, example: Any) -> list[Operand]:
    items, parts = (code.expect_tuple(found, example), example) if isinstance(example, tuple) else ([found], [example])
    for item, part in zip(items, parts, strict=True):
        if not isinstance(part, int | np.integer):
            raise Unsupported
        code.expect_type(item, type(part))
    return [code.integer(item) for item in items]


def read_grid(code: Writer, found: Operand, example: Any, chosen: Triple) -> list[Operand]:
    if example is AUTO:
        code.expect_is(found, AUTO)
        return list(map(word, chosen))
    grid = _read_size(code, found, example)
    for extent, limit in zip(grid, MAX_GRID, strict=False):
        code.expect_between(extent, 1, limit)
    if len(grid) > 1:
        code.expect(product(code, grid), "ule", MAX_BLOCKS)
    return [*grid, word(1), word(1)][:3]


def expect_block(code: Writer, found: Operand, example: Any, chosen: Triple) -> None:
    if example is AUTO:
        code.expect_is(found, AUTO)
        return
    for extent, expected in zip(_read_size(code, found, example), chosen, strict=False):
        code.expect(extent, "eq", expected)


def product(code: Writer, numbers: Any) -> Operand:
    return functools.reduce(functools.partial(code.binary, "mul"), numbers)


def are_admitted(code: Writer, limits: Limits, inputs: Inputs) -> Operand:
    """`Limits.admit`."""
    tests = [code.test(inputs.grid_dim[0], "ule", SMALL_GRID)]
    tests.append(code.test(code.binary("mul", inputs.grid_dim[0], inputs.block_dim[0]), "ule", SMALL))
    tests += [code.test(extent, "ule", most) for extent, most in zip(inputs.block_dim, limits.block, strict=True)]
    for place in limits.small:
        number = inputs.parameter[place]
        if number.type != "i64":
            raise Unsupported
        tests.append(code.test(code.binary("add", number, word(SMALL)), "ule", 2 * SMALL))
    return functools.reduce(functools.partial(code.binary, "and"), tests, TRUE)


def expect_plan(code: Writer, plan: LaunchPlan, inputs: Inputs) -> None:
    if plan.limits:
        code.jump_unless(are_admitted(code, plan.limits, inputs), DECLINE)
    for expression, expected in plan.guards:
        bits = to_bits(expected, expression.steps[-1][1])
        code.expect(as_word(code, evaluate(code, expression, inputs)), "eq", bits)
    if plan.cluster > 1:
        code.expect(code.binary("urem", inputs.grid_dim[0], word(plan.cluster)), "eq", 0)


def shared_size(code: Writer, plan: LaunchPlan, inputs: Inputs, most: int) -> Operand:
    if not plan.shared:
        return word(0)
    total = evaluate(code, plan.shared_bytes, inputs)
    code.expect(total, "ule", most)
    for allocation in plan.shared:
        size = word(allocation.itemsize)
        for expression in allocation.extents:
            extent = evaluate(code, expression, inputs)
            code.expect(extent, "ule", most)
            size = code.binary("mul", size, extent)
            code.expect(size, "ule", most)
        total = code.select(code.test(size, "ugt", total), size, total)
    return total


def expect_unchanged(code: Writer, guard: Guard | Evaluations) -> None:
    """Most often the very same object is still there. If not, Python compares them."""
    if isinstance(guard, Evaluations):
        parts = list(guard.guards.values())
        if not guard.is_complete or len(parts) > _MOST_GUARDS:
            code.expect_true(code.constant(Evaluations.holds), code.constant(guard))
            return
        for part in parts:
            expect_unchanged(code, part)
        return
    function = getattr(guard.read, "func", None)
    arguments: Any = getattr(guard.read, "args", ())
    namespace = getattr(function, "__self__", None)
    if type(namespace) is dict and function == namespace.get and type(arguments[0]) is str:
        name, default = arguments
        found = code.c_call("ptr", "PyDict_GetItem", code.constant(namespace), code.constant(sys.intern(name)))
        found = code.select(code.test(found, "eq", NULL), code.constant(default), found)
    elif function is getattr:
        found = code.attribute(code.constant(arguments[0]), arguments[1])
    else:
        found = NULL
    with code.only_if(code.test(found, "ne", code.constant(guard.expected))):
        code.expect_true(code.constant(Guard.holds), code.constant(guard))
