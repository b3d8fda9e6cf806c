"""GPU kernels in plain Python, with all of CUDA's control, fast on any device."""

import importlib as _importlib
import typing as _typing

from gridwork.core.dtypes import bf16, c64, c128, f8e4m3, f8e5m2, f16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64
from gridwork.core.dtypes import bool_ as bool
from gridwork.core.errors import BarrierError, CompileError, Error, LaunchError, RaceError, UninitializedError
from gridwork.core.layout.layout import Layout
from gridwork.core.locking import lock as _lock
from gridwork.core.rounding import ceildiv
from gridwork.core.target import AUTO, dim3
from gridwork.core.tensor.annotations import DYNAMIC, Dim, Static
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.storage import Storage as _Storage
from gridwork.core.tensor.tensor import Tensor

if _typing.TYPE_CHECKING:
    from gridwork import atomic, cuda, fast, ops, random, spatial
    from gridwork.gradients.api import checkpoint, grad, stop_gradient, value_and_grad, vjp, with_gradient
    from gridwork.graphs import graph
    from gridwork.host.context import DeviceContext
    from gridwork.host.operations import array, constant
    from gridwork.host.textures import Texture
    from gridwork.host.timing import benchmark
    from gridwork.jit.kernel import Kernel, kernel
    from gridwork.lang.math.basic import clamp, fma
    from gridwork.lang.math.integers import clz, ctz, mulhi
    from gridwork.lang.math.powers import rsqrt
    from gridwork.lang.numbers.conversion import bitcast
    from gridwork.lang.python.compile_time import comptime, static, static_assert, target
    from gridwork.lang.python.ranges import unroll
    from gridwork.lang.tensors.allocation import local, shared, workspace
    from gridwork.lang.threads.atomics import fence
    from gridwork.lang.threads.indices import block_dim, block_idx, global_idx, grid_dim, thread_idx
    from gridwork.lib.scopes import barrier, block, grid, thread, warp
    from gridwork.lib.tiles.build.tile import Tile, scan
    from gridwork.ops.dispatch.declaring import implement, op
    from gridwork.packages import load
    from gridwork.runtime.device import Device
    from gridwork.runtime.discovery import devices, has_accelerator
    from gridwork.tuner.autotune import autotune
else:
    _MODULES = ("atomic", "cuda", "fast", "ops", "random", "spatial")
    _NAMES_IN = {
        "gradients.api": "checkpoint grad stop_gradient value_and_grad vjp with_gradient",
        "graphs": "graph",
        "host.context": "DeviceContext",
        "host.operations": "array constant",
        "host.textures": "Texture",
        "host.timing": "benchmark",
        "jit.kernel": "Kernel kernel",
        "lang.math.basic": "clamp fma",
        "lang.math.integers": "clz ctz mulhi",
        "lang.math.powers": "rsqrt",
        "lang.numbers.conversion": "bitcast",
        "lang.python.compile_time": "comptime static static_assert target",
        "lang.python.ranges": "unroll",
        "lang.tensors.allocation": "local shared workspace",
        "lang.threads.atomics": "fence",
        "lang.threads.indices": "block_dim block_idx global_idx grid_dim thread_idx",
        "lib.scopes": "barrier block grid thread warp",
        "lib.tiles.build.tile": "Tile scan",
        "ops.dispatch.declaring": "implement op",
        "packages": "load",
        "runtime.device": "Device",
        "runtime.discovery": "devices has_accelerator",
        "tuner.autotune": "autotune",
    }
    _HOMES = {name: home for home, names in _NAMES_IN.items() for name in names.split()}

    def __getattr__(name: str) -> object:
        """Import each part when it is first wanted. A kernel that is in the cache needs none of the language."""
        if name not in _HOMES and name not in _MODULES:
            raise AttributeError(f"module 'gridwork' has no attribute {name!r}")
        module = _import(_HOMES.get(name, name))
        globals()[name] = value = getattr(module, name) if name in _HOMES else module
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


def _import(home: str) -> _typing.Any:
    """Threads that began on the language's modules at different places would each find the other's half made."""
    name = f"gridwork.{home}"
    with _lock:
        if not home.startswith(("jit.", "runtime.")):
            _importlib.import_module("gridwork.lang")
        return _importlib.import_module(name)


# A tensor's methods are carried out by higher layers than its class is in. This is the only way up.
class _HostOperations:
    def __get__(self, storage: object, kind: type) -> _typing.Any:
        operations = _import("runtime.storage").DeviceStorage.operations = _import("host.operations").HostOperations()
        return operations


def _adopt(array: object) -> Tensor:
    Tensor._adopt = _import("runtime.arrays").view_of
    return Tensor._adopt(array)


_Storage.operations, Tensor._adopt = _typing.cast(_typing.Any, _HostOperations()), _adopt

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
