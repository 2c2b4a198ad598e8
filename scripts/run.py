"""Sets up .venv on first use, then runs the example or the tests. It needs only Python 3.10.

python3 scripts/run.py example
python3 scripts/run.py tests [PYTEST OPTIONS]
python3 scripts/run.py setup
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python(*arguments: object) -> None:
    """Run the environment's Python, and stop if it fails."""
    if code := subprocess.call([str(PYTHON), *map(str, arguments)], cwd=ROOT):
        sys.exit(code)


def set_up() -> None:
    """Install the project, unless that was done for this very pyproject.toml."""
    stamp, project = VENV / "installed.toml", (ROOT / "pyproject.toml").read_bytes()
    if stamp.is_file() and stamp.read_bytes() == project:
        return
    print(f"Installing npuopt and its dependencies in {VENV}", flush=True)
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-e", ".[dev]")
    stamp.write_bytes(project)


def main() -> None:
    command, *options = sys.argv[1:] or [""]
    if command not in ("example", "tests", "setup"):
        sys.exit(__doc__)
    if sys.version_info < (3, 10):  # noqa: UP036 - an old Python should be told so.
        sys.exit("npuopt needs Python 3.10 or later. Run this script with a newer one.")
    set_up()
    if command == "example":
        model = Path("build", "face_embedder.onnx")
        python("examples/face_embedder.py", model)
        print(f"$ npuopt {model} -t rk1808", flush=True)
        python("-m", "npuopt", model, "-t", "rk1808", *options)
    elif command == "tests":
        python("-m", "pytest", "-q", "-n", "auto", "--maxprocesses", 4, *options)


if __name__ == "__main__":
    main()
