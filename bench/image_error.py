#!/usr/bin/env python3
"""Prints the error of each type at klein's full width against diffusers in f32, as Markdown tables.

The transformer has one block of each kind, and the error is the RMS error of a prediction, relative
to its RMS. The VAE is whole. Weights are random, and exact in bf16 as the published ones are.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import klein
import numpy as np
import torch
from common import output_of, parse_options, print_row, run, start_table
from PIL import Image

TYPES = ["bf16", "w8a8", "w8a8 --rotate", "w4a16", "w4a8"]


def saved(model: Any, folder: Path) -> Any:
    model.bfloat16().save_pretrained(folder)
    return model.float()


def error_of(ours: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{(ours - expected).norm() / expected.norm():.2g}"


def decoded(vae: Any, latent: torch.Tensor) -> torch.Tensor:
    """The bytes of the picture for a latent of [128, rows, columns]."""
    means, deviations = vae.bn.running_mean, (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    pixels = torch.pixel_shuffle(latent * deviations[:, None, None] + means[:, None, None], 2)
    picture: torch.Tensor = vae.decode(pixels[None].to(vae.dtype)).sample[0].float()
    return (255 * (picture / 2 + 0.5).clamp(0, 1)).round().permute(1, 2, 0)


def decibels(ours: torch.Tensor, expected: torch.Tensor) -> str:
    return f"{10 * torch.log10(255**2 / (ours - expected).square().mean()):.1f}"


def compare(options: argparse.Namespace, folder: Path) -> None:
    model = saved(klein.transformer(1, 1), folder / "transformer")
    vae = saved(klein.vae(), folder / "vae")
    noise = torch.randn(128, options.side // 16, options.side // 16)
    context = torch.randn(klein.TEXT_TOKENS, klein.CONTEXT_WIDTH)
    command = [options.packdot, "image", folder / "transformer", "--vae", folder / "vae"]
    for name, array in {"noise": noise, "context": context}.items():
        np.save(folder / name, array.cpu().numpy())
        command += [f"--{name}", folder / f"{name}.npy"]
    command += ["--steps", 1, "--device", options.device, "--latent", folder / "latent.npy"]
    start = noise.flatten(1).T

    def latent(*flags: object) -> torch.Tensor:
        output_of([*command, *flags])
        return torch.tensor(np.load(folder / "latent.npy"))

    def prediction(dtype: torch.dtype) -> Any:
        inputs = [each.to(dtype) for each in (start[None], context[None], torch.ones(1))]
        return model.type(dtype)(*inputs, **klein.positions(options.side)).sample[0].float()

    expected = prediction(torch.float32)
    start_table(*(f"`{name}`" for name in TYPES), "PyTorch in bf16")
    ours = [start - latent("--type", *name.split()) for name in TYPES]
    print_row([error_of(each, expected) for each in [*ours, prediction(torch.bfloat16)]])

    last = latent("-o", folder / "out.png").T.reshape(noise.shape)
    expected = decoded(vae, last)
    pictures = [
        torch.tensor(np.array(Image.open(folder / "out.png"))),
        decoded(vae.bfloat16(), last),
    ]
    start_table("The VAE, dB", "PyTorch in bf16")
    print_row([decibels(each, expected) for each in pictures])


def report(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda" if options.device.startswith("cuda") else "cpu")
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        compare(options, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1024, help="of the picture, a multiple of 16")
    run(report, parse_options(parser, "cuda"))


if __name__ == "__main__":
    main()
