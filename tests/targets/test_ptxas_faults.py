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
    assert (code.count("lop3.b32"), code.count(".reg .b32 %lop_sum")) == (1, 1)


TABLES = (0x00, 0x1E, 0x6A, 0x96, 0xCA, 0xE8, 0xFF)
FORMS = (
    *(f"lop3.b32 $0, $1, $2, 0x5A5, {table};" for table in TABLES),
    "// lop3.b32 is below\nlop3.b32\t$0,$1,$2, /* a mask, */ 0x5A5,\n(0xF0 & 0xCC) | 0xAA ;",
    "{ .reg .pred p; .reg .b32 t; setp.eq.u32 p, $1, $1; mov.b32 t, $1; @p lop3.b32 t, t, $2, 0x5A5, 0xCA;"
    " @!p lop3.b32 t, t, t, t, 0; mov.b32 $0, t; }",
    "{ .reg .pred p, q; setp.ne.u32 q, $1, $1; lop3.or.b32 _|p, $1, $2, 0x5A5, 0x80, q; selp.b32 $0, 1, 0, p; }",
)


@gw.kernel
def by_tables(out):
    i = gw.u32(gw.thread_idx.x)
    for row, text in enumerate(FORMS):
        out[row, i] = gw.cuda.asm(text, i, i * 37, returns=gw.u32)


def test_users_own_lop3_of_an_index_is_spelt_out():
    code = by_tables.compile(np.zeros((len(FORMS), 256), "u4"), target="cuda:sm_90").code
    assert code.count("lop3") == 1 and "// lop3.b32 is below\n" in code


def test_and_has_the_same_value(ctx):
    if ctx.device.kind != "cuda":
        pytest.skip("needs CUDA")

    def lop3(table):
        a = np.arange(256, dtype="u4")
        rows = ((a >> bit & 1) * 4 + (a * 37 >> bit & 1) * 2 + (0x5A5 >> bit & 1) for bit in range(32))
        return sum((table >> row & 1) << bit for bit, row in enumerate(rows))

    by_tables[1, 256](out := np.zeros((len(FORMS), 256), "u4"))
    np.testing.assert_array_equal(out, [*map(lop3, (*TABLES, 0xEA, 0xCA)), lop3(0x80) != 0])


@pytest.mark.parametrize("length", [88848, 70001])
def test_a_convolution_whose_thread_index_was_overwritten(ctx, length):
    if ctx.device.kind != "cuda":
        pytest.skip("needs CUDA")
    x = np.random.default_rng(0).standard_normal(length, np.float32)
    np.testing.assert_allclose(gw.ops.rfft(ctx.tensor(x)).numpy(), np.fft.rfft(x), atol=5e-3)
