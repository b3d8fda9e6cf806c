"""Ops and their implementations: who wins, the files that say so, and `gridwork ops`."""

import itertools
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gridwork as gw
from gridwork.cli import app
from gridwork.ops import builtin
from gridwork.ops.dispatch import config, messages, registry, tuning
from gridwork.tuner.ops import Session

pytestmark = [pytest.mark.no_ptxas, pytest.mark.filterwarnings("error")]
SMALL, LARGE = np.ones(4), np.ones(10_000)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty project, as a new process would find it."""

    def forget():
        config.current.cache_clear()
        tuning.read_once.cache_clear()
        for state in (config.plugins_loaded, config.failed_plugins, messages.warned):
            state.clear()
        for op in registry.ops.values():
            op.routes = {}

    builtin.load("sum"), builtin.load("matmul")
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(registry, "implementations", {})
    for name in ("GRIDWORK_DEVICE", "GRIDWORK_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    forget()
    yield forget
    for name in [name for name in registry.ops if name.startswith("acme.")]:
        del registry.ops[name]
    forget()


def in_package(package, declare, *args, **options):
    """Call `gw.op` or `gw.implement` from a module of that package."""
    return eval("declare(*args, **options)", {"__name__": package}, locals())


def owned(**options):
    return in_package("acme", gw.op, "acme.f", **options)(lambda x: "reference")


def offer(name, function=None, op="acme.f", **options):
    in_package(name.split(".")[0], gw.implement, op, name=name, **options)(function or (lambda x: name))


def reason(explanation, name):
    return next(item.reason for item in explanation.candidates if item.name == name)


def command(*args):
    return CliRunner().invoke(app, ["ops", *args])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_most_specific_target_wins_in_any_order(order):
    offers = [("a.any", None), ("b.gpu", "gpu"), ("c.hopper", "cuda:sm_90")]
    offer(offers[order[0]][0], target=offers[order[0]][1])
    f = owned()
    for place in order[1:]:
        f(SMALL)
        offer(offers[place][0], target=offers[place][1])
    for device, winner in [("cpu", "a.any"), ("check:sm_89", "b.gpu"), ("check:sm_90", "c.hopper")]:
        assert f(gw.DeviceContext(device).zeros(3)) == winner
        with gw.DeviceContext(device):
            assert f(SMALL) == f.explain(SMALL).chosen == winner


def test_a_tie_goes_to_the_owner_with_one_warning():
    f = owned()
    offer("acme.own"), offer("v.one", target="cpu"), offer("w.two", target="cpu", when=lambda x: len(x) < 10)
    assert f(LARGE) == "v.one"
    with pytest.warns(RuntimeWarning, match='(?s)v.one. and .w.two. tie.*"acme.f" = "v.one"') as caught:
        assert [f(SMALL), f(SMALL)] == ["acme.own"] * 2
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("policy", "unpicked", "picked"),
    [("open", "v.x", "v.x"), ("opt-in", "acme.own", "v.x"), ("sealed", *["acme.own"] * 2)],
)
def test_the_owners_policy(policy, unpicked, picked):
    f = owned(overrides=policy)
    offer("acme.own"), offer("v.x", target="cpu")
    assert f(SMALL) == unpicked
    with gw.ops.use({"acme.f": "v.x"}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert f(SMALL) == picked
    assert len(caught) == (policy == "sealed")


def test_use_nests_and_belongs_to_one_thread():
    f, seen = owned(), []
    offer("v.rough", approximate=True)
    with gw.ops.use({"acme.f": "v.rough"}):
        (other := threading.Thread(target=lambda: seen.append(f(SMALL)))).start()
        other.join()
        with gw.ops.use({f: "reference"}):
            seen.append(f(SMALL))
        seen.append(f(SMALL))
    assert [*seen, f(SMALL)] == ["reference", "reference", "v.rough", "reference"]
    with pytest.raises(ValueError, match=r"Did you mean 'v\.rough'"), gw.ops.use({"acme.f": "v.ruogh"}):
        pass


def test_a_built_in_op_is_overridden_for_the_calls_that_fit():
    offer("v.sum", lambda a: "mine", op="gridwork.sum")
    offer("v.matmul", lambda a, b: "mine", op="gridwork.matmul", target="cpu")
    x = gw.DeviceContext("cpu").tensor(SMALL)
    assert gw.ops.sum(SMALL) == x.sum() == x @ x == "mine"
    assert gw.ops.sum.explain(SMALL, keepdims=True).chosen == "reference"


def test_a_signature_that_does_not_fit_is_refused():
    offer("v.early", lambda x, y: 0)
    with pytest.warns(RuntimeWarning, match="'v.early'.*left out"):
        f = owned()
    with pytest.raises(TypeError, match=r"'v.late'.*acme.f\(x\)"):
        offer("v.late", lambda: 0)
    assert f(SMALL) == "reference"


def test_the_trace(monkeypatch, capsys):
    f = owned()
    offer("v.x")
    monkeypatch.setenv("GRIDWORK_LOG", "ops")
    f(SMALL)
    assert "acme.f(f64[4]) on cpu: v.x" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("key", ["acme.f", '"acme.f"'])
def test_a_pin_as_people_save_it(tmp_path, monkeypatch, encoding, key):
    mark = "\ufeff" * (encoding == "utf-16-be")
    (tmp_path / "gridwork.toml").write_bytes(f'{mark}# café\r\n[ops]\r\n{key} = "v.small"\r\n'.encode(encoding))
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    f = owned()
    offer("v.small", when=lambda x: len(x) < 10, approximate=True), offer("w.any")
    assert (f(SMALL), f(LARGE)) == ("v.small", "w.any")
    assert reason(f.explain(LARGE), "v.small").endswith("toml, but its `when` does not hold for these arguments")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "gridwork.toml").write_bytes('tuning = "café.toml"'.encode(encoding))
    with pytest.raises(gw.Error, match=r"gridwork\.toml: Save it as UTF-8"):
        owned()(SMALL)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\nextension = ["a"]', "There is no setting 'extension'. Did you mean 'extensions'"),
        ("[ops]\nacme.f = v.x", "This is not valid TOML: Invalid value .at line 2"),
        ('[ops]\n\nacme.f = "v.y"', "Did you mean 'v.x'"),
        ('extensions = ["./mine.py"]', "GRIDWORK_CONFIG"),
        ("version = 2", "reads version 1"),
        ('[ops]\n"Acme.F" = "reference"', "There is no op 'Acme.F' here. Did you mean 'acme.f'"),
        ('[ops]\n"acme_f " = "v.x"', "Did you mean 'acme.f'"),
        ('[ops]\nacme.f = "V.X"', "Did you mean 'v.x'"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "gridwork.toml").write_text(text)
    f = owned()
    offer("v.x")
    with pytest.raises(gw.Error, match=f"gridwork.toml: .*{message}"):
        f(SMALL)


def test_pins_of_ops_that_are_not_imported(tmp_path):
    (tmp_path / "gridwork.toml").write_text('[ops]\nother.f = "v.x"\nacme.g = "reference"\ngridwork.summ = "mine"')
    with warnings.catch_warnings(action="error"):
        assert owned()(SMALL) == "reference"
    with pytest.warns(RuntimeWarning, match="Did you mean 'gridwork.sum'"):
        gw.ops.sum.explain(SMALL)


def test_an_implementation_of_a_misspelt_op():
    offer("v.x", op="acme.F")
    with pytest.warns(RuntimeWarning, match="'v.x'.*Did you mean 'acme.f'"):
        owned()(SMALL)
    for target in ("cuda:sm_9", "opencl:0"):
        with pytest.raises(ValueError, match="no target"):
            offer("v.y", target=target)


@pytest.mark.parametrize("field", ["acme.f", "cpu:", "v.x", "tile", "-tuning"])
def test_a_misspelt_tuning_result(tmp_path, field):
    f, device = owned(), gw.DeviceContext("cpu").device
    offer("v.x", lambda x, tile: tile, configs=[{"tile": 1}, {"tile": 2}])
    text = f'version = 1\n[[result]]\nop = "acme.f"\ndevice = "{device.name}"\ntarget = "cpu:{device.arch}"\n'
    text += 'winners = [{from_size = 0, use = "v.x", config = {tile = 2}}]'
    (tmp_path / "gridwork-tuning.toml".replace(field, "_tuning")).write_text(text.replace(field, field.upper()))
    with pytest.warns(RuntimeWarning, match="is being ignored|no tuning file"):
        f(SMALL)


def test_a_broken_plug_in_is_one_warning(tmp_path, monkeypatch):
    offers = "import gridwork as gw\ngw.implement('acme.f', name='{0}.x')(lambda x: '{0}')\n"
    (tmp_path / "sound_plug_in.py").write_text(offers.format("sound"))
    (tmp_path / "broken_plug_in.py").write_text(offers.format("broken") + "import a_missing_library")
    (tmp_path / "named.toml").write_text('extensions = ["broken_plug_in", "sound_plug_in.py"]')
    monkeypatch.setenv("GRIDWORK_CONFIG", "named.toml")
    f = owned()
    with pytest.warns(RuntimeWarning, match="broken_plug_in.*a_missing_library") as caught:
        assert [f(SMALL), f(SMALL)] == ["sound"] * 2
    assert len(caught) == 1


@pytest.fixture
def doubling():
    return in_package("acme", gw.op, "acme.f", samples=lambda: [(SMALL,), (LARGE,)], rtol=1e-5)(lambda x: 2 * x)


def test_verify_names_the_worst_input(doubling):
    offer("v.right", lambda x: x + x), offer("v.rough", lambda x: 2.01 * x, approximate=True)
    assert command("verify").exit_code == 0
    assert all(word in command("list").output for word in ("acme.f(x)", "v.right", "approximate"))
    assert "acme.f(f64[4]) on cpu runs v.right" in command("explain", "acme.f", "-d", "cpu").output
    offer("w.wrong", lambda x: 2 * x + (np.arange(len(x)) == 5000))
    result = command("verify", "acme.f")
    assert result.exit_code == 1 and "acme.f(f64[10000]): the result has 3.0 at [5000], not 2.0" in result.output
    assert "Did you mean 'acme.f'" in command("verify", "acme.ff").output


def pretend_times(monkeypatch, cost):
    def time(session, index):
        for trial in session.contenders():
            trial.seconds[index] = 1e-3 * cost(trial, *session.samples[index].args)

    monkeypatch.setattr(Session, "time", time)


def test_tuning_stores_winners_by_size_and_keeps_other_devices(doubling, project, tmp_path, monkeypatch):
    calls = []
    offer("v.tiled", lambda x, tile: calls.append(tile) or 2 * x, configs=[{"tile": 1}, {"tile": 2}], target="cpu")
    offer("w.wrong", lambda x: x)

    pretend_times(monkeypatch, lambda trial, x: [5 if x is SMALL else 20, 9, 7][trial.config.get("tile", 0)])
    other = '[[result]]\nop = "acme.f"\ndevice = "Other"\ntarget = "cuda:sm_89"\n'
    (path := tmp_path / "gridwork-tuning.toml").write_text(
        f'version = 1\n{other}winners = [{{from_size = 0, use = "x"}}]'
    )
    assert command("tune", "acme.f", "-d", "cpu").exit_code == 0
    assert other in path.read_text() and "version = 1\n" in path.read_text()
    assert tuning.Winner(201, "v.tiled", {"tile": 2}) in [x for found in tuning.read(path).values() for x in found]
    assert {item.name for item in tmp_path.iterdir()} == {"pyproject.toml", path.name}
    project(), calls.clear()
    doubling(np.ones(200)), doubling(np.ones(201))
    assert calls == [2]


def test_tuning_tells_shapes_of_one_size_apart(project, tmp_path, monkeypatch):
    calls, samples = [], [(np.ones((64, 512)),), (np.ones((8, 4096)),)]
    f = in_package("acme", gw.op, "acme.f", samples=lambda: samples)(lambda x: 2 * x)
    offer("v.tiled", lambda x, tile: calls.append(tile) or 2 * x, configs=[{"tile": 8}, {"tile": 64}])
    pretend_times(monkeypatch, lambda trial, x: 1 if trial.config.get("tile") == len(x) else 2)
    assert "Near [8, 4096]: v.tiled (tile=8)" in command("tune", "acme.f", "-d", "cpu").output
    assert "version = 2\n" in (tmp_path / "gridwork-tuning.toml").read_text()
    project(), calls.clear()
    for shape in [(64, 512), (8, 4096), (100, 400), (6, 3000), (8, 4096)]:
        f(np.ones(shape))
    assert calls == [64, 8, 64, 8, 8]
    assert "the fastest near [64, 512]" in str(f.explain(np.ones((64, 512))))
    assert "the fastest from size 0" in str(f.explain(np.ones(5)))


def test_tuning_undoes_each_write_to_a_sample():
    def double(x):
        assert (x == 1).all()
        x *= 2

    sample = np.ones((4, 6))[:, ::2]
    in_package("acme", gw.op, "acme.f", samples=lambda: [(sample,)])(double)
    offer("v.same", lambda x: double(x)), offer("w.idle", lambda x: None)
    result = command("tune", "acme.f", "-d", "cpu")
    assert result.exit_code == 0 and "the argument `x` has 1.0 at [0, 0], not 2.0" in result.output
    assert (sample == 1).all()


def test_a_tuning_file_of_version_1_is_obeyed_and_kept(project, tmp_path, monkeypatch):
    """Release 0.1.0 wrote it. Never write it again."""
    calls, path = [], tmp_path / "gridwork-tuning.toml"
    path.write_bytes(Path(__file__).with_name("tuning_version_1.toml").read_bytes())
    monkeypatch.setattr(tuning, "key_for", lambda op, device: tuning.Key(op.name, "Some CPU", "cpu:znver3"))
    f = in_package("acme", gw.op, "acme.f")(lambda x: calls.append("reference"))
    offer("v.tiled", lambda x, tile: calls.append(tile), configs=[{"tile": (4, 4)}, {"tile": (8, 2)}, {"tile": 1}])
    for shape in [200, 201, (8, 4096), (64, 512), 100_000]:
        f(np.ones(shape))
    assert calls == ["reference", (8, 2), (8, 2), (8, 2), 1]
    before, new = tuning.read(path), {tuning.Key("acme.g", "GPU", "cuda"): [tuning.Winner(0, "x", {}, ((2, 3),))]}
    tuning.update(path, new)
    assert len(before) == 2 and tuning.read(path) == before | new


def test_tuning_keeps_comments_and_other_files(doubling, tmp_path):
    for name, text in {"gridwork.toml": "version = 1\n", "notes.py": "# To do.\n"}.items():
        (tmp_path / name).write_text(text)
        assert "not a tuning file" in command("tune", "acme.f", "-d", "cpu", "-o", name).output
        assert (tmp_path / name).read_text() == text
    path, results = tmp_path / "tuned.toml", {tuning.Key("acme.f", "GPU #1", "cuda"): [tuning.Winner(0, "x", {})]}
    tuning.update(path, results)
    path.write_text(path.read_text().replace('"cuda"', '"cuda"  # It\'s the spare one.'))
    tuning.update(path, results)
    assert [line for line in path.read_text().splitlines() if line.startswith("#")][1:] == ["# It's the spare one."]
    assert tuning.read(path) == results


def test_a_damaged_tuning_file_is_ignored_and_kept(doubling, tmp_path):
    (path := tmp_path / "gridwork-tuning.toml").write_text("version = 1\n<<<<<<< HEAD")
    with pytest.warns(RuntimeWarning, match="gridwork-tuning.toml: .*line 2"):
        assert (doubling(SMALL) == 2).all()
    assert command("tune", "acme.f").exit_code == 2 and path.read_text().endswith("HEAD")
