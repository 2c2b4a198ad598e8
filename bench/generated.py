"""Seeded networks of the kinds that users bring: a few blocks deep, but at their real sizes."""

from __future__ import annotations

import math

import numpy as np
import onnx
from blocks import Net
from onnx_ir import DataType, Value
from recent import RECENT_KINDS

from npuopt.irgraph.query import rank, shape

_PICTURES = ((224, 224), (256, 192), (299, 299), (320, 320), (416, 416), (384, 640), (720, 1280))
_WAVEFORMS = (8000, 15600, 16000, 22050, 24080, 32001, 48000)


def _stem(net: Net, sizes: tuple[int, int]) -> Value:
    if net.chance(0.25):  # Channels last, and scaled in the graph, as from TensorFlow.
        x = net.op("Sub", net.op("Mul", net.input((1, *sizes, 3)), 0.5), 0.1)
        return net.unit(net.transpose(x, [0, 3, 1, 2]), 3, 2)
    return net.unit(net.input((1, net.pick(3, 3, 1), *sizes)), *net.pick((3, 2), (7, 2), (5, 4)))


def _shrunk(net: Net, x: Value, most: int) -> Value:
    while math.prod(shape(x)[2:]) > most:
        x = net.down(x)
    return x


def _summary(net: Net, x: Value) -> list[Value]:
    """Class scores or an embedding, from a map or a line."""
    axes, kind = range(2, rank(x)), net.pick("GlobalAveragePool", "GlobalMaxPool", "mean", "spread")
    if kind.startswith("Global"):
        return _answer(net, net.op("Flatten", net.op(kind, x)))
    mean = net.reduce("ReduceMean", x, axes)
    if kind == "spread":
        variance = net.reduce("ReduceMean", net.op("Pow", net.op("Sub", x, mean), 2.0), axes)
        mean = net.concat([mean, net.op("Sqrt", net.op("Add", variance, 1e-3))], 1)
    return _answer(net, net.reshape(mean, shape(mean)[:2]))


def _answer(net: Net, x: Value) -> list[Value]:
    y, kind = net.dense(x, net.pick(10, 128, 1000, 10450)), net.pick("scores", "chances", "unit")
    if kind == "unit":
        return [net.op("Div", y, net.op("Clip", net.reduce("ReduceL2", y, [-1]), min=1e-3))]
    return [y if kind == "scores" else net.softmax(y, [rank(y) - 1])]


def classifier(net: Net) -> list[Value]:
    x = net.block(_shrunk(net, _stem(net, net.pick(*_PICTURES)), 6400))
    return _summary(net, net.block(_shrunk(net, x, 400)))


def dense_prediction(net: Net) -> list[Value]:
    """Segmentation, depth, heat maps or super-resolution."""
    skip = _shrunk(
        net, _stem(net, net.pick((256, 192), (320, 320), (384, 640), (512, 512))), 20_000
    )
    x = net.up(net.block(net.down(skip)))
    x = net.concat([x, skip], 1) if shape(x)[2:] == shape(skip)[2:] else x
    y = net.layer(net.block(net.unit(x)), net.pick(1, 3, 17, 21))
    y = net.up(y) if net.chance() else y
    if shape(y)[1] > 1 and net.chance(0.3):
        return [net.softmax(y, [1])]
    return [net.transpose(y, [0, 2, 3, 1]) if net.chance(0.3) else net.op("Sigmoid", y)]


def detector(net: Net) -> list[Value]:
    sizes = net.pick((320, 320), (416, 416), (640, 640), (640, 640), (736, 1280))
    maps = [net.unit(net.layer(net.input((1, 3, *sizes)), 8, 5, 4), 3, 2)]
    maps.append(net.block(net.down(maps[0])))
    maps.append(net.down(maps[1]))
    return net.pick(_distribution_head, _anchor_head, _listed_head)(net, maps, net.pick(1, 4, 20))


def _distribution_head(net: Net, maps: list[Value], classes: int) -> list[Value]:
    """As YOLOv8 decodes its boxes, with or without key points."""

    def joined(size: int) -> Value:
        return net.concat([net.op("Reshape", net.layer(x, size), [1, size, -1]) for x in maps], 2)

    sides, count = joined(net.pick(4, 32, 64)), sum(math.prod(shape(x)[2:]) for x in maps)
    if (bins := shape(sides)[1] // 4) > 1:
        rows = net.transpose(net.reshape(sides, (1, 4, bins, count)), [0, 2, 1, 3])
        steps = np.linspace(0, 2, bins, dtype=np.float32).reshape(1, bins, 1, 1)
        sides = net.reshape(net.op("Conv", net.softmax(rows, [1]), steps), (1, 4, count))
    anchors = net.positive(1, 2, count)
    low = net.op("Sub", anchors, net.slice(sides, {1: range(2)}))
    high = net.op("Add", anchors, net.slice(sides, {1: range(2, 4)}))
    boxes = net.concat([net.op("Div", net.op("Add", low, high), 2.0), net.op("Sub", high, low)], 1)
    parts = [net.op("Mul", boxes, net.positive(1, count)), net.op("Sigmoid", joined(classes))]
    if net.chance(0.3):
        points = net.reshape(joined(15), (1, 5, 3, count))
        places = net.op("Add", net.op("Mul", net.slice(points, {2: range(2)}), 2.0), anchors[None])
        seen = net.op("Sigmoid", net.slice(points, {2: range(2, 3)}))
        parts.append(net.reshape(net.concat([places, seen], 2), (1, 15, count)))
    y = net.concat(parts, 1)
    return [net.transpose(y, [0, 2, 1]) if net.chance(0.3) else y]


def _anchor_head(net: Net, maps: list[Value], classes: int) -> list[Value]:
    """As YOLOv5 does."""
    size, rows = classes + 5, []
    for x in maps:
        grid = shape(x)[2:]
        y = net.transpose(net.reshape(net.layer(x, 3 * size), (1, 3, size, *grid)), [0, 1, 3, 4, 2])
        at, box, rest = net.multi("Split", 3, net.op("Sigmoid", y), axis=4, split=[2, 2, size - 4])
        at = net.op("Add", net.op("Mul", at, 2.0), net.positive(1, 3, *grid, 2))
        box = net.op("Mul", net.op("Pow", box, 2.0), net.positive(1, 3, 1, 1, 2))
        rows.append(net.op("Reshape", net.concat([at, box, rest], 4), [1, -1, size]))
    return [net.concat(rows, 1)]


def _listed_head(net: Net, maps: list[Value], classes: int) -> list[Value]:
    """As SSD and RetinaFace do: a row for each anchor."""
    anchors = net.pick(1, 2, 3)

    def joined(size: int) -> Value:
        last = [net.transpose(net.layer(x, anchors * size, 3), [0, 2, 3, 1]) for x in maps]
        return net.concat([net.op("Reshape", x, [1, -1, size]) for x in last], 1)

    boxes, scores = joined(4), net.softmax(joined(classes + 1), [2])
    if net.chance():
        priors = net.positive(1, shape(boxes)[1], 2)
        at, size = (net.slice(boxes, {2: part}) for part in (range(2), range(2, 4)))
        size = net.op("Mul", net.op("Exp", net.op("Mul", size, 0.2)), priors)
        boxes = net.concat([net.op("Add", net.op("Mul", at, 0.1), priors), size], 2)
    return [boxes, scores]


def _token_head(net: Net, x: Value) -> list[Value]:
    kind = net.pick("first", "mean", "query", "each")
    if kind == "each":
        return [net.dense(net.token_norm(x), net.pick(9, 97))]
    if kind == "mean":
        return _answer(net, net.reduce("ReduceMean", x, [1], keep=False))
    if kind == "query":
        x = net.attend(net.constant(net.weight(1, net.pick(1, 8), shape(x)[-1])), x)
    return _answer(net, net.op("Gather", x, np.array(0), axis=1))


def vision_transformer(net: Net) -> list[Value]:
    side, patch = net.pick((224, 16), (224, 14), (256, 16), (384, 16), (224, 32))
    size = net.pick(48, 64, 96, 192)
    x = net.layer(net.input((1, 3, side, side)), size, patch, patch, pads=[0] * 4)
    x = net.transpose(net.op("Reshape", x, [1, size, -1]), [0, 2, 1])
    x = net.concat([net.constant(net.weight(1, 1, size)), x], 1) if net.chance() else x
    return _token_head(net, net.encoder(net.op("Add", x, net.small(*shape(x)))))


def text(net: Net) -> list[Value]:
    length, size = net.pick(32, 77, 128, 256, 512), net.pick(64, 128)
    ids = net.input((1, length), net.pick(np.int64, np.int64, np.int32))
    x = net.op("Gather", net.weight(net.pick(1000, 30522), size), ids)
    is_word = net.op("Not", net.op("Equal", ids, 1))
    places = net.constant(net.small(1, length, size))
    if net.chance(0.3):  # RoBERTa counts its positions.
        count = net.op("CumSum", net.cast(is_word, DataType.INT32), np.array(1))
        places = net.op("Gather", net.small(length + 1, size), net.cast(count, DataType.INT64))
    x = net.token_norm(net.op("Add", x, places))
    if length <= 128 and net.chance(0.25):
        return _token_head(net, net.recurrent(x))
    hidden = net.op("Mul", net.op("Sub", 1.0, net.cast(is_word, DataType.FLOAT)), -20.0)
    causal = net.constant(np.triu(np.full((length, length), -20, np.float32), 1))
    mask = net.pick(None, net.reshape(hidden, (1, 1, 1, length)), causal)
    return _token_head(net, net.encoder(x, mask))


def waveform(net: Net) -> list[Value]:
    length = net.pick(*_WAVEFORMS)
    x = net.input((1, length))
    if net.chance(0.3):  # Pre-emphasis.
        now, before = (net.slice(x, {1: range(start, length - 1 + start)}) for start in (1, 0))
        x = net.op("Sub", now, net.op("Mul", before, 0.97))
    if net.chance(0.2):
        x = net.op("Div", x, net.op("ReduceMax", net.op("Abs", x), keepdims=net.pick(0, 1)))
    x = net.reshape(x, (1, 1, shape(x)[1]))
    if net.chance(0.3):
        return _from_spectrum(net, x)
    x = net.block(net.unit(x, *net.pick((3, 1), (7, 1), (9, 2), (11, 5))))
    if net.chance(0.4):  # Speech enhancement gives a waveform again.
        y = net.layer(net.up(net.down(x)), 1, 7)
        return [net.op("Tanh", net.slice(y, {2: range(2, shape(y)[2] - 2)}))]
    return _summary(net, net.down(x))


def _from_spectrum(net: Net, x: Value) -> list[Value]:
    window, hop = net.pick((400, 160), (512, 256), (256, 64))
    x = net.op("Pad", x, [0, 0, window // 2] * 2, mode="reflect") if net.chance() else x
    real, imaginary = (net.layer(x, 65, window, hop, pads=[0, 0]) for _ in range(2))
    power = net.op("Add", net.op("Pow", real, 2.0), net.op("Pow", imaginary, 2.0))
    bands = net.op("MatMul", net.transpose(power, [0, 2, 1]), net.positive(65, 40) / 65)
    y = net.op("Log", net.op("Clip", bands, min=1e-2))
    if net.chance():
        y = net.op("Max", y, net.op("Sub", net.op("ReduceMax", y, keepdims=0), 2.0))
    if shape(y)[1] <= 200 and net.chance():
        return _token_head(net, net.recurrent(y))
    return _summary(net, net.block(net.unit(net.reshape(y, (1, 1, *shape(y)[1:])), 3, 2)))


def wide_vector(net: Net) -> list[Value]:
    x = net.input((net.pick(1, 1, 4), net.pick(784, 4096, 10000, 20011)))
    size = shape(x)[1]
    x = net.op("Div", net.op("Sub", x, net.small(size)), net.positive(size)) if net.chance() else x
    if net.chance(0.3):
        parts = net.multi("Split", 2, x, axis=1, split=[size - 100, 100])
        return _answer(net, net.concat([net.activation(net.dense(part, 32)) for part in parts], 1))
    x = net.token_norm(x) if net.chance(0.3) else x
    return _answer(net, net.activation(net.dense(x, 64)))


def many_items(net: Net) -> list[Value]:
    """A cloud of points, or a large batch of small patches."""
    if net.chance():
        x = net.input((net.pick(64, 300, 1200), net.pick(1, 3), *net.pick((8, 8), (9, 4))))
        x = net.op("Sub", net.op("Mul", x, 0.5), 0.1) if net.chance() else x
        y = net.op("Flatten", net.down(net.unit(x)))
        return [net.dense(y, 16)]
    count = net.pick(1024, 4096, 10000, 16384)
    x = net.unit(net.transpose(net.input((1, count, net.pick(3, 6))), [0, 2, 1]), 1)
    peak = net.reduce("ReduceMax", x, [2])
    if net.chance():
        return _answer(net, net.reshape(peak, shape(x)[:2]))
    y = net.layer(net.concat([x, net.op("Tile", peak, [1, 1, count])], 1), 13)
    return [net.softmax(net.transpose(y, [0, 2, 1]), [2])]


KINDS = (
    *(classifier, classifier, dense_prediction, detector, detector, vision_transformer, text),
    *(waveform, waveform, wide_vector, many_items),
    *RECENT_KINDS,
)


def network(seed: int) -> tuple[str, onnx.ModelProto]:
    """The kind of network that this seed gives, and the network."""
    net = Net(seed)
    kind = net.pick(*KINDS)
    model = net.finish(*kind(net))
    inputs, outputs = ([x.name for x in each] for each in (model.graph.input, model.graph.output))
    return kind.__name__, onnx.utils.Extractor(model).extract_model(inputs, outputs)
