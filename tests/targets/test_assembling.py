"""The check that stands in for a GPU must itself be able to fail."""

import assembling
import numpy as np
import pytest

import gridwork as gw

pytestmark = [
    pytest.mark.no_ptxas,
    pytest.mark.skipif(
        not assembling.is_wanted(), reason="no kernel is being assembled: ptxas is missing, or GRIDWORK_TEST_PTXAS is 0"
    ),
]
TABLE = gw.constant(np.arange(64.0))


def batch_of(*functions, block=1):
    batch = assembling.Batch()
    with assembling.every_kernel(batch):
        for function in functions:
            gw.kernel(function)[1, block, gw.DeviceContext("cpu")](np.zeros(1))
    return batch


def sound(number):
    def add(out):
        out[0] = gw.block.sum(TABLE[int(out[0])] + number)

    return add


@pytest.mark.parametrize("arch", assembling.ARCHITECTURES)
def test_bad_ptx_on_any_one_architecture_fails_and_names_its_test(arch):
    def broken(out):
        if gw.target.arch == arch:
            out[0] = gw.cuda.asm("nonsense.u32 %0;", returns=gw.u32)

    with pytest.raises(AssertionError, match=f"ptxas refused a kernel of .*test_bad_ptx.* for {arch}"):
        batch_of(broken).assemble()


def test_an_instruction_that_only_some_architectures_have_is_compiled_for_those():
    def rounded(out):
        out[0] = gw.bf16(gw.f32(out[0]) + 12.5)

    waiting = batch_of(rounded).waiting
    has_it = {arch: "cvt.rn.bf16.f32" in body for (arch, _), [(body, _)] in waiting.items()}
    assert has_it == {"sm_75": False, "sm_80": True, "sm_90": True}


def test_what_is_assembled_is_what_a_gpu_would_be_given():
    def halving(out):
        while gw.atomic.load(out, 0) > 7:
            gw.atomic.add(out, 0, -gw.warp.max(out[0]) / 2)

    for (arch, heading), [(body, _)] in batch_of(halving).waiting.items():
        assert heading + body == gw.kernel(halving).compile(np.zeros(1), target=f"cuda:{arch}", block=1).code


def test_kernels_with_the_same_names_assemble_together(monkeypatch):
    batch = batch_of(sound(101), sound(102), block=64)
    assert [len(kernels) for kernels in batch.waiting.values()] == [2, 2]  # The oldest and the newest.
    monkeypatch.setattr(assembling, "assemble", lambda *_: pytest.fail("they were assembled one at a time"))
    batch.assemble()
