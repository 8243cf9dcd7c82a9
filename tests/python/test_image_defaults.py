"""What `image` takes from a pipeline's files, and what it leaves behind."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from tiny_chat import edit_json
from tiny_flux import SIZE, TEXT_TOKENS, WIDTH

PROMPT = ["-p", "a secret", "--text-tokens", TEXT_TOKENS, "--size", SIZE, "--seed", 1]


@pytest.fixture
def folder(flux, tmp_path):
    return shutil.copytree(flux.folder, tmp_path / "pipeline")


@pytest.fixture
def latent(packdot, flux, tmp_path):
    def run(*options, model=flux.folder):
        packdot("image", model, *PROMPT, "--latent", tmp_path / "latent.npy", *options)
        return np.load(tmp_path / "latent.npy")

    return run


def test_the_base_model_takes_50_steps_and_guidance(folder, latent):
    index = json.loads((folder / "model_index.json").read_text())
    del index["is_distilled"]
    (folder / "model_index.json").write_text(json.dumps(index))
    assert np.array_equal(latent(model=folder), latent("--steps", 50, "--guidance", 4))
    assert np.array_equal(latent("--steps", 4, "--guidance", 1, model=folder), latent())


def test_a_folder_without_an_index(folder, latent):
    (folder / "model_index.json").unlink()
    assert np.array_equal(latent(model=folder), latent())


def test_a_text_encoder_of_its_own_pads_as_the_pipeline_does(folder, latent, tmp_path):
    encoder = shutil.move(folder / "text_encoder", tmp_path / "encoder")
    shutil.copytree(folder / "tokenizer", encoder, dirs_exist_ok=True)
    edit_json(encoder / "tokenizer_config.json", pad_token="<|im_end|>")
    assert np.array_equal(latent("--text-encoder", encoder), latent())


def test_another_schedule_is_refused(packdot, folder):
    edit_json(folder / "scheduler/scheduler_config.json", stochastic_sampling=True)
    assert "stochastic_sampling" in packdot.refusal("image", folder, *PROMPT, "--only", "setup")


def test_a_given_projection_stays_out_of_the_cache(latent, tmp_path):
    np.ones((TEXT_TOKENS, WIDTH), np.float32).tofile(tmp_path / "projection")
    cached = ["--text-cache", tmp_path / "cache"]
    given = latent(*cached, "--text-projection", tmp_path / "projection")
    assert np.array_equal(latent(*cached), latent())
    assert np.array_equal(latent(*cached, "--text-projection", tmp_path / "projection"), given)
    assert not np.array_equal(given, latent())


def test_the_prompt_goes_into_a_picture_only_on_request(packdot, flux, tmp_path):
    path = tmp_path / "a.png"
    packdot("image", flux.folder, *PROMPT, "-o", path)
    with Image.open(path) as picture:
        assert "secret" not in str(picture.text)
    packdot("image", flux.folder, *PROMPT, "-o", path, "--metadata")
    with Image.open(path) as picture:
        assert picture.text["prompt"] == "a secret"


def test_two_outputs_cannot_share_a_name(packdot, flux, tmp_path):
    outputs = ["-o", "a", "--latent", tmp_path / "." / "a"]
    assert "twice" in packdot.refusal("image", flux.folder, *flux.inputs, *outputs, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("option", ["--prompt=a", "--seed=0", "--text-type=q8_0", "--metadata"])
def test_an_option_that_the_inputs_replace_is_warned_of(packdot, flux, option):
    log = packdot("image", flux.folder, *flux.inputs, "--only", "setup", option).stderr
    assert f"warning: {option.split('=')[0]} does nothing" in log
