"""The operations that have a rule of their own on CUDA."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gridwork.core.dtypes import DType, f32
from gridwork.core.target import MAX_BLOCK, MAX_GRID, MAX_THREADS_PER_BLOCK
from gridwork.ir.nodes import GLOBAL, LOCAL, SHARED, Op
from gridwork.ir.ops import can_fail
from gridwork.targets.cuda import combined_adds
from gridwork.targets.llvm.text import TRUE, Code, Operand, quoted, scalar_type, word
from gridwork.targets.rules import Rules

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter

RULES = Rules()
rule = RULES.rule
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}
WORKSPACE, LAUNCH_NUMBER = Operand("ptr addrspace(1)", "%workspace"), Operand("i64", "%number")
STATUS = Operand("ptr addrspace(1)", "%status")
_BANK_BYTES = 64 * 1024
_SCOPES = {"block": "cta", "grid": "gpu"}


def supported_intrinsics(architecture: int) -> frozenset[str]:
    names = {"popcount", "leading_zeros", "trailing_zeros", "high_product", "f16_to_f32", "f32_to_f16", "asm"}
    names |= {"atomic_add_f16", "red_f16x2", "sample", "permute", "load_run"}
    if architecture >= 80:
        names |= {"maximum", "minimum", "f32_to_bf16", "narrow_pair"}
    if architecture >= 89:
        names |= {"f32_to_f8e4m3", "f32_to_f8e5m2", "f8e4m3_to_f32", "f8e5m2_to_f32"}
    if architecture >= 90:
        names |= {"atomic_add_bf16", "vector_red"}
    return frozenset(names)


def assembly(
    code: Code,
    result: str | list[str],
    text: str,
    *operands: Operand,
    tied: Sequence[Operand] = (),
    pure: bool = False,
    convergent: bool = False,
) -> Any:
    """Inline PTX whose results are `$0`, `$1`, … and whose operands follow. A list of types gives a list.

    The results' registers start with the values in `tied`.
    """
    types = [result] if isinstance(result, str) else result
    constraints = [f"={_CONSTRAINTS[type]}" for type in types] + [_CONSTRAINTS.get(item.type, "l") for item in operands]
    constraints, operands = [*constraints, *map(str, range(len(tied)))], (*operands, *tied)
    returned = "void" if not types else types[0] if len(types) == 1 else f"{{{', '.join(types)}}}"
    effects, attributes = ("", "nounwind memory(none) willreturn") if pure else ("sideeffect ", "nounwind")
    attributes += " convergent" * convergent
    constraint = ",".join(constraints + ["~{memory}"] * (not pure))
    call = f'call {returned} asm {effects}{quoted(text.encode())}, "{constraint}"({", ".join(map(str, operands))})'
    if not types:
        code.do(f"{call} {attributes}")
        return []
    value = code.emit(returned, f"{call} {attributes}")
    if len(types) == 1:
        return value if isinstance(result, str) else [value]
    return [code.emit(type, f"extractvalue {value}, {index}") for index, type in enumerate(types)]


@rule("asm")
def _inline_ptx(emitter: Emitter, op: Op, *operands: Operand) -> Any:
    types = [scalar_type(result.type) for result in op.results]
    # It may be an instruction that a whole warp runs together.
    return assembly(emitter.code, types, op.attrs["text"], *operands, convergent=True)


# Indices.


def _special_register(code: Code, name: str, axis: int) -> Operand:
    most = (MAX_BLOCK if name.endswith("tid") else MAX_GRID)[axis]
    low, high = (1, most + 1) if name.startswith("n") else (0, most)
    high = high - 2**32 if high >= 2**31 else high
    return code.emit("i32", f"call range(i32 {low}, {high}) i32 @llvm.nvvm.read.ptx.sreg.{name}.{'xyz'[axis]}()")


@rule("thread_idx", "block_idx", "block_dim", "grid_dim")
def _index(emitter: Emitter, op: Op) -> Operand:
    name = {"thread_idx": "tid", "block_idx": "ctaid", "block_dim": "ntid", "grid_dim": "nctaid"}[op.name]
    if name == "ntid" and emitter.function.block:
        return word(emitter.function.block[op.attrs["axis"]])
    return emitter.code.convert("zext", _special_register(emitter.code, name, op.attrs["axis"]), "i64")


@rule("thread_rank")
def _thread_rank(emitter: Emitter, op: Op) -> Operand:
    code, block = emitter.code, emitter.function.block
    is_flat = "is_x" in op.attrs or (block is not None and block[1:] == (1, 1))
    rank = _special_register(code, "tid", 0 if is_flat else 2)
    for axis in () if is_flat else (1, 0):
        scaled = code.binary("mul nuw nsw", rank, _special_register(code, "ntid", axis))
        rank = code.binary("add nuw nsw", scaled, _special_register(code, "tid", axis))
    most = math.prod(block) if block else MAX_THREADS_PER_BLOCK
    code.do(f"call void @llvm.assume({code.compare('icmp ult', rank, Operand('i32', str(most)))})")
    return code.convert("zext", rank, "i64")


# Arithmetic.


@rule("div")
def _divide(emitter: Emitter, op: Op, a: Operand, b: Operand) -> Operand:
    if "approximate" in op.attrs and op.result.type is f32:
        return assembly(emitter.code, "float", "div.approx.ftz.f32 $0, $1, $2;", a, b, pure=True)
    return emitter.math.apply(op, [a, b])


@rule("maximum", "minimum")
def _extreme(emitter: Emitter, op: Op, a: Operand, b: Operand) -> Operand:
    if op.result.type is f32:
        return emitter.math.apply(op, [a, b])
    # There is no `max.NaN.f64`, and what LLVM writes in its place is twice as long as this.
    code, nan = emitter.code, emitter.math.constant(math.nan, op.result.type)
    return code.select(code.compare("fcmp uno", a, b), nan, code.call(a.type, f"llvm.{op.name}num", a, b))


@rule("cast")
def _cast(emitter: Emitter, op: Op, x: Operand) -> Operand:
    source, target = op.operands[0].type, op.result.type
    if not (source.is_float and target.is_integer and target.bits >= 32):
        return emitter.math.apply(op, [x])
    # PTX saturates by itself, but gives 0 for NaN only from f32 to 32 bits.
    code, name = emitter.code, f"{'s' if target.kind == 'i' else 'u'}{target.bits}"
    converted = assembly(code, scalar_type(target), f"cvt.rzi.{name}.{source} $0, $1;", x, pure=True)
    if source is f32 and target.bits == 32:
        return converted
    return code.select(code.compare("fcmp uno", x, x), Operand(converted.type, "0"), converted)


# Memory.


@rule("shared_at")
def _shared(emitter: Emitter, op: Op, offset: Operand, size: Operand) -> Operand:
    declaration = f"@gridwork_shared = external addrspace(3) global [0 x i8], align {emitter.shared_alignment}"
    emitter.code.globals["shared"] = declaration
    return emitter.code.element(Operand("ptr addrspace(3)", "@gridwork_shared"), "i8", offset)


@rule("workspace_at")
def _workspace(emitter: Emitter, op: Op, offset: Operand, size: Operand) -> Operand:
    return emitter.code.element(WORKSPACE, "i8", offset)


@rule("local")
def _local(emitter: Emitter, op: Op) -> Operand:
    return emitter.code.alloca(f"[{op.attrs['size']} x i8]", 16)


@rule("table")
def _table(emitter: Emitter, op: Op) -> Operand:
    """A pointer to read-only data.

    The constant bank is quickest where a warp reads one address, and LLVM sees through the generic pointer.
    """
    code, data = emitter.code, op.attrs["data"] or b"\0"
    padded = len(data) + -len(data) % 64
    if data not in code.globals and op.attrs.get("in_bank") and emitter.bank_used + padded <= _BANK_BYTES:
        emitter.bank_used += padded
        code.table(data, "addrspace(4)")
    name = code.table(data, "addrspace(1)")
    space = 4 if " private addrspace(4) " in code.globals[data][:64] else 1
    return code.convert("addrspacecast", Operand(f"ptr addrspace({space})", name), "ptr")


def _predicated(emitter: Emitter, op: Op, predicate: Operand, access: Callable[[], Any], type: str = "") -> Any:
    if can_fail(op):
        emitter.note_fault(predicate, op.attrs["site"])
    nothing = Operand(type or scalar_type(op.result.type), "zeroinitializer") if op.results else None
    return emitter.code.either(predicate, access, lambda: nothing)


@rule("require")
def _require(emitter: Emitter, op: Op, predicate: Operand) -> None:
    emitter.note_fault(predicate, op.attrs["site"])


def address_in(emitter: Emitter, op: Op, pointer: Operand, type: str, index: Operand) -> Operand:
    flags = "inbounds " * (op.operands[1].type in (GLOBAL, LOCAL))
    type = f"i{8 * op.attrs['unit']}" if "unit" in op.attrs else type
    address = emitter.code.element(pointer, type, index, flags)
    # Constant steps from one address are what lets LLVM merge aligned neighbours into a wide access.
    return emitter.code.element(address, type, word(op.attrs["beyond"]), flags) if "beyond" in op.attrs else address


@rule("load")
def _load(emitter: Emitter, op: Op, predicate: Operand, pointer: Operand, index: Operand) -> Operand:
    type = scalar_type(op.result.type)
    if "run" in op.attrs:
        return _part_of_run(emitter, op, predicate, pointer, index)
    address = address_in(emitter, op, pointer, type, index)
    return _predicated(emitter, op, predicate, lambda: _read(emitter.code, op, type, address, op.attrs.get("align")))


def _read(code: Code, op: Op, type: str, address: Operand, alignment: int | None) -> Operand:
    notes = f", align {alignment}" * bool(alignment) + ", !invariant.load !{}" * ("read_only" in op.attrs)
    return code.emit(type, f"load {type}, {address}{notes}")


def _part_of_run(emitter: Emitter, op: Op, predicate: Operand, pointer: Operand, index: Operand) -> Operand:
    """The first load of a run reads all of it, as words."""
    code, (number, size), dtype = emitter.code, op.attrs["run"], op.result.type
    unit, word_size = op.attrs.get("unit", dtype.itemsize), max(dtype.itemsize, 4)
    element = f"i{8 * word_size}"
    if number not in emitter.runs:
        type, address = f"<{size // word_size} x {element}>", code.element(pointer, f"i{8 * unit}", index, "inbounds ")
        emitter.runs[number] = _predicated(emitter, op, predicate, lambda: _read(code, op, type, address, size), type)
    lane, byte = divmod(op.attrs["beyond"] * unit, word_size)
    whole = code.emit(element, f"extractelement {emitter.runs[number]}, i32 {lane}")
    bits = code.convert("trunc", code.binary("lshr", whole, Operand(element, str(8 * byte))), f"i{dtype.bits}")
    return code.convert("bitcast", bits, scalar_type(dtype))


@rule("store")
def _store(emitter: Emitter, op: Op, predicate: Operand, pointer: Operand, index: Operand, value: Operand) -> None:
    address = address_in(emitter, op, pointer, value.type, index)
    _predicated(emitter, op, predicate, lambda: emitter.code.store(value, address, op.attrs.get("align")))


@rule("after")
def _after(emitter: Emitter, op: Op, earlier: Operand, value: Operand) -> Operand:
    """No address has its top bit set, but neither LLVM nor the assembler knows that."""
    code, bits = emitter.code, f"i{op.result.type.bits}"
    zero = code.convert("trunc", code.binary("ashr", code.convert("ptrtoint", STATUS, "i64"), word(63)), bits)
    nothing = code.binary("and", code.convert("bitcast", earlier, bits), zero)
    return code.convert("bitcast", code.binary("or", code.convert("bitcast", value, bits), nothing), value.type)


@rule("keep_apart")
def _keep_apart(emitter: Emitter, op: Op) -> None:
    emitter.code.do('call void asm sideeffect "", ""() nounwind')


@rule("pin")
def _pin(emitter: Emitter, op: Op, value: Operand) -> Operand:
    type, kind = value.type, _CONSTRAINTS[value.type]
    text = f'"mov.b{type[1:]} $0, $1;", "={kind},{kind}"'
    return emitter.code.emit(type, f"call {type} asm sideeffect {text}({value}) nounwind")


def _where(op: Op) -> str:
    is_shared = op.operands[1].type is SHARED
    scope, space = ("cta", "shared") if is_shared else (_SCOPES[op.attrs.get("scope", "grid")], "global")
    return f"{op.attrs.get('order', 'relaxed')}.{scope}.{space}"


@rule("atomic")
def _atomic(
    emitter: Emitter, op: Op, predicate: Operand, pointer: Operand, index: Operand, *values: Operand
) -> Operand:
    code, dtype, kind = emitter.code, op.result.type, op.attrs["kind"]
    type, bits = scalar_type(dtype), f"b{dtype.bits}"
    where, address = _where(op), address_in(emitter, op, pointer, type, index)

    def access() -> Operand:
        if op in emitter.combined_adds:
            return _combined_add(code, op, where, address, values[0])
        if kind == "load":
            return assembly(code, type, f"ld.{where}.{bits} $0, [$1];", address)
        if kind == "store":
            assembly(code, [], f"st.{where}.{bits} [$0], $1;", address, *values)
            return values[0]
        instruction = {
            "add": f"add.{dtype if dtype.is_float else dtype.unsigned}",
            "add_f16": "add.noftz.f16",
            "add_bf16": "add.noftz.bf16",
            "min": f"min.{str(dtype).replace('i', 's')}",
            "max": f"max.{str(dtype).replace('i', 's')}",
            "exchange": f"exch.{bits}",
            "compare_exchange": f"cas.{bits}",
        }.get(kind, f"{kind}.{bits}")
        if _needs_no_answer(emitter, op):
            assembly(code, [], f"red.{where}.{instruction} [$0], $1;", address, *values)
            return values[0]
        inputs = ", ".join(f"${position + 2}" for position in range(len(values)))
        return assembly(code, type, f"atom.{where}.{instruction} $0, [$1], {inputs};", address, *values)

    return _predicated(emitter, op, predicate, access)


def _needs_no_answer(emitter: Emitter, op: Op) -> bool:
    """The assembler would see this too, but not in a kernel with a fence, as any that can report a fault has."""
    is_a_reduction = "exchange" not in op.attrs["kind"] and op.attrs.get("order", "relaxed") in ("relaxed", "release")
    return is_a_reduction and op.operands[1].type is GLOBAL and op.result not in emitter.used


def _combined_add(code: Code, op: Op, where: str, address: Operand, value: Operand) -> Operand:
    text = combined_adds.text_for(op, where)
    return assembly(code, value.type, text, code.convert("ptrtoint", address, "i64"), value, convergent=True)


@rule("red")
def _red(emitter: Emitter, op: Op, predicate: Operand, pointer: Operand, index: Operand, *words: Operand) -> None:
    element = op.attrs["element"]
    address = address_in(emitter, op, pointer, f"i{element.bits}", index)
    _predicated(emitter, op, predicate, lambda: reduce_into(emitter.code, op, address, words, element))


def reduce_into(code: Code, op: Op, address: Operand, words: Sequence[Operand], element: DType) -> None:
    """An atomic add that gives no old value. Narrow floats are in pairs."""
    count, is_narrow = len(words), element.bits < 32
    form = f"{'.noftz' * is_narrow}{f'.v{count}' * (count > 1)}.{element}{'x2' * is_narrow}"
    inputs = ", ".join(f"${position + 1}" for position in range(count))
    assembly(code, [], f"red.{_where(op)}.add{form} [$0], {f'{{{inputs}}}' if count > 1 else inputs};", address, *words)


@rule("fence")
def _fence(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], f"fence.sc.{_SCOPES[op.attrs['scope']]};")


# Messages.


@rule("faulted")
def _faulted(emitter: Emitter, op: Op) -> Operand:
    if "is_whole" in op.attrs:
        return emitter.code.call("i1", "llvm.nvvm.vote.any.sync", "i32 -1", emitter.has_faulted())
    return emitter.has_faulted()


@rule("fail")
def _fail(emitter: Emitter, op: Op, *values: Operand) -> None:
    with emitter.code.only_if(emitter.code.binary("xor", emitter.has_faulted(), TRUE)):
        emitter.report(Operand("i32", str(op.attrs["site"])), list(values))


@rule("print")
def _print(emitter: Emitter, op: Op, *values: Operand) -> None:
    emitter.print(Operand("i32", str(op.attrs["site"])), list(values))
