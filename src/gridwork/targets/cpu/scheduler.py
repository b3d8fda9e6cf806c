"""The code around a warp: a worker claims blocks in order, and runs each block's warps in turn."""

from __future__ import annotations

from typing import NamedTuple

from gridwork.core import plan
from gridwork.core.target import WARP_SIZE
from gridwork.targets.cpu import add_buffer, page_locks, regrouping
from gridwork.targets.cpu.emitter import AT_BARRIER, DONE, SPINNING
from gridwork.targets.cpu.frame import RESUME_AT, WAITING_AT
from gridwork.targets.cpu.operations import block_threads
from gridwork.targets.cpu.warp import Warp
from gridwork.targets.llvm.text import CPU_ATTRIBUTES, TRUE, Code, Operand, word

_LONGEST_ROW = 128  # Blocks. What their warps share must stay in the cache.
_FREE, _NEGLECTED, _HELD, _FINISHED = (Operand("i32", str(number)) for number in range(4))  # A block's lock.
_UNFINISHED, _BLOCKED, _ADOPTED = 1, 2, 4  # What a pass over the blocks has found.
_PASSES_BETWEEN_LOOKS = 64
_JOB, _WORK, _SCRATCH = (Operand("ptr", name) for name in ("%job", "%work", "%scratch"))

# The runtime installs this for SIGINT while the main thread is in a kernel, where Python's handler cannot run.
_INTERRUPT = """
@stop_address = global ptr null
define void @interrupt(i32 %signal) nounwind {
  %flag = load volatile ptr, ptr @stop_address
  store volatile i64 1, ptr %flag
  ret void
}
"""


def module(warp: Warp) -> tuple[str, int]:
    """The module's text, and the bytes that a block needs before its shared memory.

    A worker's memory is `warp.work_bytes` of its own, and then that of each block that it has going.
    """
    frame_bytes = -(-warp.frame.size // 64) * 64
    scratch_bytes = frame_bytes * (warp.count if warp.suspends else 1) + plan.BLOCK_STATE_BYTES * warp.takes_turns
    functions = _warp_function(warp), _worker(warp, frame_bytes, scratch_bytes), add_buffer.buffer_functions(warp)
    return "".join(functions) + _INTERRUPT + page_locks.TABLE * bool(warp.uses_page_locks), scratch_bytes


def _warp_function(warp: Warp) -> str:
    code = warp.code
    if warp.suspends:
        cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(["begin", *warp.resume_labels]))
        resume_at = warp.frame.at(RESUME_AT)
        code.lines[:0] = [f"%at = load i32, {resume_at}", f"switch i32 %at, label %stop [{cases}]", "begin:"]
    parameters = [
        str(_JOB),
        "ptr %stop_flag",
        *(f"ptr noalias align 64 %{name}" for name in ("work", "shared", "frame")),
    ]
    parameters += [f"i64 range(i64 0, {2**31}) %block{axis}" for axis in range(3)]
    parameters.append(f"i64 range(i64 0, {warp.count}) %warp")
    return code.function(f"internal i32 @warp({', '.join(parameters)}) alwaysinline {CPU_ATTRIBUTES}")


def _worker(warp: Warp, frame_bytes: int, scratch_bytes: int) -> str:
    code = Code()
    code.metadata = [""] * len(warp.code.metadata)  # The two functions number their metadata together.
    counter, stop_flag = _job_word(code, plan.JOB_NEXT_BLOCK), _job_word(code, plan.JOB_STOP)
    grid = [code.load("i64", _job_word(code, plan.JOB_GRID + axis)) for axis in regrouping.axes_of(warp.function)]
    chunk = code.load("i64", _job_word(code, plan.JOB_CHUNK))
    grid[0], chunk = (regrouping.joined(code, warp.function, count) for count in (grid[0], chunk))
    total = code.binary("mul", code.binary("mul", grid[0], grid[1]), grid[2])
    code.entry.append(f"{_SCRATCH.name} = getelementptr inbounds i8, {_WORK}, i64 {warp.work_bytes}")

    add_buffer.clear_buffers(code, warp)
    code.jump("claim")
    code.begin("claim")
    first = code.emit("i64", f"atomicrmw add {counter}, {chunk} monotonic")
    code.jump_unless(code.compare("icmp ult", first, total), "done")
    code.jump_unless(code.compare("icmp eq", code.emit("i64", f"load volatile i64, {stop_flag}"), word(0)), "done")
    count = code.call("i64", "llvm.umin", chunk, code.binary("sub", total, first))
    run = _run_in_turns if warp.takes_turns else _run_in_order
    run(_Worker(code, warp, frame_bytes, scratch_bytes, stop_flag, grid, total), first, count)

    code.begin("done")
    add_buffer.flush_buffers(code, warp)
    code.do("ret void")
    return code.function(f"void @run({_JOB}, ptr noalias align 64 %work) {CPU_ATTRIBUTES}")


class _Worker(NamedTuple):
    code: Code
    warp: Warp
    frame_bytes: int
    scratch_bytes: int
    stop_flag: Operand
    grid: list[Operand]
    total: Operand

    def index_of(self, block: Operand) -> list[Operand]:
        index = []
        for extent in self.grid:
            index.append(self.code.binary("urem", block, extent))
            block = self.code.binary("udiv", block, extent)
        return index

    def run_warp(self, scratch: Operand, frame: Operand, index: list[Operand], number: Operand) -> Operand:
        shared = self.code.element(scratch, "i8", word(self.scratch_bytes))
        return self.code.call("i32", "warp", _JOB, self.stop_flag, _WORK, shared, frame, *index, number)

    def reset(self, scratch: Operand) -> None:
        for index in range(self.warp.count if self.warp.suspends else 0):
            self.code.store(word(0), self.code.element(scratch, "i8", word(index * self.frame_bytes + RESUME_AT)))


def _job_word(code: Code, index: int) -> Operand:
    return code.element(_JOB, "i64", word(index))


def _run_in_order(worker: _Worker, first: Operand, count: Operand) -> None:
    code, grid = worker.code, worker.grid
    left, *slots = (code.alloca("i64") for _ in range(4))
    for slot, value in zip((left, *slots), (count, *worker.index_of(first)), strict=True):
        code.store(value, slot)
    code.jump("block")
    code.begin("block")
    index = [code.load("i64", slot) for slot in slots]
    carry = done = word(1)
    if _goes_by_rows(worker.warp):
        in_row = code.call("i64", "llvm.umin", code.binary("sub", grid[0], index[0]), word(_LONGEST_ROW))
        carry = done = code.call("i64", "llvm.umin", code.load("i64", left), in_row)
        with code.counting(word(worker.warp.count)) as number, code.counting(done) as at:
            worker.run_warp(_SCRATCH, _SCRATCH, [code.binary("add nuw", index[0], at), *index[1:]], number)
    else:
        worker.reset(_SCRATCH)
        _run_block(worker, _SCRATCH, index, Operand("i32", "0"))
    for slot, position, extent in zip(slots, index, grid, strict=True):
        following = code.binary("add", position, carry)
        wraps = code.compare("icmp eq", following, extent)
        code.store(code.select(wraps, word(0), following), slot)
        carry = code.convert("zext", wraps, "i64")
    remaining = code.binary("sub", code.load("i64", left), done)
    code.store(remaining, left)
    code.branch(code.compare("icmp eq", remaining, word(0)), "claim", "block")


def _run_in_turns(worker: _Worker, first: Operand, count: Operand) -> None:
    """Go round the claimed blocks until all have finished. Each runs until it spins.

    If all workers' blocks lie together, this one also looks at the others' now and then. It runs those that have not
    been visited since it last looked, so that a worker which has lost its core to another program holds nobody up.
    """
    code = worker.code
    size = code.load("i64", _job_word(code, plan.JOB_BLOCK_BYTES))
    common = code.load("ptr", _job_word(code, plan.JOB_ALL_BLOCKS))
    is_alone = code.compare("icmp eq", common, Operand("ptr", "null"))
    chunk = code.load("i64", _job_word(code, plan.JOB_CHUNK))
    passes, found = code.alloca("i64"), code.alloca("i32")

    def memory_of(block: Operand) -> tuple[Operand, Operand]:
        headings = code.binary(
            "mul", code.binary("add", code.binary("udiv", block, chunk), word(1)), word(worker.warp.work_bytes)
        )
        among_all = code.element(common, "i8", code.binary("add", headings, code.binary("mul", block, size)))
        own = code.element(_SCRATCH, "i8", code.binary("mul", code.binary("sub", block, first), size))
        scratch = code.select(is_alone, own, among_all)
        return scratch, code.element(scratch, "i8", word(worker.scratch_bytes - plan.BLOCK_STATE_BYTES))

    def note(flag: Operand, bit: int) -> None:
        code.store(code.binary("or", code.load("i32", found), code.select(flag, _i32(bit), _i32(0))), found)

    with code.only_if(is_alone), code.counting(count) as index:
        code.store(word(0), memory_of(code.binary("add", first, index))[1])
    code.store(word(0), passes)
    code.store(_i32(0), found)
    code.jump("pass")
    code.begin("pass")
    code.store(number := code.binary("add", code.load("i64", passes), word(1)), passes)
    is_due = code.compare("icmp eq", code.binary("urem", number, word(_PASSES_BETWEEN_LOOKS)), word(0))
    looks_round = code.binary(
        "and",
        code.binary("or", is_due, _has(code, code.load("i32", found), _ADOPTED)),
        code.binary("xor", is_alone, TRUE),
    )
    code.store(_i32(0), found)
    with code.counting(code.select(looks_round, worker.total, count)) as index:
        block = code.binary("urem", code.binary("add", first, index), worker.total)
        is_own, (scratch, lock) = code.compare("icmp ult", index, count), memory_of(block)
        seen = code.emit("i32", f"load atomic i32, {lock} acquire, align 4")
        note(code.binary("and", is_own, code.compare("icmp ne", seen, _FINISHED)), _UNFINISHED)
        note(code.compare("icmp eq", seen, _HELD), _BLOCKED)
        with code.only_if(code.compare("icmp ule", seen, _NEGLECTED)):
            takes = code.binary("or", is_own, code.compare("icmp eq", seen, _NEGLECTED))
            wanted = code.select(takes, _HELD, _NEGLECTED)
            pair = code.emit("{i32, i1}", f"cmpxchg {lock}, {seen}, {wanted} acquire monotonic")
            with code.only_if(code.binary("and", takes, code.emit("i1", f"extractvalue {pair}, 1"))):
                note(code.binary("xor", is_own, TRUE), _ADOPTED)
                state = code.element(lock, "i32", word(1))  # How its last round ended. It is 0 only before the first.
                with code.only_if(code.compare("icmp eq", last := code.load("i32", state), _i32(0))):
                    worker.reset(scratch)
                code.store(outcome := _run_block(worker, scratch, worker.index_of(block), last), state)
                has_finished = code.compare("icmp eq", outcome, _i32(DONE))
                left = code.select(has_finished, _FINISHED, code.select(is_own, _FREE, _NEGLECTED))
                code.do(f"store atomic {left}, {lock} release, align 4")
    # The worker that these blocks wait for may itself be waiting for this core.
    flags = code.load("i32", found)
    with code.only_if(code.select(is_alone, is_due, code.binary("and", is_due, _has(code, flags, _BLOCKED)))):
        code.do(f"call void {code.load('ptr', _job_word(code, plan.JOB_YIELD)).name}()")
    code.branch(_has(code, flags, _UNFINISHED), "pass", "claim")


def _i32(number: int) -> Operand:
    return Operand("i32", str(number))


def _has(code: Code, flags: Operand, bit: int) -> Operand:
    return code.compare("icmp ne", code.binary("and", flags, _i32(bit)), _i32(0))


def _goes_by_rows(warp: Warp) -> bool:
    """Whether to run one warp of many blocks in a row, which streams through memory as a block's rows would not.

    A kernel with loops is left alone, since its warps are likely to reuse what the others of their block have read.
    """
    names = {op.name for op in warp.function.body.walk()}
    return warp.block[1] * warp.block[2] > 1 and not warp.suspends and names.isdisjoint(("shared_at", "for", "loop"))


def _run_block(worker: _Worker, scratch: Operand, index: list[Operand], last: Operand) -> Operand:
    """Go round the warps until all are done. A barrier opens once a round has passed in which none was spinning.

    A block that takes turns also stops after a round in which one was. This takes and gives how a round ended.
    """
    code, warp, zero = worker.code, worker.warp, Operand("i32", "0")
    which, this_round, last_round = code.alloca("i64"), code.alloca("i32"), code.alloca("i32")
    code.store(last, last_round)
    code.jump("round")
    code.begin("round")
    code.store(word(0), which)
    code.store(zero, this_round)

    code.jump("turn")
    code.begin("turn")
    number = code.load("i64", which)
    frame = code.element(scratch, f"[{worker.frame_bytes * warp.suspends} x i8]", number)

    def run() -> Operand:
        return worker.run_warp(scratch, frame, index, number)

    if warp.yields:
        waiting = code.element(frame, "i8", word(WAITING_AT))
        before = code.load("i32", waiting)
        some_spin = code.compare("icmp uge", code.load("i32", last_round), Operand("i32", str(SPINNING)))
        is_held = code.binary("and", some_spin, code.compare("icmp eq", before, Operand("i32", "1")))
        status = code.either(is_held, lambda: before, run)
        code.store(status, waiting)
    else:
        status = run()
    outcome = code.binary("or", code.load("i32", this_round), status)
    code.store(outcome, this_round)
    following = code.binary("add nuw nsw", number, word(1))
    code.store(following, which)
    count = word(warp.count)
    if warp.function.block is None:
        count = code.binary("udiv", code.binary("add", block_threads(code), word(WARP_SIZE - 1)), word(WARP_SIZE))
    code.branch(code.compare("icmp ult", following, count), "turn", "turned", code.unroll_hint(1))

    code.begin("turned")
    code.store(outcome, last_round)
    goes_on = ("eq", AT_BARRIER) if warp.takes_turns else ("ne", DONE)
    code.branch(code.compare(f"icmp {goes_on[0]}", outcome, Operand("i32", str(goes_on[1]))), "round", "finished")
    code.begin("finished")
    return outcome
