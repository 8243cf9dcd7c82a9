"""A tiny random FLUX.2 klein pipeline, built by diffusers, and its weights in the other layouts."""

import copy
import json
import re

import numpy as np
from PIL import Image

CHAT_TEMPLATE = (
    "{{ '<|im_start|>user\\n' + messages[0].content + '<|im_end|>\\n<|im_start|>assistant\\n' }}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
)
WIDTH = 128
CONTEXT_WIDTH = 96
TEXT_TOKENS = 24
ROWS, COLS = 3, 5
SIZE = f"{16 * COLS}x{16 * ROWS}"


def build_pipeline(torch, diffusers, transformers, tokenizer_folder):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.chat_template = CHAT_TEMPLATE
    text_config = transformers.Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=CONTEXT_WIDTH // 3,
        intermediate_size=64,
        num_hidden_layers=29,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_theta=1e6,
        tie_word_embeddings=True,
        initializer_range=0.08,
    )
    parts = {
        "text_encoder": transformers.Qwen3ForCausalLM(text_config),
        "transformer": diffusers.Flux2Transformer2DModel(
            num_layers=2,
            num_single_layers=4,
            attention_head_dim=32,
            num_attention_heads=WIDTH // 32,
            joint_attention_dim=CONTEXT_WIDTH,
            axes_dims_rope=(8, 8, 8, 8),
            guidance_embeds=False,
        ),
        "vae": diffusers.AutoencoderKLFlux2(block_out_channels=(32, 32, 64, 64)),
    }
    with torch.no_grad():
        for part in parts.values():
            for name, parameter in part.eval().requires_grad_(False).named_parameters():
                if "norm" in name and parameter.ndim == 1:
                    parameter += torch.rand_like(parameter) - 0.5
                # As they are made, the gates let the blocks change little.
                if "modulation" in name:
                    parameter *= 8
        parts["vae"].bn.running_mean.normal_(0, 0.3)
        parts["vae"].bn.running_var.uniform_(0.5, 3)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.Flux2KleinPipeline(
        scheduler, tokenizer=tokenizer, is_distilled=True, **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def arrays_of(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}


def renamed(arrays, rules):
    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): array for name, array in arrays.items()}


def bfl_transformer(module):
    arrays = arrays_of(module)
    for block in range(module.config.num_layers):
        for stream, pattern in [("img", "to_{}"), ("txt", "add_{}_proj")]:
            names = [f"transformer_blocks.{block}.attn.{pattern.format(x)}.weight" for x in "qkv"]
            stacked = np.concatenate([arrays.pop(name) for name in names])
            arrays[f"double_blocks.{block}.{stream}_attn.qkv.weight"] = stacked
    scale, shift = np.split(arrays.pop("norm_out.linear.weight"), 2)
    arrays["final_layer.adaLN_modulation.1.weight"] = np.concatenate([shift, scale])
    rules = [
        ("^x_embedder", "img_in"),
        ("^context_embedder", "txt_in"),
        ("^time_guidance.*linear_1", "time_in.in_layer"),
        ("^time_guidance.*linear_2", "time_in.out_layer"),
        (r"(modulation\w*)\.linear", r"\1.lin"),
        ("^proj_out", "final_layer.linear"),
        (r"^single_transformer_(.*)attn.to_qkv_mlp_proj", r"single_\1linear1"),
        (r"^single_transformer_(.*)attn.to_out", r"single_\1linear2"),
        (r"^single_transformer_(.*)attn.norm_", r"single_\1norm."),
        ("^transformer_blocks", "double_blocks"),
        (r"\.attn.norm_added_", ".txt_attn.norm."),
        (r"\.attn.norm_", ".img_attn.norm."),
        (r"norm\.q\.weight", "norm.query_norm.scale"),
        (r"norm\.k\.weight", "norm.key_norm.scale"),
        ("attn.to_out.0", "img_attn.proj"),
        ("attn.to_add_out", "txt_attn.proj"),
        (r"\.ff\.", ".img_mlp."),
        (r"\.ff_context\.", ".txt_mlp."),
        ("linear_in", "0"),
        ("linear_out", "2"),
    ]
    return renamed(arrays, rules)


def bfl_vae(module):
    rules = [
        ("^post_quant", "decoder.post_quant"),
        ("^quant", "encoder.quant"),
        ("down_blocks", "down"),
        ("downsamplers.0", "downsample"),
        (r"mid_block.resnets.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (r"\.to_", "."),
        (r"up_blocks.(\d)", lambda found: f"up.{3 - int(found[1])}"),
        ("resnets", "block"),
        ("upsamplers.0", "upsample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]
    arrays = renamed(arrays_of(module), rules)
    return {name: a[..., None, None] if a.ndim == 2 else a for name, a in arrays.items()}


def round_away(values):
    return np.trunc(values + np.copysign(0.5, values))


def int8_rows(weights):
    scales = (np.abs(weights).max(1) / 127).astype(np.float32)
    return round_away(weights / scales[:, None]).astype(np.int8), scales


def write_bundle(folder, arrays, group=32, int8_copies=()):
    """Returns the weights that its 4-bit matrices and its norms stand for."""
    folder.mkdir()
    linears, norms, meant = [], {}, {}

    def store(name, array):
        np.ascontiguousarray(array).tofile(folder / name)
        return name

    for name, array in arrays.items():
        stem = name.rsplit(".", 1)[0]
        if array.ndim == 1:
            owner, kind = stem.rsplit(".", 1)
            norms.setdefault(owner, {})[f"{kind}_scale_f16"] = store(name, array.astype("<f2"))
            meant[name] = array.astype(np.float16).astype(np.float32)
            continue
        n, k = array.shape
        groups = array.reshape(n, -1, group)
        low, high = groups.min(2, keepdims=True), groups.max(2, keepdims=True)
        scales = ((high - low) / 15).astype("<f2")
        zeros = np.clip(np.round(-low / scales), 0, 15)
        codes = np.clip(np.round(groups / scales) + zeros, 0, 15)
        meant[name] = ((codes - zeros) * scales).reshape(n, k).astype(np.float32)
        nibbles = codes.reshape(n, -1, 8).astype("<u4") << np.arange(0, 32, 4, dtype="<u4")
        entry = {
            "id": stem,
            "shape": {"K": k, "N": n},
            "matmul_nbits": {
                "block_size": group,
                "groups_per_col": k // group,
                "packed_group_words": group // 8,
            },
            "q4": {
                "packed_u32": store(f"{stem}.q4", nibbles.sum(2, dtype="<u4").T),
                "scales_f16": store(f"{stem}.scales", scales[..., 0].T),
                "zero_points_u32": store(f"{stem}.zeros", zeros[..., 0].T.astype("<u4")),
            },
        }
        if stem.endswith(int8_copies):
            codes, scales = int8_rows(array)
            entry["i8_dp4a"] = {
                "packed_u32": store(f"{stem}.i8", codes.view("<u4").T),
                "scales_f32": store(f"{stem}.i8_scales", scales),
                "k_words": k // 4,
            }
        linears.append(entry)
    qk_norms = [{"id": owner, "files": files} for owner, files in norms.items()]
    manifest = {"linears": linears, "constants": {"qk_norms": qk_norms}, "unknown": 1}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return meant


def photograph(width, height, seed=0):
    """Patches of colour with some grain."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 256, (6, 7, 3), np.uint8)).resize((width, height))
    grainy = np.asarray(patches) + random.integers(-30, 30, (height, width, 3))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def read_png(path):
    with Image.open(path) as picture:
        assert picture.mode == "RGB"
        return np.asarray(picture)


def psnr(a, b):
    assert a.shape == b.shape
    error = np.mean((a.astype(np.float64) - b) ** 2)
    return 10 * np.log10(255**2 / error) if error else np.inf


def distance(a, b):
    """The largest error, as a share of the root mean square of `b`."""
    assert a.shape == b.shape
    return np.abs(a - b).max() / np.sqrt(np.mean(np.square(b, dtype=np.float64)))


class TinyFlux:
    """The pipeline, its folder, and a context and a noise to run both on."""

    def __init__(self, packdot, torch, pipeline, root):
        self.packdot, self.torch, self.pipeline, self.root = packdot, torch, pipeline, root
        self.folder = root / "tiny-flux"
        pipeline.save_pretrained(self.folder)
        random = np.random.default_rng(0)
        self.context = random.standard_normal((TEXT_TOKENS, CONTEXT_WIDTH), np.float32)
        self.noise = random.standard_normal((128, ROWS, COLS), np.float32)
        np.save(root / "context.npy", self.context)
        np.save(root / "noise.npy", self.noise)
        self.inputs = ["--context", root / "context.npy", "--noise", root / "noise.npy"]

    def expected(self, steps=4, **options):
        """diffusers' picture, by default for the context and the noise."""
        if "prompt" not in options:
            options["prompt_embeds"] = self.torch.from_numpy(self.context)[None]
        if "generator" not in options:
            options["latents"] = self.torch.from_numpy(self.noise)[None]
        options = {"width": 16 * COLS, "height": 16 * ROWS, "guidance_scale": 1, **options}
        return np.asarray(self.pipeline(num_inference_steps=steps, **options).images[0])

    def picture(self, *arguments, model=None):
        self.packdot("image", model or self.folder, "-o", self.root / "out.png", *arguments)
        return read_png(self.root / "out.png")

    def latent(self, *arguments, model=None):
        """Ours for the context and the noise, and the report on it."""
        path = self.root / "latent.npy"
        vae = ["--vae", self.folder / "vae"]
        result = self.packdot(
            "image",
            model or self.folder,
            *vae,
            *self.inputs,
            "--latent",
            path,
            "--json",
            *arguments,
        )
        return np.load(path), json.loads(result.stdout)

    def predict(self, x, time, transformer=None, context=None):
        """One evaluation by diffusers. `x` is [tokens, 128]."""
        torch = self.torch
        context = self.context if context is None else context
        image_ids = [(0, row, col, 0) for row in range(ROWS) for col in range(COLS)]
        return (
            (transformer or self.pipeline.transformer)(
                torch.tensor(x, dtype=torch.float32)[None],
                torch.from_numpy(context)[None],
                torch.tensor([time], dtype=torch.float32),
                img_ids=torch.tensor(image_ids),
                txt_ids=torch.tensor([(0, 0, 0, i) for i in range(len(context))]),
            )
            .sample[0]
            .numpy()
        )

    def with_weights(self, arrays):
        """diffusers' transformer, loaded by diffusers' own converter from BFL's names."""
        from diffusers.loaders.single_file_utils import (
            convert_flux2_transformer_checkpoint_to_diffusers,
        )

        tensors = {name: self.torch.tensor(array) for name, array in arrays.items()}
        model = copy.deepcopy(self.pipeline.transformer)
        model.load_state_dict(convert_flux2_transformer_checkpoint_to_diffusers(tensors))
        return model

    def one_step(self, transformer=None):
        return self.start() - self.predict(self.start(), 1, transformer)

    def start(self):
        return self.noise.reshape(128, -1).T
