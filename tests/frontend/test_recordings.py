import numpy as np
import pytest
from speech_models import parsed

import npuopt
from npuopt.errors import InputError
from npuopt.frontend.images import Preparation
from npuopt.frontend.log_mel import log_mel
from npuopt.frontend.normalization import InputSpec
from npuopt.frontend.samples import Media, load_samples

soundfile = pytest.importorskip("soundfile")


def tone(rate=16000, seconds=0.1):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def frames(path, shape=(1, 400), kind=np.float32, **media):
    data = load_samples(
        [path], [InputSpec("x", shape, np.dtype(kind))], Preparation(), Media(**media)
    )
    return np.stack([sample["x"] for sample in data.samples]), data


@pytest.mark.parametrize(
    ("name", "how", "rate", "channels"),
    [
        ("a.wav", {}, 16000, 1),
        ("A.WAV", {"subtype": "FLOAT"}, 16000, 2),
        ("a.bin", {"subtype": "PCM_24", "format": "WAV"}, 44100, 1),
        ("a.flac", {}, 8000, 1),
    ],
)
def test_the_same_sound_gives_the_same_frames(tmp_path, name, how, rate, channels):
    soundfile.write(tmp_path / name, np.stack([tone(rate)] * channels, 1), rate, **how)

    found, data = frames(tmp_path / name, sample_rate=16000)

    assert found.shape == (4, 1, 400)
    np.testing.assert_allclose(found.ravel()[200:-200], tone()[200:-200], atol=2e-3)
    assert ("resampled" in str(data.notes)) == (rate != 16000)
    assert ("mixed down" in str(data.notes)) == (channels > 1)


def test_overlapping_frames_begin_and_end_in_silence(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), 16000, "FLOAT")
    whole = np.pad(tone(), (64, 448))

    found, _ = frames(tmp_path / "a.wav", (1, 576), hop=512)

    np.testing.assert_allclose(found[:, 0], [whole[x : x + 576] for x in range(0, 1600, 512)], 1e-6)


def test_each_row_of_a_batch_is_a_stretch_of_the_recording(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), 16000, "FLOAT")
    found, _ = frames(tmp_path / "a.wav", (2, 1, 400), np.int16)
    np.testing.assert_allclose(found.swapaxes(0, 1).ravel(), 32768 * tone(), atol=0.51)


def test_a_folder_keeps_its_recordings_apart_and_prefers_arrays(tmp_path):
    for seconds in (0.1, 0.2):
        soundfile.write(tmp_path / f"{seconds}.wav", tone(seconds=seconds), 16000)
    assert frames(tmp_path)[1].lengths == [4, 8]

    np.save(tmp_path / "features.npy", np.ones((3, 400)))
    found, data = frames(tmp_path)
    assert len(found) == 3 and "2 .wav" in data.notes[0]


def test_whisper_gets_its_spectrogram(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(48000, 1), 48000)

    [[found]], _ = frames(tmp_path / "a.wav", (1, 80, 3000))

    # These are the values of transformers' WhisperFeatureExtractor.
    np.testing.assert_allclose(
        found[9:14, 50], [1.1594, 1.3487, 1.4382, 1.2935, -0.5618], atol=1e-3
    )
    assert found[:, 110:].max() == pytest.approx(found.max() - 2)
    assert log_mel(tone(), 128).shape == (128, 3000)


@pytest.mark.parametrize(
    ("rate", "seconds", "how", "message"),
    [
        (44100, 0.1, {}, "at 44100 Hz.*--sample-rate"),
        (16000, 0, {}, "is empty"),
        (10, 3601, {}, "over an hour"),
        (16000, 0.1, {"hop": 401}, "would skip sound"),
        (16000, 0.1, {"shape": (1, 1, 257)}, "neither a waveform"),
        (16000, 0.1, {"shape": (1, 80)}, "neither a waveform"),
        (16000, 0.1, {"shape": (1, 200, 80)}, "neither a waveform"),
        (16000, 0.1, {"shape": (1, 80, 3000), "sample_rate": 8000}, "Whisper takes 16000"),
    ],
)
def test_refusals_name_the_cause(tmp_path, rate, seconds, how, message):
    soundfile.write(tmp_path / "a.wav", tone(rate, seconds), rate)
    with pytest.raises(InputError, match=message):
        frames(tmp_path / "a.wav", **how)


def test_a_damaged_recording_is_named(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVEfm")
    with pytest.raises(InputError, match=r"Cannot read the recording .*a\.wav"):
        frames(tmp_path / "a.wav")


def test_an_open_length_fits_the_longest_recording_at_the_bound_rate(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(44100), 44100)
    soundfile.write(tmp_path / "b.wav", tone(8000, 0.2), 8000)
    model = parsed("(float[B,N] x, int64 sr) => (float[B,N] y) { y = Relu(x) }")

    result = npuopt.optimize(model, "rk3588", data=tmp_path, input_values={"sr": 16000})

    assert list(result.report.before.inputs["x"]) == [1, 3200]
