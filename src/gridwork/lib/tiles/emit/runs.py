"""Moves a run of neighbouring elements with one access. Narrow ones travel in words, so that nothing waits for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import DType, bool_, i64, u8, u32
from gridwork.core.layout.symbolic import known
from gridwork.frontend.flow import control
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, scalar, storage_of
from gridwork.ir.nodes import Value, constant
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.numbers.narrow_floats import side_by_side
from gridwork.lib.tiles.bodies import number_from, parts_of


def unpack(word: Value, dtype: DType) -> list[Scalar]:
    pure, stored = active().builder.pure, storage_of(dtype)
    shifted = (pure("shr", word, constant(shift, u32)) for shift in range(0, 32, dtype.bits))
    return [scalar(pure("cast", part, type=stored), dtype) for part in shifted]


class Run(NamedTuple):
    dtype: DType
    width: int = 1

    @property
    def is_packed(self) -> bool:
        return self.dtype.itemsize < 4 <= self.width * self.dtype.itemsize

    @property
    def stored(self) -> DType:
        return u32 if self.is_packed else u8 if self.dtype is bool_ else storage_of(self.dtype)

    @property
    def unit(self) -> int:
        """The bytes that an index counts."""
        return self.stored.itemsize

    def _addresses(self, first: Int, beyond: int) -> list[tuple[Value, dict[str, int]]]:
        count = self.width * self.dtype.itemsize // self.unit
        if not active().target.has_wide_accesses:
            return [(value_of(first + (beyond + at), i64), {}) for at in range(count)]
        index = value_of(first, i64)
        return [(index, {"beyond": beyond + at, "align": self.unit * math.gcd(at, count)}) for at in range(count)]

    def load(self, pointer: Value, first: Int, beyond: int, is_inside: Bool = True) -> list[Number]:
        """The run at `first + beyond`; zeros unless `is_inside`."""
        addresses = self._addresses(first, beyond)

        def read(predicate: Bool) -> tuple[Any, ...]:
            operands = [value_of(predicate, bool_), pointer]
            ops = [active().emit("load", [*operands, at], [self.stored], site=0, **attrs) for at, attrs in addresses]
            return tuple(scalar(op.result) for op in ops)

        zeros = (scalar(constant(0, self.stored)),) * len(addresses)
        found = (
            read(is_inside) if len(zeros) == 1 else control.branch(known(is_inside), lambda: read(True), lambda: zeros)
        )
        if self.is_packed:
            return [number for word in found for number in unpack(word.value, self.dtype)]
        parts = (number.value for number in found)
        return [found[at] != 0 if self.dtype is bool_ else number_from(parts, self.dtype) for at in range(self.width)]

    def store(self, pointer: Value, first: Int, beyond: int, numbers: Sequence[Number], is_inside: Bool = True) -> None:
        if self.is_packed:
            step = 4 // self.dtype.itemsize
            values = [side_by_side(numbers[at : at + step]).value for at in range(0, self.width, step)]
        else:
            values = [part for x in numbers for part in parts_of(x, u8 if self.dtype is bool_ else self.dtype)]
        addresses = self._addresses(first, beyond)

        def write(predicate: Bool) -> None:
            for (at, attrs), value in zip(addresses, values, strict=True):
                active().emit("store", [value_of(predicate, bool_), pointer, at, value], site=0, **attrs)

        if len(values) == 1:
            write(is_inside)
        else:
            control.branch(known(is_inside), lambda: write(True), lambda: None)


def widest_run(dtype: DType, *multiples: int) -> Run:
    """The longest run whose length divides all of these."""
    is_wide = active().target.has_wide_accesses and dtype is not bool_
    return Run(dtype, math.gcd(max(16 // dtype.itemsize, 1), *multiples) if is_wide else 1)
