"""The limits that every built-in target has."""

from __future__ import annotations

from . import arithmetic, tensors, windows

_NPU = "assumed: true of every NPU here"
_OPSET = "the opset that the toolchain reads"

COMMON_LIMITS = (
    tensors.static_shapes.at(source="the vendor's documents"),
    tensors.within_opset.at(source=_OPSET),
    tensors.no_empty_tensors.at(source=_NPU),
    tensors.no_float16.at(source=_NPU),
    tensors.no_float64.at(source=_NPU),
    tensors.depth_first_space_to_depth.at(source=_OPSET),
    tensors.planar_grid_sample.at(source=_OPSET),
    tensors.arg_takes_first.at(source="assumed: no vendor documents select_last_index"),
    arithmetic.inference_mode.at(source=_NPU),
    arithmetic.uniform_pow_types.at(source=_NPU),
    arithmetic.constant_clip_bounds.at(source="the vendor's documents"),
    arithmetic.plain_recurrence.at(source="assumed: the vendors document only the usual cell"),
    windows.no_pool_indices.at(source="assumed: no vendor documents this output"),
)
