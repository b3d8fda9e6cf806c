"""Inline PTX."""

from __future__ import annotations

import re
from typing import Any

from gridwork.core.dtypes import DType, bool_, u32, u64
from gridwork.core.structs import as_dtype
from gridwork.core.tensor.pointer import Pointer
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import active
from gridwork.frontend.values import scalar, storage_of, type_of
from gridwork.ir.nodes import SHARED, Value
from gridwork.lang.numbers.conversion import cast, expect_number, settled, value_of

_MARKERS = re.compile(r"%%|[%$](\d+)|\$")
_STRING_OR_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_WRITES = re.compile(r"\b(st|atom|red|multimem|discard|tensormap|store|reduce|bulk)\.")


@in_cpython
def asm(text: str, *operands: Any, returns: Any = None) -> Any:
    """Run PTX in which `%0`, `%1`, … (or `$0`, `$1`, …) stand for the results, and then for the operands.

    `returns` is a type or a tuple of types. Each register has its value's width. A tensor stands for the address of
    its first element: 32 bits in shared memory, and 64 elsewhere.
    """
    session = active()
    if session.target.poses_as:
        raise ValueError(f'{session.target} cannot run inline PTX. Check this kernel\'s portable path on "check".')
    if "asm" not in session.target.intrinsics:
        raise ValueError(f'PTX cannot run on {session.target}. Put this under `if gw.target.kind == "cuda":`.')
    if not isinstance(text, str) or not text.isascii() or "\0" in text:
        raise TypeError("The text of `gw.cuda.asm` must be an ASCII string that is known while compiling.")
    if session.target.hides_source:
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", text)
    kinds = [
        as_dtype(kind) for kind in (returns if isinstance(returns, tuple) else [] if returns is None else [returns])
    ]
    values = [_register(operand, _only_reads(text, len(kinds) + at)) for at, operand in enumerate(operands)]
    count = len(kinds) + len(values)

    def translate(marker: re.Match[str]) -> str:
        if marker[1] is None:
            return "%" if marker[0] == "%%" else "$$"
        if int(marker[1]) >= count:
            raise ValueError(f"The PTX uses {marker[0]}, but there are only {count} results and operands.")
        return f"${{{int(marker[1])}}}"

    op = session.emit("asm", values, [_register_type(kind) for kind in kinds], text=_MARKERS.sub(translate, text))
    results = tuple(scalar(value, kind) for value, kind in zip(op.results, kinds, strict=True))
    return results if isinstance(returns, tuple) else results[0] if results else None


@in_cpython
def prefetch(view: Tensor) -> None:
    """Start to bring the line with a view's first element into a GPU's L2 cache. Elsewhere it does nothing."""
    if "asm" in active().target.intrinsics:
        asm("prefetch.global.L2 [%0];", view)


def _register_type(dtype: DType) -> DType:
    if dtype.is_complex or (dtype.bits == 8 and dtype is not bool_):
        raise TypeError(f"PTX has no register for {dtype}. Use a real type of 16 bits or more.")
    return storage_of(dtype)


def _only_reads(text: str, number: int) -> bool:
    """Whether the PTX uses that operand only as an address to read from."""
    return not _WRITES.search(text) and not re.search(rf"[%$]{number}\b", re.sub(r"\[[^]]*]", "", text))


def _register(operand: Any, only_read: bool) -> Value:
    if isinstance(operand, Pointer):
        operand = operand._window._view(operand._window.layout, offset=operand._position)
    if isinstance(operand, Tensor):
        if operand._parts:
            operand = operand.unchecked()._flat_element(0)
        pointer = operand._storage.address.value
        start = active().builder.pure("address", pointer, type=u64, only_read=only_read)
        address = scalar(start) + operand._offset * operand.dtype.itemsize
        return cast(u32 if pointer.type is SHARED else u64, address).value
    number = settled(expect_number(operand, "`gw.cuda.asm`"))
    _register_type(dtype := type_of(number).dtype)
    return value_of(number, dtype)
