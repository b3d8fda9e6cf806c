"""`gw.ops.matmul`: checks and broadcasts its operands, and picks a kernel by their shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, u8
from gridwork.core.errors import also_builtin
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv
from gridwork.core.promotion import promote
from gridwork.core.target import WARP_SIZE, Options
from gridwork.core.tensor.tensor import Tensor
from gridwork.jit.kernel import Kernel
from gridwork.ops.builtin import operands, samples
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.ops.builtin.matmul import few_vectors, hopper, kernels, tiled
from gridwork.ops.dispatch.declaring import op
from gridwork.runtime import arrays, recording
from gridwork.runtime.device import Queue

_by_the_grid = Kernel(kernels.by_the_grid, Options(checked=False))
_by_blocks = Kernel(kernels.by_blocks, Options(checked=False))
_by_threads = Kernel(kernels.by_threads, Options(checked=False))
_by_rows = Kernel(kernels.by_rows, Options(checked=False))
_THREADS, _MOST_BLOCKS = 256, 1 << 20
_NARROW, _LONG = 32, 256
_SHORT = 16  # A GPU's thread waits for each few steps along K, which only many other threads can hide.
_MOST_FOR_THREADS = 16**3  # Multiplications in one product.
_MOST_IN_ONE_WAVE = 1 << 18  # Multiplications in all, that a GPU's threads do before tiles would have started.
_LEAST_FOR_THE_GRID = 1 << 34
_MOST_FOR_ONE_CORE = 1 << 22  # They are done before another has woken.


def _samples() -> Iterator[tuple[Tensor, Tensor]]:
    for m, n, k in ((3, 5, 7), (100, 33, 65), (256, 256, 256), (1024, 1024, 1024)):
        for dtype in ("f4", "f2"):
            yield samples.random((m, k), dtype), samples.random((k, n), dtype, 1)
    yield samples.random((20, 3000)), samples.random((3000, 9), seed=1)
    yield samples.random((65, 100)).T, samples.random((4, 65, 33))


@op("gridwork.matmul", samples=_samples)
def matmul(a: Any, b: Any, /, out: Any = None, *, dtype: Any = None, precision: str | None = None) -> Any:
    """`a @ b` as in NumPy: a vector counts as a row or a column, and leading axes broadcast.

    Sums have at least 32 bits, and `dtype` is the type that they are stored as. `precision="tf32"` lets tensor cores
    multiply `f32`.
    """
    return matmul_by(launch, a, b, out, dtype, precision)


def matmul_by(run: Callable[..., Any], a: Any, b: Any, out: Any, dtype: Any, precision: Any) -> Any:
    """Check the arguments, and multiply them with `run`, which is like `launch`."""
    if not (precision is None or (isinstance(precision, str) and precision == "tf32")):
        raise also_builtin(ValueError, f'`precision` must be None or "tf32", but is {precision!r}.')
    a, b = _operand(a, "a"), _operand(b, "b")
    destination = None if out is None else arrays.view_of(out, "`out`")
    result = _work_out(run, a, b, destination, None if dtype is None else operands.number_type(dtype), precision)
    return result if out is None else out


def _operand(value: Any, name: str) -> Tensor:
    tensor = transfers.from_host_data(value)
    if tensor.dtype.kind == "V":
        raise also_builtin(TypeError, f"`matmul` takes numbers, but `{name}` holds {tensor.dtype}. Pick a field.")
    if not tensor.ndim:
        raise also_builtin(ValueError, f"`matmul` takes vectors and matrices, but `{name}` is one number. Use `*`.")
    return tensor


def _shapes(a: Tensor, b: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch's, and the result's."""
    problem = f"`matmul` cannot multiply shapes {a.shape} and {b.shape}"
    if a.shape[-1] != (depth := b.shape[max(b.ndim - 2, 0)]):
        raise also_builtin(ValueError, f"{problem}: {a.shape[-1]} is not {depth}.")
    if any(len({*pair} - {1}) > 1 for pair in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)):
        raise also_builtin(ValueError, f"{problem}: their leading axes do not broadcast.")
    batch = views.broadcast_shape([a.shape[:-2], b.shape[:-2]])
    return batch, (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def _work_out(run: Any, a: Tensor, b: Tensor, out: Tensor | None, dtype: DType | None, precision: Any) -> Tensor:
    batch, shape = _shapes(a, b)
    natural = promote(a.dtype, b.dtype)
    dtype = dtype or (f32 if natural.is_float and natural.bits == 8 else natural)
    if natural.is_complex and not dtype.is_complex:
        raise also_builtin(TypeError, f"A product of {natural} cannot be stored as {dtype}.")
    if out is not None:
        if out.shape != shape:
            problem = f"`matmul` of shapes {a.shape} and {b.shape} cannot fill an `out` of shape {out.shape}."
            raise also_builtin(ValueError, problem)
        host_arithmetic.expect_writable(out, dtype)
    if recorder := recording.recorder():
        return recorder.matmul(a, b, (shape, dtype if out is None else out.dtype), out, precision)
    queue = host_arithmetic.queue_for([a, b] if out is None else [out, a, b])
    result = out
    if result is None or not _can_fill(result, len(batch), a, b):
        result = transfers.allocate(queue, dtype if out is None else out.dtype, shape)
    if result.size:
        run(queue, *_as_batches(queue, result, a, b, batch), precision)
    if out is not None and out is not result:
        transfers.copy(out, result)
    return result if out is None else out


def _can_fill(out: Tensor, batch_axes: int, *factors: Tensor) -> bool:
    if out._parts or any(transfers.overlap(out, factor) for factor in factors):
        return False
    operands.refuse_broadcast("matmul", out)
    return operands.common_stride(out, range(batch_axes)) is not None


def _merged(tensor: Tensor, axes: int) -> Tensor:
    shape, strides = (math.prod(tensor.shape[:axes]), *tensor.shape[axes:]), tensor.strides[axes:]
    return tensor._view(Layout._trusted(shape, (operands.common_stride(tensor, range(axes)), *strides)))


def _as_batches(queue: Queue, out: Tensor, a: Tensor, b: Tensor, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each with rank 3. A vector becomes a row or a column, and so does what is made from it."""
    if b.ndim == 1:
        b, out = b[:, None], out[..., None]
    if a.ndim == 1:
        a, out = a[None], out[..., None, :]
    return _merged(out, len(batch)), _as_batch(queue, a, batch), _as_batch(queue, b, batch)


def _as_batch(queue: Queue, matrix: Tensor, batch: tuple[int, ...]) -> Tensor:
    matrix = transfers.copy_of(queue, matrix) if matrix._parts else matrix
    matrix = matrix._broadcast((*batch, *matrix.shape[-2:]), "")
    matrix = transfers.copy_of(queue, matrix) if operands.common_stride(matrix, range(len(batch))) is None else matrix
    return _merged(matrix.view(u8) if matrix.dtype is bool_ else matrix, len(batch))


def launch(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any = None) -> None:
    """Pick a kernel for these batches, and launch it. `finish` is for one product; see `kernels`."""
    if not b.strides[0] and all(operands.common_stride(x, range(2)) is not None for x in (a, out)):
        a, b, out = _merged(a, 2)[None], b[:1], _merged(out, 2)[None]  # One taller matrix.
    (count, m, n), k, is_cpu = out.shape, a.shape[2], queue.device.kind == "cpu"
    work = count * m * n * k
    if m * n * k <= _MOST_FOR_THREADS and is_cpu and n > 1:
        each = ceildiv(_MOST_FOR_THREADS, m * max(k, 1))
        _by_rows._launch_on(queue, ceildiv(count, each), WARP_SIZE, out, a, b, each, finish, work=work)
    elif _suits_threads(is_cpu, out, k):
        _by_threads._launch_on(
            queue, min(ceildiv(out.size, _THREADS), _MOST_BLOCKS), _THREADS, out, a, b, finish, work=work
        )
    elif not is_cpu and _launch_by_estimate(queue, out, a, b, precision, finish):
        return
    elif few_vectors.suits(queue, a, b):
        few_vectors.launch(queue, out, a, b, finish)
    elif narrow := not is_cpu and _narrow_tile(count, m, n, queue.device.compute_units):
        _in_tiles(queue, narrow, _THREADS, out, a, b, precision, finish)
    elif count == 1 and "grid_sync" in queue.device.features and not (is_cpu and work <= _MOST_FOR_ONE_CORE):
        _by_the_grid._launch_on(queue, None, _THREADS, out[0], a[0], b[0], precision, finish)
    else:
        side = 256 if is_cpu else 128 if min(m, n) > 64 else 64
        _in_tiles(queue, (side, side), WARP_SIZE if is_cpu else 2 * side, out, a, b, precision, finish)


def _suits_threads(is_cpu: bool, out: Tensor, k: int) -> bool:
    (_, m, n), is_brief = out.shape, not is_cpu and k <= 2 * _SHORT and out.size * k <= _MOST_IN_ONE_WAVE
    is_small = m * n * k <= _MOST_FOR_THREADS and (is_cpu or k <= max(_SHORT, out.size // _THREADS))
    return is_small or is_brief or out.dtype is bool_


def _launch_by_estimate(queue: Queue, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any) -> bool:
    """Launch the quicker of the tile kernel and Hopper's, unless another should do it. Give whether it did."""
    (count, m, n), k = out.shape, a.shape[2]
    own = hopper.choose(queue, out, a, b, precision)
    has_tma = own is not None and not own.copies
    few, along = min(m, n), a.strides[2] if n <= m else b.strides[1]
    is_vectors = few <= (2 if a.dtype is f32 else 1) and (along == 1 or max(m, n) >= _THREADS)
    if (few <= 4 and k <= 16) or max(m, n) <= 4 or (is_vectors and not (has_tma and n > 1)):
        return False
    # The grid's kernel takes long to start, but has the best loop short of `wgmma`, if there are tiles enough for it.
    is_wide = min(m, n) >= _LONG and m * n >= _LONG**2 * queue.device.compute_units
    if count == 1 and is_wide and m * n * k >= _LEAST_FOR_THE_GRID and own is None:
        return False
    tiles = tiled.choose(queue, out, a, b)
    if own and (tiles is None or own.duration < tiles.duration):
        hopper.launch(queue, own.choice, out, a, b, precision, finish)
    elif tiles:
        tiled.launch(queue, tiles, out, a, b, precision, finish)
    return bool(own or tiles)


def _narrow_tile(count: int, m: int, n: int, units: int) -> tuple[int, int] | None:
    """For a skinny product, where most of a square tile would be empty: one that is not, if there will be enough."""
    if min(m, n) > _NARROW or max(m, n) < _LONG or count * ceildiv(max(m, n), _LONG) < units:
        return None
    return (_LONG, _NARROW) if n <= m else (_NARROW, _LONG)


def _in_tiles(
    queue: Queue, tile: Any, threads: int, out: Tensor, a: Tensor, b: Tensor, precision: Any, finish: Any
) -> None:
    (count, m, n), work = out.shape, ceildiv(out.size * a.shape[2], 16)
    blocks = min(count * ceildiv(m, tile[0]) * ceildiv(n, tile[1]), _MOST_BLOCKS)
    _by_blocks._launch_on(queue, blocks, threads, out, a, b, precision, tile, finish, work=work)
