"""What goes wrong on desktop machines is explained."""

import types

import numpy as np
import pytest
from helpers import has_cuda
from processes import run_script

import gridwork as gw
from gridwork.runtime import arrays

pytestmark = pytest.mark.no_ptxas


@pytest.mark.skipif(has_cuda(), reason="needs the pretend driver")
def test_the_drivers_errors(tmp_path):
    script = """
        import os, pretend_gpu
        from gridwork.runtime.cuda import devices

        def attempt(action):
            try:
                action()
            except gw.LaunchError as error:
                print(str(error).replace("\\n", " "))

        pretend_gpu._DEVICE_ATTRIBUTES.update({75: 12})
        os.environ["GRIDWORK_CUDA_ARCH"] = "sm_90"
        attempt(gw.DeviceContext)
        os.environ["GRIDWORK_CUDA_ARCH"] = "sm_89"
        ctx = gw.DeviceContext()
        pretend_gpu._ANSWERS["cuDriverGetVersion"] = lambda: 11040
        driver = devices.gpus()[0].driver
        driver.functions["cuModuleLoadDataEx"] = lambda *arguments: 222
        attempt(lambda: gw.kernel(lambda: None)[1, 1, ctx]())
        print(driver.error("cuStreamQuery", 702))
    """
    pretended, old, stopped = run_script(tmp_path, script).stdout.splitlines()
    assert "sm_90, whose `wgmma` no other GPU has, and cuda:0 is sm_120" in pretended
    assert "needs CUDA 11.8. It has CUDA 11.4. Update the driver to version 520" in old
    assert "drives a display" in stopped and "cannot be used again" in stopped


def test_another_vendors_memory():
    borrowed = types.SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0))
    with pytest.raises(gw.LaunchError, match=r"memory of ROCm.*through OpenCL"):
        gw.DeviceContext("cpu").tensor(borrowed)
    torch = types.SimpleNamespace(strided=None, version=types.SimpleNamespace(hip="6.3"))
    tensor = types.SimpleNamespace(layout=None, is_nested=False, is_conj=bool, is_neg=bool, is_cuda=True)
    with pytest.raises(gw.LaunchError, match="memory of ROCm"):
        arrays._from_torch(torch, tensor)


def test_a_read_only_tensor_can_be_lent():
    lent = np.from_dlpack(gw.constant(np.arange(3)))
    assert lent.tolist() == [0, 1, 2] and not lent.flags.writeable
