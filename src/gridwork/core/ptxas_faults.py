"""Rewrites the forms of PTX that `ptxas` can get wrong. CUDA's and NVIDIA's OpenCL's both go through this."""

import collections
import re

_FUNCTION_START = re.compile(r"^(?=(?:\.\w+ )?\.(?:entry|func) )", re.MULTILINE)
_MASKING = re.compile(r"^\tand\.b(16|32|64)\s+(%\w+), (%\w+), (-?\d+);", re.MULTILINE)
_TEST_FOR_ZERO = re.compile(r"^\tsetp\.(?:eq|ne)\.[bsu]\d+\s+%\w+, (%\w+), 0;", re.MULTILINE)
_AND_XOR = re.compile(r"\blop3\.b32 (%\w+), (%\w+), (%\w+), (%\w+), 106;")
_DEFINITION = re.compile(r"([a-z][\w.:]*)\s+(%\w+|\{[%\w, ]+\}), ([^;]*);")
_LOAD = re.compile(r"ld(?:matrix)?\.(?!param|const)")
_REGISTER = re.compile(r"%\w+")


def avoid_ptxas_faults(ptx: str) -> str:
    return "".join(_without_lop3_of_indices(_with_separate_bit_tests(body)) for body in _FUNCTION_START.split(ptx))


def _with_separate_bit_tests(body: str) -> str:
    """Shift each tested bit down, so that the tests of one register cannot be merged into an `R2P` instruction.

    Where predicates are scarce, releases 12.9, 13.0 and 13.5 drop a bit from that, and still read the bit's predicate.
    """
    tests, mentions = map(collections.Counter, (_TEST_FOR_ZERO.findall(body), _REGISTER.findall(body)))

    def rewritten(found: re.Match[str]) -> str:
        bits, result, value = int(found[1]), found[2], found[3]
        mask = int(found[4]) % 2**bits
        # A masked value that has another use keeps its own instruction.
        if mask == 1 or mask.bit_count() != 1 or mentions[result] != 1 + tests[result]:
            return found[0]
        return f"\tshr.u{bits} {result}, {value}, {mask.bit_length() - 1};\n\tand.b{bits} {result}, {result}, 1;"

    return _MASKING.sub(rewritten, body)


def _without_lop3_of_indices(body: str) -> str:
    """Keep a `lop3` only where its operand comes from memory.

    To save a register, `ptxas` works out again whatever follows from a thread's index. Where that is a `lop3`,
    release 13.0 crashes, or overwrites the index while it is still needed.
    """
    if "lop3" not in body:
        return body
    loaded = _computed_from_loads(body)
    return _AND_XOR.sub(
        lambda found: found[0] if found[2] in loaded else found.expand(r"and.b32 \1, \2, \3; xor.b32 \1, \1, \4;"),
        body,
    )


def _computed_from_loads(body: str) -> set[str]:
    users, pending, found = collections.defaultdict[str, list[str]](list), list[str](), set[str]()
    for name, results, operands in _DEFINITION.findall(body):
        for operand in _REGISTER.findall(operands):
            users[operand] += _REGISTER.findall(results)
        if _LOAD.match(name):
            pending += _REGISTER.findall(results)
    while pending:
        if (register := pending.pop()) not in found:
            found.add(register)
            pending += users[register]
    return found
