"""Which of a function's variables may still be read at each place where paths meet."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

Names = frozenset[str]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NOTHING: Names = frozenset()


class Liveness:
    def __init__(self, function: Any) -> None:
        body = _statements(function)
        own = list(own_nodes(body))
        self.local_names = _local_names(function, own)
        yields = [node for node in own if isinstance(node, (ast.Yield, ast.YieldFrom))]
        self.first_yield = min(yields, key=lambda node: node.lineno, default=None)
        self.returns_early = any(isinstance(node, ast.Return) and node is not body[-1] for node in own)
        self.captured = _NOTHING.union(*map(_read_later, own))
        self.after: dict[ast.AST, Names] = {}
        self.at_head: dict[ast.AST, Names] = {}
        self._loops: list[tuple[Names, Names]] = []  # What is live after a `continue`, and after a `break`.
        self._before_all(body, _NOTHING, record=True)

    def _before_all(self, statements: list[ast.stmt], live: Names, record: bool) -> Names:
        for statement in reversed(statements):
            live = self._before(statement, live, record)
        return live

    def _before(self, node: Any, live: Names, record: bool) -> Names:
        if record and isinstance(node, ast.If | ast.For | ast.While | ast.Match):
            self.after[node] = live
        match node:
            case ast.If():
                arms = self._before_all(node.body, live, record) | self._before_all(node.orelse, live, record)
                return arms | _reads(node.test)
            case ast.Match():
                arms = _NOTHING.union(*(self._before_all(case.body, live, record) for case in node.cases))
                tests = (_reads(part) for case in node.cases for part in (case.pattern, case.guard) if part)
                return live.union(arms, _reads(node.subject), *tests)
            case ast.For() | ast.While():
                return self._before_loop(node, live, record)
            case ast.Continue() | ast.Break():
                return self._loops[-1][isinstance(node, ast.Break)]
            case ast.Return():
                return _reads(node)
            case ast.Assign():
                return live.difference(*map(_bound_by, node.targets)) | _reads(node)
            case ast.AnnAssign() if node.value:
                return live - _bound_by(node.target) | _reads(node)
            case ast.FunctionDef():
                return live - {node.name} | _reads(node)
        return live | _reads(node)

    def _before_loop(self, node: Any, live: Names, record: bool) -> Names:
        is_for = isinstance(node, ast.For)
        self._loops.append((_NOTHING, _NOTHING))
        exposed = self._before_all(node.body, _NOTHING, record=False)
        self._loops.pop()
        exposed = exposed - _bound_by(node.target) | _reads(node.target) if is_for else exposed | _reads(node.test)
        head = exposed | live | self._before_all(node.orelse, live, record)
        if record:
            self.at_head[node] = head
            self._loops.append((head, live))
            self._before_all(node.body, head, record)
            self._loops.pop()
        return head | _reads(node.iter) if is_for else head


def _statements(function: Any) -> list[ast.stmt]:
    return function.body if isinstance(function.body, list) else [ast.Expr(function.body)]


def _local_names(function: Any, own: list[ast.AST]) -> Names:
    parameters = {node.arg for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)}
    outer = {name for node in own if isinstance(node, (ast.Global, ast.Nonlocal)) for name in node.names}
    return (_bound_among(own) | parameters) - outer


def assigned_in(nodes: Iterable[ast.AST]) -> Names:
    """The names that these statements bind in their own scope."""
    return _NOTHING.union(*map(_assigned_by, nodes))


def _assigned_by(root: Any) -> Names:
    if not hasattr(root, "names_assigned"):
        root.names_assigned = _bound_among(own_nodes([root]))  # Each evaluation of a loop asks again.
    return root.names_assigned


def yields_in(root: Any) -> bool:
    if not hasattr(root, "has_yield"):
        root.has_yield = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes([root]))
    return root.has_yield


def _bound_among(nodes: Iterable[ast.AST]) -> Names:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.MatchAs, ast.MatchStar)) and node.name:
            names.add(node.name)
    return frozenset(names)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    stack = list(nodes)
    while stack:
        node = stack.pop()
        yield node
        if isinstance(node, ast.comprehension):
            stack += [node.iter, *node.ifs]
        elif not isinstance(node, _SCOPES):
            stack += _children(node)


def _children(node: Any) -> list[ast.AST]:
    """`ast.iter_child_nodes`, less contexts and operators. It is the inner loop of all of this."""
    children: list[Any] = []
    for name in () if type(node) in (ast.Name, ast.Constant) else node._fields:
        if type(value := getattr(node, name, None)) is list:
            children += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST) and name not in ("ctx", "op"):
            children.append(value)
    return children


def _read_later(node: ast.AST) -> Names:
    """What an inner function or a generator may read of the scope that it is written in, at any later time."""
    if not isinstance(node, (*_SCOPES, ast.GeneratorExp)):
        return _NOTHING
    if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
        return _reads(node)
    return _free_in(node).union(*map(_read_later, own_nodes(_heading(node))))  # A default may be a lambda itself.


def _heading(function: Any) -> list[ast.AST]:
    """What is evaluated where a function is defined."""
    returns = getattr(function, "returns", None)
    return [function.args, *getattr(function, "decorator_list", ()), *([returns] if returns else ())]


def _free_in(function: Any) -> Names:
    body = _statements(function)
    return _NOTHING.union(*map(_reads, body)) - _local_names(function, list(own_nodes(body)))


def _reads(root: Any) -> Names:
    """The names that `root` may read in its own scope."""
    if not hasattr(root, "names_read"):
        names: set[str] = set()
        stack = [root]
        while stack:
            node = stack.pop()
            if isinstance(node, ast.Name):
                if not isinstance(node.ctx, ast.Store):
                    names.add(node.id)
            elif isinstance(node, (ast.FunctionDef, ast.Lambda)):
                names |= _free_in(node)
                stack += _heading(node)
            elif isinstance(node, _COMPREHENSIONS):
                inside = _NOTHING.union(*map(_reads, ast.iter_child_nodes(node)))
                names |= inside.difference(*(_bound_by(clause.target) for clause in node.generators))
                stack.append(node.generators[0].iter)
            else:
                if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                    names.add(node.target.id)
                elif isinstance(node, ast.Nonlocal):
                    names.update(node.names)
                stack += _children(node)
        root.names_read = frozenset(names)  # Nested loops ask again.
    return root.names_read


def _bound_by(target: ast.expr) -> Names:
    if isinstance(target, ast.Name):
        return frozenset([target.id])
    if isinstance(target, ast.Tuple | ast.List):
        return _NOTHING.union(*map(_bound_by, target.elts))
    return _bound_by(target.value) if isinstance(target, ast.Starred) else _NOTHING
