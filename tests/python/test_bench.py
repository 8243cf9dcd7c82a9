"""`packdot bench`, `packdot synthesize`, bench/compare.py and the GPU scripts."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

COMPARE = Path(__file__).parents[2] / "bench/compare.py"
LINEAR = ("bench", "linear", "--device", "cpu", "-t", 1, "-r", 1, "-n", 512, "-k", 1024)


@pytest.fixture(scope="module")
def synthetic(packdot, tmp_path_factory):
    path = tmp_path_factory.mktemp("synthetic") / "one-layer.gguf"
    packdot("synthesize", "Qwen3-1.7B", path, "--type", "q4_k_m", "--layers", 1)
    return path


def objects(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_linear_times_each_type_at_each_batch_size(packdot):
    rows = objects(packdot(*LINEAR, "--type", "Q4_K,w8a8", "-m", "1,3", "--json"))
    assert [(row["type"], row["m"]) for row in rows] == [
        (name, m) for name in ("q4_k", "w8a8") for m in (1, 3)
    ]
    for row in rows:
        assert row["input"] == "f32"
        assert row["tflops"] * row["microseconds"] == pytest.approx(2e-6 * row["m"] * 512 * 1024)
        assert row["copies"] * 512 * 1024 > 90e6


def test_image_times_a_step_and_the_vae(packdot):
    small = ["bench", "image", "--device", "cpu", "--size", "16x32", "-r", 1, "--json"]
    blocks = ["--double-blocks", 1, "--single-blocks", 0, "--type", "q4_zp", "--profile"]
    (step,) = objects(packdot(*small, *blocks))
    operations = 26 * 3072**2 * 514 + 4 * 514**2 * 3072
    assert step["tflops"] * step["microseconds"] == pytest.approx(1e-6 * operations)
    assert 0 < step["double_blocks"] < step["microseconds"]
    vae = packdot(*small, "--vae", "--rotate")
    assert objects(vae)[0]["microseconds"] > 0
    assert "warning: --rotate does nothing with --vae" in vae.stderr
    assert objects(packdot(*small, "--vae-encoder"))[0]["microseconds"] > 0


def test_linear_prints_a_table(packdot):
    heading, row = packdot(*LINEAR, "--type", "f16", "--input", "bf16").stdout.splitlines()
    assert heading.split()[:6] == ["type", "input", "m", "n", "k", "microseconds"]
    assert row.split()[:5] == ["f16", "bf16", "1", "512", "1024"]


def test_linear_refuses_before_it_measures(packdot):
    assert "'q9'" in packdot.refusal(*LINEAR, "--type", "q4_0,q9")
    assert "multiple of 256" in packdot.refusal("bench", "linear", "--type", "f16,q4_k", "-k", 96)
    assert "i8 not in" in packdot.refusal(*LINEAR, "--type", "q4_0", "--input", "i8", status=2)


@pytest.mark.parametrize(("flags", "keys"), [((), 60.5), (("--no-mask",), 64)])
def test_attention_counts_the_keys_that_queries_see(packdot, flags, keys):
    shape = ("bench", "attention", "--length", 64, "--heads", 2, "--kv-heads", 1, "-r", 1)
    (row,) = objects(packdot(*shape, "--queries", 8, *flags, "--json"))
    assert row["tflops"] * row["microseconds"] == pytest.approx(4e-6 * keys * 8 * 2 * 128)
    assert "exceeds --length 64" in packdot.refusal(*shape, "--queries", 65, status=2)


def test_memory_reports_a_read_rate(packdot):
    (row,) = objects(packdot("bench", "memory", "--megabytes", 8, "-t", 1, "-r", 1, "--json"))
    assert row["threads"] == 1
    assert 0 < row["gigabytes_per_second"] < 1e4
    assert "--megabytes" in packdot.refusal("bench", "memory", "--megabytes", 0, status=2)


def test_synthetic_model_has_the_mix_and_finite_logits(packdot, synthetic, need, tmp_path):
    tensors = {tensor.name: tensor for tensor in need("gguf").GGUFReader(synthetic).tensors}
    assert "output.weight" not in tensors
    assert tensors["token_embd.weight"].tensor_type.name == "Q6_K"
    assert tensors["blk.0.ffn_up.weight"].tensor_type.name == "Q4_K"
    assert list(tensors["blk.0.ffn_up.weight"].shape) == [2048, 6144]
    assert tensors["output_norm.weight"].data.std() > 0.2

    packdot("logits", synthetic, "--tokens", "1,2", "-o", tmp_path / "logits.npy")
    assert 0.1 < need("numpy").load(tmp_path / "logits.npy").std() < 10


def test_synthesize_refuses_without_writing(packdot, tmp_path):
    out = tmp_path / "out.gguf"
    assert "qwen3-8b" in packdot.refusal("synthesize", "gpt", out, "--type", "q4_0")
    assert "cannot hold w8a8" in packdot.refusal("synthesize", "qwen3-8b", out, "--type", "w8a8")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("prompt", "steps", "phases"),
    [(5, 2, {"prefill", "decode"}), (0, 2, {"decode"}), (5, 0, {"prefill"})],
)
def test_model_reports_the_phases_asked_for(packdot, synthetic, prompt, steps, phases):
    flags = ("-p", prompt, "-n", steps, "-d", 3, "-b", 2, "-r", 2, "--json")
    (row,) = objects(packdot("bench", "model", synthetic, *flags))
    rates = {key: value for key, value in row.items() if key.endswith("_per_second")}
    assert set(rates) == {f"{phase}_tokens_per_second" for phase in phases}
    assert all(rate > 0 for rate in rates.values())


def test_model_times_a_pass_that_verifies(packdot, synthetic):
    flags = ("bench", "model", synthetic, "-p", 0, "-n", 2, "-r", 1, "--verify", 4)
    (row,) = objects(packdot(*flags, "--json"))
    assert row["verify_tokens"] == 4
    assert row["verify_steps"] == pytest.approx(
        row["verify_milliseconds"] / row["step_milliseconds"], rel=1e-3
    )
    assert "one sequence" in packdot.refusal(*flags, "-b", 2, status=2)
    assert "at most 3 tokens" in packdot.refusal(*flags, "--batch-tokens", 3)


def test_compare_runs_both_programs_on_a_synthetic_model(packdot, synthetic, llama_cpp):
    command = [sys.executable, COMPARE, llama_cpp / "llama-bench", synthetic, "--packdot"]
    flags = ["-p", "4", "-n", "1", "-r", "1", "-t", "1"]
    table = subprocess.check_output([*command, packdot.path, *flags], encoding="utf-8", timeout=300)
    name, *cells = table.splitlines()[2].strip("| ").split(" | ")
    assert name == "one-layer"
    assert len(cells) == 6
    assert all(float(cell.replace(",", "")) > 0 for cell in cells)


def fake_peer(path: Path, rate: str) -> Path:
    """A llama-bench that decodes at `rate`, a shell expression of its last argument."""
    line = f'[{{\\"n_prompt\\": 0, \\"avg_ts\\": $(({rate}))}}]'
    path.write_text(f'#!/bin/sh\nfor last; do :; done\necho "{line}"\n')
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("rate", "shown"), [("3 + last", "4.0"), ("3 - last", "3.0"), ("1 / 0", "fails")]
)
def test_compare_shows_the_second_peer_at_its_best(packdot, synthetic, tmp_path, rate, shown):
    first, second = fake_peer(tmp_path / "first", "2"), fake_peer(tmp_path / "second", rate)
    command = [sys.executable, COMPARE, first, synthetic, "--ik", second, "--packdot", packdot.path]
    flags = ["-p", "0", "-n", "1", "-r", "1", "--bandwidth"]
    table = subprocess.check_output([*command, *flags], encoding="utf-8", timeout=300)
    _, ours, llama, ratio, ik, _, bandwidth, share = table.splitlines()[2][2:-2].split(" | ")
    assert (llama, ik) == ("2.0", shown)
    assert float(ratio) == pytest.approx(float(ours.replace(",", "")) / 2, abs=0.04)
    assert float(bandwidth) > 0
    assert share.endswith("%")


@pytest.mark.parametrize("script", ["gpu.py", "gpu_experts.py", "gpu_kv.py", "gpu_sparse.py"])
def test_gpu_scripts_name_a_missing_device(packdot, tmp_path, script):
    peer = [fake_peer(tmp_path / "peer", "1")] if script == "gpu.py" else []
    command = [sys.executable, COMPARE.with_name(script), *peer]
    # A program in the current folder must keep its "./".
    (tmp_path / "here").symlink_to(Path(packdot.path).resolve())
    command += ["--packdot", "./here", "--device", "cuda:99"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, encoding="utf-8", timeout=60
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "cuda" in result.stderr.splitlines()[-1]


def test_gpu_plot_spans_its_axes(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(COMPARE.parent)
    gpu = importlib.import_module("gpu")
    gpu.svg.write(tmp_path / "plot.svg", gpu.plot({"a < b": {1: 10, 64: 100, 4096: 999}}))
    *_, curve, label = ElementTree.parse(tmp_path / "plot.svg").getroot()
    assert curve.get("d").startswith("M60 320 335 175 610 30M")
    assert label.text == "a < b"


def test_the_speed_tables_are_those_of_the_results_file(monkeypatch):
    monkeypatch.syspath_prepend(COMPARE.parent)
    module = importlib.import_module("tables")
    tables = module.load_tables()
    pages = "".join(page.read_text("utf-8") for page in module.PAGES)
    assert sorted(module.MARKED_TABLE.findall(pages)) == sorted(tables)
    assert module.rewritten(pages, tables) == pages, "run bench/tables.py"


def test_a_peer_is_compared_with_the_figure_before_it(monkeypatch):
    monkeypatch.syspath_prepend(COMPARE.parent)
    table = importlib.import_module("tables").Table
    fields = ["", "ours", "a", "b"], {"x": [3000, 1500, "none"]}, ["a", "b"]
    assert table(*fields).line("x") == ["x", "3,000", "1,500", "2.00", "none", ""]
    assert table(*fields, lower_is_better=True).line("x")[3] == "0.50"
