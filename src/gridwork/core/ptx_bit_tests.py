"""Keeps `ptxas` from merging tests of one register's bits into an `R2P` instruction, which it can get wrong.

Where predicates are scarce, it drops a bit from that instruction and still reads the bit's predicate. Releases 12.9,
13.0 and 13.5 all do. So each bit is shifted down and tested in a register of its own. Masking by `lop3` would save the
shift, but crashes `ptxas` when the register is a thread's index.

Both the CUDA target's PTX and that of NVIDIA's OpenCL go through this.
"""

import collections
import re

_FUNCTION_START = re.compile(r"^(?=(?:\.\w+ )?\.(?:entry|func) )", re.MULTILINE)
_MASKING = re.compile(r"^\tand\.b(16|32|64)\s+(%\w+), (%\w+), (-?\d+);", re.MULTILINE)
_TEST_FOR_ZERO = re.compile(r"^\tsetp\.(?:eq|ne)\.[bsu]\d+\s+%\w+, (%\w+), 0;", re.MULTILINE)


def separate_bit_tests(ptx: str) -> str:
    return "".join(map(_shifted_down, _FUNCTION_START.split(ptx)))


def _shifted_down(body: str) -> str:
    tests, mentions = map(collections.Counter, (_TEST_FOR_ZERO.findall(body), re.findall(r"%\w+", body)))

    def rewritten(found: re.Match[str]) -> str:
        bits, result, value = int(found[1]), found[2], found[3]
        mask = int(found[4]) % 2**bits
        # A masked value that has another use keeps its own instruction.
        if mask == 1 or mask.bit_count() != 1 or mentions[result] != 1 + tests[result]:
            return found[0]
        return f"\tshr.u{bits} {result}, {value}, {mask.bit_length() - 1};\n\tand.b{bits} {result}, {result}, 1;"

    return _MASKING.sub(rewritten, body)
