"""Finds a function's syntax, and proves that it is the syntax that the function was made from."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
import io
import itertools
import linecache
import re
import sys
import textwrap
import types
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gridwork.frontend import type_hints
from gridwork.frontend.liveness import Liveness

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_SIMPLE = (ast.expr, ast.arg, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)
_VERSIONS_KEPT = 4
_UNPICKLED = "<dynamic-code>"  # The file name that cloudpickle gives all code.
_LOADS_OF_BUILT_IN_CONSTANTS = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")  # From Python 3.14.
_PRIVATE_NAME = re.compile(r"__(?<!\w__)\w+\b(?<!__)")  # Starting with plain text makes the search quick.
_versions: dict[str, list[list[str]]] = {}  # The texts seen for each file, newest first. The newest file is last.
_captured: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_found: weakref.WeakKeyDictionary[Any, tuple[types.CodeType, Source, FunctionNode]] = weakref.WeakKeyDictionary()
_vouched: dict[int, Source] = {}  # By the id of the code, since equal code may differ in its annotations.


class SourceUnavailable(Exception):
    pass


@dataclass(eq=False)
class Source:
    """One version of one file, or an excerpt of it."""

    file: str
    lines: tuple[str, ...]
    is_library: bool
    tree: ast.Module
    owner: str = ""  # The class that an excerpt is written in, and the variables of the functions around it.
    outer_variables: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self._liveness: dict[ast.AST, Liveness] = {}

    def liveness(self, node: FunctionNode) -> Liveness:
        if node not in self._liveness:
            self._liveness[node] = Liveness(node)
        return self._liveness[node]

    @functools.cached_property
    def _outline(self) -> list[ast.AST]:
        """The nodes in `ast.walk`'s order, less the expressions that hold no lambda, which are most of them."""
        lambdas = [number for number, line in enumerate(self.lines, 1) if "lambda" in line]
        nodes: list[Any] = [self.tree]
        for node in nodes:
            if isinstance(node, _SIMPLE):
                first = bisect.bisect_left(lambdas, node.lineno)
                if first == len(lambdas) or lambdas[first] > (node.end_lineno or node.lineno):
                    continue
            nodes += ast.iter_child_nodes(node)
        return nodes

    @functools.cached_property
    def declared(self) -> set[str]:
        """The names of everything that the file imports, and of its classes."""
        nodes = (node for node in self._outline if isinstance(node, ast.alias | ast.ClassDef))
        return {getattr(node, "asname", None) or node.name.partition(".")[0] for node in nodes}

    def variables_around(self, inner: Any) -> set[str]:
        """The variables of the functions that `inner` is written in."""
        functions: Iterator[Any] = (node for nodes in self.functions.values() for node in nodes if node is not inner)
        around = (node for node in functions if node.lineno < inner.lineno <= node.end_lineno)
        names = {name for node in around for name in self.liveness(node).local_names}
        return (names | self.outer_variables) - self.declared

    def class_around(self, inner: Any) -> str:
        """The name of the innermost class that `inner` is written in."""
        classes: Iterator[Any] = (node for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef))
        around = (node for node in classes if node.body[0].lineno <= inner.lineno <= node.end_lineno)
        return [self.owner, *(node.name for node in around if node.name.strip("_"))][-1]

    @functools.cached_property
    def functions(self) -> dict[tuple[str, int], list[FunctionNode]]:
        """The file's functions, by name and first line, as a code object has them."""
        table: dict[tuple[str, int], list[FunctionNode]] = {}
        for node in self._outline:
            if isinstance(node, ast.Lambda):
                table.setdefault(("<lambda>", node.lineno), []).append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                table.setdefault((node.name, first), []).append(node)
        return table

    @functools.cached_property
    def codes(self) -> dict[tuple[str, int], list[types.CodeType]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = compile(self.tree, self.file, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        table: dict[tuple[str, int], list[types.CodeType]] = {}
        for code in _nested_codes(module):
            table.setdefault((code.co_name, code.co_firstlineno), []).append(code)
        return table


def parse(text: str, owner: str = "") -> ast.Module:
    """Parse text that is written in the class `owner`. Inside `class A`, Python reads `self.__x` as `self._A__x`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
    if _PRIVATE_NAME.search(text):
        classes = [(node.name, node.body) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for kind, body in reversed([(owner, tree.body), *classes]):  # The innermost class decides.
            for node in (node for statement in body for node in ast.walk(statement)) if kind.strip("_") else ():
                field = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}.get(type(node))
                if field and _PRIVATE_NAME.fullmatch(name := getattr(node, field)):
                    setattr(node, field, f"_{kind.lstrip('_')}{name}")
    return tree


def capture(function: types.FunctionType) -> None:
    """Keep the text of a function's file and its helpers' files now, in case they are edited before it compiles."""
    type_hints.remember_locals(function)
    waiting = [function]
    while waiting:
        found = waiting.pop()
        package = str(found.__globals__.get("__name__")).partition(".")[0]
        is_installed = package == "gridwork" or "site-packages" in found.__code__.co_filename
        if found not in _captured and (found is function or not is_installed):
            _captured[found] = _read(found)
            waiting += _helpers_of(found) if package not in sys.stdlib_module_names else []


def _helpers_of(function: types.FunctionType) -> list[types.FunctionType]:
    """The functions that it may call: by name, through a module, or as methods."""
    names = {name for code in _nested_codes(function.__code__) for name in code.co_names}
    values = [*map(function.__globals__.get, names), *type_hints.locals_around(function).values()]
    values += [vars(value).get(name) for value in values if type(value) is types.ModuleType for name in names]
    values += [member for value in values if issubclass(type(value), type) for member in vars(value).values()]
    return [value for value in values if type(value) is types.FunctionType]


def vouch_for(code: types.CodeType, source: Source) -> None:
    """Take another process's word that `code`, and the code inside it, were made from `source`."""
    for nested in _nested_codes(code):
        _vouched[id(nested)] = source
        weakref.finalize(nested, _vouched.pop, id(nested), None)


def find(function: types.FunctionType) -> tuple[Source, FunctionNode]:
    code = function.__code__
    if function in _found and _found[function][0] is code:
        return _found[function][1:]
    if (sent := _vouched.get(id(code))) and (node := _node_of(sent, code)):
        return sent, node
    is_library = function.__globals__.get("__name__", "").startswith("gridwork.")
    has_text = False
    for file, lines in _texts_that_may_hold(function):
        has_text = True
        try:
            source = _parse(file, tuple(lines), is_library)
            node = _match(source, code)
        except (SyntaxError, ValueError):
            continue
        if node is not None:
            _found[function] = code, source, node
            return source, node
    if code.co_filename == _UNPICKLED:
        raise SourceUnavailable(
            f"`{function.__name__}` was pickled without its source, which only a kernel takes along. Send it "
            "together with a kernel, decorate it with `gw.kernel`, or define it in a module that this process imports."
        )
    if has_text and not code.co_filename.startswith("<"):
        raise SourceUnavailable(
            f"The source of `{function.__name__}` is not what {code.co_filename} holds: the file has changed since "
            "it was imported, or the function came from `exec`. Reload the module, or start Python again."
        )
    raise SourceUnavailable(
        f"`{function.__name__}` has no source to read: it came from {code.co_filename}, and Python keeps no source "
        "for `exec` or piped input. Put it in a file or a notebook cell."
    )


def _texts_that_may_hold(function: types.FunctionType) -> Iterator[tuple[str, list[str]]]:
    """Files' names and lines, the likeliest first. Each is only a guess until `_match` has checked it."""
    code, file = function.__code__, function.__code__.co_filename
    if captured := _captured.get(function):
        yield file, captured
    yield from ((file, lines) for lines in [_read(function), *_versions.get(file, ())] if lines)
    if file == _UNPICKLED:
        seen = [(name, lines) for name, versions in reversed(list(_versions.items())) for lines in versions]
        yield from ((name, lines) for name, lines in seen if code.co_name.strip("<>") in "".join(lines))
    if file.startswith("<"):
        yield from ((file, _lines_of(text)) for text in _typed_texts(code))


def _typed_texts(code: types.CodeType) -> Iterator[str]:
    """What was typed on a command line or at a prompt, where `linecache` does not have it by the file's name."""
    if lines_by_code := getattr(linecache, "_getlines_from_code", None):  # Python 3.13's prompt.
        yield "".join(lines_by_code(code))
    if code.co_filename in ("<string>", _UNPICKLED):
        for word, following in itertools.pairwise([*sys.orig_argv[1:], ""]):
            if option := re.match(r"-[a-zA-Z]*?c", word):
                command = word[option.end() :] or following
                yield textwrap.dedent(command) if sys.version_info >= (3, 14) else command
    elif code.co_filename == "<timed exec>" and (ipython := sys.modules.get("IPython")):
        shell = ipython.get_ipython()
        for cell in reversed(shell.history_manager.input_hist_raw if shell else []):
            if cell.lstrip().startswith("%%time"):
                yield shell.transform_cell(cell.lstrip().partition("\n")[2])


def _lines_of(text: str) -> list[str]:
    return io.StringIO(text, newline=None).readlines()  # `splitlines` would also break at a form feed.


def _read(function: types.FunctionType) -> list[str]:
    file = function.__code__.co_filename
    linecache.checkcache(file)
    lines = linecache.getlines(file, function.__globals__)
    _remember(file, lines)
    return lines


def _remember(file: str, lines: list[str]) -> None:
    if lines:
        others = [version for version in _versions.pop(file, ()) if version is not lines and version != lines]
        _versions[file] = [lines, *others[: _VERSIONS_KEPT - 1]]


@functools.lru_cache(maxsize=64)
def _parse(file: str, lines: tuple[str, ...], is_library: bool) -> Source:
    return Source(file, lines, is_library, parse("".join(lines)))


def _node_of(source: Source, code: types.CodeType) -> FunctionNode | None:
    nodes = source.functions.get((code.co_name, code.co_firstlineno), [])
    if len(nodes) > 1:
        nodes = _lambdas_around(code, nodes)
    return nodes[0] if len(nodes) == 1 else None


def _match(source: Source, code: types.CodeType) -> FunctionNode | None:
    key, found = (code.co_name, code.co_firstlineno), _node_of(source, code)
    if found is None or source.is_library or code in source.codes.get(key, []):
        return found
    # pytest rewrites asserts, and a notebook compiles one statement at a time, so the bytecode may differ a little.
    asserts = [node for node in ast.walk(found) if isinstance(node, ast.Assert)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
    jumps = [node for node in ast.walk(found) if isinstance(node, ast.Break | ast.Continue | ast.Pass)]
    spans = {(node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) for node in jumps}
    wanted = _fingerprint(code, skipped, spans)
    twins = source.codes.get(key, [])
    return found if any(_fingerprint(twin, skipped, spans) == wanted for twin in twins) else None


def _lambdas_around(code: types.CodeType, nodes: list[FunctionNode]) -> list[FunctionNode]:
    """The innermost of several lambdas on one line whose body holds every instruction of `code`."""
    spans = [
        ((line, start), (last_line, end))
        for line, last_line, start, end in code.co_positions()
        if line and last_line and start is not None and end
    ]

    def holds(node: Any) -> bool:
        first, last = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
        whole = ((node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))
        return all((first <= span[0] and span[1] <= last) or span == whole for span in spans)

    if not spans:  # Python 3.12 gives no position to a lambda that only returns a constant.
        return [node for node in nodes if _does_the_same(node, code)][:1]
    return [node for node in nodes if holds(node)][-1:]  # `ast.walk` gives outer ones first.


def _does_the_same(node: Any, code: types.CodeType) -> bool:
    *_, twin = (item for item in compile(ast.Expression(node), "", "eval").co_consts if type(item) is type(code))
    parts = ("co_code", "co_consts", "co_names", "co_varnames")
    return all(repr(getattr(twin, part)) == repr(getattr(code, part)) for part in parts)


def _fingerprint(code: types.CodeType, skipped_lines: set[int], jumps: set[Any]) -> set[Any]:
    """The names, constants, operators and `jumps` that `code` uses, and where."""
    marks: set[Any] = {code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
    for nested in _nested_codes(code):
        first = nested.co_firstlineno
        for step in dis.get_instructions(nested):
            where = step.positions
            if not where or not where.lineno or where.lineno in skipped_lines or first in skipped_lines:
                continue
            if tuple(where) in jumps:
                marks.add(where)
            elif step.opcode in dis.hasconst or step.opname in _LOADS_OF_BUILT_IN_CONSTANTS:
                if not isinstance(step.argval, types.CodeType | None):
                    marks.add((where, step.argval if isinstance(step.argval, frozenset) else repr(step.argval)))
            elif step.opcode in (*dis.hasname, *dis.haslocal, *dis.hasfree):
                names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                if not any(name.startswith("@") for name in names):
                    marks.add((where.end_lineno, where.end_col_offset, names))
            elif step.opname.startswith(("BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP")):
                marks.add((where, step.opname, step.argrepr))
    return marks


def _nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            yield from _nested_codes(item)
