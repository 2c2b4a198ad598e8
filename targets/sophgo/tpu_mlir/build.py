"""Builds model.bmodel or model.cvimodel from model.onnx with TPU-MLIR, as build.json says.

Run `python build.py` in an environment that has tpu-mlir[onnx]. It prints each of TPU-MLIR's
commands as it runs them. Samples in test/, if there are any, then go through the simulator.
"""

import importlib
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any, Callable, Dict, List

import numpy as np

MODES = {
    "fp32": "F32",
    "fp16": "F16",
    "bf16": "BF16",
    "int8": "INT8",
    "w8f16": "W8F16",
    "w4f16": "W4F16",
}
# What these give lies within the range of what they take.
KEEPS_RANGE = (
    "AvgPool Concat Depth2Space Flatten Interp MaxPool Permute Relu Reshape Slice Squeeze Tile "
    "Unsqueeze Upsample"
)
# On BM1684 these saturate as signed numbers unless they have a Relu, whatever their result's type.
# On BM1684X, the compiler aborts on such a MatMul.
SIGNED_WITHOUT_RELU = {
    "bm1684": r'"top\.(Add|AddConst|Conv|MatMul|Mul|MulConst|Scale|Sub|SubConst)"',
    "bm1684x": r'"top\.MatMul"',
}


def preload() -> None:
    import tpu_mlir  # noqa: F401

    # That import sets the library path, which only a new process reads.
    if "TPU_MLIR_PATHS_SET" not in os.environ:
        os.environ["TPU_MLIR_PATHS_SET"] = "1"
        os.execv(sys.executable, [sys.executable, *sys.argv])
    importlib.import_module("tpu_mlir.python.tools.model_transform")
    importlib.import_module("tpu_mlir.python.tools.model_deploy")
    with suppress(ImportError):  # Only to save time.
        importlib.import_module("transform.OnnxConverter")


def tool(name: str, *arguments: str) -> None:
    """Run one of TPU-MLIR's commands in a fork, which saves importing everything again."""
    print("$", name, *arguments, flush=True)
    child = os.fork()
    if child == 0:
        try:
            sys.argv = [os.path.join(os.environ["TPUC_ROOT"], "python", "tools", name + ".py")]
            sys.argv += arguments
            runpy.run_path(sys.argv[0], run_name="__main__")
            sys.stdout.flush()
            os._exit(0)
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                os._exit(0)
            traceback.print_exc()
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    if os.WIFSIGNALED(status):
        sys.exit("build.py: {} died of {}".format(name, signal.Signals(os.WTERMSIG(status)).name))
    if status:
        sys.exit("build.py: {} failed".format(name))


def measured_rows(settings: Dict[str, Any]) -> Dict[str, List[float]]:
    """Calibrate, and return each layer's threshold, least value and greatest value."""
    method = settings["method"] or ("max" if settings["ranges_are_complete"] else "kl")
    flags = ["--data_list", "dataset.txt", "--chip", settings["chip"], "--cali_method", method]
    tool("run_calibration", "model.mlir", *flags, "-o", "raw")
    return {row[0]: [float(x) for x in row[1:]] for row in table_rows("raw") if len(row) == 4}


def table_rows(path: str) -> List[List[str]]:
    with open(path) as file:
        return [line.split() for line in file if line.strip() and not line.startswith("#")]


def is_float(name: str, settings: Dict[str, Any]) -> bool:
    """The importer names a layer "<ONNX tensor>_<operator>", and adds to that for its parts."""
    for stem in (name.rsplit("_", parts)[0] for parts in range(1, name.count("_") + 1)):
        if stem in settings["float_tensors"] or stem in settings["ranges"]:
            return stem in settings["float_tensors"]
    return False


def calibration_rows(settings: Dict[str, Any]) -> Dict[str, List[float]]:
    """Each layer's range: the given one if it has one, or else what the samples show."""
    parser: Any = importlib.import_module("tpu_mlir.python.utils.mlir_parser")
    calibrates = settings["calibration_samples"] and not settings["ranges_are_complete"]
    measured = measured_rows(settings) if calibrates else {}
    rows, ranges, used = dict(measured), settings["ranges"], 0
    for op in parser.MlirParser("model.mlir").ops:
        for name in op.outputs:
            given = ranges.get(name if op.type == "top.Input" else name.rpartition("_")[0])
            sources = [rows[source] for source in op.opds if source in rows]
            if given:
                rows[name] = [max(given[1], -given[0] * 127 / 128), *given]  # At 127 steps.
                used += 1
            elif calibrates:
                continue
            elif sources and op.type.partition(".")[2] in KEEPS_RANGE.split():
                thresholds, lows, highs = zip(*sources)
                rows[name] = [max(thresholds), min(lows), max(highs)]
            elif settings["ranges_are_complete"] and is_float(name, settings):
                rows[name] = [1.0, -1.0, 1.0]  # Nothing is rounded to it.
            elif settings["calibration_samples"]:
                measured = measured or measured_rows(settings)
                rows.update({name: measured[name]} if name in measured else {})
            else:
                sys.exit("build.py: {} has no trained range, so --data is needed".format(name))
    print("The given ranges cover {} of {} layers".format(used, len(rows)))
    return rows


def avoid_saturation(tops: Dict[str, float], signed: str) -> List[str]:
    """Let the `signed` layers give uint8 results. `tops` has those results' greatest values.

    A Relu does that, and changes no uint8. Returns the layers that only floats will help.
    """
    with open("model.mlir") as file:
        lines = file.readlines()
    labels = dict(re.findall(r'^(#loc\d+) = loc\("(.*)"\)', "".join(lines), re.MULTILINE))
    floats = []
    for index, line in enumerate(lines):
        place = re.search(r"loc\((#loc\d+)\)$", line)
        name = labels.get(place.group(1), "") if place else ""
        if name not in tops or not re.search(signed, line):
            continue
        added = re.search(r'"top\.AddConst".*const_val = ([-+.\deE]+) ', line)
        if added and 255 * float(added.group(1)) > 127 * tops[name]:
            floats.append(name)
        else:
            lines[index] = line.replace("do_relu = false", "do_relu = true")
    with open("model.mlir", "w") as file:
        file.writelines(lines)
    return floats


def overflowing_sums(rows: Dict[str, List[float]]) -> List[str]:
    """The additions of a constant whose sums would pass BM1684's 16 bits before they are shifted.

    The shift is the longest that leaves the input's multiplier under 128.
    """
    parser: Any = importlib.import_module("tpu_mlir.python.utils.mlir_parser")
    found = []
    for op in parser.MlirParser("model.mlir").ops:
        if op.type == "top.AddConst" and op.name in rows and op.opds[0] in rows:
            (top_in, low_in, _), (top, low, _) = rows[op.opds[0]], rows[op.name]
            steps_in, steps = (127 if least < 0 else 255 for least in (low_in, low))
            shift = np.floor(np.log2(128 * (top / steps) / (max(top_in, 1e-30) / steps_in)))
            if steps * 2**shift > 32767:
                found.append(op.name)
    return found


def quantisation_flags(settings: Dict[str, Any]) -> List[str]:
    rows = calibration_rows(settings)
    with open("calibration_table", "w") as file:
        for name, row in rows.items():
            file.write("{} {:.9g} {:.9g} {:.9g}\n".format(name, *row))
    flags = ["--calibration_table", "calibration_table"]
    if settings["ranges_are_complete"] and settings["chip"] in ("bm1684x", "bm1688"):
        flags.append("--matmul_perchannel")  # Or it rounds a dense layer's weights to one scale.
    mode = "BF16" if settings["artifact"].endswith(".cvimodel") else "F32"
    modes = {name: mode for name in rows if is_float(name, settings)}
    # The calibrator lists the layers that it knows to suffer, such as a YOLO's last Concat.
    if not settings["ranges_are_complete"] and os.path.exists("shape_pattern_qtable"):
        modes.update({row[0]: row[1] for row in table_rows("shape_pattern_qtable")})
    if settings["chip"] == "bm1684":
        modes.update(dict.fromkeys(overflowing_sums(rows), mode))
    if settings["chip"] in SIGNED_WITHOUT_RELU:
        tops = {name: row[0] for name, row in rows.items() if row[1] >= 0 and name not in modes}
        signed = SIGNED_WITHOUT_RELU[settings["chip"]]
        modes.update(dict.fromkeys(avoid_saturation(tops, signed), mode))
    if modes:
        with open("quantize_table", "w") as file:
            file.writelines("{} {}\n".format(*entry) for entry in modes.items())
        flags += ["--quantize_table", "quantize_table"]
    return flags


def build(settings: Dict[str, Any]) -> None:
    names = ["--model_name", "model", "--model_def", "model.onnx", "--mlir", "model.mlir"]
    tool("model_transform", *names)
    flags = ["--processor", settings["chip"], "--quantize", MODES[settings["precision"]]]
    if settings["precision"] == "int8":
        flags += quantisation_flags(settings)
    if settings["cores"]:
        flags += ["--num_core", str(settings["cores"])]
    if settings["integer_io"]:
        flags += ["--quant_input", "--quant_output"]
    for name, value in settings["options"].items():
        flags += ["--" + name] if value is True else ["--{}={}".format(name, value)]
    tool("model_deploy", "--mlir", "model.mlir", *flags, "--model", settings["artifact"])
    subprocess.call(["model_tool", "--info", settings["artifact"]])


def in_onnx_order(outputs: Dict[str, Any], names: List[str]) -> List[Any]:
    """An output is called "<ONNX name>_<operator>", with perhaps a cast's type after that."""
    found = {}
    for key, value in outputs.items():
        stems = [key.rsplit("_", parts)[0] for parts in (0, 1, 2, 3)]
        found[next((stem for stem in stems if stem in names), key)] = value
    # One whose last operator was removed goes by an earlier tensor's name, but keeps its place.
    return [found[name] for name in names] if set(found) == set(names) else list(outputs.values())


def load_runner() -> Any:
    """The runner picks a chip with `ln -sf`, and does not quote the paths. Do that step for it."""
    runner: Any = importlib.import_module("tpu_mlir.python.tools.model_runner")
    libraries = os.path.join(os.environ["TPUC_ROOT"], "lib")

    def link(*chip: Any) -> None:
        library = os.path.join(libraries, runner.get_cmodel_so(*chip))
        path = os.path.join(libraries, "libcmodel.so")
        if os.path.realpath(path) != os.path.realpath(library):
            with suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(library, path)

    if hasattr(runner, "get_cmodel_so"):
        runner.link_cmodel_so = link
    return runner


def simulate(settings: Dict[str, Any]) -> None:
    runner = load_runner()
    for sample in range(settings["test_samples"]):
        inputs = {
            name: np.load("test/{}-input-{}.npy".format(sample, index))
            for index, name in enumerate(settings["inputs"])
        }
        outputs = runner.model_inference(inputs, settings["artifact"], dump_all=False)
        record(sample, in_onnx_order(outputs, settings["outputs"]))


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
    with open("build.json") as file:
        settings = json.load(file)
    build(settings)
    print("Wrote " + settings["artifact"])
    on_built()
    if settings["test_samples"]:
        simulate(settings)


if __name__ == "__main__":
    preload()
    os.chdir(os.path.dirname(os.path.abspath(__file__)))
    main()
