"""The tensors that a scope's `copy`, `fill` and `matmul` are given: whose they are, and what to do if they overlap."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gridwork.core.aliases import ShapeLike
from gridwork.core.dtypes import DType
from gridwork.core.layout.layout import leaves
from gridwork.core.layout.symbolic import ceildiv, product
from gridwork.core.target import WARP_SIZE
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.evaluate.calls import call
from gridwork.frontend.objects import lift
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.values import Address
from gridwork.ir.nodes import LOCAL
from gridwork.lang.numbers.integer_facts import upper_bound
from gridwork.lang.python.ranges import unroll
from gridwork.lang.tensors import freshness, overlap
from gridwork.lang.tensors.access import at, read, strided_parts, write
from gridwork.lang.tensors.temporaries import MOST_IN_A_TEMPORARY, with_room
from gridwork.lang.tensors.values import Expression, Registers, with_own_registers
from gridwork.lang.threads.indices import block_dim
from gridwork.lang.threads.launch_bounds import assumed
from gridwork.passes.analyses.convergence import OWN_MEMORY

if TYPE_CHECKING:
    from gridwork.lib.scopes.base import Scope


def _within(value: Any) -> list[Any]:
    """`value` and, for an expression or a tuple, all that it is made from."""
    if isinstance(value, Expression):
        return [value, *_within((*value._parts, *value._arguments))]
    return [inner for item in value for inner in _within(item)] if isinstance(value, tuple) else [value]


@in_cpython
def readable(tensor: Tensor) -> Tensor:
    """`tensor`, such that stores to registers do not change it."""
    return with_own_registers(tensor)


@in_cpython
def note_operands(scope: Scope, written: Tensor, read: Any) -> tuple[list[Any], list[Any]]:
    """The numbers on which the scope's threads must agree: those that place the views, and those held in registers."""
    alike, own = list[Any](), list[Any]()
    for item in () if scope._name == "thread" else [written, *_within(read)]:
        if not isinstance(item, Tensor):
            alike.append(item)
        elif not isinstance(item, Expression):
            address, is_written = item._storage.address, item is written
            if isinstance(address, Address) and address.value.type is LOCAL:
                raise TypeError(OWN_MEMORY.format(f"{'write to' if is_written else 'read'} `gw.local` memory"))
            if isinstance(address, Registers) and is_written:
                raise TypeError(OWN_MEMORY.format("write to a tensor in registers"))
            own += map(lift, address.items) if isinstance(address, Registers) else ()
            alike += [address, *((part._offset, part.shape, part.strides) for part in strided_parts(item))]
            alike += [item._start, *leaves(item._mapping.strides)] if isinstance(item, Mapped) else []
    return alike, own


@in_cpython
def keeping_fresh(read: Any, work: Any) -> None:
    """Call `work`, which stores, and which may compute the expressions in `read` after it has begun to."""
    with freshness.kept_fresh([item._freshness for item in _within(read) if isinstance(item, Expression)]):
        freshness.note_store()
        call(work)
    freshness.note_store()


def coordinates(number: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(shape) == 1:
        return (number,)
    rest, last = divmod(number, max(shape[-1], 1))
    return (*coordinates(rest, shape[:-1]), last)


def read_then_write(scope: Scope, problem: str, shape: ShapeLike, dtype: DType, get: Any, put: Any) -> None:
    """Call `put(get(*index), *index)` for each index, with every `get` before any `put`; or report `problem`."""
    size, capacity = product(shape), _capacity(scope, shape)

    def use(kept: Tensor) -> None:
        turns = unroll(range(ceildiv(size - scope.rank, max(scope.size, 1))), by=1)
        for turn in turns:
            _keep(kept, turn, get(*coordinates(turn * scope.size + scope.rank, shape)))
        scope._wait()
        for turn in turns:
            put(_kept(kept, turn), *coordinates(turn * scope.size + scope.rank, shape))

    if size <= max(MOST_IN_A_TEMPORARY, scope.size * (MOST_IN_A_TEMPORARY // WARP_SIZE)):
        _with_room(dtype, capacity, use)
    else:
        _refuse(problem, shape)


@in_cpython
def _capacity(scope: Scope, shape: ShapeLike) -> int:
    """The most elements that one thread may have to keep."""
    bound = math.prod(map(upper_bound, shape))
    threads = scope._lanes or WARP_SIZE
    if threads > 1 and bound > 1 and not assumed(block_dim.x * block_dim.y * block_dim.z % threads == 0):
        threads = 1
    return max(ceildiv(min(bound, MOST_IN_A_TEMPORARY), threads), 1)


@in_cpython
def _with_room(dtype: DType, capacity: int, use: Any) -> None:
    with_room(dtype, capacity, lambda room: call(use, room))


@in_cpython
def _keep(room: Tensor, index: Any, value: Any) -> None:
    write(at(room, index), value)


@in_cpython
def _kept(room: Tensor, index: Any) -> Any:
    return read(at(room, index))


@in_cpython
def _refuse(problem: str, shape: ShapeLike) -> None:
    limit = f"which hold {MOST_IN_A_TEMPORARY} elements, or {MOST_IN_A_TEMPORARY // WARP_SIZE} for each thread"
    text = f"{problem}, and the shape {{}} is too large for temporaries, {limit}. Write to other memory."
    overlap.refuse(True, Complaint(text, shape))
