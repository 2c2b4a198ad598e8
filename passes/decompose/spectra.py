"""Fourier transforms of a fixed length, as products with tables of sines and cosines."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ...irgraph.query import (
    Array,
    argument,
    constant,
    dtype,
    operand,
    optional_operand,
    require,
    shape,
)
from ...rewrite.rule import Builder, Replacement, rule
from ...rewrite.target import OPERATOR
from .blocks import blocks_as_channels, filters_for_blocks

_LARGEST_TABLE = 1 << 25  # Weights. A one-sided transform of 4,096 samples needs half of these.


def _waves(times: int, bins: int, period: int) -> Array:
    """exp(-2 pi i t k / period), a row for each time t and a column for each bin k."""
    require(2 * times * bins <= _LARGEST_TABLE, f"a table for {period} samples would be too large")
    turns = np.outer(np.arange(times), np.arange(bins)) % period
    return np.round(np.exp(-2j * np.pi * np.arange(period) / period), 15)[turns]


def _by_parts(waves: Array, parts: int) -> Array:
    """Complex weights for a signal whose real and imaginary parts alternate, if it has both."""
    return np.stack([waves, 1j * waves][:parts], axis=1).reshape(-1, waves.shape[1])


def _setting(node: ir.Node, name: str, default: int) -> int:
    return int(np.ravel(argument(node, name, default))[0])


@rule("DFT", mends=OPERATOR)
def transform_by_matmul(node: ir.Node, new: Builder) -> Replacement:
    """Write a DFT of a fixed length as one MatMul."""
    x, sizes = operand(node), shape(node.inputs[0])
    axis, parts = _setting(node, "axis", -2) % len(sizes), sizes[-1]
    is_inverse, is_half = argument(node, "inverse"), argument(node, "onesided")
    gives_real = is_inverse and is_half
    period = _setting(node, "dft_length", 2 * (sizes[axis] - 1) if gives_real else sizes[axis])
    require(period and 0 not in sizes, "it is empty")
    half = period // 2 + 1
    require(
        not gives_real or sizes[axis] == half, "runtimes differ on a spectrum of another length"
    )
    count = min(sizes[axis], period)
    waves = _waves(count, half if is_half and not is_inverse else period, period)
    waves = waves.conj() / period if is_inverse else waves
    if gives_real:  # Each bin also stands for its mirror image, unless it is its own.
        waves = waves * np.where(2 * np.arange(count) % period, 2, 1)[:, None]
    waves = _by_parts(waves, parts)
    table = np.stack([waves.real] if gives_real else [waves.real, waves.imag], axis=-1)
    outer, inner = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 : -1])
    lines = new.reshape(new.slice(x, {axis: range(count)}), (outer, count, inner, parts))
    rows = new.reshape(new.transpose(lines, [0, 2, 1, 3]), (1, outer * inner, count * parts))
    product = new.op("MatMul", rows, table.reshape(len(table), -1))
    _, bins, results = table.shape
    y = new.transpose(new.reshape(product, (outer, inner, bins, results)), [0, 2, 1, 3])
    return new.reshape(y, (*sizes[:axis], bins, *sizes[axis + 1 : -1], results))


@rule("STFT", mends=OPERATOR)
def transform_frames_by_conv(node: ir.Node, new: Builder) -> Replacement:
    """Write an STFT with a constant window as a Conv for each of its real and imaginary parts.

    The samples of one hop become channels, so the Convs have a stride of 1 and a few taps.
    """
    x, given = operand(node), optional_operand(node, 2)
    batch, length, parts = (*shape(x), 1)[:3]
    hop = _setting(node, "frame_step", 1)
    size = _setting(node, "frame_length", length) if given is None else shape(given)[0]
    require(hop > 0 and 0 < size <= length and batch, "it has no frame")
    window = np.ones(size) if given is None else constant(given)
    bins = size // 2 + 1 if argument(node, "onesided") else size
    waves = _by_parts(_waves(size, bins, size) * window[:, None], parts).T[:, None, None]
    real, imaginary = (
        filters_for_blocks(half, 3, hop * parts) for half in (waves.real, waves.imag)
    )
    signal, blocks = new.reshape(x, (batch, 1, 1, length * parts)), (length - size) // hop
    image = blocks_as_channels(signal, 3, hop * parts, blocks + real.shape[3], new)
    halves = [new.conv(image, half.astype(dtype(x))) for half in (real, imaginary)]
    return new.concat([new.transpose(half, [0, 3, 1, 2]) for half in halves], 3)
