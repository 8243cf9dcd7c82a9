"""Random operands, and plain formulas for the results."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def i32(*values):
    return np.array(values, np.int32)


def product_bound(x, weights):
    """Activations are rounded to int8 in groups, or they and the weights to bf16."""
    x, weights = np.abs(x), np.abs(weights)
    return x.max(-1, keepdims=True) / 254 * weights.sum(1) + 2**-6 * x @ weights.T + 1e-6


def assert_product(got, x, weights, bias=0):
    x, weights = np.asarray(x, np.float64), np.asarray(weights, np.float64)
    error = np.asarray(got, np.float64) - (x @ weights.T + bias)
    assert (np.abs(error) <= product_bound(x, weights) + 2**-8 * np.abs(bias)).all()
    # The bound is for the worst case, and roundings mostly cancel.
    assert np.linalg.norm(error) <= 0.015 * np.linalg.norm(x @ weights.T + bias)


def softmax_attention(q, k, v, visible, scale=None):
    """q, k and v are [tokens, heads, size], and visible is [queries, heads, keys]."""
    k, v = (np.repeat(each.astype(np.float64), q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = np.einsum("qhd,khd->qhk", q, k) * (scale or q.shape[2] ** -0.5)
    weights = np.exp(scores) * visible
    total = weights.sum(2)
    return np.einsum("qhk,khd->qhd", weights / total[..., None], v), np.log(total)


def with_sinks(y, lse, sinks):
    return y / (1 + np.exp(sinks - lse))[..., None]


def mask_of(visible):
    """From booleans [tokens, a multiple of 64 keys]."""
    return np.packbits(visible, axis=1, bitorder="little").view(np.int32)


def causal(queries, keys):
    return np.tri(queries, keys, keys - queries, dtype=bool)[:, None]


def windowed(queries, keys, window):
    return causal(queries, keys) & ~np.tri(queries, keys, keys - queries - window, bool)[:, None]


def rms_norm(x, weight, eps):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def activate(activation, g, u):
    if activation == "gelu_tanh":
        return g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u
    if activation == "clamped":
        g = np.minimum(g, 7)
        return g / (1 + np.exp(-1.702 * g)) * (np.clip(u, -7, 7) + 1)
    return g / (1 + np.exp(-g)) * u


def mixture(x, gates, ups, downs, chosen, shares):
    """The weights are [experts, outputs, inputs], and x is [tokens, inputs]."""
    gate, up = (np.einsum("ti,tkoi->tko", x, each[chosen], dtype=float) for each in (gates, ups))
    return np.einsum("tk,tki,tkoi->to", shares, activate("silu", gate, up), downs[chosen])


def tokens_of(pool, pages, length):
    """[length, heads, size] from a pool of [pages, heads, page_tokens, size]."""
    return np.concatenate([pool[page].swapaxes(0, 1) for page in pages])[:length]


def decode_fp4(codes, scales):
    """`scales` are the values, not their bytes."""
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return E2M1[nibbles] * np.repeat(scales, nibbles.shape[-1] // scales.shape[-1], -1)


def e4m3(codes):
    exponent, mantissa = (codes >> 3 & 15).astype(int), codes & 7
    size = np.where(exponent > 0, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa * 2.0**-9)
    return np.where(codes >> 7, -size, size)
