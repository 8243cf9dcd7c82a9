"""The vLLM plugin's decoder and its cutting of weights, without vLLM. Threads stand for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from availability import require
from test_logits import GRANITE, MODELS, TOKENS, save_model
from tiny_chat import Gguf

import packdot as pd

torch = require("torch")
decoding = require("packdot.vllm._decoder")
products = require("packdot.vllm._products")
shards = require("packdot.vllm._shards")
specs = require("packdot.vllm._spec")

PLACE = products.Place(torch.device("cpu"), torch.float32, "fastest")
FAMILIES = [name for name in MODELS if not name.startswith(("qwen35", "qwen3next"))]
# On 4 and 8 ranks, a block of 256 spans the heads of several, and several share a KV head. Nine
# blocks and nine experts divide unequally, and so does the vocabulary of 131.
BLOCKS = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
WIDE = {
    "mlp": ("llama", {"intermediate_size": 9 * 256, "attention_bias": True, "mlp_bias": True}),
    "experts": ("qwen3_moe", EXPERTS),
}
FORMATS = ["q4_k_m", "q1_0", "tq1_0", "tq2_0"]


class Attend(torch.nn.Module):
    def __init__(self, spec, layer):
        super().__init__()
        self.spec, self.window = spec, spec.windows[layer] or spec.context

    def forward(self, *qkv):
        q, k, v = (each.unflatten(1, (-1, self.spec.head_size)).transpose(0, 1) for each in qkv)
        visible = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).tril().triu(1 - self.window)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, visible.to(q.device), scale=self.spec.attention_scale, enable_gqa=True
        )
        return mixed.transpose(0, 1).flatten(1)


def stage_of(cutter, layers, collectives=None, place=PLACE):
    attention = [Attend(cutter.spec, layer) for layer in layers]
    return decoding.Decoder(cutter, place, layers, attention, collectives, cutter.spec.context)


def logits_of(path, tokens, ranks=1, stages=1, place=PLACE):
    """Checks that all ranks get the same."""
    checkpoint, spec = specs.open_model(str(path))
    barrier, parts = threading.Barrier(ranks, timeout=60), [None] * ranks

    def run(rank):
        def gather(own):
            parts[rank] = own
            barrier.wait()
            everyone = list(parts)
            barrier.wait()
            return everyone

        both = decoding.Collectives(lambda x: sum(gather(x)), lambda x: torch.cat(gather(x), 1))
        cutter, each = shards.Cutter(checkpoint, spec, rank, ranks), spec.layers // stages
        layers = [range(n * each, (n + 1) * each) for n in range(stages)]
        runs = [stage_of(cutter, own, both, place) for own in layers]
        x = runs[0].embed(torch.tensor(tokens, device=place.device))
        for stage in runs:
            x = stage(x, torch.arange(len(tokens)))
        return runs[-1].logits(x).cpu().numpy()

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(run, range(ranks))
    assert all(np.array_equal(first, other) for other in others)
    return first


def convert(source, type, **options):
    path = source.with_name(f"{source.stem}-{type}.gguf")
    pd.Checkpoint(source, type=type, **options).save(path)
    return path


def write_model(folder, *description):
    ids, logits = save_model(require, folder, *description)
    return [int(word) for word in ids.split(",")], logits


@pytest.fixture(scope="module")
def wide(packdot, tmp_path_factory):
    """For each of WIDE, its files by format, some tokens, and transformers' logits."""
    made = {}
    for name, (architecture, settings) in WIDE.items():
        folder = tmp_path_factory.mktemp("wide") / name
        results = write_model(folder, architecture, "float32", False, BLOCKS | settings)
        # The packed files use every expert, so that rounding cannot tip a choice.
        keys = {"qwen3moe.expert_used_count": (9, "UINT32")} if name == "experts" else {}
        (source,) = Gguf.convert(packdot, folder).write(folder / "source.gguf", keys)
        files = {each: convert(source, each, force=True) for each in FORMATS}
        made[name] = files | {"f32": convert(folder, "f32")}, *results
    return made


@pytest.mark.parametrize("name", FAMILIES)
def test_families_give_the_logits_of_transformers(tmp_path, name):
    tokens, expected = write_model(tmp_path / "model", *MODELS[name])
    path = convert(tmp_path / "model", "f32")
    for ranks, stages in [(1, 1), (2, 2)]:
        assert np.abs(logits_of(path, tokens, ranks, stages) - expected).max() < 1e-3


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("name", WIDE)
def test_ranks_give_the_logits_of_transformers(wide, name, ranks):
    files, tokens, expected = wide[name]
    assert np.abs(logits_of(files["f32"], tokens[:40], ranks) - expected[:40]).max() < 1e-3


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("format", FORMATS)
def test_the_ranks_together_have_the_very_same_weights(wide, format, ranks):
    def whole(name):
        return checkpoint[f"{name}.weight"].dequantize()

    def check_rows(name, matrices):
        assert {each.format for each in matrices} == {checkpoint[f"{name}.weight"].format}
        assert np.array_equal(np.vstack([each.dequantize() for each in matrices]), whole(name))

    def check_columns(name, cuts):
        padded = [(each.matrix.dequantize(), *each.padding) for each in cuts]
        own = [values[:, before : values.shape[1] - after] for values, before, after in padded]
        assert np.array_equal(np.hstack(own), whole(name))
        assert [each.bias is not None for each in cuts] == [True] + [False] * (ranks - 1)

    checkpoint, spec = specs.open_model(str(wide["mlp"][0][format]))
    cutters = [shards.Cutter(checkpoint, spec, rank, ranks) for rank in range(ranks)]
    check_rows("token_embd", [each.embedding().matrix for each in cutters])
    check_rows("output", [each.head().matrix for each in cutters])
    inputs, outputs = zip(*(each.attention("blk.0") for each in cutters), strict=True)
    q, k, v = zip(*inputs, strict=True)
    check_rows("blk.0.attn_q", [each.matrix for each in q])
    for turn in range(sharing := ranks // spec.kv_heads):
        check_rows("blk.0.attn_k", [each.matrix for each in k[turn::sharing]])
        check_rows("blk.0.attn_v", [each.matrix for each in v[turn::sharing]])
    check_columns("blk.0.attn_output", outputs)
    halves, downs = zip(*(each.mlp("blk.0") for each in cutters), strict=True)
    check_rows("blk.0.ffn_gate", [gate.matrix for gate, _ in halves])
    check_rows("blk.0.ffn_up", [up.matrix for _, up in halves])
    check_columns("blk.0.ffn_down", downs)
    widths = [each.matrix.shape[1] for each in downs]
    assert sum(widths) == 9 * 256 and max(widths) - min(widths) <= downs[0].matrix.column_step

    checkpoint, spec = specs.open_model(str(wide["experts"][0][format]))
    cuts = [shards.Cutter(checkpoint, spec, rank, ranks).experts("blk.0") for rank in range(ranks)]
    assert [number for each in cuts for number in each.numbers] == list(range(9))
    check_rows("blk.0.ffn_gate_exps", [each.gate_up[0] for each in cuts])
    check_rows("blk.0.ffn_up_exps", [each.gate_up[1] for each in cuts])
    check_rows("blk.0.ffn_down_exps", [each.down for each in cuts])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", WIDE)
def test_packed_ranks_give_packdots_logits(wide, name, format):
    """The CPU rounds activations to int8, so this has the bound of docs/development.md."""
    path, tokens = wide[name][0][format], TOKENS[:12]
    expected = pd.LanguageModel(path, device="cpu").logits(tokens)
    for ranks in (1, 2, 4, 8):
        error = np.abs(logits_of(path, tokens, ranks) - expected).max()
        assert error < 0.13 * expected.std(), ranks


def test_fused_tensors_mixed_halves_and_a_bias_on_the_head(packdot, tmp_path):
    tokens, expected = write_model(tmp_path / "moe", "granitemoe", "float32", False, GRANITE)
    model = Gguf.convert(packdot, tmp_path / "moe")
    bias = np.linspace(-1, 1, expected.shape[1], dtype=np.float32)
    changes = {"output.bias": bias}
    for fused, parts, axis in [
        ("attn_qkv", ["attn_q", "attn_k", "attn_v"], 0),
        ("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], 1),
    ]:
        names = [f"blk.1.{part}.weight" for part in parts]
        joined = np.concatenate([model.tensors[name] for name in names], axis)
        changes |= dict.fromkeys(names) | {f"blk.1.{fused}.weight": joined}
    (path,) = model.write(tmp_path / "fused.gguf", tensors=changes)
    expected += bias / GRANITE["logits_scaling"]
    assert np.abs(logits_of(path, tokens, 2) - expected).max() < 1e-3

    tokens, expected = write_model(tmp_path / "mlp", *MODELS["llama_linear_biases"])
    path = convert(tmp_path / "mlp", "f32", tensor_types={"ffn_up|attn_k": "f16"})
    assert pd.Checkpoint(path)["blk.0.ffn_up.weight"].format == "f16"
    assert np.abs(logits_of(path, tokens, 2) - expected).max() < 1e-3


def test_a_stage_is_one_graph(wide):
    for files, tokens, _ in wide.values():
        stage = stage_of(shards.Cutter(*specs.open_model(str(files["q4_k_m"])), 0, 1), range(1))

        def run(ids, stage=stage):
            return stage.logits(stage(stage.embed(ids), torch.arange(len(ids))))

        ids = torch.tensor(tokens[:5])
        assert torch.equal(torch.compile(run, fullgraph=True, backend="eager")(ids), run(ids))


def test_what_cannot_be_cut_is_refused(wide):
    def cutter(name, ranks):
        return shards.Cutter(*specs.open_model(str(wide[name][0]["q4_k_m"])), 0, ranks)

    with pytest.raises(ValueError, match="8 heads over 2 KV heads .* among 3 ranks"):
        cutter("mlp", 3).attention("blk.0")
    with pytest.raises(ValueError, match="blk.0.ffn_down: 2304 can be cut only every 256"):
        cutter("mlp", 16).mlp("blk.0")
    with pytest.raises(ValueError, match="the experts of blk.0: 9 .* 16 ranks"):
        cutter("experts", 16).experts("blk.0")


def test_what_the_decoder_lacks_is_refused(packdot, tmp_path):
    write_model(tmp_path / "hybrid", *MODELS["qwen35"])
    with pytest.raises(pd.Error, match="has no qwen35 models"):
        specs.open_model(str(convert(tmp_path / "hybrid", "f32")))

    write_model(tmp_path / "model", *MODELS["qwen2_tied"])
    model = Gguf.convert(packdot, tmp_path / "model")

    def open_with(keys):
        return specs.open_model(str(model.write(tmp_path / "changed.gguf", keys)[0]))

    rotation = {
        "version": (1, "UINT32"),
        "block_size": (32, "UINT32"),
        "transform": ("normalized-sylvester-walsh-hadamard", "STRING"),
        "axis": ("input-last-dimension", "STRING"),
        "sign_mode": ("identity", "STRING"),
        "weight_names": (["blk.0.ffn_down.weight"], "STRING"),
    }
    with pytest.raises(pd.Error, match="takes no rotated weights"):
        open_with({f"prism.hadamard.{key}": value for key, value in rotation.items()})
    with pytest.raises(pd.Error, match="attn_logit_softcapping"):
        open_with({"qwen2.attn_logit_softcapping": (30.0, "FLOAT32")})
    with pytest.raises(pd.Error, match="does not say which layers have the window"):
        open_with({"qwen2.attention.sliding_window": (50, "UINT32")})
