"""The layout algebra on flat lists of modes. It selects instead of branching, so any number may be a run-time one.

A list of modes is a function of one index, which runs over the first mode fastest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.core.aliases import Bool, Int
from gridwork.core.layout.symbolic import ceildiv, equal, known, maximum, product, require, select, surely

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.

Explain = Callable[[str], str]  # Makes a whole error message out of a reason.


class Mode(NamedTuple):
    extent: Any
    stride: Any


def coalesce(modes: list[Mode]) -> list[Mode]:
    """The same function with the fewest modes. A merger decided at run time leaves a mode of extent 1 behind."""
    return _without_units(_merged(modes))


def _merged(modes: list[Mode]) -> list[Mode]:
    """Join neighbouring modes. The last is kept even if its extent is 1, since a composition may go beyond it."""
    result, last = [], Mode(1, 0)
    for extent, stride in modes:
        is_first = equal(last.extent, 1)
        joins = is_first | equal(extent, 1) | equal(stride, last.extent * last.stride)
        result.append(Mode(select(joins, 1, last.extent), last.stride))
        last = Mode(
            select(joins, known(last.extent * extent), extent),
            select(joins, select(is_first, stride, last.stride), stride),
        )
    return [*(mode for mode in result if not surely(equal(mode.extent, 1))), last]


def _without_units(modes: list[Mode]) -> list[Mode]:
    return [mode for mode in modes if not surely(equal(mode.extent, 1))] or [Mode(1, 0)]


def compose(outer: list[Mode], inner: list[Mode], explain: Explain) -> list[list[Mode]]:
    """For each mode of `inner`, the modes that it becomes in `outer(inner(i))`. The last of `outer` has no end."""
    *bounded, last = _merged(outer)
    reached = [0] * len(bounded)  # The greatest coordinate in each bounded mode.
    result = []
    for mode in inner:
        count, step = mode
        if bounded:
            _check((step >= 0) | (count <= 1), explain, f"the stride {step} is negative")
        pieces = []
        for index, (extent, stride) in enumerate(bounded):
            taken = _steps_inside(extent, Mode(count, step), mode, explain)
            pieces.append(Mode(taken, known(step * stride)))
            reached[index] = reached[index] + maximum(taken - 1, 0) * step
            count, step = known(maximum(count, 1) // maximum(taken, 1)), ceildiv(step, extent)
        result.append(_without_units([*pieces, Mode(count, known(step * last.stride))]))
    for greatest, (extent, _) in zip(reached, bounded, strict=True):
        reason = f"together its modes reach {greatest} in a mode of extent {extent}, and so carry into the next"
        _check(greatest < maximum(extent, 1), explain, reason)
    return result


def _steps_inside(extent: Int, rest: Mode, whole: Mode, explain: Explain) -> Any:
    """How many of the steps of `rest`, which is what is left of `whole`, fall in a mode of this extent."""
    count, step = rest
    ends_here = (count <= 1) | ((count - 1) * step < extent)
    room = maximum(extent // maximum(step, 1), 1)
    name = f"the mode {whole.extent}:{whole.stride}"
    divides = _divides(step, extent) | _divides(extent, step)
    reason = f"{name} steps by {step} through an extent of {extent}, and neither divides the other"
    _check(ends_here | divides, explain, reason)
    reason = (
        f"{name} has {count} steps to take, which is not a multiple of the {room} that fit in an extent of {extent}"
    )
    _check(ends_here | _divides(room, count), explain, reason)
    return select(ends_here, count, room)


def complement(modes: list[Mode], size: Int, explain: Explain) -> list[Mode]:
    """The rising modes that step through the gaps of `modes`, and repeat it until `size` is covered."""
    result, covered = [], 1
    for extent, stride in _by_stride(modes):
        is_idle = (extent <= 1) | equal(stride, 0)
        _check(is_idle | (stride > 0), explain, f"the stride {stride} is negative")
        reason = f"the stride {stride} is not a multiple of {covered}, which its modes of smaller stride span"
        _check(is_idle | _divides(covered, stride), explain, reason)
        result.append(Mode(select(is_idle, 1, known(stride // maximum(covered, 1))), covered))
        covered = select(is_idle, covered, known(extent * stride))
    return coalesce([*result, Mode(ceildiv(size, covered), covered)])


def right_inverse(modes: list[Mode]) -> list[Mode]:
    """The modes that give the index of each of the offsets 0, 1, 2, …, for as far as whole modes reach them."""
    placed = [(*mode, product(other.extent for other in modes[:index])) for index, mode in enumerate(modes)]
    result, covered = [], 1
    for extent, stride, index_step in _by_stride(placed):
        taken = select(equal(stride, covered), extent, 1)
        result.append(Mode(taken, index_step))
        covered = known(covered * taken)
    return coalesce(result)


def _by_stride(modes: list[Any]) -> list[Any]:
    """Sort by compare-and-swap, which needs no branch."""
    modes = list(modes)
    for end in range(1, len(modes)):
        for index in range(end, 0, -1):
            pairs = list(zip(modes[index - 1], modes[index], strict=True))
            swaps = modes[index][1] < modes[index - 1][1]
            modes[index - 1] = tuple(select(swaps, second, first) for first, second in pairs)
            modes[index] = tuple(select(swaps, first, second) for first, second in pairs)
    return modes


def _divides(divisor: Int, number: Any) -> Any:
    return True if surely(equal(divisor, 1)) else equal(number % maximum(divisor, 1), 0)


def _check(condition: Bool, explain: Explain, reason: str) -> None:
    require(condition, lambda: explain(reason))


class Swizzle(NamedTuple):
    """XORs `bits` bits of an offset, from bit `base` up, with the bits that are `shift` places higher."""

    bits: int
    base: int
    shift: int

    def __call__(self, offset: Int) -> Any:
        mask = ((1 << self.bits) - 1) << self.base
        return offset ^ ((offset >> self.shift) & mask if self.shift >= 0 else (offset & mask) << -self.shift)

    @property
    def period(self) -> int:
        """An offset stays inside its aligned stretch of this many."""
        return 1 << (self.base + self.bits + max(-self.shift, 0))
