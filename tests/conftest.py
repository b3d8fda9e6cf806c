"""One suite for every device.

A test that takes `ctx` runs once on each device, with that context current, so NumPy arrays go there too.
A CPU's OpenCL driver compiles slowly, so its runs are left for `pytest -m opencl_on_a_cpu`.
With GRIDWORK_TEST_PTXAS=1 and no GPU, as in CI, each kernel that a test compiles is also assembled for GPUs by `ptxas`.
"""

import gc
import os
import tempfile

import pytest

os.environ.setdefault("GRIDWORK_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"gridwork-tests-{os.getpid()}"))
os.environ.setdefault("GRIDWORK_WARM_START", "check")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes three quarters of the GPU.

import assembling
import pocl_header
from helpers import has_cuda

import gridwork as gw
from gridwork.jit import tiers

tiers.LONG_KERNEL = float("inf")  # Tests make small launches, and are meant for the code that large ones get.

DEVICES = os.environ.get("GRIDWORK_TEST_DEVICES", "").split() or [*(device.id for device in gw.devices()), "check"]
OPENCL_CPUS = [device for device in gw.devices() if device.arch.startswith("cpu_")]


def pytest_configure(config):
    pocl_header.shorten_in_builds()
    config.addinivalue_line("markers", "no_ptxas: do not also compile this test's kernels for GPUs")
    config.addinivalue_line("markers", "no_check(reason): too large for the check device, or racy on purpose")
    config.addinivalue_line("markers", "waits_on_opencl: OpenCL keeps its barrier for the grid in this test")
    config.addinivalue_line("markers", "opencl_on_a_cpu: slow to compile, so it runs only when `-m` asks for it")
    if os.environ.get("GRIDWORK_TEST_PTXAS") == "1" and assembling.find_ptxas() is None:
        raise pytest.UsageError("GRIDWORK_TEST_PTXAS=1, but there is no ptxas. It comes with the `test` extra.")


@pytest.hookimpl(tryfirst=True)  # Before `-m` looks at the markers.
def pytest_collection_modifyitems(items):
    slow = [] if "GRIDWORK_TEST_DEVICES" in os.environ else [device.id for device in OPENCL_CPUS]
    for item in items:
        device = item.callspec.params.get("ctx") if hasattr(item, "callspec") else None
        if str(device).startswith("opencl"):
            item.add_marker("no_ptxas")  # The other devices' runs see to that.
        if device in slow:
            item.add_marker("opencl_on_a_cpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except gw.LaunchError as error:
        is_users_kernel = item.path.stem not in ("test_builtin_ops", "test_opencl_ops", "test_graphs", "test_splatting")
        if is_users_kernel and "waits at grid scope, but opencl" in error.message:
            pytest.skip("waits at grid scope, which OpenCL lacks or is slow at here. GRIDWORK_TEST_OPENCL_GRID=1 tries")
        if is_users_kernel and "must run at once, but opencl" in error.message:
            pytest.skip("its grid is larger than OpenCL runs at once here")
        raise


@pytest.fixture(autouse=True)
def no_grid_barrier_on_opencl(request):
    """A CPU's driver spins at each barrier, for a whole time slice if another process has the core."""
    is_wanted = request.node.get_closest_marker("waits_on_opencl") or os.environ.get("GRIDWORK_TEST_OPENCL_GRID") == "1"
    with pytest.MonkeyPatch.context() as patch:
        for device in [] if is_wanted else OPENCL_CPUS:
            patch.setitem(vars(device), "features", device.features - {"grid_sync"})
        yield


def pytest_collection_finish():
    """Compiling makes millions of objects, and the collector would go through all that is imported again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def forget_what_lasts():
    """Nor need it go through the kernels that earlier files compiled."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def compile_afresh_if_patched(request):
    """The cache's index takes it that no program changes gridwork itself."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("GRIDWORK_WARM_START", "off")


def pytest_unconfigure(config):
    import shutil

    if os.environ["GRIDWORK_CACHE_DIR"].endswith(f"gridwork-tests-{os.getpid()}"):
        shutil.rmtree(os.environ["GRIDWORK_CACHE_DIR"], ignore_errors=True)


@pytest.fixture(params=DEVICES)
def ctx(request):
    if request.param.startswith("check") and (marker := request.node.get_closest_marker("no_check")):
        pytest.skip(f"not for the check device: {marker.args[0]}")
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


@pytest.fixture
def gpu():
    if not has_cuda():
        pytest.skip("needs an NVIDIA GPU")
    with gw.DeviceContext("cuda") as context:
        yield context
        context.synchronize()


@pytest.fixture
def cuda_torch(gpu):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """PyTorch's name for each device that it shares with gridwork."""
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if request.param == "cuda":
        request.getfixturevalue("cuda_torch")
    torch.manual_seed(0)
    yield request.param
    torch.compiler.reset()


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy", reason="needs CuPy")


@pytest.fixture
def opencl():
    if not any(device.kind == "opencl" for device in gw.devices()):
        pytest.skip("needs pyopencl and an OpenCL driver")
    with gw.DeviceContext("opencl:0") as context:
        yield context
        context.synchronize()


@pytest.fixture
def pretend(opencl, monkeypatch):
    """Changes what the OpenCL device says of itself. It stays one object, since all of its queues share it."""

    def change(**fields):
        for name, value in fields.items():
            monkeypatch.setitem(vars(opencl.device), name, value)

    return change


@pytest.fixture(params=["check:sm_90", "cuda"])
def hopper(request):
    if request.param == "cuda" and not any(device.arch == "sm_90" for device in gw.devices()):
        pytest.skip("needs an sm_90 GPU")
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


@pytest.fixture(scope="module")
def batch():
    """A refusal by `ptxas` shows when the file's tests have ended, and names the test."""
    yield (waiting := assembling.Batch())
    waiting.assemble()


@pytest.fixture(autouse=True)
def assemble_for_gpus(request, batch):
    if has_cuda() or request.node.get_closest_marker("no_ptxas") or os.environ.get("GRIDWORK_TEST_PTXAS") != "1":
        yield
        return
    with assembling.every_kernel(batch):
        yield
