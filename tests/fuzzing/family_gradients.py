"""Gradients of launches, and inside kernels, against central differences in `f64` along one direction."""

import traceback

import numpy as np
from comparing import Verdict, context_for, load
from gradient_programs import write_program

import gridwork as gw

__all__ = ["compare", "write_program"]
_STEP, _TOLERANCE = 1e-6, 1e-6


def _judge(found, along, device):
    """`along(step)` gives numbers that far along a line, and `found` are the slopes that they should have."""
    ahead, behind = along(_STEP), along(-_STEP)
    wanted = (ahead - behind) / (2 * _STEP)
    error, scale = abs(found - wanted), 1 + abs(wanted) + abs(ahead)
    if (error <= _TOLERANCE * scale).all():
        return Verdict("agreed")
    # Only the function's own values excuse a difference: an overflow, a kink, a jump, or too sharp a bend.
    sides, finer = (ahead - 2 * along(0) + behind) / _STEP, (along(_STEP / 3) - along(-_STEP / 3)) / (2 * _STEP / 3)
    doubt = abs(sides) + abs(finer - wanted)
    is_smooth = (doubt < 1e-2 * scale) & (scale < 1e30)
    if (is_smooth & ~(error <= _TOLERANCE * scale + 2 * doubt)).any():
        return Verdict(f"wrong gradient on {device}", f"{found} is not {wanted}")
    return Verdict("unspecified")


def _of_a_launch(module, ctx, random):
    (grid, block), wanted, n = module["LAUNCH"], module["WANTED"].split(), int(random.integers(2, 4))
    threads = grid * int(np.prod(block))
    shapes = {"x": 4, "y": (threads, 4), "z": (threads, 4), "w": 7, "sums": 4, "tiles": (grid, 2, 2), "s": None}
    start, way, weights = ({name: random.uniform(-1, 1, shape) for name, shape in shapes.items()} for _ in range(3))
    counts = _counts(random, threads)
    written = "y", "z", "w", "sums", "tiles"

    def launch(x, y, z, **others):
        module["kernel"][grid, block, ctx](*module["views"](x, y, z), *others.values(), ctx.tensor(counts), n)
        return tuple((others | {"y": y, "z": z})[name] for name in written)

    def at(step):
        moved = {name: value + step * way[name] * (name in wanted) for name, value in start.items()}
        return {name: value if name == "s" else ctx.tensor(value) for name, value in moved.items()}

    def along(step):
        arrays = launch(**at(step))
        return sum((array.numpy() * weights[name]).sum() for name, array in zip(written, arrays, strict=True))

    def of_wanted(*values):
        return launch(**given | dict(zip(wanted, values, strict=True)))

    given = at(0)
    yield along
    gradients = gw.vjp(of_wanted, *map(given.get, wanted))[1](tuple(ctx.tensor(weights[name]) for name in written))
    yield sum((np.asarray(gradient) * way[name]).sum() for name, gradient in zip(wanted, gradients, strict=True))


def _in_a_kernel(module, ctx, random):
    points, way, x = (random.uniform(-1, 1, shape) for shape in ((4, 2), (4, 2), 4))
    counts, n = _counts(random, 4), int(random.integers(2, 4))

    def at(step):
        module["differentiate"][1, 4, ctx](points + step * way, x, counts, n, out := np.zeros((4, 3)))
        return out

    yield lambda step: at(step)[:, 0]
    yield (at(0)[:, 1:] * way).sum(axis=1)


def _counts(random, threads):
    return np.resize(random.permutation(4) if threads > 1 else random.integers(1, 4), threads)


def compare(source, devices):
    verdicts = []
    for device in devices:
        try:
            module = vars(load(source))
            check = _of_a_launch if "kernel" in module else _in_a_kernel
            with np.errstate(all="ignore"):
                along, found = check(module, context_for(device), np.random.default_rng(0))
                verdicts.append(_judge(found, along, device))
        except gw.Error as error:
            if "Inside a kernel that needs a bound" in error.message:
                return Verdict("refused")
            return Verdict(f"{type(error).__name__} on {device}", str(error))
        except Exception:
            return Verdict("exception", traceback.format_exc())
    return max(verdicts, key=lambda verdict: verdict.is_failure)
