"""The frontend's entry point."""

import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gridwork.core import settings
from gridwork.core.errors import CompileError
from gridwork.frontend.evaluate import calls, inlining
from gridwork.frontend.flow import control
from gridwork.frontend.session import TOO_DEEP, PathEnded, activate, active
from gridwork.ir.nodes import Op

_RECURSION_LIMIT = 20_000  # Each inlined call takes dozens of Python frames.
lock = threading.RLock()  # Held while compiling or loading code.


@contextmanager
def compiler_lock_and_stack() -> Iterator[None]:
    """Let one thread at a time compile, with a deep stack. The collector would only go over the IR again and again."""
    with lock:
        limit, collects = sys.getrecursionlimit(), gc.isenabled()
        gc.disable()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        except CompileError as error:
            if settings.logs("internals"):
                raise
            raise type(error)(error.message, error.location) from None  # Our own frames would bury the user's.
        except RecursionError:
            raise CompileError(TOO_DEEP) from None
        finally:
            sys.setrecursionlimit(limit)
            if collects:
                gc.enable()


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
