#!/usr/bin/env python3
"""Times a step of LoRA training on packed weights, and on the same weights in bf16.

It prints Markdown tables, and needs the Python package, transformers and PEFT.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from common import bench, output_of, parse_options, print_row, run, start_table
from gpu import time_in_torch

import packdot
import packdot.torch as ops
from packdot.torch.transformers import load_model

RANK, TOKENS = 16, 2048
WARM_UPS, STEPS = 2, 7
# Outputs and inputs of Qwen3-8B's products.
PRODUCTS = [(1024, 4096), (4096, 4096), (12288, 4096), (4096, 12288)]
TYPES = ["q4_k", "q6_k"]


class Measured(NamedTuple):
    milliseconds: float
    peak_bytes: int


def unpack(model: Any) -> None:
    """Swaps every packed module for PyTorch's own."""
    for name, module in list(model.named_modules()):
        if not isinstance(module, ops.PackedLinear | ops.PackedEmbedding):
            continue
        rows, cols = module.packed.shape
        weight = ops.embed(torch.arange(rows, device="cuda"), module.packed)
        if isinstance(module, ops.PackedLinear):
            dense = torch.nn.Linear(cols, rows, bias=False, device="meta")
            dense.bias = module.bias
        else:
            dense = torch.nn.Embedding(rows, cols, device="meta")
        dense.weight = torch.nn.Parameter(weight, requires_grad=False)
        model.set_submodule(name, dense)


def train(model: Any, checkpoints: bool) -> Measured:
    torch.manual_seed(0)
    if checkpoints:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    else:
        model.gradient_checkpointing_disable()
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, TOKENS), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UPS + STEPS):
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    peak = torch.cuda.max_memory_allocated()
    return Measured(statistics.median(times[WARM_UPS:]), peak)


def report_steps(path: Path) -> None:
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    # Adapters in f32, PEFT's default, would hide more of the base's time.
    model = peft.get_peft_model(
        load_model(path, device="cuda"), config, autocast_adapter_dtype=False
    ).train()
    settings = {"With checkpoints": True, "Without": False}
    packed = [train(model, each) for each in settings.values()]
    unpack(model)
    dense = [train(model, each) for each in settings.values()]
    start_table("A step", "Packed, ms", "bf16, ms", "Packed, GB", "bf16, GB")
    for name, own, peer in zip(settings, packed, dense, strict=True):
        times = [f"{each.milliseconds:.0f}" for each in (own, peer)]
        peaks = [f"{each.peak_bytes / 1e9:.1f}" for each in (own, peer)]
        print_row([name, *times, *peaks])


def report_products() -> None:
    """The backward product alone, over more weights than L2 holds."""
    start_table("Backward, microseconds", *(name.upper() for name in TYPES), "bf16 in cuBLAS")
    for n, k in PRODUCTS:
        x = torch.randn(TOKENS, n, dtype=torch.bfloat16, device="cuda")
        values, copies = torch.randn(n, k) * 0.02, 2**27 // (n * k) + 1
        times = []
        for name in TYPES:
            matrix = packdot.quantize(values, name)
            weights = [ops.PackedWeights(matrix, device="cuda") for _ in range(copies)]
            times.append(time_in_torch(partial(ops.transposed_linear, x), weights))
        dense = [values.to(x) for _ in range(copies)]
        times.append(time_in_torch(partial(torch.mm, x), dense))
        print_row([f"N = {n:,}, K = {k:,}", *(f"{each:.0f}" for each in times)])


def report(options: argparse.Namespace) -> None:
    bench(options, "linear", "--type", "f16", "-r", 1)  # refuses a missing GPU at once
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or Path(folder) / "model.gguf"
        if not options.model:
            output_of([options.packdot, "synthesize", "qwen3-8b", model, "--type", "q4_k_m"])
        report_steps(model)
    report_products()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a file (default: 5 GB that it synthesizes)")
    run(report, parse_options(parser, "cuda"))
