"""What must hold for a specialisation to serve a launch: its sizes, its limits and its guards."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from gridwork.core.arithmetic import to_bits
from gridwork.core.expression import Expression
from gridwork.core.target import AUTO, MAX_BLOCKS, MAX_GRID
from gridwork.frontend.evaluations import Evaluations
from gridwork.frontend.guards import Guard
from gridwork.jit.launch import dimensions
from gridwork.jit.launch.example import Example, Unsupported
from gridwork.jit.launch.native.expressions import Inputs, evaluate
from gridwork.jit.launch.native.writer import DECLINE, NULL, Writer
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


def all_hold(code: Writer, tests: Iterable[Expression], inputs: Inputs) -> Operand:
    answers = (evaluate(code, test, inputs) for test in tests)
    return functools.reduce(functools.partial(code.binary, "and"), answers, TRUE)


def expect_plan(code: Writer, example: Example, inputs: Inputs) -> None:
    plan, requires = example.variant._plan, dimensions.requirements(example.launch[0], example.queue.device)
    tests = [*(plan.limits.tests() if plan.limits else ()), *(test for test, _ in requires)]
    code.jump_unless(all_hold(code, tests, inputs), DECLINE)
    for expression, expected in plan.guards:
        bits = to_bits(expected, expression.steps[-1][1])
        code.expect(as_word(code, evaluate(code, expression, inputs)), "eq", bits)
    for limits in example.missed:
        code.expect(all_hold(code, limits.tests(), inputs), "eq", 0)
    for guard in example.variant._guards:
        expect_unchanged(code, guard)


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
