"""Functions of a tile's elements. Each is evaluated once, and its IR is then copied for every element."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gridwork.core.aliases import Number
from gridwork.core.dtypes import DType
from gridwork.core.promotion import NumberType
from gridwork.frontend.registry import in_cpython
from gridwork.frontend.session import PathEnded, active
from gridwork.frontend.values import Scalar, scalar, type_of
from gridwork.ir.builder import clone
from gridwork.ir.nodes import (
    CONSTANT,
    GLOBAL,
    SHARED,
    Op,
    PointerType,
    Region,
    Value,
    made_in,
    makers_of,
    used_by,
    walk,
)
from gridwork.ir.ops import can_fail, effect_of, is_predicated, is_pure
from gridwork.ir.ops.declaration import Effect
from gridwork.lang.numbers.conversion import cast, expect_number, settled, value_of
from gridwork.lang.tensors.expressions import unknown_number
from gridwork.lang.threads.synchronisation import without_collectives


def parts_of(number: Number, dtype: DType) -> list[Value]:
    return cast(dtype, number).parts if dtype.is_complex else [value_of(number, dtype)]


def number_from(parts: Iterator[Value], dtype: DType) -> Number:
    return Scalar(next(parts), NumberType(dtype), next(parts)) if dtype.is_complex else scalar(next(parts), dtype)


def silence(ops: Iterable[Op]) -> None:
    """Keep `ops` from noting faults. A bad access is still dropped."""
    for op in walk(ops):
        if is_predicated(op):
            op.attrs["site"] = 0
        elif "body" in op.attrs:
            op.attrs["is_silent"] = True


def _is_plain(op: Op) -> bool:
    is_lookup = op.name == "table" or (op.name == "load" and op.operands[1].type is CONSTANT)
    is_control = effect_of(op) is Effect.CONTROL and op.name != "exit"
    is_function = op.name == "call" and not any(isinstance(x.type, PointerType) for x in op.operands)
    return (is_pure(op) or is_control or is_lookup or is_function) and not can_fail(op)


@dataclass(eq=False)
class Body:
    parameter_types: Sequence[DType]
    parameters: list[Value]
    captured: list[Value]
    ops: list[Op]
    results: list[Value]
    result_types: tuple[DType, ...]

    @functools.cached_property
    def _allocations(self) -> set[Value]:
        return {value for value in made_in(self.ops) if isinstance(value.type, PointerType)}

    @property
    def has_effects(self) -> bool:
        return not all(map(_is_plain, walk(self.ops)))

    @property
    def is_harmless(self) -> bool:
        """Whether nothing could tell that it ran once more, on any first number, with the rest as in another run."""
        first = self.parameters[: 1 + self.parameter_types[0].is_complex]
        others = [op for op in walk(self.ops) if not _is_plain(op) or op.name == "loop"]
        needed = makers_of([value for op in others for value in op.operands], self.ops)
        are_lookups = all(op.name in ("load", "require") and op in self.ops for op in others)
        return are_lookups and set(first).isdisjoint(used_by([*needed, *others]))

    @property
    def must_run_once(self) -> bool:
        """Whether others could tell if two threads ran it for one element."""
        writes = (op for op in walk(self.ops) if op.name in ("store", "atomic"))
        prints = any(op.name == "print" for op in walk(self.ops))
        return prints or any(op.operands[1].type in (GLOBAL, SHARED) for op in writes)

    @functools.cached_property
    def _lookups(self) -> list[Op]:
        """Its first loads that nothing comes in the way of, and what they need."""
        plain = list(itertools.takewhile(lambda op: is_pure(op) or op.name == "load", self.ops))
        loads = [op for op in plain if op.name == "load"]
        needed = set(makers_of([value for op in loads for value in op.operands], plain)) | set(loads)
        return [op for op in plain if op in needed]

    def __call__(self, owner: Op, numbers: Sequence[Number]) -> list[Number]:
        """Emit it for these numbers. `owner` is the operation whose last operands it captured."""
        return self._finish(owner, self.ops, self._mapping(owner, numbers))

    def for_each(self, owner: Op, elements: list[list[Number]]) -> list[Number]:
        """Its first result for each element. All of their loads go first, so that they are under way together."""
        mappings, session = [self._mapping(owner, numbers) for numbers in elements], active()
        for mapping in mappings:
            self._emit(owner, self._lookups, mapping)
        # LLVM would move a narrow number's conversion to its load, which then holds up the next.
        narrow = [op.result for op in self._lookups if op.name == "load" and op.result.type.bits == 16]
        for mapping, value in itertools.product(mappings, narrow if session.target.capability else ()):
            mapping[value] = session.emit("pin", [mapping[value]], [value.type]).result
        rest = [op for op in self.ops if op not in self._lookups]
        return [self._finish(owner, rest, mapping)[0] for mapping in mappings]

    def _mapping(self, owner: Op, numbers: Sequence[Number]) -> dict[Any, Any]:
        pairs = zip(numbers, self.parameter_types, strict=True)
        given = [*(part for pair in pairs for part in parts_of(*pair)), *captured_by(owner)]
        return dict(zip(self.parameters + self.captured, given, strict=True))

    def _emit(self, owner: Op, ops: list[Op], mapping: dict[Any, Any]) -> None:
        builder = active().builder
        start = len(builder.region.ops)
        for op in ops:
            if is_pure(op) and len(op.results) == 1 and not op.result.type.is_float and op.name != "deferred":
                operands = (mapping.get(value, value) for value in op.operands)
                mapping[op.result] = builder.pure(op.name, *operands, type=op.result.type, **op.attrs)
            else:
                builder.append(clone(op, mapping))
        if "is_silent" in owner.attrs:
            silence(builder.region.ops[start:])

    def _finish(self, owner: Op, ops: list[Op], mapping: dict[Any, Any]) -> list[Number]:
        self._emit(owner, ops, mapping)
        notes = active().function.tensors  # The checker names each allocation.
        notes.update({mapping[pointer]: note for pointer, note in notes.items() if pointer in self._allocations})
        results = (mapping.get(value, value) for value in self.results)
        return [number_from(results, dtype) for dtype in self.result_types]


def captured_by(op: Op) -> list[Value]:
    return op.operands[len(op.operands) - len(op.attrs["body"].captured) :]


def trace(what: str, function: Callable[..., Sequence[Any]], dtypes: Sequence[DType]) -> Body:
    """Evaluate `function`, which CPython runs, on unknown numbers of these types. It gives a sequence of numbers."""
    session, region = active(), Region()
    numbers, mark = [unknown_number(NumberType(dtype)) for dtype in dtypes], session.state.begin()
    with session.builder.inside(region):
        try:
            results = [settled(expect_number(x, what)) for x in without_collectives(what, _run, function, numbers)]
        except PathEnded:
            raise ValueError(f"{what} never returns.") from None
        types = tuple(type_of(result).dtype for result in results)
        values = [part for pair in zip(results, types, strict=True) for part in parts_of(*pair)]
    for cell, value in session.state.changes(mark).items():
        is_freshness = cell.key is None and len(value) == 1 and value[0] is False
        if session.state.birth(cell.owner) < mark.serial and not is_freshness:
            raise ValueError(f"{what} runs once for each element, in any order, so it cannot assign to a variable.")
    session.state.commit(mark)
    parameters = [part for number in numbers for part in number.parts]
    captured = [value for value in used_by(region.ops, values) if value not in parameters]
    return Body(dtypes, parameters, captured, region.ops, values, types)


@in_cpython
def _run(function: Callable[..., Sequence[Any]], numbers: list[Scalar]) -> Sequence[Any]:
    return function(*numbers)
