"""Each C decoder gives its Python twin's answers, in every type and layout of a runtime."""

import json

import ml_dtypes
import numpy as np
import pytest
from c_runner import TEST_SOURCES, echo_bundle, echo_size, lines_of, sanitized, saved, succeed

from npuopt.codegen.bundle.answers import answers_of, as_json
from npuopt.codegen.bundle.self_test import are_alike
from npuopt.frontend.images import Preparation
from npuopt.frontend.pixels import Frame, pixels_of, to_picture
from npuopt.tasks.shipping import field

NAMES = ['say "hi"\\', "猫\n??/", "*/ %s\x01", "", "e", "f"]
# npu_type, and numpy's type or a scale and a zero point.
STORED = {
    "float32": (0, np.float32),
    "float16": (1, np.float16),
    "bfloat16": (2, ml_dtypes.bfloat16),
    "int8": (4, (0.0625, -9, -128, 127)),
    "uint8": (5, (0.0625, 140, 0, 255)),
    "int16": (6, (1 / 1024, 0, -32768, 32767)),
}


def maps(name, first, width, pixels=48):
    return field(name, width, 1, pixels, first * pixels)


def boxes(coding, fields, grid=True, **more):
    cells = {"columns": 8, "stride": 4, "repeats": 1, "offset": 0.5} if grid else None
    levels = [{"count": 48, "unit": [4, 5], "grid": cells} | each for each in fields]
    read = [
        x["output"]
        for each in fields
        for x in each.values()
        if isinstance(x, dict) and "output" in x
    ]
    usual = {"names": NAMES, "input": [32, 24], "bins": 1, "activation": "sigmoid", "most": 300}
    usual |= {"background": None, "root": False, "threshold": 0.6, "iou": 0.3, "point_size": 2}
    outputs = list(dict.fromkeys(read))
    spec = {"task": "boxes", "outputs": outputs, "coding": coding, "prototypes": None}
    return spec | usual | {"levels": levels} | more


def other(task, **spec):
    return {"task": task, "outputs": ["y"], "names": None, "unit": [4, 5], **spec}


MAP = {"y": (1, 40, 6, 8)}
PLAIN = {"box": maps("y", 0, 4), "scores": maps("y", 4, 5)}
ROWS = {"box": field("y", 4, 40), "scores": field("y", 21, 40, start=4)}
TWICE = {"count": 24, "grid": {"columns": 4, "stride": 8, "repeats": 2, "offset": 0}}
CASES = {
    "centres": (MAP, [boxes("centre", [PLAIN], most=7)]),
    "corners without NMS": (MAP, [boxes("corners", [PLAIN], False, iou=None, activation="none")]),
    "rows across the blocks": (MAP, [boxes("distances", [ROWS])]),
    "bins": (
        MAP,
        [boxes("distances", [{"box": maps("y", 0, 16), "scores": maps("y", 16, 20)}], bins=4)],
    ),
    "a background": (MAP, [boxes("log_size", [PLAIN], activation="softmax", background=0)]),
    "a middle background": (MAP, [boxes("log_size", [PLAIN], background=2)]),
    "objectness": (MAP, [boxes("log_size", [PLAIN | {"objectness": maps("y", 9, 1)}], root=True)]),
    "two levels": (MAP, [boxes("log_size", [PLAIN, ROWS | TWICE | {"activation": "none"}])]),
    "every class": (MAP, [boxes("log_size", [PLAIN], every_class=True, background=1)]),
    "more candidates than are compared": (
        {"y": (1, 200, 6, 8)},
        [
            boxes(
                "log_size",
                [PLAIN | {"scores": maps("y", 4, 190)}],
                every_class=True,
                threshold=0.01,
                most=9,
            )
        ],
    ),
    "a box in halves": (
        MAP,
        [boxes("centre", [PLAIN | {"box": maps("y", 20, 2), "box_end": maps("y", 0, 2)}])],
    ),
    "keypoints": (MAP, [boxes("log_size", [PLAIN | {"points": maps("y", 9, 6)}], point_size=3)]),
    "angles": (MAP, [boxes("log_size", [PLAIN | {"angle": maps("y", 9, 1)}])]),
    "a list": (
        {"y": (1, 48, 40)},
        [
            boxes(
                "corners",
                [
                    ROWS
                    | {"scores": field("y", 1, 40, start=4), "class": field("y", 1, 40, start=5)}
                ],
                False,
            )
        ],
    ),
    "two heads": (
        {"y": (1, 6, 1, 1), "z": (1, 3)},
        [
            other("classes", activation="softmax", most=5, names=NAMES),
            other("classes", outputs=["z"], activation="sigmoid", most=5),
        ],
    ),
    "points": (
        MAP,
        [other("points", count=9, x=field("y", 1, 3), y=field("y", 1, 3, start=1), score=None)],
    ),
    "scored points": (
        MAP,
        [other("points", count=9, x=maps("y", 0, 1), y=maps("y", 1, 1), score=maps("y", 2, 1))],
    ),
    "heat maps": (MAP, [other("heatmaps", count=40, columns=8, maps=field("y", 48, 48))]),
    "masks": (MAP, [other("masks", rows=6, columns=8, scores=maps("y", 0, 20), threshold=None)]),
    "one mask": (MAP, [other("masks", rows=6, columns=8, scores=maps("y", 0, 1), threshold=2.0)]),
    "text": (
        MAP,
        [
            other(
                "text",
                steps=48,
                scores=field("y", 6, 6),
                activation="softmax",
                blank=4,
                names=NAMES,
            )
        ],
    ),
    "letters": (MAP, [other("text", steps=48, scores=maps("y", 0, 3), activation="none", blank=0)]),
    "an embedding": ({"y": (1, 20, 1, 1)}, [other("embeddings")]),
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders")
    constants = echo_bundle(folder, [echo_size(*case) for case in CASES.values()])
    return sanitized(folder / "run", constants, TEST_SOURCES / "echo.c")


def as_stored(array, form):
    if not isinstance(form, tuple):
        return array.astype(form).astype(np.float32)
    scale, zero_point, low, high = form
    return ((np.rint(array / scale) + zero_point).clip(low, high) - zero_point) * scale


@pytest.mark.parametrize("case", CASES)
def test_c_gives_pythons_answers(program, tmp_path, case):
    shapes, decoders = CASES[case]
    random = np.random.default_rng(0)
    arrays = [random.normal(-0.5, 1.5, shape).astype(np.float32) for shape in shapes.values()]
    command = [program, *saved(tmp_path, arrays), "--size", list(CASES).index(case)]

    for kind, lanes in [
        *((kind, 0) for kind in STORED),
        ("int8", 16),
        ("float16", 8),
        ("uint8", 1),
    ]:
        number, form = STORED[kind]
        scales = (
            dict(zip(("SCALE", "ZERO_POINT"), map(str, form))) if isinstance(form, tuple) else {}
        )
        (got,) = lines_of(*command, TYPE=str(number), LANES=str(lanes), **scales)

        outputs = {name: as_stored(array, form) for name, array in zip(shapes, arrays)}
        want = json.loads(as_json(answers_of(decoders, outputs)))
        assert want and are_alike(got, want), (kind, lanes, got, want)
        assert [list(x) for x in got] == [list(x) for x in want]


def test_a_threshold_and_an_iou_can_be_given_and_lost_numbers_find_nothing(program, tmp_path):
    array = np.random.default_rng(1).normal(size=MAP["y"]).astype(np.float32)
    files = saved(tmp_path, [array, array * np.nan, array - 50])
    size = list(CASES).index("two levels")

    got = lines_of(program, *files, "--size", size, "--threshold", 0.8, "--iou", 0.05)

    decoders = CASES["two levels"][1]
    want = json.loads(as_json(answers_of(decoders, {"y": array}, 0.8, 0.05)))
    assert 0 < len(want) < len(answers_of(decoders, {"y": array}, 0.8))
    assert are_alike(got, [want, [], []])


def test_answers_and_masks_lie_on_the_frame_and_a_loop_allocates_nothing(tmp_path):
    level = {"box": field("y", 4, 1, 48), "scores": maps("y", 9, 2), "mask": maps("y", 20, 3)}
    specs = [
        boxes("log_size", [level | {"points": maps("y", 30, 4)}], prototypes="y"),
        other(
            "masks", rows=24, columns=32, unit=[1, 1], scores=maps("y", 0, 3, 768), threshold=None
        ),
    ]
    statistics = {"mean": [[[[128.0]]]], "std": [[[[60.0]]]]}
    sizes = [echo_size({"y": (1, 3, 24, 32)}, [x], True, **statistics) for x in specs]
    how = Preparation("bgr", "crop", "opencv", crop_from=28).settings
    sources = echo_bundle(tmp_path, sizes, **how), TEST_SOURCES / "echo.c"
    run = sanitized(tmp_path / "run", *sources)
    loop = sanitized(tmp_path / "loop", *sources, TEST_SOURCES / "loop.c", has_main=True)
    frame = Frame(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8), "rgb")
    (tmp_path / "a.ppm").write_bytes(b"P6 # A remark.\n64 48 255\n" + frame.pixels.tobytes())
    outputs = {"y": (pixels_of(frame, (1, 3, 24, 32), 1, how) - np.float32(128)) / np.float32(60)}

    for size, spec in enumerate(specs):
        mapping = to_picture(frame.size, (32, 24), how)
        want = answers_of([spec], outputs, mapping=mapping, size=frame.size)
        (got,) = lines_of(run, tmp_path / "a.ppm", "--size", size)
        allocations, *masks = succeed(loop, tmp_path, size, input=frame.pixels.tobytes()).split()

        assert are_alike(got, json.loads(as_json(want))) and any(x["mask"].any() for x in want)
        assert masks == [(x["mask"] + np.uint8(ord("0"))).tobytes() for x in want]
        assert int(allocations) == 0
