"""The runner's command line."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.pixels import Frame
from .answers import as_json, draw, rounded
from .benchmark import PLAIN, benchmark, comparison
from .model import Model
from .pool import Pool
from .self_test import self_test
from .sessions import PACKAGES, RUNTIMES, BundleError, read_arrays, read_manifest

_SHOWN_NUMBERS = 120


def _serve(job: str) -> int:
    """The other end of `Simulator`."""
    folder, part, replies = json.loads(job)
    session = RUNTIMES["simulator"](Path(folder), read_manifest(Path(folder)), part)
    while os.write(replies, b"!") and sys.stdin.readline():
        np.savez("outputs.npz", *session(read_arrays(Path("inputs.npz"))))
    return 0


def _fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"it takes a number from 0 to 1, not {text}")
    return float(text)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it takes a number from 1, not {text}")
    return int(text)


def _frame_size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)[xX]([1-9]\d*)", text)
    if not found or int(found[1]) % 2 or int(found[2]) % 2:
        raise argparse.ArgumentTypeError("it takes an even width and height, such as 1920x1080")
    return int(found[1]), int(found[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Run this bundle, or test it.", allow_abbrev=False)
    add = parser.add_argument
    about = "a picture or .npy for each input, or one .npz. More files are further runs"
    add("files", nargs="*", metavar="FILE", help=about)
    add("--nv12", type=_frame_size, metavar="WxH", help="the files hold NV12 frames of this size")
    add("--json", action="store_true", help="print each run's answers as one line of JSON")
    add("--draw", metavar="OUT.png", help="save the picture with its answers")
    add("--raw", action="store_true", help="print the model's outputs, and not its answers")
    add("-o", "--output", metavar="OUT", help="save the outputs as .npz, or the benchmark as .json")
    add("--threshold", type=_fraction, metavar="T", help="the least score of a box")
    add("--iou", type=_fraction, metavar="T", help="the overlap above which NMS drops a box")
    add("--size", type=int, metavar="N", help="which of the manifest's sizes, from 0")
    add("--contexts", type=_count, metavar="N", help="run in a pool of so many contexts")
    add("--self-test", action="store_true", help="compare with the simulator's outputs, and time")
    add("--benchmark", action="store_true", help="time each step, in one context and in a pool")
    add("--frames", type=_count, default=50, metavar="N", help="how many frames to time")
    add("--on", default="board", choices=sorted(RUNTIMES), help="where the NPU's parts run")
    add("--python", help="for --on simulator: the Python that has the vendor's toolkit")
    add("--serve", help=argparse.SUPPRESS)
    return parser


def _read(path: str, nv12: tuple[int, int] | None) -> list[Any]:
    """What a file holds for one input, for each run."""
    if path.lower().endswith(".npy"):
        return [np.load(path)]
    if nv12 is None:
        return [path]
    (width, height), data = nv12, np.fromfile(path, np.uint8)
    each = width * height * 3 // 2
    if not data.size or data.size % each:
        raise BundleError(
            f"{path} has {data.size} bytes, but an NV12 frame of {width}x{height} has {each}."
            " Check --nv12."
        )
    return [Frame(planes, "nv12") for planes in data.reshape(-1, height * 3 // 2, width)]


def _runs(args: argparse.Namespace, names: list[str]) -> list[dict[str, Any]]:
    """The inputs of each run."""
    runs = []
    if args.files and all(path.lower().endswith(".npz") for path in args.files):
        for path in args.files:
            with np.load(path) as stored:
                runs.append(dict(stored))
        return runs
    if not args.files or not names or len(args.files) % len(names):
        raise BundleError(f"Give one file for each of the inputs {names}, or --self-test.")
    for start in range(0, len(args.files), len(names)):
        held = [_read(path, args.nv12) for path in args.files[start : start + len(names)]]
        count = max(map(len, held))
        if any(1 < len(each) < count for each in held):
            raise BundleError("The files of one run hold different numbers of frames.")
        runs += [{name: x[i % len(x)] for name, x in zip(names, held)} for i in range(count)]
    return runs


def _save(outputs: dict[str, Any], path: str) -> None:
    """numpy.savez takes names as keywords, and so cannot take every name."""
    with zipfile.ZipFile(path + ".partial", "w") as archive:
        for name, array in outputs.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as member:
                np.save(member, array)
    Path(path + ".partial").replace(path)


def _save_drawing(given: dict[str, Any], answers: Any, path: Path) -> None:
    pictures = [x for x in given.values() if not isinstance(x, np.ndarray)]
    if not pictures:
        raise BundleError("--draw needs a picture to draw on, and was given only arrays.")
    draft = path.with_name(f"{path.stem}.partial{path.suffix}")
    draw(pictures[0], answers).save(str(draft))
    draft.replace(path)


def _outputs_text(outputs: dict[str, Any], is_json: bool) -> str:
    if is_json:
        rows = [
            {"output": name, "shape": array.shape, "values": rounded(array.ravel().tolist())}
            for name, array in outputs.items()
        ]
        return json.dumps(rows)
    return "\n".join(
        f"{name!r}: {array.dtype} {list(array.shape)}\n"
        + np.array2string(array, 100, 3, True, threshold=_SHOWN_NUMBERS)
        for name, array in outputs.items()
    )


def _result(model: Model, inputs: dict[str, Any], args: argparse.Namespace) -> str:
    """Do one run, save what was asked for, and give the text to print."""
    given = model.opened(inputs)
    size, raw = model.prepare(given, args.size)
    if args.draw and not size["decoders"]:
        raise BundleError(size["why_no_answers"] + " So there is nothing to draw.")
    is_raw = args.raw or not size["decoders"]
    parts = len(size["parts"]) if is_raw or args.output else size["decoded_parts"]
    known = model.compute(size, raw, parts)
    answers = model.decoded(size, known, given, args.threshold, args.iou)
    if args.output:
        _save({name: known[name] for name in size["outputs"]}, args.output)
    if args.draw:
        _save_drawing(given, answers, Path(args.draw))
    if is_raw:
        return _outputs_text({name: known[name] for name in size["outputs"]}, args.json)
    if args.json:
        return as_json(answers, ascii_only=True)
    return "\n".join(as_json([x])[2:-2] for x in answers) or "Nothing was found."


def _benchmark(model: Model, args: argparse.Namespace) -> None:
    runs = _runs(args, model.input_names) if args.files else [None]
    if len(args.files) > max(len(model.input_names), 1):
        raise BundleError("--benchmark takes one file for each input, or none.")
    found = benchmark(model, runs[0], args.size, args.frames, args.contexts, args.python)
    for name, times in found["steps"].items():
        print(f"{name:8} {times['median_ms']:.3g} ms (mean {times['mean_ms']:.3g})")
    print(f"{found['frames_per_second']:.4g} frames a second in one context")
    if found["contexts"]:
        rate, count = found["pool_frames_per_second"], found["contexts"]
        print(f"{rate:.4g} frames a second in a pool of {count}")
    path = args.output or "benchmark.json"
    Path(path + ".partial").write_text(json.dumps(found, indent=1) + "\n")
    Path(path + ".partial").replace(path)
    print(f"`npuopt benchmark {path}` shows these beside the estimate.")
    if (model.folder / PLAIN).is_dir():
        with Model(model.folder / PLAIN, model.on, args.python) as plain:
            other = benchmark(plain, runs[0], args.size, args.frames, 1, args.python)
        builds = {"this bundle": found, f"the one in {PLAIN}/": other}
        said = comparison({k: x["steps"]["infer"]["median_ms"] for k, x in builds.items()})
        print(said if model.on == "board" else f"Only a board can compare this with {PLAIN}/.")


def _run(args: argparse.Namespace) -> int:
    with Model(on=args.on, python=args.python) as model:
        if args.self_test and not self_test(model):
            return 1
        if args.benchmark:
            _benchmark(model, args)
        if args.benchmark or (args.self_test and not args.files):
            return 0
        runs = _runs(args, model.input_names)
        if runs[1:] and (args.output or args.draw):
            raise BundleError(f"-o and --draw are for one run, and these files make {len(runs)}.")
        if args.contexts:
            with Pool(on=args.on, python=args.python, contexts=args.contexts) as pool:
                for text in pool.map(lambda each, inputs: _result(each, inputs, args), runs):
                    print(text)
        else:
            for inputs in runs:
                print(_result(model, inputs, args))
    return 0


def main() -> None:
    """Exits 0, or 1 if the self-test fails, or 2 if it cannot run."""
    args = _parser().parse_args()
    exit_with(lambda: _serve(args.serve) if args.serve else _run(args))


def exit_with(run: Callable[[], int]) -> None:
    """End with the code that `run` gives, or with 2 and one message."""
    # The runtimes print to stdout too. That goes to stderr, so that --json stays clean.
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    try:
        sys.exit(run())
    except ModuleNotFoundError as error:
        name = str(error.name).partition(".")[0]
        message = f"This Python has no {name}. Install {PACKAGES.get(name, name)}."
    except (BundleError, OSError, ValueError) as error:
        message = str(error)
    print(message, file=sys.stderr)
    sys.exit(2)
