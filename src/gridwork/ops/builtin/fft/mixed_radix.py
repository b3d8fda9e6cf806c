"""One step of transforms on a CPU, of any length with small prime factors, along any strides. See `steps.py`.

A block holds a butterfly for each lane in shared memory, where each is itself a transform, by Stockham's passes. That
makes every pass whole vectors.
"""

from typing import Any

from gridwork.core.dtypes import i32, u32
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.math.integers import mulhi
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.fft import cpu_moves as moves
from gridwork.ops.builtin.fft.butterflies import Ends, root_of_unity, transform, twiddled
from gridwork.ops.builtin.fft.steps import Step, get, put, reciprocal_of, slot_of

RADICES = (7, 5, 3, 8, 4, 2)  # Those with code of their own.
RADIX_BITS = 6
_TERMS_TOGETHER = 8  # Of Horner's rule. More would let rounding build up.


def _remainder(number: Any, divisor: Any, reciprocal: Any) -> Any:
    return number - i32(mulhi(u32(number) << 1, reciprocal)) * divisor


def _pass(step: Step, source: Tensor, result: Tensor, done: Any, radix: int) -> None:
    lane, real = thread_idx.x, source.dtype
    spread, reciprocal, turn = i32(step.length) // radix, reciprocal_of(done), 1 / real(done * radix)
    for j in unroll(range(spread), by=1):
        slots, k = (
            [slot_of(i32(j) + r * spread, lane) for r in range(radix)],
            _remainder(i32(j), done, reciprocal),
        )
        values = tuple([get(source, slot) for slot in slots])
        if done > 1:
            values = twiddled(values, real(k) * turn)
        for r, value in enumerate(transform(values)):
            slot = slot_of((i32(j) - k) * radix + k + r * done, lane)
            put(result, slot, value)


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


def one_step(x: Tensor, out: Tensor, ends: Ends, step: Step) -> None:
    """Both tensors have a fourth axis of one element, so that no stride is compiled in and one kernel serves all."""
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
    moves.write(step, ends, out, parts[side])
