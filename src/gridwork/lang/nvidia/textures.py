"""The hardware's texture unit."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import f32, u64
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.lang.numbers.conversion import value_of


@in_cpython
def has_texture_unit() -> bool:
    target = active().target
    return "sample" in target.intrinsics and not target.interpreted


@in_cpython
def sample_in_hardware(handle: Any, coordinates: Any) -> tuple[Any, ...]:
    operands = [value_of(handle, u64), *(value_of(coordinate, f32) for coordinate in coordinates)]
    return tuple(map(scalar, active().emit("sample", operands, [f32] * 4).results))
