"""No modules import each other in a circle, even from inside functions. `lint-imports` checks the layers."""

import ast
import graphlib
from pathlib import Path

import pytest

import gridwork

MAY_HAVE_CYCLES = ["gridwork.frontend.evaluate"]  # An evaluator is recursive by nature.


def imports_in(statements):
    """Each (module, name) that is imported at run time."""
    for node in statements:
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "gridwork's imports are absolute"
            yield from ((node.module, alias.name) for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            yield from imports_in(node.orelse)
        else:
            for part in ("body", "orelse", "handlers", "finalbody", "cases"):
                yield from imports_in(getattr(node, part, ()))


def check_for_cycles(package):
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = graphlib.TopologicalSorter()
    for importer, path in files.items():
        for module, name in imports_in(ast.parse(path.read_bytes()).body):
            imported = f"{module}.{name}" if f"{module}.{name}" in files else module
            is_allowed = any(importer.startswith(folder) and imported.startswith(folder) for folder in MAY_HAVE_CYCLES)
            if not is_allowed:
                graph.add(importer, imported)
    graph.prepare()


def test_gridwork_has_no_cycle():
    check_for_cycles(Path(gridwork.__file__).parent)


def test_a_cycle_through_a_function_is_found_and_one_for_types_is_not(tmp_path):
    (package := tmp_path / "p").mkdir()
    (package / "a.py").write_text("from p.b import thing")
    (package / "b.py").write_text("if TYPE_CHECKING:\n    from p import a")
    check_for_cycles(package)
    (package / "b.py").write_text("def f():\n    from p import a")
    with pytest.raises(graphlib.CycleError):
        check_for_cycles(package)
