"""GGUF files pass between packdot and llama.cpp, and both score them alike."""

import json
import re
import subprocess
from pathlib import Path

import pytest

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


def test_the_mix_is_that_of_llama_quantize(packdot, files):
    def types(path):
        tensors = json.loads(packdot("inspect", path, "--json").stdout)["tensors"]
        return {tensor["name"]: tensor["type"] for tensor in tensors}

    assert types(files["packdot"]) == types(files["llama.cpp"])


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
