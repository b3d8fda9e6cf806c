"""Launches as JAX functions."""

import ctypes
import dataclasses
import math
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest
from processes import run_script

import gridwork as gw

jax = pytest.importorskip("jax", reason="needs JAX")

import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402

from gridwork.interop.jax import custom_op  # noqa: E402
from gridwork.interop.xla import ffi  # noqa: E402
from gridwork.runtime.storage import address_of  # noqa: E402

pytestmark = pytest.mark.no_ptxas


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True), ours, theirs)


@gw.kernel
def gate_forward(out, x, y, scale):
    for i in gw.grid.range(len(out)):
        out[i] = scale * math.sin(x[i]) * y[i]


@gw.kernel
def gate_backward(x_grad, y_grad, out_grad, x, y, scale):
    for i in gw.grid.range(len(x)):
        x_grad[i] = out_grad[i] * scale * math.cos(x[i]) * y[i]
        y_grad[i] = out_grad[i] * scale * math.sin(x[i])


@custom_op(gate_forward[gw.AUTO, 64], backward=gate_backward[gw.AUTO, 64])
def gate(x, y, scale=2.0):
    return like(x)


def plain_gate(x, y, scale=2.0):
    return scale * jnp.sin(x) * y


class Table(NamedTuple):
    values: object
    shift: int


@gw.kernel
def pick_forward(out, counts, table, index, bias):
    i = gw.global_idx.x
    if i < len(index):
        out[i] = math.exp(table.values[index[i] + table.shift] + (0 if bias is None else bias[i]))
        gw.atomic.add(counts, index[i], 1)


@gw.kernel
def pick_backward(table_grad, index_grad, bias_grad, out_grad, counts_grad, table, index, bias, out, counts):
    gw.static_assert(index_grad is None and counts_grad is None, "integers have none")
    for i in gw.grid.range(len(index)):
        gw.atomic.add(table_grad.values, index[i] + table.shift, out_grad[i] * out[i])
        if bias is not None:
            bias_grad[i] = out_grad[i] * out[i]


def launch_pick(out, *others):
    pick_forward[gw.ceildiv(len(out), 32), 32](out, *others)


def describe_pick(table, index, *, bias=None):
    return jax.ShapeDtypeStruct(index.shape, table.values.dtype), jax.ShapeDtypeStruct(table.values.shape, np.int32)


pick = custom_op(launch_pick, backward=pick_backward[2, 32], backward_takes_outputs=True)(describe_pick)


def scanned(op):
    return lambda xs, y: jax.lax.scan(lambda carry, x: (op(x, carry), carry.sum()), y, xs)[1].sum()


TRANSFORMS = {
    "at once": (lambda op: op, (5,), (5,)),
    "empty": (lambda op: op, (0,), (0,)),
    "a traced number": (lambda op: lambda x, y: jax.jit(op)(x, y, 3.0), (5,), (5,)),
    "grad": (lambda op: jax.grad(lambda x, y: op(x + 1, y, scale=3.0).sum(), (0, 1)), (5,), (5,)),
    "grad of jit": (lambda op: jax.grad(lambda x, y: jax.jit(op)(x, y, 3.0).sum()), (5,), (5,)),
    "vmap": (lambda op: jax.jit(jax.vmap(jax.vmap(op, (1, None)), (None, 0))), (5, 3), (2, 5)),
    "jacrev": (lambda op: jax.jit(jax.jacrev(op, 1)), (5,), (5,)),
    "grad of vmap": (lambda op: jax.jit(jax.grad(lambda *a: jax.vmap(op, (0, None))(*a).sum(), (0, 1))), (3, 5), (5,)),
    "grad of scan": (lambda op: jax.jit(jax.value_and_grad(scanned(jax.checkpoint(op)), (0, 1))), (12, 5), (5,)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    transform, x_shape, y_shape = TRANSFORMS[name]
    x, y = random(*x_shape), 0.5 - random(*y_shape)
    assert_close(transform(gate)(x, y), transform(plain_gate)(x, y))


def test_structs_integers_and_outputs_that_start_as_zeros():
    values, index, bias = random(6), np.array([0, 2, 2, 1], np.int32), random(4)
    counted = jax.jit(lambda: jax.lax.map(lambda shift: pick(Table(values, 1), index + shift)[1], jnp.arange(2)))()
    assert counted.tolist() == [[1, 1, 2, 0, 0, 0], [0, 1, 1, 2, 0, 0]]
    ours = jax.jit(jax.grad(lambda values, bias: pick(Table(values, 1), index, bias=bias)[0].sum(), (0, 1)))
    theirs = jax.jit(jax.grad(lambda values, bias: jnp.exp(values[index + 1] + bias).sum(), (0, 1)))
    assert_close(ours(values, bias), theirs(values, bias))
    assert_close(ours(values, None)[0], theirs(values, 0.0)[0])


def test_a_derived_backward_pass():
    index, derived = np.array([0, 2, 2, 1], np.int32), custom_op(launch_pick, backward=gw.AUTO)(describe_pick)
    function = jax.jit(lambda values, bias: derived(Table(values, 1), index, bias=bias)[0])
    check_grads(function, (random(6), random(4)), order=1, modes=["rev"], eps=1e-2)

    def slopes(op):
        """For a batch, and a traced number."""
        return jax.jit(jax.grad(lambda x, y, scale: jax.vmap(op, (0, None, None))(x, y, scale).sum(), (0, 2)))

    inputs, op = (random(2, 5), random(5), 3.0), custom_op(gate_forward[1, 64], backward=gw.AUTO)(lambda x, y, scale: x)
    assert_close(slopes(op)(*inputs), slopes(plain_gate)(*inputs))


def test_a_derived_complex_gradient_is_in_jaxs_convention():
    square = custom_op(lambda out, x: gw.ops.multiply(x, x, out=out), backward=gw.AUTO)(like)
    z = np.array([1 + 2j, 3 - 1j], np.complex64)
    assert_close(jax.jit(lambda z: jax.vjp(square, z)[1](z + 1j))(z), (2 * z * (z + 1j),))


def test_the_launch_gets_xlas_own_buffers_and_only_for_the_call():
    seen = []

    def launch(out, x):
        seen.extend([address_of(out), address_of(x), x[1:]])
        out[...] = x * 1e-30

    x = jnp.full(1 << 18, 1e-10)  # Large enough for one of XLA's threads, which flush subnormal floats.
    out = jax.jit(custom_op(launch)(like))(x)
    assert np.asarray(out)[-1] == np.float32(1e-10) * np.float32(1e-30) > 0
    assert seen[:2] == [out.unsafe_buffer_pointer(), x.unsafe_buffer_pointer()]
    with pytest.raises(gw.LaunchError, match="lent by JAX for one call"):
        seen[2].sum()


def test_a_fault_reaches_the_caller_with_its_line():
    x = jnp.ones(5)
    kind, start = (IndexError, "") if jax.default_backend() == "gpu" else (jax.errors.JaxRuntimeError, "`gate`.*Index")
    for _ in range(12):  # The later launches are native.
        with pytest.raises(kind, match=rf"(?s){start}.*test_jax_ops.py.*\* y\[i\]"):
            gate(x, x[:2]).block_until_ready()
    assert_close(gate(x, x), plain_gate(x, x))


def test_mistakes_are_named():
    x = jnp.ones(5)
    with pytest.raises(TypeError, match=r"`launch` must be `kernel\[grid, block\]`"):
        custom_op(gate_forward)
    with pytest.raises(TypeError, match=r"must give a `jax\.ShapeDtypeStruct`"):
        custom_op(print)(lambda x: x.shape)(x)
    with pytest.raises(TypeError, match="neither a pytree nor hashable"):
        gate(x, x, dataclasses.make_dataclass("Options", [])())
    with pytest.raises(gw.LaunchError, match="key_data"):
        gate(x, jax.random.key(0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="writes to `out`, which is read-only"):
        custom_op(lambda out, x: gate_forward[1, 64](x, out, out, 1.0))(like)(x).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)1 / 0.*ZeroDivisionError"):
        custom_op(lambda out, x: 1 / 0)(like)(x).block_until_ready()


def test_a_derivative_that_an_op_lacks_is_never_zero():
    x, bare = jnp.ones(5), custom_op(lambda out, x: gate_forward[1, 64](out, x, x, 1.0))(like)
    with pytest.raises(TypeError, match="has no derivative"):
        jax.grad(lambda x: bare(x).sum())(x)
    with pytest.raises(TypeError, match="only a first derivative"):
        jax.jit(jax.jacrev(jax.grad(lambda x: gate(x, x).sum())))(x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: gate(x, x), (x,), (x,))
    with pytest.raises(TypeError, match="`scale` of `gate` is a number"):
        jax.grad(lambda scale: gate(x, x, scale).sum())(2.0)


def test_the_structs_are_those_of_jaxlibs_header():
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    facts = [f"XLA_FFI_API_MAJOR == {ffi.MAJOR}", f"XLA_FFI_API_MINOR >= {ffi.MINOR}"]
    facts += [f"XLA_FFI_Extension_Metadata == {ffi.EXTENSION_METADATA}"]
    facts += [f"XLA_FFI_Error_Code_{name} == {getattr(ffi, name)}" for name in ("CANCELLED", "INTERNAL")]
    facts += ["offsetof(XLA_FFI_Api_Version, minor_version) == offsetof(XLA_FFI_Api_Version, major_version) + 4"]
    for name, kind in vars(ffi).items():
        for field in [field for field, _ in getattr(kind, "_fields_", ()) if not field.isdigit()]:
            facts.append(f"offsetof(XLA_FFI_{name}, {field.replace('__', '.')}) == {getattr(kind, field).offset}")
        if name.endswith("_Args"):
            facts.append(f"sizeof(XLA_FFI_{name}) == {ctypes.sizeof(kind)} && {ctypes.sizeof(kind)} == 32")
    text = '#include "xla/ffi/api/c_api.h"\n' + "".join(f'static_assert({fact}, "{fact}");\n' for fact in facts)
    command = [compiler, "-std=c++17", "-fpermissive", "-fsyntax-only", "-xc++", "-I", jax.ffi.include_dir(), "-"]
    checked = subprocess.run(command, input=text, capture_output=True, text=True)
    assert len(facts) > 50 and checked.returncode == 0, checked.stderr


def test_a_pretend_gpu_two_devices_and_an_exit_while_xla_runs(tmp_path):
    script = """
        import jax, pretend_gpu, pretend_xla
        from gridwork.interop.jax import custom_op
        from gridwork.runtime.storage import address_of

        jax.config.update("jax_num_cpu_devices", 2)
        streams = []

        @gw.kernel
        def add_product(out, x, y):
            out[gw.thread_idx.x] += x[gw.thread_idx.x] * y[gw.thread_idx.x]

        def launch(out, x, y):
            streams.append(out.ctx._queue.stream)
            add_product[1, len(out)](out, x, y)

        def backward(x_grad, y_grad, out_grad, x, y):
            launch(x_grad, out_grad, y)
            launch(y_grad, out_grad, x)

        product = custom_op(launch, backward=backward)(lambda x, y: x)
        gpu, row = gw.DeviceContext("cuda"), np.arange(4, dtype=np.float32)
        for_gpu = lambda *args: jax.jit(product).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
        out, x = gpu.zeros(4), gpu.tensor(row)
        buffers, program = ([address_of(out)], [address_of(x)] * 2), for_gpu(row, row)
        assert not any(pretend_xla.run(program, stream, *buffers) for stream in [7000] * 10 + [9000])
        assert streams == [7000] * 10 + [9000] and out.numpy().tolist() == [0, 11, 44, 99]
        assert pretend_xla.run(for_gpu(row, row[:2]), 7000, *buffers) is None
        assert "y[gw.thread_idx.x]" in pretend_xla.run(program, 7000, *buffers)
        assert "another process" in pretend_xla.run("call = 1", 7000, *buffers)

        mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
        shared = jax.shard_map(product, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
        gradient = jax.jit(jax.grad(lambda y: shared(np.arange(8, dtype=np.float32), y).sum()))(row)
        assert gradient.tolist() == [4, 6, 8, 10], gradient

        large = jax.numpy.ones(1 << 18)
        endless = custom_op(lambda out, x: None)(lambda x: x)
        jax.jit(lambda x: jax.lax.fori_loop(0, 10**9, lambda _, x: endless(x @ x + x), x))(large)
    """
    assert run_script(tmp_path, script, JAX_PLATFORMS="cpu").stderr == ""
