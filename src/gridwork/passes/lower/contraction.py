"""Fuses a product and a sum into an FMA, where nothing can see that the product was not rounded.

No target's compiler may fuse more, so every device has the same arithmetic. A value has one rounding because:

- A product fuses into all of its uses or none, however often it is written.
- Sums that may be one sum, computed again from the same memory, all fuse or none does.
- A difference does not fuse if its other side may be a rounded product, since it may be this one. That side can come
  from memory or from the host, where no analysis can follow it. A loop's running total is no such product, and
  nor is the other half of a complex product, whose `contract` says "difference".
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from gridwork.ir.folding import COMMUTATIVE
from gridwork.ir.nodes import Function, Op, Region, Value, identity
from gridwork.ir.ops import carried_values, is_pure, passed_on
from gridwork.passes.analyses.launch_slice import launch_can_compute
from gridwork.passes.optimise.dead_code import live_values

_COPIES = ("select", "shuffle", "neg", "magnitude", "cast", "maximum", "minimum", "maximum_number", "minimum_number")
# A widening ends in a `bitcast` where there is no instruction for it, and all targets must decide alike.
_MAY_GIVE_PRODUCTS = ("mul", "load", "atomic", "asm", "bitcast", "f16_to_f32", "f8e4m3_to_f32", "f8e5m2_to_f32")


class _Term(NamedTuple):
    value: Value  # With any negations taken off.
    is_negated: bool


def contract(function: Function) -> None:
    """Fuse multiplies and adds into FMAs. The products are left for dead-code removal."""
    ops = list(function.body.walk())
    if any(map(_is_product, ops)):
        _rewrite(function.body, _Planner(function, ops).plan())


def _is_product(op: Op | None) -> bool:
    return op is not None and op.name == "mul" and "contract" in op.attrs


def _term(value: Value, is_negated: bool = False) -> _Term:
    while value.op and value.op.name == "neg":
        value, is_negated = value.op.operands[0], not is_negated
    return _Term(value, is_negated)


def _terms(total: Op) -> tuple[_Term, _Term]:
    return _term(total.operands[0]), _term(total.operands[1], total.name == "sub")


def _is_negative(term: _Term) -> bool:
    """Whether an odd number of minus signs is written in it."""
    value, is_negative = term
    if value.op and value.op.name == "mul":
        return is_negative ^ _is_negative(_term(value.op.operands[0])) ^ _is_negative(_term(value.op.operands[1]))
    return is_negative ^ (value.constant is not None and value.constant < 0)


class _Numbering:
    """Numbers values so that those computed alike are equal. Signs do not count, and nor do indices unless `exact`."""

    def __init__(self, ops: list[Op], exact: bool) -> None:
        self.numbers: dict[Any, int] = {}
        for op in ops:
            if op.name == "neg":
                self.numbers[op.result] = self.of(op.operands[0])
            elif op.name == "load" or is_pure(op):
                used = op.operands if is_pure(op) else op.operands[1 : 3 if exact else 2]
                operands = [self.of(value) for value in used]
                key = op.name, op.attrs.get("axis"), *(sorted(operands) if op.name in COMMUTATIVE else operands)
                self.numbers[op.result] = self._number(key)

    def _number(self, key: Any) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def of(self, value: Value) -> int:
        is_float_constant = isinstance(value.constant, float)
        return self._number(abs(value.constant) if is_float_constant else identity(value))


class _Planner:
    def __init__(self, function: Function, ops: list[Op]) -> None:
        self.same, self.alike = _Numbering(ops, exact=True).of, _Numbering(ops, exact=False).of
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.carried: set[Value] = set()
        self.at_launch = set(function.body.params)  # The host may compute these too, and must get the same.
        self.sums: list[Op] = []
        self.rounded: set[int] = set()  # The products, by `same`, that something uses as they are.
        live = live_values(function.body)
        for op in ops:
            used = op.operands
            if pairs := passed_on(op):
                used = [source for receiver, source in pairs if receiver in live]
                for receiver, source in pairs:
                    self.sources[receiver].append(source)
                self.carried.update(carried_values(op) if op.regions else ())
            elif launch_can_compute(op.name):
                if all(value.constant is not None or value in self.at_launch for value in used):
                    self.at_launch.add(op.result)
            if op.name == "neg" or (is_pure(op) and op.result not in live):
                continue
            if op.name in ("add", "sub") and "contract" in op.attrs and op.result not in self.at_launch:
                self.sums.append(op)
            else:
                self.rounded.update(self.same(value) for value in used)

    def plan(self) -> dict[Op, int]:
        """For each sum that fuses, which of its sides does."""
        groups: dict[int, list[Op]] = defaultdict(list)
        for total in self.sums:
            groups[self.alike(total.result)].append(total)
        users: dict[int, set[int]] = defaultdict(set)
        for number, group in groups.items():
            for value in (value for total in group for value in total.operands):
                users[self.same(value)].add(number)
        chosen: dict[Op, int] = {}
        pending = dict.fromkeys(reversed(groups))
        while pending:
            group = groups[pending.popitem()[0]]
            sides = self.sides_for(group)
            for index, total in enumerate(group):
                chosen.pop(total, None)
                if sides:
                    chosen[total] = sides[index]
                for side, value in enumerate(total.operands):
                    if chosen.get(total) != side and (number := self.same(value)) not in self.rounded:
                        self.rounded.add(number)
                        pending.update(dict.fromkeys(sorted(users[number]) if _is_product(_term(value)[0].op) else ()))
        return chosen

    def sides_for(self, group: list[Op]) -> list[int] | None:
        """The side of each that can fuse, if that is the same side of all, in whichever order they are written."""
        orders = [(0, 1) if self.alike(a) <= self.alike(b) else (1, 0) for a, b in (total.operands for total in group)]
        options = ([order[choice] for order in orders] for choice in (0, 1))
        return next((sides for sides in options if all(map(self.can_fuse, group, sides))), None)

    def can_fuse(self, total: Op, side: int) -> bool:
        product, other = _terms(total)[:: -1 if side else 1]
        number = self.same(product.value)
        if not _is_product(product.value.op) or number in self.rounded or number == self.same(other.value):
            return False
        is_difference = _is_negative(product) != _is_negative(other) and total.attrs["contract"] != "difference"
        return not is_difference or self.accumulates(total, other.value) or not self.may_be_product(other.value)

    def accumulates(self, total: Op, value: Value) -> bool:
        """Whether `value` is a loop's running total, which `total` goes on to."""
        return value in self.carried and total.result in self.behind(value, ("select", "add", "sub"))

    def may_be_product(self, value: Value) -> bool:
        sources = self.behind(value, _COPIES)
        return any(source.op.name in _MAY_GIVE_PRODUCTS if source.op else source.constant is None for source in sources)

    def behind(self, value: Value, through: tuple[str, ...]) -> set[Value]:
        """The floats that `value` comes from, by way of jumps and of those operations."""
        found, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in found and value.type.is_float:
                found.add(value)
                pending += self.sources.get(value, ())
                pending += value.op.operands if value.op and value.op.name in through else ()
        return found


def _rewrite(region: Region, chosen: dict[Op, int]) -> None:
    def signed(term: _Term, location: Any) -> Value:
        if not term.is_negated:
            return term.value
        region.ops.append(negation := Op("neg", [term.value], [term.value.type]))
        negation.location = location
        return negation.result

    ops, region.ops = region.ops, []
    for op in ops:
        for inner in op.regions:
            _rewrite(inner, chosen)
        if op in chosen:
            product, other = _terms(op)[:: -1 if chosen[op] else 1]
            a, b = product.value.op.operands  # type: ignore[union-attr]
            op.operands = [signed(_Term(a, product.is_negated), op.location), b, signed(other, op.location)]
            op.name = "fused_multiply_add"
        op.attrs.pop("contract", None)
        region.ops.append(op)
