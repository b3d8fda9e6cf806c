"""Reports what CPython raises while compiling as an error at the user's line."""

from __future__ import annotations

import ast
import inspect
import traceback
from collections.abc import Callable
from typing import Any

from gridwork.core.errors import CompileError, Error
from gridwork.frontend.libraries import is_gridworks
from gridwork.frontend.session import active
from gridwork.frontend.type_hints import signature_of


def blame_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Have CPython run `function`, and report what it raises at the current line."""
    session = active()
    cursor = session.frame, session.node
    try:
        return function(*args, **kwargs)
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, CompileError) and error.location:
            raise
        session.frame, session.node = cursor
        problem = bad_arguments(function, args, kwargs) if isinstance(error, TypeError) else None
        raise session.error(problem or _explain(error)) from error


def _explain(error: Exception) -> str:
    """The message for an exception. gridwork's own code refuses a program with one of only a few types."""
    modules = [frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)]
    if len(modules) == 1 or not is_gridworks(modules[-1]):
        return f"Python raised {type(error).__name__} here, while compiling: {str(error).rstrip('.')}."
    if isinstance(error, Error | TypeError | ValueError | IndexError):
        return str(error)
    return f"gridwork has a bug that this line shows: {error!r}. GRIDWORK_LOG=internals gives its traceback."


def bad_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why `function` cannot take these arguments, or None if it can."""
    for follow_wrapped in (True, False):
        try:
            signature = signature_of(function, follow_wrapped=follow_wrapped)
        except (TypeError, ValueError):
            continue
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            parameters = list(signature.parameters.values())
            return wrong_call(getattr(function, "__name__", ""), str(error), parameters, len(args))
    return None


def wrong_call(name: str, problem: str, parameters: list[inspect.Parameter], given: int) -> str:
    """A message that names the function as the user did, and shows how to call it."""
    frame, node = active().frame, active().node
    if frame and frame.source.is_library:  # It calls the user's function by a name of its own.
        name = "lambda" if name == "<lambda>" else name
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name | ast.Attribute):
        name = ast.unparse(node.func)
        if not any(isinstance(part, ast.Starred) for part in node.args):
            parameters = parameters[max(given - len(node.args), 0) :]  # Leave out `self`.
    stars: dict[Any, str] = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    shown = [stars.get(item.kind, "") + item.name + "=..." * (item.default is not item.empty) for item in parameters]
    return f"`{name}` cannot take these arguments: {problem}. Call it as `{name}({', '.join(shown)})`."
