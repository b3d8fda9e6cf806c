"""Moves a run of neighbouring elements with one access. Narrow ones travel in words, so that nothing waits for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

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

Words = tuple[Scalar, ...]  # A run, as it is stored.


def _unpacked(word: Value, dtype: DType) -> list[Scalar]:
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

    @property
    def word_count(self) -> int:
        return self.width * self.dtype.itemsize // self.unit

    def _addresses(self, first: Int, beyond: int) -> list[tuple[Value, dict[str, int]]]:
        count = self.word_count
        if not active().target.has_wide_accesses:
            return [(value_of(first + (beyond + at), i64), {}) for at in range(count)]
        index = value_of(first, i64)
        return [(index, {"beyond": beyond + at, "align": self.unit * math.gcd(at, count)}) for at in range(count)]

    def words_of(self, numbers: Sequence[Number]) -> Words:
        if self.is_packed:
            step = 4 // self.dtype.itemsize
            return tuple(side_by_side(numbers[at : at + step]) for at in range(0, self.width, step))
        return tuple(scalar(part) for x in numbers for part in parts_of(x, u8 if self.dtype is bool_ else self.dtype))

    def numbers_in(self, words: Words) -> list[Number]:
        if self.is_packed:
            return [number for word in words for number in _unpacked(word.value, self.dtype)]
        parts = (word.value for word in words)
        return [words[at] != 0 if self.dtype is bool_ else number_from(parts, self.dtype) for at in range(self.width)]

    def load(self, pointer: Value, first: Int, beyond: int, is_inside: Bool = True) -> Words:
        """The run at `first + beyond`; zeros unless `is_inside`."""
        addresses = self._addresses(first, beyond)

        def read(predicate: Bool = True) -> Words:
            operands = [value_of(predicate, bool_), pointer]
            ops = [active().emit("load", [*operands, at], [self.stored], site=0, **attrs) for at, attrs in addresses]
            return tuple(scalar(op.result) for op in ops)

        zeros = (scalar(constant(0, self.stored)),) * self.word_count
        return read(is_inside) if len(zeros) == 1 else control.branch(known(is_inside), read, lambda: zeros)

    def store(self, pointer: Value, first: Int, beyond: int, words: Words, is_inside: Bool = True) -> None:
        addresses = self._addresses(first, beyond)

        def write(predicate: Bool = True) -> None:
            for (at, attrs), word in zip(addresses, words, strict=True):
                active().emit("store", [value_of(predicate, bool_), pointer, at, word.value], site=0, **attrs)

        if len(words) == 1:
            write(is_inside)
        else:
            control.branch(known(is_inside), write, lambda: None)


def widest_run(dtype: DType, *multiples: int) -> Run:
    """The longest run whose length divides all of these."""
    is_wide = active().target.has_wide_accesses and dtype is not bool_
    return Run(dtype, math.gcd(max(16 // dtype.itemsize, 1), *multiples) if is_wide else 1)
