"""Checks that IR is well formed, so that a fault in the compiler is an exception and never bad code."""

from gridwork.core.dtypes import bool_, i64
from gridwork.ir.nodes import Function, MalformedIR, Op, PointerType, Region, Value
from gridwork.ir.ops import COMPARISONS, TERMINATORS, carried_values, initial_values, is_predicated
from gridwork.ir.ops.declaration import TRAITS, Uniform

_SAME_TYPES = {"add", "sub", "mul", "div", "floordiv", "mod", "and", "or", "xor", "shl", "shr", "min", "max", "neg"}


def verify(function: Function) -> None:
    _expect(function.body.terminated, "the kernel does not end in a terminator")
    _verify_region(function.body, set(), [])


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise MalformedIR(problem)


def _types(values: list[Value]) -> list[object]:
    return [value.type for value in values]


def _verify_region(region: Region, visible: set[Value], enclosing: list[Op]) -> None:
    defined = list(region.params)
    visible.update(defined)
    for op in region.ops:
        _expect(op.name in TRAITS, f"{op.name} is not declared")
        _expect(not op.results or TRAITS[op.name].uniform is not Uniform.NO_RESULT, f"{op.name} has a result")
        for operand in op.operands:
            _expect(operand.constant is not None or operand in visible, f"{op.name} uses a value that is out of scope")
        if op.name in TERMINATORS:
            _expect(op is region.ops[-1], f"{op.name} is not the last of its region")
        _verify_types(op, enclosing)
        for inner in op.regions:
            _expect(inner.terminated or op.name == "if", f"the region of a {op.name} falls through")
            _verify_region(inner, visible, [*enclosing, op])
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)


def _verify_types(op: Op, enclosing: list[Op]) -> None:
    types = _types(op.operands)
    if op.name in _SAME_TYPES:
        _expect(all(type is op.result.type for type in types), f"{op.name} mixes {types} and {op.result.type}")
    elif op.name in COMPARISONS:
        _expect(types[0] is types[1], f"{op.name} compares {types}")
    elif op.name == "select":
        _expect(types == [bool_, op.result.type, op.result.type], f"select mixes {types}")
    elif op.name in ("if", "require"):
        _expect(types == [bool_], f"{op.name} tests {types}")
    elif is_predicated(op):
        _expect(types[0] is bool_ and isinstance(types[1], PointerType) and types[2] is i64, f"{op.name} takes {types}")
    elif op.name == "leave":
        _expect(op.target in enclosing, "leave names a block that does not enclose it")
        _expect(types == _types(op.target.results), "leave gives the wrong types")
    elif op.name == "repeat":
        _expect(enclosing and op.target is enclosing[-1], "repeat is not directly in its loop")
        _expect(types == _types(carried_values(op.target)), "repeat gives the wrong types")
    elif op.name in ("for", "loop"):
        _expect(_types(initial_values(op)) == _types(carried_values(op)), "a loop starts with the wrong types")
