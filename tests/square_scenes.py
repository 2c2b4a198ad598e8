"""Pictures of coloured squares, and a model whose right answers for them are known."""

import numpy as np
from onnx.shape_inference import infer_shapes
from onnx.utils import Extractor
from PIL import Image
from text_models import model

RED, BLUE = (255, 0, 0), (0, 0, 255)


def square_finder(outputs=("y",)):
    """y finds red and blue squares, y1 is their commoner colour, and y2 their order as text."""
    tints = np.float32([[20, -20, 0], [0, -20, 20]])
    rows, columns = np.mgrid[:8, :8].reshape(2, -1)
    finds = np.vstack([np.full((4, 3), 0.01, np.float32), tints]).reshape(6, 3, 1, 1)
    reads = np.zeros((40, 3, 8, 1), np.float32)
    reads[1:3] = tints[:, :, None, None]
    whole = model(
        "float[1,3,64,64] x",
        """p = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
        c = Conv(p, finds, floors) f = Reshape(c, flat) offsets, logits = Split<axis=1>(f, parts)
        boxes = Add(offsets, anchors) scores = Sigmoid(logits) y = Concat<axis=1>(boxes, scores)
        g = GlobalAveragePool(p) v = Flatten(g) votes = Gemm<transB=1>(v, counts)
        y1 = Softmax(votes) l = Conv(p, reads, blank) m = Reshape(l, line)
        t = Transpose<perm=[0,2,1]>(m) y2 = Softmax(t)""",
        finds=finds,
        floors=np.float32([0, 0, 0, 0, -12, -12]),
        flat=np.int64([1, 6, 64]),
        parts=np.int64([4, 2]),
        anchors=np.float32([[8 * columns + 4, 8 * rows + 4, [8] * 64, [8] * 64]]),
        counts=8 * np.vstack([tints, np.zeros(3, np.float32)]),
        reads=reads,
        blank=np.float32([10] + [0] * 39),
        line=np.int64([1, 40, 8]),
    )
    return Extractor(infer_shapes(whole)).extract_model(["x"], list(outputs))


def scene(*squares):
    pixels = np.full((128, 256, 3), 100, np.uint8)
    for column, row, colour in squares:
        pixels[32 * row : 32 * row + 32, 32 * column : 32 * column + 32] = colour
    return Image.fromarray(pixels)


def write_scenes(folder):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for index in range(24):
        colours = [RED, BLUE, (RED, BLUE)[index % 2]]
        squares = zip(random.permutation(8), random.integers(4, size=3), colours)
        scene(*squares).save(folder / f"{index}.png")
