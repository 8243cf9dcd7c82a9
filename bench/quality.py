#!/usr/bin/env python3
"""Measures what calibrated files lose, beside those of llama-quantize, and prints a Markdown table.

Both tools learn from one text, and `packdot eval` scores all files on another.
"""

import argparse
import json
import tempfile
from pathlib import Path

from common import output_of, parse_options, print_headings, print_row, run


def divergence(model: Path, options: argparse.Namespace) -> str:
    """In floats, since the CPU's rounding of activations for packed weights adds a loss."""
    floats = model.with_name("floats.gguf")
    output_of([options.packdot, "quantize", model, floats, "--type", "f16"])
    command = [options.packdot, "eval", floats, "--reference", options.model, "-f", options.text]
    output = output_of([*command, "--chunks", options.chunks, "--device", options.device, "--json"])
    return f"{json.loads(output)['kl_divergence']:.4f}"


def measure(kind: str, file: Path, options: argparse.Namespace) -> list[str]:
    output_of([options.llama_quantize, "--imatrix", options.imatrix, options.model, file, kind])
    size, peer = file.stat().st_size, divergence(file, options)

    def ours(*target: object) -> str:
        command = [options.packdot, "quantize", options.model, file, *target]
        output_of([*command, "--calibrate", options.calibration, "--device", options.device])
        return divergence(file, options)

    return [kind.upper(), f"{size / 1e6:,.0f}", ours("--type", kind), peer, ours("--size", size)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_quantize", help="the path of llama.cpp's llama-quantize")
    add("model", type=Path, help="a GGUF file with float weights")
    add("calibration", type=Path, help="the text to calibrate on")
    add("imatrix", type=Path, help="what llama-imatrix wrote for that text")
    add("text", type=Path, help="the text to score")
    add("--types", nargs="+", default=["q2_k", "q3_k_m", "q4_k_m"])
    add("--chunks", type=int, default=0, help="the most chunks to score (default: all)")
    return parse_options(parser, "cpu")


def report(options: argparse.Namespace) -> None:
    print_headings("KL divergence", "MB", "packdot", "llama.cpp", "packdot with `--size`")
    with tempfile.TemporaryDirectory() as folder:
        for kind in options.types:
            print_row(measure(kind, Path(folder) / "model.gguf", options))


if __name__ == "__main__":
    run(report, parse_arguments())
