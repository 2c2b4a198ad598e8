"""Recognising, decoding and measuring every task but boxes."""

import ast
from itertools import groupby

import numpy as np
import onnx_ir as ir
import pytest
from task_models import (
    SIDE,
    kinds,
    losses,
    noisy,
    normal,
    outline,
    shipped,
    sigmoid,
    softmax,
    tasks_of,
    verdicts,
)

import npuopt
from npuopt.tasks import decoder_source, recognise

TOKENS = {"shape": (1, 12), "dtype": ir.DataType.INT64}
FACE = 32 + 10 * normal(77, 20, 2)


def smooth(seed, channels):
    return normal(seed, 1, channels, 4, 4).repeat(16, 2).repeat(16, 3)


def face(seed):
    turn, shift = np.eye(2) + 0.1 * normal(seed, 2, 2), 4 * normal(seed + 100, 2)
    return np.float32((FACE - 32) @ turn + 32 + shift).reshape(1, 40)


def joints(seed):
    return np.random.default_rng(seed).integers(2, 14, (5, 2))


def heat(seed):
    y, x = np.mgrid[:16, :16]
    return np.float32([[np.exp(-((x - a) ** 2 + (y - b) ** 2) / 4) for a, b in joints(seed)]])


def line(seed, count=6):
    """Logits of 16 steps: letters, of which some lead narrowly, between blanks."""
    random, logits = np.random.default_rng(seed), normal(seed, 1, 16, 30) / 4
    logits[0, :, 0] += 10
    steps = 2 * np.arange(count) + 1
    logits[0, steps, random.integers(1, 30, count)] += random.uniform(12, 18, count)
    return logits


def winner(seed):
    return normal(seed, 1, 100) + 9 * (np.arange(100) == seed).astype("f")


CASES = {
    "softmax": ("classes", "y", "Gemm Softmax", lambda seed: softmax(4 * normal(seed, 1, 128))),
    "logits": ("classes", "logits", "Gemm", lambda seed: 4 * normal(seed, 1, 10)),
    "small logits": ("classes", "logits", "Gemm", lambda seed: normal(seed, 1, 10) / 100),
    "one winner": ("classes", "y", "Gemm", winner),
    "features": (
        "embeddings",
        "features",
        "Conv Relu GlobalAveragePool",
        lambda seed: normal(seed, 1, 100),
    ),
    "vector": ("identities", "y", "Gemm", lambda seed: normal(seed, 1, 128)),
    "regions": ("masks", "y", "Conv", lambda seed: 9 * smooth(seed, 5)),
    "channels last": ("masks", "y", "Conv", lambda seed: 9 * smooth(seed, 5).transpose(0, 2, 3, 1)),
    "one mask": ("masks", "y", "Conv Sigmoid", lambda seed: sigmoid(20 * smooth(seed, 1))),
    "tags": ("tokens", "logits", "MatMul", lambda seed: 4 * normal(seed, 1, 40, 9)),
    "states": ("hidden", "last_hidden_state", "Add", lambda seed: normal(seed, 1, 12, 64)),
    "landmarks": ("points", "y", "Gemm", face),
    "joints": ("heatmaps", "y", "Conv", heat),
    "ctc": ("text", "y", "MatMul", line),
    "picture": ("pictures", "y", "Conv", lambda seed: smooth(seed, 3)),
}


def case(name, count=64, **settings):
    _, output, ending, make = CASES[name]
    reference = [{output: make(seed)} for seed in range(count)]
    return tasks_of(reference, ending, **settings), reference


@pytest.mark.parametrize("name", CASES)
def test_sixteen_samples_pass_a_small_error_and_fail_answers_that_say_nothing(name):
    tasks, reference = case(name)
    held, (output,) = reference[:16], reference[0]
    mean = np.mean([x[output] for x in reference], axis=0)

    assert kinds(tasks)[0] == CASES[name][0] and tasks.outputs == [output]
    assert losses(tasks, held, held)[0].points == 0
    assert verdicts(tasks, held, noisy(held, 0.005)) == {"good"}
    assert verdicts(tasks, held[:2], noisy(held, 0.001), calibrated=False) == {"good"}
    for ruined in ([{output: mean}] * 16, [{output: 0 * mean}] * 16, reference[16:]):
        assert losses(tasks, held, ruined)[0].verdict == "lost"
    slight, great = (tasks.divergence(held[0], noisy(held, x)[0]) for x in (0.01, 0.1))
    assert 0 < 5 * slight < great


def test_the_decoders_are_text_for_old_pythons_and_give_answers():
    ast.parse(decoder_source(), feature_version=(3, 6))

    def answers(name, *place, **settings):
        tasks, reference = case(name, 16, **settings)
        return shipped(tasks, reference[3], *place)

    best = answers("one winner", names=str([f"n{x}" for x in range(100)]))
    assert len(best) == 5 and (best[0]["class"], best[0]["name"]) == (3, "n3")
    assert best[0]["score"] == pytest.approx(softmax(winner(3)).max())
    points = [x["point"] for x in answers("landmarks", (2, 1, 2, 1))]
    np.testing.assert_allclose(points, 2 * face(3).reshape(-1, 2) + 1, rtol=1e-6)
    np.testing.assert_allclose([x["point"] for x in answers("joints")], 4 * joints(3) + 2)
    (mask,) = answers("one mask")
    np.testing.assert_array_equal(mask["mask"], smooth(3, 1)[0, 0] > 0)
    for each in answers("channels last"):
        np.testing.assert_array_equal(each["mask"], smooth(3, 5)[0].argmax(0) == each["class"])
    assert np.linalg.norm(answers("vector")[0]["embedding"]) == pytest.approx(1)
    letters = "abcdefghijklmnopqrstuvwxyz12"
    (text,) = answers("ctc", character="\n".join(letters))
    assert text["text"] == "".join(f"_{letters} "[x] for x in line(3)[0, 1:13:2].argmax(1))


def test_the_expected_loss_of_top_1_is_what_labels_would_show():
    logits = normal(0, 20_000, 50) * 6 - 10
    other = logits + 1.5 * normal(1, 20_000, 50)
    chances = softmax(logits.astype(float))
    labels = (chances.cumsum(axis=1) > np.random.default_rng(2).random((20_000, 1))).argmax(axis=1)
    truth = 100 * (np.mean(logits.argmax(1) == labels) - np.mean(other.argmax(1) == labels))
    reference, got = ([{"logits": row[None]} for row in x[:64]] for x in (logits, other))

    (loss,) = losses(tasks_of(reference, "Gemm"), reference[:16], got)
    assert truth > 3 and abs(loss.points - truth) < loss.margin < truth


def test_the_expected_loss_of_lines_is_what_many_lines_show():
    def text(outputs):
        return [letter for letter, _ in groupby(outputs["y"][0].argmax(axis=1)) if letter]

    reference = [{"y": line(seed)} for seed in range(600)]
    other = [{"y": x["y"] + normal(seed + 999, 1, 16, 30)} for seed, x in enumerate(reference)]
    truth = 100 * np.mean([text(a) != text(b) for a, b in zip(reference, other)])

    (loss,) = losses(tasks_of(reference[:64], "MatMul"), reference[:32], other)
    assert truth > 3 and abs(loss.points - truth) < loss.margin < 6


def test_tied_scores_are_not_the_same_class():
    tasks, reference = case("logits")
    (loss,) = losses(tasks, reference, [{"logits": np.zeros((1, 10), "f")}] * 64)
    assert loss.figures[0].value == 100 * np.mean([x["logits"].argmax() == 0 for x in reference])


def test_labels_decide_where_they_prove_a_greater_loss():
    reference = [{"logits": np.float32([[0.01, 0, -9 - seed]])} for seed in range(32)]
    other = [{"logits": x["logits"][:, [1, 0, 2]]} for x in reference]
    (loss,) = losses(tasks_of(reference, "Gemm", "classes"), reference, other, labels=[0] * 32)
    assert (loss.points, loss.verdict) == (100, "lost") and "top-1 in floats 100.0" in str(loss)


def test_each_head_and_each_leftover_output_is_judged():
    shapes = {"age_logits": 8, "mood_logits": 5, "weight": 1}
    reference = [{k: 5 * normal(seed + n, 1, n) for k, n in shapes.items()} for seed in range(32)]
    tasks = tasks_of(reference, "Gemm")

    assert {x["output"] for x in shipped(tasks, reference[0])} == {"age_logits", "mood_logits"}
    for name in shapes:
        found = losses(tasks, reference, [x | {name: -x[name]} for x in reference])
        assert [x.outputs for x in found if x.verdict != "good"] == [[name]]


@pytest.mark.parametrize("dtype", ["f", bool, int])
def test_a_small_mask_that_is_erased_is_a_total_loss(dtype):
    masks = np.zeros((16, 1, 1, SIDE, SIDE), dtype)
    for seed, mask in enumerate(masks):
        mask[..., seed : seed + 9, 20:30] = 1
    reference, empty = ([{"y": x} for x in each] for each in (masks, np.zeros_like(masks)))
    for ending in ("Conv Sigmoid", "Conv Sigmoid Greater"):
        assert losses(tasks_of(reference, ending), reference, empty)[0].points == 100


def test_whole_numbers_need_enough_samples_unless_nothing_was_calibrated():
    reference = [{"label": np.array([seed % 7])} for seed in range(64)]
    tasks = tasks_of(reference, "Gemm ArgMax")

    assert verdicts(tasks, reference[:16], reference) == {"unknown"}
    assert verdicts(tasks, reference, reference) == {"good"}
    assert verdicts(tasks, reference[:2], reference, calibrated=False) == {"good"}
    assert verdicts(tasks, reference[:16], reference[1:]) == {"lost"}


@pytest.mark.parametrize(("name", "task"), [("last_hidden_state", "hidden"), ("logits", "tokens")])
def test_padding_does_not_count(name, task):
    is_real = np.arange(12) < 5
    mask = {"attention_mask": is_real[None].astype(int)}
    reference = [{name: 4 * normal(seed, 1, 12, 64), **mask} for seed in range(32)]
    tasks = recognise(outline([name], "MatMul", more=list(mask), **TOKENS), reference)

    assert kinds(tasks) == [task]
    for kept, verdict in ((is_real, "good"), (np.arange(12) != 2, "lost")):
        other = [{name: x[name] * np.where(kept, 1, -1)[:, None]} for x in reference]
        assert verdicts(tasks, reference, other) == {verdict}


def test_a_step_of_a_language_model_gives_a_token_and_a_cache():
    shapes = {"logits": (1, 1, 2000), "present.0.key": (1, 2, 12, 16)}
    reference = [{k: normal(seed, *x) for k, x in shapes.items()} for seed in range(8)]
    assert kinds(tasks_of(reference, "MatMul", **TOKENS)) == ["tokens", "hidden"]


@pytest.mark.parametrize(("error", "verdict"), [(0.01, "good"), (0.3, "lost")])
def test_a_step_of_a_speech_decoder_counts_close_calls_that_its_samples_lack(error, verdict):
    leads = np.linspace(1, 12, 64)
    steps = [normal(seed, 1, 1, 2000) / 4 for seed in range(64)]
    for step, lead in zip(steps, leads):
        step[0, 0, :2] = 9 + lead, 9
    reference = [{"logits": step} for step in steps]
    other = [{"logits": x + error * normal(99 + at, 1, 1, 2000)} for at, x in enumerate(steps)]
    alone, decoder = (
        recognise(outline(["logits"], "MatMul", more=more, **TOKENS), reference)
        for more in ([], ["encoder_hidden_states"])
    )

    assert kinds(decoder) == ["decoding"] and verdicts(decoder, reference, other) == {verdict}
    assert kinds(alone) == ["tokens"] and verdicts(alone, reference, other) == {"good"}


@pytest.mark.parametrize(("given", "limit"), [("input_features", 3), ("token_type_ids", 8)])
def test_a_speech_encoder_has_a_transcripts_limit(given, limit):
    reference = [{"last_hidden_state": normal(seed, 1, 12, 64)} for seed in range(8)]
    tasks = recognise(outline(["last_hidden_state"], "Add", more=[given], **TOKENS), reference)

    assert [task.limit for task in tasks.found] == [limit]


def test_points_count_only_while_their_object_is_there():
    reference = [
        {"y": face(seed), "flag": np.float32([[9 - 14 * (seed % 8 == 0)]])} for seed in range(32)
    ]
    tasks = tasks_of(reference, "Gemm")
    wild_if_absent = [x | {"y": x["y"] + 20 * (x["flag"] < 0)} for x in reference]
    denied = [x | {"flag": -x["flag"]} for x in reference]
    assert [verdicts(tasks, reference, x) for x in (wild_if_absent, denied)] == [{"good"}, {"lost"}]


def test_each_member_of_a_batch_is_an_answer():
    reference = [{"embedding": normal(seed, 2, 64)} for seed in range(16)]
    tasks = tasks_of(reference, "Gemm", shape=(2, 3, SIDE, SIDE))
    half = [{"embedding": x["embedding"] * np.float32([[1], [-1]])} for x in reference]
    assert kinds(tasks) == ["identities"] and verdicts(tasks, reference, half) == {"lost"}


def test_a_users_task_takes_its_outputs_and_leaves_the_rest():
    @npuopt.task("depth", limit=30)
    def same_sign(floats, changed):
        return np.mean((floats["depth"] > 0) == (changed["depth"] > 0))

    reference = [{"depth": normal(seed, 1, 50), "y": smooth(seed, 2)} for seed in range(16)]
    tasks = recognise(outline(reference[0]), reference, plugins=[same_sign])
    found = losses(tasks, reference, noisy(reference, 0.5))
    assert [(x.task, x.verdict) for x in found] == [("custom", "good"), ("signal", "lost")]

    with pytest.raises(npuopt.InputError, match="depth"):
        recognise(outline(["y"]), reference, plugins=[same_sign])
    with pytest.raises(npuopt.InputError, match="ZeroDivisionError"):
        losses(tasks_of(reference, wanted=lambda *_: 1 / 0), reference, reference)


def test_a_task_that_cannot_read_the_outputs_is_refused():
    with pytest.raises(npuopt.InputError, match="--task boxes"):
        case("logits", wanted="boxes")


def test_the_expected_loss_of_neighbours_is_what_a_search_shows():
    def nearest(samples):
        x = np.vstack([each["features"] for each in samples])
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        return np.argsort(-x @ x.T)[:, 1:31]

    _, reference = case("features", 300)
    other = noisy(reference, 0.15)
    kept = np.mean([np.isin(*pair) for pair in zip(nearest(reference), nearest(other))])
    (loss,) = losses(case("features")[0], reference[:16], other)
    assert abs(loss.points - 100 * (1 - kept)) < loss.margin < 5


@pytest.mark.parametrize("steps", [1, 200])
def test_a_rare_class_cannot_vanish_unnoticed(steps):
    logits = normal(0, 64 * steps, 2) + np.float32([8, 0])
    logits[::50, 1] += 16
    reference = [{"y": softmax(x)} for x in logits.reshape(64, 1, steps, 2)]
    silent = [{"y": np.broadcast_to(np.float32([1, 0]), (1, steps, 2))}] * 64
    assert "lost" in verdicts(tasks_of(reference, "Gemm Softmax"), reference, silent)


def test_joints_along_two_axes_are_points():
    def rows(shift):
        maps = [np.roll(heat(seed), shift, axis=3) for seed in range(16)]
        return [{"simcc_x": x.max(axis=2), "simcc_y": x.max(axis=3)} for x in maps]

    tasks = tasks_of(reference := rows(0), "MatMul")
    assert kinds(tasks) == ["heatmaps"]
    assert [verdicts(tasks, reference, x) for x in (noisy(reference, 0.02), rows(3))] == [
        {"good"},
        {"lost"},
    ]


@pytest.mark.parametrize("made_up", [False, True])
def test_a_map_of_one_class_settles_a_float_build(made_up):
    reference = [{"y": np.zeros((1, SIDE, SIDE), int)}] * 2
    tasks = tasks_of(reference, "Conv ArgMax", made_up=made_up)
    assert tasks.decoders and verdicts(tasks, reference, reference, calibrated=False) == {"good"}


def test_doubt_hides_at_most_half_of_a_masks_loss():
    reference = [{"mask": smooth(seed, 2) / 100} for seed in range(16)]
    (loss,) = losses(tasks_of(reference), reference, noisy(reference, 0.3))
    assert loss.points >= (100 - loss.figures[0].value) / 2 > 5


@pytest.mark.parametrize("name", ["y", "logits"])
@pytest.mark.parametrize("shape", [(1, 1, 32, 32), (1, 300, 4), (1, 6, 5, 7)])
def test_rare_detections_cannot_hide_among_far_lower_logits(name, shape):
    reference = [{name: -1000 * np.abs(normal(seed, *shape))} for seed in range(64)]
    for seed, sample in enumerate(reference):
        sample[name].flat[3 * seed : 3 * seed + 3] = 2
    tasks = tasks_of(reference, "Conv")

    rounded = [{name: 8 * np.round(x[name] / 8)} for x in reference]
    assert "lost" in verdicts(tasks, reference, rounded)
    assert verdicts(tasks, reference, [{name: 1.01 * x[name]} for x in reference]) == {"good"}


def test_named_multilabel_scores_need_no_range_far_below_zero():
    reference = [{"y": 30 * normal(seed, 1, 50) - 50} for seed in range(64)]
    tasks = tasks_of(reference, "Gemm", wanted="multilabel")

    clipped = [{"y": x["y"].clip(*tasks.needed["y"])} for x in reference]
    assert verdicts(tasks, reference, clipped) == {"good"}
    assert verdicts(tasks, reference, [{"y": x["y"] - 20} for x in reference]) == {"lost"}
