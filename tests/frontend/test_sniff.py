"""Telling files apart, and the PyTorch refusals. None of this needs torch."""

import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from npuopt.errors import InputError
from npuopt.frontend import pickles
from npuopt.frontend.pytorch import TorchOptions, convert, refusals
from npuopt.frontend.sniff import Kind, identify

ONNX = onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 13], producer_name: "RKNN TFL3">'
    "g (float[2] x) => (float[2] y) { y = Relu(x) }"
).SerializeToString()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


def pickled(*names, strings=()):
    """A pickle, as torch.save writes them, that imports these names."""
    imports = b"".join(b"c%s\n%s\n" % tuple(name.encode().rsplit(b".", 1)) for name in names)
    texts = b"".join(b"X" + len(s).to_bytes(4, "little") + s.encode() for s in strings)
    return b"\x80\x02(" + imports + texts + b"t."


def legacy(main):
    headers = (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    return b"".join(pickle.dumps(header, 2) for header in headers) + main + pickle.dumps([], 2)


def model_of(name):
    return pickled(name, "torch.FloatStorage", strings=("_parameters", "_modules"))


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model.onnx"))
    return buffer.getvalue()


WEIGHTS = pickled("collections.OrderedDict", "torch._utils._rebuild_tensor_v2", "torch.HalfStorage")
HEADER = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
SAFETENSORS = len(HEADER).to_bytes(8, "little") + HEADER + bytes(8)
YOLOV5 = zipped({"best/data.pkl": model_of("models.yolo.Model"), "best/version": "3"})
SCRIPT = {"m/data.pkl": pickled("__torch__.Net"), "m/constants.pkl": pickled(), "m/code/a.py": ""}
PROGRAM = {"m/archive_format": "pt2", "m/models/model.json": '{"guards_code": []}'}
MODELS = [
    (ONNX, Kind.ONNX),
    (ONNX[2:], Kind.ONNX),  # No IR version.
    (zipped(SCRIPT), Kind.TORCHSCRIPT),
    (zipped(PROGRAM), Kind.EXPORTED_PROGRAM),
    (zipped({"serialized_exported_program.json": "{}"}), Kind.EXPORTED_PROGRAM),
    (YOLOV5, Kind.CHECKPOINT),
    (legacy(model_of("nets.Face")), Kind.CHECKPOINT),
    (model_of("nets.Face"), Kind.CHECKPOINT),
    (zipped({"w/data.pkl": WEIGHTS}), Kind.STATE_DICT),
    (zipped({"w/data.pkl": pickled("argparse.Namespace")}), Kind.STATE_DICT),
    (legacy(WEIGHTS), Kind.STATE_DICT),
    (SAFETENSORS, Kind.SAFETENSORS),
]
OTHERS = [
    (b"", "empty"),
    (YOLOV5[:-30], "truncated or damaged zip"),
    (legacy(WEIGHTS)[:-20], "truncated or damaged Python pickle"),
    (SAFETENSORS[:-1], "truncated or damaged safetensors"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    (b"\n\n\n<!DOCTYPE html>\n<html>", "HTML page"),
    ("<html><body>404".encode("utf-16"), "HTML page"),
    (b"\0\0PK\x03\x04" + bytes(40), "MediaPipe task.*tflite"),
    (b"\x89HDF\r\n\x1a\n" + bytes(40), "Keras"),
    (zipped({"config.json": "{}", "model.weights.h5": ""}), "Keras"),
    (b"\n\x05LeNet\xa2\x06\x07\n\x05conv1", "Caffe"),
    (b'name: "LeNet"\nlayer {\n name: "data"\n}', "Caffe"),
    (b"\n\x10\n\x01x\x12\x0bPlaceholder", "TensorFlow graph"),
    (b"\x08\x01\x12\x80\x04" + bytes(512), "SavedModel"),
    (b"\n\x0d\x08\x00\x10" + b"\xff" * 9 + b"\x01", "Paddle"),
    (onnx.numpy_helper.from_array(np.ones((1, 3))).SerializeToString(), "single ONNX tensor"),
    (b"RKNN" + bytes(60), "RKNN model, already compiled"),
    (b"\xee\xaa\x55\xff" + bytes(60), "bmodel, already compiled"),
    (gzip.compress(ONNX, mtime=0), "gzip.*Unpack"),
    (tarred(), "tar archive"),
    (zipped({"v1/net.onnx": ONNX}), "Unpack it, and give 'v1/net.onnx'"),
    (zipped({"x.npy": ""}), "--data"),
    (b"\xff\xd8\xff\xe0", "an image"),
    (pickle.dumps(Path("a")), "no PyTorch model"),
    (bytes(9000), "all zeros"),
    (b"Entry not found", "text, not a model: it starts 'Entry not found'"),
    (bytes(range(7, 250)), "starts with the bytes 07 08"),
]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(data, name="模型 1.onnx"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize(("data", "kind"), MODELS, ids=lambda v: getattr(v, "name", ""))
def test_models_are_told_by_content(file, data, kind):
    assert identify(file(data)).kind is kind


@pytest.mark.parametrize(("data", "message"), OTHERS, ids=[message for _, message in OTHERS])
def test_other_files_are_named(file, data, message):
    with pytest.raises(InputError, match=f"模型 1.onnx is .*{message}"):
        identify(file(data))


def test_a_truncated_onnx_file_is_left_to_the_reader(file):
    assert {identify(file(ONNX[:size])).kind for size in range(2, len(ONNX))} == {Kind.ONNX}


def test_paths_that_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link.onnx").symlink_to("gone")
    cases = {"pipe": "a pipe", "link.onnx": "a link to gone", "no": "not exist", "": "a folder"}
    for name, message in (cases | {"x" * 999: "Cannot read"}).items():
        with pytest.raises(InputError, match=message):
            identify(tmp_path / name)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("trace",)


@pytest.mark.parametrize("protocol", range(2, 6))
def test_names_are_read_without_running_them(file, tmp_path, protocol):
    data = pickle.dumps([os.getcwd, MakesFolder(), {1}], protocol)
    info = identify(file(zipped({"a/data.pkl": data})))
    assert info.classes == (f"{os.name}.getcwd", f"{os.name}.mkdir")
    assert not (tmp_path / "trace").exists()


def test_what_cannot_be_read_counts_as_code():
    hidden = b"\x80\x04\x8c\x02os\x8c\x05mkdir\x8c\x05torch\x8c\x04Size00\x93."
    assert pickles.scan(io.BytesIO(hidden)).code == (pickles.UNKNOWN,)
    endless = b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little")
    assert pickles.scan(io.BytesIO(endless)).code == (pickles.TOO_LONG,)


@seed(0)
@settings(
    max_examples=600,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from([data for data, _ in MODELS + OTHERS]),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), st.binary(max_size=3)), max_size=4),
    st.none() | st.integers(0, 600),
)
def test_a_mutated_file_gives_a_kind_or_one_message(file, data, edits, length):
    for position, dropped, inserted in edits:
        at = position % (len(data) + 1)
        data = data[:at] + inserted + data[at + (dropped or len(inserted)) :]
    path = file(data[:length])
    try:
        info = identify(path)
    except InputError as error:
        assert str(error).startswith(f"{path} is ")
        assert str(error).isprintable()
    else:
        assert (info.container == "zip") == data.startswith(b"PK")
        with suppress(InputError):
            refusals.require_convertible(
                refusals.ExportJob(path, info, TorchOptions(), path.parent)
            )


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        convert(path, identify(path), TorchOptions(command="npuopt m -t x", **options), path.parent)
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "says", "flags"),
    [
        (YOLOV5, "written by YOLOv5", "--trust-pickle --source DIR"),
        (
            zipped({"a/data.pkl": model_of("ultralytics.nn.tasks.DetectionModel")}),
            "pip install ultralytics",
            "--trust-pickle",
        ),
        (
            legacy(model_of("nets.Face")),
            "before PyTorch 1.6",
            "--trust-pickle --source DIR --input-shape 1,3,224,224",
        ),
        (legacy(WEIGHTS), "weights alone", "--factory MODULE:CALLABLE --input-shape 1,3,224,224"),
        (SAFETENSORS, "weights alone", "--factory MODULE:CALLABLE --input-shape 1,3,224,224"),
        (zipped(SCRIPT), "TorchScript", "--input-shape 1,3,224,224"),
        (
            zipped(SCRIPT | {"m/constants.pkl": pickled("os.mkdir")}),
            "'os.mkdir'",
            "--trust-pickle --input-shape 1,3,224,224",
        ),
        (
            zipped(PROGRAM | {"m/data/weights/model.pt": zipped({"a/data.pkl": pickled("a.b")})}),
            "'a.b'",
            "--trust-pickle",
        ),
    ],
    ids=range(8),
)
def test_one_refusal_gives_every_flag_that_is_needed(file, monkeypatch, data, says, flags):
    monkeypatch.setattr(refusals, "is_installed", lambda _: False)
    message = refusal(file(data))
    assert says in message
    assert "pip install 'npuopt[torch]'" in message
    assert message.endswith(f"\n  npuopt m -t x {flags}")


def test_the_code_above_a_checkpoint_is_found(file, tmp_path):
    for folder in ("yolo v5/models", "yolo v5/runs/weights"):
        (tmp_path / folder).mkdir(parents=True)
    file(b"", "yolo v5/models/yolo.py")
    message = refusal(file(YOLOV5, "yolo v5/runs/weights/best.pt"))
    assert message.endswith(f"--trust-pickle --source '{tmp_path}/yolo v5'")


@pytest.mark.parametrize(
    "factory", ["Net", "a:", "a:b(c)", "a:b(open('x'))", "a:b()()", "a:b(**c)"]
)
def test_a_malformed_factory(file, factory):
    assert "Write MODULE:CALLABLE" in refusal(file(SAFETENSORS), factory=factory)


def test_refusals_do_not_import_torch():
    script = "import sys, npuopt.frontend.pytorch; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
