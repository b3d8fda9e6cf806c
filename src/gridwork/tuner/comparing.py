"""How far one run's results are from another's."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import find_dtype
from gridwork.core.errors import LaunchError
from gridwork.graphs.reach.objects import is_array
from gridwork.ops.dispatch.messages import describe
from gridwork.runtime import arrays

_RTOL_BY_BITS = {8: 0.25, 16: 2e-2, 32: 1e-5, 64: 1e-10}


class Difference(NamedTuple):
    excess: float  # The error over what is allowed, so at most 1 for a match.
    error: float  # Over the reference's largest magnitude.
    detail: str


_SAME = Difference(0, 0, "")


def holds_arrays(value: Any) -> bool:
    return hasattr(value, "shape") or isinstance(value, tuple | list | dict)


def on_host(value: Any) -> Any:
    """`value` with each array in it, of any library and device, as a NumPy array of its own."""
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [on_host(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | numbers.Number):
        return np.array(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return on_host({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    try:
        tensor = arrays.as_tensor(value)
    except LaunchError:
        return np.array(value)
    if tensor is not None:
        return tensor.numpy()
    if type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__") and not callable(value):
        # No two are equal, so its arrays stand for it.
        return {name: on_host(item) for name, item in vars(value).items() if is_array(item)}
    return value


def difference(found: Any, expected: Any, rtol: float | None, atol: float, path: str = "") -> Difference:
    """The worst of the differences between two values that `on_host` gave."""
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        parts = [(f"{path}[{key!r}]" if path else key, found[key], expected[key]) for key in expected]
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        parts = [(f"{path}[{place}]", *pair) for place, pair in enumerate(zip(found, expected, strict=True))]
    elif isinstance(expected, np.ndarray) and isinstance(found, np.ndarray) and expected.shape == found.shape:
        return _between_arrays(found, expected, rtol, atol, path)
    elif not holds_arrays(expected) and not holds_arrays(found) and found == expected:
        return _SAME
    else:
        return Difference(math.inf, math.inf, f"{path} is {describe(found)}, not {describe(expected)}")
    return max((difference(a, b, rtol, atol, label) for label, a, b in parts), default=_SAME)


def _between_arrays(found: np.ndarray, expected: np.ndarray, rtol: float | None, atol: float, path: str) -> Difference:
    """Floats are held to the scale of the whole array, since rounding spreads over it. Other types must be equal."""
    differs = np.asarray((found != expected) & ((found == found) | (expected == expected)))
    if not differs.any():
        return _SAME
    dtype = find_dtype(expected.dtype)
    if dtype is None or find_dtype(found.dtype) is None:
        errors, scale, allowed = np.where(differs, math.inf, 0), 1.0, 0.0
    else:
        wide = np.complex128 if "c" in (dtype.kind, found.dtype.kind) else np.float64
        a, b = found.astype(wide), expected.astype(wide)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.where(differs, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf), 0)
        scale = float(np.max(np.abs(b), initial=0, where=np.isfinite(b)))
        if dtype.kind in "fc":
            allowed = atol + (_RTOL_BY_BITS[dtype.real.bits] if rtol is None else rtol) * scale
        else:
            errors, allowed = np.maximum(errors, differs * 1e-3), 0  # Large integers may round to one float.
    index = np.unravel_index(np.argmax(errors), errors.shape)
    worst, place = float(errors[index]), f"[{', '.join(map(str, index))}]" if index else ""
    excess = worst / allowed if allowed else math.inf if math.isinf(worst) else 2 + worst / (scale or 1)
    detail = f"{path} has {found[index]!s}{place and ' at '}{place}, not {expected[index]!s}"
    return Difference(excess, worst / (scale or 1), detail)
