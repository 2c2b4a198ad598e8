"""Where RKNN-Toolkit2 puts each layer, what each runtime has, and what boards get wrong."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ....irgraph.kinds import operators
from ....passes.board.npu_forms import aligned_channel_pad
from ....passes.board.reported import (
    linear_resize_is_last,
    no_fused_lstm,
    no_relu_on_broadcast,
    no_very_low_bias,
)
from ....passes.limits.arithmetic import erf_only_in_gelu
from ....passes.limits.placement import (
    channel_gather,
    channel_maximum,
    channel_softmax,
    computed_dividend,
    constant_divisor,
    doubling_strides,
    max_transposed_pixels,
    no_computed_statistics,
    no_lone_erf,
    no_map_transpose,
    no_reflection,
    no_scalar_maximum,
    no_wide_indices,
    npu_exponent,
    padding_counts,
    unstrided_slice,
    whole_linear_resize,
)
from ....rewrite.constraint import Constraint, Limit, Severity

_TABLE = "measured: the table of layers of RKNN-Toolkit2 2.5.0"
_LACKING = "documented: Operator List 2.3.2, 4.1, gives this runtime no such layer"
_TRACKER = "reported: github.com/airockchip/rknn-toolkit2/issues/"

# Operator List 2.3.2, 4.1, in the spelling of the compiler's table. The runtime refuses any other
# with "unsupport cpu ... op", as its tracker shows for Transpose (145) and Min (482).
# Release 2.3.2 also runs exNorm (measured), which a model has only if its limit was lifted.
SMALL_RUNTIME = operators("""
    Concat DataConvert Div Exp Gather ReduceL2 ReduceMax Reshape ScatterND Softmax exDataConvert
    exLayerNorm exNorm exSoftmax13
""")

# Each constraint, and the layer that the CPU gets for a node that breaks it.
_Placed = tuple[Constraint, str]
_EVERY_CHIP: tuple[_Placed, ...] = (
    (no_scalar_maximum, "Max"),
    (padding_counts, "AveragePool"),
    (unstrided_slice, "Slice"),
)
_RESIZE = (whole_linear_resize, "Resize")
_FLOAT_POWERS = (npu_exponent.given(exponents=(2, 3, 0.5, -0.5)), "Pow")
_DIVIDEND = (computed_dividend, "Div")
_LARGE = (*_EVERY_CHIP, _DIVIDEND, _FLOAT_POWERS, (no_lone_erf, "Erf"))
_SMALL = (
    *_EVERY_CHIP,
    _RESIZE,
    (erf_only_in_gelu, "Erf"),
    (channel_gather, "Gather"),
)
_STRIDES = (doubling_strides, "exConvTransposePad")
_INTEGER_DIV = (constant_divisor, "Div")
_PLACED: dict[str, tuple[_Placed, ...]] = {
    "rk3562": _LARGE,
    "rk3566": (*_LARGE, _RESIZE, _STRIDES, (no_map_transpose, "Transpose")),
    "rk3576": (*_LARGE, _RESIZE, (channel_maximum, "ReduceMax")),
    "rk3588": (*_LARGE, _RESIZE, _STRIDES),
    "rv1106": (*_SMALL, _INTEGER_DIV, (npu_exponent.given(exponents=(2, 3)), "Pow")),
    "rv1106b": (
        *_SMALL,
        _INTEGER_DIV,
        (npu_exponent.given(exponents=()), "Pow"),
        (no_reflection, "Pad"),
        (channel_softmax, "exSoftmax13"),
    ),
    "rk2118": (*_SMALL, _DIVIDEND, _FLOAT_POWERS, (no_computed_statistics, "exNorm")),
}
_PLACED["rv1126b"] = _PLACED["rk3576"]


def placement_limits(family: str, cpu_layers: frozenset[str] | None) -> Iterable[Limit]:
    """A warning for each form that goes to the CPU, or a refusal if the runtime lacks its layer."""

    def limit(constraint: Constraint, layer: str, value: int | None = None) -> Limit:
        if cpu_layers is None or layer in cpu_layers:
            return constraint.at(value, source=_TABLE, severity=Severity.CPU)
        return constraint.at(value, source=f"{_TABLE}; {_LACKING}")

    yield from (limit(*placed) for placed in _PLACED[family])
    yield limit(aligned_channel_pad, "Pad", 8 if family == "rk3566" else 16)
    if family == "rv1106":
        yield limit(max_transposed_pixels, "Transpose", 8192)


def _reported(constraint: Constraint, source: str) -> Limit:
    return constraint.at(source=source, severity=Severity.BOARD)


_ON_ANY_BOARD = _reported(
    no_relu_on_broadcast,
    "reported: github.com/airockchip/rknn-toolkit2/issues, at second hand and for no named chip",
)
_RUN_FAILS = "measured: librknnmrt 2.3.2 loads the file, and rknn_run then fails"
_IF_THE_RUNTIME_HAS_NORMS = (
    " librknnmrt 2.3.2 ran it under emulation, but users' boards have refused it. If yours has that"
    f" release or a later one, try --limit {no_computed_statistics.name}=off."
)
_ON_SMALL_BOARDS = (
    replace(
        no_computed_statistics, advice=no_computed_statistics.advice + _IF_THE_RUNTIME_HAS_NORMS
    ).at(source=f"{_LACKING}; {_TRACKER}359 and 561"),
    no_wide_indices.at(source=_RUN_FAILS),
    computed_dividend.at(source=_RUN_FAILS),
)
_ON_ONE_BOARD = {
    "rv1106": _ON_SMALL_BOARDS,
    "rv1106b": _ON_SMALL_BOARDS,
    "rk3576": (_reported(no_fused_lstm, f"{_TRACKER}427"),),
    "rv1126b": (
        _reported(linear_resize_is_last, f"{_TRACKER}579"),
        _reported(no_very_low_bias, f"{_TRACKER}565, with toolkit 2.3.2"),
    ),
}


def reported_limits(family: str) -> tuple[Limit, ...]:
    """A row for each pattern that has gone wrong on such a board."""
    return (_ON_ANY_BOARD, *_ON_ONE_BOARD.get(family, ()))
