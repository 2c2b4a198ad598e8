import numpy as np
import pytest
from whisper_models import save_wave, tone

from npuopt.codegen.bundle.sessions import BundleError
from npuopt.codegen.bundle.transcriber import _clips_in, greedy

RULES = {"prompt": [[5], [3, 4]], "end": 0, "suppressed": [5], "suppressed_first": [0]}


def test_the_loop_picks_a_language_and_then_the_likeliest_token_that_is_allowed():
    fed = []

    def step(token):
        fed.append(token)
        return [8, 7, 0, 1, 2, 9]

    assert greedy(step, RULES, 10) == ([5, 4, 1], True)
    assert fed == [5, 4, 1]
    assert greedy(step, RULES, 2) == ([5, 4, 1], False)
    with pytest.raises(BundleError, match="NaN"):
        greedy(lambda token: [np.nan] * 6, RULES, 10)


@pytest.mark.parametrize(
    ("rate", "width", "channels"),
    [(16000, 2, 1), (16000, 1, 1), (44100, 3, 2), (8000, 2, 1), (48000, 4, 2)],
)
def test_any_pcm_gives_the_same_sound(tmp_path, rate, width, channels):
    [clip] = _clips_in(save_wave(tmp_path / "a.wav", tone(0, rate), rate, width, channels))
    np.testing.assert_allclose(clip[500:7500], tone(0)[500:7500], atol=0.005)


def test_a_long_recording_is_cut_every_30_seconds(tmp_path):
    clips = list(_clips_in(save_wave(tmp_path / "a.wav", tone(0, seconds=31))))
    assert list(map(len, clips)) == [480000, 16000]
    np.testing.assert_allclose(np.concatenate(clips), tone(0, seconds=31), atol=1e-4)


@pytest.mark.parametrize("content", [b"", b"ID3 is how an MP3 file begins"])
def test_another_file_is_refused(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(BundleError, match="no WAV file"):
        list(_clips_in(tmp_path / "a.wav"))
