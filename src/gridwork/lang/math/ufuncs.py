"""NumPy's ufuncs, and its other elementwise functions. Each is given its meaning on numbers here."""

from __future__ import annotations

import cmath
import math
import operator
from typing import Any

import numpy as np

from gridwork.core.aliases import Number
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import builtin, replaces
from gridwork.frontend.values import NUMBERS
from gridwork.lang.math import numpy_functions
from gridwork.lang.numbers.complex_numbers import is_real
from gridwork.lang.numbers.conversion import expect_number

_LIKE_MATH = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arctan2
    arcsinh arccosh arctanh hypot fabs copysign isnan isinf isfinite degrees radians ldexp frexp modf nextafter
    gcd lcm"""
_OF_THEIR_OWN = """add multiply divide reciprocal float_power fmod absolute sign signbit heaviside spacing bitwise_count
    maximum minimum fmax fmin floor ceil trunc rint logaddexp logaddexp2 logical_and logical_or logical_xor"""

_MEANINGS: dict[str, Any] = {
    **{name: getattr(math, name.replace("arc", "a")) for name in _LIKE_MATH.split()},
    **{name: getattr(numpy_functions, name) for name in _OF_THEIR_OWN.split()},
    "subtract": operator.sub,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "divmod": divmod,
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "square": lambda x: x * x,
    "conjugate": lambda z: z.conjugate(),
    "deg2rad": math.radians,
    "rad2deg": math.degrees,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "logical_not": operator.not_,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_COMPLEX_MEANINGS: dict[str, Any] = {
    **{name: getattr(cmath, name.replace("arc", "a"), None) for name in _LIKE_MATH.split()},
    "exp2": lambda z: cmath.exp(z * math.log(2)),
    "expm1": numpy_functions.complex_expm1,
    "log2": lambda z: cmath.log(z) / math.log(2),
    "log1p": numpy_functions.complex_log1p,
}


def _hand_over(protocol: str, operands: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    """Let an operand that is not a number answer, as NumPy does."""
    for operand in operands:
        if not isinstance(operand, NUMBERS) and (method := getattr(operand, protocol, None)):
            answer = method(*args, **kwargs) if isinstance(operand, Tensor) else call(method, *args, **kwargs)
            if answer is not NotImplemented:
                return answer
    return NotImplemented


def _define_ufunc(name: str) -> None:
    ufunc = getattr(np, name)

    @builtin(ufunc)
    def rule(*args: Any, **kwargs: Any) -> Any:
        args = tuple(call(np.asarray, value) if type(value) in (tuple, list) else value for value in args)
        out = kwargs.get("out")
        outputs = out if isinstance(out, tuple) else (out,)
        answer = _hand_over("__array_ufunc__", (*args, *outputs), ufunc, "__call__", *args, **kwargs)
        if answer is not NotImplemented:
            return answer
        dtype = kwargs.pop("dtype", None)
        if kwargs or len(args) != ufunc.nin:
            raise TypeError(f"On numbers, `np.{name}` takes {ufunc.nin} of them, and no option but `dtype`.")
        numbers = [expect_number(value, f"`np.{name}`") for value in args]
        if dtype is not None:
            numbers = [call(as_dtype(dtype), number) for number in numbers]
        if all(map(is_real, numbers)) or name not in _COMPLEX_MEANINGS:
            return call(_MEANINGS[name], *numbers)
        if _COMPLEX_MEANINGS[name] is None:
            raise TypeError(f"`np.{name}` is not defined on complex numbers.")
        return call(_COMPLEX_MEANINGS[name], *numbers)


def _define_function(function: Any, meaning: Any) -> None:
    @builtin(function)
    def rule(*args: Any, **kwargs: Any) -> Any:
        kinds = tuple({type(value) for value in args if not isinstance(value, NUMBERS)})
        answer = _hand_over("__array_function__", args, function, kinds, args, kwargs)
        if answer is not NotImplemented:
            return answer
        return call(meaning, *(expect_number(value, f"`np.{function.__name__}`") for value in args), **kwargs)


@replaces(np.clip)
def _clip(a: Number, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        if bound is not None:
            a = limit(a, bound)
    return a


for _name in _MEANINGS:
    _define_ufunc(_name)
for _name in ("where", "around", "angle", "sinc", "isclose", "nan_to_num"):
    _define_function(getattr(np, _name), getattr(numpy_functions, _name))
_define_function(np.round, numpy_functions.around)
_define_function(np.real, lambda z: z.real)
_define_function(np.imag, lambda z: z.imag)
