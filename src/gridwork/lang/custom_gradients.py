"""Calls of functions that have their own backward function: those of `gw.with_gradient`, and the decompositions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from gridwork.core.layout.symbolic import is_static
from gridwork.core.structs import Record
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import registry
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import F, in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.state import Mark
from gridwork.frontend.values import NUMBERS, Address, Scalar
from gridwork.ir.nodes import Op, PointerType, Value, made_in, walk
from gridwork.ir.ops import is_collective
from gridwork.ir.ops.declaration import TRAITS, Memory
from gridwork.lang.differentiable import PASSES, as_call, values_in
from gridwork.lang.numbers.conversion import settled
from gridwork.lang.tensors.leaves import map_numbers
from gridwork.lang.tensors.values import fits_in_registers


class Custom(NamedTuple):
    """The rule of such a call. Its numbers stand for the operation's operands and results."""

    backward: Any  # Or the name of one in `lib/autodiff/rules/linalg.py`.
    args: tuple[Any, ...]
    out: Any


def map_small(function: Callable[[Any], Any], value: Any, on_large: Callable[[Tensor], Any] = lambda x: x) -> Any:
    """`map_numbers`, of anything at all. Tensors that cannot be in registers go to `on_large`."""

    def is_large(tensor: Tensor) -> bool:
        return tensor.dtype.kind == "V" or not (is_static(*tensor.shape) and fits_in_registers(tensor.shape))

    return map_numbers(function, (value,), lambda tensor: on_large(tensor) if is_large(tensor) else None)[0]


def small_numbers(value: Any) -> list[Any]:
    found: list[Any] = []
    map_small(lambda number: found.append(number) or number, value)  # type: ignore[func-returns-value]
    return found


def _parts_of(value: Any) -> list[Value]:
    """The IR values that place a view."""
    if isinstance(value, Scalar | Address):
        return value.parts if isinstance(value, Scalar) else [value.value]
    composite = registry.find(registry.composites, value)
    parts = value if isinstance(value, tuple) else composite.split(value) if composite else ()
    return [inner for part in parts for inner in _parts_of(part)]


def expect_no_assignments(mark: Mark, what: str) -> None:
    """Keep what has been done since `mark`, unless that changed something from before it."""
    state = active().state
    for cell, value in state.changes(mark).items():
        is_freshness = cell.key is None and len(value) == 1 and value[0] is False
        if state.birth(cell.owner) < mark.serial and not is_freshness:
            raise ValueError(
                f"{what} cannot change an outer variable, a small tensor or an object. Return the new value."
            )
    state.commit(mark)


def writes_outside(ops: list[Op]) -> bool:
    own = made_in(ops)
    writes = (op for op in walk(ops) if TRAITS[op.name].memory is Memory.WRITES or op.name == "effect_call")
    return any(isinstance(x.type, PointerType) and x not in own for op in writes for x in op.operands)


@in_cpython
def call_with_backward(function: Any, backward: Any, args: tuple[Any, ...]) -> Any:
    session = active()
    if not session.is_differentiating:
        return call(function, *args)
    name, views, out = getattr(function, "__name__", "this function"), list[Value](), None
    args = map_small(lambda number: number, args, lambda tensor: views.extend(_parts_of(tensor)) or tensor)  # type: ignore[func-returns-value]

    def evaluate() -> Any:
        nonlocal out
        mark = session.state.begin()
        out = call(function, *args)
        if not isinstance(out, (*NUMBERS, Tensor, Record, tuple)) and not hasattr(out, "__dict__"):
            raise TypeError(f"With `with_gradient`, `{name}` must return numbers, small tensors or structs of them.")
        out = map_numbers(settled, out)
        expect_no_assignments(mark, f"With `with_gradient`, `{name}`")
        return tuple(small_numbers(out))

    found = iter(as_call(name, None, values_in(small_numbers(args)), evaluate, also=views))
    op, out = session.builder.region.ops[-1], map_numbers(lambda _: next(found), out)
    callee = op.attrs["callee"]
    callee.rule = Custom(backward, args, map_numbers(lambda number: number, out))
    if writes_outside(callee.ops) or any(inner.name == "resident" for inner in walk(callee.ops)):
        raise ValueError(
            f"With `with_gradient`, `{name}` cannot write to memory or wait for the grid. Return its results."
        )
    if any(map(is_collective, walk(callee.ops))):
        scopes = [inner.attrs["scope"] for inner in walk(callee.ops) if inner.name == "barrier"]
        scope = "block" if "block" in scopes else next(iter(scopes), None)
        op.name, callee.wait = "effect_call", lambda: scope and active().emit("barrier", scope=scope)
    return out


def has_backward(function: F) -> F:
    """Mark one of the library's functions whose backward function has its name."""

    @in_cpython
    @functools.wraps(function)
    def with_rule(*args: Any) -> Any:
        return call_with_backward(function, function.__name__.strip("_"), args)

    return cast(F, with_rule)


@in_cpython
def nudged(values: Tensor, nudge: Any) -> Tensor:
    """`values`; but `nudge(values)` while a gradient is found that passes through the other results of their call."""
    if not active().is_differentiating:
        return values
    inputs = values_in(small_numbers(values))
    found = iter(as_call("", PASSES, inputs, lambda: tuple(small_numbers(call(nudge, values)))))
    active().builder.region.ops[-1].attrs["callee"].is_nudge = True
    return map_numbers(lambda _: next(found), values)
