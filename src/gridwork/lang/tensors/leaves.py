"""Takes a number, a small tensor, a tuple or a struct apart into its numbers, and puts it together again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from gridwork.core.aliases import Number
from gridwork.core.dtypes import f32, i64
from gridwork.core.layout.symbolic import is_static
from gridwork.core.structs import Record, StructType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import merge
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import NUMBERS, Conflict, describe, type_of
from gridwork.lang.numbers.conversion import cast, settled
from gridwork.lang.tensors.access import read_all, with_shape
from gridwork.lang.tensors.overlap import at_launch
from gridwork.lang.tensors.values import MOST_IN_REGISTERS, expect_fresh, fits_in_registers, in_registers

_EVERYTHING = merge.Path({}, first_serial=0)


def map_numbers(function: Callable[[Any], Any], whole: Any, instead: Callable[[Tensor], Any] | None = None) -> Any:
    """A copy of `whole` with `function` of each number in it, in a fixed order.

    Its tensors are in registers, but for those for which `instead` gives something else than None.
    """

    def refuse(value: Any) -> NoReturn:
        raise TypeError(
            f"Threads can exchange numbers, small tensors, and tuples or structs of them, but not {describe(value)}."
        )

    def mapped(value: Any) -> Any:
        if isinstance(value, NUMBERS):
            return function(value)
        if isinstance(value, Record):
            return mapped(value.copy())
        if isinstance(value, Tensor):
            other = instead(value) if instead else None
            return _map_elements(function, value) if other is None else other
        if isinstance(value, Pointer | Conflict):
            refuse(value)
        form, split = merge.opened(value, _EVERYTHING), merge._split(value, _EVERYTHING)
        if not (isinstance(form, merge.Parts) and split):
            return refuse(value) if value is whole else value
        children = tuple(merge.Same(mapped(child), _EVERYTHING) for child in split[1])
        return merge.rebuild(merge.Parts(form.kind, form.keys, children), refuse)

    return mapped(whole)


def _map_elements(function: Callable[[Any], Any], tensor: Tensor) -> Any:
    if isinstance(tensor.dtype, StructType):
        raise TypeError(f"Threads cannot exchange a tensor of {tensor.dtype}. Pick an element or a field.")
    shape = tuple(map(at_launch, tensor.shape))
    if not is_static(*shape):
        raise ValueError(
            "Threads can exchange a tensor only if its shape is known while compiling, or follows from the launch's "
            "arguments. Do it for one element at a time, in a loop."
        )
    if not fits_in_registers(shape):
        raise ValueError(
            f"Threads can exchange a tensor of up to {MOST_IN_REGISTERS} elements, but this one has the shape {shape}. "
            "To combine its elements, add up each thread's share first, as in `scope.sum(x[scope.rank])`."
        )
    expect_fresh(tensor)
    numbers = [function(number) for number in read_all(with_shape(tensor, shape))]
    return in_registers(numbers, type_of(numbers[0]).dtype if numbers else tensor.dtype, shape)


@in_cpython
def copy_of(value: Any) -> Any:
    return map_numbers(lambda number: number, value)


@in_cpython
def leaves_of(value: Any) -> tuple[Any, ...]:
    """The numbers in `value`, in a fixed order."""
    numbers = []

    def note(number: Number) -> Any:
        numbers.append(number)
        return number

    map_numbers(note, value)
    return tuple(numbers)


@in_cpython
def with_leaves(model: Any, numbers: Any) -> Any:
    """A copy of `model` that holds `numbers`, which may have other types."""
    remaining = iter(numbers)
    return map_numbers(lambda _: settled(next(remaining)), model)


@in_cpython
def map_leaves(function: Any, first: Any, *others: Any) -> Any:
    """Apply `function` to the matching numbers of values that are alike."""
    columns = [iter(leaves_of(other)) for other in others]
    return map_numbers(lambda number: settled(call(function, number, *map(next, columns))), first)


@in_cpython
def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS)


@in_cpython
def as_like(model: Any, value: Any, what: str) -> tuple[Any, ...]:
    """The numbers in `value`, one for each in `model`. A lone number stands for them all."""
    count, numbers = len(leaves_of(model)), leaves_of(value)
    if len(numbers) != count and not is_number(value):
        raise TypeError(f"{what} must be like the value, which holds {count} numbers, but it holds {len(numbers)}.")
    return numbers * count if is_number(value) else numbers


@in_cpython
def accumulator(number: Number) -> Any:
    """`number` with a type of at least 32 bits."""
    dtype = type_of(number := settled(number)).dtype
    return number if dtype.bits >= 32 else cast(f32 if dtype.is_float else i64, number)
