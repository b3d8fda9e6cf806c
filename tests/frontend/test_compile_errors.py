"""What is outside the language is a `CompileError` at the user's line, which says what to write instead."""

import numpy as np
import pytest
from helpers import on_device
from invalid_programs import REFUSALS, marked, refusal_of

import gridwork as gw


@pytest.mark.parametrize(("statement", "advice"), REFUSALS, ids=[statement for statement, _ in REFUSALS])
def test_refusals(statement, advice):
    error = refusal_of(marked(statement))
    assert error is not None and advice in error.message


def test_a_kernel_cannot_return_a_value():
    assert "Write it to a tensor" in refusal_of(marked("return n")).message


def test_an_error_shows_each_call_with_carets_and_no_frame_of_the_compiler():
    def window(radius):
        return gw.local(gw.f32, 2 * radius + 1)

    @gw.kernel
    def blur(out, radius):
        out[0] = window(radius)[0]

    with pytest.raises(gw.CompileError) as caught:
        blur.compile(np.zeros(1), 3, target="cuda:sm_80")
    lines = [line.rstrip() for line in str(caught.value).splitlines()]
    assert lines[1].endswith("in blur") and lines[4].endswith("in window")
    assert lines[2:4] == ["    out[0] = window(radius)[0]", "             ^^^^^^^^^^^^^^"]
    assert not any(entry.path.name in ("expressions.py", "calls.py") for entry in caught.traceback)


def test_a_launch_works_after_an_error(ctx):
    with pytest.raises(gw.CompileError, match=r"gw\.thread_idx"):
        on_device(lambda x: gw.thread_id.x, [1])
    assert on_device(lambda x: x + gw.thread_idx.x, [1, 1]).tolist() == [1, 2]


def test_ptx_is_refused_on_the_cpu():
    @gw.kernel
    def lane(out):
        out[0] = gw.cuda.asm("mov.u32 %0, %%laneid;", returns=gw.u32)

    assert "%laneid" in lane.compile(np.zeros(1), target="cuda:sm_80").code
    with pytest.raises(gw.CompileError, match=r"gw\.target\.kind"):
        lane.compile(np.zeros(1), target="cpu")
