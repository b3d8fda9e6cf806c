"""A kernel's tensors that have no memory: small ones held in registers, and expressions yet to be computed."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from gridwork.core.aliases import Int, Number
from gridwork.core.dtypes import DType, i64
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import is_static, known, product
from gridwork.core.promotion import settle
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Zipped, coordinates
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.objects import lift
from gridwork.frontend.registry import Composite
from gridwork.frontend.session import active
from gridwork.frontend.values import type_of
from gridwork.lang.numbers.conversion import as_type, cast, expect_number, select
from gridwork.lang.python.operators import replace_items
from gridwork.lang.tensors.freshness import Freshness, note_load
from gridwork.lang.tensors.storage import new_memory, report_if_invalid

MOST_IN_REGISTERS = 256


def fits_in_registers(shape: tuple[Any, ...]) -> bool:
    return is_static(*shape) and product(shape) <= MOST_IN_REGISTERS


class NoAddress:
    """What stands in a `KernelStorage` in the place of a pointer."""

    @property
    def value(self) -> NoReturn:
        raise TypeError(
            "This tensor was computed, so it has no address. Store it first, in `gw.local`, `gw.shared` or an argument."
        )

    def load(self, element: Tensor) -> Any:
        """With no memory at all, an element is its own offset."""
        report_if_invalid(element._storage)
        return cast(i64, element._offset)


class Registers(NoAddress):
    """A small tensor's elements. They are a kernel's list, so they go through branches and loops as variables do."""

    _described_on_a_path = "in registers"

    def __init__(self, items: list[Any], is_read_only: Any = False) -> None:
        self.items = items
        self.is_read_only = is_read_only is not False  # Whether they were read from a view on some path.

    def load(self, element: Tensor) -> Any:
        report_if_invalid(element._storage)
        note_load(element._storage)
        offset = known(element._offset)
        items = {index: lift(self.items[index], "This tensor") for index in self._candidates(offset)}
        value = zero = as_type(0, type_of(next(iter(items.values())))) if items else cast(element.dtype, 0)
        for index, item in items.items():
            value = select(offset == index, item, value)
        return select(element._storage.valid, value, zero)

    def store(self, element: Tensor, value: Any) -> None:
        if self.is_read_only:
            raise TypeError(
                "This tensor is a view on one path and a value on another, so it was read where they meet, and a write "
                "to it would not reach the view. Start from a `.copy()` of the view, or write `p = p + v` for `p += v`."
            )
        report_if_invalid(element._storage)
        offset, items = known(element._offset), list(self.items)
        number = cast(element.dtype, expect_number(value, "A tensor's element"))
        for index in self._candidates(offset):
            is_chosen = element._storage.valid & (offset == index)
            items[index] = number if is_chosen is True else select(is_chosen, number, lift(items[index], "This tensor"))
        replace_items(self.items, items)

    def _candidates(self, offset: Int) -> range:
        count = len(self.items)
        return range(max(offset, 0), min(offset + 1, count)) if is_static(offset) else range(count)


def _as_element(dtype: DType, number: Number) -> Any:
    """What is computed from integers alone keeps Python's precision, though its tensor has the default float's type."""
    type = type_of(number)
    return number if type.adaptive and settle(type, active().default_float) is dtype else cast(dtype, number)


def in_registers(values: list[Any], dtype: DType, shape: tuple[int, ...]) -> Tensor:
    """A new tensor of these values, in row-major order."""
    items = active().state.adopt([_as_element(dtype, value) for value in values])
    return Tensor._make(new_memory(Registers(items), shape, "a computed tensor"), dtype, Layout.row_major(*shape))


def with_own_registers(tensor: Tensor) -> Tensor:
    """`tensor` as it is now, if it is in registers. That costs nothing."""
    if not isinstance(tensor._storage.address, Registers) or isinstance(tensor, Expression):
        return tensor
    copy = Registers(active().state.adopt(list(tensor._storage.address.items)))
    if tensor._parts:
        return tensor._with_parts(tuple(_moved(part, copy) for part in tensor._parts))
    return _moved(tensor, copy)


def _moved(part: Tensor, registers: Registers) -> Tensor:
    return part._view(part.layout, dataclasses.replace(part._storage, address=registers))


class Expression(Zipped):
    """A lazy tensor. Each element is `function(*arguments)`, where each None stands for the next part's element."""

    __slots__ = ("_arguments", "_freshness", "_function")
    _what = "an expression that is computed where it is stored or reduced"
    _described_on_a_path = "an expression with no temporary (to keep a result, store it: `t[...] = ...`, `t += ...`)"
    _arguments: tuple[Any, ...]
    _freshness: Freshness
    _function: Any

    @classmethod
    def over(cls, function: Any, dtype: DType, parts: Any, arguments: Any, flag: Any = None) -> Expression:
        return cls._of(dtype, tuple(parts), _function=function, _arguments=tuple(arguments), _freshness=Freshness(flag))

    @classmethod
    def of_coordinates(cls, function: Any, dtype: DType, shape: tuple[Any, ...], *extras: Any) -> Expression:
        """Each element is `function(*extras, *its coordinates)`."""
        parts = coordinates(new_memory(NoAddress(), shape, "a computed tensor"), i64, shape)
        return cls.over(function, dtype, parts, (*extras, *[None] * len(shape)))

    def _with_parts(self, parts: tuple[Tensor, ...]) -> Tensor:
        fields = {name: getattr(self, name) for name in Expression.__slots__}
        return self._of(self.dtype, parts, **fields)

    def refreshed(self) -> Expression:
        """The same expression, for a caller that has seen to it that no store has changed its operands."""
        return self.over(self._function, self.dtype, self._parts, self._arguments)

    @property
    def whole_operands(self) -> list[Tensor]:
        """The tensors, such as those of `@`, of which one element may read any part."""
        return [argument for argument in self._arguments if isinstance(argument, Tensor)]

    def compute(self, elements: Any) -> Any:
        """One element, from the parts' elements."""
        remaining = iter(elements)
        arguments = [next(remaining) if argument is None else argument for argument in self._arguments]
        return _as_element(self.dtype, call(self._function, *arguments))


def expect_fresh(value: Any) -> None:
    """Refuse an expression whose operands may have changed. It is checked once, before any element is computed."""
    if isinstance(value, Expression) and not value._freshness.is_fresh:
        raise active().error(
            f"This expression has a shape that is dynamic or has over {MOST_IN_REGISTERS} elements, so it has no "
            "temporary and is computed only here; but there is a store between where it was written and here, which "
            "could change its operands. Store or reduce it at once, as in `out[...] = x + y`."
        )


registry.composites[Registers] = Composite(
    lambda held: (held.items, held.is_read_only), lambda parts: Registers(*parts)
)
registry.composites[Expression] = Composite(
    lambda lazy: (lazy._function, lazy.dtype, lazy._parts, lazy._arguments, lazy._freshness.flag),
    lambda parts: Expression.over(*parts),
)
