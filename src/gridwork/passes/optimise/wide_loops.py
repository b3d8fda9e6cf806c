"""Deals a loop's steps out afresh within a warp, so that a lane takes eight neighbouring 16-bit elements at once.

In `for i in gw.block.range(n)` a lane has every `size`-th, and so moves two bytes at a time. Another lane may take a
step only if nothing shows it but the rounding of a sum over the warp.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from gridwork.core.dtypes import i64
from gridwork.core.expression import apply, leaf
from gridwork.core.target import WARP_SIZE
from gridwork.ir.builder import Builder, clone
from gridwork.ir.nodes import Function, Op, Value, constant, used_by
from gridwork.ir.ops import carried_values, initial_values, is_pure
from gridwork.passes.analyses.addresses import Indices, tests_of_multiple
from gridwork.passes.analyses.launch_facts import WIDEST, LaunchFacts, all_of, in_order, is_access
from gridwork.passes.analyses.ranges import Linear
from gridwork.passes.analyses.uniformity import WARP, Uniformity
from gridwork.passes.optimise.read_only import mark_if_read_only

_RUN = WIDEST // 2
_LARGEST_LOOP = 120  # Operations. With more, the accesses are a small part of its time.
_LARGEST_BOUND = 2**40


def widen_loops(function: Function, facts: LaunchFacts) -> bool:
    ops = list(function.body.walk())
    if not any(op.name in ("load", "store") and _size(op) == 2 for op in ops):
        return False
    finder = _Finder(function, facts, ops)
    if any(finder.uniformity.of_control(op) > WARP for op in ops if op.name == "exit"):
        return False
    loops = {op for op in ops if op.name == "for" and finder.is_any_lanes(op) and finder.suits_memory(op)}
    for region in [function.body, *(inner for op in ops for inner in op.regions)]:
        own, region.ops = region.ops, []
        for op in own:
            if op in loops:
                _widen(op, Builder(region))
            region.ops.append(op)
    return bool(loops)


def _size(access: Op) -> int:
    return (access.result if access.name == "load" else access.operands[3]).type.itemsize


def _is_moderate(value: Value) -> bool:
    bounds = value.bounds if value.constant is None else [value.constant]
    return bounds is not None and min(bounds) >= 0 and max(bounds) < _LARGEST_BOUND


def _is_lane_xor(value: Value, distance: int) -> bool:
    op = value.op
    return bool(op and op.name == "xor" and op.operands[1].constant == distance and _is_lane(op.operands[0]))


def _is_lane(value: Value) -> bool:
    op = value.op
    return bool(op and op.name == "and" and op.operands[1].constant == WARP_SIZE - 1 and _is_rank(op.operands[0]))


def _is_rank(value: Value) -> bool:
    return bool(value.op and value.op.name in ("thread_rank", "thread_idx") and not value.op.attrs.get("axis"))


class _Finder:
    def __init__(self, function: Function, facts: LaunchFacts, ops: list[Op]) -> None:
        self.function, self.facts, self.ops = function, facts, ops
        self.uniformity, self.indices = Uniformity(function), Indices()
        self.users: dict[Value, list[Op]] = defaultdict(list)
        for op in ops:
            for value in op.operands:
                self.users[value].append(op)

    def is_any_lanes(self, loop: Op) -> bool:
        """Whether the lanes start side by side, and a step would do the same in any of them."""
        body, (start, stop, step), level = loop.body.ops, loop.operands[:3], self.uniformity.of_value
        if len(body) > _LARGEST_LOOP or "unroll" in loop.attrs or body[-1].name != "repeat":
            return False
        if not all(is_pure(op) or op.name in ("load", "store", "require") for op in body[:-1]):
            return False
        if any(op.name in ("thread_idx", "thread_rank") for op in body) or self.uniformity.of_control(loop) > WARP:
            return False
        if not all(map(_is_moderate, (start, stop, step))):
            return False
        outer = [value for value in used_by(body) if value not in loop.body.params]
        varying = [(term, times) for term, times in self.indices.sum_of(start).terms.items() if level(term) > WARP]
        if len(varying) != 1 or any(level(value) > WARP for value in (stop, step, *outer)):
            return False
        is_side_by_side = varying[0][1] == 1 and (_is_rank(varying[0][0]) or _is_lane(varying[0][0]))
        return is_side_by_side and all(self.is_pooled(loop, at) for at in range(len(loop.results)))

    def is_pooled(self, loop: Op, at: int) -> bool:
        """Whether a carried value is only a sum or an extreme, which the warp then takes of all its lanes'."""
        value, kind = loop.results[at], self.kind_of(carried_values(loop)[at], loop.body.ops[-1].operands[at])
        if kind != "add" and ((start := initial_values(loop)[at].constant) is None or start != start):
            return False
        for distance in (1, 2, 4, 8, 16):
            if len(users := self.users[value]) != 2 or [op.name for op in users] != ["shuffle", kind]:
                return False
            (shuffle, combine), others = users, self.users[users[0].result]
            if (
                "is_whole" not in shuffle.attrs
                or not _is_lane_xor(shuffle.operands[1], distance)
                or others != [combine]
            ):
                return False
            value = combine.result
        return True

    def kind_of(self, carried: Value, following: Value) -> str | None:
        """The operation by which a step takes a number into `carried`, if it does nothing else with either."""
        op, users = following.op, self.users[carried]
        if op is None or len(self.users[following]) != 1:
            return None
        if users == [op] and op.name in ("add", "maximum", "minimum"):
            return op.name
        if users == [op] and op.name == "fused_multiply_add" and op.operands[2] is carried:
            return "add"
        test = op.operands[0].op if op.name == "select" and op.operands[2] is carried else None
        if test is None or test.name != "lt" or users != [test, op] or self.users[test.result] != [op]:
            return None
        return {(carried, op.operands[1]): "maximum", (op.operands[1], carried): "minimum"}.get((*test.operands,))  # type: ignore[arg-type]

    def suits_memory(self, loop: Op) -> bool:
        """Whether its narrow accesses are aligned, and no thread could see which lane made an access."""
        facts, counter, accesses = self.facts, loop.body.params[0], list(filter(is_access, loop.body.ops))
        along = [op for op in accesses if self.indices.sum_of(op.operands[2]).terms.get(counter) == 1]
        stores, narrow = [op for op in accesses if op.name == "store"], [op for op in along if _size(op) == 2]
        if not narrow or not all(facts.is_argument(op.operands[1]) for op in accesses):
            return False
        tests, inside = [], {result for op in loop.body.ops for result in op.results}
        for op in (*narrow, *stores):
            rest = self.indices.sum_of(op.operands[2]).plus(Linear({counter: 1}), -1)
            found = tests_of_multiple(rest, _RUN, facts)
            if (
                op not in along
                or found is None
                or rest.offset % _RUN
                or not all(self.is_fixed(x, inside, counter) for x in rest.terms)
            ):
                return False
            tests += [*found, facts.is_aligned(op.operands[1], WIDEST)]
        for store in stores:
            others = in_order(op.operands[1] for op in self.ops if is_access(op) and op is not store)
            if self.users[store.operands[1]] != [store]:
                return False
            if others := [pointer for pointer in others if facts.is_argument(pointer)]:
                tests.append(facts.lie_apart([store.operands[1]], others))
        if not facts.holds(all_of([apply("eq", apply("and", leaf("block_dim", 0), WARP_SIZE - 1), 0), *tests])):
            return False
        mark_if_read_only(self.function, facts, loads := [op for op in accesses if op.name == "load"])
        return all("read_only" in op.attrs for op in loads)

    def is_fixed(self, value: Value, inside: set[Value], counter: Value) -> bool:
        if value not in inside or value.op is None:
            return value is not counter
        return is_pure(value.op) and all(self.is_fixed(operand, inside, counter) for operand in value.op.operands)


def _widen(loop: Op, builder: Builder) -> None:
    """Append a loop over the warp's whole groups of eight steps, and leave `loop` with the rest."""

    def pure(name: str, a: Value, b: Value | int) -> Value:
        return builder.pure(name, a, constant(b, i64) if isinstance(b, int) else b)

    (start, stop, step), lane = loop.operands[:3], pure("and", builder.pure("thread_rank", type=i64), WARP_SIZE - 1)
    base, stride = pure("sub", start, lane), pure("mul", step, _RUN)
    is_aligned = pure("eq", pure("and", pure("or", base, step), _RUN - 1), 0)
    # Four lanes share what was one step of the warp.
    offset = pure("add", pure("mul", pure("shr", lane, 2), pure("shr", step, 3)), pure("and", lane, 3))
    first = pure("mul", pure("add", pure("shr", base, 3), offset), _RUN)
    last_offset = pure("add", pure("mul", step, _RUN - 1), WARP_SIZE - _RUN)
    end = pure("sub", pure("add", stop, pure("mul", offset, _RUN)), pure("add", last_offset, _RUN - 1))
    end = pure("min", builder.pure("select", is_aligned, end, constant(0, i64)), pure("sub", stop, _RUN - 1))

    initial = [*initial_values(loop), start]
    wide = Op("for", [first, end, stride, *initial], [value.type for value in initial], regions=1, unroll=1)
    counter, *carried, own = wide.body.params = [Value(value.type, wide) for value in (first, *initial)]
    with builder.inside(wide.body):
        for position in range(_RUN):
            mapping: dict[Any, Any] = dict(
                zip(loop.body.params, [pure("add", counter, position), *carried], strict=True)
            )
            builder.region.ops += [clone(op, mapping) for op in loop.body.ops[:-1]]
            carried = [mapping[value] for value in loop.body.ops[-1].operands]
        builder.jump("repeat", wide, [*carried, pure("add", own, stride)])
    builder.append(wide, loop.location)
    loop.operands = [pure("max", wide.results[-1], start), stop, step, *wide.results[:-1]]
    loop.attrs["unroll"] = 1
