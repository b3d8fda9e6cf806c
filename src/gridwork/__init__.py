"""GPU kernels in plain Python, with all of CUDA's control, fast on any device."""

import importlib as _importlib
import typing as _typing

from gridwork import atomic, ops
from gridwork.core.annotations import DYNAMIC, Dim, Static
from gridwork.core.dtypes import bf16, c64, c128, f8e4m3, f8e5m2, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from gridwork.core.dtypes import bool_ as bool
from gridwork.core.errors import BarrierError, CompileError, Error, LaunchError, RaceError, UninitializedError
from gridwork.core.layout import Layout
from gridwork.core.pointer import Pointer
from gridwork.core.target import AUTO, dim3
from gridwork.core.tensor import Tensor
from gridwork.graphs import graph
from gridwork.jit.context import DeviceContext
from gridwork.jit.host_tensors import array, constant
from gridwork.jit.kernel import Kernel, kernel
from gridwork.jit.packages import load
from gridwork.lang.atomics import fence
from gridwork.lang.compile_time import comptime, static, static_assert, target
from gridwork.lang.conversion import bitcast
from gridwork.lang.indices import block_dim, block_idx, global_idx, grid_dim, thread_idx
from gridwork.lang.math.basic import clamp, fma
from gridwork.lang.math.integers import ceildiv, clz, ctz, mulhi
from gridwork.lang.math.powers import rsqrt
from gridwork.lang.memory import local, shared, workspace
from gridwork.lang.ranges import unroll
from gridwork.lib.scopes import barrier, block, grid, thread, warp
from gridwork.runtime.device import Device
from gridwork.runtime.discovery import devices, has_accelerator

if _typing.TYPE_CHECKING:
    from gridwork import cuda, fast, random
    from gridwork.jit.textures import Texture
    from gridwork.jit.timing import benchmark
    from gridwork.ops.dispatch.declaring import implement, op
else:
    _HOMES = {"Texture": "jit.textures", "benchmark": "jit.timing"}
    _HOMES |= dict.fromkeys(["op", "implement"], "ops.dispatch.declaring")

    def __getattr__(name: str) -> object:
        """Import what few programs use when it is first wanted."""
        if name in ("cuda", "fast", "random"):
            return _importlib.import_module(f"gridwork.{name}")
        if name in _HOMES:
            return getattr(_importlib.import_module(f"gridwork.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'gridwork' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022 (grouped by subject)
    "kernel", "Kernel", "DeviceContext", "Device", "devices", "has_accelerator", "dim3", "AUTO", "benchmark",
    "Error", "CompileError", "LaunchError", "RaceError", "UninitializedError", "BarrierError",
    "bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64",
    "f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64", "c64", "c128", "bitcast",
    "Tensor", "Layout", "Pointer", "array", "Dim", "DYNAMIC", "shared", "local", "workspace", "constant", "Texture",
    "thread_idx", "block_idx", "block_dim", "grid_dim", "global_idx",
    "thread", "warp", "block", "grid", "barrier", "fence", "atomic",
    "Static", "static", "static_assert", "comptime", "unroll", "target",
    "ceildiv", "clamp", "fma", "rsqrt", "mulhi", "clz", "ctz", "fast", "random",
    "cuda", "graph", "load", "op", "implement", "ops",
]
# fmt: on
