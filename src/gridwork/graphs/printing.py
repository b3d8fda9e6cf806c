"""A graph as text, and for Graphviz."""

from __future__ import annotations

from typing import Any

from gridwork.graphs.nodes import Kind, Node
from gridwork.graphs.numbers import label_of


def names_of(graph: Any) -> dict[Node, str]:
    steps = (node for node in graph.nodes if isinstance(node, Node))
    return {**{node: f"%{number}" for number, node in enumerate(steps)}, **{x: x.attrs["name"] for x in graph.inputs}}


def _type_of(node: Node) -> str:
    return "" if node.dtype is None else f"{node.dtype}[{', '.join(map(str, node.shape))}]"


def _name(item: Any, names: dict[Node, str]) -> str:
    return names.get(item, "?") if type(item) is Node else label_of(item)


def _title(node: Node) -> str:
    return f"{node.op}[{', '.join(node.attrs['ops'])}]" if "ops" in node.attrs else node.op


def _settings(node: Node) -> list[str]:
    shown = {key: value for key, value in node.attrs.items() if key != "ops" and not key.startswith("_")}
    return [f"{key}={getattr(value, '__name__', None) or repr(value)}" for key, value in shown.items()]


def as_text(graph: Any) -> str:
    names = names_of(graph)
    lines = [f"graph {graph.name}({', '.join(f'{names[node]}: {_type_of(node)}' for node in graph.inputs)})"]
    used = {item for node in graph.nodes for item in node._arrays}
    for node in graph.nodes:
        target = f"{names[node]}: {_type_of(node)} = " if node.dtype else f"{names[node]} = " * (node in used)
        lines.append(
            f"  {target}{_title(node)}({', '.join([*(_name(x, names) for x in node.inputs), *_settings(node)])})"
        )
    return "\n".join([*lines, f"  return {', '.join(_name(item, names) for item in graph.outputs)}".rstrip()])


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def as_dot(graph: Any) -> str:
    names, numbers = names_of(graph), {node: place for place, node in enumerate([*graph.inputs, *graph.nodes])}
    lines = [f"digraph {_quoted(graph.name)} {{"]
    for node, number in numbers.items():
        is_input = node._kind is Kind.INPUT
        parts = [names[node]] if is_input else [_title(node), *_settings(node)]
        parts += [label_of(item) for item in node.inputs if type(item) is not Node]
        label = _quoted("\n".join(filter(None, [*parts, _type_of(node)])))
        lines.append(f"  n{number} [label={label}, shape={'ellipse' if is_input else 'box'}];")
        lines += [f"  n{numbers[item]} -> n{number};" for item in dict.fromkeys(node._arrays) if item in numbers]
    lines.append('  result [label="return", shape=ellipse];')
    lines += [f"  n{numbers[item]} -> result;" for item in graph.outputs if type(item) is Node]
    return "\n".join([*lines, "}"])
