"""Routing and experts, on NumPy arrays."""

import pickle

import numpy as np
import pytest
from expected import activate, i32, mixture, normal, rms_norm
from tiny_folder import random_weights, write_folder

import packdot as pd

COUNT, INPUTS, WIDTH, OUTPUTS = 6, 256, 64, 40
ROUTER = normal(COUNT, INPUTS) / 16


def packed(rows, cols, format, seed=0):
    return pd.quantize(normal(COUNT * rows, cols, seed=seed) / np.float32(cols**0.5), format)


def by_expert(matrix):
    return matrix.dequantize().reshape(COUNT, -1, matrix.shape[1])


def assert_close(got, expected, tolerance):
    """Each token's error is measured against that token's own result."""
    error = np.linalg.norm(got - expected, axis=-1)
    assert (error <= tolerance * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize("normalize", [True, False])
def test_softmax_routing(normalize):
    x, norm, bias = normal(2, 5, INPUTS), normal(INPUTS), normal(COUNT)
    chosen, shares = pd.route(x, ROUTER, 3, bias=bias, norm=norm, eps=0.5, normalize=normalize)
    scores = np.exp(rms_norm(x, norm, 0.5) @ ROUTER.T + bias)
    best = np.argsort(-scores)[..., :3]
    kept = np.take_along_axis(scores, best, -1)
    np.testing.assert_array_equal(chosen, best.astype(np.int32), strict=True)
    total = (kept if normalize else scores).sum(-1, keepdims=True)
    np.testing.assert_allclose(shares, kept / total, rtol=1e-4)


def test_a_choice_bias_chooses_but_is_no_part_of_a_share():
    x, choice_bias = normal(9, INPUTS, dtype=np.float16), normal(COUNT) / 2
    chosen, shares = pd.route(x, ROUTER, 2, scoring="sigmoid", choice_bias=choice_bias, scale=2.5)
    scores = 1 / (1 + np.exp(-x.astype(np.float64) @ ROUTER.T))
    best = np.argsort(-scores - choice_bias)[:, :2]
    assert (best != np.argsort(-scores)[:, :2]).any()
    np.testing.assert_array_equal(chosen, best)
    kept = np.take_along_axis(scores, best, -1)
    assert shares.dtype == np.float32
    np.testing.assert_allclose(shares, 2.5 * kept / kept.sum(1, keepdims=True), rtol=1e-4)


@pytest.mark.parametrize(
    ("formats", "device", "tolerance"),
    [
        (("f16", "f16", "f32"), "cpu", 1e-5),
        (("q4_k", "q6_k", "q8_0"), "reference", 1e-5),
        # The CPU rounds the inputs of both products to int8.
        (("q4_k", "q4_k", "q5_0"), "cpu", 0.04),
    ],
)
def test_the_chosen_experts_are_mixed(formats, device, tolerance):
    gate, up = (packed(WIDTH, INPUTS, format, seed) for seed, format in enumerate(formats[:2]))
    down = packed(OUTPUTS, WIDTH, formats[2])
    w = pd.PackedExperts((gate, up), down, COUNT, device=device)
    assert (w.count, w.shape, w.device) == (COUNT, (OUTPUTS, INPUTS), "cpu")
    x, norm, residual = normal(7, INPUTS), normal(INPUTS), normal(7, OUTPUTS)
    chosen, shares = pd.route(x, ROUTER, 2)
    y = pd.experts(x, w, chosen, shares, norm=norm, eps=0.5, residual=residual)
    expected = mixture(rms_norm(x, norm, 0.5), *map(by_expert, (gate, up, down)), chosen, shares)
    assert_close(y - residual, expected, tolerance)


def test_fused_gates_and_ups_an_absent_expert_and_a_result_in_place():
    gate_up, down = packed(2 * WIDTH, INPUTS, "bf16"), packed(INPUTS, WIDTH, "bf16")
    x, chosen = normal(1, 2, INPUTS), i32([[5, -1], [0, 3]])
    shares = np.float32([[[0.5, 9], [1, -2]]])
    weights = *np.split(by_expert(gate_up), 2, axis=1), by_expert(down)
    expected = mixture(x[0], *weights, chosen[0], shares[0] * (chosen[0] >= 0))
    assert pd.experts(x, pd.PackedExperts(gate_up, down, COUNT), chosen, shares, out=x) is x
    assert_close(x[0], expected, 1e-5)


def test_each_expert_scales_its_own_share():
    x, scales = normal(9, INPUTS), normal(COUNT)
    chosen, shares = pd.route(x, ROUTER, 2)
    same, scaled = pd.route(x, ROUTER, 2, expert_scales=scales)
    np.testing.assert_array_equal(same, chosen)
    np.testing.assert_allclose(scaled, shares * scales[chosen], rtol=1e-5)


@pytest.mark.parametrize("activation", ["gelu_tanh", "clamped"])
def test_experts_have_biases_and_other_activations(activation):
    gate_up, down = packed(2 * WIDTH, INPUTS, "f16"), packed(OUTPUTS, WIDTH, "f16")
    first, last = 5 * normal(COUNT, 2 * WIDTH), normal(COUNT, OUTPUTS)
    x, w = normal(7, INPUTS), pd.PackedExperts(gate_up, down, COUNT)
    chosen, shares = pd.route(x, ROUTER, 2)
    y = pd.experts(x, w, chosen, shares, activation=activation, gate_up_bias=first, down_bias=last)
    sums = np.einsum("ti,tkoi->tko", x, by_expert(gate_up)[chosen], dtype=float) + first[chosen]
    hidden = activate(activation, *np.split(sums, 2, axis=2))
    outputs = np.einsum("tki,tkoi->tko", hidden, by_expert(down)[chosen]) + last[chosen]
    assert_close(y, np.einsum("tk,tko->to", shares, outputs), 1e-5)


def test_refusals_name_the_argument():
    gate, down = packed(WIDTH, INPUTS, "q8_0"), packed(OUTPUTS, WIDTH, "q8_0")
    w, x = pd.PackedExperts((gate, gate), down, COUNT), normal(3, INPUTS)
    chosen, shares = pd.route(x, ROUTER, 2)
    valid, halves = (x, w, chosen, shares), normal(COUNT, OUTPUTS, dtype=np.float16)
    for call, kind, cause in [
        (lambda: pd.PackedExperts(gate, down, COUNT), ValueError, "gate_up must have 768 rows"),
        (lambda: pd.PackedExperts((gate, gate), down, 7), ValueError, "not those of 7 experts"),
        (lambda: pd.PackedExperts(x, down, COUNT), TypeError, "gate_up must be a PackedMatrix"),
        (lambda: pickle.dumps(w), TypeError, "pickle the matrices"),
        (lambda: pd.route(x, ROUTER, 7), ValueError, "top_k must be 1 to the 6 experts"),
        (lambda: pd.route(x, ROUTER.astype(np.float16), 2), TypeError, "router must be float32"),
        (lambda: pd.route(x, ROUTER, 2, scoring="tanh"), ValueError, "scoring must be"),
        (lambda: pd.route(x, ROUTER, 2, choice_bias=normal(6)), ValueError, "needs scoring"),
        (lambda: pd.experts(x, gate, chosen, shares), TypeError, "w must be a PackedExperts"),
        (lambda: pd.experts(x[:, :9], w, chosen, shares), ValueError, "x must have the shape"),
        (lambda: pd.experts(x, w, chosen, shares[:, :1]), ValueError, "shares must have the"),
        (lambda: pd.experts(x, w, chosen.astype(int), shares), TypeError, "chosen must be int32"),
        (lambda: pd.route(x, ROUTER, 2, expert_scales=normal(5)), ValueError, "expert_scales must"),
        (lambda: pd.experts(*valid, activation="relu"), ValueError, "activation must be"),
        (lambda: pd.experts(*valid, gate_up_bias=halves), ValueError, r"shape \[6, 128\]"),
        (lambda: pd.experts(*valid, down_bias=halves), TypeError, "down_bias must be float32"),
    ]:
        with pytest.raises(kind, match=cause):
            call()


def test_a_model_tells_of_its_experts_and_its_window(tiny_llama, tmp_path):
    def settings(folder):
        model = pd.LanguageModel(folder, device="cpu")
        return model.experts, model.chosen_experts, model.sliding_window

    assert settings(tiny_llama) == (0, 0, 0)
    mistral = write_folder(tmp_path / "mistral", model_type="mistral", sliding_window=24)
    assert settings(mistral) == (0, 0, 24)

    weights = {name: each for name, each in random_weights().items() if ".mlp." not in name}
    shapes = {"router.layer": (4, 64), "input_linear": (4, 512, 64), "output_linear": (4, 64, 256)}
    for layer in range(2):
        for part, shape in shapes.items():
            weights[f"model.layers.{layer}.block_sparse_moe.{part}.weight"] = normal(*shape)
    config = {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 3}
    assert settings(write_folder(tmp_path / "granite", weights, **config)) == (4, 3, 0)
