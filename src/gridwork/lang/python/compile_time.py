"""Asking for values while compiling."""

from __future__ import annotations

import ast
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from gridwork.core.aliases import Bool
from gridwork.core.dtypes import i64
from gridwork.core.layout.symbolic import known
from gridwork.core.structs import Record
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend import objects, registry
from gridwork.frontend.evaluate import messages
from gridwork.frontend.evaluate.expressions import Expressions
from gridwork.frontend.own_attributes import ANY
from gridwork.frontend.registry import builtin, in_cpython
from gridwork.frontend.session import Frame, SessionVar, activate, active
from gridwork.frontend.values import UNBOUND, Scalar, Text, decode, is_run_time, to_python
from gridwork.lang.numbers.conversion import cast
from gridwork.lang.python.operators import truth
from gridwork.passes.analyses.launch_slice import dependencies

_results = SessionVar[dict[Any, tuple[Any, Any]]](dict)  # Of `comptime`, each with the variables that key it.
_codes = SessionVar[dict[Any, types.CodeType]](dict)


def why_not_static(number: Scalar) -> str:
    """The end of a sentence that says what `number` depends on, and what to do about it."""
    names = active().parameter_names
    sources = dependencies(number.value)
    if sources is None:
        return "is computed as the kernel runs. Compute it from constants and `gw.Static[...]` parameters."
    for value in sources:
        if value in active().function.extents:
            return f"depends on the shape of `{names[value]}`. Wrap it in `gw.static(...)`, to compile for each size."
        if value in names:
            name = names[value]
            if not name.isidentifier():
                return f"depends on `{name}`. Write `gw.static({name})`, which compiles the kernel once for each value."
            return (
                f"depends on the argument `{name}`. Declare it as `{name}: gw.Static[int]`, which compiles the "
                "kernel once for each value."
            )
    return "depends on the launch's shape. Wrap it in `gw.static(...)`, to compile for each shape."


@in_cpython
def static(value: Any) -> Any:
    """The value that a size or a scalar argument has in this launch. The kernel is compiled once for each."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(static, value))
    if not isinstance(known(value), Scalar):
        return value
    session, parts = active(), []
    for part in value.parts:
        expression = session.slicer.expression(part)
        if expression is None:
            raise ValueError(
                "`gw.static` takes a size or a scalar argument, but this is computed as the kernel runs. "
                "Compute it on the host, and pass it as an argument."
            )
        try:
            parts.append(expression.evaluate(*session.argument_values))
        except (KeyError, TypeError):
            raise ValueError(
                "`gw.static` needs an example argument here, and `compile` was given only a type."
            ) from None
        session.launch_guards[expression] = parts[-1]
    if value.dtype.is_complex:
        number = complex(*parts)
    else:
        number = parts[0] if value.value.type is value.dtype else decode(parts[0], value.dtype)
    return number if value.type.weak or value.dtype is i64 else cast(value.dtype, number)


@in_cpython
def static_assert(condition: Bool, message: Any = "") -> None:
    """Stop compiling unless `condition`, which must be known while compiling, holds."""
    holds = truth(condition)
    if isinstance(holds, Scalar):
        raise ValueError(
            f"`gw.static_assert` needs a condition known while compiling, but this one {why_not_static(holds)}"
        )
    if not holds:
        pieces = message.pieces if isinstance(message, Text) else messages.format_value(message)
        text = "".join(piece if isinstance(piece, str) else repr(piece.number) for piece in pieces)
        raise ValueError(f"A static assertion failed{': ' if text else '.'}{text}")


def comptime(expression: Any, /) -> Any:
    """Evaluate an expression in CPython while compiling. The kernel is compiled again if its value would change."""
    return expression  # On the host, it has been evaluated already.


@builtin(comptime)
def _evaluate_in_cpython(evaluator: Any, node: ast.expr | None = None) -> Any:
    """The frontend passes its evaluator and the argument's syntax; or, where the call is indirect, the value."""
    if not isinstance(node, ast.expr):
        return evaluator
    session, results, variables = active(), _results.get(), _variables_for(evaluator, node)
    key = (node, evaluator.frame.function, *((name, _identity(value)) for name, value in variables.items()))
    if key not in results:
        function, can_repeat = _as_function(evaluator.frame, node, variables), all(map(_is_lasting, variables.values()))
        with activate(None):
            results[key] = variables, _with_constant_arrays(session.evaluations.run(function, can_repeat))
    return _with_new_lists(results[key][1])


def _variables_for(evaluator: Expressions, node: ast.expr) -> dict[str, Any]:
    """The value of each of the kernel's own variables that `node` reads."""
    children = list(ast.walk(node))
    inner = {child.id for child in children if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store)}
    inner |= {child.arg for child in children if isinstance(child, ast.arg)}
    variables = {}
    for child in children:
        if isinstance(child, ast.Name) and child.id not in variables and (frame := evaluator.owner_of(child.id)):
            value = to_python(frame.variables.get(child.id, UNBOUND))
            if _has_no_value_yet(value):
                if child.id not in inner:
                    problem = f"`gw.comptime` runs in Python, where `{child.id}` has no value yet"
                    raise evaluator.error(child, f"{problem}. Use only what is known while compiling.")
            elif value is not UNBOUND:
                variables[child.id] = value
    return variables


def _as_function(frame: Frame, node: ast.expr, variables: dict[str, Any]) -> Callable[[], Any]:
    """`lambda: node`, with the globals and the closure of the function that it is written in."""
    host, evaluations = frame.function, active().evaluations
    cells = dict(zip(host.__code__.co_freevars, host.__closure__ or (), strict=True))
    cells |= {name: evaluations.keep_private(types.CellType(value)) for name, value in variables.items()}
    for value in variables.values():
        if type(value) is list:  # A copy.
            evaluations.keep_private(value)
    key = (node, *cells)
    if key not in _codes.get():
        outer: Any = ast.parse(f"lambda {', '.join(cells)}: lambda: 0", mode="eval")
        outer.body.body.body = node
        maker = eval(compile(outer, frame.source.file, "eval"), {})
        _codes.get()[key] = maker(*cells).__code__
    code = _codes.get()[key]
    function = types.FunctionType(code, host.__globals__, closure=tuple(cells[name] for name in code.co_freevars))
    return evaluations.keep_private(function)


def _is_made_here(value: Any) -> bool:
    return active().state.owns(value) and not isinstance(value, list)


def _fields_of(value: Any) -> list[Any]:
    return [getattr(value, name, None) for name in objects.field_names(value)]


def _has_no_value_yet(value: Any) -> bool:
    active().look_for_attribute(value, ANY)
    if isinstance(value, tuple | list):
        return any(map(_has_no_value_yet, (*value, *getattr(value, "__dict__", {}).values())))
    return any(map(_has_no_value_yet, _fields_of(value))) if _is_made_here(value) else is_run_time(value)


def _is_lasting(value: Any) -> bool:
    """Whether this will be as it is now when the kernel has been compiled. Its lists are copies."""
    if isinstance(value, tuple | list | dict):
        return all(map(_is_lasting, value.values() if isinstance(value, dict) else value))
    return not _is_made_here(value) and not isinstance(value, Tensor | Pointer | Record)


def _identity(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value), *map(_identity, value), *map(_identity, getattr(value, "__dict__", {}).items())
    if _is_made_here(value):
        return id(value), *map(_identity, _fields_of(value))
    return repr(value) if isinstance(value := known(value), int | float | complex | str | range) else id(value)


def _with_constant_arrays(value: Any) -> Any:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return np.ndarray(value.shape, value.dtype, value.tobytes())
    if type(value) is dict:
        return {key: _with_constant_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_constant_arrays, value)) if type(value) in (list, tuple) else value


def _with_new_lists(value: Any) -> Any:
    """`value` with its lists copied, since the kernel may change them, and CPython's are kept for the next use."""
    return type(value)(map(_with_new_lists, value)) if type(value) in (list, tuple) else value


registry.unevaluated.add(id(comptime))


class _Target:
    """What the kernel is being compiled for."""

    _described_by_repr = True

    @property
    @in_cpython
    def kind(self) -> str:
        """Such as "cuda", "cpu" or "opencl". On `check:sm_89` it is "cuda"."""
        return active().target.apparent_kind

    @property
    @in_cpython
    def arch(self) -> str:
        """The architecture, such as "sm_90" or "znver4"."""
        return active().target.arch

    @property
    @in_cpython
    def _capability(self) -> int:
        return active().target.capability

    def __repr__(self) -> str:
        return "gw.target"


target = _Target()
