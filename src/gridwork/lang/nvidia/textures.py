"""The hardware's texture unit."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import f32, u64
from gridwork.frontend.registry import native
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.lang.numbers.conversion import value_of


@native
def has_texture_unit() -> bool:
    target = active().target
    return "sample" in target.native and not target.interpreted


@native
def sample_in_hardware(handle: Any, coordinates: Any) -> tuple[Any, ...]:
    operands = [value_of(handle, u64), *(value_of(coordinate, f32) for coordinate in coordinates)]
    return tuple(map(scalar, active().emit("sample", operands, [f32] * 4).results))
