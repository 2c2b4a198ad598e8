"""A bundle's runner on the RK1808 family.

The calls follow the user guides of RKNN Toolkit and Toolkit Lite 1.7.5. Neither has run them.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....codegen.bundle.model import RUNTIMES, BundleError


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
        inputs = [array.astype(np.float32) for array in arrays]
        outputs = self._rknn.inference(inputs=inputs, data_type="float32", data_format="nhwc")
        if outputs is None:
            raise BundleError("The runtime gave no outputs. Its own messages say why.")
        return outputs


RUNTIMES.update({where: partial(Session, where) for where in ("board", "usb", "simulator")})
