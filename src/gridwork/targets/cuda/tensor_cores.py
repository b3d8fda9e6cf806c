"""`mma`, `ldmatrix`, `stmatrix` and `cp.async`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.core.dtypes import i32, i64
from gridwork.ir.nodes import Op, Value
from gridwork.targets.cuda.instructions import assembly, rule
from gridwork.targets.llvm.text import TRUE, Operand, scalar_type

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter

# Each type's name in PTX, and the K of one register of `b`.
ELEMENTS = {
    "f16": ("f16", 8),
    "bf16": ("bf16", 8),
    "tf32": ("tf32", 4),
    "f64": ("f64", 4),
    "i8": ("s8", 16),
    "u8": ("u8", 16),
    "f8e4m3": ("e4m3", 16),
    "f8e5m2": ("e5m2", 16),
}
_LARGEST_OFFSET = 2**18  # Bytes: more than any block has.
_DEEPEST_SUM = 6


def ptx_version(op: Op) -> int:
    """The first version that has `op`, where that is later than its architecture's first."""
    if op.name == "mma" and op.attrs["element"].startswith("f8"):
        return 84 if op.attrs["depth"] == 2 else 87
    if op.name == "red" and len(op.operands) > 4:
        return 81
    return 74 if op.name == "cp_async" else 0


def register_lists(*counts: int) -> list[str]:
    """Consecutive operands of inline assembly, in braces."""
    starts = [sum(counts[:position]) for position in range(len(counts))]
    return [
        "{" + ", ".join(f"${start + k}" for k in range(count)) + "}"
        for start, count in zip(starts, counts, strict=True)
    ]


@rule("mma")
def _mma(emitter: Emitter, op: Op, *operands: Operand) -> Any:
    (element, step), depth, count = ELEMENTS[op.attrs["element"]], op.attrs["depth"], len(op.results)
    total = str(op.result.type).replace("i", "s")
    registers = ", ".join(register_lists(count, len(operands) - depth - count, depth, count))
    text = f"mma.sync.aligned.m{4 * count}n8k{step * depth}.row.col.{total}.{element}.{element}.{total} {registers};"
    return assembly(emitter.code, [scalar_type(op.result.type)] * count, text, *operands, pure=True, convergent=True)


def _split(emitter: Emitter, index: Value, depth: int = _DEEPEST_SUM) -> tuple[Operand, int]:
    """The low 32 bits of an index, as a register plus a constant."""
    if index.constant is not None:
        return Operand("i32", "0"), index.constant
    code, op = emitter.code, index.op
    if op and depth and op.name == "cast" and op.operands[0].type in (i32, i64):
        return _split(emitter, op.operands[0], depth)
    if op and depth and op.name == "add":
        (a, first), (b, second) = (_split(emitter, operand, depth - 1) for operand in op.operands)
        return code.binary("add", a, b), first + second
    if op and depth and op.name == "mul" and (factor := op.operands[1].constant) is not None:
        register, number = _split(emitter, op.operands[0], depth - 1)
        return code.binary("mul", register, Operand("i32", str(i32.wrap(factor)))), number * factor
    return code.convert("trunc", emitter.operand(index), "i32"), 0


def shared_address(emitter: Emitter, op: Op, position: int, unit: int) -> tuple[Operand, int]:
    """For the pointer at `position` and the index after it: a register that unrolled accesses share, and an offset."""
    pointer, index = op.operands[position : position + 2]
    code, (register, offset) = emitter.code, _split(emitter, index)
    if not 0 <= offset * unit < _LARGEST_OFFSET:
        register, offset = code.binary("add", register, Operand("i32", str(i32.wrap(offset)))), 0
    base = code.convert("ptrtoint", emitter.operand(pointer), "i32")
    return code.binary("add", base, code.binary("mul", register, Operand("i32", str(unit)))), offset * unit


@rule("ldmatrix")
def _ldmatrix(emitter: Emitter, op: Op, predicate: Operand, *_: Operand) -> Any:
    code, count = emitter.code, len(op.results)
    address, offset = shared_address(emitter, op, 1, op.attrs["unit"])
    form = f"x{count}{'.trans' * op.attrs['transpose']}"
    text = f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {register_lists(count)[0]}, [${count}+{offset}];"
    if predicate == TRUE:
        return assembly(code, ["i32"] * count, text, address, convergent=True)
    slots = [code.alloca("i32") for _ in range(count)]
    for slot in slots:
        code.store(Operand("i32", "0"), slot)
    with code.only_if(code.call("i1", "llvm.nvvm.vote.all.sync", "i32 -1", predicate)):
        for register, slot in zip(assembly(code, ["i32"] * count, text, address, convergent=True), slots, strict=True):
            code.store(register, slot)
    return [code.load("i32", slot) for slot in slots]


@rule("stmatrix")
def _stmatrix(emitter: Emitter, op: Op, predicate: Operand, _: Operand, index: Operand, *registers: Operand) -> None:
    code, count = emitter.code, len(registers)
    address, offset = shared_address(emitter, op, 1, op.attrs["unit"])
    form = f"x{count}{'.trans' * op.attrs['transpose']}"
    text = f"stmatrix.sync.aligned.m8n8.{form}.shared.b16 [${count}+{offset}], {register_lists(count)[0]};"
    with code.only_if(TRUE if predicate == TRUE else code.call("i1", "llvm.nvvm.vote.all.sync", "i32 -1", predicate)):
        assembly(code, [], text, *registers, address, convergent=True)


@rule("cp_async")
def _cp_async(emitter: Emitter, op: Op, predicate: Operand, *operands: Operand) -> None:
    code, size, (source, index, count) = emitter.code, op.attrs["size"], operands[2:]
    address, offset = shared_address(emitter, op, 1, op.attrs["unit"])
    arguments = [address, code.element(source, f"[{op.attrs['source_unit']} x i8]", index)]
    # Only 16 bytes can go round the L1 cache.
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0+{offset}], [$1], {size}"
    if op.operands[-1].constant != size:
        text += ", $2"
        arguments.append(code.convert("trunc", count, "i32"))
    with code.only_if(predicate):
        assembly(code, [], f"{text};", *arguments)


@rule("cp_async_commit")
def _commit(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], "cp.async.commit_group;")


@rule("cp_async_wait")
def _wait(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], f"cp.async.wait_group {op.attrs['pending']};")
