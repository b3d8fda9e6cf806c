"""What the passes may take for granted about a launch's arguments. Each fact that they use becomes a guard."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gridwork.core.expression import Assumption, Expression, apply, leaf
from gridwork.core.target import Target
from gridwork.ir.nodes import Function, Op, Value
from gridwork.passes.analyses.launch_slice import LaunchSlicer

WIDEST = 16  # Bytes in one access, and so the most alignment that matters.
_MOST_GUARDS = 48  # Every launch tests them all.
_LIBRARY = str(Path(__file__).parents[2] / "_")[:-1]
_BACKWARD = str(Path(_LIBRARY, "lib", "autodiff", "kernels.py"))  # It only wraps the code that it is derived from.
_SCHEDULED = ("mma", "wgmma", "cp_async", "tma_load", "tma_store", "pin", "asm", "scratch", "grid_dependency_sync")


def is_hand_scheduled(function: Function) -> bool:
    """Whether the kernel has chosen its own accesses and their order, as the library's do, and those made of tiles."""
    ops = list(function.body.walk())
    if function.tile_notes or any(op.name in _SCHEDULED or "lanes" in op.attrs for op in ops):
        return True
    files = (op.location.chain()[0].file for op in ops if op.location)
    return next((file for file in files if file != _BACKWARD), _LIBRARY).startswith(_LIBRARY)


class LaunchFacts:
    """`launch` has the numbers, grid and block of the launch that is being compiled for."""

    def __init__(self, function: Function, target: Target, guards: dict[Expression, Any], launch: Any) -> None:
        self.function, self.target, self.guards, self.launch = function, target, guards, launch
        self.is_hand_scheduled = is_hand_scheduled(function)
        # A package must serve any launch, and the interpreter runs no optimised code.
        self.are_usable = not (self.is_hand_scheduled or target.hides_source or target.interpreted)

    def example(self, number: Expression) -> int | None:
        """What it is in this launch. Only `holds` makes that a fact."""
        try:
            return number.evaluate(*self.launch)
        except (KeyError, TypeError):  # There is no example to go by.
            return None

    def expression(self, value: Value) -> Expression | None:
        """How the host would work a value out, before it has chosen the grid."""
        found = LaunchSlicer(self.function).expression(value) if self.are_usable else None
        return None if found is None or found.leaves("grid_dim") else found

    def holds(self, test: Expression) -> bool:
        """A launch that would answer otherwise is compiled again, so that each gets the code that suits it."""
        test = Assumption(test.steps)
        if not self.are_usable or (test not in self.guards and len(self.guards) >= _MOST_GUARDS):
            return False
        if test not in self.guards:
            found = self.example(test)
            self.guards[test] = found is None or bool(found)
        return self.guards[test]

    def forget(self, test: Expression) -> None:
        self.guards.pop(Assumption(test.steps), None)

    def is_argument(self, pointer: Value) -> bool:
        return self.are_usable and pointer.op is None and pointer in self.function.tensors

    def _address(self, pointer: Value) -> Expression:
        return leaf("parameter", self.function.body.params.index(pointer))

    def is_aligned(self, pointer: Value, size: int) -> Expression:
        return apply("eq", apply("and", self._address(pointer), size - 1), 0)

    def _reach(self, pointer: Value) -> tuple[Expression, Expression]:
        """The bytes from an argument's address to its lowest element, and to the end of its highest."""
        note, low, high = self.function.tensors[pointer], leaf("constant", 0), leaf("constant", 1)
        for extent, stride in zip(note.shape, note.strides, strict=True):
            step = apply("mul", apply("sub", extent, 1), stride)
            low, high = apply("add", low, apply("min", step, 0)), apply("add", high, apply("max", step, 0))
        return apply("mul", low, note.dtype.itemsize), apply("mul", high, note.dtype.itemsize)

    def spans_at_most(self, pointer: Value, size: int) -> Expression:
        low, high = self._reach(pointer)
        return apply("le", apply("sub", high, low), size)

    def lie_apart(self, pointers: Iterable[Value], others: Iterable[Value]) -> Expression:
        ours, theirs = (
            [[apply("add", self._address(pointer), end) for end in self._reach(pointer)] for pointer in side]
            for side in (pointers, others)
        )
        return all_of(apply("or", apply("le", b, c), apply("le", d, a)) for a, b in ours for c, d in theirs)


def all_of(tests: Iterable[Expression]) -> Expression:
    return functools.reduce(functools.partial(apply, "and"), tests)


def in_order(values: Iterable[Value]) -> list[Value]:
    """Without repeats, and in an order that is the same in each process."""
    return sorted(set(values), key=lambda value: value.serial)


def is_access(op: Op) -> bool:
    return op.name in ("load", "store", "atomic", "red")
