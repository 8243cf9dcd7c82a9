#!/usr/bin/env python3
"""Times tokenising, loading and generating at one size and at ten times that size."""

import argparse
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import output_of, parse_options, print_headings, print_row, run

MEGABYTE = 1_000_000


def cost_of(command: list[object]) -> tuple[float, float]:
    """The least seconds of three runs, and the peak of memory in megabytes."""
    words = [str(word) for word in command]
    costs = []
    for _ in range(3):
        start = time.perf_counter()
        child = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            output_of(command)  # fails again, and gives the reason
        costs.append((time.perf_counter() - start, usage.ru_maxrss * 1024 / MEGABYTE))
    return min(costs)


def report(options: argparse.Namespace) -> None:
    packdot, model, device = options.packdot, options.model, ["--device", options.device]
    scratch = tempfile.TemporaryDirectory()
    file = Path(scratch.name, "input")

    def tokenize(alphabet: bytes) -> Callable[[int], list[object]]:
        def command(scale: int) -> list[object]:
            spelling = bytes(alphabet[i % len(alphabet)] for i in range(256))
            file.write_bytes(random.Random(1).randbytes(scale * MEGABYTE).translate(spelling))
            return [packdot, "tokenize", model, "-f", file]

        return command

    def load(scale: int) -> list[object]:
        layers = ["--type", "q4_k_m", "--layers", 2 * scale]
        output_of([packdot, "synthesize", "qwen3-1.7b", file, *layers])
        return [packdot, "logits", file, "--tokens", 1, "-o", file.with_suffix(".npy"), *device]

    def generate(scale: int) -> list[object]:
        steps = ["-p", 0, "-n", 200 * scale, "-r", 1]
        return [packdot, "bench", "model", model, *steps, *device]

    letters = b"abcdefghijklmnopqrstuvwxyz"
    jobs = {
        "tokenising 1 MB of words": tokenize(letters + b"     \n"),
        "tokenising one word of 1 MB": tokenize(letters),
        "tokenising 1 MB of spaces": tokenize(b" "),
        "loading 2 layers": load,
        "generating 200 tokens": generate,
    }
    print_headings("Job", "Seconds", "Ten times the job", "Peak MB", "Ten times the job")
    for name, command in jobs.items():
        (seconds, peak), (more_seconds, more_peak) = (cost_of(command(n)) for n in (1, 10))
        cells = [f"{seconds:.2f}", f"{more_seconds:.2f}", f"{peak:.0f}", f"{more_peak:.0f}"]
        print_row([name, *cells])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a small model with a tokenizer")
    run(report, parse_options(parser, "cpu"))


if __name__ == "__main__":
    main()
