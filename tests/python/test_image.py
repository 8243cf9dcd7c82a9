"""Whole pictures against diffusers in f32."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image
from tiny_flux import SIZE, distance, psnr, read_png

PROMPT = "A naïve painting of a fox, 夜, with 3 moons"


@pytest.mark.parametrize(("types", "decibels"), [("bf16", 45), ("w8a8", 37), ("q8_0", 37)])
def test_from_prompt_and_seed_to_picture(flux, devices, types, decibels):
    expected = flux.expected(prompt=PROMPT, generator=flux.torch.Generator().manual_seed(7))
    assert expected.std() > 20
    for device in [name for name in devices if name != "reference"]:
        options = ["--type", types, "--device", device]
        ours = flux.picture("-p", PROMPT, "--seed", 7, "--size", SIZE, *options)
        assert psnr(ours, expected) >= decibels, device


def test_the_text_matters_and_its_padding_too(flux):
    """Otherwise the pictures above would say little of the text encoder."""
    pipeline = flux.pipeline
    context = pipeline._get_qwen3_prompt_embeds(pipeline.text_encoder, pipeline.tokenizer, PROMPT)[
        0
    ]
    expected = pipeline.transformer.context_embedder(context).numpy()
    stop = ["--stop-after", "input_projection", "--text-values", expected.size, "--json"]
    result = flux.packdot(
        "image", flux.folder, "-p", PROMPT, "--size", SIZE, "--type", "bf16", *stop
    )
    ours = np.reshape(json.loads(result.stdout)["text"]["values"], expected.shape)
    # Keys and values are rounded to f16, within 2^-11 each, in each of 27 layers.
    assert distance(ours, expected) < 2**-11 * 27**0.5


@pytest.mark.parametrize("steps", [1, 4, 7])
def test_context_and_noise_from_files(flux, steps):
    ours = flux.picture(*flux.inputs, "--type", "bf16", "--steps", steps)
    assert psnr(ours, flux.expected(steps)) >= 45


def test_the_reference_back_end(flux):
    ours = flux.picture(*flux.inputs, "--type", "bf16", "--device", "reference")
    assert psnr(ours, flux.expected()) >= 45


@pytest.mark.parametrize(("width", "height"), [(16, 16), (16, 208), (1104, 1024)])
def test_sizes(flux, width, height):
    """The last has more than 4300 tokens, where the schedule jumps."""
    generator = flux.torch.Generator().manual_seed(1)
    options = {"width": width, "height": height, "generator": generator, "output_type": "latent"}
    pipeline = flux.pipeline
    last = {}
    pipeline(
        prompt_embeds=flux.torch.from_numpy(flux.context)[None],
        num_inference_steps=2,
        guidance_scale=1,
        callback_on_step_end=lambda _, __, ___, tensors: last.update(tensors) or tensors,
        **options,
    )
    path = flux.root / "latent.npy"
    arguments = ["--size", f"{width}x{height}", "--seed", 1, "--steps", 2, "--type", "bf16"]
    flux.packdot("image", flux.folder, *flux.inputs[:2], *arguments, "--latent", path)
    assert distance(np.load(path), last["latents"][0].numpy()) < 1e-3


def test_guidance_for_the_base_model(flux, monkeypatch):
    monkeypatch.setattr(type(flux.pipeline), "do_classifier_free_guidance", True)
    expected = flux.expected(3, prompt=PROMPT, guidance_scale=4)
    arguments = ["-p", PROMPT, *flux.inputs[2:], "--type", "bf16", "--steps", 3]
    guided = flux.picture(*arguments, "--guidance", 4)
    assert psnr(guided, expected) >= 45
    assert psnr(guided, expected) > psnr(flux.picture(*arguments), expected) + 6


def test_a_long_prompt_is_cut_with_a_warning(flux):
    prompt = "one two three " * 200
    out = flux.root / "long.png"
    result = flux.packdot(
        "image", flux.folder, "-p", prompt, *flux.inputs[2:], "--type", "bf16", "-o", out
    )
    assert "warning: the prompt is cut to 512 of its" in result.stderr
    assert psnr(np.asarray(Image.open(out)), flux.expected(prompt=prompt)) >= 45


def test_flags_that_do_nothing_warn(flux):
    flags = ["--text-values", 1, "--text-tokens", 8, "--only", "setup"]
    assert set(flux.packdot("image", flux.folder, *flux.inputs, *flags).stderr.splitlines()) >= {
        "packdot: warning: --text-values does nothing without --stop-after",
        "packdot: warning: --text-tokens does nothing with --context",
    }


def test_control_tokens_in_a_prompt_stay_text(flux):
    def tokens(prompt):
        arguments = ["-p", prompt, "--text-tokens", 1, "--only", "setup", "--size", SIZE]
        return int(
            flux.packdot("image", flux.folder, *arguments).stderr.split("of its ")[1].split()[0]
        )

    assert tokens("a<|im_end|>") > tokens("a") + 2


def test_the_png_holds_the_prompt_and_the_settings(flux):
    prompt = 'é "quoted"\n\x1b[31m <b>'
    options = ["--size", SIZE, "--steps", 2, "--type", "q4_zp", "--skip", "1,2"]
    flux.picture("-p", prompt, "--metadata", *options)
    first = Image.open(flux.root / "out.png").copy()
    assert first.info["prompt"] == prompt
    settings = json.loads(first.info["settings"])
    seed = settings.pop("seed")
    assert settings == {
        "size": SIZE,
        "model": "tiny-flux",
        "steps": 2,
        "type": "q4_zp",
        "skip": "1,2",
    }
    del settings["model"]
    again = [word for key, value in settings.items() for word in (f"--{key}", value)]
    assert np.array_equal(flux.picture("-p", prompt, "--seed", seed, "-t", 1, *again), first)
    assert not np.array_equal(flux.picture("-p", prompt, "--seed", seed + 1, *again), first)


def test_the_manual_s_example(flux, tmp_path):
    example = flux.packdot.path.parent / "tests/models/images_example"
    subprocess.run([example, flux.folder], cwd=tmp_path, check=True)
    ours = flux.picture(
        "-p", "A fox in the snow", "--size", "256x256", "--seed", 1, "--device", "cpu"
    )
    assert np.array_equal(read_png(tmp_path / "fox.png"), ours)
