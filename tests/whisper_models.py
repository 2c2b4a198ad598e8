"""A tiny random Whisper, in the files that optimum exports, and the same in NumPy."""

import json
import wave

import numpy as np
import onnx
from speech_models import parsed, weights

WIDTH, FRAMES, POSITIONS = 16, 6, 28
# " é" lies across the second and third, as byte-level BPE writes it.
WORDS = ["Ġa", "ĠÃ", "©", *"bcdefghijklmnopqr"]
END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMES = range(len(WORDS), len(WORDS) + 6)
SUPPRESSED = [4, END, START, ENGLISH, GERMAN, TRANSCRIBE, NO_TIMES]
W = {
    "A": weights(80, WIDTH) * 4,
    "E": weights(NO_TIMES + 1, WIDTH) * 4,
    "P": weights(POSITIONS, WIDTH, seed=1) * 4,
    "K": weights(WIDTH, WIDTH, seed=2),
    "V": weights(WIDTH, WIDTH, seed=3),
    "CK": weights(WIDTH, WIDTH, seed=4),
    "CV": weights(WIDTH, WIDTH, seed=5) * 2,
    "H": weights(WIDTH, NO_TIMES + 1, seed=6) * 2,
}
_ENCODER = f"""(float[B,80,3000] input_features) => (float[B,{FRAMES},{WIDTH}] last_hidden_state) {{
    cut = Slice(input_features, zeros, frames, last)  turned = Transpose<perm=[0,2,1]>(cut)
    x = MatMul(turned, A)  last_hidden_state = Tanh(x) }}"""
_ATTEND = """t{n} = Transpose<perm=[0,1,3,2]>("{key}")  s{n} = MatMul({x}, t{n})
    scaled{n} = Mul(s{n}, quarter)  w{n} = Softmax(scaled{n})  m{n} = MatMul(w{n}, "{value}")
    y{n} = Add({x}, m{n})"""
_FIRST = """p = Gather(P, zero)  e = Gather(E, input_ids)  sum = Add(e, p)  x = Unsqueeze(sum, ones)
    "present.0.decoder.key" = MatMul(x, K)  "present.0.decoder.value" = MatMul(x, V)
    sizes = Shape(x)  batch = Gather(sizes, zeros)  heads = Concat<axis=0>(batch, rest)
    k = MatMul(encoder_hidden_states, CK)  "present.0.encoder.key" = Reshape(k, heads)
    v = MatMul(encoder_hidden_states, CV)  "present.0.encoder.value" = Reshape(v, heads)"""
_LATER = """sizes = Shape("past_key_values.0.decoder.key")  n = Gather(sizes, two)  p = Gather(P, n)
    e = Gather(E, input_ids)  sum = Add(e, p)  x = Unsqueeze(sum, ones)
    k = MatMul(x, K)  "present.0.decoder.key" = Concat<axis=2>("past_key_values.0.decoder.key", k)
    v = MatMul(x, V)
    "present.0.decoder.value" = Concat<axis=2>("past_key_values.0.decoder.value", v)"""
_CONSTANTS = {"zero": 0, "two": 2, "zeros": [0], "ones": [1], "last": [2], "frames": [FRAMES]}
_CONSTANTS |= {"rest": [1, -1, WIDTH], "quarter": np.float32(0.25)}


def _ports(stem, side, length):
    return ", ".join(f'float[B,1,{length},{WIDTH}] "{stem}.0.{side}.{x}"' for x in ("key", "value"))


def _decoder(inputs, outputs, start, cross):
    own = _ATTEND.format(n=0, x="x", key="present.0.decoder.key", value="present.0.decoder.value")
    other = _ATTEND.format(n=1, x="y0", key=f"{cross}.key", value=f"{cross}.value")
    outputs = ", ".join([_ports("present", "decoder", "N"), *outputs])
    return f"""(int64[B,T] input_ids, {inputs}) => (float[B,T,{NO_TIMES + 1}] logits, {outputs}) {{
        {start} {own} {other}  y = Squeeze(y1, ones)  logits = MatMul(y, H) }}"""


def save_export(folder, **generation):
    """It never ends a transcript, so each has 25 tokens."""
    folder.mkdir()
    hidden, cross = f"float[B,S,{WIDTH}] encoder_hidden_states", _ports("present", "encoder", "S")
    past = ", ".join(_ports("past_key_values", *x) for x in (("decoder", "M"), ("encoder", "S")))
    graphs = {
        "encoder": _ENCODER,
        "decoder": _decoder(hidden, [cross], _FIRST, "present.0.encoder"),
        "decoder_with_past": _decoder(past, [], _LATER, "past_key_values.0.encoder"),
    }
    for name, text in graphs.items():
        onnx.save(parsed(text, **W, **_CONSTANTS), folder / f"{name}_model.onnx")
    settings = {
        "config": {
            "model_type": "whisper",
            "num_mel_bins": 80,
            "d_model": WIDTH,
            "decoder_layers": 1,
            "decoder_attention_heads": 1,
            "max_source_positions": FRAMES,
            "max_target_positions": POSITIONS,
        },
        "generation_config": {
            "decoder_start_token_id": START,
            "eos_token_id": END,
            "no_timestamps_token_id": NO_TIMES,
            "is_multilingual": True,
            "lang_to_id": {"<|en|>": ENGLISH, "<|de|>": GERMAN},
            "task_to_id": {"transcribe": TRANSCRIBE},
            "forced_decoder_ids": [[1, None], [2, TRANSCRIBE]],
            "suppress_tokens": SUPPRESSED,
            **generation,
        },
        "tokenizer": {"model": {"vocab": {word: token for token, word in enumerate(WORDS)}}},
    }
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def transcript(spectrogram, language=None):
    """The tokens after the prompt, with no cache."""

    def attend(x, keys, values):
        scores = np.exp(keys @ x / 4)
        return x + scores @ values / scores.sum()

    hidden, tokens = np.tanh(spectrogram[:, :FRAMES].T @ W["A"]), [START]
    while len(tokens) <= POSITIONS:
        xs = W["E"][tokens] + W["P"][: len(tokens)]
        y = attend(xs[-1], xs @ W["K"], xs @ W["V"])
        logits = attend(y, hidden @ W["CK"], hidden @ W["CV"]) @ W["H"]
        if len(tokens) == 1:
            likelier = ENGLISH if logits[ENGLISH] > logits[GERMAN] else GERMAN
            tokens += [language or likelier, TRANSCRIBE, NO_TIMES]
        else:
            logits[SUPPRESSED] = -np.inf
            tokens.append(int(logits.argmax()))
    return tokens[4:]


def tone(seed, rate=16000, seconds=0.5):
    hertz = np.random.default_rng(seed).uniform(100, 3500, (5, 1))
    return np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate).mean(axis=0) * 0.9


def save_wave(path, samples, rate=16000, width=2, channels=1):
    steps = np.rint(samples * 2 ** (8 * width - 1)).astype("<i4") + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as sound:
        sound.setparams((channels, width, rate, 0, "NONE", ""))
        sound.writeframes(steps.repeat(channels).view("u1").reshape(-1, 4)[:, :width].tobytes())
    return path


def save_recordings(folder, count=3):
    folder.mkdir()
    return [save_wave(folder / f"{seed}.wav", tone(seed)) for seed in range(count)]
