#!/usr/bin/env python3
"""Times packdot and its peers on the same GGUF files, and prints a Markdown table of medians.

They take turns, so that a change in the machine's load or clock falls on all. Use peers that were
built for this machine (GGML_NATIVE=ON): a generic build can be ten times slower.
"""

import argparse
import json
import shlex
import statistics
import sys
from pathlib import Path

from common import RunError, bench, output_of, parse_turn_options, print_headings, print_row, run

# Tokens per second in each phase, and other figures of one run.
Figures = dict[str, float]


def workload(options: argparse.Namespace) -> list[object]:
    """The flags that all programs spell alike."""
    depth = ["-d", options.depth] if options.depth else []
    return ["-p", options.prompt, "-n", options.steps, "-t", options.threads, "-r", 1, *depth]


def phases(options: argparse.Namespace) -> dict[str, int]:
    tokens = {"prefill": options.prompt, "decode": options.steps}
    return {phase: count for phase, count in tokens.items() if count > 0}


def time_packdot(model: Path, options: argparse.Namespace) -> Figures:
    (result,) = bench(options, "model", model, *workload(options))
    figures = {phase: result[f"{phase}_tokens_per_second"] for phase in phases(options)}
    if options.bandwidth:
        memory = output_of([options.packdot, "bench", "memory", "-t", options.threads, "--json"])
        figures["bandwidth"] = json.loads(memory)["gigabytes_per_second"]
        figures["streamed"] = figures["decode"] * result["weight_gigabytes"]
    return figures


def time_peer(program: str, flags: list[str], model: Path, options: argparse.Namespace) -> Figures:
    on_gpu = options.device.startswith(("cuda", "webgpu"))
    device = ["-ngl", 999, "-fa", 1] if on_gpu else ["-ngl", 0]
    output = output_of([program, "-m", model, "-o", "json", *device, *workload(options), *flags])
    results = json.loads(output)
    return {"prefill" if result["n_prompt"] else "decode": result["avg_ts"] for result in results}


def summary(runs: list[Figures], options: argparse.Namespace) -> Figures:
    def pick(values: list[float]) -> float:
        return max(values) if options.best else statistics.median(values)

    return {key: pick([figures[key] for figures in runs]) for key in runs[0]}


def compare(model: Path, options: argparse.Namespace) -> list[str]:
    flags = shlex.split(options.peer_flags)
    our_runs: list[Figures] = []
    llama_runs: list[Figures] = []
    # Repacking at load helps some of ik_llama.cpp's cases and hurts others, so it runs both ways.
    ik_runs: dict[str, list[Figures]] = {"0": [], "1": []} if options.ik else {}
    for _ in range(options.rounds):
        our_runs.append(time_packdot(model, options))
        llama_runs.append(time_peer(options.llama_bench, flags, model, options))
        for repack in list(ik_runs):
            try:
                ik_runs[repack].append(time_peer(options.ik, ["-rtr", repack], model, options))
            except RunError as error:  # it lacks some formats
                print(error, file=sys.stderr)
                del ik_runs[repack]

    ours = summary(our_runs, options)
    peers = [[llama_runs], list(ik_runs.values())] if options.ik else [[llama_runs]]
    cells = [model.stem]
    for phase in phases(options):
        cells.append(f"{ours[phase]:,.1f}")
        for ways in peers:
            best = max((summary(runs, options)[phase] for runs in ways), default=None)
            cells += [f"{best:,.1f}", f"{ours[phase] / best:.2f}"] if best else ["fails", ""]
    if options.bandwidth:
        cells += [f"{ours['bandwidth']:.1f}", f"{ours['streamed'] / ours['bandwidth']:.0%}"]
    return cells


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_bench", help="the path of llama.cpp's llama-bench")
    add("models", type=Path, nargs="+", help="GGUF files, such as `packdot synthesize` writes")
    add("-p", "--prompt", type=int, default=512, help="tokens to prefill; 0 skips that")
    add("-n", "--steps", type=int, default=128, help="tokens to decode; 0 skips that")
    add("-d", "--depth", type=int, default=0, help="tokens in the cache beforehand")
    add("--best", action="store_true", help="show fastest turns: for a machine that others use too")
    add("--peer-flags", default="", help="more for llama.cpp, as in --peer-flags='-ub 2048'")
    add("--ik", help="ik_llama.cpp's llama-bench; the better of -rtr 0 and 1 is shown")
    add("--bandwidth", action="store_true", help="show decode as a share of the memory's read rate")
    options = parse_turn_options(parser)
    if options.bandwidth and (options.steps == 0 or not options.device.startswith("cpu")):
        parser.error("--bandwidth needs decode on a CPU")
    if options.ik and options.depth:
        parser.error("ik_llama.cpp's llama-bench has no --depth")
    return options


def report(options: argparse.Namespace) -> None:
    headings = ["Tokens/s"]
    for phase, tokens in phases(options).items():
        headings += [f"{phase.capitalize()} {tokens}: packdot", "llama.cpp", "Ratio"]
        if options.ik:
            headings += ["ik_llama.cpp", "Ratio"]
    if options.bandwidth:
        headings += ["Read, GB/s", "Share"]
    print_headings(*headings)
    for model in options.models:
        print_row(compare(model, options))


if __name__ == "__main__":
    run(report, parse_arguments())
