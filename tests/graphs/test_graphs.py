"""A graph gives what its function gives, in fewer kernels."""

import dataclasses
import math
import pickle

import assembling
import numpy as np
import pytest

import gridwork as gw
from gridwork import ops
from gridwork.jit import compiler

pytestmark = pytest.mark.no_ptxas


def random(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def kernels_in(graph):
    return [node.op for node in graph.nodes if node.op not in ("view", "item", "constant", "empty")]


def as_list(results):
    return [item.numpy() for item in (results if isinstance(results, tuple | list) else [results]) if item is not None]


def agrees(ctx, function, *args, kernels=None, calls=1, tolerance=1e-5, fast=None):
    """On copies of the arguments, which must also end up the same. A GPU records the second call, and replays it."""
    fast = fast or gw.graph(function)
    ours, theirs = ([ctx.tensor(x) if isinstance(x, np.ndarray) else x for x in args] for _ in range(2))
    if kernels is not None:
        assert kernels_in(fast.trace(*ours)) == kernels, fast.trace(*ours)
    for _ in range(4 if ctx.device.kind == "cuda" else calls):
        found, expected = as_list(fast(*ours)), as_list(function(*theirs))
        found, expected = (
            [*a, *(x.numpy() for x in b if isinstance(x, gw.Tensor))] for a, b in [(found, ours), (expected, theirs)]
        )
        for a, b in zip(found, expected, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            np.testing.assert_allclose(a.astype(complex), b.astype(complex), rtol=tolerance, atol=tolerance)
    return fast


@pytest.fixture
def cpu():
    with gw.DeviceContext("cpu") as context:
        yield context


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1)[..., None]
    return centred / np.sqrt(ops.mean(centred * centred, -1, keepdims=True) + 1e-5) * weight + bias


def softmax(x):
    weights = ops.exp(x - ops.max(x, -1, keepdims=True))
    return weights / (ops.sum(weights, -1) * 1)[..., None]


def adam(p, g, m, v, rate, step):
    m[...] = 0.9 * m + 0.1 * g
    v *= 0.999
    v += 0.001 * g * g
    p -= rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)


def gelu(x):
    return 0.5 * x * (1 + math.erf(x / math.sqrt(2)))


def network(x, w1, b1, w2, b2):
    return ops.map(gelu, x @ w1 + b1) @ w2 + b2


def test_a_chain_with_broadcasting_is_one_kernel(ctx):
    def chain(x, column, row, k):
        y = np.where(x > column * 2, ops.exp(x), abs(row + 1) ** 0.5)
        return y * k, (y.astype(gw.f16) + 1).astype(gw.i32) // 2

    agrees(ctx, chain, random(5, 37), random(5, 1), random(37), 3, kernels=["fused"])


@pytest.mark.parametrize(("function", "others"), [(layer_norm, 2), (softmax, 0)])
def test_rows_are_one_kernel_that_is_not_compiled_for_a_size(ctx, function, others, monkeypatch, batch):
    fast, compiled = gw.graph(function), []
    for first, second in [(5, 7), (65, 101), (1000, 9000)]:  # Some lanes, a warp and a block for each row.
        arguments = [[random(2, 3, n), *[random(n)] * others] for n in (first, second)]
        with assembling.every_kernel(batch, "check", ["sm_89"]) if assembling.is_wanted() else monkeypatch.context():
            fast(*map(ctx.tensor, arguments[0]))
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "observers", [lambda *inputs: compiled.append(inputs[1])])
            fast(*map(ctx.tensor, arguments[1]))
        agrees(ctx, function, *arguments[1], kernels=["fused"], fast=fast)
    assert not compiled or ctx.device.kind == "opencl"  # There, each size of block is compiled.


@pytest.mark.parametrize(("shape", "axis"), [((9, 5000), None), ((600, 3, 40), 0), ((4, 50, 6), (0, 2))])
def test_other_reductions_take_work_in_and_out(ctx, shape, axis):
    agrees(ctx, lambda x: np.sqrt((x * x).mean(axis) + 1), random(*shape), kernels=["fused"])


def test_long_columns_go_in_stages(ctx):
    def standardise(x):
        x *= 2
        centred = x - x.mean(0, keepdims=True)
        spread = ops.max(centred, 0, keepdims=True) - ops.min(centred, 0, keepdims=True)
        return centred / spread, spread

    def doubled_and_total(x):
        x *= 2
        return x.sum(0) + 1

    for function in (standardise, doubled_and_total):
        agrees(ctx, function, random(600, 16), kernels=["fused"], tolerance=1e-4)


def test_a_row_is_overwritten_only_after_its_last_read(ctx):
    def in_place(x, adds_itself):
        x[...] = softmax(x) + x if adds_itself else softmax(x)

    for adds_itself in (False, True):
        agrees(ctx, in_place, random(3, 70), adds_itself, kernels=["fused"])


def test_division_by_a_rows_value_is_right_at_the_edges(ctx):
    edges = np.float32([0, -0.0, 1, 3, -7, 1e-45, 1e-39, 1e-31, 1e31, 3e38, np.inf, np.nan])
    x = np.tile(np.concatenate([edges, random(52) * 9]), (64, 1))
    by = np.concatenate([edges, random(52)])[:, None]
    found = gw.graph(lambda x, by: x / ops.max(by + np.zeros(64, np.float32) * -1, -1, keepdims=True))(x, by).numpy()
    with np.errstate(all="ignore"):
        expected = x / by
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-45)
    assert (np.signbit(found) == np.signbit(expected))[expected == expected].all()


def test_an_adam_step_is_one_kernel(ctx):
    fast = gw.graph(adam)
    for step in (1, 2, 3):
        agrees(ctx, adam, random(50), random(51)[1:], random(50) / 9, abs(random(50)), 0.1 / step, step, fast=fast)
    assert kernels_in(fast.trace(*[ctx.zeros(9) for _ in range(4)], 0.1, 1)) == ["fused"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_epilogues(ctx, dtype):
    sizes = [(2, 20, 32), (32, 48), (48,), (48, 3), (2, 20, 1)]
    arguments = [random(*size, dtype=dtype) / 4 for size in sizes]
    agrees(ctx, network, *arguments, kernels=["matmul", "matmul"], tolerance=1e-5 if dtype is np.float32 else 5e-3)


def test_an_epilogue_on_hopper(hopper):
    sizes = [(130, 64), (64, 72), (72,)]
    arguments = [random(*size, dtype=np.float16) / 4 for size in sizes]
    agrees(hopper, lambda a, b, c: np.maximum(a @ b + c, 0), *arguments, kernels=["matmul"], tolerance=5e-3)


@gw.kernel
def bump(x, by):
    for i in gw.grid.range(x.size):
        x.flat[i] += by


def test_launches_and_writes_keep_their_order(ctx):
    def function(x, y, by):
        before = x * 2
        bump[gw.ceildiv(len(x), 2), 32](x, by)
        after = x * 2
        x[1:] = x[:-1] + 1
        scratch = x.ctx.zeros(x.shape)
        scratch[::2] = 5
        bump[1, 32, x.ctx](scratch[1:], by=1)
        ops.cumsum(scratch + after, out=y)
        return before + after, x[2] + y, ops.sort(y * -1)[::-1]

    agrees(ctx, function, random(6), random(6), 2.0, calls=2)


def test_arguments_that_overlap(ctx):
    def function(a, b):
        a += 1
        return b * 2

    fast, x = gw.graph(function), ctx.zeros(5)
    assert fast(x[:4], ctx.zeros(4)).numpy().tolist() == [0] * 4
    assert fast(x[:4], x[:4]).numpy().tolist() == [4] * 4
    assert fast(x[:4], x[1:]).numpy().tolist() == [6, 6, 6, 0]


def test_captured_tensors_are_live_even_in_a_native_launch(ctx):
    counter, weights = ctx.zeros(2), ctx.full(2, 3.0)
    for _ in range(20):
        bump[1, 32](counter, 0.0)

    @gw.graph
    def function(x):
        bump[1, 32](counter, 1.0)
        return x + counter * weights

    x = ctx.zeros(2)
    assert [function(x)[0] for _ in range(4)] == [3, 6, 9, 12]
    weights.fill(1)
    assert function(x)[0] == 5


def test_a_result_is_never_overwritten(ctx):
    fast, x, kept = gw.graph(lambda x: (ops.cumsum(x + 1) * 2, x[1:])), ctx.zeros(4), []
    for call in range(30):
        x.fill(call)
        result, view = fast(x)
        assert result[0] == 2 * (call + 1) and view.shape == (3,) and view[0] == call
        kept += [(call, result[:1].unchecked())] * (call % 5 == 4)
    assert [(call, 2 * (call + 1)) for call, _ in kept] == [(call, item.item()) for call, item in kept]


def test_dead_and_repeated_work_goes(cpu):
    def function(a, b):
        ops.sort(a), ops.exp(b).fill(1)
        return ops.cumsum(a) + ops.cumsum(a), a @ b, a @ b

    agrees(cpu, function, random(3, 3), random(3, 3), kernels=["gridwork.cumsum", "add", "matmul", "matmul"])


def test_an_intermediate_is_reused(cpu, monkeypatch):
    sizes, allocate = [], cpu._queue.allocate
    chain, x = gw.graph(lambda x: ops.argmax(x, 0) * 2 + 1), cpu.tensor(random(3, 3))
    chain(x)
    monkeypatch.setattr(cpu._queue, "allocate", lambda size: (sizes.append(size), allocate(size))[1])
    chain(x)
    assert sizes == [24]


def test_numbers_that_are_looked_at_are_part_of_the_graph(cpu):
    @dataclasses.dataclass
    class Settings:
        count: int
        scale: float

    def function(x, settings, *, mode="plain"):
        x = x[: settings.count] * math.sqrt(settings.scale)
        return {"result": x if settings.scale > 1 and mode == "plain" else -x, "twice": settings.count * 2}

    fast, x = gw.graph(function), np.ones(5, np.float32)
    for count, scale, mode, expected in [
        (2, 4.0, "plain", [2, 2]),
        (1, 0.25, "plain", [-0.5]),
        (1, 4.0, "other", [-2]),
    ]:
        found = fast(x, Settings(count, scale), mode=mode)
        assert found["result"].numpy().tolist() == expected and found["twice"] == 2 * count


def test_an_overridden_op_is_never_fused_away(ctx):
    calls = []

    @gw.implement("gridwork.cbrt", name="tests.counting", approximate=True)
    def counting(x, out=None):
        calls.append(1)
        return x * 100

    fast, x = gw.graph(lambda x: ops.cbrt(x + 7) + 1), ctx.full(3, 1.0)
    assert fast(x)[0] == 3 and kernels_in(fast.trace(x)) == ["fused"]
    with ops.use({"gridwork.cbrt": "tests.counting"}):
        assert kernels_in(fast.trace(x)) == ["add", "gridwork.cbrt", "add"] and fast(x)[0] == 801
        calls.clear()
        assert [fast(x)[0] for _ in range(4)] == [801] * 4 and len(calls) == 4
    assert fast(x)[0] == 3


@gw.op("tests.graphs.swish")
def swish(x, scale=1):
    values = x.numpy()
    return x.ctx.tensor(scale * values / (1 + np.exp(-values)))


def use_swish(graph):
    for node, (x,) in graph.match(lambda x: x * (1 / (1 + ops.exp(-x)))):
        graph.replace(node, swish, x)
    return graph


def test_a_transform_swaps_a_pattern(ctx):
    def function(x, y):
        return 1 / (np.exp(-x.T) + 1) * x.T + x * (1 / (1 + ops.exp(-y)))

    fast = gw.graph(function, transforms=[use_swish])
    agrees(ctx, function, random(3, 3), random(3), kernels=["tests.graphs.swish", "fused"], fast=fast)


def test_a_pattern_does_not_match_across_a_write(cpu):
    def function(x):
        gate = 1 / (1 + ops.exp(-x))
        x += 1
        return x * gate

    assert "tests.graphs.swish" not in kernels_in(gw.graph(function, transforms=[use_swish]).trace(cpu.zeros(2)))


def test_an_op_that_writes_or_whose_shape_varies(cpu):
    @gw.op("tests.graphs.clear")
    def clear(x):
        x.fill(0)
        return x[1:]

    @gw.op("tests.graphs.positive")
    def positive(x):
        return x.numpy()[x.numpy() > 0]

    def function(x):
        y = x + 1
        doubled = y * 2
        clear(y).fill(3)
        return doubled + y

    agrees(cpu, function, random(4))
    for values in ([1, -1, 2], [1, 1, 1]):
        agrees(
            cpu, lambda x: ops.add(positive(x), 1) * 2, np.float32(values), kernels=["tests.graphs.positive", "fused"]
        )


def test_a_trace_writes_nothing_and_leaves_real_tensors(cpu):
    total, kept = cpu.zeros(2), []

    @gw.op("tests.graphs.accumulate")
    def accumulate(x):
        total[...] = total + x
        return total[: int(x[0])]

    def function(state):
        state["x"] += 1
        state["y"] = accumulate(state["x"])
        kept.append(state["y"] * 3)

    state = {"x": cpu.zeros(2)}
    assert kernels_in(gw.graph(function).trace(state)) == ["fused", "tests.graphs.accumulate", "multiply"]
    assert [item.numpy().tolist() for item in (*state.values(), total, *kept)] == [[0, 0], [0, 0], [3]]


def test_a_transform_never_makes_an_op_run_an_extra_time(cpu):
    given = []

    @gw.op("tests.graphs.noted")
    def noted(x):
        given.append(x.numpy().tolist())
        return x * 10

    @gw.op("tests.graphs.halves")
    def halves(x):
        return x[:1] * 1, x[1:] * 1

    def bring_in(graph):
        for node, (x,) in graph.match(lambda x: ops.exp(x)):
            graph.replace(node, lambda x: noted(x) + halves(x)[1], x)
        return graph

    def take_out(graph):
        for node, (x,) in graph.match(lambda x: noted(x)):
            graph.replace(node, lambda x: x * 100, x)
        return graph

    fast, x = gw.graph(lambda x: ops.exp(x + 1), transforms=[bring_in]), cpu.tensor(np.float32([1, 2]))
    assert [fast(x).numpy().tolist() for _ in range(2)] == [[23, 33]] * 2 and given == [[2, 3]] * 2
    assert gw.graph(lambda x: noted(x + 1) + 1, transforms=[take_out])(x).numpy().tolist() == [201, 301]
    assert gw.graph(lambda x: noted(x + 1) + 1, transforms=[bring_in])(x).numpy().tolist() == [21, 31]
    assert len(given) == 3
    wrong = gw.graph(lambda x: x.sum(), transforms=[lambda graph: graph.replace(graph.nodes[0], noted, *graph.inputs)])
    with pytest.raises(gw.LaunchError, match=r"noted where it must give f32\[\], but it gave f32\[2\]"):
        wrong(x)


def test_it_prints(cpu):
    graph = gw.graph(lambda x, k: (ops.softmax(x[::2] * k + 1), x.sum())).trace(np.zeros(4, np.float32), 2.0)
    assert str(graph).splitlines() == [
        "graph <lambda>(x: f32[4])",
        "  %0: f32[2] = view(x, strides=(2,), offset=0)",
        "  %1: f32[2] = fused[multiply, add](%0, k, 1)",
        "  %2: f32[2] = gridwork.softmax(%1)",
        "  %3: f32[] = sum(x, axes=(-1,), keepdims=False)",
        "  return %2, %3",
    ]
    dot = gw.graph(lambda **given: given['a"b'] + 1).trace(**{'a"b': np.zeros(1)}).to_dot()
    assert 'n0 [label="a\\"b\\nf64[1]"' in dot and "n0 -> n1;" in dot and "n1 -> result;" in dot


def test_a_tensor_that_is_kept_from_a_transform_is_refused(cpu):
    kept = []

    def keep(graph):
        return graph.replace(graph.nodes[0], lambda x: kept.append(x) or x * 2, *graph.inputs)

    gw.graph(lambda x: x + x, transforms=[keep])(cpu.zeros(2))
    for use in (lambda x: x + 1, lambda x: bump[1, 1](x, 1), gw.Tensor.numpy, gw.graph(lambda x: x * 2)):
        with pytest.raises(gw.LaunchError, match="kept from a transform"):
            use(kept[0])


def test_eager_errors_are_the_same(cpu):
    read_only = np.zeros(2)
    read_only.flags.writeable = False
    for function, message in [
        (lambda x: x + np.zeros(3), "cannot be broadcast"),
        (lambda x: x.fill(1), "read-only"),
        (lambda x: x[None] @ x[None], "cannot multiply"),
        (lambda x: x.sum(3), "axis 3"),
    ]:
        with pytest.raises(gw.Error, match=message):
            gw.graph(function)(read_only)


def test_a_transforms_mistake_is_named(cpu):
    def drop(graph):
        del graph.nodes[0]
        return graph

    def reorder(graph):
        graph.nodes.reverse()
        return graph

    def rewire(graph):
        graph.nodes[2].inputs = graph.inputs[0], 1
        return graph

    for transform, message in [
        (drop, r"`drop` .* the node %0 \(sum\) uses <node exp.*gone"),
        (reorder, r"`reorder` .* the node %0 \(add\) uses %1 \(sum\), which comes later"),
        (rewire, r"`rewire` .* the node %2 \(add\) has the inputs"),
        (lambda graph: None, "must return a graph"),
        (lambda graph: graph.replace(graph.nodes[1], graph.nodes[0]), "failed.*<node sum.*another shape"),
    ]:
        with pytest.raises(gw.CompileError, match=message):
            gw.graph(lambda x: ops.exp(x).sum() + 1, transforms=[transform])(cpu.zeros(3))


@gw.graph
def doubled(x):
    return x + x


def test_graphs_nest_and_pickle(cpu):
    assert kernels_in(gw.graph(lambda x: doubled(doubled(x))).trace(np.ones(2))) == ["fused"]
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_map_outside_a_graph(ctx):
    scale = 2

    def function(a, b):
        return a * scale if a > b else b

    x = ctx.tensor(np.float32([1, 5]))
    assert ops.map(function, x, 3).numpy().tolist() == [3, 10]
    scale = 3
    assert ops.map(function, x, 3).numpy().tolist() == [3, 15]


def test_numpy_arrays_on_any_device(ctx):
    def function(x, out):
        out[...] = softmax(x).T
        x += 1

    x, out = random(3, 8), np.zeros((8, 3), np.float32)
    expected = x + 1, softmax(ctx.tensor(x)).numpy().T
    gw.graph(function)(x, out)
    np.testing.assert_allclose(np.stack([x, out.T]), np.stack([expected[0], expected[1].T]), rtol=1e-5)


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr("gridwork.graphs.replaying.FEWEST_STEPS", 1)
    from gridwork.runtime.cuda.queues import CudaQueue

    seen, launch = [], CudaQueue.launch_graph
    monkeypatch.setattr(CudaQueue, "launch_graph", lambda *given: (seen.append(1), launch(*given)))
    return seen


def test_a_repeated_call_is_a_cuda_graph(gpu, replays):
    def function(x, w):
        keys, values = ops.sort_pairs(ops.cumsum(x.reshape(-1)).astype(gw.i32), x.reshape(-1))
        return softmax(x @ w), values[:5].copy(), x.ctx.full(3, 2.5, gw.f64), keys.max()

    agrees(gpu, function, np.rint(random(64, 128)), random(128, 128))
    assert len(replays) == 3


def test_replays_go_on_after_results_are_kept(gpu, replays):
    fast, x = gw.graph(lambda x: x + 1), gpu.zeros(2)
    kept = [fast(x) for _ in range(6)]
    x.fill(1)
    for _ in range(40):
        fast(x)
    replays.clear()
    assert fast(x)[0] == 2 and replays and [item[0] for item in kept] == [1] * 6


def test_a_replay_reports_its_fault(gpu, replays):
    pick = gw.kernel(lambda out, at: out[at[0] :][0:1].fill(out[at[0]]))
    fast, out, at = gw.graph(lambda out, at: pick[1, 1](out, at)), gpu.zeros(2), gpu.zeros(1, gw.i32)
    for _ in range(3):
        fast(out, at)
    at.fill(9)
    fast(out, at)
    with pytest.raises(IndexError, match="`out`"):
        gpu.synchronize()
    assert len(replays) == 3


def test_what_cannot_be_recorded_still_runs(gpu, replays, capsys):
    say, x = gw.kernel(lambda x: print(x[0])), gpu.zeros(1)
    fast = gw.graph(lambda x: say[1, 1](x + 1))
    for _ in range(4):
        fast(x)
    gpu.synchronize()
    assert capsys.readouterr().out == "1.0\n" * 4 and not replays


def test_torch_tensors_on_any_stream_and_in_torchs_own_graph(gpu, replays):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    fast, x = gw.graph(lambda x, out: (out.fill(0), ops.cumsum(x * 2, out=out), x + 1)[2]), torch.ones(8, device="cuda")
    out = torch.zeros_like(x)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            results = []
            for _ in range(8):
                x += 1
                results = [*results[-1:], (float(x[0]), torch.from_dlpack(fast(x, out)))]
                assert out[-1] == 16 * x[0] and all(result[0] == value + 1 for value, result in results)
    assert len(replays) > 10
    step = gw.graph(lambda x: x.fill(x * 2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(3):
            step(x)
    before = float(x[0])
    graph.replay()
    assert x[0] == 8 * before
