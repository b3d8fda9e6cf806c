"""Bools that differ between lanes, as the bits of an `i32`.

A comparison of regular indices is not computed until it is needed: a scalar test of its two end lanes usually shows
that it holds in all lanes, or in none.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import Op, Value
from gridwork.targets.cpu.frame import Kept
from gridwork.targets.cpu.lanes import FLAT, IOTA
from gridwork.targets.llvm.text import FALSE, LIKELY, TRUE, Code, Operand, word

if TYPE_CHECKING:
    from gridwork.targets.cpu.warp import Warp

ALL, NONE = Operand("i32", "-1"), Operand("i32", "0")
FLAGS = f"<{WARP_SIZE} x i1>"
_HEAVIEST = 12  # A lazy mask is emitted again at each use, so it must stay small.


def both(code: Code, a: Operand, b: Operand) -> Operand:
    if a in (TRUE, ALL) or b in (FALSE, NONE):
        return b
    return a if b in (TRUE, ALL) or a in (FALSE, NONE) else code.binary("and", a, b)


def without(code: Code, a: Operand, b: Operand) -> Operand:
    return both(code, a, NONE if b == ALL else code.binary("xor", b, ALL))


def is_full(code: Code, bits: Operand) -> Operand:
    return code.compare("icmp eq", bits, ALL) if bits.name.startswith("%") else TRUE if bits == ALL else FALSE


def is_any(code: Code, bits: Operand) -> Operand:
    return code.compare("icmp ne", bits, NONE)


class Mask:
    weight = 1
    is_lazy = False  # Whether `surely` is much cheaper than `bits`.
    is_scalar = False  # Whether `bits` seldom or never needs vectors.

    def bits(self) -> Operand:
        raise NotImplementedError

    def surely(self, truth: bool) -> Operand:
        """A scalar that, if true, shows that every lane is `truth`."""
        raise NotImplementedError


class Bits(Mask):
    def __init__(self, code: Code, kept: Kept) -> None:
        self.code, self.kept = code, kept

    def bits(self) -> Operand:
        return self.kept.get()

    def surely(self, truth: bool) -> Operand:
        return self.code.compare("icmp eq", self.bits(), ALL if truth else NONE)


class Everywhere(Mask):
    """A bool that is the same in all lanes."""

    is_lazy = is_scalar = True

    def __init__(self, warp: Warp, value: Value) -> None:
        self.warp, self.value = warp, value

    def bits(self) -> Operand:
        flag = self.warp.scalar(self.value)
        return {TRUE: ALL, FALSE: NONE}.get(flag) or self.warp.code.convert("sext", flag, "i32")

    def surely(self, truth: bool) -> Operand:
        flag = self.warp.scalar(self.value)
        return flag if truth else self.warp.code.binary("xor", flag, TRUE)


class Comparison(Mask):
    """A comparison of two `i64`s, each a scalar plus constant offsets."""

    is_lazy = True

    def __init__(self, warp: Warp, op: Op) -> None:
        self.warp, self.op = warp, op
        offsets = [None if spread.scaled else spread.offsets for spread in map(warp.lanes.of, op.operands)]
        self.rising = offsets.index(IOTA) if IOTA in offsets else 0
        bounds = op.operands[self.rising].bounds or (-(2**63), 2**63)
        self.may_wrap = op.name != "inrange" and not (-(2**62) < bounds[0] and bounds[1] < 2**62)
        is_usual = self.rising == 0 if op.name == "inrange" else op.name in ("lt", "le")
        is_usual &= not (self.may_wrap and warp.is_brief)
        self.is_scalar = is_usual and set(offsets) == {IOTA, FLAT}

    def _count_lanes(self) -> Operand:
        """The mask where consecutive numbers are compared with one limit, which is a run of lanes."""
        code = self.warp.code
        base, limit = (self.warp.scalar(self.op.operands[side]) for side in (self.rising, 1 - self.rising))

        if self.warp.is_brief:
            return code.call_shared(self._run_of_lanes, base, limit)
        return self._run_of_lanes(code, base, limit)

    def _run_of_lanes(self, code: Code, base: Operand, limit: Operand) -> Operand:
        name = self.op.name

        def below(bound: Operand, or_equal: bool = False) -> Operand:
            count = code.call("i64", "llvm.smin", code.call("i64", "llvm.ssub.sat", bound, base), word(32 - or_equal))
            count = code.call("i64", "llvm.smax", code.binary("add", count, word(1)) if or_equal else count, word(0))
            return code.convert("trunc", code.binary("add", code.binary("shl", word(1), count), word(-1)), "i32")

        if name == "inrange":
            return without(code, below(limit), below(word(0)))
        return without(code, ALL, below(limit, name == "lt")) if self.rising else below(limit, name == "le")

    def bits(self) -> Operand:
        if not self.is_scalar:
            return self._compare_lanes()
        if not self.may_wrap:
            return self._count_lanes()
        is_plain = self._ends(self.op.operands[self.rising])[2]
        return self.warp.code.either(is_plain, self._count_lanes, self._compare_lanes, LIKELY)

    def _compare_lanes(self) -> Operand:
        flags = self.warp.vectors.apply(self.op, [self.warp.vector(value) for value in self.op.operands])
        return self.warp.code.convert("bitcast", flags, "i32")

    def _ends(self, value: Value) -> tuple[Operand, Operand, Operand]:
        """The least lane, the greatest, and whether no lane wraps round between them."""
        code, spread, base = self.warp.code, self.warp.lanes.of(value), self.warp.scalar(value)
        least, most = min(spread.offsets or ()), max(spread.offsets or ())
        low, high = (code.binary("add", base, word(offset)) if offset else base for offset in (least, most))
        cannot_wrap = least == 0 and most < 1 << spread.zeros
        return low, high, TRUE if cannot_wrap else code.compare("icmp sle", low, high)

    def surely(self, truth: bool) -> Operand:
        code, name = self.warp.code, self.op.name
        if name in ("eq", "ne") and truth == (name == "eq"):
            return FALSE
        (a_low, a_high, a_plain), (b_low, b_high, b_plain) = map(self._ends, self.op.operands)
        if name == "inrange" and truth and b_low is b_high:
            return both(code, code.compare("icmp ult", a_low, b_low), code.compare("icmp ult", a_high, b_low))
        if name in ("eq", "ne"):
            holds = code.binary("or", code.compare("icmp slt", a_high, b_low), code.compare("icmp slt", b_high, a_low))
        elif truth:
            holds = code.compare("icmp sle" if name == "le" else "icmp slt", a_high, b_low)
            holds = both(code, holds, code.compare("icmp sge", a_low, word(0))) if name == "inrange" else holds
        else:
            holds = code.compare("icmp sgt" if name == "le" else "icmp sge", a_low, b_high)
        return both(code, holds, both(code, a_plain, b_plain))


class Negation(Mask):
    def __init__(self, code: Code, inner: Mask) -> None:
        self.code, self.inner = code, inner
        self.weight, self.is_lazy, self.is_scalar = inner.weight + 1, inner.is_lazy, inner.is_scalar

    def bits(self) -> Operand:
        return self.code.binary("xor", self.inner.bits(), ALL)

    def surely(self, truth: bool) -> Operand:
        return self.inner.surely(not truth)


class Combination(Mask):
    def __init__(self, code: Code, name: str, a: Mask, b: Mask) -> None:
        self.code, self.name, self.a, self.b = code, name, a, b
        self.weight, self.is_lazy = a.weight + b.weight, a.is_lazy and b.is_lazy
        self.is_scalar = a.is_scalar and b.is_scalar

    def bits(self) -> Operand:
        sides = (side.bits() if self.is_lazy else quick_bits(self.code, side) for side in (self.a, self.b))
        return self.code.binary(self.name, *sides)

    def surely(self, truth: bool) -> Operand:
        needs_both = truth == (self.name == "and")
        return self.code.binary("and" if needs_both else "or", self.a.surely(truth), self.b.surely(truth))


def combine(warp: Warp, name: str, a: Mask, b: Mask) -> Mask:
    mask = Combination(warp.code, name, a, b)
    return mask if mask.weight <= _HEAVIEST else Bits(warp.code, warp.frame.keep(quick_bits(warp.code, mask)))


def quick_bits(code: Code, mask: Mask) -> Operand:
    """The bits, by way of the scalar tests where there are any."""
    if not mask.is_lazy or isinstance(mask, Everywhere):
        return mask.bits()
    if mask.is_scalar:
        return code.either(mask.surely(True), lambda: ALL, mask.bits, LIKELY)
    return code.either(
        mask.surely(True), lambda: ALL, lambda: code.either(mask.surely(False), lambda: NONE, mask.bits, LIKELY)
    )
