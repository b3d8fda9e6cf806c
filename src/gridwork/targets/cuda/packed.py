"""Instructions on the narrow numbers in one register."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from gridwork.core.dtypes import f8e5m2, f16, f32
from gridwork.ir.nodes import Op
from gridwork.targets.cuda.instructions import assembly, rule
from gridwork.targets.llvm.text import Operand

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter


def is_on_f8(op: Op) -> bool:
    return op.name in ("narrow_pair", "widen_pair") and op.attrs["element"].bits == 8


def _pair_type(op: Op) -> str:
    return f"{str(op.attrs['element']).removeprefix('f8')}x2"


@rule("permute")
def _permute(emitter: Emitter, op: Op, *operands: Operand) -> Operand:
    return emitter.code.call("i32", "llvm.nvvm.prmt", *operands)


@rule("join_halves")
def _join_halves(emitter: Emitter, op: Op, low: Operand, high: Operand) -> Operand:
    """The assembler often folds this into the instruction before or after, as it cannot a `prmt`."""
    return assembly(emitter.code, "i32", "mov.b32 $0, {$1, $2};", low, high, pure=True)


@rule("and_xor")
def _and_xor(emitter: Emitter, op: Op, *operands: Operand) -> Operand:
    """Given the two operations, the assembler makes an instruction for each constant."""
    return assembly(emitter.code, "i32", f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC ^ 0xAA};", *operands, pure=True)


@rule("narrow_pair")
def _narrow_pair(emitter: Emitter, op: Op, low: Operand, high: Operand) -> Operand:
    code, text = emitter.code, f"cvt.rn{'.satfinite' * is_on_f8(op)}.{_pair_type(op)}.f32 $0, $2, $1;"
    pair = assembly(code, f"i{op.result.type.bits}", text, low, high, pure=True)
    # The instruction saturates an infinity too. Its code is the next after the greatest number's.
    for x, step in ((low, "1"), (high, "256")) if op.attrs["element"] is f8e5m2 else ():
        is_infinite = code.compare("fcmp oeq", code.call("float", "llvm.fabs", x), emitter.math.constant(math.inf, f32))
        pair = code.select(is_infinite, code.binary("add", pair, Operand("i16", step)), pair)
    return pair


@rule("widen_pair")
def _widen_pair(emitter: Emitter, op: Op, codes: Operand) -> Operand:
    return assembly(emitter.code, "i32", f"cvt.rn.f16x2.{_pair_type(op)} $0, $1;", codes, pure=True)


@rule("narrow_arithmetic")
def _arithmetic(emitter: Emitter, op: Op, a: Operand, b: Operand) -> Operand:
    """LLVM gives these `.rn`, so that they are not fused, and uses `fma` where `bf16` has nothing else."""
    code, name, type = emitter.code, op.attrs["operation"], "half" if op.attrs["element"] is f16 else "bfloat"
    x, y = (code.convert("bitcast", side, f"<2 x {type}>" if a.type == "i32" else type) for side in (a, b))
    if name in ("add", "sub", "mul"):
        return code.convert("bitcast", code.binary(f"f{name}", x, y), a.type)
    return code.convert("bitcast", code.call(x.type, f"llvm.{name.replace('_number', 'num')}", x, y), a.type)
