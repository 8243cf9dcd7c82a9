#!/usr/bin/env python3
"""Times packdot and its peers on the same GGUF files, and prints a Markdown table of medians.

They take turns, so that a change in the machine's load or clock falls on all. Use peers that were
built for this machine (GGML_NATIVE=ON): a generic build can be ten times slower.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

# Tokens per second in each phase, and other figures of one run.
Figures = dict[str, float]


class RunError(Exception):
    pass


def output_of(command: list[object]) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        raise RunError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return result.stdout


def workload(options: argparse.Namespace) -> list[object]:
    """The flags that all programs spell alike."""
    depth = ["-d", options.depth] if options.depth else []
    return ["-p", options.prompt, "-n", options.steps, "-t", options.threads, "-r", 1, *depth]


def phases(options: argparse.Namespace) -> dict[str, int]:
    tokens = {"prefill": options.prompt, "decode": options.steps}
    return {phase: count for phase, count in tokens.items() if count > 0}


def time_packdot(model: Path, options: argparse.Namespace) -> Figures:
    command = [options.packdot, "bench", "model", model, "--json", "--device", options.device]
    result = json.loads(output_of(command + workload(options)))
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

    return {key: pick([run[key] for run in runs]) for key in runs[0]}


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
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("-r", "--rounds", type=int, default=3, help="turns that each program takes")
    add("--best", action="store_true", help="show fastest turns: for a machine that others use too")
    add("--device", default="cpu", help="cpu, cuda, webgpu, or a name from `packdot devices`")
    add("--packdot", default=Path(__file__).resolve().parents[1] / "build/packdot")
    add("--peer-flags", default="", help="more for llama.cpp, as in --peer-flags='-ub 2048'")
    add("--ik", help="ik_llama.cpp's llama-bench; the better of -rtr 0 and 1 is shown")
    add("--bandwidth", action="store_true", help="show decode as a share of the memory's read rate")
    options = parser.parse_args()
    if options.bandwidth and (options.steps == 0 or not options.device.startswith("cpu")):
        parser.error("--bandwidth needs decode on a CPU")
    if options.ik and options.depth:
        parser.error("ik_llama.cpp's llama-bench has no --depth")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def parse_cpu_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that the comparisons with PyTorch share."""
    add = parser.add_argument
    add("-t", "--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("-r", "--rounds", type=int, default=3, help="turns that each program takes")
    add("--device", default="cpu", help="cpu, or one of its targets from `packdot devices`")
    add("--packdot", type=Path, default=Path(__file__).resolve().parents[1] / "build/packdot")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    options = parse_arguments()
    headings = ["Tokens/s"]
    for phase, tokens in phases(options).items():
        headings += [f"{phase.capitalize()} {tokens}: packdot", "llama.cpp", "Ratio"]
        if options.ik:
            headings += ["ik_llama.cpp", "Ratio"]
    if options.bandwidth:
        headings += ["Read, GB/s", "Share"]
    print_row(headings)
    print_row(["---"] + ["---:"] * (len(headings) - 1))
    try:
        for model in options.models:
            print_row(compare(model, options))
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
