"""One function's text and nothing else of its file, for a process that has only its bytecode."""

from __future__ import annotations

import ast
import io
import tokenize
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from gridwork.frontend import source
from gridwork.frontend.source import FunctionNode, Source


class Excerpt(NamedTuple):
    """What is left out is blank, so that lines and columns are those of the file."""

    file: str
    line: int
    text: str
    owner: str  # The class that it is written in, which decides what `__name` means.
    declared: list[str]  # Of the names in its annotations: those that the file imports, or has as classes;
    around: list[str]  # and those that are variables of the functions that it is written in.


def excerpt_of(file: Source, node: FunctionNode) -> Excerpt:
    """A function's text, with no decorators, defaults or comments. The function has what came of the first two."""
    lines = [bytearray(line.rstrip("\r\n").encode()) for line in file.lines[node.lineno - 1 : node.end_lineno]]
    del lines[-1][node.end_col_offset :]
    if isinstance(node, ast.Lambda):
        lines[0][: node.col_offset] = b" " * node.col_offset
    for default in filter(None, [*node.args.defaults, *node.args.kw_defaults]):
        first, last = default.lineno - node.lineno, (default.end_lineno or 0) - node.lineno
        for row, line in enumerate(lines[first : last + 1], first):
            start, end = default.col_offset * (row == first), default.end_col_offset if row == last else len(line)
            line[start:end] = b" " * len(line[start:end])
        lines[first][default.col_offset] = ord("_")
    text = _without_comments([line.decode() for line in lines])
    names = names_in_annotations(node)
    declared, around = sorted(names & file.declared), sorted(names & file.variables_around(node))
    return Excerpt(file.file, node.lineno, text, file.class_around(node), declared, around)


def _without_comments(lines: list[str]) -> str:
    bracketed = io.StringIO("\n".join(["(", *lines, ")"]))  # Indentation means nothing in brackets.
    for token in tokenize.generate_tokens(bracketed.readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 2] = lines[row - 2][:column].rstrip()
    return "".join(f"{line}\n" for line in lines)


def adopt(function: types.FunctionType, excerpt: Excerpt) -> None:
    """Give an unpickled function, and those that it defines, the text that they were made from."""
    is_lambda = excerpt.text.lstrip().startswith("lambda")
    opening = "(\n" if is_lambda else "if 1:\n" if excerpt.text.lstrip("\f")[0].isspace() else "\n"
    tree = source.parse(opening + excerpt.text + ")" * is_lambda, excerpt.owner)
    ast.increment_lineno(tree, excerpt.line - 2)
    lines = ("\n",) * (excerpt.line - 1) + tuple(io.StringIO(excerpt.text, newline="\n"))
    file = Source(excerpt.file, lines, False, tree, excerpt.owner, frozenset(excerpt.around))
    file.declared.update(excerpt.declared)
    code = function.__code__ = _in_file(function.__code__, excerpt.file)
    if not is_lambda:  # Its code starts at its first decorator.
        file.functions[code.co_name, code.co_firstlineno] = file.functions[code.co_name, excerpt.line]
    source.vouch_for(code, file)


def _in_file(code: types.CodeType, file: str) -> types.CodeType:
    constants = tuple(_in_file(item, file) if isinstance(item, types.CodeType) else item for item in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def names_in_annotations(function: FunctionNode) -> set[str]:
    """The names that a function's annotations start from. Bytecode does not have these."""
    return {path[0] for path in dotted_names_in_annotations(function)}


def dotted_names_in_annotations(function: FunctionNode) -> Iterator[list[str]]:
    for node in ast.walk(function):
        if written := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield from _dotted_names(written)


def _dotted_names(node: Any) -> Iterator[list[str]]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        with suppress(SyntaxError, ValueError):
            yield from _dotted_names(ast.parse(node.value.strip(), mode="eval"))
    elif isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node).replace(".", "_").isidentifier():
        yield ast.unparse(node).split(".")
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)
