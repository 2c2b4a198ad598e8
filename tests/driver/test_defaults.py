"""Mean, std, resizing and names from what comes with a model."""

import json
import zipfile
from pathlib import Path

import flatbuffers
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image

import npuopt
from npuopt.driver.job import started
from npuopt.driver.options import Options
from npuopt.frontend.usage import complete_metadata, read_usage

YOLO = {"stride": "32", "names": "{0: 'cat'}", "task": "detect", "imgsz": "[16, 32]"}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Image.new("RGB", (40, 40), (255, 51, 0)).save("photos/0.png")


def save(metadata=None, name="pixel_values", sizes="n,3,h,w", first="Identity(X)", file="m.onnx"):
    body = f"x = {first.replace('X', name)} logits = Relu(x)"
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]>'
        f" m (float[{sizes}] {name}) => (float[{sizes}] logits) <float k = {{255}}> {{ {body} }}"
    )
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, file)


def beside(**config):
    Path("preprocessor_config.json").write_text(json.dumps(config))


def read(file="m.onnx", **options):
    """The first sample as the model gets it, the options that the run has, and its notes."""
    with started(file, Options(**{"data": "photos"} | options)) as job:
        (sample,) = job.baseline.samples[0].values()
        return sample, job.options, " ".join(job.notes)


def test_a_yolo_needs_no_flag_but_its_pictures():
    save(YOLO)

    sample, _, notes = read()

    assert sample.shape == (1, 3, 16, 32)
    assert np.allclose(sample[0, :, 8, 16], [1, 0.2, 0]) and np.allclose(sample[..., 0], 114 / 255)
    assert "Taken from Ultralytics' metadata: --std 255 --resize letterbox." in notes
    assert "--input-shape pixel_values:1,3,16,32" in notes


@pytest.mark.parametrize(
    ("more", "resize"),
    [
        ({"task": "pose"}, "letterbox"),
        ({"task": "classify", "imgsz": "[16, 16]"}, "crop"),
        ({"head": "RTDETRDecoder"}, "stretch"),
    ],
)
def test_each_of_ultralytics_tasks_has_its_resizing(more, resize):
    save(YOLO | more)
    assert read()[1].resize == resize


def test_flags_go_before_the_model():
    save(YOLO)

    sample, options, notes = read(mean=[1], resize="stretch", input_shapes=[1, 3, 8, 8])

    assert sample.shape == (1, 3, 8, 8) and sample.max() == 254 and options.resize == "stretch"
    assert "take the place of --std 255" in notes and "Taken" not in notes


@pytest.mark.parametrize(("white", "std"), [(1, ()), (255, (255,))])
def test_arrays_are_divided_only_if_they_hold_pixels(white, std):
    save(YOLO)
    np.save("x.npy", np.full((1, 3, 8, 8), white, np.float32))

    sample, options, _ = read(data="x.npy")

    assert sample.shape == (1, 3, 8, 8) and sample.max() == 1 and options.std == std


def test_a_graph_that_divides_by_itself_is_not_divided_twice():
    save(YOLO, first="Div(X, k)")
    sample, _, notes = read()
    assert sample.max() == 255 and "scales its input itself" in notes


def test_a_plain_rewrite_takes_only_the_size():
    save(YOLO)
    assert "--std" not in " ".join(npuopt.optimize("m.onnx", "rk3588").report.notes)


@pytest.mark.parametrize(
    ("config", "side", "taken"),
    [
        (
            {"size": 16, "do_normalize": True, **HALVES},
            16,
            "--mean 127.5 --std 127.5 --resize stretch",
        ),
        (
            {"size": 28, "crop_pct": 0.875, "resample": 3},
            28,
            "--std 255 --resize crop --crop-from 32 --interpolation pillow-bicubic",
        ),
        (
            {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16},
            16,
            "--resize crop --crop-from 20",
        ),
        ({"size": 16, "do_flip_channels": True}, 16, "--std 255 --channel-order bgr"),
        (
            {"size": {"height": 8, "width": 8}, "rescale_factor": 1 / 127.5, "rescale_offset": 1},
            8,
            "--mean 127.5 --std 127.5",
        ),
    ],
)
def test_a_hubs_preprocessor(config, side, taken):
    save()
    beside(**config)
    sample, _, notes = read()
    assert sample.shape == (1, 3, side, side) and taken in notes and "Warning" not in notes


def test_a_hubs_files_lie_above_its_onnx_folder_and_name_the_classes():
    Path("onnx").mkdir()
    save(file="onnx/m.onnx")
    beside(size=8, **HALVES)
    Path("config.json").write_text('{"id2label": {"1": "dog", "0": "cat"}}')

    model = npuopt.optimize("onnx/m.onnx", "rk3588").model

    assert {x.key: x.value for x in model.metadata_props} == {"names": "['cat', 'dog']"}
    assert read("onnx/m.onnx")[0].min() == -1


def test_another_models_preprocessor_is_not_taken():
    save(name="images", sizes="1,3,8,8")
    beside(size=8, **HALVES)
    assert read()[0].max() == 255


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"image_mean": 0, "image_std": 0}', '{"size": {"longest_edge": 8}}']
)
def test_a_preprocessor_that_cannot_be_followed_is_a_warning(text):
    save(sizes="1,3,8,8")
    Path("preprocessor_config.json").write_text(text)
    assert "Warning: npuopt does not follow all of preprocessor_config.json" in read()[2]


def test_a_preprocessor_that_appears_is_seen_by_the_cache(cli, monkeypatch):
    monkeypatch.setenv("NPUOPT_CACHE", "cache")
    monkeypatch.setenv("NPUOPT_CACHE_GB", "1")
    save(sizes="1,3,8,8")
    call = "m.onnx -t rk3588 --quantize int8 --data photos"
    cli(call)
    assert "from the cache" in cli(call)[1]
    beside(size=8, **HALVES)
    assert "Taken from" in cli(call)[1]


def flatbuffer(fields, identifier):
    """From a dict by each field's place. A list holds tables, and an int is a byte."""
    builder = flatbuffers.Builder()

    def built(value):
        if isinstance(value, bytes):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            items = list(map(built, value))
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        offsets = {place: built(x) for place, x in value.items() if not isinstance(x, int)}
        builder.StartObject(8)
        for place, each in value.items():
            if place in offsets:
                builder.PrependUOffsetTRelativeSlot(place, offsets[place], 0)
            else:
                builder.PrependUint8Slot(place, each, 0)
        return builder.EndObject()

    builder.Finish(built(fields), identifier)
    return bytes(builder.Output())


def test_tflites_metadata():
    unit = {0: 1, 1: {0: np.float32([127.5]), 1: np.float32([128])}}
    subgraph = {2: [{4: [unit]}], 3: [{6: [{0: b"labels.txt", 2: 2}]}]}
    buffers = [{0: flatbuffer({3: [subgraph]}, b"M001")}]
    file = Path("m.tflite")
    file.write_bytes(whole := flatbuffer({4: buffers, 6: [{0: b"TFLITE_METADATA"}]}, b"TFL3"))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\r\ndog\r\n")
    save()
    model = ir.load("m.onnx")

    complete_metadata(model, file)
    usage = read_usage(model, file)

    assert (usage.mean, usage.std) == ((127.5,), (128,))
    assert model.metadata_props["names"] == "['cat', 'dog']"
    file.write_bytes(whole[:40])
    assert "damaged" in read_usage(model, file).doubt
