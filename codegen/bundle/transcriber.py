"""The runner of a bundle that transcribes: an encoder, a decoder and a greedy loop."""

from __future__ import annotations

import argparse
import json
import sys
import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...frontend.log_mel import MEL_COLUMNS, MEL_HOP, MEL_RATE, log_mel
from .command import exit_with
from .model import Model
from .self_test import self_test
from .sessions import RUNTIMES, BundleError, is_intact, read_manifest

TOKEN_TEXTS = "tokens.json"
_CLIP = MEL_COLUMNS * MEL_HOP  # Samples in 30 seconds.
_FASTEST_RATE = 384000


def greedy(step: Callable[[int], Any], rules: Any, length: int) -> tuple[list[int], bool]:
    """The prompt and the likeliest tokens after it, and whether they ended within `length` steps.

    `step` gives the logits that follow a token.
    """
    prompt = rules["prompt"]
    tokens = list(prompt[0])
    while len(tokens) <= length:
        scores = np.array(step(tokens[-1]), np.float32).ravel()
        if np.isnan(scores).any():
            raise BundleError("The decoder's scores are NaN.")
        if len(tokens) < len(prompt):
            choices = prompt[len(tokens)]
            tokens.append(choices[scores[choices].argmax()])
            continue
        scores[rules["suppressed"]] = -np.inf
        if len(tokens) == len(prompt):
            scores[rules["suppressed_first"]] = -np.inf
        if scores.argmax() == rules["end"]:
            return tokens, True
        tokens.append(int(scores.argmax()))
    return tokens, False


def _clips_in(path: Any) -> Iterator[Any]:
    """Each 30 seconds of a WAV file, in one channel at 16 kHz."""
    try:
        sound = wave.open(str(path), "rb")  # noqa: SIM115 - only opening raises wave.Error.
    except (wave.Error, EOFError, RuntimeError) as error:
        raise BundleError(
            f"{path} is no WAV file of plain PCM ({str(error) or 'it ends early'}). Convert it:"
            " ffmpeg -i FILE -ar 16000 -ac 1 OUT.wav"
        ) from None
    with sound:
        channels, width, rate = sound.getparams()[:3]
        if width > 4 or not 0 < rate <= _FASTEST_RATE:
            raise BundleError(f"{path} has {8 * width} bits at {rate} Hz. Save it as 16 at 16000.")
        count = rate * _CLIP // MEL_RATE
        for data in iter(lambda: sound.readframes(count), b""):
            whole = np.frombuffer(data, np.uint8, len(data) - len(data) % (width * channels))
            wide = np.zeros((len(whole) // width, 4), np.uint8)
            # Samples of one byte are unsigned, and longer ones signed.
            wide[:, 4 - width :] = whole.reshape(-1, width) ^ (128 if width == 1 else 0)
            clip = wide.view("<i4").reshape(-1, channels).mean(axis=1) / 2**31
            if rate != MEL_RATE:
                clip = np.fft.irfft(np.fft.rfft(clip, count), _CLIP) * _CLIP / count
            yield clip


class Transcriber:
    """`with Transcriber() as whisper: text = whisper.transcribe("speech.wav")["text"]`.

    `on` and `python` are those of `Model`. `language` is a code such as "en". Without it, the
    export's own is taken, or else the model detects one.
    """

    def __init__(
        self, folder: Any = None, on: str = "board", python: Any = None, language: Any = None
    ) -> None:
        self.folder = Path(folder or Path(__file__).parent).absolute()
        manifest = read_manifest(self.folder)
        if not is_intact(self.folder, manifest, TOKEN_TEXTS):
            raise BundleError(f"{TOKEN_TEXTS} is missing or was changed. Copy the whole bundle.")
        self._texts = json.loads((self.folder / TOKEN_TEXTS).read_bytes())
        self._rules = manifest["speech"]
        if language:
            known = self._rules["languages"]
            if language.lower() not in known:
                cure = f"Choose from {' '.join(known)}" if known else "Leave the language out"
                raise BundleError(f"The model has no token for the language {language!r}. {cure}.")
            self._rules["prompt"][1] = [known[language.lower()]]
        self.encoder = Model(self.folder / "encoder", on, python)
        self.decoder = Model(self.folder / "decoder", on, python)

    def __enter__(self) -> Transcriber:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.encoder.close()
        self.decoder.close()

    def transcribe(self, sound: Any) -> dict[str, Any]:
        """The "text", its "tokens", and whether it "is_whole" or was cut by a full cache.

        `sound` is a WAV file's path, samples at 16 kHz from -1 to 1, or one log-mel spectrogram.
        """
        tokens, is_whole = [], True
        for spectrogram in self._spectrograms(sound):
            found, has_ended = self._decoded(spectrogram)
            tokens += found[len(self._rules["prompt"]) :]
            is_whole = is_whole and has_ended
        # A letter may lie across tokens, so the bytes are joined first.
        data = bytes.fromhex("".join(self._texts[x] for x in tokens if x < len(self._texts)))
        text = data.decode("utf-8", "replace").strip()
        return {"text": text, "tokens": tokens, "is_whole": is_whole}

    def _spectrograms(self, sound: Any) -> Iterator[Any]:
        if not isinstance(sound, np.ndarray):
            clips = _clips_in(sound)
        elif sound.ndim == 3:
            return iter([sound])
        elif sound.ndim == 1 and sound.dtype.kind == "f":
            clips = (sound[start : start + _CLIP] for start in range(0, len(sound), _CLIP))
        else:
            raise BundleError("Give the samples as floats from -1 to 1, in one channel at 16 kHz.")
        return (log_mel(clip, self._rules["bands"])[None] for clip in clips)

    def _decoded(self, spectrogram: Any) -> tuple[list[int], bool]:
        heard = self.encoder.run(spectrogram)
        self.decoder.reset()

        def step(token: int) -> Any:
            return self.decoder.run(dict(heard, input_ids=np.array([[token]])))["logits"]

        return greedy(step, self._rules, self._rules["cache_length"])


def _transcribe_files(args: argparse.Namespace) -> int:
    if not (args.files or args.self_test):
        raise BundleError("Give WAV files, or --self-test.")
    code = 0
    with Transcriber(on=args.on, python=args.python, language=args.language) as whisper:
        if args.self_test and not all(list(map(self_test, (whisper.encoder, whisper.decoder)))):
            return 1
        for path in args.files:
            found = whisper.transcribe(np.load(path) if path.lower().endswith(".npy") else path)
            print(json.dumps(found) if args.json else found["text"])
            if not found["is_whole"]:
                print(f"The text of {path} is cut short: it filled the cache.", file=sys.stderr)
                code = 1
    return code


def transcriber_main() -> None:
    """Exits 0, or 1 if the self-test fails or a text is cut short, or 2 if it cannot run."""
    parser = argparse.ArgumentParser(description="Transcribe speech.", allow_abbrev=False)
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="WAV, or .npy with samples or a spectrogram")
    add("--language", metavar="CODE", help="such as en, in place of the one that it detects")
    add("--json", action="store_true", help="print each file's text and tokens as a line of JSON")
    add("--self-test", action="store_true", help="compare both models with the simulator's outputs")
    add("--on", default="board", choices=sorted(RUNTIMES), help="where the NPU's parts run")
    add("--python", help="for --on simulator: the Python that has the vendor's toolkit")
    args = parser.parse_args()
    exit_with(lambda: _transcribe_files(args))
