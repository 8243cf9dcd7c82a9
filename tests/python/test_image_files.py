"""Every layout of the weights, each type of linear, the text cache, and bad input."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_flux import (
    SIZE,
    TEXT_TOKENS,
    WIDTH,
    arrays_of,
    bfl_transformer,
    bfl_vae,
    distance,
    int8_rows,
    round_away,
    write_bundle,
)

# Keys and values are rounded to f16.
CLOSE = 1e-3


@pytest.fixture
def arrays(flux):
    return bfl_transformer(flux.pipeline.transformer)


@pytest.fixture
def saved(tmp_path):
    def save(arrays, name="model.safetensors"):
        save_file(arrays, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def refusal(flux, tmp_path):
    def run(model, *arguments, status=1):
        out = tmp_path / "refused.png"
        line = flux.packdot.refusal(
            "image", model, "--vae", flux.folder, "-o", out, *arguments, status=status
        )
        assert not out.exists()
        return line

    return run


def write_gguf(path, arrays, types=lambda name, array: None):
    writer = gguf.GGUFWriter(path, "flux")
    for name, array in arrays.items():
        kind = types(name, array)
        writer.add_tensor(name, gguf.quantize(array, kind) if kind else array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}


def test_every_layout_gives_the_same_picture(flux, arrays, saved, tmp_path):
    expected = flux.picture(*flux.inputs)
    prefixed = {"model.diffusion_model." + name: array for name, array in arrays.items()}
    flux.pipeline.transformer.save_pretrained(tmp_path / "sharded", max_shard_size="2MB")
    transformers = [
        flux.folder / "transformer",
        flux.folder / "transformer/diffusion_pytorch_model.safetensors",
        tmp_path / "sharded",
        saved(arrays),
        saved({name.replace(".scale", ".weight"): a for name, a in arrays.items()}, "no ending"),
        saved({**prefixed, "vae.other": np.zeros(1, np.float32)}, "all.safetensors"),
        write_gguf(tmp_path / "a.gguf", arrays),
        write_gguf(tmp_path / "b.gguf", prefixed),
    ]
    vaes = [
        flux.folder,
        flux.folder / "vae",
        saved(arrays_of(flux.pipeline.vae), "vae.safetensors"),
        saved(bfl_vae(flux.pipeline.vae), "ae.safetensors"),
    ]
    for i, model in enumerate(transformers):
        picture = flux.picture(*flux.inputs, "--vae", vaes[i % len(vaes)], model=model)
        assert np.array_equal(picture, expected), model


def test_the_text_encoder_apart(flux, tmp_path):
    prompt = ["-p", "a red fox", "--seed", 1, "--size", SIZE]
    expected = flux.picture(*prompt)
    whole = shutil.copytree(flux.folder / "text_encoder", tmp_path / "qwen")
    shutil.copytree(flux.folder / "tokenizer", whole, dirs_exist_ok=True)
    flux.packdot("quantize", whole, tmp_path / "qwen.gguf", "--type", "q8_0")
    for encoder in (flux.folder / "text_encoder", whole, tmp_path / "qwen.gguf"):
        parts = ["--vae", flux.folder, "--text-encoder", encoder]
        assert np.array_equal(
            flux.picture(*prompt, *parts, model=flux.folder / "transformer"), expected
        )


def test_quantize_writes_what_gguf_py_and_diffusers_read(flux, arrays, tmp_path):
    out = tmp_path / "q.gguf"
    assert "warning" not in flux.packdot("quantize", flux.folder, out, "--type", "q4_0").stderr
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(out).tensors}
    assert types == {
        name: "Q4_0" if "_blocks." in name and a.ndim == 2 else "F32" for name, a in arrays.items()
    }
    ours, _ = flux.latent("--steps", 1, "--type", "f32", model=out)
    assert distance(ours, flux.one_step(flux.with_weights(read_gguf(out)))) < CLOSE
    assert np.array_equal(flux.latent(model=out)[0], flux.latent("--type", "q4_0")[0])
    assert json.loads(flux.packdot("inspect", flux.folder, "--json").stdout)["parameters"] == sum(
        a.size for a in arrays.values()
    )


def test_a_gguf_of_mixed_types(flux, arrays, tmp_path):
    kinds = gguf.GGMLQuantizationType
    cycle = [kinds.Q8_0, kinds.Q5_1, kinds.BF16, kinds.Q4_1, kinds.F16]
    path = write_gguf(
        tmp_path / "m.gguf", arrays, lambda name, a: cycle[len(name) % 5] if a.ndim == 2 else None
    )
    expected = flux.one_step(flux.with_weights(read_gguf(path)))
    # Activations are rounded to int8, within 1/254 of the largest in their group.
    assert distance(flux.latent("--steps", 1, model=path)[0], expected) < 4 / 254


def rounded(x, group, rounding):
    groups = x.reshape(*x.shape[:-1], -1, group or x.shape[-1])
    steps = np.abs(groups).max(-1, keepdims=True) / 127
    return (rounding(groups / steps) * steps).reshape(x.shape).astype(np.float32)


GROUPS = {
    "double": ("^transformer_blocks", slice(None)),
    "single_qkv": ("to_qkv_mlp_proj", slice(3 * WIDTH)),
    "single_mlp": ("to_qkv_mlp_proj", slice(3 * WIDTH, None)),
    "single_output": ("^single_transformer.*to_out", slice(None)),
    "conditioning": ("^time_|modulation|^norm_out", slice(None)),
    "ends": ("_embedder$|^proj_out", slice(None)),
}


def with_types(flux, meant, types):
    """diffusers' transformer, with the formula of a type in each group of linears."""
    model = flux.with_weights(meant)

    def hook(rows, kind):
        def replace(module, inputs, output):
            x, weights = inputs[0].numpy(), module.weight[rows].numpy()
            if kind == "w8a8":
                codes, scales = int8_rows(weights)
                weights = codes * scales[:, None]
            x = rounded(x, 16, np.round) if kind == "w4a8" else rounded(x, 0, round_away)
            output[..., rows] = flux.torch.from_numpy(x @ weights.T)

        return replace

    for name, module in model.named_modules():
        for group, kind in types.items():
            pattern, rows = GROUPS[group]
            if isinstance(module, flux.torch.nn.Linear) and re.search(pattern, name):
                module.register_forward_hook(hook(rows, kind))
    return model


@pytest.mark.parametrize(
    "types",
    [
        *({group: "w8a8"} for group in GROUPS),
        {"single_qkv": "w4a8"},
        {"single_qkv": "w4a8_row", "single_mlp": "w4a8_row"},
        None,
    ],
    ids=str,
)
def test_a_bundle_with_each_type_in_each_group(flux, arrays, tmp_path, types):
    meant = write_bundle(tmp_path / "bundle", arrays)
    exact = flux.one_step(flux.with_weights(meant))
    run = lambda *arguments: flux.latent("--steps", 1, *arguments, model=tmp_path / "bundle")[0]  # noqa: E731
    assert distance(run("--type", "w4a16"), exact) < CLOSE

    if types is None:
        types, ours = {"double": "w8a8", "single_output": "w8a8"}, run()
    else:
        ours = run("--type", "w4a16", "--linears", ",".join(map("=".join, types.items())))
    expected = flux.one_step(with_types(flux, meant, types))
    # Some activations round the other way. With no rounding the ratio is 1, and with another √2.
    assert np.std(ours - expected) < 0.75 * np.std(exact - expected)


def test_a_bundle_s_int8_copies_and_other_spellings(flux, arrays, tmp_path):
    bundle = tmp_path / "bundle"
    meant = write_bundle(bundle, arrays, group=16, int8_copies=("linear2",))
    manifest = json.loads((bundle / "manifest.json").read_text())
    for entry, key in zip(manifest["linears"], ["name", "source_node"], strict=False):
        entry[key], entry["id"] = entry["id"], 7
        entry["q4"]["qweight_u32"] = entry["q4"].pop("packed_u32")
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    ours, _ = flux.latent(
        "--steps", 1, "--type", "w4a16", "--linears", "single_output=w8a8", model=bundle
    )
    copied = {name: arrays[name] if "linear2" in name else a for name, a in meant.items()}
    errors = [
        np.std(ours - flux.one_step(with_types(flux, weights, {"single_output": "w8a8"})))
        for weights in (copied, meant)
    ]
    assert errors[0] < errors[1] / 4

    flux.packdot("quantize", bundle, tmp_path / "b.gguf", "--type", "f16")
    for name, array in read_gguf(tmp_path / "b.gguf").items():
        assert array == pytest.approx(meant[name], rel=2**-11, abs=1e-7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda entry: entry["q4"].update(scales_f16="../model"),
            "'../model' is not in the bundle's folder",
        ),
        (
            lambda entry: entry["q4"].update(scales_f16="/model"),
            "'/model' is not in the bundle's folder",
        ),
        (lambda entry: entry["q4"].update(scales_f16="absent"), "absent"),
        (lambda entry: entry["q4"].update(scales_f16="manifest.json"), "but its shape needs"),
        (
            lambda entry: entry["q4"].update(scale_count=3),
            "scale_count is 3, but the shape implies",
        ),
        (lambda entry: entry["matmul_nbits"].update(block_size=24), "power of two"),
        (lambda entry: entry["shape"].update(K="128"), "K must be a number"),
        (lambda entry: entry.pop("q4"), "q4 is missing"),
        (lambda entry: entry.clear(), "the model has no tensor"),
    ],
)
def test_a_broken_bundle(flux, arrays, tmp_path, refusal, change, cause):
    write_bundle(tmp_path / "bundle", arrays)
    path = tmp_path / "bundle/manifest.json"
    manifest = json.loads(path.read_text())
    change(manifest["linears"][0])
    path.write_text(json.dumps(manifest))
    assert cause in refusal(path.parent, *flux.inputs)


def test_the_text_cache(flux, tmp_path):
    cache = tmp_path / "new/cache"

    def run(*arguments, prompt="a fox"):
        common = ["-p", prompt, "--seed", 1, "--size", SIZE, "--text-cache", cache, "--json"]
        result = flux.packdot(
            "image", flux.folder, *common, "--latent", tmp_path / "x.npy", *arguments
        )
        return (
            json.loads(result.stdout)["text_source"],
            np.load(tmp_path / "x.npy").tobytes(),
            result.stderr,
        )

    _, latent, _ = run()
    (entry,) = cache.iterdir()
    good = entry.read_bytes()
    assert b"fox" not in good
    assert run()[:2] == ("disk", latent)
    flipped = good[:-5] + bytes([good[-5] ^ 1]) + good[-4:]
    for damaged, cause in [(good[:-4], "bytes of values"), (flipped, "checksum"), (b"", "header")]:
        entry.write_bytes(damaged)
        source, again, warnings = run()
        assert (source, again, entry.read_bytes()) == ("computed", latent, good)
        assert f"{entry} is damaged" in warnings and cause in warnings
    assert run(prompt="a box")[0] == run("--text-type", "q4_0")[0] == "computed"
    assert run("--text-layers", "9,18,26")[0] == "computed"

    entry.unlink()
    raw = tmp_path / "raw"
    raw.write_bytes(good[-512 * WIDTH * 4 + 4 :])
    source, _, warnings = run("--text-projection", raw, prompt="short")
    assert source == "computed" and "computing the projection instead" in warnings
    raw.write_bytes(good[-512 * WIDTH * 4 :])
    assert run("--text-projection", raw)[:2] == ("file", latent)
    assert not entry.exists()

    source, again, warnings = run("--text-cache", raw / "under a file")
    assert (source, again) == ("computed", latent) and "is not kept" in warnings


def test_a_cache_file_has_the_documented_format(flux, tmp_path):
    arguments = [*flux.inputs, "--only", "text", "--text-cache", tmp_path]
    flux.packdot("image", flux.folder, *arguments)
    (entry,) = tmp_path.iterdir()
    header, values = entry.read_bytes()[:58], np.frombuffer(entry.read_bytes()[58:], "<f4")
    assert re.fullmatch(rb"packdot text projection 2\n[0-9a-f]{32}", header)
    expected = flux.context @ flux.pipeline.transformer.context_embedder.weight.numpy().T
    assert distance(values.reshape(TEXT_TOKENS, WIDTH), expected) < 1e-5


def test_wrong_models(flux, arrays, saved, refusal, tmp_path):
    def refused(changed):
        return refusal(
            saved({name: a for name, a in {**arrays, **changed}.items() if a is not None}),
            *flux.inputs,
        )

    zeros = np.zeros((4, 4), np.float32)
    for name in [
        "single_blocks.2.linear2.weight",
        "double_stream_modulation_img.lin.weight",
        "img_in.weight",
    ]:
        assert f"has no tensor {name}" in refused({name: None})
    assert "txt_mlp.0.weight must be [768, 128], not [4, 4]" in refused(
        {"double_blocks.1.txt_mlp.0.weight": zeros}
    )
    assert "img_in.bias has no place" in refused({"img_in.bias": zeros})
    assert "unsupported type I8" in refused(
        {"img_in.weight": arrays["img_in.weight"].astype(np.int8)}
    )
    assert "FLUX.2 dev" in refused({"guidance_in.in_layer.weight": zeros})
    first = {"img_in.weight": zeros, "double_blocks.0.img_mod.lin.weight": zeros}
    assert "FLUX.1" in refusal(saved(first), *flux.inputs)
    assert "FLUX.1" in refusal(write_gguf(tmp_path / "first.gguf", first), *flux.inputs)
    assert "not a FLUX.2 transformer" in refusal(flux.folder / "vae", *flux.inputs)

    partial = arrays_of(flux.pipeline.transformer)
    del partial["transformer_blocks.1.attn.to_k.weight"]
    assert "has no tensor transformer_blocks.1.attn.to_k.weight" in refusal(
        saved(partial), *flux.inputs
    )
    assert "--text-encoder is needed" in refusal(flux.folder / "transformer", "-p", "a")
    assert "not a VAE" in refusal(flux.folder, *flux.inputs, "--vae", flux.folder / "transformer")
    older = {
        name: a for name, a in bfl_vae(flux.pipeline.vae).items() if not name.startswith("bn.")
    }
    assert "not the VAE of FLUX.2" in refusal(flux.folder, *flux.inputs, "--vae", saved(older))


def test_a_latent_that_is_not_finite_leaves_the_old_picture(flux, arrays, saved, tmp_path):
    name = "single_blocks.1.linear2.weight"
    arrays[name] = np.full((WIDTH, 4 * WIDTH), 3e38, np.float32)
    out = tmp_path / "old.png"
    out.write_bytes(b"old")
    rest = ["--vae", flux.folder, *flux.inputs, "-o", out]
    common = ["image", saved(arrays), *rest]
    for device in ("cpu", "auto"):
        result = flux.packdot(*common, "--type", "bf16", "--device", device, status=1)
        assert "the denoised latent is not finite" in result.stderr
    arrays[name][5, 7] = np.nan
    common = ["image", saved(arrays), *rest]
    assert f"{name}: cannot quantise" in flux.packdot.refusal(*common)
    assert f"{name}: row 5 has a weight" in flux.packdot.refusal(*common, "--type", "bf16")
    assert out.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--size 100x64", 1, "multiples of 16, not 100x64"),
        ("--size 0x64", 1, "multiples of 16"),
        ("--size 8192x8192", 1, "more pixels than the limit"),
        ("--size 64", 2, "--size must be like"),
        ("--type int3", 1, "int3"),
        ("--linears mlp=w8a8", 2, "GROUP=TYPE"),
        ("--skip 1", 2, "STEP,BLOCK"),
        ("--skip 1,4", 1, "single block 0 to 3, not 4"),
        ("--ab2", 2, "needs --reuse"),
        ("--steps 1001", 1, "1 to 1000"),
        ("--stop-after double_blocks", 2, "before there is anything to write"),
        ("--text-layers 9,18,30", 1, "has 29 layers"),
        ("--text-layers 9,18", 1, "context of width 64, but the transformer takes 96"),
        ("--vae-tile 8", 1, "tile must be"),
    ],
)
def test_wrong_options(flux, refusal, arguments, status, cause):
    assert cause in refusal(flux.folder, "-p", "a", *arguments.split(), status=status)


def test_arrays_as_numpy_writes_them(flux, refusal, tmp_path):
    path = tmp_path / "array.npy"
    expected, _ = flux.latent()
    for array in (flux.noise[None], flux.noise.astype(np.float64), np.asfortranarray(flux.noise)):
        np.save(path, array)
        assert np.array_equal(flux.latent("--noise", path)[0], expected)
    for option, array, cause in [
        ("--context", flux.context[:, :90], "has a width of 90, but the model takes 96"),
        ("--context", flux.context[0], "must be [tokens, width], not [96]"),
        ("--context", flux.context * np.nan, "the context is not finite"),
        ("--context", flux.context.astype(int), "not little-endian floats"),
        ("--noise", flux.noise[:64], "must be [128, 3, 5], not [64, 3, 5]"),
    ]:
        np.save(path, array)
        assert cause in refusal(flux.folder, *flux.inputs, option, path)
    assert "the noise for 48x80 must be [128, 5, 3]" in refusal(
        flux.folder, *flux.inputs, "--size", "48x80"
    )
    weights = flux.folder / "vae/diffusion_pytorch_model.safetensors"
    assert "will not overwrite" in refusal(flux.folder, *flux.inputs, "-o", weights)
