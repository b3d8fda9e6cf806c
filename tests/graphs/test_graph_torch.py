"""Graphs over PyTorch's tensors and modules."""

import contextlib
import functools

import numpy as np
import pytest
from graph_scenarios import assert_same_story, outcome, stories

import gridwork as gw
from gridwork import ops
from gridwork.graphs import calling

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.no_ptxas
REPEATS = 4  # A GPU records the second call, and replays it.


@gw.kernel
def add_into(out, x):
    for i in gw.grid.range(len(x)):
        out[i] += x[i]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(1, 2))
        self.register_buffer("bias", torch.ones(2))

    def forward(self, x):
        return (x * self.weight.T + self.bias) * (2.0 if self.training else 1.0)


def story_of_tensors_that_move(wrap, t, device):
    p, array, x = torch.ones(2, device=device), np.ones(2, np.float32), t(1)
    view = gw.Tensor(p)
    steps = [wrap(lambda: x + p), wrap(lambda: x + view), wrap(lambda: x + array)]
    steps.append(functools.partial(wrap(lambda p: x + p), p))
    for change in (
        lambda: None,
        lambda: p.resize_(5000).fill_(2).resize_(2),
        lambda: setattr(p, "data", torch.full((2,), 3.0, device=device)),
        lambda: p.set_(torch.full((3,), 4.0, device=device)),
        lambda: setattr(p, "data", p.data.to(torch.float16)),
        lambda: array.resize(5000, refcheck=False),
    ):
        change()
        others = [torch.full((2,), 9.0, device=device) for _ in range(20)]
        yield [step() for step in steps for _ in range(REPEATS)], others


def story_of_a_module(wrap, t, device):
    torch.manual_seed(0)
    layer, x = Layer(), t(1, 2)
    model = torch.nn.Sequential(layer, Layer()).to(device)
    step = wrap(model)
    for change in (
        *(lambda: None, model.eval, lambda: layer.weight.mul_(2), lambda: model.to(torch.float16), model.float),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.ones(1, 2, device=device))),
        lambda: layer.register_forward_hook(lambda module, given, result: result * 2.0),
        lambda: model.append(Layer().to(device)),
    ):
        with torch.no_grad():
            change()
            yield [step(x) for _ in range(REPEATS)]


def story_of_torch_between_the_steps(wrap, t, device):
    torch.manual_seed(0)
    p, x = torch.ones(2, device=device), t(1, 2)

    def moving(x):
        before = x + p
        p.resize_(5000).fill_(3).resize_(2)
        return before + p

    def writing(x):
        before = x + p
        p.add_(1)
        ops.add(p, x, out=p)
        return before, x + 2 * p, p.sum().item(), p.tolist()

    def through_numpy(x):
        array = np.ones(2, np.float32)
        before = ops.add(shared := torch.from_numpy(array), 1.0)
        array += 1
        return before, ops.add(shared, 1.0)

    def borrowing(x):
        if x.ctx.device.kind != "opencl":
            torch.from_dlpack(y := x * 2.0).add_(1)
            return y + x

    for function in (moving, writing, through_numpy, borrowing, lambda x: x + torch.rand(2).to(device)):
        step = wrap(function)
        yield [step(x) for _ in range(REPEATS)], p


def story_of_a_copy_after_a_write(wrap, t, device):
    step, p = wrap(lambda p: gw.Tensor(ops.add(p, 1.0, out=p)).copy()), torch.ones(2, device=device)
    yield [step(p) for _ in range(REPEATS)]


def story_of_state_that_is_kept_by_parameter(wrap, t, device):
    p = torch.ones(2, device=device)
    state = {p: t(1, 2)}
    step = wrap(lambda parameters: [ops.add(p, state[p], out=p) for p in parameters])
    yield [step([p]) for _ in range(REPEATS)], p
    calls = []
    counted = wrap(lambda p: calls.append(ops.add(p, state[p])))  # Too small to be worth recording for long.
    yield [counted(p) for _ in range(12)], calls


def story_of_versions(wrap, t, device):
    read, written, x = torch.ones(2, device=device), torch.ones(2, device=device), t(1, 2)
    view = gw.Tensor(written)
    for function, *args in [
        (lambda: ops.add(x * 2.0, read, out=written),),
        (lambda: view.fill(x * 2.0 + read),),
        (lambda: add_into[1, 32](written, read),),
        (lambda out, given: ops.add(x * 2.0, given, out=out), written, read),
        (lambda out, given: add_into[1, 32](out[:1], given[:1]), written, read),
    ]:
        step = wrap(function)
        for _ in range(REPEATS):
            before = written._version, read._version
            step(*args)
            yield written._version > before[0], read._version > before[1], written


def story_of_gradients(wrap, t, device):
    p, x = torch.ones(2, device=device), t(1, 2)

    @torch.no_grad()
    def without():
        return x + p

    for function, *args in [(lambda: x + p,), (lambda p: x + p, p), (lambda: add_into[1, 32](x, p),), (without,)]:
        step = wrap(function)
        for needs, mode in [(False, contextlib.nullcontext), (True, torch.no_grad), (True, contextlib.nullcontext)]:
            p.requires_grad_(needs)
            with mode():
                yield [outcome(step, *args) for _ in range(REPEATS)], x


@pytest.mark.parametrize("story", stories(globals()), ids=lambda story: story.__name__.removeprefix("story_of_"))
def test_a_graph_does_what_its_function_does(ctx, story):
    device = "cuda" if ctx.device.kind == "cuda" else "cpu"
    # PyTorch's stream is the queue on which all of a GPU's work can be one CUDA graph.
    home = gw.DeviceContext.of(torch.ones(1, device=device)) if device == "cuda" else ctx
    assert_same_story(story, lambda *values: home.tensor(np.float32(values)), device)


def test_a_module_is_one_kernel_and_is_not_run_again(monkeypatch):
    step, x = gw.graph(torch.nn.Sequential(Layer(), Layer())), torch.ones(2)
    with torch.no_grad():
        expected = step(x).numpy()
        assert [node.op for node in step.trace(x).nodes if node.op not in ("view", "constant")] == ["fused"]
        monkeypatch.delattr(calling.GraphFunction, "_call_lazily")
        np.testing.assert_array_equal(step(x).numpy(), expected)
    monkeypatch.undo()
    with pytest.raises(gw.LaunchError, match=r"no_grad.*detach.*custom_op"):
        step(x)
