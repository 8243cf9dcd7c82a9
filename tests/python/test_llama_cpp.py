"""GGUF files pass between packdot and llama.cpp, and both score them alike."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from test_logits import MODELS, save_model

TEXT = Path("/usr/share/common-licenses/GPL-3")
# Rounding activations to int8 costs a KL divergence of 0.004. That puts 0.2% of noise on the
# perplexity of 8 chunks, which differs from one processor to the next, and more on that of fewer.
SCORING = ["-f", TEXT, "-c", 512, "--chunks", 8]


@pytest.fixture(scope="module")
def peer(llama_cpp):
    def run(program, *arguments):
        command = [llama_cpp / program, *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture(scope="module")
def files(packdot, peer, real_model, tmp_path_factory):
    """The real model as Q4_K_M, from each quantiser."""
    folder = tmp_path_factory.mktemp("gguf")
    floats, ours, theirs = (folder / f"{name}.gguf" for name in ["floats", "ours", "theirs"])
    packdot("quantize", real_model, ours, "--type", "q4_k_m")
    packdot("quantize", real_model, floats, "--type", "bf16")
    peer("llama-quantize", floats, theirs, "Q4_K_M")
    floats.unlink()
    return {"packdot": ours, "llama.cpp": theirs}


def types_in(packdot, path):
    tensors = json.loads(packdot("inspect", path, "--json").stdout)["tensors"]
    return {tensor["name"]: tensor["type"] for tensor in tensors}


def test_the_mix_is_that_of_llama_quantize(packdot, files):
    assert types_in(packdot, files["packdot"]) == types_in(packdot, files["llama.cpp"])


@pytest.mark.parametrize("writer", ["packdot", "llama.cpp"])
def test_perplexities_agree(packdot, peer, files, writer):
    log = peer("llama-perplexity", "-m", files[writer], "-b", 512, *SCORING)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    ours = json.loads(packdot("eval", files[writer], *SCORING, "--json").stdout)["perplexity"]
    print(f"written by {writer}: {ours:.4f} in packdot, {theirs:.4f} in llama.cpp")
    assert theirs < 20
    assert ours == pytest.approx(theirs, rel=0.01)


def test_llama_cpp_applies_our_nvfp4_scales(packdot, peer, real_model, tmp_path):
    path = tmp_path / "m.gguf"
    packdot("quantize", real_model, path, "--type", "nvfp4")
    scoring = ["-f", TEXT, "-c", 128, "--chunks", 2]
    theirs = float(
        re.search(
            r"Final estimate: PPL = ([\d.]+)",
            peer("llama-perplexity", "-m", path, "-b", 128, *scoring),
        )[1]
    )
    assert json.loads(packdot("eval", path, *scoring, "--json").stdout)[
        "perplexity"
    ] == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("name", ["qwen3moe", "granitemoe", "qwen35", "qwen35moe", "qwen3next"])
def test_experts_and_delta_net_go_both_ways(packdot, need, peer, real_model, tmp_path, name):
    architecture, _, _, settings = MODELS[name]
    widths = {key: 256 for key in ["hidden_size", "intermediate_size", *settings] if "_size" in key}
    settings = {**settings, **widths, "vocab_size": 49152, "num_attention_heads": 4}
    hybrid = "layer_types" in settings
    if hybrid:  # the layers that this llama.cpp knows, and a DeltaNet output of whole blocks
        kinds = ["linear_attention"] * 3 + ["full_attention"]
        settings |= {"layer_types": kinds, "linear_num_value_heads": 8, "head_dim": 256}
        settings.pop("norm_topk_prob", None)
    folder = tmp_path / "model"
    save_model(need, folder, architecture, "float32", False, settings)
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(real_model / file, folder)
    floats, ours, theirs = (tmp_path / f"{kind}.gguf" for kind in ["floats", "ours", "theirs"])
    packdot("quantize", folder, floats, "--type", "f32")
    packdot("quantize", folder, ours, "--type", "q4_k_m")
    peer("llama-quantize", floats, theirs, "Q4_K_M")
    assert hybrid or types_in(packdot, ours) == types_in(packdot, theirs)

    scoring = ["-f", TEXT, "-c", 128, "--chunks", 2]
    for path, bound in [(floats, 0.002), (ours, 0.05), (theirs, 0.05)]:
        log = peer("llama-perplexity", "-m", path, "-b", 128, *scoring)
        expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
        found = json.loads(packdot("eval", path, *scoring, "--json").stdout)["perplexity"]
        assert found == pytest.approx(expected, rel=bound), path.name


def test_a_split_file_gives_the_same_logits(packdot, peer, files, tmp_path):
    whole = files["llama.cpp"]
    peer(
        "llama-gguf-split",
        "--split-max-tensors",
        100,
        "--no-tensor-first-split",
        whole,
        tmp_path / "m",
    )
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 4

    def logits(model):
        packdot("logits", model, "--tokens", "1,504,3575", "-o", tmp_path / "logits.npy")
        return (tmp_path / "logits.npy").read_bytes()

    assert logits(parts[0]) == logits(parts[2]) == logits(whole)
