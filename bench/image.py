#!/usr/bin/env python3
"""Times a denoising step of FLUX.2 klein 4B and its VAE beside diffusers, as a Markdown table.

Both run on the CPU with random weights, diffusers in f32, for which it needs 17 GB of memory. The
two take turns, and each is given its least time, since other load only ever adds.
"""

import argparse
import time
from collections.abc import Callable

import klein
import torch
from common import bench, parse_turn_options, print_headings, print_row, run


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
    size = f"{options.side}x{options.side}"
    (result,) = bench(options, "image", "--size", size, "-t", options.threads, "-r", 2, *arguments)
    return float(result["microseconds"]) / 1e6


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
    options = parse_turn_options(parser)
    if options.side < 16 or options.side % 16 != 0:
        parser.error("--side must be a positive multiple of 16")
    return options


def report(options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    print_headings("Seconds", "packdot", "PyTorch, f32", "Ratio")
    steps = {f"step, `{name}`": ["--type", name] for name in options.types.split(",")}
    compare(time_torch_step, steps, options)
    compare(time_torch_vae, {"VAE": ["--vae"]}, options)


if __name__ == "__main__":
    run(report, parse_arguments())
