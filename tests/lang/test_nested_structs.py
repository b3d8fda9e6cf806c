"""Structs whose fields are structs and tensors."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from building import build_text

import gridwork as gw

Vector = gw.Tensor[gw.f32, 3]


class Box(NamedTuple):
    lower: Vector
    upper: Vector

    def size(self):
        return self.upper - self.lower


@dataclasses.dataclass
class Wheel:
    radius: float
    worn: bool
    turns: gw.i32


class Body(NamedTuple):
    tag: gw.u8
    box: Box
    inertia: gw.Tensor[gw.f32, 2, 2]
    wheels: gw.Tensor[Wheel, 2]


BOX = np.dtype([("lower", "f4", 3), ("upper", "f4", 3)])
NODE = np.dtype([("left", "i4"), ("box", BOX), ("weight", "f8")], align=True)


def body(k):
    return Body(k, Box((k, 0, 0), (9, 9, k)), [[k, 1], [2, 3]], (Wheel(k, True, 1), Wheel(2, False, k)))


def test_in_any_memory(ctx):
    @gw.kernel
    def work(bodies: gw.Tensor[Body, 2], sizes):
        i, shared, own = gw.thread_idx.x, gw.shared(Body, 2), gw.local(Body, 1)
        shared[i] = body(i + 5)
        own[0] = bodies[i]
        gw.barrier()
        kept = own[0].copy()
        own[0].box = shared[1 - i].box
        own[0].box.upper[1] += kept.wheels[1].turns
        own[0].inertia = own[0].inertia @ kept.inertia
        own[0].wheels[i].radius *= 10
        bodies[i] = own[0]
        sizes[i] = gw.warp.shuffle_xor(bodies[i], 1).box.size() + kept.box.size()

    bodies, sizes = ctx.tensor([body(1), body(2)], Body), np.zeros((2, 3), np.float32)
    work[1, 2](bodies, sizes)
    got = bodies.numpy()
    assert got["tag"].tolist() == [1, 2] and got["box"]["upper"].tolist() == [[9, 10, 6], [9, 11, 5]]
    assert got["inertia"][0].tolist() == [[3, 4], [8, 11]] and got["wheels"]["radius"].tolist() == [[10, 2], [2, 20]]
    assert sizes.tolist() == [[12, 20, 6], [10, 19, 8]]


@pytest.mark.no_ptxas
def test_on_the_host_a_field_leaves_its_neighbours_alone(ctx):
    bodies, others = ctx.tensor([body(1), body(2)], Body), ctx.tensor([body(3), body(4)], Body)
    bodies["box"] = others["box"]
    assert bodies["box"]["lower"].numpy()[:, 0].tolist() == [3, 4]
    bodies["box"].fill(7)
    value = bodies[1].copy()
    assert value.tag == 2 and value.box.size().tolist() == [0] * 3 and value.wheels[1] == Wheel(2, False, 2)


@pytest.mark.parametrize("dtype", [NODE, np.dtype(NODE.descr[:2] + NODE.descr[-1:])], ids=["aligned", "packed"])
@pytest.mark.no_ptxas
def test_numpys_nested_types(ctx, dtype):
    @gw.kernel
    def swap(nodes):
        nodes[0].box, nodes[1].box = nodes[1].box, nodes[0].box
        gw.atomic.add(nodes["box"]["upper"], 0, nodes[1].box.lower * nodes[1].weight)

    nodes = np.array([(1, (1, 2), 0.5), (2, (3, 4), 3.0)], dtype)
    swap[1, 1](nodes)
    assert nodes["left"].tolist() == [1, 2] and nodes["box"]["upper"][:, 0].tolist() == [7, 2]


@pytest.mark.no_ptxas
def test_in_a_package(tmp_path):
    text = """
from typing import NamedTuple
class Box(NamedTuple):
    lower: gw.Tensor[gw.f32, 3]
    upper: gw.Tensor[gw.f32, 3]
class Node(NamedTuple):
    left: gw.i32
    box: Box
    weight: gw.f64
@gw.kernel
def grow(nodes: gw.Tensor[Node, gw.DYNAMIC]):
    nodes[0].box.upper += 1
"""
    build_text(tmp_path, text, "--target", "cpu", "--block", "1")
    nodes = np.zeros(1, NODE)
    with gw.DeviceContext("cpu"):
        gw.load(tmp_path / "kernels.gwk").grow[1, 1](nodes)
    assert nodes["box"]["upper"].tolist() == [[1, 1, 1]]


class Tree(NamedTuple):
    left: "Tree"


class Ragged(NamedTuple):
    values: gw.Tensor[gw.f32, gw.DYNAMIC]


@pytest.mark.parametrize(("kind", "words"), [(Tree, "contains itself"), (Ragged, "fixed shape")])
def test_what_has_no_size_is_refused(kind, words):
    with pytest.raises(TypeError, match=words):
        gw.Tensor[kind]
