"""`help` and editors show how each public function is called, and what it does."""

import inspect

import pytest

import gridwork as gw

MODULES = (gw, gw.cuda, gw.atomic, gw.fast, gw.random)
SCOPES = (gw.thread, gw.warp, gw.block, gw.grid)


def public_callables():
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in MODULES for name in module.__all__}
    owners = {name: value for name, value in found.items() if isinstance(value, type)}
    for label, owner in (owners | {repr(scope): type(scope) for scope in SCOPES}).items():
        found |= {f"{label}.{name}": getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    return {name: value for name, value in found.items() if inspect.isfunction(value) or inspect.ismethod(value)}


def test_each_has_its_own_name_a_docstring_and_named_parameters():
    functions = public_callables()
    assert {
        "gridwork.comptime",
        "gridwork.autotune",
        "gridwork.fast.exp",
        "gw.warp.shuffle_up",
        "gridwork.Tensor.fill",
    } <= functions.keys()
    assert [name for name, function in functions.items() if not function.__doc__] == []
    assert [name for name, function in functions.items() if function.__name__ != name.rpartition(".")[2]] == []
    of_a_wrapper = ({"args", "kwargs"}, {"args"}, {"numbers"}, {"operands"})
    assert [name for name, value in functions.items() if set(inspect.signature(value).parameters) in of_a_wrapper] == []


@pytest.mark.parametrize(
    ("function", "parameters"),
    [(gw.comptime, ["expression"]), (gw.fast.pow, ["x", "y"]), (gw.fma, ["a", "b", "c"]), (gw.rsqrt, ["x"])],
)
def test_a_wrapped_function_shows_what_the_user_passes(function, parameters):
    assert list(inspect.signature(function).parameters) == parameters
