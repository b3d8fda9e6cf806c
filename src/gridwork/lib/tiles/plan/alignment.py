"""How wide a load's or a store's accesses can be. What the launch decides becomes a guard."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.dtypes import bool_, i64
from gridwork.core.expression import Expression
from gridwork.core.layout.symbolic import known
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar
from gridwork.ir.nodes import GLOBAL, SHARED, Op, Region, Value, constant
from gridwork.lang.numbers.conversion import value_of
from gridwork.lang.tensors.access import WIDEST
from gridwork.lang.tensors.storage import tested_address
from gridwork.lib.tiles.buffers import last_long_axis
from gridwork.lib.tiles.plan.graph import definition
from gridwork.lib.tiles.teams import Team
from gridwork.lib.tiles.views import Broadcast
from gridwork.lib.tiles.windows import Window, moved_type, window_of

_DEEPEST_SEARCH = 32


class Access(NamedTuple):
    axis: int  # Neighbours along it are the likeliest to be neighbours in memory.
    width: int  # Runs of this many are contiguous and aligned.
    is_even: bool  # Whether each such run is wholly inside the window, or wholly outside.
    is_tested: bool = False  # Whether only the kernel can tell that they are aligned.


def holds_at_launch(condition: Callable[[], Bool], if_unsure: bool = False) -> bool:
    """Whether the launch can tell that `condition()` holds. With no example to go by, it is taken to, under a guard."""
    session = active()
    with session.builder.inside(Region()):
        if isinstance(flag := known(condition()), bool):
            return flag
        expression = _at_launch(value_of(flag, bool_))
    if expression is None:
        return if_unsure
    try:
        holds = bool(expression.evaluate(*session.argument_values))
    except (KeyError, TypeError):
        if session.target.hides_source:  # A package must serve any launch.
            return if_unsure
        holds = True
    session.launch_guards[expression] = holds
    return holds


def known_to_hold(condition: Callable[[], Bool]) -> bool:
    """As `holds_at_launch`, for what is no more likely than not. With no example to go by, it is taken not to hold."""
    return not holds_at_launch(lambda: known(condition()) ^ True, if_unsure=True)


def is_known_at_launch(value: Value) -> bool:
    return _at_launch(value) is not None


def _at_launch(value: Value) -> Expression | None:
    """How the host would work it out, before it has chosen the grid."""
    expression = active().slicer.expression(value)
    return None if expression is None or expression.leaves("grid_dim") else expression


def is_multiple(value: Value, factor: int, if_unsure: bool = False) -> bool:
    """Whether a power of two divides an integer."""
    answers: dict[tuple[Value, int], bool] = {}

    def divides(value: Value, factor: int, depth: int) -> bool:
        if factor == 1 or value.constant is not None:
            return factor == 1 or value.constant % factor == 0
        if (value, factor) not in answers:
            answers[value, factor] = by_structure(value, factor, depth - 1) or (
                is_known_at_launch(value) and holds_at_launch(lambda: scalar(value) % factor == 0, if_unsure)
            )
        return answers[value, factor]

    def by_structure(value: Value, factor: int, depth: int) -> bool:
        op = value.op
        if op is None or not depth or not value.type.is_integer or is_known_at_launch(value):
            return False
        if op.name == "for" and value is op.body.params[0]:
            return all(divides(op.operands[at], factor, depth) for at in (0, 2))
        if op.name in ("add", "sub", "min", "max", "select", "cast"):
            return all(x.type.is_integer and divides(x, factor, depth) for x in op.operands[-2:])
        a, b = op.operands if len(op.operands) == 2 else (value, value)
        if op.name in ("mul", "shl") and b.constant is not None:
            times = b.constant if op.name == "mul" else 1 << min(max(b.constant, 0), 63)
            return divides(a, factor // math.gcd(factor, times), depth)
        if op.name == "floordiv" and (b.constant or 0) > 0 and b.constant.bit_count() == 1:
            return divides(a, factor * b.constant, depth)
        return any(divides(x, factor, depth) for x in (b, a)) if op.name in ("mul", "and") else if_unsure

    return divides(value, factor, _DEEPEST_SEARCH)


def is_natural(value: Value, depth: int = 8) -> bool:
    """Whether an integer is not negative, unless it has wrapped."""
    op = value.op
    if value.constant is not None or is_known_at_launch(value):
        return holds_at_launch(lambda: scalar(value) >= 0)
    if op is None or not depth or op.name in ("block_idx", "grid_dim", "thread_idx", "thread_rank"):
        return op is not None and bool(depth)
    if op.name == "cast" and (source := op.operands[0].type).kind == "u":
        return source.bits < value.type.bits
    if op.name == "for":
        return value is op.body.params[0] and is_natural(op.operands[0], depth - 1)
    if op.name == "select" and (test := op.operands[0].op) and test.name == "lt" and test.operands[1].constant == 0:
        if test.operands[0] is op.operands[2]:  # As a slice's start is made.
            return is_natural(op.operands[1], depth - 1)
    operands = op.operands[-1:] if op.name == "mod" else op.operands[-2:]
    enough = any if op.name in ("max", "and") else all
    is_kept = op.name in ("add", "mul", "min", "max", "and", "select", "floordiv", "mod", "shr")
    return is_kept and enough(is_natural(operand, depth - 1) for operand in operands)


def _is_base_aligned(pointer: Value, size: int, if_unsure: bool) -> bool:
    if pointer.type is SHARED or (pointer.op and pointer.op.name == "workspace"):
        return True
    if pointer.op and pointer.op.name == "select":
        return all(_is_base_aligned(option, size, if_unsure) for option in pointer.op.operands[1:])
    return pointer.type is GLOBAL and holds_at_launch(lambda: address_of(pointer) % size == 0, if_unsure)


def address_of(pointer: Value) -> Int:
    return scalar(value_of(tested_address(pointer), i64))


def access_of(op: Op, team: Team) -> Access:
    window, type = window_of(op), moved_type(op)
    axes = [axis for axis, stride in enumerate(window.strides) if stride.constant == 1 and type.shape[axis] > 1]
    last = last_long_axis(type.shape)
    if not axes and window.strides[last].op and holds_at_launch(lambda: scalar(window.strides[last]) == 1):
        window.strides[last], axes = constant(1, i64), [last]  # As after a `reshape`.
        op.operands[len(op.operands) - len(window.operands) :] = window.operands
    if not axes or (window.rows and axes[-1] == 0):
        return Access(last, 1, True)
    axis, size = axes[-1], type.dtype.itemsize
    adds_singly = op.attrs.get("adds") and type.dtype.itemsize >= 4 and "vector_red" not in active().target.intrinsics
    if team.digits and active().target.has_wide_accesses and type.dtype is not bool_ and not adds_singly:
        starts = starts_of(window, axis)
        # A package knows nothing of its launches, and `matmul` is as likely as not to be given a part of a matrix.
        may_test = window.pointer.type is GLOBAL and (active().target.hides_source or "is_ordered" in op.attrs)
        for most in (WIDEST, 4) if "is_ordered" in op.attrs else (WIDEST, 8, 4):  # Each is another slow compile.
            width = math.gcd(type.shape[axis], max(most // size, 1))
            if width > 1 and are_aligned(window.pointer, starts, width, size):
                return Access(axis, width, is_multiple(window.extents[axis], width) and _masks_runs(window, axis))
            if width > 1 and may_test and are_aligned(window.pointer, starts, width, size, True):
                return Access(axis, width, False, True)
    return Access(axis, 1, True)


def are_aligned(pointer: Value, starts: list[Value], width: int, itemsize: int, if_unsure: bool = False) -> bool:
    """Whether runs of `width` elements are, if their offsets are sums of multiples of `starts`."""
    are_multiples = all(is_multiple(start, width, if_unsure) for start in starts)
    return are_multiples and _is_base_aligned(pointer, width * itemsize, if_unsure)


def starts_of(window: Window, axis: int) -> list[Value]:
    """The numbers that a run's length must divide, if runs along an axis are to be aligned."""
    return [window.offset, window.corner[axis], *(x for other, x in enumerate(window.strides) if other != axis)]


def _masks_runs(window: Window, axis: int) -> bool:
    """Whether the mask is the same all along an axis."""
    if window.mask is None:
        return True
    view = definition(window.mask).attrs.get("view")
    return isinstance(view, Broadcast) and (*[1] * len(window.extents), *view.source)[axis - len(window.extents)] == 1
