import numpy as np
import onnx
import onnxruntime
import pytest
from speech_models import integrator, parsed, recurrent

import npuopt
from npuopt.driver.job import started
from npuopt.driver.options import Options
from npuopt.errors import InputError

FRAMES = np.random.default_rng(0).standard_normal((8, 12, 1, 16)).astype(np.float32)
INT8 = {"state": "h=next", "quantize": npuopt.QuantizeOptions(max_slowdown=0)}


def sequences(frames):
    return [[{"x": frame} for frame in each] for each in frames]


def rolled(model, frames):
    """The state before each step, and the output."""
    session, state = onnxruntime.InferenceSession(model.SerializeToString()), 0 * frames[0]
    for frame in frames:
        before, (y, state) = state, session.run(None, {"x": frame, "h": state})
        yield before, y


@pytest.mark.parametrize("form", ["stacks", "steps", "memory"])
def test_samples_get_the_state_that_the_original_has_there(tmp_path, form):
    frames = FRAMES[:1] if form == "steps" else FRAMES
    for number, array in enumerate(frames[0] if form == "steps" else frames):
        np.save(tmp_path / f"{number}.npy", array)
    states = {
        frame.tobytes(): state
        for each in frames
        for frame, (state, _) in zip(each, rolled(recurrent(), each))
    }
    data = sequences(frames) if form == "memory" else tmp_path

    with started(recurrent(), Options(state={"h": "next"}, data=data)) as job:
        assert len(job.samples) == len(states)
        for sample in job.samples:
            np.testing.assert_allclose(sample["h"], states[sample["x"].tobytes()], atol=1e-6)
        held = {job.samples[index]["x"].tobytes() for index in job.state.held_samples}
        measured = [x for each in job.state.held_out for x in each.steps[each.start :]]
    assert held == {x["x"].tobytes() for x in measured} and len(held) == len(states) // 4


def test_a_copy_of_a_sequence_is_not_held_out_against_it():
    options = Options(state="h=next", data=sequences(FRAMES[[0, 0, 1, 1]]))
    with started(recurrent(), options) as job:
        assert len(job.state.sequences) == 2


def test_a_state_that_forgets_keeps_its_answers_in_int8():
    report = npuopt.optimize(recurrent(), "rk3588", data=sequences(FRAMES), **INT8).report
    assert report.exit_code == 0 and report.accuracy.samples == 24
    assert [loss.outputs for loss in report.accuracy.losses] == [["y"]]


def test_drift_counts_though_each_step_alone_is_accurate():
    frames = 1 + 0.01 * np.random.default_rng(0).random((2, 700, 1, 16), np.float32)
    result = npuopt.optimize(integrator(), "rv1106", data=sequences(frames), **INT8)
    state, want = list(rolled(integrator(), frames[0]))[600]
    int8 = onnxruntime.InferenceSession(result.int8.SerializeToString())

    np.testing.assert_allclose(int8.run(["y"], {"x": frames[0, 600], "h": state})[0], want, 0.02)
    assert list(rolled(result.int8, frames[0]))[600][1].max() < want.min() / 2
    assert result.report.exit_code == 5


def test_a_sum_that_outgrows_fp16_is_lost(tmp_path, monkeypatch):
    monkeypatch.delenv("NPUOPT_RKNN1_PYTHON", raising=False)
    frames = np.full((1, 1200, 1, 16), 0.2, np.float32)
    frames[0, 0] = 1024

    def verdicts(model):
        build = {"compile": npuopt.CompileOptions("fp16"), "output": tmp_path / "out.onnx"}
        report = npuopt.optimize(
            model, "rk1808", state="auto", data=sequences(frames), **build
        ).report
        return [loss.verdict for loss in report.state.losses]

    assert verdicts(integrator()) == ["lost"] and verdicts(recurrent()) == ["good"]


def test_a_short_sequence_is_enough_for_floats(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("NPUOPT_RKNN1_PYTHON", raising=False)
    onnx.save(recurrent(), tmp_path / "m.onnx")
    np.save(tmp_path / "a.npy", FRAMES[0, :3])
    said = cli("m.onnx -t rk1808 --state h=next --data a.npy --compile")[1]
    assert "Over whole sequences, with the state rounded, good" in said


def test_samples_that_hold_the_state_leave_the_drift_unknown(tmp_path):
    np.savez(tmp_path / "a.npz", x=FRAMES.reshape(-1, 16), h=np.tanh(FRAMES[::-1]).reshape(-1, 16))
    report = npuopt.optimize(recurrent(), "rk3588", data=tmp_path, **INT8).report
    assert report.exit_code == 6 and "The samples hold the state" in report.state.doubt


def test_pairs_are_suggested_by_shape_and_then_by_name(cli, tmp_path):
    model = parsed(
        """(float[1,4] x, float[2,?,4] cell_in, float[2,?,4] hidden_in, float[3] gain)
        => (float[1,4] y, float[2,?,4] hidden_out, float[2,?,4] cell_out) {
        y = Relu(x)  hidden_out = Tanh(hidden_in)  cell_out = Add(cell_in, x) }"""
    )
    pairs = npuopt.optimize(model, "rk3588", state="auto").report.state.pairs
    assert pairs == {"cell_in": "cell_out", "hidden_in": "hidden_out"}

    onnx.save(recurrent(), tmp_path / "m.onnx")
    np.save(tmp_path / "a.npy", FRAMES[0])
    assert "--state auto, which means h=next" in cli("m.onnx -t rk3588")[1]
    assert "--state auto, which means h=next" in cli("m.onnx -t rk3588 --data a.npy")[1]


def narrowing():
    return parsed(
        """(float[4] x, float[4] h) => (float[4] y, float[1] next) {
        y = Add(x, h)  next = ReduceSum(y) }"""
    )


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (recurrent, {"state": "h"}, "Write INPUT=OUTPUT"),
        (recurrent, {"state": "next=h"}, "Write --state h=next"),
        (recurrent, {"state": "h=nxt"}, "Did you mean 'next'"),
        (recurrent, {"state": "g=next"}, "no input, for --state, 'g'"),
        (recurrent, {"state": "h=next, h=y"}, "two outputs"),
        (recurrent, {"state": "h=next", "std": [2]}, "would change the state 'h'"),
        (
            recurrent,
            {**INT8, "quantize": npuopt.QuantizeOptions(labels=[0]), "data": sequences(FRAMES)},
            "not sequences",
        ),
        (narrowing, {"state": "h=next"}, "cannot feed the input 'h'"),
        (narrowing, {"state": "auto"}, "finds no output"),
    ],
)
def test_refusals_name_the_cause(model, options, message):
    with pytest.raises(InputError, match=message):
        npuopt.optimize(model(), "rk3588", **options)
