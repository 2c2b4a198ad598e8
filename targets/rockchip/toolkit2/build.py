"""Builds model.rknn from model.onnx with RKNN-Toolkit2, as build.json says.

Run `python build.py` in an environment that has rknn-toolkit2. Samples in test/, if there are any,
then go through the simulator.
"""

import json
import os
import re
import sys
from contextlib import suppress
from typing import Any, Callable, Dict

import numpy as np

BUILD_OPTIONS = ("auto_hybrid", "rknn_batch_size")  # The others are rknn.config's.
PROFILE = "model.quantization.cfg"
KEPT = "kept." + PROFILE  # A bundle has it, in place of the samples that it was made from.
WITH_INT16 = ("rv1103", "rv1106")  # They have no floats.
# What the toolkit appends to a name when it moves, converts or fuses the tensor.
COPY = re.compile(r"([-_](rs|tp|sw|mm|int8|sdpa)|#\d+)$")


def preload() -> None:
    import onnxruntime  # noqa: F401
    import rknn.api  # noqa: F401


def check(step: str, status: int) -> None:
    if status != 0:
        sys.exit("build.py: {} returned {}".format(step, status))


def load(rknn: Any, settings: Dict[str, Any]) -> Dict[str, Any]:
    """Returns the options that are for `build`."""
    options = {"mean_values": settings["mean"], "std_values": settings["std"]}
    if settings["method"]:
        options["quantized_algorithm"] = settings["method"]
    if settings["precision"] == "int16":
        options["quantized_dtype"] = "w16a16i_dfp"
    if settings["precision"] == "w4a16":
        options.update(quantized_dtype="w4a16", quantized_method="group32")
    if settings["cores"] == 1 and settings["chip"].startswith("rk3588"):
        options["single_core_mode"] = True  # Leaves out the code for two and three cores.
    options.update(settings["options"])
    of_build = {name: options.pop(name) for name in BUILD_OPTIONS if name in options}
    check("config", rknn.config(target_platform=settings["chip"], **options) or 0)
    check("load_onnx", rknn.load_onnx(model="model.onnx"))
    return of_build


def write_profile(rknn: Any, settings: Dict[str, Any]) -> None:
    """Have the toolkit write its ranges, and put ours in their place where a name can be traced."""
    from ruamel.yaml import YAML  # The toolkit depends on it.

    batch = load(rknn, settings).get("rknn_batch_size")
    check("hybrid_quantization_step1", rknn.hybrid_quantization_step1("dataset.txt", batch))
    rknn.release()
    yaml = YAML(typ="safe", pure=True)  # Its default rounds numbers, which the toolkit notices.
    with open(PROFILE) as file:
        profile = yaml.load(file)
    entries = profile["quantize_parameters"]
    ranges, floats = settings["ranges"], set(settings["floats"])
    finer = "int16" if settings["chip"] in WITH_INT16 else "float16"
    for key, entry in entries.items():
        name = key
        while name not in ranges and COPY.search(name):
            name = COPY.sub("", name)
        if name in ranges:
            entry["min"], entry["max"] = ([end] for end in ranges[name])
        # An output is listed as float32, whatever its layer computes in.
        is_rounded = entry["dtype"] == "int8" or key in settings["outputs"]
        if name in floats and is_rounded and not key.endswith("_int8"):
            profile["custom_quantize_layers"][key] = finer
    if os.path.exists(KEPT):
        with open(KEPT) as file:
            kept = yaml.load(file)
        profile["custom_quantize_layers"] = kept["custom_quantize_layers"]
        for key, entry in entries.items():  # It refuses any other change to an entry.
            entry.update({end: kept["quantize_parameters"][key][end] for end in ("min", "max")})
    with open(PROFILE, "w") as file:
        yaml.dump(profile, file)


def build(rknn: Any, settings: Dict[str, Any]) -> None:
    if settings["ranges"] or os.path.exists(KEPT):
        write_profile(type(rknn)(verbose=True), settings)
        status = rknn.hybrid_quantization_step2("model.model", "model.data", PROFILE)
        check("hybrid_quantization_step2", status)
    else:
        of_build = load(rknn, settings)
        # A graph with QuantizeLinear nodes brings its own scales, and must not be quantised again.
        dataset = (
            "dataset.txt"
            if settings["calibration_samples"] or settings["precision"] == "w4a16"
            else None
        )
        check("build", rknn.build(do_quantization=bool(dataset), dataset=dataset, **of_build))
    check("export_rknn", rknn.export_rknn("model.rknn"))


def simulate(rknn: Any, settings: Dict[str, Any]) -> None:
    check("init_runtime", rknn.init_runtime())
    count = len(settings["inputs"])
    for sample in range(settings["test_samples"]):
        inputs = [np.load("test/{}-input-{}.npy".format(sample, i)) for i in range(count)]
        outputs = rknn.inference(inputs=inputs, data_format=["nchw"] * count)
        if outputs is None:
            sys.exit("build.py: inference returned nothing")
        record(sample, outputs)


def record(sample: int, outputs: Any) -> None:
    np.savez("test/partial.npz", *outputs)
    os.replace("test/partial.npz", "test/{}-simulated.npz".format(sample))
    for index, output in enumerate(outputs):
        path = "test/{}-expected-{}.npy".format(sample, index)
        if os.path.exists(path):
            expected = np.load(path).astype(np.float64)
            verdict = "shape {}, expected {}".format(output.shape, expected.shape)
            if output.size == expected.size:
                gap = np.linalg.norm(output.ravel() - expected.ravel())
                error = float(gap / (np.linalg.norm(expected) or 1))
                verdict = "relative L2 error {:.3g}".format(error)
            print("sample {}, output {}: {}".format(sample, index, verdict))


def main(on_built: Callable[[], object] = lambda: None) -> None:
    from rknn.api import RKNN

    with open("build.json") as file:
        settings = json.load(file)
    rknn = RKNN(verbose=True)  # Only then does it print its table of layers.
    build(rknn, settings)
    print("Wrote model.rknn")
    on_built()
    if settings["test_samples"]:
        simulate(rknn, settings)
    rknn.release()
    if settings.get("keeps_ranges") and settings["calibration_samples"] and not settings["ranges"]:
        with suppress(Exception, SystemExit):  # Only a bundle's simulator would miss them.
            write_profile(RKNN(), settings)


if __name__ == "__main__":
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    main()
