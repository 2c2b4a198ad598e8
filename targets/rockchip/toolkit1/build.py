"""Builds model.rknn from model.onnx with RKNN-Toolkit 1.x, as build.json says.

Run `python build.py` in an environment that has rknn-toolkit 1.6.0 or later (Python 3.6 or 3.8).
Samples in test/, if there are any, then go through the simulator, which release 1.7.5 lacks.
With a board connected, `python build.py --precompile` also writes a file that loads at once.
This script follows the toolkit's user guide. It has not been run against the real toolkit.
"""

import glob
import json
import os
import re
import sys
import traceback
from typing import Any, Callable, Dict, Optional

PROFILE = ".quantization.cfg"
BUILD_OPTIONS = ("pre_compile", "rknn_batch_size")  # The others are rknn.config's.
LARGEST_BATCH = 8


def preload() -> None:
    """Nothing: the toolkit loads TensorFlow, whose threads do not survive a fork."""


def check(step: str, status: int) -> None:
    if status != 0:
        sys.exit("build.py: {} returned {}".format(step, status))


def calibration_batch(samples: int) -> int:
    """The toolkit's own 100 can run out of memory, and a last, short batch is not documented."""
    return max(size for size in range(1, LARGEST_BATCH + 1) if samples % size == 0)


def configure(rknn: Any, settings: Dict[str, Any]) -> Dict[str, Any]:
    """Returns the options that are for `build`."""
    # No reorder_channel: the compiled model takes channels in the ONNX model's own order.
    options: Dict[str, Any] = {"target_platform": [settings["chip"]]}
    if settings["mean"]:
        options.update(mean_values=settings["mean"], std_values=settings["std"])
    if settings["calibration_samples"]:
        options["batch_size"] = calibration_batch(settings["calibration_samples"])
    if settings["method"]:
        options["quantized_algorithm"] = settings["method"]
    if settings["precision"] == "int16":
        options["quantized_dtype"] = "dynamic_fixed_point-i16"
    if settings["integer_io"] or settings["quantised"]:  # The vendor's examples set both for one.
        options.update(quantize_input_node=True, merge_dequant_layer_and_output_node=True)
    options.update(settings["options"])
    of_build = {name: options.pop(name) for name in BUILD_OPTIONS if name in options}
    rknn.config(**options)  # Returns None.
    return of_build


def write_profile(rknn: Any, settings: Dict[str, Any]) -> str:
    """Have the toolkit write its scales, and put ours in their place. Returns the files' stem."""
    from ruamel.yaml import YAML  # The toolkit depends on it.

    try:
        configure(rknn, settings)
        check("load_onnx", rknn.load_onnx(model="model.onnx"))
        check("hybrid_quantization_step1", rknn.hybrid_quantization_step1(dataset="dataset.txt"))
    finally:
        rknn.release()
    path, yaml = max(glob.glob("*" + PROFILE), key=os.path.getmtime), YAML()
    with open(path) as file:
        profile = yaml.load(file)
    apply_ranges(profile, settings["layers"])
    with open(path, "w") as file:
        yaml.dump(profile, file)
    return path[: -len(PROFILE)]


def apply_ranges(profile: Any, layers: Dict[str, Any]) -> None:
    """An entry is called "@<layer>:<port>", and a layer "<operator>_<node>_<number>"."""
    known = {name: name for name in layers}
    known.update({"{}_{}".format(x.get("operator"), name): name for name, x in layers.items()})
    # Step 1 suggests layers for INT16. Beside our floats that would be three types, of two allowed.
    profile["customized_quantize_layers"] = {}
    entries, scales, biases = profile["quantize_parameters"], {}, []
    for key, entry in entries.items():
        layer, _, port = key[1:].rpartition(":")
        stem = layer.rpartition("_")[0]
        attached = re.match(r"attach_(.*)/(out\d+)$", stem)  # An output of the model.
        if attached:
            stem, port = attached.groups()
        name = known.get(stem)
        if name and layers[name].get("float"):
            profile["customized_quantize_layers"][layer] = "float32"
        elif name and port == "bias":
            biases.append((entry, entries["@{}:weight".format(layer)], layers[name]["reads"]))
        elif name and port.startswith("out"):
            ends = dict(enumerate(layers[name]["ranges"])).get(int(port[3:]))
            if ends:
                scales[name, int(port[3:])] = set_range(entry, min(ends[0], 0), max(ends[1], 0))
    for entry, weight, source in biases:
        if source and tuple(source) in scales:
            entry["scale"] = [scales[tuple(source)] * weight["scale"][0]]
    wanted = sum(any(x["ranges"]) and not x.get("float") for x in layers.values())
    print("The given ranges cover {} of {} layers".format(len(scales), wanted))
    if wanted and not scales:
        sys.exit("build.py: no layer has the expected name, so use --calibration vendor")


def set_range(entry: Any, low: float, high: float) -> float:
    scale = (high - low) / 255 or 1.0
    entry["min_value"], entry["max_value"] = [float(low)], [float(high)]
    entry["scale"], entry["zero_point"] = [scale], [round(-low / scale)]
    return scale


def build(rknn: Any, settings: Dict[str, Any], stem: Optional[str]) -> None:
    of_build = configure(rknn, settings)
    if stem:
        status = rknn.hybrid_quantization_step2(
            model_input=stem + ".json",
            data_input=stem + ".data",
            model_quantization_cfg=stem + PROFILE,
            dataset="dataset.txt",
            **of_build,
        )
        check("hybrid_quantization_step2", status)
    else:
        check("load_onnx", rknn.load_onnx(model="model.onnx"))
        quantize = bool(settings["calibration_samples"])
        check("build", rknn.build(do_quantization=quantize, dataset="dataset.txt", **of_build))
    check("export_rknn", rknn.export_rknn(export_path="model.rknn"))


def start_simulator(rknn: Any) -> bool:
    try:
        return bool(rknn.init_runtime() == 0)
    except Exception:
        traceback.print_exc()
        return False


def simulate(rknn: Any, settings: Dict[str, Any]) -> None:
    import numpy as np

    count = len(settings["inputs"])
    for sample in range(settings["test_samples"]):
        inputs = [np.load("test/{}-input-{}.npy".format(sample, i)) for i in range(count)]
        inputs = [array.astype(np.float32) for array in inputs]
        outputs = rknn.inference(inputs=inputs, data_type="float32", data_format="nchw")
        if outputs is None:
            sys.exit("build.py: inference returned nothing")
        record(sample, outputs)


def record(sample: int, outputs: Any) -> None:
    import numpy as np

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


def precompile() -> None:
    """Have a connected board compile the graph now, and not each time that it loads the file."""
    from rknn.api import RKNN

    with open("build.json") as file:
        chip = json.load(file)["chip"]
    rknn = RKNN()
    try:
        check("load_rknn", rknn.load_rknn(path="model.rknn"))
        check("init_runtime", rknn.init_runtime(target=chip, rknn2precompile=True))
        status = rknn.export_rknn_precompile_model(export_path="model.precompiled.rknn")
        check("export_rknn_precompile_model", status)
        print("Wrote model.precompiled.rknn")
    finally:
        rknn.release()


def main(on_built: Callable[[], object] = lambda: None) -> None:
    from rknn.api import RKNN

    with open("build.json") as file:
        settings = json.load(file)
    stem = write_profile(RKNN(verbose=True), settings) if settings["layers"] else None
    rknn = RKNN(verbose=True)
    try:
        build(rknn, settings, stem)
        print("Wrote model.rknn")
        on_built()
        if settings["test_samples"]:
            if start_simulator(rknn):
                simulate(rknn, settings)
            else:
                print("The simulator did not start, so model.rknn is not checked.")
    finally:
        rknn.release()


if __name__ == "__main__":
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    if sys.argv[1:] not in ([], ["--precompile"]):
        sys.exit("usage: build.py [--precompile]")
    main()
    if sys.argv[1:]:
        precompile()
