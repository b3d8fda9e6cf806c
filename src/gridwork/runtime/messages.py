"""Turns the records that kernels write into exceptions and printed text."""

from __future__ import annotations

import itertools
import struct
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gridwork.core.arithmetic import from_bits
from gridwork.core.dtypes import DType, f32, f64
from gridwork.core.errors import Error, LaunchError, also_builtin
from gridwork.core.expression import Expression
from gridwork.core.plan import MAX_RECORD_VALUES, RECORD_HEADER_WORDS, Field, LaunchPlan, Site

PRINT_WORDS = 1 << 21
_LAUNCH_SIZES = 6
_NUMBER_BITS = 32
_plans: weakref.WeakValueDictionary[int, LaunchPlan] = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def register(plan: LaunchPlan) -> int:
    """The number, never 0, by which a kernel's records name it. The plan must be kept until those have been read."""
    number = next(_numbers)
    _plans[number] = plan
    return number


def register_again(plans: Mapping[int, LaunchPlan]) -> None:
    """For plans that a destructor has kept. The garbage collector clears weak references before it calls any."""
    _plans.update(plans)


def plan_of(number: int) -> LaunchPlan:
    return _plans[number % (1 << _NUMBER_BITS)]


def with_thread(number: int, ident: int) -> int:
    """A kernel's number, with a hash of the launching thread above it. Native launchers compute the same."""
    return number | (ident ^ ident >> _NUMBER_BITS) % (1 << _NUMBER_BITS) << _NUMBER_BITS


def was_launched_by(number: int, ident: int) -> bool:
    return with_thread(number % (1 << _NUMBER_BITS), ident) == number


def fault_words() -> int:
    return RECORD_HEADER_WORDS + _LAUNCH_SIZES + MAX_RECORD_VALUES


def parameter_format(plan: LaunchPlan) -> list[str]:
    """`struct`'s code for each parameter, the three hidden ones included."""
    codes = [
        "Q" if dtype is None else {"l": "q", "L": "Q"}.get(dtype.dtype.char, dtype.dtype.char)
        for dtype in plan.parameters
    ]
    return [*codes, "Q", "Q", "Q"]


def fault_from(record: Sequence[int]) -> Error:
    plan = plan_of(record[0])
    site = plan.sites[record[1] - 1]
    assert site.error is not None
    text = _render(plan, site, record[RECORD_HEADER_WORDS:])
    where = f"block {tuple(record[2:5])}, thread {tuple(record[5:8])}"
    return also_builtin(site.error, f"{text}, in {where}." if text else f"In {where}.", site.location)


def write_printed(words: Sequence[int], overflowed: bool, fault: Error | None) -> Error | None:
    """Write what kernels printed. Give the error to raise: their fault, or else that some of it was lost."""
    lines, place, location = [], 0, None
    while place < len(words) and words[place]:
        plan = plan_of(words[place])
        site = plan.sites[words[place + 1] - 1]
        place += RECORD_HEADER_WORDS
        count = sum(1 + piece.dtype.is_complex for piece in site.message if isinstance(piece, Field))
        lines.append(_render(plan, site, words[place : place + count]))
        place, location = place + count, site.location
    print(end="".join(lines), file=sys.stdout, flush=True)
    if not overflowed:
        return fault
    message = (
        f"Kernels printed more than the {8 * PRINT_WORDS >> 20} MiB that can wait to be shown, and all but the first "
        f"{len(lines):,} messages are lost. Print from fewer threads, or wait between launches."
    )
    if fault is None:
        return LaunchError(message, location)
    fault.add_note(message)
    return fault


def _render(plan: LaunchPlan, site: Site, values: Sequence[int]) -> str:
    remaining = iter(values)
    pieces = []
    for piece in site.message:
        if isinstance(piece, Field):
            pieces.append(_format(piece, remaining))
        elif isinstance(piece, Expression):
            pairs = zip(plan.reported, values[_LAUNCH_SIZES:], strict=False)
            parameters = {index: from_bits(bits, plan.parameters[index] or f64) for index, bits in pairs}
            pieces.append(str(piece.evaluate(parameters, values[:3], values[3:_LAUNCH_SIZES])))
        else:
            pieces.append(piece)
    return "".join(pieces)


def _format(field: Field, words: Iterator[int]) -> str:
    dtype = field.dtype
    number = _decode(next(words), dtype.real, shortest=not field.spec)
    if dtype.is_complex:
        number = complex(number, _decode(next(words), dtype.real, shortest=not field.spec))
    try:
        return format(repr(number) if field.conversion else number, field.spec)
    except (ValueError, OverflowError):  # Only `:c` depends on the value.
        return repr(number)


def _decode(bits: int, dtype: DType, shortest: bool) -> Any:
    """With `shortest`, a float is the shortest decimal that rounds to it, so that an `f32` 0.1 prints as 0.1."""
    if not dtype.is_float or dtype is f64 or (dtype is f32 and not shortest):
        return from_bits(bits, dtype)
    exact = dtype.unsigned(bits).view(dtype.dtype)
    return float(str(exact)) if shortest else float(exact)


def packer(codes: list[str], slot_bytes: int | None = None) -> struct.Struct:
    """Packs with C's alignment, or each value at the start of a slot."""
    if slot_bytes is None:
        return struct.Struct("@" + "".join(codes))
    return struct.Struct("=" + "".join(code + "x" * (slot_bytes - struct.calcsize(code)) for code in codes))
