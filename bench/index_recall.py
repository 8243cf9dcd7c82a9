#!/usr/bin/env python3
"""Prints how many of the blocks that a float index picks an FP4 index picks too.

Queries and keys are independent and normal, so the blocks' scores lie closer together than a
trained index would put them.
"""

import numpy as np
from common import print_headings, print_row
from numpy.typing import NDArray

import packdot

SIZE = 128  # of a vector, and of a block
QUERIES = 512
CHOSEN = 16


def running(total: int) -> NDArray[np.int32]:
    return np.array([0, total], np.int32)


def fp4_scores(q: NDArray[np.float32], k: NDArray[np.float32]) -> NDArray[np.float32]:
    """[blocks, queries]"""
    blocks = len(k) // SIZE
    index = np.zeros((blocks, 1, SIZE, SIZE // 2), np.uint8)
    index_scales = np.zeros((blocks, 1, SIZE, SIZE // 16), np.uint8)
    packdot.index_append(k[:, None], index, index_scales, np.arange(len(k), dtype=np.int32))
    codes, scales = packdot.index_quantize(q[:, None])
    batch = running(len(q)), running(len(k)), running(blocks), np.arange(blocks, dtype=np.int32)
    scores = packdot.block_scores(codes, index, scales, index_scales, *batch, max_seqlen_k=len(k))
    return np.asarray(scores[0])


def main() -> None:
    random = np.random.default_rng(0)
    print_headings("Keys", "The same blocks", "The best block kept")
    for keys in (8192, 32768, 131072):
        q, k = (random.standard_normal((rows, SIZE), np.float32) for rows in (QUERIES, keys))
        exact = (k @ q.T).reshape(-1, SIZE, QUERIES).max(axis=1)
        wanted, picked = (np.argsort(-s, axis=0)[:CHOSEN] for s in (exact, fp4_scores(q, k)))
        kept = (wanted[:, None] == picked).any(axis=1)
        print_row([f"{keys:,}", f"{kept.mean():.0%}", f"{kept[0].mean():.1%}"])


if __name__ == "__main__":
    main()
