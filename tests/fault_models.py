"""Layers to build the models of compiler faults from."""

import numpy as np
import onnx

from npuopt.irgraph.query import shape
from npuopt.testing import ModelBuilder


def conv(net, x, filters=8, size=1):
    weight = net.weight(filters, shape(x)[1], size, size) / np.float32(4 * size)
    return net.op("Conv", x, weight, net.weight(filters), kernel_shape=[size, size])


def model_of(layers, sizes=(1, 16, 10, 10), opset=17):
    """These layers alone."""
    net = ModelBuilder(opset)
    return net.finish(layers(net, net.input(sizes)))


def one(op_type, *inputs, **settings):
    """One node. An input that is a tuple is a weight of that shape."""

    def layers(net, x):
        given = [net.weight(*each) if isinstance(each, tuple) else each for each in inputs]
        return net.op(op_type, x, *given, **settings)

    return layers


def pool(op_type, size, stride=1, pads=0, **settings):
    pads = [pads] * 4 if isinstance(pads, int) else pads
    return one(op_type, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads, **settings)


def chain(*steps):
    def layers(net, x):
        for step in steps:
            x = step(net, x)
        return x

    return layers


def deconv(filters, **settings):
    return one(
        "ConvTranspose", (16, filters, 3, 3), kernel_shape=[3, 3], strides=[2, 2], **settings
    )


def resize(size, **settings):
    return one("Resize", sizes=[1, 16, size, size], **settings)


def recurrent(op_type, bias=True, states=(False, False), output=0, **settings):
    def layers(net, x):
        rows = 8 * (3 if op_type == "GRU" else 4)
        weights = [net.weight(1, rows, 16) / 4, net.weight(1, rows, 8) / 3]
        weights += [net.weight(1, 2 * rows) if bias else None, None]
        weights += [net.weight(1, 1, 8) if given else None for given in states]
        y = net.multi(op_type, output + 1, x, *weights, hidden_size=8, **settings)[output]
        return net.reshape(y, (shape(y)[0], 8))

    return layers


def written_norm(axes, gain=None):
    def layers(net, x):
        centred = net.op("Sub", x, net.op("ReduceMean", x, axes=axes))
        variance = net.op("ReduceMean", net.op("Pow", centred, 2.0), axes=axes)
        y = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, 1e-5)))
        return net.op("Add", net.op("Mul", y, net.weight(*gain)), net.weight(*gain)) if gain else y

    return layers


def rms_norm(net, x):
    root = net.op(
        "Sqrt", net.op("Add", net.op("ReduceMean", net.op("Pow", x, 2.0), axes=[-1]), 0.1)
    )
    return net.op("Mul", net.op("Mul", x, net.op("Div", 1.0, root)), net.weight(shape(x)[-1]))


def many_anchors(net, x):
    maps = [x, pool("MaxPool", 2, 2)(net, x)]
    boxes, scores = (
        net.concat([net.op("Reshape", conv(net, each, size), [1, size, -1]) for each in maps], 2)
        for size in (64, 8)
    )
    bins = net.transpose(net.reshape(boxes, (1, 4, 16, 8400)), [0, 2, 1, 3])
    sides = net.reshape(conv(net, net.op("Softmax", bins, axis=1), 1), (1, 4, 8400))
    return net.concat([sides, net.op("Sigmoid", scores)], 1)


def anchor_head(net, x):
    """YOLOv5's, with 3 anchors of 6 numbers."""
    _, _, height, width = shape(x)
    rows = net.transpose(net.reshape(conv(net, x, 18), (1, 3, 6, height, width)), [0, 1, 3, 4, 2])
    rows = net.op("Sigmoid", rows)
    centre, size, scores = net.multi("Split", 3, rows, axis=4, split=[2, 2, 2])
    centre = net.op("Add", net.op("Mul", centre, 2.0), net.weight(1, 3, height, width, 2))
    size = net.op("Mul", net.op("Pow", size, 2.0), net.weight(1, 3, 1, 1, 2))
    return net.reshape(net.concat([centre, size, scores], 4), (1, 3 * height * width, 6))


def anchor_heads(net, x):
    maps = [x, *(pool("MaxPool", size, size)(net, x) for size in (2, 4))]
    return net.concat([anchor_head(net, each) for each in maps], 1)


def times_peak_token(net, x):
    return net.op("Mul", x, net.op("Tanh", net.reduce("ReduceMax", x, [1])))


def computed_statistics(net, x):
    mean = net.reduce("ReduceMean", x, [2, 3])
    variance = net.reduce("ReduceMean", net.op("Pow", net.op("Sub", x, mean), 2.0), [2, 3])
    statistics = [net.reshape(each, [16]) for each in (mean, variance)]
    return net.op("BatchNormalization", x, net.positive(16), net.weight(16), *statistics)


def mask_to_int32(net, x):
    ones = net.op("Cast", net.op("Greater", x, 0.0), to=onnx.TensorProto.INT32)
    return net.op("Gather", net.weight(17, 8), net.op("CumSum", ones, np.array(1)))


def peak_of_all(net, x):
    y = net.transpose(x, [0, 2, 3, 1])
    return net.op("Sub", y, net.op("ReduceMax", y))


def stored_query(net, x):
    keys, values = (
        net.transpose(net.reshape(net.op("MatMul", x, net.weight(32, 32) / 6), (1, 36, 4, 8)), perm)
        for perm in ([0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = net.op("MatMul", net.weight(1, 4, 1, 8) / 3, keys)
    return net.reshape(net.op("MatMul", net.op("Softmax", scores), values), (1, 32))


def attention(transposed):
    def layers(net, x):
        q, k, v = (net.reshape(conv(net, x, 16), (1, 2, 8, 100)) for _ in range(3))
        swap = [0, 1, 3, 2]
        scores = net.op("Mul", net.op("MatMul", net.transpose(q, swap), k), 0.3)
        weights = net.op("Softmax", scores, axis=-1)
        y = net.op("MatMul", v, net.transpose(weights, swap) if transposed else weights)
        return net.reshape(y, shape(x))

    return layers


def one_head(bias=False):
    def layers(net, x):
        q, k, v = (net.op("MatMul", x, net.weight(16, 16) / 8) for _ in range(3))
        q = net.op("Add", q, net.weight(16)) if bias else q
        scores = net.op("MatMul", q, net.transpose(k, [0, 2, 1]))
        return net.op("MatMul", net.op("Softmax", scores, axis=-1), v)

    return layers


def scores_of_heads(heads):
    def layers(net, x):
        batch, tokens, width = shape(x)
        keys = net.reshape(net.op("Sigmoid", x), (batch, tokens, heads, width // heads))
        queries = net.reshape(x, (batch, heads, tokens, width // heads))
        return net.op("MatMul", queries, net.transpose(keys, [0, 2, 3, 1]))

    return layers


def window_partition(net, x):
    windows = net.reshape(net.transpose(x, [0, 2, 3, 1]), (1, 2, 5, 2, 5, 16))
    return net.reshape(net.transpose(windows, [0, 1, 3, 2, 4, 5]), (4, 5, 5, 16))


def box_decoder(net, x):
    sides = net.reshape(conv(net, x, 1), (2, 4, 25))
    near, far = (net.slice(sides, {1: part}) for part in (range(2), range(2, 4)))
    return net.op("Mul", net.op("Tanh", near), far)


def shared_gate(net, x):
    gate = net.op("Sigmoid", x)
    return net.op("Add", gate, net.op("Mul", x, gate))


def tied_autoencoder(net, x):
    weight = net.constant(net.weight(16, 16, 2, 2) / 8)
    code = net.op("Relu", net.op("Conv", x, weight))
    return net.op("ConvTranspose", code, weight, kernel_shape=[2, 2])


def correlate(channels, size):
    """A Conv of a map by weights that are cut from it."""

    def layers(net, x):
        patch = net.slice(x, {1: range(channels), 2: range(size), 3: range(4 * size)})
        weight = net.reshape(patch, (4, channels, size, size))
        image = net.slice(x, {1: range(channels)})
        return net.op("Conv", image, weight, kernel_shape=[size] * 2, pads=[size - 1] * 4)

    return layers


def resample(net, x):
    rows = np.arange(2 * shape(x)[2]) // 2
    above, below = (net.op("Gather", x, each, axis=2) for each in (rows, np.roll(rows, 1)))
    weights = net.positive(len(rows), 1)
    return net.op("Add", net.op("Mul", above, weights), net.op("Mul", below, 1 - weights))


def shuffle(blocks, perm, sizes):
    return chain(
        one("Reshape", list(blocks)), one("Transpose", perm=perm), one("Reshape", list(sizes))
    )


def channels_last(step):
    return chain(one("Transpose", perm=[0, 2, 3, 1]), step, one("Transpose", perm=[0, 3, 1, 2]))


def dense_on_one_step(net, x):
    step = net.op("Reshape", net.op("MatMul", x, net.weight(16, 32)), [1, 1, 32])
    return net.op("Reshape", net.op("Relu", net.op("Add", step, net.weight(32))), [1, 32])


def shuffled_gelu(net, x):
    gate = net.op("Add", net.op("Erf", net.op("Mul", x, 0.5**0.5)), 1.0)
    return net.op("Mul", net.op("Mul", gate, 0.5), x)


def scaled_outer_product(net, x):
    return net.op("Mul", net.op("MatMul", x, net.reshape(net.op("Sin", x), (1, 5))), 0.5)


def after_concat(matrix, stride=1, bias=0):
    """A 1x1 Conv with these weights between a Concat, which has another reader, and a Conv."""

    def layers(net, x):
        joined = net.concat([x, net.op("Relu", x)], 1)
        weights = np.float32(matrix)[:, :, None, None], np.full(len(matrix), bias, np.float32)
        window = {"kernel_shape": [1, 1], "strides": [stride] * 2}
        gate = net.op("Conv", joined, net.weight(8, shape(joined)[1], 1, 1), **window)
        return net.op("Mul", conv(net, net.op("Conv", joined, *weights, **window)), gate)

    return layers


def dense_on_embedding(net, x):
    column = net.op("Gather", net.weight(5, 1), net.op("ArgMax", x, axis=2, keepdims=0))
    return net.op("Conv", column, net.weight(20, 10, 1))


def cubic_grid(net, x):
    grid = net.weight(1, 2, 2, 2) / 3
    return net.op("GridSample", x, grid, mode="bicubic", padding_mode="zeros", align_corners=0)


def pick_from_the_back(net, x):
    return net.op("GatherElements", x, net.op("Sub", net.op("ArgMin", x, axis=1), 7), axis=1)


def lone_choice(net, x):
    return net.op("Where", net.op("Greater", x, 0.0), net.op("Sigmoid", x), net.op("Tanh", x))


def two_embeddings(net, x):
    tokens = net.op("ArgMax", x, axis=-1, keepdims=0)
    total = net.op("Add", *(net.op("Gather", net.weight(8, 16), tokens) for _ in range(2)))
    return written_norm([-1])(net, total)


def beside(combine, step):
    return lambda net, x: net.op(combine, x, step(net, x))


def gated_by(step):
    return beside("Mul", chain(lambda net, x: conv(net, x, 1), step))


BORDER = one("Pad", [0, 0, 1, 1, 0, 0, 1, 1])
CAP = one("Clip", 0.0, 0.25)
SEQUENCE = (5, 1, 16)


def two_way_gru(net, x):
    settings = {"hidden_size": 8, "direction": "bidirectional", "linear_before_reset": 1}
    weights = net.weight(2, 24, 16) / 4, net.weight(2, 24, 8) / 3, net.weight(2, 48)
    return net.reshape(net.op("GRU", net.op("Tanh", x), *weights, **settings), (3, 32))


GRU = {"op_type": "GRU", "linear_before_reset": 1}


def parallel_gathers(*index_shapes):
    def layers(net, x):
        parts = []
        for number, sizes in enumerate(index_shapes):
            scores = net.op("MatMul", x, 3 * net.weight(8, int(np.prod(sizes))) + number)
            indices = net.reshape(net.op("ArgMax", scores, axis=0, keepdims=0), sizes)
            parts.append(net.op("Tanh", net.op("Gather", x, indices)))
        return net.op("Sub", *parts)

    return layers


def six_axes(op_type):
    def layers(net, x):
        centres = net.reshape(net.slice(x, {2: range(2)}), (1, 30, 1, 1, 1, 2))
        points = net.op("Mul", net.reshape(x, (1, 30, 4, 3, 4, 2)), centres)
        return net.op("Tanh", net.op(op_type, points, 2.0))

    return layers


def joined_windows(net, x):
    windows = net.op("Tanh", net.reshape(x, (9, 7, 7, 32)))
    y = net.op("Add", net.op("MatMul", windows, net.weight(32, 32) / 5), net.weight(32))
    return net.transpose(net.reshape(y, (3, 3, 7, 224)), [0, 2, 1, 3])


def volume(**settings):
    window = {"kernel_shape": [3] * 3, "strides": [2] * 3, "pads": [1] * 6}
    return one("ConvTranspose", (8, 4, 3, 3, 3), **window, **settings)


def bare_attention(net, x):
    query, keys, values = (
        net.op(op_type, net.reshape(x, (1, *shape(x)))) for op_type in ("Tanh", "Sigmoid", "Relu")
    )
    scores = net.op("MatMul", query, net.transpose(keys, [0, 1, 3, 2]))
    return net.op("MatMul", net.op("Softmax", scores, axis=-1), values)


def shifted_copies(net, x):
    batch, channels, height, width = shape(x)
    planes = []
    for shift in range(1, 7):
        cut = net.slice(x, {3: range(width - shift)})
        cut = net.reshape(cut, (batch, channels, 1, height, width - shift))
        zeros = np.zeros((batch, channels, 1, height, shift), np.float32)
        planes.append(net.op("Concat", zeros, cut, axis=4))
    return net.op("Tanh", net.concat(planes, 2))


def stacked_gate(net, x):
    gate = net.reshape(net.op("Sigmoid", x), (1, 1, 288, 32))
    return net.op("Mul", net.reshape(conv(net, x, 144), (1, 16, 288, 32)), gate)


def half_quantised(net, x):
    def pair(x):
        settings = np.float32(0.05), np.int8(0)
        return net.op("DequantizeLinear", net.op("QuantizeLinear", x, *settings), *settings)

    def in_integers(x):
        stored = (30 * net.weight(16, 16, 1, 1)).astype(np.int8)
        weight = net.op("DequantizeLinear", stored, np.float32(0.005), np.int8(0))
        bias = net.op("DequantizeLinear", np.ones(16, np.int32), np.float32(0.00025), np.int32(0))
        return pair(net.op("Conv", x, weight, bias, kernel_shape=[1, 1]))

    shared = in_integers(pair(x))
    return net.concat([in_integers(shared), net.op("Sigmoid", conv(net, shared))], 1)


def alternate_columns(net, x):
    y = net.op("Add", net.op("MatMul", x, net.weight(16, 8) / 4), net.weight(8))
    head = net.reshape(y, (1, 6, 1, 8))
    even, odd = (net.slice(head, {3: range(first, 8, 2)}) for first in (0, 1))
    return net.op("Sub", net.op("Tanh", even), odd)
