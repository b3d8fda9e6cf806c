"""`gw.benchmark`. On the host the clock is a pretend one; on a GPU, it is held to the GPU's own events."""

import itertools
import time

import numpy as np
import pytest
from small_kernels import SLOW, add_one, poke, slowly_fill

import gridwork as gw
from gridwork.host import timing


@pytest.mark.parametrize("usual_ms", [0.01, 3, 500])
def test_it_gives_the_median_of_warm_calls(monkeypatch, usual_ms):
    clock = [0.0]
    monkeypatch.setattr(timing, "_now_ms", lambda: clock[0])
    monkeypatch.setattr(timing, "live_queues", list)
    costs = itertools.chain([5000, 2 * usual_ms], [usual_ms] * 3, [50 * usual_ms], itertools.repeat(usual_ms))

    def work():
        clock[0] += next(costs)

    assert gw.benchmark(work) == pytest.approx(usual_ms)


def test_launches_are_timed_and_their_faults_raised(ctx):
    x = ctx.zeros(4)
    assert gw.benchmark(lambda: add_one[1, 4](x, x), samples=3) > 0
    assert x[0] >= 6
    with pytest.raises(IndexError, match="`out`"):
        gw.benchmark(lambda: poke[1, 1](x, 4))


def test_mistakes_are_named():
    for wrong in (None, poke):
        with pytest.raises(gw.LaunchError, match="lambda: kernel"):
            gw.benchmark(wrong)
    with pytest.raises(gw.LaunchError, match="`samples`"):
        gw.benchmark(print, samples=0)


def test_it_sees_work_on_any_context(gpu):
    """Only a lower bound, which a busy machine cannot spoil. Queueing the work would take microseconds."""
    x = gw.DeviceContext("cuda").zeros(64)
    assert gw.benchmark(lambda: slowly_fill[1, 64](x, 1, SLOW), samples=3) > 1
    assert gw.benchmark(lambda: (slowly_fill[1, 64](x, 1, SLOW), x.numpy()), samples=3) > 1


def keep_the_host_for(milliseconds):
    deadline = time.perf_counter() + milliseconds / 1000
    while time.perf_counter() < deadline:
        pass


def test_the_hosts_time_counts_if_the_gpu_has_no_work(gpu):
    assert gw.benchmark(lambda: keep_the_host_for(0.4)) >= 0.4
    host, cpu = np.zeros(64), gw.DeviceContext("cpu")
    assert gw.benchmark(lambda: (keep_the_host_for(0.4), add_one[1, 64, cpu](host, host))) >= 0.4


def test_it_sees_torchs_current_stream(gpu):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            assert gw.benchmark(lambda: torch.cuda._sleep(10_000_000), samples=3) > 1
