"""Devices, contexts, buffers, copies and events."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import gridwork as gw
from gridwork.runtime.cpu import large_blocks


@gw.kernel
def poke(out, index):
    out[index] = 1


def test_devices_describe_themselves():
    devices = gw.devices()
    assert gw.has_accelerator() == any(device.kind == "cuda" or device.arch.startswith("gpu") for device in devices)
    assert "cpu" in [device.id for device in devices]
    for device in devices:
        assert device.name and device.arch and device.memory > 0 and device.compute_units > 0
        assert device.max_threads_per_block == 1024 and device.max_shared_bytes >= 48 * 1024
        assert device.features <= {"f64", "atomic64", "grid_sync", "tensor_cores", "tma"}
        assert gw.DeviceContext(device.id).device == gw.DeviceContext(device).device == device


def test_the_default_device(monkeypatch):
    monkeypatch.delenv("GRIDWORK_DEVICE", raising=False)
    assert gw.DeviceContext().device.kind == gw.devices()[0].kind
    monkeypatch.setenv("GRIDWORK_DEVICE", "cpu")
    assert gw.DeviceContext().device.kind == "cpu"
    monkeypatch.setenv("GRIDWORK_DEVICE", "abacus")
    for attempt in (gw.DeviceContext, lambda: poke[1, 1](np.zeros(1), 0)):
        with pytest.raises(gw.LaunchError, match=r"'abacus' \(from GRIDWORK_DEVICE\).*'cpu'"):
            attempt()


@pytest.mark.parametrize("name", ["gpu", "cpu:1", "cuda:x", "cuda:-1", "cuda:99", "", 3.5])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(gw.LaunchError, match="There is no"):
        gw.DeviceContext(name)


def test_a_launch_chooses_its_queue(ctx):
    """A fault is raised by the queue that ran the kernel, which shows which one did."""

    def runner(launch, *contexts):
        launch()
        found = []
        for context in contexts:
            try:
                context.synchronize()
            except IndexError:
                found.append(context)
        return found

    home, named = gw.DeviceContext(ctx.device), gw.DeviceContext(ctx.device)
    out = home.zeros(1)
    assert out.ctx is home and gw.DeviceContext.of(out[:]) is home
    assert runner(lambda: poke[1, 1](out, 1), ctx, home, named) == [home]
    assert runner(lambda: poke[1, 1, named](out, 1), ctx, home, named) == [named]


def test_with_makes_a_context_current_in_this_thread_only(ctx, monkeypatch):
    monkeypatch.setenv("GRIDWORK_DEVICE", "abacus")
    out, errors = np.zeros(2), []

    def elsewhere():
        with pytest.raises(gw.LaunchError, match="abacus") as caught:
            poke[1, 1](out, 1)
        errors.append(caught)

    with pytest.raises(KeyError), gw.DeviceContext("cpu"):
        raise KeyError
    poke[1, 1](out, 0)
    thread = threading.Thread(target=elsewhere)
    thread.start()
    thread.join()
    assert out.tolist() == [1, 0] and errors


def test_enqueue_function_takes_a_plain_function(ctx, monkeypatch, capsys):
    def add(out, amount, times=1):
        out[gw.global_idx.x] += amount * times

    out = ctx.zeros(4)
    monkeypatch.setenv("GRIDWORK_LOG", "compile")
    for _ in range(3):
        ctx.enqueue_function(add, out, 2, times=5, grid_dim=2, block_dim=2)
    assert capsys.readouterr().err.count("add(") == 1
    ctx.enqueue_function(poke, out, 0, grid_dim=1, block_dim=1)
    assert out.numpy().tolist() == [1, 30, 30, 30]


def test_buffers_and_pinned_buffers(ctx):
    pinned, back = ctx.enqueue_create_host_buffer(gw.i32, 5), ctx.enqueue_create_host_buffer(np.int32, 5)
    buffer = ctx.enqueue_create_buffer(gw.i32, 5)
    assert (buffer.shape, buffer.dtype, len(pinned)) == ((5,), gw.i32, 5)
    for i in range(5):
        pinned[i] = 10 * i
    ctx.enqueue_copy(buffer, pinned)
    poke[1, 1](buffer, 2)
    ctx.enqueue_copy(back, buffer)
    ctx.synchronize()
    assert list(back) == [0, 10, 1, 30, 40]


def test_making_tensors(ctx):
    for tensor, expected in [
        (ctx.zeros((2, 3)), np.zeros((2, 3), np.float32)),
        (ctx.zeros((), gw.c128), np.zeros((), np.complex128)),
        (ctx.empty((0, 3), "int8"), np.zeros((0, 3), np.int8)),
        (ctx.full(3, 0.1), np.full(3, 0.1, np.float32)),
        (ctx.full([3], -2, gw.i64), np.full(3, -2)),
        (ctx.full(2, 0.1, gw.f64), np.full(2, 0.1)),
        (ctx.full(2, True), np.full(2, True)),
        (ctx.full(2, 1 + 2j), np.full(2, 1 + 2j, np.complex64)),
        (ctx.tensor([[1, 2], [3, 4]]), np.array([[1, 2], [3, 4]])),
        (ctx.tensor([1, 2], gw.f16), np.array([1, 2], np.float16)),
        (ctx.tensor([]), np.zeros(0, np.float32)),
        (ctx.tensor(np.arange(6).reshape(2, 3).T), np.arange(6).reshape(2, 3).T),
        (ctx.tensor(np.arange(3, dtype=">i2")), np.arange(3, dtype=np.int16)),
        (ctx.tensor(np.array([1.9, -1e30, np.nan]), gw.i8), np.array([1, -128, 0], np.int8)),
    ]:
        assert tensor.ctx is ctx
        np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def test_a_tensor_is_a_copy_of_its_data(ctx):
    data = np.ones(3)
    tensor = ctx.tensor(data)
    data[0] = tensor.numpy()[1] = 5
    elsewhere = tensor.to(gw.DeviceContext("cpu"))
    tensor[2] = 7
    assert (tensor.numpy().tolist(), elsewhere.numpy().tolist()) == ([1, 1, 7], [1, 1, 1])
    assert elsewhere.to(ctx).ctx is ctx and tensor[2:].item() == 7 and "1., 1., 7." in str(tensor)


def test_tensors_are_pickled_and_copied_by_value(ctx):
    tensor = ctx.tensor([1, 2, 3], gw.bf16)[::-1]
    pickled, twin = pickle.dumps(tensor), copy.deepcopy(tensor)
    tensor.fill(0)
    for restored in (pickle.loads(pickled), twin):
        assert (restored.numpy().tolist(), restored.dtype, restored.ctx.device) == ([3, 2, 1], gw.bf16, ctx.device)
    assert twin.ctx is ctx


def test_bad_requests_are_named(ctx):
    tensor = ctx.zeros(3)
    for attempt, message in [
        (lambda: ctx.empty(-1), "negative"),
        (lambda: ctx.empty(2.5), "extent"),
        (lambda: ctx.empty(3, "text"), "not an element type"),
        (lambda: ctx.empty((2**40, 2**40)), "no room"),
        (lambda: ctx.enqueue_create_host_buffer(gw.u8, 2**50), "no room"),
        (lambda: ctx.tensor([[1], [2, 3]]), "cannot be made into an array"),
        (lambda: ctx.tensor(["a"]), "not a type of number"),
        (lambda: ctx.enqueue_copy(tensor, np.zeros(4, np.float32)), r"\(3,\).*\(4,\)"),
        (lambda: ctx.enqueue_copy(tensor, np.zeros(3)), "f32.*f64"),
        (lambda: ctx.enqueue_copy([0, 0, 0], tensor), "destination must be"),
        (lambda: ctx.enqueue_copy(np.broadcast_to(np.float32(0), 3), tensor), "read-only"),
        (lambda: tensor.enqueue_fill(1j), "complex"),
        (lambda: ctx.wait(ctx), "takes an event"),
        (lambda: ctx.record().elapsed_ms(3), "two events"),
    ]:
        with pytest.raises(gw.LaunchError, match=message):
            attempt()


SQUARES = [lambda x: x[:4, :4], lambda x: x[::2, ::2].T, lambda x: x[6:2:-1, 7::-2], lambda x: x.reshape(4, 4, 4)[1]]


def test_copies_and_fills_of_any_strides(ctx):
    places = {"host": np.copy, "device": ctx.tensor}
    data = np.arange(64.0).reshape(8, 8)
    for to_view in SQUARES:
        for from_view in SQUARES:
            expected = -data
            to_view(expected)[...] = from_view(data)
            for to_place, from_place in [("host", "device"), ("device", "host"), ("device", "device")]:
                destination = places[to_place](-data)
                ctx.enqueue_copy(to_view(destination), from_view(places[from_place](data)))
                np.testing.assert_array_equal(destination, expected)
        tensor, expected = ctx.tensor(data), data.copy()
        to_view(tensor).enqueue_fill(0.3)
        to_view(expected).fill(0.3)
        np.testing.assert_array_equal(tensor, expected)


def test_a_copy_may_overlap_its_source(ctx):
    tensor = ctx.tensor(np.arange(5000))
    ctx.enqueue_copy(tensor[1:], tensor[:-1])
    ctx.enqueue_copy(tensor, tensor[::-1])
    assert tensor.numpy().tolist() == [*range(4998, -1, -1), 0]


def test_a_copy_into_a_byte_swapped_array(ctx):
    out = np.zeros(3, ">i4")
    ctx.enqueue_copy(out, ctx.tensor([1, 2, 3], gw.i32))
    assert out.tolist() == [1, 2, 3]


def test_map_to_host_writes_back(ctx):
    tensor = ctx.zeros((2, 3))
    poke[1, 1](tensor[0], 1)
    with tensor.T.map_to_host() as array:
        assert isinstance(array, np.ndarray) and array.tolist() == [[0, 0], [1, 0], [0, 0]]
        array[2] = 5, 6
    assert tensor.numpy().tolist() == [[0, 1, 5], [0, 0, 6]]


def test_events(ctx):
    start = ctx.record()
    out = ctx.zeros(4)
    end = ctx.record()
    gw.DeviceContext(ctx.device).wait(end)
    gw.DeviceContext("cpu").wait(end)
    assert start.elapsed_ms(end) >= 0 == start.elapsed_ms(start) and not out.numpy().any()


def test_a_launch_keeps_nothing_alive(ctx):
    @gw.kernel
    def fresh(out, x):
        out[0] = x[0]

    context = gw.DeviceContext(ctx.device)
    out, x = np.zeros(1), context.zeros(1)
    fresh[1, 1](out, x)
    references = [weakref.ref(thing) for thing in (out, x, context, fresh)]
    del out, x, context, fresh
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_a_large_dropped_tensor_lends_its_pages_to_the_next_and_a_collection_frees_them():
    cpu, size = gw.DeviceContext("cpu"), 40 << 20
    first = cpu.empty(size, gw.u8)
    pages, view = weakref.ref(first._storage.owner.buffer), np.asarray(first)
    del first
    assert cpu.empty(size, gw.u8)._storage.owner.buffer is not pages()  # NumPy still has them.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_blocks, "_SECONDS", 30)
        gc.disable()
        try:
            del view
            assert cpu.empty(size - 1000, gw.u8)._storage.owner.buffer is pages() is not None
        finally:
            gc.enable()
    gc.collect()
    assert pages() is None
