"""Passes an op's arguments on to functions whose parameters need not be spelt as the op's are.

Everything is called in one way: with all of the op's parameters, positionally unless they are keyword-only.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple

Function = Callable[..., Any]
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_STARS: dict[Any, str] = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


class Adapted(NamedTuple):
    call: Function
    left_out: tuple[str, ...]  # The op's optional parameters that the function lacks.


def shown(parameters: Signature) -> str:
    plain = [item.replace(annotation=item.empty) for item in parameters.parameters.values()]
    return str(Signature(plain))


def _define(op: Signature, expression: str, names: dict[str, Any]) -> Function:
    """A function with the op's parameters. Python binds arguments ten times faster than `inspect` does."""
    parameters = list(op.parameters.values())
    bare = Signature([Parameter(item.name, item.kind) for item in parameters])
    names["__name__"] = __name__  # So that a warning passes over its frame.
    exec(compile(f"def call{bare}: return {expression}", "<gridwork op>", "exec"), names)
    function = names["call"]
    optional = [item for item in parameters if item.default is not item.empty]
    function.__defaults__ = tuple(item.default for item in optional if item.kind in _POSITIONAL)
    function.__kwdefaults__ = {item.name: item.default for item in optional if item.kind is item.KEYWORD_ONLY}
    return function


def _as_passed(item: Parameter) -> str:
    return f"{item.name}={item.name}" if item.kind is item.KEYWORD_ONLY else _STARS.get(item.kind, "") + item.name


def _packed(op: Signature) -> str:
    """Source for the arguments as a tuple and a dict."""
    items = op.parameters.values()
    positional = [f"{_as_passed(item)}," for item in items if item.kind < item.KEYWORD_ONLY]
    named = [f"{item.name!r}: {item.name}" for item in items if item.kind is item.KEYWORD_ONLY]
    named += [_as_passed(item) for item in items if item.kind is item.VAR_KEYWORD]
    return f"({' '.join(positional)}), {{{', '.join(named)}}}"


def with_packed_arguments(op: Signature, function: Function) -> Function:
    """Takes what the op takes, and gives `function(args, kwargs)`."""
    return _define(op, f"__function({_packed(op)})", {"__function": function})


def by_position(op: Signature, plans: Any) -> Function:
    """Takes what the op takes, and passes it all to `plans.call`."""
    return _define(op, f"__plans.call({', '.join(op.parameters)})", {"__plans": plans})


def has_defaults(op: Signature, names: Collection[str]) -> Function:
    """A test of whether a call leaves these parameters as they are."""
    defaults = {name: op.parameters[name].default for name in names}
    tests = (f"__is_same({name}, __defaults[{name!r}])" for name in names)
    return _define(op, " and ".join(tests), {"__is_same": _is_same, "__defaults": defaults})


def _is_same(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and type(value) in (int, float, str) and value == default)


def adapt(op: Signature, function: Function, omissible: Collection[str], extra: Mapping[str, Any]) -> Adapted:
    """`function`, with the keywords `extra`, as one that is called as the op is. A TypeError says why it cannot be."""
    if clash := extra.keys() & op.parameters.keys():
        raise TypeError(f"its config sets `{min(clash)}`, which is the op's own parameter")
    left_out: list[str]
    usual = [_as_passed(item) for item in op.parameters.values()]
    try:
        own = signature(function)
    except (TypeError, ValueError):  # Some compiled functions do not say what they take.
        passed, left_out = usual, []
    else:
        passed, left_out = _match(op, own, omissible, extra)
        keywords = dict.fromkeys([*(text.partition("=")[0] for text in passed if "=" in text), *extra])
        own.bind(*(text for text in passed if text.isidentifier()), **keywords)
    if passed == usual and not extra:
        return Adapted(function, ())
    call = f"__function({', '.join([*passed, '**__extra'] if extra else passed)})"
    return Adapted(_define(op, call, {"__function": function, "__extra": dict(extra)}), tuple(left_out))


def _match(op: Signature, own: Signature, omissible: Collection[str], extra: Collection[str]) -> tuple[Any, Any]:
    """Pass each parameter by its name if the function has that name, and otherwise by its place."""
    kinds = {item.kind for item in own.parameters.values()}
    places = [item.name for item in own.parameters.values() if item.kind in _POSITIONAL]
    named = {item.name for item in own.parameters.values() if item.kind in _NAMED}
    passed, left_out, in_order = [], [], True
    for place, item in enumerate(op.parameters.values()):
        name = item.name
        if item.kind in _STARS:
            if item.kind not in kinds or (item.kind is item.VAR_POSITIONAL and not in_order):
                raise TypeError(f"it does not take `{_as_passed(item)}`")
            passed.append(_as_passed(item))
            continue
        if place < len(places):
            is_renamed = name not in named and places[place] not in op.parameters and places[place] not in extra
            has_place = places[place] == name or is_renamed
        else:
            has_place = Parameter.VAR_POSITIONAL in kinds and name not in named
        in_order = in_order and has_place and item.kind in _POSITIONAL
        if in_order:
            passed.append(name)
        elif name in named or Parameter.VAR_KEYWORD in kinds:
            passed.append(f"{name}={name}")
        elif name in omissible:
            left_out.append(name)
        else:
            raise TypeError(f"it does not take `{name}`")
    return passed, left_out
