"""Compiles a small part of Python, in which every value is a 64-bit word, to LLVM IR. It stands in for a C compiler.

- `p[i]` is the i-th word at the address `p`. If `p` is annotated with a `ctypes.Structure`, or with a class that has
  `__slots__`, then `p.name` is that field. An array field gives its address.
- A global int is a constant, `bytes` are a C string, and any other object stands for its address, as `id` gives it.
- Comparisons are signed. A Python function that is called is compiled too. `api` has CPython's C functions.

The IR holds no address, so its code can be kept on disk. Addresses are in a table that is filled when it is loaded.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

from gridwork.targets.llvm.text import Code, Operand, word

Word = Any
TABLE = "gridwork_addresses"
_RUN_TIME: Any = object()
_BINARY = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem", ast.BitAnd: "and"}
_BINARY |= {ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr"}
_TESTS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_TESTS |= {ast.Is: "eq", ast.IsNot: "ne"}


class Address(int):
    """One that differs from process to process. A C function's can be called."""

    def __call__(self, *arguments: Word) -> Word:
        raise NotImplementedError("Only compiled code can call an address.")


def address_of(function: Any) -> Address:
    return Address(ctypes.cast(function, ctypes.c_void_p).value or 0)


class _Api:
    def __getattr__(self, name: str) -> Address:
        return address_of(getattr(ctypes.pythonapi, name))


class Instruction:
    """What Python has no syntax for, as lines of IR. In each, `{}` is the operand or the last result."""

    def __init__(self, *text: str) -> None:
        self.text = text

    def __call__(self, *operands: Word) -> Word:
        raise NotImplementedError("Only compiled code can use an instruction.")


api = _Api()
TRUE, FALSE = Address(id(True)), Address(id(False))
stack = Instruction("alloca i64, {}, align 128", "ptrtoint ptr {} to i64")  # So many words, until the function returns.
int32 = Instruction("trunc {} to i32", "sext i32 {} to i64")  # The result of a C function that gives an `int`.
_POINTER = "inttoptr {} to ptr"
load8 = Instruction(_POINTER, "load i8, ptr {}", "zext i8 {} to i64")
load32 = Instruction(_POINTER, "load i32, ptr {}", "sext i32 {} to i64")
increment32 = Instruction(_POINTER, "atomicrmw add ptr {}, i32 1 monotonic", "zext i32 {} to i64")
f32_of_f64 = Instruction(
    "bitcast {} to double", "fptrunc double {} to float", "bitcast float {} to i32", "zext i32 {} to i64"
)
f64_of_int = Instruction("sitofp {} to double", "bitcast double {} to i64")
_bit_length = Instruction("call i64 @llvm.ctlz.i64({}, i1 false)", "sub i64 64, {}")


def offset_of(number: int, start: int, size: int) -> int:
    """Where a word first lies in some memory, or a ValueError. It finds a field that no interface promises."""
    return 8 * operator.indexOf((ctypes.c_uint64 * (size // 8)).from_address(start), number)


@functools.cache
def slot_offset(kind: Any, name: str) -> int:
    """Where an attribute in `__slots__` is. CPython has the offset in its descriptor's `PyMemberDef`."""
    member = ctypes.c_void_p.from_address(id(getattr(kind, name)) + types.MemberDescriptorType.__basicsize__ - 8)
    return ctypes.c_ssize_t.from_address((member.value or 0) + 16).value


class Module:
    """`text` defines these functions under their own names, and `addresses` are what its table must hold."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.kept: list[Any] = []
        self._table: dict[int, int] = {}
        self._names = {function: function.__name__ for function in functions}
        self._pending, exported, parts = list(self._names), set(self._names), []
        self._trees = functools.cache(_definitions_in)
        while self._pending:
            function = self._pending.pop()
            tree = self._trees(sys.modules[function.__module__])[function.__name__]
            linkage = "" if function in exported else "internal "
            parts.append(_Function(self, function).compile(tree, f"{linkage}i64 @{self._names[function]}"))
        self.addresses = list(self._table)
        self.text = "\n".join([f"@{TABLE} = global [{len(self._table)} x i64] zeroinitializer", *parts])

    def name_of(self, function: Any) -> str:
        if function not in self._names:
            self._names[function] = f"{function.__name__}.{len(self._names)}"
            self._pending.append(function)
        return self._names[function]

    def index_of(self, value: Any) -> int:
        self.kept.append(value := sys.intern(value) if isinstance(value, str) else value)
        if isinstance(value, bytes):
            value = address_of(ctypes.c_char_p(value))
        return self._table.setdefault(value if isinstance(value, Address) else id(value), len(self._table))


def _definitions_in(module: types.ModuleType) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.FunctionDef)}


class _Function:
    def __init__(self, module: Module, function: Any) -> None:
        self.module, self.code, self.globals = module, Code(), vars(builtins) | function.__globals__
        self.variables = {name: self.code.alloca("i64") for name in function.__code__.co_varnames}
        self.kinds: dict[str, Any] = {}
        self.loops: list[tuple[str, str]] = []  # Where `continue` and `break` go.

    def compile(self, tree: ast.FunctionDef, heading: str) -> str:
        parameters = [Operand("i64", f"%{item.arg}.given") for item in tree.args.args]
        for item, parameter in zip(tree.args.args, parameters, strict=True):
            self.kinds[item.arg] = self.constant(item.annotation)
            self.code.store(parameter, self.variables[item.arg])
        self.run(tree.body[bool(ast.get_docstring(tree)) :])
        self.code.do("ret i64 0")
        return self.code.function(f"{heading}({', '.join(map(str, parameters))}) nounwind")

    def run(self, statements: list[ast.stmt]) -> None:
        code = self.code
        for node in statements:
            match node:
                case ast.Expr(value):
                    self.value(value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, result in zip(targets, list(map(self.value, values)), strict=True):
                        code.store(result, self.location(target), 1)
                case ast.Assign([target], value):
                    code.store(self.value(value), self.location(target), 1)
                case ast.AnnAssign(ast.Name(name), kind, value):
                    self.kinds[name] = self.constant(kind)
                    code.store(self.value(value), self.variables[name])
                case ast.AugAssign(target, operator, value):
                    code.store(self.value(ast.BinOp(target, operator, value)), self.location(target))
                case ast.If(test, body, otherwise):
                    code.either(
                        self.test(test), functools.partial(self.run, body), functools.partial(self.run, otherwise)
                    )
                case ast.While(test, body):
                    self.loop(test, body, [])
                case ast.For(target, ast.Call(ast.Name("range"), [count]), body):
                    code.store(word(0), self.location(target))
                    step = ast.AugAssign(target, ast.Add(), ast.Constant(1))  # type: ignore[arg-type]
                    self.loop(ast.Compare(target, [ast.Lt()], [count]), body, [step])
                case ast.Return(value):
                    code.do(f"ret {self.value(value) if value else word(0)}")
                    code.begin(code.fresh("unreached"))
                case ast.Continue() | ast.Break():
                    code.jump(self.loops[-1][isinstance(node, ast.Break)])
                    code.begin(code.fresh("unreached"))
                case _:
                    raise NotImplementedError(ast.unparse(node))

    def loop(self, test: ast.expr, body: list[ast.stmt], step: list[ast.stmt]) -> None:
        code = self.code
        head, following, end = map(code.fresh, ("head", "following", "end"))
        code.jump(head)
        code.begin(head)
        code.jump_unless(self.test(test), end)
        self.loops.append((following, end))
        self.run(body)
        self.loops.pop()
        code.jump(following)
        code.begin(following)
        self.run(step)
        code.jump(head)
        code.begin(end)

    def constant(self, node: Any) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in self.variables:
                return self.globals[name]
            case ast.Attribute(owner, name) if (found := self.constant(owner)) is not _RUN_TIME:
                return _RUN_TIME if isinstance(found, ctypes.Structure) else getattr(found, name)
        return _RUN_TIME

    def field(self, node: ast.Attribute) -> tuple[Operand, Any]:
        """Its address, and its type in ctypes."""
        assert isinstance(node.value, ast.Name)
        kind: Any = self.kinds.get(node.value.id) or type(self.globals[node.value.id])
        if issubclass(kind, ctypes.Structure):
            offset, type_ = getattr(kind, node.attr).offset, dict(kind._fields_)[node.attr]
        else:
            offset, type_ = slot_offset(kind, node.attr), ctypes.c_int64
        return self.code.binary("add", self.value(node.value), word(offset)), type_

    def location(self, node: ast.expr) -> Operand:
        match node:
            case ast.Name(name):
                return self.variables[name]
            case ast.Subscript(start, index):
                address = self.code.binary(
                    "add", self.value(start), self.code.binary("mul", self.value(index), word(8))
                )
            case ast.Attribute():
                address, type_ = self.field(node)
                assert ctypes.sizeof(type_) == 8
        return self.code.convert("inttoptr", address, "ptr")

    def test(self, node: ast.expr) -> Operand:
        return self.code.compare("icmp ne", self.value(node), word(0))

    def value(self, node: Any) -> Operand:
        code = self.code
        if (known := self.constant(node)) is not _RUN_TIME:
            if type(known) in (int, bool):
                return word(int(known))
            known = Address(ctypes.addressof(known)) if isinstance(known, ctypes.Structure | ctypes.Array) else known
            return code.load("i64", code.element(Operand("ptr", f"@{TABLE}"), "i64", word(self.module.index_of(known))))
        match node:
            case ast.Attribute() if issubclass((found := self.field(node))[1], ctypes.Array):
                return found[0]
            case ast.Name() | ast.Subscript() | ast.Attribute():
                return code.load("i64", self.location(node), 1)
            case ast.NamedExpr(target, value):
                code.store(result := self.value(value), self.location(target))
                return result
            case ast.BinOp(left, operator, right):
                return code.binary(_BINARY[type(operator)], self.value(left), self.value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return code.binary("sub", word(0), self.value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.Compare(left, [operator], [right]):
                holds = code.compare(f"icmp {_TESTS[type(operator)]}", self.value(left), self.value(right))
                return code.convert("zext", holds, "i64")
            case ast.BoolOp(operator, [first, *rest]):
                result, others = self.value(first), ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                is_enough = code.compare("icmp ne" if isinstance(operator, ast.Or) else "icmp eq", result, word(0))
                return code.either(is_enough, lambda: result, lambda: self.value(others))
            case ast.IfExp(test, first, second):
                return code.either(self.test(test), lambda: self.value(first), lambda: self.value(second))
            case ast.Call(ast.Attribute(number, "bit_length")):
                return self.instruction(_bit_length, self.value(number))
            case ast.Call(callee, arguments):
                return self.call(callee, list(map(self.value, arguments)))
        raise NotImplementedError(ast.unparse(node))

    def call(self, callee: ast.expr, arguments: list[Operand]) -> Operand:
        code, known = self.code, self.constant(callee)
        if known in (min, max):
            return code.call("i64", f"llvm.s{known.__name__}.i64", *arguments)
        if known is stack and arguments[0].name.isdecimal():
            return code.convert("ptrtoint", code.alloca(f"[{arguments[0].name} x i64]", 16), "i64")
        if isinstance(known, Instruction):
            return self.instruction(known, *arguments)
        if isinstance(known, types.FunctionType):
            return code.call("i64", self.module.name_of(known), *arguments)
        function = code.convert("inttoptr", self.value(callee), "ptr")
        return code.emit("i64", f"call i64 {function.name}({', '.join(map(str, arguments))})")

    def instruction(self, instruction: Instruction, operand: Operand) -> Operand:
        text = str(operand)
        for line in instruction.text:
            text = self.code.emit("i64", line.format(text)).name
        return Operand("i64", text)
