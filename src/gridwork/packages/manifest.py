"""Format 1 of a package's manifest. It names each field itself, so that the classes can change and the format not."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from gridwork.core import plan, structs
from gridwork.core.dtypes import BY_NAME, DType
from gridwork.core.errors import BarrierError
from gridwork.core.expression import Expression
from gridwork.core.tensor.annotations import DYNAMIC, Dim, PointerAnnotation, TensorType
from gridwork.ir.nodes import GLOBAL
from gridwork.packages import checking, contents


class Codec(NamedTuple):
    """How to dump and load one type. Both functions also take the package's code: bytes, or a `bytearray` to add to."""

    dump: Callable[[Any, Any], Any]
    load: Callable[[Any, Any], Any]


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise ValueError(f"{type(data).__name__} where {kinds[0].__name__} should be")
    return data


def _plain(*kinds: type, admits: Callable[[Any], Any] = lambda data: True) -> Codec:
    def load(data: Any, code: Any) -> Any:
        if not admits(_expect(data, *kinds)):
            raise ValueError(f"the value {data!r:.40}")
        return data

    return Codec(lambda value, code: value, load)


def _named(table: dict[str, Any]) -> Codec:
    def dump(value: Any, code: Any) -> str:
        return next(name for name, item in table.items() if item is value)

    return Codec(dump, lambda data, code: table[_expect(data, str)])


def _many(item: Codec, kind: Any = tuple) -> Codec:
    return Codec(
        lambda values, code: [item.dump(value, code) for value in (sorted(values) if kind is frozenset else values)],
        lambda data, code: kind(item.load(part, code) for part in _expect(data, list)),
    )


def _or_none(item: Codec) -> Codec:
    return Codec(*(lambda given, code, way=way: None if given is None else way(given, code) for way in item))


def _record(make: Callable[..., Any], /, **fields: Codec) -> Codec:
    return Codec(
        lambda value, code: {name: field.dump(getattr(value, name), code) for name, field in fields.items()},
        lambda data, code: make(
            **{name: field.load(_expect(data, dict)[name], code) for name, field in fields.items()}
        ),
    )


def _one_of(**cases: tuple[Any, Codec]) -> Codec:
    """The codec of a union, stored as [the case's name, the value]. The first case whose class fits is used."""

    def dump(value: Any, code: Any) -> Any:
        return next([name, codec.dump(value, code)] for name, (kind, codec) in cases.items() if isinstance(value, kind))

    def load(data: Any, code: Any) -> Any:
        name, value = _expect(data, list)
        return cases[_expect(name, str)][1].load(value, code)

    return Codec(dump, load)


def _later(codec: Callable[[], Codec]) -> Codec:
    return Codec(lambda value, code: codec().dump(value, code), lambda data, code: codec().load(data, code))


def _dump_image(image: bytes, code: bytearray) -> list[int]:
    code += image
    return [len(code) - len(image), len(image)]


def _load_image(data: Any, code: bytes) -> bytes:
    start, size = _many(_COUNT).load(data, code)
    if not 0 < size <= len(code) - start:
        raise ValueError("code that is outside the file")
    return code[start : start + size]


def _dump_step(step: tuple[Any, ...], code: Any) -> list[Any]:
    return [step[0], _STEP_TYPE.dump(step[1], code), *step[2:]]


def _load_step(data: Any, code: Any) -> tuple[Any, ...]:
    name, dtype, *operands = _expect(data, list)
    return _expect(name, str), _STEP_TYPE.load(dtype, code), *_many(_NUMBER).load(operands, code)


_TEXT, _FLAG, _NUMBER = _plain(str), _plain(bool), _plain(int, float, bool)
_NAME = _plain(str, admits=lambda text: text.isidentifier() and not keyword.iskeyword(text))
_COUNT = _plain(int, admits=lambda number: 0 <= number < 2**63)
_COUNTS = _many(_COUNT)
_VALUE: Codec = _one_of(
    tuple=(tuple, _many(_later(lambda: _VALUE))), plain=(object, _plain(str, int, float, bool, type(None)))
)

_DTYPE = _named(BY_NAME)
_STEP_TYPE = _named({**BY_NAME, "address": GLOBAL})
_FIELD_TYPE = Codec(
    lambda value, code: (_STRUCT_TYPE if value.kind == "V" else _DTYPE).dump(value, code),
    lambda data, code: (_STRUCT_TYPE if type(data) is dict else _DTYPE).load(data, code),
)
_STRUCT_FIELD = _record(structs.Field, name=_TEXT, dtype=_FIELD_TYPE, offset=_COUNT, shape=_COUNTS)
_STRUCT_TYPE: Codec = _record(structs.anonymous, fields=_many(_STRUCT_FIELD), itemsize=_COUNT)
_ELEMENT = _one_of(struct=(structs.StructType, _STRUCT_TYPE), number=(DType, _DTYPE))
_EXTENT = _one_of(size=(int, _COUNT), dim=(Dim, _record(Dim, name=_TEXT)), any=(object, _named({"any": DYNAMIC})))
_TYPE: Codec = _one_of(
    tensor=(TensorType, _record(TensorType, dtype=_ELEMENT, extents=_many(_EXTENT))),
    pointer=(PointerAnnotation, _record(PointerAnnotation, dtype=_ELEMENT)),
    number=(DType, _DTYPE),
    weak=(type, _named({"int": int, "float": float, "complex": complex})),
    fixed=(contents.Fixed, _record(contents.Fixed, value=_VALUE)),
    struct=(
        contents.Struct,
        _record(contents.Struct, keys=_or_none(_many(_NAME)), fields=_many(_later(lambda: _TYPE))),
    ),
)
_KIND = _plain(str, admits=("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY").__contains__)
_PARAMETER = _record(contents.Parameter, name=_NAME, kind=_KIND, type=_TYPE, is_optional=_FLAG, default=_many(_VALUE))

_EXPRESSION = _record(Expression, steps=_many(Codec(_dump_step, _load_step)))
_EXPRESSIONS = _many(_EXPRESSION)
_GUARD = Codec(
    lambda guard, code: [_EXPRESSION.dump(guard[0], code), guard[1]],
    lambda data, code: (_EXPRESSION.load(_expect(data, list)[0], code), _NUMBER.load(data[1], code)),
)
_ERRORS = {name: item for name, item in vars(builtins).items() if isinstance(item, type) and name.endswith("Error")}
_ERRORS["BarrierError"] = BarrierError
_FIELD = _record(plan.Field, dtype=_DTYPE, conversion=_TEXT, spec=_TEXT)
_PIECE = _one_of(text=(str, _TEXT), field=(plan.Field, _FIELD), expression=(Expression, _EXPRESSION))
_SITE = _record(lambda **site: plan.Site(**site, location=None), error=_or_none(_named(_ERRORS)), message=_many(_PIECE))
_ALLOCATIONS = _many(
    _record(lambda **fields: plan.Allocation(**fields, location=None), extents=_EXPRESSIONS, itemsize=_COUNT)
)
_TENSOR_MAP = _record(
    plan.TensorMap,
    dtype=_DTYPE,
    box=_COUNTS,
    swizzle=_plain(int, admits=(0, 32, 64, 128).__contains__),
    rounds_to_tf32=_FLAG,
    is_usable=_EXPRESSION,
    offset=_EXPRESSION,
    shape=_EXPRESSIONS,
    strides=_EXPRESSIONS,
)
_BASE = _one_of(parameter=(int, _COUNT), workspace=(Expression, _EXPRESSION))
_PLAN = _record(
    plan.LaunchPlan,
    name=_plain(str, admits=re.compile(r"\w+", re.ASCII).fullmatch),
    parameters=_many(_or_none(_DTYPE)),
    written=_many(_COUNT, frozenset),
    exposed=_many(_COUNT, frozenset),
    guards=_many(_GUARD),
    limits=_or_none(_record(plan.Limits, small=_COUNTS, block=_COUNTS)),
    shared=_ALLOCATIONS,
    shared_bytes=_EXPRESSION,
    workspace=_or_none(
        _record(plan.Workspace, allocations=_ALLOCATIONS, zeroed_bytes=_EXPRESSION, total_bytes=_EXPRESSION)
    ),
    needs_residency=_FLAG,
    starts_early=_FLAG,
    spins=_FLAG,
    sites=_many(_SITE),
    reported=_COUNTS,
    prints=_FLAG,
    loops=_or_none(_many(_EXPRESSIONS)),
    max_threads=_or_none(_COUNT),
    cluster=_plain(int, admits=range(1, 9).__contains__),
    tensor_maps=_many(_record(plan.PlacedMap, map=_TENSOR_MAP, base=_BASE)),
)
_VARIANT = _record(
    contents.Variant,
    machine=_COUNT,
    absent=_many(_NAME),
    outline=_many(_one_of(number=(str, _TEXT), strides=(tuple, _many(_or_none(_COUNT))))),
    block=_or_none(_COUNTS),
    plan=_PLAN,
    binary=_record(plan.Binary, image=Codec(_dump_image, _load_image), scratch_bytes=_COUNT, work_bytes=_COUNT),
)
_ENTRY = _record(
    contents.Entry, name=_NAME, parameters=_many(_PARAMETER), max_threads=_or_none(_COUNT), variants=_many(_VARIANT)
)
_MACHINE = _record(contents.Machine, kind=_TEXT, arch=_TEXT, platform=_TEXT, features=_many(_TEXT))
_CONTENTS = _record(contents.Contents, machines=_many(_MACHINE), kernels=_many(_ENTRY))

dump = _CONTENTS.dump


def load(data: Any, code: bytes) -> contents.Contents:
    found = _CONTENTS.load(data, code)
    checking.expect_consistent(found)
    return found
