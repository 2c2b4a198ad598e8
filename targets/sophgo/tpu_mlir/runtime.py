"""A bundle's runner on Sophgo's chips.

The calls follow Engine in sophon-sail's bind.cpp and engine.cpp. No board has run them.
"""

from __future__ import annotations

import runpy
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ....codegen.bundle.model import RUNTIMES, BundleError


def _by_name(part: Any, run: Any) -> Any:
    """Both runtimes go by the names in the compiled file."""
    inputs, outputs = ([x["stored"]["name"] for x in part[side]] for side in ("inputs", "outputs"))

    def session(arrays: Any) -> Any:
        results = run(dict(zip(inputs, arrays)))
        return [results[name] for name in outputs]

    return session


def on_board(folder: Path, manifest: Any, part: Any) -> Any:
    if not part["file"].endswith(".bmodel"):
        raise BundleError(
            f"SAIL does not run on {manifest['chip']}. Use the manifest with cviruntime's C API."
        )
    from sophon import sail

    engine = sail.Engine(str(folder / part["file"]), 0, sail.IOMode.SYSIO)
    graph, cores = engine.get_graph_names()[0], manifest["cores"] or 1
    more = [list(range(cores))] if cores > 1 else []

    def run(inputs: Any) -> Any:
        # It takes float32 alone, and scales integer inputs and outputs itself.
        floats = {name: np.ascontiguousarray(x, np.float32) for name, x in inputs.items()}
        return engine.process(graph, floats, *more)

    return _by_name(part, run)


def on_simulator(folder: Path, manifest: Any, part: Any) -> Any:
    """TPU-MLIR's simulator runs the compiled file itself."""
    script = runpy.run_path(str(folder / part["build"] / "build.py"))
    script["preload"]()
    runner, copy = script["load_runner"](), "model" + Path(part["file"]).suffix
    shutil.copyfile(folder / part["file"], copy)  # It litters beside the file, and quotes no path.
    kinds = [tensor["dtype"] for tensor in part["inputs"]]

    def run(inputs: Any) -> Any:
        typed = {name: x.astype(kind) for (name, x), kind in zip(inputs.items(), kinds)}
        return runner.model_inference(typed, copy, dump_all=False)

    return _by_name(part, run)


RUNTIMES.update(board=on_board, simulator=on_simulator)
