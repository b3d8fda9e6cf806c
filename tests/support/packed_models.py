"""Runs what `passes/lower/packing/` makes on the `check` device, so that the pass is tested with no GPU."""

import dataclasses
import functools

import numpy as np

import gridwork as gw
from gridwork.jit import compiler
from gridwork.passes.lower.packing import pack
from gridwork.passes.optimise.dead_code import remove_dead_code
from gridwork.passes.optimise.simplify import simplify
from gridwork.passes.optimise.unrolling import unroll_for_speed
from gridwork.targets import parse_target
from gridwork.targets.interpreter import accesses, arithmetic, operations

_OPERATIONS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "maximum": np.maximum, "minimum": np.minimum}


def rounded(x, dtype):
    """As the language casts: an `f8` saturates."""
    saturates = (np.isfinite(x) & (dtype.bits == 8)) | (dtype is gw.f8e4m3)
    with np.errstate(all="ignore"):
        return np.where(saturates, np.clip(x, dtype.min, dtype.max), x).astype(np.float32).astype(dtype.dtype)


def _narrow(dtype, x):
    return rounded(x, dtype).view(dtype.unsigned.dtype)[()]


def _widen(dtype, bits):
    return np.asarray(bits).astype(dtype.unsigned.dtype).view(dtype.dtype).astype(np.float32)[()]


def _join(op, low, high):
    low, high = (side.view(f"u{side.itemsize}").astype(op.result.type.dtype) for side in (low, high))
    return low | high << op.result.type.bits // 2


def _permute(op, a, b, selector):
    assert not selector & 0x8888, "which would copy a sign"
    both = a.astype(np.uint64) | b.astype(np.uint64) << 32
    return sum((both >> 8 * (int(selector) >> 4 * at & 7) & 255) << 8 * at for at in range(4)).astype(np.uint32)


def _arithmetic(op, a, b):
    element, operation = op.attrs["element"], _OPERATIONS[op.attrs["operation"]]
    low, high = (_narrow(element, operation(_widen(element, a >> at), _widen(element, b >> at))) for at in (0, 16))
    return _join(op, low, high) if op.result.type.bits == 32 else low


MODELS = {
    "permute": _permute,
    "join_halves": _join,
    "and_xor": lambda op, x, mask, flip: x & mask ^ flip,
    "narrow_pair": lambda op, *pair: _join(op, *(_narrow(op.attrs["element"], x) for x in pair)),
    "widen_pair": lambda op, x: _join(op, *(_narrow(gw.f16, _widen(op.attrs["element"], x >> at)) for at in (0, 8))),
    "narrow_arithmetic": _arithmetic,
    "maximum": lambda op, a, b: np.maximum(a, b),
    "f16_to_f32": lambda op, x: _widen(gw.f16, x),
    "f32_to_f16": lambda op, x: _narrow(gw.f16, x),
    "f32_to_bf16": lambda op, x: _narrow(gw.bf16, x),
}


def _access(executor, op, group, predicate, pointer, index, *values):
    if "unit" not in op.attrs:
        return accesses.access(executor, op, group, predicate, pointer, index, *values)
    size = (op.results or op.operands)[-1].type.itemsize
    position, misalignment = divmod((index + op.attrs["beyond"]) * op.attrs["unit"], size)
    assert not misalignment.any()
    return accesses._access(executor, op, group, predicate, pointer, position, *values)


def install(monkeypatch, architecture):
    """Until the test ends, `check` has that GPU's conversions, and runs the pass."""
    lower_kernel, function_for = compiler.lower_kernel, arithmetic.function_for
    gpu = parse_target(f"cuda:{architecture}")

    def lower_and_pack(function, name, options, arguments, keywords, target, *launch):
        if not target.interpreted:
            return lower_kernel(function, name, options, arguments, keywords, target, *launch)
        target = dataclasses.replace(target, intrinsics=gpu.intrinsics)
        session, plan = lower_kernel(function, name, options, arguments, keywords, target, *launch)
        for step in (simplify, functools.partial(unroll_for_speed, unasked=False), simplify, remove_dead_code):
            step(session.function)
        pack(session.function, gpu)
        return session, plan

    def with_models(op):
        return functools.partial(MODELS[op.name], op) if op.name in MODELS else function_for(op)

    monkeypatch.setattr(compiler, "lower_kernel", lower_and_pack)
    monkeypatch.setattr(arithmetic, "function_for", with_models)
    for name in ("load", "store"):
        monkeypatch.setitem(operations.RULES, name, _access)
