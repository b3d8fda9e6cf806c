"""Structs as a tensor's elements."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import gridwork as gw


class Particle(NamedTuple):
    kind: gw.u8
    mass: gw.f64
    speed: float

    def momentum(self):
        return self.mass * self.speed


@dataclasses.dataclass
class Pair:
    key: gw.i16
    value: gw.f32

    def bump(self):
        self.value += self.key

    @property
    def total(self):
        return self.key + self.value


@pytest.mark.parametrize("align", [True, False], ids=["aligned", "packed"])
def test_a_structured_array(ctx, align):
    @gw.kernel
    def step(p, out):
        i = gw.thread_idx.x
        p[i].position += p[i].speed
        p[i].flag = p[i]["count"] > 1
        p["count"][i] += 10
        out[i] = p[i].position.sum()

    kind = np.dtype([("flag", "?"), ("position", "f4", 3), ("count", "i8"), ("speed", "f2")], align=align)
    p, out = np.array([(False, (i, 2, 3), i, 0.5) for i in range(8)], kind), np.zeros(4)
    step[1, 4](p[::2], out)
    assert p["count"].tolist() == [10, 1, 12, 3, 14, 5, 16, 7]
    assert p["flag"].tolist() == [False, False, True, False, True, False, True, False]
    assert (p["position"][2].tolist(), out.tolist()) == ([2.5, 2.5, 3.5], [6.5, 8.5, 10.5, 12.5])
    assert (ctx.tensor(p)[::-1].numpy() == p[::-1]).all()


def test_structs_in_every_kind_of_memory(ctx):
    table = gw.constant(ctx.tensor([Particle(1, 2.0, 3.0), Particle(4, 5.0, 6.0)], Particle))

    @gw.kernel
    def shuffle(p: gw.Tensor[Particle, gw.DYNAMIC], out):
        i = gw.thread_idx.x
        mine, ours = gw.local(Particle, 3), gw.shared(Particle, 40)
        mine[...] = table[i % 2]
        mine[i % 3] = Particle(i, mine[0].mass, i + 0.5)
        mine[2].kind += 1
        ours[i] = mine[2]
        gw.barrier()
        chosen = ours[39 - i] if i else ours[0]
        p[i] = chosen
        kind, _, speed = p[i]
        out[i] = p[i].momentum(), kind, speed

    def written(i):
        kind, mass, speed = ((1, 2, 3), (4, 5, 6))[i % 2]
        return Particle(i + 1, mass, i + 0.5) if i % 3 == 2 else Particle(kind + 1, mass, speed)

    p, out = ctx.empty(40, Particle), np.zeros((40, 3))
    shuffle[1, 40](p, out)
    expected = [written(39 - i if i else 0) for i in range(40)]
    assert p.numpy().tolist() == expected
    assert out.tolist() == [[item.momentum(), item.kind, item.speed] for item in expected]


def test_a_constants_padding_stays_out_of_the_code():
    def code_with(padding):
        particles = gw.DeviceContext("cpu").tensor([Particle(1, 2.0, 3.0), Particle(4, 5.0, 6.0)], Particle)
        table, size = gw.constant(particles), particles.numpy().nbytes
        [np.full(size, padding, np.uint8) for _ in range(16)]  # NumPy hands these buffers out again.

        @gw.kernel
        def read(out):
            out[gw.thread_idx.x] = table[gw.thread_idx.x].mass

        return read.compile(np.zeros(2), target="cuda:sm_90").code

    assert code_with(0) == code_with(0xA5)


def test_an_element_refers_and_a_copy_does_not(ctx):
    @gw.kernel
    def refer(p: gw.Tensor[Pair], out):
        reference, value = p[0], p[0].copy()
        p[0].bump()
        value.key = 9
        p[1] = value
        out[:] = reference.total, value.total

    p, out = np.array([(2, 0.5), (0, 0)], ctx.empty(0, Pair).dtype), np.zeros(2)
    refer[1, 1](p, out)
    assert (p.tolist(), out.tolist()) == ([(2, 2.5), (9, 0.5)], [4.5, 9.5])
    with pytest.raises(IndexError, match=r"shape \(1,\)"):
        refer[1, 1](p[:1], out)


def test_a_reference_behaves_like_its_class(ctx, capsys):
    @gw.kernel
    def compare(p, out):
        p[1] = p[0]._replace(kind=5)
        out[:] = isinstance(p[1], Particle), p[1] == Particle(5, 2, 3), p[1] == p[0], p[1] != p[0]
        print(p[1])

    out = np.zeros(4, bool)
    compare[1, 1](ctx.tensor([(1, 2, 3), (0, 0, 0)], Particle), out)
    assert out.tolist() == [True, True, False, True]
    assert capsys.readouterr().out == "Particle(kind=5, mass=2.0, speed=3.0)\n"


def test_structs_on_the_host(ctx):
    p = ctx.zeros((2, 2), Pair)
    p[0] = Pair(1, 2.5)
    p[1, 0].key = 7
    p["value"][:, 1] += 1
    p[1, 1].bump()
    p.T[0, 0] = p[1, 0]
    assert p.numpy().tolist() == [[(7, 0), (1, 3.5)], [(7, 0), (0, 1)]]
    assert (p[0, 1].copy(), p[0, 1].total, p.dtype.itemsize) == (Pair(1, 3.5), 4.5, 8)


def test_bad_structs(ctx):
    class Named(NamedTuple):
        name: str

    @gw.kernel
    def misspelt(p):
        p[0].valeu = 1

    @gw.kernel
    def too_few(p):
        p[0] = (1,)

    p = ctx.zeros(2, Pair)
    with pytest.raises(gw.LaunchError, match="`name` of `Named`"):
        ctx.empty(1, Named)
    with pytest.raises(ValueError, match="no field 'mass'"):
        p["mass"]
    with pytest.raises(TypeError, match="Pick a field"):
        p + 1
    with pytest.raises(gw.CompileError, match="no field 'valeu'"):
        misspelt[1, 1](p)
    with pytest.raises(gw.CompileError, match="2 fields, but got 1"):
        too_few[1, 1](p)
    with pytest.raises(gw.LaunchError, match="must be numbers"):
        too_few[1, 1](np.zeros(1, [("text", "U3")]))
