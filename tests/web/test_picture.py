"""FLUX.2 on the page. Texts are short and pictures small, since the GPU is software."""

import re
import shutil

from tiny_flux import psnr

PROMPT = "A naïve fox, 夜"
TEXT_TOKENS = 40
FIELDS = {"prompt": PROMPT, "width": 48, "height": 32, "steps": 2, "seed": 7}
OPTIONS = ["-p", PROMPT, "--size", "48x32", "--steps", 2, "--seed", 7, "--text-tokens", TEXT_TOKENS]


def test_a_pipeline_gives_the_picture_of_the_cpu(open_page, flux):
    page = open_page("picture")
    page.load(pipeline=flux.folder, type="bf16", textTokens=TEXT_TOKENS)
    page.run(**FIELDS)
    expected = flux.picture(*OPTIONS, "--type", "bf16")
    assert expected.std() > 20
    assert psnr(page.picture(), expected) >= 45  # as between the CPU and diffusers
    for stage in ("the VAE", "the transformer", "the text encoder"):
        assert f"Loading {stage}" in "".join(page.statuses())
    assert re.search(r"Steps: [\d.]+ s, [\d.]+ s", page.text(".status"))

    page.start(".run", steps=1000)
    page.wait(lambda: "of 1000" in page.text(".status"))
    page.find(".stop").click()
    assert page.finish() == ""
    assert page.text(".status") == "Stopped"


def test_a_prompt_is_kept_through_a_reload(open_page, flux):
    def generate():
        page = open_page("picture", "reference")
        page.load(pipeline=flux.folder, textTokens=TEXT_TOKENS)
        page.run(**FIELDS)
        loaded = "Loading the text encoder" in "".join(page.statuses())
        return page.text(".status").split(",")[0], loaded, page.picture()

    first, second = generate(), generate()
    assert first[:2] == ("Prompt: encoded", True)
    assert second[:2] == ("Prompt: from the cache", False)
    assert (first[2] == second[2]).all()


def test_quantised_parts_where_storage_is_refused(open_page, server, flux, packdot, tmp_path):
    transformer, encoder = tmp_path / "klein.gguf", tmp_path / "qwen.gguf"
    vae = flux.folder / "vae/diffusion_pytorch_model.safetensors"
    whole = shutil.copytree(flux.folder / "text_encoder", tmp_path / "qwen")
    shutil.copytree(flux.folder / "tokenizer", whole, dirs_exist_ok=True)
    packdot("quantize", whole, encoder, "--type", "q8_0")
    packdot("quantize", flux.folder / "transformer", transformer, "--type", "q8_0")

    page = open_page("picture", "reference")
    server.mock = "indexedDB.open = () => { throw new Error('denied'); };"
    assert "the VAE is missing" in page.attempt(".load", transformer=transformer)
    warning = page.attempt(".load", textEncoder=encoder, vae=vae, textTokens=TEXT_TOKENS)
    assert warning == "prompts are not kept: IndexedDB failed: denied\n"
    page.run(**FIELDS)
    parts = ["--vae", vae, "--text-encoder", encoder, "--device", "reference"]
    assert psnr(page.picture(), flux.picture(*OPTIONS, *parts, model=transformer)) >= 45
