"""Read-only memory: constants, and textures."""

import ctypes
import itertools
import re

import numpy as np
import pytest

import gridwork as gw
from gridwork.runtime.cuda import textures as cuda_texture

RANDOM = np.random.default_rng(0)


def test_a_constant_is_a_copy_that_may_be_captured_or_passed(ctx):
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    captured = gw.constant(data.T)

    @gw.kernel
    def look_up(passed, out):
        i = gw.thread_idx.x
        chosen = captured[0] if i % 2 else captured[:, 1]
        out[i] = captured[i, 2], chosen[1], passed[i], (captured[i] * 2).sum()

    data[:] = -1
    for passed in (gw.constant([5, 6, 7, 8]), gw.constant(np.arange(9))[5:]):
        for _ in range(2):
            out = ctx.zeros((4, 4))
            look_up[1, 4](passed, out)
            assert out.numpy().tolist() == [[8, 5, 5, 24], [9, 4, 6, 30], [10, 5, 7, 36], [11, 4, 8, 42]]
    assert len(look_up.specializations) == 1
    with pytest.raises(IndexError, match="a constant"):
        look_up[1, 5](np.zeros(5, np.int64), np.zeros((5, 4), np.float32))


def test_a_constant_cannot_be_written():
    table = gw.constant([1, 2])

    def write_captured():
        table[0] = 1

    def write_passed(t):
        t[0] = 1

    with pytest.raises(gw.CompileError, match="cannot be written"):
        gw.kernel(write_captured)[1, 1]()
    with pytest.raises(gw.LaunchError, match="read-only"):
        gw.kernel(write_passed)[1, 1](table)


def test_captured_constants_use_the_constant_bank_while_they_fit(ctx):
    first, second = (gw.constant(np.arange(10_000, dtype=np.float32) + start) for start in (0, 1))

    @gw.kernel
    def look_up(index, out):
        out[0] = first[index] + first[index + 1] + second[index]

    out = np.zeros(1, np.float32)
    look_up[1, 1](7, out)
    assert out[0] == 7 + 8 + 8
    code = look_up.compile(7, out, target="cuda:sm_80").code
    assert (len(re.findall(r"ld\.const\.", code)), len(re.findall(r"ld\.global(\.nc)?\.[bf]32", code))) == (2, 1)


def reference(texels, place, filter, address):
    """The sample by its definition, with exact weights. `place` is in the order of the axes."""
    if not len(place):
        return texels

    def at(index):
        extent = len(texels)
        if address == "border" and not 0 <= index < extent:
            return 0 * reference(texels[0], place[1:], filter, address)
        mirrored = [*range(extent), *reversed(range(extent))][index % (2 * extent)]
        inside = {"wrap": index % extent, "mirror": mirrored}.get(address, np.clip(index, 0, extent - 1))
        return reference(texels[inside], place[1:], filter, address)

    if filter == "nearest":
        return at(int(np.floor(place[0])))
    below, weight = divmod(place[0] - 0.5, 1)
    return at(int(below)) * (1 - weight) + at(int(below) + 1) * weight


@gw.kernel
def sample_all(texture, places, out):
    i = gw.global_idx.x
    out[i] = texture.sample(*[places[i, axis] for axis in gw.unroll(range(gw.static(places.shape[1])))])


MODES = list(itertools.product(("linear", "nearest"), ("clamp", "border", "wrap", "mirror")))
SHAPES = [((5, 7), False), ((6,), False), ((3, 4, 5), False), ((4, 3, 4), True), ((5, 2), True), ((2, 3, 2, 1), True)]


@pytest.mark.parametrize(
    ("shape", "channels", "filter", "address"),
    [(*SHAPES[0], *mode) for mode in MODES] + [(*shape, *mode) for shape, mode in zip(SHAPES[1:], MODES, strict=False)],
)
def test_sampling(ctx, shape, channels, filter, address):
    texels = RANDOM.random(shape, np.float32)
    places = RANDOM.integers(-160, 320, (128, len(shape) - channels)) / 16
    places[:64] = RANDOM.integers(-16, 64, places[:64].shape) / 16
    out = np.zeros((128, shape[-1]) if channels else 128, np.float32)
    sample_all[2, 64](gw.Texture(texels, filter, address, channels=channels), places.astype(np.float32), out)
    expected = [reference(texels, place[::-1], filter, address) for place in places]
    np.testing.assert_allclose(out, expected, atol=0.01 if filter == "linear" else 0)


def test_weights_have_eight_bits_and_any_coordinate_is_safe(ctx):
    texture = gw.Texture(np.array([0, 256], np.uint16), ctx=ctx)
    places = np.array([[0.5], [0.6], [0.7], [1.4], [np.inf], [-1e30]], np.float32)
    out = np.zeros(6, np.float32)
    sample_all[1, 6](texture, places, out)
    assert out.tolist() == [0, 26, 51, 230, 256, 0]


def test_a_gpu_samples_in_hardware():
    texture, places = gw.Texture(np.zeros((2, 2)), ctx=gw.DeviceContext("cpu")), np.zeros((1, 2), np.float32)
    assert "tex.2d.v4.f32.f32" in sample_all.compile(texture, places, places[0], target="cuda:sm_80").code
    structures = cuda_texture._ArrayDescription, cuda_texture._Copy, cuda_texture._Resource, cuda_texture._Sampling
    assert list(map(ctypes.sizeof, structures)) == [40, 200, 144, 104]  # As in cuda.h.


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 2), {"filter": "cubic"}, "'linear', 'nearest', not 'cubic'"),
        ((2, 2), {"address": "repeat"}, "`address` is one of"),
        ((2, 3), {"channels": True}, "1, 2 or 4"),
        ((2, 2, 2, 2), {}, "1 to 3 dimensions"),
        ((0, 2), {}, "from 1 to"),
        ((131073,), {}, "from 1 to"),
    ],
)
def test_bad_textures(shape, options, message):
    with pytest.raises(gw.LaunchError, match=message):
        gw.Texture(np.zeros(shape), **options)


def test_a_texture_needs_one_coordinate_for_each_dimension(ctx):
    with pytest.raises(gw.CompileError, match="takes 2 coordinates, not 1"):
        sample_all[1, 1](gw.Texture(np.zeros((2, 2))), np.zeros((1, 1), np.float32), np.zeros(1))
