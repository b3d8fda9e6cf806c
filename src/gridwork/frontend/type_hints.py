"""Reads annotations, and says which element type one fixes, if any."""

from __future__ import annotations

import inspect
import sys
import types
import typing
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from gridwork.core.dtypes import DType, find_dtype

_defined_among: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

# From Python 3.14, annotations are evaluated when they are read. One that names what only a type checker imports must
# not spoil the others.
if sys.version_info >= (3, 14):
    import annotationlib

    def annotations_of(owner: Any) -> dict[str, Any]:
        written = annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
        return {name: _value_or_text(annotation) for name, annotation in written.items()}

    def signature_of(function: Any, *, follow_wrapped: bool = True) -> inspect.Signature:
        lenient = annotationlib.Format.FORWARDREF
        found = inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=lenient)
        parameters = [item.replace(annotation=_value_or_text(item.annotation)) for item in found.parameters.values()]
        return found.replace(parameters=parameters)

    def _value_or_text(annotation: Any) -> Any:
        if not isinstance(annotation, annotationlib.ForwardRef):
            return annotation
        try:
            return annotation.evaluate()
        except Exception:
            return annotation.__forward_arg__

else:
    annotations_of, signature_of = inspect.get_annotations, inspect.signature


def make_readable(value: Any) -> None:
    """Turn the annotations that cannot be evaluated into text, for a library that reads `__annotations__` itself."""
    if isinstance(value, type | types.FunctionType):
        try:
            getattr(value, "__annotations__", None)
        except NameError:
            value.__annotations__ = annotations_of(value)


def annotated_dtype(annotation: Any) -> DType | None:
    """`int` and `float` fix no type: they mean weak."""
    if isinstance(annotation, DType):
        return annotation
    is_numpy = isinstance(annotation, np.dtype) or (isinstance(annotation, type) and issubclass(annotation, np.generic))
    is_foreign = type(annotation).__module__.partition(".")[0] in ("torch", "numba")
    return find_dtype(annotation) if is_numpy or is_foreign else None


def resolve(annotation: Any, namespace: dict[str, Any], local_names: dict[str, Any] | None = None) -> Any:
    """An annotation's value. One that cannot be worked out means nothing, as in Python."""
    for _ in range(2):  # A quoted annotation is quoted twice under `from __future__ import annotations`.
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        try:
            annotation = eval(annotation, namespace, local_names)
        except Exception:
            return None
    return annotation


def namespace_of(kind: type) -> dict[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def remember_locals(function: types.FunctionType) -> None:
    """Keep the types that are variables of the running functions which define `function`, or its helpers.

    An annotation that is a string may name one, and Python makes no closure for that.
    """
    if "<locals>" not in function.__qualname__ or function in _defined_among:
        return
    kept = _defined_among[function] = {}
    frame: Any = sys._getframe(1)
    while frame:
        encloses = function.__code__.co_qualname.startswith(f"{frame.f_code.co_qualname}.<locals>.")
        if encloses and frame.f_globals is function.__globals__:
            for name, value in frame.f_locals.items():
                if isinstance(value, types.ModuleType | type) or annotated_dtype(value):
                    kept.setdefault(name, value)
        frame = frame.f_back
    for helper in _closure_of(function).values():
        if isinstance(helper, types.FunctionType):
            remember_locals(helper)


def locals_around(function: types.FunctionType) -> dict[str, Any]:
    return {**_defined_among.get(function, {}), **_closure_of(function)}


def lost(name: str) -> str:
    return (
        f"An annotation names `{name}`, a variable of a function that has returned, and Python has not kept its value. "
        f"Convert with `{name}(...)` in the body, or remove `from __future__ import annotations`."
    )


def _closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            values[name] = cell.cell_contents
    return values
