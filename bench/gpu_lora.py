#!/usr/bin/env python3
"""Times a step of LoRA training on packed weights, and on the same weights in bf16.

Both forms stay on the GPU, and the idle one is left out of the peak of memory. It prints Markdown
tables, and needs the Python package, transformers and PEFT.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from common import bench, output_of, parse_options, print_row, run, start_table
from gpu import time_in_torch

import packdot
import packdot.torch as ops
from packdot.torch.transformers import load_model

RANK, TOKENS = 16, 2048
WARM_UPS, STEPS = 1, 7
# Outputs and inputs of Qwen3-8B's products.
PRODUCTS = [(1024, 4096), (4096, 4096), (12288, 4096), (4096, 12288)]
TYPES = ["q4_k", "q6_k"]


class Base:
    """One form of a model's frozen weights, which it can take on."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self.modules = modules
        tensors = [t for each in modules.values() for t in (*each.parameters(), *each.buffers())]
        self.nbytes = sum({each.data_ptr(): each.nbytes for each in tensors}.values())

    def put_in(self, model: Any) -> None:
        for name, module in self.modules.items():
            model.set_submodule(name, module)


def unpacked(module: Any) -> Any:
    rows, cols = module.packed.shape
    if isinstance(module, ops.PackedLinear):
        dense = torch.nn.Linear(cols, rows, bias=False, device="meta")
        dense.bias = module.bias
    else:
        dense = torch.nn.Embedding(rows, cols, device="meta")
    weight = ops.embed(torch.arange(rows, device="cuda"), module.packed)
    dense.weight = torch.nn.Parameter(weight, requires_grad=False)
    return dense


def train(model: Any, bases: list[Base]) -> list[str]:
    """The median milliseconds of a step on each base, and then its peak in GB."""
    adapters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, TOKENS), device="cuda")
    times: dict[Base, list[float]] = {base: [] for base in bases}
    peaks = {}
    # The host's speed drifts, and a step may be bound by it. So the bases take turns.
    for base in bases * (WARM_UPS + STEPS):
        base.put_in(model)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        times[base].append(1e3 * (time.perf_counter() - start))
        idle = sum(each.nbytes for each in bases if each is not base)
        peaks[base] = (torch.cuda.max_memory_allocated() - idle) / 1e9
    medians = [f"{statistics.median(each[WARM_UPS:]):.0f}" for each in times.values()]
    return medians + [f"{each:.1f}" for each in peaks.values()]


def report_steps(path: Path) -> None:
    config = peft.LoraConfig(r=RANK, target_modules="all-linear")
    # Adapters in f32, PEFT's default, would hide more of the base's time.
    model = peft.get_peft_model(
        load_model(path, device="cuda"), config, autocast_adapter_dtype=False
    ).train()
    kinds = ops.PackedLinear | ops.PackedEmbedding
    packed = {name: each for name, each in model.named_modules() if isinstance(each, kinds)}
    bases = [Base(packed), Base({name: unpacked(each) for name, each in packed.items()})]
    start_table("A step", "Packed, ms", "bf16, ms", "Packed, GB", "bf16, GB")
    print_row(["Without checkpoints", *train(model, bases)])
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    print_row(["With checkpoints", *train(model, bases)])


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
