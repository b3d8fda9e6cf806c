"""What a function's bytecode names and assigns. It looks at few opcodes, and those are alike from Python 3.11 on."""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_ATTRIBUTE_OPCODES = ("_ATTR", "_METHOD", "IMPORT_FROM")
_ITEM_WRITES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


class Facts(NamedTuple):
    """Of a code object and those inside it."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]  # A relative one starts with dots.
    assigned: frozenset[str]  # Globals, attributes, and the variables of closures that may get a second value.
    assigns_outside: bool  # Whether to a global, an attribute, or a variable from before the call.
    writes_items: bool  # By a subscript, or by an operator such as `+=`.
    catches: bool


@functools.lru_cache(maxsize=1024)
def facts_of(code: types.CodeType) -> Facts:
    names, imports = dict[str, None](), list[str]()
    attributes, assigned, outside = set[str](), set[str](), set[str]()
    writes_items = catches = False
    for inner in with_inner(code):
        steps = [step for step in dis.get_instructions(inner) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            opname, is_store = step.opname, step.opname.startswith(("STORE_", "DELETE_"))
            if opname == "IMPORT_NAME":
                imports.append("." * steps[place - 2].argval + step.argval)
            elif opname.endswith(_ATTRIBUTE_OPCODES) and step.opcode in dis.hasname:
                attributes.add(step.argval)
            elif step.opcode in dis.hasname and not step.argval.startswith("@"):  # pytest's, to explain an `assert`.
                names[step.argval] = None
            if is_store and opname.endswith(("_ATTR", "_GLOBAL")):
                outside.add(step.argval)
            elif is_store and opname.endswith("_DEREF") and not _is_first_value(inner, steps, step):
                (outside if step.argval in code.co_freevars else assigned).add(step.argval)
            writes_items |= opname in _ITEM_WRITES or (opname == "BINARY_OP" and step.argrepr.endswith("="))
            catches |= opname == "PUSH_EXC_INFO"
        if attributes & {"format", "format_map"} or any(step.opname == "MATCH_CLASS" for step in steps):
            attributes.update(_words_in(inner.co_consts))
    written = frozenset(assigned | outside)
    return Facts(tuple(names), frozenset(attributes), tuple(imports), written, bool(outside), writes_items, catches)


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


def _is_first_value(code: types.CodeType, steps: list[dis.Instruction], store: dis.Instruction) -> bool:
    """Whether this is the one store to a local that closures see, and runs at most once."""
    name = store.argval
    if name in code.co_freevars or name in code.co_varnames:  # It is an outer function's, or a parameter.
        return False
    for step in steps:
        is_another = step is not store and step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval == name
        if is_another or ("BACKWARD" in step.opname and step.argval <= store.offset < step.offset):
            return False
    return True


def _words_in(constants: tuple[Any, ...]) -> Iterator[str]:
    """A format or a `match` names attributes in strings."""
    for constant in constants:
        if isinstance(constant, tuple):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield from re.findall(r"\w+", constant)
