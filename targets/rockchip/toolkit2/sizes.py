"""One .rknn file for several input sizes, by the toolkit's `dynamic_input`."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx

from ....codegen.backend import CannotCombine, Shell
from ....files import scratch_folder


def _without_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        for number, axis in enumerate(value.type.tensor_type.shape.dim):
            axis.dim_param = f"{value.name}.{number}"
    return model


def build_for_all(folders: Sequence[Path], file: Path, run: Shell) -> Path:
    """Write `file`, and return its build folder. The toolkit takes one graph for every size."""
    settings = json.loads((folders[0] / "build.json").read_bytes())
    models = [onnx.load(folder / "model.onnx") for folder in folders]
    settings["options"]["dynamic_input"] = [
        [[axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in model.graph.input]
        for model in models
    ]
    first, *others = map(_without_sizes, models)
    if settings["calibration_samples"] or any(other.graph != first.graph for other in others):
        raise CannotCombine("the toolkit needs one graph, and these differ in layers or scales")
    folder = Path(shutil.copytree(folders[0], file.with_suffix(".build")))
    onnx.save(first, folder / "model.onnx")
    (folder / "build.json").write_text(json.dumps(settings, indent=1) + "\n")
    with scratch_folder() as scratch:
        run(["python", str(shutil.copytree(folder, scratch / "build") / "build.py")])
        shutil.copyfile(scratch / "build" / settings["artifact"], file)
    return folder
