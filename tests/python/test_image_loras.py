"""LoRA files and the single files of ComfyUI, against the weights that they stand for."""

import copy
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_flux import SIZE, TEXT_TOKENS, bfl_transformer, distance

RANK = 4
ONE_STEP = ["--type", "bf16", "--steps", 1]
CLOSE = 1e-3  # keys and values are rounded to f16


def random_lora(arrays, seed=0):
    """Down and up for each matrix, by its name without `.weight`."""
    random = np.random.default_rng(seed)
    return {
        name.removesuffix(".weight"): (
            random.standard_normal((RANK, array.shape[1]), np.float32) / array.shape[1] ** 0.5,
            random.standard_normal((array.shape[0], RANK), np.float32) / 8,
        )
        for name, array in arrays.items()
        if array.ndim == 2
    }


def merged(arrays, lora, scale):
    updates = {f"{name}.weight": scale * up @ down for name, (down, up) in lora.items()}
    return {name: array + updates.get(name, 0) for name, array in arrays.items()}


def write_lora(path, lora, spell, endings=("lora_A", "lora_B"), alpha=None, metadata=None):
    tensors = {}
    for name, pair in lora.items():
        tensors |= {f"{spell(name)}.{end}.weight": a for end, a in zip(endings, pair, strict=True)}
        if alpha:
            tensors[f"{spell(name)}.alpha"] = np.array(alpha, np.float32)
    save_file(tensors, path, metadata)
    return path


@pytest.fixture
def arrays(flux):
    return bfl_transformer(flux.pipeline.transformer)


def test_two_loras_with_bfl_s_names(flux, arrays, tmp_path):
    first, second = random_lora(arrays), random_lora(arrays, 1)
    plain = write_lora(tmp_path / "a.safetensors", first, "diffusion_model.{}".format)
    kohya = write_lora(
        tmp_path / "b.safetensors",
        second,
        lambda name: "lora_unet_" + name.replace(".", "_"),
        ("lora_down", "lora_up"),
        alpha=2,
    )
    weights = merged(merged(arrays, first, 0.5), second, -0.75 * 2 / RANK)
    expected = flux.one_step(flux.with_weights(weights))
    assert distance(flux.one_step(), expected) > 100 * CLOSE
    ours, _ = flux.latent(*ONE_STEP, "--lora", plain, "--lora", kohya, "--lora-scale", "0.5,-0.75")
    assert distance(ours, expected) < CLOSE


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_diffusers_names_with_peft_s_settings(flux, tmp_path, saver):
    model = copy.deepcopy(flux.pipeline.transformer)
    own = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    lora = random_lora(own)
    keys = {name: pair for name, pair in lora.items() if name.endswith(".to_k")}
    others = {name: pair for name, pair in lora.items() if name not in keys}
    settings = {"lora_alpha": 1, "alpha_pattern": {"to_k": 6}, "use_rslora": saver == "peft"}
    divisor = RANK**0.5 if saver == "peft" else RANK
    weights = merged(merged(own, others, 1 / divisor), keys, 6 / divisor)
    model.load_state_dict({name: flux.torch.tensor(array) for name, array in weights.items()})
    if saver == "peft":
        write_lora(tmp_path / "adapter_model.safetensors", lora, "base_model.model.{}".format)
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    else:
        header = json.dumps({f"transformer.{key}": value for key, value in settings.items()})
        path = tmp_path / "pytorch_lora_weights.safetensors"
        write_lora(path, lora, "transformer.{}".format, metadata={"lora_adapter_metadata": header})
    assert distance(flux.latent(*ONE_STEP, "--lora", tmp_path)[0], flux.one_step(model)) < CLOSE


def test_a_small_update_survives_a_quantised_base(flux, arrays, tmp_path):
    base = tmp_path / "q4.gguf"
    flux.packdot("quantize", flux.folder / "transformer", base, "--type", "q4_0")
    lora = {name: pair for name, pair in random_lora(arrays).items() if "_blocks." in name}
    options = ["--lora", write_lora(tmp_path / "a.safetensors", lora, str), "--lora-scale", 0.05]
    change = (
        flux.latent("--steps", 1, *options, model=base)[0] - flux.latent(*ONE_STEP, model=base)[0]
    )
    expected = flux.one_step(flux.with_weights(merged(arrays, lora, 0.05))) - flux.one_step()
    assert np.corrcoef(change.ravel(), expected.ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"img_in.dora_scale": (128,)}, "DoRA"),
        ({"img_in.lora_B.weight": None}, "img_in: one of its two matrices is missing"),
        ({"img_in.lora_B.weight": (64, RANK)}, "made for another model"),
        ({"lora_te_layers_0.lora_up.weight": (1, 1)}, "lora_te_layers_0 is no layer"),
    ],
)
def test_what_is_no_plain_lora_of_this_model_is_refused(flux, tmp_path, changes, message):
    shapes = {"img_in.lora_A.weight": (RANK, 128), "img_in.lora_B.weight": (128, RANK)} | changes
    path = tmp_path / "a.safetensors"
    save_file({name: np.ones(shape, np.float32) for name, shape in shapes.items() if shape}, path)
    options = [*flux.inputs, "--lora", path, "--only", "setup"]
    assert message in flux.packdot.refusal("image", flux.folder, *options)


@pytest.mark.parametrize("style", ["bfl", "scaled", "cast"])
def test_fp8_single_files(flux, need, arrays, tmp_path, style):
    torch, stored, meant = flux.torch, {}, {}
    for name, array in arrays.items():
        stem, tensor = name.removesuffix(".weight"), torch.tensor(array)
        if style == "cast":
            stored[name] = tensor.to(torch.float8_e4m3fn)
            tensor = stored[name].float()
        elif array.ndim == 2 and "_blocks." in name:
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            tensor = stored[name].float() * scale
            if style == "bfl":
                stored |= {f"{stem}.weight_scale": scale, f"{stem}.input_scale": torch.ones(())}
                stored[f"{stem}.comfy_quant"] = torch.zeros(3, dtype=torch.uint8)
            else:
                stored |= {
                    f"{stem}.scale_weight": scale[None],
                    f"{stem}.scale_input": torch.ones(1),
                }
                stored["scaled_fp8"] = torch.zeros(2).to(torch.float8_e4m3fn)
        else:
            stored[name] = tensor
        meant[name] = tensor.numpy()
    path = tmp_path / "fp8.safetensors"
    need("safetensors.torch").save_file(stored, path)
    expected = flux.one_step(flux.with_weights(meant))
    floats = ["--type", "f32", "--linears", "conditioning=f32,ends=f32"]
    assert distance(flux.latent("--steps", 1, *floats, model=path)[0], expected) < CLOSE
    # As it is, it multiplies activations that are rounded to int8.
    assert distance(flux.latent("--steps", 1, model=path)[0], expected) < 0.1


def test_a_text_encoder_in_a_single_file(flux, tmp_path):
    path = tmp_path / "qwen_3_4b.safetensors"
    path.write_bytes((flux.folder / "text_encoder/model.safetensors").read_bytes())
    options = ["-p", "A fox", "--text-tokens", TEXT_TOKENS, "--size", SIZE, "--seed", 1]
    expected = flux.picture(*options)
    assert np.array_equal(flux.picture(*options, "--text-encoder", path), expected)

    alone = [*options, "--vae", flux.folder, "--text-encoder", path]
    transformer = flux.folder / "transformer"
    assert "--tokenizer" in flux.packdot.refusal("image", transformer, *alone, "--only", "setup")
    tokenizer = ["--tokenizer", flux.folder / "tokenizer"]
    assert np.array_equal(flux.picture(*alone, *tokenizer, model=transformer), expected)
