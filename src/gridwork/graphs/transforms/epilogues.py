"""Moves elementwise work on a product into the `matmul` that makes it."""

from __future__ import annotations

from gridwork.graphs import programs
from gridwork.graphs.nodes import Kind, Node, must_stay_before
from gridwork.graphs.structure import Graph


def fuse_epilogues(graph: Graph) -> Graph:
    for product in [node for node in graph.nodes if node._kind is Kind.MATMUL and node._details is None]:
        users, (a, b) = graph.users(product), product.inputs
        if len(users) != 1 or any(product is item for item in graph.outputs) or a.dtype.kind == "b":
            continue
        (user,), start = users, graph.nodes.index(product)
        between = graph.nodes[start + 1 : graph.nodes.index(user)]
        is_matrix = b.shape[-2:] == b.shape and len(b.shape) == 2 <= len(a.shape) and 0 not in (*a.shape, *b.shape)
        is_same = user.shape == product.shape and user._queue is product._queue
        if is_matrix and is_same and not any(must_stay_before(product, other) for other in between):
            if found := programs.as_epilogue(user, product):
                epilogue, rest = found
                attrs = {**product.attrs, "ops": user.attrs.get("ops", (user.op,))}
                fused = Node("matmul", (a, b, *rest), user.shape, user.dtype, attrs, Kind.MATMUL, user._queue, epilogue)
                graph.nodes.insert(graph.nodes.index(user), fused)
                graph.replace(user, fused)
    return graph
