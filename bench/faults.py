"""Look for networks that npuopt calls legal, and that a vendor's compiler fails on or gets wrong.

    python bench/faults.py 0 40 --shrink         seeds 0 to 39; shrink each failure
    python bench/faults.py 0 40 --release DIR    the same with the npuopt that DIR holds

Each seed gives one network and one pair of chip and precision. A stopped run goes on
where it was, and a result whose bytes were built before is not built again.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from builds import digest
from generated import network
from rewriting import rewriter

import npuopt
from npuopt.codegen import Build, Compiler, Request
from npuopt.driver.steps.agreement import judge
from npuopt.files import atomic
from npuopt.frontend.source import Source
from npuopt.irgraph.query import Array, is_constant, readers
from npuopt.targets import compiler_for
from npuopt.verify import Runnable
from npuopt.verify.agreement import DIFFERS, NOISE_MARGIN, NOT_CHECKED, distance
from npuopt.verify.interpreter import interpret

PAIRS = (
    *(("rk3588", "fp16"), ("rk3588", "int8"), ("rv1106", "int8")),
    *(("bm1684", "fp32"), ("bm1684", "int8"), ("bm1684x", "fp16"), ("bm1684x", "int8")),
)
# Which pair each of sixteen seeds in a row gets. A build takes TPU-MLIR several times as long.
_TURNS = (0, 1, 2, 3, 0, 1, 2, 5, 0, 1, 2, 4, 0, 1, 2, 6)
_LEAST_INT8_BOUND = 0.1  # Relative L2 error.
_TELLING_INT8_BOUND = 0.7  # Past this, a wrong result could not be told from a noisy one.
_VOCABULARY = 1000


@dataclass(frozen=True)
class Fate:
    verdict: str  # "agrees", "compiles" (not compared), "fails", "wrong", "refused" or "crashes".
    detail: str = ""
    bound: float = 0  # For a wrong INT8 result.


def sample_for(model: onnx.ModelProto, seed: int) -> dict[str, Array]:
    random, sample = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        sizes = [each.dim_value for each in tensor.shape.dim]
        kind = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = (
            random.uniform(-2, 2, sizes)
            if kind.kind == "f"
            else random.integers(0, _VOCABULARY, sizes)
        )
        sample[value.name] = data.astype(kind)
    return sample


def _to_int8(value: ir.Value, data: Array) -> Array:
    """One symmetric scale for each tensor and weight: the coarsest that either chip has."""
    is_weight = data.ndim > 1 and readers(
        value, "Conv", "ConvTranspose", "MatMul", "Gemm", "Gather"
    )
    if data.dtype.kind != "f" or (is_constant(value) and not is_weight) or not data.any():
        return data
    step = np.abs(data).max() / 127
    return np.asarray(np.rint(data / step) * step, data.dtype)


def _judge_int8(build: Build, request: Request, rewritten: Path) -> Fate:
    """Wrong only if the error is several times what rounding every tensor to INT8 gives."""
    graph = Source(rewritten).load().graph
    feeds = {value: request.feeds[0][value.name] for value in graph.inputs}
    noisy = interpret(graph, feeds, graph.outputs, disturb=_to_int8)
    fate = Fate("agrees")
    for value, rounded in zip(graph.outputs, noisy):
        want, got = request.expected[0][value.name], build.outputs[0][value.name]
        bound = max(_LEAST_INT8_BOUND, NOISE_MARGIN * distance([want], [rounded]).error)
        error = distance([want], [got]).error if got.shape == want.shape else np.inf
        if not bound <= _TELLING_INT8_BOUND:
            fate = Fate("compiles", "INT8 noise would hide a fault")
        elif not error <= bound:
            return Fate("wrong", f"{value.name} is off by {error:.2g}, over {bound:.2g}", bound)
    return fate


def try_build(compiler: Compiler, request: Request, original: Runnable, rewritten: Path) -> Fate:
    """Compile npuopt's result, and hold the simulator to the original network."""
    build = compiler.build(rewritten, request=request)
    if not build.ok:
        return Fate("fails", str(build.cause))
    if not build.outputs:
        return Fate("compiles", build.not_simulated or "")
    if request.precision == "int8":
        return _judge_int8(build, request, rewritten)
    checks = judge(build, request, original, list(request.expected[0]), {}, 1)
    for verdict, ours in ((DIFFERS, "wrong"), (NOT_CHECKED, "compiles")):
        for check in checks:
            if check.verdict == verdict:
                return Fate(ours, f"{check.name}: {check.detail}")
    return Fate("agrees")


def try_own_scales(model: Path, chip: str, seed: int, timeout: float) -> Fate:
    """Build as `--quantize int8 --compile` does by default, and take its word on the simulator."""
    samples = [sample_for(onnx.load(model), seed + offset) for offset in range(2)]
    compiling = npuopt.CompileOptions("int8", timeout=timeout, simulate=chip != "bm1684")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.onnx")
        made = npuopt.optimize(model, chip, output=output, data=samples, compile=compiling)
    if (build := made.report.compilation) is None:
        return Fate("refused")
    if not build.ok:
        return Fate("wrong" if build.outputs else "fails", str(build.cause))
    return Fate("agrees" if build.checked else "compiles")


def shrink(model: Path, chip: str, request: Request, fate: Fate) -> str:
    """Write the few nodes that fail in the same way beside the network, and name them."""
    found = npuopt.reduce(
        model,
        chip,
        output=model.with_suffix(".small.onnx"),
        quantize=request.precision,
        min_cosine=1 - max(fate.bound, _LEAST_INT8_BOUND) ** 2 / 2,
        data=list(request.feeds),
        budget=120,
    )
    return " ".join(op_type for _, op_type in found.nodes) or "nothing: it did not fail again"


def search(options: argparse.Namespace) -> Iterator[tuple[tuple[str, str], Fate]]:
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        rewrite = stack.enter_context(rewriter(options.release))
        warm = cache(lambda chip: stack.enter_context(compiler_for(chip)))
        for seed in range(options.first, options.stop):
            chip, precision = pair = PAIRS[_TURNS[seed % len(_TURNS)]]
            if chip not in options.chips:
                continue
            kind, model = network(seed)
            if options.kinds and kind not in options.kinds:
                continue
            path = work / f"{seed}{'-release' if options.release else ''}.onnx"
            rewritten = path.with_suffix(f".{chip}.onnx")
            onnx.save(model, path)
            fate = Fate(*rewrite(path, chip, rewritten))
            if fate.verdict == "legal" and options.own_scales and precision == "int8":
                fate = try_own_scales(path, chip, seed, options.timeout)
            elif fate.verdict == "legal":
                original, sample = Runnable(Source(model).load, model), sample_for(model, seed)
                request = Request(
                    precision,
                    calibration=[sample] if precision == "int8" else [],
                    feeds=[sample],
                    expected=[original.run(sample)],
                    timeout=options.timeout,
                    simulation_timeout=options.simulate,
                )
                record = work / f"{seed}-{chip}-{precision}-{digest(rewritten)}.json"
                if not record.exists():
                    found = try_build(warm(chip), request, original, rewritten)
                    with atomic(record) as draft:
                        draft.write_text(json.dumps(asdict(found)))
                fate = Fate(**json.loads(record.read_text()))
            print(seed, kind, *pair, fate.verdict, fate.detail, flush=True)
            if fate.verdict in ("agrees", "compiles"):
                path.unlink()
                rewritten.unlink()
            is_new = not path.with_suffix(".small.onnx").exists()
            if options.shrink and fate.verdict in ("fails", "wrong") and is_new:
                print("  shrinks to", shrink(path, chip, request, fate), flush=True)
            yield pair, fate


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one past the last seed")
    parser.add_argument("--chips", nargs="+", default=[chip for chip, _ in PAIRS])
    parser.add_argument("--kinds", nargs="+", help="only these kinds of network, such as stereo")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--shrink", action="store_true", help="reduce each failure to a few nodes")
    mode.add_argument("--own-scales", action="store_true", help="INT8 by npuopt's quantiser")
    parser.add_argument("--release", type=Path, help="a folder that holds another npuopt")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each build")
    parser.add_argument("--simulate", type=float, default=30, help="seconds for each simulation")
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work" / "faults")
    counts = Counter((pair, fate.verdict) for pair, fate in search(parser.parse_args()))
    for pair in PAIRS:
        print(
            *pair,
            *(f"{n} {verdict}" for (own, verdict), n in counts.items() if own == pair),
            sep=", ",
        )
    bad = sum(n for (_, verdict), n in counts.items() if verdict in ("fails", "wrong"))
    good = sum(n for (_, verdict), n in counts.items() if verdict in ("agrees", "compiles"))
    print(f"Of {good + bad} legal results, {bad} fail to compile or are wrong.")


if __name__ == "__main__":
    main()
