"""All that the command offers for pictures, from Python."""

import itertools
import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tiny_flux import COLS, ROWS, TEXT_TOKENS, WIDTH, distance, photograph

import packdot as pd

SIZE = {"width": 16 * COLS, "height": 16 * ROWS}


@pytest.fixture(scope="module")
def pipeline(flux):
    return pd.ImagePipeline(flux.folder, type="bf16", text_tokens=TEXT_TOKENS, device="cpu")


@pytest.fixture
def given(flux):
    return {"context": flux.context, "noise": flux.noise, **SIZE}


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"times": [0.9, 0.5, 0.1]}, "--times 0.9,0.5,0.1"),
        ({"steps": 6, "reuse": 2, "ab2": 0.25}, "--steps 6 --reuse 2 --ab2-beta 0.25"),
        ({"skip": (1, 2), "tail_delta": (3, 1)}, "--skip 1,2 --tail-delta 3,1"),
        ({"double_blocks": 1, "single_blocks": 2}, "--double-blocks 1 --single-blocks 2"),
        ({"guidance": 3, "negative_prompt": "grey"}, "--guidance 3 --negative-prompt grey"),
        ({"profile": "fine"}, "--profile-fine"),
    ],
)
def test_options_are_those_of_the_command(flux, pipeline, given, options, flags):
    expected, report = flux.latent("--type", "bf16", *flags.split())
    ours = pipeline.denoise(**given, **options)
    np.testing.assert_array_equal(ours.latent, expected.reshape(ROWS, COLS, -1))
    assert list(ours.phases) == list(report["phases"])
    for count in ("reused_steps", "skipped_blocks", "replaced_blocks"):
        assert getattr(ours, count) == report[count]
    assert ours.milliseconds["total_steps"] > 0


def test_types_for_groups_and_loras(flux, given, tmp_path):
    lora = tmp_path / "lora.safetensors"
    ones = np.ones((WIDTH, 1), np.float32) / 10
    save_file({"img_in.lora_A.weight": ones.T.copy(), "img_in.lora_B.weight": ones}, lora)
    options = {"linears": {"single_qkv": "w4a8"}, "loras": {lora: 0.5}, "device": "cpu"}
    flags = ["--linears", "single_qkv=w4a8", "--lora", lora, "--lora-scale", 0.5]
    ours = pd.ImagePipeline(flux.folder, text_encoder=False, **options).denoise(**given).latent
    np.testing.assert_array_equal(ours.reshape(ROWS * COLS, -1), flux.latent(*flags)[0])
    with pytest.raises(ValueError, match="not qkv"):
        pd.ImagePipeline(flux.folder, linears={"qkv": "w8a8"})


def test_a_sampler_of_ones_own(flux, pipeline, given):
    references = [pipeline.encode(photograph(32, 16))]
    x = flux.noise.transpose(1, 2, 0)
    for time, after in itertools.pairwise(pd.denoise_schedule(**SIZE, steps=2)):
        v = pipeline.predict(context=flux.context, latent=x, time=time, references=references)
        x = x + np.float32(after - time) * v
    assert distance(x, pipeline.denoise(**given, steps=2, references=references).latent) < 1e-3


def test_the_encoder_against_diffusers(flux, pipeline):
    """It is tall enough that the finest level is downsampled in two bands."""
    picture = photograph(656, 816)
    # With channels last, PyTorch's own norms would be off by 20 times as much.
    pixels = flux.pipeline.image_processor.preprocess(picture).contiguous()
    expected = flux.pipeline._encode_vae_image(pixels, None)[0].numpy().transpose(1, 2, 0)
    assert distance(pipeline.encode(picture), expected) < 2e-4


def test_every_form_of_a_picture_gives_the_same(flux, pipeline, given, tmp_path):
    upright, path, exif = photograph(80, 64), tmp_path / "turned.png", Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(path, exif=exif)
    expected = flux.picture(*flux.inputs, "--type", "bf16", "--image", path)
    opaque = np.asarray(upright.convert("RGBA"))
    with Image.open(path) as opened:
        for images in [path, [str(path)], path.read_bytes(), opened, opaque, opaque[..., :3]]:
            np.testing.assert_array_equal(pipeline.generate(**given, images=images), expected)
    latent = pipeline.encode(upright)
    np.testing.assert_array_equal(pipeline.generate(**given, references=[latent]), expected)

    options = {"prompt": "a", "strength": 0.5, "seed": 1}
    both = pipeline.generate(**options, images=upright, count=2)
    np.testing.assert_array_equal(pipeline.generate(**options, start=latent), both[0])
    second = pipeline.denoise(**options | {"seed": 2}, start=latent)
    np.testing.assert_array_equal(pipeline.decode(second.latent), both[1])


def test_looking_inside(flux, pipeline, given):
    flags = ["--type", "bf16", "--stop-after", "double_block_1", "--json"]
    expected = json.loads(flux.packdot("image", flux.folder, *flux.inputs, *flags).stdout)
    text, image = pipeline.inspect(**given, stop_after="double_block_1")
    assert (text.shape, image.shape) == ((TEXT_TOKENS, WIDTH), (ROWS * COLS, WIDTH))
    np.testing.assert_array_equal(image.ravel(), np.float32(expected["image"]["values"]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step": 1}, TypeError, "'step'"),
        ({"steps": 1, "times": [1, 0]}, ValueError, "either steps or"),
        ({"strength": 0.5}, pd.Error, "needs a picture"),
        ({"start": np.zeros((ROWS, COLS, 128), np.float32)}, ValueError, "needs a strength"),
        ({"images": np.zeros((64, 64, 3))}, TypeError, "uint8"),
        ({"images": np.zeros((3, 64, 64), np.uint8)}, ValueError, "3 or 4 channels"),
        ({"references": [np.full((1, 1, 128), np.nan, np.float32)]}, pd.Error, "not finite"),
        ({"count": 2}, ValueError, "just 1 with noise"),
    ],
)
def test_refusals(pipeline, given, options, error, message):
    with pytest.raises(error, match=message):
        pipeline.generate(**given, **options)


def test_downloads_show_their_progress(hub, capfd, monkeypatch, cache):
    pd.Checkpoint("someone/tiny")
    assert "downloading model.safetensors: 100%" in capfd.readouterr().err
    monkeypatch.setenv("HF_HOME", str(cache / "other"))
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    pd.Checkpoint("someone/tiny")
    assert (len(hub.downloads()), capfd.readouterr().err) == (2, "")
