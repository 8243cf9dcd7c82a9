#!/usr/bin/env python3
"""Times the indexer's block scores beside PyTorch on the CPU, and prints a Markdown table.

PyTorch dequantises the queries and keys, multiplies them, and takes each block's maximum. It works
in pieces that stay in the cache, skips what the mask hides, and gets the quickest of several piece
sizes. The two take turns, and each is given its least time, since other load only ever adds.
"""

import argparse
import math
import time

import torch
from common import bench, parse_turn_options, print_headings, print_row, run

SIZE = 128  # of a vector, and of a block
HEADS = 64
KEY_HEADS = 4
PIECES = [(8, 2048), (32, 512), (128, 512)]  # tokens of queries, and keys
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PAIRS = torch.stack([E2M1.repeat(16), E2M1.repeat_interleave(16)], dim=1)

# Codes [heads, tokens, 64] and scales [heads, tokens, G].
Vectors = tuple[torch.Tensor, torch.Tensor]


def random_vectors(fp4: str, heads: int, tokens: int) -> Vectors:
    codes = torch.randint(0, 256, (heads, tokens, SIZE // 2), dtype=torch.uint8)
    if fp4 == "mxfp4":
        scales = torch.randint(122, 133, (heads, tokens, 4), dtype=torch.uint8)
        return codes, scales.view(torch.float8_e8m0fnu)
    scales = torch.randint(16, 89, (heads, tokens, 8), dtype=torch.uint8)
    return codes, scales.view(torch.float8_e4m3fn)


def dequantise(vectors: Vectors, dtype: torch.dtype) -> torch.Tensor:
    codes, scales = vectors
    values = torch.nn.functional.embedding(codes.int(), PAIRS.to(dtype)).view(*scales.shape, -1)
    return values.mul_(scales.to(dtype).unsqueeze(-1)).flatten(-2)


def block_scores(
    q: Vectors, k: Vectors, dtype: torch.dtype, piece: tuple[int, int]
) -> torch.Tensor:
    """Causal scores [heads, blocks, queries] for one sequence of whole blocks."""
    queries = dequantise(q, dtype).unflatten(0, (KEY_HEADS, -1))
    keys = dequantise(k, dtype)
    count, length = queries.shape[2], keys.shape[1]
    scores = torch.full((*queries.shape[:2], length // SIZE, count), -math.inf)
    for head in range(KEY_HEADS):
        for first in range(0, count, piece[0]):
            rows = queries[head, :, first : first + piece[0]].contiguous()
            own = length - count + first
            reach = own + rows.shape[1]
            for start in range(0, reach, piece[1]):
                end = min(start + piece[1], math.ceil(reach / SIZE) * SIZE)
                dots = rows @ keys[head, start:end].T
                if end > own + 1:
                    hidden = torch.arange(start, end) > torch.arange(own, reach).unsqueeze(1)
                    dots.masked_fill_(hidden, -math.inf)
                best = dots.unflatten(-1, (-1, SIZE)).amax(-1).transpose(1, 2)
                scores[head, :, start // SIZE : end // SIZE, first : first + piece[0]] = best
    return scores.flatten(0, 1)


def time_torch(q: Vectors, k: Vectors, dtype: torch.dtype) -> float:
    times = []
    for piece in PIECES:
        start = time.perf_counter()
        block_scores(q, k, dtype, piece)
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def time_packdot(fp4: str, options: argparse.Namespace) -> float:
    flags = ["--format", fp4, "--calls", 1, "-t", options.threads]
    flags += ["--queries", options.queries, "--length", options.length]
    (result,) = bench(options, "indexer", *flags, "--heads", HEADS, "--kv-heads", KEY_HEADS)
    return float(result["milliseconds"])


def compare(fp4: str, options: argparse.Namespace) -> list[str]:
    q = random_vectors(fp4, HEADS, options.queries)
    k = random_vectors(fp4, KEY_HEADS, options.length)
    turns = [
        (
            time_packdot(fp4, options),
            time_torch(q, k, torch.float32),
            time_torch(q, k, torch.bfloat16),
        )
        for _ in range(options.rounds)
    ]
    own, *peers = (min(times) for times in zip(*turns, strict=True))
    cells = [fp4, f"{own:.1f}"]
    for peer in peers:
        cells += [f"{peer:.1f}", f"{peer / own:.2f}"]
    return cells


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--queries", type=int, default=512)
    add("--length", type=int, default=8192, help="keys, a multiple of 128")
    options = parse_turn_options(parser)
    if options.length % SIZE != 0 or not 1 <= options.queries <= options.length:
        parser.error("--length must be a multiple of 128, and --queries 1 to that")
    return options


def report(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    print_headings("Milliseconds", "packdot", "PyTorch, f32", "Ratio", "PyTorch, bf16", "Ratio")
    for fp4 in ("mxfp4", "nvfp4"):
        print_row(compare(fp4, options))


if __name__ == "__main__":
    run(report, parse_arguments())
