"""Indices into tiles, as sums of bounded variables. From that form the library can tell which thread has an element."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.ir.nodes import next_serial

Shape = tuple[int, ...]


class Digit(NamedTuple):
    """One digit of a thread's rank: `rank // unit % extent`."""

    unit: int
    extent: int


@dataclass(frozen=True, eq=False)
class Counter:
    """A run-time integer in `range(extent)`."""

    number: Any
    extent: int
    serial: int = field(default_factory=next_serial)


class Derived(NamedTuple):
    """What is no sum: `index // operand`, `index % operand`, `operand - index`, or `index - operand` kept in range."""

    kind: str  # "quotient", "remainder", "flip" or "clamp".
    of: Index
    operand: int
    extent: int


Variable = Digit | Counter | Derived


@dataclass(frozen=True)
class Index:
    """`constant + sum(factor * variable)`. The factors are positive."""

    terms: frozenset[tuple[Variable, int]] = frozenset()
    constant: int = 0

    @staticmethod
    def of(variable: Variable) -> Index:
        return Index(frozenset([(variable, 1)] if variable.extent > 1 else []))

    @property
    def highest(self) -> int:
        return self.constant + sum(factor * (variable.extent - 1) for variable, factor in self.terms)

    @property
    def varying(self) -> Index:
        return Index(self.terms)

    @property
    def factor(self) -> int:
        """What surely divides the varying part; 0 if there is none."""
        return math.gcd(*(factor for _, factor in self.terms))

    def ordered_terms(self) -> list[tuple[Any, int]]:
        """The terms in an order that is the same in every process."""
        return sorted(self.terms, key=lambda term: _order(term[0]))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        factors = dict(self.terms)
        for variable, factor in other.terms:
            factors[variable] = factors.get(variable, 0) + factor
        return Index(frozenset(factors.items()), self.constant + other.constant)

    def __mul__(self, times: int) -> Index:
        terms = frozenset((variable, factor * times) for variable, factor in self.terms if times)
        return Index(terms, self.constant * times)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole = frozenset((variable, factor // divisor) for variable, factor in self.terms if factor % divisor == 0)
        quotient = Index(whole, self.constant // divisor)
        rest = Index(frozenset(term for term in self.terms if term[1] % divisor), self.constant % divisor)
        if rest.highest < divisor:
            return quotient, rest
        # What is too small to change the quotient stays as it is, so that neighbours are still seen to be so.
        for grain in sorted({math.gcd(factor, divisor) for _, factor in rest.terms} - {1}, reverse=True):
            low = Index(frozenset(term for term in rest.terms if term[1] % grain), rest.constant % grain)
            if low.highest < grain:
                upper, middle = divmod(divmod(rest, grain)[0], divisor // grain)
                return quotient + upper, middle * grain + low
        carry = Derived("quotient", rest, divisor, rest.highest // divisor + 1)
        return quotient + Index.of(carry), Index.of(Derived("remainder", rest, divisor, divisor))


Place = tuple[Index, ...]  # An index for each axis.
ZERO = Index()


def _order(variable: Variable) -> tuple[Any, ...]:
    if isinstance(variable, Derived):
        inner = [(_order(part), factor) for part, factor in variable.of.ordered_terms()]
        return 2, variable.kind, variable.operand, variable.of.constant, inner
    return (0, *variable) if isinstance(variable, Digit) else (1, variable.serial)


def total(indices: Iterable[Index]) -> Index:
    return sum(indices, ZERO)


def ravel(place: Sequence[Index], shape: Shape) -> Index:
    flat = ZERO
    for index, extent in zip(place, shape, strict=True):
        flat = flat * extent + index
    return flat


def unravel(flat: Index, shape: Shape) -> Place:
    place = [ZERO] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent > 1]
    for axis in axes[:0:-1]:
        flat, place[axis] = divmod(flat, shape[axis])
    for axis in axes[:1]:
        place[axis] = flat
    return tuple(place)


def replaced(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def points(*axes: Iterable[int]) -> list[tuple[int, ...]]:
    return list(itertools.product(*axes))
