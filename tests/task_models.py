"""Outputs of known meaning, and graphs that show recognition only their last operators."""

import json

import numpy as np
import onnx_ir as ir

from npuopt.tasks import Limits, decode, decoder_source, recognise

SIDE = 64
PICTURE = (1, 3, SIDE, SIDE)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.clip(x, -80, 80)))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def outline(
    output_names, ending="Conv", shape=PICTURE, dtype=ir.DataType.FLOAT, more=(), **metadata
):
    """A model whose every output comes from the operators of `ending`, in that order."""
    inputs = [ir.val(name, dtype, shape) for name in ("x", *more)]
    nodes, outputs = [], []
    for name in output_names:
        value = inputs[0]
        for op_type in ending.split():
            nodes.append(ir.node(op_type, [value]))
            value = nodes[-1].outputs[0]
        value.name = name
        outputs.append(value)
    graph = ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": 17})
    return ir.Model(graph, ir_version=8, metadata_props=metadata)


def tasks_of(reference, ending="Conv", wanted=None, made_up=False, **settings):
    return recognise(outline(reference[0], ending, **settings), reference, wanted, made_up=made_up)


def kinds(tasks):
    return [task.name for task in tasks.active]


def losses(tasks, reference, other, limits=None, **settings):
    return tasks.measure(zip(reference, other), limits or Limits(), **settings)


def verdicts(tasks, reference, other, **settings):
    return {loss.verdict for loss in losses(tasks, reference, other, **settings)}


def noisy(reference, size):
    """With an error of this share of each output's spread."""
    return [
        {name: x + size * x.std() * normal(999 + seed, *x.shape) for name, x in each.items()}
        for seed, each in enumerate(reference)
    ]


def shipped(tasks, outputs, *place):
    """The answers by the text that a bundle gets, which must be those of the package itself."""
    runner = {"np": np}
    exec(decoder_source(), runner)
    answers = runner["decode"](json.loads(json.dumps(tasks.decoders)), outputs, *place)
    np.testing.assert_equal(answers, decode(tasks.decoders, outputs, *place))
    json.dumps([{key: x for key, x in each.items() if key != "mask"} for each in answers])
    return answers
