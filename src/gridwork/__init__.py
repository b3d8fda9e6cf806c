"""GPU kernels in plain Python, with all of CUDA's control, fast on any device."""

import importlib as _importlib
import typing as _typing

from gridwork import atomic, ops
from gridwork.core.dtypes import bf16, c64, c128, f8e4m3, f8e5m2, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from gridwork.core.dtypes import bool_ as bool
from gridwork.core.errors import BarrierError, CompileError, Error, LaunchError, RaceError, UninitializedError
from gridwork.core.layout.layout import Layout
from gridwork.core.target import AUTO, dim3
from gridwork.core.tensor.annotations import DYNAMIC, Dim, Static
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import graph
from gridwork.host.context import DeviceContext
from gridwork.host.operations import HostOperations as _HostOperations
from gridwork.host.operations import array, constant
from gridwork.jit.kernel import Kernel, kernel
from gridwork.lang.math.basic import clamp, fma
from gridwork.lang.math.integers import ceildiv, clz, ctz, mulhi
from gridwork.lang.math.powers import rsqrt
from gridwork.lang.numbers.conversion import bitcast
from gridwork.lang.python.compile_time import comptime, static, static_assert, target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import local, shared, workspace
from gridwork.lang.tensors.operations import KernelOperations as _KernelOperations
from gridwork.lang.tensors.storage import KernelStorage as _KernelStorage
from gridwork.lang.threads.atomics import fence
from gridwork.lang.threads.indices import block_dim, block_idx, global_idx, grid_dim, thread_idx
from gridwork.lib.scopes import barrier, block, grid, thread, warp
from gridwork.packages import load
from gridwork.runtime.arrays import view_of as _view_of
from gridwork.runtime.device import Device
from gridwork.runtime.discovery import devices, has_accelerator
from gridwork.runtime.storage import DeviceStorage as _DeviceStorage

if _typing.TYPE_CHECKING:
    from gridwork import cuda, fast, random, spatial
    from gridwork.gradients.api import checkpoint, grad, stop_gradient, value_and_grad, vjp, with_gradient
    from gridwork.host.textures import Texture
    from gridwork.host.timing import benchmark
    from gridwork.lib.tiles.build.tile import Tile, scan
    from gridwork.ops.dispatch.declaring import implement, op
    from gridwork.tuner.autotune import autotune
else:
    _HOMES = {"Texture": "host.textures", "benchmark": "host.timing", "autotune": "tuner.autotune"}
    _HOMES |= dict.fromkeys(["Tile", "scan"], "lib.tiles.build.tile")
    _HOMES |= dict.fromkeys("grad value_and_grad vjp with_gradient stop_gradient checkpoint".split(), "gradients.api")
    _HOMES |= dict.fromkeys(["op", "implement"], "ops.dispatch.declaring")

    def __getattr__(name: str) -> object:
        """Import what few programs use when it is first wanted."""
        if name in ("cuda", "fast", "random", "spatial"):
            return _importlib.import_module(f"gridwork.{name}")
        if name in _HOMES:
            return getattr(_importlib.import_module(f"gridwork.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'gridwork' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# A tensor's methods are carried out by higher layers than its class is in. These three lines are the only way up.
_DeviceStorage.operations = _HostOperations()
_KernelStorage.operations = _KernelOperations()
Tensor._adopt = _view_of

__version__ = "0.1.0"

# fmt: off
__all__ = [  # noqa: RUF022 (grouped by subject)
    "kernel", "Kernel", "DeviceContext", "Device", "devices", "has_accelerator", "dim3", "AUTO", "benchmark",
    "Error", "CompileError", "LaunchError", "RaceError", "UninitializedError", "BarrierError",
    "bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64",
    "f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64", "c64", "c128", "bitcast",
    "Tensor", "Layout", "Pointer", "array", "Dim", "DYNAMIC", "shared", "local", "workspace", "constant", "Texture",
    "thread_idx", "block_idx", "block_dim", "grid_dim", "global_idx",
    "thread", "warp", "block", "grid", "barrier", "fence", "atomic", "Tile", "scan",
    "Static", "static", "static_assert", "comptime", "unroll", "target",
    "ceildiv", "clamp", "fma", "rsqrt", "mulhi", "clz", "ctz", "fast", "random",
    "grad", "value_and_grad", "vjp", "with_gradient", "stop_gradient", "checkpoint",
    "cuda", "graph", "autotune", "load", "op", "implement", "ops", "spatial",
]
# fmt: on
