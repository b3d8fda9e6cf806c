"""The state of one compilation."""

from __future__ import annotations

import ast
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, TypeVar

from gridwork.core.dtypes import DType
from gridwork.core.errors import CompileError, Error, Location
from gridwork.core.expression import Expression
from gridwork.core.plan import Site
from gridwork.core.target import Options, Target
from gridwork.frontend.evaluations import Evaluations
from gridwork.frontend.growth import Growth
from gridwork.frontend.guards import Guards
from gridwork.frontend.own_attributes import OwnAttributes
from gridwork.frontend.source import Source
from gridwork.frontend.state import State, Variables
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import LOCAL, Function, Op, Region, Value
from gridwork.passes.analyses.launch_slice import LaunchSlicer

T = TypeVar("T")


class PathEnded(BaseException):
    """Raised once control has left the code being evaluated, by `return`, `break` or the like."""


@dataclass(eq=False)
class Frame:
    """One inlined call, or one comprehension."""

    source: Source
    name: str
    local_names: frozenset[str]
    function: Any  # The Python function that supplies globals and closure cells.
    parent: Frame | None  # The lexically enclosing frame, for code that a kernel defines.
    caller: Location | None
    variables: Variables = field(default_factory=Variables)
    fixed_types: dict[str, DType] = field(default_factory=dict)
    calling: Frame | None = None  # The frame that made this call.

    def visible_names(self) -> frozenset[str]:
        outer = self.parent.visible_names() if self.parent else self.function.__code__.co_freevars
        return self.local_names.union(outer)

    def locate(self, node: Any) -> Location | None:
        if self.source.is_library and self.caller is not None:
            return self.caller  # Users want their own line, not gridwork's.
        text = self.source.lines[node.lineno - 1]
        end = node.end_col_offset if node.end_lineno == node.lineno else len(text.encode())
        return Location(self.source.file, self.name, node.lineno, text, node.col_offset, end, self.caller)


class Session:
    def __init__(self, function: Function, target: Target, options: Options, default_float: DType) -> None:
        self.function = function
        self.target = target
        self.options = options
        self.default_float = default_float
        self.contract = True  # Whether a multiply and an add may be fused.
        self.is_differentiating = False  # See `lang/differentiable.py`.
        self.builder = Builder(function.body, self.location if target.is_gpu else lambda: None)  # For line tables.
        self.growth = Growth(self.error)
        self.state = State(self.growth.check_size)
        self.guards = Guards()
        self.own_attributes: OwnAttributes | None = None
        self.evaluations = Evaluations(self.state.owns)
        self.slicer = LaunchSlicer(function)
        self.launch_guards: dict[Expression, Any] = {}
        self.argument_values: tuple[Any, Any, Any] = ({}, None, None)  # This launch's parameters, grid and block.
        self.parameter_names: dict[Value, str] = {}
        self.sites: list[Site] = []
        self.labels: list[Any] = []
        self.moved: dict[Region, Region] = {}  # Regions whose operations were spliced into another.
        self.variables: dict[SessionVar[Any], Any] = {}
        self.frame: Frame | None = None
        self.node: ast.AST | None = None
        self.loop: Any = None  # The `LoopTypeCache` of the innermost run-time loop.
        self.deferred_errors: list[CompileError] = []
        self.calls: list[ast.AST] = []  # The user's functions that are being inlined, outermost first.
        self.recursive_calls = 0
        self.unrolled = 1
        self.shared_count = 0  # Numbers the calls of `gw.shared`.

    def location(self) -> Location | None:
        return self.frame.locate(self.node) if self.frame and self.node else None

    def error(self, message: str) -> CompileError:
        return CompileError(message, self.location())

    def defer_error(self, message: str) -> NoReturn:
        """End this path with an error that a loop may take back, once it knows what earlier iterations assign."""
        if self.loop is None:
            raise self.error(message)
        self.deferred_errors.append(self.error(message))
        self.builder.append(Op("unreachable"))
        raise PathEnded

    def look_for_attribute(self, owner: Any, name: str) -> None:
        """Note that `owner` lacks an attribute of its own, in case it is an argument that was passed without it."""
        if self.own_attributes and (self.state.owns(owner) or isinstance(owner, tuple)):
            self.own_attributes.look_for(type(owner), name, self._read_nearby())

    def attributes_of(self, owner: Any) -> set[str]:
        """Their names, with those that an argument was passed without."""
        left_out = self.own_attributes.left_out if self.own_attributes else ()
        return {*dir(owner), *(name for kind, name in left_out if isinstance(owner, kind))}

    def _read_nearby(self) -> Iterator[str]:
        """At `self.x`, each attribute of `self` that the same function names."""
        if isinstance(node := self.node, ast.Attribute) and self.calls:
            others = (other for other in ast.walk(self.calls[-1]) if isinstance(other, ast.Attribute))
            yield from (other.attr for other in others if ast.dump(other.value) == ast.dump(node.value))

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets the fault sites, deferred errors and exits that are added after now."""
        lists: list[list[Any]] = [self.sites, self.deferred_errors, *(label.exits for label in self.labels)]
        lengths = [len(items) for items in lists]

        def forget() -> None:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

        return forget

    def emit(self, name: str, operands: Any = (), types: Any = (), **attrs: Any) -> Op:
        """Append an operation that has effects."""
        if name in ("load", "store", "atomic") and operands[1].type is not LOCAL:
            self.growth.count_access()
        return self.builder.append(Op(name, operands, types, **attrs), self.location())

    def add_site(self, error: type[Exception] | None, *message: Any) -> int:
        self.sites.append(Site(error, message, self.location()))
        return len(self.sites)  # From 1, since 0 stands for no fault.

    def require(self, condition: Value, error: type[Exception], message: str) -> None:
        """Note a fault at run time unless `condition` holds."""
        if condition.constant is not True:
            self.emit("require", [condition], site=self.add_site(error, message))


class _Current(threading.local):
    session: Session | None = None


_current = _Current()


def active() -> Session:
    session = _current.session
    if session is None:
        raise Error("This works only inside a kernel. Launch the function as `kernel[grid, block](...)`.")
    return session


@contextmanager
def activate(session: Session | None) -> Iterator[None]:
    outer = _current.session
    _current.session = session
    try:
        yield
    finally:
        _current.session = outer


class SessionVar(Generic[T]):
    """A module's variable of which each compilation has its own, as each task has of a `ContextVar`."""

    def __init__(self, initial: Callable[[], T]) -> None:
        self._initial = initial

    def get(self) -> T:
        variables = active().variables
        if self not in variables:
            variables[self] = self._initial()
        return variables[self]

    def set(self, value: T) -> None:
        active().variables[self] = value

    @contextmanager
    def holding(self, value: T) -> Iterator[None]:
        """Give it a value until the `with` ends."""
        outer = self.get()
        self.set(value)
        try:
            yield
        finally:
            self.set(outer)
