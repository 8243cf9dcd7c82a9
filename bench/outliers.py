#!/usr/bin/env python3
"""Measures what a rotation and smoothing do for W8A8 on synthetic outliers, as a Markdown table.

Each figure is the signal-to-noise ratio in dB of one product [512, 3072] x [3072, 3072] of normal
values, in which eight channels of the activations are made larger. Smoothing moves half of each
channel's size into the weights, as measured on other tokens drawn in the same way.
"""

import numpy as np
from common import print_headings, print_row
from numpy.typing import NDArray

Array = NDArray[np.float64]

TOKENS = 512
WIDTH = 3072
OUTLIERS = 8
ROTATION = 256
FIXED, WEAK, MOVING = (
    "fixed channels",
    "fixed, with weights as much smaller",
    "other channels in each token",
)


def to_int8(rows: Array) -> Array:
    steps: Array = np.abs(rows).max(1, keepdims=True) / 127
    return np.round(rows / steps) * steps


def rotate(rows: Array) -> Array:
    index = np.arange(ROTATION)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(ROTATION)
    rotated: Array = rows.reshape(-1, ROTATION) @ hadamard
    return rotated.reshape(rows.shape)


def activations(random: np.random.Generator, kind: str, size: int) -> Array:
    x = random.standard_normal((TOKENS, WIDTH))
    channels = np.random.default_rng(0).choice(WIDTH, OUTLIERS, replace=False)
    for row in x:
        row[random.choice(WIDTH, OUTLIERS, replace=False) if kind == MOVING else channels] *= size
    return x


def decibels(kind: str, size: int) -> list[float]:
    random = np.random.default_rng(1)
    x, calibration = activations(random, kind, size), activations(random, kind, size)
    w = random.standard_normal((WIDTH, WIDTH))
    if kind == WEAK:
        w[:, calibration.std(0) > size / 2] /= size
    moved = np.sqrt(np.abs(calibration).max(0) / np.abs(w).max(0))
    exact = x @ w.T
    pairs = [(x, w), (rotate(x), rotate(w)), (x / moved, w * moved)]
    errors = [to_int8(a) @ to_int8(b).T - exact for a, b in pairs]
    return [float(10 * np.log10(exact.var() / error.var())) for error in errors]


def main() -> None:
    print_headings("Outliers", "Size", "Plain", "Rotated", "Smoothed")
    cases = [(FIXED, 1), *((kind, size) for kind in (FIXED, WEAK, MOVING) for size in (10, 100))]
    for kind, size in cases:
        figures = [f"{value:.1f}" for value in decibels(kind, size)]
        print_row([kind if size > 1 else "none", f"{size}×", *figures])


if __name__ == "__main__":
    main()
