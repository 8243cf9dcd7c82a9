"""All that depends on vLLM's version. No other file imports vLLM.

vLLM schedules, attends, samples and communicates. The model is packdot's own, so that norms, SwiGLU
and residuals fuse with the products, and ranks may have unequal shares.
"""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import vllm
from torch import Tensor, nn
from vllm import envs
from vllm.compilation.decorators import support_torch_compile
from vllm.distributed import (
    get_pp_group,
    get_tp_group,
    tensor_model_parallel_all_gather,
    tensor_model_parallel_all_reduce,
)
from vllm.distributed.utils import get_pp_indices
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader
from vllm.model_executor.models import ModelRegistry
from vllm.sequence import IntermediateTensors

from packdot._linear import Activations
from packdot.vllm._decoder import Collectives, Decoder
from packdot.vllm._folder import ARCHITECTURE, write_folder
from packdot.vllm._products import Place
from packdot.vllm._shards import Cutter, head_shares
from packdot.vllm._spec import open_model

TESTED = "0.26."
LOAD_FORMAT = "packdot"
STREAM = "hidden_states"
PRECISIONS: dict[str, Activations] = {"int8": "int8_allowed", "bf16": "fastest"}
# With any but its default, vLLM would ignore each of these, or change what the model cannot follow.
UNSUPPORTED = (
    "cpu_offload_gb",
    "decode_context_parallel_size",
    "disable_sliding_window",
    "enable_eplb",
    "enable_expert_parallel",
    "enable_lora",
    "enable_return_routed_experts",
    "enable_sleep_mode",
    "hf_config_path",
    "hf_overrides",
    "offload_group_size",
    "prefill_context_parallel_size",
    "quantization",
)


def _activations(additional_config: dict[str, Any]) -> Activations:
    name = additional_config.get("packdot_prompts", "int8")
    if name not in PRECISIONS:
        raise ValueError(f"packdot_prompts must be {' or '.join(PRECISIONS)}, not {name!r}")
    return PRECISIONS[name]


@support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": 0, "intermediate_tensors": 0, "inputs_embeds": 0}
)
class _Stage(nn.Module):
    """What vLLM compiles and captures."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        model, group, stages = vllm_config.model_config, get_tp_group(), get_pp_group()
        checkpoint, spec = open_model(model.model_weights)
        if model.max_model_len > spec.context:
            raise ValueError(f"--max-model-len must be at most the file's {spec.context}")
        cutter = Cutter(checkpoint, spec, group.rank_in_group, group.world_size)
        heads, kv_heads = head_shares(spec, cutter.rank, cutter.ranks)
        layers = range(*get_pp_indices(spec.layers, stages.rank_in_group, stages.world_size))
        if not layers:
            raise ValueError(f"{spec.layers} layers are too few for {stages.world_size} stages")
        attention = [
            Attention(
                len(heads),
                spec.head_size,
                spec.attention_scale,
                num_kv_heads=len(kv_heads),
                cache_config=vllm_config.cache_config,
                per_layer_sliding_window=spec.windows[layer],
                prefix=f"{prefix}.layers.{layer}.attn",
            )
            for layer in layers
        ]
        device = torch.empty(0).device  # vLLM has made this rank's the default
        place = Place(device, model.dtype, _activations(vllm_config.additional_config))
        both = Collectives(tensor_model_parallel_all_reduce, tensor_model_parallel_all_gather)
        self.decoder = Decoder(cutter, place, layers, attention, both, model.max_model_len)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None,
        inputs_embeds: Tensor | None,
    ) -> Tensor | IntermediateTensors:
        if not self.decoder.first:
            assert intermediate_tensors is not None
            x = intermediate_tensors[STREAM]
        else:
            x = self.decoder.embed(input_ids) if inputs_embeds is None else inputs_embeds
        x = self.decoder(x, positions)
        return x if self.decoder.last else IntermediateTensors({STREAM: x})


class PackdotForCausalLM(nn.Module):
    """Any model of the plugin. It reads its share of the file as it is made."""

    supports_pp = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.config = vllm_config.model_config.hf_config
        self.model = _Stage(vllm_config=vllm_config, prefix=f"{prefix}.model".lstrip("."))

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.decoder.embed(input_ids).to(self.model.decoder.dtype)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.model.decoder.logits(hidden_states)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        shape = batch_size, self.config.hidden_size
        return IntermediateTensors({STREAM: torch.zeros(shape, dtype=torch.float32, device=device)})

    def load_weights(self, weights: object) -> None:
        raise NotImplementedError("packdot's models cannot load other weights")


class _Loader(BaseModelLoader):
    """Keeps vLLM from looking for weights in the folder."""

    def download_model(self, model_config: Any) -> None:
        """The file is local."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        """The model has read them."""


def _check_arguments(arguments: Any) -> None:
    for name in UNSUPPORTED:
        value = getattr(arguments, name)
        if value and value != getattr(EngineArgs, name, None):
            raise ValueError(f"packdot's plugin does not support --{name.replace('_', '-')}")
    if arguments.runner not in ("auto", "generate") or arguments.convert not in ("auto", "none"):
        raise ValueError("packdot's plugin only generates: leave out --runner and --convert")
    drafts = (arguments.speculative_config or {}).get("method", arguments.spec_method)
    if (arguments.speculative_config or arguments.spec_model or drafts) and drafts != "ngram":
        raise ValueError("packdot's plugin supports only the speculative method ngram")
    if getattr(arguments.compilation_config.pass_config, "enable_sp", False):
        raise ValueError("packdot's plugin does not support sequence parallelism (enable_sp)")
    _activations(arguments.additional_config)


def _take_gguf(arguments: Any) -> None:
    """Points vLLM at a folder that describes the file, and the model at the file itself."""
    name = os.fspath(arguments.model)
    if not name.lower().endswith(".gguf") or arguments.load_format not in ("auto", LOAD_FORMAT):
        return
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        return
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    if not vllm.__version__.startswith(TESTED):
        warnings.warn(
            f"packdot's plugin is made for vLLM {TESTED}x, not {vllm.__version__}", stacklevel=3
        )
    _check_arguments(arguments)
    if arguments.tokenizer == arguments.model:
        arguments.tokenizer = None
    converts = arguments.tokenizer is None and not arguments.skip_tokenizer_init
    folder = write_folder(path, Path(envs.VLLM_CACHE_ROOT) / "packdot", tokenizer=converts)
    arguments.served_model_name = arguments.served_model_name or name
    arguments.model, arguments.model_weights = str(folder), str(path)
    arguments.load_format = LOAD_FORMAT


def _taking_gguf(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(arguments: Any, *more: Any, **keywords: Any) -> Any:
        _take_gguf(arguments)
        return method(arguments, *more, **keywords)

    return wrapper


@functools.cache
def install() -> None:
    ModelRegistry.register_model(ARCHITECTURE, PackdotForCausalLM)
    register_model_loader(LOAD_FORMAT)(_Loader)
    # vLLM has no hook that comes before it reads a model's name as that of a folder.
    for name in ("create_engine_config", "create_model_config"):
        setattr(EngineArgs, name, _taking_gguf(getattr(EngineArgs, name)))
