"""Nothing that a user gives, writes or prints is dropped, and no fault goes unseen."""

import ctypes
import signal
import sys
import threading
from typing import NamedTuple

import numpy as np
import pytest
from small_kernels import SLOW, add_one, poke, slowly_fill

import gridwork as gw
from gridwork.runtime import dlpack, messages

pytestmark = pytest.mark.no_ptxas


def test_masked_elements_are_refused_everywhere(ctx):
    masked, t = np.ma.array([1.0, 2.0], mask=[0, 1]), ctx.zeros(2, gw.f64)
    for use in (
        gw.ops.sum,
        ctx.tensor,
        gw.constant,
        gw.Texture,
        t.__add__,
        t.fill,
        lambda x: gw.ops.matmul(t, x),
        lambda x: gw.ops.add(t, t, out=x),
        lambda x: ctx.tensor([[x], [x]]),
        lambda x: ctx.tensor([1.0, x[1]]),
        lambda x: ctx.enqueue_copy(t, x),
        lambda x: ctx.enqueue_copy(x, t),
        lambda x: add_one[1, 32](t, x),
    ):
        with pytest.raises(gw.LaunchError, match="masked"):
            use(masked)
    assert ctx.tensor(np.ma.array([1, 2], mask=[0, 0])).numpy().tolist() == [1, 2]


def test_an_array_cannot_be_resized_under_a_view():
    array = np.ones(8)
    view = gw.Tensor(array[2:])
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(10_000, refcheck=False)
    assert view.numpy().tolist() == [1] * 6
    del view
    array.resize(10_000, refcheck=False)


class Producer:
    """It copies whenever DLPack lets it."""

    def __init__(self, can_lend):
        self.array, self.can_lend = np.ones(4), can_lend
        self.__dlpack_device__ = self.array.__dlpack_device__

    def __dlpack__(self, *, copy=None, **options):
        if copy is False and not self.can_lend:
            raise BufferError("only a copy")
        return (self.array if copy is False else self.array.copy()).__dlpack__(**options)


def test_a_write_never_goes_to_a_producers_copy(ctx):
    lender, copier = Producer(can_lend=True), Producer(can_lend=False)
    add_one[1, 32](lender, copier)
    assert lender.array.tolist() == [2] * 4
    for write in (lambda: add_one[1, 32](copier, lender), lambda: gw.ops.add(lender, 1, out=copier)):
        with pytest.raises(gw.LaunchError, match="read-only"):
            write()


def test_an_exported_copy_says_so():
    t = gw.DeviceContext("cpu").zeros(4)
    for copy, flags in ((None, 0), (True, 2)):
        capsule = t.__dlpack__(max_version=(1, 0), copy=copy)
        assert ctypes.c_uint64.from_address(dlpack._capsule_pointer(capsule, b"dltensor_versioned") + 24).value == flags


class Pair(NamedTuple):
    small: gw.u8
    large: gw.f64


def test_a_launch_keeps_what_another_thread_wrote_to_a_host_array(ctx, monkeypatch):
    pairs = np.zeros(3, np.dtype([("small", "u1"), ("large", "f8")], align=True))
    arrays = [np.zeros(3), np.zeros(6, np.uint8)[::2], np.zeros(3, ">f4"), np.zeros(3, np.complex64), pairs["small"]]
    buffer, real = ctx.enqueue_create_host_buffer(gw.f32, 3), ctx._queue.launch
    for argument in (*arrays, buffer):
        array = np.asarray(argument)
        array[...] = 0

        def launch_while_another_writes(*launch):
            array[2] = 7
            real(*launch)

        monkeypatch.setattr(ctx._queue, "launch", launch_while_another_writes)
        gw.kernel(lambda x: x[:1].fill(1))[1, 1](argument)
        assert np.asarray(argument).tolist() == [1, 0, 7]


def test_changes_come_back_across_chunks(ctx):
    if ctx.device.kind == "check":
        pytest.skip("it uses host arrays in place")
    x = np.arange(2_500_000, dtype=np.float32)
    expected = x.copy()
    expected[5::3] += 1
    add_one[gw.AUTO, 64](x[5::3], x[5::3])
    assert (x == expected).all()


def test_a_mapping_keeps_what_a_kernel_wrote_meanwhile(ctx):
    t, pairs = ctx.zeros(3), ctx.zeros(2, Pair)
    with t.map_to_host() as array:
        poke[1, 1](t, 0)
    with t.map_to_host() as array, pairs.map_to_host() as records:
        array[1], records["small"][0] = -0.0, 5
        poke[1, 1](t, 2), poke[1, 1](pairs["large"], 0)
    assert t.numpy().tobytes() == np.float32([1, -0.0, 1]).tobytes()
    assert pairs.numpy().tolist() == [(5, 1), (0, 0)]


def test_printing_more_than_can_wait_is_an_error(ctx, capsys):
    @gw.kernel
    def numbers():
        print(gw.global_idx.x)

    with pytest.raises(gw.LaunchError, match=r"(?s)messages are lost.*print\(gw.global_idx.x\)"):
        numbers[messages.PRINT_WORDS // 8 // 256, 256]()
        ctx.synchronize()
    assert capsys.readouterr().out.count("\n") == messages.PRINT_WORDS // 9
    numbers[1, 1]()
    ctx.synchronize()
    assert capsys.readouterr().out == "0\n"


def test_a_fault_follows_its_result_to_other_contexts(ctx):
    second, third = gw.DeviceContext(ctx.device), gw.DeviceContext(ctx.device)
    t, copy, unrelated = ctx.zeros(3), second.zeros(3), gw.DeviceContext(ctx.device).zeros(3)

    def after_an_event():
        second.wait(ctx.record())
        copy.numpy()

    for use in (
        lambda: t.to(second).to(third).numpy(),
        lambda: add_one[1, 32](copy, t) or copy.numpy(),
        after_an_event,
    ):
        poke[1, 1](t, 3)
        assert not unrelated.numpy().any()
        with pytest.raises(IndexError):
            use()
    poke[1, 1, second](t, 3)
    with pytest.raises(IndexError):
        t.numpy()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("wait", ["synchronize", "event", "numpy", "host array"])
def test_ctrl_c_ends_a_wait(ctx, wait):
    if ctx._queue.uses_host_memory:
        pytest.skip("nothing is left to wait for")
    t, host = ctx.zeros(1), np.zeros(1, np.float32)
    waits = {"synchronize": ctx.synchronize, "event": lambda: ctx.record().synchronize(), "numpy": t.numpy}
    slowly_fill[1, 1](host, 1, 1)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread gets signals")
    timer = threading.Timer(0.02, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        slowly_fill[1, 1](t, 1, SLOW * (30 if ctx.device.kind == "cuda" else 100))
        passed = ctx.record() if ctx.device.kind == "cuda" else ctx._queue._mark()  # Some drivers' `record` waits.
        timer.start()
        waits.get(wait, lambda: slowly_fill[1, 1](host, 1, 1))()
    assert not (passed.has_passed() if ctx.device.kind == "cuda" else passed.handle.command_execution_status == 0)
    assert t.item() == 1
