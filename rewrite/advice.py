"""What a user can do about an operator that the target lacks and no rule can replace."""

from __future__ import annotations

import onnx_ir as ir

from ..irgraph.kinds import COMPARISONS, QUANTISERS, RANDOM, operators

ON_HOST = "Run it on the host."

_ADVICE = (
    (
        operators("If"),
        "If an input selects the branch, bind it with --input-value NAME:VALUE."
        " Otherwise give its branches one shape, or export each and choose on the host.",
    ),
    (
        operators("Loop Scan"),
        "Export it with a fixed number of steps, or export one step and loop on the host.",
    ),
    (
        operators("GRU RNN LSTM"),
        "Fix the sequence length with --input-shape, or export one step and loop on the host.",
    ),
    (RANDOM, "Draw the numbers on the host, and pass them in as an input."),
    (
        QUANTISERS
        | operators("QLinearConv QLinearMatMul ConvInteger MatMulInteger DynamicQuantizeLinear"),
        "Pass --dequantize to get a float graph and the trained ranges.",
    ),
    (
        COMPARISONS | operators("Where Not And Or Xor"),
        "Compute the mask on the host and multiply by it.",
    ),
)


def advice_for(node: ir.Node) -> str:
    """The cure to suggest."""
    if node.op_type.startswith(("QLinear", "QGemm")) or node.op_type in QUANTISERS:
        return "Pass --dequantize to get a float graph and the trained ranges."
    if node.domain == "com.microsoft.nchwc":
        return (
            "onnxruntime laid its weights out for one processor, and the file does not say which."
            " Give npuopt the original, or optimise that at ORT_ENABLE_EXTENDED or below."
        )
    if node.domain:
        return (
            "It is a custom operator: export it as standard ones, replace it with a rule of your"
            " own (--plugin), or run it on the host."
        )
    return next((advice for op_types, advice in _ADVICE if node.op_type in op_types), ON_HOST)
