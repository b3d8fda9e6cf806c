"""The forms of PTX that `ptxas` can get wrong must not reach it."""

import re

import numpy as np
import pytest

import gridwork as gw
from gridwork.core.ptxas_faults import avoid_ptxas_faults


@gw.kernel
def by_flags(flags, x, out, bits: gw.Static[tuple]):
    i = gw.global_idx.x
    value = x[0]
    for k, bit in enumerate(bits):
        if flags[i] & flags.dtype(1 << bit):
            value = value * 2 + x[k]
    out[i] = value


def masks_tested(ptx):
    masks = re.findall(r"and\.b\d+\s+(%\w+), %\w+, (-?\d+);", ptx)
    return [mask for name, mask in masks if re.search(rf"setp\.\w+\.[bsu]\d+\s+%\w+, {name}, 0;", ptx)]


@pytest.mark.parametrize(
    ("dtype", "bits"), [("u1", (0, 1, 2)), ("u2", (3, 9, 14)), ("u4", (0, 1, 30)), ("u8", (1, 2, 31, 32, 33, 62))]
)
def test_each_bit_is_tested_alone(ctx, dtype, bits):
    flags = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=64, dtype=dtype, endpoint=True)
    x, out, expected = np.arange(1, 7, dtype="f4"), np.zeros(64, "f4"), np.ones(64, "f4")
    by_flags[1, 64, ctx](flags, x, out, bits)
    for k, bit in enumerate(bits):
        expected = np.where(flags >> bit & 1, expected * 2 + x[k], expected)
    np.testing.assert_array_equal(out, expected)

    assert masks_tested(by_flags.compile(flags, x, out, bits, target="cuda:sm_90").code) == ["1"] * len(bits)


def test_on_nvidias_opencl_too(opencl):
    processor = opencl._queue.processor
    if "cl_nv_compiler_options" not in processor.extensions:
        pytest.skip("needs NVIDIA's OpenCL")
    source = "kernel void k(global int *x) { int f = x[0]; if (f & 4) x[1] = 1; if (f & 64) x[2] = 1; }"
    assert masks_tested(processor.build(source).binaries[0].decode()) == ["1", "1"]


def test_a_masked_value_that_is_used_after_inline_code_stays():
    start = ".visible .entry k()\n{\n\tand.b32 %r2, %r1, 4;\n\tsetp.eq.b32 %p1, %r2, 0;\n{\nmembar.gl;\n}\n"
    used, unused = start + "\tst.global.b32 [%rd1], %r2;\n}\n", start + "}\n"
    shifted = unused.replace("and.b32 %r2, %r1, 4;", "shr.u32 %r2, %r1, 2;\n\tand.b32 %r2, %r2, 1;")
    assert avoid_ptxas_faults(used + unused) == used + shifted


def test_lop3_is_kept_only_for_what_comes_from_memory(ctx):
    @gw.kernel
    def fields(x, out):
        i = gw.thread_idx.x
        out[i] = gw.f32(i >> 3 & 15) + gw.f32(x[i] >> 4 & 15)

    x, out = np.arange(0, 1280, 10, dtype="u4"), np.zeros(128, "f4")
    fields[1, 128, ctx](x, out)
    np.testing.assert_array_equal(out, np.arange(128) // 8 + x // 16 % 16)
    code = fields.compile(x, out, target="cuda:sm_90").code
    assert (code.count("lop3.b32"), code.count("; xor.b32")) == (1, 1)


@pytest.mark.parametrize("length", [88848, 70001])
def test_a_convolution_whose_thread_index_was_overwritten(ctx, length):
    if ctx.device.kind != "cuda":
        pytest.skip("needs CUDA")
    x = np.random.default_rng(0).standard_normal(length, np.float32)
    np.testing.assert_allclose(gw.ops.rfft(ctx.tensor(x)).numpy(), np.fft.rfft(x), atol=5e-3)
