"""The built-in ops. Each folder has a family's host functions, which check arguments and launch, and its kernels."""

import functools
import importlib
from typing import Any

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
    "bitwise_invert": "invert",
    "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift",
    "concatenate": "concat",
    "transpose": "permute_dims",
    **{name.replace("arc", "a"): name for name in UFUNCS if name.startswith("arc")},
}
OPERATORS = {  # The op behind each of `operator`'s functions, where its name differs.
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "power", "and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "neg": "negative"},
    **{"lshift": "left_shift", "rshift": "right_shift", "pos": "positive", "abs": "absolute", "eq": "equal"},
    **{"ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}
_MODULES = {
    "matmul.ops": ["matmul"],
    "rows.reductions": ["sum", "prod", "mean", "min", "max", "argmin", "argmax", "any", "all"],
    "scan.ops": ["cumsum", "cumprod"],
    "rows.softmax": ["softmax"],
    "sort.ops": ["sort", "argsort", "sort_pairs"],
    "fft.ops": ["fft", "ifft"],
    "copy.ops": ["contiguous"],
    "elementwise.ops": ["where", "clip", "round", *UFUNCS],
    "creation.ops": """asarray from_dlpack astype empty zeros ones full empty_like zeros_like ones_like full_like arange
        linspace eye tril triu meshgrid""".split(),
    "shapes.views": """reshape ravel permute_dims matrix_transpose swapaxes moveaxis expand_dims squeeze flip unstack
        broadcast_to broadcast_arrays diagonal real imag""".split(),
    "shapes.copies": ["concat", "stack", "tile", "repeat", "roll", "diff"],
    "gather.ops": ["take", "take_along_axis", "scatter_add", "nonzero", "flatnonzero", "compress"],
    "rows.statistics": ["var", "std", "count_nonzero", "vecdot"],
    "matmul.contractions": ["tensordot", "dot", "outer", "trace"],
    "scan.cumulative": ["cumulative_sum", "cumulative_prod"],
    "sort.searching": "searchsorted isin topk unique unique_all unique_counts unique_inverse unique_values".split(),
    "fft.derived": "rfft irfft hfft ihfft fftn ifftn rfftn irfftn fftfreq rfftfreq fftshift ifftshift".split(),
}
NAMES = {name: module for module, names in _MODULES.items() for name in names}
_ONE_STEP = ("scan.ops", "rows.softmax", "sort.ops", "fft.ops")
FUSED = {name for name, module in NAMES.items() if module not in _ONE_STEP}  # Graphs see inside these.
FUNCTIONS = {  # These are no ops, and cannot be overridden.
    "map": "elementwise.ops",
    **dict.fromkeys("result_type can_cast isdtype finfo iinfo broadcast_shapes".split(), "creation.datatypes"),
}
# On OpenCL no block may wait for another, and a shuffle may cost a barrier. These register as a vendor's would.
OPENCL = "gridwork.opencl"
_FOR_OPENCL = {
    "matmul.ops": "matmul.opencl",
    "scan.ops": "scan.opencl",
    "sort.ops": "sort.opencl",
}


@functools.cache  # A tensor's `@` and `.sum()` come here at each call.
def load(name: str) -> Any:
    name = ALIASES.get(name, name)
    module = NAMES.get(name) or FUNCTIONS[name]
    references = importlib.import_module(f"{__name__}.{module}")
    if module in _FOR_OPENCL:
        importlib.import_module(f"{__name__}.{_FOR_OPENCL[module]}")
    return getattr(references, name)
