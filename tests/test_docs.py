"""The manual's examples run as they are written."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from c_runner import require_program
from compiler_graphs import small_net
from misfit_models import boxes_and_scores, nms_detector
from PIL import Image
from square_scenes import square_finder, write_scenes

from npuopt.cli.parser import COMMANDS, make_parser

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, section=""):
    """Each fenced block as (language, text), from one section if that is named."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    if section:
        text = text.split(f"## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()]


def export_yolo(words):
    """With NPUOPT_TEST_YOLO_PYTHON, a Python that has ultralytics. Or else a small stand-in."""
    if not (python := os.environ.get("NPUOPT_TEST_YOLO_PYTHON")):
        model, names = square_finder(), "{0: 'red', 1: 'blue'}"
        onnx.helper.set_model_props(model, {"stride": "8", "task": "detect", "names": names})
        onnx.save(model, "yolov8n.onnx")
        write_scenes(Path("photos"))
        return 0
    untrained = "import ultralytics; ultralytics.YOLO('yolov8n.yaml').save('yolov8n.pt')"
    subprocess.run([python, "-c", untrained], check=True)
    return subprocess.call([Path(python).with_name("yolo"), *words])


@pytest.fixture
def follow(cli, tmp_path):
    """Does what a page says, in a folder with the files that it speaks of. Gives the exit codes."""
    embedder = runpy.run_path(str(ROOT / "examples/face_embedder.py"))["face_embedder"]()
    models = {"model": embedder, "face_embedder": embedder, "detector": nms_detector()}
    for name, model in (models | {"yolo": boxes_and_scores()}).items():
        onnx.save(model, tmp_path / f"{name}.onnx")
    (tmp_path / "photos").mkdir()
    for seed in range(4):
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{seed}.png")

    def run(words):
        if words[0] == "python":
            return subprocess.call([sys.executable, *words[1:]])
        if words[0] == "make":
            require_program(words[-1].removeprefix("CC="))
            return subprocess.call([*words, "CFLAGS="])
        if words[0] == "yolo":
            return export_yolo(words[1:])
        return cli(shlex.join(words))[0]

    def follow(page, section="", **names):
        codes = []
        for language, text in blocks(page, section):
            if language == "sh":
                codes += map(run, commands(text))
            elif file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text, encoding="utf-8")
            elif language == "toml":
                Path("npuopt.toml").write_text(text, encoding="utf-8")
            elif language == "python":
                exec(text, names)
        return codes, names

    return follow


def test_the_command_line_page(follow):
    assert follow("command-line.md")[0] == [0, 0, 1, 0, 0, 0]


def test_the_recipes_page(follow, monkeypatch):
    monkeypatch.setenv("NPUOPT_CACHE", "cache")
    assert follow("recipes.md")[0] == [0] * 6
    assert Path("yolo.rk3588.html").is_file()


def test_the_int8_page(follow):
    assert follow("int8.md")[0] == [0]


def test_the_library_page(follow):
    assert follow("library.md")[1]["result"].report.exit_code == 0


def test_a_rule_and_a_target_of_your_own(follow):
    assert follow("extending.md")[0] == [0, 0, 0, 0]


def test_running_a_split_model(follow):
    image = np.ones((1, 3, 12, 12), np.float32)

    codes, names = follow(
        "when-it-does-not-fit.md", "Run a head or a tail on the host", image=image
    )

    assert codes == [0]
    assert names["tensors"]["kept"].shape[1] == 3


def test_a_face_embedder_to_rk1808(follow, monkeypatch):
    monkeypatch.delenv("NPUOPT_RKNN1_PYTHON", raising=False)

    assert follow("walks.md", "A face embedder to RK1808")[0] == [1, 4]
    assert Path("face_embedder.rk1808.build/build.py").is_file()


@pytest.mark.vendor
def test_the_readme_draws_boxes(installed, follow):
    installed("rk3588")
    export_yolo(["export", "model=yolov8n.pt", "format=onnx"])

    assert follow("../README.md", "Use it")[0] == [0, 0, 0]
    assert np.any(np.asarray(Image.open("boxes.png")) != np.asarray(Image.open("photos/0.png")))


@pytest.mark.vendor
def test_a_yolo_to_a_board(installed, follow):
    installed("rk3588")

    assert follow("walks.md", "A YOLO to a board")[0] == [0] * 5
    assert Path("boxes.png").is_file() and Path("detector/c/run").is_file()


@pytest.mark.vendor
@pytest.mark.parametrize(
    ("page", "section", "codes"),
    [
        ("compiling.md", "", [0, 0, 0]),
        ("on-the-board.md", "", [0, 0]),
        ("when-it-does-not-fit.md", "Find the nodes that the vendor fails on", [1]),
    ],
)
def test_the_pages_that_compile(installed, follow, page, section, codes):
    installed("rk3588"), installed("bm1684")
    if page == "on-the-board.md":  # It asks for two sizes.
        model = small_net()[0]
        for port in (*model.graph.input, *model.graph.output):
            for dim, name in zip(port.type.tensor_type.shape.dim[2:], "HW"):
                dim.dim_param = port.name + name
        onnx.save(model, "open.onnx")

    assert follow(page, section)[0] == codes


PROJECT = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self, width=8):
        nn = torch.nn
        super().__init__(nn.Conv2d(3, width, 3, 2), nn.BatchNorm2d(width), nn.SiLU())
"""


SAVE = """
import net, torch
model = net.Net().eval()
torch.jit.trace(model, torch.zeros(1, 3, 8, 8)).save("../traced.pt")
torch.save(model.state_dict(), "../weights.pth")
torch.save({"model": model.half(), "epoch": 3}, "../best.pt")
"""


@pytest.fixture
def pytorch_files(follow):
    pytest.importorskip("torch")
    Path("my_project").mkdir()
    Path("my_project/net.py").write_text(PROJECT)
    subprocess.run([sys.executable, "-c", SAVE], cwd="my_project", check=True)


@pytest.mark.torch
def test_pytorch_files(follow, pytorch_files):
    assert follow("inputs.md")[0] == [0, 0, 0]


@pytest.mark.vendor
@pytest.mark.torch
def test_a_checkpoint_to_bmodel(installed, follow, pytorch_files):
    installed("bm1684")

    assert follow("walks.md", "A PyTorch checkpoint to a `.bmodel`")[0] == [0, 0]
    assert Path("best.bm1684.bmodel").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for words in (w for kind, text in blocks(page) if kind == "sh" for w in commands(text)):
        if words[:1] == ["npuopt"]:
            name = words[1] if words[1] in COMMANDS else None
            make_parser(name).parse_args(words[2 if name else 1 :])
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.M
        )
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert anchor in ["", *anchors], f"{file}#{anchor}"


def test_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/generate_docs.py"
