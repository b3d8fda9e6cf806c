"""Carries out a graph's nodes in order. A result is dropped after its last use, or becomes that step's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gridwork.core.errors import LaunchError
from gridwork.core.layout.layout import Layout
from gridwork.core.tensor.tensor import Tensor
from gridwork.graphs import numbers, trees
from gridwork.graphs.nodes import Kind, Node
from gridwork.graphs.programs import Fusion
from gridwork.graphs.structure import Graph
from gridwork.host.context import context_of
from gridwork.jit.arguments import Variable, current_value
from gridwork.jit.specs import StaticSpec
from gridwork.ops.builtin import operands
from gridwork.ops.builtin.copy import transfers
from gridwork.ops.builtin.elementwise import arithmetic as host_arithmetic
from gridwork.ops.builtin.elementwise import launch as elementwise
from gridwork.ops.builtin.matmul import ops as products
from gridwork.ops.builtin.rows import programs, reductions
from gridwork.runtime import arrays, recording
from gridwork.runtime.device import Queue

_OWNS_ITS_RESULT = (Kind.ELEMENTWISE, Kind.REDUCTION, Kind.MATMUL, Kind.FUSED)


@functools.lru_cache(maxsize=512)
def _composed(compose: Callable[..., Any], parts: StaticSpec) -> Any:
    return compose(*parts.value)


def _itself(item: Any) -> Any:
    return item


class Schedule:
    def __init__(self, graph: Graph, layouts: Sequence[Layout | None]) -> None:
        """Each output is given in its layout, if it has one."""
        self.graph, self._layouts = graph, layouts
        last_uses = {item: node for node in graph.nodes for item in (node, *node._arrays)}
        for item in graph.outputs:
            last_uses.pop(item, None) if type(item) is Node else None
        self._dying: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
        for item, node in last_uses.items():
            self._dying[node].append(item)
        # Memory that no view, launch or other op can still be holding.
        lent = {x for node in graph.nodes if node._kind in (Kind.VIEW, Kind.CALL) for x in node._arrays}
        self._spare = {node for node in last_uses if node._kind in _OWNS_ITS_RESULT and node not in lent}
        self._has_users_code = any("map" in (node.op, *node.attrs.get("ops", ())) for node in graph.nodes)
        self._specs = {node: StaticSpec((node._details.program,)) for node in graph.nodes if node._kind is Kind.FUSED}

    def run(self, leaves: Sequence[Tensor], given: Any, moved: Callable[[Any], Any] = _itself) -> list[Any]:
        """`given` has the value of each `Number`. `moved` gives what to use for each queue, or for none."""
        if self._has_users_code and (planner := recording.planner()):
            planner.has_users_code = True
        values: dict[Node, Any] = {node: leaves[node._details] for node in self.graph.inputs}

        def value_of(item: Any) -> Any:
            return values[item] if type(item) is Node else numbers.value_of(item, given)

        for node in self.graph.nodes:
            is_leaf = node._kind is Kind.CONSTANT
            values[node] = (
                leaves[node._details] if is_leaf else self._step(node, list(map(value_of, node.inputs)), moved)
            )
            for item in self._dying[node]:
                del values[item]
        pairs = zip(map(value_of, self.graph.outputs), self._layouts, strict=True)
        return [value if layout is None else _in_layout(value, layout) for value, layout in pairs]

    def _step(self, node: Node, inputs: list[Any], moved: Callable[[Any], Any]) -> Any:
        queue: Any = node._queue and moved(node._queue)
        dtype: Any = node.dtype
        details = node._details
        match node._kind:
            case Kind.EMPTY:
                return transfers.allocate(queue, dtype, node.shape)
            case Kind.VIEW:
                return _view(node, inputs[0])
            case Kind.ITEM:
                return inputs[0][node.attrs["index"]]
            case Kind.ELEMENTWISE:
                out = self._memory_for(node, inputs, queue, [(node.shape, dtype)])[0]
                return host_arithmetic.apply(details, tuple(inputs), out)
            case Kind.REDUCTION:
                out = transfers.allocate(queue, dtype, node.shape)
                return reductions.reduce_into(node.op, inputs[0], node.attrs["axes"], out, *details[:3])
            case Kind.MATMUL:
                return _matmul(node, queue, inputs)
            case Kind.FUSED:
                return self._fused(node, queue, inputs)
            case Kind.STORE:
                return _store(queue, *inputs)
            case Kind.LAUNCH:
                sizes, args, kwargs = trees.rebuild(details.arguments, iter(inputs))
                return details.function._launch((*map(_fixed, sizes[:2]), context_of(queue)), *args, **kwargs)
        with context_of(details.ambient):
            return _call(node, inputs)

    def _memory_for(self, node: Node, inputs: list[Any], queue: Queue, wanted: Any) -> list[Tensor]:
        """A result may take the memory of an operand that it is the last to read, element for element."""
        spare = {x: inputs[at] for at, x in enumerate(node.inputs) if type(x) is Node and x in self._spare}
        spare = {
            item: value for item, value in spare.items() if item in self._dying[node] and item._queue is node._queue
        }
        if node._kind is Kind.FUSED and (node._details.space.axes or node._details.stores):
            spare = {}
        outs = []
        for shape, dtype in wanted:
            taken = next((item for item in spare if (item.shape, item.dtype) == (shape, dtype)), None)
            outs.append(transfers.allocate(queue, dtype, shape) if taken is None else spare.pop(taken))
        return outs

    def _fused(self, node: Node, queue: Queue, inputs: list[Any]) -> Any:
        fusion: Fusion = node._details
        made = self._memory_for(node, inputs, queue, fusion.made)
        outs = [*made, *(inputs[place] for place in fusion.stores)]
        if fusion.space.axes:
            fusion.run_on_rows(queue, outs, _operands(fusion, inputs))
        else:
            self._on_elements(node, queue, outs, inputs)
        return made[0] if len(made) == 1 else made

    def _on_elements(self, node: Node, queue: Queue, outs: list[Tensor], inputs: list[Any]) -> None:
        fusion: Fusion = node._details
        spread = [
            x._broadcast(fusion.space.shape, "") if isinstance(x, Tensor) else x for x in _operands(fusion, inputs)
        ]
        elementwise.launch(queue, _composed(programs.on_elements, self._specs[node]), tuple(outs), spread)


def _operands(fusion: Fusion, inputs: list[Any]) -> list[Any]:
    return [host_arithmetic.typed_if_it_fits(inputs[how.place], how.met) for how in fusion.operands]


def _in_layout(tensor: Tensor, layout: Any) -> Tensor:
    """Views were worked out for the strides that were traced, which a transform or an op may not have kept."""
    if all(a == b or extent <= 1 for extent, a, b in zip(layout.shape, layout.strides, tensor.strides, strict=True)):
        return tensor
    return copy_in_layout(tensor, layout)


def copy_in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    lowest = layout._lowest_offset()
    memory = transfers.allocate(host_arithmetic.queue_for([tensor]), tensor.dtype, (layout.cosize - lowest,))
    transfers.copy(copy := memory._view(layout, offset=-lowest), tensor)
    return copy


def _view(node: Node, base: Tensor) -> Tensor:
    base, dtype = _in_layout(base, node._details), node.dtype
    assert dtype is not None
    start, remainder = divmod(base._offset * base.dtype.itemsize, dtype.itemsize)
    if remainder:
        raise LaunchError(f"This memory is not aligned for {dtype}.")
    return Tensor._make(base._storage, dtype, node._layout, start + node.attrs["offset"])


def _store(queue: Queue | None, target: Tensor, source: Any) -> None:
    if isinstance(source, Tensor):
        transfers.copy(target, source)
    elif queue is None or target._storage.on_host or target.dtype.kind == "V":
        transfers.fill(target, source)
    else:  # As an argument, since a CUDA graph could not copy it from the host's memory.
        elementwise.launch(queue, target.dtype, target, [source])


def _fixed(size: Any) -> Any:
    """A launch's size, which no plan can take afresh."""
    if type(size) is Variable:
        recording.refuse_plan()
    return type(size)(map(_fixed, size)) if type(size) in (tuple, list) else current_value(size)


def _matmul(node: Node, queue: Queue, inputs: list[Any]) -> Tensor:
    (a, b, *rest), epilogue, precision = inputs, node._details, node.attrs.get("precision")
    out = transfers.allocate(queue, node.dtype, node.shape)  # type: ignore[arg-type]
    if epilogue is None:
        return products.matmul.reference(a, b, out, dtype=node.dtype, precision=precision)
    leading, fusion = range(out.ndim - 1), epilogue.fusion

    def as_matrix(tensor: Tensor) -> Tensor:
        return operands.merged(queue, tensor, leading, [tensor.ndim - 1])

    def as_operand(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        is_a_row = all(extent == 1 for extent in item.shape[:-1])
        matrix = as_matrix(item._broadcast(out.shape, ""))
        return matrix[0] if is_a_row else matrix

    product = next(at for at, how in enumerate(fusion.operands) if how.place == epilogue.product)
    given = _operands(fusion, [*rest[: epilogue.product], None, *rest[epilogue.product :]])
    function = _composed(programs.as_epilogue, StaticSpec((fusion.program, product, epilogue.dtype)))
    others = [as_operand(item) for at, item in enumerate(given) if at != product]
    products.launch(queue, as_matrix(out)[None], as_matrix(a)[None], b[None], precision, (function, *others))
    return out


def _call(node: Node, inputs: list[Any]) -> Any:
    (args, kwargs), found = trees.rebuild(node._details.arguments, iter(inputs)), list[Any]()
    result, shapes = node._details.function(*args, **kwargs), node.attrs["_results"]
    if shapes is None:
        return result
    trees.flatten(result, arrays.as_tensor, found)
    if (given := tuple((tensor.shape, tensor.dtype) for tensor in found)) != shapes:
        raise LaunchError(
            f"A transform put {node.op} where it must give {_described(shapes)}, but it gave {_described(given)}."
        )
    return found[0] if node.dtype else found


def _described(results: Any) -> str:
    return " and ".join(f"{dtype}{list(shape)}" for shape, dtype in results) or "no array"
