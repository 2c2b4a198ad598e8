"""A bundle's runner on the RK1808 family.

The calls follow the user guides of RKNN Toolkit and Toolkit Lite 1.7.5. Neither has run them.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....codegen.bundle.sessions import PACKAGES, RUNTIMES, BundleError


class Session:
    """The lite runtime, a board on USB, and the simulator of releases before 1.7.5."""

    def __init__(self, where: str, folder: Path, manifest: Any, part: Any) -> None:
        if where == "board":
            from rknnlite.api import RKNNLite as RKNN
        else:
            from rknn.api import RKNN  # type: ignore[no-redef,unused-ignore]
        self._rknn = RKNN()
        self.close = self._rknn.release
        target = manifest["chip"] if where == "usb" else None
        if self._rknn.load_rknn(str(folder / part["file"])) or self._rknn.init_runtime(target):
            raise BundleError(f"The runtime does not load the file, which needs {part['runtime']}.")

    def __call__(self, arrays: Any) -> Any:
        # One type serves all the inputs. The runtime converts a picture's bytes fastest.
        kind = "uint8" if all(array.dtype == np.uint8 for array in arrays) else "float32"
        inputs = [np.asarray(array, kind) for array in arrays]
        outputs = self._rknn.inference(inputs=inputs, data_type=kind, data_format="nhwc")
        if outputs is None:
            raise BundleError("The runtime gave no outputs. Its own messages say why.")
        return outputs


RUNTIMES.update({where: partial(Session, where) for where in ("board", "usb", "simulator")})
PACKAGES.update(
    rknn="the vendor's toolkit, or name its Python with --python",
    rknnlite="the vendor's lite toolkit on the board. Elsewhere, use --on onnxruntime",
)
