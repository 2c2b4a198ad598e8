"""How often a result that npuopt calls legal fails to compile, or is wrong.

    python bench/published.py FOLDER [--chips ...] [--quantize int8] [--simulate SECONDS]

FOLDER holds ONNX files. Its manifest.json, if there is one, lists them: `file`, and where they are
needed `input_shapes`, `input_values` and `sample`, an .npz of real inputs. Builds are remembered
by the hash of the file, so a second run compiles only what npuopt now writes differently.
"""

from __future__ import annotations

import argparse
import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from builds import digest

import npuopt
from npuopt.codegen import Compiler, Request
from npuopt.errors import NpuoptError
from npuopt.files import atomic
from npuopt.targets import compiler_for

# The relative L2 error above which an output is wrong, and not just rounded.
WRONG_ABOVE = {"fp32": 0.005, "fp16": 0.05, "int8": 0.5}
BAD = ("fails", "wrong")


@dataclass(frozen=True)
class Entry:
    """One model, with the sizes that its authors run it at."""

    path: Path
    shapes: dict[str, list[int]] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)
    sample: Path | None = None


def entries(folder: Path) -> list[Entry]:
    manifest = folder / "manifest.json"
    if not manifest.exists():
        return [Entry(path) for path in sorted(folder.glob("*.onnx"))]
    return [
        Entry(
            folder / row["file"],
            row.get("input_shapes", {}),
            row.get("input_values", {}),
            folder / row["sample"] if "sample" in row else None,
        )
        for row in json.loads(manifest.read_text())
    ]


def feed_for(entry: Entry, model: Path) -> dict[str, np.ndarray]:
    """The entry's own sample, or else normal noise, and ones for integers."""
    if entry.sample:
        return dict(np.load(entry.sample))
    feed, random = {}, np.random.default_rng(0)
    for port in onnx.load(model, load_external_data=False).graph.input:
        kind = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        sizes = [dim.dim_value for dim in port.type.tensor_type.shape.dim]
        data = random.standard_normal(sizes) if kind.kind == "f" else np.ones(sizes)
        feed[port.name] = data.astype(kind)
    return feed


def worst_error(model: Path, feed: dict[str, np.ndarray], found: dict[str, np.ndarray]) -> float:
    """Of the simulator against onnxruntime on npuopt's result, which equals the original."""
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    errors = []
    for port, expected in zip(session.get_outputs(), session.run(None, feed)):
        wanted, actual = (np.ravel(x).astype(np.float64) for x in (expected, found[port.name]))
        gap = np.linalg.norm(actual - wanted) if actual.size == wanted.size else np.inf
        errors.append(np.nan_to_num(gap / (np.linalg.norm(wanted) or 1), nan=np.inf))
    return float(max(errors))


def build(compiler: Compiler, entry: Entry, model: Path, flags: argparse.Namespace) -> list[str]:
    """The verdict on one legal file, and its detail."""
    precision = flags.quantize or compiler.target.precisions[0]
    name = f"{compiler.target.name}-{precision}-{flags.simulate:g}-{digest(model)}"
    record = flags.work / "builds" / f"{name}.json"
    if record.exists():
        return json.loads(record.read_text())
    feed = feed_for(entry, model)
    request = Request(
        precision,
        calibration=[feed] if precision == "int8" else (),
        feeds=[feed] if flags.simulate else (),
        timeout=flags.timeout,
        simulation_timeout=flags.simulate or 1,
    )
    try:
        made = compiler.build(model, request=request, log=record.with_suffix(".log"))
    except NpuoptError as refusal:
        return ["fails", str(refusal)]
    if not made.ok:
        verdict = ["fails", str(made.cause)]
    elif not made.outputs:
        verdict = ["compiles", made.not_simulated or ""]
    else:
        error = worst_error(model, feed, made.outputs[0])
        verdict = ["wrong" if error > WRONG_ABOVE[precision] else "agrees", f"error {error:.2g}"]
    with atomic(record) as draft:
        draft.write_text(json.dumps(verdict))
    return verdict


def refusal_of(entry: Entry, chip: str, output: Path) -> str | None:
    """Why npuopt does not call the model legal, or None once it has written `output`."""
    options = {"input_shapes": entry.shapes, "input_values": entry.values, "data": entry.sample}
    try:
        report = npuopt.optimize(entry.path, chip, output=output, **options).report
    except NpuoptError as error:
        return str(error)
    reasons = dict.fromkeys(each.reason for each in report.problems if each.blocks)
    return "; ".join(reasons) or "not checked" if report.exit_code else None


def run_chip(chip: str, models: list[Entry], flags: argparse.Namespace) -> Counter[str]:
    target, counts = npuopt.get_target(chip), Counter()
    with ExitStack() as stack:
        can_compile = chip not in flags.only_legal
        compiler = stack.enter_context(compiler_for(target)) if can_compile else None
        for entry in models:
            output = flags.work / f"{entry.path.stem}.{chip}.onnx"
            if reason := refusal_of(entry, chip, output):
                verdict, detail = "refused", reason
            else:
                verdict, detail = (
                    build(compiler, entry, output, flags) if compiler else ("legal", "")
                )
            counts[verdict] += 1
            print(f"{entry.path.stem:24} {chip:8} {verdict:9} {detail[:300]}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", help="only the files of these stems")
    parser.add_argument("--chips", nargs="+", default=["rk1808", "rk3588", "bm1684"])
    parser.add_argument(
        "--only-legal", nargs="*", default=["rk1808"], help="chips not to compile for"
    )
    parser.add_argument("--quantize", choices=WRONG_ABOVE, help="INT8 calibrates on the one sample")
    parser.add_argument("--simulate", type=float, default=60, help="seconds a model; 0 for never")
    parser.add_argument("--timeout", type=float, default=900, help="seconds a build")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work" / "published")
    flags = parser.parse_args()
    (flags.work / "builds").mkdir(parents=True, exist_ok=True)
    onnxruntime.set_default_logger_severity(3)
    models = [e for e in entries(flags.folder) if not flags.models or e.path.stem in flags.models]
    totals = {chip: run_chip(chip, models, flags) for chip in flags.chips}
    for chip, counts in totals.items():
        legal, bad = counts.total() - counts["refused"], sum(counts[verdict] for verdict in BAD)
        print(f"{chip}: {legal} of {len(models)} legal, {bad} of those bad; {dict(counts)}")


if __name__ == "__main__":
    main()
