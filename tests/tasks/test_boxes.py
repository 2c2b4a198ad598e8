"""Each detector's layout gives the same objects, and loses the same when they change."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from task_models import SIDE, kinds, losses, normal, shipped, softmax, tasks_of, verdicts

STRIDES = (8, 16, 32)


def cells(anchors):
    """The column, row and stride of each anchor."""
    rows = [
        (x, y, s)
        for s, n in anchors.items()
        for y, x in np.ndindex(SIDE // s, SIDE // s)
        for _ in range(n)
    ]
    return np.array(rows, float)


@dataclass(frozen=True)
class Scene:
    """An object of each class, in the cell of stride 8 at `places`."""

    places: np.ndarray
    shift: float = 0
    scores: tuple = (0.9, 0.8, 0.85)

    @classmethod
    def draw(cls, seed):
        return cls(
            np.random.default_rng(seed).permutation([[1, 1], [5, 1], [1, 5], [5, 5], [3, 3]])[:3]
        )

    @property
    def corners(self):
        return np.tile(8 * self.places + [self.shift, 0], 2) + np.array([-2, -3, 10, 11])

    def dense(self, anchors=None, classes=3):
        """Cells, corners and scores, for every anchor."""
        grid = cells(anchors or dict.fromkeys(STRIDES, 1))
        corners = (np.tile(grid[:, :2], 2) + np.array([-0.5, -0.5, 1.5, 1.5])) * grid[:, 2:]
        scores = np.full((len(grid), classes), 0.01)
        for index, place in enumerate(self.places):
            row = np.flatnonzero((grid == [*place, 8]).all(axis=1))[0]
            corners[row], scores[row, index % classes] = self.corners[index], self.scores[index]
        return grid, corners, scores


def centred(corners):
    return np.hstack([corners[:, :2] + corners[:, 2:], 2 * (corners[:, 2:] - corners[:, :2])]) / 2


def offsets(grid, corners):
    boxes = centred(corners) / grid[:, 2:]
    return np.hstack([boxes[:, :2] - grid[:, :2], np.log(boxes[:, 2:])])


def distances(grid, corners, offset):
    return (corners / grid[:, 2:] - np.tile(grid[:, :2] + offset, 2)) * [-1, -1, 1, 1]


def binned(lengths, bins):
    weights = (1 - np.abs(lengths.clip(0)[..., None] - np.arange(bins))).clip(1e-6)
    return np.log(weights).reshape(len(lengths), -1) + 13


def logit(scores):
    return np.log(scores / (1 - scores))


def with_objectness(scores):
    best = scores.max(axis=1, keepdims=True)
    return np.hstack([best, scores / best])


def by_stride(grid, as_maps=False, **tables):
    found = {}
    for stride in STRIDES:
        for name, table in tables.items():
            rows = table[grid[:, 2] == stride]
            side = SIDE // stride
            found[f"{name}_{stride}"] = rows.T.reshape(-1, side, side) if as_maps else rows
    return found


def listed(scene):
    return np.column_stack([scene.corners, scene.scores, range(3)])


def layout(name, scene):
    grid, corners, scores = scene.dense()
    match name:
        case "yolov8":
            return {"y": np.hstack([centred(corners), scores]).T}
        case "yolov5":
            _, corners, scores = scene.dense(dict.fromkeys(STRIDES, 3))
            return {"y": np.hstack([centred(corners), with_objectness(scores)])}
        case "yolox":
            return {"y": np.hstack([offsets(grid, corners), with_objectness(scores)])}
        case "rt-detr":
            return {"y": np.hstack([centred(corners) / SIDE, scores])[:64]}
        case "padded list":
            return {"y": np.vstack([listed(scene), np.zeros((97, 6))])}
        case "three lists":
            return {
                "boxes": scene.corners,
                "scores": np.array(scene.scores),
                "labels": np.arange(3),
            }
        case "ssd":
            background = 1 - scores.sum(axis=1, keepdims=True)
            return {"scores": np.hstack([background, scores]), "boxes": corners / SIDE}
        case "detr":
            logits = np.log(np.hstack([scores, 1 - scores.sum(axis=1, keepdims=True)])) + 5
            return {"logits": logits, "pred_boxes": centred(corners) / SIDE}
        case "nanodet":
            return by_stride(grid, cls=scores, box=binned(distances(grid, corners, 0.5), 8))
        case "nanodet-plus":
            return {"y": np.hstack([scores, binned(distances(grid, corners, 0), 8)])}
        case "yolov8 in maps":
            box, total = binned(distances(grid, corners, 0.5), 16), scores.sum(axis=1)[:, None]
            return by_stride(grid, True, box=box, cls=scores, total=total)
        case "yolov8 heads":
            box = binned(distances(grid, corners, 0.5), 16)
            return by_stride(grid, True, head=np.hstack([box, logit(scores)]))
        case "yolox heads":
            head = np.hstack([offsets(grid, corners), with_objectness(scores)])
            return by_stride(grid, True, head=head)
        case "yunet":
            best, box = scores.max(axis=1, keepdims=True), offsets(grid, corners)
            return by_stride(grid, cls=best**0.5, obj=best**1.5, bbox=box)
        case "scrfd":
            grid, corners, scores = scene.dense(dict.fromkeys(STRIDES, 2), 1)
            return by_stride(grid, score=scores, bbox=distances(grid, corners, 0))
        case "blazeface":
            grid, corners, scores = scene.dense({8: 2, 16: 6}, 1)
            box = centred(corners) - np.pad((grid[:, :2] + 0.5) * grid[:, 2:], ((0, 0), (0, 2)))
            return {"regressors": np.hstack([box, box]), "classificators": logit(scores)}


ONE_CLASS = ("yunet", "scrfd", "blazeface")
RAW = {"detr": "Gemm", "blazeface": "Conv Concat", "yolov8 heads": "Conv Concat"}
ENDINGS = RAW | dict.fromkeys(("padded list", "three lists"), "Conv Sigmoid TopK Gather")
LAYOUTS = [
    *("yolov8", "yolov5", "yolox", "rt-detr", "ssd", "nanodet", "nanodet-plus", "yolov8 in maps"),
    *("yolox heads", "yunet", "scrfd", *ENDINGS),
]
SCENES = [Scene.draw(seed) for seed in range(16)]


def outputs(name, scenes=SCENES, **changes):
    found = (layout(name, replace(scene, **changes)) for scene in scenes)
    return [
        {k: x[None].astype(int if k == "labels" else "f") for k, x in each.items()}
        for each in found
    ]


def detector(name, reference, **settings):
    return tasks_of(reference, ENDINGS.get(name, "Conv Sigmoid Concat"), **settings)


@pytest.mark.parametrize("made_up", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_objects_in_the_pictures_pixels(name, made_up):
    reference = outputs(name)
    seen = outputs(name, SCENES[:2], scores=(0.02,) * 3) if made_up else reference
    answers = shipped(detector(name, seen, made_up=made_up), reference[0], (2, 10, 3, 20))

    order = [0, 2, 1]
    assert [x["class"] for x in answers] == ([0] * 3 if name in ONE_CLASS else order)
    assert [x["score"] for x in answers] == pytest.approx([0.9, 0.85, 0.8], abs=1e-3)
    want = SCENES[0].corners[order] * [2, 3, 2, 3] + [10, 20, 10, 20]
    np.testing.assert_allclose([x["box"] for x in answers], want, atol=0.01)


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_loses_what_moved_or_vanished(name):
    tasks = detector(name, reference := outputs(name))
    assert set(kinds(tasks)) == {"boxes"}

    changes = [{"shift": 0.5}, {"scores": (0.9, 0.8, 0.05)}, {"shift": 9}]
    found = [losses(tasks, reference, outputs(name, **each))[0] for each in changes]
    assert [x.verdict for x in found] == ["good", "lost", "lost"]
    assert [x.points for x in found[:2]] == pytest.approx([0, 20], abs=1) and found[2].points > 60
    slight, great = (tasks.divergence(reference[0], outputs(name, shift=x)[0]) for x in (0.5, 2))
    assert 0 < 4 * slight < great


def headed(name, extra):
    """YOLOv8's rows, or its list after NMS, with more columns."""
    found = outputs(name)
    for seed, each in enumerate(found):
        rows = each["y"][0].T if name == "yolov8" else each["y"][0]
        rows = np.hstack([rows, np.broadcast_to(extra(seed), (len(rows), len(extra(seed))))])
        each["y"] = np.float32(rows.T if name == "yolov8" else rows)[None]
    return found


@pytest.mark.parametrize("name", ["yolov8", "padded list"])
def test_ruined_points_lose_their_object(name):
    reference, near, far = (headed(name, lambda _, x=x: [20 + x, 30, 0.9] * 4) for x in (0, 0.3, 6))
    tasks = detector(name, reference)

    assert np.allclose(shipped(tasks, reference[0])[0]["points"], [[20, 30, 0.9]] * 4)
    assert [verdicts(tasks, reference, x) for x in (near, far)] == [{"good"}, {"lost"}]


@pytest.mark.parametrize("name", ["yolov8", "padded list"])
def test_ruined_masks_lose_their_object(name):
    reference = headed(name, lambda seed: 3 * normal(seed, 8))
    for seed, each in enumerate(reference):
        each["prototypes"] = normal(seed, 1, 8, 16, 16)
    tasks = detector(name, reference)

    best = shipped(tasks, reference[0])[0]
    want = np.tensordot(normal(0, 8), reference[0]["prototypes"][0], 1) > 0
    left, top, right, bottom = np.ceil(np.array(best["box"]) / 4).astype(int)
    assert best["mask"].sum() == want[top:bottom, left:right].sum() > 0
    flipped = [each | {"prototypes": -each["prototypes"]} for each in reference]
    assert kinds(tasks) == ["boxes"] and verdicts(tasks, reference, flipped) == {"lost"}


def test_a_turned_box_is_matched_by_its_angle():
    def turned(angle):
        found = headed("yolov8", lambda _: [angle])
        for each in found:
            each["y"][0, 2] *= 3
        return found

    tasks = detector("yolov8", reference := turned(0.5), task="obb")
    assert shipped(tasks, reference[0])[0]["angle"] == 0.5
    assert [verdicts(tasks, reference, turned(x)) for x in (0.52, 2)] == [{"good"}, {"lost"}]


def test_anchors_of_unknown_size_are_measured_and_not_decoded():
    def raw(seed, error):
        logits = (
            np.tile([4, -4], (1, 100, 1)) * np.where(np.arange(100) % 30 == seed, -1, 1)[:, None]
        )
        return {"loc": normal(seed, 1, 100, 4) + error, "conf": softmax(np.float32(logits))}

    reference, near, far = ([raw(seed, x) for seed in range(16)] for x in (0, 0.1, 5))
    tasks = tasks_of(reference, "Conv Softmax")
    assert kinds(tasks) == ["boxes"] and not tasks.decoders
    assert [verdicts(tasks, reference, x) for x in (near, far)] == [{"good"}, {"lost"}]


def test_one_map_of_raw_boxes_is_measured():
    def head(scene, shift):
        grid, _, scores = scene.dense({8: 1})
        best, box = scores.max(axis=1, keepdims=True), np.tile([shift, 0, -2, -2], (len(grid), 1))
        return {"y": np.float32(np.hstack([best, box, softmax(9 * scores)])).T.reshape(1, 8, 8, 8)}

    reference, near, far = ([head(scene, x) for scene in SCENES] for x in (0, 0.05, 2))
    tasks = tasks_of(reference, "Conv Softmax Concat")
    assert kinds(tasks) == ["boxes"]
    assert [verdicts(tasks, reference, x) for x in (near, far)] == [{"good"}, {"lost"}]


def test_a_list_may_change_its_length():
    reference = [
        {"y": np.float32(listed(scene))[: 2 + seed % 2]} for seed, scene in enumerate(SCENES)
    ]
    tasks = tasks_of(reference, "Conv NonMaxSuppression Gather")

    assert shipped(tasks, {"y": np.zeros((0, 6), "f")}) == []
    (loss,) = losses(tasks, reference, [{"y": each["y"][:2]} for each in reference])
    assert loss.points == pytest.approx(100 * 8 / 72)


def test_names_come_from_the_metadata_and_raw_logits_need_a_small_range():
    tasks = detector("yolov8", reference := outputs("yolov8"), names="{0: 'cat', 1: 'b', 2: 'c'}")
    assert shipped(tasks, reference[0])[0]["name"] == "cat" and not tasks.needed
    assert detector("blazeface", outputs("blazeface")).needed == {"classificators": (-8, 8)}


@pytest.mark.parametrize("name", ["yolov8", "padded list", "three lists"])
def test_samples_without_objects_settle_a_float_build_only(name):
    tasks = detector(name, empty := outputs(name, scores=(0.02,) * 3))

    (loss,) = losses(tasks, empty, empty)
    assert loss.verdict == "unknown" and "finds no object" in loss.why
    assert verdicts(tasks, empty, empty, calibrated=False) == {"good"}
    assert "lost" in verdicts(tasks, empty, outputs(name), calibrated=False)


def test_a_text_recogniser_is_no_detector():
    reference = [{"y": softmax(9 * normal(seed, 1, 40, 500))} for seed in range(8)]
    assert "boxes" not in kinds(tasks_of(reference, "MatMul Softmax"))
