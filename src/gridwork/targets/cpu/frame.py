"""Keeps a warp's values while it is suspended at a barrier.

A suspended warp returns to the scheduler, and is later called again and jumps back in. Each such point begins a new
epoch. Only what is used in a later epoch than it was made in goes to the warp's frame.
"""

from __future__ import annotations

from gridwork.targets.llvm.text import Code, Operand

FRAME = Operand("ptr", "%frame")
RESUME_AT, WAITING_AT, FAULT_AT, _HEADER_BYTES = 0, 4, 8, 16
_SIZES = {"i1": 1, "i8": 1, "i16": 2, "i32": 4, "float": 4}


def size_of(type: str) -> int:
    if type.startswith("<"):
        lanes, _, element = type.strip("<>").partition(" x ")
        return int(lanes) * size_of(element)
    return _SIZES.get(type, 8)


class CoroutineFrame:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.epoch = 0
        self.size = _HEADER_BYTES
        self.variables: list[Variable] = []

    def reserve(self, size: int, name: str | None = None) -> Operand:
        alignment = min(1 << max(size - 1, 0).bit_length(), 64)
        offset = -(-self.size // alignment) * alignment
        self.size = offset + size
        return self.at(offset, name)

    def at(self, offset: int, name: str | None = None) -> Operand:
        name = name or self.code.fresh("%saved")
        self.code.entry.append(f"{name} = getelementptr inbounds i8, {FRAME}, i64 {offset}")
        return Operand("ptr", name)

    def keep(self, operand: Operand) -> Kept:
        """Make something that was just computed usable in any later code that it dominates."""
        return Kept(self, operand)

    def variable(self, initial: Operand) -> Variable:
        self.variables.append(variable := Variable(self, initial.type))
        variable.set(initial)
        return variable

    def place_variables(self) -> None:
        for variable in self.variables:
            if len(variable.epochs) > 1:
                self.reserve(size_of(variable.type), variable.slot.name)
            else:
                self.code.entry.append(f"{variable.slot.name} = alloca {variable.type}, align 64")


class Kept:
    __slots__ = ("epoch", "frame", "line", "operand", "slot")

    def __init__(self, frame: CoroutineFrame, operand: Operand) -> None:
        self.frame, self.operand = frame, operand
        self.epoch = frame.epoch if operand.name.startswith("%v") else None  # Constants and arguments always hold.
        self.line = len(frame.code.lines) - 1
        self.slot: Operand | None = None

    def get(self) -> Operand:
        if self.epoch in (None, self.frame.epoch):
            return self.operand
        code, size = self.frame.code, size_of(self.operand.type)
        if self.slot is None:
            self.slot = self.frame.reserve(size)
            code.lines[self.line] += f"\nstore {self.operand}, {self.slot}, align {min(size, 64)}"
        return code.load(self.operand.type, self.slot, min(size, 64))


class Variable:
    def __init__(self, frame: CoroutineFrame, type: str) -> None:
        self.frame, self.type = frame, type
        self.slot = Operand("ptr", frame.code.fresh("%slot"))
        self.alignment = min(size_of(type), 64)
        self.epochs: set[int] = set()

    def get(self) -> Operand:
        self.epochs.add(self.frame.epoch)
        return self.frame.code.load(self.type, self.slot, self.alignment)

    def set(self, value: Operand) -> None:
        self.epochs.add(self.frame.epoch)
        self.frame.code.store(value, self.slot, self.alignment)
