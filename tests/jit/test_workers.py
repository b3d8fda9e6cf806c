"""A tuning's kernels are compiled by other processes."""

import sys

import numpy as np
import pytest

import gridwork as gw
from gridwork.jit import cache, workers
from gridwork.targets import cpu

pytestmark = pytest.mark.no_ptxas


def add_one(x, step: gw.Static[int]):
    for i in range(gw.thread_idx.x, len(x), step):
        x[i] += 1


@pytest.mark.parametrize("fault", [None, "no Python", "a worker fails"])
def test_each_combination_is_tried_and_the_call_happens_once(fault, tmp_path, monkeypatch):
    made_here, ctx = [], gw.DeviceContext("cpu")
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers.settings, "cpu_threads", lambda: 2)
    monkeypatch.setattr(workers, "LEAST_LINES", 0)
    monkeypatch.setattr(cpu, "generate", lambda *inputs, f=cpu.generate: made_here.append(inputs[0].name) or f(*inputs))
    if fault == "no Python":
        monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    elif fault:
        monkeypatch.setattr(workers, "_PROGRAM", "raise SystemExit(1)")
    kernel = gw.kernel(add_one)

    @gw.autotune(threads=[1, 2, 3])
    def add_two(x, *, threads):
        kernel[1, 1, ctx](x, 1)  # This is undone when the next is put off.
        kernel[1, threads, ctx](x, threads)

    add_two(x := np.zeros(5))
    assert x.tolist() == [2] * 5 and len(kernel.specializations) == 3
    assert len([name for name in made_here if "add_one" in name]) == (3 if fault else 0)


TABLE = gw.constant(np.arange(8, dtype=np.float32))


def every_memory(x, halves, picks):
    t, own, shared = gw.thread_idx.x, gw.local(gw.f32, 8), gw.shared(gw.f32, 128)
    for k in range(8):
        own[k] = x[t, k] * TABLE[picks[k]]
    shared[t] = own[picks[t]]
    gw.barrier()
    gw.atomic.add(shared, picks[t], gw.warp.sum(shared[127 - t]))
    tile = gw.block.load(halves, (64, 16))
    gw.block.store(x, tile @ tile.T + shared[0])


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_a_worker_makes_the_same_code(target, tmp_path, monkeypatch):
    monkeypatch.setattr(workers.settings, "cpu_threads", lambda: 2)
    monkeypatch.setattr(workers, "LEAST_LINES", 0)
    arguments = np.zeros((128, 64), np.float32), np.zeros((64, 16), np.float16), np.zeros(128, np.int32)
    here = gw.kernel(every_memory).compile(*arguments, target=target, block=128)
    monkeypatch.setenv("GRIDWORK_CACHE_DIR", str(tmp_path))
    others = workers.Workers()
    key = "0" * 64
    assert others.offer(key, here.ir, *here._inputs)
    others.wait()
    assert cache.load(key).binary == here._binary
