"""SciPy and einops work on tensors through the namespace, and never take their elements to the host."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


def test_einops():
    einops = pytest.importorskip("einops.array_api", reason="needs einops")
    x = np.arange(48, dtype=np.float32).reshape(2, 4, 6)
    for call in (
        lambda x: einops.rearrange(x, "b (h p) w -> h (b w p)", p=2),
        lambda x: einops.reduce(x, "b h (w 2) -> h w", "max"),
        lambda x: einops.repeat(x, "b h w -> b (h 2) w 3"),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b * w"), "b * w")[1],
    ):
        found = call(gw.DeviceContext("check").tensor(x))
        assert found.device.kind == "check" and found.tolist() == call(x).tolist()


def run_scipy():
    from scipy import cluster, fft, integrate, signal, special, stats

    def refuse(*_, **__):
        raise AssertionError("the elements left the device")

    gw.Tensor.__array__ = gw.Tensor.__dlpack__ = refuse
    x = np.random.default_rng(0).random((3, 8))
    for call in (
        lambda x: special.softmax(x, axis=1),
        lambda x: special.logsumexp(x, axis=1),
        lambda x: stats.skew(x, axis=1),
        lambda x: integrate.trapezoid(x),
        lambda x: fft.fftshift(fft.rfft(x)),
        lambda x: signal.fftconvolve(x, x[:1], axes=1),
        lambda x: cluster.vq.whiten(x),
    ):
        with gw.DeviceContext("check") as ctx:
            np.testing.assert_allclose(call(ctx.tensor(x)).numpy(), call(x), atol=1e-12)


def test_scipy():
    """It reads its setting as it is imported, so this needs a process of its own."""
    pytest.importorskip("scipy", reason="needs SciPy")
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | {"SCIPY_ARRAY_API": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    run_scipy()
