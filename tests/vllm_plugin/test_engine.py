"""vLLM's logits on a GPU, compiled and captured, against packdot's own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from package.test_vllm_ranks import (  # noqa: F401
    FORMATS,
    WIDE,
    convert,
    logits_of,
    wide,
    write_model,
)
from test_logits import MODELS, TOKENS

import packdot as pd

pytestmark = pytest.mark.usefixtures("gpu")

SCRIPT = Path(__file__).parents[2] / "bench/gpu_vllm.py"
BOUND = 0.13  # of the logits' deviation, as in docs/development.md
SMALL = {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.02}


def check_logits(path):
    command = [sys.executable, SCRIPT, "logits", path, "--engine", json.dumps(SMALL)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Graph capturing finished" in result.stdout
    table = result.stdout[result.stdout.index("| Against packdot") :]
    print(table)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:7]]
    figures = {name: float(value) for name, value in rows}
    assert figures["Largest error"] < BOUND * figures["Deviation of the logits"]


def test_a_real_model(real_gguf):
    check_logits(real_gguf)


@pytest.mark.parametrize(
    ("name", "format"), [("mlp", "q1_0"), ("mlp", "tq1_0"), ("experts", "q4_k_m")]
)
def test_low_bits_and_experts(wide, name, format):  # noqa: F811
    check_logits(wide[name][0][format])


def test_a_window_in_some_layers(tmp_path):
    *model, settings = MODELS["qwen2_some_windows"]
    write_model(tmp_path / "model", *model, settings | {"head_dim": 64})
    check_logits(convert(tmp_path / "model", "q8_0"))


def test_shards_on_the_gpus_kernels(need, wide):  # noqa: F811
    """Threads stand for the ranks, on one GPU and without vLLM."""
    torch = need("torch")
    place = need("packdot.vllm._products").Place(torch.device("cuda:0"), torch.bfloat16, "fastest")
    for path in (wide[name][0][format] for name in WIDE for format in FORMATS):
        expected = pd.LanguageModel(path, device="cuda:0:bf16").logits(TOKENS)
        for ranks, tokens in [(1, 150), (2, 1), (4, 12), (8, 150)]:
            error = np.abs(logits_of(path, TOKENS[:tokens], ranks, 1, place) - expected[:tokens])
            assert error.max() < BOUND * expected.std(), (path.name, ranks)
