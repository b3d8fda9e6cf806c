"""Checks what is passed to the calls of `gw.cuda`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from gridwork.core.aliases import Int
from gridwork.core.dtypes import DType, i64, u32
from gridwork.core.layout.layout import POINT
from gridwork.core.layout.symbolic import ceildiv, known
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, Scalar, describe, type_of
from gridwork.ir.nodes import GLOBAL, PointerType, Value
from gridwork.lang.numbers.conversion import cast, expect_number, value_of
from gridwork.lang.python.compile_time import why_not_static
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.storage import tested_address
from gridwork.lang.tensors.values import Expression

_LARGEST_UNIT = 16


def need(what: str, first: int) -> None:
    target = active().target
    if target.apparent_kind != "cuda":
        advice = f'Check it on "check:sm_{max(first, 89)}", or put' if target.interpreted else "Put"
        raise ValueError(f'{what} cannot run on {target}. {advice} it under `if gw.target.kind == "cuda":`.')
    if target.capability < first:
        raise ValueError(f"{what} needs sm_{first} or later, but this kernel is compiled for {target.arch}.")


def need_hopper(what: str) -> None:
    need(what, 90)
    if (target := active().target).capability != 90:
        raise ValueError(f"{what} exists only on sm_90, but this kernel is compiled for {target.arch}.")


def one_of(what: str, value: Any, allowed: Any, in_words: str) -> int:
    if isinstance(value := known(value), Scalar):
        raise ValueError(f"{what} must be known while compiling, but this one {why_not_static(value)}")
    if not isinstance(value, int) or value not in allowed:
        raise ValueError(f"{what} is {in_words}, not {value!r}.")
    return int(value)


def pointer_to(what: str, target: Any, space: PointerType) -> Pointer:
    view = target._window if isinstance(target, Pointer) else target
    address = view._storage.address if isinstance(view, Tensor) and not isinstance(view, Expression) else None
    if not isinstance(address, Address):
        raise TypeError(f"{what} is a view such as `t[i, j:]`, or a pointer, not {describe(target)}.")
    if address.value.type is not space:
        raise TypeError(f"{what} must be in {space.space} memory, not in {address.value.type.space} memory.")
    if not isinstance(target, Mapped):
        return target if isinstance(target, Pointer) else target.ptr
    first, storage = target._pick((0,) * target.ndim)[0], target._span()
    return Pointer._make(storage._view(storage.layout, first._storage), known(first._offset - storage._offset))


def checked_start(what: str, pointer: Pointer, size: int, count: Int) -> Tensor:
    """The first element of an access that is aligned to `size` bytes, and touches `count` of them."""
    window, first, itemsize = pointer._window, pointer._position, pointer.dtype.itemsize
    last = known(first + ceildiv(count, itemsize) - 1)
    memory = window._storage.check(window, [(first, window.size, 0)])
    memory = memory.check(window, [(last, window.size, 0)])
    address, base = (window._offset + first) * itemsize, memory.address.value
    if base.type is GLOBAL:  # Shared memory starts aligned.
        address += cast(i64, tested_address(base))
    is_unused = count == 0
    memory = dataclasses.replace(memory, valid=memory.valid | is_unused)
    tensors.last_indexed.set(None)  # Or the message would show the window as though the user had written it.
    tensors.report_if_invalid(memory)
    memory = memory.require((address % size == 0) | is_unused, f"{what} is not aligned to {size} bytes.")
    return window._view(POINT, memory, first)


def address_operands(element: Tensor) -> tuple[Value, Value, int]:
    """A pointer, an index, and the power of two that is the index's unit."""
    unit = math.gcd(element.dtype.itemsize, _LARGEST_UNIT)
    return element._storage.address.value, value_of(element._offset * (element.dtype.itemsize // unit), i64), unit


def registers(call: str, name: str, fragment: Any, dtype: DType) -> list[Value]:
    numbers = fragment if isinstance(fragment, tuple | list) else [fragment]
    for number in numbers:
        given = type_of(expect_number(number, f"A register of `{name}` in `gw.cuda.{call}`"))
        if not (given.dtype is dtype or (given.weak and (dtype.is_float or given.dtype.is_integer))):
            advice = " Pack the elements' bits, as `t.view(gw.u32)` and `gw.bitcast` do." * (dtype is u32)
            raise TypeError(f"Here `gw.cuda.{call}` takes {dtype} registers as `{name}`, not {given.dtype}.{advice}")
    return [value_of(number, dtype) for number in numbers]
