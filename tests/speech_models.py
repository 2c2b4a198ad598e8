"""Small models of text and sound, and a tokenizer for them."""

import json

import numpy as np
import onnx

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "sat", "on", "a", "mat", "café", "."]


def parsed(text, opset=17, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> m {text}')
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def weights(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return (values / np.sqrt(shape[0])).astype(np.float32)


def save_tokenizer(path, **more):
    """Whole words, between [CLS] and [SEP]."""
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    content = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    path.write_text(json.dumps(content | more), encoding="utf-8")
    return path


def encoder():
    """Its batch and its length are open."""
    return parsed(
        """(int64[B,T] input_ids, int64[B,T] attention_mask) => (float[B,T,8] y) {
        e = Gather(E, input_ids)  m = Cast<to=1>(attention_mask)  u = Unsqueeze(m, last)
        y = Mul(e, u) }""",
        E=weights(len(WORDS), 8),
        last=[2],
    )
