"""sm_100 and sm_120 have their own PTX, and feed `mma.sync` by TMA."""

import assembling
import numpy as np
import pytest

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


@gw.kernel
def product(a, b, out):
    total = gw.block.zeros((64, 32))

    def fetch(k):
        return gw.block.load(a[:, k:], (64, 64)), gw.block.load(b[:, k:], (32, 64))

    for _, (left, right) in gw.block.pipeline(range(0, a.shape[1], 64), fetch):
        total += left @ right.T
    gw.block.store(out, total)


def operands():
    a, b = (np.random.default_rng(0).integers(-3, 4, (rows, 200)).astype(np.float16) for rows in (60, 32))
    return a, b, np.zeros((60, 32), np.float32)


@pytest.mark.parametrize(("arch", "written_for"), [("sm_100", "sm_100"), ("sm_103", "sm_100"), ("sm_120", "sm_120")])
def test_the_code_is_their_own(arch, written_for):
    code = product.compile(*operands(), target=f"cuda:{arch}", block=128).code
    assert f".target {written_for}\n" in code and "wgmma" not in code and "mma.sync" in code
    assert ".shared::cta.global.mbarrier" in code
    if assembling.is_wanted():
        assert " 0 bytes spill stores" in assembling.assemble(code, arch)


def test_the_checker_runs_it():
    a, b, out = operands()
    product[1, 128, gw.DeviceContext("check:sm_120")](a, b, out)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.T)
