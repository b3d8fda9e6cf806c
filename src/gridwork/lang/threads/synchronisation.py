"""The primitives through which threads cooperate. `lib/scopes/` is built on them."""

from __future__ import annotations

from typing import Any

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import DType, bool_, i64, u32
from gridwork.core.errors import CompileError
from gridwork.core.layout.symbolic import known
from gridwork.core.target import LANE_SCOPES
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.flow import control
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import Address, Scalar, scalar, type_of
from gridwork.ir.nodes import Value, walk
from gridwork.lang.numbers.conversion import settled, value_of
from gridwork.lang.python.operators import truth
from gridwork.lang.tensors.leaves import map_numbers
from gridwork.lang.tensors.storage import as_message


@in_cpython
def synchronise(scope: str) -> None:
    active().emit("barrier", scope=scope)


@in_cpython
def is_users_call() -> bool:
    """Whether a user's function is being compiled. The library's own kernels need no checks."""
    return bool(active().calls)


@in_cpython
def note_collective(scope: str, alike: Any = (), own: Any = (), **attrs: Any) -> None:
    """Mark a call that the threads of `scope` must make together. `convergence.py` explains the attributes."""
    if is_users_call():
        session, own, alike = active(), _run_time_values(own), _run_time_values(alike)
        cursor = session.frame, session.node
        session.emit("collective", [*own, *alike], scope=scope, own=len(own), cursor=cursor, **attrs)


def _run_time_values(numbers: Any) -> list[Value]:
    if isinstance(numbers, tuple | list):
        return list(dict.fromkeys(value for item in numbers for value in _run_time_values(item)))
    parts = numbers.parts if isinstance(numbers, Scalar) else [numbers.value] if isinstance(numbers, Address) else []
    return [value for value in parts if value.constant is None]


@in_cpython
def note_uniform(scope: str, value: Any, unless_returned: bool = False) -> Any:
    """Give `value`, which is new and is the same in all threads of `scope`."""
    if is_users_call() and LANE_SCOPES.get(scope) != 1 and scope != "thread":
        active().emit("uniform", _run_time_values(value), scope=scope, unless_returned=unless_returned)
    return value


@in_cpython
def without_collectives(what: str, function: Any, *args: Any) -> Any:
    """Call a user's `function`, which the threads do not run together."""
    start = len(ops := active().builder.region.ops)
    result = call(function, *args)
    for op in walk(ops[start:]):
        if op.name == "collective":
            raise CompileError(f"{what} cannot call a scope, since the threads do not run it together.", op.location)
    return result


@in_cpython
def need_residency() -> None:
    active().emit("resident")


@in_cpython
def is_interpreted() -> bool:
    return active().target.interpreted


def _ask_the_passes(question: str, **attrs: Any) -> Any:
    """A bool that a pass will make a constant. True is always safe, and is the interpreter's answer."""
    return is_interpreted() or scalar(active().emit(question, types=[bool_], **attrs).result)


@in_cpython
def may_have_returned(or_failed: bool = False) -> Bool:
    """Whether some thread of the block may not get here. One that has failed counts only with `or_failed`."""
    return _ask_the_passes("may_be_partial", or_failed=or_failed)


@in_cpython
def must_wait(*key: Any) -> Bool:
    """The condition for an `if` around a barrier. It is false straight after another with the same key."""
    return _ask_the_passes("must_wait", key=tuple(part.value if isinstance(part, Scalar) else part for part in key))


@in_cpython
def require(condition: Bool, *message: Any, error: type[Exception] = ValueError) -> None:
    """Note a fault unless `condition` holds. Unlike after an `assert`, the thread goes on, so none waits for it."""
    if condition is not True:
        site = active().add_site(error, *(piece for part in message for piece in as_message(part)))
        active().emit("require", [value_of(condition, bool_)], site=site)


@in_cpython
def fail(error: type[Exception], message: str) -> None:
    """Report a fault, and end this thread."""
    active().emit("fail", site=active().add_site(error, message))
    control.end_thread()


@in_cpython
def type_of_number(number: Number) -> DType:
    return type_of(settled(number)).dtype


@in_cpython
def read_lane(value: Any, lane: Int, scope: str = "warp", may_be_absent: bool = False, is_whole: bool = False) -> Any:
    """`value` as lane `lane` (0 to 31) of this warp has it. Unless `may_be_absent`, that lane is here or has ended.

    `is_whole` promises that all the lanes of `scope` are here, and that `lane` is one of them.
    """
    session, source = active(), value_of(lane, i64)
    attrs = {"is_whole": True} if is_whole else {"may_be_absent": True} if may_be_absent and is_users_call() else {}

    def move(number: Number) -> Any:
        if not isinstance(known(number), Scalar):
            return number
        moved = [session.emit("shuffle", [x, source], [x.type], scope=scope, **attrs).result for x in number.parts]
        return Scalar(moved[0], number.type, *moved[1:])

    return map_numbers(move, value)


@in_cpython
def vote(flag: Bool, scope: str = "warp") -> Int:
    """The warp's ballot of `flag`. The bits of lanes outside `scope` mean nothing."""
    return scalar(active().emit("ballot", [value_of(truth(flag), bool_)], [u32], scope=scope).result)
