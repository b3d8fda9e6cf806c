#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and runs the quickstart with each.
# Usage: tools/try_install.sh [PYTHON...], such as: tools/try_install.sh python3.11 python3.13
set -euo pipefail
project="$(cd "$(dirname "$0")/.." && pwd)"
url="git+file://$project@$(git -C "$project" rev-parse HEAD)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

unset PYTHONPATH "${!GRIDWORK_@}"
export PIP_DISABLE_PIP_VERSION_CHECK=1
git -C "$project" show HEAD:examples/quickstart.py >"$scratch/quickstart.py"

for python in "${@:-python3}"; do
    for origin in wheel git; do
        folder="$(mktemp -d "$scratch/run.XXXXXX")"
        "$python" -m venv "$folder/venv"
        (
            cd "$folder"
            export PATH="$folder/venv/bin:$PATH" GRIDWORK_CACHE_DIR="$folder/cache"
            printf '\n== %s, from %s\n' "$(python --version)" "$origin"
            if [[ "$origin" == wheel ]]; then
                pip wheel --quiet --no-deps "$url"
                pip install --quiet gridwork-*.whl
            else
                pip install --quiet "$url"
            fi
            test -f venv/lib/*/site-packages/gridwork/py.typed
            python ../quickstart.py | tail -n 3
            gridwork devices
            gridwork cache info
        )
    done
done
printf '\n== Passed\n'
