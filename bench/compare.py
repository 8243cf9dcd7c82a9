#!/usr/bin/env python3
"""Times packdot and llama.cpp on the same GGUF files, and prints a Markdown table of medians.

The two take turns, so that a change in the machine's load or clock falls on both. Use a
llama-bench that was built for this machine (GGML_NATIVE=ON): a generic one can be ten times slower.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# Tokens per second in each phase.
Rates = dict[str, float]


def json_lines(command: list[object]) -> list[dict[str, float]]:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def workload(options: argparse.Namespace) -> list[object]:
    """The flags that both programs spell alike."""
    depth = ["-d", options.depth] if options.depth else []
    return ["-p", options.prompt, "-n", options.steps, "-t", options.threads, "-r", 1, *depth]


def time_packdot(model: Path, options: argparse.Namespace) -> Rates:
    command = [options.packdot, "bench", "model", model, "--json", "--device", options.device]
    (result,) = json_lines(command + workload(options))
    suffix = "_tokens_per_second"
    return {key.removesuffix(suffix): rate for key, rate in result.items() if key.endswith(suffix)}


def time_peer(model: Path, options: argparse.Namespace) -> Rates:
    device = ["-ngl", 999, "-fa", 1] if options.device.startswith("cuda") else ["-ngl", 0]
    command = [options.llama_bench, "-m", model, "-o", "jsonl", *device]
    results = json_lines(command + workload(options) + [*shlex.split(options.peer_flags)])
    return {"prefill" if result["n_prompt"] else "decode": result["avg_ts"] for result in results}


def compare(model: Path, options: argparse.Namespace) -> list[str]:
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.rounds):
        for samples, measure in ((ours, time_packdot), (theirs, time_peer)):
            for phase, rate in measure(model, options).items():
                samples[phase].append(rate)
    cells = [model.stem]
    for phase in ours:
        packdot, peer = statistics.median(ours[phase]), statistics.median(theirs[phase])
        cells += [f"{packdot:,.1f}", f"{peer:,.1f}", f"{packdot / peer:.2f}"]
    return cells


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_bench", type=Path, help="the path of llama-bench")
    add("models", type=Path, nargs="+", help="GGUF files, such as `packdot synthesize` writes")
    add("-p", "--prompt", type=int, default=512, help="tokens to prefill; 0 skips that")
    add("-n", "--steps", type=int, default=128, help="tokens to decode; 0 skips that")
    add("-d", "--depth", type=int, default=0, help="tokens in the cache beforehand")
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("-r", "--rounds", type=int, default=3, help="turns that each program takes")
    add("--device", default="cpu", help="cpu, cuda, or a name from `packdot devices`")
    add("--packdot", type=Path, default=Path(__file__).resolve().parents[1] / "build/packdot")
    add("--peer-flags", default="", help="more for llama-bench, as in --peer-flags='-ub 2048'")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    options = parse_arguments()
    headings = ["Tokens/s"]
    for phase, tokens in (("Prefill", options.prompt), ("Decode", options.steps)):
        if tokens > 0:
            headings += [f"{phase} {tokens}: packdot", "llama.cpp", "Ratio"]
    print_row(headings)
    print_row(["---"] + ["---:"] * (len(headings) - 1))
    for model in options.models:
        print_row(compare(model, options))


if __name__ == "__main__":
    main()
