"""The inputs of each case, PyTorch's answer, and the library peers."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from quantised import pack_int4
from torch.nn.attention import SDPBackend, sdpa_kernel


class Case(NamedTuple):
    function: str  # In `examples/llm/` and, without its module, in `with_triton.py`.
    arguments: tuple
    outputs: list  # Those arguments that it fills.
    wanted: list
    work: float
    unit: str
    libraries: dict[str, Callable]  # Each gives a function that returns the outputs.
    tolerance: float = 1e-2  # As a share of an output's root mean square, for that of its error.
    start: float = math.nan  # What the outputs hold beforehand.


class Maker:
    """Makes cases on a device. `shrink` divides their large extents, to try the harness out."""

    def __init__(self, device, dtype, shrink):
        self.device, self.dtype, self.shrink = device, dtype, shrink

    def sizes(self, *extents, unit=16):
        return [max(extent // self.shrink // unit, 1) * unit for extent in extents]

    def random(self, *shape, scale=1.0):
        return torch.randn(shape, dtype=self.dtype) * scale

    def empty(self, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def attention(self, batch, heads, groups, length, width, causal, backward=False):
        (length,), (batch, groups), share = self.sizes(length), self.sizes(batch, groups, unit=1), heads // groups
        q, d_out = self.random(2, batch, groups * share, length, width)
        k, v = self.random(2, batch, groups, length, width)
        out, lse, *grads = exact_attention(q, k, v, causal, d_out if backward else None)
        flops = 4 * q.numel() * length / (2 if causal else 1)
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FA2": SDPBackend.FLASH_ATTENTION}
        if self.device == "cpu":
            backends = {"PyTorch": SDPBackend.FLASH_ATTENTION}

        def library(backend):
            inputs = [t.detach().requires_grad_(backward) for t in (q, k, v)]

            def forward():
                with sdpa_kernel(backend):
                    return [F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=share > 1)]

            if backward:
                return functools.partial(torch.autograd.grad, forward(), inputs, [d_out], retain_graph=True)
            return forward

        libraries = {name: functools.partial(library, backend) for name, backend in backends.items()}
        if backward:
            found = [torch.empty_like(t) for t in (q, k, v)]
            arguments = q, k, v, out.to(q.dtype), lse, d_out, *found, None, causal
            return Case("attention.attention_backward", arguments, found, grads, 2.5 * flops, "TFLOP/s", libraries)
        found = [torch.empty_like(q), torch.empty_like(lse)]
        return Case(
            "attention.attention", (q, k, v, *found, None, causal), found, [out, lse], flops, "TFLOP/s", libraries
        )

    def paged(self, sequences, longest, heads=32, groups=8, width=128, page=16):
        (sequences,), (longest,) = self.sizes(sequences, unit=2), self.sizes(longest, unit=4 * page)
        q, (k, v) = (
            self.random(sequences, heads, width),
            self.random(2, sequences * longest // page, page, groups, width),
        )
        table, lengths = (
            torch.randperm(len(k)).int().view(sequences, -1),
            torch.randint(longest // 2, longest, (sequences,)),
        )
        wanted = []
        for queries, pages, length in zip(q, table, lengths.tolist(), strict=True):
            keys, values = (t[pages].flatten(0, 1)[:length].transpose(0, 1).float() for t in (k, v))
            wanted.append((queries.view(groups, -1, width).float() @ keys.mT * width**-0.5).softmax(-1) @ values)
        out, size = torch.empty_like(q), 2 * lengths.sum().item() * k[0, 0].nbytes
        arguments = q, k, v, table, lengths.int(), out
        return Case("decoding.paged_attention", arguments, [out], [torch.stack(wanted).view(q.shape)], size, "GB/s", {})

    def linear(self, *shape):
        m, n, k = self.sizes(*shape)
        x, w, out = self.random(m, k), self.random(n, k, scale=k**-0.5), self.empty(m, n)
        libraries = {"cuBLAS": lambda: lambda: [x @ w.T]}
        return Case("linear.linear", (x, w, out), [out], [product(x, w)], 2 * m * n * k, "TFLOP/s", libraries)

    def swiglu(self, *shape):
        m, n, k = self.sizes(*shape)
        x, (gate, up), out = self.random(m, k), self.random(2, n, k, scale=k**-0.5), self.empty(m, n)
        wanted = F.silu(product(x, gate)) * product(x, up)
        libraries = {"cuBLAS": lambda: lambda: [F.silu(x @ gate.T) * (x @ up.T)]}
        return Case("linear.swiglu", (x, gate, up, out), [out], [wanted], 4 * m * n * k, "TFLOP/s", libraries)

    def grouped(self, *shape, experts=8):
        """Each token goes to two experts. The library gathers the rows, and multiplies for each expert in turn."""
        m, n, k = self.sizes(*shape)
        x, w, out = self.random(m // 2, k), self.random(experts, n, k, scale=k**-0.5), self.empty(m, n)
        chosen, order = torch.rand(m // 2, experts).topk(2).indices.flatten().sort(stable=True)
        tokens, starts = (order // 2).int(), torch.searchsorted(chosen, torch.arange(experts + 1)).int()
        spans = [slice(*ends) for ends in itertools.pairwise(starts.tolist())]
        wanted = torch.cat([product(x[tokens[span]], weights) for span, weights in zip(spans, w, strict=True)])

        def library():
            rows = x.index_select(0, tokens)
            for span, weights in zip(spans, w, strict=True):
                torch.mm(rows[span], weights.T, out=out[span])
            return [out]

        arguments, libraries = (x, tokens, starts, w, out), {"cuBLAS": lambda: library}
        return Case("linear.grouped_linear", arguments, [out], [wanted], 2 * m * n * k, "TFLOP/s", libraries)

    def int4(self, m, n, k):
        (m, n), (k,) = self.sizes(m, n), self.sizes(k, unit=128)
        x, scales, out = self.random(m, k), self.random(n, k // 128, scale=0.01), self.empty(m, n)
        # Packing is slow on the host, so each word is drawn from 65,536 that are packed there.
        eights, picks = torch.randint(-8, 8, (2**16, 8), dtype=torch.int8), torch.randint(2**16, (n, k // 8))
        w = torch.as_tensor(pack_int4(eights.cpu().numpy()))[:, 0][picks]
        weights = (eights[picks].view(n, -1, 128) * scales[..., None]).view(n, k)
        work = (2 * m * n * k, "TFLOP/s") if m > 64 else (w.nbytes + scales.nbytes + x.nbytes + out.nbytes, "GB/s")
        libraries = {"cuBLAS": lambda: lambda: [x @ weights.T]}
        return Case("quantised.linear_int4", (x, w, scales, out), [out], [product(x, weights)], *work, libraries)

    def f8(self, *shape):
        m, n, k = self.sizes(*shape, unit=128)
        x, w = (self.random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        x_scales, w_scales, out = torch.rand(m, k // 128), torch.rand(n // 128, k // 128), self.empty(m, n)
        weights = w.float().view(n // 128, 128, -1, 128) * w_scales[:, None, :, None]
        wanted = product((x.float().view(m, -1, 128) * x_scales[..., None]).view(m, k), weights.view(n, k))
        return Case(
            "quantised.linear_f8", (x, x_scales, w, w_scales, out), [out], [wanted], 2 * m * n * k, "TFLOP/s", {}
        )

    def head(self, *shape):
        m, n, k = self.sizes(*shape)
        x, w, targets, loss = (
            self.random(m, k),
            self.random(n, k, scale=k**-0.5),
            torch.randint(n, (m,)),
            torch.empty(m),
        )
        wanted = F.cross_entropy(product(x, w), targets, reduction="none")
        libraries = {"cuBLAS": lambda: lambda: [F.cross_entropy(x @ w.T, targets, reduction="none")]}
        arguments = x, w, targets, loss
        return Case(
            "cross_entropy.linear_cross_entropy", arguments, [loss], [wanted], 2 * m * n * k, "TFLOP/s", libraries, 5e-3
        )

    def rmsnorm(self, rows, width, backward=False):
        rows, width = self.sizes(rows, width)
        (x, d_out), weight = self.random(2, rows, width), self.random(width)
        out, d_weight = torch.empty_like(x), torch.empty(width)
        exact = [t.detach().float().requires_grad_() for t in (x, weight)]
        wanted = F.rms_norm(exact[0], (width,), exact[1], 1e-5)
        if not backward:
            libraries = {"PyTorch": lambda: lambda: [F.rms_norm(x, (width,), weight, 1e-5)]}
            return Case("rmsnorm.rmsnorm", (x, weight, out), [out], [wanted.detach()], 2 * x.nbytes, "GB/s", libraries)

        def library():
            inputs = [t.detach().requires_grad_() for t in (x, weight)]
            result = F.rms_norm(inputs[0], (width,), inputs[1], 1e-5)
            return functools.partial(torch.autograd.grad, result, inputs, d_out, retain_graph=True)

        grads, found = torch.autograd.grad(wanted, exact, d_out.float()), [out, d_weight]
        arguments, libraries = (x, weight, d_out, *found), {"PyTorch": library}
        return Case("rmsnorm.rmsnorm_backward", arguments, found, grads, 3 * x.nbytes, "GB/s", libraries, start=0)

    def rope(self, tokens, heads, width):
        (tokens,) = self.sizes(tokens)
        x, out = self.random(tokens, heads, width), self.empty(tokens, heads, width)
        positions = torch.arange(tokens).int() % 4096
        frequencies = 5e5 ** -(torch.arange(0, width, 2) / width)
        (low, high), angles = x.float().chunk(2, -1), (positions[:, None] * frequencies)[:, None]
        wanted = torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)
        return Case("rope.rope", (x, positions, frequencies, out), [out], [wanted], 2 * x.nbytes, "GB/s", {})

    def sampling(self, rows, words, k):
        (rows,), (words,) = self.sizes(rows, unit=2), self.sizes(words, unit=128)
        ranks = torch.rand(rows, words).argsort()  # With no ties, there is one right answer.
        logits, uniform = -torch.log((ranks + 0.5) / words), torch.rand(rows, k).clamp(min=1e-9)
        out = torch.empty(rows, dtype=torch.int64)

        def library():
            values, tokens = logits.topk(k)
            return [tokens.gather(1, (values / 0.7 - (-uniform.log()).log()).argmax(1, keepdim=True))[:, 0]]

        arguments, libraries = (logits, uniform, 0.7, out), {"PyTorch": lambda: library}
        return Case("sampling.sample_top_k", arguments, [out], library(), logits.nbytes, "GB/s", libraries, 0, -1)

    def scan(self, batch, length, channels, states=16):
        length, channels = self.sizes(length, channels)
        (x, delta), out = self.random(2, batch, length, channels), self.empty(batch, length, channels)
        delta, a, (b, c) = (
            F.softplus(delta - 2),
            -4 * torch.rand(channels, states),
            self.random(2, batch, length, states),
        )
        state, wanted = torch.zeros(batch, 1, channels, states), []
        for inputs, deltas, into, out_of in zip(*(t.float().split(256, 1) for t in (x, delta, b, c)), strict=True):
            decay, history = torch.exp(deltas[..., None] * a), (deltas * inputs)[..., None] * into[:, :, None]
            for factor, added in zip(decay.split(1, 1), history.split(1, 1), strict=True):
                state = added.addcmul_(factor, state)
            wanted.append((history * out_of[:, :, None]).sum(-1))
        arguments, size = (x, delta, a, b, c, out), 3 * x.nbytes + 2 * b.nbytes
        return Case("selective_scan.selective_scan", arguments, [out], [torch.cat(wanted, 1)], size, "GB/s", {})


def product(x, w):
    return x.float() @ w.float().T


def exact_attention(q, k, v, causal, d_out):
    """`out` and `lse` in `f32`, and the gradients if there is a `d_out`. It takes a few heads at a time, to fit."""
    length, share, parts = q.shape[2], q.shape[1] // k.shape[1], []
    bias = torch.full((length, length), -math.inf).triu_(1) if causal else 0
    inputs = [t.float().reshape(-1, n, *t.shape[2:]) for t, n in ((q, share), (k, 1), (v, 1))]
    step = max(2**27 // (share * length**2), 1)
    for first in range(0, len(inputs[0]), step):
        queries, keys, values = own = [
            t[first : first + step].detach().requires_grad_(d_out is not None) for t in inputs
        ]
        scores = (queries * q.shape[3] ** -0.5 @ keys.mT).add_(bias)
        odds = scores.softmax(-1)
        out, lse = odds @ values, (scores.amax(-1) - odds.amax(-1).log()) / math.log(2)
        grads = (
            []
            if d_out is None
            else torch.autograd.grad(out, own, d_out.reshape(inputs[0].shape)[first : first + step].float())
        )
        parts.append([out.detach(), lse.detach(), *grads])
    return [
        torch.cat(pieces).view(like.shape)
        for pieces, like in zip(zip(*parts, strict=True), (q, q[..., 0], q, k, v), strict=False)
    ]


def families(device):
    """Lists of (name, method of `Maker`, arguments). The cases of a list run the same compiled code."""
    kinds = [
        (width, causal, f"{width}-{'causal' if causal else 'full'}") for width in (64, 128) for causal in (False, True)
    ]
    if device == "cpu":
        return [
            [(f"attention-{kind}-{n}", Maker.attention, (1, 8, 8, n, width, causal)) for n in (1024, 4096)]
            for width, causal, kind in kinds
        ]

    def attention(name, lengths, width, causal, backward):
        """As in the FlashAttention papers: 16,384 tokens in all, and heads that add up to 2048."""
        heads = 2048 // width
        return [
            (f"{name}-{n}", Maker.attention, (16384 // n, heads, heads, n, width, causal, backward)) for n in lengths
        ]

    return [
        *(attention(f"attention-{kind}", (1024, 2048, 4096, 8192, 16384), *rest, False) for *rest, kind in kinds),
        [("attention-grouped", Maker.attention, (4, 32, 8, 4096, 128, True))],
        *(attention(f"backward-{kind}", (4096,), *rest, True) for *rest, kind in kinds),
        [("paged", Maker.paged, (64, 4096))],
        [(f"int4-{rows}", Maker.int4, (rows, 28672, 8192)) for rows in (16, 2048)],
        [("f8", Maker.f8, (4096, 7168, 16384))],
        [("grouped", Maker.grouped, (8192, 14336, 4096))],
        [("linear", Maker.linear, (8192, 14336, 4096))],
        [("swiglu", Maker.swiglu, (8192, 14336, 4096))],
        [("rmsnorm-forward", Maker.rmsnorm, (16384, 4096)), ("rmsnorm-backward", Maker.rmsnorm, (16384, 4096, True))],
        [("head", Maker.head, (4096, 128256, 4096))],
        [("rope", Maker.rope, (16384, 32, 128))],
        [("sampling", Maker.sampling, (256, 128256, 50))],
        [("scan", Maker.scan, (4, 4096, 2048))],
    ]
