"""The state of emitting one warp's code: where each value is, and which lanes are running."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from gridwork.core.dtypes import bool_, i64
from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Function, Op, PointerType, Value
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.optimise.waiting import spinning_loops
from gridwork.targets.cpu import masks
from gridwork.targets.cpu.frame import FAULT_AT, CoroutineFrame, Kept
from gridwork.targets.cpu.lanes import FLAT, LARGEST_BLOCK, LaneAnalysis, Spread
from gridwork.targets.cpu.masks import ALL, FLAGS, NONE, Mask
from gridwork.targets.llvm.arithmetic import Arithmetic
from gridwork.targets.llvm.text import Code, Operand, literal, scalar_type, word

BUFFER_ENTRIES, BUFFER_LINE = 512, 64
BUFFER_BYTES = BUFFER_ENTRIES * (8 + BUFFER_LINE)


def element_type(type: Any) -> str:
    return "ptr" if isinstance(type, PointerType) else scalar_type(type)


def vector_of(element: str, lanes: int = WARP_SIZE) -> str:
    return f"<{lanes} x {element}>"


def constant_vector(element: str, items: Any) -> Operand:
    texts = [f"{element} {item}" for item in items]
    return Operand(vector_of(element, len(texts)), f"<{', '.join(texts)}>")


class SingleThread(NamedTuple):
    """The thread that all the lanes are working for."""

    lane: Operand
    bit: Operand
    ended: str  # Where to go if it ends.
    locals: set[Value]


class _BriefArithmetic(Arithmetic):
    """Shares each kind of division, which is long in vectors. That makes it a fifth slower."""

    def apply(self, op: Op, operands: list[Operand]) -> Operand:
        if op.name not in ("floordiv", "mod"):
            return super().apply(op, operands)

        def write(code: Code, *inputs: Operand) -> Operand:
            return Arithmetic(code, self.lanes, self.trusts_ranges, self.is_x86).apply(op, list(inputs))

        return self.code.call_shared(write, *operands)


class Warp:
    """One warp's code and values. Each value is held as a scalar, a vector, a mask's bits, or a `Spread`'s parts."""

    def __init__(self, function: Function, features: set[str], is_brief: bool = False) -> None:
        self.function = function
        self.block = function.block or LARGEST_BLOCK
        self.count = -(-math.prod(self.block) // WARP_SIZE)
        self.features = features
        self.code = Code()
        self.frame = CoroutineFrame(self.code)
        self.lanes = LaneAnalysis(function)
        self.scalars = Arithmetic(self.code)
        self.vectors = (_BriefArithmetic if is_brief else Arithmetic)(self.code, WARP_SIZE, is_x86="+avx2" in features)
        self.held: dict[Value, list[Kept]] = {}
        self.lazy: dict[Value, Mask] = {}
        self.fault = self.frame.at(FAULT_AT)  # The first site that failed, in the high half, and its lanes.
        self._active = self.frame.keep(ALL)
        self.resume_labels: list[str] = []
        self.yields = False
        ops = list(function.body.walk())
        self.used = Counter(operand for op in ops for operand in op.operands)
        self.is_brief = is_brief  # Whether to write the least code, and not the fastest.
        sums = (op.operands[2].op for op in ops if op.name in ("load", "store"))
        self.used.update(part for op in sums if op and op.name == "add" for part in op.operands)  # See `memory.py`.
        self.is_rare = False  # Whether the code being emitted runs only at edges, so that it needs no shortcuts.
        self.suspends = False
        self.lone_lane: Operand | None = None  # The one that is running, in a loop that takes them one at a time.
        self.indices = Indices()
        self.streams: dict[Op, set[Any]] = {}  # What each loop prefetches.
        self.loop: Op | None = None  # The innermost `for` around the code being emitted.
        self.spinning = spinning_loops(function)
        self.takes_turns = any(self.spinning.values())  # Whether its block gives way to others while it spins.
        self.single_thread: SingleThread | None = None
        # The types that have a table in `add_buffer.py`.
        self.buffered = list(dict.fromkeys(op.result.type for op in ops if "buffered" in op.attrs))
        self.are_sums_private = all("is_private" in op.attrs for op in ops if "buffered" in op.attrs)
        self.uses_page_locks = any("locked" in op.attrs for op in ops) or (self.buffered and self.are_sums_private)
        self.work_used = self.work_bytes = len(self.buffered) * BUFFER_BYTES  # Of `%work`: now, and at most.

    @property
    def active(self) -> Operand:
        """The running lanes. Code is never reached with none."""
        return self._active.get()

    @active.setter
    def active(self, bits: Operand | Kept) -> None:
        self._active = bits if isinstance(bits, Kept) else self.frame.keep(bits)

    def kept_active(self) -> Kept:
        return self._active

    def define(self, value: Value, *parts: Operand) -> None:
        if parts[0].type == FLAGS:
            parts = (self.code.convert("bitcast", parts[0], "i32"),)
        self.held[value] = [self.frame.keep(part) for part in parts]

    def scalar(self, value: Value) -> Operand:
        """A uniform value, or the base of a regular one."""
        if value.constant is not None and isinstance(value.type, PointerType):
            return Operand("ptr", "null")
        fixed = [value.constant] if value.constant is not None else self.lanes.of(value).fixed
        return Operand(scalar_type(value.type), literal(fixed[0], value.type)) if fixed else self.held[value][0].get()

    def factors(self, value: Value) -> list[Operand]:
        return [part.get() for part in self.held[value][1:]] if self.lanes.of(value).scaled else []

    def splat(self, value: Operand, lanes: int = WARP_SIZE) -> Operand:
        type = vector_of(value.type, lanes)
        if not value.name.startswith("%"):
            return Operand(type, f"splat ({value})")
        first = self.code.emit(type, f"insertelement {type} poison, {value}, i32 0")
        return self.code.emit(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def vector(self, value: Value) -> Operand:
        code, spread = self.code, self.lanes.of(value)
        if spread.is_uniform:
            return self.splat(self.scalar(value))
        if spread.fixed:
            return constant_vector(scalar_type(value.type), (literal(item, value.type) for item in spread.fixed))
        if value.type is bool_:
            return self.flags(self.bits(value))
        if spread.is_varying:
            return self.held[value][0].get()
        return code.binary("add", self.splat(self.scalar(value)), self.offsets(value))

    def offsets(self, value: Value) -> Operand:
        """Each lane of a regular value, less its base."""
        code, spread = self.code, self.lanes.of(value)
        total = constant_vector("i64", spread.offsets)
        for factor, pattern in zip(self.factors(value), spread.scaled, strict=True):
            total = code.binary("add", total, code.binary("mul", self.splat(factor), constant_vector("i64", pattern)))
        return total

    def lane(self, value: Value, lane: int) -> Operand:
        """One lane of a regular value."""
        code, spread, total = self.code, self.lanes.of(value), self.scalar(value)
        for factor, pattern in zip(self.factors(value), spread.scaled, strict=True):
            total = (
                code.binary("add", total, code.binary("mul", factor, word(pattern[lane]))) if pattern[lane] else total
            )
        offset = (spread.offsets or FLAT)[lane]
        return code.binary("add", total, word(offset)) if offset else total

    def mask(self, value: Value) -> Mask:
        spread = self.lanes.of(value)
        if spread.is_uniform:
            return masks.Everywhere(self, value)
        if spread.fixed:
            number = sum(flag << lane for lane, flag in enumerate(spread.fixed))
            return masks.Bits(self.code, self.frame.keep(Operand("i32", str(number - (number >> 31 << 32)))))
        return self.lazy.get(value) or masks.Bits(self.code, self.held[value][0])

    def bits(self, value: Value) -> Operand:
        return masks.quick_bits(self.code, self.mask(value))

    def flags(self, bits: Operand) -> Operand:
        return Operand(FLAGS, "splat (i1 true)") if bits == ALL else self.code.convert("bitcast", bits, FLAGS)

    # Values that pass through variables, where paths meet.

    def parts(self, value: Value, spread: Spread) -> list[Operand]:
        """`value`, held as one with this spread would be."""
        if not spread.is_varying:
            return [self.scalar(value), *self.factors(value)]
        return [self.bits(value) if value.type is bool_ else self.vector(value)]

    def zero_parts(self, value: Value) -> list[Operand]:
        spread, element = self.lanes.of(value), element_type(value.type)
        if spread.is_varying:
            return [NONE if value.type is bool_ else Operand(vector_of(element), "zeroinitializer")]
        return [Operand(element, "zeroinitializer"), *[Operand(scalar_type(i64), "0")] * len(spread.scaled)]

    def blend(self, bits: Operand, new: Operand, old: Operand) -> Operand:
        """`new` in the lanes of `bits`, and `old` in the rest. Both are vectors, or both are masks."""
        code = self.code
        if bits == ALL:
            return new
        if new.type == "i32":
            return code.binary("or", code.binary("and", new, bits), masks.without(code, old, bits))
        return code.select(self.flags(bits), new, old)

    # One lane at a time.

    def each_lane(self, bits: Operand) -> AbstractContextManager[Operand]:
        return self.code.each_bit(bits)

    def to_array(self, vector: Operand) -> Operand:
        array = self.code.alloca(vector.type, 64)
        self.code.store(vector, array, 64)
        return array

    def reader(self, value: Value) -> Any:
        """A function from a run-time lane to the value there."""
        code = self.code
        if self.lanes.of(value).is_uniform:
            uniform = self.scalar(value)
            return lambda lane: uniform
        if value.type is bool_:
            bits = code.convert("zext", self.bits(value), "i64")
            return lambda lane: code.convert("trunc", code.binary("lshr", bits, lane), "i1")
        array, element = self.to_array(self.vector(value)), element_type(value.type)
        return lambda lane: code.load(element, code.element(array, element, lane))


def pick(code: Code, vector: Operand, lanes: Any, other: Operand | None = None) -> Operand:
    order = constant_vector("i32", lanes)
    type = order.type.partition(" x ")[0] + " x " + vector.type.partition(" x ")[2]
    return code.emit(type, f"shufflevector {vector}, {other or f'{vector.type} poison'}, {order}")
