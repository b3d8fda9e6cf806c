"""Every kind of argument, and the annotations that check them."""

import array
import ctypes
import dataclasses
import enum
import functools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import gridwork as gw

N = gw.Dim("N")


@gw.kernel
def twice(out, x):
    for i in gw.grid.range(x.size):
        out.flat[i] = 2 * x.flat[i]


@gw.kernel
def store(out, value):
    out[0] = value


def misaligned(values):
    shifted = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    shifted[:] = values
    return shifted


VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: x[1::2, ::3],
    "column": lambda x: x[:, 2],
    "single column": lambda x: x[:, 2:3],
    "empty": lambda x: x[:0],
    "no columns": lambda x: x[:, 3:3],
    "0-d": lambda x: x[2, 3, ...],
    "new axis": lambda x: x[:, None],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_and_written_as_numpy_does(ctx, view):
    x = np.arange(42, dtype=np.float32).reshape(6, 7)
    out, expected = np.full_like(x, -1), np.full_like(x, -1)
    twice[2, 32](view(out), view(x))
    view(expected)[...] = 2 * view(x)
    np.testing.assert_array_equal(out, expected)


def test_broadcast_and_overlapping_inputs(ctx):
    row = np.arange(7, dtype=np.float32)
    for x in (np.broadcast_to(row, (3, 7)), np.lib.stride_tricks.sliding_window_view(row, 3)):
        out = np.zeros(x.shape, np.float32)
        twice[2, 32](out, x)
        np.testing.assert_array_equal(out, 2 * x)


def test_every_element_type(ctx):
    @gw.kernel
    def reverse(*pairs):
        for out, x in pairs:
            out[gw.thread_idx.x] = x[2 - gw.thread_idx.x]

    small = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    pairs = [(np.zeros(3, kind), np.array([0, 1, 3]).astype(kind)) for kind in [*"?bhiqlBHIQLefdFD", *small]]
    reverse[1, 3](*pairs)
    for out, x in pairs:
        assert out.tolist() == x[::-1].tolist(), x.dtype


def test_arrays_may_alias(ctx):
    @gw.kernel
    def carry(out, x):
        for i in range(len(out)):
            out[i] = x[i] + 1
            out[i] += x[i]

    for pick in (lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[::-1], x), lambda x: (x[::2], x[1::2])):
        actual, expected = np.arange(10), np.arange(10)
        carry[1, 1](*pick(actual))
        carry.__wrapped__(*pick(expected))
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("awkward", [lambda x: x.astype(x.dtype.newbyteorder()), misaligned], ids=["swapped", "odd"])
def test_byte_swapped_and_misaligned_arrays(ctx, awkward):
    values = np.arange(9, dtype=np.float32)
    out, x = awkward(values * 0), awkward(values)
    twice[1, 32](out[::-1], x)
    np.testing.assert_array_equal(out, 2 * values[::-1])
    twice[1, 32](x, x[:])
    np.testing.assert_array_equal(x, 2 * values)
    with pytest.raises(gw.LaunchError, match=r"`out` and `x` overlap"):
        twice[1, 32](x[1:], x[:-1])
    x.flags.writeable = False
    with pytest.raises(gw.LaunchError, match="`out`, which is read-only"):
        twice[1, 32](x, out)


def test_fields_of_a_packed_record_array(ctx):
    records = np.zeros(5, [("tag", "u1"), ("a", "f4"), ("b", "f4")])
    records["tag"], records["a"] = 9, np.arange(5)
    twice[1, 32](records["b"], records["a"])
    assert records.tolist() == [(9, i, 2 * i) for i in range(5)]


def test_a_read_only_array_is_read_but_not_written(ctx):
    @gw.kernel
    def bump_either(a, b, which):
        gw.atomic.add(a[1:] if which else b[1:], 0, 1)

    frozen, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    frozen.flags.writeable = False
    twice[1, 32](out, frozen)
    assert out.tolist() == [0, 2, 4, 6]
    with pytest.raises(gw.LaunchError, match="writes to `out`, which is read-only"):
        twice[1, 32](frozen, out)
    with pytest.raises(gw.LaunchError, match="writes to `b`, which is read-only"):
        bump_either[1, 1](out, frozen, False)
    assert frozen.tolist() == [0, 1, 2, 3]


def test_the_buffer_protocol(ctx):
    out = array.array("f", [0, 0, 0])
    twice[1, 32](out, b"\1\2\3")
    assert out.tolist() == [2, 4, 6]
    raw = bytearray(6)
    twice[1, 32](memoryview(raw)[::2], out)
    assert list(raw) == [4, 0, 8, 0, 12, 0]
    with pytest.raises(gw.LaunchError, match="read-only"):
        twice[1, 32](b"abc", out)


def test_numpy_subclasses(ctx, tmp_path):
    mapped = np.memmap(tmp_path / "numbers", np.float32, "w+", shape=(3,))
    twice[1, 32](mapped, np.ones(3, np.float32))
    assert mapped.tolist() == [2, 2, 2]


def test_scalars_arrive_exactly(ctx):
    @gw.kernel
    def store_each(outs, values):
        for out, value in zip(outs, values):  # noqa: B905
            out[0] = value

    values = (
        *(True, -(2**63), 2**64 - 1, 0.1, -math.inf, 1.5 - 0.1j, np.True_, np.int8(-128), np.uint8(255), np.int16(-7)),
        *(np.uint32(2**32 - 1), np.uint64(2**63 + 1), np.float16(0.1), ml_dtypes.bfloat16(0.1), np.float32(0.1)),
        *(np.float64(0.1), np.complex64(0.1 + 2j), ml_dtypes.float8_e4m3fn(1.5)),
    )
    outs = tuple(np.zeros(1, np.asarray(value).dtype) for value in values)
    store_each[1, 1](outs, values)
    assert [out[0] for out in outs] == list(values)


def test_scalar_annotations_convert(ctx):
    @gw.kernel
    def convert(out, a: gw.f16, b: gw.u8, c: float, d: int, e: bool, f: gw.f32, g: np.float32):
        out[0], out[1], out[2], out[3], out[4], out[5], out[6] = a, b + b, c / 2, d, e, f, g

    out = np.zeros(7)
    convert[1, 1](out, 65500.0, 200, 3, np.int8(-3), 1, 1e300, 0.1)
    assert out.tolist() == [65504, 144, 1.5, -3, 1, math.inf, np.float32(0.1)]
    for place, bad, message in [
        (1, 256, "`b` is 256, which does not fit in u8"),
        (1, 1.0, "`b` must be u8, but it is a float"),
        (2, 1j, "`c` must be float"),
        (3, 2**64, "`d` is .* does not fit in 64 bits"),
        (3, "3", "`d` must be int, but it is a str"),
        (4, 2, "`e` must be bool"),
        (5, out, "`f` must be f32"),
    ]:
        values = [1.0, 1, 1.0, 1, True, 1.0, 1.0]
        values[place] = bad
        with pytest.raises(gw.LaunchError, match=message):
            convert[1, 1](out, *values)


class Point(NamedTuple):
    x: float
    y: gw.f32


class Mode(enum.IntEnum):
    ADD = 1
    SUBTRACT = 2


@dataclasses.dataclass
class Scene:
    heights: np.ndarray
    origin: Point
    mode: Mode = Mode.ADD
    name: str = "hills"

    @gw.kernel
    def lift(self, by=10):
        self.heights[gw.thread_idx.x] += by * (self.origin.x if self.mode == Mode.ADD else -self.origin.y)


def test_structs_of_arrays_and_numbers(ctx):
    scene = Scene(np.zeros(2), Point(1, 2))
    scene.lift[1, 2]()
    scene.origin, scene.mode = Point(7.5, 3), Mode.SUBTRACT
    scene.lift[1, 2](by=100)
    assert scene.heights.tolist() == [-290, -290]
    assert len([found for found in Scene.lift.specializations if found.target.startswith(ctx.device.kind)]) == 1
    with pytest.raises(gw.LaunchError, match=r"`self.origin.y` must be f32"):
        Scene(np.zeros(2), Point(1, None)).lift[1, 2]()


def test_struct_annotations_are_checked_and_suffice_to_compile(ctx):
    @gw.kernel
    def combine(out: gw.Tensor[gw.f64, 1], /, at: Point, pair: tuple[gw.u8, Point], more: tuple[gw.i8, ...] = (1, 2)):
        out[0] = at.x + pair[1].y + (pair[0] + pair[0]) + sum(more)

    out, point = np.zeros(1), Point(0.5, 1000)
    combine.compile(target=ctx, block=1)
    combine[1, 1](out, point, (200, point))
    assert out[0] == 0.5 + 1000 + 144 + 3 and len(combine.specializations) == 1
    for args, message in [
        (((1, 2), (1, point)), "`at` must be a Point, but it is a tuple"),
        ((point, (1,)), "`pair` must be a tuple of 2"),
        ((point, (1, 2)), r"`pair\[1\]` must be a Point"),
        ((point, (1, point), (1, 2, 300)), r"`more\[2\]` is 300"),
    ]:
        with pytest.raises(gw.LaunchError, match=message):
            combine[1, 1](out, *args)


def test_a_decorated_function_takes_its_wrappers_arguments(ctx):
    def plain(out, value: gw.u8):
        out[0] = value

    @functools.wraps(plain)
    def passing_all(*args, **kwargs):
        plain(*args, **kwargs)

    @functools.wraps(plain)
    def passing_five(out):
        plain(out, 5)

    out = np.zeros(2)
    gw.kernel(passing_all)[1, 1](out, value=4)
    gw.kernel(passing_five)[1, 1](out[1:])
    assert out.tolist() == [4, 5]
    with pytest.raises(gw.LaunchError, match="`value` is 256"):
        gw.kernel(passing_all)[1, 1](out, 256)


def test_keywords_defaults_and_variable_arguments(ctx):
    @gw.kernel
    def total(out, /, a, b=10, *rest, scale=1, **named):
        out[0] = (a + b + sum(rest) + sum(named.values())) * scale

    out = np.zeros(1, np.int64)
    for args, kwargs, expected in [
        ((1,), {}, 11),
        ((), {"b": 2, "a": 1}, 3),
        ((1, 2, 3, 4), {"scale": 2}, 20),
        ((1,), {"grid": 100, "self": 1000}, 1111),
    ]:
        total[1, 1](out, *args, **kwargs)
        assert out[0] == expected


def test_compile_time_arguments(ctx):
    @gw.kernel
    def apply(out, function, dtype, how, bias, scope, layout, times: gw.Static[int]):
        value = dtype(function(200)) if how == "cast" else 0
        for _ in gw.unroll(range(times)):
            value += 1
        out[0] = value + (0 if bias is None else bias) + scope.size + layout(1, 1)

    out, layout = np.zeros(1, np.int64), gw.Layout.row_major(2, 3)
    for _ in range(2):
        apply[1, 1](out, lambda v: v + 100, gw.u8, "cast", None, gw.block, layout, 2)
        assert out[0] == 44 + 2 + 1 + 4
        apply[1, 1](out, functools.partial(max, 300), np.int16, "cast", 1000, gw.thread, layout, np.int64(3))
        assert out[0] == 1308
    assert len(apply.specializations) == 2


def test_equal_static_values_of_other_types_are_told_apart(ctx):
    @gw.kernel
    def kind(out, value: gw.Static):
        out[0] = 1 if isinstance(value, bool) else 2 if isinstance(value, int) else 3

    out = np.zeros(3)
    for place, value in enumerate([True, 1, 1.0]):
        kind[1, 1](out[place:], value)
    assert out.tolist() == [1, 2, 3]


def test_tensor_annotations(ctx):
    @gw.kernel
    def project(points: gw.Tensor[gw.f32, N, 3], depth: gw.Tensor[gw.f32, N], bias: gw.Tensor[gw.f32] | None = None):
        gw.static_assert(points.shape[1] == 3, "the extent is static")
        for i in gw.grid.range(len(depth)):
            depth[i] = points[i, 2] + (0 if bias is None else bias.flat[0])

    points, depth = np.arange(15, dtype=np.float32).reshape(5, 3), np.zeros(5, np.float32)
    project[1, 32](points, depth)
    assert depth.tolist() == [2, 5, 8, 11, 14]
    project[1, 32](np.asfortranarray(points), depth, np.ones((1, 1), np.float32))
    assert depth.tolist() == [3, 6, 9, 12, 15]
    for args, message in [
        ((points, depth[:4]), "Dimension 0 of the argument `depth` is 4, but N is 5, from dimension 0 of `points`"),
        ((points[:, :2], depth), "Dimension 1 of the argument `points` is 2, but .* says 3"),
        ((points, depth.astype("d")), r"`depth` must be Tensor\[f32, N\], but it has type f64"),
        ((depth, depth), r"`points` must be .* shape \(5,\)"),
        ((points, 1.0), "`depth` must be Tensor.*a float"),
        ((points, None), "`depth` must be Tensor.*None"),
        ((points, depth, depth.astype("i")), "`bias` must be"),
    ]:
        with pytest.raises(gw.LaunchError, match=message):
            project[1, 32](*args)


def test_annotations_may_be_strings(ctx):
    width = 2

    @gw.kernel
    def first(out: "gw.Tensor[gw.f64, width]", value: "gw.u8", note: "NotImported" = None):  # noqa: F821
        out[0] = value + value

    out = np.zeros(2)
    first[1, 1](out, 200)
    assert out[0] == 144
    with pytest.raises(gw.LaunchError, match="says 2"):
        first[1, 1](np.zeros(3), 200)


@dataclasses.dataclass
class Chain:
    following: object = None


def endless_chain():
    chain = Chain()
    chain.following = chain
    return chain


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2], r"`value` is a list.*np.array"),
        ({"a": 1}, "`value` is a dict"),
        (object(), "`value` is an object"),
        ((1, [2]), r"`value\[1\]` is a list"),
        (np.array(["a"]), "`value` cannot be used: its elements are <U1"),
        (np.array([None]), "`value` cannot be used: its elements are object"),
        (np.zeros(1, "M8[s]"), "`value` cannot be used: its elements are datetime64"),
        (np.timedelta64(1, "s"), "`value` is a timedelta64"),
        (ctypes.pointer(ctypes.c_int()), "`value` cannot be used: its buffer's format"),
        (np.ma.zeros(3), "masked array"),
        (-(2**63) - 1, "does not fit in 64 bits"),
        pytest.param(10**5000, "does not fit in 64 bits", id="huge"),
        (tuple(range(1000)), "the limit is 480"),
        (endless_chain(), "`value.following.*nested"),
    ],
)
def test_a_bad_argument_is_named(value, message):
    with pytest.raises(gw.LaunchError, match=message):
        store[1, 1](np.zeros(1), value)


def test_a_wrong_count_of_arguments_is_named():
    out = np.zeros(1)
    for args, kwargs, message in [
        ((out,), {}, "missing.*'value'"),
        ((out, 1, 2), {}, "too many"),
        ((out, 1), {"valeu": 1}, "'valeu'"),
        ((out, 1), {"value": 1}, "multiple values"),
    ]:
        with pytest.raises(gw.LaunchError, match=rf"`store\(out, value\)`.*{message}"):
            store[1, 1](*args, **kwargs)
