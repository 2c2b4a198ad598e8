#!/usr/bin/env bash
# Runs the quick tests with other versions than those of .venv.
#   check_versions.sh lowest   Python 3.10, and the lowest versions that pyproject.toml allows
#   check_versions.sh newest   the newest Python that can be had, and that has wheels of everything
set -euo pipefail
cd "$(dirname "$0")/.."
uv=${UV:-$PWD/.venv/bin/uv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# From this machine or uv's downloads, or else from conda-forge.
make_environment() {
    PYENV_VERSION=$1 "$uv" venv -q --clear --no-project --python "$1" "$work/env" 2>/dev/null || {
        micromamba create -q -y -p "$work/$1" -c conda-forge "python=$1" >/dev/null 2>&1 &&
            "$uv" venv -q --clear --no-project --python "$work/$1/bin/python" "$work/env"
    }
}
install() {
    "$uv" pip install -q --python "$work/env" --only-binary :all: -r pyproject.toml --extra testing "$@"
}

if [ "$1" = lowest ]; then
    make_environment 3.10
    install --resolution lowest-direct --extra torch pytest==8.0.0 ruamel.yaml==0.18.6
else
    for minor in 15 14 13 12 none; do
        [ $minor != none ] || { echo "No Python from 3.12 on could be set up." >&2; exit 1; }
        make_environment "3.$minor" && install pytest ruamel.yaml 2>/dev/null && break
    done
fi
shift
mkdir "$work/path"
ln -s "$PWD" "$work/path/npuopt"
packages=("$work"/env/lib/python3.*/site-packages)
echo "$work/path" >"${packages[0]}/npuopt.pth"
"$work/env/bin/python" --version
HYPOTHESIS_PROFILE=quick "$work/env/bin/python" -m pytest -q \
    -p no:cacheprovider -m "not vendor and not browser" tests "$@"
