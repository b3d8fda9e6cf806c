"""Checks that the parts of a manifest agree, so that a bad one is refused when it is loaded and not at a launch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gridwork.core.arithmetic import can_compute
from gridwork.core.dtypes import DType
from gridwork.core.expression import Expression
from gridwork.core.plan import LaunchPlan, Site
from gridwork.packages import machines, parameters
from gridwork.packages.contents import Contents, Entry, Outline, Variant

_OPERAND_COUNTS = {"neg": 1, "cast": 1, "address": 1, "select": 3}  # The rest take two.


def _expect(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(what)


def expect_consistent(contents: Contents) -> None:
    _expect(contents.kernels, "no kernels")
    for entry in contents.kernels:
        _expect(not entry.name.startswith("_"), "a private kernel")
        _expect(all(len(parameter.default) <= 1 for parameter in entry.parameters), "two defaults")
        parameters.signature_of(entry.parameters)
        forms = {(variant.absent, variant.outline) for variant in entry.variants}
        dtypes = {form: _types_passed(entry, *form) for form in forms}
        for variant in entry.variants:
            _expect(variant.machine < len(contents.machines), "code for no target")
            machines.source_of(contents.machines[variant.machine], variant)
            is_same = dtypes[variant.absent, variant.outline] == variant.plan.parameters
            _expect(is_same, f"code for other parameters than `{entry.name}` has")
            _check_variant(variant)


def _types_passed(entry: Entry, absent: tuple[str, ...], outline: Outline) -> Any:
    arguments = parameters.arguments_for(entry.parameters, absent, outline)
    return arguments and tuple(slot.dtype for slot in parameters.slots_of(arguments.specs))


def _check_variant(variant: Variant) -> None:
    plan = variant.plan
    addresses = {index for index, dtype in enumerate(plan.parameters) if dtype is None}
    bases = {placed.base for placed in plan.tensor_maps if isinstance(placed.base, int)}
    _expect(plan.written | plan.exposed | bases <= addresses, "a number that is used as an array")
    positions = [*plan.reported, *(plan.limits.small if plan.limits else ())]
    _expect(max(positions, default=-1) < len(plan.parameters), "a parameter that is missing")
    _expect(
        all(len(block) == 3 for block in (variant.block, plan.limits and plan.limits.block) if block is not None),
        "a block",
    )
    for expression in set(_expressions(plan)):
        _check_expression(expression, plan)


def _expressions(part: Any) -> Iterator[Expression]:
    if isinstance(part, Expression):
        yield part
    elif isinstance(part, tuple | Site | LaunchPlan):
        for item in part if isinstance(part, tuple) else vars(part).values():
            yield from _expressions(item)


def _check_expression(expression: Expression, plan: LaunchPlan) -> None:
    _expect(expression.steps, "an empty expression")
    for index, (name, dtype, *operands) in enumerate(expression.steps):
        counts = {"parameter": len(plan.parameters), "grid_dim": 3, "block_dim": 3}
        is_leaf = name == "constant" or name in counts
        _expect(is_leaf or (can_compute(name) and isinstance(dtype, DType)), f"the operation {name!r:.40}")
        _expect(len(operands) == (1 if is_leaf else _OPERAND_COUNTS.get(name, 2)), "a missing operand")
        if name != "constant":
            _expect(all(type(at) is int and 0 <= at < counts.get(name, index) for at in operands), "a missing operand")
        elif isinstance(dtype, DType) and not dtype.is_float:
            _expect(isinstance(operands[0], int) and dtype.min <= operands[0] <= dtype.max, "a constant out of range")
