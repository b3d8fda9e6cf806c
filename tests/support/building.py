"""Runs `gridwork build` in this process."""

import sys
from pathlib import Path

from typer.testing import CliRunner

from gridwork.cli import app


def build(*words, status=0):
    paths, arguments = list(sys.path), sys.argv
    result = CliRunner().invoke(app, ["build", *map(str, words)], catch_exceptions=False)
    sys.path[:], sys.argv = paths, arguments
    for name in [name for name in sys.modules if name.rstrip("_") == Path(words[0]).stem]:
        del sys.modules[name]  # As it would be in the next command's process.
    assert result.exit_code == status, result.output
    return result.output


def build_text(folder, text, *words, status=0):
    (folder / "kernels.py").write_text(f"import gridwork as gw\n{text}\n", encoding="utf-8")
    return build(folder / "kernels.py", "-o", folder / "kernels.gwk", *words, status=status)
