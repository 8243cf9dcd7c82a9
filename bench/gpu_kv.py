#!/usr/bin/env python3
"""Times each KV cache preset on a GPU, beside cuDNN in the same run, and prints Markdown tables.

It writes a model of random weights, of 5 GB, to the temporary folder. cuDNN is timed through
PyTorch.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare import RunError, output_of, print_row
from gpu import packdot, start_table, time_in_torch
from kv_cache import PRESETS

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# Sequences, and the tokens in each.
STEPS = [(16, 32768), (1, 131072), (1, 32768)]
PREFILL = ["--queries", 512, "--length", 32768]


def time_cudnn(batch: int, length: int) -> float:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def random(heads: int, tokens: int) -> Any:
        return torch.randn(batch, heads, tokens, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")

    q = random(HEADS, 1)
    caches = [(random(KV_HEADS, length), random(KV_HEADS, length)) for _ in range(2)]
    attend = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return time_in_torch(lambda cache: attend(q, *cache, enable_gqa=True), caches)


def time_attention(options: argparse.Namespace, preset: str) -> list[str]:
    def result(*flags: object) -> dict[str, Any]:
        heads = ["--heads", HEADS, "--kv-heads", KV_HEADS, "--head-size", HEAD_SIZE]
        return packdot(options, "attention", "--kv", preset, *heads, *flags)[0]

    steps = [result("--batch", batch, "--length", length) for batch, length in STEPS]
    times = [f"{step['microseconds']:.1f}" for step in steps]
    return [preset, *times, f"{result(*PREFILL)['tflops']:.0f}"]


def report_attention(options: argparse.Namespace) -> None:
    rows = [time_attention(options, preset) for preset in options.presets]
    rows.append(["bf16 in cuDNN", *(f"{time_cudnn(*step):.1f}" for step in STEPS), ""])
    start_table("Cache", *(f"{batch} × {length:,}, µs" for batch, length in STEPS), "TFLOPS")
    for row in rows:
        print_row(row)


def report_models(options: argparse.Namespace) -> None:
    depths = [f"{phase} at {n:,}" for n in options.depths for phase in ("Prefill", "Decode")]
    start_table("Cache", *depths)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        output_of([options.packdot, "synthesize", "qwen3-8b", model, "--type", "q4_k_m"])
        for preset in options.model_presets:
            row = [preset]
            for depth in options.depths:
                (result,) = packdot(options, "model", model, "--kv", preset, "-d", depth)
                row += [f"{result[f'{p}_tokens_per_second']:,.0f}" for p in ("prefill", "decode")]
            print_row(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", default=["f16", *PRESETS])
    add("--model-presets", nargs="+", default=["f16", "compact"], help="timed in a model too")
    add("--depths", nargs="*", type=int, default=[0, 32768, 130000], help="of that model's cache")
    add("--device", default="cuda")
    add("--packdot", type=Path, default=Path(__file__).resolve().parents[1] / "build/packdot")
    options = parser.parse_args()
    try:
        report_attention(options)
        if options.depths:
            report_models(options)
    except ModuleNotFoundError as error:
        sys.exit(f"timing cuDNN needs PyTorch: {error}")
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
