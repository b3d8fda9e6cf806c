"""NumPy's ufuncs, `where`, `clip` and `round`. Each element gets what the same call gives in a kernel."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from gridwork.core.caches import Cache
from gridwork.core.errors import also_builtin
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.launch.plans import Plans
from gridwork.jit.launch.tables import OPERAND, OPTION, OUT, Token
from gridwork.jit.specs import StaticSpec
from gridwork.ops.builtin import UFUNCS, operands, samples
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.dispatch import registry
from gridwork.ops.dispatch.choice import Operand
from gridwork.ops.dispatch.declaring import op

_tokens = Cache(256)


@op("gridwork.where", samples=samples.matrices(bool, "f4", "f4"))
def where(condition: Operand, x: Operand, y: Operand, /) -> Tensor:
    """`x` where the condition holds, and `y` elsewhere."""
    return arithmetic.apply(np.where, (condition, x, y), None)


@op("gridwork.clip", samples=samples.matrices("f4", "f4", "f4"))
def clip(a: Operand, a_min: Operand = None, a_max: Operand = None, out: Any = None) -> Any:
    """`a` kept within bounds, of which one may be None."""
    if a_min is None and a_max is None:
        raise also_builtin(ValueError, "`clip` needs `a_min`, `a_max` or both.")
    if a_min is None or a_max is None:
        return (
            arithmetic.apply(np.minimum, (a, a_max), out)
            if a_min is None
            else arithmetic.apply(np.maximum, (a, a_min), out)
        )
    return arithmetic.apply(np.clip, (a, a_min, a_max), out)


@op("gridwork.round", samples=samples.matrices("f4"))
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """To that many decimals, with halves going to the even neighbour."""
    return arithmetic.apply(_rounding(operands.integer("`decimals`", decimals)), (a,), out)


def map(function: Any, /, *tensors: Any, out: Any = None) -> Any:
    """`function` of each element, with broadcasting. It is kernel code that takes numbers and gives one."""
    if not callable(function) or not isinstance(function, Hashable) or not tensors:
        raise also_builtin(TypeError, "`map` takes a function, and then at least one array.")
    spec = StaticSpec(function)  # It has the values in the function's closure.
    token = _tokens.get(spec) or _tokens.put(spec, Token(function))
    token.value = function
    return _plans_of_maps(len(tensors)).call(token, out, *tensors)


def _map(token: Token, out: Any, *tensors: Any) -> Any:
    return arithmetic.apply(token.value, tensors, out)


@functools.cache
def _plans_of_maps(count: int) -> Plans:
    return Plans(_map, [OPTION, OUT, *[OPERAND] * count])


@functools.lru_cache
def _rounding(decimals: int) -> Any:
    return lambda value: np.round(value, decimals)


def _declare(name: str) -> Any:
    ufunc = getattr(np, name)

    def unary(x: Any, /, out: Any = None) -> Any:
        return arithmetic.apply(ufunc, (x,), out)

    def binary(x1: Operand, x2: Operand, /, out: Any = None) -> Any:
        return arithmetic.apply(ufunc, (x1, x2), out)

    reference: Any = unary if ufunc.nin == 1 else binary
    reference.__name__ = reference.__qualname__ = name
    reference.__doc__ = f"`np.{name}` of each element, with broadcasting."
    loops = (types.partition("->")[0] for types in ufunc.types)
    types = next((loop for loop in loops if loop[0] == "f"), "i" * ufunc.nin)
    return op(f"gridwork.{name}", samples=samples.matrices(*types))(reference)


def __getattr__(name: str) -> Any:
    """There are many, so each is made when it is first wanted."""
    if name not in UFUNCS:
        raise AttributeError(name)
    with registry.lock:
        return globals().get(name) or globals().setdefault(name, _declare(name))
