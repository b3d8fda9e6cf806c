"""The ops and implementations that have been declared. They meet by name, in whichever order they come."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.core.errors import Error, also_builtin
from gridwork.jit.launch import plans
from gridwork.ops.dispatch import signatures
from gridwork.ops.dispatch.messages import warn_once
from gridwork.ops.dispatch.signatures import Function

REFERENCE = "reference"
POLICIES = ("open", "opt-in", "sealed")


class Origin(NamedTuple):
    """The line that declared something."""

    module: str
    code: Any
    line: int

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


@dataclass(eq=False)
class Op:
    name: str
    reference: Function
    signature: inspect.Signature
    origin: Origin
    overrides: str
    samples: Callable[[], Any] | None
    rtol: float | None
    atol: float
    routes: dict[Any, Any] = field(default_factory=dict)  # The choices made so far; see `choice.py`.

    @property
    def owner(self) -> str:
        return self.origin.package


@dataclass(eq=False)
class Implementation:
    op_name: str
    name: str
    function: Function
    origin: Origin
    targets: tuple[str | None, ...]
    when: Function | None
    approximate: bool
    configs: tuple[dict[str, Any], ...]  # The first is used until another is found to be faster.

    @property
    def is_built_in(self) -> bool:
        return self.origin.package == "gridwork"


class Candidate(NamedTuple):
    """An implementation, fitted to its op's signature."""

    implementation: Implementation
    calls: tuple[Function, ...]  # One for each config.
    when: Function | None
    left_out: tuple[str, ...]
    has_defaults: Function | None  # Whether a call does without the parameters that are left out.

    @property
    def name(self) -> str:
        return self.implementation.name

    @property
    def test(self) -> Function | None:
        """Whether it takes a call. None if it takes all."""
        first, second = self.has_defaults, self.when
        if first and second:
            return lambda *args, **kwargs: first(*args, **kwargs) and second(*args, **kwargs)
        return first or second


changes = 0  # How often a choice that had been made was forgotten.
lock = threading.RLock()
ops: dict[str, Op] = {}
implementations: dict[str, dict[str, Implementation]] = {}  # By op, then by name.
_replaced: list[Op] = []  # Definitions from before a module was reloaded, which may still be called.


def _unlock_in_child() -> None:
    """The thread that held the lock is not there to release it."""
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def add_op(op: Op) -> None:
    with lock:
        if old := ops.get(op.name):
            if old.origin.module != op.origin.module:
                raise also_builtin(
                    ValueError,
                    f"The op {op.name!r} is already defined in {old.origin.module}. To offer another way to do it, "
                    "use `gw.implement`.",
                )
            _replaced.append(old)
        ops[op.name] = op
    candidates(op)  # To warn of any that came first and do not fit.


def add_implementation(new: Implementation) -> None:
    with lock:
        if op := ops.get(new.op_name):
            fit(op, new)
        old = implementations.get(new.op_name, {}).get(new.name)
        # Reloading a module, or running a notebook's cell again, replaces it.
        if old and (old.origin.module != new.origin.module or _is_other_line(old.origin, new.origin)):
            raise also_builtin(
                ValueError,
                f"{new.op_name!r} already has an implementation named {new.name!r}, from line {old.origin.line} of "
                f"{old.origin.module}. Give this one another name.",
            )
        implementations.setdefault(new.op_name, {})[new.name] = new
        forget_choices(new.op_name)


def _is_other_line(old: Origin, new: Origin) -> bool:
    return old.code is new.code and old.line != new.line


def forget(has_failed: Callable[[str], bool]) -> None:
    """Drop what modules registered before their import failed."""
    with lock:
        for op_name, table in implementations.items():
            for name in [name for name, item in table.items() if has_failed(item.origin.module)]:
                del table[name]
                forget_choices(op_name)


def forget_choices(op_name: str) -> None:
    global changes
    for op in (ops.get(op_name), *_replaced):
        if op and op.name == op_name:
            if op.routes:
                changes += 1
                plans.forget_all()
            op.routes = {}


def candidates(op: Op) -> list[Candidate]:
    """The op's implementations, by name."""
    with lock:
        declared = sorted(implementations.get(op.name, {}).items())
    found = []
    for _, implementation in declared:
        try:
            found.append(fit(op, implementation))
        except Error as error:
            warn_once(implementation, f"{error} It is left out.")
    return found


def is_built_in(op: Op, function: Function) -> bool:
    """Whether it is gridwork's own code for this op."""
    own = (item.function for item in list(implementations.get(op.name, {}).values()) if item.is_built_in)
    return op.owner == "gridwork" and function in (op.reference, *own)


def fit(op: Op, implementation: Implementation) -> Candidate:
    optional = [item for item in op.signature.parameters.values() if item.default is not item.empty]
    # The built-in ops have NumPy's many options, and may gain more.
    omissible = [item.name for item in optional if item.kind is item.KEYWORD_ONLY or op.owner == "gridwork"]

    def adapt(what: str, function: Function, omitted: list[str], config: dict[str, Any]) -> signatures.Adapted:
        try:
            return signatures.adapt(op.signature, function, omitted, config)
        except TypeError as error:
            raise also_builtin(
                TypeError,
                f"The {what} {implementation.name!r}, from {implementation.origin.module}, does not fit the signature "
                f"{op.name}{signatures.shown(op.signature)}: {error}.",
            ) from None

    adapted = [adapt("implementation", implementation.function, omissible, item) for item in implementation.configs]
    when = implementation.when and adapt("`when` of", implementation.when, [item.name for item in optional], {}).call
    left_out = adapted[0].left_out
    has_defaults = signatures.has_defaults(op.signature, left_out) if left_out else None
    return Candidate(implementation, tuple(item.call for item in adapted), when, left_out, has_defaults)
