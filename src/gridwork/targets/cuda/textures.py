"""Sampling a texture object."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gridwork.ir.nodes import Op
from gridwork.targets.cuda.instructions import assembly, rule
from gridwork.targets.llvm.text import Operand

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter


@rule("sample")
def _sample(emitter: Emitter, op: Op, handle: Operand, *coordinates: Operand) -> Any:
    # The instruction always gives four channels, and in three dimensions it takes a fourth coordinate and ignores it.
    registers = ", ".join(f"${5 + min(axis, 2)}" for axis in range({1: 1, 2: 2, 3: 4}[len(coordinates)]))
    text = f"tex.{len(coordinates)}d.v4.f32.f32 {{$0, $1, $2, $3}}, [$4, {{{registers}}}];"
    return assembly(emitter.code, ["float"] * 4, text, handle, *coordinates, pure=True)
