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


def recurrent():
    return parsed(
        """(float[1,16] x, float[1,16] h) => (float[1,16] y, float[1,16] next) {
        a = Gemm(x, W)  b = Gemm(h, R)  s = Add(a, b)  next = Tanh(s)  y = Gemm(next, W) }""",
        W=weights(16, 16),
        R=weights(16, 16, seed=1) / 2,
    )


def integrator():
    """Its state is a sum, to which each step adds little."""
    return parsed(
        """(float[1,16] x, float[1,16] h) => (float[1,16] y, float[1,16] next) {
        a = Gemm(x, I)  next = Add(a, h)  y = Gemm(next, I) }""",
        I=np.eye(16, dtype=np.float32),
    )


_COUNTERS = ", int64[B,N] attention_mask, int64[B,T] position_ids"
_GIVEN = """p = Gather(P, position_ids)  m = Cast<to=1>(attention_mask)  off = Sub(m, unit)
    bias = Mul(off, huge)"""
# The position is the cache's length, and the scores fall with a token's age.
_COUNTED = """sizes = Shape("past_key_values.0.key")  n = Gather(sizes, one)  p = Gather(P, n)
    all = Add(n, one)  places = Range(zero, all, one)  ages = Sub(places, n)
    bias = Cast<to=1>(ages)"""


def decoder(has_counters=True, mixing="w = Softmax(biased)"):
    """One attention layer whose cache grows, with positions for 12 tokens."""
    return parsed(
        f"""(int64[B,T] input_ids, float[B,P,8] "past_key_values.0.key"
        {_COUNTERS if has_counters else ""}) => (float[B,T,12] logits, float[B,N,8] "present.0.key")
        {{ {_GIVEN if has_counters else _COUNTED}
        e = Gather(E, input_ids)  x = Add(e, p)  k = MatMul(x, K)
        "present.0.key" = Concat<axis=1>("past_key_values.0.key", k)
        keys = Transpose<perm=[0,2,1]>("present.0.key")  s = MatMul(x, keys)  biased = Add(s, bias)
        {mixing}  mixed = MatMul(w, "present.0.key")  logits = MatMul(mixed, V) }}""",
        E=3 * weights(len(WORDS), 8),
        P=3 * weights(12, 8, seed=1),
        K=weights(8, 8),
        V=weights(8, 12),
        **{"zero": 0, "one": 1, "unit": np.float32(1), "huge": np.float32(3e38)},
    )
