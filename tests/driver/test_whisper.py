import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from whisper_models import (
    ENGLISH,
    FRAMES,
    GERMAN,
    NO_TIMES,
    START,
    TRANSCRIBE,
    W,
    save_export,
    save_recordings,
    tone,
    transcript,
)

from npuopt import Report
from npuopt.codegen.bundle.folder import require_room
from npuopt.driver.steps.transcribing import hear_in_simulator
from npuopt.driver.verdict import judged
from npuopt.driver.whisper import MODELS, _judged_together
from npuopt.frontend.log_mel import log_mel
from npuopt.frontend.whisper import read_export, write_encoder
from npuopt.rewrite.bounds import Bounds
from npuopt.targets import get_backend
from npuopt.tasks.transcripts import token_errors, unmeasured

BUILD = "npuopt whisper -t rk3588 --data recordings --bundle asr"


@pytest.fixture
def export(tmp_path):
    pytest.importorskip("soundfile")
    save_recordings(tmp_path / "recordings")
    return save_export(tmp_path / "whisper")


@pytest.mark.vendor
def test_one_bundle_gives_the_float_models_transcripts(installed, cli, export):
    installed("rk3588")

    code, printed = cli(f"{BUILD} --report r.json --report r.html")

    loss = Report.load("r.decoder.json").transcripts
    assert (code, loss.verdict, loss.points, loss.samples) == (0, "good", 0, 3), printed
    assert "Transcripts" in Path("r.decoder.html").read_text("utf-8")
    spectrograms = [log_mel(tone(seed), 80) for seed in range(2)]
    expected = list(map(transcript, spectrograms))
    assert expected[0] != expected[1]
    run = [sys.executable, "asr/run.py", "--on", "onnxruntime", "--json", "--self-test"]
    done = subprocess.run([*run, "recordings/0.wav", "recordings/1.wav"], capture_output=True)
    assert [json.loads(x)["tokens"] for x in done.stdout.splitlines()[-2:]] == expected
    assert done.stdout.count(b"self-test passed") == 2
    assert done.returncode == 1 and b"1.wav is cut short" in done.stderr
    transcriber = runpy.run_path("asr/run.py")["Transcriber"]
    for name, language in (("en", ENGLISH), ("DE", GERMAN)):
        with transcriber("asr", on="onnxruntime", language=name) as whisper:
            assert whisper.transcribe(tone(0))["tokens"] == transcript(spectrograms[0], language)

    encoder, decoder = (Report.load(f"r.{name}.json") for name in MODELS)
    garbled = replace(decoder, transcripts=token_errors([([1] * 30, [2] * 30)] * 8, None))
    assert _judged_together(encoder, garbled).exit_code == 5
    encoder.compilation.ok = False
    assert _judged_together(judged(encoder), decoder).exit_code == 4

    backend = get_backend("rknn2")
    require_room(Path("asr"), backend, [])  # A later run may replace it.
    Path("asr/tokens.json").write_text("[]")
    found, why = hear_in_simulator(Path("asr"), [spectrograms[0][None]], backend, 60)
    assert not found and "tokens.json is missing or was changed" in why
    decoder.transcripts = unmeasured(why, None)
    assert judged(decoder).exit_code == 6


def test_the_encoder_gives_the_keys_and_values_that_the_decoder_takes(export, tmp_path):
    write_encoder(read_export(export), tmp_path / "e.onnx", Bounds())

    spectrogram = log_mel(tone(0), 80)
    names = [f"past_key_values.0.encoder.{kind}" for kind in ("key", "value")]
    session = onnxruntime.InferenceSession(tmp_path / "e.onnx")
    keys, values = session.run(names, {"input_features": spectrogram[None]})
    hidden = np.tanh(spectrogram[:, :FRAMES].T @ W["A"])
    np.testing.assert_allclose(keys[0, 0], hidden @ W["CK"], atol=1e-4)
    np.testing.assert_allclose(values[0, 0], hidden @ W["CV"], atol=1e-4)


@pytest.mark.parametrize(
    ("generation", "middle"),
    [
        ({}, [[ENGLISH, GERMAN], [TRANSCRIBE]]),
        ({"forced_decoder_ids": None}, [[ENGLISH, GERMAN], [TRANSCRIBE]]),
        ({"forced_decoder_ids": [[1, GERMAN], [2, 7]]}, [[GERMAN], [7]]),
        (
            {"language": "<|de|>", "task": "translate", "task_to_id": {"translate": 7}},
            [[GERMAN], [7]],
        ),
        ({"is_multilingual": False, "forced_decoder_ids": [[1, NO_TIMES]]}, []),
    ],
)
def test_the_prompt_is_the_exports(tmp_path, generation, middle):
    export = read_export(save_export(tmp_path / "whisper", **generation))
    assert export.rules["prompt"] == [[START], *middle, [NO_TIMES]]
    assert b"".join(export.texts[:4]).decode() == " a éb"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("npuopt whisper -t rk3588 --bundle asr", "recordings of speech with --data"),
        ("npuopt whisper -t rk3588 --data recordings --compile", "Give --bundle DIR"),
        (f"{BUILD} --std 255", "--std does not apply"),
        (f"{BUILD} --size 1,80,3000", "--size does not apply"),
        (f"{BUILD} --cache-length 29", "from 5 to 28"),
        (BUILD.replace("asr", "recordings"), "would be inside the bundle"),
        (BUILD.replace("whisper", "recordings"), "Only Whisper's export"),
    ],
)
def test_a_bad_call_gets_one_message(cli, export, command, message):
    code, printed = cli(command)
    assert code == 2 and message in printed and printed.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("decoder_with_past_model.onnx", None, "lacks decoder_with_past_model.onnx. Export it"),
        ("tokenizer.json", "{", "tokenizer.json is not a Whisper's"),
        ("config.json", '{"model_type": "whisper"}', "num_mel_bins"),
        ("config.json", '{"model_type": "t5"}', "Only Whisper's export"),
        (
            "generation_config.json",
            '{"decoder_start_token_id": 1, "lang_to_id": {}, "language": "hindi"}',
            "Write its code",
        ),
    ],
)
def test_another_folder_is_refused(cli, export, name, text, message):
    (export / name).unlink()
    if text:
        (export / name).write_text(text)
    code, printed = cli(BUILD)
    assert code == 2 and message in printed and not Path("asr").exists()
