"""Loads and stores at an address of each lane's own."""

from __future__ import annotations

from gridwork.targets.cpu import masks
from gridwork.targets.cpu.frame import size_of
from gridwork.targets.cpu.lanes import IOTA
from gridwork.targets.cpu.warp import Warp, pick, vector_of
from gridwork.targets.llvm.text import Code, Operand, word

HAS_GATHER = "gather"  # Among a warp's features, if LLVM would use the instruction.


def has_near_moves(warp: Warp, element: str) -> bool:
    """Whether offsets of 32 bits let one instruction move twice as many elements."""
    return {HAS_GATHER, "+avx512f"} <= warp.features and size_of(element) == 4


def _are_near(warp: Warp, element: str, base: Operand, offsets: Operand) -> bool:
    """LLVM would widen such offsets again, so they go to the processor's own intrinsics."""
    return base.type == "ptr" and offsets.type == vector_of("i32") and has_near_moves(warp, element)


def _halves(warp: Warp, *vectors: Operand) -> list[list[Operand]]:
    return [[pick(warp.code, vector, lanes) for vector in vectors] for lanes in (IOTA[:16], IOTA[16:])]


def gather(warp: Warp, element: str, base: Operand, offsets: Operand, bits: Operand) -> Operand:
    code, type, size = warp.code, vector_of(element), size_of(element)
    if _are_near(warp, element, base, offsets):
        name, half = "llvm.x86.avx512.mask.gather.dps.512", vector_of("float", 16)
        parts = _halves(warp, offsets, warp.flags(bits))
        low, high = (code.call(half, name, f"{half} zeroinitializer", base, *part, "i32 4") for part in parts)
        return code.convert("bitcast", pick(warp.code, low, IOTA, high), type)
    addresses = code.element(base, element, offsets)
    if HAS_GATHER in warp.features and size >= 4:
        zero = Operand(type, "zeroinitializer")
        return code.call(
            type, "llvm.masked.gather", f"{addresses.type} align {size} {addresses.name}", warp.flags(bits), zero
        )
    name = f"gather_{element}"
    if name not in code.globals:
        code.globals[name] = _gathering_function(name, element)
    sources, results = code.scratch(addresses.type), code.scratch(type)
    code.store(addresses, sources, 64)
    code.do(f"call void @{name}({sources}, {results}, {bits})")
    return code.load(type, results, 64)


def _gathering_function(name: str, element: str) -> str:
    """One copy serves the whole kernel. It has no branch for each lane: one that is off reads a zero."""
    code, bits = Code(), Operand("i32", "%bits")
    sources, results, zero = Operand("ptr", "%sources"), Operand("ptr", "%results"), code.alloca("i64")

    def read(is_whole: bool) -> None:
        vector = Operand(vector_of(element), "poison")
        for lane in IOTA:
            address = code.load("ptr", code.element(sources, "ptr", word(lane)))
            if not is_whole:
                is_on = code.convert("trunc", code.binary("lshr", bits, Operand("i32", str(lane))), "i1")
                address = code.select(is_on, address, zero)
            vector = code.emit(vector.type, f"insertelement {vector}, {code.load(element, address)}, i32 {lane}")
        code.store(vector, results, 64)

    code.store(word(0), zero)
    code.either(masks.is_full(code, bits), lambda: read(True), lambda: read(False))
    code.do("ret void")
    return code.function(f"internal void @{name}({sources}, {results}, {bits}) noinline nounwind")


def scatter(warp: Warp, element: str, base: Operand, offsets: Operand, vector: Operand, bits: Operand) -> None:
    code, size = warp.code, size_of(element)
    if _are_near(warp, element, base, offsets):
        for part in _halves(warp, warp.flags(bits), offsets, code.convert("bitcast", vector, vector_of("float"))):
            code.do(f"call void @llvm.x86.avx512.mask.scatter.dps.512({base}, {', '.join(map(str, part))}, i32 4)")
        return
    addresses = code.element(base, element, offsets)
    if "+avx512f" in warp.features and size >= 4:
        targets = f"{addresses.type} align {size} {addresses.name}"
        code.do(f"call void @llvm.masked.scatter({vector}, {targets}, {warp.flags(bits)})")
        return
    pointers, values = warp.to_array(addresses), warp.to_array(vector)
    with warp.each_lane(bits) as lane:
        value = code.load(element, code.element(values, element, lane))
        code.store(value, code.load("ptr", code.element(pointers, "ptr", lane)))
