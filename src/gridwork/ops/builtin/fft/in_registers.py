"""One step of transforms on a GPU, compiled for its length. See `steps.py`.

Each of Stockham's passes is done in registers, and the threads exchange points in shared memory between passes.
"""

import dataclasses
import math
from typing import Any

from gridwork.core.dtypes import i32
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.tensor.annotations import CompiledIn
from gridwork.core.tensor.tensor import Tensor
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors.allocation import shared
from gridwork.lang.threads.indices import block_idx, thread_idx
from gridwork.lib.scopes import barrier
from gridwork.ops.builtin.elementwise.kernels import coordinates
from gridwork.ops.builtin.fft.butterflies import Ends, transform, twiddle, twiddled
from gridwork.ops.builtin.fft.steps import Step
from gridwork.ops.builtin.rows.teams import read_vector, write_vector


@dataclasses.dataclass(frozen=True)
class Schedule:
    radices: tuple[int, ...]
    width: int  # A block's butterflies.
    threads: int  # For each of them.
    is_first: bool
    is_last: bool
    is_columns: bool
    reads_across: bool
    writes_across: bool
    is_staged: bool  # Whether results leave through shared memory, since too few threads write side by side.

    @property
    def length(self) -> int:
        return math.prod(self.radices)

    @property
    def pitch(self) -> int:
        """It is odd, so that neighbouring butterflies begin in different banks."""
        return self.slot(self.length) | 1

    def slot(self, point: Any) -> Any:
        """An even first radix would make the first pass's stores meet in a bank, but for this padding."""
        return point if self.radices[0] % 2 else point + (point >> 4)

    def share(self, is_across: bool) -> tuple[Any, Any]:
        """This thread's butterfly in the block, and its rank among those that share it."""
        return divmod(i32(thread_idx.x), self.width)[::-1] if is_across else divmod(i32(thread_idx.x), self.threads)

    def butterfly(self, step: Step, lane: Any) -> tuple[Any, ...]:
        """The `outer` and `inner` of its row, its number `j` in that row, and `j % done`."""
        number = block_idx.x * self.width + lane
        if self.is_first and self.is_last:
            return *coordinates(number, (step.inner_axes[self.is_columns],)), 0, 0
        outer, middle, last = coordinates(number, step.inner_axes)
        inner, j = (last, middle) if self.is_columns else (middle, last)
        return outer, inner, j, 0 if self.is_first else j if self.is_last else coordinates(j, (step.by_done,))[1]


def one_step(x: Tensor, out: Tensor, ends: Ends, step: Step, plan: CompiledIn) -> None:
    dtype, last = ends.dtype(out), len(plan.radices) - 1
    parts, done = shared(dtype.real, (plan.width * plan.pitch if last or plan.is_staged else 1, 2)), 1
    for number, radix in unroll(list(enumerate(plan.radices))):
        (lane, rank), count = plan.share(plan.writes_across if number else plan.reads_across), plan.length // radix
        # Its own short transforms. A thread with one too many does the last again, and drops it.
        wanted = [rank + turn * plan.threads for turn in range(ceildiv(count, plan.threads))]
        own = [min(j, count - 1) if count % plan.threads else j for j in wanted]
        if number:
            barrier()
            sets = [tuple([_get(parts, plan, lane, j + r * count) for r in range(radix)]) for j in own]
            sets = [twiddled(sets[at], dtype.real(j % done) * (1 / (done * radix))) for at, j in enumerate(own)]
        else:
            sets = [_read(x, ends, step, plan, lane, j, dtype) for j in own]
        if 0 < number < last + plan.is_staged:
            barrier()
        for j, values in unroll(list(zip(wanted, sets, strict=True))):
            if not count % plan.threads or j < count:
                first, results = (j - j % done) * radix + j % done, transform(values)
                if number < last + plan.is_staged:
                    for r, value in enumerate(results):
                        place = lane * plan.pitch + plan.slot(first + r * done)
                        write_vector(parts, 2 * place, (value.real, value.imag))
                else:
                    _write(out, ends, step, plan, lane, j, results)
        done *= radix
    if plan.is_staged:
        barrier()
        for place in unroll(range(i32(thread_idx.x), plan.width * plan.length, plan.width * plan.threads), by=4):
            lane, point = divmod(place, plan.length)
            _write(out, ends, step, plan, lane, point, (_get(parts, plan, lane, point),))


def _get(parts: Tensor, plan: Schedule, lane: Any, point: Any) -> Any:
    return complex(*read_vector(parts, 2 * (lane * plan.pitch + plan.slot(point)), 2))


def _read(x: Tensor, ends: Ends, step: Step, plan: Schedule, lane: Any, first: Any, dtype: Any) -> tuple[Any, ...]:
    """The last block's spare butterflies read the last row again."""
    (outer, inner, j, k), radix, real = plan.butterfly(step, lane), plan.radices[0], dtype.real
    row, count = x[min(outer, len(x) - 1), inner], plan.length // radix
    spread = 1 if plan.is_first and plan.is_last else step.spread
    values = tuple([ends.load(row, j + first * spread + r * count * spread, dtype) for r in range(radix)])
    if plan.is_first:
        return values
    turns = real(k) / real(step.done * plan.length)
    common = twiddle(turns * real(first))
    return tuple([value * common for value in twiddled(values, turns * count)])


def _write(out: Tensor, ends: Ends, step: Step, plan: Schedule, lane: Any, first: Any, values: Any) -> None:
    (outer, inner, j, k), done = plan.butterfly(step, lane), 1 if plan.is_first else step.done
    if outer < len(out):
        row, start = out[outer, inner], (j - k) * plan.length + k + first * done
        for r, value in enumerate(values):
            ends.store(row, start + r * (plan.length // len(values)) * done, value)
