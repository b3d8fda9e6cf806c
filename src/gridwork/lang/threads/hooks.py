"""Library code that every thread runs before the kernel's own, or as it ends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from gridwork.core.aliases import Int
from gridwork.core.layout.symbolic import known
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Scalar, scalar
from gridwork.ir.builder import clone
from gridwork.ir.nodes import Region
from gridwork.lang.differentiable import differentiating
from gridwork.lang.threads.indices import pinned, pinned_rank
from gridwork.passes.analyses.launch_slice import dependencies

T = TypeVar("T")

prologue = SessionVar(Region)
start_results = SessionVar[dict[Callable[[], Any], Any]](dict)  # Of each function that `at_start` has called.
lowerings = SessionVar[dict[Callable[[], None], None]](dict)  # Each turns a library's own IR into threads' code.
_exit_hooks = SessionVar[list[tuple[Any, ...]]](list)  # (Frame, node, function, arguments).


@in_cpython
def at_start(function: Callable[[], T]) -> T:
    """What `function()` gives. Every thread calls it once, before the kernel's own code."""
    results = start_results.get()
    if function not in results:
        # What it asks to have done at the start goes before it. A pinned rank belongs to later code.
        with pinned_rank.holding(None), differentiating(False), active().builder.inside(own := Region()):
            results[function] = call(function)
        prologue.get().ops += own.ops
    return results[function]


@in_cpython
def once_at_start(number: Int) -> Int:
    """`number`, worked out before the kernel's own code if it depends only on the launch."""
    steps = dependencies(number.value) if isinstance(known(number), Scalar) else None
    if not steps:
        return known(number)
    renamed: dict[Any, Any] = {}
    prologue.get().ops += [clone(step.op, renamed) for step in steps if step.op]
    with active().builder.inside(prologue.get()):  # Or an optimiser would take it back to where it is used.
        return pinned(scalar(renamed.get(number.value, number.value)))


@in_cpython
def at_exit(function: Callable[..., None], *args: Any) -> None:
    """Have each thread call `function(*args)` as it ends, however it does. For use under `at_start`."""
    _exit_hooks.get().append((active().frame, active().node, function, args))


def lower_libraries() -> None:
    for lower in lowerings.get():
        lower()


def attach() -> None:
    """Put the prologue and the exit hooks into the kernel, once its own code has been evaluated."""
    session, hooks = active(), _exit_hooks.get()
    body = session.function.body
    for region in [body, *(region for op in body.walk() for region in op.regions)] if hooks else ():
        if region.ops and region.ops[-1].name == "exit":
            with session.builder.inside(last := Region()):
                for frame, node, function, args in hooks:
                    session.frame, session.node = frame, node
                    call(function, *args)
            region.ops[-1:-1] = last.ops
    body.ops[:0] = prologue.get().ops
