"""Whether two tensors in a kernel share memory.

Each answer is a bool or a run-time bool. What the launch's arguments decide becomes a launch guard, and so costs the
kernel nothing. That covers the usual case, in which the tensors are views of two arguments that lie apart.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int, Number
from gridwork.core.dtypes import i64
from gridwork.core.layout.layout import Layout, leaves
from gridwork.core.layout.symbolic import equal, every, is_static, known, maximum, minimum, select, surely
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.flow import control
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import SessionVar, active
from gridwork.frontend.values import Address, scalar
from gridwork.ir.nodes import CONSTANT, Region, Value
from gridwork.lang.numbers.conversion import cast, value_of
from gridwork.lang.numbers.integer_facts import difference, is_multiple
from gridwork.lang.python.compile_time import static
from gridwork.lang.tensors import storage as tensors
from gridwork.lang.tensors.access import strided_parts
from gridwork.lang.tensors.storage import tested_address
from gridwork.lang.tensors.values import Expression

_overlapping = SessionVar[dict[tuple[Value, Value], bool]](dict)  # By pair of arguments.


@in_cpython
def overlaps(a: Tensor, b: Tensor) -> Any:
    """Whether `a` and `b` may share a byte. For an expression, that is whether anything that it reads does.

    It is exact for slices, tiles and fields of one tensor, and errs towards True for other layouts.
    """
    return some(_overlaps(x.tensor, y.tensor) for x in reads(a) for y in reads(b))


@in_cpython
def conflicts(destination: Tensor, source: Tensor) -> Any:
    """Whether storing one element of `source` in `destination`, of the same shape, could change another of them."""

    def conflict(read: Read) -> Any:
        pair = destination, read.tensor
        is_harmless = read.is_elementwise and (_are_rows(*pair) or is_same(*pair))
        return control.branch(is_harmless, lambda: False, lambda: _overlaps(*pair))

    return some(conflict(read) for read in reads(source) if may_alias(destination, read.tensor))


@in_cpython
def refuse(condition: Bool, message: str | Complaint, *operands: Tensor) -> None:
    """Report a ValueError if `condition` holds, even with no bounds checks. A bad view among `operands` comes first."""

    def report() -> None:
        for part in (part for tensor in operands for part in strided_parts(tensor)):
            tensors.report_if_invalid(part._storage)
        tensors.require(False, message)

    control.branch(known(condition), report, lambda: None)


@in_cpython
def at_launch(number: Number) -> Any:
    """A condition or a size as a Python number, under a launch guard, if the launch decides it; else as it is."""
    try:
        return known(static(number))
    except ValueError:
        return number


def some(conditions: Any) -> Any:
    return known(every(condition ^ True for condition in conditions) ^ True)


class Read(NamedTuple):
    tensor: Tensor
    is_elementwise: bool  # Whether each element of the result reads only the element of `tensor` in its own place.


def reads(tensor: Tensor) -> list[Read]:
    """The tensors in memory that computing `tensor` reads."""
    if not isinstance(tensor, Expression):
        return [Read(tensor, True)] if isinstance(tensor._storage.address, Address) else []
    wholes = [Read(read.tensor, False) for operand in tensor.whole_operands for read in reads(operand)]
    return [read for part in tensor._parts for read in reads(part)] + wholes


# Pointers.


def may_alias(a: Tensor, b: Tensor) -> bool:
    """False if these two, which are not expressions, surely belong to allocations or arguments that lie apart."""
    first, second = a._storage, b._storage
    if not (isinstance(first.address, Address) and isinstance(second.address, Address)):
        return False
    p, q = first.address.value, second.address.value
    if p.type is not q.type or p.type is CONSTANT:
        return False
    whole = tensors.wholes.get()
    if p is q or (not first.roots.isdisjoint(second.roots) and not (p in whole and q in whole)):
        return True
    pairs = itertools.product(*(sorted(side.roots - {None}, key=lambda root: root.serial) for side in (first, second)))
    return any(_arguments_overlap(*sorted(pair, key=lambda root: root.serial)) for pair in pairs)


def _arguments_overlap(p: Value, q: Value) -> bool:
    found, whole = _overlapping.get(), tensors.wholes.get()
    if (p, q) not in found:
        with active().builder.inside(Region()):  # Only the launch works it out.
            found[p, q] = _share_a_byte(whole[p], whole[q]) is not False
    return found[p, q]


def distance(a: Tensor, b: Tensor) -> Any:
    """The bytes from the first element of `a` to that of `b`. Both are strided, and in one kind of memory."""
    inside = difference(b._offset, a._offset, b.dtype.itemsize, a.dtype.itemsize)
    return inside if has_same_base(a, b) else known(_address(b) - _address(a) + inside)


def has_same_base(a: Tensor, b: Tensor) -> bool:
    """Whether their offsets surely count from the same place."""
    p, q = a._storage.address, b._storage.address
    return p is q or (isinstance(p, Address) and isinstance(q, Address) and p.value is q.value)


def _address(tensor: Tensor) -> Any:
    return cast(i64, tested_address(tensor._storage.address.value))


# Layouts.


def is_same(a: Tensor, b: Tensor) -> Any:
    """Whether these two, which may alias, have the same element at each index."""
    return at_launch(_is_same(a, b))


def _is_same(a: Tensor, b: Tensor) -> Any:
    if a.dtype.itemsize != b.dtype.itemsize or a.ndim != b.ndim or isinstance(a, Mapped) != isinstance(b, Mapped):
        return False
    if isinstance(a, Mapped) and isinstance(b, Mapped):
        same_addresses = (_same_addresses(x, y, difference(y._offset, x._offset)) for x, y in _parts_of_both(a, b))
        return _mapped_alike(a, b) and every([*same_addresses, distance(a._span(), b._span()) == 0])
    return _same_addresses(a, b, distance(a, b))


def _are_rows(a: Tensor, b: Tensor) -> bool:
    """Whether these are surely either the same or apart, as `m[i]` and `m[j]` are."""
    whole = tensors.wholes.get().get(a._storage.address.value)
    if whole is None or any(x._parts or x.dtype is not whole.dtype for x in (whole, a, b)):
        return False
    if not (has_same_base(a, b) and a.ndim == b.ndim and surely(_same_addresses(a, b, 0))):
        return False
    apart = difference(b._offset, a._offset)
    span = sum(maximum(extent - 1, 0) * magnitude(stride) for extent, stride in a.layout._modes())
    pitches = (pitch for pitch in whole.strides if not is_static(apart) and is_multiple(apart, pitch))
    return any(at_launch(span < magnitude(pitch)) is True for pitch in pitches)


def is_same_view(a: Tensor, b: Tensor) -> Any:
    """Whether these are the same view of one tensor. It adds no launch guard, and so is False for two arguments."""
    is_alike = type(a) is type(b) and not isinstance(a, Expression) and a.dtype is b.dtype
    return is_alike and has_same_base(a, b) and _is_same(a, b)


def _same_addresses(a: Tensor, b: Tensor, apart: Int) -> Any:
    same_strides = (equal(x, y) | (extent <= 1) for extent, x, y in zip(a.shape, a.strides, b.strides, strict=True))
    return every([apart == 0, *map(equal, a.shape, b.shape), *same_strides])


def _overlaps(a: Tensor, b: Tensor) -> Bool:
    if not may_alias(a, b):
        return False
    spans = [tensor._span() if isinstance(tensor, Mapped) else tensor for tensor in (a, b)]
    near = _share_a_byte(*spans)
    if near is False or not (isinstance(a, Mapped) and isinstance(b, Mapped) and _mapped_alike(a, b)):
        return near
    if not _is_injective(a._mapping):
        return near
    # Under one mapping, views share an element only if they share its coordinates.
    pairs = _parts_of_both(a, b)
    shared = every(_meet(x.layout, 1, y.layout, 1, difference(y._offset, x._offset), []) for x, y in pairs)
    return known(near & (shared | at_launch(distance(*spans) != 0)))


def _parts_of_both(a: Mapped, b: Mapped) -> Any:
    return zip(a._parts, b._parts, strict=False)


def _mapped_alike(a: Mapped, b: Mapped) -> bool:
    x, y = a._mapping, b._mapping
    numbers = [leaves((mapping.shape, mapping.strides)) for mapping in (x, y)]
    if a.dtype.itemsize != b.dtype.itemsize or x._swizzles != y._swizzles or len(numbers[0]) != len(numbers[1]):
        return False
    same_modes = [len(leaves(mode)) for mode in x.shape] == [len(leaves(mode)) for mode in y.shape]
    return same_modes and len(a._parts) == len(b._parts) and surely(every(map(equal, *numbers)))


def _is_injective(mapping: Layout) -> bool:
    """Whether each coordinate that a `Mapped`'s parts give has its own offset. A swizzle only permutes offsets."""
    return tuple not in map(type, mapping.shape) or has_ordered_modes(mapping) is True


def has_ordered_modes(layout: Layout) -> Any:
    """Whether each mode steps over all that those with shorter strides span, as in any slice of a dense tensor."""
    modes = [(extent, magnitude(stride)) for extent, stride in layout._modes()]

    def steps_over(index: int, extent: Int, stride: Int) -> Any:
        others = modes[:index] + modes[index + 1 :]
        spanned = sum(select(step <= stride, maximum(n - 1, 0) * step, 0) for n, step in others)
        return at_launch(stride > spanned) is True or at_launch((extent <= 1) | (stride > spanned))

    return every(steps_over(index, *mode) for index, mode in enumerate(modes))


def magnitude(number: Number) -> Any:
    return maximum(number, -number)


def _share_a_byte(a: Tensor, b: Tensor) -> Any:
    whole = tensors.wholes.get().get(a._storage.address.value)
    pitches = [] if whole is None or whole._parts else [step * whole.dtype.itemsize for step in whole.strides]
    return _meet(a.layout, a.dtype.itemsize, b.layout, b.dtype.itemsize, distance(a, b), pitches)


def _meet(a: Layout, a_size: int, b: Layout, b_size: int, apart: Int, pitches: list[Any]) -> Any:
    """Whether elements of these sizes, in layouts that start `apart` bytes apart, may have a byte in common.

    They do if the gap from the lowest byte of `a` to the highest of `b` is a sum of steps along their axes. It is not
    if it is out of those steps' reach, either as it is or modulo some stride.
    """
    axes = [
        [(extent - 1, stride * size) for extent, stride in layout._modes() if not surely((extent == 1) | (stride == 0))]
        for layout, size in ((a, a_size), (b, b_size))
    ]
    lowest = sum(count * minimum(stride, 0) for count, stride in axes[0])
    gap = known(apart + sum(count * maximum(stride, 0) for count, stride in axes[1]) + b_size - 1 - lowest)
    steps = [(count, magnitude(stride)) for count, stride in axes[0] + axes[1]]
    within = a_size + b_size - 2
    reach = sum(count * stride for count, stride in steps) + within
    is_near = every([gap >= 0, gap <= reach, *(extent > 0 for extent in a.shape + b.shape)])

    def interleave() -> Any:
        strides = [stride for _, stride in steps]
        moduli = [*strides, *map(magnitude, pitches), math.gcd(*(known(x) for x in strides if is_static(x)))]
        return at_launch(
            every(
                _remainder(gap, modulus) <= sum(count * _remainder(step, modulus) for count, step in steps) + within
                for index, modulus in enumerate(moduli)
                if not surely(modulus <= within + 1) and not any(surely(equal(modulus, x)) for x in moduli[:index])
            )
        )

    return control.branch(at_launch(is_near), interleave, lambda: False)


def _remainder(number: Number, modulus: Int) -> Any:
    """`number % modulus`, but 0 for a modulus of 0, with no fault."""
    if surely(equal(number, modulus)):
        return 0
    return known(scalar(active().builder.pure("mod", value_of(number, i64), value_of(modulus, i64))))
