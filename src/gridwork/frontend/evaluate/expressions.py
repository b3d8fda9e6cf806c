"""Evaluates expressions. Every operator becomes a call to its function in `operator`, whose meaning `lang/` gives."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

from gridwork.core.locking import TOO_DEEP
from gridwork.frontend import objects, registry, type_hints
from gridwork.frontend.evaluate import attributes, calls, comprehensions, foreign, iteration, messages
from gridwork.frontend.evaluate.generators import generator_of
from gridwork.frontend.flow import control
from gridwork.frontend.guards import MISSING
from gridwork.frontend.session import Frame, active
from gridwork.frontend.state import Cell
from gridwork.frontend.values import UNBOUND, Closure, NegativeLiteral, Scalar, Super, describe, to_python, type_of

OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
}
_BINARY = {kind: getattr(operator, f"__{name}__") for kind, name in OPERATORS.items()}
_UNARY = {ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: operator.not_}
_COMPARISONS = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_INSTEAD = {
    ast.Try: "`try` is not part of the kernel language. Test for the problem with `if`.",
    ast.TryStar: "`try` is not part of the kernel language. Test for the problem with `if`.",
    ast.With: "`with` is not part of the kernel language. Write out what it would do.",
    ast.Import: "A kernel cannot import. Import at the top of the module.",
    ast.ImportFrom: "A kernel cannot import. Import at the top of the module.",
    ast.ClassDef: "A kernel cannot define a class. Define it at the top of the module.",
    ast.SetComp: "A kernel cannot build a set. Use a tuple or a list.",
    ast.AsyncFunctionDef: "`async` is not part of the kernel language. Use a plain `def`.",
}


@functools.cache
def _method_name(kind: str) -> str:
    return sys.intern(f"on_{kind}")


class Expressions:
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.session = active()

    def at(self, node: ast.AST) -> None:
        """Say which syntax the next error or fault is about."""
        self.session.frame, self.session.node = self.frame, node

    def error(self, node: ast.AST, message: str) -> Exception:
        self.at(node)
        return self.session.error(message)

    def apply(self, node: ast.AST, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.session.frame, self.session.node = self.frame, node
        return calls.call_with(function, args, kwargs)

    def evaluate(self, node: Any) -> Any:
        method = getattr(self, _method_name(type(node).__name__), None)
        if method is None:
            generic = "This is not part of the kernel language. Move it to the top of the module, or to the host."
            raise self.error(node, _INSTEAD.get(type(node), generic))
        self.session.frame, self.session.node = self.frame, node
        try:
            return method(node)
        except RecursionError:
            if not isinstance(node, ast.stmt):
                raise
            raise self.error(node, TOO_DEEP) from None

    def test(self, node: ast.expr) -> Any:
        """The truth of an expression. `and` and `or` need not give values of one type here."""
        if isinstance(node, ast.BoolOp):
            return self._short_circuit(node, [functools.partial(self.test, value) for value in node.values])
        value = self.evaluate(node)
        return value if type(value) is bool else self.apply(node, bool, value)

    # Names.

    def owner_of(self, name: str) -> Frame | None:
        frame: Frame | None = self.frame
        while frame is not None and name not in frame.local_names:
            frame = frame.parent
        return frame

    def on_Name(self, node: ast.Name) -> Any:
        value = self.frame.variables.get(node.id, UNBOUND)
        return value if type(value) in objects.PLAIN else self.read(node.id)

    def read(self, name: str) -> Any:
        if frame := self.owner_of(name):
            value = objects.lift(frame.variables.get(name, UNBOUND), f"`{name}`")
            if value is UNBOUND:
                self.session.defer_error(f"`{name}` is read before it is assigned. Give it a value first.")
            return value
        value = self.host_value(name)
        if value is UNBOUND:
            names = [*self.frame.visible_names(), *self.frame.function.__globals__, *vars(builtins)]
            advice = attributes.suggestion(name, names) or " Define it, or pass it as an argument."
            raise self.session.error(f"`{name}` is not defined.{advice}")
        if type(value) not in objects.PLAIN and isinstance(value, Iterator):
            raise self.session.error(f"`{name}` is an iterator, which compiling would use up. Make it a tuple.")
        return objects.lift(value)

    def host_value(self, name: str) -> Any:
        function, guards = self.frame.function, self.session.guards
        if name in function.__code__.co_freevars:
            cell = function.__closure__[function.__code__.co_freevars.index(name)]
            try:
                return cell.cell_contents if self.frame.source.is_library else guards.closure_value(cell, name)
            except ValueError:
                return UNBOUND
        value = guards.global_value(function.__globals__, name)
        if value is MISSING and not callable(value := vars(builtins).get(name, MISSING)):
            value = guards.item(vars(builtins), name, f"`{name}`")  # A program has put it there.
        return UNBOUND if value is MISSING else value

    def bind(self, node: ast.AST, name: str, value: Any) -> None:
        frame = self.owner_of(name)
        if frame is None:
            raise self.error(node, f"A kernel cannot assign to `{name}`, which is the host's. Write to a tensor.")
        if name in frame.fixed_types:
            value = self.apply(node, frame.fixed_types[name], value)
        if self.session.target.interpreted and not frame.source.is_library:
            registry.naming(name, value)
        self.session.state.write(Cell(frame.variables, name), value)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.bind(target, target.id, value)
        elif isinstance(target, ast.Subscript):
            self.apply(target, operator.setitem, self.evaluate(target.value), self.index(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self.apply(target, setattr, self.evaluate(target.value), target.attr, value)
        else:
            self._unpack(target, value)

    def _unpack(self, target: Any, value: Any) -> None:
        self.at(target)
        count = len(target.elts)
        star = next((index for index, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
        items = iteration.items_of(value, count if star is None else None)
        if star is not None and len(items) >= count - 1:
            end = len(items) - (count - 1 - star)
            items[star:end] = [objects.lift(items[star:end])]
        if len(items) != count:
            problem = f"{len(items)} values cannot be unpacked into {count} names"
            raise self.error(target, f"{problem}. Write one name for each, or gather the rest with `*rest`.")
        has_stores = not all(isinstance(part, ast.Name) for part in target.elts)
        with registry.unpacking(items) if has_stores else nullcontext():
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)
            self.at(target)

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.bind(node, node.target.id, self.evaluate(node.value))
        return self.evaluate(node.target)

    # Operators.

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_BinOp(self, node: ast.BinOp) -> Any:
        chain = [node]  # `a + b + c + ...` leans left, and can be far longer than the stack is deep.
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            value = self.apply(link, _BINARY[type(link.op)], value, self.evaluate(link.right))
        return value

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.test(node.operand) if isinstance(node.op, ast.Not) else self.evaluate(node.operand)
        return self.apply(node, _UNARY[type(node.op)], operand)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        return self._short_circuit(node, [functools.partial(self.evaluate, value) for value in node.values])

    def _short_circuit(self, node: ast.AST, operands: list[Callable[[], Any]]) -> Any:
        is_or = isinstance(getattr(node, "op", None), ast.Or)
        value = operands[0]()
        for operand in operands[1:]:
            truth = self.apply(node, bool, value)
            kept = is_or if isinstance(value, Scalar) and type_of(value).dtype.kind == "b" else value
            arms: list[Any] = [operand, functools.partial(lambda result: result, kept)]
            value = control.branch(truth, *(arms[::-1] if is_or else arms))
        return value

    def on_Compare(self, node: ast.Compare) -> Any:
        def chain(index: int, left: Any) -> Any:
            right = self.evaluate(node.comparators[index])
            result = self._compare(node, node.ops[index], left, right)
            if index + 1 == len(node.ops):
                return result
            return self._short_circuit(node, [lambda: result, lambda: chain(index + 1, right)])

        return chain(0, self.evaluate(node.left))

    def _compare(self, node: ast.AST, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, (ast.In, ast.NotIn)):
            found = self.apply(node, operator.contains, right, left)
            return self.apply(node, operator.not_, found) if isinstance(op, ast.NotIn) else found
        return self.apply(node, _COMPARISONS[type(op)], left, right)

    def on_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.test(node.test)
        self.at(node)
        return control.branch(condition, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))

    # Attributes, subscripts and calls.

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.evaluate(node.value)
        self.at(node)
        return attributes.get_attribute(owner, node.attr)

    def on_Subscript(self, node: ast.Subscript) -> Any:
        return self.apply(node, operator.getitem, self.evaluate(node.value), self.index(node.slice))

    def index(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple) and not any(isinstance(part, ast.Starred) for part in node.elts):
            return tuple(map(self.index, node.elts))
        value = self.evaluate(node)
        is_literal = isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)
        return NegativeLiteral(value) if is_literal and type(value) is int and value < 0 else value

    def on_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def on_Call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        if function is super:
            return self._super(node)
        if id(function) in registry.unevaluated:
            if len(node.args) != 1 or node.keywords or isinstance(node.args[0], ast.Starred):
                raise self.error(node, f"This takes one expression. Write `gw.{function.__name__}(expression)`.")
            return self.apply(node, function, self, node.args[0])
        is_indexer = id(function) in registry.indexers
        args = self._spread(node.args, subscript_at=1 if is_indexer else None)
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = (self.index if is_indexer and keyword.arg == "index" else self.evaluate)(keyword.value)
            if keyword.arg is None and not (isinstance(value, dict) and all(isinstance(key, str) for key in value)):
                raise self.error(keyword, f"`**` needs a dict with strings for keys, not {describe(value)}.")
            given = {keyword.arg: value} if keyword.arg else {key: objects.lift(value[key]) for key in value}
            if repeated := given.keys() & kwargs.keys():
                raise self.error(keyword, f"The argument `{min(repeated)}` is given twice. Remove one of them.")
            kwargs.update(given)
        return self.apply(node, function, *args, **kwargs)

    def _super(self, node: ast.Call) -> Super:
        code, pair = self.frame.function.__code__, self._spread(node.args)
        if not pair and code.co_argcount and "__class__" in code.co_freevars:
            pair = [self.read("__class__"), self.read(code.co_varnames[0])]
        if len(pair) == 2:
            kind = pair[1] if isinstance(pair[1], type) else type(pair[1])
            if any(base is pair[0] for base in kind.__mro__):
                return Super(*pair)
        raise self.error(node, "`super` needs a class and an instance of it. Write `super(Class, self)`, in a method.")

    def _spread(self, nodes: list[ast.expr], subscript_at: int | None = None) -> list[Any]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                iterable = self.evaluate(node.value)
                self.at(node)
                values += iteration.items_of(iterable)
            else:
                values.append(self.index(node) if len(values) == subscript_at else self.evaluate(node))
        return values

    # Displays.

    def on_Tuple(self, node: ast.Tuple | ast.Set) -> Any:
        return tuple(self._spread(node.elts))

    def on_Set(self, node: ast.Set) -> Any:
        return frozenset(self.static_key(node, item) for item in self._spread(node.elts))

    def on_List(self, node: ast.List) -> Any:
        return objects.lift(self._spread(node.elts))

    def on_Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                entries.update(self.apply(value, dict, self.evaluate(value)))
            else:
                entries[self.static_key(key, self.evaluate(key))] = self.evaluate(value)
        return entries

    def static_key(self, node: ast.AST, key: Any) -> Any:
        self.at(node)
        return foreign.static_key(key)

    def on_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return generator_of(comprehensions.Comprehension(self, node, lambda inner: inner.evaluate(node.elt)))

    def on_ListComp(self, node: ast.ListComp) -> Any:
        return objects.lift(comprehensions.Comprehension(self, node, lambda inner: inner.evaluate(node.elt)).items())

    def on_DictComp(self, node: ast.DictComp) -> Any:
        def entry(inner: Expressions) -> tuple[Any, Any]:
            return inner.static_key(node.key, inner.evaluate(node.key)), inner.evaluate(node.value)

        return dict(comprehensions.Comprehension(self, node, entry).items())

    def on_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Closure:
        spec = node.args
        defaults = tuple(map(self.evaluate, spec.defaults))
        pairs = zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        keyword_defaults = {arg.arg: self.evaluate(value) for arg, value in pairs if value}
        written = {arg.arg: arg.annotation for arg in spec.posonlyargs + spec.args + spec.kwonlyargs}
        written["return"] = getattr(node, "returns", None)
        annotations = {name: self.annotation(value) for name, value in written.items() if value}
        return Closure(node, self.frame, defaults, keyword_defaults, annotations)

    def annotation(self, node: ast.expr) -> Any:
        """The value of an annotation that could name an element type, else None."""
        function, root = self.frame.function, node
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(node, ast.Constant):
            around = type_hints.locals_around(function) | self.frame.variables
            return attributes.resolve(node.value, function.__globals__, around)
        if isinstance(root, ast.Name) and not self.owner_of(root.id) and root.id not in function.__code__.co_freevars:
            if root.id in (around := type_hints.locals_around(function)):
                return attributes.resolve(ast.unparse(node), function.__globals__, around)
            if root.id in self.frame.source.variables_around(node):
                raise self.error(node, type_hints.lost(root.id))
            if root.id in self.frame.source.declared and self.host_value(root.id) is UNBOUND:
                return None  # It is only for a type checker.
        return self.evaluate(node) if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.IfExp) else None

    def on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        pieces: messages.Pieces = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                value, spec = self.evaluate(part.value), self.evaluate(part.format_spec) if part.format_spec else ""
                if not isinstance(spec, str):
                    spec = self._known_spec(node, spec)
                self.at(node)
                pieces += messages.format_value(value, chr(part.conversion) if part.conversion > 0 else "", spec)
            else:
                pieces.append(self.evaluate(part))
        return messages.as_string(pieces)

    def _known_spec(self, node: ast.AST, spec: Any) -> str:
        parts = [piece if isinstance(piece, str) else to_python(piece.number) for piece in spec.pieces]
        if any(isinstance(part, Scalar) for part in parts):
            raise self.error(node, "A format's width and precision must be known while compiling. Use constants.")
        return "".join(map(str, parts))
