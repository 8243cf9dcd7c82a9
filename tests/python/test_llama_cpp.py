"""GGUF files pass between packdot and llama.cpp, and both score them alike."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from imatrix import older_imatrix
from test_logits import MODELS, save_model

TEXT = Path("/usr/share/common-licenses/GPL-3")
CALIBRATION = TEXT.with_name("GFDL-1.3")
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


MIXES = [
    "q2_k_s",
    "q2_k",
    "q3_k_s",
    "q3_k_m",
    "q3_k_l",
    "iq4_xs",
    "q4_k_s",
    "q4_k_m",
    "q5_k_s",
    "q5_k_m",
]
DEEP = {
    "num_hidden_layers": 16,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
}
MIXED = {
    "dense": ("llama", DEEP),
    "eight_experts": (
        "qwen3_moe",
        {
            **DEEP,
            "num_hidden_layers": 2,
            "num_key_value_heads": 1,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
        },
    ),
    "hybrid": (
        "qwen3_5_text",
        {
            **MODELS["qwen35"][3],
            **DEEP,
            "num_hidden_layers": 4,
            "num_key_value_heads": 1,
            "linear_num_value_heads": 8,
        },
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_every_mix_has_the_types_and_the_label_of_llama_quantize(
    packdot, peer, need, tmp_path, name
):
    gguf = need("gguf")
    floats, ours, theirs, imatrix = (
        tmp_path / f"{each}.gguf" for each in ["floats", "ours", "theirs", "imatrix"]
    )
    save_model(need, tmp_path / "model", MIXED[name][0], "bfloat16", False, MIXED[name][1])
    packdot("quantize", tmp_path / "model", floats, "--type", "bf16")
    matrices = [each for each in gguf.GGUFReader(floats).tensors if len(each.shape) > 1]
    imatrix.write_bytes(
        older_imatrix({each.name: [1] * int(each.n_elements // each.shape[1]) for each in matrices})
    )
    for mix in MIXES:
        options = ["--imatrix", imatrix] if mix == "q2_k_s" else []  # llama.cpp insists
        packdot("quantize", floats, ours, "--type", mix, *options)
        peer("llama-quantize", *options, floats, theirs, mix)
        assert types_in(packdot, ours) == types_in(packdot, theirs), mix
        assert (
            len(
                {
                    gguf.GGUFReader(each).fields["general.file_type"].contents()
                    for each in (ours, theirs)
                }
            )
            == 1
        )


@pytest.fixture(scope="module")
def importance(packdot, peer, real_model, tmp_path_factory):
    """The real model in floats, and its importance matrix from CALIBRATION."""
    folder = tmp_path_factory.mktemp("importance")
    packdot("quantize", real_model, folder / "floats.gguf", "--type", "f32")
    peer(
        "llama-imatrix",
        "-m",
        folder / "floats.gguf",
        "-f",
        CALIBRATION,
        "--no-ppl",
        "-o",
        folder / "imatrix.gguf",
    )
    return folder / "floats.gguf", folder / "imatrix.gguf"


def perplexity_in(peer, path):
    log = peer("llama-perplexity", "-m", path, "-b", 512, *SCORING)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])


def test_calibration_loses_less_than_an_importance_matrix(packdot, peer, importance, tmp_path):
    floats, imatrix = importance
    path, table = tmp_path / "model.gguf", "q8_0"

    def divergence():
        return json.loads(
            packdot("eval", path, *SCORING[:-1], 4, "--reference", floats, "--json").stdout
        )["kl_divergence"]

    peer(
        "llama-quantize",
        "--imatrix",
        imatrix,
        "--pure",
        "--token-embedding-type",
        table,
        floats,
        path,
        "Q4_0",
    )
    theirs = divergence()
    ours = ["quantize", floats, path, "--type", "q4_0", "--tensor-type", f"token_embd={table}"]
    packdot(*ours, "--imatrix", imatrix)
    assert divergence() < 1.05 * theirs
    packdot(*ours, "--calibrate", CALIBRATION)
    assert divergence() < 0.8 * theirs
    ours = json.loads(packdot("eval", path, *SCORING, "--json").stdout)["perplexity"]
    assert perplexity_in(peer, path) == pytest.approx(ours, rel=0.01)


def test_codebook_files_score_alike(packdot, peer, importance, tmp_path):
    floats, imatrix = importance
    codebooks = ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
    rules = [
        word
        for i, name in enumerate(codebooks)
        for word in ("--tensor-type", rf"blk\.{14 + i}\.ffn_down={name}")
    ]
    peer("llama-quantize", "--imatrix", imatrix, *rules, floats, tmp_path / "m.gguf", "Q8_0")
    assert set(codebooks) <= set(types_in(packdot, tmp_path / "m.gguf").values())
    ours = json.loads(packdot("eval", tmp_path / "m.gguf", *SCORING, "--json").stdout)["perplexity"]
    assert ours == pytest.approx(perplexity_in(peer, tmp_path / "m.gguf"), rel=0.01)


@pytest.mark.parametrize("writer", ["packdot", "llama.cpp"])
def test_perplexities_agree(packdot, peer, files, writer):
    theirs = perplexity_in(peer, files[writer])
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
