"""Superword vectorisation for CUDA: narrow numbers that end in one register are computed in one.

The roots are words that are put together with `or`, and neighbouring stores of a wide access. No bit changes.
"""

from __future__ import annotations

from gridwork.core.dtypes import f32
from gridwork.core.target import Target
from gridwork.ir.nodes import Function, Op, Value
from gridwork.passes.lower.packing import accesses
from gridwork.passes.lower.packing.editor import Editor
from gridwork.passes.lower.packing.floats import FROM_F8, ROUNDINGS, Packer
from gridwork.passes.optimise.dead_code import remove_dead_code


def pack(function: Function, target: Target) -> None:
    """Rewrite the roots, and then the conversions that are left alone. It needs the bounds that `simplify` found."""
    accesses.merge_accesses(function.body)
    for is_wanted, rewrite in ((_may_be_word, Packer.root), (_is_conversion, Packer.single)):
        if ops := list(filter(is_wanted, function.body.walk())):
            editor = Editor(function)
            packer = Packer(editor, has_pairs="narrow_pair" in target.intrinsics)
            for op in ops:
                editor.location = op.location
                _replace(op.result, rewrite(packer, op))
            for rounded, (word, shift) in packer.in_words.items():
                if editor.comes_before(word, rounded):  # Its other uses need not compute it again.
                    _replace(rounded, editor.pure("shr", word, shift))
            if editor.finish():
                remove_dead_code(function)


def _may_be_word(op: Op) -> bool:
    return op.name == "or" and op.result.type.bits in (16, 32)


def _is_conversion(op: Op) -> bool:
    if op.name == "cast":
        return op.result.type is f32 and op.operands[0].type.is_integer
    return op.name in ROUNDINGS or op.name in FROM_F8


def _replace(old: Value, new: Value | None) -> None:
    if old.op and new:
        old.op.name, old.op.operands, old.op.attrs = "cast", [new], {}
