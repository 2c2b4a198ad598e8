"""Hypothesis strategies and assertions for testing rules. Needs the `testing` extra."""

from .assertions import (
    assert_declines,
    assert_rewrites,
    assert_same_interface,
    assert_same_outputs,
    op_types,
)
from .harness import Applied, apply
from .models import ModelBuilder
from .networks import networks
from .strategies import add_batchnorm, add_conv, add_dense, builders, conv_then_batchnorm, shapes

__all__ = [
    "Applied",
    "ModelBuilder",
    "add_batchnorm",
    "add_conv",
    "add_dense",
    "apply",
    "assert_declines",
    "assert_rewrites",
    "assert_same_interface",
    "assert_same_outputs",
    "builders",
    "conv_then_batchnorm",
    "networks",
    "op_types",
    "shapes",
]
