"""Turns the work that a function asks for into nodes. Its methods are called where that work would start."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gridwork.core.dtypes import DType
from gridwork.core.errors import LaunchError
from gridwork.core.tensor.annotations import Static
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import inference, numbers, trees
from gridwork.graphs.nodes import ANYWHERE, Kind, Node, span_of, view_key
from gridwork.graphs.storage import TracedStorage
from gridwork.graphs.structure import Graph
from gridwork.jit.launch import placement
from gridwork.jit.objects import is_plain_object
from gridwork.jit.specs import StaticSpec
from gridwork.ops import builtin
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.ops.dispatch import registry
from gridwork.runtime import arrays
from gridwork.runtime.device import Queue
from gridwork.runtime.storage import address_of
from gridwork.runtime.torch_storage import TorchStorage


class CannotRecord(BaseException):
    """The step must be done now, as eager code does it. As this is no `Exception`, no handler takes it."""


class Reduction(NamedTuple):
    combine: Any
    start: Any  # It changes nothing, and has the type to work in.
    divisor: Any = None


class Call(NamedTuple):
    function: Any
    arguments: trees.Tree
    results: trees.Tree = None
    ambient: Queue | None = None  # For an op: where work on host arrays goes.
    variant: Any = None  # For a launch: the code that it was found to need.
    stores: tuple[int, ...] = ()  # And the places of the inputs that this may write.


class Origin(NamedTuple):
    """Where a view lies in one of the arrays that a call reaches."""

    place: int
    offset: int  # In the view's elements.


class Recorder:
    """Records, and can run nothing. A subclass says what happens when values are needed."""

    def __init__(self, reached: dict[int, Any] | None = None, inputs: dict[str, Any] | None = None) -> None:
        """`reached` has the arrays that the call can reach, by their places. Of those, `inputs` are its arguments."""
        self._reached = {place: tensor for place, tensor in (reached or {}).items() if is_plain(tensor)}
        self._places = {id(tensor): place for place, tensor in self._reached.items()}
        self._by_owner: dict[int, list[int]] | None = None
        self._start()
        for name, tensor in (inputs or {}).items():
            if id(tensor) in self._places:
                self.graph.inputs.append(node := self._leaf(Kind.INPUT, tensor))
                node.attrs["name"] = name

    def _start(self) -> None:
        self.graph = Graph("")
        self.origins: list[int | None] = []  # The place of each of the graph's leaves, if it was reached.
        self.guards: list[Any] = []  # On what kernels read of the host program.
        self._known: dict[Any, Node] = {}  # Leaves and views.
        self._memories: list[weakref.ref[TracedStorage]] = []

    # What a subclass decides.

    def realise(self, tensor: Tensor) -> Tensor:
        """The tensor, or one like it, whose elements can be read."""
        raise CannotRecord

    def carries_gradient(self, tensor: Tensor) -> bool:
        return False

    def read(self) -> None:
        self.flush()

    def lend(self, tensor: Tensor) -> Tensor:
        """The same, for another library to keep."""
        return self.realise(tensor)

    def flush(self) -> None:
        """Run what is pending."""
        raise CannotRecord

    def _use(self, tensor: Tensor, origin: Origin | None, writes: bool) -> Node | None:
        """Note a use of real memory. It may give a node to use in its place."""
        tensor._storage.access(writes=False)
        return None

    def _depend_on(self, function: Any, statics: Sequence[Any] = (), variant: Any = None) -> None:
        """Note that a step will read all that this kernel code reads, when it runs."""

    def _call_foreign(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Carry out, or record, an implementation that is not gridwork's."""
        raise CannotRecord

    # Tensors and nodes.

    def add(self, kind: Kind, op: str, inputs: Any, result: Any, queue: Any, details: Any = None, **attrs: Any) -> Node:
        shape, dtype = result or (None, None)
        node = Node(op, tuple(inputs), shape, dtype, attrs, kind, queue, details)
        self.graph.nodes.append(node)
        return node

    def tensor(self, node: Node) -> Tensor:
        assert node.dtype is not None
        self._memories.append(weakref.ref(memory := TracedStorage(self, node)))
        return Tensor._make(memory, node.dtype, node._layout)

    def live_memories(self) -> list[TracedStorage]:
        """Those that some tensor still refers to."""
        return [memory for reference in self._memories if (memory := reference()) is not None]

    def origin_of(self, tensor: Tensor) -> Origin | None:
        if id(tensor) in self._places:
            return Origin(self._places[id(tensor)], 0)
        if self._by_owner is None:
            self._by_owner = {}
            for place, base in self._reached.items():
                self._by_owner.setdefault(_owner_id(base), []).append(place)
        memory, (start, end), size = tensor._storage, span_of(tensor), tensor.dtype.itemsize
        for place in self._by_owner.get(_owner_id(tensor), ()):
            base = self._reached[place]
            (first, last), distance = span_of(base), address_of(tensor) - address_of(base)
            is_alike = base._storage.writable == memory.writable and base._storage.checked >= memory.checked
            is_aligned = distance % size == base._offset * base.dtype.itemsize % size == 0
            if is_alike and is_aligned and first <= start <= end <= last:
                return Origin(place, distance // size)
        return None

    def _leaf(self, kind: Kind, tensor: Tensor) -> Node:
        """A graph holds no tensor, so that it can serve for others. Each is passed to it, as a leaf."""
        memory, leaves = tensor._storage.snapshot(), self.graph._leaves
        op, layout = "input" if kind is Kind.INPUT else "constant", tensor.layout
        node = Node(op, (), layout.shape, tensor.dtype, {}, kind, memory.queue, len(leaves), layout.strides, ANYWHERE)
        leaves.append(tensor if memory is tensor._storage else tensor._view(layout, memory))
        self.origins.append(self._places.get(id(tensor)))
        self.graph.nodes += [node] * (kind is Kind.CONSTANT)
        self._known[self._places.get(id(tensor)) or _elements_of(tensor)] = node
        return node

    def node(self, value: Any, writes: bool = False) -> Any:
        """A number stands for itself."""
        if not isinstance(value, Tensor):
            return value
        memory = value._storage
        if value._parts or (type(memory) is TracedStorage and memory.recorder is not self):
            raise CannotRecord
        if type(memory) is TracedStorage:
            base, offset = memory.node, value._offset
        else:
            origin = self.origin_of(value)
            if (instead := self._use(value, origin, writes)) is not None:
                return instead
            whole, offset = (value, 0) if origin is None else (self._reached[origin.place], origin.offset)
            base = self._known.get(origin.place if origin else _elements_of(value)) or self._leaf(Kind.CONSTANT, whole)
        layout = value.layout
        if layout is base._layout and not offset and value.dtype is base.dtype:
            return base
        key = base, value.dtype, layout.shape, layout.strides, offset
        if key == view_key(base):
            return base
        if key not in self._known:
            attrs = {"strides": layout.strides, "offset": offset}
            view = self.add(Kind.VIEW, "view", [base], (layout.shape, value.dtype), base._queue, base._layout, **attrs)
            self._known[key], view._strides = view, layout.strides
        return self._known[key]

    # The steps.

    def allocate(self, queue: Queue, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        return self.tensor(self.add(Kind.EMPTY, "empty", (), (tuple(shape), dtype), queue))

    def store(self, destination: Tensor, source: Any) -> None:
        self._store(destination, source)

    def _store(self, destination: Tensor, source: Any) -> None:
        origin, target = self.node(source), self.node(destination, writes=True)
        if type(origin) is not Node or view_key(origin) != view_key(target):
            sides = [side for side in (destination, source) if isinstance(side, Tensor)]
            is_moved = len({side._storage.queue.device for side in sides if not side._storage.on_host}) > 1
            self.add(
                Kind.STORE, "store", [target, origin], None, None if is_moved else host_arithmetic.queue_for(sides)
            )

    def fill(self, destination: Tensor, value: Any) -> None:
        if not destination._storage.writable:
            raise CannotRecord
        self._store(destination, numbers.compute(inference.converter(destination.dtype), value))

    def _delivered(self, node: Node, out: Any) -> Any:
        if out is None:
            return self.tensor(node)
        self._store(arrays.view_of(out), self.tensor(node))
        return out

    def apply(self, function: Any, given: tuple[Any, ...], out: Any) -> Any:
        if function is operator.pow and numbers.decide(inference.is_compiled_exponent, given[1]):
            function, given = host_arithmetic.with_exponent_compiled_in(function, (given[0], numbers.settled(given[1])))
        values = [x if type(x) is Tensor or inference.is_number(x) else transfers.from_host_data(x) for x in given]
        destination = None if out is None else arrays.view_of(out, "`out`")
        result, is_users = inference.elementwise(function, values, destination)
        if is_users:
            self._depend_on(function)
        queue = host_arithmetic.queue_for([x for x in (destination, *values) if isinstance(x, Tensor)])
        op, attrs = _name_of(function), dict[str, Any]()
        if op in ("map", "astype") or hasattr(function, "exponent"):
            attrs = (
                {"exponent": function.exponent} if op == "power" else {"function" if op == "map" else "dtype": function}
            )
        return self._delivered(
            self.add(Kind.ELEMENTWISE, op, map(self.node, values), result, queue, function, **attrs), out
        )

    def reduce(self, name: str, x: Tensor, axes: list[int], result: Any, out: Any, *details: Any) -> Any:
        attrs = {"axes": tuple(axis - x.ndim for axis in axes), "keepdims": len(result[0]) == x.ndim}
        queue = host_arithmetic.queue_for([x] if out is None else [arrays.view_of(out), x])
        return self._delivered(
            self.add(Kind.REDUCTION, name, [self.node(x)], result, queue, Reduction(*details), **attrs), out
        )

    def matmul(self, a: Tensor, b: Tensor, result: Any, out: Any, precision: Any) -> Tensor:
        attrs = {"precision": precision} if precision else {}
        queue = host_arithmetic.queue_for([a, b] if out is None else [out, a, b])
        if out is not None and not out._parts:
            operands.refuse_broadcast("matmul", out)
        return self._delivered(self.add(Kind.MATMUL, "matmul", map(self.node, (a, b)), result, queue, **attrs), out)

    def launch(self, kernel: Any, sizes: Any, args: Any, kwargs: Any) -> None:
        entries = kernel._signature.bind(args, kwargs)[0]
        statics = [value for _, value, annotation in entries if isinstance(annotation, Static)]
        given = set(map(id, (*args, *kwargs.values())))
        for default in (value for _, value, _ in entries if id(value) not in given):
            is_mutable = trees.is_container(default) and not isinstance(default, tuple)
            if is_mutable or any(isinstance(leaf, Tensor) for leaf in flatten(default)[1]):
                raise CannotRecord  # It would use memory or values that are not among its inputs.
        tree, leaves = flatten((sizes, args, kwargs), set(map(id, statics)))
        if any(_has_plain_object(part, statics) for part in tree.children[1:]):  # type: ignore[union-attr]
            raise CannotRecord  # Only the kernel knows which of its attributes are inputs.
        found = inference.launch(kernel, tree, leaves)
        if found.variant is not None:  # The grid is not empty.
            self._depend_on(getattr(kernel, "_function", None), found.statics, found.variant)
            inputs = [self.node(leaf, writes=place in found.stores) for place, leaf in enumerate(leaves)]
            details = Call(kernel, tree, variant=found.variant, stores=found.stores)
            self.add(Kind.LAUNCH, "launch", inputs, None, found.queue, details, kernel=kernel)

    def implementation(self, op: Any, chosen: Any) -> Any:
        """What takes the place of the implementation that the registry has chosen."""
        for other in list(registry.implementations.get(op.name, {}).values()):
            if other.when is not None and not other.is_built_in:
                self._depend_on_choice(other.when)
        if not registry.is_built_in(op, chosen):
            return functools.partial(self._call_foreign, op, chosen)
        if chosen is op.reference and is_seen_through(op):
            return chosen
        return functools.partial(self.call, op, chosen)

    def _depend_on_choice(self, when: Any) -> None:
        """Note that this function was, or could have been, asked which implementation to use."""

    def call(self, op: Any, chosen: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a built-in op as one step."""
        bound = op.signature.bind(*args, **kwargs)
        if (out := bound.arguments.get("out")) is not None:
            bound.arguments["out"] = None
        tree, leaves = flatten((bound.args, bound.kwargs), has_numbers=False)
        own = chosen if registry.is_built_in(op, chosen) else op.reference
        results, found = inference.built_in(own, tree, leaves)
        if out is not None:
            view = operands.checked_out(op.name.removeprefix("gridwork."), out, found[0].shape, found[0].dtype)
            if op.name == "gridwork.matmul" and view.dtype is not found[0].dtype:  # Its sums are rounded only once.
                bound.arguments["dtype"] = view.dtype
                self._store(view, self.call(op, chosen, *bound.args, **bound.kwargs))
                return out
        nodes = self.add_call(op, Call(chosen, tree, results), leaves, found)
        return trees.rebuild(results, map(self.tensor, nodes)) if out is None else self._delivered(nodes[0], out)

    def add_call(self, op: Any, details: Call, leaves: list[Any], found: Sequence[Any] | None) -> list[Node]:
        """Gives a node for each result. With None for those, the step is opaque."""
        details = details._replace(ambient=placement.ambient_queue())
        call = self.add(Kind.CALL, op.name, [self.node(x, writes=found is None) for x in leaves], None, None, details)
        is_foreign = call.attrs["_is_foreign"] = not registry.is_built_in(op, details.function)
        call.attrs["_results"] = None if found is None else tuple((result.shape, result.dtype) for result in found)
        if found is None:
            return [call]
        nodes = [call]
        if details.results is not None:
            nodes = [self.add(Kind.ITEM, "item", [call], None, None, index=at) for at in range(len(found))]
        queue = host_arithmetic.queue_for([leaf for leaf in leaves if isinstance(leaf, Tensor)])
        for node, result in zip(nodes, found, strict=True):
            (node.shape, node.dtype, node._strides), node._queue = result, queue
            node._region = ANYWHERE if is_foreign else None
        return nodes


def flatten(value: Any, whole: Any = (), has_numbers: bool = True) -> tuple[trees.Tree, list[Any]]:
    """Take a step's arguments apart into tensors and numbers. `whole` has the ids of those to keep as they are."""

    def as_leaf(item: Any) -> Any:
        if id(item) in whole or isinstance(item, str | bytes | bool | None):
            return StaticSpec(numbers.settled(item))
        if inference.is_number(item):
            return item if has_numbers else StaticSpec(numbers.settled(item))
        try:
            tensor = None if trees.is_container(item) or isinstance(item, np.generic) else arrays.as_tensor(item)
        except LaunchError:
            raise CannotRecord from None
        if tensor is not None and tensor._parts:
            raise CannotRecord
        return tensor

    leaves: list[Any] = []
    return trees.flatten(value, as_leaf, leaves), leaves


def _has_plain_object(tree: trees.Tree, statics: list[Any]) -> bool:
    if isinstance(tree, StaticSpec):
        return is_plain_object(tree.value) and not any(tree.value is value for value in statics)
    return tree is not None and any(_has_plain_object(child, statics) for child in tree.children)


def is_plain(tensor: Any) -> bool:
    """Whether it is a tensor over real memory, with one stride for each axis."""
    return type(tensor) is Tensor and type(tensor._storage) is not TracedStorage


def is_seen_through(op: Any) -> bool:
    short = op.name.removeprefix("gridwork.")
    return short != op.name and short in builtin.FUSED


def _owner_id(tensor: Tensor) -> int:
    """The same for views of one array. Those of PyTorch's then share a version counter, too."""
    memory = tensor._storage
    memory = memory.owner if type(memory.owner) is TorchStorage else memory  # As in a snapshot.
    if type(memory) is TorchStorage and memory.owner._base is not None:
        return id(memory.owner._base)
    return id(memory.owner)


def _elements_of(tensor: Tensor) -> Any:
    layout, memory = tensor.layout, tensor._storage
    return address_of(tensor), tensor.dtype, layout.shape, layout.strides, id(memory.owner), memory.checked


def _name_of(function: Any) -> str:
    if isinstance(function, DType):
        return "astype"
    name = getattr(function, "__name__", "")
    if getattr(operator, name, None) is function:
        return builtin.OPERATORS.get(name, name)
    is_power = name == "power" and not host_arithmetic.is_users(function)
    return name if is_power or vars(np).get(name) is function else "map"


def identity_of(node: Node) -> Any:
    """Equal for two nodes that do the same to their inputs."""
    settings = StaticSpec(tuple(item for item in node.attrs.items() if not item[0].startswith("_")))
    return node._kind, node.op, settings, node._details.arguments if node._kind is Kind.CALL else None
