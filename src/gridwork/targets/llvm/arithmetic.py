"""The IR's pure operations in LLVM, on scalars or on vectors.

No operand may make one trap or give poison: a lane that is switched off can hold anything.
"""

from __future__ import annotations

from typing import Any

from gridwork.core.dtypes import DType, bool_, f32, f64, i64
from gridwork.ir.nodes import Op, Value
from gridwork.targets.llvm.text import LIKELY, Code, Operand, literal, scalar_type, word
from gridwork.targets.rules import Rules

RULES = Rules()
rule = RULES.rule


class Arithmetic:
    """`trusts_ranges` is for code in which every thread that computes a value is one for which it was proved."""

    def __init__(self, code: Code, lanes: int = 0, trusts_ranges: bool = False, is_x86: bool = False) -> None:
        self.code = code
        self.lanes = lanes
        self.trusts_ranges = trusts_ranges
        self.is_x86 = is_x86

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>" if self.lanes else element

    def type(self, dtype: DType) -> str:
        return self.of(scalar_type(dtype))

    def constant(self, number: Any, dtype: DType) -> Operand:
        text = literal(number, dtype)
        return Operand(self.type(dtype), f"splat ({scalar_type(dtype)} {text})" if self.lanes else text)

    def apply(self, op: Op, operands: list[Operand]) -> Operand:
        return RULES[op.name](self, op, *operands)


def _sign(dtype: DType) -> str:
    return "s" if dtype.kind == "i" else "u"


@rule("add", "sub", "mul", "div")
def _field(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    dtype = op.result.type
    if dtype.is_float:
        return math.code.binary(f"f{op.name}", a, b)
    flag = f" n{_sign(dtype)}w" if math.trusts_ranges and "no_wrap" in op.attrs else ""
    return math.code.binary(op.name + flag, a, b)


@rule("neg")
def _negate(math: Arithmetic, op: Op, x: Operand) -> Operand:
    return math.code.emit(x.type, f"fneg {x}")


@rule("and", "or", "xor")
def _bitwise(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    return math.code.binary(op.name, a, b)


@rule("min", "max")
def _extreme(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    return math.code.call(a.type, f"llvm.{_sign(op.result.type)}{op.name}", a, b)


@rule("minimum", "maximum")
def _float_extreme(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    code, bits = math.code, op.result.type.unsigned
    if not math.is_x86 or any(value.constant is not None for value in op.operands):
        return code.call(a.type, f"llvm.{op.name}", a, b)
    # x86's instruction gives its second operand for a NaN or two zeros, so its two answers are merged as bits.
    # LLVM's blends have more latency, which counts in a reduction.
    beats = "fcmp olt" if op.name == "minimum" else "fcmp ogt"
    x, y = (
        code.convert("bitcast", code.select(code.compare(beats, *pair), *pair), math.type(bits))
        for pair in ((a, b), (b, a))
    )
    merged = code.binary("or", x, y)
    if op.name == "maximum":
        sign_of_both = code.binary("or", code.binary("and", x, y), math.constant(bits.signed.max, bits))
        merged = code.binary("and", merged, sign_of_both)
    return code.convert("bitcast", merged, a.type)


@rule("shl", "shr")
def _shift(math: Arithmetic, op: Op, a: Operand, count: Operand) -> Operand:
    code, dtype, fixed = math.code, op.result.type, op.operands[1].constant
    instruction = "shl" if op.name == "shl" else "ashr" if dtype.kind == "i" else "lshr"
    if fixed is not None and 0 <= fixed < dtype.bits:
        return code.binary(instruction, a, count)
    last = math.constant(dtype.bits - 1, dtype)
    if instruction == "ashr":
        return code.binary(instruction, a, code.call(a.type, "llvm.umin", count, last))
    shifted = code.binary(instruction, a, code.binary("and", count, last))
    return code.select(code.compare("icmp ule", count, last), shifted, math.constant(0, dtype))


@rule("floordiv", "mod")
def _divide(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    code, dtype, fixed = math.code, op.result.type, op.operands[1].constant
    zero, one = math.constant(0, dtype), math.constant(1, dtype)
    is_natural = "natural" in op.attrs
    if "near" in op.attrs:
        below = code.select(code.compare(f"icmp {_sign(dtype)}lt", a, b), a, code.binary("sub", a, b))
        return below if is_natural else code.select(code.compare("icmp slt", a, zero), code.binary("add", a, b), below)
    if (is_natural and math.trusts_ranges) or (fixed is not None and fixed > 0):
        return _floor_divide(math, op, a, b, is_natural)
    # 0 traps, and so does -1 with the least integer.
    by_zero = code.compare("icmp eq", b, zero)
    if dtype.kind == "u" or is_natural:
        result = _floor_divide(math, op, a, code.select(by_zero, one, b), is_natural)
    else:
        by_minus_one = code.compare("icmp eq", b, math.constant(-1, dtype))
        result = _floor_divide(math, op, a, code.select(code.binary("or", by_zero, by_minus_one), one, b), False)
        if op.name == "floordiv":
            result = code.select(by_minus_one, code.binary("sub", zero, a), result)
    return code.select(by_zero, zero, result)


def _floor_divide(math: Arithmetic, op: Op, a: Operand, b: Operand, is_natural: bool) -> Operand:
    code, dtype = math.code, op.result.type

    def in_integers() -> Operand:
        if is_natural or dtype.kind == "u":
            return code.binary("udiv", a, b)
        quotient, remainder = code.binary("sdiv", a, b), code.binary("srem", a, b)
        zero = math.constant(0, dtype)
        signs_differ = code.compare("icmp slt", code.binary("xor", remainder, b), zero)
        went_up = code.binary("and", signs_differ, code.compare("icmp ne", remainder, zero))
        return code.binary("add", quotient, code.convert("sext", went_up, a.type))

    def in_doubles() -> Operand:
        x, y = (code.convert(f"{_sign(dtype)}itofp", side, math.type(f64)) for side in (a, b))
        floor = code.call(x.type, "llvm.floor", code.binary("fdiv", x, y))
        whole = code.convert("fptosi", floor, math.type(i64))  # Out of range only in a lane that is switched off.
        return code.convert("trunc", code.emit(whole.type, f"freeze {whole}"), a.type)

    # Vector units have no integer division, but a double holds enough bits to round down to the right quotient.
    if not math.lanes or (dtype.bits < 64 and op.operands[1].constant is not None):
        quotient = in_integers()
    elif dtype.bits < 64 or all(_fits_a_double(value) for value in op.operands):
        quotient = in_doubles()
    else:
        bias = math.constant(2**51 if dtype.kind == "i" else 0, dtype)
        both = code.binary("or", code.binary("add", a, bias), code.binary("add", b, bias))
        small = code.call("i1", "llvm.vector.reduce.and", code.compare("icmp ult", both, math.constant(2**52, dtype)))
        quotient = code.either(small, in_doubles, lambda: _lane_by_lane(math, op, a, b), LIKELY)
    return quotient if op.name == "floordiv" else code.binary("sub", a, code.binary("mul", quotient, b))


def _fits_a_double(value: Value) -> bool:
    bounds = value.bounds if value.constant is None else [value.constant]
    return bounds is not None and max(map(abs, bounds)) < 2**51


def _lane_by_lane(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    """A call to a loop, since LLVM would write the division out once for each lane."""
    code, dtype = math.code, op.result.type
    name = f"divide_{dtype}"
    if name not in code.globals:
        inner = Code()
        with inner.counting(word(math.lanes), may_unroll=True) as lane:
            addresses = [inner.element(Operand("ptr", side), "i64", lane) for side in ("%a", "%b")]
            x, y = (inner.load("i64", address) for address in addresses)
            inner.store(
                _floor_divide(Arithmetic(inner), Op("floordiv", op.operands, [dtype]), x, y, False), addresses[0]
            )
        inner.do("ret void")
        code.globals[name] = inner.function(f"internal void @{name}(ptr %a, ptr %b) noinline nounwind optsize")
    slots = [code.scratch(a.type, number) for number in range(2)]
    for value, slot in zip((a, b), slots, strict=True):
        code.store(value, slot, 64)
    code.do(f"call void @{name}({slots[0]}, {slots[1]})")
    return code.load(a.type, slots[0], 64)


@rule("eq", "ne", "lt", "le", "inrange")
def _compare(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    dtype = op.operands[0].type
    if dtype.is_float:
        return math.code.compare(f"fcmp {'u' if op.name == 'ne' else 'o'}{op.name}", a, b)
    predicate = {"eq": "eq", "ne": "ne", "inrange": "ult"}.get(op.name) or _sign(dtype) + op.name
    return math.code.compare(f"icmp {predicate}", a, b)


@rule("select")
def _select(math: Arithmetic, op: Op, condition: Operand, a: Operand, b: Operand) -> Operand:
    return math.code.select(condition, a, b)


@rule("cast")
def _cast(math: Arithmetic, op: Op, x: Operand) -> Operand:
    source, target = op.operands[0].type, op.result.type
    type = math.type(target)
    if source.is_float and target.is_float:
        return math.code.convert("fpext" if target is f64 else "fptrunc", x, type)
    if target.is_float:
        return math.code.convert(f"{_sign(source)}itofp", x, type)
    if source.is_float:
        return _saturate(math, x, source, target)
    return math.code.convert(
        "trunc" if target.bits < source.bits else "sext" if source.kind == "i" else "zext", x, type
    )


def _saturate(math: Arithmetic, x: Operand, source: DType, target: DType) -> Operand:
    """Convert a float to an integer, saturating. LLVM's own way takes vectors apart lane by lane."""
    code = math.code
    converted = code.convert(f"fpto{_sign(target)}i", x, math.type(target))
    for predicate, edge, answer in (
        ("oge", target.max + 1, target.max),
        ("olt", target.min, target.min),
        ("uno", 0, 0),
    ):
        beyond = code.compare(f"fcmp {predicate}", x, math.constant(float(edge), source))
        converted = code.select(beyond, math.constant(answer, target), converted)
    return converted


@rule("bitcast")
def _bitcast(math: Arithmetic, op: Op, x: Operand) -> Operand:
    return math.code.convert("bitcast", x, math.type(op.result.type))


@rule("address")
def _address(math: Arithmetic, op: Op, pointer: Operand) -> Operand:
    return math.code.convert("ptrtoint", pointer, math.type(i64))


_LLVM_INTRINSICS = {
    "fused_multiply_add": "fma",
    "square_root": "sqrt",
    "magnitude": "fabs",
    "round_down": "floor",
    "round_up": "ceil",
    "round_towards_zero": "trunc",
    "round_to_even": "rint",
    "popcount": "ctpop",
    "maximum_number": "maximumnum",
    "minimum_number": "minimumnum",
}


@rule(*_LLVM_INTRINSICS)
def _intrinsic(math: Arithmetic, op: Op, *operands: Operand) -> Operand:
    return math.code.call(operands[0].type, f"llvm.{_LLVM_INTRINSICS[op.name]}", *operands)


@rule("leading_zeros", "trailing_zeros")
def _count_zeros(math: Arithmetic, op: Op, x: Operand) -> Operand:
    zero_is_poison = Operand("i1", literal(False, bool_))  # The language defines the count for 0, so LLVM must too.
    return math.code.call(x.type, "llvm.ctlz" if op.name == "leading_zeros" else "llvm.cttz", x, zero_is_poison)


@rule("f16_to_f32")
def _widen(math: Arithmetic, op: Op, bits: Operand) -> Operand:
    return math.code.convert("fpext", math.code.convert("bitcast", bits, math.of("half")), math.type(f32))


@rule("f32_to_f16", "f32_to_bf16")
def _narrow(math: Arithmetic, op: Op, x: Operand) -> Operand:
    narrow = math.code.convert("fptrunc", x, math.of("half" if op.name == "f32_to_f16" else "bfloat"))
    return math.code.convert("bitcast", narrow, math.of("i16"))


@rule("high_product")
def _high_product(math: Arithmetic, op: Op, a: Operand, b: Operand) -> Operand:
    x, y = (math.code.convert("sext" if op.result.type.kind == "i" else "zext", side, "i128") for side in (a, b))
    return math.code.convert(
        "trunc", math.code.binary("lshr", math.code.binary("mul", x, y), Operand("i128", "64")), "i64"
    )
