"""The codebook formats and FP8, against the `gguf` package and PyTorch."""

import pickle

import numpy as np
import pytest

import packdot as pd

CODEBOOKS = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]


def random_blocks(gguf, name):
    """Enough to name every point of the codebook many times."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = np.random.default_rng(1).integers(
        0, 256, (512, 4, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8
    )
    data[..., -1 if name == "iq1_m" else 1] &= 0xBF  # which keeps the scale finite
    return kind, data.reshape(512, -1)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_a_codebook_decodes_bit_for_bit(need, tmp_path, name):
    gguf = need("gguf")
    kind, data = random_blocks(gguf, name)
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "none")
    writer.add_tensor("w", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    matrix = pd.Checkpoint(tmp_path / "w.gguf")["w"]
    assert matrix.format == name
    assert matrix.dequantize().tobytes() == gguf.dequantize(data, kind).tobytes()
    assert pickle.loads(pickle.dumps(matrix.to("cpu"))).arrays()["data"].tobytes() == data.tobytes()
    assert name not in pd.formats()
    with pytest.raises(pd.Error, match=f"runs {name}, but does not quantise"):
        pd.quantize(np.zeros((1, 256), np.float32), name)


def test_fp8_is_pytorchs(need):
    torch = need("torch")
    codes = torch.arange(256, dtype=torch.uint8)
    matrix = pd.PackedMatrix.from_arrays(pd.MatrixType("f8_e4m3", 1, 256), {"data": codes})
    np.testing.assert_array_equal(matrix.dequantize()[0], codes.view(torch.float8_e4m3fn).float())
    values = torch.randn(8, 100) * torch.logspace(-8, 0, 100)
    packed = pd.quantize(values, "f8_e4m3")
    expected = (values / packed.type.multiplier).to(torch.float8_e4m3fn).view(torch.uint8)
    np.testing.assert_array_equal(packed.arrays()["data"], expected.flatten())
