"""Small models written in ONNX's text syntax."""

import re

import numpy as np
import onnx

from npuopt.irgraph.store import ir_version_for


def model(inputs, body, opset=13, outputs=None, **weights):
    """`body` over `inputs`. Unless `outputs` declares them, they are the tensors y, y1, y2, ...

    A weight is its data, or a tuple: the shape of seeded numbers from 0.5 to 2.
    """
    names = sorted(set(re.findall(r"\by\d?\b", body)))
    imports = f'"": {opset}' + (', "acme": 1' if "acme." in body else "")
    proto = onnx.parser.parse_model(
        f"<ir_version: {min(10, ir_version_for(opset))}, opset_import: [{imports}]>"
        f" model ({inputs}) => ({outputs or ', '.join(names)}) {{ {body} }}"
    )
    random = np.random.default_rng(0)
    for name, data in weights.items():
        if re.search(rf"\b{name}\b", body):
            proto.graph.initializer.append(onnx.numpy_helper.from_array(_array(data, random), name))
    if outputs is None:
        proto = onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True)
        del proto.graph.value_info[:]
    return proto


def _array(data, random):
    if isinstance(data, tuple):
        return np.asarray(random.uniform(0.5, 2, data), np.float32)
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    array = np.asarray(data)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def attribute(node, name, default=None):
    found = [onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name]
    return found[0] if found else default


def opset_of(proto):
    return next(entry.version for entry in proto.opset_import if not entry.domain)
