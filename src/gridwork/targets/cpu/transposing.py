"""Functions that turn a row of memory for each lane into a vector for each column, and back, by shuffles."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gridwork.core.target import CPU_LINE_BYTES, WARP_SIZE
from gridwork.targets.cpu.warp import pick, vector_of
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, Code, Operand, word

SIZES = {4: "float", 8: "double"}
_ROWS, _COLUMNS = Operand("ptr", "%rows"), Operand("ptr", "%columns")


class Rows(NamedTuple):
    addresses: Operand  # A slot with each lane's.
    size: int  # Of an element, in bytes.
    length: int


def columns(code: Code) -> Operand:
    """The slot that `load` fills, and that `store` empties."""
    return code.scratch(f"[{CPU_LINE_BYTES * WARP_SIZE} x i8]")


def load(code: Code, rows: Rows) -> None:
    _call(code, _Square.load, rows)


def store(code: Code, rows: Rows) -> None:
    _call(code, _Square.store, rows)


def _call(code: Code, move: Callable[[_Square], None], rows: Rows) -> None:
    name = f"{move.__name__}_rows_of_{rows.length}_{SIZES[rows.size]}s"
    if name not in code.globals:
        body = Code()
        for first in range(0, WARP_SIZE, CPU_LINE_BYTES // rows.size):
            move(_Square(body, rows, first))
        body.do("ret void")
        head = f"internal void @{name}(ptr noalias %rows, ptr noalias %columns) noinline {CPU_ATTRIBUTES}"
        code.globals[name] = body.function(head)
    code.do(f"call void @{name}({rows.addresses}, {columns(code)})")


class _Square:
    """As many lanes as fill a line, from `first`. Vector `k` has the rows of lanes `k`, `k + width` and so on."""

    def __init__(self, code: Code, rows: Rows, first: int) -> None:
        self.code, self.first, (_, self.size, self.length) = code, first, rows
        self.element, self.lanes, self.width = (
            SIZES[rows.size],
            CPU_LINE_BYTES // rows.size,
            1 << (rows.length - 1).bit_length(),
        )

    def load(self) -> None:
        code, type, vectors = self.code, vector_of(self.element, self.length), []
        padded = [*range(self.length), *["poison"] * (self.width - self.length)]
        for k in range(self.width):
            rows = [code.load(type, self._row(lane), self.size) for lane in range(k, self.lanes, self.width)]
            rows = [pick(code, row, padded) for row in rows]
            while len(rows) > 1:
                both = range(2 * self.lanes // len(rows))
                rows = [pick(code, a, both, b) for a, b in zip(rows[::2], rows[1::2], strict=True)]
            vectors += rows
        for k, column in enumerate(self._transposed(vectors)[: self.length]):
            code.store(column, self._column(k), CPU_LINE_BYTES)

    def store(self) -> None:
        code, type = self.code, vector_of(self.element, self.lanes)
        vectors = [code.load(type, self._column(k), CPU_LINE_BYTES) for k in range(self.length)]
        vectors = self._transposed(vectors + [Operand(type, "poison")] * (self.width - self.length))
        for lane in range(self.lanes):
            vector, start, row = vectors[lane % self.width], lane - lane % self.width, self._row(lane)
            code.store(pick(code, vector, range(start, start + self.length)), row, self.size)
            if self.length == self.lanes:  # A whole line is seldom the last, and the processor follows few streams.
                code.do(
                    f"call void @llvm.prefetch({code.element(row, 'i8', word(CPU_LINE_BYTES))}, i32 0, i32 3, i32 1)"
                )

    def _transposed(self, vectors: list[Operand]) -> list[Operand]:
        """Swap the two corners of each square, and then of each of its quarters."""
        side, lanes = self.width, range(self.lanes)
        while side := side // 2:
            for k in (k for k in range(self.width) if not k & side):
                a, b = vectors[k], vectors[k + side]
                vectors[k] = pick(self.code, a, (at - side + self.lanes if at & side else at for at in lanes), b)
                vectors[k + side] = pick(self.code, a, (at + self.lanes if at & side else at + side for at in lanes), b)
        return vectors

    def _row(self, lane: int) -> Operand:
        return self.code.load("ptr", self.code.element(_ROWS, "ptr", word(self.first + lane)))

    def _column(self, k: int) -> Operand:
        return self.code.element(_COLUMNS, self.element, word(k * WARP_SIZE + self.first))
