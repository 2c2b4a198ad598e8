"""Which models a chip takes, whether its runtime has their CPU layers, and the simulator's error.

    python bench/chips.py FOLDER rv1106
    python bench/chips.py FOLDER rk2118 bm1688 --models resnet18 yolov8n_640 --simulate

FOLDER has the corpus as NAME.onnx. The vendor calibrates on the one random sample that is then
simulated, so the error shows a faulty build, and is no measure of accuracy.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from corpus import MODELS

import npuopt
from npuopt.codegen import Request
from npuopt.targets import compiler_for

HOURS = 7200.0


def outcome(compiler, file, model, precision, simulate):
    settings = {"input_shapes": model.shapes, "input_values": model.values}
    result = npuopt.optimize(file, compiler.target, **settings)
    if not result.report.legal:
        return "refused", ", ".join(sorted({each.op_type for each in result.report.blockers}))
    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    random = np.random.default_rng(0)
    sample = {
        x.name: random.random(x.shape, np.float32) if "float" in x.type else np.ones(x.shape, int)
        for x in session.get_inputs()
    }
    feeds = [sample] if simulate else []
    request = Request(precision, [sample], feeds=feeds, timeout=HOURS, simulation_timeout=HOURS)
    build = compiler.build(result.model, request=request)
    if not build.ok or (simulate and not build.outputs):
        return "failed", build.cause or build.not_simulated
    facts = []
    if cost := build.estimate:
        facts.append(f"on the CPU: {sorted({layer.op for layer in cost.cpu_layers})}")
        facts += [f"estimate {cost.milliseconds:.3g} ms"] if cost.milliseconds else []
    for outputs in build.outputs:
        for want, got in zip(session.run(None, sample), outputs.values()):
            facts.append(f"error {np.linalg.norm(got - want) / np.linalg.norm(want):.2g}")
    return "built", ", ".join(facts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("chips", nargs="+")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--precision", help="default: the chip's")
    parser.add_argument("--simulate", action="store_true")
    args = parser.parse_args()
    for chip in args.chips:
        with compiler_for(chip) as compiler:
            for name in args.models:
                job = args.folder / f"{name}.onnx", MODELS[name], args.precision, args.simulate
                print(chip, name, *outcome(compiler, *job), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
