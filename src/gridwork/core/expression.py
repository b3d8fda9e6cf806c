"""Numbers that are computed at launch, as plain data. Python, native launchers and C headers each evaluate them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gridwork.core.arithmetic import RULES, compute, normalise
from gridwork.core.dtypes import DType, bool_, i64

_LEAVES = ("constant", "parameter", "grid_dim", "block_dim")
_TESTS = ("eq", "ne", "lt", "le", "inrange")


@dataclass(frozen=True)
class Expression:
    """Each step is (operation, type, *earlier steps), or a leaf.

    The leaves are ("constant", type, number), ("parameter", type, index), and ("block_dim" or "grid_dim", type, axis).
    """

    steps: tuple[tuple[Any, ...], ...]

    def evaluate(self, parameters: Any, grid: Any, block: Any) -> Any:
        leaves = {"parameter": parameters, "grid_dim": grid, "block_dim": block}
        results: list[Any] = []
        for step in self.steps:
            name, dtype = step[0], step[1]
            if len(step) == 4:  # Each launch from Python has dozens of these, so it avoids `compute`.
                found = RULES[name](results[step[2]], results[step[3]])
                is_normal = dtype is bool_ if type(found) is bool else dtype is i64 and -(2**63) <= found < 2**63
                results.append(found if is_normal else normalise(found, dtype))
            elif name == "constant":
                results.append(step[2])
            elif name in leaves:
                results.append(leaves[name][step[2]])
            else:
                results.append(compute(name, dtype, *[results[earlier] for earlier in step[2:]]))
        return results[-1]

    def leaves(self, name: str) -> list[int]:
        """The indices of the parameters, or the axes, that this reads."""
        return [step[2] for step in self.steps if step[0] == name]


@dataclass(frozen=True)
class Assumption(Expression):
    """A guard that only makes code faster. It is taken to hold of a number that is not known yet, and of `gw.AUTO`."""


def leaf(name: str, value: Any, dtype: DType = i64) -> Expression:
    return Expression(((name, dtype, value),))


def apply(name: str, *operands: Expression | int) -> Expression:
    """One of the IR's operations, on `i64`s and bools. What the operands have in common is computed once."""
    parts = [item if isinstance(item, Expression) else leaf("constant", item) for item in operands]
    dtype = bool_ if name in _TESTS else parts[-1].steps[-1][1]
    if all(part.steps[-1][0] == "constant" for part in parts):
        return leaf("constant", compute(name, dtype, *(part.steps[-1][2] for part in parts)), dtype)
    numbers: dict[Any, int] = {}
    steps, results = list[tuple[Any, ...]](), list[int]()
    for part in parts:
        moved: list[int] = []
        for kind, type, *inputs in part.steps:
            step = kind, type, *(inputs if kind in _LEAVES else (moved[index] for index in inputs))
            moved.append(numbers.setdefault(repr(step), len(steps)))  # As text, since 0.0 equals -0.0.
            steps += [step] * (moved[-1] == len(steps))
        results.append(moved[-1])
    return Expression((*steps, (name, dtype, *results)))
