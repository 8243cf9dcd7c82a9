"""FLUX.2 on the page. Texts are short and pictures small, since the GPU is software."""

import json
import re
import shutil

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tiny_flux import COLS, ROWS, WIDTH, distance, photograph, psnr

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


def test_the_page_edits_pictures(open_page, flux, tmp_path):
    turned, clear, exif = tmp_path / "turned.jpg", tmp_path / "clear.png", Image.Exif()
    exif[0x0112] = 6
    photograph(70, 85).save(turned, exif=exif, subsampling=0)
    picture = photograph(64, 64, seed=1)
    picture.putalpha(picture.getchannel("R"))
    picture.save(clear)
    page = open_page("picture", "reference")
    page.load(pipeline=flux.folder, type="bf16", textTokens=TEXT_TOKENS)
    page.find("summary").click()
    settings = {"strength": 0.5, "steps": 6, "reuse": 2, "seed": 7}
    page.run(prompt=PROMPT, images=f"{turned}\n{clear}", **settings)
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    flags += ["--image", turned, "--image", clear, "--type", "bf16", "--text-tokens", TEXT_TOKENS]
    assert page.picture().shape == (64, 80, 3)
    assert psnr(page.picture(), flux.picture("-p", PROMPT, *flags)) >= 45

    (tmp_path / "text.png").write_text("no picture")
    assert "text.png is no picture" in page.attempt(".run", images=tmp_path / "text.png")


def test_the_module_has_what_the_command_has(open_page, flux, tmp_path):
    lora, ones = tmp_path / "lora.safetensors", np.ones((WIDTH, 1), np.float32) / 10
    save_file({"img_in.lora_A.weight": ones.T.copy(), "img_in.lora_B.weight": ones}, lora)
    page = open_page("picture", "reference")
    page.fill(pipeline=flux.folder, loras=lora)
    result = page.script(
        """const [context, noise] = [...arguments].slice(0, 2).map((a) => Float32Array.from(a));
        const model = await packdot.ImagePipeline.load(
          { pipeline: files.slice(0, -1), loras: [{ file: files.at(-1), scale: 0.5 }] },
          { device: "reference", type: "bf16", linears: { single_qkv: "w4a16" } });
        const given = { context, noise, ...arguments[2] };
        const { latent, ...report } = await model.denoise(null, {
          ...given, times: [1, 0.8, 0.5, 0.2, 0], tailDelta: { step: 2, block: 1 }, profile: "fine",
        });
        const { image } = await model.inspect(null, "single_block_1", { ...given, imageValues: 5 });
        const encoded = await model.encode(await model.decode(latent));
        const step = await model.denoise(null, {
          ...given, times: [0.5, 0], start: encoded, strength: 1,
        });
        const rows = encoded.rows * encoded.cols;
        encoded.values = encoded.values.map((x, i) => (x + noise[(i % 128) * rows + (i >> 7)]) / 2);
        const v = await model.predict(null, encoded, 0.5, { context });
        return {
          latent: [...latent.values], report, preview: [...image.values],
          step: [...step.latent.values],
          own: [...encoded.values.map((x, i) => x - v.values[i] / 2)],
          refused: await model.denoise(null, { ...given, noise: [1] }).catch(String),
        };""",
        flux.context.ravel().tolist(),
        flux.noise.ravel().tolist(),
        {"width": 16 * COLS, "height": 16 * ROWS},
    )
    flags = ["--type", "bf16", "--linears", "single_qkv=w4a16", "--lora", lora, "--lora-scale", 0.5]
    expected, report = flux.latent(
        *flags, "--times", "1,0.8,0.5,0.2,0", "--tail-delta", "2,1", "--profile-fine"
    )
    assert distance(np.array(result["latent"]), expected.ravel()) < 1e-3
    assert result["report"]["replacedBlocks"] == report["replaced_blocks"] == 6
    assert result["report"]["phaseSeconds"].keys() == report["phases"].keys()
    stop = ["--stop-after", "single_block_1", "--image-values", 5, "--json"]
    stopped = json.loads(flux.packdot("image", flux.folder, *flux.inputs, *flags, *stop).stdout)
    assert distance(np.array(result["preview"]), np.array(stopped["image"]["values"])) < 1e-3
    assert distance(np.array(result["own"]), np.array(result["step"])) < 1e-3
    assert "noise must be a Float32Array" in result["refused"]
