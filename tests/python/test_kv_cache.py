"""The options of the KV cache, `packdot bench attention` and bench/kv_cache.py."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
ATTENTION = ("bench", "attention", "--device", "cpu", "-r", 1, "--length", 200, "--heads", 4)


@pytest.fixture(scope="module")
def logits(packdot, real_model, tmp_path_factory):
    """Of 200 tokens, with these options."""
    path = tmp_path_factory.mktemp("kv") / "logits.npy"
    ids = packdot("tokenize", real_model, "-f", ROOT / "LICENSE").stdout.split()[:200]

    def run(*options):
        tokens = ["--tokens", ",".join(ids), "--device", "cpu"]
        result = packdot("logits", real_model, *tokens, "-o", path, *options)
        return np.load(path), result.stderr

    return run


@pytest.mark.parametrize(
    ("options", "exact_tokens"),
    [
        (["--kv", "Turbo3"], 64),
        (["--kv-keys", "sketch:r16", "--kv-sink", 1], 128),
        (["--kv-values", "M0/2", "--kv-window", 128], 192),
        (["--kv", "affine2", "--kv-exact-layers", ",".join(map(str, range(30)))], 200),
        (["--shortlist-pages", 1, "--shortlist-sink", 1, "--shortlist-recent", 0], 192),
        (["--shortlist", "--kv", "compact"], 200),
    ],
)
def test_each_option_changes_just_the_tokens_that_it_should(logits, options, exact_tokens):
    (exact, _), (changed, warnings) = logits(), logits(*options)
    moved = (changed - exact).std(axis=1)
    # Another order of sums tips some keys to the next f16, which moves logits far less than this.
    assert np.array_equal(moved > 0.01, np.arange(len(moved)) >= exact_tokens)
    assert all("does nothing" in line for line in warnings.splitlines())
    assert bool(warnings) == ("compact" in options)


def test_a_slow_format_says_so(logits):
    _, warnings = logits("--kv-keys", "affine4:g10")
    assert "affine4:g10 by scalar code, slowly" in warnings


def test_refusals_come_before_the_model_is_opened(packdot, tmp_path):
    def refusal(*options, **keywords):
        return packdot.refusal("run", tmp_path / "absent.gguf", "-p", "a", *options, **keywords)

    assert "'q4_0'" in refusal("--kv", "q4_0")
    assert "holds only keys" in refusal("--kv", "sketch")
    assert "holds only keys" in refusal("--kv-values", "project")
    assert "power of two, not 24" in refusal("--kv-keys", "turbo3:g24")
    assert "--kv-window" in refusal("--kv-window", -1, status=2)


def test_bench_attention(packdot):
    options = ["--kv-heads", 2, "--kv", "affine4", "--batch", 3, "--json"]
    row = json.loads(packdot(*ATTENTION, *options).stdout)
    assert (row["kv"], row["batch"], row["length"]) == ("affine4", 3, 200)
    assert row["microseconds"] > 0
    assert "keys affine4" in row["kernel"]
    assert "not a multiple" in packdot.refusal(*ATTENTION, "--kv-heads", 3, status=2)


def test_compact_loses_less_than_the_q4_0_cache_of_llama_cpp(
    packdot, real_model, llama_cpp, tmp_path
):
    model, plot = tmp_path / "f16.gguf", tmp_path / "plot.svg"
    packdot("quantize", real_model, model, "--type", "f16")
    command = [sys.executable, ROOT / "bench/kv_cache.py", model, ROOT / "LICENSE", "-c", "640"]
    command += ["--presets", "compact", "-r", "0", "--packdot", packdot.path, "--plot", plot]
    command += ["--llama-perplexity", llama_cpp / "llama-perplexity"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    compact, peer = (line.strip("| ").split(" | ") for line in table.splitlines()[2:])
    assert float(compact[1]) == pytest.approx((3 * 16 + 9 * 4.5) / 10 / 16, abs=1e-3)
    assert float(compact[2].rstrip("%")) <= 2
    assert 0 < float(compact[3]) < float(peer[3])
    assert "compact" in ElementTree.tostring(ElementTree.parse(plot).getroot(), "unicode")
