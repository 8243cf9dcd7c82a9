"""FLUX.2 on the page."""

import re
import shutil

import numpy as np
from tiny_flux import COLS, ROWS, SIZE, psnr

PROMPT = "A naïve painting of a fox, 夜, with 3 moons"


def test_the_picture_of_the_cpu_and_its_prompt_after_a_reload(open_page, flux):
    def generate():
        page = open_page("picture")
        page.load(pipeline=flux.folder, type="bf16")
        page.run(prompt=PROMPT, width=16 * COLS, height=16 * ROWS, steps=2, seed=7)
        return page, "\n".join(page.statuses())

    page, statuses = generate()
    options = ["-p", PROMPT, "--size", SIZE, "--steps", 2, "--seed", 7, "--type", "bf16"]
    expected = flux.picture(*options)
    assert expected.std() > 20
    first = page.picture()
    assert psnr(first, expected) >= 45  # as between the CPU and diffusers
    for stage in ("the VAE", "the transformer", "the text encoder"):
        assert f"Loading {stage}" in statuses
    assert re.search(r"Prompt: encoded.*Steps: [\d.]+ s, [\d.]+ s", page.text(".status"))

    page, statuses = generate()
    assert "Prompt: from the cache" in page.text(".status")
    assert "Loading the text encoder" not in statuses
    assert (page.picture() == first).all()


def test_quantised_parts_where_storage_is_refused(open_page, server, flux, packdot, tmp_path):
    transformer, encoder = tmp_path / "klein.gguf", tmp_path / "qwen.gguf"
    vae = flux.folder / "vae/diffusion_pytorch_model.safetensors"
    whole = shutil.copytree(flux.folder / "text_encoder", tmp_path / "qwen")
    shutil.copytree(flux.folder / "tokenizer", whole, dirs_exist_ok=True)
    packdot("quantize", whole, encoder, "--type", "q8_0")
    packdot("quantize", flux.folder / "transformer", transformer, "--type", "q8_0")

    page = open_page("picture")
    server.mock = "indexedDB.open = () => { throw new Error('denied'); };"
    assert "the VAE is missing" in page.attempt(".load", transformer=transformer)
    assert "IndexedDB failed: denied" in page.attempt(".load", textEncoder=encoder, vae=vae)

    ours, stopped = page.script(
        """const [transformer, textEncoder, vae] = files;
        const pipeline = await packdot.ImagePipeline.load(
          { transformer, textEncoder, vae }, { textTokens: 32 });
        const options = { width: 32, height: 16, seed: 1 };
        const stopper = new AbortController();
        const endless = { steps: 1000, signal: stopper.signal, onStep: () => stopper.abort("no") };
        const stopped = await pipeline.generate("A fox", { ...options, ...endless }).catch(String);
        return [[...(await pipeline.generate("A fox", options)).image.data], stopped];"""
    )
    assert stopped == "no"
    parts = ["--vae", vae, "--text-encoder", encoder, "--text-tokens", 32]
    options = ["-p", "A fox", "--size", "32x16", "--seed", 1]
    expected = flux.picture(*parts, *options, model=transformer)
    assert psnr(np.reshape(ours, (16, 32, 4))[..., :3], expected) >= 37  # as for any 8-bit type
