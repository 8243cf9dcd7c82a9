"""Gated DeltaNet, on NumPy arrays."""

import numpy as np
import pytest
from expected import i32, normal, rms_norm

import packdot as pd

KEY_HEADS, HEADS, SIZE = 2, 4, 32
WEIGHTS = {
    "taps": normal(4, (2 * KEY_HEADS + HEADS) * SIZE),
    "rates": -np.exp(normal(HEADS) - 2),
    "a_bias": normal(HEADS, seed=1),
    "norm": normal(SIZE),
}


def inputs(tokens):
    qkv, z = normal(tokens, 2 * KEY_HEADS + HEADS, SIZE), normal(tokens, HEADS, SIZE)
    return qkv, z, normal(tokens, HEADS), normal(tokens, HEADS, seed=1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def delta_net(qkv, z, b, a, key_heads):
    padded = np.pad(qkv.reshape(len(qkv), -1).astype(np.float64), [(3, 0), (0, 0)])
    mixed = sum(WEIGHTS["taps"][j] * padded[j : j + len(qkv)] for j in range(4)).reshape(qkv.shape)
    q, k, v = np.split(mixed * sigmoid(mixed), [KEY_HEADS, 2 * KEY_HEADS], 1)
    q, k = ((x / np.sqrt((x * x).sum(2, keepdims=True) + 1e-6))[:, key_heads] for x in (q, k))
    decays = np.exp(WEIGHTS["rates"] * np.logaddexp(0, a + WEIGHTS["a_bias"]))
    state, outputs = np.zeros((HEADS, SIZE, SIZE)), []
    for t in range(len(qkv)):
        state *= decays[t, :, None, None]
        delta = sigmoid(b[t, :, None]) * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
        state += k[t, :, :, None] * delta[:, None]
        outputs.append(np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(SIZE))
    return rms_norm(np.stack(outputs), WEIGHTS["norm"], 1e-6) * z * sigmoid(z), state


@pytest.mark.parametrize(("order", "key_heads"), [("grouped", [0, 0, 1, 1]), ("tiled", [0, 1] * 2)])
def test_a_prompt_and_then_its_end_again_from_a_snapshot(order, key_heads):
    given = inputs(20)
    expected, state = delta_net(*given, key_heads)
    states = np.full(pd.delta_state_shape(2, HEADS, SIZE), np.nan, np.float32)
    slots = {"sources": i32(-1), "targets": i32(0), "snapshots": i32(1), "snapshot_tokens": i32(13)}
    y = pd.delta_net(*given, states, cu_seqlens=i32(0, 20), head_order=order, **slots, **WEIGHTS)
    np.testing.assert_allclose(y, expected, atol=1e-3)
    np.testing.assert_allclose(states[0, :, :SIZE], state, atol=1e-5)

    rest = [each[13:] for each in given]
    again = pd.delta_net(
        *rest, states, cu_seqlens=i32(0, 7), sources=i32(1), head_order=order, **WEIGHTS
    )
    np.testing.assert_array_equal(again, y[13:])
    np.testing.assert_array_equal(states[1], states[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sources": i32(2)}, "slot 2 is outside the 2 states"),
        ({"cu_seqlens": i32(0, 4)}, "at most the 3 tokens"),
        ({"snapshots": i32(1)}, "must be given together"),
        ({"head_order": "mixed"}, "'grouped' or 'tiled'"),
        ({"rates": normal(3)}, r"rates must have the shape \[4\]"),
    ],
)
def test_refusals(change, message):
    states = np.zeros(pd.delta_state_shape(2, HEADS, SIZE), np.float32)
    arguments = WEIGHTS | {"cu_seqlens": i32(0, 3), "sources": i32(0)} | change
    with pytest.raises((pd.Error, ValueError), match=message):
        pd.delta_net(*inputs(3), states, **arguments)
