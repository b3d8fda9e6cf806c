"""`gw.op` and `gw.implement`."""

from __future__ import annotations

import functools
import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from gridwork.core.errors import also_builtin
from gridwork.core.spelling import suggestion
from gridwork.frontend import registry as kernel_calls
from gridwork.frontend.type_hints import signature_of
from gridwork.jit.kernel import Kernel
from gridwork.ops.dispatch import choice, explaining, places, registry, signatures
from gridwork.ops.dispatch.registry import POLICIES, REFERENCE, Implementation, Op, Origin
from gridwork.ops.dispatch.signatures import Function


def op(
    name: str,
    *,
    samples: Callable[[], Any] | None = None,
    rtol: float | None = None,
    atol: float = 0,
    overrides: str = "open",
) -> Callable[[Function], Any]:
    """Make a host function an op, which other packages can implement. Its body is the reference.

    `samples()` gives tuples of arguments, on which `gridwork ops verify` holds implementations to `rtol` and `atol`.
    `overrides` says when another package's implementation runs: "open", "opt-in" (where the user picks it) or
    "sealed" (never). The result has `name`, `reference` and `explain(*args)`.
    """
    origin = _origin_of_caller()
    _expect_name(name, 'An op\'s name, as in `@gw.op("acme.fft")`,')
    if name.startswith("gridwork.") and origin.package != "gridwork":
        raise also_builtin(ValueError, f"Names such as {name!r} are for built-in ops. Replace one with `gw.implement`.")
    if overrides not in POLICIES:
        advice = suggestion(str(overrides), POLICIES)
        raise also_builtin(ValueError, f"`overrides` is one of {POLICIES}, not {overrides!r}.{advice}")
    if samples is not None and not callable(samples):
        raise also_builtin(TypeError, "`samples` must be a function that gives tuples of arguments.")
    expect_tolerances(rtol, atol)

    def declare(reference: Function) -> Any:
        _expect_host_function(reference, "An op")
        try:
            signature = signature_of(reference)
        except ValueError:
            raise also_builtin(TypeError, f"{reference!r} has no signature. Wrap it in a Python function.") from None
        record = Op(name, reference, signature, origin, overrides, samples, rtol, atol)
        registry.add_op(record)
        return _as_function(record)

    return declare


def expect_tolerances(rtol: Any, atol: Any) -> None:
    for tolerance in (0 if rtol is None else rtol, atol):
        if not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
            raise also_builtin(ValueError, f"`rtol` and `atol` must be numbers of 0 or more, not {tolerance!r}.")


def _as_function(record: Op) -> Any:
    function: Any
    if record.owner == "gridwork":
        dispatcher = choice.Dispatcher(record)
        function, reference = (
            signatures.by_position(record.signature, x) for x in (dispatcher, dispatcher.by_reference)
        )
        functools.update_wrapper(reference, record.reference)
    else:
        function = signatures.with_packed_arguments(record.signature, functools.partial(choice.dispatch, record))
        reference = record.reference
    functools.update_wrapper(function, record.reference)
    function.name, function.reference = record.name, reference
    function.explain = signatures.with_packed_arguments(record.signature, functools.partial(explaining.explain, record))
    function.explain.__qualname__ = f"{function.__qualname__}.explain"
    function.explain.__doc__ = "Which implementation these arguments would get, and why each other one would not."

    @kernel_calls.builtin(function)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{record.name} is an op, which runs on the host. A kernel cannot call it.")

    return function


def implement(
    op: Any,
    *,
    name: str | None = None,
    target: Any = None,
    when: Function | None = None,
    approximate: bool = False,
    configs: Any = None,
) -> Callable[[Any], Any]:
    """Offer a callable as an implementation of an op, which need not have been imported.

    It is a candidate on devices that match `target`, for calls whose arguments satisfy `when`. An `approximate` one
    runs only where the user picks it. `configs` lists dicts of further keywords for `gridwork ops tune` to try.
    """
    origin = _origin_of_caller()
    op_name = op.name if callable(op) and hasattr(op, "explain") else op
    _expect_name(op_name, 'The op\'s name, as in `@gw.implement("acme.fft")`,')
    if op_name.startswith("gridwork.") and choice.find_op(op_name) is None:
        raise also_builtin(ValueError, f"There is no op {op_name!r}.{suggestion(op_name, choice.known_op_names())}")
    if when is not None and not callable(when):
        raise also_builtin(TypeError, f"`when` must be a function of the op's arguments, not {when!r}.")
    targets, choices = places.as_targets(target), _as_configs(configs)

    def declare(function: Any) -> Any:
        _expect_host_function(function, "An implementation")
        own = f"{origin.package}.{getattr(function, '__name__', '')}" if name is None else name
        _expect_name(own, "An implementation's `name=`")
        if own == REFERENCE:
            raise also_builtin(ValueError, f"{REFERENCE!r} is the name of the op's own body. Choose another.")
        registry.add_implementation(
            Implementation(op_name, own, function, origin, targets, when, bool(approximate), choices)
        )
        return function

    return declare


def _origin_of_caller() -> Origin:
    """Who declares a thing, and not who wrote its function, which may be any library's."""
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__") or "__main__"
    if module == "__main__":  # As under `python -m`.
        module = getattr(frame.f_globals.get("__spec__"), "name", module)
    return Origin(module, frame.f_code, frame.f_lineno)


def _expect_name(name: Any, what: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[\w+-]+([.:/][\w+-]+)*", name):
        kind = ValueError if isinstance(name, str) else TypeError
        raise also_builtin(kind, f"{what} must be words joined by dots, not {name!r}.")


def _expect_host_function(function: Any, what: str) -> None:
    if isinstance(function, Kernel):
        raise also_builtin(
            TypeError,
            f"{what} is called on the host, and the kernel `{function.__name__}` needs the sizes of its launch. "
            f"Give a function that launches it, or `{function.__name__}[grid, block]`.",
        )
    if not callable(function):
        raise also_builtin(TypeError, f"{what} must be callable, not {function!r}.")


def _as_configs(configs: Any) -> tuple[dict[str, Any], ...]:
    if configs is None:
        return ({},)
    items = list(configs) if hasattr(configs, "__iter__") else []
    if not items or not all(isinstance(item, Mapping) and all(map(_is_setting, item.items())) for item in items):
        raise also_builtin(
            TypeError,
            '`configs` is a list of dicts such as {"block": 128}. A tuning file must hold their values, so those are '
            f"ints, floats, bools, strings or tuples of them. It cannot be {configs!r}.",
        )
    return tuple(map(dict, items))


def _is_setting(item: tuple[Any, Any]) -> bool:
    key, value = item
    if type(value) in (tuple, list):
        return all(_is_setting((key, part)) for part in value)
    return isinstance(key, str) and type(value) in (int, float, bool, str)
