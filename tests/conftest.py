"""One suite for every device.

A test that takes `ctx` runs once on each device, with that context current, so NumPy arrays go there too.
OpenCL's drivers are slow to compile, so they get only `ON_OPENCL` unless GRIDWORK_TEST_DEVICES names them.
With no GPU, each kernel that a test compiles is also compiled for four GPU architectures and assembled by `ptxas`.
"""

import gc
import os
import tempfile

import pytest

os.environ.setdefault("GRIDWORK_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"gridwork-tests-{os.getpid()}"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes three quarters of the GPU.

import assembling
import pocl_header

import gridwork as gw

NAMED_DEVICES = os.environ.get("GRIDWORK_TEST_DEVICES", "").split()
DEVICES = NAMED_DEVICES or [*(device.id for device in gw.devices()), "check"]
ON_OPENCL = (
    "test_a_bad_read_gives_zero_and_is_reported",
    "test_a_failed_assert_ends_its_thread",
    "test_print_writes_what_python_writes",
    "test_integers_wrap_and_divide_as_in_python",
    "test_shifts_and_powers",
    "test_floats_truncate_and_saturate[opencl:0-f32]",
    "test_narrow_floats_convert_as_numpy_and_ml_dtypes_do[opencl:0-f16]",
    "test_every_kind_from_every_thread[opencl:0-i64]",
    "test_every_kind_from_every_thread[opencl:0-f32]",
    "test_adding_halves_leaves_their_neighbours_alone[opencl:0-f16]",
    "test_buffers_and_pinned_buffers",
    "test_a_copy_may_overlap_its_source",
    "test_events[",
    "test_captured_constants_use_the_constant_bank_while_they_fit",
    "test_sampling[opencl:0-shape10",
    "test_shuffles[opencl:0-45-float64]",
    "test_the_sum_of_one_over_a_block_of_180",
    "test_any_shape_with_one_compilation[opencl:0-block]",
    "test_cumsum[one long row",
    "test_softmax_of_long_rows[opencl:0-shape1",
    "test_a_random_kernel_also_assembles",
)


def pytest_configure(config):
    pocl_header.shorten_in_builds()
    config.addinivalue_line("markers", "no_ptxas: do not also compile this test's kernels for GPUs")
    config.addinivalue_line("markers", "no_check(reason): too large for the check device, or racy on purpose")
    if os.environ.get("GRIDWORK_TEST_PTXAS") == "1" and assembling.find_ptxas() is None:
        raise pytest.UsageError("GRIDWORK_TEST_PTXAS=1, but there is no ptxas. It comes with the `test` extra.")


def pytest_collection_modifyitems(config, items):
    def is_on_opencl(item):
        return hasattr(item, "callspec") and str(item.callspec.params.get("ctx")).startswith("opencl")

    def is_left_out(item):
        return is_on_opencl(item) and not any(name in item.nodeid for name in ON_OPENCL)

    for item in filter(is_on_opencl, items):
        item.add_marker("no_ptxas")  # The other devices' runs see to that.
    if not NAMED_DEVICES:
        config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
        items[:] = [item for item in items if not is_left_out(item)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except gw.LaunchError as error:
        is_users_kernel = item.path.stem not in ("test_builtin_ops", "test_graphs", "test_splatting")
        if is_users_kernel and "waits at grid scope, but opencl" in error.message:
            pytest.skip("OpenCL has no barrier for the grid")
        raise


def pytest_collection_finish():
    """Compiling makes millions of objects, and the collector would go through all that is imported again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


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
    if not gw.has_accelerator():
        pytest.skip("needs an NVIDIA GPU")
    with gw.DeviceContext("cuda") as context:
        yield context
        context.synchronize()


@pytest.fixture
def opencl():
    if not any(device.kind == "opencl" for device in gw.devices()):
        pytest.skip("needs pyopencl and an OpenCL driver")
    with gw.DeviceContext("opencl:0") as context:
        yield context
        context.synchronize()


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
    if gw.has_accelerator() or request.node.get_closest_marker("no_ptxas") or not assembling.is_wanted():
        yield
        return
    with assembling.every_kernel(batch):
        yield
