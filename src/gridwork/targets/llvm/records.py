"""Writes the records through which a kernel reports a fault or prints. `runtime/messages.py` reads them."""

from __future__ import annotations

from collections.abc import Callable

from gridwork.core import plan
from gridwork.targets.llvm.text import Code, Operand, word


def as_word(code: Code, value: Operand) -> Operand:
    if value.type in ("float", "double"):
        value = code.convert("bitcast", value, "i32" if value.type == "float" else "i64")
    return code.convert("zext", value, "i64")


def report_fault(
    code: Code, status: Operand, words: Callable[[], list[Operand]], then: Callable[[Operand], None] | None = None
) -> None:
    """Write the queue's one fault record, unless another thread has. `then` is given the record's address."""
    lock = code.element(status, "i64", word(plan.FAULT_LOCK))
    with code.only_if(code.compare("icmp eq", code.emit("i64", f"load volatile i64, {lock}"), word(0))):
        held = code.emit("i64", f"atomicrmw xchg {lock}, i64 1 monotonic")
        with code.only_if(code.compare("icmp eq", held, word(0))):
            record = _read(code, status, plan.FAULT_RECORD, status.type)
            _write(code, record, words())
            if then:
                then(record)


def print_line(code: Code, status: Operand, words: list[Operand]) -> None:
    used = code.element(status, "i64", word(plan.PRINT_USED))
    start = code.emit("i64", f"atomicrmw add {used}, i64 {len(words)} monotonic")
    capacity = _read(code, status, plan.PRINT_CAPACITY, "i64")
    with code.only_if(code.compare("icmp ule", start, capacity)):
        record = code.element(_read(code, status, plan.PRINT_BUFFER, status.type), "i64", start)
        fits = code.compare("icmp ule", code.binary("add", start, word(len(words))), capacity)
        # The first record that does not fit leaves a zero, which tells the reader where to stop.
        code.either(fits, lambda: _write(code, record, words), lambda: code.store(word(0), record))


def _read(code: Code, status: Operand, index: int, type: str) -> Operand:
    return code.load(type, code.element(status, "i64", word(index)))


def _write(code: Code, record: Operand, words: list[Operand]) -> None:
    for index, value in enumerate(words):
        code.store(as_word(code, value), code.element(record, "i64", word(index)), 8)
