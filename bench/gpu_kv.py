#!/usr/bin/env python3
"""Times each KV cache preset on a GPU, beside cuDNN in the same run, and prints Markdown tables.

It writes a model of random weights, of 5 GB, to the temporary folder. cuDNN is timed through
PyTorch.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from common import bench, output_of, parse_options, print_row, run, start_table
from gpu import time_in_torch
from kv_cache import PRESETS

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# Sequences, and the tokens in each.
STEPS = [(16, 32768), (1, 131072), (1, 32768)]
PREFILL = ["--queries", 512, "--length", 32768]


def time_cudnn(
    batch: int,
    length: int,
    heads: int = HEADS,
    kv_heads: int = KV_HEADS,
    *,
    prefill: bool = False,
    mask: bool = True,
) -> float:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def random(count: int, tokens: int) -> Any:
        return torch.randn(batch, count, tokens, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")

    q = random(heads, length if prefill else 1)
    caches = [(random(kv_heads, length), random(kv_heads, length)) for _ in range(2)]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=prefill and mask)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return time_in_torch(lambda cache: attend(q, *cache, enable_gqa=True), caches)


def time_attention(options: argparse.Namespace, preset: str) -> list[str]:
    def result(*flags: object) -> dict[str, Any]:
        heads = ["--heads", HEADS, "--kv-heads", KV_HEADS, "--head-size", HEAD_SIZE]
        return bench(options, "attention", "--kv", preset, *heads, *flags)[0]

    steps = [result("--batch", batch, "--length", length) for batch, length in STEPS]
    times = [f"{step['microseconds']:.1f}" for step in steps]
    return [preset, *times, f"{result(*PREFILL)['tflops']:.0f}"]


def report_attention(options: argparse.Namespace) -> None:
    rows = [time_attention(options, preset) for preset in options.presets]
    rows.append(["bf16 in cuDNN", *(f"{time_cudnn(*step):.1f}" for step in STEPS), ""])
    start_table("Cache", *(f"{batch} × {length:,}, µs" for batch, length in STEPS), "TFLOPS")
    for row in rows:
        print_row(row)


def report_models(options: argparse.Namespace, caches: list[str]) -> None:
    """Each of `caches` is a preset, and then any other flags."""
    if not options.depths:
        return
    depths = [f"{phase} at {n:,}" for n in options.depths for phase in ("Prefill", "Decode")]
    start_table("Cache", *depths)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        output_of([options.packdot, "synthesize", "qwen3-8b", model, "--type", "q4_k_m"])
        for cache in caches:
            row = [cache]
            for depth in options.depths:
                (result,) = bench(options, "model", model, "--kv", *cache.split(), "-d", depth)
                row += [f"{result[f'{p}_tokens_per_second']:,.0f}" for p in ("prefill", "decode")]
            print_row(row)


def report(options: argparse.Namespace) -> None:
    report_attention(options)
    report_models(options, options.model_presets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--presets", nargs="+", default=["f16", *PRESETS])
    add("--model-presets", nargs="+", default=["f16", "compact"], help="timed in a model too")
    add("--depths", nargs="*", type=int, default=[0, 32768, 130000], help="of the model's cache")
    run(report, parse_options(parser, "cuda"))


if __name__ == "__main__":
    main()
