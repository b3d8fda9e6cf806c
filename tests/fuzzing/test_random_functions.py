"""Random functions with state and effects do the same as graphs. `run.py --family graphs` tries many more."""

import pytest
from family_graphs import compare
from run import program

import gridwork as gw

pytestmark = pytest.mark.no_ptxas


def test_random_functions(ctx):
    for seed in range(40 if ctx.device.kind in ("check", "cuda") else 8):
        source = program(seed, "graphs")[0]
        verdict = compare(source, [ctx.device.id])
        assert verdict.kind == "agreed", f"{source}\n{verdict.kind}: {verdict.details}"


def test_a_lost_effect_is_noticed(monkeypatch):
    monkeypatch.setattr(gw, "graph", lambda function: lambda *args: None)
    assert compare(program(0, "graphs")[0], ["check"]).is_failure
