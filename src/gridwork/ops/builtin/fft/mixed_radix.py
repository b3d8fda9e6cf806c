"""One step of transforms of any length with small prime factors, along any strides.

A step joins `length` transforms of `done` points into one, for each of a row's `spread` butterflies. So a short row
takes one step, and a long one takes two or three. A block holds many butterflies side by side in shared memory, where
each is itself a transform, by Stockham's passes. On a CPU that makes every pass whole vectors.
"""

from typing import Any, NamedTuple

from gridwork.core.dtypes import i32, u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.math.integers import mulhi
from gridwork.lang.numbers.conversion import select
from gridwork.lang.python.compile_time import target
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_dim, block_idx, thread_idx
from gridwork.lib.matmul.sources import vector_at
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.fft.butterflies import Ends, root_of_unity, transform, twiddle, twiddled
from gridwork.ops.builtin.rows.teams import read_vector, write_vector

RADICES = (7, 5, 3, 8, 4, 2)  # Those with code of their own. An odd one goes first, since its stores meet in no bank.
RADIX_BITS = 6
_LOADS_TOGETHER = 8
_TERMS_TOGETHER = 8  # Of Horner's rule. More would let rounding build up.


class Step(NamedTuple):
    length: Any
    done: Any
    spread: Any
    radices: Any  # The factors of `length`, packed, with the first pass's in the lowest bits.
    width_bits: Any  # A block holds 2**width_bits butterflies.
    inner_axes: Any  # Butterflies are numbered by (outer, inner, spread), or for columns by (outer, spread, inner).
    by_done: Any
    is_columns: Any
    reads_across: Any  # Whether neighbours in memory are in neighbouring butterflies, and not within one.
    writes_across: Any


def _width_bits(step: Step) -> Any:
    return WARP_SIZE.bit_length() - 1 if target.kind == "cpu" else i32(step.width_bits) & 15


def _across(step: Step) -> tuple[Any, Any, Any]:
    """With neighbouring threads on neighbouring butterflies: this one's, its first point, and the step to its next."""
    if target.kind == "cpu":
        return thread_idx.x, 0, 1
    me, bits = i32(thread_idx.x), _width_bits(step)
    return me & (i32(1) << bits) - 1, me >> bits, max(i32(block_dim.x) >> bits, 1)


def _slot(step: Step, point: Any, lane: Any) -> Any:
    return (point << _width_bits(step)) + lane


def _buffers(real: Any, slots: Any) -> Tensor:
    """Two of (slots, 2). A CPU wants the real parts together, and a GPU wants each point in one access."""
    if target.kind == "cpu":
        return shared(real, (2, 2, slots + WARP_SIZE)).permute(0, 2, 1)
    return shared(real, (2, slots + (slots >> 4), 2))


def _get(parts: Tensor, slot: Any) -> Any:
    if target.kind == "cpu":
        return complex(parts[slot, 0], parts[slot, 1])
    return complex(*read_vector(parts, 2 * (slot + (slot >> 4)), 2))  # The padding is against bank conflicts.


def _put(parts: Tensor, slot: Any, value: Any) -> None:
    if target.kind == "cpu":
        parts[slot, 0], parts[slot, 1] = value.real, value.imag
    else:
        write_vector(parts, 2 * (slot + (slot >> 4)), (value.real, value.imag))


def _butterfly(step: Step, lane: Any) -> tuple[Any, Any, Any, Any]:
    """The `outer` and `inner` of its row, its number `j` in that row, and `j % done`."""
    outer, middle, last = coordinates((block_idx.x << _width_bits(step)) + lane, step.inner_axes)
    inner, j = select(step.is_columns, (last, middle), (middle, last))
    return outer, inner, j, coordinates(j, (step.by_done,))[1]


def _share(step: Step, is_across: bool) -> tuple[Any, Any, Any]:
    """As `_across`; or with neighbouring threads on neighbouring points. A CPU always reads across, by gathers."""
    lane, first, stride = _across(step)
    if target.kind == "cpu":
        return lane, first, stride
    own, rank = divmod(i32(thread_idx.x), stride)
    return select(is_across, lane, own), select(is_across, first, rank), stride


def _read(step: Step, ends: Ends, x: Tensor, parts: Tensor, dtype: Any) -> None:
    """The last block's spare lanes read the last row again."""
    (lane, first, stride), real = _share(step, step.reads_across), parts.dtype
    (outer, inner, j, k), turn = _butterfly(step, lane), 1 / real(step.done * step.length)
    row = x[min(outer, len(x) - 1), inner]
    together = 1 if target.kind == "cpu" else _LOADS_TOGETHER
    for base in unroll(range(first, step.length, stride * together), by=1):
        points = tuple([i32(base) + r * stride for r in range(together)])
        values = tuple([ends.load(row, j + point * step.spread, dtype) for point in points])
        if step.done > 1:
            values = tuple([value * twiddle(real(k) * real(points[r]) * turn) for r, value in enumerate(values)])
        for point, value in zip(points, values, strict=True):
            if point < step.length:
                _put(parts, _slot(step, point, lane), value)


def _write(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    lane, first, stride = _share(step, step.writes_across)
    outer, inner, j, k = _butterfly(step, lane)
    if outer < len(out):
        row, start = out[outer, inner], (j - k) * step.length + k
        for point in unroll(range(first, step.length, stride), by=4):
            slot = _slot(step, i32(point), lane)
            ends.store(row, start + point * step.done, _get(parts, slot))


def _write_in_runs(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    """For a CPU, whose scatters are slow. `out` is dense, so neighbouring butterflies make runs in it."""
    me, (_, columns, n), (between, across, along), lane = thread_idx.x, out.shape, out.strides, 0

    def write(outer: Any, inner: Any, index: Any, own: Any, slot: Any, count: Any) -> None:
        if me < count and (ends.after is None or own < n):
            run = vector_at(out, outer * between + inner * across + index * along, WARP_SIZE)
            run[me] = ends.finished(own, _get(parts, slot))

    while lane < WARP_SIZE:
        outer, inner, j, k = _butterfly(step, lane)
        if outer >= len(out):
            break
        start, count = (
            (j - k) * step.length + k,
            min(columns - inner if step.is_columns else step.done - k, WARP_SIZE - lane),
        )
        for point in unroll(range(step.length), by=1):
            index, slot = start + point * step.done, _slot(step, point, lane + me)
            if step.is_columns:
                write(outer, inner, index, index, slot, count)
            else:
                write(outer, inner, index, index + me, slot, count)
        lane += count


def _write_one_run(step: Step, ends: Ends, out: Tensor, parts: Tensor) -> None:
    """The same for a first step along rows, where each butterfly's points follow the last one's."""
    length = i32(min(step.length, out.shape[2]))
    first, reciprocal = block_idx.x * WARP_SIZE * length, _reciprocal(length)
    count = min(out.size - first, WARP_SIZE * length)
    for base in unroll(range(0, count, WARP_SIZE), by=1):
        if (number := base + thread_idx.x) < count:
            lane = i32(mulhi(u32(number) << 1, reciprocal))
            slot = _slot(step, point := i32(number) - lane * length, lane)
            vector_at(out, first, count)[number] = ends.finished(point, _get(parts, slot))


def _remainder(number: Any, divisor: Any, reciprocal: Any) -> Any:
    return number - i32(mulhi(u32(number) << 1, reciprocal)) * divisor


def _reciprocal(divisor: Any) -> Any:
    return u32(2**31 - 1) // u32(max(divisor, 1)) + 1


def _pass(step: Step, source: Tensor, result: Tensor, done: Any, radix: int) -> None:
    (lane, first, stride), real = _across(step), source.dtype
    spread, reciprocal, turn = i32(step.length) // radix, _reciprocal(done), 1 / real(done * radix)
    for j in unroll(range(first, spread, stride), by=1):
        slots, k = [_slot(step, i32(j) + r * spread, lane) for r in range(radix)], _remainder(i32(j), done, reciprocal)
        values = tuple([_get(source, slot) for slot in slots])
        if done > 1:
            values = twiddled(values, real(k) * turn)
        for r, value in enumerate(transform(values)):
            slot = _slot(step, (i32(j) - k) * radix + k + r * done, lane)
            _put(result, slot, value)


def _pass_of_any_radix(step: Step, source: Tensor, result: Tensor, done: Any, radix: Any) -> None:
    """Each result is a sum of `radix` terms."""
    (lane, first, stride), real, joined = _across(step), source.dtype, done * radix
    spread, turn, by_joined, by_done = (
        i32(step.length) // radix,
        1 / real(joined),
        _reciprocal(joined),
        _reciprocal(done),
    )
    for point in unroll(range(first, step.length, stride), by=1):
        frequency = _remainder(i32(point), joined, by_joined)
        j = i32(mulhi(u32(point) << 1, by_joined)) * done + _remainder(frequency, done, by_done)
        root, total = root_of_unity(frequency, joined, turn), complex(real(0), real(0))
        for base in unroll(range(0, radix, _TERMS_TOGETHER), by=1):
            part = complex(real(0), real(0))
            for r in unroll(range(min(base + _TERMS_TOGETHER, radix) - 1, base - 1, -1), by=1):
                slot = _slot(step, j + i32(r) * spread, lane)
                part = part * root + _get(source, slot)
            if base:
                part *= root_of_unity(_remainder(i32(base) * frequency, joined, by_joined), joined, turn)
            total += part
        slot = _slot(step, i32(point), lane)
        _put(result, slot, total)


def one_step(x: Tensor, out: Tensor, ends: Ends, step: Step) -> None:
    """Both tensors have a fourth axis of one element, so that no stride is compiled in and one kernel serves all."""
    x, out, dtype, length = x[..., 0], out[..., 0], ends.dtype(out), step.length
    real, size = dtype.real, length << step.width_bits
    parts, side, done = _buffers(real, size), i32(0), i32(1)
    _read(step, ends, x, parts[0], dtype)
    radices = step.radices
    while radices > 0:  # One loop with one barrier, since OpenCL's compilers for CPUs copy the code after each.
        barrier()
        radix = max(i32(radices) & (1 << RADIX_BITS) - 1, 1)
        for own_radix in RADICES:
            if radix == own_radix:
                _pass(step, parts[side], parts[1 - side], done, own_radix)
        if radix not in RADICES:
            _pass_of_any_radix(step, parts[side], parts[1 - side], done, radix)
        side, done, radices = 1 - side, done * radix, radices >> RADIX_BITS
    barrier()
    if target.kind != "cpu":
        _write(step, ends, out, parts[side])
    elif step.writes_across:
        _write_in_runs(step, ends, out, parts[side])
    else:
        _write_one_run(step, ends, out, parts[side])
