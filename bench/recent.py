"""Seeded networks with the blocks of recent architectures, and of TensorFlow's exports."""

from __future__ import annotations

import math

import numpy as np
from blocks import Net
from onnx_ir import Value

from npuopt.irgraph.query import shape


def _features(net: Net, height: int, width: int, filters: int) -> Value:
    return net.op("Relu", net.layer(net.input((1, 3, 2 * height, 2 * width)), filters, 3, 2))


def tensorflow_export(net: Net) -> list[Value]:
    """An NHWC picture, spelled-out activations, and shortcuts that pad their channels."""
    side = net.pick(64, 96, 128)
    picture = net.transpose(net.input((1, side, side, net.pick(1, 3))), [0, 3, 1, 2])
    x = net.layer(picture, net.pick(8, 16, 24), 3, 2)
    for _ in range(2):
        size, more = shape(x)[1], net.pick(4, 8, 16)
        y = net.layer(net.layer(x, size, 3, group=size), size + more)
        x = net.op("Add", y, net.op("Pad", x, [0, 0, 0, 0, 0, more, 0, 0]))
        if net.chance():
            below = net.op("Mul", net.op("Sub", x, net.op("Abs", x)), net.small(size + more, 1, 1))
            x = net.op("Add", net.op("Relu", x), below)
        else:
            gate = net.op("Min", net.op("Max", net.op("Add", x, 3.0), 0.0), 6.0)
            x = net.op("Mul", x, net.op("Div", gate, 6.0))
    return [net.transpose(net.layer(net.down(x), net.pick(1, 6)), [0, 2, 3, 1])]


def stereo(net: Net) -> list[Value]:
    """A cost volume that is filled in place, and an hourglass of 3-D convolutions."""
    net.opset = max(net.opset, 13)
    height, width, depth = net.pick(8, 12), net.pick(16, 24), net.pick(4, 8)
    left, right = (_features(net, height, width, 8) for _ in range(2))
    volume = net.op("Expand", np.float32(0), [1, 8, depth, height, width])
    for d in range(depth):
        pair = net.slice(left, {3: range(d, width)}), net.slice(right, {3: range(width - d)})
        cost = net.reshape(net.op(net.pick("Sub", "Mul"), *pair), (1, 8, 1, height, width - d))
        places = np.moveaxis(np.indices(shape(cost)), 0, -1) + np.array([0, 0, d, 0, d])
        volume = net.op("ScatterND", volume, places, cost)
    low = net.op("Relu", net.layer(volume, 8, 3, 2, pads=[1] * 6))
    taps = net.pick(3, 3, 4)
    window = {"kernel_shape": [taps] * 3, "strides": [2] * 3, "pads": [1] * 6}
    layer = net.small(8, 8, *[taps] * 3), net.small(8) if net.chance() else None
    y = net.op("ConvTranspose", low, *layer, output_padding=[4 - taps] * 3, **window)
    return [net.layer(net.op("Relu", net.op("Add", y, volume)), 1, 3, pads=[1] * 6)]


def deformable_detector(net: Net) -> list[Value]:
    """Deformable attention on queries, as in RT-DETR, or a DeformConv."""
    net.opset = 19
    side, heads, queries, points = net.pick(10, 20), net.pick(2, 4), net.pick(50, 100), 4
    x = _features(net, side, side, 16)
    if net.chance(0.4):
        groups = net.pick(1, 2)
        mask = net.op("Sigmoid", net.layer(x, 9 * groups, 3)) if net.chance() else None
        layer = net.small(16, 16, 3, 3, over=144), net.layer(x, 18 * groups, 3), net.small(16), mask
        return [net.op("DeformConv", x, *layer, pads=[1] * 4, offset_group=groups)]
    query = net.input((1, queries, 16))
    steps = net.reshape(net.dense(query, heads * 2 * points * 2), (1, queries, heads, 2, points, 2))
    centres = net.reshape(net.op("Sigmoid", net.dense(query, 2)), (1, queries, 1, 1, 1, 2))
    places = net.op("Add", centres, net.op("Mul", steps, 0.125))
    grids, samples = net.op("Sub", net.op("Mul", places, 2.0), 1.0), []
    for level, maps in enumerate((x, net.layer(x, 16, 3, 2))):
        grid = net.transpose(net.op("Gather", grids, np.array(level), axis=3), [0, 2, 1, 3, 4])
        by_head = net.reshape(maps, (heads, 16 // heads, *shape(maps)[2:]))
        samples.append(
            net.op("GridSample", by_head, net.reshape(grid, (heads, queries, points, 2)))
        )
    mixed = net.reshape(net.reduce("ReduceSum", net.total(samples), [3]), (1, 16, queries))
    return [net.dense(net.transpose(mixed, [0, 2, 1]), 20)]


def windows(net: Net) -> list[Value]:
    """Attention in windows, with dense layers on four axes, as in SAM's encoders."""
    count, side, size = net.pick(2, 3), net.pick(4, 7, 8), net.pick(16, 32)
    x = net.transpose(_features(net, count * side, count * side, size), [0, 2, 3, 1])
    swap, parts = [0, 1, 3, 2, 4, 5], (count * count, side, side, size)
    y = net.reshape(net.transpose(net.reshape(x, (1, count, side, count, side, size)), swap), parts)
    tokens = net.reshape(y, (count * count, side * side, size))
    y = net.dense(net.reshape(net.attend(tokens, tokens), parts), size)
    y = net.transpose(net.reshape(y, (1, count, count, side, side, size)), swap)
    y, kept = net.reshape(y, shape(x)), range(count * side - net.pick(0, 3))
    return [net.slice(net.op("Add", x, y) if net.chance() else y, {1: kept, 2: kept})]


def decoder(net: Net) -> list[Value]:
    """Rotary positions and grouped-query attention, as opset 23 has them."""
    net.opset = 23
    length, heads, shared, size = net.pick(1, 16, 48), 4, net.pick(1, 2, 4), 16
    x = net.input((1, length, heads * size))
    angles = net.weight(1, length, net.pick(size // 2, size // 4))

    def headed(count: int, turns: bool) -> Value:
        y = net.reshape(net.dense(x, count * size), (1, length, count, size))
        y = net.transpose(y, [0, 2, 1, 3])
        settings = {"rotary_embedding_dim": 2 * angles.shape[-1], "interleaved": is_interleaved}
        return (
            net.op("RotaryEmbedding", y, np.cos(angles), np.sin(angles), **settings) if turns else y
        )

    is_interleaved = net.chance()
    parts = headed(heads, True), headed(shared, True), headed(shared, False)
    y = net.op("Attention", *parts, is_causal=net.chance())
    if net.chance(0.3):
        return [y]
    return [net.op("Add", x, net.dense(net.reshape(net.transpose(y, [0, 2, 1, 3]), shape(x)), 64))]


def flow_lookup(net: Net) -> list[Value]:
    """Neighbouring rows of a computed table, by computed indices, as RAFT looks up its costs."""
    rows, count = net.pick(40, 200), net.pick(30, 120)
    table = net.op("Tanh", net.dense(net.input((rows, 8)), 16))
    # Whole numbers on the way in, so that no rounding on the chip picks another row.
    first = net.op("Mod", net.input((count,), np.int64), rows - 2)
    picked = [net.op("Gather", table, net.op("Add", first, step)) for step in range(1, 3)]
    return [net.op("Mul", net.op("Sub", *picked), 1 / math.sqrt(2))]


RECENT_KINDS = (tensorflow_export, stereo, deformable_detector, windows, decoder, flow_lookup)
