"""MatMulNBits weights against onnxruntime."""

import numpy as np
import pytest
from availability import require
from expected import normal

import packdot as pd

onnx = require("onnx")
onnxruntime = require("onnxruntime")


def their_product(x, inputs, attributes):
    helper = onnx.helper
    node = helper.make_node(
        "MatMulNBits", ["x", *inputs], ["y"], domain="com.microsoft", **attributes
    )
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [[helper.make_tensor_value_info(name, kind, None)] for name in "xy"]
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "product", *ends, stored)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})[0]


@pytest.mark.parametrize("zeros", ["absent", "packed", "float"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("k", "block_size"), [(96, 32), (200, 16), (300, 128)])
def test_weights_mean_what_they_do_in_onnxruntime(k, block_size, dtype, zeros):
    random = np.random.default_rng(k)
    n, blocks = 13, -(-k // block_size)
    inputs = {
        "B": random.integers(256, size=(n, blocks, block_size // 2), dtype=np.uint8),
        "scales": random.uniform(-0.1, 0.1, (n, blocks)).astype(dtype),
    }
    if zeros == "packed":
        inputs["zero_points"] = random.integers(256, size=(n, (blocks + 1) // 2), dtype=np.uint8)
    if zeros == "float":
        inputs["zero_points"] = random.uniform(0, 15, (n, blocks)).astype(dtype)
    attributes = {"K": k, "N": n, "bits": 4, "block_size": block_size, "accuracy_level": 1}
    w = pd.from_matmul_nbits(**inputs, **attributes)

    rounding = 4 * np.finfo(dtype).eps
    weights = their_product(np.eye(k, dtype=dtype), inputs, attributes).T
    x = normal(5, k, dtype=dtype)
    product = their_product(x, inputs, attributes)
    bound = rounding * (np.abs(x) @ np.abs(weights.T))
    assert (np.abs(pd.linear(x, w, activations="floats") - product) <= bound).all()
    np.testing.assert_allclose(w.dequantize(), weights, rtol=rounding, atol=rounding)


def test_wrong_inputs_are_named():
    codes, scales = np.zeros((2, 2, 16), np.uint8), normal(2, 2)
    sizes = {"K": 64, "N": 2, "block_size": 32}
    with pytest.raises(ValueError, match="bits must be 4"):
        pd.from_matmul_nbits(codes, scales, **sizes, bits=8)
    with pytest.raises(ValueError, match="scales must have 4 elements"):
        pd.from_matmul_nbits(codes, scales[0], **sizes)
    with pytest.raises(TypeError, match="zero_points must be"):
        pd.from_matmul_nbits(codes, scales, scales.astype(np.int32), **sizes)
