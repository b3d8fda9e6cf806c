"""Converts small integers to floats with no `I2F`, whose throughput is low.

A field is put in the fraction of a power of two whose last place it then counts, and that power is subtracted.
"""

from __future__ import annotations

from collections.abc import Sequence

from gridwork.core.dtypes import DType, bf16, f32
from gridwork.ir.nodes import Value, constant
from gridwork.passes.lower.packing.fields import Field, in_word_of, interval
from gridwork.passes.lower.packing.formats import FRACTION_BITS, exact_bits
from gridwork.passes.lower.packing.words import Bytes, Words

_WIDEST_FOR_F32 = 16


def to_f32(words: Words, field: Field) -> Value | None:
    """None where a conversion is as quick: that of a whole register, which takes no mask."""
    low, high = interval(field.word)
    is_alone = field.word.type.bits >= 32 and not field.shift and high - low <= field.mask
    if is_alone or field.width > _WIDEST_FOR_F32 or field.largest >= 2**22:
        return None
    word, shift = _in_register(words, field)
    if field.width == 8 and shift % 8 == 0:
        biased, shift = words.gather((_flipped_byte(words, word, shift // 8, field.flip), 0, 0, 0x4B)), 0
    else:
        if shift + field.width > FRACTION_BITS[f32]:
            dropped = min(shift, 16)  # So that the word's other fields can share this.
            word, shift = words.pure("shr", word, dropped), shift - dropped
        biased = words.pure("and_xor", word, field.mask << shift, _power(f32, shift) | field.flip << shift)
    bias = constant(2 ** (FRACTION_BITS[f32] - shift) - field.offset, f32)
    return words.pure("sub", words.pure("bitcast", biased, type=f32), bias, type=f32)


def to_pair(words: Words, low: Field, high: Field, element: DType) -> Value | None:
    """Two fields as `f16`s or `bf16`s, side by side. None if they are too wide for that."""
    fields, room = (in_word_of(high, low), in_word_of(low, high)), FRACTION_BITS[element]
    if element is bf16 and low.width == high.width == 8:
        return _bytes_to_bf16(words, fields)
    if max(low.width, high.width) > room:
        return None
    parts, shifts = zip(*(_in_half(words, field, room) for field in fields), strict=True)
    placed = list(zip(fields, shifts, strict=True))
    biases = _both([exact_bits(2 ** (room - shift) - field.offset, element) for field, shift in placed])
    if biases is None:
        return None
    (word, first), (other, second) = parts[0][0], parts[1][0]
    if word is other and all(field.width == 8 and not shift and field.flip == low.flip for field, shift in placed):
        top = _power(element, 0) >> 8
        a, b = (_flipped_byte(words, word, position, low.flip) for position in (first, second))
        biased = words.gather((a, top, b, top))
    else:
        masks = _side_by_side([field.mask << shift for field, shift in placed])
        powers = _side_by_side([_power(element, shift) | field.flip << shift for field, shift in placed])
        biased = words.pure("and_xor", words.gather(parts[0] + parts[1]), masks, powers)
    return words.pure("narrow_arithmetic", biased, biases, operation="sub", element=element)


def _bytes_to_bf16(words: Words, fields: Sequence[Field]) -> Value | None:
    """The fraction holds seven bits. The eighth goes in the exponent of what is subtracted: 128 or 256."""
    rest = _both([exact_bits(field.offset + 128, bf16) for field in fields])
    if rest is None:
        return None
    word = words.gather(_in_half(words, fields[0], 8)[0] + _in_half(words, fields[1], 8)[0])
    flips = _side_by_side([field.flip for field in fields])
    biased = words.pure("and_xor", word, 0x007F007F, 0x43004300 ^ flips & 0x007F007F)
    bias = words.pure("and_xor", word, 0x00800080, 0x43804380 ^ flips & 0x00800080)
    centred = words.pure("narrow_arithmetic", biased, bias, operation="sub", element=bf16)
    return words.pure("narrow_arithmetic", centred, rest, operation="add", element=bf16) if rest else centred


def _in_register(words: Words, field: Field) -> tuple[Value, int]:
    """A `u32` that holds the field, and its shift there."""
    word, shift = field.word, field.shift
    if shift + field.width > 32:
        dropped = min(shift, 32)
        word, shift = words.pure("shr", word, constant(dropped, word.type), type=word.type), shift - dropped
    return words.pure("cast", word), shift


def _in_half(words: Words, field: Field, room: int) -> tuple[Bytes, int]:
    """Two bytes that have the field in their lowest `room` bits, and its shift there."""
    word, shift = _in_register(words, field)
    position, shift = divmod(shift, 8)
    if shift + field.width > room:
        word, shift = words.pure("shr", word, shift), 0
    return ((word, position), (word, position + 1) if shift + field.width > 8 else None), shift


def _flipped_byte(words: Words, word: Value, position: int, flip: int) -> tuple[Value, int]:
    return words.pure("xor", word, flip * 0x01010101), position  # All four, for the word's other bytes to share.


def _power(element: DType, shift: int) -> int:
    """The bits of the power of two in which the bit at `shift` is worth 1."""
    bits = exact_bits(2 ** (FRACTION_BITS[element] - shift), element)
    assert bits is not None
    return bits


def _side_by_side(halves: Sequence[int]) -> int:
    return halves[0] | halves[1] << 16


def _both(halves: Sequence[int | None]) -> int | None:
    low, high = halves
    return None if low is None or high is None else _side_by_side([low, high])
