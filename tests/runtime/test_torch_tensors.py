"""PyTorch's tensors can move, and autograd must hear of what is done to them."""

import numpy as np
import pytest

import gridwork as gw

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.no_ptxas
UNTIL_NATIVE = 12


@gw.kernel
def add_into(out, x):
    for i in gw.grid.range(len(out)):
        out[i] += x[i]


@pytest.fixture
def device(ctx):
    """PyTorch's name for where `ctx` finds its tensors."""
    if ctx.device.kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return "cuda" if ctx.device.kind == "cuda" else "cpu"


def test_a_view_keeps_the_storage_that_its_tensor_gave_up(device):
    for replace in (lambda x: setattr(x, "data", torch.zeros_like(x)), lambda x: x.set_(torch.zeros_like(x))):
        x = torch.arange(500.0, device=device)
        view = gw.Tensor(x)[100:]
        replace(x)
        neighbours = [torch.full((500,), 9.0, device=device) for _ in range(20)]
        assert view.numpy().tolist() == list(range(100, 500))
        view.fill(-1)
        assert all((other == 9).all() for other in neighbours) and not x.any()


def test_a_view_follows_a_storage_that_moves(device):
    x, ones = torch.zeros(8, device=device), torch.ones(4, device=device)
    view = gw.Tensor(x)[4:].unchecked()
    for count in range(1, UNTIL_NATIVE):
        before = x.data_ptr()
        x.resize_(len(x) * 2)
        assert x.data_ptr() != before
        add_into[1, 32](view, ones)
        assert x[4:8].tolist() == (view + 0).numpy().tolist() == [count] * 4


def test_a_storage_that_has_shrunk_is_refused(device):
    x, ones = torch.zeros(64, device=device), torch.ones(4, device=device)
    tail, view = x[60:], gw.Tensor(x)[60:]
    for _ in range(UNTIL_NATIVE):
        add_into[1, 32](tail, ones), add_into[1, 32](view, ones)
    for size in (252, 0):
        x.untyped_storage().resize_(size)
        for use in (lambda: add_into[1, 32](tail, ones), lambda: add_into[1, 32](view, ones), view.numpy):
            with pytest.raises(gw.LaunchError, match=f"resized to {size}"):
                use()


def test_memory_that_numpy_has_been_lent_cannot_move():
    for lend in (np.asarray, np.from_dlpack):
        x = torch.ones(4)
        array = lend(gw.Tensor(x))
        with pytest.raises(RuntimeError, match="not resizable"):
            x.resize_(10_000)
        assert array.tolist() == [1] * 4


def write_through_a_map(y):
    with gw.Tensor(y).map_to_host() as array:
        array[0] = 5


WRITES = {
    "launch": lambda y: add_into[1, 32](y, torch.ones_like(y)),
    "launch on a slice": lambda y: add_into[1, 32](y[1:], torch.ones_like(y)),
    "launch on a view": lambda y: add_into[1, 32](gw.Tensor(y), torch.ones_like(y)),
    "op": lambda y: gw.ops.multiply(y, 2, out=y),
    "reduction": lambda y: gw.ops.sum(torch.ones(4, 2, device=y.device), 1, out=y),
    "matmul": lambda y: gw.ops.matmul(*[torch.ones(2, 2, device=y.device)] * 2, out=y.view(2, 2)),
    "fill": lambda y: gw.Tensor(y).fill(0),
    "copy": lambda y: gw.DeviceContext.of(y).enqueue_copy(y, np.ones(4, np.float32)),
    "map": write_through_a_map,
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_autograd_hears_of_a_write(device, write):
    for _ in range(UNTIL_NATIVE):
        y = torch.zeros(4, device=device, requires_grad=True).exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.backward(torch.ones_like(y))


def test_a_read_is_not_a_write(device):
    @gw.kernel
    def maybe(out, x, writes: gw.Static[bool]):
        out[0] = x[0]
        if writes:
            x[0] = 1

    x, out = torch.ones(4, device=device), torch.ones(4, device=device)
    for writes in [False] * UNTIL_NATIVE + [True] * UNTIL_NATIVE + [False]:
        before = x._version
        maybe[1, 1](out, x, writes)
        assert (x._version > before) == writes
    gw.ops.sum(x), gw.ops.add(x, 1), gw.Tensor(x).numpy()
    assert x._version == before


@pytest.mark.parametrize(
    ("text", "may_write"),
    [("ld.global.f32 %0, [%1+4];", False), ("st.global.f32 [%1], %0;", True), ("cvta.to.global.u64 %0, %1;", True)],
)
def test_inline_ptx_is_taken_to_write_unless_it_only_loads(text, may_write):
    @gw.kernel
    def kernel(x):
        gw.cuda.asm(text, x, returns=gw.u64 if "u64" in text else gw.f32)

    assert bool(kernel.compile(np.zeros(4, np.float32), target="cuda:sm_80")._plan.exposed) == may_write


def test_a_tensor_that_needs_a_gradient_is_refused(device):
    weight, out = torch.nn.Parameter(torch.ones(4, device=device)), torch.zeros(4, device=device)
    uses = [
        lambda: add_into[1, 32](out, weight),
        lambda: add_into[1, 32](weight, out),
        lambda: add_into[1, 32](out, gw.Tensor(weight)),
        lambda: gw.ops.add(weight, 1),
        lambda: gw.ops.sum(weight),
        lambda: gw.ops.sort(weight),
        lambda: gw.ops.matmul(weight, weight),
        lambda: gw.Tensor(weight).fill(1),
    ]
    for use in uses:
        with torch.no_grad():
            for _ in range(UNTIL_NATIVE):
                use()
        with pytest.raises(gw.LaunchError, match=r"no_grad.*detach.*custom_op"):
            use()
    assert gw.Tensor(weight)[::2].numpy().tolist() == [1, 1]
    assert gw.DeviceContext.of(weight).tensor(weight[::2]).numpy().tolist() == [1, 1]


def test_a_tensor_with_a_tangent_is_refused(device):
    x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
    with torch.autograd.forward_ad.dual_level():
        for _ in range(UNTIL_NATIVE):
            add_into[1, 32](out, x)
        with pytest.raises(gw.LaunchError, match="needs a gradient"):
            add_into[1, 32](out, torch.autograd.forward_ad.make_dual(x, x))


def test_inference_mode(device):
    with torch.inference_mode():
        x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
        for _ in range(UNTIL_NATIVE):
            add_into[1, 32](out, x)
    assert out.tolist() == [UNTIL_NATIVE] * 4
