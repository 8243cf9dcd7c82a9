#!/usr/bin/env python3
"""Compares packdot on a GPU with llama.cpp and cuBLAS in one run, and prints Markdown tables.

It writes one model of random weights at a time to the temporary folder, up to 9 GB. cuBLAS is timed
through PyTorch. Batches are compared if llama-batched-bench lies beside llama-bench.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import svg
from common import bench, output_of, parse_options, print_row, run, start_table

MODEL_TYPES = ["q8_0", "q6_k", "q5_k", "q4_k_m", "q3_k", "q2_k", "q2_0", "q1_0"]
DETAILED_TYPE = "q4_k_m"
LINEAR_TYPES = ["bf16", "w8a8", "q4_k", "q1_0"]
N, K = 24576, 4096
# Just past a power of two is where a choice of kernel shows.
ROWS = sorted({m for power in range(13) for m in (2**power, 2**power + 1) if m <= 4096})
TABLE_ROWS = [1, 4, 16, 64, 256, 1024, 4096]
CUBLAS = "bf16 in cuBLAS"

# Microseconds for each number of rows.
Curve = dict[int, float]


def llama_rates(options: argparse.Namespace, model: Path, *flags: object) -> list[float]:
    program = options.llama_bench.absolute()
    command = [program, "-m", model, "-ngl", 999, "-fa", 1, "-r", 3, "-o", "json"]
    return [result["avg_ts"] for result in json.loads(output_of([*command, *flags]))]


def llama_batch_rates(options: argparse.Namespace, model: Path, sizes: list[int]) -> Curve:
    program = options.llama_bench.absolute().with_name("llama-batched-bench")
    if not program.exists():
        return {}
    command = [program, "-m", model, "-ngl", 999, "-fa", "on", "-c", 256 * max(sizes)]
    batches = ["-npp", 128, "-ntg", 128, "-npl", ",".join(map(str, sizes))]
    lines = output_of([*command, *batches, "--output-format", "jsonl"]).splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    return {result["pl"]: result["speed_tg"] for result in results}


def versus(ours: float, peer: float | None) -> list[str]:
    return [f"{ours:,.0f}", *([f"{peer:,.0f}", f"{ours / peer:.2f}"] if peer else ["", ""])]


def compare_types(options: argparse.Namespace, model: Path, name: str) -> list[str]:
    (ours,) = bench(options, "model", model)
    prefill, decode = llama_rates(options, model, "-p", 512, "-n", 128)
    rate = ours["decode_tokens_per_second"]
    tensors = json.loads(output_of([options.packdot, "inspect", model, "--json"]))["tensors"]
    streamed = 1e-9 * sum(each["bytes"] for each in tensors if each["name"] != "token_embd.weight")
    return [
        name.upper(),
        *versus(ours["prefill_tokens_per_second"], prefill),
        *versus(rate, decode),
        f"{rate * streamed / options.read_rate:.0%}",
    ]


def compare_workloads(options: argparse.Namespace, model: Path) -> list[list[str]]:
    def rate(phase: str, *flags: object) -> float:
        return float(bench(options, "model", model, *flags)[0][f"{phase}_tokens_per_second"])

    rows = []
    long_prompt = ["-p", 4096, "-n", 0]
    for size in (512, 2048):
        ours = rate("prefill", *long_prompt, "--batch-tokens", size)
        (peer,) = llama_rates(options, model, *long_prompt, "-ub", size)
        rows.append([f"Prefill of 4,096 tokens, {size:,} a pass", *versus(ours, peer)])
    sizes = [4, 8, 16, 64]
    peers = llama_batch_rates(options, model, sizes)
    for size in sizes:
        ours = rate("decode", "-p", 0, "-d", 128, "-b", size)
        rows.append([f"Decode of {size} sequences", *versus(ours, peers.get(size))])
    deep = ["-p", 0, "-n", 128, "-d", 32768]
    (peer,) = llama_rates(options, model, *deep)
    return [*rows, ["Decode at depth 32,768", *versus(rate("decode", *deep), peer)]]


def time_in_torch(call: Callable[[Any], object], operands: list[Any]) -> float:
    """Microseconds for a call, as `packdot bench` times: replays of a graph over all operands."""
    import torch

    call(operands[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in operands:
            call(each)

    def sample(runs: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(runs):
            graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / runs / len(operands))

    runs = math.ceil(2e4 / len(operands) / sample(2))
    return statistics.median(sample(runs) for _ in range(5))


def time_cublas() -> Curve:
    """Over more weights than L2 holds."""
    import torch

    weights = [torch.randn(N, K, dtype=torch.bfloat16, device="cuda").T for _ in range(2)]
    curve = {}
    for m in ROWS:
        x = torch.randn(m, K, dtype=torch.bfloat16, device="cuda")
        curve[m] = time_in_torch(partial(torch.mm, x, out=x.new_empty(m, N)), weights)
    return curve


def time_linear(options: argparse.Namespace) -> dict[str, Curve]:
    curves: dict[str, Curve] = {CUBLAS: time_cublas()}
    lists = ["--type", ",".join(LINEAR_TYPES), "-m", ",".join(map(str, ROWS))]
    for row in bench(options, "linear", *lists, "-n", N, "-k", K):
        curves.setdefault(row["type"].upper(), {})[row["m"]] = row["microseconds"]
    return curves


def plot(curves: dict[str, Curve]) -> list[str]:
    """Time against rows, both on logarithmic scales."""
    times = [time for curve in curves.values() for time in curve.values()]
    ticks = [step * 10**power for power in range(7) for step in (1, 2, 5)]
    low = max((tick for tick in ticks if tick <= min(times)), default=min(times))
    high = min((tick for tick in ticks if tick > max(times)), default=max(times))

    def x_of(m: int) -> int:
        return round(60 + 550 * math.log(m, ROWS[-1]))

    def y_of(time: float) -> int:
        return round(320 - 290 * math.log(time / low, high / low))

    parts = [
        svg.text(10, 16, "start", f"microseconds for one product, N = {N}, K = {K}"),
        svg.text(335, 360, "middle", "rows of activations, M"),
        *(svg.text(x_of(m), 338, "middle", str(m)) for m in TABLE_ROWS),
    ]
    for tick in (tick for tick in ticks if low <= tick <= high):
        parts.append(f'<path d="M60 {y_of(tick)}H610" stroke="#ddd"/>')
        parts.append(svg.text(52, y_of(tick) + 4, "end", str(tick)))
    colours = ["#c0392b", "#777", "#d68910", "#1f5fa8", "#1e8449"]
    for line, (name, curve) in enumerate(curves.items()):
        points = " ".join(f"{x_of(m)} {y_of(time)}" for m, time in curve.items())
        pen = f'fill="none" stroke="{colours[line]}" stroke-width="2"'
        parts.append(f'<path d="M{points}M76 {46 + 18 * line}h24" {pen}/>')
        parts.append(svg.text(106, 50 + 18 * line, "start", name))
    return parts


def report_models(options: argparse.Namespace) -> None:
    peer = ["llama.cpp", "Ratio"]
    start_table("Type", "Prefill 512", *peer, "Decode 128", *peer, "Of the floor")
    workloads = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        for name in options.types:
            output_of([options.packdot, "synthesize", "qwen3-8b", model, "--type", name])
            print_row(compare_types(options, model, name))
            if name == DETAILED_TYPE:
                workloads = compare_workloads(options, model)
            model.unlink()
    if workloads:
        start_table(DETAILED_TYPE.upper(), "packdot", *peer)
    for row in workloads:
        print_row(row)


def report_linear(options: argparse.Namespace) -> None:
    curves = time_linear(options)
    start_table("Microseconds, at M =", *TABLE_ROWS)
    for name, curve in curves.items():
        print_row([name, *(f"{curve[m]:,.{1 if curve[m] < 100 else 0}f}" for m in TABLE_ROWS)])
    if options.plot:
        svg.write(options.plot, plot(curves))


def report(options: argparse.Namespace) -> None:
    bench(options, "linear", "--type", "f16", "-r", 1)  # refuses a missing GPU at once
    report_linear(options)
    report_models(options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_bench", type=Path, help="the path of llama.cpp's llama-bench, built with CUDA")
    add("--types", nargs="*", type=str.lower, default=MODEL_TYPES, help="of the models")
    add("--read-rate", type=float, default=3080, help="the card's GB/s (default: an H100's)")
    add("--plot", type=Path, help="an SVG file to write")
    options = parse_options(parser, "cuda")
    if not options.llama_bench.is_file():
        parser.error(f"there is no file {options.llama_bench}")
    run(report, options)


if __name__ == "__main__":
    main()
