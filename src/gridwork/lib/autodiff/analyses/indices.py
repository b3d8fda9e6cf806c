"""Integers as sums of multiples of other values, and what an index reveals of the thread and the turn that use it."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from gridwork.core.dtypes import i64
from gridwork.core.target import MAX_BLOCKS
from gridwork.ir.nodes import Op, Value, identity
from gridwork.ir.ops import is_pure
from gridwork.passes.analyses.launch_slice import launch_can_compute

LANE, WARP = "lane", "warp"  # Together they tell a block's threads apart, as the three `thread_idx` do.
BLOCKS = frozenset(("block_idx", axis) for axis in range(3))
_COORDINATES: dict[str, set[Any]] = {
    "thread": {LANE, WARP, *BLOCKS},
    "warp": {WARP, *BLOCKS},
    "block": set(BLOCKS),
    "grid": set(),
}


class Sum(NamedTuple):
    terms: frozenset[tuple[int, int]]  # Each is a value's number, and its factor.
    offset: int


class Indices:
    def __init__(self, block: tuple[int, int, int] | None) -> None:
        self.block = block
        self._numbers: dict[Any, int] = {}
        self._atoms: dict[int, Value] = {}
        self._sums: dict[Value, Sum] = {}
        self._invariant: dict[Value, bool] = {}

    def number(self, value: Value) -> int:
        """Equal for values that are computed alike."""
        if value not in self._numbers:
            op, key = value.op, (identity(value),)
            if op is not None and is_pure(op):
                key = (op.name, value.type, repr(op.attrs), *map(self.number, op.operands))  # type: ignore[assignment]
            self._numbers[value] = self._numbers.setdefault(key, len(self._numbers))
            self._atoms.setdefault(self._numbers[value], value)
        return self._numbers[value]

    def is_invariant(self, value: Value) -> bool:
        """Whether it follows from the launch's arguments."""
        if value not in self._invariant:
            op = value.op
            self._invariant[value] = not op or (
                launch_can_compute(op.name) and all(map(self.is_invariant, op.operands))
            )
        return self._invariant[value]

    def sum(self, value: Value) -> Sum:
        if value not in self._sums:
            self._sums[value] = self._expand(value)
        return self._sums[value]

    def _expand(self, value: Value) -> Sum:
        if value.constant is not None:
            return Sum(frozenset(), value.constant)
        if (op := value.op) is not None and value.type is i64 and len(op.operands) == 2:
            a, b = op.operands
            if op.name in ("add", "sub"):
                return combine(self.sum(a), self.sum(b), 1 if op.name == "add" else -1)
            if op.name == "mul" and (a.constant is not None or b.constant is not None):
                a, b = (a, b) if a.constant is None else (b, a)
                return combine(Sum(frozenset(), 0), self.sum(a), b.constant)
            if op.name == "min" and b.constant == MAX_BLOCKS:
                return self.sum(a)
        return Sum(frozenset([(self.number(value), 1)]), 0)

    def limits(self, total: Sum) -> tuple[float, float]:
        """The least and the greatest that it can be."""
        low = high = float(total.offset)
        for number, factor in total.terms:
            ends = [factor * end for end in self._limits_of(self._atoms[number])]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _limits_of(self, atom: Value) -> tuple[float, float]:
        op = atom.op
        if op is None or atom.type is not i64:
            return -math.inf, math.inf
        if op.name in ("thread_idx", "thread_rank") and self.block:
            return 0, (self.block[op.attrs["axis"]] if op.attrs else math.prod(self.block)) - 1
        if op.name in ("thread_idx", "thread_rank", "block_idx"):
            return 0, math.inf
        if op.name == "mod" and (op.operands[1].constant or 0) > 0:
            return 0, op.operands[1].constant - 1
        if op.name == "for" and atom is op.body.params[0]:
            return self.limits(self.sum(op.operands[0]))[0], self.limits(self.sum(op.operands[1]))[1] - 1
        if op.name in ("min", "max"):
            lows, highs = zip(*(self.limits(self.sum(operand)) for operand in op.operands), strict=True)
            return (min(lows), min(highs)) if op.name == "min" else (max(lows), max(highs))
        return self.limits(self.sum(op.operands[0])) if op.name == "share_start" else (-math.inf, math.inf)

    def varying(self, value: Value) -> list[tuple[Value, int]]:
        """The terms that differ between threads or turns, with the least factor first."""
        terms = sorted(self.sum(value).terms, key=lambda term: (abs(term[1]), term[0]))
        return [(self._atoms[number], factor) for number, factor in terms if not self.is_invariant(self._atoms[number])]

    def signature(self, value: Value) -> Any:
        """Equal indices with one signature have equal varying parts. `3 * i + 2` has that of `3 * i`."""
        total = self.sum(value)
        return total.terms, total.offset // (math.gcd(*(factor for _, factor in self.varying(value))) or 1)

    def owner_signature(self, value: Value) -> Any:
        """Likewise, but loops that start and step alike count as one, since they give a thread the same numbers."""
        terms, offset = self.signature(value)
        if len(varying := self.varying(value)) != 1 or not (op := varying[0][0].op) or op.name != "for":
            return terms, offset
        counter, course = self.number(op.body.params[0]), tuple(map(self.number, op.operands[0:3:2]))
        return frozenset((course if number == counter else number, factor) for number, factor in terms), offset

    def _digits(self, value: Value) -> list[Value]:
        """Its varying terms, if each can be read off it, as digits can."""
        terms, reach = self.varying(value), 0.0
        for atom, factor in terms:
            if abs(factor) <= reach:
                return []
            low, high = self._limits_of(atom)
            reach += abs(factor) * (high - low)
        return [atom for atom, _ in terms]

    def revealed(self, values: Iterable[Value], loops: dict[Op, tuple[Op, ...]]) -> set[Any]:
        """The thread's coordinates, and the loops whose turn, these values tell. `loops` has those round each op."""
        atoms, found = [atom for value in values for atom in self._digits(value)], set[Any]()
        for atom in atoms:
            if (op := atom.op) is None:
                continue
            peers = [other.op for other in atoms if other.op is not None]
            if op.name in ("thread_idx", "block_idx"):
                found.add((op.name, op.attrs["axis"]))
            elif op.name == "thread_rank":
                found |= {LANE, WARP}
            elif op.name == "for" and atom is op.body.params[0]:
                found |= {op, *self._sharers(op, loops)}
            elif op.name == "floordiv" and any(self._are_alike(op, other, "mod") for other in peers):
                atoms += self._digits(op.operands[0]) if self.is_invariant(op.operands[1]) else []
            elif op.name == "share_index" and op in loops and all(map(self.is_invariant, op.operands[1:])):
                own = loops[op][-op.attrs["loops"] :]
                axes = {other.attrs["axis"] for other in peers if other.name == op.name and loops[other] == loops[op]}
                found |= {*own, *_shared_among(op)} if len(axes) == len(op.operands) // 2 else set()
        return found

    def _are_alike(self, a: Op, b: Op, name: str) -> bool:
        return b.name == name and list(map(self.number, a.operands)) == list(map(self.number, b.operands))

    def _sharers(self, loop: Op, loops: dict[Op, tuple[Op, ...]]) -> set[Any]:
        """The coordinates that a loop's counter tells, since it deals out a range."""
        start, _, step = loop.operands[:3]
        if start.op is not None and start.op.name == "share_start":
            return _shared_among(start.op) if all(map(self.is_invariant, start.op.operands[1:3])) else set()
        terms, stride = self.varying(start), self.sum(step)
        low, high = self.limits(Sum(frozenset((self.number(atom), factor) for atom, factor in terms), 0))
        if not stride.terms:
            return self.revealed([start], loops) if high - low < stride.offset else set()
        if len(stride.terms) != 1 or stride.offset or not terms:
            return set()
        # A grid-stride loop, written by hand.
        ((number, factor),), (last, size) = stride.terms, terms[-1]
        names = [(op.name, op.attrs.get("axis")) if op else None for op in (self._atoms[number].op, last.op)]
        is_whole_grid = size == factor and any(names == [("grid_dim", x), ("block_idx", x)] for x in range(3))
        return self.revealed([start], loops) if is_whole_grid else set()

    def tells_threads_apart(self, revealed: set[Any]) -> bool:
        """Within a block."""
        axes = [axis for axis in range(3) if not self.block or self.block[axis] > 1]
        return revealed >= {LANE, WARP} or all(("thread_idx", axis) in revealed for axis in axes)


def _shared_among(mark: Op) -> set[Any]:
    scope, unit = mark.attrs["scope"]
    return _COORDINATES[unit] - _COORDINATES[scope]


def combine(a: Sum, b: Sum, factor: int) -> Sum:
    """`a + factor * b`."""
    terms = dict(a.terms)
    for number, own in b.terms:
        terms[number] = terms.get(number, 0) + factor * own
    return Sum(frozenset(term for term in terms.items() if term[1]), a.offset + factor * b.offset)
