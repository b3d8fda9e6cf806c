"""Which of a kernel's arguments it may read and write."""

from collections import defaultdict
from collections.abc import Callable

from gridwork.ir.nodes import Function, Op, PointerType, Value
from gridwork.ir.ops import effect_of, passed_on
from gridwork.ir.ops.declaration import Effect


def written_parameters(function: Function) -> frozenset[int]:
    def writes(op: Op) -> list[Value]:
        if op.name == "tma_store":
            return [op.operands[3]]
        is_write = op.name in ("store", "red") or (op.name == "atomic" and op.attrs["kind"] != "load")
        return [op.operands[1]] if is_write else []

    return _parameters_behind(function, writes)


def read_parameters(function: Function) -> frozenset[int]:
    def reads(op: Op) -> list[Value]:
        is_blind = op.name in ("store", "select") or effect_of(op) is Effect.CONTROL or op.attrs.get("only_tested")
        return [] if is_blind else op.operands

    return _parameters_behind(function, lambda op: [x for x in reads(op) if isinstance(x.type, PointerType)])


def exposed_parameters(function: Function) -> frozenset[int]:
    """The parameters whose address inline assembly may write through."""

    def exposes(op: Op) -> list[Value]:
        is_harmless = op.attrs.get("only_tested") or op.attrs.get("only_read")
        return op.operands if op.name == "address" and not is_harmless else []

    return _parameters_behind(function, exposes)


def _parameters_behind(function: Function, pointers_of: Callable[[Op], list[Value]]) -> frozenset[int]:
    reached = reachable([value for op in function.body.walk() for value in pointers_of(op)], pointer_sources(function))
    return frozenset(index for index, parameter in enumerate(function.body.params) if parameter in reached)


def pointer_sources(function: Function) -> dict[Value, list[Value]]:
    """For each pointer that is chosen where paths meet, those that it may be."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for op in function.body.walk():
        pairs = [(op.result, operand) for operand in op.operands[1:]] if op.name == "select" else passed_on(op)
        for receiver, source in pairs:
            if isinstance(source.type, PointerType):
                sources[receiver].append(source)
    return sources


def reachable(pending: list[Value], sources: dict[Value, list[Value]]) -> set[Value]:
    reached: set[Value] = set()
    while pending:
        if (pointer := pending.pop()) not in reached:
            reached.add(pointer)
            pending += sources.get(pointer, ())
    return reached
