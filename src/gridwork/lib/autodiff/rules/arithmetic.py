"""The gradients of the IR's own operations on floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gridwork.frontend.session import active
from gridwork.ir.nodes import Op, Value
from gridwork.lib.autodiff.emitting import pure, zero


def scaled(gradient: Value, slope: Value) -> Value:
    """Their product, in which a zero gradient beats a slope that is not finite, as on a path that was not taken."""
    if slope.constant is None or not math.isfinite(slope.constant):
        is_unused = pure("eq", gradient, 0)
        if active().is_differentiating:  # Where the gradient merely passes through zero, its own needs the slope.
            is_unused = pure("and", is_unused, pure("ne", pure("sub", slope, slope), 0))
        slope = pure("select", is_unused, 0, slope)
    if 1 in (slope.constant, gradient.constant):
        return gradient if slope.constant == 1 else slope
    return pure("mul", gradient, slope, contract=True)


def _divide(g: Value, quotient: Value, a: Value, b: Value) -> tuple[Value, ...]:
    inverse = pure("div", 1, b, **{name: True for name in quotient.op.attrs if name == "approximate"})  # type: ignore[union-attr]
    return scaled(g, inverse), scaled(g, pure("neg", pure("mul", quotient, inverse)))


def _select(g: Value, _: Value, condition: Value, *sides: Value) -> tuple[Any, ...]:
    return None, pure("select", condition, g, zero(g.type)), pure("select", condition, zero(g.type), g)


def _magnitude(g: Value, _: Value, x: Value) -> tuple[Value, ...]:
    return (pure("select", pure("eq", x, 0), 0, pure("select", pure("lt", x, 0), pure("neg", g), g)),)


def _extreme(g: Value, chosen: Value, a: Value, b: Value) -> tuple[Value, ...]:
    """Equal numbers share it."""
    share = pure("select", pure("eq", a, b), pure("mul", g, 0.5), g)
    is_lost = pure("ne", chosen, chosen)
    return tuple(pure("select", pure("or", pure("eq", x, chosen), is_lost), share, 0) for x in (a, b))


def _root(g: Value, y: Value, x: Value) -> tuple[Value, ...]:
    return (scaled(g, pure("div", 0.5, y)),)


def _inverse_root(g: Value, y: Value, x: Value) -> tuple[Value, ...]:
    return (scaled(g, pure("div", pure("mul", y, -0.5), x)),)


# Each takes the result's gradient, the result and the operands, and gives the operands' gradients.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, _, a, b: (g, g),
    "sub": lambda g, _, a, b: (g, pure("neg", g)),
    "neg": lambda g, _, x: (pure("neg", g),),
    "mul": lambda g, _, a, b: (scaled(g, b), scaled(g, a)),
    "fused_multiply_add": lambda g, _, a, b, c: (scaled(g, b), scaled(g, a), g),
    "cast": lambda g, _, x: (pure("cast", g, type=x.type),),
    "pin": lambda g, _, x: (g,),
    "div": _divide,
    "select": _select,
    "magnitude": _magnitude,
    "approximate_reciprocal": lambda g, y, x: (scaled(g, pure("neg", pure("mul", y, y))),),
    **dict.fromkeys(["maximum", "minimum", "maximum_number", "minimum_number"], _extreme),
    **dict.fromkeys(["square_root", "approximate_sqrt"], _root),
    **dict.fromkeys(["approximate_rsqrt", "full_range_rsqrt"], _inverse_root),
}


def has_rule(name: str) -> bool:
    return name in _RULES


def reverse(op: Op, seeds: list[Any]) -> tuple[Any, ...]:
    return _RULES[op.name](seeds[0], op.result, *op.operands)
