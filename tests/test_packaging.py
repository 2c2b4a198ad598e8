import re
from pathlib import Path

import npuopt

ROOT = Path(__file__).parents[1]


def test_every_package_folder_goes_into_the_wheel():
    listed = set(re.findall(r'(?m)^ +"npuopt\.([\w.]+)",', (ROOT / "pyproject.toml").read_text()))
    tops = [path.parent for path in ROOT.glob("*/__init__.py") if path.parent.name != "bench"]
    folders = {file.parent.relative_to(ROOT) for top in tops for file in top.rglob("*.py")}
    folders = {x for x in folders if Path("targets") not in x.parents}  # Vendors go in as data.

    assert {".".join(folder.parts) for folder in folders} == listed


def test_every_public_name_can_be_imported():
    assert all(getattr(npuopt, name).__name__ == name for name in npuopt.__all__)
