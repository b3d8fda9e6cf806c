"""Compares gradients with central differences, in `f64`."""

import numpy as np

import gridwork as gw


def weighted(function):
    """A function that gives one number: the sum of `function`'s results, with weights that differ."""

    def loss(*args):
        results = function(*args)
        total = 0.0
        for number, result in enumerate(results if isinstance(results, tuple) else (results,)):
            weights = np.cos(np.arange(result.size) * 1.7 + number).reshape(result.shape)
            total = total + (result * weights).sum()
        return total

    return loss


def check_gradient(ctx, function, *args, rtol=1e-5, directions=2, step=1e-6):
    """Along random directions, for each argument that is a float or an array of them."""
    loss, random = weighted(function), np.random.default_rng(7)
    places = tuple(at for at, x in enumerate(args) if isinstance(x, float) or getattr(x, "dtype", None) == np.float64)

    def at(values):
        return loss(*(ctx.tensor(x) if isinstance(x, np.ndarray) else x for x in values)).item()

    with ctx:
        value, gradients = gw.value_and_grad(loss, places)(*args)
        np.testing.assert_allclose(value.item(), at(args), rtol=1e-12, atol=1e-12)
        for place, gradient in zip(places, gradients, strict=True):
            gradient = np.asarray(gradient)
            assert gradient.shape == np.shape(args[place])
            for _ in range(directions):
                way = random.normal(size=gradient.shape) if gradient.ndim else 1.0
                ends = [
                    at([x + sign * step * way if i == place else x for i, x in enumerate(args)]) for sign in (1, -1)
                ]
                scale = np.sqrt((gradient**2).sum()) + 1e-3 * abs(ends[0])
                found, wanted = (gradient * way).sum(), (ends[0] - ends[1]) / (2 * step)
                assert abs(found - wanted) <= rtol * scale, f"argument {place}: {found} is not {wanted}"
    return gradients
