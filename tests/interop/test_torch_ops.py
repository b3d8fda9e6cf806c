"""Launches as PyTorch custom ops."""

import math

import pytest

import gridwork as gw

torch = pytest.importorskip("torch", reason="needs PyTorch")

from gridwork.interop.torch import custom_op  # noqa: E402

pytestmark = pytest.mark.no_ptxas


@gw.kernel
def gate_forward(out, x, y, scale):
    for i in gw.grid.range(out.size):
        out.flat[i] = scale * math.sin(x.flat[i]) * y.flat[i]


@gw.kernel
def gate_backward(x_grad, y_grad, out_grad, x, y, scale):
    for i in gw.grid.range(x.size):
        x_grad.flat[i] = out_grad.flat[i] * scale * math.cos(x.flat[i]) * y.flat[i]
        y_grad.flat[i] = out_grad.flat[i] * scale * math.sin(x.flat[i])


@custom_op("gridwork_tests::gate", gate_forward[gw.AUTO, 64], backward=gate_backward[gw.AUTO, 64])
def gate(x: torch.Tensor, y: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
    return torch.empty_like(x)


@gw.kernel
def pick_forward(out, signs, table, index, bias, shifts):
    i = gw.global_idx.x
    if i < len(index):
        out[i] = math.exp(table[index[i] + shifts[0]] + (0 if bias is None else bias[i]))
        signs[i] = table[index[i]] > 0


@gw.kernel
def pick_backward(table_grad, index_grad, bias_grad, out_grad, signs_grad, table, index, bias, shifts, out, signs):
    gw.static_assert(index_grad is None and signs_grad is None, "integers have no gradient")
    for i in gw.grid.range(len(index)):
        gw.atomic.add(table_grad, index[i] + shifts[0], out_grad[i] * out[i])
        if bias is not None:
            bias_grad[i] = out_grad[i] * out[i]


def launch_pick(out, *others):
    pick_forward[gw.ceildiv(len(out), 32), 32](out, *others)


@custom_op("gridwork_tests::pick", launch_pick, backward=pick_backward[2, 32], backward_takes_outputs=True)
def pick(
    table: torch.Tensor, index: torch.Tensor, bias: torch.Tensor | None = None, *, shifts: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    return table.new_empty(index.shape), torch.empty_like(index)


@gw.kernel
def add_into(total, x):
    for i in gw.grid.range(len(x)):
        total[i] += x[i]


@custom_op("gridwork_tests::accumulate", add_into[1, 64], mutates=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    """It has no outputs."""


def random(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights))


def test_opcheck(device):
    index = torch.tensor([0, 2, 2, 1], device=device)
    for op, args, kwargs in [
        (gate, (random(device, 3, 5), random(device, 5, 3).detach().T), {}),
        (pick, (random(device, 6), index, random(device, 4)), {"shifts": [1]}),
        (accumulate, (random(device, 5).detach(), random(device, 5).detach()), {}),
    ]:
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


def test_values_and_gradients(device):
    for shape in [(3, 5), (0, 5)]:
        x, y = random(device, *shape), random(device, *shape)
        assert_same_with_gradients(gate(x, y), 2 * x.sin() * y, (x, y))
        assert_same_with_gradients(torch.ops.gridwork_tests.gate(x, y, scale=3), 3 * x.sin() * y, (x, y))
    table, index, bias = random(device, 6), torch.tensor([0, 2, 2, 1], device=device), random(device, 4)
    out, signs = pick(table, index, shifts=[1])
    assert torch.equal(signs, (table[index] > 0).long())
    assert_same_with_gradients(out, table[index + 1].exp(), (table,))
    assert_same_with_gradients(pick(table, index, bias, shifts=[0])[0], (table[index] + bias).exp(), (table, bias))


def test_compiled_with_dynamic_shapes_and_no_graph_break(device):
    def model(total, x, y):
        accumulate(total, x.detach()[0])
        return gate(x + 1, y).cos()

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in [(3, 5), (4, 7)]:
        x, y, total = random(device, *shape), random(device, *shape), torch.ones(shape[1], device=device).double()
        assert_same_with_gradients(compiled(total, x, y), (2 * (x + 1).sin() * y).cos(), (x, y))
        torch.testing.assert_close(total, 1 + x.detach()[0])


def test_compiled_by_inductor(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, y = random("cpu", 3, 5), random("cpu", 5, 3)
    # With only views between the ops, Inductor has no C++ to build.
    compiled = torch.compile(lambda x, y: gate(x.T, y, 3.0).T, fullgraph=True)
    assert_same_with_gradients(compiled(x, y), 3 * x.sin() * y.T, (x, y))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_forward_and_backward_in_a_cuda_graph(device, backend):
    x, y, weights = random(device, 3, 5), random(device, 3, 5), random(device, 3, 5).detach()
    forward = torch.compile(lambda x, y: gate(x, y), backend=backend, fullgraph=True) if backend else gate

    def step():
        out = forward(x, y)
        return out.detach(), *torch.autograd.grad(out, (x, y), weights)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for _ in range(2):
        with torch.no_grad():
            x.normal_()
            graph.replay()
            expected = 2 * x.sin() * y, weights * 2 * x.cos() * y, weights * 2 * x.sin()
        torch.testing.assert_close(results, expected)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"`launch` must be `kernel\[grid, block\]`"):
        custom_op("gridwork_tests::bad", add_into)
    with pytest.raises(ValueError, match="no `backward` for an op that mutates"):
        custom_op("gridwork_tests::bad", add_into[1, 1], backward=add_into[1, 1], mutates=["x"])

    def of_a_list(xs: list[torch.Tensor]) -> torch.Tensor:
        return torch.empty_like(xs[0])

    with pytest.raises(TypeError, match="list of tensors"):
        custom_op("gridwork_tests::bad", add_into[1, 1], backward=add_into[1, 1])(of_a_list)
    with pytest.raises(IndexError, match="`y`"):
        gate(torch.ones(3), torch.ones(2))


@gw.kernel
def count_and_copy(out, x, counter):
    counter[0] += 1
    out[0] = x[0]


def test_a_write_that_mutates_does_not_name_is_refused_before_it_happens():
    def allocate(x: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    honest = custom_op("gridwork_tests::honest", count_and_copy[1, 1], mutates=["counter"])(allocate)
    silent = custom_op("gridwork_tests::silent", count_and_copy[1, 1], mutates=["x"])(allocate)
    by_an_op = custom_op("gridwork_tests::by_an_op", lambda out, x, y: gw.ops.add(y, 1, out=y[:]))(allocate)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            x, counter = torch.ones(1), torch.zeros(1)
            for calls in range(1, 12):  # The later ones are native.
                honest(x, counter)
                for op in (silent, by_an_op):
                    with pytest.raises(gw.LaunchError, match=r"input `counter`.*`mutates`"):
                        op(x, counter)
                assert counter.item() == calls
            assert honest(counter, counter).item() == 12


def test_a_backward_launch_may_write_only_the_gradients():
    @gw.kernel
    def in_place(x_grad, out_grad, x):
        out_grad[0] *= 2
        x_grad[0] = out_grad[0]

    @custom_op("gridwork_tests::spoils", lambda out, x: gw.ops.add(x, x, out=out), backward=in_place[1, 1])
    def spoils(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    with pytest.raises(gw.LaunchError, match="only to the inputs' gradients"):
        spoils(torch.ones(1, requires_grad=True)).backward(torch.ones(1))


def test_a_derivative_that_an_op_lacks_is_never_zero():
    @custom_op("gridwork_tests::add_to", lambda total, x: gw.ops.add(total, x, out=total), mutates=["total"])
    def add_to(total: torch.Tensor, x: torch.Tensor) -> None:
        pass

    x, y = torch.ones(3), torch.ones(3)
    with pytest.raises(RuntimeError, match="no forward derivative"):
        torch.func.jvp(lambda x: gate(x, y), (x,), (x,))
    with pytest.raises(RuntimeError, match="no forward derivative"):
        torch.func.jacfwd(lambda x: torch.ops.gridwork_tests.gate(x, y))(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward derivative"):
        gate(y, torch.autograd.forward_ad.make_dual(x, x))
    assert torch.equal(torch.func.jvp(lambda x: x * gate(y, y), (x,), (x,))[1], gate(y, y))
    with pytest.raises(RuntimeError, match="`total`, so it has no derivative"):
        add_to(x, torch.ones(3, requires_grad=True))
    add_to(x, y)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(device, dtype):
    def launch(out, x, seen, index, scale):
        gw.ops.multiply(x, scale, out=out)
        gw.Tensor(seen).fill(x.element_size() + index.element_size())

    def allocate(x: torch.Tensor, seen: torch.Tensor, index: torch.Tensor, *, scale: float) -> torch.Tensor:
        return torch.empty_like(x)

    name = f"gridwork_tests::cast_{device}_{dtype.itemsize}"
    op = custom_op(name, launch, mutates=["seen"], autocast=dtype)(allocate)
    x, seen, index = torch.ones(3, dtype=torch.float16), torch.zeros(1, dtype=torch.float16), torch.tensor([1])
    x, seen, index = x.to(device), seen.to(device), index.to(device)
    assert op(x, seen, index, scale=2).dtype == torch.float16
    with torch.autocast(device):
        assert op(x.double(), seen, index, scale=2).dtype == torch.float64
        torch.testing.assert_close(op(x, seen, index, scale=2), torch.full((3,), 2, dtype=dtype, device=device))
    assert seen.item() == dtype.itemsize + 8


def test_autocast_with_a_gradient_and_compiled(device):
    def allocate(x: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.empty_like(x)

    launches = {"launch": gate_forward[1, 64], "backward": gate_backward[1, 64]}
    op = custom_op(f"gridwork_tests::cast_{device}", **launches, autocast=torch.float64)(allocate)
    x = torch.tensor([[0.5, 1], [2, 3]], device=device, requires_grad=True)
    with torch.autocast(device):
        ours = torch.compile(lambda x: op(x, x, 1.0), backend="aot_eager", fullgraph=True)(x)
        theirs = x.double().sin() * x
    assert_same_with_gradients(ours, theirs, (x,))
    with pytest.raises(TypeError, match="`autocast` must be a float type"):
        custom_op("gridwork_tests::bad", **launches, autocast=True)


def test_a_derived_backward_pass(device):
    def allocate(
        table: torch.Tensor, index: torch.Tensor, bias: torch.Tensor | None = None, *, shifts: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return table.new_empty(index.shape), torch.empty_like(index)

    op = custom_op(f"gridwork_tests::derived_{device}", launch_pick, backward=gw.AUTO)(allocate)
    table, index, bias = random(device, 6), torch.tensor([0, 2, 2, 1], device=device), random(device, 4)
    for inputs in [(table, index, bias), (table.detach(), index, bias), (table, index)]:
        assert torch.autograd.gradcheck(lambda *given: op(*given, shifts=[1])[0], inputs, nondet_tol=1e-12)
    assert set(torch.library.opcheck(op, (table, index, bias), {"shifts": [1]}).values()) == {"SUCCESS"}


@gw.kernel
def multiply_into(out, x):
    out[gw.thread_idx.x] *= x[gw.thread_idx.x] * x[gw.thread_idx.x]


def test_a_derived_pass_knows_what_the_outputs_start_as():
    def declare(name, start):
        def allocate(x: torch.Tensor) -> torch.Tensor:
            return start(x)

        return custom_op(f"gridwork_tests::{name}", multiply_into[1, 2], backward=gw.AUTO)(allocate)

    x = torch.tensor([1 + 2j, 3 - 1j], dtype=torch.complex128, requires_grad=True)
    assert_same_with_gradients(declare("from_three", lambda x: torch.full_like(x, 3))(x), 3 * x * x, (x,))
    with pytest.raises(gw.LaunchError, match="starts an output from its inputs' values"):
        declare("from_a_copy", torch.clone)(x).abs().sum().backward()
