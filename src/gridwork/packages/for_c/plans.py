"""A `LaunchPlan` as C. Each number is a `uint64_t`, extended by its own type's sign, so nothing is undefined."""

from __future__ import annotations

from typing import Any

from gridwork.core import plan as layout
from gridwork.core.dtypes import DType, bool_, f32, f64, i64
from gridwork.core.errors import CompileError
from gridwork.core.expression import Expression
from gridwork.core.plan import Field, LaunchPlan, Site
from gridwork.packages.contents import Variant

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "eq": "==", "ne": "!="}
_LEAVES = {"parameter": "values", "grid_dim": "grid", "block_dim": "block"}
_FIRST_REPORTED = layout.RECORD_HEADER_WORDS + 6  # After the grid's and the block's sizes.


def string(data: str | bytes) -> str:
    """A literal in which nothing is special to C."""
    encoded = data.encode(errors="replace") if isinstance(data, str) else data
    names = {10: "\\n", 9: "\\t"}
    parts = (chr(x) if 32 <= x < 127 and x not in b'"\\?' else names.get(x, f"\\{x:03o}") for x in encoded)
    return f'"{"".join(parts)}"'


def _operation(name: str, source: Any, operands: list[str]) -> str:
    a, b = operands[0], operands[-1]
    is_signed = isinstance(source, DType) and source.kind == "i"
    x, y = (f"(int64_t){side}" if is_signed else side for side in (a, b))
    quotient = f"gw_floordiv_({x}, {y})" if is_signed else f"({b} ? {a} / {b} : 0)"
    texts = {
        **{key: f"{a} {symbol} {b}" for key, symbol in _OPERATORS.items()},
        "lt": f"{x} < {y}",
        "le": f"{x} <= {y}",
        "inrange": f"{a} < {b}",
        "min": f"{x} < {y} ? {a} : {b}",
        "max": f"{x} < {y} ? {b} : {a}",
        "floordiv": quotient,
        "mod": f"{b} ? {a} - {quotient} * {b} : 0",
        "shl": f"{b} < 64 ? {a} << {b} : 0",
        "shr": f"{x} >> ({b} < 64 ? {b} : 63)" if is_signed else f"{b} < 64 ? {a} >> {b} : 0",
    }
    return f"{a} ? {operands[1]} : {b}" if name == "select" else a if name in ("cast", "address") else texts[name]


class Statements:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def value(self, expression: Expression) -> str:
        names: list[str] = []
        for name, dtype, *operands in expression.steps:
            if isinstance(dtype, DType) and dtype.is_float:
                raise CompileError("a size that is worked out from a float. Pass the size as an int")
            if name == "constant":
                names.append(f"{int(operands[0]) % 2**64}ull")
                continue
            if name in _LEAVES:
                text = f"{_LEAVES[name]}[{operands[0]}]"
            else:
                text = _operation(name, expression.steps[operands[0]][1], [names[step] for step in operands])
            if dtype is bool_:
                text = f"({text}) != 0"
            elif isinstance(dtype, DType) and dtype.bits < 64:
                text = f"({'u' * (dtype.kind == 'u')}int{dtype.bits}_t)({text})"
            if text not in self._names:
                self._names[text] = f"v{len(self._names)}"
                self.lines.append(f"uint64_t {self._names[text]} = {text};")
            names.append(self._names[text])
        return names[-1]


def plan_function(name: str, variant: Variant) -> str:
    """Gives whether the variant admits a launch, and fills in what the launch needs."""
    plan, body, tests = variant.plan, Statements(), []
    if variant.block:
        tests += [f"block[{axis}] == {extent}" for axis, extent in enumerate(variant.block)]
    tests += map(body.value, plan.limits.tests() if plan.limits else ())
    tests += [f"{body.value(expression)} == {int(expected) % 2**64}ull" for expression, expected in plan.guards]
    body.lines += [f"if (!({test})) return 0;" for test in tests]
    body.lines.append(f"needs->shared = {body.value(plan.shared_size)};")
    if plan.workspace:
        body.lines.append(f"needs->workspace = {body.value(plan.workspace_size)};")
        body.lines.append(f"needs->zeroed = {body.value(plan.workspace.zeroed_bytes)};")
    if not any(step[1] in (f32, f64) for step in plan.is_brief.steps):
        body.lines.append(f"needs->is_brief = {body.value(plan.is_brief)};")
    heading = (
        f"static inline int {name}(const uint64_t *values, const int64_t *grid, const int64_t *block, gw_needs_ *needs)"
    )
    return "\n    ".join([heading + " {", "(void)values, (void)grid, (void)block;", *body.lines, "return 1;"]) + "\n}"


def site_text(plan: LaunchPlan, site: Site) -> str:
    """`gw_report_` fills in the numbers. One that it cannot read straight from the record shows as "?"."""

    def marker(dtype: DType, word: int) -> str:
        is_plain = not dtype.is_complex and (not dtype.is_float or dtype.bits >= 32)
        return f"\1{dtype.kind}{dtype.bits:02}{word:03}" if is_plain else "?"

    pieces, word = [], layout.RECORD_HEADER_WORDS
    for piece in site.message:
        if isinstance(piece, Field):
            pieces.append(marker(piece.dtype, word))
            word += 1 + piece.dtype.is_complex
        elif isinstance(piece, Expression):
            name, _, place, *_ = piece.steps[-1]
            is_reported = name == "parameter" and place in plan.reported
            pieces.append(marker(i64, _FIRST_REPORTED + plan.reported.index(place)) if is_reported else "?")
        else:
            pieces.append(piece.replace("\1", " ").replace("\0", " "))
    return f"{site.error.__name__}: {''.join(pieces)}" if site.error else ""
