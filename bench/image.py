#!/usr/bin/env python3
"""Times a denoising step of FLUX.2 klein 4B and its VAE beside diffusers, as a Markdown table.

Both run on the CPU with random weights, diffusers in f32, for which it needs 17 GB of memory. The
two take turns, and each is given its least time, since other load only ever adds.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable

import klein
import torch
from compare import RunError, output_of, parse_cpu_arguments, print_row


def seconds_of(work: Callable[[], object]) -> float:
    """The lesser of two runs, so that no first use is timed."""

    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(once(), once())


def time_torch_step(side: int) -> float:
    return seconds_of(klein.step_of(klein.transformer(), side))


def time_torch_vae(side: int) -> float:
    return seconds_of(klein.decoding_of(klein.vae(), side))


def time_packdot(options: argparse.Namespace, *arguments: str) -> float:
    command = [options.packdot, "bench", "image", "--size", f"{options.side}x{options.side}"]
    command += ["--device", options.device, "-t", options.threads, "-r", 2, "--json", *arguments]
    return float(json.loads(output_of(command))["microseconds"]) / 1e6


def compare(
    peer: Callable[[int], float], cases: dict[str, list[str]], options: argparse.Namespace
) -> None:
    turns = [
        [peer(options.side), *(time_packdot(options, *arguments) for arguments in cases.values())]
        for _ in range(options.rounds)
    ]
    theirs, *ours = (min(times) for times in zip(*turns, strict=True))
    for name, own in zip(cases, ours, strict=True):
        print_row([name, f"{own:.1f}", f"{theirs:.1f}", f"{theirs / own:.2f}"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--side", type=int, default=256, help="of the picture, a multiple of 16")
    add("--types", default="w8a8", help="for packdot's blocks, separated by commas")
    options = parse_cpu_arguments(parser)
    if options.side < 16 or options.side % 16 != 0:
        parser.error("--side must be a positive multiple of 16")
    return options


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print_row(["Seconds", "packdot", "PyTorch, f32", "Ratio"])
    print_row(["---"] + ["---:"] * 3)
    try:
        steps = {f"step, `{name}`": ["--type", name] for name in options.types.split(",")}
        compare(time_torch_step, steps, options)
        compare(time_torch_vae, {"VAE": ["--vae"]}, options)
    except RunError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
