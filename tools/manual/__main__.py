"""Writes the generated parts of the manual: the reference, and the page of figures with its charts.

python tools/manual
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "benchmarks"))

import api_reference  # noqa: E402
import performance  # noqa: E402

made = api_reference.files() | performance.files()
for old in [*ROOT.glob("docs/reference/*.md"), *ROOT.glob("docs/charts/*.svg")]:
    old.unlink()
for name, text in made.items():
    (path := ROOT / "docs" / name).parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")
print(f"Wrote {len(made)} files in docs/.")
