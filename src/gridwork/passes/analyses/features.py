"""What a kernel asks of its device that not every device has."""

from gridwork.core.dtypes import f32, f64
from gridwork.core.errors import Location
from gridwork.ir.nodes import Function, Value


def only_rounded(function: Function) -> set[Value]:
    """The `f64` parameters that are used only as `f32`, as most Python floats are. The host can round those."""
    ops = (op for op in function.body.walk() if op.name != "cast" or op.result.type is not f32)
    wide = {value for value in function.body.params if value.type is f64}
    return wide.difference(function.reported, *(op.operands for op in ops))


def needed_features(function: Function) -> tuple[tuple[str, Location | None], ...]:
    """Names from `Device.features`, each with its first use."""
    found: dict[str, Location | None] = {}
    rounded = only_rounded(function)
    if any(value.type is f64 and value not in rounded for value in function.body.params):
        found["f64"] = None
    for op in function.body.walk():
        uses = {
            "grid_sync": op.name == "resident",
            "f64": any(value.type is f64 and value not in rounded for value in (*op.operands, *op.results)),
            "atomic64": op.name == "atomic" and op.result.type.bits == 64,
        }
        found |= {name: found.get(name) or op.location for name, is_used in uses.items() if is_used}
    return tuple(sorted(found.items(), key=lambda need: need[0] != "grid_sync"))  # It brings 64-bit atomics along.
