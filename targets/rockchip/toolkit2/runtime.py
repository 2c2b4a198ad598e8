"""A bundle's runner on Rockchip's chips since the RK3566.

The calls follow rknn_lite.py of rknn-toolkit-lite2 2.3.2 and 2.5.0. No board has run them.
"""

from __future__ import annotations

import json
import runpy
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from ....codegen.bundle.sessions import PACKAGES, RUNTIMES, BundleError, is_intact

_LITE_CHIPS = ("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rk3588s", "rv1126b")


class Session:
    """The lite runtime, a board on USB and the simulator all take the same call."""

    def __init__(self, rknn: Any, part: Any, **runtime: Any) -> None:
        self._rknn, self._inputs, self.close = rknn, part["inputs"], rknn.release
        if rknn.init_runtime(**runtime) != 0:
            raise BundleError(f"The runtime does not start. The file needs {part['runtime']}.")

    def __call__(self, arrays: Any) -> Any:
        # A picture goes in as bytes, which the runtime converts and normalises.
        inputs = [
            array
            if array.dtype == np.uint8 and tensor["mean"]
            else np.asarray(array, tensor["dtype"])
            for array, tensor in zip(arrays, self._inputs)
        ]
        outputs = self._rknn.inference(inputs=inputs)
        if outputs is None:
            raise BundleError("The runtime gave no outputs. Its own messages say why.")
        return outputs


def _loaded(rknn: Any, path: Path) -> Any:
    if rknn.load_rknn(str(path)) != 0:
        raise BundleError(f"The runtime cannot read {path}. Copy the whole bundle.")
    return rknn


def _cores(manifest: Any, part: Any) -> dict[str, int]:
    """With no mask, the runtime picks one idle core."""
    if part["core"] is not None:
        return {"core_mask": 1 << part["core"]}
    cores = manifest["cores"] or 1
    return {"core_mask": 2**cores - 1} if cores > 1 else {}


def on_board(folder: Path, manifest: Any, part: Any) -> Session:
    if manifest["chip"] not in _LITE_CHIPS:
        raise BundleError(
            f"Rockchip has no Python runtime for {manifest['chip']}. Use the C runner in c/ on the"
            " board, or --on usb from a PC."
        )
    from rknnlite.api import RKNNLite

    return Session(_loaded(RKNNLite(), folder / part["file"]), part, **_cores(manifest, part))


def on_usb(folder: Path, manifest: Any, part: Any) -> Session:
    """From a PC that has the toolkit, on a connected board that runs rknn_server."""
    from rknn.api import RKNN

    chip = manifest["chip"].replace("rk3588s", "rk3588")
    return Session(
        _loaded(RKNN(), folder / part["file"]), part, target=chip, **_cores(manifest, part)
    )


def on_simulator(folder: Path, manifest: Any, part: Any) -> Session:
    """The simulator cannot load a file, so it builds again from what the file was built from.

    The toolkit leaves stray memory in its files, so two builds never have the same bytes. Only
    the checksums tie the shipped file to this one.
    """
    from rknn.api import RKNN

    source = part["compiled_from"]
    for name in (part["file"], source + "/model.onnx", source + "/build.json"):
        if not is_intact(folder, manifest, name):
            raise BundleError(f"{name} was changed, so a new build cannot stand for the file.")
    for each in (folder / source).iterdir():
        (shutil.copytree if each.is_dir() else shutil.copyfile)(each, each.name)
    rknn, settings = RKNN(), json.loads(Path("build.json").read_bytes())
    if settings["calibration_samples"] and not Path("dataset.txt").exists():
        raise BundleError("It would have to calibrate again, and a bundle holds no samples.")
    runpy.run_path("build.py")["build"](rknn, settings)
    return Session(rknn, part)


RUNTIMES.update(board=on_board, usb=on_usb, simulator=on_simulator)
PACKAGES.update(
    rknn="the vendor's toolkit, or name its Python with --python",
    rknnlite="the vendor's lite toolkit on the board. Elsewhere, use --on onnxruntime",
)
