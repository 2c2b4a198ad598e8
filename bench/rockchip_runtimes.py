"""Runs bundles' C runners on Rockchip's real libraries for armhf, under qemu.

    python bench/rockchip_runtimes.py LIBRARIES --work DIR

LIBRARIES has librknnrt.so and librknnmrt.so. It needs qemu-user, gcc-arm-linux-gnueabihf and
libstdc++6-armhf-cross. Bundles that are already in DIR are used again.

A stand-in for the driver ignores the NPU's jobs. So this shows that the libraries load the files,
and take the calls, types and layouts without logging an error. It shows right numbers only for two
layers on the CPU. It says nothing of the NPU's results or times: that takes a board.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from npuopt.codegen.bundle.folder import C_SOURCES
from npuopt.targets import get_backend, get_target

COMPILER = "arm-linux-gnueabihf-gcc"
HARDWARE = {"rk3588": 0x46495245}  # What the driver reports. The other chips do not ask.
MODELS = {
    "picture": """(float[1,3,H,W] x) => (float[1,20,H,W] maps, float[1,20] classes) {
        maps = Conv(x, w) p = GlobalAveragePool(maps) f = Flatten(p) classes = Softmax(f) }""",
    "nhwc": """(float[1,13,21,3] x) => (float[1,20,13,21] y) {
        t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w) }""",
    "maps": "(float[1,20,5,7] x) => (float[1,20,5,7] y) { y = Conv(x, v) }",
    "exp": "(float[1,20,5,7] x) => (float[1,20,5,7] y) { y = Exp(x) }",
    "tokens": "(int64[1,6] x) => (float[1,6,10] y) { y = Gather(table, x) }",
}
WEIGHTS = {"w": (20, 3, 1, 1), "v": (20, 20, 1, 1), "table": (30, 10)}
PICTURE = "--input-shape 1,3,13,21 --std 255 --interpolation opencv"
# The chip, the model and its flags.
CASES = [
    ("rk3588", "picture", f"{PICTURE} --quantize int8 --data picture.npy"),
    ("rk3588", "picture", "--size 1,3,13,21 --size 1,3,32,32 --std 255 --cores 3"),
    ("rk3588", "tokens", ""),
    ("rk3588", "nhwc", "--std 255 --interpolation opencv"),
    ("rk3566", "maps", ""),
    ("rv1106", "picture", f"{PICTURE} --data picture.npy"),
    ("rv1106", "maps", "--quantize int16 --data maps.npy"),
    ("rv1106", "exp", "--data maps.npy"),
    ("rv1103b", "picture", f"{PICTURE} --data picture.npy"),
    ("rv1103b", "nhwc", "--data picture.npy --interpolation opencv"),
]


def write_inputs(work):
    random = np.random.default_rng(0)
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {name} {text}')
        for key in {x for node in model.graph.node for x in node.input} & WEIGHTS.keys():
            weight = np.float32(random.normal(size=WEIGHTS[key]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, key))
        onnx.save(model, work / f"{name}.onnx")
    colours = random.integers(0, 216, (32, 3, 1, 1))
    np.save(work / "picture.npy", np.uint8(colours + random.integers(0, 40, (32, 3, 13, 21))))
    np.save(work / "maps.npy", np.float32(random.uniform(-1, 0.5, (32, 20, 5, 7))))
    np.save(work / "ones.npy", np.ones((1, 20, 5, 7), np.float32))


def is_even(printed):
    """The idle NPU gives Exp one number everywhere. Padding that was read would differ from it."""
    return len(set(json.loads(printed)[0]["values"])) == 1


def built(work, name, chip, model, flags):
    """The program, from today's C. None if npuopt wrote no bundle."""
    bundle, target = work / name, get_target(chip)
    if not bundle.exists():
        call = ["-m", "npuopt", f"{model}.onnx", "-t", chip, *flags.split(), "--bundle", name]
        subprocess.run([sys.executable, *call], cwd=work, capture_output=True)
    if not bundle.exists():
        return None
    shutil.copytree(C_SOURCES, bundle / "c", dirs_exist_ok=True)
    for file in get_backend(target.toolchain).c_runtime(target).files:
        shutil.copy2(file, bundle / "c")
    subprocess.run(["make", "-sC", bundle / "c", f"CC={COMPILER}", "CFLAGS="], check=True)
    return bundle / "c/run"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libraries", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    args = parser.parse_args()
    (work := args.work.resolve()).mkdir(exist_ok=True)
    write_inputs(work)
    # librknnmrt.so asks for uClibc by this name.
    source, driver = Path(__file__).with_name("runtimes") / "no_npu.c", work / "libc.so.0"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libc.so.0,--no-as-needed", "-lm", "-o", driver]
    subprocess.run([COMPILER, source, *flags], check=True)

    failures = 0
    for number, (chip, model, flags) in enumerate(CASES):
        program = built(work, f"{number}-{chip}-{model}", chip, model, flags)
        variables = [f"LD_PRELOAD={driver}", f"LD_LIBRARY_PATH={args.libraries.resolve()}"]
        variables.append(f"NPU_HARDWARE={HARDWARE.get(chip, 0)}")
        qemu = ["qemu-arm", "-L", "/usr/arm-linux-gnueabihf"]
        qemu += [word for each in variables for word in ("-E", each)]
        steps = {"runs": ["--benchmark", "--frames", "1", "-o", work / f"{number}.json"]}
        steps |= {"passes its self-test": ["--self-test"]} if model == "tokens" else {}
        steps |= {"reads a CPU layer": [work / "ones.npy", "--json"]} if model == "exp" else {}
        steps |= {"runs another size": [*steps["runs"], "--size", "1"]} if "--size" in flags else {}
        for claim, words in steps.items():
            done = program and subprocess.run(
                [*qemu, program, *words], capture_output=True, text=True
            )
            holds = done and done.returncode == 0 and "E RKNN" not in done.stderr
            holds = holds and ("--json" not in words or is_even(done.stdout))
            print(f"{'holds' if holds else 'FAILS'}  {chip} {claim}: {model} {flags}", flush=True)
            if not holds:
                print(done.stdout[:2000] + done.stderr if done else "npuopt wrote no bundle.")
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
