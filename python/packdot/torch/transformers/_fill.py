"""Gives a transformers model on the meta device the tensors of a checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn

from packdot import Error
from packdot.torch._choice import is_embedding, is_linear
from packdot.torch._joined import Weights
from packdot.torch._mixture import STACKS, is_mixture
from packdot.torch._swap import stand_in
from packdot.torch.transformers._config import Family, attentions
from packdot.torch.transformers._names import Rows, places_of
from packdot.torch.transformers._quantizer import set_parameter
from packdot.torch.transformers._read import Reader

EXACT = ("ffn_gate_inp", "indexer.")  # their errors would change what is chosen


class Filler:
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
