"""Keeps `ptxas` from merging tests of one register's bits into an `R2P` instruction, which it can get wrong.

Where predicates are scarce, it drops a bit from that instruction and still reads the bit's predicate. Releases 12.9,
13.0 and 13.5 all do. It looks for `and`, so the same mask is applied by `lop3`. Bit 0 alone has nothing to merge with.
"""

import re

_MASKING = re.compile(r"^\tand\.b(16|32|64)\s+(%\w+), (%\w+), (-?\d+);", re.MULTILINE)
_COMPARED = re.compile(r"^\tsetp\.\w+\.[bsu]\d+\s+%\w+, (%\w+),", re.MULTILINE)
_AND = "0, 0xc0"  # `lop3`'s third operand, and the table that ignores it.


def kept_apart(ptx: str) -> str:
    compared = set(_COMPARED.findall(ptx))

    def rewritten(found: re.Match[str]) -> str:
        bits, result, value = int(found[1]), found[2], found[3]
        mask = int(found[4]) % 2**bits
        if mask == 1 or mask.bit_count() != 1 or result not in compared:
            return found[0]
        if bits == 32:
            return f"\tlop3.b32 {result}, {value}, {mask}, {_AND};"
        if bits == 16:
            steps = f"cvt.u32.u16 low, {value}; lop3.b32 low, low, {mask}, {_AND}; cvt.u16.u32 {result}, low;"
        else:
            half, other = ("high", "low") if mask >> 32 else ("low", "high")
            steps = f"mov.b64 {{low, high}}, {value}; lop3.b32 {half}, {half}, {mask >> 32 or mask}, {_AND}; "
            steps += f"mov.b32 {other}, 0; mov.b64 {result}, {{low, high}};"
        return f"\t{{ .reg .b32 low, high; {steps} }}"

    return _MASKING.sub(rewritten, ptx)
