"""Where each byte of an integer comes from, and how to gather bytes into a word."""

from __future__ import annotations

from typing import Any

from gridwork.core.arithmetic import to_bits
from gridwork.core.dtypes import u16, u32
from gridwork.ir.nodes import Value, constant
from gridwork.passes.lower.packing.editor import Editor

# Each is a (value, position) of an integer of at most 32 bits, or a constant byte, or None where any will do.
Bytes = tuple[Any, ...]

_DEEPEST_SEARCH = 16
_MOVES = ("cast", "bitcast", "shl", "shr", "and", "or")


def own_bytes(value: Value) -> Bytes:
    if value.constant is not None:
        return tuple(to_bits(value.constant, value.type).to_bytes(value.type.itemsize, "little"))
    return tuple([(value, position) for position in range(value.type.itemsize)])


class Words:
    def __init__(self, editor: Editor) -> None:
        self.pure = editor.pure
        self._origins: dict[Value, Bytes] = {}

    def origins(self, value: Value, depth: int = _DEEPEST_SEARCH) -> Bytes:
        """The bytes of an integer, lowest first, as far back as they can be followed."""
        if value not in self._origins:
            self._origins[value] = self._follow(value, depth)
        return self._origins[value]

    def _follow(self, value: Value, depth: int) -> Bytes:
        op, own = value.op, own_bytes(value)
        if op is None or not depth or op.name not in _MOVES:
            return own
        source, size, number = op.operands[0].type, len(own), op.operands[-1].constant
        if not source.is_integer or source.bits > 32:
            return own
        first = self.origins(op.operands[0], depth - 1)
        if op.name in ("or", "and"):
            keeps = 0 if op.name == "or" else 0xFF
            columns = zip(first, self.origins(op.operands[1], depth - 1), own, strict=True)
            return tuple(
                [a if b == keeps else b if a == keeps or b == 0xFF - keeps else mine for a, b, mine in columns]
            )
        if op.name in ("shl", "shr"):
            if number is None or number % 8 or not 0 <= number < source.bits:
                return own
            if op.name == "shl":
                return ((0,) * (number // 8) + first)[:size]
            first = first[number // 8 :]
        return first[:size] + ((0,) * size if source.kind == "u" else own)[len(first) :]

    def gather(self, parts: Bytes) -> Value:
        """A `u32` with these four bytes."""
        fixed = constant(sum(part << 8 * at for at, part in enumerate(parts) if isinstance(part, int)), u32)
        picks = {
            at: (fixed, at) if isinstance(part, int) else part for at, part in enumerate(parts) if part is not None
        }
        sources = list(dict.fromkeys(source for source, _ in picks.values()))
        if len(sources) > 2:
            halves = self.gather((*parts[:2], None, None)), self.gather((None, None, *parts[2:]))
            return self.pure("permute", *halves, 0x7610)
        if sources[0].type.bits == 16 and parts == own_bytes(sources[0]) + own_bytes(sources[-1]):
            return self.pure("join_halves", sources[0], sources[-1])
        words = [self.pure("cast", source) for source in sources]
        if len(words) == 1 and all(position == at for at, (_, position) in picks.items()):
            return words[0]
        selector = sum(4 * sources.index(source) + position << 4 * at for at, (source, position) in picks.items())
        return self.pure("permute", words[0], words[-1], selector)

    def half(self, parts: Bytes) -> Value:
        """A `u16` with these two bytes. Most instructions can read either half of a register."""
        if isinstance(parts[0], tuple) and parts == ((source := parts[0][0], 2), (source, 3)):
            return self.pure("cast", self.pure("shr", self.pure("cast", source), 16), type=u16)
        return self.pure("cast", self.gather((*parts, None, None)), type=u16)
