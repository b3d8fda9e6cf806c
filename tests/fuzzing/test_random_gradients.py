"""The gradients of random kernels agree with central differences. `run.py` tries many more."""

import pytest
from family_gradients import compare
from helpers import on
from run import program

from gridwork.lib.autodiff import loops

pytestmark = pytest.mark.no_ptxas


@on("check", "cpu")
def test_a_random_gradient_agrees_with_differences(ctx):
    seeds = range(100, 140) if ctx.device.kind == "check" else range(200, 203)
    sources = [program(seed, "gradients")[0] for seed in seeds]
    verdicts = [compare(source, [ctx.device.id]) for source in sources]
    for source, verdict in zip(sources, verdicts, strict=True):
        assert not verdict.is_failure, f"{source}\n{verdict.kind}: {verdict.details}"
    assert sum(verdict.kind == "agreed" for verdict in verdicts) > 0.9 * len(seeds)


def test_a_loop_that_is_reversed_wrongly_is_noticed(monkeypatch):
    monkeypatch.setattr(loops, "is_running_sum", lambda *_: True)
    verdicts = (compare(program(seed, "gradients")[0], ["check"]) for seed in range(100))
    assert any(verdict.kind == "wrong gradient on check" for verdict in verdicts)
