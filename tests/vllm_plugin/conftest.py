"""These tests need vLLM, and packdot installed beside it: `make test-vllm`."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    """vLLM then reports to nobody, listens on loopback, and leaves the user's cache alone."""
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CACHE_ROOT=str(tmp_path_factory.mktemp("vllm")),
    )


@pytest.fixture(scope="session")
def gpu(need):
    if not need("torch").cuda.is_available():
        pytest.skip("PyTorch finds no GPU")


@pytest.fixture(scope="session")
def real_gguf(packdot, request, tmp_path_factory):
    """PACKDOT_REAL_GGUF may name this file, on a machine that cannot download."""
    if path := os.environ.get("PACKDOT_REAL_GGUF"):
        return path
    path = tmp_path_factory.mktemp("real") / "model.gguf"
    packdot("quantize", request.getfixturevalue("real_model"), path, "--type", "q4_k_m")
    return str(path)
