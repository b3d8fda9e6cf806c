"""How each value differs from lane to lane of a warp, and where lanes can part ways.

What is the same in all lanes stays scalar. An index is kept as a scalar plus constant offsets, so that an access
becomes a vector load or a broadcast, and not a gather.
"""

from __future__ import annotations

import copy
import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

from gridwork.core.arithmetic import can_compute, compute
from gridwork.core.dtypes import bool_, i64
from gridwork.core.target import MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.ir.nodes import Function, Op, Region, Value
from gridwork.ir.ops import carried_values, initial_values, is_pure, passed_on
from gridwork.passes.analyses.lane_axis import LONGEST_STEP
from gridwork.passes.analyses.uniformity import THREAD, own_level

Pattern = tuple[int, ...]
FLAT: Pattern = (0,) * WARP_SIZE
IOTA: Pattern = tuple(range(WARP_SIZE))
LARGEST_BLOCK = (MAX_THREADS_PER_BLOCK, 1, 1)  # What code for any block has room for.
SHORT_STEPS = tuple(range(2, LONGEST_STEP + 1))
_MOST_SCALED = 3


class Spread(NamedTuple):
    """How a value varies over the lanes.

    Lane l holds `base + offsets[l] + sum(factor[k] * scaled[k][l])`, where the base and factors are scalars.
    """

    offsets: Pattern | None  # None if there is no such rule.
    scaled: tuple[Pattern, ...] = ()
    zeros: int = 0  # How many low bits of the base are zero.
    fixed: tuple[Any, ...] | None = None  # Every lane's value, if known.

    @property
    def is_uniform(self) -> bool:
        return self.offsets == FLAT and not self.scaled

    @property
    def is_varying(self) -> bool:
        return self.offsets is None


UNIFORM, VARYING = Spread(FLAT), Spread(None)


def _trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1 if number else 64


def _fixed(values: tuple[Any, ...], type: Any) -> Spread:
    if type is i64:
        return Spread(tuple(i64.wrap(value - values[0]) for value in values), (), _trailing_zeros(values[0]), values)
    return Spread(FLAT if len(set(values)) == 1 else None, fixed=values)


@functools.lru_cache(maxsize=1024)
def _constant(number: Any, type: Any) -> Spread:
    return _fixed((number,) * WARP_SIZE, type) if getattr(type, "kind", "f") != "f" else UNIFORM


def _unify(a: Spread, b: Spread) -> Spread:
    if a == b:
        return a
    if a.is_varying or (a.offsets, a.scaled) != (b.offsets, b.scaled):
        return VARYING
    return Spread(a.offsets, a.scaled, min(a.zeros, b.zeros))


def thread_coordinate(rank: int, block: tuple[int, int, int], axis: int | None) -> int:
    """`thread_idx` along an axis, or the rank itself. Ranks past the block's end go on counting."""
    if axis is None:
        return rank
    if block[axis] == 1:
        return 0
    quotient = rank // math.prod(block[:axis])
    return quotient % block[axis] if math.prod(block[axis + 1 :]) > 1 else quotient


@functools.lru_cache(maxsize=256)
def _thread_index(block: tuple[int, int, int], axis: int | None) -> Spread:
    firsts = range(0, math.prod(block), WARP_SIZE)
    warps = [_fixed(tuple(thread_coordinate(first + lane, block, axis) for lane in IOTA), i64) for first in firsts]
    return functools.reduce(_unify, warps)


def outside_values(loop: Op) -> list[Value]:
    """What a loop's body uses but does not make."""
    ops = [loop, *loop.body.walk()]
    inside = {value for op in ops for value in (*op.results, *(param for part in op.regions for param in part.params))}
    used = (value for op in ops for value in op.operands if value.constant is None and value not in inside)
    return list(dict.fromkeys(used))


class LaneAnalysis:
    def __init__(self, function: Function) -> None:
        self.block = function.block
        self.spreads: dict[Value, Spread] = dict.fromkeys(function.body.params, UNIFORM)
        self.divergent: set[Op] = set()  # Lanes may take these differently, or reach their end at different times.
        self.shrinking: set[Op] = set()  # Fewer lanes may come out of these than went in.
        self._leaves: dict[Op, list[Op]] = defaultdict(list)
        self._left_from_loop: set[Op] = set()
        self._find_leaves(function.body, [])
        self.is_single_thread = False  # Whether all the lanes are one thread's. See `single_thread_simd.py`.
        self._solve(function.body)

    def _solve(self, region: Region) -> None:
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(region, [])

    def inside(self, loop: Op) -> LaneAnalysis:
        """The same analysis for the body of a loop over lanes."""
        inner = copy.copy(self)
        inner.is_single_thread, inner.divergent, inner.shrinking = True, set(), set()
        inner.spreads = {
            value: self.of(value) if self.of(value).is_uniform else UNIFORM for value in outside_values(loop)
        }
        inner.spreads[loop.body.params[0]] = _fixed(IOTA, i64)
        inner._solve(loop.body)
        return inner

    def of(self, value: Value) -> Spread:
        return self.spreads[value] if value.constant is None else _constant(value.constant, value.type)

    def note(self, value: Value) -> None:
        """Analyse the result of a pure operation that has been made since."""
        if value.constant is None and value not in self.spreads and value.op:
            self.spreads[value] = self._result(value.op)

    def _find_leaves(self, region: Region, enclosing: list[Op]) -> None:
        for op in region.ops:
            if op.name == "leave":
                self._leaves[op.target].append(op)
                if any(inner.name in ("for", "loop") for inner in enclosing[enclosing.index(op.target) :]):
                    self._left_from_loop.add(op.target)
            for inner in op.regions:
                self._find_leaves(inner, [*enclosing, op])

    def is_blended(self, block: Op, index: int) -> bool:
        """Whether a result of a block is put together from lanes that arrive with different values."""
        if block not in self.divergent:
            return False
        return block in self._left_from_loop or len({leave.operands[index] for leave in self._leaves[block]}) > 1

    def _widen(self, value: Value, spread: Spread, is_read_earlier: bool = False) -> None:
        old = self.spreads.get(value)
        self.spreads[value] = spread if old is None else _unify(old, spread)
        self._changed |= is_read_earlier and self.spreads[value] != old

    def _mark_divergent(self, op: Op) -> None:
        self._changed |= op not in self.divergent and op.name == "block"
        self.divergent.add(op)

    def _visit(self, region: Region, enclosing: list[Op]) -> None:
        for op in region.ops:
            if op.name == "leave" or (op.name == "exit" and not self.is_single_thread):
                self._visit_jump(op, enclosing)
            elif "lanes" in op.attrs:
                if any(inner.name == "exit" for inner in op.body.walk()):
                    self.shrinking.update([*enclosing, op])
            elif op.name == "repeat":
                for value, carried in zip(op.operands, carried_values(op.target), strict=True):
                    self._widen(carried, self.of(value), is_read_earlier=True)
            elif op.regions:
                self._visit_nested(op, enclosing)
            elif op.results:
                self.spreads[op.result] = self._result(op)

    def _visit_jump(self, op: Op, enclosing: list[Op]) -> None:
        splits = False
        for outer in reversed(enclosing):
            if outer is op.target:
                break
            splits = splits or outer in self.divergent
            if splits:
                self.shrinking.add(outer)
        if op.name == "leave":
            if splits:
                self._mark_divergent(op.target)
            for index, (value, result) in enumerate(zip(op.operands, op.target.results, strict=True)):
                self._widen(result, VARYING if self.is_blended(op.target, index) else self.of(value))

    def _visit_nested(self, op: Op, enclosing: list[Op]) -> None:
        deciders = [self.of(value) for value in op.operands[: {"if": 1, "for": 3}.get(op.name, 0)]]
        if not all(spread.is_uniform for spread in deciders) and "shortcut" not in op.attrs:
            self._mark_divergent(op)
        if op.name == "for":
            start, _, step = deciders
            is_regular = step.is_uniform and not start.is_varying
            counter = Spread(start.offsets, start.scaled, min(start.zeros, step.zeros)) if is_regular else VARYING
            self._widen(op.body.params[0], counter)
        if op.name in ("for", "loop"):
            for value, carried in zip(initial_values(op), carried_values(op), strict=True):
                self._widen(carried, self.of(value))
        for region in op.regions:
            self._visit(region, [*enclosing, op])
        if op.name == "for":
            for result, carried in zip(op.results, carried_values(op), strict=True):
                self._widen(result, VARYING if op in self.divergent else self.of(carried))

    def _result(self, op: Op) -> Spread:
        if op.name in ("thread_idx", "thread_rank"):
            if self.is_single_thread:
                return UNIFORM
            if self.block is None and op.name == "thread_idx":
                return VARYING
            return _thread_index(self.block or LARGEST_BLOCK, op.attrs.get("axis"))
        spreads = [self.of(value) for value in op.operands]
        if op.name in ("ballot", "faulted") or (op.name == "shuffle" and spreads[0].is_uniform):
            return UNIFORM
        if op.name == "shuffle" or own_level(op) == THREAD:
            return VARYING
        type = op.result.type
        if is_pure(op) and can_compute(op.name) and all(spread.fixed for spread in spreads) and not type.is_float:
            columns = zip(*(spread.fixed or () for spread in spreads), strict=True)
            return _fixed(tuple(compute(op.name, type, *column) for column in columns), type)
        if type is i64 and is_pure(op) and not any(spread.is_varying for spread in spreads):
            if (found := _affine(op.name, spreads)) and len(found.scaled) <= _MOST_SCALED:
                return found
        return UNIFORM if all(spread.is_uniform for spread in spreads) else VARYING


def likely_step(lanes: LaneAnalysis, index: Value, depth: int = 7) -> int:
    """From each lane's element to the next one's, in most warps. 0 if there is no telling."""
    spread, op = lanes.spreads.get(index), index.op
    if spread is None or not spread.is_varying:
        return int(spread is not None and spread.offsets == IOTA and not spread.scaled)
    if op is None or not depth or not index.type.is_integer:
        return 0
    if op.name == "mul" and op.operands[1].constant in SHORT_STEPS:
        return op.operands[1].constant * (likely_step(lanes, op.operands[0], depth - 1) == 1)
    if op.name in ("for", "loop"):
        sources = [source for receiver, source in passed_on(op) if receiver is index]
        sources += op.operands[:1] if op.name == "for" and index is op.body.params[0] else []
    else:
        sources = op.operands if op.name in ("add", "sub", "min", "max", "select", "mod", "and", "cast") else []
    return next(filter(None, (likely_step(lanes, x, depth - 1) for x in sources if x.type is not bool_)), 0)


def constant_of(spread: Spread) -> int | None:
    return spread.fixed[0] if spread.fixed and spread.is_uniform else None


def _map(function: Any, *patterns: Any) -> Pattern:
    if all(pattern == FLAT for pattern in patterns):
        return FLAT
    return tuple(i64.wrap(function(*column)) for column in zip(*patterns, strict=True))


def _affine(name: str, spreads: list[Spread]) -> Spread | None:
    """The spread of an operation whose base is that operation on its operands' bases."""
    if name == "select":
        return _unify(spreads[1], spreads[2]) if spreads[0].is_uniform else None
    if name not in ("add", "sub", "mul", "shl", "shr", "and"):
        return None
    a, b = spreads
    if name in ("add", "sub"):
        sign = 1 if name == "add" else -1
        scaled = a.scaled + tuple(_map(lambda x: sign * x, pattern) for pattern in b.scaled)
        return Spread(_map(lambda x, y: x + sign * y, a.offsets, b.offsets), scaled, min(a.zeros, b.zeros))
    if name in ("mul", "and") and a.is_uniform and (not b.is_uniform or a.fixed):
        a, b = b, a
    number = constant_of(b)
    if name == "mul" and b.is_uniform and number is None:
        scaled = a.scaled + ((a.offsets,) if a.offsets and a.offsets != FLAT else ())
        return Spread(FLAT, scaled, min(a.zeros + b.zeros, 64))
    if number is None or (name in ("shl", "shr") and not 0 <= number < 64):
        return None
    if name in ("mul", "shl"):
        factor = number if name == "mul" else 1 << number
        offsets, *patterns = (_map(lambda x: x * factor, pattern) for pattern in (a.offsets, *a.scaled))
        return Spread(offsets, tuple(patterns), min(a.zeros + _trailing_zeros(factor), 64))
    # Where the offsets lie within the base's zero bits, a mask or a shift can be applied to each alone.
    if a.scaled or not all(0 <= offset < 1 << a.zeros for offset in a.offsets or ()):
        return None
    if name == "shr":
        return Spread(_map(lambda x: x >> number, a.offsets), (), max(a.zeros - number, 0))
    offsets = _map(lambda x: x & number, a.offsets)
    if 0 <= number < 1 << a.zeros:
        return _fixed(offsets, i64)
    return Spread(offsets, (), max(a.zeros, _trailing_zeros(number)))
