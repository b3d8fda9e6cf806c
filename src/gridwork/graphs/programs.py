"""Turns a group of nodes into one fused node, which holds a `Program`."""

from __future__ import annotations

import enum
import functools
import types
from typing import Any, NamedTuple

from gridwork.core.dtypes import DType
from gridwork.core.tensor.tensor import Tensor
from gridwork.frontend.guards import can_change
from gridwork.frontend.type_hints import annotations_of
from gridwork.graphs.nodes import Kind, Node, view_key
from gridwork.graphs.structure import Graph
from gridwork.ops.builtin.rows import planner
from gridwork.ops.builtin.rows.programs import Builder, Program, Step
from gridwork.runtime.device import Queue

_DEPTH_OF_KEYS = 3  # Of closures within closures. Past it, a `StaticSpec` tells functions apart by identity.


class Level(enum.Enum):
    ELEMENT = "a value for each element of the space"
    ROW = "a value for each row that is reduced"


class Space(NamedTuple):
    """What a kernel goes over. `axes` count from the end."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(-len(self.shape), 0) if axis not in self.axes]

    @property
    def with_ones(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.axes else self.shape[axis] for axis in range(-len(self.shape), 0))

    @property
    def without_axes(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.kept)


class Operand(NamedTuple):
    """How one of a fused node's inputs is passed."""

    place: int
    shape: Any = None  # For one that is read for each row: the shape of the step that reads it.
    met: tuple[DType, ...] = ()  # For a number: the types of the tensors that it meets.


class Fusion(NamedTuple):
    space: Space
    program: Program
    operands: tuple[Operand, ...]
    made: tuple[tuple[Any, DType], ...]  # The shape and type of each new tensor.
    stores: tuple[int, ...]  # The places of the inputs that are written.

    def run_on_rows(self, queue: Queue, outs: list[Tensor], given: list[Any]) -> None:
        """Launch a fusion that has reductions. `given` has a value for each of `operands`."""
        space, steps = self.space, self.program.steps

        def with_full_rank(item: Any, how: Operand) -> Any:
            if not isinstance(item, Tensor):
                return item
            spread = item._broadcast(space.shape if how.shape is None else how.shape, "")
            return spread if how.shape is None else spread.reshape(space.with_ones)

        pairs = zip(outs, self.program.results, strict=True)
        outs = [out if steps[number].is_per_element else out.reshape(space.with_ones) for out, number in pairs]
        axes = [axis % len(space.shape) for axis in space.axes]
        planner.run(queue, self.program, space.shape, axes, outs, list(map(with_full_rank, given, self.operands)))


def _unchanged(value: Any) -> Any:
    return value


def _frozen(value: Any, depth: int = 0) -> Any:
    """A copy whose closure nothing can change. Programs that are equal now then stay so, and can share kernels."""
    if type(value) in (tuple, list):
        return type(value)(_frozen(item, depth) for item in value)
    if type(value) is functools.partial and depth < _DEPTH_OF_KEYS:
        return functools.partial(*_frozen((value.func, *value.args), depth + 1), **value.keywords)
    if type(value) is not types.FunctionType or vars(value) or not can_change(value) or depth >= _DEPTH_OF_KEYS:
        return value
    try:
        cells = tuple(types.CellType(_frozen(cell.cell_contents, depth + 1)) for cell in value.__closure__ or ())
    except ValueError:  # A variable has no value yet.
        return value
    made = types.FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells or None)
    made.__kwdefaults__, made.__annotations__ = value.__kwdefaults__, annotations_of(value)
    return made


class _Builder(Builder):
    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        self.inputs: list[Any] = []
        self.operands: list[Operand] = []
        self.values: dict[Any, int] = {}  # By member, and by what is read.

    def place_of(self, item: Any) -> int:
        if type(item) is not Node or not any(item is other for other in self.inputs):
            self.inputs.append(item)
            return len(self.inputs) - 1
        return next(place for place, other in enumerate(self.inputs) if other is item)

    def value_of(self, item: Any, shape: Any, level: Level, met: tuple[DType, ...] = ()) -> int:
        if type(item) is not Node:
            self.operands.append(Operand(self.place_of(item), met=met))
            return self.read(None, False)
        if item in self.values or (view_key(item), None) in self.values:
            return self.values[item] if item in self.values else self.values[view_key(item), None]
        axes = [axis for axis in self.space.axes if -axis <= len(item.shape)]
        is_constant_along_rows = bool(self.space.axes) and all(item.shape[axis] == 1 for axis in axes)
        row_shape = shape if level is Level.ROW else self.space.with_ones if is_constant_along_rows else None
        if (key := (view_key(item), row_shape)) not in self.values:
            self.operands.append(Operand(self.place_of(item), row_shape))
            self.values[key] = self.read(item.dtype, row_shape is None)
        return self.values[key]

    def member(self, node: Node, level: Level) -> None:
        is_per_element, details = level is Level.ELEMENT, node._details
        if node._kind is Kind.VIEW:
            self.values[node] = self.values[node.inputs[0]]
        elif node._kind is Kind.REDUCTION:
            inputs = [self.value_of(node.inputs[0], None, Level.ELEMENT)]
            inputs += [] if details.divisor is None else [self.value_of(details.divisor, None, level)]
            self.values[node] = self.reduce(details.combine, details.start, node.dtype, *inputs)
        elif node._kind is Kind.STORE:
            target, source = node.inputs
            value = self.value_of(source, target.shape, level, (target.dtype,))
            self.values[node] = self.add(Step(_unchanged, (value,), target.dtype, is_per_element))
            if is_per_element:  # What reads it later in the group gets this.
                self.values[view_key(target), None] = self.values[node]
        else:
            met: Any = tuple(item.dtype for item in node._arrays)
            inputs = [self.value_of(item, node.shape, level, met) for item in node.inputs]
            self.values[node] = self.add(Step(_frozen(details), tuple(inputs), node.dtype, is_per_element))


def _fused(space: Space, levels: dict[Node, Level], results: list[Node]) -> tuple[Fusion, list[Any]]:
    builder = _Builder(space)
    for node, level in levels.items():
        builder.member(node, level)
    stores = list({view_key(node.inputs[0]): node for node in levels if node._kind is Kind.STORE}.values())
    program = builder.program(*(builder.values[node] for node in (*results, *stores)))
    made: Any = tuple((node.shape, node.dtype) for node in results)
    places = tuple(builder.place_of(node.inputs[0]) for node in stores)
    return Fusion(space, program, tuple(builder.operands), made, places), builder.inputs


def install(graph: Graph, space: Space, levels: dict[Node, Level], place: int) -> int:
    """Put one node where the group's last step stood, and give its place."""
    later = graph.nodes[place + 1 :]
    used = {item for item in (*graph.outputs, *(x for node in later for x in node.inputs)) if type(item) is Node}
    results = [node for node in levels if node in used]
    fusion, inputs = _fused(space, levels, results)
    attrs, queue = {"ops": tuple(node.op for node in levels)}, graph.nodes[place]._queue
    shape, dtype = fusion.made[0] if len(results) == 1 else (None, None)
    fused = Node("fused", tuple(inputs), shape, dtype, attrs, Kind.FUSED, queue, fusion)
    items = [Node("item", (fused,), *made, {"index": at}, Kind.ITEM, queue) for at, made in enumerate(fusion.made)]
    items = [] if len(results) == 1 else items
    earlier = [node for node in graph.nodes[:place] if node not in levels]
    graph.nodes = [*earlier, fused, *items, *later]
    graph._redirect(dict(zip(results, items or [fused], strict=False)), later)
    return len(earlier)


class Epilogue(NamedTuple):
    """The operand at `product` is the product, which is first rounded to `dtype` as it would have been stored."""

    fusion: Fusion
    product: int
    dtype: Any


def as_epilogue(user: Node, product: Node) -> tuple[Epilogue, list[Any]] | None:
    """Also gives the user's other inputs, which keep their order."""
    if user._kind is Kind.ELEMENTWISE:
        fusion, inputs = _fused(Space(user.shape, ()), {user: Level.ELEMENT}, [user])
    elif user._kind is Kind.FUSED and not user._details.space.axes and not user._details.stores:
        fusion, inputs = user._details, list(user.inputs)
    else:
        return None
    place = next(at for at, item in enumerate(inputs) if item is product)
    return Epilogue(fusion, place, product.dtype), [*inputs[:place], *inputs[place + 1 :]]
