"""One step of transforms on a CPU, of any length with small prime factors, along any strides. See `steps.py`.

A block holds a butterfly for each lane in shared memory, where each is itself a transform, by Stockham's passes. That
makes every pass whole vectors.
"""

from typing import Any

from gridwork.core.dtypes import i32, u32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.lang.math.integers import mulhi
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.fft import cpu_moves as moves
from gridwork.ops.builtin.fft.butterflies import Ends, root_of_unity, transform, twiddled, untangled
from gridwork.ops.builtin.fft.steps import Step, get, put, reciprocal_of, slot_of

RADICES = (7, 5, 3, 8, 4, 2)  # Those with code of their own.
RADIX_BITS = 6
ROWS_PER_BLOCK = 2048  # Of `in_one_thread`.
_TERMS_TOGETHER = 8  # Of Horner's rule. More would let rounding build up.


def _remainder(number: Any, divisor: Any, reciprocal: Any) -> Any:
    return number - i32(mulhi(u32(number) << 1, reciprocal)) * divisor


@in_cpython
def _lanes_at_once(real: Any) -> int:
    """As many as fill one register, so that a butterfly's points all stay in registers."""
    return (64 if "+avx512f" in active().target.features.split(",") else 32) // real.itemsize


def _pass(step: Step, source: Tensor, result: Tensor, done: Any, radix: int) -> None:
    """The warp's other lanes repeat the first ones' work, which then costs nothing."""
    real, width = source.dtype, _lanes_at_once(source.dtype)
    spread, turn = i32(step.length) // radix, 1 / real(done * radix)
    for k in unroll(range(done), by=1):
        factors = twiddled((complex(real(1), real(0)),) * radix, real(k) * turn)
        for j in unroll(range(k, spread, max(done, 1)), by=1):
            for first in unroll(range(0, WARP_SIZE, width), by=1):
                lane = first + thread_idx.x % width
                values = tuple([get(source, slot_of(j + r * spread, lane)) for r in range(radix)])
                if k:
                    values = values[:1] + tuple([values[r] * factors[r] for r in range(1, radix)])
                for r, value in enumerate(transform(values)):
                    put(result, slot_of((j - k) * radix + k + r * done, lane), value)


def _pass_of_any_radix(step: Step, source: Tensor, result: Tensor, done: Any, radix: Any) -> None:
    """Each result is a sum of `radix` terms."""
    lane, real, joined = thread_idx.x, source.dtype, done * radix
    spread, turn, by_joined, by_done = (
        i32(step.length) // radix,
        1 / real(joined),
        reciprocal_of(joined),
        reciprocal_of(done),
    )
    for point in unroll(range(step.length), by=1):
        frequency = _remainder(i32(point), joined, by_joined)
        j = i32(mulhi(u32(point) << 1, by_joined)) * done + _remainder(frequency, done, by_done)
        root, total = root_of_unity(frequency, joined, turn), complex(real(0), real(0))
        for base in unroll(range(0, radix, _TERMS_TOGETHER), by=1):
            part = complex(real(0), real(0))
            for r in unroll(range(min(base + _TERMS_TOGETHER, radix) - 1, base - 1, -1), by=1):
                slot = slot_of(j + i32(r) * spread, lane)
                part = part * root + get(source, slot)
            if base:
                part *= root_of_unity(_remainder(i32(base) * frequency, joined, by_joined), joined, turn)
            total += part
        slot = slot_of(i32(point), lane)
        put(result, slot, total)


def _untangle(half: Any, source: Tensor, result: Tensor) -> None:
    """The `half + 1` terms of a transform of real numbers, from that of their pairs."""
    real, lane = source.dtype, thread_idx.x
    for k in unroll(range(half // 2 + 1), by=1):
        a, b = get(source, slot_of(k, lane)), get(source, slot_of(half - k if k else 0, lane))
        for point, value in zip((half - k, k), untangled(a, b, real(k) / real(2 * half))[::-1], strict=True):
            put(result, slot_of(point, lane), value)


def in_one_thread(x: Tensor, out: Tensor, ends: Ends, n: CompiledIn, terms: CompiledIn) -> None:
    """Whole transforms of a few points, for which a step's moves would cost more than its work."""
    (outer, group), dtype = divmod(block_idx.x, max(ceildiv(x.shape[1], ROWS_PER_BLOCK), 1)), ends.dtype(out)
    end = min((group + 1) * ROWS_PER_BLOCK, x.shape[1])
    for base in unroll(range(group * ROWS_PER_BLOCK, end, WARP_SIZE), by=1):
        if (inner := base + thread_idx.x) < end:
            given = tuple([x[outer, inner, point] for point in range(n)])
            values = transform(tuple([ends.prepared(0, value, dtype) for value in given]))
            for point, value in enumerate(tuple([ends.finished(0, value) for value in values[:terms]])):
                out[outer, inner, point] = value


def one_step(x: Tensor, out: Tensor, ends: Ends, step: Step, are_pairs: bool) -> None:
    """Both tensors have a fourth axis of one element, so that no stride is compiled in and one kernel serves all.

    With `are_pairs`, each point is two real numbers, and this is the only step.
    """
    x, out, dtype, length = x[..., 0], out[..., 0], ends.dtype(out), step.length
    parts, side, done = shared(dtype.real, (2, 2, (length + 1) * WARP_SIZE)).permute(0, 2, 1), i32(0), i32(1)
    moves.read(step, ends, x, parts[0], dtype)
    radices = step.radices
    while radices > 0:
        barrier()
        radix = max(i32(radices) & (1 << RADIX_BITS) - 1, 1)
        for own_radix in RADICES:
            if radix == own_radix:
                _pass(step, parts[side], parts[1 - side], done, own_radix)
        if radix not in RADICES:
            _pass_of_any_radix(step, parts[side], parts[1 - side], done, radix)
        side, done, radices = 1 - side, done * radix, radices >> RADIX_BITS
    barrier()
    if are_pairs:
        _untangle(length, parts[side], parts[1 - side])
        side, length = 1 - side, length + 1
        barrier()
    moves.write(step._replace(length=length), ends, out, parts[side])
