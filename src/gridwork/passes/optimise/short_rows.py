"""For a CPU: compiles in the stride of rows of two to four elements, such as points or pixels, with a thread for each.

Neighbouring threads' elements are then moved by wide accesses and shuffles, and not by gathers.
"""

from __future__ import annotations

from gridwork.core.dtypes import i64
from gridwork.core.expression import Expression, apply
from gridwork.ir.nodes import Function, Value, constant
from gridwork.passes.analyses.addresses import Indices
from gridwork.passes.analyses.lane_axis import LONGEST_STEP, axes_along
from gridwork.passes.analyses.launch_facts import LaunchFacts


def fix_short_strides(function: Function, facts: LaunchFacts) -> bool:
    fixed: dict[Value, Value] = {}
    for stride, given in _strides_between_threads(function, facts).items():
        is_short = apply("and", apply("lt", 1, given), apply("le", given, LONGEST_STEP))
        if (step := facts.example(given)) is not None and facts.holds(is_short):
            fixed |= {stride: constant(step, i64)} if facts.holds(apply("eq", given, step)) else {}
    for op in function.body.walk() if fixed else ():
        op.operands = [fixed.get(value, value) for value in op.operands]
    return bool(fixed)


def _strides_between_threads(function: Function, facts: LaunchFacts) -> dict[Value, Expression]:
    """Those of an argument's last axis but one, where it is what keeps neighbouring threads' elements apart."""
    indices, found = Indices(), dict[Value, Expression]()
    for op in function.body.walk():
        if op.name in ("load", "store") and facts.is_argument(op.operands[1]):
            terms, strides = indices.sum_of(op.operands[2]).terms, function.tensors[op.operands[1]].strides
            if len(strides) < 2 or axes_along(op.operands[2], indices):
                continue
            for pair in (term.op.operands for term in terms if term.op and term.op.name == "mul"):
                for row, stride in (pair, pair[::-1]):
                    if stride.op is None and axes_along(row, indices) and facts.expression(stride) == strides[-2]:
                        found[stride] = strides[-2]
    return found
