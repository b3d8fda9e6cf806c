"""A scope's `copy` and `fill`. Neighbouring threads move neighbouring runs of up to 16 bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import Bool, Int
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import ceildiv, equal, every, is_static, known, product, select, surely
from gridwork.core.structs import StructType
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import describe
from gridwork.lang.nvidia.tensor_cores import cp_async, cp_async_commit, cp_async_wait
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors import overlap
from gridwork.lang.tensors.access import (
    WIDEST,
    at,
    is_one_access,
    is_valid,
    known_valid,
    on_parts,
    read,
    read_all,
    strided_parts,
    with_shape,
    write,
    write_all,
)
from gridwork.lang.tensors.storage import report_if_invalid
from gridwork.lang.tensors.values import Expression, expect_fresh
from gridwork.lang.threads.synchronisation import is_users_call
from gridwork.lib.matmul.sources import is_column_major, is_global, is_shared
from gridwork.lib.operands import coordinates, read_then_write, readable

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope


def move(scope: Scope, dst: Tensor, src: Any, fill: Any) -> None:
    """`src` into the corner of `dst`, and `fill` into the rest. Either may be None."""
    if src is not None and _conflict(dst, src, fill):
        _move_through_temporaries(scope, dst, src, fill)
    else:
        _move(scope, dst, src, fill)


@in_cpython
def _conflict(dst: Tensor, src: Tensor, fill: Any) -> Bool:
    if not is_users_call() or fill is None:
        return is_users_call() and overlap.conflicts(dst, src)
    shares = overlap.overlaps(dst, src)
    if shares is False or isinstance(src, Expression):
        return shares
    return known(shares & (overlap.is_same(with_shape(dst, src.shape), src) ^ True))


def _move_through_temporaries(scope: Scope, dst: Tensor, src: Any, fill: Any) -> None:
    def get(*index: Any) -> Any:
        return _read(src, index[:-1], index[-1])

    def put(value: Any, *index: Any) -> None:
        _write(dst, index[:-1], index[-1], value)

    read_then_write(scope, "`copy` overwrites elements that it has yet to read", src.shape, src.dtype, get, put)
    if fill is not None:
        for number in scope._share(0, dst.size):
            index = coordinates(number, dst.shape)
            if not every([position < extent for position, extent in zip(index, src.shape, strict=True)]):
                put(fill, *index)


def _move(scope: Scope, dst: Tensor, src: Any, fill: Any) -> None:
    if is_column_major(dst if src is None else src):
        dst, src = dst.T, None if src is None else src.T
    if dst.ndim > 1 and _is_dense(dst) and (src is None or (_is_dense(src) and src.shape == dst.shape)):
        _move_runs(scope, _flat(dst), None if src is None else _flat(src), fill)
    else:
        _move_runs(scope, dst, src, fill)


def _move_runs(scope: Scope, dst: Tensor, src: Any, fill: Any) -> None:
    width, (*outer, length) = _width(dst, src), dst.shape
    runs, is_async = ceildiv(length, width), _can_copy_async(dst, src)
    for number in scope._share(0, product(outer) * runs):
        *row, run = coordinates(number, (*outer, runs))
        first, stored = run * width, 0 if src is None else src.shape[-1]
        if src is not None and fill is not None:
            stored = select(every([index < extent for index, extent in zip(row, src.shape, strict=False)]), stored, 0)
        if src is not None and first + width <= stored:
            target, source = _run(dst, row, first, width), _run(src, row, first, width)
            if is_async and width > 1 and is_one_access(target) & is_one_access(source):
                cp_async(target, source)
            else:
                write_all(target, read_all(source))
        elif fill is not None and stored <= first <= length - width:
            write_all(_run(dst, row, first, width), [fill] * width)
        elif width > 1:
            for col in unroll(range(first, min(first + width, length)), by=1):
                if src is not None and col < stored:
                    _write(dst, row, col, _read(src, row, col))
                elif fill is not None:
                    _write(dst, row, col, fill)
    if is_async:
        cp_async_commit()
        cp_async_wait()


@in_cpython
def checked(dst: Tensor, src: Any, fill: Any) -> tuple[Any, Any, Any]:
    """Whether the tensors turn out to be usable, and unchecked views of rank 1 or more. A fault is noted otherwise."""
    what = "`fill`" if src is None and fill is not None else "`copy`"
    if not isinstance(dst, Tensor) or isinstance(dst, Expression):
        raise TypeError(f"{what} writes to a tensor in memory, not to {describe(dst)}.")
    if what == "`copy`" and not isinstance(src, Tensor):
        raise TypeError(f"`copy` reads from a tensor, not from {describe(src)}. To set every element, use `fill`.")
    tensors, fits = [dst] if src is None else [dst, src], True
    for part in (part for tensor in tensors for part in strided_parts(tensor)):
        report_if_invalid(part._storage)
    if src is not None:
        expect_fresh(src)
        advice = " To pad a smaller one, give `fill=`." * (fill is None)
        message = Complaint("A tensor of shape {} cannot be copied to one of shape {}." + advice, src.shape, dst.shape)
        pairs = list(zip(src.shape, dst.shape, strict=False))
        fits = src.ndim == dst.ndim and every(equal(a, b) if fill is None else a <= b for a, b in pairs)
        dst._required(fits, message)
        if fill is None:
            tensors = [with_shape(tensor, tuple(a if is_static(a) else b for a, b in pairs)) for tensor in tensors]
    usable = [on_parts(known_valid(tensor), Tensor.unchecked) for tensor in tensors]
    usable = [tensor if tensor.ndim else tensor[None] for tensor in usable]
    return is_valid(*tensors) & fits, usable[0], None if src is None else readable(usable[1])


@in_cpython
def _is_dense(tensor: Tensor) -> Any:
    return not tensor._parts and tensor.layout._is_dense()


@in_cpython
def _flat(tensor: Tensor) -> Tensor:
    return tensor._view(Layout._trusted((tensor.size,), (1,)))


@in_cpython
def _width(dst: Tensor, src: Tensor | None) -> int:
    """How many elements a thread moves at once. A CPU's warp already moves its lanes' elements as one vector."""
    dtypes = [tensor.dtype for tensor in (dst, src) if tensor is not None]
    if not active().target.has_wide_accesses or any(isinstance(dtype, StructType) for dtype in dtypes):
        return 1
    is_strided = any(not x._parts and not surely(x.strides[-1] == 1) for x in (dst, src) if x is not None)
    return 1 if is_strided else WIDEST // max(dtype.itemsize for dtype in dtypes)


@in_cpython
def _can_copy_async(dst: Tensor, src: Tensor | None) -> bool:
    """Whether `cp.async` can do it, so that all of a thread's runs are on their way at once."""
    if src is None or src._parts or src.dtype is not dst.dtype or active().target.capability < 80:
        return False
    return not active().is_differentiating and is_global(src) and is_shared(strided_parts(dst)[0])


@in_cpython
def _run(tensor: Tensor, row: Any, first: Int, width: int) -> Tensor:
    def cut(part: Tensor) -> Tensor:
        return part._view(Layout._trusted((width,), part.strides), offset=first * part.strides[0])

    return on_parts(at(tensor, *row), cut)


@in_cpython
def _read(tensor: Tensor, row: Any, col: Int) -> Any:
    return read(at(tensor, *row, col))


@in_cpython
def _write(tensor: Tensor, row: Any, col: Int, value: Any) -> None:
    write(at(tensor, *row, col), value)
