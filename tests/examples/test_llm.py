"""The language-model kernels, against PyTorch, on sizes that fit no tile."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import gridwork as gw

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
pytestmark = pytest.mark.no_ptxas
sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "llm"))
attention, cross_entropy, decoding, linear, quantised, rmsnorm, rope, sampling, selective_scan = map(
    importlib.import_module,
    "attention cross_entropy decoding linear quantised rmsnorm rope sampling selective_scan".split(),
)


@pytest.fixture
def ctx(ctx):
    if ctx.device.id == "check":
        pytest.skip("too large for the plain check device")
    if ctx.device.kind == "opencl" and "gpu" not in ctx.device.arch:
        pytest.skip("slow to compile for OpenCL on a CPU")
    torch.manual_seed(0)
    return ctx


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def on(ctx, *arrays):
    return [gw.Tensor(array).to(ctx) for array in arrays]


def blank(ctx, *likes, dtype=gw.bf16):
    return [ctx.full(tuple(like.shape), np.nan, dtype) for like in likes]


def configs_of(function, ctx):
    """All of them on a GPU, or where the tests' devices were chosen to be a GPU's model."""
    return function.configs if ctx.device.arch.startswith("sm_") else function.configs[-1:]


def assert_close(found, wanted, tolerance=1e-2):
    found, wanted = found.numpy().astype(float), wanted.detach().double().numpy()
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.mark.parametrize(
    "width, queries, keys, causal, lengths",
    [(64, 150, 200, True, None), (128, 140, 140, False, [140, 37]), (128, 200, 200, True, [9, 171])],
)
def test_attention(ctx, width, queries, keys, causal, lengths):
    if width == 128 and causal and ctx.device.kind != "cuda":
        pytest.skip("the other two cases cover this on a slow device")
    batch = len(lengths or [0])
    q, d_out, k, v = *random(2, batch, 2, queries, width), *random(2, batch, 1, keys, width)
    is_seen = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    is_seen = is_seen & (torch.arange(keys) < torch.tensor(lengths or [keys])[:, None, None, None])
    exact = [t.double().requires_grad_() for t in (q, k, v)]
    wanted = F.scaled_dot_product_attention(*exact, is_seen, enable_gqa=True)
    wanted.backward(d_out.double())

    inputs, options = on(ctx, q, k, v), (lengths and ctx.tensor(np.int32(lengths)), causal)
    for config in configs_of(attention.attention, ctx):
        out, lse = *blank(ctx, q), *blank(ctx, q[..., 0], dtype=gw.f32)
        attention.attention(*inputs, out, lse, *options, **config)
        assert_close(out, wanted)
    for config in configs_of(attention.attention_backward, ctx):
        grads = blank(ctx, q, k, v)
        attention.attention_backward(*inputs, out, lse, *on(ctx, d_out), *grads, *options, **config)
        for found, source in zip(grads, exact, strict=True):
            assert_close(found, source.grad, 2e-2)


def test_paged_attention(ctx):
    q, (k, v), lengths = random(2, 6, 64), random(2, 40, 12, 2, 64), torch.tensor([205, 3], dtype=torch.int32)
    table = torch.randperm(40).int().reshape(2, 20)
    table[1, 1:] = -1
    wanted = []
    for queries, pages, length in zip(q, table, lengths, strict=True):
        keys, values = (t[pages].flatten(0, 1)[:length].transpose(0, 1).double() for t in (k, v))
        wanted.append(F.scaled_dot_product_attention(queries[:, None].double(), keys, values, enable_gqa=True)[:, 0])
    for config in configs_of(decoding.paged_attention, ctx):
        decoding.paged_attention(*on(ctx, q, k, v, table, lengths), out := blank(ctx, q)[0], **config)
        assert_close(out, torch.stack(wanted))


@pytest.mark.parametrize("inputs", [456, 77])
def test_linear_and_swiglu(ctx, inputs):
    if inputs % 8 and ctx.device.kind != "cuda":
        pytest.skip("only a GPU cares for alignment")
    x, (gate, up) = random(150, inputs), random(2, 264, inputs) / inputs**0.5
    product = x.double() @ gate.double().T
    for config in configs_of(linear.linear, ctx):
        linear.linear(*on(ctx, x, gate), out := blank(ctx, product)[0], **config)
        assert_close(out, product)
    for config in configs_of(linear.swiglu, ctx):
        linear.swiglu(*on(ctx, x, gate, up), out := blank(ctx, product)[0], **config)
        assert_close(out, F.silu(product) * (x.double() @ up.double().T))


def test_grouped_linear(ctx):
    x, w, starts = random(50, 328), random(4, 72, 328), [0, 5, 5, 150, 170]
    tokens = torch.randint(50, (170,), dtype=torch.int32)
    wanted = torch.cat([x[tokens[a:b]].double() @ w[e].double().T for e, (a, b) in enumerate(zip(starts, starts[1:]))])  # noqa: B905, RUF007
    for config in configs_of(linear.grouped_linear, ctx):
        linear.grouped_linear(*on(ctx, x, tokens, torch.tensor(starts), w), out := blank(ctx, wanted)[0], **config)
        assert_close(out, wanted)


def test_int4(ctx):
    x, whole, scales = random(21, 640), torch.randint(-8, 8, (136, 640)), random(136, 5)
    wanted = x.double() @ (whole * scales.repeat_interleave(128, 1)).double().T
    for config in configs_of(quantised.linear_int4, ctx):
        given = on(ctx, x, quantised.pack_int4(whole), scales)
        quantised.linear_int4(*given, out := blank(ctx, wanted)[0], **config)
        assert_close(out, wanted)


def test_f8(ctx):
    x, w = random(140, 640, dtype=torch.float8_e4m3fn), random(300, 640, dtype=torch.float8_e4m3fn)
    x_scales, w_scales = torch.rand(140, 5), torch.rand(3, 5)
    weights = w.double() * w_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:300]
    wanted = x.double() * x_scales.repeat_interleave(128, 1) @ weights.T
    for config in configs_of(quantised.linear_f8, ctx):
        quantised.linear_f8(*on(ctx, x, x_scales, w, w_scales), out := blank(ctx, wanted)[0], **config)
        assert_close(out, wanted)


@pytest.mark.parametrize("width", [1024, 333])
def test_rmsnorm(ctx, width):
    (x, d_out), weight = random(2, 37, width), random(width)
    exact = [t.double().requires_grad_() for t in (x, weight)]
    wanted = F.rms_norm(exact[0], (width,), exact[1], rmsnorm.EPSILON)
    wanted.backward(d_out.double())
    for config in configs_of(rmsnorm.rmsnorm, ctx):
        rmsnorm.rmsnorm(*on(ctx, x, weight), out := blank(ctx, x)[0], **config)
        assert_close(out, wanted)
    for config in configs_of(rmsnorm.rmsnorm_backward, ctx):
        d_x, d_weight = *blank(ctx, x), ctx.zeros(width)
        rmsnorm.rmsnorm_backward(*on(ctx, x, weight, d_out), d_x, d_weight, **config)
        assert_close(d_x, exact[0].grad)
        assert_close(d_weight, exact[1].grad, 1e-5)


def test_linear_cross_entropy(ctx):
    x, w, targets = random(21, 200), random(601, 200), torch.randint(601, (21,))
    wanted = F.cross_entropy(x.double() @ w.double().T, targets, reduction="none")
    for config in configs_of(cross_entropy.linear_cross_entropy, ctx):
        cross_entropy.linear_cross_entropy(
            *on(ctx, x, w, targets), loss := blank(ctx, wanted, dtype=gw.f32)[0], **config
        )
        assert_close(loss, wanted, 1e-5)


def test_rope(ctx):
    x, positions, frequencies = random(5, 9, 64), torch.randint(5000, (5,)), 1e4 ** -torch.linspace(0, 1, 32)
    turned = (
        torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * (positions[:, None] * frequencies).double())[:, None]
    )
    for config in configs_of(rope.rope, ctx):
        rope.rope(*on(ctx, x, positions, frequencies), out := blank(ctx, x)[0], **config)
        assert_close(out, torch.cat([turned.real, turned.imag], -1))


@pytest.mark.parametrize("words", [9001, 50])
def test_sampling(ctx, words):
    logits, uniform = random(6, words, dtype=torch.float32), torch.rand(6, 20)
    values, tokens = logits.topk(20)
    wanted = tokens.gather(1, (values / 0.7 - (-uniform.log()).log()).argmax(1, keepdim=True))[:, 0]
    for config in configs_of(sampling.sample_top_k, ctx):
        sampling.sample_top_k(*on(ctx, logits, uniform), 0.7, out := ctx.zeros(6, gw.i64), **config)
        assert out.numpy().tolist() == wanted.tolist()


def test_selective_scan(ctx):
    x, delta, a, (b, c) = random(2, 70, 40), random(2, 70, 40).abs(), -torch.rand(40, 16), random(2, 2, 70, 16)
    state, wanted = 0, []
    for x_t, delta_t, b_t, c_t in zip(*(t.double().unbind(1) for t in (x, delta, b, c)), strict=True):
        state = torch.exp(delta_t[..., None] * a) * state + (delta_t * x_t)[..., None] * b_t[:, None]
        wanted.append((state * c_t[:, None]).sum(-1))
    for config in configs_of(selective_scan.selective_scan, ctx):
        selective_scan.selective_scan(*on(ctx, x, delta, a, b, c), out := blank(ctx, x)[0], **config)
        assert_close(out, torch.stack(wanted, 1))
