"""One thread's code, but for its collectives, which `lockstep.py` and `coroutines.py` add in their own ways.

Of the user's text, only the kernel's name gets into the C, and only as letters and digits after a prefix.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, f64
from gridwork.core.opencl_image import AT_THE_ROLL_CALL, ROLL_IS_TRIAL, STUCK, Image
from gridwork.core.target import MAX_THREADS_PER_BLOCK, WARP_SIZE
from gridwork.ir.nodes import CONSTANT, GLOBAL, LOCAL, SHARED, Function, Op, PointerType, Region, Value, walk
from gridwork.ir.ops import TERMINATORS, can_fail, carried_values, initial_values
from gridwork.passes.analyses.features import needed_features, only_rounded
from gridwork.targets.opencl import helpers, memory, soft_f64, text
from gridwork.targets.opencl.arithmetic import RULES
from gridwork.targets.opencl.runs import find_runs
from gridwork.targets.opencl.text import Lines, c_type, stored_type

_CONSTANT_BYTES = 60 * 1024  # OpenCL promises 64 KiB, of which the driver may want some.
_MOST_ARGUMENTS = 120  # OpenCL promises 1,024 bytes for them and the hidden ones.
_ROLL_STAMP = 1 << 30  # Even, and far from any turn's, since the first turn uses the odd side.
_ALIASING_TYPE = re.compile(r"\b((?:u?(?:char|short|int|long)|float|double)\d*)_any\b")


def holders(region: Region, is_wanted: Callable[[Op], bool]) -> set[Op]:
    """The operations that are wanted, and those that have one inside."""
    found: set[Op] = set()
    for op in region.ops:
        inside = set().union(*(holders(inner, is_wanted) for inner in op.regions))
        if inside or is_wanted(op):
            found |= inside | {op}
    return found


class Emitter:
    def __init__(self, function: Function) -> None:
        self.function, self.block = function, function.block  # A package also has code for any block.
        most = math.prod(self.block) if self.block else MAX_THREADS_PER_BLOCK
        self.slots = most + -most % WARP_SIZE
        self.top, self.code = Lines(), Lines()
        self.names: dict[Any, str] = {}
        self.declared: set[Value] = set()
        self.exchange_bytes = self.private_bytes = 0
        self._board: set[str] = set()
        self._helpers: dict[str, None] = {}
        self.hidden_names: set[str] = set()
        self._numbers = itertools.count()
        self._line = 0
        # A driver makes one widening multiplication of a size only if it sees that the size is narrow.
        self.small = function.limits.small if function.limits else ()
        self.narrowed = [*self._round_on_host(), *self.small]
        self.features = [name for name, _ in needed_features(function)]
        self.ops = ops = list(function.body.walk())
        self.runs = find_runs(function.body)
        self._uses = Counter(operand for op in ops for operand in op.operands)
        tables = [op for op in ops if op.name == "table"]
        self.tables, self.table_offsets = bytearray(), {}
        for data in dict.fromkeys(op.attrs["data"] for op in tables):
            self.table_offsets[data] = len(self.tables)
            self.tables += data + bytes(16 - len(data) % 16)
        # Constant memory is quickest where a warp reads one place, and slow where it does not.
        in_bank = len(self.tables) <= _CONSTANT_BYTES and all(op.attrs.get("in_bank") for op in tables)
        self._spaces = {
            GLOBAL: "global",
            SHARED: "local",
            LOCAL: "private",
            CONSTANT: "constant" if in_bank else "global",
        }

    # The program.

    def image(self) -> Image:
        parameters = list(self._parameters())
        x, y, z = map(self.block_dim, range(3))
        rank = f"(get_local_id(2) * {y} + get_local_id(1)) * {x} + " * ((y, z) != ("1", "1")) + "get_local_id(0)"
        self.top.add(f"const uint rank = {rank};")
        self.top.add("uint fault = 0;  // The first site that failed.")
        self._place_shared_memory()
        if "grid_sync" in self.features:
            self._call_roll()
        self.body()
        self.code.add("finish:;")
        if any(map(can_fail, self.ops)):
            sizes = [*(f"get_num_groups({axis})" for axis in range(3)), *map(self.block_dim, range(3))]
            memory.report_fault(self, "fault", "fault", [*sizes, *map(self.word, self.function.reported)])
        self.epilogue()
        hidden = {name: type for name, type in self.hidden_types().items() if name in self.hidden_names}
        parameters += [type + name for name, type in hidden.items()]
        entry = "kernel_" + re.sub(r"[^A-Za-z0-9]+", "_", self.function.name)[:48]
        lines = [
            *self._preamble(),
            *self._helpers,
            f"\n__attribute__((reqd_work_group_size{self.block}))" if self.block else "",
            *self.attributes(),
            f"kernel void {entry}(" + ",".join(f"\n    {parameter}" for parameter in parameters) + ")\n{",
            *self.top.lines,
            *self.code.lines,
            "}\n",
        ]
        sizes_in_bytes = self.exchange_bytes, self.private_bytes
        return Image(
            "\n".join(lines), entry, list(hidden), self.narrowed, self.features, *sizes_in_bytes, bytes(self.tables)
        )

    def body(self) -> None:
        self.plain(self.function.body.ops)

    def _call_roll(self) -> None:
        """No block goes on unless all are running. See `runtime/opencl/roll_call.py`."""
        self.need(helpers.ANY, helpers.ROLL_CALL)
        roll, blocks = self.hidden("roll"), " * ".join(self.index("num_groups", axis) for axis in range(3))
        self.code.add("bool goes_on = false;")
        with self.code.braces("if (rank == 0)"):
            self.code.add(f"uint blocks = {blocks}, present = gw_roll_call({roll}, blocks);")
            self.code.add(f"goes_on = present == blocks && !{roll}[{ROLL_IS_TRIAL}];")
            has_closed = f"present && present < blocks && !{roll}[{ROLL_IS_TRIAL}]"
            memory.report_fault(self, has_closed, str(STUCK), [str(AT_THE_ROLL_CALL), "present", "blocks"])
        # The other threads keep their room on the device until then.
        self.end_unless(f"gw_any({self.board('stamps')}, {_ROLL_STAMP}, goes_on)")

    def end_unless(self, condition: str) -> None:
        """Before the body, end the whole block unless this holds."""
        self.code.add(f"if (!{condition}) return;")

    def attributes(self) -> list[str]:
        return []

    def epilogue(self) -> None:
        """What follows the report of a noted fault."""

    def hidden_types(self) -> dict[str, str]:
        words = "global ulong *"
        tables = f"{self._spaces[CONSTANT]} uchar *restrict "
        return {
            "numbers": words,
            "workspace": "global uchar *",
            "tables": tables,
            "status": words,
            "printed": words,
            "number": "uint ",
            "shared": "local uint4 *",
            "roll": "volatile global uint *",
        }

    def _parameters(self) -> Iterator[str]:
        params = self.function.body.params
        are_many = len(params) + sum(value.type is GLOBAL for value in params) > _MOST_ARGUMENTS
        for index, value in enumerate(params):
            name = self.names[value] = f"p{index}"
            if value.type is GLOBAL:
                yield f"global uchar *buffer{index}"
            type, number = ("long", f"offset{index}") if value.type is GLOBAL else (stored_type(value.type), name)
            if index in self.small:
                type, number = "int", f"size{index}"
            if are_many:
                self.top.add(f"{type} {number} = *(global {type}_any *)({self.hidden('numbers')} + {index});")
            else:
                yield f"{type} {number}"
            if value.type is GLOBAL:
                self.top.add(f"global uchar *{name} = buffer{index} + offset{index};")
            elif index in self.small:
                self.top.add(f"long {name} = {number};")

    def _round_on_host(self) -> list[int]:
        """Make `f32`s of the parameters that are used only so, and list them: a Python float then needs no `f64`."""
        params, twins = self.function.body.params, {value: Value(f32) for value in only_rounded(self.function)}
        self.function.body.params = [twins.get(value, value) for value in params]
        for op in self.function.body.walk():
            op.operands = [twins.get(value, value) for value in op.operands]
        return [index for index, value in enumerate(params) if value in twins]

    def _place_shared_memory(self) -> None:
        """An array of a fixed size tells the compiler each address."""
        spans = [[value.constant for value in op.operands] for op in self.ops if op.name == "shared_at"]
        if any(None in span for span in spans):
            self.hidden("shared")
        elif spans:
            self.top.add(f"local uint4 shared[{max(-(-max(map(sum, spans)) // 16), 1)}];")

    def _preamble(self) -> Iterator[str]:
        yield "#pragma OPENCL FP_CONTRACT OFF"
        program = "\n".join([*self._helpers, *self.top.lines, *self.code.lines])
        if "f64" in self.features:
            yield from soft_f64.preamble(program)
        if "atomic64" in self.features:
            yield from (
                f"#pragma OPENCL EXTENSION cl_khr_int64_{kind}_atomics : enable" for kind in ("base", "extended")
            )
        if self._board:
            threads = math.prod(self.block) if self.block else f"({' * '.join(map(self.block_dim, range(3)))})"
            yield f"#define THREADS {threads}\n#define SLOTS {self.slots}  // Rounded up to whole warps."
        yield "// Memory may be viewed as more than one type."
        used = set(_ALIASING_TYPE.findall(program))
        yield from (f"typedef {type} __attribute__((may_alias)) {type}_any;" for type in sorted(used))

    def index(self, query: str, axis: int) -> str:
        return f"(uint)get_{query}({axis})"

    def block_dim(self, axis: int) -> str:
        return str(self.block[axis]) if self.block else self.index("local_size", axis)

    def lasting(self, name: str, declaration: str) -> str:
        """A variable that lasts as long as the thread."""
        self.top.add(f"{declaration};")
        return name

    def need(self, *helpers: str) -> None:
        self._helpers.update(dict.fromkeys(helpers))

    def hidden(self, name: str) -> str:
        self.hidden_names.add(name)
        return name

    def board(self, part: str) -> str:
        """Local memory through which threads exchange. Each part has two sides."""
        if part not in self._board:
            self._board.add(part)
            words = {"values": 2 * self.slots, "flags": self.slots // 2, "stamps": 4}[part]
            self.top.add(f"{'volatile ' * (part == 'stamps')}local uint {part}[{words}];")
            self.exchange_bytes += 4 * words
            if part == "stamps":
                self.top.add("if (rank == 0) stamps[0] = stamps[1] = stamps[2] = stamps[3] = 0;")
                self.top.add("barrier(CLK_LOCAL_MEM_FENCE);")
        return part

    # Values.

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def space(self, type: PointerType) -> str:
        return self._spaces[type]

    def operand(self, value: Value) -> str:
        if value.constant is None:
            return self.names[value]
        if isinstance(value.type, PointerType):
            return f"(({self.space(value.type)} uchar *)0)"
        return soft_f64.constant(value.constant) if value.type is f64 else text.literal(value.constant, value.type)

    def word(self, value: Value) -> str:
        """A value's bits, as an unsigned number."""
        operand = self.operand(value)
        return operand if value.type is bool_ else f"as_{c_type(value.type.unsigned)}({operand})"

    def halves(self, value: Value) -> list[str]:
        word = self.word(value)
        return [word] if value.type.bits <= 32 else [f"(uint){word}", f"(uint)({word} >> 32)"]

    def from_halves(self, dtype: DType, halves: list[str]) -> str:
        bits = halves[0] if dtype.bits <= 32 else f"upsample({halves[1]}, {halves[0]})"
        return f"as_{c_type(dtype)}({bits})" if dtype.is_float else f"({c_type(dtype)}){bits}"

    def typed(self, value: Value, name: str) -> str:
        if isinstance(value.type, PointerType):
            return f"{self.space(value.type)} uchar *{name}"
        return f"{c_type(value.type)} {name}"

    def declare(self, values: Iterable[Value]) -> None:
        """Make variables, for values that are assigned later or in an inner scope."""
        for value in values:
            if value not in self.declared:
                self.declared.add(value)
                self.names[value] = self.fresh("v")
                self.code.add(f"{self.typed(value, self.names[value])} = 0;")

    def define(self, value: Value, expression: str) -> None:
        if value in self.declared:
            self.code.add(f"{self.names[value]} = {expression};")
        else:
            self.names[value] = self.fresh("v")
            self.code.add(f"{self.typed(value, self.names[value])} = {expression};")

    def assign(self, receivers: list[Value], sources: list[Value]) -> None:
        """Assign all at once, since a receiver may also be a source."""
        pairs = [(self.names[a], self.operand(b), a) for a, b in zip(receivers, sources, strict=True)]
        pairs, spoiled = [pair for pair in pairs if pair[0] != pair[1]], {pair[0] for pair in pairs}
        copies = {}
        for _, source, receiver in pairs:
            if source in spoiled and source not in copies:
                copies[source] = self.fresh("old")
                self.code.add(f"{self.typed(receiver, copies[source])} = {source};")
        for name, source, _ in pairs:
            self.code.add(f"{name} = {copies.get(source, source)};")

    def outliving(self, ops: list[Op]) -> list[Value]:
        """The results of these operations that others use."""
        inside = Counter(operand for op in walk(ops) for operand in op.operands)
        return [value for op in ops for value in op.results if self._uses[value] > inside[value]]

    # Control flow.

    def plain(self, ops: list[Op]) -> None:
        """Emit operations among which no thread waits for another."""
        for op in ops:
            self.mark(op)
            if op.regions:
                self.nested(op, self.plain)
            elif op.name in TERMINATORS:
                getattr(self, f"on_{op.name}")(op)
            else:
                operands = list(map(self.operand, op.operands))
                if (expression := RULES[op.name](self, op, *operands)) is not None:
                    self.define(op.result, soft_f64.either(op, operands, expression))

    def mark(self, op: Op) -> None:
        if op.location and op.location.line != self._line:
            self._line = op.location.line
            self.code.add(f"// line {self._line}")

    def label(self, op: Op) -> str:
        return self.names.get(op) or self.names.setdefault(op, self.fresh("end"))

    def nested(self, op: Op, inner: Callable[[list[Op]], None]) -> None:
        """An `if`, a block or a loop as C's own. `inner` emits what is inside."""
        code = self.code
        if op.name == "if":
            condition, (then, otherwise) = self.operand(op.operands[0]), op.regions
            with code.braces(f"if ({condition})" if then.ops else f"if (!{condition})"):
                inner(then.ops or otherwise.ops)
            if then.ops and otherwise.ops:
                with code.braces("else"):
                    inner(otherwise.ops)
        elif op.name == "block":
            self.declare(op.results)
            with code.braces():
                inner(op.body.ops)
            code.add(f"{self.label(op)}:;")
        else:
            self.enter_loop(op)
            if unroll := op.attrs.get("unroll"):
                code.add(f"#pragma unroll {unroll}")
            with code.braces(f"while ({self.goes_on(op)})"):
                inner(op.body.ops)
            self.end_loop(op)

    def enter_loop(self, op: Op) -> None:
        for param, value in zip(op.body.params, op.operands[: op.name == "for"] + initial_values(op), strict=True):
            self.define(param, self.operand(value))

    def goes_on(self, op: Op) -> str:
        return f"{self.names[op.body.params[0]]} < {self.operand(op.operands[1])}" if op.name == "for" else "true"

    def end_loop(self, op: Op) -> None:
        for result, carried in zip(op.results, carried_values(op), strict=False):
            self.define(result, self.names[carried])

    def on_leave(self, op: Op) -> None:
        self.assign(op.target.results, op.operands)
        self.code.add(f"goto {self.label(op.target)};")

    def on_repeat(self, op: Op) -> None:
        loop = op.target
        self.assign(carried_values(loop), op.operands)
        if loop.name == "for":
            self.code.add(f"{self.names[loop.body.params[0]]} += {self.operand(loop.operands[2])};")

    def on_exit(self, op: Op) -> None:
        self.code.add("goto finish;")

    def on_unreachable(self, op: Op) -> None:
        self.on_exit(op)
