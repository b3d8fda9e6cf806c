# What the scripts in this folder share. They need Linux on x86-64, and `micromamba` or Debian 12.
# Each installs into a temporary folder. With CI_KEEP=some/folder it installs there instead, and only the first time.
set -euo pipefail
project="$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
prefix="$(realpath -m "${CI_KEEP:-$scratch}/$(basename "$0")")"

unset PYTHONDONTWRITEBYTECODE "${!GRIDWORK_@}"
export PYTHONPATH="$project/src" GRIDWORK_CACHE_DIR="$scratch/cache" GRIDWORK_TEST_PTXAS=0
export GRIDWORK_TEST_DEVICES=cpu
export PIP_DISABLE_PIP_VERSION_CHECK=1 OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

need() {
    command -v "$1" >/dev/null || { echo "$0 needs $1." >&2; exit 1; }
}

# Runs the script's own `install`, unless it has been run for this folder.
install_once() {
    if [[ ! -e "$prefix/installed" ]]; then
        rm -rf "$prefix" && mkdir -p "$prefix"
        install
        touch "$prefix/installed"
    fi
    echo "== $(basename "$0"): installed (at $SECONDS s)"
}

from_conda_forge() {
    need micromamba
    micromamba create --quiet --yes --no-pyc --override-channels -c conda-forge -p "$prefix/conda" "$@"
}

# For Debian's packages that work only from their own paths. This alone changes the machine.
install_on_machine() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=()
    [[ "$(id -u)" == 0 ]] || sudo=(sudo)
    "${sudo[@]}" apt-get -qq update
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

# Unpacks Debian 12's packages into $prefix/debian, with those of their dependencies that this machine lacks.
from_debian() {
    need apt-get
    local apt=(apt-get -qq -o "Dir::State::Lists=$scratch/apt" -o "Dir::Cache=$scratch/apt" -o Debug::NoLocking=1)
    apt+=(-o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$scratch/apt/partial" "$scratch/debs"
    "${apt[@]}" update
    # An upgrade has its old version in square brackets.
    local lacking=($("${apt[@]}" install --simulate --no-install-recommends "$@" | awk '/^Inst/ && $3 !~ /^\[/ {print $2}'))
    (cd "$scratch/debs" && "${apt[@]}" download $(printf '%s\n' "$@" "${lacking[@]}" | sort -u))
    for package in "$scratch"/debs/*.deb; do dpkg-deb --extract "$package" "$prefix/debian"; done
}

# Prints the dependencies in pyproject.toml, and what the tests need besides.
requirements() {
    python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$project/pyproject.toml"
    printf '%s\n' "pytest>=8" mpmath
}

# Installs the requirements on the standard input into a folder. Further arguments say which Python they are for.
wheels_into() {
    python3 -m pip install --quiet --quiet --no-compile --only-binary=:all: --root-user-action=ignore \
        --no-warn-conflicts --requirement /dev/stdin --target "$@"
}

# Makes `python` one that has gridwork's dependencies and these, and none of the caller's packages.
new_python() {
    python3 -m venv --without-pip "$prefix/venv"
    wheels_into "$(echo "$prefix"/venv/lib/python*/site-packages)" "$@"
}
python() { "$prefix/venv/bin/python" "$@"; }

# A script may define its own `python` for the rest.
quickstart() {
    (cd "$scratch" && python "$project/examples/quickstart.py" </dev/null | tail -n 3)
}

doctor() {
    python -m gridwork doctor "$@" </dev/null | cat
}

run_tests() {
    (cd "$project" && python -m pytest -q -p no:cacheprovider --tb=short "$@" </dev/null | cat)
    echo "== $(basename "$0"): passed (at $SECONDS s)"
}
