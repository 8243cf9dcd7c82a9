"""Packed matrices and their products, on NumPy arrays."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from expected import activate, assert_product, i32, normal

import packdot as pd

VECTORS = Path(__file__).parents[2] / "vectors"
DEVICES = [info.name for info in pd.devices() if info.available]


def test_importing_needs_no_torch():
    check = "import sys, packdot; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=Path(pd.__file__).parents[1], check=True)


def test_every_public_name_has_a_docstring():
    names = set(pd.__all__) - {"__version__"}
    assert [name for name in names if not getattr(pd, name).__doc__] == []


@pytest.mark.parametrize("format", pd.formats())
def test_a_matrix_multiplies_and_keeps_its_weights_on_every_device(format):
    weights, x = normal(40, 512), normal(2, 3, 512)
    w = pd.quantize(weights, format.upper())
    exact, arrays = w.dequantize(), w.arrays()
    assert (w.format, w.shape, w.device) == (format, (40, 512), "cpu")
    assert w.nbytes == sum(array.nbytes for array in arrays.values())
    assert np.corrcoef(exact.ravel(), weights.ravel())[0, 1] > 0.6
    assert_product(pd.linear(x, w), x, exact)
    for device in DEVICES:
        w = w.to(device)
        np.testing.assert_array_equal(w.dequantize(), exact)
        if w.device == "cpu":
            assert_product(pd.linear(x, w), x, exact)
    for name, array in pickle.loads(pickle.dumps(w)).arrays().items():
        np.testing.assert_array_equal(array, arrays[name])


def test_the_bytes_are_those_of_gguf(need):
    gguf = need("gguf")
    w = pd.quantize(normal(4, 512), "q4_k")
    assert w.nbytes == 4 * 2 * 144
    theirs = gguf.dequantize(w.arrays()["data"].reshape(4, -1), gguf.GGMLQuantizationType.Q4_K)
    np.testing.assert_array_equal(w.dequantize(), theirs)


def test_quantize_takes_halves_and_any_strides():
    weights = normal(64, 8, dtype=np.float16).T
    np.testing.assert_array_equal(pd.quantize(weights, "f32").dequantize(), weights)


def test_fused_steps_follow_the_formula():
    gate_w, up_w = (pd.quantize(normal(6, 64, seed=seed), "f32") for seed in (1, 2))
    w = pd.stack([gate_w, up_w])
    x, norm, bias, gate, y = normal(5, 64), normal(64), normal(12), normal(6), normal(5, 6)
    t = x / np.sqrt((x**2).mean(1, keepdims=True) + 0.5) * norm @ w.dequantize().T + bias
    expected = y + gate * t[:, :6] / (1 + np.exp(-t[:, :6])) * t[:, 6:]
    fused = {"norm": norm, "eps": 0.5, "swiglu": True, "residual": y, "gate": gate}
    assert pd.linear(x, w, bias, **fused, out=y) is y
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["gelu_tanh", "clamped"])
def test_other_activations_join_the_halves(activation):
    x, w = normal(5, 64), pd.quantize(normal(12, 64), "f32")
    expected = activate(activation, *np.split(x @ w.dequantize().T.astype(float), 2, axis=1))
    y = pd.linear(x, w, swiglu=True, activation=activation)
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-4)


def test_the_transposed_product_takes_the_same_weights():
    w, x = pd.quantize(normal(24, 256), "q3_k"), normal(2, 3, 24)
    np.testing.assert_allclose(pd.transposed_linear(x, w), x @ w.dequantize(), atol=1e-5)
    out = np.empty((3, 256), np.float16)
    assert pd.transposed_linear(x[0], w, out=out) is out
    np.testing.assert_allclose(out, x[0] @ w.dequantize(), rtol=1e-3, atol=1e-5)
    with pytest.raises(ValueError, match=r"x must have the shape \[..., 24\], not \[3, 256\]"):
        pd.transposed_linear(out, w)


def test_arrays_are_used_where_they_lie():
    w = pd.quantize(normal(8, 64), "f32")
    wide, out = normal(4, 100), np.zeros((4, 20), np.float16)
    wide.flags.writeable = False
    pd.linear(wide[:, 10:74], w, out=out[:, 2:10])
    assert_product(out[:, 2:10], wide[:, 10:74], w.dequantize())
    assert not out[:, 10:].any() and not out[:, :2].any()
    assert pd.linear(wide[0, :64].astype(np.float16), w).dtype == np.float16
    assert pd.linear(wide[:0, :64], w).shape == (0, 8)


def test_slices_and_embeddings_are_the_same_weights():
    w = pd.quantize(normal(9, 768), "q5_k").to("cpu")
    exact = w.dequantize()
    np.testing.assert_array_equal(w.slice_rows(2, 7).dequantize(), exact[2:7])
    np.testing.assert_array_equal(w.slice_cols(256, 768).dequantize(), exact[:, 256:])
    np.testing.assert_array_equal(w.gather_rows(np.array([8, 0])).dequantize(), exact[[8, 0]])
    np.testing.assert_array_equal(pd.embed(i32([8, 0], [1, 1]), w), exact[[[8, 0], [1, 1]]])
    with pytest.raises(pd.Error, match="multiples of 256"):
        w.slice_cols(0, 100)
    with pytest.raises(IndexError, match="ids has 9"):
        pd.embed(i32(9), w)


def test_the_cpu_rounds_alike_whether_or_not_int8_is_allowed():
    x, w = normal(3, 256), pd.quantize(normal(8, 256), "q4_k")
    np.testing.assert_array_equal(pd.linear(x, w, activations="int8_allowed"), pd.linear(x, w))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": normal(2, 64, dtype=np.float64)}, TypeError, "x must be float32 .* not float64"),
        ({"x": normal(2, 64, dtype=">f4")}, TypeError, "x must be"),
        ({"x": normal(2, 64, dtype=object)}, TypeError, "x must be"),
        ({"x": [[1.0] * 64]}, TypeError, "x must be an array, not list"),
        ({"x": normal(2, 63)}, ValueError, r"x must have the shape \[..., 64\], not \[2, 63\]"),
        ({"x": normal(2, 128)[:, ::2]}, ValueError, "x must be contiguous"),
        ({"x": normal(64, 2).T}, ValueError, "x must be contiguous"),
        ({"x": normal(2, 64)[::-1]}, ValueError, "x must be contiguous"),
        ({"x": normal(2, 4, 64)[:, :3]}, ValueError, "x must be contiguous"),
        ({"x": np.broadcast_to(normal(64), (2, 64))}, ValueError, "x must be contiguous"),
        ({"x": np.zeros(257, np.uint8)[1:].view(np.float32)}, ValueError, "x is not aligned"),
        ({"w": normal(8, 64)}, TypeError, "w must be a PackedMatrix"),
        ({"bias": normal(7)}, ValueError, "bias must have the shape"),
        ({"bias": i32(*range(8))}, TypeError, "bias must be"),
        ({"out": normal(3, 8)}, ValueError, "out must have the shape"),
        ({"out": read_only(normal(2, 8))}, ValueError, "out is read-only"),
        ({"activations": "int4"}, ValueError, "activations must be"),
        ({"swiglu": True, "activation": "relu"}, ValueError, "activation must be"),
        ({"activation": "gelu_tanh"}, ValueError, "activation needs swiglu=True"),
    ],
)
def test_a_wrong_argument_is_named(change, kind, message):
    arguments = {"x": normal(2, 64), "w": pd.quantize(normal(8, 64), "q4_0"), **change}
    with pytest.raises(kind, match=message):
        pd.linear(**arguments)


@pytest.mark.parametrize(
    ("array", "format", "kind", "message"),
    [
        (normal(2, 64, dtype=np.float64), "q4_0", TypeError, "array must be float32"),
        (normal(64), "q4_0", ValueError, "array must have the shape"),
        (normal(0, 64), "q4_0", ValueError, "array is empty"),
        (normal(2, 64), "q4_k", pd.Error, "multiple of 256, not 64"),
        (normal(2, 64), "q9", pd.Error, "unknown type 'q9'"),
        (normal(2, 64) * np.inf, "q8_0", pd.Error, "not finite"),
    ],
)
def test_quantize_says_what_it_refuses(array, format, kind, message):
    with pytest.raises(kind, match=message):
        pd.quantize(array, format)


def test_arrays_are_checked_and_copied():
    w = pd.quantize(normal(3, 64), "w8a8")
    arrays = {name: array.copy() for name, array in w.arrays().items()}
    again = pd.PackedMatrix.from_arrays(w.type, arrays)
    arrays["data"][:] = 0
    np.testing.assert_array_equal(again.dequantize(), w.dequantize())
    assert not w.arrays()["data"].flags.writeable
    with pytest.raises(pd.Error, match="needs 12 bytes of scales, not 0"):
        pd.PackedMatrix.from_arrays(w.type, {"data": arrays["data"]})


def test_pickles_of_version_1_stay_readable():
    unpickle = pickle.loads(b"cpackdot._matrix\n_unpickle\n.")
    stored = ("f16", 1, 2, 0, "f16", "u8", 2.0), {"data": np.float16([1, 3]).view(np.uint8)}
    assert unpickle(1, *stored).dequantize().tolist() == [[2, 6]]
    with pytest.raises(ValueError, match="version 2"):
        unpickle(2, *stored)


def test_gguf_tensors_are_found_by_name(need):
    gguf = need("gguf")
    path = VECTORS / "weights/formats.gguf"
    checkpoint = pd.Checkpoint(path)
    known = {"Q4_K", "Q6_K", "Q8_0", "IQ4_XS"}
    readable = [name for name, info in checkpoint.tensors.items() if info.type.upper() in known]
    assert {checkpoint[name].format.upper() for name in readable} == known
    for name in readable:
        w = checkpoint[name]
        data = w.arrays()["data"].reshape(w.shape[0], -1)
        theirs = gguf.dequantize(data, gguf.GGMLQuantizationType[w.format.upper()])
        np.testing.assert_array_equal(w.dequantize(), theirs)
    assert "absent" not in checkpoint
    with pytest.raises(KeyError, match="absent"):
        checkpoint["absent"]


def test_a_checkpoint_is_saved_as_the_command_saves_it(packdot, tiny_llama, tmp_path):
    packdot("quantize", tiny_llama, tmp_path / "command.gguf", "--type", "q4_k_m")
    pd.Checkpoint(tiny_llama, type="q4_k_m").save(tmp_path / "é.gguf")
    assert (tmp_path / "é.gguf").read_bytes() == (tmp_path / "command.gguf").read_bytes()
    checkpoint = pd.Checkpoint(str(tmp_path / "é.gguf"))
    assert checkpoint.metadata["llama.block_count"] == 2
    assert checkpoint.tensors["output_norm.weight"] == ((64,), "f32", 256)
    w = checkpoint["blk.0.ffn_down.weight"]
    del checkpoint
    assert w.dequantize().shape == (64, 256)
    with pytest.raises(pd.Error, match="nothing.gguf"):
        pd.Checkpoint(tmp_path / "nothing.gguf")
