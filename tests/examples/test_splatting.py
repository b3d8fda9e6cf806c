"""The splatting example: against sums done by hand, and against autograd on its plain PyTorch reference."""

import dataclasses
import math
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gridwork as gw
from gridwork.jit import compiler

EXAMPLE = Path(__file__).parents[2] / "examples" / "splatting"
sys.path.insert(0, str(EXAMPLE))
from splatting import (  # noqa: E402
    Camera,
    Gaussians,
    Trainer,
    binning,
    first_guess,
    harmonics,
    knot,
    overview,
    read_ply,
    render,
    sorting,
    write_ply,
    write_png,
)
from splatting.camera import View, pack  # noqa: E402
from splatting.cli import app  # noqa: E402
from splatting.pictures import read_picture  # noqa: E402
from splatting.rendering import Frame  # noqa: E402

pytestmark = pytest.mark.no_ptxas
BACKGROUND = (0.1, 0.5, 0.9)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image", reason="needs Pillow")


@pytest.fixture
def trimesh():
    pytest.importorskip("trimesh", reason="reading .ply files needs trimesh")


def cloud(count, functions=16, seed=0, size=0.15, opacity=1.2):
    """Some are behind the camera, some far to its side, some too faint to draw and some past the limit on alpha."""
    rng = np.random.default_rng(seed)
    arrays = (
        rng.normal(0, 1.3, (count, 3)),
        size * rng.lognormal(0, 0.7, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.uniform(0, opacity, count),
        rng.normal(0, 0.7, (count, functions, 3)),
    )
    return Gaussians(*[array.astype(np.float32) for array in arrays])


def camera_for(width, height):
    return Camera.look_at((1, -1, -2.5), (0, 0, 0), width, height)


def balls(*rows):
    """Each row is a mean, a radius, an opacity and a colour."""
    means, radii, opacities, colours = (np.float32(column) for column in zip(*rows, strict=True))
    rotations = np.tile(np.float32([1, 0, 0, 0]), (len(rows), 1))
    return Gaussians(means, radii[:, None].repeat(3, 1), rotations, opacities, harmonics.for_colours(colours))


def test_two_gaussians_by_hand(ctx):
    gaussians = balls(((0, 0, 4), 0.4, 0.9, (0, 1, 0)), ((0, 0, 2), 0.1, 0.6, (1, 0, 0)))
    image = render(gaussians, Camera(np.eye(4), 37, 21, (40, 40), centre=(17, 9)), background=(0, 0, 1))
    assert image.ctx.device is ctx.device
    rows, columns = np.mgrid[:21, :37] + 0.5
    squares = (columns - 17) ** 2 + (rows - 9) ** 2
    near, far = 0.6 * np.exp(-squares / 2 / (2**2 + 0.3)), 0.9 * np.exp(-squares / 2 / (4**2 + 0.3))
    near, far = near * (near >= 1 / 255), far * (far >= 1 / 255)
    np.testing.assert_allclose(image.numpy(), np.dstack([near, (1 - near) * far, (1 - near) * (1 - far)]), atol=1e-5)


def test_the_harmonics_are_orthonormal():
    heights, weights = np.polynomial.legendre.leggauss(4)
    z, angle = np.meshgrid(heights, np.arange(8) * np.pi / 4)
    degrees = harmonics.basis(np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z)
    functions = np.array([function + 0 * z for degree in degrees for function in degree])
    np.testing.assert_allclose(
        np.einsum("iab,jab,b", functions, functions, weights * np.pi / 4), np.eye(16), atol=1e-12
    )


def compare_with_the_reference(torch, ctx, arrays, camera):
    """Through `gw.vjp`, which runs on any context, where the op runs only on PyTorch's devices."""
    from splatting import reference

    leaves = Gaussians(*[torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays])
    expected = reference.render(leaves, camera, background=BACKGROUND)
    weights = np.random.default_rng(1).normal(size=expected.shape).astype(np.float32)
    frame = Frame(ctx, arrays, View.unpack(pack(camera), camera.width, camera.height)).prepare()
    image, pull = gw.vjp(lambda x: render(x, camera, ctx, background=BACKGROUND), Gaussians(*map(ctx.tensor, arrays)))
    (grads,) = pull(ctx.tensor(weights))
    np.testing.assert_allclose(image.numpy(), expected.detach(), atol=2e-5)
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(weights))
    for name, ours, theirs in zip(Gaussians._fields, grads, wanted, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, atol=5e-5 * theirs.abs().max().item(), err_msg=name)
    return frame


def test_the_image_and_its_gradients(ctx, torch):
    camera = dataclasses.replace(camera_for(21, 18), focal=(17, 23), centre=(8, 11))
    compare_with_the_reference(torch, ctx, cloud(24, size=0.4), camera)


@pytest.mark.no_check("too many pixels")
@pytest.mark.parametrize("functions", [1, 4, 9, 16])
def test_each_degree_with_large_and_opaque_splats(ctx, torch, functions):
    frame = compare_with_the_reference(torch, ctx, cloud(120, functions, functions, size=0.3), camera_for(90, 67))
    assert frame.boxes.numpy()[:, 2:].prod(axis=1).max() == frame.tiles > 16


@pytest.mark.no_check("too many gaussians")
def test_a_crowded_tile(ctx, torch):
    frame = compare_with_the_reference(torch, ctx, cloud(9000, 1, size=0.05, opacity=0.05), camera_for(17, 6))
    assert frame.longest > 2 * sorting.run_for(ctx.device)


def test_each_tile_is_sorted(ctx):
    run, rng = sorting.run_for(ctx.device), np.random.default_rng(0)
    lengths = [0, 1, 2, 3, 0, run - 1, run, run + 1, 77, 2 * run, 2 * run + 1, 4 * run, 11 * run + 5, 0]
    if ctx.device.kind == "check":
        lengths = [0, 3, run + 5]
    tiles = [rng.integers(2**64, size=length, dtype=np.uint64) for length in lengths]
    keys = ctx.tensor(np.concatenate(tiles))
    sorting.sort_tiles(ctx, keys, ctx.tensor(np.cumsum([0, *lengths]), gw.i32), max(lengths))
    assert (keys.numpy() == np.concatenate([np.sort(tile) for tile in tiles])).all()


@pytest.mark.no_check("too many frames")
def test_only_the_first_frame_compiles(ctx, monkeypatch):
    """Earlier tests may have compiled for it, so the first frames must also use every kernel."""
    used, compiled, rng = set(), [], np.random.default_rng(0)
    subscript = gw.Kernel.__getitem__
    monkeypatch.setattr(gw.Kernel, "__getitem__", lambda kernel, sizes: used.add(kernel) or subscript(kernel, sizes))
    render(cloud(0, 1), camera_for(1, 1))
    render(cloud(0, 4), camera_for(99, 9))  # A GPU has other code for rows that it can read 16 bytes at a time.
    in_the_first = set(used)
    monkeypatch.setattr(compiler, "observers", [lambda function, name, *rest: compiled.append(name)])
    frames = [(0, 64, 48), (1, 1, 1), (2, 700, 1), (20_000, 9, 9), (5, 0, 7), (3, 1100, 520), (1, 16, 16)]
    frames += [(int(2 ** rng.uniform(0, 11)) - 1, *rng.integers(1, 120, 2)) for _ in range(93)]
    for number, (count, width, height) in enumerate(frames):
        gaussians = cloud(count, (number % 4 + 1) ** 2, number, size=0.05)
        if number % 3 == 1:
            gaussians = Gaussians(*[np.asfortranarray(array, np.float64) for array in gaussians])
        image = render(gaussians, camera_for(width, height), background=(1, 0.5, 0)).numpy()
        assert image.shape == (height, width, 3) and np.isfinite(image).all()
        assert count or (image == (1, 0.5, 0)).all()
    assert not compiled and used == in_the_first
    assert all(
        [found.target for found in kernel.specializations].count(f"{ctx.device.kind}:{ctx.device.arch}")
        == 1 + (ctx.device.kind == "cuda" and kernel.__name__ == "project")
        for kernel in used
    )


@pytest.mark.no_check("as the other tests, but for the arrays")
def test_any_librarys_arrays(ctx, torch):
    arrays, camera = cloud(50), camera_for(40, 30)
    expected = render(arrays, camera, ctx).numpy()
    for convert in (
        ctx.tensor,
        gw.DeviceContext("cpu").tensor,
        lambda array: torch.tensor(
            array, device=ctx.device.id if ctx.device.kind == "cuda" else "cpu", requires_grad=True
        ),
        lambda array: torch.tensor(array).double(),
        lambda array: array.astype(">f8"),
        lambda array: array.repeat(2, axis=-1)[..., ::2],
    ):
        assert (render(Gaussians(*map(convert, arrays)), camera, ctx).numpy() == expected).all()
    with gw.DeviceContext("check"):
        assert render(Gaussians(*map(ctx.tensor, arrays)), camera).ctx is ctx


@pytest.mark.no_check("too many frames")
def test_a_gaussian_that_is_not_finite_is_not_drawn(ctx):
    camera, rows = camera_for(30, 20), [((0, 0, 0), 0.3, 0.9, (1, 0, 0)), ((0, 0, 1), 0.4, 0.9, (0, 1, 0))]
    expected = render(balls(rows[1]), camera).numpy()
    for field in range(5):
        for value in (math.nan, math.inf, -math.inf):
            gaussians = balls(*rows)
            gaussians[field].flat[0] = value
            assert (render(gaussians, camera).numpy() == expected).all(), (field, value)


@pytest.mark.no_check("PyTorch has no such device")
def test_the_op(ctx, torch):
    if ctx.device.kind == "opencl":
        pytest.skip("PyTorch has no such device")
    from splatting import reference
    from splatting import torch as differentiable

    camera, device = camera_for(33, 20), ctx.device.id
    leaves = Gaussians(*[torch.tensor(x, dtype=torch.float64, device=device, requires_grad=True) for x in cloud(40)])
    ours, theirs = (module.render(leaves, camera, background=BACKGROUND) for module in (differentiable, reference))
    torch.testing.assert_close(ours, theirs.float())
    for pair in zip(torch.autograd.grad(ours.sum(), leaves), torch.autograd.grad(theirs.sum(), leaves), strict=True):
        torch.testing.assert_close(*pair, rtol=0, atol=5e-5 * pair[1].abs().max().item())

    none = Gaussians(*[leaf[:0] for leaf in leaves])
    assert not torch.autograd.grad(differentiable.render(none, camera).sum(), leaves.means)[0].any()
    inputs = *[leaf.detach().float().requires_grad_() for leaf in leaves], pack(camera), 33, 20, BACKGROUND
    torch.library.opcheck(torch.ops.splatting.render, inputs, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: render(tuple(cloud(3)), camera_for(4, 4)), "must be a `splatting.Gaussians`"),
        (lambda: render(cloud(3, 5), camera_for(4, 4)), r"`harmonics` must .* \(3, 16, 3\), but it has \(3, 5, 3\)"),
        (lambda: render(cloud(3)._replace(opacities=np.ones(4)), camera_for(4, 4)), "3 gaussians, `opacities`"),
        (lambda: render(cloud(3)._replace(opacities=[1, 1, 1]), camera_for(4, 4)), "`opacities` must be an array"),
        (lambda: render(cloud(3)._replace(opacities=np.ones(3, complex)), camera_for(4, 4)), "real numbers"),
        (lambda: render(cloud(3), None), "must be a `splatting.Camera`"),
        (lambda: render(cloud(3), camera_for(4, 4), "cpu"), "must be a context"),
        (lambda: render(cloud(3), camera_for(4, 4), background=1), "`background`"),
        (lambda: Trainer(cloud(3), [(camera_for(4, 5), np.zeros((4, 5, 3)))], 1), r"its camera's is \(5, 4, 3\)"),
        (lambda: Trainer(cloud(3), [(camera_for(4, 4), np.zeros((4, 4, 3), np.uint8))], 1), "floats"),
        (lambda: first_guess([(camera_for(4, 4), np.zeros((4, 4, 3)))], 9), "two views"),
        (lambda: camera_for(4.5, 4), "`width`"),
        (lambda: camera_for(4, 10**6), "`height`"),
        (lambda: Camera(np.ones((4, 4)), 4, 4, (1, 1)), "transposed"),
        (lambda: Camera(np.zeros((3, 4)), 4, 4, (1, 1)), "no inverse"),
        (lambda: Camera(np.eye(4), 4, 4, (0, 1)), "positive"),
        (lambda: Camera(np.eye(4), 4, 4, (math.nan, 1)), "finite"),
        (lambda: Camera.look_at((0, 1, 0), (0, 0, 0), 4, 4), "along `up`"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.no_check("too many gaussians")
def test_too_many_overlaps_are_refused(ctx):
    count, camera = binning.MOST_OVERLAPS // 2**16 + 1, Camera(np.eye(4), 4096, 4096, (100, 100))
    gaussians = balls(*[((0, 0, 1), 100, 1, (1, 1, 1))] * count)
    with pytest.raises(ValueError, match=f"overlap {count * 2**16:,} tiles"):
        Frame(ctx, gaussians, View.unpack(pack(camera), 4096, 4096)).prepare()


def columns_of(gaussians):
    means, scales, rotations, opacities, coefficients = gaussians
    higher = coefficients.shape[1] - 1
    return {
        **dict(zip("xyz", means.T, strict=True)),
        **{name: 0 * opacities for name in ("nx", "ny", "nz")},
        **{f"f_dc_{channel}": coefficients[:, 0, channel] for channel in range(3)},
        **{f"f_rest_{k}": coefficients[:, 1 + k % higher, k // higher] for k in range(3 * higher)},
        "opacity": np.log(opacities / (1 - opacities)),
        **{f"scale_{axis}": np.log(scales[:, axis]) for axis in range(3)},
        **{f"rot_{part}": rotations[:, part] for part in range(4)},
    }


def ply_of(columns, form="ascii", kind="float"):
    table = np.column_stack(list(columns.values()))
    lines = ["ply", f"format {form} 1.0", "comment made by a test", f"element vertex {len(table)}"]
    header = "\n".join([*lines, *[f"property {kind} {name}" for name in columns], "end_header", ""]).encode()
    if form == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for row in table).encode()
    return header + table.astype(("<" if "little" in form else ">") + {"float": "f4", "double": "f8"}[kind]).tobytes()


@pytest.fixture
def read(trimesh, tmp_path):
    def read(content):
        (tmp_path / "scene.ply").write_bytes(content)
        return read_ply(tmp_path / "scene.ply")

    return read


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == np.float32 and ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_ply_with_its_properties_in_any_order(read, form):
    for count, functions, kind in [(7, 16, "float"), (1, 9, "double"), (0, 4, "float"), (3, 1, "float")]:
        gaussians = cloud(count, functions, opacity=1)
        columns = columns_of(gaussians)
        shuffled = {name: columns[name] for name in np.random.default_rng(0).permutation(list(columns))}
        assert_same(read(ply_of(shuffled, form, kind)), gaussians)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize("name", ["y", "opacity", "rot_3", "f_dc_1", "f_rest_2", "f_rest_44"])
def test_a_missing_property_is_named(read, form, name):
    columns = columns_of(cloud(3, opacity=1))
    del columns[name]
    with pytest.raises(ValueError, match=rf"scene\.ply: its vertices lack `{name}`\."):
        read(ply_of(columns, form))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \n\n").replace(b" ", b"\t"),
        lambda text: text.replace(b"ply\n", b"ply\ncomment caf\xe9 end_header\nobj_info x\n").rstrip(),
        lambda text: text.replace(b"end_header", b"element face 0\nproperty list uchar int vertex_indices\nend_header"),
        lambda text: text.replace(b"element", b"element a 1\nproperty int b\nelement").replace(b"er\n", b"er\n7\n"),
    ],
)
def test_a_ply_as_other_programs_save_it(read, change):
    gaussians = cloud(3, 4, opacity=1)
    assert_same(read(change(ply_of(columns_of(gaussians)))), gaussians)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("ascii", lambda text: b"", "PLY header"),
        ("ascii", lambda text: text[:100], "PLY header"),
        ("ascii", lambda text: text[:-30], "vertex 2 has"),
        ("ascii", lambda text: text.replace(b"property float nx\n", b""), "vertex 0 has 62 values"),
        ("ascii", lambda text: text.replace(b"vertex 3", b"vertex 2"), "promises 2 lines"),
        ("ascii", lambda text: text.replace(b"vertex 3", b"vertex 4"), "promises 4 lines"),
        ("ascii", lambda text: text.replace(b"0.", b"0,"), "not what its PLY header says"),
        ("ascii", lambda text: text.replace(b"vertex", b"point"), "no `vertex` element"),
        ("ascii", lambda text: text.replace(b"float x", b"real x"), "type 'real'"),
        ("ascii", lambda text: text.replace(b"nx", b"f_rest_45"), "degree 3"),
        ("ascii", lambda text: text.replace(b"float x", b"uint packed_position"), "compressed, so it needs"),
        ("binary_little_endian", lambda text: text[:-1], "cut short"),
        ("binary_little_endian", lambda text: text.replace(b"vertex 3", b"vertex 99999999999"), "cut short"),
        ("binary_little_endian", lambda text: text.replace(b"_little_endian", b""), "`format`"),
    ],
)
def test_a_bad_ply(read, form, change, message):
    with pytest.raises(ValueError, match=message):
        read(change(ply_of(columns_of(cloud(3, opacity=1)), form)))


@pytest.mark.parametrize("extra", [b"\n", b"\r\n", bytes(4096), b'{"cameras": []}', bytes(range(248))])
def test_bytes_after_the_last_vertex(read, extra):
    gaussians = cloud(3, opacity=1)
    assert_same(read(ply_of(columns_of(gaussians), "binary_little_endian") + extra), gaussians)


def test_a_saved_ply_loads_again(read, tmp_path):
    for count, functions in [(5, 16), (1, 1), (0, 4)]:
        gaussians = cloud(count, functions, opacity=1)
        write_ply(tmp_path / "saved.ply", Gaussians(*map(gw.DeviceContext("cpu").tensor, gaussians)))
        assert_same(read_ply(tmp_path / "saved.ply"), gaussians)
    write_ply(tmp_path / "saved.ply", balls(((0, 0, 0), 0, 1, (1, 1, 1)), ((0, 0, 0), 1, 0, (1, 1, 1))))
    assert np.isfinite(np.frombuffer((tmp_path / "saved.ply").read_bytes()[-2 * 17 * 4 :], "<f4")).all()
    np.testing.assert_allclose(read_ply(tmp_path / "saved.ply").opacities, [1, 0], atol=1e-20)
    with pytest.raises(ValueError, match="line ends have been converted"):
        read(ply_of(columns_of(cloud(30, opacity=1)), "binary_little_endian").replace(b"\n", b"\r\n"))


def compressed(chunks, words, sh=()):
    ranges = [
        f"{end}_{name}"
        for names in ("xyz", ["scale_x", "scale_y", "scale_z"], "rgb")
        for end in ("min", "max")
        for name in names
    ]
    lines = ["ply", "format binary_little_endian 1.0", f"element chunk {len(chunks)}"]
    lines += [*(f"property float {name}" for name in ranges[: len(chunks[0])]), f"element vertex {len(words)}"]
    lines += [f"property uint packed_{name}" for name in ("position", "rotation", "scale", "color")]
    lines += [f"element sh {len(sh)}", *(f"property uchar f_rest_{k}" for k in range(9))] if sh else []
    tables = np.array(chunks, "<f4"), np.array(words, "<u4"), np.array(sh, "u1")
    return "\n".join([*lines, "end_header", ""]).encode() + b"".join(table.tobytes() for table in tables)


def test_a_compressed_ply(read):
    """The last gaussian, alone in the second chunk, is worked out by hand."""
    last = [0, 0, 0, 2047, 1023, 4094, -1, 0, 0, 0, 1023, 1, 0, 1, -1, 2.55, 3.55, 1.55]
    word = [5 << 21 | 6 << 11 | 7, 2 << 30 | 1023 << 20 | 0x200 << 10 | 300, 1 << 11 | 2047, 0x0A141E33]
    chunks, words, sh = [[9] * 18, last], [[0] * 4] * 256 + [word], [[0, 255, 128, 127, 1, 2, 3, 4, 5]] * 257
    means, scales, rotations, opacities, coefficients = read(compressed(chunks, words, sh) + b"\0")
    np.testing.assert_allclose(means[-2:], [[9, 9, 9], [5, 6, 14]], rtol=1e-6)
    np.testing.assert_allclose(scales[-1], [1 / math.e, math.e, math.e], rtol=1e-6)
    np.testing.assert_allclose(rotations[-1], [0.70711, 0.00069, 0.64383, -0.29238], atol=1e-5)
    np.testing.assert_allclose(opacities[-1], 0.2)
    np.testing.assert_allclose(coefficients[-1, 0] * harmonics.CONSTANT + 0.5, [0.1, 1.2, -0.7], atol=1e-6)
    assert (coefficients[-1, 1:, 0] * 64).tolist() == [-256, 256, 1] and coefficients[-1, 1, 1] * 64 == -1
    early = read(compressed([last[:12]], [word])).harmonics
    np.testing.assert_allclose((early * harmonics.CONSTANT + 0.5) * 255, [[[10, 20, 30]]], rtol=1e-5)
    with pytest.raises(ValueError, match="a `chunk` for each 256 of its 257"):
        read(compressed([last], words))
    with pytest.raises(ValueError, match="256 rows of `sh`"):
        read(compressed(chunks, words, sh[1:]))


def seen_by(camera, points):
    """Where they are on the image, from 0 to 1."""
    local = points @ camera.world_to_camera[:, :3].T + camera.world_to_camera[:, 3]
    assert np.mean(local[:, 2] > camera.near) > 0.995
    return local[:, :2] / local[:, 2:] * camera.focal / (camera.width, camera.height) + 0.5


@pytest.mark.parametrize(
    ("turn", "size"),
    [(np.eye(3), (60, 200)), (np.diag([1, -1, -1]), (200, 90)), ([[1, 0, 0], [0, 0, 1], [0, -1, 0]], (99, 99))],
    ids=["y down", "y up", "z up"],
)
def test_the_overview_has_the_whole_scene_upright_and_no_floaters(turn, size):
    scene, rng = knot(3000), np.random.default_rng(0)
    means = scene.means @ np.transpose(turn) * 30 + (5000, -700, 90)
    floaters = cloud(300)._replace(means=rng.normal(0, 1e4, (300, 3)), scales=np.full((300, 3), 80))
    scene = scene._replace(means=means, scales=scene.scales * 10)
    camera = overview(Gaussians(*map(np.concatenate, zip(scene, floaters, strict=True))), *size)
    places = seen_by(camera, means)
    assert places.min() > 0 and places.max() < 1 and np.ptp(places, axis=0).max() > 0.8
    assert camera.world_to_camera[1, :3] @ np.array(turn)[:, 1] > 0.9


@pytest.mark.parametrize("front", [-1, 1])
def test_the_overview_is_from_the_side_with_detail(front):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2000, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    colours = np.where(points[:, 2:] * front > 0, rng.uniform(0, 1, (2000, 3)), 0.5)
    camera = overview(balls(*[(point, 0.06, 1, colour) for point, colour in zip(points, colours, strict=True)]), 64, 64)
    assert camera.world_to_camera[2, 2] * front < -0.6 and camera.world_to_camera[1, 1] > 0.9


def test_the_overview_of_almost_nothing():
    for gaussians in (cloud(0), balls(((1, 2, 3), 0, 1, (1, 1, 1))), balls(((math.nan, 0, 0), 1, 1, (1, 1, 1)))):
        assert overview(gaussians, 8, 8).near > 0


def test_pictures(pillow, tmp_path):
    write_png(tmp_path / "a.png", gw.array([[[-1, 0.5, 2], [0, 0.2, 1]]]))
    assert np.asarray(pillow.open(tmp_path / "a.png")).tolist() == [[[0, 128, 255], [0, 51, 255]]]
    pillow.fromarray(np.full((8, 4), 0x8080, np.uint16)).save(tmp_path / "grey.png")
    np.testing.assert_allclose(read_picture(tmp_path / "grey.png", 4), np.full((4, 2, 3), 128 / 255))
    pillow.new("RGBA", (1, 1), (255, 0, 255, 51)).save(tmp_path / "clear.png")
    np.testing.assert_allclose(read_picture(tmp_path / "clear.png", 4), [[[0.2, 0, 0.2]]])


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_the_render_command(pillow, trimesh, tmp_path):
    out, scene = tmp_path / "out.png", tmp_path / "scene.ply"
    assert "200,000 gaussians" in command("render", "-o", out, "--width", 160, "--height", 90).output
    shown = read_picture(EXAMPLE / "knot.png", 160)
    assert abs(read_picture(out, 160) - shown).mean() < 0.03 < shown.std()

    scene.write_bytes(ply_of(columns_of(balls(((50, 60, 70), 0.3, 0.995, (1, 0, 0))))))
    assert command("render", scene, "-o", out, "--width", 41, "--height", 31).exit_code == 0
    assert pillow.open(out).getpixel((20, 15)) == (252, 0, 0)
    for words, message in [([tmp_path / "absent.ply"], "absent.ply"), ([out], "PLY"), (["-o", tmp_path], "--out")]:
        done = command("render", *words)
        assert done.exit_code == 1 and message in done.output


def test_the_fit_command(pillow, tmp_path):
    picture, out = EXAMPLE / "knot.png", tmp_path / "out.png"
    errors = []
    for steps in (1, 60):
        done = command("fit", picture, "-o", out, "--size", 48, "--count", 150, "--steps", steps)
        assert "100%" in done.output and "dB" in done.output
        errors.append(np.mean((read_picture(out, 48) - read_picture(picture, 48)) ** 2))
    assert errors[1] < errors[0] / 4


def test_the_train_command(trimesh, tmp_path):
    out, ratios = tmp_path / "knot.ply", []
    for steps in (1, 50):
        done = command("train", "-o", out, "--size", 32, "--count", 300, "--views", 24, "--steps", steps)
        assert "100%" in done.output
        ratios.append(float(re.search(r"([\d.]+) dB on 3 views", done.output)[1]))
    assert ratios[1] > ratios[0] + 5 and read_ply(out).harmonics.shape == (300, 9, 3)


def test_the_readme(pillow, torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (EXAMPLE / "README.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    assert pillow.open("knot.png").size == (320, 180) and names["leaves"].means.grad.any()


def test_its_wheel_holds_the_package_which_needs_only_the_public_interface(tmp_path):
    pytest.importorskip("hatchling", reason="building the package needs hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=EXAMPLE, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sources = {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}
    assert set(sources) == {f"splatting/{path.name}" for path in EXAMPLE.glob("splatting/*.py")}
    text = "".join(sources.values())
    assert set(re.findall(r"(?:from|import) (gridwork\S*)", text)) == {"gridwork", "gridwork.interop.torch"}
    assert set(re.findall(r"\bgw\.(\w+)", text)) <= set(gw.__all__)
