import itertools
import math

import numpy as np
import pytest
from helpers import on_device

import gridwork as gw

STREAMS = np.arange(70)


def words(seed, stream, offset=0):
    """Philox4x32-10 in plain Python."""
    for counter in itertools.count(offset):
        c = [counter % 2**32, (counter >> 32) % 2**32, stream % 2**32, stream >> 32]
        for step in range(10):
            keys = (seed + step * 0x9E3779B9) % 2**32, ((seed >> 32) + step * 0xBB67AE85) % 2**32
            (high0, low0), (high1, low1) = divmod(c[0] * 0xD2511F53, 2**32), divmod(c[2] * 0xCD9E8D57, 2**32)
            c = [high1 ^ c[1] ^ keys[0], low1, high0 ^ c[3] ^ keys[1], low0]
        yield from c


def first_words(count, *arguments):
    return list(itertools.islice(words(*arguments), count))


@gw.kernel
def fill(draw, out, *arguments):
    rng = gw.random.Philox(7, gw.global_idx.x)
    if gw.global_idx.x < len(out):
        for i in range(out.shape[1]):
            out[gw.global_idx.x, i] = draw(rng, *arguments)


def drawn(draw, *arguments, dtype=np.int64, shape=(256, 40)):
    out = np.zeros(shape, dtype)
    fill[gw.ceildiv(len(out), 64), 64](draw, out, *arguments)
    return out


def test_random123_known_answers(ctx):
    def block(seed, stream, offset):
        rng = gw.random.Philox(seed, stream, offset)
        return rng.u32(), rng.u32(), rng.u32(), rng.u32()

    seeds = np.array([0, 2**64 - 1, 0x299F31D0_A4093822], np.uint64)
    streams = np.array([0, 2**64 - 1, 0x03707344_13198A2E], np.uint64)
    offsets = np.array([0, 2**64 - 1, 0x85A308D3_243F6A88], np.uint64)
    assert on_device(block, seeds, streams, offsets, width=4).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ]


def test_words_and_uniforms_in_a_loop(ctx):
    expected = np.array([first_words(11, 7, stream) for stream in range(70)])
    np.testing.assert_array_equal(drawn(lambda rng: rng.u32(), shape=(70, 11)), expected)
    uniforms = drawn(lambda rng: rng.uniform(), dtype=np.float32, shape=(70, 11))
    np.testing.assert_array_equal(uniforms, (expected >> 8) * 2.0**-24)


def test_threads_that_draw_different_amounts(ctx):
    def skip(rng, count):
        for _ in range(count):
            rng.u32()

    def draw(stream):
        rng = gw.random.Philox(2**40 + 5, stream, offset=2**32 - 2)
        before = rng.offset
        if stream % 3:
            skip(rng, stream)
        return rng.u32(), rng.offset - before

    skipped = [stream if stream % 3 else 0 for stream in range(70)]
    expected = [[first_words(n + 1, 2**40 + 5, stream, 2**32 - 2)[n], n // 4 + 1] for stream, n in enumerate(skipped)]
    assert on_device(draw, STREAMS, width=2).tolist() == expected


def test_setting_the_offset_starts_afresh(ctx):
    def draw(stream):
        rng = gw.random.Philox(-1, stream)
        rng.normal()
        rng.offset = 9
        return rng.u32()

    assert on_device(draw, STREAMS).tolist() == [next(words(2**64 - 1, stream, 9)) for stream in range(70)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal(ctx, dtype):
    got = drawn(lambda rng: rng.normal(), dtype=dtype)
    bits = np.array([first_words(40, 7, stream) for stream in range(8)])
    pairs = np.sqrt(-2 * np.log((bits[:, ::2] + 0.5) / 2**32)) * np.exp(2j * np.pi * bits[:, 1::2] / 2**32)
    np.testing.assert_allclose(got[:8], pairs.view(np.float64), atol=100 * np.finfo(dtype).eps)

    cumulative = np.array([(1 + math.erf(x / math.sqrt(2))) / 2 for x in np.sort(got.ravel())])
    assert abs(cumulative - np.linspace(0, 1, got.size)).max() < 1.63 / math.sqrt(got.size)  # Kolmogorov, at 1%.


def draw_integer(rng, n):
    return rng.integers(n)


@pytest.mark.parametrize("n", [3, 3 * 2**30, 3 * 2**32, 3 * 2**61])
def test_integers_are_unbiased(ctx, n):
    """Without rejection, a remainder would favour the first third of some ranges, and a product the multiples of 3."""
    got = drawn(draw_integer, n).ravel()
    assert got.min() >= 0 and got.max() < n
    for classes in (got % 3, got // (n // 3)):
        np.testing.assert_allclose(np.bincount(classes) / got.size, [1 / 3] * 3, atol=0.02)


def test_integers_with_a_constant_bound(ctx):
    assert set(drawn(lambda rng: rng.integers(6) + 10 * rng.integers(1)).ravel()) == set(range(6))


@pytest.mark.parametrize("n", [0, -5])
def test_an_empty_range_is_an_error(ctx, n):
    with pytest.raises(ValueError, match="needs an `n` from 1"):
        drawn(draw_integer, n)
        ctx.synchronize()


def test_a_float_seed_is_refused():
    with pytest.raises(gw.CompileError, match=r"`seed` in `gw\.random\.Philox` needs an integer"):
        on_device(lambda x: gw.random.Philox(x, 0).u32(), [0.5])


def test_a_generator_on_the_host_is_explained():
    with pytest.raises(gw.Error, match="only inside a kernel"):
        gw.random.Philox(1, 0)
