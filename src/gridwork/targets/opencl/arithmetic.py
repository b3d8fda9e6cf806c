"""The IR's pure operations as C expressions. No operand may lead to what C leaves undefined."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gridwork.core.dtypes import DType, bool_, f32
from gridwork.ir.nodes import Op
from gridwork.targets.opencl import helpers
from gridwork.targets.opencl.text import c_type, literal
from gridwork.targets.rules import Rules

if TYPE_CHECKING:
    from gridwork.targets.opencl.emitter import Emitter

RULES = Rules()  # Each gives its result's expression, if it has a result.
rule = RULES.rule
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "floordiv": "/", "mod": "%", "shl": "<<", "shr": ">>"}
_BUILT_IN = {
    "fused_multiply_add": "fma",
    "square_root": "sqrt",
    "magnitude": "fabs",
    "round_down": "floor",
    "round_up": "ceil",
    "round_towards_zero": "trunc",
    "round_to_even": "rint",
    "popcount": "popcount",
    "leading_zeros": "clz",
    "high_product": "mul_hi",
    "approximate_rsqrt": "rsqrt",
    "full_range_rsqrt": "rsqrt",
}
INTRINSICS = (*_BUILT_IN, "f16_to_f32", "f32_to_f16")


def _unsigned(dtype: DType) -> str:
    """The C type in which arithmetic wraps. A narrower one would be promoted to `int`, which may not."""
    return "ulong" if dtype.bits == 64 else "uint"


@rule("add", "sub", "mul")
def _ring(emitter: Emitter, op: Op, a: str, b: str) -> str:
    dtype, sign = op.result.type, _SIGNS[op.name]
    if dtype.is_float or (dtype.bits >= 32 and (dtype.kind == "u" or "no_wrap" in op.attrs)):
        return f"{a} {sign} {b}"
    return _wrapped(f"({_unsigned(dtype)}){a} {sign} ({_unsigned(dtype)}){b}", dtype)


def _wrapped(expression: str, dtype: DType) -> str:
    return f"({expression}) & 1" if dtype is bool_ else f"({c_type(dtype)})({expression})"


@rule("div")
def _divide(emitter: Emitter, op: Op, a: str, b: str) -> str:
    dtype = op.result.type
    if "approximate" in op.attrs and dtype is f32:
        return f"native_divide({a}, {b})"
    if any(value.constant and math.isfinite(value.constant) for value in op.operands):
        return f"{a} / {b}"
    emitter.need(helpers.DIVIDE.format(T=c_type(dtype), bits=dtype.bits, register=c_type(dtype)[0]))
    return f"gw_divide_{c_type(dtype)}({a}, {b})"


@rule("neg")
def _negate(emitter: Emitter, op: Op, x: str) -> str:
    return f"-{x}"


@rule("and", "or", "xor", "eq", "ne", "lt", "le")
def _plain(emitter: Emitter, op: Op, a: str, b: str) -> str:
    return f"!{a}" if op.name == "xor" and b == "true" else f"{a} {_SIGNS[op.name]} {b}"


@rule("inrange")
def _in_range(emitter: Emitter, op: Op, index: str, extent: str) -> str:
    unsigned = c_type(op.operands[0].type.unsigned)
    return f"({unsigned}){index} < ({unsigned}){extent}"


@rule("min", "max")
def _extreme(emitter: Emitter, op: Op, a: str, b: str) -> str:
    return f"{a} {'<' if op.name == 'min' else '>'} {b} ? {a} : {b}"


@rule("minimum_number", "maximum_number")
def _float_extreme(emitter: Emitter, op: Op, a: str, b: str) -> str:
    """OpenCL's `fmin` and `fmax` may give either zero."""
    dtype, (beats, merge) = op.result.type, "<|" if op.name == "minimum_number" else ">&"
    bits = f"as_{c_type(dtype.unsigned)}"
    of_equals = f"as_{c_type(dtype)}({bits}({a}) {merge} {bits}({b}))"
    return f"{a} == {b} ? {of_equals} : ({a} {beats} {b}) | ({b} != {b}) ? {a} : {b}"


@rule("select")
def _select(emitter: Emitter, op: Op, condition: str, a: str, b: str) -> str:
    return f"{condition} ? {a} : {b}"


@rule("shl", "shr")
def _shift(emitter: Emitter, op: Op, a: str, count: str) -> str:
    """Shift by any count. OpenCL's own takes it modulo the width."""
    dtype, fixed = op.result.type, op.operands[1].constant
    shifted = _wrapped(f"({_unsigned(dtype)}){a} << {count}", dtype) if op.name == "shl" else f"{a} >> {count}"
    if fixed is not None and 0 <= fixed < dtype.bits:
        return shifted
    emptied = f"{a} >> {dtype.bits - 1}" if op.name == "shr" and dtype.kind == "i" else "0"
    return f"({_unsigned(dtype)}){count} < {dtype.bits} ? {shifted} : {emptied}"


@rule("floordiv", "mod")
def _floor_divide(emitter: Emitter, op: Op, a: str, b: str) -> str:
    dtype, sign = op.result.type, _SIGNS[op.name]
    if "natural" in op.attrs or dtype.kind != "i":
        result = f"({_unsigned(dtype)}){a} {sign} ({_unsigned(dtype)}){b}"
        return result if op.operands[1].constant else f"{b} ? {result} : 0"
    wide = "long" if dtype.bits == 64 else "int"
    emitter.need((helpers.MODULO if op.name == "mod" else helpers.FLOOR_DIVIDE).format(T=wide))
    return f"gw_{op.name}_{wide}({a}, {b})"


@rule("cast")
def _cast(emitter: Emitter, op: Op, x: str) -> str:
    source, target = op.operands[0].type, op.result.type
    if source.is_float and not target.is_float:
        # Not every driver's saturating conversion is right at the edges, or for NaN.
        low, high = (literal(float(edge), source) for edge in (target.min, target.max + 1))
        least, most = (literal(edge, target) for edge in (target.min, target.max))
        return f"{x} >= {high} ? {most} : {x} >= {low} ? ({c_type(target)}){x} : {x} < {low} ? {least} : 0"
    return _wrapped(x, target) if target is bool_ else f"({c_type(target)}){x}"


@rule("bitcast")
def _bitcast(emitter: Emitter, op: Op, x: str) -> str:
    return f"as_{c_type(op.result.type)}({x})"


@rule("address")
def _address(emitter: Emitter, op: Op, pointer: str) -> str:
    return f"(size_t){pointer}"


@rule("pin")
def _same(emitter: Emitter, op: Op, x: str) -> str:
    return x


@rule(*_BUILT_IN)
def _built_in(emitter: Emitter, op: Op, *operands: str) -> str:
    return f"{_BUILT_IN[op.name]}({', '.join(operands)})"


@rule("f16_to_f32")
def _widen(emitter: Emitter, op: Op, bits: str) -> str:
    emitter.need(helpers.WIDEN_F16)
    return f"gw_widen_f16({bits})"


@rule("f32_to_f16")
def _narrow(emitter: Emitter, op: Op, x: str) -> str:
    emitter.need(helpers.NARROW_F16)
    return f"gw_narrow_f16({x})"


@rule("thread_idx", "block_idx", "grid_dim", "block_dim")
def _index(emitter: Emitter, op: Op) -> str:
    axis = op.attrs["axis"]
    if op.name == "block_dim":
        return emitter.block_dim(axis)
    query = {"thread_idx": "local_id", "block_idx": "group_id", "grid_dim": "num_groups"}[op.name]
    return emitter.index(query, axis)


@rule("thread_rank")
def _thread_rank(emitter: Emitter, op: Op) -> str:
    return "rank"
