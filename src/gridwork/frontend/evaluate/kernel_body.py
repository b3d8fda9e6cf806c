"""The frontend's entry point."""

import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gridwork.frontend.evaluate import calls, inlining
from gridwork.frontend.flow import control
from gridwork.frontend.session import PathEnded, activate, active
from gridwork.ir.nodes import Op


def evaluate_body(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Emit `function(*args, **kwargs)` as all that a thread does."""
    session = active()
    with suppress(PathEnded):
        if isinstance(function, types.FunctionType):
            inlining.inline_function(function, args, kwargs, is_kernel=True)
        elif calls.call(function, *args, **kwargs) is not None:
            raise session.error("A kernel cannot return a value. Write it to a tensor that is an argument.")
        control.end_thread()
    if not session.builder.region.terminated:
        session.builder.append(Op("unreachable"))


def evaluate_kernel(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], finishers: list[Callable[[], None]]
) -> None:
    """Fill the active session's function with the IR of `function(*args, **kwargs)`. `finishers` may add to it."""
    session = active()
    evaluate_body(function, args, kwargs)
    for finish in finishers:
        finish()
    with activate(None):
        session.evaluations.finish()
