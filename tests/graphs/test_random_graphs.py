"""Random functions give the same as graphs as they do eagerly. The numbers are integers, so exactly the same."""

import operator
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import gridwork as gw
from gridwork import ops

pytestmark = pytest.mark.no_ptxas
EXAMPLES = int(os.environ.get("GRIDWORK_TEST_GRAPHS", 12))


@gw.kernel
def bump(x):
    for i in gw.grid.range(x.size):
        x.flat[i] += i


def assign(a, b):
    a[...] = b


STEPS = [
    *(operator.add, operator.sub, operator.mul, np.maximum, operator.iadd, operator.imul, assign, operator.matmul),
    lambda a, b: np.where(a > b, a, 3),
    lambda a, b: ops.map(lambda x, y: x ^ (y >> 1), a, b),
    lambda a, b: a * 3,
    lambda a, b: a.astype(gw.i8).astype(gw.i64),
    lambda a, b: a.sum(-1),
    lambda a, b: a.max(0),
    lambda a, b: a.sum(),
    lambda a, b: ops.min(a, -1, keepdims=True),
    lambda a, b: a - a.sum(-1)[..., None],
    lambda a, b: a[..., None],
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a[0, ...],
    lambda a, b: assign(a[1:], a[:-1] + 1),
    lambda a, b: a.fill(7),
    lambda a, b: ops.cumsum(a, -1),
    lambda a, b: bump[2, 32](a),
]
programs = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(1, 6), st.integers(1, 6)), min_size=6, max_size=14
)


def run(program, kept, *arguments):
    values = list(arguments)
    for step, a, b in program:
        try:
            result = STEPS[step](values[-a % len(values)], values[-b % len(values)])
        except (ValueError, IndexError, gw.LaunchError):  # The shapes do not suit it, which both ways must find.
            continue
        values += [result] * (result is not None and result.ndim < 4)
    return [values[-at % len(values)] for at in (1, *kept)]


@settings(
    phases=[Phase.generate],
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs, st.lists(st.integers(2, 9), max_size=2), st.sampled_from([(4, 4), (3, 8), (5, 1)]), st.booleans())
def test_random_graphs(ctx, program, kept, shape, is_aliased):
    def arguments():
        random = np.random.default_rng(0)
        made = [ctx.tensor(random.integers(-9, 9, size)) for size in (shape[1:], (shape[0], 1), shape, shape)]
        return [*made[:3], made[2][::-1]] if is_aliased else made

    fast, ours, theirs = gw.graph(lambda *given: run(program, kept, *given)), arguments(), arguments()
    for _ in range(3 if ctx.device.kind == "cuda" else 1):
        found, expected = fast(*ours), run(program, kept, *theirs)
        for a, b in zip([*found, *ours], [*expected, *theirs], strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True, err_msg=str(fast.trace(*ours)))
        found = a = None
