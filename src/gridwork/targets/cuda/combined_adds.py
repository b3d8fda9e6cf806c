"""One atomic add of a constant for all the running lanes of a warp that have the same address.

The assembler does this only where it can see that the address is uniform. Here the lanes compare
addresses as they run, so the analysis decides only where it is worth the while.
"""

from __future__ import annotations

from gridwork.core.dtypes import i32, i64, u32, u64
from gridwork.ir.nodes import Function, Op
from gridwork.passes.analyses.launch_slice import dependencies
from gridwork.passes.analyses.uniformity import WARP, Uniformity

# It is given the address as $1 and the addend as $2. `peers` has a bit for each lane with this one's address.
# Each lane gets the old value as if the lanes had added in order.
_COUNT = """{{
.reg .pred leads; .reg .b32 active, peers, lanes, rank, next, low, high; .reg .{type} total, other;
activemask.b32 active;
match.any.sync.b64 peers, $1, active;
mov.u32 lanes, %lanemask_lt; and.b32 lanes, lanes, peers; popc.b32 rank, lanes;
setp.eq.u32 leads, rank, 0;
popc.b32 lanes, peers; cvt.{type}.u32 total, lanes; mul.lo.{type} total, total, $2;
mov.{type} other, 0;
@leads atom.{where}.add.{type} other, [$1], total;
brev.b32 next, peers; clz.b32 next, next;
{shuffle_other}
cvt.{type}.u32 total, rank; mad.lo.{type} $0, total, $2, other;
}}"""
_SHUFFLES = {
    32: "shfl.sync.idx.b32 other, other, next, 31, active;",
    64: "mov.b64 {low, high}, other; shfl.sync.idx.b32 low, low, next, 31, active;\n"
    "shfl.sync.idx.b32 high, high, next, 31, active; mov.b64 other, {low, high};",
}


def find(function: Function) -> set[Op]:
    ops = list(function.body.walk())
    adds = [op for op in ops if op.name == "atomic" and (op.attrs["kind"], op.attrs["order"]) == ("add", "relaxed")]
    if not adds:
        return set()
    uniformity = Uniformity(function)

    def is_wanted(op: Op) -> bool:
        if max(map(uniformity.of_value, op.operands[1:3])) > WARP:
            return False
        is_left_to_assembler = dependencies(op.operands[2]) is not None
        return op.result.type in (i32, u32, i64, u64) and bool(op.operands[3].constant) and not is_left_to_assembler

    return set(filter(is_wanted, adds))


def text_for(op: Op, where: str) -> str:
    dtype = op.result.type
    return _COUNT.format(type=dtype.unsigned, where=where, shuffle_other=_SHUFFLES[dtype.bits])
