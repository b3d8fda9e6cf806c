"""Sharing a GPU with PyTorch and CuPy: their waits, their streams, and their pinned memory."""

import concurrent.futures
import gc
import threading
import time

import numpy as np
import pytest
from processes import run_script
from small_kernels import SLOW, add_one, poke, slowly_fill

import gridwork as gw
from gridwork.runtime import messages


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


def test_a_fault_is_raised_by_torchs_own_waits(torch):
    x = torch.zeros(4, device="cuda")
    waits = [torch.cuda.synchronize, torch.cuda.current_stream().synchronize, x.tolist, x.cpu, lambda: x.sum().item()]
    for wait in [*waits, lambda: repr(x), x.nonzero, gw.DeviceContext.of(x).synchronize] * 2:  # The later are native.
        is_past = False
        with pytest.raises(IndexError, match=r"(?s)`out`.*out\[index\] = 1"):
            poke[1, 1](x, 4)
            wait()
            is_past = True
        assert not is_past
        poke[1, 1](x, 1)
    assert x.tolist() == [0, 1, 0, 0]


def test_a_fault_is_raised_by_cupys_own_waits(cupy):
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            x = cupy.zeros(4)
            for wait in (x.get, stream.synchronize, lambda: float(x.sum())):
                with pytest.raises(IndexError):
                    add_one[64, 256](x, cupy.zeros(100_000))
                    wait()


def test_a_fault_follows_its_result_to_torch(torch, gpu):
    x, t = torch.zeros(4, device="cuda"), gw.DeviceContext("cuda").zeros(4)
    for _ in range(2):
        with pytest.raises(IndexError):
            poke[1, 1, gpu](x, 4)
            x.tolist()
        with pytest.raises(IndexError):
            slowly_fill[1, 1](t, 1, SLOW)
            poke[1, 1](t, 4)
            torch.from_dlpack(t).tolist()


def test_a_fault_goes_to_the_thread_that_launched_or_else_to_the_main_one(torch):
    x = torch.zeros(4, device="cuda")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: poke[1, 1](x, 4) or x.tolist())
        while not future.done():
            time.sleep(0.01)
        assert isinstance(future.exception(), IndexError)
        with pytest.raises(IndexError):
            pool.submit(poke[1, 1], x, 4).result()
            x.tolist()
        assert pool.submit(int).result() == 0


def test_a_fault_in_a_backward_pass_is_raised(torch):
    class Faulty(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 1)
        backward = staticmethod(lambda _, gradient: poke[1, 1](gradient, 4) or gradient)

    x = torch.zeros(4, device="cuda", requires_grad=True)
    with pytest.raises(IndexError):
        Faulty.apply(x).backward(torch.ones(4, device="cuda"))
        x.grad.tolist()


def test_a_wait_that_holds_the_gil_raises_too(torch, tmp_path):
    script = """
        import ctypes, torch
        from small_kernels import poke
        x = torch.zeros(4, device="cuda")
        poke[1, 1](x, 4)
        ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize()
        print("past")
    """
    done = run_script(tmp_path, script, status=1)
    assert done.stdout == "" and done.stderr.count("IndexError") == 1


def test_an_idle_event_loop_is_not_ended_by_a_fault(cupy, tmp_path):
    script = """
        import asyncio, cupy
        from small_kernels import poke

        async def main():
            poke[1, 1](x := cupy.zeros(4), 4)
            await asyncio.sleep(0.5)
            try:
                poke[1, 1](x, 0)
            except IndexError:
                print("raised")

        asyncio.run(main())
    """
    done = run_script(tmp_path, script)
    assert done.stdout == "raised\n" and "IndexError" in done.stderr


def test_a_view_follows_torchs_current_stream(torch):
    x = torch.zeros(64, device="cuda")
    view = gw.Tensor(x)
    for count in range(1, 12):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(5_000_000)
            x.fill_(count)
            add_one[1, 64](view, view)
            assert x.unique().tolist() == [count + 1]


def test_a_result_outlives_the_stream_of_its_operand(cupy):
    class Exporter:
        def __init__(self):
            self.stream = cupy.cuda.Stream(non_blocking=True)
            with self.stream:
                self.array = cupy.ones(1 << 20, "f4")
            self.__cuda_array_interface__ = {**self.array.__cuda_array_interface__, "stream": self.stream.ptr}

    for make in (lambda x: gw.ops.add(x, 1), gw.ops.sum, lambda x: gw.DeviceContext.of(x).zeros(1), gw.ops.cumsum):
        source = Exporter()
        result, handle = make(source), source.stream.ptr
        assert result.ctx._queue.handle != handle
        result.ctx.synchronize()
        del source
        gc.collect()
        assert (result + 1).numpy().flat[0] in (1, 2, 3, 2**20 + 1)
    source = Exporter()
    slowly_fill[1, 64](source, 7, SLOW)
    with source.stream:
        assert (source.array.get() == 7).all()


def test_the_per_thread_default_stream(cupy):
    made = []

    def work():
        with cupy.cuda.Stream.ptds:
            x = cupy.zeros(32)
            for value in (1, 7):
                slowly_fill[1, 32](x, value, SLOW)
                assert (x.get() == value).all()
                slowly_fill[1, 32](out := gw.DeviceContext.of(x).zeros(32), value, 10 * SLOW)
            made.append(out)

    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert (made[0].numpy() == 7).all()


def test_an_upload_has_read_pinned_memory_when_it_returns(cupy, gpu):
    import cupyx

    busy = gpu.zeros(32)
    for size in (1, 1, 2):
        host = cupyx.empty_pinned(size, np.float32)
        host[:] = 7
        slowly_fill[1, 32](busy, 1, SLOW)
        copy = gpu.tensor(host)
        host[:] = -1
        assert (copy.numpy() == 7).all()


def test_a_dropped_kernel_is_unloaded_once_its_fault_has_been_read(gpu, monkeypatch):
    functions, unloaded, t = gpu._queue.gpu.driver.functions, [], gpu.zeros(4)
    real = functions["cuModuleUnload"]
    monkeypatch.setitem(functions, "cuModuleUnload", lambda module: unloaded.append(module) or real(module))
    kernel = gw.kernel(lambda out, index: out[index:][0:1].fill(out[index]))
    slowly_fill[1, 1](t, 1, SLOW)
    kernel[1, 1](t, 4)
    program = kernel.specializations[0]._program(gpu._queue)
    (module,), number = program._modules, program.number
    del kernel, program
    gc.collect()
    with pytest.raises(IndexError):
        gpu.synchronize()
    gpu.synchronize()
    assert module in unloaded and number not in messages._plans


def test_one_ctrl_c_ends_a_program_whose_kernel_never_does(gpu, tmp_path):
    script = """
        import signal, threading
        from small_kernels import slowly_fill
        t = gw.DeviceContext("cuda").zeros(1)
        slowly_fill[1, 1](t, 1, 2**31)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            t.numpy()
        except KeyboardInterrupt:
            print(t.ctx._queue.is_idle())
    """
    assert run_script(tmp_path, script).stdout == "False\n"
