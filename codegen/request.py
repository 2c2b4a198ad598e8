"""What a build is asked to do, and whether the chip can do it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ..errors import InputError, unknown_name
from ..frontend.normalization import Sample
from ..irgraph.kinds import QUANTISERS
from ..irgraph.query import is_constant, operand, producer
from ..rewrite.target import Target
from .toolchain import Toolchain

INTEGERS = ("int16", "int8")
WEIGHTS_ONLY = ("w8f16", "w4f16", "w4a16")  # Their activations are in FP16.
PRECISIONS = ("fp32", "fp16", "bf16", *INTEGERS, *WEIGHTS_ONLY)


@dataclass(frozen=True)
class Request:
    """One build. Samples are in the model's layout and channel order, before `mean` and `std`."""

    precision: str | None = None  # None is the chip's default.
    calibration: Sequence[Sample] = ()
    mean: Sequence[float] = ()  # The compiled file computes (x - mean) / std itself.
    std: Sequence[float] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # By tensor.
    feeds: Sequence[Sample] = ()  # For the simulator, which does not run without any.
    expected: Sequence[Sample] = ()  # The outputs for `feeds`. The script prints its errors.
    timeout: float = 1800  # Seconds, as is the next.
    simulation_timeout: float = 600
    # The tensors that an INT8 build computes in floats. With this, even if it is empty, `ranges`
    # are the quantiser's and complete. Without it they are trained ones, and may have gaps.
    floats: Sequence[str] | None = None
    method: str = ""  # One of the backend's `calibration_methods`, or empty for its default.
    cores: int | None = None  # How many of the NPU's cores share one run. None is the vendor's way.
    integer_io: bool = False  # Leave the conversion of inputs and outputs to the caller.
    vendor_options: Mapping[str, object] = field(default_factory=dict)
    is_folded: bool = False  # Whether the model applies `mean` and `std` already.
    probe: Sample | None = None  # Simulated after `feeds` and not judged. A bundle stores it.

    @property
    def simulated(self) -> list[Sample]:
        """All that the simulator runs."""
        return [*self.feeds, self.probe] if self.feeds and self.probe else list(self.feeds)


def has_only_integer_weights(graph: ir.Graph) -> bool:
    """Whether the graph has quantisers, and they all work on stored tensors."""

    def is_stored(value: ir.Value) -> bool:
        if source := producer(value, *QUANTISERS):
            return is_stored(operand(source))
        return is_constant(value) or producer(value, "Constant") is not None

    sources = [operand(node) for node in graph if node.op_type in QUANTISERS]
    return bool(sources) and all(map(is_stored, sources))


def takes_as_quantised(backend: Toolchain, op_types: Iterable[str]) -> bool:
    """Whether the toolchain reads the style of a quantised graph that has these operators."""
    has_layers = any("QLinear" in op_type for op_type in op_types)
    return backend.takes_integer_layers if has_layers else backend.takes_quantised_graph


def require_possible(target: Target, backend: Toolchain, request: Request) -> None:
    """Refuse the settings of a build that the chip does not have. Its precision must be set."""
    if request.cores is not None and not 1 <= request.cores <= target.cores:
        has = "one core" if target.cores == 1 else f"1 to {target.cores} cores"
        raise InputError(
            f"{target.name} runs a model on {has}, not {request.cores}. Change --cores."
        )
    if request.integer_io and request.precision not in INTEGERS:
        raise InputError("--integer-io is for a build in integers. Add --quantize int8.")
    for name, value in request.vendor_options.items():
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
            raise InputError(f"{name!r} is no name of an option. Write --vendor-option NAME=VALUE.")
        if name in backend.own_options:
            raise InputError(f"npuopt sets {name} itself. Use {backend.own_options[name]}.")
        try:
            json.dumps(value)
        except (TypeError, ValueError):
            raise InputError(f"The option {name} takes numbers, text, lists or dicts.") from None


def require_effect(target: Target, backend: Toolchain, request: Request, calibrates: bool) -> None:
    """Refuse a vendor's option that its compiler would ignore. `calibrates` is whether it does."""
    for name, needs in backend.option_needs.items():
        if name not in request.vendor_options:
            continue
        if needs.chips and backend.platform(target) not in needs.chips:
            where = f"on {target.name}. It is for {' and '.join(needs.chips)}"
        elif needs.precisions and request.precision not in needs.precisions:
            where = f"in {request.precision}. It is for --quantize {' or '.join(needs.precisions)}"
        elif needs.calibration and not calibrates:
            where = (
                "unless the vendor calibrates. Choose the precision with --quantize"
                f" ({', '.join(target.precisions)}), or add --quantize int8 --calibration vendor"
            )
        elif needs.beside and request.vendor_options.keys().isdisjoint(needs.beside):
            where = f"alone. Add --vendor-option {needs.beside[0]}"
        else:
            continue
        raise InputError(f"The vendor's option {name} has no effect {where}.")


def choose_precision(
    target: Target,
    backend: Toolchain,
    asked: str | None,
    *,
    have_data: bool,
    have_ranges: bool = False,
    quantized: bool = False,
    weights_only: bool = False,
    op_types: Iterable[str] = (),
) -> str:
    """The precision to build in. Refuses what the chip or its toolchain cannot do."""
    if asked is not None and asked not in PRECISIONS:
        raise unknown_name("precision", asked, PRECISIONS)
    if asked is not None and asked not in target.precisions:
        modes = " or ".join(target.precisions)
        raise InputError(f"{target.name} has no {asked} mode. Compile for it in {modes}.")
    if quantized:
        if not takes_as_quantised(backend, op_types):
            what = "Q/DQ pairs" if backend.takes_integer_layers else "a quantised graph"
            raise InputError(
                f"The compiler for {target.name} cannot take {what}. Add --dequantize."
            )
        if weights_only:
            if (floats := target.precisions[0]) in INTEGERS or asked not in (None, floats):
                raise InputError(
                    "Only the model's weights are quantised, so the compiler would compute in"
                    " floats. Add --dequantize, and give samples with --data."
                )
            return floats
        if asked not in (None, "int8"):
            raise InputError(f"The model is already quantised. Add --dequantize for {asked}.")
        return "int8"
    precision = asked or target.precisions[0]
    if precision in INTEGERS and not (have_data or (have_ranges and backend.takes_ranges)):
        why = precision.upper() if asked else f"{target.name} computes only in INT8, which"
        raise InputError(f"{why} needs samples to calibrate on. Give them with --data.")
    return precision
