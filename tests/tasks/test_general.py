"""The measure that must be safe for a model that no task recognises."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from task_models import kinds, losses, noisy, normal, shipped, sigmoid, softmax, tasks_of, verdicts

from npuopt import InputError
from npuopt.tasks import NAMES, Limits


def general(reference, ending="Conv", **settings):
    return tasks_of(reference, ending, wanted="signal", **settings)


def rows(*shape, count=64):
    return [{"y": normal(seed, *shape)} for seed in range(count)]


@pytest.mark.parametrize("shape", [(1,), (1, 10), (1, 5, 40), (1, 6, 4, 4), (1, 4, 4, 3)])
def test_the_loss_follows_the_size_of_the_error(shape):
    tasks = general(reference := rows(*shape))

    for size, points, verdict in ((0.02, 1, "good"), (0.3, 19.5, "lost")):
        other = [{"y": x["y"] + size * normal(99 + i, *shape)} for i, x in enumerate(reference)]
        (loss,) = losses(tasks, reference[:16], other)
        assert loss.verdict == verdict and abs(loss.points - points) <= loss.margin


def test_a_constant_average_is_a_total_loss():
    face = 100 + 30 * normal(99, 1, 50)
    reference = [{"y": face + x["y"]} for x in rows(1, 50)]
    (loss,) = losses(general(reference), reference, [{"y": face}] * 64)
    assert loss.verdict == "lost" and loss.points > 90


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1, 5), 1), ((1, 5, 90), 1), ((1, 90, 5), 2), ((1, 5, 8, 8), 1), ((1, 8, 8, 5), 3)],
)
def test_a_small_unit_cannot_hide_beside_a_large_one(shape, axis):
    def scaled(units):
        units = np.float32(units).reshape([-1 if x == axis else 1 for x in range(len(shape))])
        return [{"y": x["y"] * units} for x in rows(*shape)]

    reference = scaled([600, 600, 600, 600, 1])
    assert verdicts(general(reference), reference, scaled([600, 600, 600, 600, 0])) == {"lost"}


def test_dead_channels_and_tiny_probabilities_raise_no_alarm():
    features = [
        {"y": np.maximum(x["y"] - np.linspace(0, 4, 40, dtype="f"), 0)} for x in rows(1, 40)
    ]
    assert verdicts(general(features), features, noisy(features, 0.03)) == {"good"}

    scores = [{"y": np.abs(x["y"]) * np.float32([0.2, 1e-6])} for x in rows(1, 2)]
    flushed = [{"y": x["y"] * np.float32([1, 0])} for x in scores]
    assert verdicts(general(scores, "Conv Sigmoid"), scores, flushed) == {"good"}
    assert verdicts(general(scores), scores, flushed) == {"lost"}


def test_few_samples_widen_the_margin_and_keep_the_gate():
    tasks, other = general(reference := rows(1, 200)), noisy(reference, 0.08)
    one, many = (losses(tasks, reference[:count], other)[0] for count in (1, 16))

    assert one.margin > 8 * many.margin and (one.verdict, many.verdict) == ("unknown", "good")
    assert verdicts(tasks, reference[:1], noisy(reference, 0.01)) == {"good"}
    assert "good" not in verdicts(tasks, reference[:1], noisy(reference, 1))


def test_made_up_inputs_need_not_move_the_outputs():
    reference = [{"y": normal(99, 1, 50) + 1e-3 * x["y"]} for x in rows(1, 50, count=2)]
    tasks = tasks_of(reference, made_up=True)
    for size, verdict in ((0.003, "good"), (0.9, "lost")):
        found = losses(tasks, reference, noisy(reference, size), calibrated=False)
        assert (found[0].points > 5) == (verdict == "lost") == (found[0].verdict != "good")


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_number_that_is_none_is_lost(bad):
    tasks, other = general(reference := rows(1, 10)), rows(1, 10)
    other[40]["y"][0, 3] = bad

    (loss,) = losses(tasks, reference, other, Limits(max_loss=100))
    assert loss.verdict == "lost" and "NaN or infinity" in str(loss)
    assert tasks.divergence(reference[40], other[40]) == np.inf


def test_a_mask_may_become_infinite_and_hides_no_error():
    def masked(samples, value):
        return [{"y": np.where(np.arange(10) < 3, np.float32(value), x["y"])} for x in samples]

    tasks = general(reference := masked(rows(1, 10), -3.4e38))
    assert verdicts(tasks, reference, masked(reference, -np.inf)) == {"good"}
    assert verdicts(tasks, reference, masked(noisy(rows(1, 10), 1), -np.inf)) == {"lost"}


def test_an_original_without_numbers_or_another_shape_is_no_success():
    blank = [{"y": np.full((1, 4), np.nan, "f")}] * 4
    assert verdicts(tasks_of(blank), blank, blank) == {"unknown"}
    assert verdicts(tasks_of(rows(1, 4)), rows(1, 4), rows(4, 1)) == {"lost"}
    assert verdicts(tasks_of(rows(1, 4)), [], []) == {"unknown"}


def test_limits_in_points_and_in_decibels():
    tasks, other = general(reference := rows(1, 100)), noisy(reference, 0.2)
    limits = Limits(), Limits(max_loss=20), Limits(min_db=12), Limits(20, 20)
    assert [losses(tasks, reference, other, x)[0].verdict for x in limits] == [
        "lost",
        "good",
        "good",
        "lost",
    ]


def test_a_usual_width_alone_loosens_nothing():
    tasks = tasks_of(reference := rows(1, 64), "Gemm", shape=(1, 16))
    found = losses(tasks, reference, noisy(reference, 0.13))
    assert [x.task for x in found] == ["embeddings", "signal"] and found[1].verdict == "lost"


def test_a_guess_only_tightens():
    """Measurements that look like logits keep their largest, and lose the rest."""
    reference = [{"y": 6 * x["y"]} for x in rows(1, 10)]
    other = [{"y": np.where(x["y"] > np.median(x["y"]), x["y"], -9)} for x in reference]

    assert kinds(guessed := tasks_of(reference, "Gemm")) == ["classes", "signal"]
    assert [x.verdict for x in losses(guessed, reference, other)] == ["good", "lost"]
    assert verdicts(tasks_of(reference, "Gemm", "classes"), reference, other) == {"good"}


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["y", "logits", "hidden", "mask", "points", "features"]),
            st.lists(st.sampled_from([0, 1, 1, 1, 2, 4, 6, 7, 8, 16, 64, 84]), max_size=3),
            st.sampled_from(["f", "f", "f", "e", "d", "i", "?"]),
        ),
        min_size=1,
        max_size=3,
        unique_by=lambda output: output[0],
    ),
    st.sampled_from([(), (1,)]),
    st.sampled_from(["Gemm", "Conv Sigmoid Concat", "Conv Softmax", "NonMaxSuppression Gather"]),
    st.sampled_from([1, 2, 9]),
    st.booleans(),
    st.sampled_from([None, None, *NAMES]),
)
def test_any_outputs_are_all_judged(outputs, batch, ending, count, made_up, wanted):
    def value(seed, shape, dtype):
        x = 3 * normal(seed, *batch, *shape)
        x = sigmoid(x - 6) if "Sigmoid" in ending else x
        return np.asarray(softmax(x) if "Softmax" in ending and x.ndim and x.size else x).astype(
            dtype
        )

    reference = [{name: value(seed, *rest) for name, *rest in outputs} for seed in range(count)]
    try:
        tasks = tasks_of(reference, ending, wanted, made_up)
    except InputError:
        assert wanted
        return
    found = losses(tasks, reference, reference, calibrated=not made_up)

    assert {name for loss in found for name in loss.outputs} == set(reference[0])
    assert not any(loss.points for loss in found)
    assert tasks.divergence(reference[0], reference[0]) == pytest.approx(0, abs=1e-6)
    shipped(tasks, reference[0])
