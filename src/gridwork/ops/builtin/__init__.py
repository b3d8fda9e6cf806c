"""The built-in ops' references: host functions that check arguments, and launch what is in `kernels/`."""

import functools
import importlib
from typing import Any

from gridwork.runtime.memory import OPERATIONS

UFUNCS = """add subtract multiply divide floor_divide remainder fmod power float_power negative positive absolute fabs
    sign reciprocal square sqrt cbrt exp exp2 expm1 log log2 log10 log1p logaddexp logaddexp2 sin cos tan arcsin arccos
    arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh hypot degrees radians deg2rad rad2deg floor ceil trunc rint
    maximum minimum fmax fmin copysign signbit heaviside ldexp nextafter spacing isnan isinf isfinite conjugate gcd lcm
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift bitwise_count logical_and logical_or logical_xor
    logical_not equal not_equal less less_equal greater greater_equal""".split()
ALIASES = {
    "abs": "absolute",
    "mod": "remainder",
    "pow": "power",
    "true_divide": "divide",
    "conj": "conjugate",
    "bitwise_not": "invert",
    **{name.replace("arc", "a"): name for name in UFUNCS if name.startswith("arc")},
}
_MODULES = {
    "products": ["matmul"],
    "reductions": ["sum", "prod", "mean", "min", "max", "argmin", "argmax", "any", "all"],
    "scans": ["cumsum"],
    "normalising": ["softmax"],
    "sorting": ["sort", "argsort", "sort_pairs"],
    "fourier": ["fft", "ifft"],
    "copies": ["contiguous"],
    "elementwise": ["where", "clip", "round", *UFUNCS],
}
_IMPLEMENTATIONS = {"opencl": ("products", "scans", "normalising", "sorting")}  # For other targets.
NAMES = {name: module for module, names in _MODULES.items() for name in names}


@functools.cache  # A tensor's `@` and `.sum()` come here at each call.
def load(name: str) -> Any:
    name = ALIASES.get(name, name)
    reference = importlib.import_module(f"{__name__}.{NAMES[name]}")
    for package, modules in _IMPLEMENTATIONS.items():
        if NAMES[name] in modules:
            importlib.import_module(f"gridwork.ops.{package}.{NAMES[name]}")
    return getattr(reference, name)


OPERATIONS.update(
    reduce=lambda tensor, name, axis, keepdims: load(name)(tensor, axis, keepdims=keepdims),
    matmul=lambda tensor, a, b: load("matmul")(a, b),
)
