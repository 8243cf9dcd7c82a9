"""The package has the command's defaults and guards."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from tiny_chat import Gguf, edit_json, turn_ids, write_bigram_folder, write_chat_folder

import packdot as pd


@pytest.fixture
def looping(tmp_path):
    folder = write_bigram_folder(tmp_path / "model", {"\n": {"z": 50}, "z": {"z": 50, ".": 45}})
    edit_json(folder / "generation_config.json", repetition_penalty=1.2, do_sample=False)
    return folder


def test_the_makers_settings_penalties_and_stop_strings(looping):
    model = pd.LanguageModel(looping)
    assert model.generate("x").text == "z."
    assert model.generate("x", repetition_penalty=1, frequency_penalty=2).text == "zzz."
    assert model.generate("x", ignore_model_sampling=True, max_tokens=4).text == "zzzz"
    stopped = model.generate("x", stop=".")
    assert (stopped.text, stopped.reason) == ("z", "stop string")
    with pytest.warns(UserWarning, match="does nothing"):
        model.generate("x", top_p=0.5)


def test_transformers_gets_the_makers_settings_and_the_scale(packdot, need, looping, tmp_path):
    torch, hf = need("torch"), need("packdot.torch.transformers")
    tokens = hf.load_model(looping).generate(torch.tensor([turn_ids()]), max_new_tokens=2)
    assert bytes(tokens[0, -2:].tolist()) == b"z."

    gguf = Gguf.convert(packdot, write_chat_folder(tmp_path / "other"))
    (path,) = gguf.write(tmp_path / "m.gguf", {"llama.attention.scale": (0.5, "FLOAT32")})
    theirs = hf.load_model(path)(torch.tensor([turn_ids()])).logits[0].numpy()
    ours = pd.LanguageModel(path, device="cpu").logits(turn_ids())
    assert np.linalg.norm(theirs - ours) < 0.01 * np.linalg.norm(ours)


def test_a_packed_cache_refuses_what_f16_cannot_hold(need, tmp_path):
    torch, hf = need("torch"), need("packdot.torch.transformers")
    model = need("transformers").AutoModelForCausalLM.from_pretrained(
        write_chat_folder(tmp_path / "m")
    )
    model.requires_grad_(False).model.layers[0].self_attn.v_proj.weight *= 2**17
    with pytest.raises(pd.Error, match="range of f16"):
        model(torch.tensor([turn_ids()]), cache=hf.PackedCache(model))


def test_messages_in_parts(looping):
    parts = [{"type": "text", "text": text} for text in "ab"]
    tokenizer = pd.Tokenizer(looping)
    assert tokenizer.encode_chat([{"role": "user", "content": parts}]) == turn_ids(b"a\nb")
    with pytest.raises(ValueError, match="image_url"):
        tokenizer.encode_chat([{"role": "user", "content": [{"type": "image_url"}]}])


def test_no_open_input_is_overwritten(looping, tmp_path):
    path = tmp_path / "m.gguf"
    folder = pd.Checkpoint(looping)
    folder.save(path)
    before = path.read_bytes()
    opened = pd.Checkpoint(path, type="q8_0")
    (tmp_path / "link").hardlink_to(path)
    for target in [path, tmp_path / "link", looping / "model.safetensors", looping / "config.json"]:
        with pytest.raises(pd.Error, match="will not overwrite"):
            opened.save(target)
    with pytest.raises(pd.Error, match="will not overwrite"):
        pd.write_png(path, np.zeros((1, 1, 3), np.uint8))
    assert path.read_bytes() == before
    del opened
    pd.Checkpoint(folder, type="f16").save(path)
    assert len(path.read_bytes()) < len(before)


def test_low_bit_types_need_force(need):
    torch, layers = need("torch"), need("packdot.torch")
    module = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Linear(256, 8))
    with pytest.raises(pd.Error, match="1: it was not trained for tq2_0"):
        layers.quantize_module(module, "tq2_0")
    assert type(module[0]) is torch.nn.Linear
    with pytest.warns(UserWarning, match=r"fall back: \d+ to q4_0"):
        layers.quantize_module(module, "tq2_0", force=True)
    assert type(module[1]) is layers.PackedLinear


def test_small_weights_keep_their_precision():
    weights = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    for name in ["nvfp4", "q4_0", "q4_k", "q6_k"]:
        errors = [
            np.linalg.norm(pd.quantize(weights * size, name).dequantize() / size - weights)
            for size in [1, 2e-3, 1e-7]
        ]
        assert max(errors) < 1.05 * min(errors), name


def run_python(code, *arguments):
    folder = pd.__path__[0].removesuffix("/packdot")
    subprocess.run([sys.executable, "-c", code, *arguments], cwd=folder, check=True, timeout=300)


def test_nothing_is_read_after_loading(flux, looping, tmp_path):
    code = """
import pathlib, sys, packdot
model = packdot.LanguageModel(sys.argv[1])
pipeline = packdot.ImagePipeline(sys.argv[2], text_tokens=16, text_cache=sys.argv[3])
for folder in sys.argv[1:3]:
    for path in pathlib.Path(folder).rglob("*.*"):
        path.write_bytes(b"")
assert model.generate("x").text == "z."
assert pipeline.generate("a", width=16, height=16).std() > 0
"""
    run_python(
        code, looping, shutil.copytree(flux.folder, tmp_path / "pipeline"), tmp_path / "cache"
    )


@pytest.mark.parametrize("parent", ["product()", "import torch; torch.ones(900, 900).exp().sum()"])
def test_a_child_of_fork_works(need, parent):
    need("torch")
    run_python(f"""
import os, signal, numpy as np
def product():
    import packdot
    weights = packdot.quantize(np.ones((512, 512), np.float32), "q4_0")
    return packdot.linear(np.ones((64, 512), np.float32), weights.to(packdot.Device("cpu")))
{parent}
if os.fork() == 0:
    signal.alarm(120)
    os._exit(int(not np.allclose(product(), 512, rtol=0.01)))
assert os.wait()[1] == 0
""")
