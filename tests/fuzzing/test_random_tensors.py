"""Random programs on tensors, structs, scopes and tiles give NumPy's results. `run.py` tries many more."""

import pytest
from helpers import on
from run import family_named, program

from gridwork.lang.tensors import overlap

pytestmark = pytest.mark.no_ptxas


@pytest.mark.parametrize("family", ["tensors", "structs", "scopes"])
def test_a_random_program_gives_numpys_results(ctx, family):
    first = {"check": 0, "cpu": 100, "opencl": 200}.get(ctx.device.kind, 300)
    for seed in range(first, first + {"cpu": 4, "opencl": 2}.get(ctx.device.kind, 15)):
        source = program(seed, family)[0]
        verdict = family_named(family).compare(source, [ctx.device.id])
        assert not verdict.is_failure, f"{source}\n{verdict.kind}: {verdict.details}"


@on("check:sm_90", "check:sm_89", "cpu")
def test_a_random_program_of_tiles_gives_numpys_results(ctx):
    first = {"check:sm_90": 0, "cpu": 100}.get(ctx.device.id, 200)
    for seed in range(first, first + 3):
        source = program(seed, "tiles")[0]
        verdict = family_named("tiles").compare(source, [ctx.device.id])
        assert not verdict.is_failure, f"{source}\n{verdict.kind}: {verdict.details}"


def test_an_overlap_that_is_ignored_is_noticed(monkeypatch):
    monkeypatch.setattr(overlap, "may_alias", lambda a, b: False)
    verdicts = (family_named("tensors").compare(program(seed, "tensors")[0], ["check"]) for seed in range(100))
    assert any(verdict.kind == "wrong result on check" for verdict in verdicts)
