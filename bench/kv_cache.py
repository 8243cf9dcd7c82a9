#!/usr/bin/env python3
"""Measures the size, loss and speed of each KV cache preset, and prints a Markdown table.

Give it a model with float weights: quantised ones round the activations too, which adds a loss of
its own to every row.
"""

import argparse
import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import svg
from common import RunError, bench, output_of, parse_options, print_headings, print_row, run

PRESETS = ["affine8", "compact", "affine4", "lut4", "affine3", "turbo3", "affine2"]
PEER = "llama.cpp q4_0"
PEER_SIZE = 4.5 / 16


@dataclass
class Result:
    name: str
    size: float  # as a share of f16
    perplexity: float  # as a multiple of f16's
    divergence: float
    time: float | None = None  # of a decode step's attention, as a multiple of f16's


def scoring(options: argparse.Namespace) -> list[object]:
    return ["-f", options.text, "-c", options.context, "--chunks", options.chunks]


def attention_time(preset: str, options: argparse.Namespace) -> float:
    """The least of several turns, each beside f16, since other load only ever adds time."""
    turns = [
        [bench(options, "attention", "--kv", each)[0]["microseconds"] for each in (preset, "f16")]
        for _ in range(options.rounds)
    ]
    return float(min(own for own, _ in turns) / min(f16 for _, f16 in turns))


def measure(preset: str, options: argparse.Namespace) -> Result:
    command = [options.packdot, "eval", options.model, "--reference", options.model, "--kv", preset]
    result = json.loads(
        output_of([*command, *scoring(options), "--device", options.device, "--json"])
    )
    return Result(
        preset,
        result["kv_bytes_per_token"] / result["reference_kv_bytes_per_token"],
        result["perplexity"] / result["reference_perplexity"],
        result["kl_divergence"],
        attention_time(preset, options) if options.rounds else None,
    )


def measure_peer(options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        command = [options.llama_perplexity, "-m", options.model, *scoring(options), "-fa", "on"]
        command += ["--kl-divergence-base", Path(folder) / "logits"]
        output_of(command)
        log = output_of([*command, "--kl-divergence", "-ctk", "q4_0", "-ctv", "q4_0"])

    def figure(label: str) -> float:
        found = re.search(rf"Mean +{re.escape(label)} *: *([\d.]+)", log)
        if found is None:
            raise RunError(f"llama-perplexity printed no mean {label}")
        return float(found[1])

    return Result(PEER, PEER_SIZE, figure("PPL(Q)/PPL(base)"), figure("KLD"))


def plot(results: list[Result]) -> list[str]:
    """The divergence, on a logarithmic scale, against the size."""
    shown = [result for result in results if result.divergence > 0]
    low = math.floor(math.log10(min(result.divergence for result in shown)))
    high = math.floor(math.log10(max(result.divergence for result in shown))) + 1
    widest = math.ceil(10 * max(result.size for result in shown))

    def x_of(size: float) -> int:
        return round(70 + 4200 * size / widest)

    def y_of(power: float) -> int:
        return round(320 - 290 * (power - low) / (high - low))

    parts = []
    for power in range(low, high + 1):
        parts.append(f'<path d="M70 {y_of(power)}H490" stroke="#ddd"/>')
        parts.append(svg.text(62, y_of(power) + 4, "end", f"{10.0**power:g}"))
    for tenth in range(widest + 1):
        parts.append(svg.text(x_of(tenth / 10), 338, "middle", f"{tenth / 10:g}"))
    parts.append(
        svg.text(280, 360, "middle", "bytes as a share of f16 (in brackets: attention time)")
    )
    parts.append(svg.text(10, 16, "start", "KL divergence from the f16 cache"))
    line = 0
    for result in sorted(shown, key=lambda result: -result.divergence):
        x, y = x_of(result.size), y_of(math.log10(result.divergence))
        line = max(y, line + 16)  # the labels stand in a column, clear of each other
        colour = "#c0392b" if result.name == PEER else "#1f5fa8"
        label = result.name + (f" ({result.time:.2f})" if result.time else "")
        parts.append(f'<path d="M{x} {y}L500 {line}" stroke="{colour}" stroke-width="0.5"/>')
        parts.append(f'<circle cx="{x}" cy="{y}" r="4" fill="{colour}"/>')
        parts.append(svg.text(506, line + 4, "start", label))
    return parts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a GGUF file; without a peer, anything that packdot opens")
    add("text", type=Path, help="the text to score")
    add("-c", "--context", type=int, default=4096)
    add("--chunks", type=int, default=1)
    add("--presets", nargs="+", default=PRESETS)
    add("-r", "--rounds", type=int, default=3, help="turns of `bench attention`; 0 skips it")
    add("--llama-perplexity", help="llama.cpp's program, to measure its q4_0 cache")
    add("--plot", type=Path, help="an SVG file to write")
    return parse_options(parser, "cpu")


def report(options: argparse.Namespace) -> None:
    print_headings(
        "Cache", "Bytes, of f16", "Perplexity", "KL divergence", "Attention time, of f16"
    )
    results = []
    for name in options.presets + ([PEER] if options.llama_perplexity else []):
        result = measure_peer(options) if name == PEER else measure(name, options)
        results.append(result)
        loss = [f"{result.perplexity - 1:+.1%}", f"{result.divergence:.5f}"]
        time = f"{result.time:.2f}" if result.time else ""
        print_row([name, f"{result.size:.3f}", *loss, time])
    if options.plot:
        svg.write(options.plot, plot(results))


if __name__ == "__main__":
    run(report, parse_arguments())
