"""Comprehensions and generator expressions."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gridwork.frontend.evaluate import iteration
from gridwork.frontend.flow import control
from gridwork.frontend.liveness import assigned_in
from gridwork.frontend.state import Variables
from gridwork.frontend.values import Scalar

if TYPE_CHECKING:
    from gridwork.frontend.evaluate.expressions import Expressions

_LONGEST_UNROLLED = 64  # Up to here, a generator over a known range is unrolled as a list comprehension is.


class Comprehension(iteration.Lazy):
    """Its items are computed where they are used, so `any` stops early and `sum` can loop."""

    def __init__(self, outer: Expressions, node: Any, element: Callable[[Expressions], Any]) -> None:
        self.outer = outer
        self.node = node
        self.element = element
        first = outer.evaluate(node.generators[0].iter)
        outer.at(node.generators[0].iter)
        self.first_iterable = iteration.started(first)
        self.runs_statements = iteration.runs_statements(self.first_iterable)
        outer.at(node)

    def each(self, body: Callable[[Any], Any], hints: control.LoopHints) -> None:
        from gridwork.frontend.evaluate.expressions import Expressions

        clauses: list[ast.comprehension] = self.node.generators
        if any(clause.is_async for clause in clauses):
            raise self.outer.error(self.node, "`async` is not part of the kernel language. Use a plain `for`.")
        names = assigned_in(clause.target for clause in clauses)
        frame = dataclasses.replace(
            self.outer.frame, local_names=names, parent=self.outer.frame, variables=Variables(), fixed_types={}
        )
        inner = Expressions(frame)
        # Each turn binds its names afresh, so no loop need carry them, unless two clauses bind the same.
        rebound = frozenset(name for name in names if sum(name in assigned_in([x.target]) for x in clauses) > 1)
        live = control.Live(frame.variables, rebound, outer=hints.live)
        hints = hints._replace(live=live, assigned=(), fields=hints.cells())

        def run_clause(depth: int) -> None:
            if depth == len(clauses):
                body(self.element(inner))
                return
            clause = clauses[depth]
            iterable = inner.evaluate(clause.iter) if depth else self.first_iterable

            def visit(item: Any) -> None:
                inner.assign(clause.target, item)
                filter_by(depth, clause.ifs)

            inner.at(clause.iter)
            is_short = isinstance(iterable, range) and not iterable[_LONGEST_UNROLLED // inner.session.unrolled :]
            iteration.for_each(iterable, visit, hints._replace(unrolled=True) if is_short else hints)

        def filter_by(depth: int, tests: list[ast.expr]) -> None:
            if not tests:
                return run_clause(depth + 1)
            passes = inner.test(tests[0])
            if hints.unrolled and isinstance(passes, Scalar):
                raise inner.error(
                    tests[0],
                    "This decides a length, so it must be known while compiling. Use a loop with an `if`, or give a "
                    "generator expression to `sum`, `min`, `max`, `any` or `all`.",
                )
            return control.branch(passes, lambda: filter_by(depth, tests[1:]), lambda: None, hints.live)

        run_clause(0)
