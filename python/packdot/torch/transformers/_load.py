"""From a GGUF file to a transformers model."""

import math
import warnings
from typing import Any

import torch
import transformers

from packdot import Checkpoint, Error, Tokenizer
from packdot._checkpoint import Source
from packdot.torch.transformers._config import attentions, config_of, family_of, layer_type
from packdot.torch.transformers._fill import Filler
from packdot.torch.transformers._quantizer import adopt
from packdot.torch.transformers._read import Reader

SAMPLING = "general.sampling."
FILTERS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
SETTINGS = {"penalty_repeat": "repetition_penalty", "max_tokens": "max_new_tokens"}


def _special_tokens(checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        tokenizer = Tokenizer(checkpoint)
    except Error:  # the caller may have one of its own
        return {"bos_token_id": None, "eos_token_id": None}
    return {"bos_token_id": tokenizer.start_token, "eos_token_id": tokenizer.end_tokens or None}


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


def _make_rope(model: Any, spec: Any, device: torch.device) -> None:
    """From the config, as it will be after `save_pretrained`, and held to packdot's own table."""
    rope = model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    for each in attentions(spec):
        start, own = f"{layer_type(each)}_" if len(spec.ropes) > 1 else "", spec.ropes[each.rope]
        theirs, ours = getattr(rope, f"{start}inv_freq").cpu(), torch.tensor(own.frequencies)
        if not (
            theirs.shape == ours.shape
            and torch.allclose(theirs, ours, rtol=1e-4, atol=1e-20)
            and math.isclose(
                getattr(rope, f"{start}attention_scaling"), own.magnitude, rel_tol=1e-5
            )
        ):
            raise Error(f"transformers' {model.config.model_type} cannot state this model's RoPE")


def _unstated_scale(model: Any, spec: Any) -> float | None:
    own = attentions(spec)[0]
    scale = own.scale or own.head_size**-0.5
    layer = next(each for name, each in model.named_modules() if name.endswith(".self_attn"))
    return None if math.isclose(layer.scaling, scale, rel_tol=1e-6) else scale


def load_model(
    source: Source,
    *,
    type: str | None = None,
    pure: bool = False,
    force: bool = False,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> Any:
    """transformers' causal language model of the source's family, with its matrices still packed.

    Their rows are in transformers' order, so adapters suit the published model too.

    Args:
        source: A GGUF file, or anything else that `packdot.Checkpoint` opens.
        type: Quantises the weights as they load: a format, or "q4_k_m".
        pure, force: As for Checkpoint.
        dtype: Of the activations. The default is float32 on a CPU and bfloat16 on a GPU.
    """
    checkpoint = Checkpoint(source, type=type, pure=pure, force=force)
    spec = checkpoint._core.spec()
    family = family_of(spec)
    device = torch.device(device)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    config = config_of(spec, family, set(checkpoint), _special_tokens(checkpoint))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    _make_rope(model, spec, device)
    Filler(model, spec, family, Reader(checkpoint, device, dtype)).fill()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and device.type != "meta":
            raise Error(
                f"the checkpoint has nothing for {name} of transformers' {family.model_type}"
            )
    if 0 < spec.unplaced_window < spec.context:
        warnings.warn(
            f"the file does not say which layers have its window, so the model is right only up "
            f"to {spec.unplaced_window} tokens",
            stacklevel=2,
        )
    adopt(model, attention_scale=_unstated_scale(model, spec))
    _take_sampling(checkpoint.metadata, model.generation_config)
    return model.eval()
