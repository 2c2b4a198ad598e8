"""Builds the manual as a site. From the root: sphinx-build -W -c docs . build/site"""

import re
import shutil

project = "npuopt"
extensions = ["myst_parser"]
html_theme = "furo"
html_title = project
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "bench/README.md", "bench/boards/README.md"]
myst_heading_anchors = 3


def add_navigation(app, name, source):
    """The README's "Manual" is the one list of pages. A page that it lacks fails the build."""
    if name != root_doc:
        return
    rows = re.findall(r"^\| (\w+) \| (\[.*)", source[0].partition("## Manual")[2], re.MULTILINE)
    for caption, links in rows:
        pages = "\n".join(re.findall(r"\(([\w/-]+)\.md\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def add_index(app, failure):
    if failure is None:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("build-finished", add_index)
    app.connect("source-read", add_navigation)
