"""Computes two narrow floats at once, by following the scalar operations back from a word that holds them.

The frontend does a narrow operation in `f32` and rounds, which gives what the narrow instruction does.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, bf16, f8e4m3, f8e5m2, f16, f32, u8, u16
from gridwork.ir.nodes import Op, Value, constant, identity
from gridwork.passes.lower.packing import integers
from gridwork.passes.lower.packing.editor import Editor
from gridwork.passes.lower.packing.fields import Field, field_of
from gridwork.passes.lower.packing.formats import FRACTION_BITS, exact_bits, widened
from gridwork.passes.lower.packing.words import Bytes, Words, own_bytes

ROUNDINGS = {f"f32_to_{element}": element for element in (f16, bf16, f8e4m3, f8e5m2)}
FROM_F8 = {f"{element}_to_f32": element for element in (f8e4m3, f8e5m2)}
_ARITHMETIC = ("add", "sub", "mul", "maximum", "minimum", "maximum_number", "minimum_number")
_ON_SIGNS = {"neg": ("xor", 0x80008000), "magnitude": ("and", 0x7FFF7FFF)}
_LONGEST_CHAIN = 100  # Of packed operations. Before that, they stay scalar.
_MOST_OFFSETS = 4


def _name(value: Value) -> str:
    return value.op.name if value.op else ""


def _operands(value: Value) -> list[Value]:
    return value.op.operands if value.op else []


def _rounding(parts: Bytes) -> tuple[DType | None, Any]:
    """The type and the `f32` of the rounding whose result is just these bytes, if there is one."""
    source = parts[0][0] if isinstance(parts[0], tuple) else None
    if source is None or _name(source) not in ROUNDINGS or parts != own_bytes(source):
        return None, None
    return ROUNDINGS[_name(source)], _operands(source)[0]


class Packer:
    def __init__(self, editor: Editor, has_pairs: bool) -> None:
        self.pure, self.words = editor.pure, Words(editor)
        self.has_pairs = has_pairs  # Whether one instruction rounds two `f32`s to 16 bits.
        self.in_words: dict[Value, tuple[Value, int]] = {}  # Roundings that a word now has too, and their shifts.
        self._pairs: dict[Any, Value] = {}

    def root(self, op: Op) -> Value | None:
        """What an `or` equals, if it fills a word with other values' bytes."""
        parts = self.words.origins(op.result)
        if any(part == 0 or part == own for part, own in zip(parts, own_bytes(op.result), strict=True)):
            return None
        return self._word((*parts, None, None)[:4], _LONGEST_CHAIN)

    def single(self, op: Op) -> Value | None:
        """A quicker way to do one conversion. For `f8`, the only way."""
        (x,) = op.operands
        if op.name == "cast":
            return integers.to_f32(self.words, field_of(x))
        if op.name in FROM_F8:
            return self._from_f8(x, FROM_F8[op.name])
        element = ROUNDINGS[op.name]
        if element.bits == 8:
            return self.pure("cast", self.pure("narrow_pair", x, constant(0, f32), type=u16, element=element), type=u8)
        sides = [self._bytes(operand, element) for operand in _operands(x)] if _name(x) in _ARITHMETIC else [()]
        if not all(sides):
            return None
        halves = map(self.words.half, sides)
        return self.pure("narrow_arithmetic", *halves, type=u16, operation=_name(x), element=element)

    def _from_f8(self, code: Value, element: DType) -> Value:
        """Widen it with its neighbour in the word, who may want that too."""
        (part,) = self.words.origins(code)
        source, position = part if isinstance(part, tuple) else (code, 0)
        first = position - position % 2
        pair = self.pure("widen_pair", self.words.half((*own_bytes(source), None)[first : first + 2]), element=element)
        return self.pure("f16_to_f32", self.pure("cast", self.pure("shr", pair, position % 2 * 16), type=u16), type=f32)

    def _word(self, parts: Bytes, depth: int) -> Value:
        (element, low), (other, high) = _rounding(parts[:2]), _rounding(parts[2:])
        if element and element is other:
            word = self._pair(low, high, element, depth)
            self.in_words.update({parts[0][0]: (word, 0), parts[2][0]: (word, 16)})
            return word
        (element, low), (other, high) = self._choice(parts[:2]), self._choice(parts[2:])
        if element and element is other and self.has_pairs:
            return self._rounded(self.pure("select", *low, type=f32), self.pure("select", *high, type=f32), element)
        return self.words.gather(self._with_f8_pair(parts[:2]) + self._with_f8_pair(parts[2:]))

    def _choice(self, half: Bytes) -> tuple[DType | None, Any]:
        """If the bytes are a `select` of a rounded `f32` or a constant: their type, and its operands as `f32`s."""
        source = half[0][0] if isinstance(half[0], tuple) else None
        if source is None or _name(source) != "select" or half != own_bytes(source):
            return None, None
        condition, *options = _operands(source)
        roundings = [_rounding(self.words.origins(x)) for x in options]
        element = roundings[0][0] or roundings[1][0]
        wide: list[Any] = [
            x if kind is element else widened(option.constant, element)
            for option, (kind, x) in zip(options, roundings, strict=True)
            if element
        ]
        if not wide or None in wide or any(_name(x) in _ARITHMETIC and self._is_narrow(x, element) for x in wide):
            return None, None
        return element, [condition, *wide]

    def _is_narrow(self, x: Value, element: Any) -> bool:
        return all(self._is_exact(operand, element) for operand in _operands(x))

    def _with_f8_pair(self, half: Bytes) -> Bytes:
        (element, low), (other, high) = _rounding(half[:1]), _rounding(half[1:])
        if element and element is other:
            return own_bytes(self.pure("narrow_pair", low, high, type=u16, element=element))
        return half

    def _pair(self, low: Value, high: Value, element: DType, depth: int) -> Value:
        """Two `f32`s, rounded to 16 bits and side by side."""
        key = identity(low), identity(high), element
        if key not in self._pairs:
            found = self._without_rounding(low, high, element, depth - 1) if depth else None
            self._pairs[key] = found or self._rounded(low, high, element)
        return self._pairs[key]

    def _rounded(self, low: Value, high: Value, element: DType) -> Value:
        if self.has_pairs:
            return self.pure("narrow_pair", low, high, element=element)
        first, second = (own_bytes(self.pure(f"f32_to_{element}", x, type=u16)) for x in (low, high))
        return self.words.gather(first + second)

    def _without_rounding(self, low: Value, high: Value, element: DType, depth: int) -> Value | None:
        if (first := self._bytes(low, element)) and (second := self._bytes(high, element)):
            return self._word(first + second, depth)
        if (a := self._field(low, element)) and (b := self._field(high, element)):
            if word := integers.to_pair(self.words, a, b, element):
                return word
        name, columns = _name(low), list(zip(_operands(low), _operands(high), strict=False))
        if name != _name(high):
            return None
        if name in FROM_F8 and element is f16:
            codes = self.words.origins(columns[0][0]) + self.words.origins(columns[0][1])
            return self.pure("widen_pair", self.words.half(codes), element=FROM_F8[name])
        if name in _ON_SIGNS and all(self._is_exact(x, element) for x in columns[0]):
            operation, mask = _ON_SIGNS[name]
            return self.pure(operation, self._pair(*columns[0], element, depth), mask)
        if name in _ARITHMETIC and all(self._is_exact(x, element) for column in columns for x in column):
            pairs = [self._pair(*column, element, depth) for column in columns]
            return self.pure("narrow_arithmetic", *pairs, operation=name, element=element)
        return None

    def _bytes(self, x: Value, element: DType) -> Bytes:
        """Those of the `element` that the `f32` was widened from, or that the constant equals. If neither, none."""
        if x.constant is not None:
            bits = exact_bits(x.constant, element)
            return () if bits is None else own_bytes(constant(bits, u16))
        if element is f16 and _name(x) == "f16_to_f32":
            return self.words.origins(_operands(x)[0])
        if element is bf16 and _name(x) == "bitcast" and (parts := self.words.origins(_operands(x)[0]))[:2] == (0, 0):
            return parts[2:]
        return ()

    def _field(self, x: Value, element: DType, depth: int = _MOST_OFFSETS) -> Field | None:
        """The small integer that the `f32` equals, if `element` can hold it."""
        name, operands, field = _name(x), _operands(x), None
        if name == "cast" and operands[0].type.is_integer:
            field = field_of(operands[0])
        elif depth and name in ("add", "sub") and (number := operands[1].constant) is not None and number % 1 == 0:
            field = self._field(operands[0], element, depth - 1)
            field = field and field._replace(offset=field.offset + int(number if name == "add" else -number))
        elif depth and (parts := self._bytes(x, element)) and (rounding := _rounding(parts))[0] is element:
            field = self._field(rounding[1], element, depth - 1)
        return field if field and field.largest <= 2 << FRACTION_BITS[element] else None

    def _is_exact(self, x: Value, element: DType) -> bool:
        return bool(self._bytes(x, element) or _name(x) in FROM_F8 or self._field(x, element))
