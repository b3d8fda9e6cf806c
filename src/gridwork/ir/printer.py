"""The IR as text: for people, and as the key of the compile cache."""

import itertools
from typing import Any

from gridwork.ir.nodes import Function, Op, Region, Value


def render(function: Function) -> str:
    return _Printer().function(function)


def locations(function: Function) -> str:
    """The file and line of each operation, which `render` leaves out."""
    runs = itertools.groupby(op.location and (op.location.file, op.location.line) for op in function.body.walk())
    return repr([(position, len(list(run))) for position, run in runs])


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.lines: list[str] = []

    def function(self, function: Function) -> str:
        params = [self.define(value) + " extent" * (value in function.extents) for value in function.body.params]
        block = f" block={function.block}" if function.block else ""
        maps = f" maps={function.map_count}" if function.map_count else ""
        self.lines.append(f"kernel {function.name}({', '.join(params)}){block}{maps}")
        if function.reported:
            self.lines.append(f"  faults report {', '.join(map(self.use, function.reported))}")
        self.region(function.body, "  ")
        return "\n".join(self.lines) + "\n"

    def define(self, value: Value) -> str:
        self.names[value] = f"%{len(self.names)}"
        return f"{self.names[value]}: {value.type}"

    def use(self, value: Value) -> str:
        return self.names.get(value, "%?") if value.constant is None else f"{value.constant!r}:{value.type}"

    def region(self, region: Region, indent: str) -> None:
        for op in region.ops:
            self.lines.append(indent + self.heading(op))
            for position, inner in enumerate(op.regions):
                if position and inner.ops:
                    self.lines.append(f"{indent}else")
                self.region(inner, indent + "  ")

    def heading(self, op: Op) -> str:
        words = [f"{', '.join(map(self.define, op.results))} ="] if op.results else []
        words.append(op.name)
        if op.name == "block":
            words.append(self.names.setdefault(op, f"^{len(self.names)}"))
        if op.name == "leave":
            words.append(self.names.get(op.target, "^?"))
        if op.operands:
            words.append(", ".join(map(self.use, op.operands)))
        words += [f"{key}={_attribute(value)}" for key, value in op.attrs.items()]
        if op.regions and op.body.params:
            words.append(f"as {', '.join(map(self.define, op.body.params))}")
        return " ".join(words)


def _attribute(value: Any) -> str:
    if not isinstance(value, bytes):
        return repr(value)
    import hashlib  # It is slow to import.

    return f"<{len(value)} bytes {hashlib.sha256(value).hexdigest()}>"
