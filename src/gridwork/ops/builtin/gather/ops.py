"""`take`, `scatter_add`, `nonzero` and their kin. Indices are checked, and a negative one counts from the end."""

from __future__ import annotations

from typing import Any

import gridwork.ops as ops
from gridwork.core.dtypes import bool_
from gridwork.core.errors import also_builtin
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.elementwise import arithmetic
from gridwork.ops.builtin.gather import launch
from gridwork.ops.builtin.gather.compaction import Compaction
from gridwork.ops.builtin.gather.launch import Picks
from gridwork.ops.builtin.samples import sampled_op
from gridwork.runtime import arrays


@sampled_op(lambda x: (x, ops.argmax(x, 1), 1))
def take(a: Any, indices: Any, axis: int | None = None, out: Any = None) -> Any:
    """The elements at `indices` along an axis; with `axis=None`, of all elements in row-major order."""
    x, axis = operands.along("take", operands.strided(a), axis)
    return operands.delivered("take", launch.gather(x, Picks([axis], [operands.indices(indices)], axis)), out)


@sampled_op(lambda x: (x, ops.argsort(x), 1))
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """From each row along an axis, the elements that the same row of `indices` names, as `argsort` gives them."""
    (x, axis), picked = operands.along("take_along_axis", operands.strided(arr), axis), operands.indices(indices)
    if picked.ndim != x.ndim:
        problem = f"`take_along_axis` needs indices of rank {x.ndim}, but their shape is {picked.shape}."
        raise also_builtin(ValueError, problem)
    first = x._view(Layout._trusted(operands.replaced(x.shape, axis, 1), x.strides))
    first = first._broadcast(operands.broadcast_shape([first.shape, picked.shape], IndexError), "")
    strides = x.strides[axis], *operands.replaced(first.strides, axis, 0)
    return launch.read(x._view(Layout._trusted((x.shape[axis], *first.shape), strides)), [picked])


@sampled_op(lambda x: (x.T.copy(), ops.argmax(x, 0) % x.shape[1], x.T), rtol=1e-4)
def scatter_add(out: Any, indices: Any, values: Any) -> Any:
    """Add each `values[i]` to `out[indices[i]]`, in place, and give `out`. An index may repeat.

    On a GPU the order of the additions varies, and so may the last bits of floats.
    """
    target = arrays.view_of(out, "`out`")
    if not operands.numbers("scatter_add", target).ndim:
        raise also_builtin(ValueError, "`scatter_add` adds along the first axis, but `out` has rank 0.")
    given = values if isinstance(values, int | float | complex) else operands.numbers("scatter_add", values)
    arithmetic.expect_writable(target, ops.result_type(target, given))
    picks = Picks([0], [operands.indices(indices)], 0)
    launch.scatter(target, picks, operands.values_for(target, given), adds=True)
    return out


@sampled_op(lambda x: (x > 0,))
def flatnonzero(a: Any) -> Tensor:
    """The row-major indices of the elements that are not zero. It waits, to learn how many there are."""
    x = operands.numbers("flatnonzero", a)
    return Compaction(x if x.dtype is bool_ else x != 0).places()[0]


@sampled_op(lambda x: (x > 0,))
def nonzero(a: Any) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero. It waits, to learn how many there are."""
    x = operands.numbers("nonzero", a)
    if not x.ndim:
        raise also_builtin(ValueError, "`nonzero` needs at least one axis, but the tensor has rank 0.")
    return Compaction(x if x.dtype is bool_ else x != 0).places(x.shape)


@sampled_op(lambda x: (x[0] > 0, x, 1))
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    """The slices along an axis for which `condition` holds. It waits, to learn how many there are."""
    if (mask := operands.numbers("compress", condition)).ndim != 1:
        raise also_builtin(ValueError, f"`compress` needs a condition of rank 1, but its shape is {mask.shape}.")
    return take(a, flatnonzero(operands.beside(operands.strided(a), mask)), axis, out)
