"""Runs a loop one lane at a time, where that beats running it as a vector.

A loop over each lane's own stretch of memory, such as a row of a sparse matrix, would be all gathers, and would go
on until its longest lane ended. A search, such as a ray's through a tree, runs as a vector until few lanes are left.
"""

from __future__ import annotations

from collections.abc import Callable

from gridwork.core.dtypes import DType, bool_, i64
from gridwork.ir.builder import clone
from gridwork.ir.nodes import GLOBAL, LOCAL, Op, Value
from gridwork.ir.ops import is_pure
from gridwork.ir.ops.declaration import TRAITS
from gridwork.targets.cpu.lanes import UNIFORM, VARYING, LaneAnalysis, Spread, likely_step, outside_values
from gridwork.targets.cpu.warp import Warp, element_type, vector_of
from gridwork.targets.llvm.text import Operand, word

_INSTRUCTIONS_PER_GATHER = 4  # About what one lane's share of a gather costs beyond a scalar load.
_CYCLES_PER_GATHER, _CYCLES_FOR_BRANCHES = 30, 15
_SCALAR_OPERATIONS = ("load", "store", "atomic", "require", "if", "block", "for", "leave", "repeat", "unreachable")


def is_better_serial(loop: Op, lanes: LaneAnalysis) -> bool:
    if not any(lanes.of(bound).is_varying for bound in loop.operands[:3]):
        return False
    ops = list(loop.body.walk())
    inner = {loop, *ops}
    for op in ops:
        if "lanes" in op.attrs or not _can_be_scalar(op):
            return False
        if (op.target and op.target not in inner) or any(value.type is LOCAL for value in op.operands):
            return False
    if not all(isinstance(result.type, DType) for result in loop.results):
        return False
    indices = (op.operands[2] for op in ops if op.name in ("load", "store"))
    gathers = sum(lanes.of(index).is_varying and not likely_step(lanes, index) for index in indices)
    gathers += 2 * sum(op.name == "atomic" for op in ops)  # Each is a loop over lanes anyway.
    return gathers * _INSTRUCTIONS_PER_GATHER > sum(TRAITS[op.name].cost for op in ops if is_pure(op))


def most_lanes_for_serial(loop: Op, lanes: LaneAnalysis) -> int:
    """With this many lanes or fewer, a `while` loop is quicker one lane at a time. 0 if it never is, or cannot be."""
    ops = list(loop.body.walk())
    ends = {op for test in ops if _ends_if_faulted(test) for op in test.body.ops}
    targets = {op.target for op in ops if op.name == "leave"}.difference(ops)
    if len(targets) != 1 or not targets <= lanes.divergent or "lanes" in {name for op in ops for name in op.attrs}:
        return 0
    if not all(op in ends or op.name in ("faulted", "loop") or _can_be_scalar(op) for op in ops):
        return 0
    if not all(isinstance(result.type, DType) and lanes.of(result).is_varying for result in targets.pop().results):
        return 0
    gathers = sum(op.name in ("load", "store") and lanes.of(op.operands[2]).is_varying for op in ops)
    cost = sum(TRAITS[op.name].cost for op in ops if is_pure(op))
    as_vector, as_scalar = cost + _CYCLES_PER_GATHER * gathers, cost // 3 + gathers + _CYCLES_FOR_BRANCHES
    return as_vector // as_scalar if gathers > 1 else 0


def _ends_if_faulted(op: Op) -> bool:
    test = op.operands[0].op if op.name == "if" else None
    return test is not None and test.name == "faulted" and [inner.name for inner in op.body.ops] == ["exit"]


def _can_be_scalar(op: Op) -> bool:
    return (is_pure(op) or op.name in _SCALAR_OPERATIONS) and op.name not in ("thread_idx", "thread_rank")


def finish_serially(warp: Warp, loop: Op, emit_block: Callable[[Op], None]) -> Op:
    """Run the rest of a `while` loop, from its head, one lane at a time. Give the jump that then leaves it."""
    ops = list(loop.body.walk())
    (target,) = {op.target for op in ops if op.name == "leave"}.difference(ops)
    block = Op("block", types=[result.type for result in target.results], regions=1)
    block.body.ops = [rest := clone(loop, {target: block}), Op("unreachable")]
    rest.operands = list(loop.body.params)
    warp.used.update(value for op in block.body.walk() for value in op.operands)
    warp.lanes.spreads.update(dict.fromkeys(block.results, VARYING))
    run_serially(warp, block, lambda: emit_block(block))
    leave = Op("leave", block.results)
    leave.target = target
    return leave


class _OneLane(LaneAnalysis):
    def __init__(self, whole: LaneAnalysis, scalars: set[Value]) -> None:
        self.whole, self.scalars = whole, scalars
        self.divergent, self.shrinking = set(), set()

    def of(self, value: Value) -> Spread:
        return UNIFORM if value in self.scalars else self.whole.of(value)


def _prefetch_first_loads(warp: Warp, loop: Op, inside: set[Value]) -> None:
    """Where the lanes' rows lie far apart, each would wait in turn for the start of its own."""
    code, counter = warp.code, loop.body.params[0]
    for op in (op for op in loop.body.ops if op.name == "load" and op.operands[1].type is GLOBAL):
        pointer, total = op.operands[1], warp.indices.sum_of(op.operands[2])
        terms = [(loop.operands[0] if term is counter else term, times) for term, times in total.terms.items()]
        if counter not in total.terms or not inside.isdisjoint([pointer, *(term for term, _ in terms)]):
            continue
        # A part of a sum that nothing else uses may not have been kept.
        if all(term.constant is not None or term in warp.held for term, _ in [*terms, (pointer, 1)]):
            base, readers = warp.reader(pointer), [(warp.reader(term), times) for term, times in terms]
            with warp.each_lane(warp.active) as lane:
                index = word(i64.wrap(total.offset))
                for read, times in readers:
                    index = code.binary("add", index, code.binary("mul", read(lane), word(i64.wrap(times))))
                address = code.element(base(lane), element_type(op.result.type), index)
                code.do(f"call void @llvm.prefetch({address}, i32 0, i32 3, i32 1)")


def run_serially(warp: Warp, loop: Op, emit_loop: Callable[[], None]) -> None:
    """Run a loop one lane at a time. `emit_loop` is called while every value seems uniform."""
    code, whole, entered = warp.code, warp.lanes, warp.kept_active()
    ops = [loop, *loop.body.walk()]
    inside = {value for op in ops for value in (*op.results, *(param for part in op.regions for param in part.params))}
    readers = {value: warp.reader(value) for value in outside_values(loop) if not whole.of(value).is_uniform}
    held = {value: warp.held[value] for value in readers if value in warp.held}
    types = ["i8" if result.type is bool_ else element_type(result.type) for result in loop.results]
    arrays = [warp.to_array(Operand(vector_of(type), "zeroinitializer")) for type in types]

    if loop.name == "for":
        _prefetch_first_loads(warp, loop, inside)
    warp.lanes = _OneLane(whole, inside | set(readers))
    with warp.each_lane(warp.active) as lane:
        warp.active = code.binary("shl", Operand("i32", "1"), code.convert("trunc", lane, "i32"))
        warp.lone_lane = lane
        for value, read in readers.items():
            warp.define(value, read(lane))
        emit_loop()
        for result, type, array in zip(loop.results, types, arrays, strict=True):
            code.store(code.convert("zext", warp.scalar(result), type), code.element(array, type, lane))
    warp.lanes, warp.active, warp.lone_lane = whole, entered, None
    warp.held.update(held)
    for result, type, array in zip(loop.results, types, arrays, strict=True):
        warp.define(
            result, code.convert("trunc", code.load(vector_of(type), array, 64), vector_of(element_type(result.type)))
        )
