"""Files that are not models npuopt reads: what each is, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Sequence

ACCEPTED = "Give an ONNX, TFLite or PyTorch file."
AGAIN = "Download or copy it again."
_UNPACK = "Unpack it, and give the model file inside."
_COMPILED = "already compiled. Give the ONNX or PyTorch file that it was built from."
_SAMPLES = "not a model. Give the model first, and samples with --data."

KERAS = "a Keras model. Export it to ONNX first: model.export('model.onnx', format='onnx')."
CAFFE = "a Caffe model. Convert it to ONNX first, with a tool such as caffe2onnx."
GRAPH_DEF = (
    "a TensorFlow graph. Convert it to ONNX first: "
    "python -m tf2onnx.convert --graphdef FILE --inputs NAME:0 --outputs NAME:0 --output model.onnx"
)
SAVED_MODEL = (
    "a TensorFlow SavedModel. Convert it to ONNX first: "
    "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
)
PADDLE = "a PaddlePaddle model. Convert it to ONNX first, with paddle2onnx."
CORE_ML = "a Core ML model. Export the original model to ONNX instead."
TENSOR = f"a single ONNX tensor, {_SAMPLES}"

# Each pattern is matched at the start of the file.
_BINARY = (
    (rb"\0\0PK\x03\x04", "a MediaPipe task bundle. Unzip it, and give a .tflite file in it."),
    (
        rb"\x89HDF",
        "an HDF5 file, as Keras saves. Load it in Keras and export it to ONNX first: "
        "model.export('model.onnx', format='onnx').",
    ),
    (rb"(CYPT)?RKNN", f"an RKNN model, {_COMPILED}"),
    (rb"\xee\xaa\x55\xff", f"a Sophgo bmodel, {_COMPILED}"),
    (rb"CviModel", f"a Sophgo cvimodel, {_COMPILED}"),
    (rb"....ORTM", f"an onnxruntime .ort model, {_COMPILED}"),
    (rb"....ET[0-9][0-9]", f"an ExecuTorch program, {_COMPILED}"),
    (rb"....PTMF", f"a PyTorch Mobile flatbuffer, {_COMPILED}"),
    (rb"[pf]trt", f"a TensorRT engine, {_COMPILED}"),
    (rb"GGUF", "a GGUF file, which holds weights and no graph. Export the model to ONNX."),
    (rb"\x93NUMPY", f"a NumPy array, {_SAMPLES}"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|BM....\0\0\0\0", f"an image, {_SAMPLES}"),
    (rb"\x1f\x8b", f"a gzip archive. {_UNPACK}"),
    (rb"BZh[1-9]", f"a bzip2 archive. {_UNPACK}"),
    (rb"\xfd7zXZ", f"an xz archive. {_UNPACK}"),
    (rb"\x28\xb5\x2f\xfd", f"a Zstandard archive. {_UNPACK}"),
    (rb"7z\xbc\xaf", f"a 7-Zip archive. {_UNPACK}"),
    (rb"Rar!", f"a RAR archive. {_UNPACK}"),
    (rb"[ -~\x80-\xff].{256}ustar[\0 ]", f"a tar archive. {_UNPACK}"),
    (rb"%PDF", f"a PDF document. {ACCEPTED}"),
    (rb"\x7fELF", f"a program or a shared library. {ACCEPTED}"),
    (rb"\0\x05\x16\x07", "macOS metadata for another file. Give the file without '._' in front."),
    (rb"\0\0\0\0[\x01\x02]\0\0\0", "a Darknet weights file. Convert it to ONNX first."),
    (rb"\0+\Z", f"all zeros at the start, as after an interrupted download. {AGAIN}"),
)

# Each pattern is searched for in the first lines.
_TEXT = (
    (
        r"\Aversion https://(git-lfs|hawser)",
        "a Git LFS pointer, not the model itself. "
        "Run `git lfs install` and `git lfs pull` in its repository.",
    ),
    (
        r"\A<.*(!doctype html|<html|<head|<body)|\A<(!doctype html|html|head|body)",
        "an HTML page, not a model: the download saved a web page. "
        "Download it again from the file's raw or direct link.",
    ),
    (r"\A<.*net\s.*<layers", "an OpenVINO model. Export the original model to ONNX instead."),
    (r"\A7767517", "an ncnn model. Export the original model to ONNX instead."),
    (r"^\s*layers?\s*\{", CAFFE),
    (r"^\[net\]", "a Darknet configuration. Convert the model to ONNX first."),
    (
        r'\A<?\s*"?ir_?version"?\s*:',
        "an ONNX model written as text. Save it in binary: "
        "onnx.save(onnx.load(FILE), 'model.onnx').",
    ),
    (
        r"^(import torch|from torch\b)",
        "Python source. Give the weights file, and name this code with --factory MODULE:CALLABLE.",
    ),
    (r"\A(/|\.\./)[^\n]*/annex/objects/", "a git-annex pointer. Run `git annex get` on it."),
)


def by_signature(head: bytes) -> str | None:
    """What a file with this magic number is, to follow "FILE is"."""
    return next((what for magic, what in _BINARY if re.match(magic, head, re.DOTALL)), None)


def by_text(head: bytes) -> str | None:
    """What a text file is. None for a binary one."""
    wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if re.search(r"[\0-\x08\x0e-\x1a]", text) or text.count("\ufffd") > len(text) // 4:
        return None
    for pattern, what in _TEXT:
        if re.search(pattern, text, re.IGNORECASE | re.DOTALL | re.MULTILINE):
            return what
    return f"text, not a model: it starts {text[:60]!r}. {ACCEPTED}"


def by_members(names: Sequence[str]) -> str:
    """What a zip archive that PyTorch did not write is."""
    if "config.json" in names and any(name.startswith("model.weights") for name in names):
        return KERAS
    if names and all(name.endswith(".npy") for name in names):
        return f"a NumPy archive, {_SAMPLES}"
    if any(name.endswith("/.data/extern_modules") for name in names):
        return "a torch.package archive. Load it with torch.package, and export it to ONNX."
    suffixes = (".onnx", ".tflite", ".pt", ".pth", ".pt2")
    models = [name for name in names if name.lower().endswith(suffixes)]
    return f"a zip archive. Unpack it, and give {repr(models[0]) if models else 'the model in it'}."
