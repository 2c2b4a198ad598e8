#!/usr/bin/env bash
# Installs the last commit from a wheel and from a git URL, and runs the main job with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=${UV:-$root/.venv/bin/uv}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone -q "$root" source
"$uv" build -q --wheel --out-dir wheel source
"$uv" venv -q --python "$(command -v python3)" env
for package in wheel/*.whl "git+file://$work/source"; do
    "$uv" pip install -q --python env --reinstall-package npuopt "$package"
    env/bin/python source/examples/face_embedder.py face.onnx
    env/bin/npuopt face.onnx -t rk1808 --report report.html | tail -n 2
done
