"""From a GGUF file to a transformers model."""

import warnings
from typing import Any

import torch
import transformers
from torch import nn

from packdot import Checkpoint, Error, Tokenizer
from packdot._checkpoint import Source
from packdot.torch import PackedEmbedding, PackedLinear, PackedWeights

SAMPLING = "general.sampling."
FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SETTINGS = {"penalty_repeat": "repetition_penalty", "max_tokens": "max_new_tokens"}


def _special_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        tokenizer = Tokenizer(checkpoint)
    except Error:  # the caller may have one of its own
        return {"bos_token_id": None, "eos_token_id": None}
    return {"bos_token_id": tokenizer.start_token, "eos_token_id": tokenizer.end_tokens or None}


def _config(checkpoint: Checkpoint, decoder: dict[str, Any]) -> Any:
    return transformers.AutoConfig.for_model(
        decoder["architecture"],
        num_hidden_layers=decoder["layers"],
        hidden_size=decoder["width"],
        intermediate_size=decoder["ffn_width"],
        num_attention_heads=decoder["heads"],
        num_key_value_heads=decoder["kv_heads"],
        head_dim=decoder["head_size"],
        vocab_size=decoder["vocabulary"],
        max_position_embeddings=decoder["context"],
        rms_norm_eps=decoder["norm_eps"],
        rope_parameters={"rope_type": "default", "rope_theta": decoder["rope_base"]},
        tie_word_embeddings="output.weight" not in checkpoint,
        **_special_tokens(checkpoint),
    )


def _take_sampling(metadata: dict[str, Any], config: Any) -> None:
    """Makes the makers' settings the defaults of `generate`."""
    stated = {
        key.removeprefix(SAMPLING): value
        for key, value in metadata.items()
        if key.startswith(SAMPLING)
    }
    filters = {name: stated.pop(key) for key, name in FILTERS.items() if key in stated}
    if filters and filters.get("temperature") != 0:
        config.update(do_sample=True, **filters)
    config.update(**{name: stated.pop(key) for key, name in SETTINGS.items() if key in stated})
    config.suppress_tokens = metadata.get("tokenizer.ggml.suppress_tokens")
    if lacking := [SAMPLING + key for key, value in stated.items() if value]:
        warnings.warn(f"transformers' generate will not follow {', '.join(lacking)}", stacklevel=3)


class _Reader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype

    def vector(self, name: str) -> nn.Parameter:
        values = torch.from_numpy(self.checkpoint[name].dequantize()[0])
        return nn.Parameter(values.to(self.device, self.dtype), requires_grad=False)

    def weights(self, name: str, order: list[int] | None = None) -> PackedWeights:
        matrix = self.checkpoint[f"{name}.weight"]
        matrix = matrix if order is None else matrix.gather_rows(order)
        return PackedWeights(matrix, device=self.device, dtype=self.dtype)

    def bias(self, name: str, order: list[int] | None = None) -> torch.Tensor | None:
        if f"{name}.bias" not in self.checkpoint:
            return None
        bias = self.vector(f"{name}.bias")
        return bias if order is None else bias[order]


def _halves_order(heads: int, size: int) -> list[int]:
    """GGUF's Llama keeps RoPE's pairs side by side, and transformers half a head apart."""
    return torch.arange(heads * size).view(heads, size // 2, 2).mT.flatten().tolist()


def load_model(
    source: Source,
    *,
    type: str | None = None,
    pure: bool = False,
    force: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> Any:
    """A LlamaForCausalLM, Qwen2ForCausalLM or Qwen3ForCausalLM whose matrices all stay packed.

    Args:
        source: A GGUF file, or anything else that `packdot.Checkpoint` opens.
        type: Quantises the weights as they load: a format, or "q4_k_m".
        pure, force: As for Checkpoint.
        dtype: Of the activations. The default is float32 on a CPU and bfloat16 on a GPU.
    """
    checkpoint = Checkpoint(source, type=type, pure=pure, force=force)
    decoder = checkpoint._core.decoder()
    device = torch.device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            _config(checkpoint, decoder), dtype=dtype
        )

    read = _Reader(checkpoint, device, dtype)
    for layer in model.model.layers:
        layer.self_attn.scaling = decoder["attention_scale"] or layer.self_attn.scaling
    for stored, name, shape, head in decoder["tensors"]:
        if len(shape) == 1:
            model.get_submodule(name).weight = read.vector(f"{stored}.weight")
        elif stored.startswith("blk."):
            part = stored, _halves_order(shape[0] // head, head) if head else None
            model.set_submodule(name, PackedLinear(read.weights(*part), read.bias(*part)))
    table = read.weights("token_embd")
    head = table if model.config.tie_word_embeddings else read.weights("output")
    model.model.embed_tokens = PackedEmbedding(table)
    model.lm_head = PackedLinear(head, read.bias("output"))

    # A file has Llama 3's scaling only as a table, so every kind is taken that way.
    rope = model.model.rotary_emb
    frequencies = torch.tensor(decoder["rope_frequencies"], device=device)
    rope.inv_freq, rope.original_inv_freq = frequencies, frequencies.clone()
    rope.attention_scaling = decoder["rope_magnitude"]
    _take_sampling(checkpoint.metadata, model.generation_config)
    return model.eval()
