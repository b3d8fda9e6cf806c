"""The threads that do a scope's work on tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import every, known, maximum, minimum
from gridwork.core.target import WARP_SIZE
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar, type_of
from gridwork.ir.nodes import Op, Value, constant
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.nvidia.hopper.groups import warp_number
from gridwork.lang.threads.hooks import at_start
from gridwork.lang.threads.indices import thread_rank
from gridwork.lang.threads.launch_bounds import fixed_block_size
from gridwork.lang.threads.synchronisation import synchronise
from gridwork.lib.tiles.bodies import number_from, parts_of
from gridwork.lib.tiles.indices import Counter, Digit, Index, Place, Shape, replaced, unravel

LANES = tuple(Digit(1 << bit, 2) for bit in range(5))


def loop(count: Int, body: Callable[..., Any], initial: Sequence[Any] = (), start: Int = 0, step: int = 1) -> list[Any]:
    """A run-time loop. `body(counter, *carried)` gives the next carried numbers, which keep their types."""
    builder, dtypes = active().builder, [type_of(number).dtype for number in initial]
    values = [part for pair in zip(initial, dtypes, strict=True) for part in parts_of(*pair)]
    bounds = [value_of(start, i64), value_of(count, i64), constant(step, i64)]
    op = Op("for", [*bounds, *values], [value.type for value in values], regions=1, unroll=1)
    op.body.params = [Value(value.type, op) for value in (bounds[0], *values)]
    counter, params, results = scalar(op.body.params[0]), iter(op.body.params[1:]), iter(op.results)
    with builder.inside(op.body):
        following = body(counter, *(number_from(params, dtype) for dtype in dtypes)) or ()
        builder.jump("repeat", op, [part for pair in zip(following, dtypes, strict=True) for part in parts_of(*pair)])
    builder.append(op, active().location())
    return [number_from(results, dtype) for dtype in dtypes]


def counting(count: int, body: Callable[..., Any], initial: Sequence[Any] = ()) -> list[Any]:
    """`loop`, whose body is given an `Index`."""
    if count <= 1:
        return list((body(Index(), *initial) or ()) if count else initial)
    return loop(count, lambda number, *carried: body(Index.of(Counter(number, count)), *carried), initial)


def only_if(condition: Bool, action: Callable[[], Any]) -> None:
    def run() -> None:
        action()

    control.branch(known(condition), run, lambda: None)


class Team:
    """On a CPU, one warp does all of the work, since a block's warps would only take turns on one core."""

    def __init__(self, scope: Any) -> None:
        target, block = active().target, fixed_block_size()
        self.scope, self.is_warp, self.is_cpu = scope, scope._name == "warp", target.kind == "cpu"
        self.first = scope._start * WARP_SIZE if scope._is_part else 0
        self.count = -(-block // WARP_SIZE) if self.is_warp else 1  # In a block.
        threads = max(min(scope._stop * WARP_SIZE, block) - self.first, 1) if scope._is_part else block
        self._threads = WARP_SIZE if self.is_warp else threads
        self.size = math.gcd(block, WARP_SIZE) if self.is_warp else min(threads, WARP_SIZE if self.is_cpu else threads)
        has_registers = bool(target.capability) or (target.is_gpu and not target.loops_over_threads)
        self.has_warps = self.size % WARP_SIZE == 0 and (has_registers or self.is_cpu)  # Whole, and quick to shuffle.
        self.digits = digits_of(self.size) if self.has_warps and has_registers else ()
        self.capability = target.capability if self.digits else 0
        self.is_block = scope._name == "block" and not scope._is_part
        self.is_undivided = self.is_block or scope._is_crew  # Whether the block's other threads keep out of its way.
        self.pool = "block" if self.is_undivided else scope  # Teams that take turns have the same memory.

    # Where a thread is.

    def rank(self) -> Int:
        return thread_rank() & WARP_SIZE - 1 if self.is_warp or self.is_cpu else thread_rank() - self.first

    def warp_in_block(self) -> Int:
        return at_start(warp_number) if self.capability and fixed_block_size() % WARP_SIZE == 0 else thread_rank() >> 5

    def number(self, index: Index) -> Int:
        """An index's value in this thread."""
        total, terms = index.constant, index.ordered_terms()
        while terms:
            variable, factor = terms.pop(0)
            # Digits that follow each other in both the rank and the index are one.
            while isinstance(variable, Digit) and terms and isinstance(following := terms[0][0], Digit):
                if (following.unit, terms[0][1]) != (variable.unit * variable.extent, factor * variable.extent):
                    break
                variable = Digit(variable.unit, variable.extent * terms.pop(0)[0].extent)
            total = self._value(variable) * factor + total
        return known(total)

    def _value(self, variable: Any) -> Int:
        if isinstance(variable, Counter):
            return variable.number
        if isinstance(variable, Digit):
            if variable.unit < WARP_SIZE:
                return _remainder(_quotient(self.rank(), variable.unit), variable.extent)
            warp = self.warp_in_block() - self.first // WARP_SIZE
            return _remainder(_quotient(warp, variable.unit // WARP_SIZE), variable.extent)
        number, operand = self.number(variable.of), variable.operand
        if variable.kind == "clamp":
            return minimum(maximum(number - operand, 0), variable.extent - 1)
        if variable.kind == "flip":
            return operand - number
        return (_quotient if variable.kind == "quotient" else _remainder)(number, operand)

    def are_zero(self, digits: Sequence[Digit]) -> Bool:
        return every(self._value(digit) == 0 for digit in digits)

    # Doing things together.

    def as_member(self, action: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> Any:
        """`action()` in the scope's threads. A range of warps leaves the others out."""
        is_member = call(getattr, self.scope, "_is_member") if self.scope._is_part else True
        return control.branch(is_member, action, otherwise)

    def wait_for_scope(self) -> None:
        self.as_member(lambda: call(self.scope._wait))

    def sync(self) -> None:
        """Wait for the threads that work."""
        if self.is_cpu:
            synchronise("warp")
        else:
            self.wait_for_scope()

    def as_worker(self, action: Callable[[], Any]) -> None:
        if self.is_warp or self.size == self._threads:
            only_if(self.size == self._threads or self.rank() < self.size, action)
        else:
            only_if(thread_rank() >> 5 == self.first // WARP_SIZE, action)

    def each(self, count: int, visit: Callable[[Index], Any]) -> None:
        """Share `range(count)` out, in a run-time loop."""
        self.as_worker(lambda: self._share(count, visit))

    def _share(self, count: int, visit: Callable[[Index], Any]) -> None:
        rank, (turns, rest) = self.rank(), divmod(count, self.size)

        def turn(number: Index) -> None:
            index = number * self.size + Index.of(Counter(rank, self.size))
            only_if(not rest or self.number(index) < count, lambda: visit(index))

        counting(turns + bool(rest), turn)

    def each_place(self, shape: Shape, axis: int, visit: Callable[[Place], Any]) -> None:
        """Share a shape's elements out, with neighbouring threads along `axis`."""
        others = (*shape[:axis], *shape[axis + 1 :])

        def at(line: Place, index: Index) -> None:
            visit((*line[:axis], index, *line[axis:]))

        def along_lines() -> None:
            counting(math.prod(others), lambda line: self._share(shape[axis], lambda i: at(unravel(line, others), i)))

        def flat(index: Index) -> None:
            *line, last = unravel(index, (*others, shape[axis]))
            at(tuple(line), last)

        if self.is_cpu and 2 * shape[axis] > self.size:
            self.as_worker(along_lines)
        else:
            self.each(math.prod(shape), flat)

    def each_run(self, shape: Shape, axis: int, width: int, visit: Callable[[Place], Any]) -> None:
        """As `each_place`, for the starts of runs of `width` elements."""
        runs = replaced(shape, axis, shape[axis] // width)
        self.each_place(runs, axis, lambda place: visit(replaced(place, axis, place[axis] * width)))


def digits_of(threads: int) -> tuple[Digit, ...]:
    """Those of a rank in whole warps."""
    digits, warps, unit = list(LANES), threads // WARP_SIZE, WARP_SIZE
    while warps > 1:
        factor = next(factor for factor in range(2, warps + 1) if warps % factor == 0)
        digits.append(Digit(unit, factor))
        warps, unit = warps // factor, unit * factor
    return tuple(digits)


def _quotient(number: Int, divisor: int) -> Int:
    return number >> divisor.bit_length() - 1 if divisor.bit_count() == 1 else number // divisor


def _remainder(number: Int, divisor: int) -> Int:
    return number & divisor - 1 if divisor.bit_count() == 1 else number % divisor
