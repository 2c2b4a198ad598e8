"""run.py, in bundles whose one part is an ONNX model, so that no toolchain is needed."""

import ast
import json
import re
import runpy
import shutil
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from c_runner import lines_of, refusal, saved, succeed
from PIL import Image
from text_models import model

from npuopt.codegen.bundle.expected import expectations
from npuopt.codegen.bundle.folder import require_room, write_manifest, write_runners
from npuopt.codegen.bundle.measured import read_measured
from npuopt.codegen.bundle.script import runner_text
from npuopt.errors import InputError
from npuopt.frontend.images import Preparation
from npuopt.targets import BACKENDS, get_backend, get_target
from npuopt.tasks.shipping import field

# Red is class 0, which has no answer, and green class 1.
MASKS = {"task": "masks", "outputs": ["y"], "rows": 8, "columns": 8, "unit": [1, 1]}
MASKS |= {"scores": field("y", 3, 1, 64), "threshold": None, "names": ["红", "绿", "蓝"]}


def bundle_of(folder, proto, decoders=(), state=(), **how):
    def tensor(value):
        shape = [x.dim_value for x in value.type.tensor_type.shape.dim]
        facts = {"dtype": "float32", "mean": None, "std": None}
        return {
            "name": value.name,
            "shape": shape,
            "channel_axis": 1 if shape[3:] else None,
            **facts,
        }

    (folder / "one").mkdir(parents=True)
    onnx.save(proto, folder / "one/m.onnx")
    inputs, outputs = (list(map(tensor, x)) for x in (proto.graph.input, proto.graph.output))
    noise = [np.random.default_rng(0).random(x["shape"], np.float32) for x in inputs]
    np.savez(folder / "one/sample.npz", *noise, noise[0], noise[0])
    part = {"on_npu": False, "file": "one/m.onnx", "inputs": inputs, "outputs": outputs}
    part |= {
        "samples": ["one/sample.npz"] * bool(decoders),
        "reference": "itself",
        "tolerance": 1e-3,
    }
    size = {
        "name": "one",
        "inputs": inputs,
        "outputs": [x["name"] for x in outputs],
        "parts": [part],
    }
    size |= {"decoders": list(decoders), "decoded_parts": 1, "why_no_answers": "It has no task."}
    settings = Preparation(**how).settings
    size["test"] = expectations(folder, size, settings)
    entries = write_runners(folder, get_backend("rknn2"), get_target("rk3588"))
    write_manifest(folder, entries | settings | {"cores": None, "state": state, "sizes": [size]})
    return folder


@pytest.fixture
def bundle(tmp_path):
    proto = model("float[1,3,8,8] x", "y = Identity(x)")
    return bundle_of(tmp_path / "b", proto, [MASKS], resize="pad", pad_value=0)


@pytest.fixture
def frame(tmp_path):
    """Red, with green at the lower right."""
    pixels = np.full((20, 40, 3), (200, 0, 0), np.uint8)
    pixels[10:, 25:] = 0, 200, 0
    Image.fromarray(pixels).save(tmp_path / "frame.png")
    return tmp_path / "frame.png"


def library(folder):
    return runpy.run_path(str(folder / "run.py"))


def test_answers_are_printed_and_drawn_in_the_pictures_own_pixels(bundle, frame, tmp_path):
    (answers,) = lines_of(sys.executable, bundle / "run.py", frame, "--draw", tmp_path / "out.png")

    assert answers == [{"box": [25, 10, 40, 20], "class": 1, "name": "绿", "share": 6 / 64}]
    before, after = (np.asarray(Image.open(x)) for x in (frame, tmp_path / "out.png"))
    assert (before == after)[:8, :22].all() and (before != after).any(axis=2)[12:, 27:].all()


def test_a_frame_of_any_format_gives_the_pictures_answers(bundle, frame):
    run, pixels = library(bundle), np.asarray(Image.open(frame))
    light = np.where(pixels[..., 1], 129, 67).astype(np.uint8)
    chroma = np.where(pixels[::2, 1::2, 1:2], (70, 54), (98, 216)).astype(np.uint8).reshape(10, 40)
    frames = [(pixels, "RGB"), (pixels[..., ::-1], "bgr"), (np.vstack([light, chroma]), "nv12")]

    with run["Model"](bundle) as ours:
        boxes = [[x["box"] for x in ours.answers(run["Frame"](*each))] for each in frames]
        assert ours.run(frame)["y"].shape == (1, 3, 8, 8)

    assert boxes == [[[25, 10, 40, 20]]] * 3
    with pytest.raises(ValueError, match="no frame of nv12"):
        run["Frame"](pixels, "nv12")


def test_a_pool_gives_each_context_a_core_and_keeps_the_order(bundle, frame):
    def work(ours, number):
        time.sleep(0.002 * (9 - number))
        return number, ours._core

    with library(bundle)["Pool"](bundle) as pool:
        assert list(pool.map(work, range(9))) == [(x, x % 3) for x in range(9)]
        assert [len(x) for x in pool.answers([frame] * 5)] == [1] * 5


def test_state_starts_from_zeros_is_carried_and_can_be_reset_or_given(tmp_path):
    proto = model("float[1,2] h, float[1,2] x", "y = Add(h, x)")
    folder = bundle_of(tmp_path / "b", proto, state=[{"input": "h", "output": "y"}])
    run, x = library(folder), np.float32([[1, 2]])

    with run["Model"](folder) as ours:
        sums = [ours.run(x)["y"][0, 1] for _ in range(3)]
        ours.reset()
        sums += [ours.run(given)["y"][0, 1] for given in ({"x": x}, {"x": x, "h": 10 * x}, x)]

    assert sums == [2, 4, 6, 2, 22, 24]
    printed = lines_of(sys.executable, folder / "run.py", *saved(tmp_path, [x, x]))
    assert [each["values"] for (each,) in printed] == [[1, 2], [2, 4]]
    with pytest.raises(run["BundleError"], match="carries state"):
        run["Pool"](folder)


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ('"rgb"', '"bgr"', "the preparation"),
        ('"opencv"', '"pillow"', "the preparation"),
        ("", "", None),
        ('"row": 1,', '"row": 0,', "the decoder"),
    ],
)
def test_the_self_test_covers_the_preparation_and_the_decoder(bundle, capsys, before, after, cause):
    manifest, run = bundle / "manifest.json", library(bundle)
    manifest.write_text(manifest.read_text().replace(before, after))

    with run["Model"](bundle) as ours:
        assert run["self_test"](ours) == (cause is None)

    assert (f"DIFFERS     {cause}" in capsys.readouterr().out) == bool(cause)


def test_a_benchmark_is_saved_and_shown(bundle, cli, tmp_path):
    succeed(sys.executable, bundle / "run.py", "--benchmark", "--frames", 2, cwd=tmp_path)
    file = tmp_path / "benchmark.json"
    found = read_measured(file)
    assert (found.frame, found.frames, found.contexts) == ("1920x1080 nv12", 2, 3)

    table = """ID OpType DataType Target InputShape OutputShape Cycles Time(us) FullName
        1 InputOperator INT8 CPU \\ (1,3,8,8) 0/0/0 250 InputOperator:x
        2 Conv INT8 NPU (1,3,8,8) (1,3,8,8) 1/2/2 750 Conv:/stem/Conv\nTotal Time(us): 1000"""
    times = json.loads(file.read_text()) | {"estimate_ms": 2, "governor": "ondemand"}
    times["steps"]["infer"]["median_ms"] = 3
    file.write_text(json.dumps(times | {"layer_table": table}))
    code, said = cli("benchmark benchmark.json")

    assert code == 0 and "1.5 times the estimate" in said and "set it to performance" in said
    assert "/stem/Conv Conv NPU 0.75 75% x InputOperator CPU 0.25 25%" in " ".join(said.split())
    times["steps"]["infer"]["median_ms"] = 2.5
    (tmp_path / "plain.json").write_text(json.dumps(times))
    assert "Keep plain.json: its inference takes 2.5 ms" in cli(f"benchmark {file} plain.json")[1]
    file.write_text(json.dumps(times | {"version": 2}))
    assert "Use a newer npuopt" in cli("benchmark benchmark.json")[1]
    assert "is no benchmark" in cli("benchmark b/manifest.json")[1]


def test_a_benchmark_names_the_faster_of_two_builds(bundle, tmp_path):
    both = shutil.copytree(bundle, tmp_path / "both")
    shutil.copytree(bundle, both / "plain")

    said = succeed(sys.executable, both / "run.py", "--benchmark", "--frames", 2, cwd=tmp_path)

    assert re.search(b"Keep (this bundle|the one in plain/): its inference takes", said)


def test_mistakes_get_one_line(bundle, frame, tmp_path):
    (array,) = saved(tmp_path, [np.zeros((1, 3, 8, 8))])
    for words, cause in [
        ([frame, "--nv12", "400x400"], "Check --nv12"),
        ([frame, frame, "--draw", tmp_path / "out.png"], "for one run"),
        ([array, "--draw", tmp_path / "out.png"], "only arrays"),
    ]:
        assert cause in refusal(sys.executable, bundle / "run.py", *words)


def test_a_manifest_of_version_1_still_runs(bundle, frame):
    manifest = json.loads((bundle / "manifest.json").read_text())
    old = {key: manifest[key] for key in ("chip", "toolchain", "cores", "channel_order", "sha256")}
    size = {key: manifest["sizes"][0][key] for key in ("name", "inputs", "outputs", "parts")}
    old |= {"version": 1, "resize": "stretch", "sizes": [size]}
    (bundle / "manifest.json").write_text(json.dumps(old))
    run = library(bundle)

    with run["Model"](bundle) as ours:
        assert run["self_test"](ours)
        got = ours.run(frame)["y"][0].transpose(1, 2, 0)

    assert np.abs(got - Image.open(frame).resize((8, 8), Image.Resampling.BILINEAR)).max() <= 1
    require_room(bundle, get_backend("rknn2"), [])


def test_a_users_project_is_not_taken_for_a_bundle(tmp_path):
    (tmp_path / "run.py").touch()
    for text in ("mine", "[]", '{"version": 1, "name": "my app"}'):
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(InputError, match="is no bundle"):
            require_room(tmp_path, get_backend("rknn2"), [])


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda x: x.name)
@pytest.mark.parametrize("transcribes", [False, True])
def test_the_runner_is_one_file_for_python_3_6(backend, transcribes):
    tree = ast.parse(runner_text(backend, transcribes=transcribes), feature_version=(3, 6))

    imports = [x for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert not any(getattr(x, "level", 0) or "npuopt" in ast.unparse(x) for x in imports)
    names = [x.name for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef)]
    names += [ast.unparse(x.targets[0]) for x in tree.body if isinstance(x, ast.Assign)]
    assert len(names) == len(set(names))


def test_python_3_6_loads_the_runner(python_of, tmp_path):
    (tmp_path / "numpy.py").touch()  # Nothing of it is used until a model runs.
    for backend in BACKENDS:
        (tmp_path / "run.py").write_text(runner_text(backend), encoding="utf-8")
        assert b"--benchmark" in subprocess.check_output(
            [python_of("3.6"), tmp_path / "run.py", "-h"]
        )
