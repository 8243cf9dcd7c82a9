"""packdot as a quantiser of transformers, for `from_pretrained` and `save_pretrained`.

transformers loads plain tensors into the float model, so while it does, one byte stands in for each
weight that is packed. The layers are swapped afterwards.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import safetensors
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from packdot import _core
from packdot.torch._choice import (
    check_trained_for,
    choose_formats,
    is_embedding,
    is_linear,
    joined,
    matrices_in,
    modules_of,
    weight_names,
)
from packdot.torch._joined import JoinedWeights, is_stored
from packdot.torch._mixture import STACKS, PackedMixture, is_mixture
from packdot.torch._modules import quantized
from packdot.torch._stored import KEYS, Marked
from packdot.torch._swap import packed_prefix, stand_in, swap, swap_stored
from packdot.torch._weights import PackedWeights

METHOD = "packdot"
PACKED_KEYS = rf"\.(packed|({'|'.join(STACKS.values())})\.\d+)\."


@register_quantization_config(METHOD)
class PackdotConfig(QuantizationConfigMixin):
    """As `quantization_config`, has `from_pretrained` pack each layer as it loads.

    The embedding and the output head stay floats, as does a layer that the checkpoint lacks.

    Args:
        format, skip, group, force: As for `quantize_module`. In a saved model they only say how it
            was made, and `format` is None if it came packed.
        attention_scale: From a GGUF file, for a family whose config has no such setting.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        skip: str | Iterable[str] = (),
        group: int = 32,
        force: bool = False,
        attention_scale: float | None = None,
        quant_method: str = METHOD,
    ) -> None:
        if format is not None:
            _core.fitted_format(format, 1)  # refuses an unknown one
        self.quant_method, self.format, self.group, self.force = quant_method, format, group, force
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        self.attention_scale = attention_scale


class _Files(Mapping[str, Tensor]):
    """A checkpoint's tensors under the model's names, read when they are asked for."""

    def __init__(self, paths: Iterable[str] | None, model: Any) -> None:
        paths = list(paths or ())
        if not paths or not all(str(path).endswith(".safetensors") for path in paths):
            raise ValueError(
                "from_pretrained reads packed weights only from safetensors files: for a "
                "state_dict, use packdot.torch.load_state_dict"
            )
        files: list[Any] = [safetensors.safe_open(path, framework="pt") for path in paths]
        self._places = {key: (file, key) for file in files for key in file.keys()}  # noqa: SIM118
        # Either the model or the checkpoint may be the decoder without a head.
        start = f"{model.base_model_prefix}."
        if model.base_model is model:
            self._places = {key.removeprefix(start): at for key, at in self._places.items()}
        elif not any(key.startswith(start) for key in self._places):
            self._places = {start + key: at for key, at in self._places.items()}

    def has_marker(self, key: str) -> bool:
        if key not in self:
            return False
        file, stored = self._places[key]
        return file.get_slice(stored).get_shape() == [1]

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __getitem__(self, key: str) -> Tensor:
        file, stored = self._places[key]
        return file.get_tensor(stored)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Pack(ConversionOps):
    def __init__(self, quantizer: "PackdotQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Tensor]:
        weights = {k: each[0] if isinstance(each, list) else each for k, each in input_dict.items()}
        return {key: self.quantizer.pack(model, key, each) for key, each in weights.items()}


@register_quantizer(METHOD)
class PackdotQuantizer(HfQuantizer):
    requires_calibration = False
    is_trainable = True
    is_compileable = True

    def __init__(self, quantization_config: PackdotConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._forget()

    def _forget(self) -> None:
        """The model keeps its quantiser, and copies and pickles it."""
        self._formats: dict[str, dict[str, str]] = {}
        self._packed: dict[str, list[PackedWeights]] = {}
        self._floats: dict[str, Tensor] = {}  # on the meta device
        self._files: _Files | None = None

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if not self.pre_quantized and self.quantization_config.format is None:
            raise ValueError('PackdotConfig needs a format, such as "q4_k"')
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 or "disk" in places:
            raise ValueError(f"a packed model loads onto one device, not {sorted(places)}")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        if self.pre_quantized:
            return self._expect_markers(model, _Files(checkpoint_files, model))
        tied = [*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()]
        kept = [key.rpartition(".")[0] for key in tied]
        head, exact = model.get_output_embeddings(), set(model._keep_in_fp32_modules or ())
        for name, each in modules_of(model).items():
            if each is head or exact.intersection(name.split(".")):
                kept.append(name)
        config = self.quantization_config
        self._formats = choose_formats(model, config.format, config.skip, kept)

    def _expect_markers(self, model: Any, files: _Files) -> None:
        for name, layer in modules_of(model).items():
            if not (is_linear(layer) or is_embedding(layer) or is_mixture(layer)):
                continue
            # A marker may be there under a published name, and tied weights have only the marker.
            stored = is_stored(files, packed_prefix(name, layer))
            for own in weight_names(layer):
                if files.has_marker(key := joined(name, own)) or stored:
                    self._floats[key] = getattr(layer, own)
            # A GGUF file may have a bias for which the config has no setting.
            if is_linear(layer) and layer.bias is None and joined(name, "bias") in files:
                layer.bias = nn.Parameter(layer.weight.new_empty(layer.out_features))
        for key, weight in self._floats.items():
            set_parameter(model, key, weight.new_empty(1))
        for target, source in list(model.all_tied_weights_keys.items()):
            if (target in self._floats) != (source in self._floats):
                del model.all_tied_weights_keys[target]
        model._adjust_bias = lambda *_: None  # it would cut a tied head's bias to the marker's size
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, PACKED_KEYS}
        self._files = files

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        name, own = param_name.rpartition(".")[::2]
        return own in self._formats.get(name, ())

    def get_quantize_ops(self) -> _Pack:
        return _Pack(self)

    def pack(self, model: Any, key: str, weight: Tensor) -> Tensor:
        """Keeps the packed form for later, and returns the marker."""
        if not self.param_needs_quantization(model, key):
            return weight
        name, _, own = key.rpartition(".")
        layer, config = model.get_submodule(name), self.quantization_config
        if weight.shape != (shape := getattr(layer, own).shape):
            raise ValueError(f"{key} has the shape {list(weight.shape)}, not {list(shape)}")
        matrices, format = matrices_in(layer, weight), self._formats[name][own]
        if not config.force:
            check_trained_for(name, matrices, format)
        self._packed[key] = [quantized(each, format, config.group) for each in matrices]
        return weight.new_zeros(1)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._files is not None:
            self._load_stored(model, self._files)

        def make(name: str, layer: nn.Module) -> nn.Module:
            keys = {own: joined(name, own) for own in self._formats[name]}
            if lacking := [key for key in keys.values() if key not in self._packed]:
                raise ValueError(f"the checkpoint lacks {lacking[0]}")
            return stand_in(layer, {own: self._packed[key] for own, key in keys.items()})

        swap(model, dict.fromkeys(key.rpartition(".")[0] for key in self._packed), make)
        self._forget()
        self.attach(model)
        return model

    def _load_stored(self, model: Any, files: _Files) -> None:
        del model._adjust_bias
        # A marker tells the device and what is tied. Without memory, it gets the floats' shape.
        markers = {key: model.get_parameter(key) for key in self._floats}
        shaped = {
            id(marker): nn.Parameter(marker.to(floats.dtype).expand(floats.shape), False)
            for marker, floats in zip(markers.values(), self._floats.values(), strict=True)
        }
        for key, marker in markers.items():
            set_parameter(model, key, shaped[id(marker)])
        swap_stored(model, files)
        for key in markers:
            if not isinstance(model.get_submodule(key.rpartition(".")[0]), Marked):
                raise ValueError(f"the checkpoint lacks the packed weights of {key}")
        for name, each in model.named_modules():  # tied weights come once, under their first name
            if isinstance(each, PackedWeights):
                if f"{name}.header" not in files:
                    raise ValueError(f"the checkpoint lacks {name}.header")
                state = {key: files[f"{name}.{key}"] for key in KEYS if f"{name}.{key}" in files}
                try:
                    each.load_state_dict(state)
                except RuntimeError as error:
                    raise ValueError(f"{name}: {error}") from None

    def attach(self, model: Any) -> None:
        """Makes a model whose layers are packed fit to save."""
        model.hf_quantizer, model.config.quantization_config = self, self.quantization_config
        model._weight_conversions = []  # packed weights cannot go back to a published layout
        self.is_compileable = not any(isinstance(each, PackedMixture) for each in model.modules())
        for each in model.modules():
            if isinstance(each, PreTrainedModel):
                _keep_float_ties(each)
        if (scale := self.quantization_config.attention_scale) is not None:
            for name, each in model.named_modules():
                if name.endswith(".self_attn"):
                    each.scaling = scale

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Tied weights are stored once."""
        first = dict(model.named_modules())
        again = tuple(
            f"{name}."
            for name, each in modules_of(model).items()
            if isinstance(each, PackedWeights | JoinedWeights) and name not in first
        )
        state = model.state_dict()
        return {key: each for key, each in state.items() if not key.startswith(again)}, {}


def _keep_float_ties(model: Any) -> None:
    """`tie_weights` would fail on the others."""

    def is_float(key: str) -> bool:
        name, _, own = key.rpartition(".")
        layer = model.get_submodule(name)
        layer = getattr(layer, "base_layer", layer)
        return not (isinstance(layer, Marked) and own in layer.replaced)

    every = getattr(model, "all_tied_weights_keys", {})  # a model's own code may never set it
    ties = {a: b for a, b in every.items() if is_float(a) and is_float(b)}
    model._tied_weights_keys, model.all_tied_weights_keys = ties, dict(ties)


def set_parameter(model: nn.Module, key: str, tensor: Tensor) -> None:
    name, _, own = key.rpartition(".")
    parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
    setattr(model.get_submodule(name), own, parameter)


def adopt(model: Any, **settings: Any) -> None:
    """For a model that was packed outside `from_pretrained`, with these settings."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is None and any(isinstance(each, Marked) for each in model.modules()):
        own = getattr(model.config, "quantization_config", None)  # a part may share the config
        config = PackdotConfig.from_dict(own) if isinstance(own, dict) else own
        quantizer = PackdotQuantizer(config or PackdotConfig(**settings))
    if isinstance(quantizer, PackdotQuantizer):
        quantizer.attach(model)
