"""Tests of a register's bits, which `ptxas` must not be able to merge."""

import re

import numpy as np
import pytest

import gridwork as gw
from gridwork.core.ptx_bit_tests import separate_bit_tests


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
    assert separate_bit_tests(used + unused) == used + shifted
