"""Any Resize, as one fixed weighting of the input for each axis."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.builder import GraphBuilder
from ...irgraph.edit import detach
from ...irgraph.query import (
    Array,
    Declined,
    argument,
    is_constant,
    is_float,
    producer,
    rank,
    require,
)
from ...irgraph.schemas import opset_of
from ...irgraph.views import Resize
from ...rewrite.constraint import constraint
from ...rewrite.rule import Builder, Replacement, rule
from ...verify.interpreter import evaluate, interpret
from ...verify.runtime import CannotRun
from ..limits.tensors import plain_resize, whole_resize
from .selection import take


@constraint("Resize", "Upsample")
def exact_resize(node: ir.Node) -> str | None:
    """A nearest Resize rounds down or repeats each element, and a linear one is not asymmetric."""
    resize = Resize.of(node)
    if resize.mode == "linear":
        return "it is linear and asymmetric" if resize.coordinates == "asymmetric" else None
    if resize.mode != "nearest" or (resize.coordinates, resize.rounding) == ("asymmetric", "floor"):
        return None
    has_one_whole_factor = len(set(resize.scales[2:])) == 1 and resize.scales[-1] % 1 == 0
    is_centred = resize.coordinates.endswith("half_pixel") and resize.rounding.startswith("round")
    if has_one_whole_factor and is_centred:
        return None
    return f"it has {resize.coordinates} coordinates and rounds by {resize.rounding}"


_LIMITS = (plain_resize, whole_resize, exact_resize)
_SETTINGS = (
    "mode coordinate_transformation_mode nearest_mode cubic_coeff_a exclude_outside antialias"
)
_LONGEST = 8192
_MOST_GATHERS = 4


def settings_of(node: ir.Node, resize: Resize) -> dict[str, object]:
    """The attributes that make a Resize of opset 11 or later sample as this node does."""
    given = {name: argument(node, name) or None for name in _SETTINGS.split()}
    old = {"coordinate_transformation_mode": resize.coordinates, "nearest_mode": resize.rounding}
    return given | old | {"mode": resize.mode}


def _crops(node: ir.Node, resize: Resize) -> dict[int, list[float]]:
    """The start and end of each axis that is not resampled whole."""
    roi = argument(node, "roi") if resize.coordinates == "tf_crop_and_resize" else None
    axes = argument(node, "axes") or range(len(resize.before))
    spans = {axis % len(resize.before): roi[i :: len(axes)] for i, axis in enumerate(axes) if roi}
    return {axis: span for axis, span in spans.items() if span != [0, 1]}


def _weights_with_aspect(node: ir.Node, resize: Resize, axis: int) -> Array:
    """One axis's scale hangs on the other's size, so run the node itself on a batch of lines."""
    axes = [each % len(resize.before) for each in argument(node, "axes") or [0]]
    require(0 not in axes, "it keeps the aspect ratio of its batch axis too")
    sizes = [size if each in axes else 1 for each, size in enumerate(resize.before)]
    sizes[0] = length = sizes[axis]
    require(math.prod(sizes) <= _LONGEST**2, "it is too large")
    lines = np.eye(length, dtype=np.float32).reshape(
        length, *[1] * (axis - 1), length, *[1] * (len(sizes) - axis - 1)
    )
    resized = interpret([node], {resize.x: np.broadcast_to(lines, sizes).copy()}, node.outputs)[0]
    weights: Array = np.moveaxis(resized, axis, 1).reshape(length, resize.after[axis], -1)[..., 0]
    return weights


def _weights(node: ir.Node, resize: Resize, axis: int) -> Array:
    """[input, output] weights on one axis: what the same Resize makes of an identity matrix."""
    before, after = resize.before[axis], resize.after[axis]
    require(before <= _LONGEST, "it is too large")
    start, end = _crops(node, resize).get(axis, (0, 1))
    extent = {"scales": [1, resize.scales[axis]]} if argument(node, "scales") else {}
    probe = GraphBuilder(max(opset_of(node), 11))
    try:
        resized = probe.op(
            "Resize",
            np.eye(before, dtype=np.float32),
            roi=np.float32([0, start, 1, end]),  # type: ignore[arg-type]
            **(extent or {"sizes": [before, after]}),
            **settings_of(node, resize),
        )
        weights: Array = evaluate([resized])[0]
    finally:
        detach(probe.nodes)
    return weights


def weighted_gathers(add: ir.Node) -> list[ir.Node]:
    """The Gathers by a constant list whose results this Add takes, times a constant."""
    products = filter(None, (producer(term, "Mul") for term in add.inputs))
    factors = [x for mul in products if any(map(is_constant, mul.inputs)) for x in mul.inputs]
    gathers = filter(None, (producer(factor, "Gather") for factor in factors))
    return [node for node in gathers if is_constant(node.inputs[1]) and rank(node.inputs[1]) == 1]


@constraint("Add")
def no_gather_resize(node: ir.Node) -> str | None:
    """An image is not resampled as a weighted sum of Gathers."""
    is_image = rank(node.outputs[0]) == 4
    return "it is such a sum" if is_image and weighted_gathers(node) else None


def _weigh(x: ir.Value, axis: int, rank: int, weights: Array, new: Builder) -> ir.Value:
    taps = max(1, int((weights != 0).sum(axis=0).max()))
    on_cpu = new.target.cpu_layers
    lacks_gather = new.target.has(no_gather_resize) or not (on_cpu is None or "Gather" in on_cpu)
    if taps > _MOST_GATHERS or lacks_gather:
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        return new.transpose(new.op("MatMul", new.transpose(x, swap), weights), swap)
    terms = []
    for places in np.sort(np.argsort(weights == 0, axis=0, kind="stable")[:taps], axis=0):
        factors = weights[places, np.arange(len(places))].reshape(-1, *[1] * (rank - axis - 1))
        # A compiler crashes on sums of many small Slices, so only a plain pick becomes those.
        term = take(x, axis, places, new) if taps == 1 else new.op("Gather", x, places, axis=axis)
        terms.append(term if (factors == 1).all() else new.op("Mul", term, factors))
    return new.total(terms)


@rule("Resize", "Upsample", mends=plain_resize)
def resize_line_as_plane(node: ir.Node, new: Builder) -> Replacement:
    """Write a 1-D Resize as a 2-D one."""
    resize = Resize.of(node)
    if len(resize.before) != 3 or resize.axes != [2]:
        return None
    require(resize.has_exact_sizes and not resize.antialias, "it is no plain scaling")
    image = new.reshape(resize.x, (*resize.before[:2], 1, resize.before[2]))
    sizes = [*resize.after[:2], 1, resize.after[2]]
    resized = new.op("Resize", image, sizes=sizes, **settings_of(node, resize))
    require(not new.breaks(new.nodes[-1], *_LIMITS), "the target lacks its mode in 2-D too")
    return new.reshape(resized, resize.after)


@rule("Resize", "Upsample", mends=_LIMITS)
def repeat_pixels_plainly(node: ir.Node, new: Builder) -> Replacement:
    """Write a Resize that only repeats each pixel in the form that every target has."""
    resize = Resize.of(node)
    is_nearest, is_of_one_pixel = resize.mode == "nearest", resize.before[2:] == (1, 1)
    if not (is_nearest or is_of_one_pixel) or len(resize.before) != 4 or resize.axes != [2, 3]:
        return None
    is_plain = is_nearest and (resize.coordinates, resize.rounding) == ("asymmetric", "floor")
    if resize.keeps_aspect or _crops(node, resize) or (is_plain and argument(node, "sizes")):
        return None
    for axis in resize.axes:
        size, times = resize.before[axis], resize.after[axis] // resize.before[axis]
        if not np.array_equal(_weights(node, resize, axis), np.eye(size).repeat(times, axis=1)):
            return None
    plain = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return new.op("Resize", resize.x, sizes=resize.after, mode="nearest", **plain)


@rule("Resize", "Upsample", mends=_LIMITS)
def resize_by_weights(node: ir.Node, new: Builder) -> Replacement:
    """Write any Resize as weighted Gathers, or as a MatMul, on each axis."""
    resize = Resize.of(node)
    require(is_float(resize.x) or resize.mode == "nearest", "it interpolates integers")
    require(0 not in resize.after, "its result is empty")
    x, rank, inside = resize.x, len(resize.before), np.ones((), bool)
    for axis in sorted({*resize.axes, *_crops(node, resize)}, key=resize.scales.__getitem__):
        try:
            weights = (_weights_with_aspect if resize.keeps_aspect else _weights)(
                node, resize, axis
            )
        except CannotRun as error:
            raise Declined(f"it cannot be evaluated: {error}") from None
        x = _weigh(x, axis, rank, weights, new)
        inside = inside & weights.any(axis=0).reshape(-1, *[1] * (rank - axis - 1))
    fill = argument(node, "extrapolation_value", 0)
    return x if inside.all() or not fill else new.op("Add", x, np.where(inside, 0, fill))
