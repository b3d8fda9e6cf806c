"""Waiting at grid scope on OpenCL, where a roll call finds how many blocks run at once."""

import threading

import numpy as np
import pytest

import gridwork as gw
from gridwork.runtime.opencl import roll_call
from gridwork.runtime.opencl.programs import OpenCLProgram

pytestmark = [pytest.mark.no_ptxas, pytest.mark.waits_on_opencl]


@pytest.fixture(autouse=True, params=["its own code", "a GPU's code"])
def orders_memory(request, opencl, pretend):
    if "grid_sync" not in opencl.device.features:
        pytest.skip("needs atomics that order memory")
    if request.param == "a GPU's code":
        if "PoCL 3" in opencl._queue.processor.handle.platform.version:
            pytest.skip("PoCL 3 miscompiles it")
        pretend(arch="gpu_32k")


@gw.kernel
def flood(levels, sizes):
    """Each turn, the cells beside the last turn's are reached, from the other end of the grid."""
    reached, level = gw.workspace(gw.i32, len(levels)), 0
    sizes[0] = gw.block.count
    while True:
        for i in gw.grid.range(len(levels)):
            if levels[i] == level and levels[following := len(levels) - 1 - i + (2 * i >= len(levels))] < 0:
                levels[following] = level + 1
                gw.atomic.add(reached, level, 1)
        gw.grid.sync()
        if not reached[level]:
            return
        level += 1


def flooded(ctx, grid=gw.AUTO, cells=40):
    levels, sizes = ctx.tensor([0] + [-1] * (cells - 1)), ctx.zeros(1, gw.i64)
    flood[grid, 16, ctx](levels, sizes)
    expected = [2 * i if 2 * i < cells else 2 * (cells - i) - 1 for i in range(cells)]
    assert levels.numpy().tolist() == expected
    return sizes.numpy().item()


def test_an_auto_grid_is_what_runs_at_once(opencl):
    blocks = flooded(opencl)
    assert flooded(opencl, blocks) == blocks and flooded(opencl, 1) == 1
    with pytest.raises(gw.LaunchError, match=f"at most {blocks:,} of 16 threads"):
        flooded(opencl, blocks + 1)


def test_blocks_that_cannot_all_start_do_nothing_and_say_so(opencl, monkeypatch):
    flooded(opencl)
    monkeypatch.setattr(roll_call, "_PATIENCE", (1 << 16, 1 << 12))
    monkeypatch.setattr(OpenCLProgram, "most_resident_blocks", lambda *sizes: 60_000)
    levels, sizes = opencl.tensor([0, -1]), opencl.zeros(1, gw.i64)
    flood[60_000, 16](levels, sizes)
    with pytest.raises(gw.LaunchError, match=r"did nothing, since only [\d,]+ of its 60,000 blocks"):
        opencl.synchronize()
    assert levels.numpy().tolist() == [0, -1] and sizes.numpy() == 0


def test_queues_take_turns(opencl):
    blocks, results = flooded(opencl), []
    contexts = [gw.DeviceContext(opencl.device) for _ in range(3)]
    threads = [threading.Thread(target=lambda ctx=ctx: results.append(flooded(ctx, cells=10))) for ctx in contexts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [blocks] * 3


def test_products_in_a_persistent_kernel(opencl):
    @gw.kernel
    def two_layers(x, first, second, out):
        hidden = gw.workspace(gw.f32, (len(x), first.shape[1]))
        gw.grid.matmul(x, first, hidden)
        gw.grid.matmul(hidden, second, out)

    random = np.random.default_rng(0)
    x, first, second = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((150, 33), (33, 90), (90, 70)))
    two_layers[gw.AUTO, 64](x, first, second, out := np.zeros((150, 70), np.float32))
    np.testing.assert_array_equal(out, x @ first @ second)
