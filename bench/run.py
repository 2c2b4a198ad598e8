"""Runs npuopt, onnxsim, onnxslim and the vendors' compilers side by side. See README.md."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import shipped
from builds import Builds
from corpus import CHIPS, MODELS, PUBLISHED
from model_files import file_of
from parts import Bench

import npuopt
from npuopt.driver.fingerprints import code_key
from npuopt.files import atomic

ROOT = Path(__file__).resolve().parents[1]
MEASURED = ("shipped", "legal", "speed", "peers", "time")
PARTS = ("corpus", *MEASURED, "docs")
SLOW = ("peers", "time")  # Run only when they are named.
KNOWN = MODELS | PUBLISHED


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--work", type=Path, default=ROOT / "bench" / "work", help="for models, builds and results")
    add("--trained", type=Path, metavar="FOLDER", help="models with samples, for the part shipped")
    add("--models", nargs="+", default=[], metavar="NAME", help="only these")
    add("--parts", nargs="+", choices=PARTS, default=[x for x in PARTS if x not in SLOW])
    add("--repeats", type=int, choices=range(1, 100), default=3, metavar="N", help="timed runs")
    add("--again", action="store_true", help="measure even what is up to date")
    return parser.parse_args()


def keep_fresh(record: Path, stamp: str, again: bool, measure: Callable[[], object]) -> None:
    """Measure, unless the record is of this very code."""
    if again or not record.exists() or json.loads(record.read_text())["stamp"] != stamp:
        found = measure()
        record.parent.mkdir(exist_ok=True)
        with atomic(record) as draft:
            draft.write_text(json.dumps({"stamp": stamp, "found": found}))
        print(f"{record.parent.name} {record.stem}: {json.dumps(found)}", flush=True)


def main() -> None:
    args = parse_arguments()
    work = args.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    trained = shipped.read_manifest(args.trained.resolve()) if args.trained else []
    names = [*KNOWN, *(model.name for model in trained if model.name not in KNOWN)]
    if unknown := sorted({*args.models} - {*names}):
        sys.exit(f"There is no model {unknown[0]}. Choose from {', '.join(names)}.")
    chosen = args.models or names
    stamp, models = code_key(), [KNOWN[name] for name in chosen if name in KNOWN]
    for model in models if "corpus" in args.parts else ():
        print(f"corpus {model.name}: {file_of(model, work)}", flush=True)
    with ExitStack() as stack:
        builds = {chip: stack.enter_context(Builds(chip, work)) for chip in CHIPS}
        bench = Bench(work, args.repeats, builds)
        for part in (part for part in MEASURED if part in args.parts):
            subjects = [x for x in trained if x.name in chosen] if part == "shipped" else models
            for each in subjects:
                record = work / part / f"{each.name}.json"
                keep_fresh(record, stamp, args.again, partial(getattr(bench, part), each))
    if "docs" in args.parts:
        import page  # Needs matplotlib, which is slow to import.

        results = {
            part: {
                name: json.loads(record.read_text())["found"]
                for name in ([x.name for x in trained] if part == "shipped" else KNOWN)
                if (record := work / part / f"{name}.json").exists()
            }
            for part in MEASURED
        }
        page.write(results, ROOT / "docs" / "benchmarks.md")


if __name__ == "__main__":
    try:
        main()
    except npuopt.NpuoptError as error:
        sys.exit(str(error))
    except ModuleNotFoundError as error:
        sys.exit(f"{error.name} is missing. Install the packages that bench/README.md names.")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on from here.")
