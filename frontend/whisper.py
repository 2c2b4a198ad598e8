"""optimum's export of Whisper: its files, the rules of its greedy decode, and its two models."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import InputError
from ..irgraph.edit import Splicer
from ..irgraph.names import make_names_unique
from ..irgraph.query import Shape, is_op, use_count
from ..irgraph.regions import ancestors
from ..irgraph.store import save
from ..rewrite.bounds import Bounds
from ..verify.inputs import made_up_samples
from ..verify.interpreter import interpret
from .source import Source

TOKEN, HIDDEN = "input_ids", "encoder_hidden_states"
_FILES = (
    "encoder_model.onnx",
    "decoder_model.onnx",
    "decoder_with_past_model.onnx",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
)
_CROSS = re.compile(r"present\.\d+\.encoder\.(key|value)")
EXPORT_AGAIN = (
    "Export it with `optimum-cli export onnx --model NAME --task"
    " automatic-speech-recognition-with-past FOLDER`."
)


@dataclass(frozen=True)
class Export:
    """What the folder holds."""

    encoder: Path
    first_decoder: Path  # It takes the encoder's output, and makes the cache.
    decoder: Path  # It takes the cache.
    files: list[Path]
    bands: int
    positions: int  # Of the decoder.
    cross_shapes: dict[str, Shape]  # By the decoder's input.
    rules: dict[str, Any]  # As a bundle's manifest has them, under "speech".
    texts: list[bytes]  # Of each token before the one that ends a transcript.


def is_whisper(folder: Path) -> bool:
    """Whether it is a folder that transformers has saved a Whisper's settings in."""
    with suppress(OSError, ValueError, AttributeError):
        return bool(
            json.loads((folder / "config.json").read_bytes()).get("model_type") == "whisper"
        )
    return False


@contextmanager
def _settings_in(file: Path) -> Iterator[Any]:
    try:
        yield json.loads(file.read_bytes())
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{file} is not a Whisper's ({cause}). {EXPORT_AGAIN}") from None


def read_export(folder: Path) -> Export:
    """Raises InputError if a file is missing, or its settings cannot be followed."""
    files = [folder / name for name in _FILES]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"The Whisper in {folder} lacks {', '.join(missing)}. {EXPORT_AGAIN}")
    encoder, first_decoder, decoder, config_file, generation_file, tokenizer_file = files
    with _settings_in(config_file) as config:
        bands, positions = int(config["num_mel_bins"]), int(config["max_target_positions"])
        heads = int(config["decoder_attention_heads"])
        sizes = (1, heads, int(config["max_source_positions"]), int(config["d_model"]) // heads)
        cross_shapes: dict[str, Shape] = {
            f"past_key_values.{layer}.encoder.{kind}": sizes
            for layer in range(config["decoder_layers"])
            for kind in ("key", "value")
        }
    with _settings_in(generation_file) as generation:
        rules = _rules(generation, generation_file)
    with _settings_in(tokenizer_file) as tokenizer:
        texts = _texts(tokenizer["model"]["vocab"], rules["end"])
    files += folder.glob("*.onnx?data")
    return Export(
        encoder, first_decoder, decoder, files, bands, positions, cross_shapes, rules, texts
    )


def _rules(generation: dict[str, Any], file: Path) -> dict[str, Any]:
    """The prompt lists the choices for each of its tokens. The model picks among several."""
    prompt, languages = [[int(generation["decoder_start_token_id"])]], {}
    if generation.get("is_multilingual", "lang_to_id" in generation):
        languages = {name.strip("<|>"): int(x) for name, x in generation["lang_to_id"].items()}
        forced = dict(generation.get("forced_decoder_ids") or ())
        if language := generation.get("language"):
            forced[1] = languages.get(language.lower().strip("<|>"))
            if forced[1] is None:
                raise InputError(
                    f"{file} gives the language as {language!r}. Write its code there, such as"
                    ' "en", or null to have it detected.'
                )
        if generation.get("task") or not forced.get(2):
            forced[2] = generation["task_to_id"][generation.get("task") or "transcribe"]
        prompt += [[int(forced[1])] if forced.get(1) else [*languages.values()], [int(forced[2])]]
    return {
        "prompt": [*prompt, [int(generation["no_timestamps_token_id"])]],
        "languages": languages,
        "end": int(generation["eos_token_id"]),
        "suppressed": list(map(int, generation.get("suppress_tokens") or ())),
        "suppressed_first": list(map(int, generation.get("begin_suppress_tokens") or ())),
    }


def _texts(vocabulary: dict[str, int], count: int) -> list[bytes]:
    """Byte-level BPE writes a visible byte as itself, and the others in turn from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible}
    byte_of |= {chr(0x100 + place): byte for place, byte in enumerate(others)}
    words = {token: word for word, token in vocabulary.items()}
    return [bytes(byte_of[letter] for letter in words.get(token, "")) for token in range(count)]


def write_encoder(export: Export, file: Path, bounds: Bounds) -> None:
    """The encoder, followed by the decoder's layers that make keys and values of its output.

    Those are the same at every step, so the decoder that takes a cache is then the only one needed.
    """
    model = Source(export.encoder, bounds=bounds).load()
    graph, cross = model.graph, _cross_layers(export, bounds)
    hidden = next(value for value in cross.inputs if value.name == HIDDEN)
    hidden.replace_all_uses_with(graph.outputs[0])
    nodes, weights, outputs = list(cross), list(cross.initializers.values()), list(cross.outputs)
    cross.outputs.clear()
    cross.initializers.clear()
    cross.remove(nodes)
    for weight in weights:
        weight.name = f"cross/{weight.name}"
        graph.register_initializer(weight)
    graph.extend(nodes)
    graph.outputs[:] = outputs
    for value in outputs:
        value.name = str(value.name).replace("present", "past_key_values")
    if {str(value.name) for value in outputs} != export.cross_shapes.keys():
        raise InputError(f"{export.first_decoder} does not give each layer's cache. {EXPORT_AGAIN}")
    make_names_unique(graph)
    save(model, file)


def _cross_layers(export: Export, bounds: Bounds) -> ir.Graph:
    """They read the batch's size from the tokens' side, which a constant cuts them loose from."""
    _, heads, frames, width = next(iter(export.cross_shapes.values()))
    shapes = [(TOKEN, (1, 1)), (HIDDEN, (1, frames, heads * width))]
    model = Source(export.first_decoder, shapes, bounds=bounds).load()
    graph, new = model.graph, Splicer(model)
    graph.outputs[:] = [value for value in graph.outputs if _CROSS.fullmatch(str(value.name))]
    new.remove_dead()
    sample = next(made_up_samples(graph))[0]
    feeds = {value: sample[str(value.name)] for value in graph.inputs}
    readers = [node for node in graph if is_op(node, "Shape")]
    sizes = [node.outputs[0] for node in readers]
    for node, known in zip(readers, interpret(ancestors(sizes, lambda _: False), feeds, sizes)):
        new.anchor = node
        new.replace(node.outputs[0], new.constant(known))
    new.remove_dead()
    if any(use_count(value) for value in graph.inputs if value.name != HIDDEN):
        raise InputError(f"{export.first_decoder} is not Whisper's decoder. {EXPORT_AGAIN}")
    return graph
