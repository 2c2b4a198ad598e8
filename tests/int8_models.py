"""Small models with what makes trained ones hard to quantise, and samples for them."""

from functools import cache

import numpy as np
from compiler_graphs import error, normal, run
from text_models import model

import npuopt

PICTURE = "float[1,3,16,16] x"
PADDED = "pads=[1,1,1,1]"


def samples(count, shape=(1, 3, 16, 16), seed=0):
    """Neighbouring numbers are alike, as in a picture."""
    noise = normal(count, *shape, seed=seed)
    smooth = noise + np.roll(noise, 1, -1) + np.roll(noise, 1, -2) + normal(count, *shape[:2], 1, 1)
    return [{"x": x / 2} for x in smooth]


def weight(*shape, seed=0, spread=0.0):
    """With `spread`, filters differ in size by that many powers of two."""
    sizes = 2 ** np.linspace(-spread / 2, spread / 2, shape[0], dtype=np.float32)
    data = normal(*shape, seed=seed + 1) / np.float32(np.prod(shape[1:]) ** 0.5)
    return data * sizes.reshape(-1, *[1] * (len(shape) - 1))


@cache
def mobile_net(spread=0.0, bias=0.2, classifies=True):
    """A classifier with a depthwise block, a shortcut, a pool and a Concat.

    Its logits are centred, which magnifies any error. Without `classifies` they are not.
    """
    body = f"""
        a = Conv<{PADDED}>(x, w1, b1) b = Relu(a)
        c = Conv<{PADDED}, group=16>(b, w2, b2) d = Clip(c, zero, six)
        e = Conv(d, w3, b3) f = Conv<{PADDED}>(x, w4) g = Add(e, f) h = Relu(g)
        i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(h)
        j = Conv<{PADDED}>(i, w5, b1) k = Sigmoid(j) l = Mul(j, k) m = Concat<axis=1>(l, i)
        n = GlobalAveragePool(m) o = Flatten(n) y = Gemm<transB=1>(o, w6, b6)
    """
    undo = 2 ** np.linspace(spread / 2, -spread / 2, 16, dtype=np.float32)
    weights = {
        "w1": weight(16, 3, 3, 3, spread=spread),
        "w2": weight(16, 1, 3, 3, seed=1) * undo.reshape(-1, 1, 1, 1),
        "w3": weight(16, 16, 1, 1, seed=2),
        "w4": weight(16, 3, 3, 3, seed=3) / 2,
        "w5": weight(16, 16, 3, 3, seed=4),
        "w6": weight(10, 32, seed=5) * 40,
        "b6": np.zeros(10, np.float32),
        "b1": normal(16, seed=7) / 5 / undo,
        "b2": normal(16, seed=8) / 5,
        "b3": normal(16, seed=9) * np.float32(bias),
    }
    biased = model(PICTURE, body, zero=0.0, six=6.0, **weights)
    if not classifies:
        return biased
    weights["b6"] -= np.mean([run(biased, x)["y"][0] for x in samples(16)], axis=0)
    return model(PICTURE, body, zero=0.0, six=6.0, **weights)


def detector():
    """Boxes of up to 640 pixels beside scores of which few are high, as [1, 8, 256]."""
    body = f"""
        a = Conv<{PADDED}>(x, w1) b = Relu(a) c = Conv(b, w2) d = Conv(b, w3, b3)
        e = Sigmoid(c) f = Mul(e, sides) g = Add(f, cells) h = Sigmoid(d)
        [join] i = Concat<axis=1>(g, h) y = Reshape(i, flat)
    """
    cells = np.concatenate([np.mgrid[:16, :16] * 40, np.full((2, 16, 16), 30)])[None]
    return model(
        PICTURE,
        body,
        w1=weight(16, 3, 3, 3),
        w2=weight(4, 16, 1, 1, seed=1),
        w3=weight(4, 16, 1, 1, seed=2) * 2,
        b3=np.full(4, -3, np.float32),
        sides=10.0,
        cells=cells.astype(np.float32),
        flat=[1, 8, 256],
    )


@cache
def encoder(loud=300.0, padding=0.0):
    """A transformer's block with a channel `loud` times the rest, and `padding` in token 0."""
    body = """
        a = Gather(table, input_ids) n = LayerNormalization(a, gain, shift)
        m = Cast<to=1>(attention_mask) o = Sub(m, one) p = Mul(o, huge)
        q = MatMul(a, wq) v = MatMul(a, wv) k = Transpose<perm=[0,2,1]>(n) s = MatMul(q, k)
        t = Add(s, p) u = Softmax(t) c = MatMul(u, v) r = Add(c, n)
        d = LayerNormalization(r, uneven, shift) e = MatMul(d, up) f = Add(e, lift) g = Sigmoid(f)
        h = Mul(f, g) i = MatMul(h, down) j = Add(i, shift) l = Add(j, r) z = Mul(l, quiet)
        w = Unsqueeze(m, second) y = MatMul(w, z)
    """
    table, sizes = normal(20, 32), np.ones(32, np.float32)
    table[0] *= 1 + padding
    sizes[3] = loud
    return model(
        "int64[1,16] input_ids, int64[1,16] attention_mask",
        body,
        17,
        **{"table": table, "gain": np.ones(32, np.float32), "shift": normal(32, seed=3) / 9},
        **{"wq": weight(32, 32) / 6, "wv": weight(32, 32, seed=1), "lift": normal(64) / 9},
        **{
            "up": weight(64, 32, seed=2).T / sizes[:, None],
            "down": weight(32, 64, seed=3).T * sizes,
        },
        **{"uneven": sizes, "quiet": 1 / sizes, "one": 1.0, "huge": 1e4, "second": [1]},
    )


def sentences(count, seed=0):
    """Samples for the encoder. Token 0 pads them."""
    random = np.random.default_rng(seed)
    masks = (np.arange(16) < random.integers(6, 15, (count, 1, 1))).astype(np.int64)
    return [{"input_ids": random.integers(1, 20, (1, 16)) * x, "attention_mask": x} for x in masks]


def quantize(source, chip, data, output=None, **options):
    quantize = npuopt.QuantizeOptions(**options)
    return npuopt.optimize(source, chip, data=data, output=output, quantize=quantize)


def int8_error(source, int8, feeds):
    """The relative error of all outputs on these samples."""
    got, want = (
        np.concatenate([y.ravel() for x in feeds for y in run(each, x).values()])
        for each in (int8, source)
    )
    return error(got, want)
