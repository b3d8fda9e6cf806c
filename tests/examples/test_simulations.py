"""The snow, the dam break and the path tracer, each held to something that physics or geometry says."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import on

import gridwork as gw

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.no_ptxas  # They are slow to compile.


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.syspath_prepend(EXAMPLES / "path_tracer")
    return importlib.import_module


@on("cpu")
def test_snowballs_keep_their_momentum_and_pack_where_they_meet(ctx, example, tmp_path):
    snow = example("snow")
    balls = snow.ball((0.45, 0.5), 0.05, (4, 0)), snow.ball((0.55, 0.5), 0.04, (-4, 0))
    x, v = map(np.concatenate, zip(*balls, strict=True))
    state = snow.fresh_snow(ctx, x, v)
    for _ in range(100):
        snow.step(state)
    after = state.v.numpy()
    np.testing.assert_allclose(after.mean(0), v.mean(0) - (0, 100 * snow.DT * snow.GRAVITY), atol=1e-4)
    assert (after**2).sum() < (v**2).sum() / 2 and state.volume.numpy().min() < 0.95
    image = pytest.importorskip("PIL.Image", reason="needs Pillow")
    snow.main(2, tmp_path / "snow.gif")
    with image.open(tmp_path / "snow.gif") as saved:
        assert saved.n_frames == 2


@on("cpu")
def test_the_snow_is_steered_by_a_gradient_that_differences_agree_with(ctx, example, tmp_path, monkeypatch, capsys):
    image, steering = pytest.importorskip("PIL.Image", reason="needs Pillow"), example("steer_snow")
    # They start touching, and a little off their targets, so that a short run has a collision.
    starts = steering.TARGETS + np.array([[0.003, 0.002], [-0.003, 0], [0, 0.004]])
    balls = [x + shift for x, shift in zip(steering.BALLS, starts - steering.STARTS, strict=True)]
    for name, value in {"STRETCHES": 3, "STEPS": 5, "STARTS": starts, "BALLS": balls}.items():
        monkeypatch.setattr(steering, name, value)
    velocities, way = ctx.tensor([[-3, 2], [3, 0], [0, -4]], gw.f32), np.float32([[1, 2], [-1, 1], [2, -1]])
    slope = (gw.grad(steering.miss)(velocities) * way).sum().item()
    ahead, behind = (steering.miss(velocities + step * way).item() for step in (0.05, -0.05))
    assert slope == pytest.approx((ahead - behind) / 0.1, rel=0.02)
    steering.main(3, tmp_path / "snowman.png")
    misses = [float(cells) for cells in re.findall(r"miss by ([\d.]+)", capsys.readouterr().out)]
    assert len(misses) == 3 and misses[-1] < misses[0] / 3
    with image.open(tmp_path / "snowman.png") as saved:
        assert saved.width == 512


@on("cpu")
def test_a_dams_front_moves_as_measured_ones_do_and_no_water_leaks(ctx, example, tmp_path):
    dam = example("dam_break")
    water = dam.fill_tank(ctx, across=10)
    dam.advance(water, 0.3)
    x = water.x.numpy()[: len(water.acceleration)]
    fastest = 2 * np.sqrt(dam.GRAVITY * dam.COLUMN[1])  # That of the shallow-water solution, with no friction.
    assert 0.2 < (x[:, 0].max() - dam.COLUMN[0]) / (0.3 * fastest) < 0.6
    assert (x > 0).all() and water.density.numpy().max() < 1.05
    image = pytest.importorskip("PIL.Image", reason="needs Pillow")
    dam.main(6, 2, tmp_path / "dam.gif")
    with image.open(tmp_path / "dam.gif") as saved:
        assert saved.n_frames == 2


@on("cpu")
def test_the_path_tracer_draws_sky_model_and_shadow(ctx, example):
    render = example("render")
    image = render.draw(ctx, *render.read_obj(EXAMPLES / "path_tracer" / "knot.obj"), size=36, samples=4).astype(int)
    assert (image[0] == np.int64(255.9 * np.array(render.SKYLIGHT) ** (1 / 2.2))).all()
    assert 0.1 < (image[..., 0] > image[..., 2] + 40).mean() < 0.4
    assert image[26:29, 31:, 2].mean() < image[32:, :8, 2].mean() - 15


SQUARE = "v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n"


@pytest.mark.parametrize(
    "data",
    [
        (SQUARE + "f 1 2 3 4").encode(),
        (SQUARE + "f -4 -3 -2 -1\nv 9 9 9\n").replace("\n", "\r").encode(),
        (SQUARE + "vt 0 0\nvn 0 0 1\nf 1/1 2//1 \\\n 3/1/1\t4 # last\n").replace("\n", "\r\n").encode("utf-8-sig"),
        ("# Würfel\nmtllib a b.mtl\nf 1 2 3\nf 1 3 4\nl 1 2\n" + SQUARE.replace("\n", " 1 .5 0\n")).encode("latin-1"),
        (SQUARE + "f 1 2 3 4\n").encode("utf-16"),
        (SQUARE + "v .2 .2 0\nf 2 5 4 1\nf 4 5 2 3\n").encode(),  # The first is concave.
    ],
)
def test_obj_files_as_they_are_saved(example, tmp_path, data):
    (path := tmp_path / "model.obj").write_bytes(data)
    vertices, triangles = example("obj_file").read_obj(path)
    a, b, c = vertices[triangles.T]
    areas = np.cross(b - a, c - a)[:, 2] / 2
    assert (areas > 0).all() and areas.sum() == pytest.approx(1)


@pytest.mark.parametrize("line", ["f 0 1 2", "f 1 2 5", "f -5 1 2", "f 1 2", "v 0,5 1 2", "v 1 2", "v nan 0 0", "v,1"])
def test_a_bad_line_is_named(example, tmp_path, line):
    (path := tmp_path / "model.obj").write_text(f"{SQUARE}{line}\nf 1 2 3\n")
    with pytest.raises(ValueError, match="line 5"):
        example("obj_file").read_obj(path)
