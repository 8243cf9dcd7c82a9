"""Pictures as input, against diffusers in f32."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from tiny_flux import COLS, ROWS, arrays_of, bfl_vae, distance, photograph, psnr, read_png

PLAIN = ["--type", "bf16"]


@pytest.fixture
def saved(tmp_path):
    def save(picture, name="in.png"):
        picture.save(tmp_path / name)
        return tmp_path / name

    return save


def test_references_on_every_device(flux, devices, saved):
    pictures = [photograph(100, 70), photograph(67, 81, seed=1)]
    expected = flux.expected(2, image=pictures)
    images = [
        word for i, each in enumerate(pictures) for word in ("--image", saved(each, f"{i}.png"))
    ]
    for device in [name for name in devices if name != "reference"]:
        ours = flux.picture(*flux.inputs, *images, *PLAIN, "--steps", 2, "--device", device)
        assert psnr(ours, expected) >= 55, device

    def latent(pictures):
        last = {}
        flux.expected(2, image=pictures, callback_on_step_end=lambda *at: last.update(at[3]) or {})
        return last["latents"][0].numpy()

    # A picture says little of their order, which the latent shows.
    ours = flux.latent(*images, *PLAIN, "--steps", 2)[0]
    assert distance(ours, latent(pictures)) < 1e-3 < distance(ours, latent(pictures[::-1])) / 5


def test_a_large_reference_is_scaled_down_and_gives_the_size(flux, saved):
    picture = photograph(1531, 811)
    generator = flux.torch.Generator().manual_seed(2)
    options = [*flux.inputs[:2], "--image", saved(picture), *PLAIN, "--steps", 1, "--seed", 2]
    expected = flux.expected(1, image=picture, generator=generator)
    assert psnr(flux.picture(*options, "--size", f"{16 * COLS}x{16 * ROWS}"), expected) >= 55
    options[3] = saved(photograph(100, 70))
    assert flux.picture(*options).shape == (64, 96, 3)


@pytest.mark.parametrize(("steps", "strength", "first"), [(4, 0.5, 2), (4, 0.3, 2), (5, 0.6, 2)])
def test_a_strength_noises_the_picture_and_runs_the_last_steps(
    flux, saved, tmp_path, steps, strength, first
):
    """The picture is twice as wide as the result, so its middle is scaled."""
    picture = photograph(200, 96)
    middle = picture.crop((20, 0, 180, 96)).resize((16 * COLS, 16 * ROWS), Image.LANCZOS)
    pipeline = flux.pipeline
    flux.expected(steps)
    times = pipeline.scheduler.sigmas.numpy()[first:]
    start = pipeline._encode_vae_image(pipeline.image_processor.preprocess(middle), None)
    x = times[0] * flux.start() + (1 - times[0]) * start[0].numpy().reshape(128, -1).T
    for time, after in zip(times, times[1:], strict=False):
        x = x + (after - time) * flux.predict(x, time)
    options = ["--image", saved(picture), "--strength", strength, "--steps", steps]
    np.testing.assert_allclose(flux.latent(*options, *PLAIN)[0], x, atol=2e-3 * x.std())


def test_both_namings_of_the_encoder_and_none(flux, saved, tmp_path):
    options = [*flux.inputs, "--image", saved(photograph(64, 64)), "--steps", 1]
    save_file(bfl_vae(flux.pipeline.vae), tmp_path / "ae.safetensors")
    assert np.array_equal(
        flux.picture(*options, "--vae", tmp_path / "ae.safetensors"), flux.picture(*options)
    )
    decoder = {
        n: a for n, a in arrays_of(flux.pipeline.vae).items() if not n.startswith(("enc", "q"))
    }
    save_file(decoder, tmp_path / "decoder.safetensors")
    vae = ["--vae", tmp_path / "decoder.safetensors"]
    assert np.array_equal(flux.picture(*flux.inputs, *vae), flux.picture(*flux.inputs))
    line = flux.packdot.refusal("image", flux.folder, *options, *vae, "-o", tmp_path / "out.png")
    assert "only the decoder" in line


def test_strips_give_the_whole_picture(flux, saved):
    edit = ["--image", saved(photograph(400, 336)), "--strength", 0.25]
    options = [*flux.inputs[:2], *edit, *PLAIN, "--seed", 3]
    errors = flux.picture(*options, "--vae-tile", 256).astype(int) - flux.picture(*options)
    assert np.abs(errors).max() <= 1
    assert np.mean(errors != 0) < 0.01, "only where the rounding to a byte tips"


def test_several_pictures_take_the_next_seeds(flux, saved, tmp_path):
    options = [*flux.inputs[:2], "--image", saved(photograph(64, 64), "me.png"), "--steps", 1]
    flux.packdot("image", flux.folder, *options, "--seed", 5, "-n", 2, "-o", tmp_path / "a.b.png")
    assert not (tmp_path / "a.b.png").exists()
    for number, seed in [(1, 5), (2, 6)]:
        path = tmp_path / f"a.b-{number}.png"
        assert np.array_equal(read_png(path), flux.picture(*options, "--seed", seed))
        with Image.open(path) as picture:
            assert "me.png" not in str(picture.text)
            assert (
                json.loads(picture.text["settings"]).items() >= {"seed": seed, "images": 1}.items()
            )


def test_a_negative_prompt(flux, monkeypatch):
    monkeypatch.setattr(type(flux.pipeline), "do_classifier_free_guidance", True)
    negative = flux.pipeline.encode_prompt("blurred, grey")[0]
    expected = flux.expected(2, prompt="A fox", guidance_scale=4, negative_prompt_embeds=negative)
    options = ["-p", "A fox", *flux.inputs[2:], *PLAIN, "--steps", 2]
    guided = [*options, "--guidance", 4]
    ours = psnr(flux.picture(*guided, "--negative-prompt", "blurred, grey"), expected)
    assert ours >= 55
    assert ours > psnr(flux.picture(*guided), expected) + 6
    idle = flux.packdot("image", flux.folder, *options, "--negative-prompt=a", "--only", "setup")
    assert "a negative prompt does nothing" in idle.stderr


def test_refusals(flux, saved, tmp_path):
    def refusal(*options, status=1):
        return flux.packdot.refusal("image", flux.folder, *flux.inputs, *options, status=status)

    path, out = saved(photograph(64, 64)), ["-o", tmp_path / "out.png"]
    before = path.read_bytes()
    assert "input" in refusal("--image", path, "-o", path)
    assert path.read_bytes() == before
    assert "small.png: the picture is 63x64" in refusal(
        "--image", saved(photograph(63, 64), "small.png"), *out
    )
    assert "above 0" in refusal("--image", path, "--strength", 1.5, *out)
    assert "--image" in refusal("--strength", 0.5, *out, status=2)
    assert "--noise" in refusal("-n", 2, *out, status=2)
    assert "at most 16" in refusal(*["--image", path] * 17, *out)
