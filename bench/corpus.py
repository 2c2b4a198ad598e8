"""The benchmark's 25 models: their inputs, and where their files are."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import onnx

from npuopt.files import atomic


@dataclass(frozen=True)
class Model:
    """One model. `recipes.py` knows how to make it."""

    name: str
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, int] = field(default_factory=dict)  # Inputs that a deployment fixes.
    is_quantised: bool = False


def _on_images(size: int, names: str) -> list[Model]:
    return [Model(name, {"input": (1, 3, size, size)}) for name in names.split()]


MODELS = {
    model.name: model
    for model in (
        *_on_images(112, "iresnet18"),
        *_on_images(144, "mobilefacenet9"),
        *_on_images(224, "resnet18 mobilenet_v3_small shufflenet_v2 efficientnet_b0 mixnet_s"),
        *_on_images(224, "replk_small convnext_atto convnext_tiny deit_tiny swin_small"),
        *_on_images(256, "mobilevit_xxs"),
        *_on_images(320, "deeplabv3_mbv3 yolov5n_focus yolov8n yolo11n"),
        Model("crnn", {"input": (1, 1, 32, 128)}),
        Model("tcn", {"input": (1, 40, 256)}),
        Model("ppocr_det", {"x": (1, 3, 320, 320)}),
        Model("ppocr_rec", {"x": (1, 3, 48, 320)}),
        Model("ppocr_cls", {"x": (1, 3, 48, 192)}),
        Model("silero_vad", {"input": (1, 576), "state": (2, 1, 128)}, {"sr": 16000}),
        Model("minilm", dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 64))),
        Model("resnet18_qdq", {"input": (1, 3, 224, 224)}, is_quantised=True),
    )
}


def file_of(model: Model, work: Path) -> Path:
    """The exported model, made if need be. Its input shapes are fixed, for every tool alike."""
    path = work / "corpus" / f"{model.name}.onnx"
    if not path.exists():
        import recipes  # Needs PyTorch, which nothing else here does.

        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as draft:
            recipes.write(model, draft)
            _fix_inputs(model, draft)
    return path


def _fix_inputs(model: Model, path: Path) -> None:
    proto = onnx.load(path)
    for value in proto.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, model.shapes.get(value.name, ())):
            dim.dim_value = size
    onnx.save(proto, path)
