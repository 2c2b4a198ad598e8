"""A host part that only decodes is replaced by a decoder, and any other is not."""

import numpy as np
import onnx_ir as ir
import pytest
from text_models import model

from npuopt.codegen.bundle.native import native_decoders
from npuopt.tasks.shipping import field

# Each stride's boxes lie in two outputs, and its scores in a third.
SHAPES = {f"{x}{side}": (1, c, side, side) for side in (6, 4) for x, c in zip("abs", (2, 2, 3))}
JOINED = """c6 = Concat<axis=1>(a6, b6, s6) c4 = Concat<axis=1>(a4, b4, s4)
    f6 = Reshape(c6, flat) f4 = Reshape(c4, flat) all = Concat<axis=2>(f6, f4)"""
TABLES = f"""{JOINED} m = Squeeze(all, zero) t = Transpose(m)
    corners, logits = Split<axis=1>(t, parts) scores = Sigmoid(logits)"""
# As Ultralytics' nms=True: the best class of each row, moved apart by class.
NMS = """best = ReduceMax<axes=[1], keepdims=1>(scores) i = ArgMax<axis=1>(scores)
    class = Cast<to=1>(i) shift = Mul(class, apart) moved = Add(corners, shift)
    b = Unsqueeze(moved, zero) s = Reshape(best, line) k = NonMaxSuppression(b, s, most, iou, least)
    kept = Gather<axis=1>(k, two) rows = Concat<axis=1>(corners, best, class)
    y = Gather(rows, kept)"""
# As YOLO26: the best pairs of a row and a class.
TOP = """every = Reshape(scores, one_axis) best, i = TopK(every, most) row = Div(i, three)
    c = Mod(i, three) class = Cast<to=1>(c) box = Gather(corners, row)
    b = Unsqueeze(best, one) d = Unsqueeze(class, one) y = Concat<axis=1>(box, b, d)"""
WHOLE = {"flat": [1, 7, -1], "zero": [0], "one": [1], "two": 2, "three": 3, "parts": [4, 3]}
WHOLE |= {"line": [1, 1, -1], "one_axis": [-1], "most": [20]}


def host(inputs, body, **weights):
    text = ", ".join(f"float{list(shape)} {name}" for name, shape in inputs.items())
    weights = {name: np.int64(x) for name, x in WHOLE.items()} | weights
    graph = ir.from_proto(model(text, body, **weights)).graph
    for node in graph:
        node.version = 13
    return graph


def boxes(level, **more):
    usual = {"names": None, "input": [48, 48], "bins": 1, "activation": "none", "most": 300}
    usual |= {"background": None, "root": False, "threshold": 0.25, "iou": None, "point_size": 2}
    level = {"unit": [1, 1], "grid": None, **level}
    spec = {"task": "boxes", "outputs": ["y"], "coding": "corners", "prototypes": None}
    return spec | usual | {"levels": [level]} | more


def listed(count):
    places = {"box": (4, 0), "scores": (1, 4), "class": (1, 5)}
    return boxes({"count": count} | {k: field("y", w, 6, start=s) for k, (w, s) in places.items()})


def npu_outputs():
    random, outputs = np.random.default_rng(0), {}
    for side in (6, 4):
        cells = np.mgrid[:side, :side][::-1][None] * 48 / side
        outputs[f"a{side}"] = cells - random.uniform(5, 20, cells.shape)
        outputs[f"b{side}"] = cells + random.uniform(5, 20, cells.shape)
        outputs[f"s{side}"] = np.full((1, 3, side, side), -9)
    return {name: np.float32(array) for name, array in outputs.items()}


def with_nms(body=NMS, apart=999, tables=TABLES):
    settings = {"apart": apart, "iou": [0.5], "least": [0.3]}
    return host(SHAPES, f"{tables} {body}", **{k: np.float32(x) for k, x in settings.items()})


def test_nms_becomes_a_decoder_with_the_hosts_settings():
    (spec,) = native_decoders(with_nms(), [listed(None)], npu_outputs())

    assert (spec["iou"], spec["threshold"], spec["most"]) == (0.5, pytest.approx(0.3), 20)
    assert [x["activation"] for x in spec["levels"]] == ["sigmoid"] * 2 and not spec["every_class"]
    read = [[x[key]["output"] for key in ("box", "box_end", "scores")] for x in spec["levels"]]
    assert read == [["a6", "b6", "s6"], ["a4", "b4", "s4"]]


def test_one_strides_sigmoid_may_be_on_the_host_and_anothers_on_the_npu():
    tables = TABLES.replace("Sigmoid", "Identity").replace("b4, s4", "b4, p4")
    outputs = npu_outputs() | {"s6": np.zeros(SHAPES["s6"], np.float32)}

    (spec,) = native_decoders(
        with_nms(tables=f"p4 = Sigmoid(s4) {tables}"), [listed(None)], outputs
    )

    assert [x.get("activation") for x in spec["levels"]] == [None, "sigmoid"]


def test_a_choice_of_the_best_pairs_counts_a_row_for_every_class():
    (spec,) = native_decoders(host(SHAPES, f"{TABLES} {TOP}"), [listed(20)], npu_outputs())
    assert spec["every_class"] and spec["iou"] is None


def test_layers_that_only_move_data_become_levels():
    level = {"count": 52, "box": field("y", 4, 1, 52), "scores": field("y", 3, 1, 52, 4 * 52)}
    graph = host(SHAPES, f"{JOINED} y = Identity(all)")

    (spec,) = native_decoders(graph, [boxes(level, activation="sigmoid", iou=0.45)], npu_outputs())

    assert [x["count"] for x in spec["levels"]] == [36, 16] and set(spec["outputs"]) == set(SHAPES)


@pytest.mark.parametrize(
    "graph",
    [
        lambda: with_nms(apart=0),  # Its classes suppress each other.
        lambda: with_nms(NMS.replace("(corners, best, class)", "(moved, best, class)")),
    ],
)
def test_a_host_that_gives_other_answers_stays(graph):
    assert native_decoders(graph(), [listed(None)], npu_outputs()) is None


def test_a_softmax_and_an_argmax_need_no_host():
    outputs = {"x": np.random.default_rng(0).normal(size=(1, 5, 4, 6)).astype(np.float32)}
    shapes, usual = {"x": (1, 5, 4, 6)}, {"outputs": ["y"], "names": None}
    classes = {"task": "classes", "activation": "none", "most": 5, **usual}
    masks = {"task": "masks", "rows": 4, "columns": 6, "unit": [1, 1], "threshold": None, **usual}
    masks["scores"] = field("y", 1, 1)

    (best,) = native_decoders(host(shapes, "f = Flatten(x) y = Softmax(f)"), [classes], outputs)
    (maps,) = native_decoders(host(shapes, "y = ArgMax<axis=1>(x)"), [masks], outputs)

    assert (best["outputs"], best["activation"]) == (["x"], "softmax")
    assert maps["scores"] == field("x", 5, 1, 24)
    assert not native_decoders(host(shapes, "f = Flatten(x) y = Tanh(f)"), [classes], outputs)
    assert not native_decoders(host(shapes, "y = ArgMin<axis=1>(x)"), [masks], outputs)
