"""What only a GPU shows: streams, the driver's limits and errors, and other libraries' device arrays."""

import gc
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import has_cuda
from processes import finish, run_script, start
from small_kernels import SLOW, add_one, poke, slowly_fill

import gridwork as gw


def test_the_cuda_runtime_with_a_pretend_driver():
    if has_cuda():
        pytest.skip("there is a real GPU to test it with")
    tests = Path(__file__).parents[1]
    files = [
        next(tests.glob(f"*/test_{name}.py")) for name in ("arguments", "context", "launch", "native_launcher", "plans")
    ]
    # The pretend driver keeps each kernel's arguments, is too slow for billions of threads, and has no grid barrier.
    beyond_it = ("keeps_nothing", "2_to_the_32", "leaks", "grid_barrier", "torch", "matmul")
    chosen = ["-k", " and not ".join(["cuda", *beyond_it]), "-p", "pretend_gpu", "-p", "no:cacheprovider"]
    variables = {"GRIDWORK_TEST_DEVICES": "cuda:0", "PYTEST_ADDOPTS": None}
    assert " passed" in finish(start("-m", "pytest", "-q", *files, *chosen, **variables)).stdout


def test_an_older_architecture_can_be_asked_for(tmp_path):
    script = f"""
        {"" if has_cuda() else "import pretend_gpu"}
        device, out = gw.devices()[0], np.zeros(1)
        kernel = gw.kernel(lambda out: out.fill(7))
        kernel[1, 1, gw.DeviceContext(device)](out)
        print(device.arch, device.max_shared_bytes, "tma" in device.features, kernel.specializations[0].target, *out)
    """
    assert run_script(tmp_path, script, GRIDWORK_CUDA_ARCH="sm_75").stdout == "sm_75 65536 False cuda:sm_75 7.0\n"


def test_the_slow_kernel_keeps_its_loop():
    """Or the tests of ordering could not fail."""
    code = slowly_fill.compile(np.zeros(1), 1, SLOW, target="cuda:sm_80").code
    assert str(gw.u32(2654435761).view(np.int32)) in code


def test_the_gpu_describes_itself(gpu):
    device = gpu.device
    assert (device.id, device.kind, device.max_threads_per_block) == ("cuda:0", "cuda", 1024)
    assert int(device.arch.removeprefix("sm_")) >= 75
    assert device.memory > 2**30 and device.compute_units > 1 and device.max_shared_bytes >= 64 * 1024
    assert {"f64", "atomic64", "tensor_cores"} <= device.features
    with pytest.raises(gw.LaunchError, match="no cuda:99"):
        gw.DeviceContext("cuda:99")


def test_events_order_and_time_two_queues(gpu):
    other = gw.DeviceContext("cuda")
    x, y = gpu.zeros(64), other.zeros(64)
    begin = gpu.record()
    slowly_fill[1, 64](x, 7, SLOW)
    end = gpu.record()
    other.wait(end)
    add_one[1, 64, other](y, x)
    assert (y.numpy() == 8).all()
    assert begin.elapsed_ms(end) > 0
    with pytest.raises(gw.LaunchError, match="one device"):
        begin.elapsed_ms(gw.DeviceContext("cpu").record())


def test_tensors_of_two_queues_are_ordered_without_events(gpu):
    x, y = gpu.zeros(64), gw.DeviceContext("cuda").zeros(64)
    slowly_fill[1, 64](x, 7, SLOW)
    add_one[1, 64](y, x)
    x.fill(0)
    assert (y.numpy() == 8).all()


def test_memory_is_freed_in_queue_order(gpu):
    out, x = gpu.zeros(64), gpu.zeros(64)
    slowly_fill[1, 64](x, 7, SLOW)
    add_one[1, 64](out, x)
    del x
    others = [gw.DeviceContext("cuda").full(64, -1.0) for _ in range(4)]
    assert (out.numpy() == 8).all()
    assert all((other.numpy() == -1).all() for other in others)


def test_dropped_memory_is_used_again(gpu):
    for _ in range(64):
        gpu.empty(gpu.device.memory // 16, gw.u8)
    with pytest.raises(gw.LaunchError, match="no room"):
        gpu.empty(gpu.device.memory + 1, gw.u8)
    assert gpu.full(3, 2.0).numpy().tolist() == [2, 2, 2]


def test_kernels_use_pinned_memory_in_place(gpu):
    pinned = gpu.enqueue_create_host_buffer(gw.f32, 64)
    slowly_fill[1, 64](pinned, 5, SLOW)
    assert (np.asarray(pinned) == 5).all()


def test_a_device_array_cannot_go_to_the_cpu(gpu):
    with pytest.raises(gw.LaunchError, match=r"`out` is on cuda:0, but the launch names cpu"):
        poke[1, 1, gw.DeviceContext("cpu")](gpu.zeros(4), 0)


def test_a_loaded_kernel_knows_its_registers(gpu):
    @gw.kernel
    def shuffled(out, order):
        table = gw.local(gw.f32, 64)
        for i in range(64):
            table[order[i]] = i
        out[0] = table[order[3]]

    out = np.zeros(1, np.float32)
    shuffled[1, 1](out, np.arange(64)[::-1].copy())
    (loaded,) = shuffled.specializations
    assert out[0] == 3 and 8 <= loaded.registers <= 255 and loaded.local_bytes >= 256
    assert ".entry" in loaded.code


def hungry(out, x, rounds):
    """Keeps 100 numbers live, which is more than the 64 registers of a thread in a full block."""
    held = gw.local(gw.u32, 100)
    for k in gw.unroll(range(100)):
        held[k] = x[k] + gw.u32(gw.thread_idx.x)
    for _ in range(rounds):
        for k in gw.unroll(range(100)):
            held[k] = held[k] * held[(k + 37) % 100] + 1
    total = gw.u32(0)
    for k in gw.unroll(range(100)):
        total ^= held[k]
    out[gw.thread_idx.x] = total


def test_a_register_hungry_kernel_runs_in_a_full_block(gpu):
    x, out = np.arange(100, dtype=np.uint32), np.zeros(1024, np.uint32)
    held = x[:, None] + np.arange(1024, dtype=np.uint32)
    for k in list(range(100)) * 3:
        held[k] = held[k] * held[(k + 37) % 100] + 1
    kernel = gw.kernel(hungry)
    for threads in (32, 1024, 700):
        out[:] = 0
        kernel[1, threads](out, x, 3)
        np.testing.assert_array_equal(out[:threads], np.bitwise_xor.reduce(held)[:threads])
    assert kernel.specializations[0].registers > 64
    bounded = gw.kernel(hungry, max_threads=1024)
    bounded[1, 1024](out, x, 3)
    assert bounded.specializations[0].registers <= 64


def test_inline_ptx(gpu):
    @gw.kernel
    def reverse_bits(out):
        lane = gw.cuda.asm("mov.u32 %0, %%laneid;", returns=gw.u32)
        out[gw.thread_idx.x] = gw.cuda.asm("brev.b32 %0, %1;", lane, returns=gw.u32)

    @gw.kernel
    def store(out):
        gw.cuda.asm("st.global.u32 [%0], %1;", out, gw.u32(9))

    out = np.zeros(32, np.uint32)
    reverse_bits[1, 32](out)
    assert out.tolist() == [int(f"{lane:032b}"[::-1], 2) for lane in range(32)]
    store[1, 1](out)
    assert out[0] == 9


def test_bad_ptx_is_a_compile_error_at_its_line(gpu):
    @gw.kernel
    def broken(out):
        out[0] = gw.cuda.asm("nonsense.u32 %0;", returns=gw.u32)

    out = np.zeros(1, np.uint32)
    with pytest.raises(gw.CompileError, match=r"(?s)refused.*nonsense.*in broken"):
        broken[1, 1](out)
    poke[1, 1](out, 0)
    assert out[0] == 1


def test_a_fatal_error_is_explained_and_the_process_ends_cleanly(gpu, tmp_path):
    done = run_script(
        tmp_path,
        """
        @gw.kernel
        def trap(out):
            gw.cuda.asm("trap;")

        ctx = gw.DeviceContext("cuda")
        out = ctx.zeros(4)
        trap[1, 1](out)
        try:
            ctx.synchronize()
        except gw.LaunchError as error:
            print(error)
        """,
    )
    assert "cannot be used again" in done.stdout


def test_an_inherited_gpu_is_a_clear_error(gpu, tmp_path):
    done = run_script(
        tmp_path,
        """
        import os

        @gw.kernel
        def mark(out):
            out[0] = 1

        ctx = gw.DeviceContext("cuda")
        out, pinned = ctx.zeros(4), ctx.enqueue_create_host_buffer(gw.f32, 4)
        mark[1, 1](out)
        if os.fork() == 0:
            for attempt in (lambda: mark[1, 1](out), out.numpy, pinned.numpy, lambda: gw.DeviceContext("cuda")):
                try:
                    attempt()
                except gw.LaunchError as error:
                    print("forked" in str(error))
            host = np.zeros(1)
            mark[1, 1](host)
            print(host[0], gw.DeviceContext().device.id)
        else:
            print(os.wait()[1], out.numpy()[0])
        """,
    )
    assert done.stdout.split() == ["True"] * 4 + ["1.0", "cpu", "0", "1.0"]


def test_torch_tensors_are_used_in_place(cuda_torch):
    torch = cuda_torch
    x = torch.arange(24.0, device="cuda").reshape(4, 6)
    for view in (x, x.T, x[1:, ::2], x[2, 3], x[:0], x.bfloat16(), x.long()):
        out = torch.zeros_like(view)
        add_one[2, 32](out, view)
        assert torch.equal(out, view + 1)
    assert gw.DeviceContext.of(x).device.id == "cuda:0"


def test_launches_follow_torchs_current_stream(cuda_torch):
    torch = cuda_torch
    results = []

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(64, device="cuda")
            for value in (3, 4):  # The first time, compiling hides any disorder.
                slowly_fill[1, 64](x, value, SLOW)
                doubled = x * 2
                torch.cuda._sleep(10_000_000)
                doubled += 1
                add_one[1, 64](x, doubled)
                results.append(x.unique().tolist())

    on_a_side_stream()
    thread = threading.Thread(target=on_a_side_stream)
    thread.start()
    thread.join()
    assert results == [[8], [10]] * 2


def test_a_named_context_is_ordered_with_torch(cuda_torch, gpu):
    torch = cuda_torch
    x = torch.zeros(64, device="cuda")
    for value in (3, 4):
        torch.cuda._sleep(10_000_000)
        x.fill_(-1)
        slowly_fill[1, 64, gpu](x, value, SLOW)
        assert (x * 2).unique().tolist() == [2 * value]


def test_torch_borrows_a_tensor_in_order(cuda_torch, gpu):
    torch = cuda_torch
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        tensor = gpu.zeros(64)
        slowly_fill[1, 64](tensor, 7, SLOW)
        with torch.cuda.stream(stream):
            borrowed = torch.from_dlpack(tensor)
            del tensor
            assert borrowed.is_cuda and borrowed.unique().tolist() == [7]


def test_cupy_arrays_follow_its_current_stream(cupy):
    for value in (3, 4):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros(64, cupy.float32)
            slowly_fill[1, 64](x, value, SLOW)
            out = cupy.zeros(32, cupy.float32)
            add_one[1, 64](out, (x * 2)[::-2])
            context = gw.DeviceContext.of(x)
            assert out.get().tolist() == [2 * value + 1] * 32
        gc.collect()
        context.synchronize()  # CuPy has dropped the stream by now.


def test_cupy_borrows_a_tensor_in_order(cupy, gpu):
    tensor = gpu.zeros(64)
    slowly_fill[1, 64](tensor, 7, SLOW)
    with cupy.cuda.Stream(non_blocking=True):
        assert cupy.from_dlpack(tensor).get().tolist() == [7] * 64
    gc.collect()
    del tensor


def test_an_array_with_only_the_cuda_array_interface(cupy):
    class Wrapper:
        def __init__(self, array, **changes):
            self.array, self.__cuda_array_interface__ = array, {**array.__cuda_array_interface__, **changes}

    x, out = cupy.arange(12.0).reshape(3, 4), cupy.zeros((4, 3))
    add_one[1, 32](Wrapper(out), Wrapper(x.T))
    np.testing.assert_array_equal(out.get(), x.get().T + 1)
    with pytest.raises(gw.LaunchError, match="read-only"):
        add_one[1, 32](Wrapper(out, data=(out.data.ptr, True)), Wrapper(x.T))


def test_an_array_with_only_dlpack_is_finished_with_on_return(cupy):
    class Wrapper:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = cupy.zeros(64, cupy.float32)
    for value in (3, 4):
        slowly_fill[1, 64](Wrapper(x), value, SLOW)
        assert x.get().tolist() == [value] * 64


def test_jax_arrays_on_the_gpu(gpu):
    jax = pytest.importorskip("jax", reason="needs JAX")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    x, out = jax.numpy.arange(64.0) * 2, gpu.zeros(64)
    add_one[1, 64](out, x)
    np.testing.assert_array_equal(jax.numpy.from_dlpack(out), np.arange(64) * 2 + 1)
    with pytest.raises(gw.LaunchError, match="read-only"):
        add_one[1, 64](x, out)
