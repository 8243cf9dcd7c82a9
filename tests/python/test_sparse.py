"""`--sparse`, `packdot bench indexer`, `packdot bench sparse`, and their scripts in bench/."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"
CPU = ("--device", "cpu", "-t", 1)
INDEXER = ("bench", "indexer", *CPU, "--calls", 1, "-r", 1)


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def table_rows(script, *arguments):
    command = [sys.executable, BENCH / script, *map(str, arguments)]
    table = subprocess.check_output(command, encoding="utf-8", timeout=600)
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


def test_indexer_counts_only_visible_pairs(packdot):
    shape = ("--batch", 2, "--queries", 5, "--length", 300, "--heads", 6, "--kv-heads", 2)
    options = ("--format", "mxfp4,NVFP4", "--scale-layout", "public", "--shuffle-pages", "--json")
    rows = objects(packdot(*INDEXER, *shape, *options))
    assert [row["format"] for row in rows] == ["mxfp4", "nvfp4"]
    for row in rows:
        assert (row["case"], row["queries"], row["keys"]) == ("custom", "2x5", "2x300")
        assert (row["scale_layout"], row["pages"]) == ("public", "shuffled")
        work = 2 * 6 * 128 * 2 * sum(range(296, 301))
        assert row["tflops"] * row["microseconds"] == pytest.approx(1e-6 * work)


def test_indexer_runs_a_case_by_name(packdot):
    heads = ("--heads", 1, "--kv-heads", 1)
    (row,) = objects(packdot(*INDEXER, "--case", "decode_5x2x", *heads, "--json"))
    assert (row["format"], row["scale_layout"]) == ("nvfp4", "preordered_mma")
    assert 64e-6 * row["tflops"] * row["microseconds"] == pytest.approx(0.2657, abs=1e-4)


def test_indexer_refuses_before_it_measures(packdot):
    assert "decode_1x4x" in packdot.refusal(*INDEXER, "--case", "decode_uniform,x", status=2)
    assert "custom" in packdot.refusal(*INDEXER, "--case", "decode_1x2x", "--length", 9, status=2)
    assert "multiple" in packdot.refusal(*INDEXER, "--heads", 6, status=2)
    assert "'fp8'" in packdot.refusal(*INDEXER, "--format", "nvfp4,fp8")
    assert "'rows'" in packdot.refusal(*INDEXER, "--scale-layout", "rows")


def test_bench_sparse_times_each_method(packdot):
    command = ("bench", "sparse", *CPU, "-r", 1, "--length", 1000, "--heads", 4, "--kv-heads", 2)
    rows = objects(packdot(*command, "--top", 3, "--queries", 2, "--index-key-heads", 1, "--json"))
    read = {row["method"]: row["tokens_read"] for row in rows}
    assert read == {"dense": 1000, "index": 384, "shortlist": 384}
    for row in rows:
        assert row["speedup"] * row["microseconds"] == pytest.approx(rows[0]["microseconds"])
    assert "multiple" in packdot.refusal(*command, "--index-key-heads", 3, status=2)
    assert "above --length" in packdot.refusal(*command, "--queries", 1001, status=2)


def test_bench_sparse_times_one_method(packdot):
    command = ("bench", "sparse", *CPU, "-r", 1, "--length", 1000, "--heads", 4, "--kv-heads", 2)
    (row,) = objects(packdot(*command, "--top", 3, "--method", "Index", "--json"))
    assert (row["method"], row["tokens_read"]) == ("index", 384)
    assert "speedup" not in row
    assert "flash not in" in packdot.refusal(*command, "--method", "flash", status=2)


def test_sparse_excludes_a_shortlist_before_the_model_is_opened(packdot):
    flags = ("--sparse", 4, "--shortlist", "-p", "x")
    assert "choose one" in packdot.refusal("run", "missing.gguf", *flags, status=2)


def test_a_real_model_finds_a_pass_key_in_a_chosen_block(packdot, real_model, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The grass is green. The sky is blue. Here we go. There and back again.\n" * 60)
    flags = ("--type", "q8_0", "-c", 768, "-k", 2, "--keys", 1, "--packdot", packdot.path)
    sparse, dense = table_rows("sparse.py", real_model, text, *flags)
    assert sparse[:2] == ["2", "512"]
    assert float(sparse[2]) < 0.01
    assert sparse[3] == dense[3] == "1 of 1"


def test_the_torch_baseline_computes_block_scores(need, monkeypatch):
    torch = need("torch")
    monkeypatch.syspath_prepend(BENCH)
    script = need("indexer")
    q, k = script.random_vectors("nvfp4", 8, 140), script.random_vectors("nvfp4", 4, 256)
    keys = script.dequantise(k, torch.float64).repeat_interleave(2, dim=0)
    dots = keys @ script.dequantise(q, torch.float64).transpose(1, 2)
    dots.masked_fill_(torch.arange(256).unsqueeze(1) > torch.arange(116, 256), -math.inf)
    expected = dots.unflatten(1, (2, 128)).amax(2).float()
    for piece in [(8, 128), *script.PIECES]:
        torch.testing.assert_close(script.block_scores(q, k, torch.float64, piece), expected)


def test_the_indexer_script_compares_both_formats(packdot, need):
    need("torch")
    flags = ("--queries", 16, "--length", 256, "-r", 1, "-t", 1, "--packdot", packdot.path)
    rows = table_rows("indexer.py", *flags)
    assert [row[0] for row in rows] == ["mxfp4", "nvfp4"]
    assert all(float(row[3]) > 0 for row in rows)
