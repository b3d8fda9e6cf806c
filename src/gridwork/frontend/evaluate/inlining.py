"""Compiles a call by evaluating the function's body in place."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import types
from contextlib import nullcontext
from typing import Any

from gridwork.frontend import objects, source, type_hints
from gridwork.frontend.blame import wrong_call
from gridwork.frontend.evaluate import attributes, foreign, statements
from gridwork.frontend.evaluate.generators import Consumer, Generator
from gridwork.frontend.flow import control
from gridwork.frontend.session import Frame, active
from gridwork.frontend.state import Variables
from gridwork.frontend.values import Closure

MAX_DEPTH = 100
MAX_RECURSIVE_CALLS = 16_384  # Recursion that forks can stay shallow, and still never end in practice.


def inline_function(
    function: types.FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], is_kernel: bool = False
) -> Any:
    session = active()
    try:
        file, node = source.find(function)
    except source.SourceUnavailable as problem:
        raise session.error(str(problem)) from None
    session.guards.function(function)
    frame = Frame(file, function.__code__.co_name, file.liveness(node).local_names, function, None, session.location())
    # A wrapper made with `functools.wraps` carries annotations that are not its own.
    written = {} if file.is_library or hasattr(function, "__wrapped__") else type_hints.annotations_of(function)
    around = type_hints.locals_around(function) if written else {}
    for text in written.values():
        if isinstance(text, str) and text not in around and text in file.variables_around(node):
            raise session.error(type_hints.lost(text))
    annotations = {name: attributes.resolve(text, function.__globals__, around) for name, text in written.items()}
    defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
    return _run(frame, node, _bind(frame.name, node.args, args, kwargs, *defaults), annotations, is_kernel)


def inline_closure(closure: Closure, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer, node = closure.frame, closure.node
    name = getattr(node, "name", "<lambda>")
    frame = Frame(
        outer.source, name, outer.source.liveness(node).local_names, outer.function, outer, active().location()
    )
    bound = _bind(name, node.args, args, kwargs, closure.defaults, closure.keyword_defaults)
    return _run(frame, node, bound, closure.annotations, is_kernel=False)


def _run(frame: Frame, node: Any, arguments: dict[str, Any], annotations: dict[str, Any], is_kernel: bool) -> Any:
    session, first_yield = active(), frame.source.liveness(node).first_yield
    if is_kernel:
        session.frame, session.node = frame, first_yield or node
    if isinstance(node, ast.AsyncFunctionDef):
        raise session.error(f"`{frame.name}` is `async`, which is not part of the kernel language. Use a plain `def`.")
    if not first_yield:
        return _inline(frame, node, arguments, annotations, is_kernel)
    if is_kernel:
        raise session.error("A kernel cannot yield. Write to a tensor, or loop over this generator in another kernel.")
    return Generator(
        lambda consumer: _inline(dataclasses.replace(frame), node, arguments, annotations, False, consumer)
    )


def _inline(
    frame: Frame,
    node: Any,
    arguments: dict[str, Any],
    annotations: dict[str, Any],
    is_kernel: bool,
    consumer: Consumer | None = None,
) -> Any:
    session, liveness = active(), frame.source.liveness(node)
    cursor = (None, None) if is_kernel else (session.frame, session.node)
    frame.calling = cursor[0]
    callers = len(session.calls)
    if not frame.source.is_library:
        _count_call(node, tuple(arguments.values()))
        for value in arguments.values():
            session.growth.check_size(value)

    def body(label: control.Label | None) -> Any:
        # The variables are made inside the label, so that merging its exits skips them.
        frame.variables = Variables()
        evaluator = statements.Statements(frame, liveness, label, annotations.get("return"), consumer)
        frame.variables.update(arguments)
        for name, value in arguments.items() if annotations else ():
            if dtype := type_hints.annotated_dtype(annotations.get(name)):
                frame.fixed_types[name] = dtype
                frame.variables[name] = attributes.as_annotated(value, dtype)
        return evaluator.run_body(node, is_kernel)

    try:
        if is_kernel:
            return body(None)
        since = session.shared_count
        site = frame.caller and (frame.caller.file, frame.caller.line, frame.caller.start, frame.caller.end)
        with nullcontext() if frame.source.is_library else session.growth.call(node, site):
            live = consumer.hints.live if consumer else control.EVERYTHING
            result = control.labelled(body, live) if liveness.returns_early else body(None)
        if session.shared_count > since and not consumer:
            session.frame, session.node = cursor
            session.emit("call_end", since=since)
        return result
    finally:
        del session.calls[callers:]
        session.frame, session.node = cursor


def _count_call(function: ast.AST, arguments: tuple[Any, ...]) -> None:
    session = active()
    is_recursive = function in session.calls
    session.recursive_calls += is_recursive
    if len(session.calls) > MAX_DEPTH or session.recursive_calls > MAX_RECURSIVE_CALLS:
        is_deep = len(session.calls) > MAX_DEPTH
        limit = f"are nested more than {MAX_DEPTH} deep" if is_deep else f"recur over {MAX_RECURSIVE_CALLS:,} times"
        other = "have Python compute it with `gw.comptime(...)`" if foreign.is_known(arguments) else "keep a stack"
        raise session.error(
            f"Calls {limit}. Every call is inlined, so recursion must end on values that are known while compiling. "
            f"Write it as a loop, or {other}."
        )
    session.calls.append(function)


def _bind(
    name: str,
    spec: ast.arguments,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    defaults: tuple[Any, ...],
    keyword_defaults: dict[str, Any],
) -> dict[str, Any]:
    positional = [arg.arg for arg in spec.posonlyargs + spec.args]
    bound = dict(zip(positional, args, strict=False))
    if len(args) == len(positional) and not (kwargs or spec.vararg or spec.kwonlyargs or spec.kwarg):
        return bound

    def error(problem: str) -> Exception:
        return active().error(wrong_call(name.strip("_"), problem, _parameters(spec), len(args)))

    if spec.vararg:
        bound[spec.vararg.arg] = tuple(args[len(positional) :])
    elif len(args) > len(positional):
        raise error("too many positional arguments")
    by_keyword = [arg.arg for arg in spec.args + spec.kwonlyargs]
    extra = {}
    for key, value in kwargs.items():
        if key in by_keyword and key in bound:
            raise error(f"`{key}` is given twice")
        if key in by_keyword:
            bound[key] = value
        elif spec.kwarg:
            extra[key] = value
        else:
            raise error(f"it has no keyword `{key}`")
    if spec.kwarg:
        bound[spec.kwarg.arg] = extra
    fallbacks = dict(zip(positional[::-1], defaults[::-1], strict=False)) | keyword_defaults
    for key in positional + by_keyword:
        if key not in bound:
            if key not in fallbacks:
                raise error(f"`{key}` is missing")
            bound[key] = objects.lift(fallbacks[key])
    return bound


def _parameters(spec: ast.arguments) -> list[inspect.Parameter]:
    make = inspect.Parameter
    positional = spec.posonlyargs + spec.args
    optional = [*positional[len(positional) - len(spec.defaults) :], *spec.kwonlyargs]
    groups = [
        (positional, make.POSITIONAL_OR_KEYWORD),
        ([spec.vararg] if spec.vararg else [], make.VAR_POSITIONAL),
        (spec.kwonlyargs, make.KEYWORD_ONLY),
        ([spec.kwarg] if spec.kwarg else [], make.VAR_KEYWORD),
    ]
    return [make(x.arg, kind, default=... if x in optional else make.empty) for args, kind in groups for x in args]
