"""Rewrites ONNX models for edge NPUs, and checks every rewrite."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .codegen import Backend
    from .driver.audit import check
    from .driver.compare import Comparison, compare
    from .driver.options import CompileOptions, QuantizeOptions
    from .driver.pipeline import Result, optimize
    from .driver.reducer import Reduction, reduce
    from .driver.sizes import optimize_sizes
    from .driver.toolchains import install_toolchain
    from .errors import CheckError, InputError, NpuoptError, ToolchainError
    from .irgraph.intervals import interval
    from .irgraph.query import argument, constant, producer, require, shape, used_once
    from .irgraph.steps import require_free_rounding
    from .irgraph.views import Conv
    from .quantize.ranges import Range, read_ranges, write_ranges
    from .report.data import Problem
    from .report.stored import Report
    from .rewrite.constraint import Severity, constraint
    from .rewrite.rule import Builder, Pass, Rule, Stage, rule
    from .rewrite.target import Target
    from .targets import get_target
    from .tasks import task

__all__ = [
    "Backend",
    "Builder",
    "CheckError",
    "Comparison",
    "CompileOptions",
    "Conv",
    "InputError",
    "NpuoptError",
    "Pass",
    "Problem",
    "QuantizeOptions",
    "Range",
    "Reduction",
    "Report",
    "Result",
    "Rule",
    "Severity",
    "Stage",
    "Target",
    "ToolchainError",
    "argument",
    "check",
    "compare",
    "constant",
    "constraint",
    "get_target",
    "install_toolchain",
    "interval",
    "optimize",
    "optimize_sizes",
    "producer",
    "read_ranges",
    "reduce",
    "require",
    "require_free_rounding",
    "rule",
    "shape",
    "task",
    "used_once",
    "write_ranges",
]

# Imported on first use, so that `npuopt --help` need not wait for onnx.
_HOMES = {
    "codegen": "Backend",
    "tasks": "task",
    "driver.audit": "check",
    "driver.compare": "Comparison compare",
    "driver.options": "CompileOptions QuantizeOptions",
    "driver.toolchains": "install_toolchain",
    "quantize.ranges": "Range read_ranges write_ranges",
    "driver.pipeline": "Result optimize",
    "driver.reducer": "Reduction reduce",
    "driver.sizes": "optimize_sizes",
    "report.data": "Problem",
    "report.stored": "Report",
    "errors": "CheckError InputError NpuoptError ToolchainError",
    "irgraph.intervals": "interval",
    "irgraph.steps": "require_free_rounding",
    "irgraph.query": "argument constant producer require shape used_once",
    "irgraph.views": "Conv",
    "rewrite.rule": "Builder Pass Rule Stage rule",
    "targets": "get_target",
    "rewrite.target": "Target",
    "rewrite.constraint": "Severity constraint",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
