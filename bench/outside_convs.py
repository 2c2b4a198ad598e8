"""Where the estimated INT8 time of rewritten models goes, outside their Convs, by operator.

python bench/outside_convs.py CHIP MODEL.onnx[:SHAPE] ... [--keep DIR]

The top of the list is where the next speed rule is worth most. With --keep, the rewritten models
are stored there, and a rerun reads them.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import npuopt
from npuopt.frontend.source import Source
from npuopt.irgraph.query import is_op
from npuopt.irgraph.shapes import refresh


def microseconds_by_operator(file: Path, target: npuopt.Target) -> Counter[str]:
    graph, spent = Source(file).load().graph, Counter[str]()
    for node in graph:
        refresh(node)
    for node in graph:
        kind = "Conv" if is_op(node, "ConvTranspose") else node.op_type
        spent[kind] += target.engine.node(node, "int8")
    spent["outputs"] = sum(target.engine.output(value, "int8") for value in graph.outputs)
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    target = replace(npuopt.get_target(args.chip), precisions=("int8",))
    shares = []
    with tempfile.TemporaryDirectory() as scratch:
        for model, _, shape in (each.partition(":") for each in args.models):
            name = "-".join(Path(model).with_suffix("").parts[-2:])
            file = Path(args.keep or scratch, f"{name}.{target.name}.onnx")
            if not file.exists():
                npuopt.optimize(model, target, output=file, input_shapes=shape or ())
            spent = microseconds_by_operator(file, target)
            shares.append({kind: time / spent.total() for kind, time in spent.items()})
            top = [f"{kind} {shares[-1][kind]:.0%}" for kind, _ in spent.most_common(6)]
            print(f"{name}: {spent.total() / 1000:.2f} ms; {', '.join(top)}", flush=True)
    kinds = {kind for each in shares for kind in each} - {"Conv"}
    columns = {kind: [each.get(kind, 0) for each in shares] for kind in kinds}
    print("\noperator       mean  median  most")
    for kind, column in sorted(columns.items(), key=lambda item: -sum(item[1]))[:15]:
        figures = statistics.mean(column), statistics.median(column), max(column)
        print(f"{kind:<13}", *(f"{each:6.1%}" for each in figures))


if __name__ == "__main__":
    main()
