"""One thread's copy from one tensor to another, which reads each element of the source before it is overwritten."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from gridwork.core.aliases import Bool
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import equal, every, known, maximum, minimum, select, surely
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.lang.tensors import overlap
from gridwork.lang.tensors.access import (
    copy_elements,
    each_run,
    is_one_run,
    is_read_whole,
    on_parts,
    read_all,
    with_shape,
    write_all,
)
from gridwork.lang.tensors.overlap import at_launch, magnitude, some
from gridwork.lang.tensors.temporaries import MOST_IN_A_TEMPORARY, repeats_along, with_temporaries
from gridwork.lang.tensors.values import Expression

_TOO_LARGE = (
    "This assignment overwrites elements that it has yet to read, and it is too large for a thread's temporary, "
    f"which holds {MOST_IN_A_TEMPORARY} elements. Store the right side in other memory first."
)


def copy(destination: Tensor, source: Tensor) -> None:
    """Copy between tensors of one shape. The result is NumPy's however they overlap, or else there is a fault."""
    is_read_first = is_one_run([destination, source]) and is_read_whole(source.dtype)
    operands = [] if is_read_first else _operands(source)
    answers = [(operand, overlap.conflicts(destination, operand)) for operand in operands]
    suspects = [(operand, conflict) for operand, conflict in answers if conflict is not False]
    control.branch(
        some(conflict for _, conflict in suspects),
        lambda: _copy_overlapping(destination, source, suspects),
        lambda: copy_elements(destination, source),
    )


def _operands(source: Tensor) -> list[Tensor]:
    """What an elementwise expression is made of: views, and the results of `@` and of reductions."""
    if not isinstance(source, Expression) or source.whole_operands:
        return [source]
    return [operand for part in source._parts for operand in _operands(part)]


def _copy_overlapping(destination: Tensor, source: Tensor, suspects: list[tuple[Tensor, Any]]) -> None:
    has_order, rising = _safe_order(destination, suspects)
    control.branch(
        has_order,
        lambda: copy_elements(*_in_order_of_address(destination, source, rising)),
        lambda: _copy_through_temporaries(destination, source, [operand for operand, _ in suspects]),
    )


# A shift needs no temporary: like `memmove`, it starts at the end that the elements move towards.


def _safe_order(destination: Tensor, suspects: list[tuple[Tensor, Any]]) -> tuple[Any, Any]:
    """Whether it is safe to go through the destination by rising or by falling addresses, and whether by rising."""
    strided = [(operand, conflict) for operand, conflict in suspects if not operand._parts]
    others_conflict = some(conflict for operand, conflict in suspects if operand._parts)
    if destination._parts or not strided or others_conflict is True:
        return False, False
    leads = [_leads(destination, operand) for operand, _ in strided]
    if len(strided) > 1:
        leads = [[select(conflict, x, 0) for x in pair] for pair, (_, conflict) in zip(leads, strided, strict=True)]
    least, most = functools.reduce(minimum, (x for x, _ in leads)), functools.reduce(maximum, (x for _, x in leads))
    rising = at_launch(least >= 0)
    one_way = surely(equal(least, most)) or at_launch(rising | (most <= 0))
    return known(one_way & (others_conflict ^ True) & overlap.has_ordered_modes(destination.layout)), rising


def _leads(destination: Tensor, operand: Tensor) -> list[Any]:
    """The least that an element of `operand` starts after its own in `destination`, and the most that it ends after."""
    own, theirs = destination.dtype.itemsize, operand.dtype.itemsize
    least = overlap.distance(destination, operand)
    most = least + (theirs - own)
    for extent, step, other in zip(destination.shape, destination.strides, operand.strides, strict=True):
        if own != theirs or not surely(equal(step, other)):
            gain = (extent - 1) * (other * theirs - step * own)
            least, most = least + minimum(gain, 0), most + maximum(gain, 0)
    return [known(least), known(most)]


def _in_order_of_address(destination: Tensor, source: Tensor, rising: Any) -> list[Tensor]:
    """Both with their axes reordered and reversed alike, so that row-major order is that of the destination's bytes."""
    both = [destination, source]
    for end in reversed(range(destination.ndim)):
        for axis in range(end):
            is_inner = at_launch(magnitude(both[0].strides[axis]) < magnitude(both[0].strides[axis + 1]))
            both = [on_parts(tensor, functools.partial(_swapped_if, is_inner, axis)) for tensor in both]
    reverses = [at_launch(step < 0) == rising for step in both[0].strides]
    return [on_parts(tensor, functools.partial(_reversed_if, reverses)) for tensor in both]


def _swapped_if(condition: Bool, axis: int, part: Tensor) -> Tensor:
    def swap(items: tuple[Any, ...]) -> tuple[Any, ...]:
        a, b = items[axis : axis + 2]
        return *items[:axis], select(condition, b, a), select(condition, a, b), *items[axis + 2 :]

    return part._view(Layout._trusted(swap(part.shape), swap(part.strides)))


def _reversed_if(conditions: list[Any], part: Tensor) -> Tensor:
    axes = list(zip(conditions, part.shape, part.strides, strict=True))
    strides = tuple(select(reverses, -step, step) for reverses, _, step in axes)
    offset = sum(select(reverses, (extent - 1) * step, 0) for reverses, extent, step in axes)
    return part._view(Layout._trusted(part.shape, strides), offset=offset)


def _copy_through_temporaries(destination: Tensor, source: Tensor, suspects: list[Tensor]) -> None:
    """An operand that is broadcast, as in `m -= m[0]`, may fit in a temporary where the result would not."""
    are_broadcast = all(any(map(surely, repeats_along(operand))) for operand in suspects)
    kept = suspects if are_broadcast else [source]
    with_temporaries(
        kept,
        lambda copies: copy_elements(destination, _replaced(source, dict(zip(map(id, kept), copies, strict=True)))),
        lambda: overlap.refuse(True, _TOO_LARGE, destination, source),
    )


def _replaced(source: Tensor, replacements: dict[int, Tensor]) -> Tensor:
    if id(source) in replacements or not isinstance(source, Expression):
        return replacements.get(id(source), source)
    return source._with_parts(tuple(_replaced(part, replacements) for part in source._parts))


# Several copies at once, as in a swap.


def can_copy_in_step(pairs: list[tuple[Tensor, Tensor]]) -> Any:
    """Whether these (destination, source) pairs have one shape, and overlap only element for element."""
    first = pairs[0][0]
    if any(source.ndim != first.ndim or not is_read_whole(source.dtype) for _, source in pairs):
        return False
    same_shapes = at_launch(every(every(map(equal, first.shape, destination.shape)) for destination, _ in pairs))

    def are_apart() -> Any:
        destinations, sources = zip(*pairs, strict=True)
        met = [*itertools.product(destinations, sources), *itertools.combinations(destinations, 2)]
        return some(overlap.conflicts(*pair) for pair in met) ^ True

    return control.branch(same_shapes, are_apart, lambda: False)


def copy_in_step(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Read a few elements of every source, then write them to every destination, and so on."""

    def move(runs: list[Tensor], is_wide: bool) -> None:
        values = [read_all(source, is_wide) for source in runs[1::2]]
        for destination, elements in zip(runs[::2], values, strict=True):
            write_all(destination, elements, is_wide)

    shape = pairs[0][0].shape
    each_run([with_shape(tensor, shape) for pair in pairs for tensor in pair], move, LoopHints())
