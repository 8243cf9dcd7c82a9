#!/usr/bin/env python3
"""Times FLUX.2 klein 4B on a GPU beside diffusers in bf16 and cuDNN, and prints Markdown tables.

Weights are random. To find the memory that the whole pipeline takes, it writes 14 GB of them to the
temporary folder; nothing else may use the GPU meanwhile.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import klein
import torch
from common import bench, output_of, parse_options, print_row, run, start_table
from gpu import time_in_torch
from gpu_kv import time_cudnn
from torch.nn.attention import SDPBackend, sdpa_kernel

SIDES = [512, 1024]
RUNS = 20


def time_torch(work: Callable[[], object]) -> float:
    """In a graph, since Python would otherwise be the limit at the smaller size."""
    return time_in_torch(lambda _: work(), [None] * 4) / 1e3


def time_packdot(options: argparse.Namespace, flags: list[str], side: int) -> float:
    (result,) = bench(options, "image", "--size", f"{side}x{side}", "-r", RUNS, *flags)
    return float(result["microseconds"]) / 1e3


def report_times(options: argparse.Namespace) -> None:
    def row(name: str, milliseconds: Callable[[int], float]) -> None:
        print_row([name, *(f"{milliseconds(side):.1f}" for side in SIDES)])

    start_table("Milliseconds", *(f"{side}×{side}" for side in SIDES))
    for name in options.types:
        row(f"a step, `{name}`", partial(time_packdot, options, ["--type", name]))
    row("with a reference, `w8a8`", partial(time_packdot, options, ["--references", "1"]))
    model = klein.transformer()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        row("a step, PyTorch", lambda side: time_torch(klein.step_of(model, side)))
        model.compile_repeated_blocks(dynamic=False)
        row("a step, PyTorch compiled", lambda side: time_torch(klein.step_of(model, side)))
        row(
            "with a reference, PyTorch compiled",
            lambda side: time_torch(klein.step_of(model, side, 1)),
        )
    vae = klein.vae()
    row("the VAE's decoder", partial(time_packdot, options, ["--vae"]))
    row("the VAE's decoder, PyTorch", lambda side: time_torch(klein.decoding_of(vae, side)))
    row("its encoder", partial(time_packdot, options, ["--vae-encoder"]))
    row("its encoder, PyTorch", lambda side: time_torch(klein.encoding_of(vae, side)))


def report_attention(options: argparse.Namespace) -> None:
    start_table("Tokens", "Attention, TFLOPS", "cuDNN")
    heads = klein.HEADS
    for tokens in (klein.TEXT_TOKENS + (side // 16) ** 2 for side in SIDES):
        shape = ["--heads", heads, "--kv-heads", heads, "--length", tokens, "--queries", tokens]
        (ours,) = bench(options, "attention", *shape, "--no-mask")
        theirs = time_cudnn(1, tokens, heads, heads, prefill=True, mask=False)
        rate = 4e-6 * tokens**2 * klein.WIDTH / theirs
        print_row([f"{tokens:,}", f"{ours['tflops']:.0f}", f"{rate:.0f}"])


def peak_gigabytes(command: list[object]) -> float:
    torch.cuda.empty_cache()
    before = least = torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(output_of, command)
        while not running.done():
            least = min(least, torch.cuda.mem_get_info()[0])
            time.sleep(0.001)
        running.result()
    return float(before - least) / 1e9


def report_memory(options: argparse.Namespace) -> None:
    start_table("Type", "Prompt to PNG at 1024×1024, GB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        klein.transformer().save_pretrained(folder / "transformer")
        klein.vae().save_pretrained(folder / "vae")
        klein.save_text_encoder(folder / "text")
        command = [options.packdot, "image", folder / "transformer", "--vae", folder / "vae"]
        command += ["--text-encoder", folder / "text", "--device", options.device]
        command += ["-p", "A fox in the snow", "-o", folder / "fox.png"]
        for each in options.types:
            print_row([f"`{each}`", f"{peak_gigabytes([*command, '--type', each]):.2f}"])


def report(options: argparse.Namespace) -> None:
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    torch.set_grad_enabled(False)
    report_times(options)
    report_attention(options)
    report_memory(options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=["w8a8", "q4_zp"], help="of packdot's blocks")
    run(report, parse_options(parser, "cuda"))


if __name__ == "__main__":
    main()
