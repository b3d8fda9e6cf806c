"""Rewrites the forms of PTX that `ptxas` can get wrong. CUDA's and NVIDIA's OpenCL's both go through this."""

import collections
import re

_FUNCTION_START = re.compile(r"^(?=(?:\.\w+ )?\.(?:entry|func) )", re.MULTILINE)
_MASKING = re.compile(r"^\tand\.b(16|32|64)\s+(%\w+), (%\w+), (-?\d+);", re.MULTILINE)
_TEST_FOR_ZERO = re.compile(r"^\tsetp\.(?:eq|ne)\.[bsu]\d+\s+%\w+, (%\w+), 0;", re.MULTILINE)
_LOP3 = re.compile(r"(@!?[%\w$]+\s+)?\blop3(?:\.(and|or))?\.b32\s+([^;]*);")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DEFINITION = re.compile(r"([a-z][\w.:]*)\s+(%\w+|\{[%\w, ]+\}), ([^;]*);")
_LOAD = re.compile(r"ld(?:matrix)?\.(?!param|const)")
_REGISTER = re.compile(r"%\w+")
_LLVM_REGISTER = re.compile(r"%r\d+")  # A name that inline code declares may stand for another value in each copy.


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
    """Keep a `lop3` only where an operand comes from memory.

    To save a register, `ptxas` works out again whatever follows from a thread's index. Where that is a `lop3`,
    release 13.0 crashes, or overwrites the index while it is still needed.
    """
    if "lop3" not in body:
        return body
    loaded = _computed_from_loads(body)

    def rewritten(found: re.Match[str]) -> str:
        guard, joiner = found[1] or "", found[2]
        operands = [operand.strip() for operand in _COMMENT.sub("", found[3] or "").split(",")]
        if len(operands) != 5 + bool(joiner) or any(x in loaded and _LLVM_REGISTER.fullmatch(x) for x in operands[1:4]):
            return found[0]
        result, _, flag = (name.strip() for name in operands[0].partition("|"))
        lines = [".reg .b32 %lop_sum, %lop_term", *_by_table(operands[1:4], operands[4])]
        lines += [f"{guard}mov.b32 {result}, %lop_sum"] * (result != "_")
        lines += [f"{guard}setp.ne.{joiner}.b32 {flag}, %lop_sum, 0, {operands[-1]}"] * bool(joiner)
        return "{ " + "; ".join(lines) + "; }"

    return re.sub(f"{_LOP3.pattern}|{_COMMENT.pattern}", rewritten, body, flags=re.DOTALL)


def _by_table(inputs: list[str], table: str) -> list[str]:
    """Code for `lop3`'s function as an `xor` of products. The table may be an expression, so `ptxas` folds it."""
    lines = ["mov.b32 %lop_sum, 0"]
    for product in range(8):
        is_used = " ^ ".join(f"({table}) >> {row}" for row in range(8) if row & product == row)
        lines.append(f"mov.b32 %lop_term, 0 - (({is_used}) & 1)")
        lines += [
            f"and.b32 %lop_term, %lop_term, {x}" for bit, x in zip((4, 2, 1), inputs, strict=True) if product & bit
        ]
        lines.append("xor.b32 %lop_sum, %lop_sum, %lop_term")
    return lines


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
