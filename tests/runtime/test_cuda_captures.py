"""gridwork's work, and its clean-ups, inside other libraries' recordings of CUDA graphs."""

import gc
import threading
import weakref

import numpy as np
import pytest
from small_kernels import add_one, poke

import gridwork as gw


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


def recorded(torch, work, warm_up=True):
    """The graph, and what `work` gave while it was recorded."""
    warm_up and work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


def replay(torch, graph, times=2):
    for _ in range(times):
        graph.replay()
    torch.cuda.synchronize()


def churn(ctx):
    """Reuse and overwrite whatever has been freed, and unload whatever has been dropped."""
    gc.collect()
    ctx.synchronize()
    others = [ctx.full(size, np.nan) for size in (1, 32, 64, 4096) * 4]
    ctx.synchronize()
    return others


def test_launches_with_constants_textures_and_workspaces(torch, gpu):
    def work():
        @gw.kernel
        def step(x, table, image):
            total = gw.workspace(gw.f32, 1)
            gw.atomic.add(total, 0, 1)
            gw.grid.sync()
            if gw.block_idx.x == 0:
                x[gw.thread_idx.x] += total[0] + table[gw.thread_idx.x] + image.sample(0.5)

        for _ in range(2):
            step[2, 32](x, gw.constant(np.full(32, 100, np.float32)), image)

    x, image = torch.zeros(32, device="cuda"), gw.Texture(np.float32([1000]), ctx=gpu)
    graph, _ = recorded(torch, work, warm_up=False)
    image = None
    others = churn(gpu)
    replay(torch, graph)
    assert x.unique().tolist() == [4 * 1164]


def test_a_kernel_that_is_launched_natively_is_kept_by_the_graph(torch, gpu):
    x, stream = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    kernel = gw.kernel(lambda x: x.fill(x[0] + 1))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(12):
            kernel[1, 1](x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        kernel[1, 1](x)
    program = weakref.ref(kernel.specializations[0]._program(gpu._queue))
    del kernel
    churn(gpu)
    replay(torch, graph)
    assert x[0] == 14 and program() is not None
    del graph
    for _ in range(100):  # The driver says that a graph is gone from a thread of its own.
        if churn(gpu) and program() is None:
            break
    assert program() is None


def test_ops_and_their_results(torch, gpu):
    x = torch.ones(300, 4096, device="cuda")
    graph, (total, scaled) = recorded(torch, lambda: (gw.ops.sum(x), torch.from_dlpack(gw.ops.add(x, 1) * 2)))
    others = churn(gw.DeviceContext.of(x))
    for value in (2, 3):
        x.fill_(value)
        replay(torch, graph)
        assert total.item() == value * x.numel() and scaled.unique().tolist() == [2 * value + 2]


def test_tensors_of_other_queues_join_the_recording(torch, gpu):
    x, own = torch.zeros(32, device="cuda"), gpu.zeros(32)
    earlier, total = gw.ops.add(x, 10), gpu.zeros(())

    def work():
        add_one[1, 32](own, x)
        add_one[1, 32](own, own)
        gw.ops.sum(own + earlier, out=total)
        add_one[1, 32, gpu](x, own)

    graph, _ = recorded(torch, work)
    replay(torch, graph)
    assert x.unique().tolist() == [9] and total.item() == 32 * 18
    add_one[1, 32](own, own)
    assert own[0] == 9


def lent_to_an_unknown_stream(ctx):
    import torch

    t = ctx.zeros(32)
    t.__dlpack__(stream=torch.cuda.Stream(priority=-1).cuda_stream)
    return t


DROPPED = {
    "tensor": lambda ctx: ctx.zeros(32),
    "pinned": lambda ctx: ctx.enqueue_create_host_buffer(gw.f32, 32),
    "context": lambda ctx: add_one[1, 32](t := gw.DeviceContext("cuda").zeros(32), t) or t,
    "texture": lambda ctx: gw.Texture(np.ones(4), ctx=ctx),
    "event": lambda ctx: ctx.record(),
    "kernel": lambda ctx: (kernel := gw.kernel(lambda x: x.fill(3)), kernel[1, 1](ctx.zeros(1))),
    "lent": lent_to_an_unknown_stream,
}


@pytest.mark.parametrize("make", DROPPED.values(), ids=DROPPED)
def test_dropping_things_does_not_spoil_a_recording(torch, gpu, make):
    x, held = torch.zeros(32, device="cuda"), [make(gpu)]
    add_one[1, 32](x, x)

    def work():
        x.add_(1)
        held.clear()
        gc.collect()
        gpu.synchronize()
        add_one[1, 32](x, x)

    replay(torch, recorded(torch, work, warm_up=False)[0])
    assert x.unique().tolist() == [5]


def test_another_threads_work_does_not_spoil_a_recording(torch):
    x, found = torch.zeros(32, device="cuda"), []

    def elsewhere():
        ctx = gw.DeviceContext("cuda")
        found.append((ctx.tensor(np.ones(5000)) * 3).sum().item())
        ctx.record().elapsed_ms(ctx.record())

    def work():
        x.add_(1)
        (thread := threading.Thread(target=elsewhere)).start(), thread.join()

    replay(torch, recorded(torch, work, warm_up=False)[0])
    assert x.unique().tolist() == [2] and found == [15000]


def test_what_cannot_be_recorded_is_refused_and_the_recording_goes_on(torch):
    x = torch.zeros(4, device="cuda")
    speak = gw.kernel(lambda x: print(x[0]))

    def work():
        for refused in (lambda: speak[1, 1](x), gw.Tensor(x).numpy, lambda: add_one[1, 32](x, np.ones(4))):
            with pytest.raises(gw.LaunchError, match="CUDA graph"):
                refused()
        add_one[1, 32](x, x)

    replay(torch, recorded(torch, work, warm_up=False)[0])
    assert x.tolist() == [2] * 4


def test_a_fault_in_a_replay_is_raised_each_time(torch):
    x = torch.zeros(4, device="cuda")
    poke[1, 1](x, 0)
    graph, _ = recorded(torch, lambda: poke[1, 1](x, 4), warm_up=False)
    for _ in range(2):
        with pytest.raises(IndexError):
            replay(torch, graph, times=1)


def test_cupys_recordings(cupy):
    x, stream = cupy.zeros(32, "f4"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        add_one[1, 32](x, x)
        stream.begin_capture()
        add_one[1, 32](x, x), add_one[1, 32](x, gw.ops.multiply(x, 2))
        graph = stream.end_capture()
        churn(gw.DeviceContext.of(x))
        graph.launch(stream), graph.launch(stream)
        assert x.get().tolist() == [13] * 32
