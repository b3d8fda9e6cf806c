"""Evaluates statements."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from gridwork.frontend import type_hints
from gridwork.frontend.evaluate import attributes, iteration, messages
from gridwork.frontend.evaluate.expressions import OPERATORS, Expressions
from gridwork.frontend.evaluate.generators import Consumer, Generator
from gridwork.frontend.flow import control
from gridwork.frontend.flow.control import Label, Live, LoopHints
from gridwork.frontend.liveness import Liveness, assigned_in, yields_in
from gridwork.frontend.session import Frame
from gridwork.frontend.state import Cell
from gridwork.frontend.values import UNBOUND


class Statements(Expressions):
    def __init__(
        self, frame: Frame, liveness: Liveness, return_label: Label | None, returns: Any, consumer: Consumer | None
    ) -> None:
        super().__init__(frame)
        self.liveness = liveness
        self.return_label = return_label  # For an early `return`. In the kernel itself, that ends the thread.
        self.returns = returns
        self.consumer = consumer  # If this is a generator.
        self.loop_labels: list[tuple[Label, Label]] = []  # For `continue`, and for `break`.

    def run_body(self, function: Any, is_kernel: bool) -> Any:
        if isinstance(function, ast.Lambda):
            return self.evaluate(function.body)
        *statements, last = function.body
        if is_kernel or not isinstance(last, ast.Return):
            return self.run(function.body)
        self.run(statements)
        return self._returned(last)

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.evaluate(statement)

    def live(self, names: frozenset[str]) -> Live:
        return Live(
            self.frame.variables, names, self.liveness.captured, self.consumer.hints.live if self.consumer else None
        )

    def on_Expr(self, node: ast.Expr) -> None:
        if isinstance(node.value, ast.YieldFrom):
            self.on_YieldFrom(node.value, wants_result=False)
        else:
            self.evaluate(node.value)

    def on_Pass(self, node: ast.stmt) -> None:
        pass

    on_Global = on_Nonlocal = on_Pass  # Liveness has already taken these names out of the frame.

    def on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        dtype = type_hints.annotated_dtype(self.annotation(node.annotation))
        if dtype and isinstance(node.target, ast.Name):
            self.frame.fixed_types[node.target.id] = dtype
        if node.value:
            self.assign(node.target, attributes.as_annotated(self.evaluate(node.value), dtype))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        function, target = getattr(operator, f"__i{OPERATORS[type(node.op)]}__"), node.target
        if isinstance(target, ast.Name):
            self.assign(target, self.apply(node, function, self.evaluate(target), self.evaluate(node.value)))
            return
        owner = self.evaluate(target.value)
        is_item = isinstance(target, ast.Subscript)
        key = self.index(target.slice) if isinstance(target, ast.Subscript) else target.attr
        old = self.apply(target, operator.getitem if is_item else getattr, owner, key)
        new = self.apply(node, function, old, self.evaluate(node.value))
        self.apply(target, operator.setitem if is_item else setattr, owner, key, new)

    def on_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name) or not (frame := self.owner_of(target.id)):
                raise self.error(target, "In a kernel, `del` works only on a local variable. Use `.pop` on a list.")
            self.session.state.write(Cell(frame.variables, target.id), UNBOUND)

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
        function = self.on_Lambda(node)
        for decorator in reversed(decorators):
            function = self.apply(node, decorator, function)
        self.bind(node, node.name, function)

    def _returned(self, node: ast.Return) -> Any:
        value = self.evaluate(node.value) if node.value else None
        self.at(node)
        if self.consumer and not self.consumer.wants_result:
            return None
        return value if self.returns is None else attributes.as_annotated(value, self.returns)

    def on_Return(self, node: ast.Return) -> None:
        value = self._returned(node)
        if self.return_label:
            self.return_label.leave(value)
        if value is not None:
            raise self.error(node, "A kernel cannot return a value. Write it to a tensor that is an argument.")
        control.end_thread(returns=True)

    def on_Assert(self, node: ast.Assert) -> None:
        def fail() -> None:
            shown = "An assertion failed" if self.session.target.hides_source else f"assert {ast.unparse(node.test)}"
            message = self.evaluate(node.msg) if node.msg else shown
            self.at(node)
            messages.emit_message("fail", AssertionError, messages.format_value(message))
            control.end_thread()

        control.branch(self.apply(node.test, operator.not_, self.test(node.test)), fail, lambda: None)

    # Generators and iterators.

    def _yielding_to(self, node: ast.expr) -> Consumer:
        if self.consumer is None:
            raise self.error(node, "A kernel cannot yield here. Give the `yield` a statement of its own.")
        return self.consumer

    def on_Yield(self, node: ast.Yield) -> None:
        item = self.evaluate(node.value) if node.value else None
        # The loop's body is copied for each `yield`, so nested generators can double the code as helpers can.
        with nullcontext() if self.frame.source.is_library else self.session.growth.call((node, self.frame.caller), 0):
            self._yielding_to(node).body(item)
        self.at(node)

    def on_YieldFrom(self, node: ast.YieldFrom, wants_result: bool = True) -> Any:
        consumer, iterable = self._yielding_to(node), self.evaluate(node.value)
        self.at(node)
        if isinstance(iterable := iteration.started(iterable), Generator):
            return iterable.run(consumer._replace(wants_result=wants_result))
        if wants_result:
            raise self.error(node, "Only a generator gives `yield from` a result. Make this a statement of its own.")
        return iteration.for_each(iterable, consumer.body, consumer.hints)

    def on_Raise(self, node: ast.Raise) -> None:
        name = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
        if not isinstance(name, ast.Name) or self.evaluate(name) is not StopIteration:
            raise self.error(node, "A kernel can raise only `StopIteration`. Use `assert condition, message`.")
        for argument in node.exc.args if isinstance(node.exc, ast.Call) else ():
            self.evaluate(argument)
        if (stop := iteration.on_stop.get()) is None:
            advice = "End a generator with `return`, and call `__next__` through `for` or `next`."
            raise self.error(node, f"Nothing here would catch this `StopIteration`. {advice}")
        self.at(node)
        stop()

    # Branches.

    def on_If(self, node: ast.If) -> None:
        self._branch(node, self.test(node.test), lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _branch(self, node: ast.stmt, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> None:
        self.at(node)
        control.branch(condition, if_true, if_false, self.live(self.liveness.after[node]))

    def on_Match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)

        def try_cases(cases: list[ast.match_case]) -> None:
            if not cases:
                return
            case = cases[0]
            matches = self._matches(case.pattern, subject)
            if guard := case.guard:
                matches = control.branch(matches, lambda: self.test(guard), lambda: False)
            self._branch(node, matches, lambda: self.run(case.body), lambda: try_cases(cases[1:]))

        try_cases(node.cases)

    def _matches(self, pattern: Any, subject: Any) -> Any:
        if isinstance(pattern, ast.MatchValue):
            return self.apply(pattern, operator.eq, subject, self.evaluate(pattern.value))
        if isinstance(pattern, ast.MatchSingleton):
            return self.apply(pattern, operator.is_, subject, pattern.value)
        if isinstance(pattern, ast.MatchAs):
            matches = self._matches(pattern.pattern, subject) if pattern.pattern else True
            if name := pattern.name:
                control.branch(matches, lambda: self.bind(pattern, name, subject), lambda: None)
            return matches
        if isinstance(pattern, ast.MatchOr):
            found = False
            for option in pattern.patterns:
                found = control.branch(found, lambda: True, functools.partial(self._matches, option, subject))
            return found
        if isinstance(pattern, ast.MatchSequence) and not any(isinstance(p, ast.MatchStar) for p in pattern.patterns):
            if not isinstance(subject, tuple | list) or len(subject) != len(pattern.patterns):
                return False
            found = True
            for pair in zip(pattern.patterns, iteration.items_of(subject), strict=True):
                found = control.branch(found, functools.partial(self._matches, *pair), lambda: False)
            return found
        raise self.error(pattern, "In a kernel, a `case` holds constants, names, `|` and tuples of them. Use `if`.")

    # Loops.

    def on_Break(self, node: ast.Break) -> None:
        self.loop_labels[-1][1].leave()

    def on_Continue(self, node: ast.Continue) -> None:
        self.loop_labels[-1][0].leave()

    def _iterate(self, node: ast.For | ast.While, break_label: Label, hints: LoopHints) -> None:
        """Run the loop's body once."""

        def body(continue_label: Label) -> None:
            self.loop_labels.append((continue_label, break_label))
            try:
                self.run(node.body)
            finally:
                self.loop_labels.pop()

        self.at(node)
        control.labelled(body, hints.live)

    def _hints(self, node: ast.For | ast.While) -> LoopHints:
        header = node.target if isinstance(node, ast.For) else node.test
        live = self.live(self.liveness.at_head[node])
        assigned = assigned_in([header, *node.body]) & self.frame.local_names
        if self.consumer and any(map(yields_in, [header, *node.body])):  # So the consumer's body is in this loop too.
            return self.consumer.hints._replace(live=live, assigned=assigned, fields=self.consumer.hints.cells())
        return LoopHints(live, assigned)

    def on_For(self, node: ast.For) -> None:
        iterable, hints = self.evaluate(node.iter), self._hints(node)

        def whole(break_label: Label) -> None:
            def visit(item: Any) -> None:
                self.assign(node.target, item)
                self._iterate(node, break_label, hints)

            self.at(node.iter)
            iteration.for_each(iterable, visit, hints)
            self.run(node.orelse)

        self.at(node)
        control.labelled(whole, self.live(self.liveness.after[node]))

    def on_While(self, node: ast.While) -> None:
        hints = self._hints(node)

        def whole(break_label: Label) -> None:
            def once(finished: Label) -> None:
                self.at(node)
                if not (self.frame.source.is_library or hints.unrolled):  # The library's loops end whatever they read.
                    control.end_thread_if_faulted()
                done = self.apply(node.test, operator.not_, self.test(node.test))
                control.branch(done, finished.leave, lambda: None)
                self._iterate(node, break_label, hints)

            if node.orelse:
                control.labelled(lambda finished: iteration.forever(lambda: once(finished), hints), hints.live)
                self.run(node.orelse)
            else:
                iteration.forever(lambda: once(break_label), hints)

        control.labelled(whole, self.live(self.liveness.after[node]))
