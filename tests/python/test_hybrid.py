"""Qwen3.5 and Qwen3-Next in every form that they come in, and rotated weights."""

import json

import numpy as np
import pytest
from test_logits import HYBRID, MODELS, save_model
from tiny_chat import Gguf, edit_json

LAYERS = HYBRID["num_hidden_layers"]
RECURRENT, ATTENDING = (0, 1, 3), (2,)


class Saved:
    """A tiny model, with transformers' logits."""

    def __init__(self, packdot, need, folder, name, **settings):
        architecture, _, _, usual = MODELS[name]
        self.packdot, self.folder = packdot, folder / "model"
        self.ids, self.expected = save_model(
            need, self.folder, architecture, "float32", False, usual | settings
        )
        self.gguf = Gguf.convert(packdot, self.folder)

    def error(self, model, device="cpu"):
        output = self.folder.parent / "logits.npy"
        self.packdot("logits", model, "--tokens", self.ids, "-o", output, "--device", device)
        return np.abs(np.load(output) - self.expected).max()

    def refusal(self, model):
        return self.packdot.refusal("logits", model, "--tokens", "1", "-o", self.folder / "o.npy")

    def write(self, keys=None, tensors=None):
        return self.gguf.write(self.folder.parent / "edited.gguf", keys, tensors)[0]

    def stacked(self, layers, name, *parts, groups=1):
        """Tensors in which `parts` have become one, with the rows of each group together."""
        tensors = {}
        for layer in layers:
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            arrays = [self.gguf.tensors[each] for each in names]
            tensors |= dict.fromkeys(names)
            grouped = [array.reshape(groups, -1, array.shape[1]) for array in arrays]
            tensors[f"blk.{layer}.{name}.weight"] = np.hstack(grouped).reshape(
                -1, arrays[0].shape[1]
            )
        return tensors


@pytest.fixture(scope="module")
def dense(packdot, need, tmp_path_factory):
    return Saved(packdot, need, tmp_path_factory.mktemp("dense"), "qwen35")


def test_fused_projections_and_a_draft_layer(packdot, dense, tmp_path):
    fused = (
        dense.stacked(RECURRENT[:2], "attn_qkv_gate", "attn_qkv", "attn_gate")
        | dense.stacked(RECURRENT[1:], "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        | dense.stacked(ATTENDING, "attn_qkv", "attn_q", "attn_k", "attn_v")
    )
    draft = {
        name.replace("blk.2.", f"blk.{LAYERS}."): array
        for name, array in dense.gguf.tensors.items()
        if name.startswith("blk.2.")
    }
    draft[f"blk.{LAYERS}.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)
    keys = {
        "qwen35.block_count": (LAYERS + 1, "UINT32"),
        "qwen35.nextn_predict_layers": (1, "UINT32"),
        "qwen35.attention.recurrent_layers": None,
        "qwen35.full_attention_interval": (3, "UINT32"),
    }
    path = dense.write(keys, fused | draft)
    packdot("quantize", path, tmp_path / "again.gguf", "--type", "f16")
    assert dense.error(path) < 0.01
    assert dense.error(tmp_path / "again.gguf") < 0.02
    assert f"blk.{LAYERS}." in dense.refusal(dense.write(tensors=draft))


def test_qwen3_next_with_its_inputs_grouped_by_key_head(packdot, need, tmp_path):
    saved = Saved(packdot, need, tmp_path, "qwen3next")
    keys = HYBRID["linear_num_key_heads"] * HYBRID["linear_key_head_dim"]
    for layer in RECURRENT:
        parts = np.split(saved.gguf.tensors.pop(f"blk.{layer}.attn_qkv.weight"), [keys, 2 * keys])
        saved.gguf.tensors |= {
            f"blk.{layer}.{n}.weight": a for n, a in zip("qkv", parts, strict=True)
        }
    grouped = saved.stacked(RECURRENT, "ssm_in", *"qkv", "attn_gate", groups=2)
    assert saved.error(saved.write(tensors=grouped)) < 0.01


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_a_published_folder_with_a_vision_tower(packdot, need, tmp_path, name):
    saved = Saved(packdot, need, tmp_path, name)
    transformers, torch = need("transformers"), need("torch")
    text = transformers.AutoModelForCausalLM.from_pretrained(saved.folder)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=vision | {"out_hidden_size": 96},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.mtp = torch.nn.Linear(4, 4)
    whole.save_pretrained(tmp_path / "whole")
    assert "text_config" in json.loads((tmp_path / "whole/config.json").read_text())
    assert saved.error(tmp_path / "whole") < 0.01


@pytest.mark.parametrize(
    "setting",
    [{"attn_output_gate": False}, {"output_gate_type": "sigmoid"}, {"linear_value_head_dim": 16}],
)
def test_a_variant_of_the_layers_is_refused(packdot, need, tmp_path, setting):
    saved = Saved(packdot, need, tmp_path, "qwen35")
    edit_json(saved.folder / "config.json", **setting)
    assert next(iter(setting)) in saved.refusal(saved.folder)


def test_quantize_keeps_what_is_no_product_exact(packdot, need, tmp_path):
    saved = Saved(packdot, need, tmp_path, "qwen35moe")
    packdot("quantize", saved.folder, tmp_path / "m.gguf", "--type", "q8_0")
    tensors = json.loads(packdot("inspect", tmp_path / "m.gguf", "--json").stdout)["tensors"]
    exact = ("norm.weight", "conv1d.weight", "ssm_a", "dt.bias", "inp.weight", "inp_shexp.weight")
    for tensor in tensors:
        assert tensor["type"] == ("f32" if tensor["name"].endswith(exact) else "q8_0"), tensor


BLOCK = 32


def rotated(saved, tied=False):
    """The keys and tensors of the same model with all that a converter would rotate."""
    hadamard = np.ones((1, 1))
    while len(hadamard) < BLOCK:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard) / np.sqrt(2)
    tensors = {
        name: array
        for name, array in saved.gguf.tensors.items()
        if array.ndim == 2 and (".ssm_" not in name or ".ssm_out" in name)
    }
    widths = sorted({array.shape[1] for array in tensors.values()})
    signs = {width: np.random.default_rng(width).choice([-1, 1], width) for width in widths}
    for name, array in tensors.items():
        rows, width = array.shape
        if ".ssm_out" in name:  # back to transformers' order of heads
            array = array.reshape(rows, 3, 2, -1).swapaxes(1, 2).reshape(rows, width)
        blocks = (array * signs[width]).reshape(-1, BLOCK) @ hadamard
        tensors[name] = blocks.reshape(rows, width).astype(np.float32)
    keys = {
        "version": (2 if tied else 1, "UINT32"),
        "tied_output": (tied, "BOOL"),
        "block_size": (BLOCK, "UINT32"),
        "transform": ("normalized-sylvester-walsh-hadamard", "STRING"),
        "axis": ("input-last-dimension", "STRING"),
        "sign_mode": ("explicit", "STRING"),
        "sign_widths": (widths, "INT32"),
        "sign_values": (np.concatenate([signs[width] for width in widths]).tolist(), "INT32"),
        "weight_names": ([name for name in tensors if "token_embd" not in name], "STRING"),
        "inverse_weight_names": (["token_embd.weight"], "STRING"),
        "gdn_v_grouped": (True, "BOOL"),
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}, tensors


@pytest.mark.parametrize("name", ["qwen35", "llama3_tied", "qwen3_yarn_tied"])
def test_rotated_weights(packdot, need, devices, tmp_path, name):
    saved = Saved(packdot, need, tmp_path, name)
    path = saved.write(*rotated(saved, tied="tied" in name))
    for device in devices:
        assert saved.error(path, device) < (0.02 if device.startswith("cuda") else 0.01), device


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", (3, "UINT32"), "version must be 1 to 2"),
        ("block_size", (64, "UINT32"), "but token_embd.weight has 96 columns"),
        ("block_size", (2048, "UINT32"), "block_size must be 1 to 1024"),
        ("transform", ("dct", "STRING"), "transform is 'dct'"),
        ("sign_values", ([1, -1], "INT32"), "sign_values"),
        ("weight_names", (["blk.9.ffn_up.weight"], "STRING"), "which the model lacks"),
        ("weight_names", (["blk.0.ffn_up.weight"], "STRING"), "only some of blk.0.ffn_gate"),
        ("weight_names", (["blk.0.ssm_conv1d.weight"], "STRING"), "rotation of blk.0.ssm_conv1d"),
        ("per_head", (True, "BOOL"), "prism.hadamard.per_head is not supported"),
    ],
)
def test_a_rotation_that_is_not_honoured_is_refused(dense, key, value, message):
    keys, tensors = rotated(dense)
    assert message in dense.refusal(dense.write(keys | {f"prism.hadamard.{key}": value}, tensors))


def test_a_rotated_folder_is_refused(packdot, need, tmp_path):
    saved = Saved(packdot, need, tmp_path, "qwen3")
    (saved.folder / "hadamard_packing.json").write_text("{}")
    assert "hadamard_packing.json" in saved.refusal(saved.folder)
