"""The primitives through which threads cooperate. `lib/scopes/` is built on them."""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, bool_, i64, u32
from gridwork.frontend import merge
from gridwork.frontend.calls import call
from gridwork.frontend.registry import native
from gridwork.frontend.session import active
from gridwork.frontend.values import Scalar, describe, scalar, type_of
from gridwork.ir.nodes import PointerType, Region
from gridwork.lang.conversion import settled, value_of
from gridwork.lang.operators import truth
from gridwork.lang.tensors import as_message


@native
def synchronise(scope: str) -> None:
    active().emit("barrier", scope=scope)


@native
def need_whole(scope: str) -> None:
    active().emit("whole_scope", scope=scope)


@native
def need_residency() -> None:
    active().emit("resident")


@native
def is_interpreted() -> bool:
    return active().target.interpreted


def _ask_the_passes(question: str, **attrs: Any) -> Any:
    """True is always a safe answer, and is the interpreter's, which has no passes."""
    return is_interpreted() or scalar(active().emit(question, types=[bool_], **attrs).result)


@native
def may_have_returned(or_failed: bool = False) -> Any:
    """False only where every thread of the block surely gets, unless it fails; with `or_failed`, even then."""
    return _ask_the_passes("may_be_partial", or_failed=or_failed)


@native
def may_follow_a_return() -> Any:
    """False only if no thread of the grid can take a `return` without all the others. Even `check` is told."""
    return scalar(active().emit("may_be_partial", types=[bool_], in_grid=True).result)


@native
def must_wait(*key: Any) -> Any:
    """The condition for an `if` around a barrier. It is false straight after another with the same key."""
    return _ask_the_passes("must_wait", key=tuple(part.value if isinstance(part, Scalar) else part for part in key))


@native
def require(condition: Any, *message: Any) -> None:
    """Unlike an `assert`, this lets the thread go on, so that none is left waiting for it."""
    if condition is not True:
        site = active().add_site(ValueError, *(piece for part in message for piece in as_message(part)))
        active().emit("require", [value_of(condition, bool_)], site=site)


@native
def at_start(function: Any) -> Any:
    """What `function()` gives. Every thread calls it once, before the kernel's own code."""
    session = active()
    if function not in session.memo:
        with session.builder.inside(own := Region()):  # What it asks to have done at the start goes before it.
            session.memo[function] = call(function)
        session.prologue.ops += own.ops
    return session.memo[function]


@native
def at_exit(function: Any, *args: Any) -> None:
    """Have each thread call `function(*args)` as it ends, however it does. For use under `at_start`."""
    session = active()
    place = session.frame, session.node

    def farewell() -> None:
        session.frame, session.node = place
        call(function, *args)

    session.farewells.append(farewell)


@native
def without_ending_threads(way: str, function: Any, *args: Any) -> None:
    """Call `function`. If it could end a thread, the kernel is compiled again, with `way` among its regrets."""
    session = active()
    ops = session.builder.region.ops
    start = len(ops)
    try:
        call(function, *args)
    finally:
        added = Region()
        added.ops = ops[start:]
        if any(op.name == "exit" for op in added.walk()):
            session.regrets.add(way)


@native
def type_of_number(number: Any) -> DType:
    return type_of(settled(number)).dtype


@native
def read_lane(value: Any, lane: Any, scope: str = "warp") -> Any:
    """`value`, a number or a tuple or struct of numbers, as lane `lane` (0 to 31) of this warp has it."""
    session, path = active(), merge.Path({}, first_serial=0)
    form = merge.form_of(value, path)
    parts = merge.flatten(form, value, path)
    if isinstance(form, merge.Conflict) or any(isinstance(part.type, PointerType) for part in parts):
        raise TypeError(f"A shuffle moves numbers, and tuples or structs of them, but not {describe(value)}.")
    source = value_of(lane, i64)
    moved = iter([session.emit("shuffle", [part, source], [part.type], scope=scope).result for part in parts])
    return merge.rebuild(form, lambda _: next(moved), as_copy=True)


@native
def vote(flag: Any, scope: str = "warp") -> Any:
    """The bits of lanes outside `scope` mean nothing."""
    return scalar(active().emit("ballot", [value_of(truth(flag), bool_)], [u32], scope=scope).result)
