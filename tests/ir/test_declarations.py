"""An operation exists only by its declaration, and the passes go by what that says."""

import pytest

from gridwork.core.dtypes import i64
from gridwork.ir.builder import Builder
from gridwork.ir.nodes import Function, MalformedIR, Op, Region, constant
from gridwork.ir.ops.declaration import ARITHMETIC, TRAITS, Effect, Traits, Uniform, declare
from gridwork.ir.verifier import verify
from gridwork.passes.analyses import uniformity


def test_an_undeclared_operation_cannot_be_built():
    with pytest.raises(MalformedIR, match="`lane_id` is not declared"):
        Op("lane_id")
    with pytest.raises(MalformedIR, match="`lane_id` is not declared"):
        Builder(Region()).pure("lane_id", constant(1, i64))


def test_a_declaration_states_every_fact_once():
    with pytest.raises(TypeError, match="'uniform', 'memory', and 'predicated'"):
        Traits(Effect.PURE)
    with pytest.raises(ValueError, match="`add` is declared twice"):
        declare(ARITHMETIC, {"add": "Again."})


@pytest.mark.parametrize("level", ["GRID", "BLOCK", "WARP", "THREAD"])
def test_a_new_operation_is_as_uniform_as_it_is_declared(level, monkeypatch):
    monkeypatch.setitem(TRAITS, "new", ARITHMETIC._replace(uniform=Uniform[level]))
    function = Function("kernel")
    builder = Builder(function.body)
    total = builder.pure("add", builder.pure("new", type=i64), constant(1, i64))
    assert uniformity.Uniformity(function).of_value(total) == getattr(uniformity, level)


def test_a_result_that_is_not_declared_is_refused():
    function = Function("kernel")
    function.body.ops = [Op("fence", types=[i64]), Op("exit")]
    with pytest.raises(MalformedIR, match="fence has a result"):
        verify(function)
