"""Turns the work that a traced function asks for into nodes. Its methods are called where that work would start."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.errors import CompileError
from gridwork.core.layout import Layout
from gridwork.core.tensor import Tensor
from gridwork.graphs import numbers, trees
from gridwork.graphs.nodes import ANYWHERE, Kind, Node, view_key
from gridwork.graphs.structure import signature_of
from gridwork.graphs.traced_memory import TracedMemory, refuse_to_read
from gridwork.jit import host_arithmetic, transfers
from gridwork.jit.specs import StaticSpec
from gridwork.ops import builtin
from gridwork.ops.builtin import operands
from gridwork.ops.dispatch import registry
from gridwork.runtime import arrays, recording
from gridwork.runtime.device import Queue
from gridwork.runtime.memory import address_of

_UFUNC_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "power", "and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "neg": "negative"},
    **{"lshift": "left_shift", "rshift": "right_shift", "pos": "positive", "abs": "absolute", "eq": "equal"},
    **{"ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}
_SEEN_THROUGH = ("elementwise", "reductions", "products", "copies")  # The modules whose references record themselves.


class Reduction(NamedTuple):
    combine: Any
    start: Any  # It changes nothing, and has the type to work in.
    divisor: Any = None
    length: int = 0  # Of a piece, if each row gives one result for each.
    is_last_stage: bool = False


class Call(NamedTuple):
    function: Any
    arguments: trees.Tree
    results: trees.Tree = None


def _name_of(function: Any) -> str:
    if isinstance(function, DType):
        return "astype"
    name = getattr(function, "__name__", "")
    if getattr(operator, name, None) is function:
        return _UFUNC_NAMES.get(name, name)
    return name if getattr(np, name, None) is function or name == "power" else "map"


class Recorder:
    read = staticmethod(refuse_to_read)

    def __init__(self, is_pattern: bool = False) -> None:
        self.nodes: list[Node] = []
        self.is_pattern = is_pattern
        self._known: dict[Any, Node] = {}  # Constants and views.

    def add(self, kind: Kind, op: str, inputs: Any, result: Any, queue: Any, details: Any = None, **attrs: Any) -> Node:
        shape, dtype = result or (None, None)
        node = Node(op, tuple(inputs), shape, dtype, attrs, kind, queue, details)
        node._traced_as = signature_of(node)
        self.nodes.append(node)
        return node

    def tensor(self, node: Node, real: Any = None) -> Tensor:
        assert node.dtype is not None
        return Tensor._make(TracedMemory(self, node, real), node.dtype, node._layout)

    def node(self, value: Any) -> Any:
        """A number stands for itself."""
        if not isinstance(value, Tensor):
            return value
        if value._parts:
            raise CompileError("A graph cannot use a tensor with a nested or swizzled layout. Pass a copy.")
        memory, layout, offset = value._memory, value.layout, numbers.settled(value._offset)
        if type(memory) is not TracedMemory:
            key: Any = address_of(value), value.dtype, layout.shape, layout.strides, memory.queue
            if key not in self._known:
                node = self._known[key] = self.add(
                    Kind.CONSTANT, "constant", (), (value.shape, value.dtype), memory.queue
                )
                node._details, node._strides, node._region = value, value.strides, ANYWHERE
            return self._known[key]
        if memory.recorder is not self:
            with recording.sent_to(None):
                refuse_to_read()
        base, key = memory.node, (memory.node, value.dtype, layout.shape, layout.strides, offset)
        if key != view_key(base) and key not in self._known:
            attrs = {"strides": layout.strides, "offset": offset}
            view = self.add(Kind.VIEW, "view", [base], (layout.shape, value.dtype), base._queue, base._layout, **attrs)
            self._known[key], view._strides = view, layout.strides
        return self._known.get(key, base)

    def _leaf(self, value: Any, name: str) -> Any:
        if type(value) is numbers.Number:
            return value
        return None if isinstance(value, np.generic | bytes) else self.node(arrays.as_tensor(value))

    def flatten(self, value: Any) -> tuple[trees.Tree, list[Any]]:
        leaves: list[Any] = []
        return trees.flatten(value, self._leaf, leaves), leaves

    def allocate(self, queue: Queue, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return self.tensor(self.add(Kind.EMPTY, "empty", (), (tuple(shape), dtype), queue))

    def store(self, destination: Tensor, source: Any) -> None:
        target = self.node(destination)
        if type(origin := self.node(source)) is not Node or view_key(origin) != view_key(target):
            sides = [side for side in (destination, source) if isinstance(side, Tensor)]
            is_moved = len({side._memory.queue.device for side in sides if not side._memory.on_host}) > 1
            self.add(
                Kind.STORE, "store", [target, origin], None, None if is_moved else host_arithmetic.queue_for(sides)
            )

    def fill(self, destination: Tensor, value: Any) -> None:
        example = np.empty((), destination.dtype.dtype)
        example.flags.writeable = destination._memory.writable
        with recording.sent_to(None):  # For its errors.
            transfers.fill(arrays.view_of(example), numbers.example_of(value))
        self.store(destination, value)

    def _delivered(self, node: Node, out: Any) -> Any:
        if out is None:
            return self.tensor(node)
        self.store(arrays.view_of(out), self.tensor(node))
        return out

    def apply(self, function: Any, given: tuple[Any, ...], out: Any) -> Any:
        function, given = host_arithmetic.with_exponent_compiled_in(function, given)
        work = host_arithmetic.check(function, tuple(map(numbers.example_of, given)), out)
        inputs = [
            x if type(x) is numbers.Number else self.node(y if isinstance(y, Tensor) else x)
            for x, y in zip(given, work.values, strict=True)
        ]
        op, attrs = _name_of(function), dict[str, Any]()
        if op in ("map", "astype") or hasattr(function, "exponent"):
            attrs = (
                {"exponent": function.exponent} if op == "power" else {"function" if op == "map" else "dtype": function}
            )
        node = self.add(Kind.ELEMENTWISE, op, inputs, (work.shape, work.dtype), work.queue, function, **attrs)
        return self._delivered(node, out)

    def reduce(self, name: str, x: Tensor, axes: list[int], result: Any, out: Any, *details: Any) -> Any:
        attrs = {"axes": tuple(axis - x.ndim for axis in axes), "keepdims": len(result[0]) == x.ndim}
        queue = host_arithmetic.queue_for([x])
        return self._delivered(
            self.add(Kind.REDUCTION, name, [self.node(x)], result, queue, Reduction(*details), **attrs), out
        )

    def matmul(self, a: Tensor, b: Tensor, result: Any, out: Any, precision: Any) -> Tensor:
        attrs, queue = {"precision": precision} if precision else {}, host_arithmetic.queue_for([a, b])
        return self._delivered(self.add(Kind.MATMUL, "matmul", map(self.node, (a, b)), result, queue, **attrs), out)

    def launch(self, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
        tree, leaves = self.flatten((sizes, args, kwargs))
        self.add(Kind.LAUNCH, "launch", leaves, None, None, Call(kernel, tree), kernel=kernel)

    def implementation(self, op: Any, chosen: Any) -> Any:
        """What takes the place of the implementation that the registry has chosen."""
        short = op.name.removeprefix("gridwork.")
        is_reference = chosen is op.reference or self.is_pattern
        if is_reference and short != op.name and builtin.NAMES[short] in _SEEN_THROUGH:
            return op.reference
        return functools.partial(self._call, op, chosen)

    def _call(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound, out = op.signature.bind(*args, **kwargs), None
        if op.name.startswith("gridwork.") and (out := bound.arguments.get("out")) is not None:
            bound.arguments["out"] = None
        tree, leaves = self.flatten((bound.args, bound.kwargs))
        found: list[Any] = []
        examples = trees.rebuild(tree, map(self._example, leaves))
        with recording.sent_to(None):
            result = arrays.view_of(np.zeros((2, 2), "f")) if self.is_pattern else chosen(*examples[0], **examples[1])
            results = trees.flatten(result, lambda value, _: _result_leaf(op, value), found)
        call = self.add(Kind.CALL, op.name, leaves, None, None, Call(chosen, tree, results))
        is_foreign = call.attrs["_is_foreign"] = not registry.is_built_in(op, chosen)
        call.attrs["_results"] = [(tensor.shape, tensor.dtype) for tensor in found]
        nodes = (
            [call]
            if results is None
            else [self.add(Kind.ITEM, "item", [call], None, None, index=at) for at in range(len(found))]
        )
        for node, tensor in zip(nodes, found, strict=True):
            node.shape, node.dtype, node._queue, node._strides = (
                tensor.shape,
                tensor.dtype,
                tensor._memory.queue,
                tensor.strides,
            )
            node._region = ANYWHERE if is_foreign else None
        for node in (call, *nodes):
            node._traced_as = signature_of(node)
        if out is not None:
            operands.checked_out(op.name, out, found[0].shape, found[0].dtype)
        return trees.rebuild(results, map(self.tensor, nodes)) if out is None else self._delivered(call, out)

    def _example(self, leaf: Any) -> Any:
        """An op does not say what shapes it gives, so it is tried on zeros."""
        if type(leaf) is not Node:
            return numbers.settled(leaf)
        assert leaf.dtype is not None
        layout = leaf._layout
        count, lowest = layout.cosize - layout._lowest_offset(), layout._lowest_offset()
        with recording.sent_to(None):
            if leaf._queue is None:
                zeros = arrays.view_of(np.zeros(count, leaf.dtype.dtype))
            else:
                transfers.fill(zeros := transfers.allocate(leaf._queue, leaf.dtype, (count,)), 0)
        return Tensor._make(zeros._memory, leaf.dtype, Layout._trusted(layout.shape, layout.strides), -lowest)


def _result_leaf(op: Any, value: Any) -> Tensor | None:
    if value is None:
        return None
    tensor = None if isinstance(value, np.generic | bytes) else arrays.as_tensor(value)
    if tensor is None:
        raise CompileError(f"In a graph, an op can give only arrays, but {op.name} gave {type(value).__name__}.")
    return tensor


def identity_of(node: Node) -> Any:
    """Equal for two nodes that do the same to their inputs."""
    settings = StaticSpec(tuple(item for item in node.attrs.items() if not item[0].startswith("_")))
    return node._kind, node.op, settings, node._details.arguments if node._kind is Kind.CALL else None
