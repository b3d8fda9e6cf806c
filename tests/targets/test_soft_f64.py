"""An OpenCL device with no `f64` gives the bits that the CPU does."""

import itertools
import math

import numpy as np
import pytest

import gridwork as gw

pytestmark = pytest.mark.no_ptxas
INTEGERS = gw.i8, gw.u8, gw.i32, gw.u32, gw.i64, gw.u64


@pytest.fixture
def lacking(opencl, pretend):
    pretend(features=opencl.device.features - {"f64"})
    return opencl


@gw.kernel
def everything(x, y, z, floats, integers):
    for i in gw.grid.range(len(x)):
        a, b, c, bits = x[i], y[i], z[i], gw.bitcast(x[i], gw.i64)
        results = a + b, a - b, a * b, a / b, gw.fma(a, b, c), np.sqrt(a), -a, abs(a), np.fmin(a, b), np.fmax(a, b)
        results += np.floor(a), np.ceil(a), np.trunc(a), np.rint(a), gw.f32(a), gw.bitcast(gw.u32(bits), gw.f32)
        results += gw.f64(bits), gw.f64(gw.u64(bits)), gw.f64(gw.i32(bits)), a * 0.1
        for k, result in gw.unroll(enumerate(results)):
            floats[i, k] = result
        for k, result in gw.unroll(enumerate([a == b, a != b, a < b, a <= b, *[kind(a) for kind in INTEGERS]])):
            integers[i, k] = gw.i64(result)


def operands(count):
    random = np.random.default_rng(0)
    edges = [0, 5e-324, 2.0**-1022, 2.0**-149, 0.5, 1, 1 + 2.0**-52, 1.5, 2.5, 255.5, 2**31, 2**52 - 0.5, 2.0**63]
    edges += [2.0**64, 2.0**128, 1.7976931348623157e308, math.inf, math.nan]
    special = np.array(list(itertools.product([*edges, *(-edge for edge in edges)], repeat=3))).T
    any_bits = random.integers(0, 2**64, (3, count), np.uint64).view(np.float64)
    near = random.normal(size=(3, count)) * 2.0 ** random.integers(-66, 66, (3, count))
    few_digits = (near.view(np.int64) & -1 << random.integers(20, 52, (3, count))).view(np.float64)  # These make ties.
    cancelling = np.stack([*near[:2], -near[0] * near[1] * (1 + random.integers(-2, 3, count) * 2.0**-52)])
    subnormal = cancelling * [[2.0**-530], [2.0**-530], [2.0**-1060]]
    return np.concatenate([special, any_bits, near, few_digits, cancelling, subnormal], axis=1)


def test_each_operation_is_rounded_correctly(lacking):
    inputs, results = operands(20_000), []
    for ctx in (lacking, gw.DeviceContext("cpu")):
        floats, integers = np.zeros((inputs.shape[1], 20)), np.zeros((inputs.shape[1], 10), np.int64)
        everything[gw.AUTO, 64, ctx](*inputs, floats, integers)
        floats[np.isnan(floats)] = math.nan
        if not lacking._queue.processor.handle.single_fp_config & lacking._queue.cl.device_fp_config.DENORM:
            floats[:, 14:16] *= ~(abs(floats[:, 14:16]) < 2.0**-126)
        results.append(np.hstack([floats.view(np.int64), integers]))
    wrong = np.argwhere(results[0] != results[1])
    assert not len(wrong), f"columns {set(wrong[:, 1].tolist())}, first for {inputs[:, wrong[0, 0]].tolist()}"


def test_what_brings_f64_along_unasked(lacking):
    wide = np.linspace(-3, 3, 50)
    np.testing.assert_array_equal(lacking.tensor(wide, gw.f32).numpy(), wide.astype(np.float32))
    half = wide.astype(np.float16)
    np.testing.assert_array_equal((lacking.tensor(half) * 0.1).numpy(), half * 0.1)
    integers = lacking.tensor(np.array([3, 2**40 + 2**32 + 1, -(2**62)]))
    assert integers.astype(gw.bf16).numpy().astype(np.float64).tolist() == [3, 2**40 + 2**33, -(2**62)]
    assert gw.ops.mean(integers[:2]).numpy() == (2**40 + 2**32 + 4) / 2


def test_math_and_atomics(lacking):
    if "atomic64" not in lacking.device.features:
        pytest.skip("needs 64-bit atomics")

    @gw.kernel
    def total(x, out):
        gw.atomic.add(out, 0, math.exp(x[gw.global_idx.x]))

    total[2, 16](x := np.linspace(-9, 9, 32), out := np.zeros(1))
    assert out[0] == pytest.approx(np.exp(x).sum(), rel=1e-15)
