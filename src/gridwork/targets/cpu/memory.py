"""A warp's loads and stores: whole vectors where the index is regular, and gathers where it is not."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from gridwork.core.target import WARP_SIZE
from gridwork.ir.nodes import LOCAL, SHARED, Op, Value
from gridwork.ir.ops import can_fail
from gridwork.targets.cpu import gathers, masks, prefetching
from gridwork.targets.cpu.frame import size_of
from gridwork.targets.cpu.lanes import FLAT, IOTA, SHORT_STEPS, likely_step
from gridwork.targets.cpu.masks import ALL, FLAGS
from gridwork.targets.cpu.warp import Warp, constant_vector, pick, vector_of
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, LIKELY, UNLIKELY, Code, Operand, scalar_type, word

_LARGEST_ON_STACK = 512  # Bytes of a thread's local array. Only there can LLVM turn it into registers.
_WIDEST_SHUFFLED = 128  # Elements.
_SMALLEST_PAGE = 4096


def _shared(warp: Warp, op: Op) -> None:
    warp.define(op.result, warp.code.element(Operand("ptr", "%shared"), "i8", warp.scalar(op.operands[0])))


def _local(warp: Warp, op: Op) -> None:
    """Allocate a thread's own memory. Element i of lane l is at `i * 32 + l`."""
    size = op.attrs["size"]
    on_stack = size <= _LARGEST_ON_STACK and not warp.suspends
    bytes_needed = max(size, 8) * WARP_SIZE
    warp.define(
        op.result, warp.code.alloca(f"[{bytes_needed} x i8]", 64) if on_stack else warp.frame.reserve(bytes_needed)
    )


def _scratch(warp: Warp, op: Op) -> None:
    warp.define(op.result, warp.code.element(Operand("ptr", "%work"), "i8", word(warp.work_used)))
    warp.work_used += -(-op.attrs["size"] // 64) * 64
    warp.work_bytes = max(warp.work_bytes, warp.work_used)


def _is_single_threads(warp: Warp, pointer: Value) -> bool:
    return warp.single_thread is not None and pointer in warp.single_thread.locals


def _table(warp: Warp, op: Op) -> None:
    warp.define(op.result, Operand("ptr", warp.code.table(op.attrs["data"])))


def _shared_if_brief(warp: Warp, write: Callable[..., Operand | None], *inputs: Operand) -> Any:
    """What `write(code, *inputs)` does: as a call in quick code, and otherwise in line."""
    return warp.code.call_shared(write, *inputs) if warp.is_brief else write(warp.code, *inputs)


def _note_fault(warp: Warp, op: Op, failed: Operand) -> None:
    """Keep the warp's first fault. The slot is volatile, or LLVM would spend quadratic time following its value."""
    culprits = warp.single_thread.bit if warp.single_thread else failed
    _shared_if_brief(warp, _keep_first, warp.fault, failed, culprits, word(op.attrs["site"] << 32))


def _keep_first(code: Code, slot: Operand, failed: Operand, culprits: Operand, site: Operand) -> None:
    noted = code.emit("i64", f"load volatile i64, {slot}")
    fault = code.binary("or", code.convert("zext", culprits, "i64"), site)
    is_first = code.binary("and", code.compare("icmp eq", noted, word(0)), masks.is_any(code, failed))
    code.do(f"store volatile {code.select(is_first, fault, noted)}, {slot}")


def allowed_lanes(warp: Warp, op: Op, is_rare: bool = False) -> Operand:
    """The running lanes whose predicate holds. The others note their fault. Code that `is_rare` is kept short."""
    code, active, predicate = warp.code, warp.active, warp.mask(op.operands[0])
    is_rare = is_rare or warp.is_brief
    passed = predicate.bits() if is_rare and predicate.is_scalar else masks.quick_bits(code, predicate)
    if can_fail(op):
        failed = masks.without(code, active, passed)
        with nullcontext() if is_rare else code.only_if(masks.is_any(code, failed), UNLIKELY):
            _note_fault(warp, op, failed)
    return masks.both(code, active, passed)


def scalar_access(warp: Warp, op: Op, element: str, access: Callable[[Operand], Any]) -> Any:
    predicate, pointer, index = map(warp.scalar, op.operands[:3])
    if op.operands[1].type is LOCAL and warp.lone_lane:
        index = warp.code.binary("add", warp.code.binary("mul", index, word(WARP_SIZE)), warp.lone_lane)

    def refuse() -> Operand | None:
        if can_fail(op):
            _note_fault(warp, op, warp.active)
        return Operand(element, "zeroinitializer") if op.results else None

    return warp.code.either(predicate, lambda: access(warp.code.element(pointer, element, index)), refuse, LIKELY)


def is_one_address(warp: Warp, op: Op) -> bool:
    is_each_lanes_own = op.operands[1].type is LOCAL and not warp.lone_lane
    return not is_each_lanes_own and all(warp.lanes.of(value).is_uniform for value in op.operands[:3])


def runs_of(warp: Warp, op: Op, element: str, steps: tuple[int, ...]) -> tuple[list[Operand], int] | None:
    """Split the warp into equal runs of lanes, in each of which the index goes up by one of `steps`."""
    code, (pointer, index) = warp.code, op.operands[1:3]
    spread = warp.lanes.of(index)
    if not warp.lanes.of(pointer).is_uniform or spread.offsets is None:
        return None
    if pointer.type is LOCAL:
        if not spread.is_uniform or _is_single_threads(warp, pointer):
            return None
        return [code.element(warp.scalar(pointer), vector_of(element), warp.scalar(index))], 1
    for length in (32, 16, 8, 4):
        firsts = [lane - lane % length for lane in IOTA]
        if any(pattern[lane] != pattern[firsts[lane]] for pattern in spread.scaled for lane in IOTA):
            continue
        for step in steps:
            if all(spread.offsets[lane] - spread.offsets[firsts[lane]] == step * (lane % length) for lane in IOTA):
                base, lowest = warp.scalar(pointer), length - 1 if step < 0 else 0
                return [code.element(base, element, warp.lane(index, first + lowest)) for first in IOTA[::length]], step
    return None


def _base_and_offsets(warp: Warp, op: Op, element: str) -> tuple[Operand, Operand]:
    """The offsets have 32 bits where that is known to be enough."""
    code, (pointer, index) = warp.code, op.operands[1:3]
    base = warp.scalar(pointer) if warp.lanes.of(pointer).is_uniform else warp.vector(pointer)
    if pointer.type is LOCAL:
        rows = code.binary(
            "mul", code.convert("trunc", warp.vector(index), vector_of("i32")), warp.splat(Operand("i32", "32"))
        )
        columns = constant_vector("i32", IOTA)
        if warp.single_thread and pointer in warp.single_thread.locals:
            columns = warp.splat(code.convert("trunc", warp.single_thread.lane, "i32"))
        return base, code.binary("add", rows, columns)
    if warp.lanes.of(index).is_varying:
        offsets = warp.vector(index)
    else:
        base, offsets = code.element(base, element, warp.scalar(index)), warp.offsets(index)
    is_near = "is_near" in op.attrs and "row" not in op.attrs and gathers.has_near_moves(warp, element)
    is_near = pointer.type is SHARED or (is_near and warp.lanes.of(index).is_varying)
    return base, code.convert("trunc", offsets, vector_of("i32")) if is_near else offsets


def lane_addresses(warp: Warp, op: Op, element: str) -> Operand:
    base, offsets = _base_and_offsets(warp, op, element)
    return warp.code.element(base, element, offsets)


def _gather(warp: Warp, op: Op, element: str, bits: Operand) -> Operand:
    return gathers.gather(warp, element, *_base_and_offsets(warp, op, element), bits)


def _scatter(warp: Warp, op: Op, element: str, vector: Operand, bits: Operand) -> None:
    gathers.scatter(warp, element, *_base_and_offsets(warp, op, element), vector, bits)


def split_runs(warp: Warp, vector: Operand, count: int, step: int) -> list[Operand]:
    """A vector's runs, each in the order of its addresses."""
    length = WARP_SIZE // count
    if count == 1 and step >= 0:
        return [vector]
    return [pick(warp.code, vector, IOTA[first : first + length][:: step or 1]) for first in IOTA[::length]]


def _join(warp: Warp, runs: list[Operand], step: int) -> Operand:
    length = WARP_SIZE // len(runs)
    runs = [pick(warp.code, run, IOTA[:length][::-1]) for run in runs] if step < 0 else runs
    while len(runs) > 1:
        length *= 2
        runs = [pick(warp.code, a, IOTA[:length], b) for a, b in zip(runs[::2], runs[1::2], strict=True)]
    return runs[0]


def _whole_or_masked(warp: Warp, op: Op, whole: Callable[[], Any], masked: Callable[[Operand], Any], step: int) -> Any:
    """Take the unmasked way when every lane runs and is in bounds."""
    code, predicate = warp.code, warp.mask(op.operands[0])
    is_local = op.operands[1].type is LOCAL
    if op.operands[0].constant is True and warp.active != ALL and is_local:
        return masked(warp.active)  # A mask costs less than a branch here.
    if warp.is_rare or warp.is_brief:
        return masked(allowed_lanes(warp, op, is_rare=True))
    is_whole = masks.both(code, masks.is_full(code, warp.active), predicate.surely(True))
    return code.either(is_whole, whole, lambda: masked(allowed_lanes(warp, op, is_rare=True)), LIKELY)


def _flags_for(warp: Warp, code: Code, element: str, bits: Operand) -> Operand:
    """For a masked move. Without AVX-512, LLVM would turn a plain cast into two instructions for each lane."""
    if "+avx512f" in warp.features:
        return code.convert("bitcast", bits, FLAGS)
    integer = "i64" if size_of(element) == 8 else "i32"
    type = vector_of(integer)
    one = code.emit(type, f"insertelement {type} poison, {code.convert('zext', bits, integer)}, i32 0")
    spread = pick(code, one, FLAT)
    places = constant_vector(integer, (8 * size_of(integer) - 1 - lane for lane in IOTA))
    return code.compare("icmp slt", code.binary("shl", spread, places), Operand(spread.type, "zeroinitializer"))


def masked_load(warp: Warp, element: str, address: Operand, bits: Operand) -> Operand:
    def write(code: Code, address: Operand, bits: Operand) -> Operand:
        type, at = vector_of(element), f"ptr align {size_of(element)} {address.name}"
        return code.call(type, "llvm.masked.load", at, _flags_for(warp, code, element, bits), f"{type} zeroinitializer")

    if has_masked_moves(warp, element):
        return _shared_if_brief(warp, write, address, bits)
    code, name = warp.code, f"load_lanes_{element}"
    if name not in code.globals:
        code.globals[name] = _lane_loading_function(name, element)
    code.do(f"call void @{name}({address}, {(results := code.scratch(vector_of(element)))}, {bits})")
    return code.load(vector_of(element), results, 64)


def _lane_loading_function(name: str, element: str) -> str:
    """A masked load without the instruction. If one lane may read a page, then all that are on that page may.

    In line, it would slow the loops that seldom need it.
    """
    code, type, size = Code(), vector_of(element), size_of(element)
    address, results, bits = Operand("ptr", "%address"), Operand("ptr", "%results"), Operand("i32", "%bits")
    nothing = Operand(type, "zeroinitializer")

    def whole() -> None:
        read = code.emit(type, f"load volatile {type}, {address}, align {size}")  # Or LLVM may assume that it fits.
        code.store(code.select(code.convert("bitcast", bits, FLAGS), read, nothing), results, 64)

    def singly() -> None:
        code.store(nothing, results, 64)
        with code.each_bit(bits, may_unroll=True) as lane:
            code.store(code.load(element, code.element(address, element, lane)), code.element(results, element, lane))

    within = code.binary("and", code.convert("ptrtoint", address, "i64"), word(_SMALLEST_PAGE - 1))
    is_on_one_page = code.compare("icmp ule", within, word(_SMALLEST_PAGE - WARP_SIZE * size))
    code.either(code.binary("and", is_on_one_page, masks.is_any(code, bits)), whole, singly, LIKELY)
    code.do("ret void")
    return code.function(f"internal void @{name}({address}, {results}, {bits}) noinline {CPU_ATTRIBUTES}")


def masked_store(warp: Warp, element: str, address: Operand, vector: Operand, bits: Operand) -> None:
    def write(code: Code, address: Operand, vector: Operand, bits: Operand) -> None:
        at = f"ptr align {size_of(element)} {address.name}"
        code.do(f"call void @llvm.masked.store({vector}, {at}, {_flags_for(warp, code, element, bits)})")

    if has_masked_stores(warp, element):
        _shared_if_brief(warp, write, address, vector, bits)
    else:
        warp.code.call_shared(partial(_store_lanes, element), address, vector, bits)


def _store_lanes(element: str, code: Code, address: Operand, vector: Operand, bits: Operand) -> None:
    """A masked store without the instruction. Each whole four of lanes is one move, and the other lanes go singly."""
    code.store(vector, values := code.scratch(vector.type), 64)
    pairs = code.binary("and", bits, code.binary("lshr", bits, Operand("i32", "1")))
    fours = code.binary("and", pairs, code.binary("lshr", pairs, Operand("i32", "2")))
    fours = code.binary("and", fours, Operand("i32", str(0x11111111)))
    others = code.binary("xor", bits, code.binary("mul", fours, Operand("i32", "15")))
    for starts, type in (fours, vector_of(element, 4)), (others, element):
        with code.each_bit(starts) as lane:
            moved = code.load(type, code.element(values, element, lane), size_of(element))
            code.store(moved, code.element(address, element, lane), size_of(element))


def _load(warp: Warp, op: Op) -> None:
    code, element = warp.code, scalar_type(op.result.type)
    if is_one_address(warp, op):
        warp.define(op.result, scalar_access(warp, op, element, lambda address: code.load(element, address)))
        return
    found = runs_of(warp, op, element, steps=(1, 0, -1))
    if found is None:
        warp.define(op.result, _load_scattered(warp, op, element))
        return
    addresses, step = found
    prefetching.along_stride(warp, op, element, addresses[0] if len(addresses) == step == 1 else None)
    length, size = WARP_SIZE // len(addresses), size_of(element)
    type = vector_of(element, length)

    def read(address: Operand) -> Operand:
        return code.load(type, address, size) if step else warp.splat(code.load(element, address), length)

    def whole() -> Operand:
        return _join(warp, [read(address) for address in addresses], step)

    def masked(bits: Operand) -> Operand:
        if op.operands[1].type is LOCAL and op.operands[0].constant is True:
            return whole()
        if not step:
            return _join(warp, [broadcast(index, bits) for index in range(len(addresses))], step)
        if len(addresses) == step == 1:
            return masked_load(warp, element, addresses[0], bits)
        if not has_masked_moves(warp, element):
            return _gather(warp, op, element, bits)
        pairs = zip(
            addresses, split_runs(warp, _flags_for(warp, code, element, bits), len(addresses), step), strict=True
        )
        zero = f"{type} zeroinitializer"
        return _join(
            warp,
            [code.call(type, "llvm.masked.load", f"ptr align {size} {at.name}", on, zero) for at, on in pairs],
            step,
        )

    def broadcast(index: int, bits: Operand) -> Operand:
        run = Operand("i32", str(((1 << length) - 1 << index * length) - (2**32 if index == len(addresses) - 1 else 0)))
        is_wanted = masks.is_any(code, code.binary("and", bits, run))
        value = code.either(is_wanted, lambda: read(addresses[index]), lambda: Operand(type, "zeroinitializer"))
        flags = split_runs(warp, warp.flags(bits), len(addresses), step)[index]
        return code.select(flags, value, Operand(type, "zeroinitializer"))

    warp.define(op.result, _whole_or_masked(warp, op, whole, masked, step))


def run_or_scattered(
    warp: Warp,
    op: Op,
    element: str,
    bits: Operand,
    as_run: Callable[[Operand], Any],
    scattered: Callable[[], Any],
    step: int = 1,
) -> Any:
    """An index that is clamped, or wraps round, is consecutive in most warps, so it is worth testing for that."""
    code, (pointer, index) = warp.code, op.operands[1:3]
    is_plain = pointer.type is not LOCAL and warp.lanes.of(pointer).is_uniform and has_masked_moves(warp, element)
    if not is_plain or warp.is_brief or warp.is_rare or likely_step(warp.lanes, index) != step:
        return scattered()
    shift = word(0)
    if (total := index.op) and total.name == "add" and warp.lanes.of(total.operands[1]).is_uniform:
        index, shift = total.operands[0], warp.scalar(total.operands[1])  # The test may then leave a loop.
    starts = code.binary("sub", warp.vector(index), constant_vector("i64", (step * lane for lane in IOTA)))
    first = code.call("i32", "llvm.cttz", code.binary("or", bits, Operand("i32", str(-(2**31)))), "i1 true")
    start = code.emit("i64", f"extractelement {starts}, {first}")
    strays = code.convert("bitcast", code.compare("icmp ne", starts, warp.splat(start)), "i32")
    address = code.element(warp.scalar(pointer), element, code.binary("add", start, shift))
    prefetching.along_stride(warp, op, element, address)
    # A run with gaps is read whole, so it needs every lane.
    strays = masks.both(code, bits, strays) if step == 1 else code.binary("or", strays, masks.without(code, ALL, bits))
    return code.either(masks.is_any(code, strays), scattered, lambda: as_run(address), UNLIKELY)


def _spaced_run(warp: Warp, element: str, address: Operand, step: int, length: int = WARP_SIZE) -> Operand:
    span = warp.code.load(vector_of(element, (length - 1) * step + 1), address, size_of(element))
    return pick(warp.code, span, range(0, length * step, step))


def _load_scattered(warp: Warp, op: Op, element: str) -> Operand:
    code, (pointer, index) = warp.code, op.operands[1:3]
    offsets = None if warp.lanes.of(index).scaled else warp.lanes.of(index).offsets

    def masked(bits: Operand) -> Operand:
        return _gather(warp, op, element, bits)

    if found := runs_of(warp, op, element, SHORT_STEPS):
        (addresses, step), length = found, WARP_SIZE // len(found[0])

        def in_runs() -> Operand:
            return _join(warp, [_spaced_run(warp, element, at, step, length) for at in addresses], 1)

        return _whole_or_masked(warp, op, in_runs, masked, step=0)
    if offsets is None or pointer.type is LOCAL or not warp.lanes.of(pointer).is_uniform:
        bits, step = allowed_lanes(warp, op), max(likely_step(warp.lanes, index), 1)

        def as_run(address: Operand) -> Operand:
            return _spaced_run(warp, element, address, step) if step > 1 else masked_load(warp, element, address, bits)

        return run_or_scattered(warp, op, element, bits, as_run, lambda: masked(bits), step)

    def whole() -> Operand:
        """With constant offsets, shuffling one wide load or filling each lane in turn beats a gather."""
        base, least = code.element(warp.scalar(pointer), element, warp.scalar(index)), min(offsets)
        span = max(offsets) - least + 1
        if span <= _WIDEST_SHUFFLED:
            wide = code.load(vector_of(element, span), code.element(base, element, word(least)), size_of(element))
            return pick(warp.code, wide, (offset - least for offset in offsets))
        vector = Operand(vector_of(element), "poison")
        for lane, offset in enumerate(offsets):
            item = code.load(element, code.element(base, element, word(offset)))
            vector = code.emit(vector.type, f"insertelement {vector}, {item}, i32 {lane}")
        return vector

    return _whole_or_masked(warp, op, whole, masked, step=0)


def _store(warp: Warp, op: Op) -> None:
    code, value = warp.code, op.operands[3]
    element = scalar_type(value.type)
    if is_one_address(warp, op):
        last = code.binary("sub", Operand("i32", "31"), code.call("i32", "llvm.ctlz", warp.active, "i1 true"))
        stored = warp.reader(value)(code.convert("zext", last, "i64"))
        scalar_access(warp, op, element, lambda address: code.store(stored, address))
        return
    vector, found = warp.vector(value), runs_of(warp, op, element, steps=(1, -1))
    if found is None and has_masked_stores(warp, element) and (spaced := runs_of(warp, op, element, SHORT_STEPS)):
        _store_spaced(warp, op, element, vector, *spaced)
        return
    if found is None:
        allowed = allowed_lanes(warp, op)
        run_or_scattered(
            warp,
            op,
            element,
            allowed,
            lambda address: masked_store(warp, element, address, vector, allowed),
            lambda: _scatter(warp, op, element, vector, allowed),
        )
        return
    addresses, step = found
    prefetching.along_stride(warp, op, element, addresses[0] if len(addresses) == step == 1 else None)
    size = size_of(element)

    def whole(stored: Operand = vector) -> None:
        for address, run in zip(addresses, split_runs(warp, stored, len(addresses), step), strict=True):
            code.store(run, address, size)

    def masked(bits: Operand) -> None:
        if op.operands[1].type is LOCAL and op.operands[0].constant is True:
            whole(
                warp.blend(bits, vector, code.emit(vector.type, f"freeze {code.load(vector.type, addresses[0], size)}"))
            )
        elif len(addresses) == step == 1:
            masked_store(warp, element, addresses[0], vector, bits)
        elif not has_masked_stores(warp, element):
            _scatter(warp, op, element, vector, bits)
        else:
            runs = (
                split_runs(warp, whole_vector, len(addresses), step)
                for whole_vector in (vector, _flags_for(warp, code, element, bits))
            )
            for address, run, flags in zip(addresses, *runs, strict=True):
                code.do(f"call void @llvm.masked.store({run}, ptr align {size} {address.name}, {flags})")

    _whole_or_masked(warp, op, whole, masked, step)


def _store_spaced(warp: Warp, op: Op, element: str, vector: Operand, addresses: list[Operand], step: int) -> None:
    length = WARP_SIZE // len(addresses)
    places = range(1 << (length * step - 1).bit_length())
    is_written = [at % step == 0 and at < length * step for at in places]

    def whole() -> None:
        mask = constant_vector("i1", map(int, is_written))
        for address, first in zip(addresses, IOTA[::length], strict=True):
            spaced = pick(warp.code, vector, (first + at // step if is_written[at] else "poison" for at in places))
            warp.code.do(f"call void @llvm.masked.store({spaced}, ptr align {size_of(element)} {address.name}, {mask})")

    _whole_or_masked(warp, op, whole, lambda bits: _scatter(warp, op, element, vector, bits), step)


def has_masked_moves(warp: Warp, element: str) -> bool:
    """Whether the processor has masked moves. LLVM's branch for each lane is slow to compile, and no faster."""
    return "+avx512f" in warp.features or ("+avx2" in warp.features and size_of(element) >= 4)


def has_masked_stores(warp: Warp, element: str) -> bool:
    """AMD's, the only ones with SSE4a, take longer over AVX2's than over a store for each lane."""
    return has_masked_moves(warp, element) and ("+avx512f" in warp.features or "+sse4a" not in warp.features)


RULES: dict[str, Callable[[Warp, Op], Any]] = {
    "shared_at": _shared,
    "local": _local,
    "table": _table,
    "scratch": _scratch,
    "require": allowed_lanes,
    "load": _load,
    "store": _store,
}
