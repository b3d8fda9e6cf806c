"""Counts the lines of code behind a host function."""

import ast
from pathlib import Path


def count(path: Path, name: str) -> int:
    """Its lines and those of the functions that it uses, from its file or one beside it.

    A statement is one line however it is wrapped. Comments, docstrings and decorators are left out.
    """
    found, waiting = {}, [(path, name)]
    while waiting:
        path, name = key = waiting.pop()
        for node in [] if key in found else ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                node.decorator_list = []
                found[key] = sum(map(is_code, ast.walk(node)))
                names = [item for item in ast.walk(node) if isinstance(item, ast.Name)]
                own = {item.id for item in names if isinstance(item.ctx, ast.Store)}
                own |= {item.arg for item in ast.walk(node) if isinstance(item, ast.arg)}
                waiting += [(path, used) for used in {item.id for item in names} - own]
            elif isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
                if (neighbour := path.with_name(f"{node.module}.py")).exists():
                    waiting.append((neighbour, name))
    return sum(found.values())


def is_code(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt) and not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
