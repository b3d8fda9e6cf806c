"""A kernel's parameters and their annotations."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import numbers
import sys
import types
import typing
from typing import Any

from gridwork.core.dtypes import bool_
from gridwork.core.errors import CompileError, LaunchError
from gridwork.core.tensor.annotations import PointerAnnotation, Static, TensorType
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import items_in, same
from gridwork.frontend.type_hints import annotated_dtype, annotations_of, signature_of
from gridwork.jit.objects import STATIC_KINDS

Named = list[tuple[str, Any, Any]]  # Each argument's name, value and annotation.
_FIXED = (*STATIC_KINDS, numbers.Number, type, types.FunctionType)  # Or guarded by what is compiled for them.


class _Position(int):
    """Stands for the argument at this position in a call, unlike a default, which stands for itself."""


class Signature:
    def __init__(self, function: Any, name: str, namespace: dict[str, Any]) -> None:
        """`namespace` holds the local names, from where the kernel was defined, that its annotations use."""
        self.name = name
        self.python = signature_of(function, follow_wrapped=not _names_its_parameters(function))
        scope = {**getattr(inspect.unwrap(function), "__globals__", {}), **namespace}
        parameters = self.python.parameters
        self.annotations = {
            key: _meaning(item.annotation, scope, f"`{key}` of `{name}`") for key, item in parameters.items()
        }
        self.has_changing_defaults = not all(isinstance(item.default, _FIXED) for item in parameters.values())
        self._routes: dict[tuple[Any, ...], tuple[Named, tuple[str, ...]]] = {}
        plain = function if isinstance(function, types.FunctionType) else None
        self._origin = plain and (plain, plain.__code__, plain.__defaults__, dict(plain.__kwdefaults__ or {}))

    def is_outdated(self) -> bool:
        """Whether the function has been changed in place, as notebooks' automatic reloading does."""
        if not self._origin:
            return False
        function, code, defaults, keywords = self._origin
        if function.__code__ is not code or function.__defaults__ is not defaults:
            return True
        return bool(keywords) and not same(items_in(function.__kwdefaults__ or {}), items_in(keywords))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Named, tuple[str, ...]]:
        """The arguments in order, and the keywords by which the last of them must be passed."""
        shape = (len(args), *kwargs)
        if shape not in self._routes:  # `inspect` is slow, so it is asked once where each argument goes.
            positions = [_Position(position) for position in range(len(args) + len(kwargs))]
            self._routes[shape] = self._bind(
                positions[: len(args)], dict(zip(kwargs, positions[len(args) :], strict=True))
            )
        route, keywords = self._routes[shape]
        given = (*args, *kwargs.values())
        return [
            (name, given[at] if type(at) is _Position else at, annotation) for name, at, annotation in route
        ], keywords

    def places(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int | None]:
        """For a call that has been bound: where in it each argument is, or None for a default."""
        route, _ = self._routes[len(args), *kwargs]
        return [int(at) if type(at) is _Position else None for _, at, _ in route]

    def _bind(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Named, tuple[str, ...]]:
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise LaunchError(
                f"`{self.name}({', '.join(self.annotations)})` cannot take these arguments: {error}."
            ) from None
        bound.apply_defaults()
        named: Named = []
        for key, value in bound.arguments.items():
            kind, annotation = self.python.parameters[key].kind, self.annotations[key]
            if kind is inspect.Parameter.VAR_POSITIONAL:
                named += [(f"{key}[{position}]", item, annotation) for position, item in enumerate(value)]
            elif kind is inspect.Parameter.VAR_KEYWORD:
                named += [(keyword, item, annotation) for keyword, item in value.items()]
            else:
                named.append((key, value, annotation))
        return named, tuple(bound.kwargs)


def _names_its_parameters(wrapper: Any) -> bool:
    """Whether a decorator's wrapper takes more than `*args, **kwargs`. If not, what it wraps names them."""
    return isinstance(wrapper, types.FunctionType) and wrapper.__code__.co_argcount > 0


def names_in_annotations(function: Any) -> set[str]:
    texts = [text for text in annotations_of(function).values() if isinstance(text, str)]
    return {name for text in texts for name in _names_in(text)}


def _names_in(text: str) -> list[str]:
    try:
        return [node.id for node in ast.walk(ast.parse(text.strip(), mode="eval")) if isinstance(node, ast.Name)]
    except SyntaxError:
        return []


def _meaning(annotation: Any, scope: dict[str, Any], what: str) -> Any:
    """What an annotation asks of an argument, or None if nothing."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        text = annotation
        try:
            return _meaning(eval(text, scope), scope, what)
        except Exception as error:
            # One that is only for a type checker may name things that were never imported.
            roots = [scope.get(name) for name in _names_in(text)[:2]]
            if any(root is sys.modules["gridwork"] or root is Tensor or root is Static for root in roots):
                raise CompileError(f"The annotation `{text}` on {what} cannot be evaluated: {error}") from None
            return None
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(annotation) if option is not type(None)]
        return OrNone(_meaning(options[0], scope, what)) if len(options) == 1 else None
    if annotation is Static:
        return Static()
    if typing.get_origin(annotation) is typing.Annotated:
        return _meaning(annotation.__origin__, scope, what)
    if typing.get_origin(annotation) is tuple and typing.get_args(annotation):
        items = typing.get_args(annotation)
        return StructAnnotation(tuple, tuple(item if item is ... else _meaning(item, scope, what) for item in items))
    if isinstance(annotation, type) and (
        dataclasses.is_dataclass(annotation) or hasattr(annotation, "_field_defaults")
    ):
        return StructAnnotation(annotation)
    if annotation is Pointer or isinstance(annotation, PointerAnnotation):
        return PointerAnnotation(None) if annotation is Pointer else annotation
    if isinstance(annotation, TensorType | Static) or any(annotation is kind for kind in (Tensor, int, float, complex)):
        return annotation
    return bool_ if annotation is bool else annotated_dtype(annotation)


class OrNone(typing.NamedTuple):
    annotation: Any


@dataclasses.dataclass(frozen=True)
class StructAnnotation:
    """A `NamedTuple` or a dataclass; or `tuple[...]`, with what it asks of each item."""

    kind: Any
    items: tuple[Any, ...] = ()

    def admits(self, value: Any) -> bool:
        # By name, since running a notebook's cell again makes a new class.
        if self.kind.__name__ not in [base.__name__ for base in type(value).__mro__]:
            return False
        return self.kind is not tuple or ... in self.items or len(value) == len(self.items)

    def __repr__(self) -> str:
        count = f" of {len(self.items)}" if self.kind is tuple and ... not in self.items else ""
        return self.kind.__name__ + count


def stand_in(annotation: Any, within: tuple[Any, ...] = ()) -> Any:
    """What `kernel.compile` can take in place of an argument with this annotation, or None if it says too little."""
    if not isinstance(annotation, StructAnnotation):
        return None if isinstance(annotation, Static | OrNone) or annotation in (Tensor, ...) else annotation
    kind = annotation.kind
    if kind in within:
        return None
    if kind is tuple:
        parts = [stand_in(item, within) for item in annotation.items]
    else:
        names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
        parts = [stand_in(field_annotations(kind).get(name), (*within, kind)) for name in names]
    if any(part is None for part in parts):
        return None
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    made = object.__new__(kind)
    for name, part in zip(names, parts, strict=True):
        object.__setattr__(made, name, part)
    return made


@functools.lru_cache(maxsize=256)
def field_annotations(kind: Any) -> dict[str, Any]:
    found = {}
    for base in reversed(kind.__mro__):
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in annotations_of(base).items():
            found[name] = _meaning(annotation, scope, f"`{kind.__name__}.{name}`")
    return found
