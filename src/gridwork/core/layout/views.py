"""The layouts of a tensor's views. Each function works on static and run-time extents alike."""

from __future__ import annotations

from typing import Any, NamedTuple

from gridwork.core.aliases import Int
from gridwork.core.errors import also_builtin
from gridwork.core.layout.layout import Layout, as_shape
from gridwork.core.layout.symbolic import (
    as_index,
    ceildiv,
    equal,
    every,
    is_static,
    known,
    maximum,
    minimum,
    product,
    select,
    surely,
)
from gridwork.core.target import MAX_EXTENT

IN_CPYTHON = True  # Kernels have CPython run this module's code, and do not compile it.


class Selection(NamedTuple):
    """What a subscript picks."""

    layout: Layout
    offset: Any
    indices: list[tuple[Any, Any, int]]  # Each integer index, with its extent and axis, for the caller to check.
    steps: tuple[Any, ...] = ()  # The slices' steps, which must not be zero.
    is_element: bool = False


def subscript(layout: Layout, key: Any, from_end: type) -> Selection:
    """Apply NumPy's basic indexing. A negative index of type `from_end` counts from the end."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipses = [index for index, part in enumerate(parts) if part is Ellipsis]
    used = sum(part is not None and part is not Ellipsis for part in parts)
    rank = len(layout.shape)
    if used > rank:
        raise IndexError(f"Too many indices: this tensor has {rank} dimension{'s' * (rank != 1)}, but got {used}.")
    if len(ellipses) > 1:
        raise IndexError("An index can have only one ellipsis.")
    index = ellipses[0] if ellipses else len(parts)
    parts[index : index + 1] = [slice(None)] * (rank - used)

    shape: list[Any] = []
    strides: list[Any] = []
    indices, steps, offset, axis = [], [], 0, 0
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        extent, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(part, slice):
            start, count, step = resolve_slice(part, extent)
            shape.append(count)
            strides.append(known(stride * step))
            steps.append(step)
        else:
            start = _as_subscript(part)
            if isinstance(part, from_end) and start < 0:
                start = start + extent
            indices.append((start, extent, axis))
        offset = offset + start * stride
        axis += 1
    picked = Layout._trusted(tuple(shape), tuple(strides))
    return Selection(picked, known(offset), indices, tuple(steps), is_element=not shape and not ellipses)


def _as_subscript(part: Any) -> Any:
    if isinstance(part, list) or (hasattr(part, "ndim") and part.ndim):
        raise TypeError(
            "In a kernel, a tensor is indexed by integers, slices, None and `...`, which give views. "
            "Indexing by an array would need a copy: gather the elements in a loop."
        )
    return as_index(part)


def resolve_slice(part: slice, extent: Int) -> tuple[Any, Any, Any]:
    """Python's `slice.indices`, as a start, a count and a step."""
    step = 1 if part.step is None else as_index(part.step, "A slice's step")
    if surely(step == 0):
        raise ValueError("A slice's step cannot be zero.")
    if part.start is None and part.stop is None and surely(step == 1):
        return 0, extent, 1
    if not is_static(extent) and surely(step == 1):
        return *_resolve_stretch(part, extent), 1
    forwards = step > 0
    lowest, highest = select(forwards, 0, -1), select(forwards, extent, extent - 1)

    def clamp(bound: Int, default: Any) -> Any:
        if bound is None:
            return default
        bound = _as_bound(bound)
        return minimum(maximum(select(bound < 0, bound + extent, bound), lowest), highest)

    start = clamp(part.start, select(forwards, lowest, highest))
    stop = clamp(part.stop, select(forwards, highest, lowest))
    distance = maximum(select(forwards, stop - start, start - stop), 0)
    if surely(step == 1):
        return start, distance, 1
    return start, known((distance - 1) // maximum(select(forwards, step, -step), 1) + 1), step


def _as_bound(bound: Int) -> Any:
    bound = as_index(bound, "A slice's bound")
    return min(max(bound, -MAX_EXTENT - 1), MAX_EXTENT) if is_static(bound) else bound


def _resolve_stretch(part: slice, extent: Int) -> tuple[Any, Any]:
    """The start and the count for a step of 1, in few instructions. An empty view may start beyond the end."""
    start, stop = (
        0 if part.start is None else _as_bound(part.start),
        None if part.stop is None else _as_bound(part.stop),
    )
    start = select(start < 0, maximum(start + extent, 0), start)
    if is_static(start) and (stop is None or surely(stop < 0)):  # So `x[1:-1]` and `x[2:]` are seen to have one length.
        return start, maximum(extent - (start - (stop or 0)), 0)
    stop = extent if stop is None else minimum(maximum(select(stop < 0, stop + extent, stop), 0), extent)
    return start, maximum(stop - start, 0)


def tile(layout: Layout, shape: Any, position: Any, from_end: type) -> Selection:
    """One tile of the leading axes, cut short at the edges."""
    sizes, positions = as_shape(shape), position if isinstance(position, tuple | list) else (position,)
    if not len(sizes) == len(positions) <= len(layout.shape):
        raise ValueError(
            f"A tile of a tensor of shape {layout.shape} needs a size and a position for each axis that it cuts, "
            f"but got the size {sizes} and the position {tuple(positions)}."
        )
    if any(surely(size == 0) for size in sizes):
        raise ValueError(f"A tile cannot be empty, but its shape is {sizes}.")
    extents, indices, offset = list(layout.shape), [], 0
    for axis, (size, written) in enumerate(zip(sizes, positions, strict=True)):
        extent, index = extents[axis], as_index(written, "A tile's position")
        count = ceildiv(extent, size)
        if isinstance(written, from_end) and index < 0:
            index = index + count
        if from_end is object and not 0 <= index < count:  # Only the host can raise at once.
            raise also_builtin(
                IndexError, f"There is no tile {written} of the {count} along axis {axis} of {layout.shape}."
            )
        is_whole = is_static(extent, size) and extent % size == 0
        # A ragged tile past the edge is empty, so it needs only a check that is easy to prove: against overflow.
        indices.append((index, count if is_whole or not is_static(size) else 2**62 // size, axis))
        extents[axis] = size if is_whole else maximum(minimum(extent - index * size, size), 0)
        offset = offset + index * size * layout.strides[axis]
    return Selection(Layout._trusted(tuple(extents), layout.strides), known(offset), indices)


def distribute(layout: Layout, threads: Any, rank: Int) -> Selection:
    """The share of the leading axes that falls to the thread which `threads` maps to `rank`."""
    threads = threads if isinstance(threads, Layout) else Layout.row_major(*as_shape(threads))
    if len(threads.shape) > len(layout.shape):
        raise ValueError(f"Threads laid out as {threads} cannot share a tensor of shape {layout.shape}.")
    if threads._swizzles or surely(threads.size == 0) or surely(threads.inverse().size != threads.size):
        raise ValueError(f"A layout of threads must give each rank from 0 up exactly once, and {threads} does not.")
    rank = as_index(rank, "A thread's rank")
    extents, strides, offset = list(layout.shape), list(layout.strides), 0
    total = 1
    for axis in range(len(threads.shape)):
        index, count = 0, 1
        for extent, stride in Layout._trusted((threads.shape[axis],), (threads.strides[axis],))._modes():
            index = index + rank // maximum(stride, 1) % maximum(extent, 1) * count
            count = known(count * maximum(extent, 0))
        total = known(total * count)
        is_even = is_static(extents[axis], count) and extents[axis] % count == 0
        extents[axis] = extents[axis] // count if is_even else ceildiv(maximum(extents[axis] - index, 0), count)
        offset, strides[axis] = offset + index * strides[axis], known(strides[axis] * count)
    return Selection(Layout._trusted(tuple(extents), tuple(strides)), known(offset), [(rank, total, 0)])


def as_axis(axis: Any, rank: int) -> int:
    number = as_index(axis, "An axis")
    if not is_static(number):
        raise ValueError("An axis must be known while compiling.")
    if not -rank <= number < rank:
        raise ValueError(f"A tensor of rank {rank} has no axis {number}.")
    return int(number) % rank


def permute(layout: Layout, axes: tuple[Any, ...]) -> Layout:
    rank = len(layout.shape)
    order = [as_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"permute needs each of the tensor's {rank} axes once, but got {axes}.")
    return Layout._trusted(tuple(layout.shape[axis] for axis in order), tuple(layout.strides[axis] for axis in order))


def reshape(layout: Layout, shape: tuple[Any, ...]) -> tuple[Layout, Any, Any]:
    """The same elements in a new shape; whether the sizes agree; and whether strides can express it."""
    extents = [as_index(extent, "An extent") for extent in shape]
    unknown = [axis for axis, extent in enumerate(extents) if surely(extent == -1)]
    if len(unknown) > 1:
        raise ValueError("reshape can work out only one extent given as -1.")
    if unknown:
        others = product(extent for axis, extent in enumerate(extents) if axis != unknown[0])
        extents[unknown[0]] = known(layout.size // maximum(others, 1))
    sizes_agree = every([product(extents) == layout.size, *(extent >= 0 for extent in extents)])
    extents = [maximum(extent, 0) for extent in extents]

    # A new axis is a step through the old row-major order, so its stride is the offset that one such step reaches.
    # That describes the whole axis only if it does not straddle a gap between the old axes.
    steps = [product(extents[axis + 1 :]) for axis in range(len(extents))]
    if len(layout.shape) == 1 or surely(layout._is_dense()):
        unit = layout.strides[0] if len(layout.shape) == 1 else 1
        strides = tuple(known(step * unit) for step in steps)
        return Layout._trusted(tuple(extents), strides), known(sizes_agree), True
    possible: Any = True
    inner, next_stride = 1, 0
    for extent, stride in zip(layout.shape[::-1], layout.strides[::-1], strict=True):
        no_gap = (extent == 1) | (inner == 1) | (stride == next_stride)
        for step in steps:
            no_gap = no_gap | (step == inner)
        possible = possible & no_gap
        inner, next_stride = inner * extent, select(extent == 1, next_stride, extent * stride)
    strides = tuple(flat_offset(layout, step) for step in steps)
    return Layout._trusted(tuple(extents), strides), known(sizes_agree), known(possible | (inner == 0))


def flat_offset(layout: Layout, index: Any) -> Any:
    """The offset of the `index`-th element in row-major order."""
    return known(
        sum(position * stride for position, stride in zip(unravel(index, layout.shape), layout.strides, strict=True))
    )


def unravel(index: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """The coordinates of the `index`-th element in row-major order. Only the first can be out of range."""
    coordinates = []
    for extent in shape[:0:-1]:
        divisor = maximum(extent, 1)
        quotient = index // divisor
        coordinates.append(index - quotient * divisor)
        index = quotient
    return tuple(known(value) for value in (index, *coordinates[::-1]))[: len(shape)]


def broadcast(layout: Layout, shape: tuple[Any, ...]) -> tuple[Layout, Any]:
    """`layout` stretched to `shape` by NumPy's rule, and whether the rule allows it."""
    missing = len(shape) - len(layout.shape)
    allowed: Any = True
    for extent in layout.shape[: max(-missing, 0)]:
        allowed = allowed & (extent == 1)
    strides = [0] * max(missing, 0)
    for axis in range(max(missing, 0), len(shape)):
        extent, stride = layout.shape[axis - missing], layout.strides[axis - missing]
        matches = equal(extent, shape[axis])
        allowed = allowed & (matches | (extent == 1))
        same = surely(matches) or surely(shape[axis] == 1)
        strides.append(stride if same else select(extent == 1, 0, stride))
    return Layout._trusted(shape, tuple(strides)), known(allowed)


def broadcast_shape(shapes: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """The shape that tensors of these shapes broadcast to, if they do. An extent is static wherever it can be."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if not surely(extent == 1) and not surely(equal(extent, result[axis])):
                takes_over = is_static(extent) and not is_static(result[axis])
                result[axis] = extent if takes_over else select(result[axis] == 1, extent, result[axis])
    return tuple(result)


def host_subscript(layout: Layout, key: Any) -> tuple[Layout, int] | None:
    """The layout and offset that `subscript` finds, several times as soon, for the commonest keys on the host.

    None for any other key, for a wrong one, and for an element.
    """
    shape, strides, offset, axis = list(layout.shape), list(layout.strides), 0, 0
    try:
        for part in key if type(key) is tuple else (key,):
            if type(part) is slice:
                start, stop, step = part.indices(shape[axis])
                offset += start * strides[axis]
                shape[axis] = len(range(start, stop, step))
                strides[axis] *= step
                axis += 1
            elif type(part) is int and -shape[axis] <= part < shape[axis]:
                offset += part % shape.pop(axis) * strides.pop(axis)
            elif part is None:
                shape.insert(axis, 1)
                strides.insert(axis, 0)
                axis += 1
            elif part is ... and type(key) is tuple and len(key) == 2 and key[1] is not ...:  # As in `x[..., None]`.
                axis = len(shape) - (key[1] is not None)
            else:
                return None
    except (IndexError, TypeError, ValueError):
        return None
    return (Layout._trusted(tuple(shape), tuple(strides)), offset) if shape else None
