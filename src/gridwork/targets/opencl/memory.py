"""Memory, atomics, faults and printing. Every pointer is to bytes, and is cast where it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridwork.core.dtypes import DType
from gridwork.core.plan import RECORD_HEADER_WORDS
from gridwork.ir.nodes import SHARED, Op
from gridwork.ir.ops import can_fail
from gridwork.targets.opencl import helpers
from gridwork.targets.opencl.arithmetic import rule
from gridwork.targets.opencl.text import c_type, stored_type

if TYPE_CHECKING:
    from gridwork.targets.opencl.emitter import Emitter

INTRINSICS = ("atomic_add_f16", "atomic_add_bf16")
FENCES = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE"
_NARROW_FLOATS = {"f16": (helpers.WIDEN_F16, helpers.NARROW_F16), "bf16": (helpers.WIDEN_BF16, helpers.NARROW_BF16)}


@rule("shared_at")
def _shared(emitter: Emitter, op: Op, offset: str, size: str) -> str:
    return f"(local uchar *)shared + {offset}"


@rule("workspace_at")
def _workspace(emitter: Emitter, op: Op, offset: str, size: str) -> str:
    return f"{emitter.hidden('workspace')} + {offset}"


@rule("local")
def _local(emitter: Emitter, op: Op) -> str:
    name, size = emitter.fresh("array"), max(op.attrs["size"], 1)
    emitter.private_bytes += size
    return emitter.lasting(name, f"uchar {name}[{size}] __attribute__((aligned(16)))")


@rule("table")
def _table(emitter: Emitter, op: Op) -> str:
    return f"{emitter.hidden('tables')} + {emitter.table_offsets[op.attrs['data']]}"


def _element(emitter: Emitter, op: Op, dtype: DType, qualifier: str = "") -> str:
    """The address of what `op` accesses."""
    _, pointer, index = map(emitter.operand, op.operands[:3])
    beyond = f" + {op.attrs['beyond']}" if op.attrs.get("beyond") else ""
    return f"({qualifier}{emitter.space(op.operands[1].type)} {stored_type(dtype)}_any *){pointer} + {index}{beyond}"


def _as_vector(emitter: Emitter, run: list[Op], dtype: DType) -> tuple[str, str]:
    """The type of a whole run, and its memory."""
    vector = f"{stored_type(dtype)}{len(run)}"
    return vector, f"*({emitter.space(run[0].operands[1].type)} {vector}_any *)({_element(emitter, run[0], dtype)})"


def _note_fault(emitter: Emitter, op: Op, predicate: str) -> None:
    if can_fail(op):
        emitter.code.add(f"if (!{predicate} && !fault) fault = {op.attrs['site']};")


def _only_if(predicate: str, statement: str) -> str:
    return statement if predicate == "true" else f"if ({predicate}) {statement}"


def _or_zero(predicate: str, expression: str) -> str:
    return expression if predicate == "true" else f"{predicate} ? {expression} : 0"


@rule("require")
def _require(emitter: Emitter, op: Op, predicate: str) -> None:
    _note_fault(emitter, op, predicate)


@rule("load")
def _load(emitter: Emitter, op: Op, predicate: str, pointer: str, index: str) -> str:
    _note_fault(emitter, op, predicate)
    if run := emitter.runs.get(op):
        if op is run[0]:
            vector, memory = _as_vector(emitter, run, op.result.type)
            emitter.names[op] = emitter.fresh("run")
            emitter.code.add(f"{vector} {emitter.names[op]} = {memory};")
        return f"{emitter.names[run[0]]}.s{op.attrs['beyond']:x}"
    qualifier = "const " * (emitter.space(op.operands[1].type) != "constant")
    return _or_zero(predicate, f"*({_element(emitter, op, op.result.type, qualifier)})")


@rule("store")
def _store(emitter: Emitter, op: Op, predicate: str, pointer: str, index: str, value: str) -> None:
    _note_fault(emitter, op, predicate)
    dtype, run = op.operands[3].type, emitter.runs.get(op)
    if not run:
        emitter.code.add(_only_if(predicate, f"*({_element(emitter, op, dtype)}) = {value};"))
    elif op is run[-1]:
        vector, memory = _as_vector(emitter, run, dtype)
        emitter.code.add(f"{memory} = ({vector})({', '.join(emitter.operand(part.operands[3]) for part in run)});")


@rule("atomic")
def _atomic(emitter: Emitter, op: Op, predicate: str, pointer: str, index: str, *values: str) -> None:
    _note_fault(emitter, op, predicate)
    order, scope = op.attrs["order"], "block" if op.operands[1].type is SHARED else op.attrs["scope"]
    if order in ("release", "acq_rel"):
        _add_fence(emitter, scope)
    emitter.define(op.result, _or_zero(predicate, _atomic_call(emitter, op, values)))
    if order in ("acquire", "acq_rel"):
        _add_fence(emitter, scope)


def _atomic_call(emitter: Emitter, op: Op, values: tuple[str, ...]) -> str:
    dtype, kind, space = op.result.type, op.attrs["kind"], emitter.space(op.operands[1].type)
    prefix = "atom" if dtype.bits == 64 else "atomic"
    position = _element(emitter, op, dtype.unsigned if dtype.is_float else dtype, "volatile ")
    if kind == "load":
        return f"*({position})" if dtype.bits == 32 else f"atom_add({position}, ({c_type(dtype)})0)"
    if kind.startswith("add_"):
        narrow = kind.removeprefix("add_")
        emitter.need(*_NARROW_FLOATS[narrow], helpers.ADD_NARROW.format(space=space, T=narrow))
        name = f"gw_add_{space}_{narrow}"
    elif dtype.is_float:
        bits, swap = c_type(dtype.unsigned), f"{prefix}_cmpxchg"
        total = (
            "as_float(old) + value" if dtype.bits == 32 else "GW_F64(as_double(old) + value, gw_f64_add(old, value))"
        )
        emitter.need(helpers.ADD_FLOAT.format(space=space, T=c_type(dtype), U=bits, swap=swap, sum=total))
        name = f"gw_add_{space}_{c_type(dtype)}"
    else:
        name = f"{prefix}_" + {"store": "xchg", "exchange": "xchg", "compare_exchange": "cmpxchg"}.get(kind, kind)
    return f"{name}({', '.join((position, *values))})"


def _add_fence(emitter: Emitter, scope: str) -> None:
    if scope == "grid":
        emitter.need(helpers.DEVICE_FENCE)
    emitter.code.add("gw_device_fence();" if scope == "grid" else f"mem_fence({FENCES});")


@rule("fence")
def _fence(emitter: Emitter, op: Op) -> None:
    _add_fence(emitter, op.attrs["scope"])


@rule("keep_apart", "resident")
def _nothing(emitter: Emitter, op: Op) -> None:
    """Emit nothing. The first is a hint for another compiler, and the roll call sees to the second."""


@rule("faulted")
def _faulted(emitter: Emitter, op: Op) -> str:
    return "fault != 0"


@rule("fail")
def _fail(emitter: Emitter, op: Op, *values: str) -> None:
    report_fault(emitter, "!fault", str(op.attrs["site"]), list(map(emitter.word, op.operands)))


@rule("print")
def _print(emitter: Emitter, op: Op, *values: str) -> None:
    emitter.need(helpers.PRINT_RECORD)
    status, printed = emitter.hidden("status"), emitter.hidden("printed")
    with emitter.code.braces():
        room = f"gw_print_record({status}, {printed}, {RECORD_HEADER_WORDS + len(values)})"
        _write_record(emitter, room, str(op.attrs["site"]), list(map(emitter.word, op.operands)))


def report_fault(emitter: Emitter, condition: str, site: str, words: list[str]) -> None:
    emitter.need(helpers.FAULT_RECORD)
    with emitter.code.braces(f"if ({condition})"):
        _write_record(emitter, f"gw_fault_record({emitter.hidden('status')})", site, words)


def _write_record(emitter: Emitter, room: str, site: str, words: list[str]) -> None:
    indices = [emitter.index(query, axis) for query in ("group_id", "local_id") for axis in range(3)]
    emitter.code.add(f"global ulong *record = {room};")
    with emitter.code.braces("if (record)"):
        for position, word in enumerate([emitter.hidden("number"), site, *indices, *words]):
            emitter.code.add(f"record[{position}] = {word};")
