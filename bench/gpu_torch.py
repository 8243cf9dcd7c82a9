#!/usr/bin/env python3
"""Times PyTorch's calls of packdot, captured in CUDA graphs, beside `packdot bench`.

It prints a Markdown table, and needs the Python package.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from common import bench, parse_options, print_row, run, start_table
from gpu import K, N, time_in_torch

import packdot
import packdot.torch as ops

TYPES = ["q4_k", "q1_0", "w8a8"]
ROWS = [1, 64, 4096]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
HEADS, KV_HEADS, SIZE, PAGE = 32, 8, 128, 64
# A page format, sequences, their length, and the queries of each.
ATTENTION = [
    ("f16", 1, 8192, 1),
    ("f16", 16, 8192, 1),
    ("affine4", 16, 8192, 1),
    ("f16", 1, 8192, 8192),
]
INDEX_HEADS, INDEX_KEY_HEADS, BLOCK = 64, 4, 128
INDEXER = {"prefill_q8k_k8k": (1, 8192, 8192), "decode_uniform": (30, 67584, 8)}

ROUNDS = 3

# A call, and the operands that it rotates through.
Prepared = tuple[Callable[[Any], object], list[Any]]


class Case(NamedTuple):
    name: str
    words: list[object]
    """Of `packdot bench`."""
    prepare: Callable[[dict[str, Any]], Prepared]
    """Takes its result."""


def totals(count: int, step: int) -> Any:
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * step


@lru_cache(maxsize=1)
def weight_copies(name: str, count: int) -> list[Any]:
    matrix = packdot.quantize(torch.randn(N, K) * 0.02, name)
    return [ops.PackedWeights(matrix, device="cuda") for _ in range(count)]


def linear_case(name: str, m: int) -> Case:
    def prepare(result: dict[str, Any]) -> Prepared:
        x = torch.randn(m, K, dtype=DTYPES[result["input"]], device="cuda")
        return partial(ops.linear, x), weight_copies(name, result["copies"])

    words = ["linear", "--type", name, "-m", m, "-n", N, "-k", K]
    return Case(f"`linear`, {name.upper()}, M = {m:,}", words, prepare)


def random_cache(kv: str, table: Any) -> dict[str, Any]:
    shape = (2, table.numel(), KV_HEADS, PAGE, SIZE)
    keys, values = torch.randn(shape, dtype=torch.float16, device="cuda")
    if kv == "f16":
        return {"keys": keys, "values": values, "page_table": table}
    # A head's keys and values lie together, as they do in a KvCache.
    pool = keys.new_empty(
        (table.numel(), KV_HEADS, 2, packdot.page_bytes(kv, PAGE, SIZE)), dtype=torch.uint8
    )
    packed = packdot.PackedPages(pool[:, :, 0], pool[:, :, 1], kv, kv)
    ops.kv_compress(keys, values, packed, table.flatten(), table.flatten())
    exact = torch.full_like(table, -1)
    exact[:, -1] = table[:, -1]
    return {
        "keys": keys,
        "values": values,
        "page_table": exact,
        "packed": packed,
        "packed_table": table,
    }


def attention_case(kv: str, batch: int, length: int, queries: int) -> Case:
    def prepare(result: dict[str, Any]) -> Prepared:
        table = totals(batch * length // PAGE - 1, 1).view(batch, -1)
        attend = partial(
            ops.attention,
            torch.randn(batch * queries, HEADS, SIZE, device="cuda"),
            cu_seqlens_q=totals(batch, queries),
            lengths=table.new_full((batch,), length),
        )
        caches = [random_cache(kv, table) for _ in range(result["copies"])]
        return lambda cache: attend(**cache), caches

    words = ["attention", "--kv", kv, "--batch", batch, "--length", length, "--queries", queries]
    kind = "decode" if queries == 1 else "prefill"
    return Case(f"`attention`, {kv}, {kind} of {batch} × {length:,}", words, prepare)


def indexer_case(name: str, batch: int, length: int, queries: int) -> Case:
    def prepare(_: dict[str, Any]) -> Prepared:
        blocks = length // BLOCK
        random = partial(torch.randint, dtype=torch.uint8, device="cuda")
        shapes = [(batch * queries, INDEX_HEADS), (batch * blocks, INDEX_KEY_HEADS, BLOCK)]
        codes = [random(256, (*shape, 64)) for shape in shapes]
        public = [random(16, 89, (*shape, 8)).view(torch.float8_e4m3fn) for shape in shapes]
        scales = ops.fp4_indexer_reorder_scales_for_mma_cute(*public, fp4_format="nvfp4")
        operands = [*codes, *scales, *(totals(batch, step) for step in (queries, length, blocks))]
        scores = partial(
            ops.fp4_indexer_block_scores,
            max_seqlen_q=queries,
            max_seqlen_k=length,
            kv_indices=totals(batch * blocks - 1, 1),
            fp4_format="nvfp4",
            causal=True,
        )
        return lambda given: scores(*given), [operands]

    return Case(f"block scores, `{name}`", ["indexer", "--case", name], prepare)


def report_captured(options: argparse.Namespace) -> None:
    cases = [linear_case(name, m) for name in TYPES for m in ROWS]
    cases += [attention_case(*each) for each in ATTENTION]
    cases += [indexer_case(name, *sizes) for name, sizes in INDEXER.items()]
    start_table("Microseconds", "`packdot bench`", "Captured", "Ratio")
    for case in cases:
        # Under load the clock drifts, so the two take turns.
        times = []
        for _ in range(ROUNDS):
            (result,) = bench(options, *case.words)
            times.append((result["microseconds"], time_in_torch(*case.prepare(result))))
        command, captured = map(statistics.median, zip(*times, strict=True))
        print_row([case.name, f"{command:,.1f}", f"{captured:,.1f}", f"{captured / command:.2f}"])


def host_time(call: Callable[[Any], object], x: Any) -> float:
    """The median of several rounds, in microseconds."""
    calls, times = 2000, []
    for _ in range(1 + 2 * ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            call(x)
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(times)


def report_eager() -> None:
    """What the host spends on a call whose kernel takes no time to speak of."""
    dense = torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16, device="cuda")
    packed = ops.PackedLinear.from_linear(dense.requires_grad_(False), "q4_k")
    plain = partial(packdot.linear, w=packed.packed.matrix())
    start_table("Not captured, microseconds", "M = 1", "M = 64", "M = 64, recording a gradient")
    one, many = (torch.randn(m, 256, dtype=torch.bfloat16, device="cuda") for m in (1, 64))
    for name, call in {"nn.Linear": dense, "PackedLinear": packed, "packdot.linear": plain}.items():
        with torch.no_grad():
            times = [host_time(call, one), host_time(call, many)]
        recording = "" if call is plain else f"{host_time(call, many.clone().requires_grad_()):.0f}"
        print_row([f"`{name}`", *(f"{each:.0f}" for each in times), recording])


def report(options: argparse.Namespace) -> None:
    if not options.eager:
        report_captured(options)
    report_eager()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--eager", action="store_true", help="time only the calls outside a graph")
    run(report, parse_options(parser, "cuda"))
