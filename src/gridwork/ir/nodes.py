"""Values, operations and regions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gridwork.core.arithmetic import normalise
from gridwork.core.dtypes import DType
from gridwork.core.errors import Location
from gridwork.core.plan import Limits
from gridwork.ir.ops import TERMINATORS
from gridwork.ir.ops.declaration import TRAITS


class MalformedIR(AssertionError):
    """A fault in the compiler, and not in the kernel."""


@dataclass(frozen=True)
class PointerType:
    space: str

    def __repr__(self) -> str:
        return f"{self.space}*"


GLOBAL, SHARED, LOCAL, CONSTANT = map(PointerType, ("global", "shared", "local", "constant"))


@dataclass(frozen=True)
class TileType:
    shape: tuple[int, ...]
    dtype: DType
    scope: Any  # Whose threads hold it.

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


next_serial = itertools.count().__next__


class Value:
    """A bool, an integer, an `f32`, an `f64`, a pointer or a tile. Narrower floats travel as their bits."""

    __slots__ = ("bounds", "constant", "op", "serial", "type")

    def __init__(self, type: Any, op: Op | None = None, constant: Any = None) -> None:
        self.type = type
        self.op = op  # What defines it: None for a constant or a kernel's parameter.
        self.constant = constant
        self.bounds: tuple[int, int] | None = None  # Of an integer, wherever it is used, if a pass has found any.
        self.serial = next_serial()  # Tells what was made before a region began from what was made inside it.


def constant(number: Any, dtype: DType) -> Value:
    return Value(dtype, None, normalise(number, dtype))


def identity(value: Value) -> Any:
    """A key that is equal for two values just when they are surely the same."""
    return value if value.constant is None else (value.type, repr(value.constant))


class Region:
    """Operations that run in order. One that ends in no terminator falls through."""

    __slots__ = ("ops", "params")

    def __init__(self) -> None:
        self.params: list[Value] = []
        self.ops: list[Op] = []

    def walk(self) -> Iterator[Op]:
        """Every operation inside, each before those nested in it."""
        return walk(self.ops)

    @property
    def terminated(self) -> bool:
        return bool(self.ops) and self.ops[-1].name in TERMINATORS


class Op:
    __slots__ = ("attrs", "location", "name", "operands", "regions", "results", "target")

    def __init__(self, name: str, operands: Any = (), types: Any = (), regions: int = 0, **attrs: Any) -> None:
        if name not in TRAITS:
            raise MalformedIR(f"The operation `{name}` is not declared in `ir/ops/`.")
        self.name = name
        self.operands: list[Value] = list(operands)
        self.results = [Value(types[0], self)] if len(types) == 1 else [Value(type, self) for type in types]
        self.regions = [Region() for _ in range(regions)] if regions else []
        self.attrs = attrs
        self.target: Any = None  # The block that a `leave` exits, or the loop that a `repeat` continues.
        self.location: Location | None = None

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def body(self) -> Region:
        return self.regions[0]


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Each of `ops`, followed by the operations that are nested in it."""
    stack = [iter(ops)]
    while stack:
        for op in stack[-1]:
            yield op
            if op.regions:
                stack += [iter(region.ops) for region in reversed(op.regions)]
                break
        else:
            stack.pop()


def made_in(ops: Iterable[Op]) -> set[Value]:
    return {value for op in walk(ops) for value in (*op.results, *(x for inner in op.regions for x in inner.params))}


def used_by(ops: Sequence[Op], also: Sequence[Value] = ()) -> list[Value]:
    """The run-time values that `ops` take from outside."""
    inside, used = made_in(ops), [*(value for op in walk(ops) for value in op.operands), *also]
    return list(dict.fromkeys(value for value in used if value.constant is None and value not in inside))


def makers_of(values: Sequence[Value], ops: list[Op]) -> list[Op]:
    """Those of `ops` that the values come from."""
    found, wanted = [], set(values)
    for op in reversed(ops):
        if not wanted.isdisjoint(op.results):
            found.append(op)
            wanted.update(used_by([op]))
    return found[::-1]


class TensorNote(NamedTuple):
    """An argument or an allocation, as the user sees it."""

    name: str
    dtype: Any  # NumPy's.
    shape: list[Any]  # Launch-time expressions, or None where there is none.
    strides: list[Any]
    has_own_axes: bool  # False for a nested or swizzled layout, of which these show only the memory that it covers.
    start: Any = None  # Of a view: the bytes from the pointer to its first element.


@dataclass
class Function:
    """One kernel, with every call inlined."""

    name: str
    body: Region = field(default_factory=Region)
    block: tuple[int, int, int] | None = None  # The block's shape, if it is fixed.
    lane_axis: int = 0  # The block's axis that a CPU's lanes lie along.
    joined_blocks: int = 1  # How many neighbours along that axis it runs as one block.
    limits: Limits | None = None
    map_count: int = 0  # How many tensor maps follow the parameters.
    extents: set[Value] = field(default_factory=set)  # The parameters that are tensors' extents.
    reported: list[Value] = field(default_factory=list)  # What a failed check reports, to let the host name shapes.
    tensors: dict[Value, TensorNote] = field(default_factory=dict)  # Arguments; and for `check`, allocations.
    variables: dict[Value, list[TensorNote]] = field(default_factory=dict)  # For `check`, the views that have names.
    tile_notes: list[str] = field(default_factory=list)  # What became of each tile, for people to read.
