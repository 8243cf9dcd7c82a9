"""vLLM's logits on a GPU, compiled and captured, against packdot's own."""

import json
import os
import socket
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
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}


def check_logits(path, env=None, **settings):
    command = [sys.executable, SCRIPT, "logits", path, "--engine", json.dumps(SMALL | settings)]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Graph capturing finished" in result.stdout
    table = result.stdout[result.stdout.index("| Against packdot") :]
    print(table)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()[2:7]]
    figures = {name: float(value) for name, value in rows}
    assert figures["Largest error"] < BOUND * figures["Deviation of the logits"]


def check_nodes(path, tensor, pipeline):
    """Each rank is a node of its own on the one GPU, which NCCL takes for another machine's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": pipeline,
        "nnodes": tensor * pipeline,
        "master_addr": "127.0.0.1",
        "master_port": port,
        "max_num_batched_tokens": 2048,
    }
    as_in_script = {
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_logprobs": -1,
        "logprobs_mode": "raw_logits",
    }
    flags = [f"--{name}={value}" for name, value in (SMALL | settings | as_in_script).items()]
    flags += ["--headless", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, *flags]

    def env(node):
        return os.environ | LOOPBACK | {"NCCL_HOSTID": f"node{node}"}

    others = [
        subprocess.Popen([*serve, f"--node-rank={node}"], env=env(node))
        for node in range(1, tensor * pipeline)
    ]
    try:
        check_logits(path, env(0), **settings)
    finally:
        for each in others:
            each.terminate()
        for each in others:
            each.wait(60)


@pytest.mark.parametrize(
    "settings",
    [{}, {"dtype": "float16"}, {"speculative_config": NGRAM}],
    ids=["usual", "float16", "ngram"],
)
def test_a_real_model(real_gguf, settings):
    check_logits(real_gguf, **settings)


def test_a_real_model_on_three_ranks(real_gguf):
    check_nodes(real_gguf, 3, 1)


def test_experts_on_two_ranks(wide):  # noqa: F811
    check_nodes(wide["experts"][0]["q4_k_m"], 2, 1)


def test_two_stages_of_two_ranks(packdot, tmp_path):
    packdot("synthesize", "qwen3-1.7b", tmp_path / "m.gguf", "--type", "q4_k_m", "--layers", 2)
    check_nodes(tmp_path / "m.gguf", 2, 2)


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
