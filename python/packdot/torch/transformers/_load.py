"""From a GGUF file to a transformers model."""

import math
import warnings
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from packdot import Checkpoint, Error, Tokenizer
from packdot._checkpoint import Source
from packdot.torch._choice import is_embedding, is_linear
from packdot.torch._joined import Weights
from packdot.torch._mixture import STACKS, is_mixture
from packdot.torch._swap import stand_in
from packdot.torch.transformers._config import Family, attentions, config_of, family_of, layer_type
from packdot.torch.transformers._names import Rows, places_of
from packdot.torch.transformers._quantizer import adopt, set_parameter
from packdot.torch.transformers._read import Reader

EXACT = ("ffn_gate_inp", "indexer.")  # their errors would change what is chosen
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


class _Filler:
    """Gives a model on the meta device the tensors of a checkpoint."""

    def __init__(self, model: Any, spec: Any, family: Family, read: Reader) -> None:
        self.model, self.spec, self.family, self.read = model, spec, family, read
        self.blanks: dict[str, Tensor] = model.state_dict()
        wanted = {key.removesuffix(".weight") for key in self.blanks}
        self.places = places_of(spec, family.renames, wanted)
        if strays := self.places.keys() - wanted:
            raise Error(f"transformers' {family.model_type} has no {min(strays)}")

    def fill(self) -> None:
        for name, rows in self.places.items():
            parent, _, own = name.rpartition(".")
            if own in STACKS and name in self.blanks:
                if own == "down_proj":
                    self._pack_mixture(parent)
            elif name in self.blanks:
                self._set(name, self._floats(rows))
            else:
                self._fill_layer(name, self.model.get_submodule(name), rows)
        if self.spec.tied:
            self._set_bias("lm_head", self.read.bias(Rows.of("output", [self.spec.vocabulary])))
            table = self.model.get_input_embeddings().packed
            self.model.lm_head = stand_in(self.model.lm_head, {"weight": [table]})
        if (ngrams := self.spec.ngrams).layer >= 0:
            table = f"model.layers.{ngrams.layer}.ple.ple_embedding."
            self._set(table + "layer_multipliers", torch.tensor(ngrams.multipliers))
            self._set(table + "ngram_heads_offsets", torch.tensor(ngrams.offsets))
            self._set(table + "ngram_heads_vocab_sizes", torch.tensor(ngrams.sizes))

    def _fill_layer(self, name: str, layer: nn.Module, rows: Rows) -> None:
        stored = rows.tensors[0][0]
        self._set_bias(name, None if stored.endswith("attn_k_b") else self.read.bias(rows))
        if stored.endswith("attn_k_b"):
            self._set(f"{name}.weight", self.read.latent_up(rows, attentions(self.spec)[0]))
        elif (is_linear(layer) or is_embedding(layer)) and not any(x in stored for x in EXACT):
            weights = self._weights(f"{name}.weight", rows, layer.weight.shape)
            self.model.set_submodule(name, stand_in(layer, {"weight": weights}))
        else:
            self._set(f"{name}.weight", self._floats(rows))

    def _pack_mixture(self, name: str) -> None:
        layer, weights = self.model.get_submodule(name), {}
        if not is_mixture(layer):
            raise Error(f"packdot does not know the form of transformers' {type(layer).__name__}")
        for own in STACKS:
            key, stack = f"{name}.{own}", getattr(layer, own)
            rows, shape = self.places[key], (stack.mT if layer.is_transposed else stack).shape
            if own == "gate_up_proj" and not layer.is_concatenated:  # the two alternate
                rows = rows._replace(
                    taken=rows.taken.reshape(len(stack), 2, -1).swapaxes(1, 2).ravel()
                )
            if (bias := self.read.bias(rows)) is not None:
                self._set(f"{key}_bias", bias)
            weights[own] = self._weights(key, rows, shape[1:], len(stack))
        self.model.set_submodule(name, stand_in(layer, weights))

    def _weights(self, key: str, rows: Rows, shape: torch.Size, count: int = 1) -> list[Weights]:
        weights = list(self.read.weights(rows, count))
        if weights[0].shape != tuple(shape):
            raise Error(f"{key} is {list(shape)} in transformers, not {list(weights[0].shape)}")
        return weights

    def _floats(self, rows: Rows) -> Tensor:
        values, stored = self.read.floats(rows), rows.tensors[0][0]
        if stored.endswith(".ssm_a"):
            return values.neg().log()
        centred = self.family.centred_norms and "norm" in stored and "ssm_norm" not in stored
        return values - 1 if centred else values

    def _set_bias(self, name: str, bias: Tensor | None) -> None:
        """A file may have biases on other layers than the config can state."""
        key = f"{name}.bias"
        if bias is not None and key not in self.blanks:
            set_parameter(self.model, key, bias.to(self.read.device, self.read.dtype))
        elif key in self.blanks:
            self._set(key, torch.zeros(self.blanks[key].shape) if bias is None else bias)

    def _set(self, key: str, values: Tensor) -> None:
        blank = self.blanks[key]
        if values.numel() != blank.numel():
            raise Error(f"{key} has {blank.numel()} values in transformers, not {values.numel()}")
        exact = any(part in key for part in self.model._keep_in_fp32_modules_strict or ())
        values = values.view(blank.shape).to(
            self.read.device, torch.float32 if exact else blank.dtype
        )
        name, _, own = key.rpartition(".")
        if own in (layer := self.model.get_submodule(name))._buffers:
            setattr(layer, own, values)
        else:
            set_parameter(self.model, key, values)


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
    _Filler(model, spec, family, Reader(checkpoint, device, dtype)).fill()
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
