"""Tiny models written by the gguf package, against a forward pass in NumPy."""

import json

import numpy as np
import pytest

WIDTH, FFN, HEADS, KV_HEADS, HEAD, VOCABULARY = 256, 512, 4, 2, 128, 101
EPS, BASE = 1e-6, 1e6
TOKENS = [(7 * i * i + 3 * i) % VOCABULARY for i in range(20)]
YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 8192}

PACKAGE_TYPES = [
    *["F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K"],
    *["Q6_K", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"],
]
# The package cannot decode these. name: id, weights in a block, bits in a code, scale last
BONSAI_TYPES = {
    "q1_0": (41, 128, 1, False),
    "q2_0": (42, 64, 2, False),
    "pq2_0": (42, 128, 2, False),
    "tq2_0_g128": (42, 128, 2, True),
}


def package_blocks(gguf, random, name):
    """Random bytes, kept where they happen to decode to weights of a usual size."""
    kind = gguf.GGMLQuantizationType[name]
    data = random.integers(0, 256, (20_000, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(data, kind)
        size = np.sqrt(np.mean(values**2, axis=1)) / (1024 if name == "NVFP4" else 1)
    usual = (size > 0.03) & (size < 0.08)
    return int(kind), data[usual], values[usual]


def bonsai_blocks(random, name):
    kind, length, bits, scale_last = BONSAI_TYPES[name]
    codes = random.integers(0, bits + 1, (500, length))
    scales = random.uniform(0.03, 0.08, (500, 1)).astype(np.float16)
    packed = (codes.reshape(500, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    fields = [scales.view(np.uint8), packed]
    values = (codes * (2 // bits) - 1) * scales.astype(np.float32)
    return kind, np.hstack(fields[::-1] if scale_last else fields), values


class Model:
    """One layer with a tied head, whose matrices all have one type."""

    def __init__(self, gguf, architecture, type_name, scaling=None, rope_freqs=False):
        self.gguf, self.architecture, self.scaling = gguf, architecture, scaling or {}
        self.values, self.stored = {}, {}
        random = np.random.default_rng(0)
        if type_name in BONSAI_TYPES:
            kind, data, values = bonsai_blocks(random, type_name)
        else:
            kind, data, values = package_blocks(gguf, random, type_name)

        for name, (rows, cols) in {
            "token_embd": (VOCABULARY, WIDTH),
            "blk.0.attn_q": (HEADS * HEAD, WIDTH),
            "blk.0.attn_k": (KV_HEADS * HEAD, WIDTH),
            "blk.0.attn_v": (KV_HEADS * HEAD, WIDTH),
            "blk.0.attn_output": (WIDTH, HEADS * HEAD),
            "blk.0.ffn_gate": (FFN, WIDTH),
            "blk.0.ffn_up": (FFN, WIDTH),
            "blk.0.ffn_down": (WIDTH, FFN),
        }.items():
            chosen = random.integers(0, len(data), (rows, cols // values.shape[1]))
            self.stored[f"{name}.weight"] = (kind, (rows, cols), data[chosen])
            self.values[f"{name}.weight"] = values[chosen].reshape(rows, cols)
            if type_name == "NVFP4":
                self.add_vector(f"{name}.scale", random.uniform(0.5, 1.5, 1) / 1024)
                self.values[f"{name}.weight"] *= self.values[f"{name}.scale"]
            if architecture == "qwen2" and name[-2:] in ("_q", "_k", "_v"):
                self.add_vector(f"{name}.bias", random.normal(0, 0.3, rows))

        norms = {"output_norm": WIDTH, "blk.0.attn_norm": WIDTH, "blk.0.ffn_norm": WIDTH}
        if architecture == "qwen3":
            norms |= {"blk.0.attn_q_norm": HEAD, "blk.0.attn_k_norm": HEAD}
        for name, size in norms.items():
            self.add_vector(f"{name}.weight", random.normal(1, 0.2, size))
        if rope_freqs:
            self.add_vector("rope_freqs.weight", random.uniform(1, 8, HEAD // 2))

    def add_vector(self, name, values):
        self.values[name] = values.astype(np.float32)
        self.stored[name] = (0, values.shape, self.values[name])

    def write(self, path, prefix=None, alignment=None, count="UINT32"):
        writer = self.gguf.GGUFWriter(path, self.architecture)
        if alignment:
            writer.add_custom_alignment(alignment)
        types = self.gguf.GGUFValueType
        for key, value in {
            "block_count": 1,
            "context_length": 32_000,
            "embedding_length": WIDTH,
            "feed_forward_length": FFN,
            "attention.head_count": HEADS,
            "attention.head_count_kv": [KV_HEADS],
            "attention.key_length": HEAD,
            "attention.value_length": HEAD,
            "attention.layer_norm_rms_epsilon": EPS,
            "rope.freq_base": BASE,
            **{f"rope.scaling.{key}": value for key, value in self.scaling.items()},
        }.items():
            kind = types[count] if isinstance(value, int) else types.get_type(value)
            writer.add_key_value(f"{prefix or self.architecture}.{key}", value, kind)
        for name, (kind, shape, data) in self.stored.items():
            # As int8, the package takes the shape and the id as they are given.
            writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def rotate(self, x):
        """Gives each rotated pair as a complex number."""
        pairs = np.arange(HEAD // 2)
        frequencies = BASE ** (-2 * pairs / HEAD) / self.values.get("rope_freqs.weight", 1)
        factor, magnitude = self.scaling.get("factor", 1), 1
        if self.scaling.get("type") == "yarn":
            turns = self.scaling["original_context_length"] / (2 * np.pi * np.array([32, 1]))
            fast, slow = HEAD * np.log(turns) / (2 * np.log(BASE))
            stretch = np.interp(pairs, [np.floor(fast), np.ceil(slow)], [1, 1 / factor])
            frequencies, magnitude = frequencies * stretch, 1 + 0.1 * np.log(factor)
        else:
            frequencies = frequencies / factor
        a, b = (x[..., ::2], x[..., 1::2]) if self.architecture == "llama" else np.split(x, 2, -1)
        angles = np.arange(len(x))[:, None, None] * frequencies
        return magnitude * (a + 1j * b) * np.exp(1j * angles)

    def logits(self, tokens, int8=False):
        def norm(name, x):
            scale = np.sqrt(np.mean(x**2, -1, keepdims=True) + EPS)
            return x / scale * self.values[f"{name}.weight"]

        def linear(name, x):
            if int8:
                groups = x.reshape(-1, 256)
                step = np.abs(groups).max(-1, keepdims=True) / 127
                x = (np.round(groups / step) * step).reshape(x.shape)
            return x @ self.values[f"{name}.weight"].T + self.values.get(f"{name}.bias", 0)

        x = self.values["token_embd.weight"][tokens].astype(np.float64)
        y = norm("blk.0.attn_norm", x)
        q, k, v = (linear(f"blk.0.attn_{part}", y).reshape(len(x), -1, HEAD) for part in "qkv")
        if self.architecture == "qwen3":
            q, k = norm("blk.0.attn_q_norm", q), norm("blk.0.attn_k_norm", k)
        q, k, v = (part.swapaxes(0, 1) for part in (self.rotate(q), self.rotate(k), v))
        k, v = (np.repeat(part, HEADS // KV_HEADS, 0) for part in (k, v))
        weights = np.tril(np.exp((q @ k.conj().swapaxes(1, 2)).real / np.sqrt(HEAD)))
        mixed = weights / weights.sum(-1, keepdims=True) @ v
        x = x + linear("blk.0.attn_output", mixed.swapaxes(0, 1).reshape(len(x), -1))
        y = norm("blk.0.ffn_norm", x)
        gate = linear("blk.0.ffn_gate", y)
        x = x + linear("blk.0.ffn_down", gate / (1 + np.exp(-gate)) * linear("blk.0.ffn_up", y))
        return linear("token_embd", norm("output_norm", x))


@pytest.fixture
def check(packdot, devices, tmp_path):
    def run(model, path, tokens=TOKENS, chosen=devices):
        expected, output = model.logits(tokens), tmp_path / "logits.npy"
        rounding = np.abs(model.logits(tokens, int8=True) - expected).max()
        for device in chosen:
            ids = ",".join(map(str, tokens))
            packdot("logits", path, "--tokens", ids, "-o", output, "--device", device, "-t", 1)
            # The reference rounds only the cache; the others may round activations too.
            bound = 0.005 * expected.std() if device == "reference" else 2 * rounding
            assert np.abs(np.load(output) - expected).max() < bound, device

    return run


@pytest.mark.parametrize("name", PACKAGE_TYPES)
def test_every_type_of_the_package(need, check, tmp_path, name):
    model = Model(need("gguf"), "qwen3", name)
    check(model, model.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize("name", BONSAI_TYPES)
def test_bonsai_files(packdot, need, check, tmp_path, name):
    model = Model(need("gguf"), "qwen3", name, YARN)
    path = model.write(tmp_path / "m.gguf", prefix="llm" if name == "tq2_0_g128" else None)
    assert json.loads(packdot("inspect", path, "--json").stdout)["tensors"][0]["type"] == name
    check(model, path)


@pytest.mark.parametrize("target", ["nvfp4", "f32"])
def test_quantize_keeps_the_scales_of_nvfp4(packdot, need, check, tmp_path, target):
    model = Model(need("gguf"), "qwen3", "NVFP4")
    packdot("quantize", model.write(tmp_path / "m.gguf"), tmp_path / "out.gguf", "--type", target)
    check(model, tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("llama", {"rope_freqs": True}), ("qwen2", {"scaling": {"factor": 2.0}})],
)
def test_rope_settings(need, check, tmp_path, architecture, options):
    model = Model(need("gguf"), architecture, "Q8_0", **options)
    check(model, model.write(tmp_path / "m.gguf"))


@pytest.mark.parametrize(
    ("name", "alignment", "count"),
    [("MXFP4", 1, "UINT64"), ("F16", 2, "INT16"), ("pq2_0", 4096, "INT32"), ("q2_0", 8, "INT64")],
)
def test_other_alignments_and_integer_types(need, check, tmp_path, name, alignment, count):
    model = Model(need("gguf"), "qwen3", name)
    check(model, model.write(tmp_path / "m.gguf", alignment=alignment, count=count))


@pytest.mark.parametrize("length", [1, 513])
def test_one_token_and_more_than_a_batch(need, check, tmp_path, length):
    model = Model(need("gguf"), "qwen3", "q1_0", YARN)
    tokens = [i * i % VOCABULARY for i in range(length)]
    check(model, model.write(tmp_path / "m.gguf"), tokens, ["auto"])
