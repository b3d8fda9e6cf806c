"""Kernels that are built ahead of time, and launched with no source."""

import dataclasses
import importlib.util
import json
import pickle
import platform
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import assembling
import numpy as np
import pytest
from building import build, build_text
from helpers import has_cuda

import gridwork as gw
from gridwork.jit import compiler
from gridwork.packages import storing

pytestmark = pytest.mark.no_ptxas
FOLDER = Path(__file__).parent
PARTICLES = np.array([(1, charge) for charge in range(-500, 500)], np.dtype([("mass", "f4"), ("charge", "i2")], True))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    built = tmp_path_factory.mktemp("package") / "wares.gwk"
    level = "cpu:x86-64-v2" if platform.machine() in ("x86_64", "AMD64") else "cpu"
    build(FOLDER / "wares.py", "-o", built, "--target", level, "--target", "cuda:sm_75", "--block", "256", "--header")
    return built


@pytest.fixture(params=[device.id for device in gw.devices() if device.kind in ("cpu", "cuda")])
def ctx(request):
    with gw.DeviceContext(request.param) as context:
        yield context
        context.synchronize()


@pytest.fixture(params=["built now", "format 1"])
def wares(request, monkeypatch):
    if request.param == "format 1" and (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the stored package is for Linux on x86-64")
    package = gw.load(request.getfixturevalue("path") if request.param == "built now" else FOLDER / "format_1.gwk")
    monkeypatch.setattr(compiler, "lower_kernel", None)  # So nothing can compile.
    return package


def test_any_size_strides_and_block(ctx, wares):
    for n, block, step in [(1000, 256, 1), (5, 256, -1), (300, 33, 1), (2000, 1024, 2), (0, 256, 1)]:
        x, y = np.arange(2 * n, dtype=np.float32)[::step][:n], np.ones(n, np.float32)
        wares.saxpy[gw.ceildiv(n, block), block](2, x, y=y)
        np.testing.assert_array_equal(y, 2 * x + 1)
    for block, extra in [((16, 16), None), ((5, 3), 100), ((1, 40), None)]:
        x = np.arange(6 * block[0] * block[1], dtype=np.float32).reshape(2 * block[1], -1)
        wares.mirror[(3, 2), block](x, out := np.zeros_like(x, order="F"), extra)
        np.testing.assert_array_equal(
            out - (extra or 0), x.reshape(2, block[1], 3, -1)[:, ::-1, :, ::-1].reshape(x.shape)
        )


def test_structs_pointers_and_a_grid_barrier(ctx, wares):
    charges, total = dataclasses.make_dataclass("Mine", ["high", "low"])(3.5, -3), ctx.zeros(2)
    wares.weigh[gw.AUTO, gw.AUTO](PARTICLES, charges, total)
    wares.weigh[3, 40](PARTICLES[::2], (-3, 3.5), total.ptr + 1, scale=10, twice=True)
    assert total.numpy().tolist() == [14, 60]


def test_faults_name_the_parameter_and_the_line(ctx, wares):
    x = np.zeros(9, np.float32)
    with pytest.raises(
        IndexError, match=r"`x` of shape \(9,\), on line \d+ of `saxpy`, in block .* thread \(8, 0, 0\)"
    ):
        wares.saxpy[1, 256](1, x, x.copy(), 1)
    with pytest.raises(AssertionError, match="An assertion failed, on line"):
        wares.saxpy[1, 256](1, x[:0], x[:0], -5000)
    with pytest.raises(AssertionError, match="said thread -1"):
        wares.saxpy[1, 1](1, x, x, 77)


def test_repeated_launches_become_native(ctx, path):
    saxpy, x, y = gw.load(path).saxpy, ctx.full(8, 1.0), ctx.zeros(8)
    for block in [256] * 20 + [8] * 20:
        ctx.enqueue_function(saxpy, 1.0, x, y, grid_dim=1, block_dim=block)
    saxpy[1, 256, ctx](1.0, x[::2], y[::2])
    assert saxpy._launchers._chain and y.numpy().tolist() == [41, 40] * 4


def test_bad_arguments_are_named(path):
    wares, x = gw.load(path), np.zeros(8, np.float32)
    for launch, message in [
        (lambda: wares.saxpy[1, 8](1, x, x[1:]), "`y` is 7, but N is 8"),
        (lambda: wares.saxpy[1, 8](1, x.astype(float), x), r"`x` must be Tensor\[f32, N\]"),
        (lambda: wares.saxpy[1, 8](1, x), "missing a required argument: 'y'"),
        (lambda: wares.saxpy[1, 8](1, x, x, 2**63), "not built for these arguments.*large int"),
        (lambda: wares.saxpy[1, 8, gw.DeviceContext("check")](1, x, x), "no code for check"),
        (lambda: wares.weigh[1, 8](PARTICLES, 3, x), "`charges` must be .* low, high"),
        (lambda: wares.weigh[1, 8](PARTICLES, (1 << 20, 0), x), "`charges.low` .* does not fit"),
        (lambda: wares.weigh[1, 8](PARTICLES, (0, 0), x, twice=False), "`twice` is False, .* built for True"),
    ]:
        with pytest.raises(gw.LaunchError, match=message):
            launch()
    with pytest.raises(AttributeError, match=r"no kernel `_unlisted`. It has saxpy, mirror, weigh"):
        wares._unlisted


def test_it_pickles_with_its_code(path):
    x = np.ones(4, np.float32)
    pickle.loads(pickle.dumps(gw.load(path).saxpy))[1, 4](2, x, x)
    assert x.tolist() == [3] * 4


def test_no_file_holds_source_or_local_names(path):
    for suffix in (".gwk", ".h", ".o"):
        data = path.with_suffix(suffix).read_bytes()
        assert b"saxpy" in data
        assert not [word for word in (b"secret", b"wares.py", b"global_idx", b".loc\t", b"packages") if word in data]


PRIVATE = """
import enum, typing

class HiddenMode(enum.IntEnum):
    A = 1

class HiddenPair(typing.NamedTuple):
    a: gw.f32
    b: gw.f32

class HiddenBox:
    pass

def hidden_helper(hidden_view, n):  # hidden comment
    hidden_box = HiddenBox()
    if n > 2:
        hidden_local = hidden_box.hidden_field = 1
    assert n != hidden_local
    hidden_view[n] = hidden_box.hidden_field + HiddenMode(n) + HiddenPair(1, 2)[n]
    hidden_view[0] = gw.shared(gw.f32, n).view(HiddenPair)[0].a
    hidden_view[1:n] = hidden_view[: n - 1]
    if gw.target.kind == "cuda":
        gw.cuda.asm("membar.gl; // hidden remark")

@gw.kernel
def f(x: gw.Tensor[gw.f32, gw.DYNAMIC], n: int):
    'hidden docstring'
    hidden_helper(x[1:], n)
"""


def test_no_message_or_comment_names_anything_private(tmp_path):
    targets = [word for name in ("cpu", "cuda:sm_80", "opencl") for word in ("--target", name)]
    build_text(tmp_path, PRIVATE, *targets, "--block", "32", "--header")
    for suffix in (".gwk", ".h", ".o"):
        data = (tmp_path / "kernels").with_suffix(suffix).read_bytes().lower()
        assert re.findall(rb"hidden\w*|kernels\.py|// line", data) == []


def test_only_its_own_files_are_replaced(tmp_path):
    def attempt(status):
        text = "@gw.kernel\ndef f(n: int): pass"
        return build_text(tmp_path, text, "--target", "cpu", "--block", "32", "--header", status=status)

    users = {".gwk": b"notes", ".h": b"/* mine */", ".o": b"\0kernels_f_cpu_0__run\0gw_message_\0"}
    for suffix, data in users.items():
        (mine := (tmp_path / "kernels").with_suffix(suffix)).write_bytes(data)
        assert "did not write it" in attempt(status=2)
        assert mine.read_bytes() == data and {path.name for path in tmp_path.glob("*.*")} == {"kernels.py", mine.name}
        mine.unlink()
    assert attempt(status=0) == attempt(status=0)


def test_its_ptx_assembles(path):
    if assembling.find_ptxas() is None:
        pytest.skip("needs ptxas")
    for variant in gw.load(path).mirror.specializations:
        assert variant.target.startswith("cpu") or "registers" in assembling.assemble(variant.code, "sm_89")


def test_the_quick_variant_is_the_code_that_a_launch_would_compile(path):
    source = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("w", FOLDER / "wares.py"))
    spec.loader.exec_module(source)
    x, packaged = np.zeros(8, np.float32), gw.load(path).saxpy.specializations[0]
    assert source.saxpy.compile(1, x, x, target=packaged.target)._binary == packaged._binary


def test_packaged_tiles_move_16_bytes_at_a_time_if_a_launch_allows(tmp_path):
    text = """
T = gw.Tensor[gw.f16, gw.DYNAMIC, gw.DYNAMIC]
@gw.kernel
def product(a: T, b: T, out: T):
    total = gw.block.zeros((64, 64))
    for k in range(0, a.shape[1], 32):
        total += gw.block.load(a[:, k:], (64, 32)) @ gw.block.load(b[:, k:], (64, 32)).T
    gw.block.store(out, total)
"""
    build_text(tmp_path, text, "--block", "128", "--target", "cuda:sm_80", "--target", "cpu")
    product = gw.load(tmp_path / "kernels.gwk").product
    assert any(b"cp.async.cg" in item._binary.image for item in product.specializations if "cuda" in item.target)
    x = np.random.default_rng(0).integers(-2, 3, (60, 112)).astype(np.float16)
    for device in (device for device in gw.devices() if device.kind in ("cpu", "cuda")):
        on_device = (ctx := gw.DeviceContext(device)).tensor(x)
        for view in (np.s_[:, :], np.s_[:, :99], np.s_[:, 3:]):
            product[1, 128, ctx](on_device[view], on_device[view], out := ctx.zeros((60, 60), gw.f16))
            np.testing.assert_array_equal(out.numpy(), x[view] @ x[view].T)


def test_a_matmul_is_built_for_the_blocks_asked_for(tmp_path):
    text = "T = gw.Tensor[gw.f32, 16, 16]\n@gw.kernel\ndef product(a: T, out: T):\n    gw.block.matmul(a, a, out)"
    build_text(tmp_path, text, "--block", "64", "--target", "cuda:sm_80", "--target", "cpu")
    product, a = gw.load(tmp_path / "kernels.gwk").product, np.arange(256, dtype=np.float32).reshape(16, 16)
    for device in gw.devices():
        if device.kind in ("cpu", "cuda"):
            product[1, 64, gw.DeviceContext(device)](a.T, out := np.zeros_like(a))
            np.testing.assert_array_equal(out, a.T @ a.T)
    if has_cuda():
        with pytest.raises(gw.LaunchError, match=r"it has \(64, 1, 1\).*--block"):
            product[1, 32, gw.DeviceContext("cuda")](a, out)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("x, n: int", "`x` needs a full annotation"),
        ("x: gw.Tensor[gw.f32]", "`x` needs a rank"),
        ("pair: tuple[int, gw.Tensor]", "`pair[1]` needs a full annotation"),
        ("n: gw.Static[int]", "`n` is compiled in, so it needs a default"),
        ("f=abs", "`f` has a default that is not"),
        ("*rest: int", "`rest` takes any number"),
    ],
)
def test_a_missing_annotation_is_named(tmp_path, parameters, message):
    assert message in build_text(tmp_path, f"@gw.kernel\ndef k({parameters}):\n    pass", status=2)
    assert not (tmp_path / "kernels.gwk").exists()


def test_other_things_that_cannot_be_built(tmp_path):
    kernel = "@gw.kernel\ndef k(n: int):\n    "
    assert "no public kernel" in build_text(tmp_path, "", status=2)
    assert "code for each value" in build_text(tmp_path, kernel + "gw.static(n)", status=2)
    assert "leaves out" in build_text(tmp_path, kernel + "pass", "--target", "check", status=2)
    assert "has `print`" in build_text(tmp_path, kernel + "print(n)", "--header", "--target", "cuda:sm_75", status=2)
    assert "must be a .gwk" in build(tmp_path / "kernels.py", "-o", tmp_path / "kernels.py", status=2)


def test_with_no_code_for_this_machine(tmp_path):
    build_text(tmp_path, "@gw.kernel\ndef k():\n    pass", "--target", "cuda:sm_121")
    with pytest.raises(gw.LaunchError, match=r"no code for any device here.*built for cuda:sm_121"):
        gw.load(tmp_path / "kernels.gwk")


def test_a_processor_that_lacks_a_feature_is_refused(path, tmp_path):
    contents = storing.decode(path.read_bytes(), "")
    machines = contents.machines[0]._replace(features=("time-travel",)), contents.machines[1]._replace(arch="sm_121")
    (tmp_path / "new.gwk").write_bytes(storing.encode(contents._replace(machines=machines)))
    with pytest.raises(gw.LaunchError, match="no code for any device"):
        gw.load(tmp_path / "new.gwk")


def test_a_damaged_file_is_refused(path, tmp_path):
    data, chance, damaged = path.read_bytes(), random.Random(0), tmp_path / "damaged.gwk"
    cases = [(data[:size], "cut short") for size in (1, 20, 59, 1000, len(data) - 1)]
    cases += [(b"", "empty"), (pickle.dumps(print), "not a package"), (data + b"\n", "damaged")]
    cases += [(data[:8] + b"\2" + data[9:], "format 2.*Upgrade"), (data.replace(b"\r\n", b"\n"), "not a package")]
    for at in [*range(60), *chance.sample(range(len(data)), 60)]:
        cases.append((data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :], r"damaged\.gwk"))
    cases += [(storing.assemble(text, b""), "makes no sense") for text in (b"[" * 10**5, b"\xff", b"{}", b"1" * 10**4)]
    for content, message in cases:
        damaged.write_bytes(content)
        with pytest.raises(gw.LaunchError, match=message):
            gw.load(damaged)
    for wrong in (tmp_path, tmp_path / "missing.gwk", 3):
        with pytest.raises(gw.LaunchError):
            gw.load(wrong)


def test_a_manifest_with_a_right_checksum_is_still_checked(path, tmp_path):
    text, code = storing.split(path.read_bytes(), "")
    chance, refused, whole = random.Random(0), 0, json.loads(text)
    for _ in range(200):
        kernel = chance.choice(whole["kernels"])
        small = {**whole, "kernels": [{**kernel, "variants": [chance.choice(kernel["variants"])]}]}
        owner = manifest = json.loads(json.dumps(small))
        while True:
            key = chance.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
            if not isinstance(owner[key], dict | list) or not owner[key] or chance.random() < 0.03:
                break
            owner = owner[key] if key != "machines" or chance.random() < 0.2 else owner["kernels"]
        owner[key] = chance.choice([None, -1, 7, 2**70, 0.5, "", "add", "os.system", [], {}, [[]], True])
        (tmp_path / "odd.gwk").write_bytes(storing.assemble(json.dumps(manifest).encode(), code))
        try:
            gw.load(tmp_path / "odd.gwk")
        except gw.LaunchError:
            refused += 1
    assert refused > 130


def cuda_headers():
    spec = importlib.util.find_spec("nvidia")
    folders = [*(spec.submodule_search_locations if spec else []), "/usr/local"]
    return next((found.parent for at in folders for found in Path(at).glob("*/include/cuda.h")), None)


def loaded_driver():
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/libcuda.so" in line)


@pytest.mark.parametrize(("compiler", "device"), [("cc", "cpu"), ("c++", "cpu"), ("cc", "cuda"), ("c++", "cuda")])
def test_a_c_program_launches_them(path, tmp_path, compiler, device):
    if not shutil.which(compiler) or sys.platform == "win32" or (device == "cuda" and not cuda_headers()):
        pytest.skip(f"needs {compiler}, POSIX threads and, for a GPU, cuda.h")
    command = [compiler, "-Wall", "-Wextra", "-Werror", "-O2", f"-I{path.parent}", "-pthread", FOLDER / "program.c"]
    command += ["-DON_GPU", f"-I{cuda_headers()}"] if device == "cuda" else ["-fsanitize=undefined"]
    if device == "cuda" and not has_cuda():  # There is no driver to link with.
        subprocess.run([*command, "-c", "-o", tmp_path / "program.o"], check=True)
        return
    command += [path.with_suffix(".o"), "-lm", *([loaded_driver()] if device == "cuda" else [])]
    subprocess.run([*command, "-o", tmp_path / "program"], check=True)
    done = subprocess.run([tmp_path / "program"], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    index, assertion, extent = done.stdout.splitlines()
    assert index.startswith("IndexError: An index is out of bounds for `x` of shape (9,), on line")
    assert index.endswith("of `saxpy`, in block (0, 0, 0), thread (8, 0, 0).")
    assert assertion.startswith('AssertionError: Not */ "77"??/, said thread -1, on line')
    assert extent == "Dimension 0 of `y` is 9, not 200000."
