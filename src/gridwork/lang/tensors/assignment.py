"""`view[...] = value` in a kernel, done by the calling thread."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

from gridwork.core.aliases import DTypeLike, Int
from gridwork.core.dtypes import DType, f32
from gridwork.core.layout import views
from gridwork.core.layout.layout import Layout
from gridwork.core.layout.symbolic import equal, every, is_static, product, surely
from gridwork.core.promotion import meet_without_loss, settle
from gridwork.core.structs import Record, StructType, as_dtype
from gridwork.core.tensor.storage import Complaint
from gridwork.core.tensor.tensor import Tensor
from gridwork.core.tensor.zipped import Mapped
from gridwork.frontend.evaluate import iteration
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import LoopHints
from gridwork.frontend.objects import lift
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import type_of
from gridwork.lang.numbers.conversion import cast, expect_number
from gridwork.lang.numbers.integer_facts import usual_extent
from gridwork.lang.tensors import access as tensor_access
from gridwork.lang.tensors import copies as tensor_copies
from gridwork.lang.tensors import freshness, overlap
from gridwork.lang.tensors.access import (
    at,
    each_run,
    is_valid,
    known_valid,
    read_all,
    strided_parts,
    with_shape,
    write_all,
)
from gridwork.lang.tensors.temporaries import MOST_IN_A_TEMPORARY, with_temporaries
from gridwork.lang.tensors.values import (
    MOST_IN_REGISTERS,
    Expression,
    Registers,
    expect_fresh,
    fits_in_registers,
    in_registers,
    with_own_registers,
)

_TOO_LARGE = (
    "This assignment overwrites one of its values before it is stored, and a thread's temporary holds only "
    f"{MOST_IN_A_TEMPORARY} elements. Larger views can be swapped if they have one shape and do not partly overlap."
)


class _Transfer(NamedTuple):
    view: Tensor
    value: Any  # A tensor, or what one element can hold.
    mismatch: str | Complaint = ""  # The error if `value` cannot be broadcast.


def assign_together(pairs: list[tuple[Tensor, Any]]) -> None:
    """Each `view[...] = value` in turn, but with every value as it was before the first."""
    transfers = [transfer for pair in pairs for transfer in _transfers(*pair)]
    if len(transfers) == 1:
        _transfer(*transfers[0])
        return
    kept = [
        new
        for index, old in enumerate(transfers)
        for new in (_in_registers(old) if _is_late(transfers, index) else [old])
    ]
    for group in _independent_groups(kept):
        _transfer_together(group)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors, and the elements that references stand for, in nested tuples and lists."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else [value._element] if isinstance(value, Record) else []


def _transfers(view: Tensor, value: Any) -> list[_Transfer]:
    """An assignment taken apart, until no value is a container of tensors."""
    if isinstance(view, Expression):
        raise TypeError(f"This is {view._what}, so it cannot be written to. Store it in a tensor first.")
    if isinstance(value, Record):
        value = value._element
    if isinstance(value, Tensor):
        return _tensor_transfers(view, value)
    if isinstance(view.dtype, StructType) and not view.dtype.is_several(value):
        if view._parts or not tensors_in(items := view.dtype.values_of(value)):
            return [_Transfer(view, value)]
        pairs = zip(view.dtype.fields, items, strict=True)
        return [transfer for field, item in pairs for transfer in _transfers(view[field.name], lift(item))]
    if isinstance(value, tuple | list):
        return _item_transfers(view, iteration.items_of(value))
    return [_Transfer(view, value)]


def _item_transfers(view: Tensor, items: list[Any]) -> list[_Transfer]:
    if not view.ndim:
        raise TypeError(f"A tensor's element needs a number, but got {len(items)} values.")
    shape = None if isinstance(view.dtype, StructType) else _shape_of(items)
    if shape is not None and fits_in_registers(shape):
        return _tensor_transfers(view, array(items, view.dtype))
    message = Complaint("{} values cannot be assigned to a tensor of shape {}.", len(items), view.shape)
    view = view._required(view.shape[0] == len(items), message)
    return [transfer for index, item in enumerate(items) for transfer in _transfers(at(view, index), item)]


def _tensor_transfers(view: Tensor, source: Tensor) -> list[_Transfer]:
    expect_fresh(source)
    if isinstance(source.dtype, StructType) and not isinstance(view.dtype, StructType):
        raise TypeError(f"A struct of type {source.dtype} cannot be stored in a tensor of {view.dtype}. Pick a field.")
    message = Complaint("A tensor of shape {} cannot be assigned to one of shape {}.", source.shape, view.shape)
    # Where only the source's extent is static, the destination's must be the same.
    theirs = _right_aligned(source.shape, view.ndim)
    shape = tuple(
        other if is_static(other) and other != 1 else own for own, other in zip(view.shape, theirs, strict=True)
    )
    matches = every(own == extent for own, extent in zip(view.shape, shape, strict=True))
    return [_Transfer(with_shape(view._required(matches, message), shape), with_own_registers(source), message)]


# Several at once.


def _touches(view: Tensor, value: Any) -> bool:
    return isinstance(value, Tensor) and any(overlap.may_alias(view, read.tensor) for read in overlap.reads(value))


def _is_late(transfers: list[_Transfer], index: int) -> bool:
    """Whether an earlier store may change this one's value."""
    value = transfers[index].value
    return isinstance(value, Tensor) and any(_touches(earlier.view, value) for earlier in transfers[:index])


def _in_registers(transfer: _Transfer) -> list[_Transfer]:
    """`transfer` with its value read now, if that is a struct or a few numbers."""
    view, source, _ = transfer
    if isinstance(source.dtype, StructType):
        return [transfer] if source.ndim else _transfers(view, tensor_access.read(source))
    is_small = is_static(*source.shape) and source.size <= tensor_access.MOST_UNROLLED
    return [transfer._replace(value=array(source)) if is_small else transfer]


def _independent_groups(transfers: list[_Transfer]) -> list[list[_Transfer]]:
    """Split transfers into groups of which none writes what another uses."""
    if not any(_is_late(transfers, index) for index in range(len(transfers))):
        return [transfers]

    def meet(a: _Transfer, b: _Transfer) -> bool:
        is_shared = overlap.has_same_base(a.view, b.view) or _touches(a.view, b.view)
        return is_shared or _touches(a.view, b.value) or _touches(b.view, a.value)

    groups: list[list[int]] = []
    for index, transfer in enumerate(transfers):
        met = [group for group in groups if any(meet(transfers[other], transfer) for other in group)]
        groups = [group for group in groups if group not in met] + [sorted(itertools.chain([index], *met))]
    return [[transfers[index] for index in group] for group in groups]


def _transfer_together(transfers: list[_Transfer]) -> None:
    late = [index for index in range(len(transfers)) if _is_late(transfers, index)]

    def in_turn(copies: Any = ()) -> None:
        values = dict(zip(late, copies, strict=False))
        for index, (view, value, mismatch) in enumerate(transfers):
            _transfer(view, values.get(index, value), mismatch)

    def carefully() -> None:
        sources = [transfers[index].value for index in late]
        pairs = [(earlier.view, transfers[index].value) for index in late for earlier in transfers[:index]]
        refuse = functools.partial(overlap.refuse, True, _TOO_LARGE, *(view for view, _ in pairs), *sources)
        is_changed = overlap.some(overlap.overlaps(*pair) for pair in pairs)
        control.branch(is_changed, lambda: with_temporaries(sources, in_turn, refuse), in_turn)

    if not late:
        in_turn()
    elif all(isinstance(transfer.value, Tensor) for transfer in transfers):
        freshness.note_store()
        pairs = [_broadcast(*transfer) for transfer in transfers]
        control.branch(tensor_copies.can_copy_in_step(pairs), lambda: tensor_copies.copy_in_step(pairs), carefully)
    else:
        carefully()


# One at a time.


def _right_aligned(shape: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return ((1,) * rank + shape)[len(shape) :]


def _transfer(view: Tensor, value: Any, mismatch: str | Complaint = "") -> None:
    """Store `value` in `view`. A ragged tile is nearly always whole, so that case gets straight code with no checks."""
    if not isinstance(value, Tensor) and not view.ndim:
        tensor_access.write(view, value)
        return
    if isinstance(value, Tensor) and _is_same_view(view, value):  # As at the end of `t[i] += row`.
        return
    if not isinstance(view._storage.address, Registers):
        freshness.note_store()
    usual = [usual_extent(extent) for extent in view.shape]
    whole = tuple(most for most, _ in usual)
    if is_static(*view.shape) or min(whole) <= 0 or product(whole) > tensor_access.MOST_UNROLLED:
        _transfer_any(view, value, mismatch)
        return
    is_whole, source = is_valid(view) & every(holds for _, holds in usual), value
    if isinstance(value, Tensor):
        pairs = list(zip(value.shape, _right_aligned(whole, value.ndim), strict=True))
        is_whole = is_whole & is_valid(value) & every(_reaches(own, most) for own, most in pairs if not is_static(own))
        source = known_valid(with_shape(value, tuple(own if is_static(own) else most for own, most in pairs)))
    control.branch(
        is_whole,
        lambda: _transfer_any(known_valid(with_shape(view, whole)), source, mismatch),
        lambda: _transfer_any(view, value, mismatch),
    )


def _reaches(extent: Int, wanted: int) -> Any:
    most, holds = usual_extent(extent)
    return holds if most == wanted else extent == wanted


def _transfer_any(view: Tensor, value: Any, mismatch: str | Complaint) -> None:
    if not isinstance(value, Tensor):
        each_run([view], lambda runs, is_wide: write_all(runs[0], [value] * runs[0].size, is_wide), LoopHints())
        return
    tensor_copies.copy(*_broadcast(view, value, mismatch))


def _broadcast(view: Tensor, value: Tensor, mismatch: str | Complaint) -> tuple[Tensor, Tensor]:
    source = value._broadcast(view.shape, mismatch)
    return view._required(views.broadcast(strided_parts(value)[0].layout, view.shape)[1], mismatch), source


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if type(a) is not type(b) or a.dtype is not b.dtype or a.ndim != b.ndim or not a.ndim:
        return False
    if isinstance(a, Mapped) and isinstance(b, Mapped):
        return a._mapping is b._mapping and a._start is b._start and all(map(_is_same_view, a._parts, b._parts))
    pairs = zip((a._offset, *a.shape, *a.strides), (b._offset, *b.shape, *b.strides), strict=True)
    return a._storage.address is b._storage.address and all(surely(equal(*pair)) for pair in pairs)


@in_cpython
def array(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """A small tensor in registers, with a copy of nested tuples or lists of numbers, or of a tensor of static shape."""
    data = _with_launch_shapes(data)
    shape = _shape_of(data)
    if shape is None:
        raise ValueError("A tensor in registers needs a shape known while compiling, and rows of one length.")
    if not fits_in_registers(shape):
        raise ValueError(f"Registers hold up to {MOST_IN_REGISTERS} numbers, not a shape of {shape}. Use `gw.local`.")
    values = _numbers_in(data)
    if isinstance(chosen := as_dtype(dtype) if dtype is not None else common_type(values), StructType):
        raise TypeError(f"`gw.array` holds numbers, not {chosen}. Use `gw.local`.")
    return in_registers([cast(chosen, value) for value in values], chosen, shape)


def with_launch_shape(tensor: Tensor) -> Tensor:
    """`tensor` with each extent that the launch knows compiled in, since registers can have no other."""
    if is_static(*tensor.shape):
        return tensor
    tensor = with_shape(tensor, tuple(map(overlap.at_launch, tensor.shape)))
    if tensor._parts or not is_static(*tensor.shape) or overlap.at_launch(tensor.layout._is_dense()) is not True:
        return tensor
    return tensor._view(Layout.row_major(*tensor.shape))  # Its elements are then at constant offsets.


def _with_launch_shapes(data: Any) -> Any:
    if isinstance(data, tuple | list):
        return [_with_launch_shapes(item) for item in iteration.items_of(data)]
    return with_launch_shape(data) if isinstance(data, Tensor) else data


def _shape_of(data: Any) -> tuple[int, ...] | None:
    if isinstance(data, Tensor):
        return data.shape if is_static(*data.shape) else None
    if not isinstance(data, tuple | list | range):
        return ()
    shapes = [_shape_of(item) for item in iteration.items_of(data)]
    inner = shapes[0] if shapes else ()
    return None if inner is None or any(shape != inner for shape in shapes) else (len(shapes), *inner)


def _numbers_in(data: Any) -> list[Any]:
    if isinstance(data, Tensor):
        expect_fresh(data)
        return read_all(data)
    if isinstance(data, tuple | list | range):
        return [number for item in iteration.items_of(data) for number in _numbers_in(item)]
    return [expect_number(data, "A tensor's element")]


def common_type(values: list[Any]) -> DType:
    default_float = active().default_float
    types = [type_of(expect_number(value, "A tensor's element")) for value in values]
    return (
        settle(functools.reduce(lambda a, b: meet_without_loss(a, b, default_float), types), default_float)
        if types
        else f32
    )
