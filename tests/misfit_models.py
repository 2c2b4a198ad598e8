"""Small models with a head, a tail or a middle that does not suit an NPU."""

import numpy as np
from compiler_graphs import conv, model_of, node, normal, run

PICTURE = {"x": normal(1, 3, 12, 12)}


def backbone(source="x", result="features", channels=16):
    """Two Convs. Returns the nodes and their weights."""
    nodes = [
        conv(source, "w1", "stem", "stem_conv", 3),
        node("Relu", ["stem"], ["active"], "stem_relu"),
        conv("active", "w2", result, "head_conv"),
    ]
    weights = {"w1": normal(16, 3, 3, 3, seed=1) / 5, "w2": normal(channels, 16, 1, 1, seed=2) / 4}
    return nodes, weights


def with_tail(tail, outputs, weights=None, opset=13, channels=16, feeds=PICTURE):
    """`tail` reads "features", which is [1, channels, 10, 10]."""
    nodes, own = backbone(channels=channels)
    return model_of([*nodes, *tail], feeds, outputs, own | (weights or {}), opset)


def unsized(model, name):
    """Declare that the sizes of an output depend on the data."""
    output = next(value for value in model.graph.output if value.name == name)
    for axis, dim in enumerate(output.type.tensor_type.shape.dim):
        dim.dim_param = f"{name}_{axis}"
    return model


def nms_detector(most=20):
    tail = [
        node("Reshape", ["features", "rows"], ["flat"]),
        node("Sigmoid", ["flat"], ["unit"]),
        node("Split", ["unit", "sizes"], ["corners", "scores"], axis=1),
        node("Transpose", ["corners"], ["boxes"], perm=[0, 2, 1]),
        node("NonMaxSuppression", ["boxes", "scores", "most", "iou"], ["kept"], "nms"),
    ]
    weights = {
        "rows": np.array([1, 6, 100]),
        "sizes": np.array([4, 2]),
        "most": np.array([most]),
        "iou": np.float32([0.5]),
    }
    return unsized(with_tail(tail, ["kept", "boxes"], weights, channels=6), "kept")


def boxes_and_scores(box_scale=640.0, after=(), bias=0.0):
    """A head like YOLO's: four channels of boxes and twelve of scores, joined as "joined"."""
    tail = [
        node("Split", ["features", "sizes"], ["corners", "classes"], axis=1),
        node("Sigmoid", ["corners"], ["fractions"]),
        node("Mul", ["fractions", "side"], ["boxes"]),
        node("Add", ["classes", "bias"], ["logits"]),
        node("Sigmoid", ["logits"], ["scores"]),
        node("Concat", ["boxes", "scores"], ["joined"], "join", axis=1),
        *after,
    ]
    weights = {"sizes": np.array([4, 12]), "side": np.float32(box_scale), "bias": np.float32(bias)}
    weights |= {"w3": normal(64, 16, 3, 3, seed=3)} if after else {}
    return with_tail(tail, [tail[-1].output[0]], weights)


def with_front_end(tail=(), outputs=("features",)):
    nodes, weights = backbone("angles")
    front = [node("Atan", ["x"], ["angles"], "front")]
    return model_of([*front, *nodes, *tail], PICTURE, outputs, weights | {"k": np.array([3])})


def with_middle():
    tail = [node("Atan", ["features"], ["bent"], "bend"), conv("bent", "w3", "y", "last_conv")]
    return with_tail(tail, ["y"], {"w3": normal(32, 16, 1, 1, seed=3)})


def run_chain(models, feeds):
    """As a user would: each part takes what it needs by name, and the last gives the outputs."""
    known = dict(feeds)
    for model in filter(None, models):
        results = run(model, {value.name: known[value.name] for value in model.graph.input})
        known = results | known  # onnxruntime 1.23 needs an input that it hands on to stay alive.
    return {name: known[name] for name in results}
