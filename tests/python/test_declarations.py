"""Whatever a model's files declare is honoured, or refused by name."""

import json

import numpy as np
import pytest
from tiny_chat import TOKENS, VOCABULARY, Gguf, edit_json, ids, logits, turn_ids, write_chat_folder


@pytest.fixture
def folder(tmp_path):
    return write_chat_folder(tmp_path / "model")


@pytest.fixture(scope="module")
def gguf(packdot, tmp_path_factory):
    return Gguf.convert(packdot, write_chat_folder(tmp_path_factory.mktemp("gguf") / "model"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.sliding_window_size", (4, "UINT32")),
        ("llama.attention.causal", (False, "BOOL")),
        ("llama.logit_scale", (0.5, "FLOAT32")),
        ("llama.attn_logit_softcapping", (30.0, "FLOAT32")),
        ("llama.a_setting_of_next_year", (True, "BOOL")),
        ("prism.hadamard.version", (1, "UINT32")),
    ],
)
def test_a_key_that_is_not_honoured_is_refused(packdot, gguf, tmp_path, key, value):
    (path,) = gguf.write(tmp_path / "m.gguf", {key: value})
    assert key.removesuffix(".version") in packdot.refusal("run", path, "-p", "a")


def test_keys_that_change_nothing_are_taken(packdot, gguf, folder, tmp_path):
    keys = {
        "llama.attention.sliding_window": (512, "UINT32"),
        "llama.attention.causal": (True, "BOOL"),
        "llama.expert_used_count": (0, "UINT32"),
    }
    (path,) = gguf.write(tmp_path / "m.gguf", keys)
    assert np.array_equal(logits(packdot, path, tmp_path), logits(packdot, folder, tmp_path))


def test_the_scale_of_attention(packdot, gguf, tmp_path):
    (declared,) = gguf.write(tmp_path / "a.gguf", {"llama.attention.scale": (0.5, "FLOAT32")})
    # Heads of 16 have a scale of 1/4.
    doubled = {name: 2 * array for name, array in gguf.tensors.items() if "attn_q" in name}
    (built_in,) = gguf.write(tmp_path / "b.gguf", tensors=doubled)
    assert np.allclose(
        logits(packdot, declared, tmp_path), logits(packdot, built_in, tmp_path), atol=0.01
    )


@pytest.mark.parametrize(
    "setting",
    [{"is_causal": False}, {"attention_multiplier": 0.1}, {"final_logit_softcapping": 30}],
)
def test_a_setting_of_a_folder_is_refused(packdot, folder, setting):
    edit_json(folder / "config.json", **setting)
    assert next(iter(setting)) in packdot.refusal("run", folder, "-p", "a")


@pytest.mark.parametrize("factor", [0.8, 1.5])
def test_yarns_attention_factor(packdot, need, folder, tmp_path, factor):
    torch, transformers = need("torch"), need("transformers")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit_json(folder / "config.json", rope_scaling=yarn | {"attention_factor": factor})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model(torch.tensor([TOKENS])).logits[0].detach().numpy()
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f32")
    for source in [folder, tmp_path / "m.gguf"]:
        got = logits(packdot, source, tmp_path, "--device", "cpu")
        assert np.linalg.norm(got - expected) < 2e-3 * np.linalg.norm(expected)


def test_yarn_attn_factor_is_the_same_in_both_kinds_of_file(packdot, folder, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    edit_json(folder / "config.json", rope_scaling=yarn)
    plain = logits(packdot, folder, tmp_path)
    (path,) = Gguf.convert(packdot, folder).write(
        tmp_path / "m.gguf", {"llama.rope.scaling.yarn_attn_factor": (0.875, "FLOAT32")}
    )
    edit_json(folder / "config.json", rope_scaling=yarn | {"attn_factor": 0.875})
    scaled = logits(packdot, folder, tmp_path)
    assert np.allclose(logits(packdot, path, tmp_path), scaled, atol=1e-3)
    assert not np.allclose(plain, scaled, atol=0.1)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word", "normalized", None])
def test_the_flags_of_added_tokens(packdot, need, folder, tmp_path, flag):
    path = folder / "tokenizer.json"
    data = json.loads(path.read_text())
    plain = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)
    added = [token | plain for token in data["added_tokens"]]
    added[-2]["content"] = "é<"
    added[-1]["content"] = "<ab"
    for token in added[-3:-1] if flag else []:
        token[flag] = True
    edit_json(
        path, added_tokens=added, pre_tokenizer=data["pre_tokenizer"] | {"trim_offsets": True}
    )
    reference = need("tokenizers").Tokenizer.from_file(str(path))
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f32")
    text = "a \t<|pause|> \n\u00a0b<|pause|>c é< é<ab xé<, _é<_ <|pause|>  <|pause|> é<"
    for model in [folder, tmp_path / "m.gguf"]:
        assert ids(packdot, model, "-p", text) == reference.encode(text).ids


def test_an_added_token_just_past_the_vocabulary(packdot, folder):
    path = folder / "tokenizer.json"
    added = json.loads(path.read_text())["added_tokens"]
    added += [{"id": VOCABULARY - 1 + i, "content": f"<pad{i}>", "special": True} for i in range(2)]
    edit_json(path, added_tokens=added)
    assert packdot("run", folder, "-p", "Hi", "-n", 3).stdout == "<think>?</think>\n"


def test_a_gguf_without_a_tokenizer(packdot, gguf, folder, tmp_path):
    bare = {key: None for key in gguf.keys if key.startswith("tokenizer.")}
    (path,) = gguf.write(tmp_path / "m.gguf", bare)
    (beside,) = gguf.write(folder / "m.gguf", bare)
    assert "--tokenizer" in packdot.refusal("run", path, "-p", "Hi")
    for model in [
        [path, "--tokenizer", folder / "tokenizer.json"],
        [path, "--tokenizer", folder],
        [beside],
    ]:
        assert packdot("run", *model, "-p", "Hi", "-n", 3).stdout == "<think>?</think>\n"
        assert ids(packdot, *model, "-p", "a12") == [ord("a"), 256]


def test_messages_in_parts_and_with_control_tokens_in_a_role(packdot, folder):
    def prompt(role, content):
        return ids(
            packdot, folder, "--chat", "-p", json.dumps([{"role": role, "content": content}])
        )

    assert prompt("user", [{"type": "text", "text": text} for text in "ab"]) == turn_ids(b"a\nb")
    usual = turn_ids()
    assert prompt("<|im_end|>user", "Hi") == [*usual[:2], *b"<|im_end|>", *usual[2:]]
    picture = json.dumps([{"role": "user", "content": [{"type": "image_url"}]}])
    assert "image_url" in packdot.refusal("tokenize", folder, "--chat", "-p", picture)
