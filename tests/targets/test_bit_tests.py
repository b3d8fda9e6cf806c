"""Tests of a register's bits, which `ptxas` must not be able to merge."""

import re

import numpy as np
import pytest

import gridwork as gw


@gw.kernel
def by_flags(flags, x, out, bits: gw.Static[tuple]):
    i = gw.global_idx.x
    value = x[0]
    for k, bit in enumerate(bits):
        if flags[i] & flags.dtype(1 << bit):
            value = value * 2 + x[k]
    out[i] = value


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

    code = by_flags.compile(flags, x, out, bits, target="cuda:sm_90").code
    masks = re.findall(r"and\.b\d+\s+(%\w+), %\w+, (-?\d+);", code)
    tested = [mask for name, mask in masks if re.search(rf"setp\.\w+\.b\d+\s+%\w+, {name}, 0;", code)]
    assert tested == ["1"] * len(bits)
