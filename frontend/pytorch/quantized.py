"""ONNX forms for common quantised operators that PyTorch's exporter lacks."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.onnx import symbolic_helper


def _relu6(graph: Any, x: Any, _inplace: Any) -> Any:
    real, scale, zero_point, _ = symbolic_helper.dequantize_helper(graph, x)
    low, high = (graph.op("Constant", value_t=torch.tensor(end)) for end in (0.0, 6.0))
    clipped = graph.op("Clip", real, low, high)
    return symbolic_helper.quantize_helper(graph, clipped, scale, zero_point)


def _batch_norm(graph: Any, x: Any, *arguments: Any, relu: bool) -> Any:
    *statistics, epsilon, scale, zero_point = arguments
    real = symbolic_helper.dequantize_helper(graph, x)[0]
    epsilon = float(epsilon.node().t("value"))
    result = graph.op("BatchNormalization", real, *statistics, epsilon_f=epsilon)
    result = graph.op("Relu", result) if relu else result
    return symbolic_helper.quantize_helper(graph, result, scale, zero_point)


def register(opset: int) -> None:
    forms: dict[str, Any] = {"relu6": _relu6}
    for rank in ("", "1d", "2d", "3d"):
        forms[f"batch_norm{rank}"] = partial(_batch_norm, relu=False)
        forms[f"batch_norm{rank}_relu"] = partial(_batch_norm, relu=True)
    for name, form in forms.items():
        torch.onnx.register_custom_op_symbolic(f"quantized::{name}", form, opset)
