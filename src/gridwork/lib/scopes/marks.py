"""What scopes tell `lib/autodiff/` about their calls, while those are being differentiated."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import ceildiv, maximum
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar, type_of
from gridwork.lang.differentiable import PASSES, as_call, values_in
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.leaves import leaves_of


class Reduction(NamedTuple):
    """The rule of a scope's `sum`, `min` or `max` of numbers like these."""

    scope: Any
    name: str
    numbers: tuple[Any, ...]


@in_cpython
def combined(scope: Any, value: Any, op: Any, commutes: bool, name: str = "") -> Any:
    """`scope._combine`. Any `op` of floats that has no `name` is differentiated step by step."""
    numbers = leaves_of(value) if active().is_differentiating else ()
    has_floats = any(type_of(number).dtype.kind in "fc" for number in numbers)
    if not numbers or (has_floats and not name):
        return call(scope._combine, value, op, commutes)
    rule, inputs = (Reduction(scope, name, numbers), values_in(numbers)) if has_floats else (PASSES, [])

    def evaluate() -> Any:
        found = call(scope._combine, value, op, commutes)
        return (False, None, found[2]) if has_floats else found

    return as_call(name, rule, inputs, evaluate, wait=lambda: call(scope._wait))


def _names(scope: Any, by: Any) -> tuple[str, str] | None:
    unit = "thread" if by is None else by._scope
    is_plain = not scope._is_part and {scope._scope, unit} <= {"grid", "block", "warp", "thread"}
    return (scope._scope, unit) if is_plain and scope._scope != unit else None


@in_cpython
def share_start(scope: Any, by: Any, start: Int, first: Int, end: Int, units: Int) -> Any:
    """`start`, at which this thread's share of `range(first, end)` begins. Each index goes to one of the `units`."""
    if (names := _names(scope, by)) is None:
        return start
    most = ceildiv(maximum(end - first, 0), maximum(units, 1))
    operands = [value_of(number, i64) for number in (start, first, end, most)]
    return scalar(active().builder.pure("share_start", *operands, scope=names))


@in_cpython
def share_indices(scope: Any, by: Any, indices: tuple[Int, ...], axes: Any, loops: int) -> Any:
    """`indices`, which the innermost `loops` loops give to this thread's unit alone, and only once."""
    if not active().is_differentiating or (names := _names(scope, by)) is None:
        return indices
    pure, bounds = active().builder.pure, [value_of(end, i64) for axis in axes for end in (axis.start, axis.stop)]
    return tuple(
        scalar(pure("share_index", value_of(index, i64), *bounds, scope=names, axis=axis, loops=loops))
        for axis, index in enumerate(indices)
    )
