"""`mbarrier`, TMA, `wgmma`, clusters and named barriers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gridwork.core.target import SwizzledTile
from gridwork.ir.nodes import Op
from gridwork.targets.cuda.instructions import LAUNCH_NUMBER, assembly, rule
from gridwork.targets.cuda.tensor_cores import ELEMENTS, register_lists, shared_address
from gridwork.targets.llvm.text import TRUE, Code, Operand, scalar_type

if TYPE_CHECKING:
    from gridwork.targets.cuda.emitter import Emitter

ONLY_ON_HOPPER = ("wgmma", "wgmma_fence", "wgmma_commit", "wgmma_wait", "setmaxnreg")
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_BARRIER_BYTES = 8


def _i32(number: int) -> Operand:
    return Operand("i32", str(number))


def _address(emitter: Emitter, op: Op, position: int, unit: int) -> Operand:
    register, offset = shared_address(emitter, op, position, unit)
    return emitter.code.binary("add", register, _i32(offset))


def _in_block(code: Code, address: Operand, block: Operand) -> Operand:
    """The same place in another block of the cluster."""
    return assembly(code, "i32", "mapa.shared::cluster.u32 $0, $1, $2;", address, block, pure=True)


# Groups of threads.


@rule("named_barrier")
def _named_barrier(emitter: Emitter, op: Op, number: Operand) -> None:
    text = f"barrier.{'sync' if op.attrs['waits'] else 'arrive'} $0, {op.attrs['threads']};"
    if (known := op.operands[0].constant) is not None:  # Given a register, the assembler reserves all 16.
        assembly(emitter.code, [], text.replace("$0", str(known)), convergent=True)
    else:
        assembly(emitter.code, [], text, number, convergent=True)


@rule("cluster_barrier")
def _cluster_barrier(emitter: Emitter, op: Op) -> None:
    text = f"barrier.cluster.arrive.{'release' if op.attrs['fences'] else 'relaxed'}; barrier.cluster.wait;"
    assembly(emitter.code, [], text, convergent=True)


@rule("barrier_count")
def _barrier_count(emitter: Emitter, op: Op) -> Operand:
    return assembly(emitter.code, "i32", "barrier.red.popc.u32 $0, 0, $1;", TRUE, convergent=True)


@rule("elect")
def _elect(emitter: Emitter, op: Op) -> Operand:
    return assembly(emitter.code, "i1", "elect.sync _|$0, -1;", convergent=True)


@rule("same_in_warp")
def _same_in_warp(emitter: Emitter, op: Op, value: Operand) -> Operand:
    return emitter.code.call("i32", "llvm.nvvm.shfl.sync.idx.i32", "i32 -1", value, "i32 0", "i32 31")


@rule("setmaxnreg")
def _setmaxnreg(emitter: Emitter, op: Op) -> None:
    text = f"setmaxnreg.{'inc' if op.attrs['grows'] else 'dec'}.sync.aligned.u32 {op.attrs['count']};"
    assembly(emitter.code, [], text, convergent=True)


@rule("grid_dependency_sync")
def _grid_dependency_sync(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], "griddepcontrol.launch_dependents; griddepcontrol.wait;")


# Barriers in memory.


@rule("mbarrier_init")
def _initialise(emitter: Emitter, op: Op, pointer: Operand) -> None:
    lines = [
        f"mbarrier.init.shared::cta.b64 [$0+{position * _BARRIER_BYTES}], {count};"
        for position, count in enumerate(op.attrs["arrivals"])
    ]
    fence = "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;"
    assembly(emitter.code, [], " ".join([*lines, fence]), emitter.code.convert("ptrtoint", pointer, "i32"))


@rule("mbarrier_inval")
def _invalidate(emitter: Emitter, op: Op, pointer: Operand) -> None:
    offsets = range(0, op.attrs["count"] * _BARRIER_BYTES, _BARRIER_BYTES)
    text = " ".join(f"mbarrier.inval.shared::cta.b64 [$0+{offset}];" for offset in offsets)
    assembly(emitter.code, [], text, emitter.code.convert("ptrtoint", pointer, "i32"))


@rule("mbarrier_arrive")
def _arrive(emitter: Emitter, op: Op, predicate: Operand, *operands: Operand) -> None:
    code, (_, _, count, *block) = emitter.code, operands
    address, expects = _address(emitter, op, 1, _BARRIER_BYTES), op.operands[3].constant != 0
    space = "cluster" if block else "cta"
    text = f"mbarrier.arrive{'.expect_tx' * expects}.shared::{space}.b64 _, [$0]{', $1' * expects};"
    with code.only_if(predicate):
        assembly(code, [], text, _in_block(code, address, *block) if block else address, *[count] * expects)


@rule("mbarrier_wait")
def _wait(emitter: Emitter, op: Op, predicate: Operand, *operands: Operand) -> None:
    test = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    text = f"{{ .reg .pred done; again${{:uid}}: {test} @!done bra again${{:uid}}; }}"
    address = _address(emitter, op, 1, _BARRIER_BYTES)
    with emitter.code.only_if(predicate):
        assembly(emitter.code, [], text, address, operands[-1])


# Bulk copies.


def _box(op: Op, first: int, corner: list[Operand]) -> tuple[str, list[Operand]]:
    """The map and the corner, innermost axis first, as operands from number `first`."""
    registers = ", ".join(f"${first + 1 + axis}" for axis in range(len(corner)))
    return f"[${first}, {{{registers}}}]", [Operand("ptr", f"%map{op.attrs['number']}"), *corner[::-1]]


@rule("tma_load")
def _load(emitter: Emitter, op: Op, predicate: Operand, *operands: Operand) -> None:
    code, (blocks, *corner), is_multicast = emitter.code, operands[5:], op.attrs["multicast"]
    tile = _address(emitter, op, 1, op.attrs["unit"])
    barrier = _address(emitter, op, 4, _BARRIER_BYTES)
    box, more = _box(op, 3, corner)
    # PTX 8.6 can say that the tile is this block's. Without that, sm_120 calls a routine that tests where it is.
    space = "cta" if "own_block" in op.attrs else "cluster"
    form = f"{len(corner)}d.shared::{space}.global.mbarrier::complete_tx::bytes{'.multicast::cluster' * is_multicast}"
    with code.only_if(predicate):
        text = f"cp.async.bulk.tensor.{form} [$0], {box}, [$1]{', $2' * is_multicast};"
        assembly(code, [], text, tile, barrier, blocks, *more)
    if predicate == TRUE:
        return
    # The fault is reported, and nothing is left waiting for these bytes.
    size = math.prod(op.attrs["map"].box) * op.attrs["map"].dtype.itemsize
    text = f"mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [$0], {size};"
    with code.only_if(code.binary("xor", predicate, TRUE)):
        if not is_multicast:
            assembly(code, [], text, barrier)
        for rank in range((emitter.options.cluster or 1) * is_multicast):
            with code.only_if(code.convert("trunc", code.binary("lshr", blocks, Operand("i16", str(rank))), "i1")):
                assembly(code, [], text, _in_block(code, barrier, _i32(rank)))


@rule("tma_store")
def _store(emitter: Emitter, op: Op, predicate: Operand, *operands: Operand) -> None:
    corner, tile = list(operands[3:]), _address(emitter, op, 1, op.attrs["unit"])
    box, more = _box(op, 1, corner)
    verb, how = ("cp.reduce", ".add") if op.attrs["adds"] else ("cp", "")
    text = f"{verb}.async.bulk.tensor.{len(corner)}d.global.shared::cta{how}.bulk_group {box}, [$0];"
    with emitter.code.only_if(predicate):
        assembly(emitter.code, [], text, tile, *more)


@rule("tma_prefetch")
def _prefetch(emitter: Emitter, op: Op, tensor: Operand) -> None:
    assembly(emitter.code, [], "prefetch.tensormap [$0];", Operand("ptr", f"%map{op.attrs['number']}"))


@rule("tma_commit")
def _commit_stores(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], "cp.async.bulk.commit_group;")


@rule("tma_wait")
def _wait_for_stores(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], f"cp.async.bulk.wait_group{'.read' * op.attrs['reads_only']} {op.attrs['pending']};")


@rule("fence_async")
def _fence_async(emitter: Emitter, op: Op) -> None:
    assembly(emitter.code, [], f"fence.proxy.async{'.shared::cta' * op.attrs['shared_only']};")


# Multiplication.


@rule("opaque_false")
def _opaque_false(emitter: Emitter, op: Op) -> Operand:
    return emitter.code.compare("icmp eq", LAUNCH_NUMBER, Operand("i64", str(-(2**63))))


@rule("schedule_barrier")
def _schedule_barrier(emitter: Emitter, op: Op, never: Operand) -> None:
    """The assembler schedules one basic block at a time, and keeps a loop that sleeps."""
    text = "{ @!$0 bra.uni past${:uid}; again${:uid}: nanosleep.u32 1; @$0 bra.uni again${:uid}; past${:uid}: }"
    assembly(emitter.code, [], text, never)


def _descriptor(emitter: Emitter, op: Op, position: int, form: SwizzledTile) -> Operand:
    """A `wgmma` matrix descriptor.

    Fields count 16 bytes: the address, from bit 16 the step to the next panel, and from 32 to the next 8 lines.
    """
    code, (register, offset) = emitter.code, shared_address(emitter, op, position, 1)
    if offset % 16:
        register, offset = code.binary("add", register, _i32(offset)), 0
    start = code.binary("lshr", code.binary("and", register, _i32(0x3FFFF)), _i32(4))
    low = code.binary("add", start, _i32((offset >> 4) + (max(form.panel_bytes >> 4, 1) << 16)))
    high = 8 * form.swizzle >> 4 | _SWIZZLE_CODES[form.swizzle] << 30
    return assembly(code, "i64", f"mov.b64 $0, {{$1, {high}}};", low, pure=True)


@rule("wgmma")
def _wgmma(emitter: Emitter, op: Op, accumulate: Operand, *operands: Operand) -> Any:
    count, (element, step), a, b = len(op.results), ELEMENTS[op.attrs["element"]], op.attrs["a"], op.attrs["b"]
    left = [_descriptor(emitter, op, 3, a)] if a else list(operands[2:6])
    inputs = [*left, _descriptor(emitter, op, 1, b), accumulate]
    sums, first = register_lists(count, len(left))
    words = [sums, first.strip("{}") if a else first, f"${count + len(left)}", f"${count + len(left) + 1}"]
    words += ["1", "1"] * op.result.type.is_float
    words += [str(int(form.transposed)) for form in (a, b) if form and element in ("f16", "bf16")]
    types = f"{str(op.result.type).replace('i', 's')}.{element}.{element}"
    text = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{2 * step}.{types} {', '.join(words)};"
    tied = () if op.operands[0].constant is False else operands[-count:]
    return assembly(emitter.code, [scalar_type(op.result.type)] * count, text, *inputs, tied=tied, convergent=True)


@rule("wgmma_fence", "wgmma_commit", "wgmma_wait")
def _order(emitter: Emitter, op: Op, *registers: Operand) -> Any:
    name = {"wgmma_fence": "fence", "wgmma_commit": "commit_group", "wgmma_wait": "wait_group"}[op.name]
    text = f"wgmma.{name}.sync.aligned {op.attrs.get('pending', '')};"
    return assembly(emitter.code, [register.type for register in registers], text, tied=registers, convergent=True)
