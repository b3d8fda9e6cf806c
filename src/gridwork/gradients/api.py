"""`gw.grad` and its kin. Each has one meaning on the host, and another in a kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gridwork.core.errors import also_builtin
from gridwork.frontend.registry import builtin, in_cpython, replaces
from gridwork.frontend.values import Closure, Method, to_python
from gridwork.gradients import checkpoints, custom, running
from gridwork.lang.custom_gradients import call_with_backward
from gridwork.lib.autodiff import functions

F = TypeVar("F", bound=Callable[..., Any])
Function = Callable[..., Any]


def grad(function: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Function:
    """The function that gives the gradient of `function`, which gives one float, for the arguments in `argnums`.

    A gradient has its argument's structure. With `has_aux`, `function` gives a pair, whose second item is passed on.
    """
    return _named(_grad(function, argnums, has_aux), function)


def value_and_grad(function: Function, argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Function:
    """As `grad`, but it gives a pair: the result of `function`, and the gradient."""
    return _named(_value_and_grad(function, argnums, has_aux), function)


def vjp(function: Function, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """The result of `function(*args)`, and a function from its gradient to a tuple of the arguments' gradients.

    An argument with no floats in it has None.
    """
    return running.vjp(_callable(function, "vjp"), args, {}, range(len(args)), is_once=False)


def stop_gradient(value: Any) -> Any:
    """The same numbers, arrays or structs, with no gradient."""
    return running.stop_gradient(value)


def with_gradient(backward: Function) -> Callable[[F], F]:
    """Give a function its own gradient: `backward(out_gradient, out, *args)` gives one for each argument, or None."""
    _callable(backward, "with_gradient")

    def decorate(function: F) -> F:
        return cast(F, functools.wraps(function)(_with_gradient(backward)(_callable(function, "with_gradient"))))

    return decorate


def checkpoint(function: F) -> F:
    """The same host function. For a gradient it is run again, so that what it overwrites need not be kept."""
    _callable(function, "checkpoint")

    @functools.wraps(function)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoints.call_again_later(function, args, kwargs)

    return cast(F, checkpointed)


def _named(derived: Function, function: Function) -> Function:
    return functools.update_wrapper(derived, function, ("__name__", "__qualname__"), ())


# The following are kernel code too.


@replaces(value_and_grad)
def _value_and_grad(function: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    _callable(function, "grad")

    def both(*args: Any, **kwargs: Any) -> Any:
        out, gradients = _differentiate(function, _places(argnums, len(args)), has_aux, args, kwargs)
        return out, gradients if isinstance(argnums, tuple | list) else gradients[0]

    return both


@replaces(grad)
def _grad(function: Function, argnums: Any = 0, has_aux: bool = False) -> Function:
    both = _value_and_grad(function, argnums, has_aux)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        out, found = both(*args, **kwargs)
        return (found, out[1]) if has_aux else found

    return gradient


@replaces(with_gradient)
def _with_gradient(backward: Function) -> Function:
    def decorate(function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            return _call_with_backward(function, backward, _by_position(function, args, kwargs))

        return call

    return decorate


@in_cpython
def _callable(function: Any, name: str) -> Any:
    if not (callable(function) or isinstance(function, Closure | Method)):
        raise also_builtin(TypeError, f"`gw.{name}` takes a function, not a {type(function).__name__}.")
    return function


@in_cpython
def _places(argnums: Any, count: int) -> tuple[int, ...]:
    places = to_python(tuple(argnums) if isinstance(argnums, tuple | list) else (argnums,))
    if not all(isinstance(at, int) and -count <= at < count for at in places):
        raise also_builtin(TypeError, f"`argnums` is {argnums!r}, but the call has {count} positional arguments.")
    return tuple(at % count for at in places)


@in_cpython
def _by_position(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All of its arguments, defaults too, as its backward function gets them."""
    if inspect.isfunction(function):
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        raise also_builtin(TypeError, f"With `with_gradient`, `{next(iter(kwargs))}` must be passed by position.")
    return args


_differentiate, _call_with_backward = running.value_and_grad, custom.call_with_backward
replaces(_differentiate)(functions.value_and_grad)
replaces(_call_with_backward)(call_with_backward)
replaces(stop_gradient)(functions.stop_gradient)


@builtin(vjp)
def _vjp(function: Function, *args: Any) -> Any:
    return functions.vjp(_callable(function, "vjp"), args)


@builtin(checkpoint, checkpoints.call_again_later)
def _checkpoint(*args: Any) -> Any:
    raise TypeError("`gw.checkpoint` is for the host. In a kernel, loops are checkpointed without being asked.")
