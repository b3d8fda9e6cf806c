"""Plain launches inside `torch.compile`."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw

torch = pytest.importorskip("torch", reason="needs PyTorch")
pytestmark = pytest.mark.no_ptxas


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


@gw.kernel
def axpy(total, x, scale):
    i = gw.global_idx.x
    if i < len(total):
        total[i] += scale * x[i]


def accumulate(total, x, scale):
    before = total * 1
    axpy[gw.ceildiv(len(x), 32), 32](total, x + 1, scale=scale)
    return before, total * 2


def test_its_writes_are_known_and_sizes_and_numbers_may_change(device):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(accumulate, backend=keep, fullgraph=True)
    for size in range(40, 50):
        total, x, scale = torch.ones(size, device=device), torch.arange(size, device=device) * 1.0, size + 0.5
        version, expected = x._version, 1 + scale * (x + 1)
        torch.testing.assert_close((*compiled(total, x, scale), total), (torch.ones_like(x), 2 * expected, expected))
        assert x._version == version
    assert len(graphs) <= 3  # One for the first call, and up to two tries at one for all the others.


class Pair(NamedTuple):
    out: object
    x: object


@dataclasses.dataclass
class Options:
    function: object
    dtype: object
    bias: object = None


@gw.kernel
def apply(pair, options):
    for i in gw.grid.range(len(pair.out)):
        pair.out[i] = options.dtype(options.function(pair.x[i]))


@gw.kernel
def count_on(out, x):
    out[1] = x[0] + 1
    out[2] = x[1] + 1


def test_structs_functions_and_views_of_one_tensor(device):
    def model(x, weights):
        out = torch.empty_like(x)
        apply[gw.AUTO, 32](Pair(out, weights.detach()), Options(math.sqrt, gw.i32))
        count_on[1, 1](out[1:], out[1:])
        return out * weights

    x, weights = torch.zeros(4, device=device), torch.tensor([5.0, 10, 50, 99], device=device, requires_grad=True)
    traces_dataclasses = torch.__version__ >= "2.13"
    torch.compile(model, backend="aot_eager", fullgraph=traces_dataclasses)(x, weights).sum().backward()
    assert weights.grad.tolist() == [2, 3, 4, 5]


def test_by_inductor(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    bound = gw.kernel(axpy)[1, 32]

    def twice(total, x):  # With nothing between the launches, Inductor has no C++ to build.
        axpy[1, 32](total, x, 2.0)
        bound(x, total, 1.0)

    total, x = torch.ones(3, device=device), torch.ones(3, device=device)
    torch.compile(twice, fullgraph=True)(total, x)
    assert (total.tolist(), x.tolist()) == ([3] * 3, [4] * 3)


def test_what_cannot_be_an_op_is_launched_as_usual():
    own = gw.DeviceContext("cpu").zeros(3)

    def model(x):
        axpy[1, 32](own, x * 2, 1.0)
        return x + 1

    torch.compile(model, backend="aot_eager")(torch.ones(3))
    np.testing.assert_array_equal(own.numpy(), 2)
    needy = torch.ones(3, requires_grad=True)
    for fullgraph, kind in [(True, torch._dynamo.exc.Unsupported), (False, gw.LaunchError)]:
        torch.compiler.reset()
        with pytest.raises(kind, match="needs a gradient"):
            torch.compile(accumulate, backend="aot_eager", fullgraph=fullgraph)(torch.ones(3), needy, 1.0)
