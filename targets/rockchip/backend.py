"""What both of Rockchip's toolkits have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from ...codegen.backend import Backend, LoggedError
from ...codegen.staging import Staged
from ...codegen.toolchain import Needs

_ERROR = re.compile(r"^E (?:RKNN: \[[^\]]*\] )?(.+)", re.MULTILINE)
# All but the last are also printed by builds that are right. That only heads a real error.
_HARMLESS = re.compile(
    r"Unkown op target|may fall into an infinite loop|channel is too large.*to cpu"
    r"|^rknn-toolkit2 version"
)


class Rockchip(Backend):
    """The part of a backend that does not depend on the toolkit's generation."""

    suffix = ".rknn"
    normalizes_images = True
    refusal = "RKNN_ERR_MODEL_INVALID"
    relays = r"rknn_log|IRGraph\.|^_run_"
    own_options: Mapping[str, str] = {
        "target_platform": "-t",
        "mean_values": "--mean",
        "std_values": "--std",
        "do_quantization": "--quantize",
        "dataset": "--data",
        "quantized_algorithm": "--calibration",
        "quant_img_RGB2BGR": "--channel-order",
    }
    option_needs: Mapping[str, Needs] = {
        **dict.fromkeys(
            ("quantized_dtype", "quantized_method", "quantized_hybrid_level", "auto_hybrid"),
            Needs(calibration=True),
        ),
        **dict.fromkeys(
            ("auto_hybrid_cos_thresh", "auto_hybrid_euc_thresh"), Needs(beside=("auto_hybrid",))
        ),
        "quantize_weight": Needs(precisions=("fp16",)),
        "single_core_mode": Needs(chips=("rk3588", "rk3588s")),
    }

    def read_crash(self, log: str) -> LoggedError | None:
        # The second follows a list of every option, which would fill the one line of a cause.
        found = re.search(r"^.*RKNN_ERR_.*|'\w+' is not support! Maybe.*", log, re.MULTILINE)
        return found and LoggedError(found[0])

    def logged_error(self, log: str) -> LoggedError | None:
        return next((_fault(x) for x in _ERROR.findall(log) if not _HARMLESS.search(x)), None)


def _fault(line: str) -> LoggedError:
    """Overflows of registers are all worded alike, so the place tells them apart."""
    register = re.search(r"offset: (0x\w+), shift = (\d+)", line)
    return LoggedError(line, f"register {register[1]}, bit {register[2]}" if register else "")


def statistics(staged: Staged) -> dict[str, object]:
    """The `mean_values` and `std_values` of `rknn.config`: a list of channels for each input."""
    if not staged.runtime_normalizes:
        return {"mean": None, "std": None}
    pairs = [(staged.by_input[port.name], port.staged_shape[1]) for port in staged.inputs]
    return {
        "mean": [np.broadcast_to(by.mean.ravel(), channels).tolist() for by, channels in pairs],
        "std": [np.broadcast_to(by.std.ravel(), channels).tolist() for by, channels in pairs],
    }
