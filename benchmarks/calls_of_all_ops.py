"""What each of `gw.ops` costs the host on small arrays, beside PyTorch's nearest function.

python benchmarks/calls_of_all_ops.py [cpu | cuda] [--only WORD ...]
"""

import argparse
import statistics
import timeit

import numpy as np
import torch

import gridwork as gw

SIDE, CALLS, ROUNDS = 16, 50, 15
# `x` and `y` are matrices, `v` is a sorted vector and `z` complex. `n` has integers, `ids` indices and `mask` bools.
# A call is spelt alike in both libraries, or PyTorch's spelling follows it.
CALLS_BY_FAMILY = {
    "elementwise": """add(x, y); multiply(x, 2.5); exp(x); maximum(x, y); less(x, y); bitwise_and(n, n)
        where(mask, x, y); clip(x, 0.2, 0.8); round(x); astype(x, 'i4') | x.int()
        contiguous(x.T) | x.T.contiguous()""",
    "rows": """sum(x); prod(x, 1); mean(x, 1); min(x, 1) | amin(x, 1); max(x); argmin(x, 1); argmax(x); any(mask)
        all(mask); var(x, 1); std(x); count_nonzero(x); vecdot(x, y) | linalg.vecdot(x, y); softmax(x, -1)
        cumsum(x, 1); cumprod(x, 1); cumulative_sum(v) | cumsum(v, 0); cumulative_prod(v) | cumprod(v, 0)""",
    "products": "matmul(x, y); tensordot(x, y, 1); dot(v, v); outer(v, v); trace(x)",
    "order": """sort(x); argsort(x); sort_pairs(v, ids) | sort(v); searchsorted(v, x); isin(n, ids); topk(x, 3)
        unique(n); unique_values(n) | unique(n); unique_counts(n) | unique(n, True, False, True)
        unique_inverse(n) | unique(n, True, True); unique_all(n) | unique(n, True, True, True)""",
    "fft": """fft(z); ifft(z); rfft(x); irfft(z); hfft(z); ihfft(x); fftn(z); ifftn(z); rfftn(x); irfftn(z)
        fftfreq(16, device=place); rfftfreq(16, device=place); fftshift(x); ifftshift(x)""",
    "creation": """empty((16, 16), device=place); zeros((16, 16), device=place); ones((16, 16), device=place)
        full((16, 16), 2.5, device=place); empty_like(x); zeros_like(x); ones_like(x); full_like(x, 2.5)
        arange(16, device=place); linspace(0, 1, 16, device=place); eye(16, device=place); tril(x); triu(x)
        asarray(x); from_dlpack(x); meshgrid(v, v, indexing='ij')""",
    "views": """reshape(x, (4, -1)); ravel(x); permute_dims(x, (1, 0)) | permute(x, (1, 0)); matrix_transpose(x) | x.mT
        swapaxes(x, 0, 1); moveaxis(x, 0, 1); expand_dims(x, 1) | unsqueeze(x, 1); squeeze(x); flip(x, (0,))
        unstack(x) | unbind(x); broadcast_to(v, (16, 16)); broadcast_arrays(x, v) | broadcast_tensors(x, v)
        diagonal(x); real(z); imag(z); x.reshape(4, -1); x.permute(1, 0); x.T; x.mT; x.squeeze(); x.ravel(); x.flatten()
        x.swapaxes(0, 1); x[1]; x[:, 1:]; x[..., None]""",
    "copies": """concat([x, y]); stack([x, y], 1); tile(x, (2, 2)); repeat(x, 2, 1) | repeat_interleave(x, 2, 1)
        roll(x, 3, 1); diff(x)""",
    "indexing": """take(x, ids); take_along_axis(x, n, 1) | gather(x, 1, n)
        scatter_add(y, ids, x) | y.index_add_(0, ids, x)
        nonzero(mask); flatnonzero(mask) | nonzero(mask.ravel()); compress(mask[0], x, 0) | x[mask[0]]; x[ids]
        x[:, ids]; x[ids, ids]; x[mask]; x[mask[0]]; y[ids] = x; y[:, ids] = x; y[ids, ids] = 1.5; y[mask] = 0.5
        y[1:] = 0.5; x[1, 2].item()""",
}


def names_for(functions, as_array, place):
    generator = np.random.default_rng(0)
    x, n = generator.random((SIDE, SIDE), np.float32), generator.integers(SIDE, size=(SIDE, SIDE))
    data = {"x": x, "y": x, "v": np.sort(x[0]), "z": x + 1j * x, "n": n, "ids": n[0], "mask": x > 0.5}
    return functions | {name: as_array(array) for name, array in data.items()} | {"place": place}


def microseconds(timers, wait):
    """The least of each, by turns."""
    samples = [[(wait(), timer.timeit(CALLS))[1] / CALLS * 1e6 for timer in timers] for _ in range(ROUNDS)]
    return map(min, zip(*samples, strict=True))


def main(device, only):
    torch.set_num_threads(1)  # On arrays so small, waking its other threads only slows it.
    ctx, ratios = gw.DeviceContext(device), {}
    wait = torch.cuda.synchronize if device == "cuda" else ctx.synchronize
    ours = names_for({name: getattr(gw.ops, name) for name in gw.ops.builtin.NAMES}, ctx.tensor, ctx)
    theirs = names_for(vars(torch) | vars(torch.fft), lambda array: torch.tensor(array, device=device), device)
    print(f"{ctx.device.name}, microseconds a call\n{'':44}{'gridwork':>10}{'PyTorch':>10}{'ratio':>10}")
    for family, text in CALLS_BY_FAMILY.items():
        for spellings in (call.strip().split(" | ") for call in text.replace("\n", ";").split(";")):
            if not only or any(word == family or word in spellings[0] for word in only):
                timers = timeit.Timer(spellings[0], globals=ours), timeit.Timer(spellings[-1], globals=theirs)
                own, other = microseconds(timers, wait)
                ratios[spellings[0]] = own / other
                print(f"{spellings[0]:44}{own:10.2f}{other:10.2f}{own / other:10.2f}", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), sorted(ratios, key=ratios.get)[:-6:-1]
    print(f"{len(ratios)} calls. Geometric mean {mean:.2f}, and {sum(r > 4 for r in ratios.values())} are over 4.")
    print("Worst:", "; ".join(f"{name} {ratios[name]:.1f}" for name in worst))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="*", help="families, or parts of calls")
    main(**vars(parser.parse_args()))
