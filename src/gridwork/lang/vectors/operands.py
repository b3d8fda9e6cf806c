"""Small tensors as NumPy arrays of a kernel's numbers. NumPy then works out which goes where, and no memory is used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.layout.symbolic import is_static
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import F, in_cpython
from gridwork.frontend.values import NUMBERS, Method, TileValue, describe, is_run_time, to_python
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.tensors.access import read_all
from gridwork.lang.tensors.assignment import array, with_launch_shape
from gridwork.lang.tensors.expressions import as_operand
from gridwork.lang.tensors.values import MOST_IN_REGISTERS, fits_in_registers, in_registers

_tile_rules: dict[Any, Callable[..., Any]] = {}


def name_of(function: Any) -> str:
    return f"`np.{'linalg.' * ('linalg' in (function.__module__ or ''))}{function.__name__}`"


def defines(*functions: Any) -> Callable[[F], F]:
    """Say what these functions of NumPy's do with tensors. The rule is kernel code, unless it is `in_cpython`."""

    def register(rule: F) -> F:
        for function in functions:
            registry.builtin(function)(functools.partial(_dispatch, function, rule))
        return rule

    return register


def for_tiles(function: Any) -> Callable[[F], F]:
    """Say what a function that is defined for tensors does with tiles."""
    return lambda rule: _tile_rules.setdefault(function, rule)  # type: ignore[return-value]


def _dispatch(function: Any, rule: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) in (tuple, list) else [arg])]
    if not any(isinstance(item, TileValue) for item in given):
        return call(rule, *args, **kwargs)
    if function not in _tile_rules:
        raise TypeError(f"{name_of(function)} takes tensors, not tiles. Use the tile's operators and methods.")
    return call(_tile_rules[function], *args, **kwargs)


def define_method(name: str, function: Any) -> None:
    registry.members[Tensor, name] = lambda tensor: Method(function, tensor)


@in_cpython
def as_tensor(value: Any, what: str) -> Tensor:
    """A tensor as it is, or a new one of a number or of nested tuples and lists."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (*NUMBERS, tuple, list, range)):
        raise TypeError(f"{what} needs a tensor, or a tuple or a list of numbers, but got {describe(value)}.")
    return array(value)


@in_cpython
def small(value: Any, what: str) -> Tensor:
    """`value` as a tensor whose shape is static and fits in registers."""
    tensor = with_launch_shape(as_operand(as_tensor(value, what)))
    expect_small(tensor.shape, what)
    return tensor


def expect_small(shape: tuple[Any, ...], what: str) -> None:
    if not is_static(*shape):
        raise ValueError(
            f"{what} works in registers, so it needs a shape that is known while compiling or follows from the "
            "launch's arguments. Use a shape of constants, or loop over the elements."
        )
    if not fits_in_registers(shape):
        raise ValueError(
            f"{what} works in registers, which hold a tensor of up to {MOST_IN_REGISTERS} elements, but the shape is "
            f"{shape}. Loop over a `gw.local` or `gw.shared` array, or call it on the host."
        )


@in_cpython
def expect_known(options: Any, what: str) -> Any:
    if is_run_time(options := to_python(options)):
        raise ValueError(
            f"The options of {what}, such as axes and counts, must be known while compiling. Use constants."
        )
    return options


@in_cpython
def one_of(value: Any, name: str, *choices: Any) -> Any:
    if is_run_time(value) or (value := to_python(value)) not in choices:
        raise ValueError(f"In a kernel, `{name}` must be known while compiling, and be one of {choices}.")
    return value


def numbers_of(tensor: Tensor, dtype: DType | None = None) -> np.ndarray:
    """The elements of a small tensor, in an array of objects."""
    numbers = np.empty(tensor.size, object)
    numbers[:] = [number if dtype in (None, tensor.dtype) else cast(dtype, number) for number in read_all(tensor)]
    return numbers.reshape(tensor.shape)


def from_numbers(numbers: Any, dtype: DType, what: str) -> Any:
    """The reverse. As in NumPy, a result of rank 0 is a number."""
    numbers = np.asarray(numbers, object)
    expect_small(numbers.shape, what)
    tensor = in_registers(numbers.ravel().tolist(), dtype, numbers.shape)
    return tensor if tensor.ndim else tensor[()]


def items_in(sequence: Any, what: str) -> list[Any]:
    if isinstance(sequence, NUMBERS):
        raise TypeError(f"{what} takes one tuple or list of tensors, as in `{what.strip('`')}((a, b))`.")
    return iteration.items_of(small(sequence, what) if isinstance(sequence, Tensor) else sequence)
