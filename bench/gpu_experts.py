#!/usr/bin/env python3
"""Times a mixture of experts with random weights, and prints a Markdown table."""

import argparse
import tempfile
from pathlib import Path

from common import bench, output_of, parse_options, print_headings, print_row, run

# name: the phase, and the flags of `packdot bench model`
CASES = {
    "Decode, 1 sequence": ("decode", ["-p", 0, "-d", 128]),
    **{f"Decode, {n} sequences": ("decode", ["-p", 0, "-d", 128, "-b", n]) for n in (16, 64, 256)},
    "Prefill of 4,096": ("prefill", ["-p", 4096, "-n", 0]),
}


def report(options: argparse.Namespace) -> None:
    bench(options, "linear", "--type", "f16", "-r", 1)  # refuses a missing GPU at once
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or Path(folder) / "model.gguf"
        if not options.model:
            output_of([options.packdot, "synthesize", "qwen3-30b-a3b", model, "--type", "q4_k_m"])
        print_headings("Case", "Tokens/s", "Experts chosen in a layer")
        for name, (phase, flags) in CASES.items():
            (result,) = bench(options, "model", model, *flags)
            rate, experts = result[f"{phase}_tokens_per_second"], result[f"{phase}_experts"]
            print_row([name, f"{rate:,.0f}", f"{experts:.0f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a file (default: 18.6 GB that it synthesizes)")
    run(report, parse_options(parser, "cuda"))
