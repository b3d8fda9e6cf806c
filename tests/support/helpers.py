import os

import numpy as np
import pytest

import gridwork as gw
from gridwork.runtime.cuda import devices as cuda_devices


@gw.kernel
def _apply(function, out, *inputs):
    i = gw.global_idx.x
    if i < len(out):
        out[i] = function(*[values[i] for values in inputs])


def on_device(function, *inputs, dtype=np.int64, width=None, block=64):
    """`function` of each row of `inputs`, computed by one thread each. With `width`, it returns that many numbers."""
    inputs = [np.asarray(values) for values in inputs]
    out = np.zeros((len(inputs[0]), width) if width else len(inputs[0]), dtype)
    _apply[gw.ceildiv(len(out), block), block](function, out, *inputs)
    return out


def assert_like_python(function, *inputs, dtype=np.int64, width=None):
    """The kernel's results are those that CPython gets from the same numbers."""
    expected = [function(*row) for row in zip(*(np.asarray(values).tolist() for values in inputs), strict=True)]
    np.testing.assert_array_equal(on_device(function, *inputs, dtype=dtype, width=width), np.array(expected, dtype))


def on(*devices):
    """Gives `ctx` these devices and any GPU, for a slow test. GRIDWORK_TEST_DEVICES still comes first."""
    present = {device.id: device.kind for device in gw.devices()}
    usual = [name for name in devices if name in present or name.startswith("check")]
    usual += [name for name, kind in present.items() if kind == "cuda"]
    return pytest.mark.parametrize("ctx", os.environ.get("GRIDWORK_TEST_DEVICES", "").split() or usual, indirect=True)


def has_cuda():
    """`gw.has_accelerator()` is also true of a GPU that only OpenCL reaches."""
    return bool(cuda_devices.gpus())
