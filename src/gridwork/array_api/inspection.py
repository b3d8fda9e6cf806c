"""What the namespace says of itself."""

from __future__ import annotations

from typing import Any

from gridwork import ops
from gridwork.core import dtypes
from gridwork.core.dtypes import DType
from gridwork.core.promotion import promote
from gridwork.ops.builtin.creation.datatypes import default_float
from gridwork.ops.builtin.operands import queue_on
from gridwork.runtime import discovery
from gridwork.runtime.device import Device

STANDARD_TYPES = {item.numpy_name: item for item in dtypes.ALL if not item.is_float or item.bits >= 32}


class Info:
    """What `__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        """Which of the standard's optional behaviours there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        """Where a new array goes: the current context's device."""
        return queue_on(None).device

    def devices(self) -> list[Device]:
        """This machine's devices, and the current one."""
        return list(dict.fromkeys([*discovery.devices(), self.default_device()]))

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        """The types of new arrays. They are NumPy's, on a device that has `f64`."""
        real = default_float(queue_on(device).device)
        floats = {"real floating": real, "complex floating": promote(real, dtypes.c64)}
        return floats | {"integral": dtypes.i64, "indexing": dtypes.i64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's types that a device has, by name."""
        widest = default_float(queue_on(device).device)
        usable = {
            name: item for name, item in STANDARD_TYPES.items() if item.real is not dtypes.f64 or item.real is widest
        }
        return {name: item for name, item in usable.items() if kind is None or ops.isdtype(item, kind)}
