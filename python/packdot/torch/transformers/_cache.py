"""A transformers cache on compressed pages, and the attention function that reads it.

transformers gives the cache a layer's new keys and values, and hands what it returns to the
attention function. So the cache returns them unstored, and the attention function does both jobs.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from packdot import Error, KvCache, KvOptions
from packdot._arrays import device_of
from packdot._cache import options_by_layer
from packdot.torch._joined import dequantized
from packdot.torch._modules import PackedLinear
from packdot.torch.transformers._masks import as_bits, chosen_keys, pass_on_padding, with_sinks

IMPLEMENTATION = "packdot"
USUAL_CONTEXT = 32768
BOUNDED = {"sliding_attention", "linear_attention"}
"""Layers whose memory does not grow with the context. They keep transformers' own cache."""


class _NewTokens(NamedTuple):
    layer: "_Layer"
    states: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """With the cached tokens, which a model with an index asks for."""
        batch, heads, tokens, size = self.states.shape
        return batch, heads, self.layer.columns + tokens, size


class _Padding:
    """Which of a pass's tokens are real. The layers share it, since finding out waits for a GPU."""

    def __init__(self) -> None:
        self._mask: Tensor | None = None
        self.rows: Tensor | None = None
        self.counts: list[int] = []
        self.columns = 0  # up to the last that has padding

    def read(self, mask: Tensor | None, tokens: int, lengths: list[int]) -> None:
        if mask is None:
            self._mask, self.rows, self.counts = None, None, [tokens] * len(lengths)
        if mask is None or mask is self._mask:
            return
        if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1:
            raise ValueError("PackedCache takes only a two-dimensional attention_mask")
        seen = mask[:, 0].expand(len(lengths), -1, -1)
        real = seen[:, :, -tokens:].diagonal(dim1=1, dim2=2)
        expected = torch.tensor(lengths, device=mask.device)[:, None] + real.cumsum(1)
        if (real & (seen.sum(2) != expected)).any():
            raise ValueError(
                "PackedCache takes only a causal mask, with padding that never changes"
            )
        self._mask, self.counts = mask, real.sum(1).tolist()
        self.rows = None
        if min(self.counts) < tokens:
            self.rows = real.flatten().nonzero()[:, 0]
            self.columns = int((~real).nonzero()[:, 1].max()) + 1


def _passes(counts: list[int], most: int) -> Iterator[tuple[slice, list[int]]]:
    """Cuts the tokens of all sequences into runs, each with its count for every sequence."""
    ends = list(itertools.accumulate(counts))
    for first in range(0, ends[-1], most):
        overlaps = (
            min(end, first + most) - max(end - n, first)
            for end, n in zip(ends, counts, strict=True)
        )
        yield slice(first, first + most), [max(overlap, 0) for overlap in overlaps]


class _Layer(DynamicLayer):
    """Each has a KvCache of its own, and so can take a long prompt in several passes.

    With one for all layers, the whole prompt would have to stay f16 until the last had seen it.
    Where an index picks keys for each KV head, each of those has one.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    is_last = False

    def __init__(
        self, *, kv: KvOptions, context: int, batch_tokens: int, padding: _Padding
    ) -> None:
        super().__init__()
        self.kv, self.context, self.batch_tokens, self.padding = kv, context, batch_tokens, padding
        _Layer.reset(self)

    def reset(self) -> None:
        self.pages: list[KvCache] = []
        self.columns = 0  # as transformers counts, with the padding
        self.padded_columns = 0  # up to the last that has padding

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pages wait for `attend`, since only the queries show how many heads there are."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[_NewTokens, _NewTokens]:
        return _NewTokens(self, key_states), _NewTokens(self, value_states)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float | None,
        sinks: Tensor | None = None,
        chosen: Tensor | None = None,
    ) -> Tensor:
        """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size].

        `chosen` takes the place of the mask. It counts padding, which is then cached too.
        """
        batch, heads, tokens, size = q.shape
        groups = 1 if chosen is None else chosen.shape[1]
        while len(self.pages) < groups:
            self.pages.append(
                KvCache(
                    layers=1,
                    heads=heads // groups,
                    kv_heads=k.shape[1] // groups,
                    head_size=size,
                    context=self.context,
                    sequences=batch,
                    batch_tokens=self.batch_tokens,
                    kv=self.kv,
                    device=device_of("query", q),
                )
            )
        lengths = self.pages[0].lengths
        if batch != len(lengths):
            raise ValueError(f"the cache holds {len(lengths)} sequences, not {batch}")
        self.padding.read(mask if chosen is None else None, tokens, lengths)
        rows, counts = self.padding.rows, self.padding.counts
        if (longest := max(map(sum, zip(lengths, counts, strict=True)))) > self.context:
            raise ValueError(
                f"{longest} tokens do not fit in the cache's context of {self.context}"
            )

        flat = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
        q, k, v = (each.contiguous() if rows is None else each[rows] for each in flat)
        y = torch.empty_like(q)
        sinks = None if sinks is None else sinks.detach().float()
        for group, pages in enumerate(self.pages):
            own_q, own_k, own_v, own_y = (each.chunk(groups, 1)[group] for each in (q, k, v, y))
            seen = None if chosen is None else chosen[:, group].flatten(0, 1)
            for run, counts_in_run in _passes(counts, self.batch_tokens):
                pages.advance(counts_in_run)
                bits = None if seen is None else as_bits(seen[run], self.context)
                own = own_q[run], own_k[run], own_v[run]
                pages.attend(0, *own, scale=scale, sinks=sinks, mask=bits, out=own_y[run])
        # NaN in any layer reaches the last, so a pass waits for a GPU only once.
        if self.is_last and not y.isfinite().all():
            raise Error(
                "attention is not finite: PackedCache holds no key or value beyond the range of f16"
            )
        if rows is not None:
            y = y.new_zeros(batch * tokens, heads, size).index_copy_(0, rows, y)
            self.padded_columns = self.columns + self.padding.columns
        self.columns += tokens
        return y.view(batch, tokens, heads, size)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.columns

    def get_max_length(self) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for pages in self.pages:
            pages.reorder(beam_idx.tolist())

    def crop(self, tokens_to_remove: int) -> None:
        """Takes the negative of a count."""
        if not self.padded_columns <= self.columns + tokens_to_remove <= self.columns:
            raise ValueError(
                f"PackedCache cannot crop by {tokens_to_remove}: only its last unpadded tokens go"
            )
        for pages in self.pages:
            for sequence, length in enumerate(pages.lengths):
                pages.truncate(sequence, length + tokens_to_remove)
        self.columns += tokens_to_remove


def _with_index(usual: Any) -> type[_Layer]:
    """transformers' own layer still keeps the index's keys, and passes all else on."""
    return type("_IndexedLayer", (type(usual), _Layer), {})


def _expand_kv(module: Any, latent: Any, turned: Any) -> Any:
    """In the place of the method that makes each head's keys and values from the latents."""
    if isinstance(latent, _NewTokens):
        return latent, turned
    return type(module).expand_kv(module, latent, turned)


def _attend_to_latents(
    module: Any, q: Tensor, latent: _NewTokens, turned: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """What would expand the latents multiplies the queries and the results instead."""
    up = module.kv_b_proj
    if type(up) not in (torch.nn.Linear, PackedLinear) or up.bias is not None:
        raise ValueError("PackedCache does not support an adapter or a bias on kv_b_proj")
    weight = dequantized(up.packed) if isinstance(up, PackedLinear) else up.weight
    plain, rank = q.shape[-1] - turned.shape[-1], latent.states.shape[-1]
    to_keys, to_values = weight.unflatten(0, (q.shape[1], -1)).tensor_split([plain], 1)
    q = torch.cat([q[..., :plain] @ to_keys, q[..., plain:]], -1)
    both = torch.cat([latent.states, turned], -1)
    y = latent.layer.attend(q, both, both, mask, scale)
    return torch.einsum("bthr,hvr->bthv", y[..., :rank], to_values)


@torch.compiler.disable
def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | _NewTokens,
    value: Tensor | _NewTokens,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None:  # SDPA would ignore it
        raise ValueError("PackedCache does not support attention with softcap")
    sinks, chosen = options.get("s_aux"), chosen_keys(module, key.shape[2], options)
    if not isinstance(key, _NewTokens):
        if chosen is not None:
            attention_mask = chosen.repeat_interleave(query.shape[1] // chosen.shape[1], 1)
        if sinks is not None:
            key, value, attention_mask = with_sinks(query, key, value, attention_mask, sinks)
        plain = {name: options.get(name) for name in ("scaling", "is_causal")}
        plain["dropout"] = options.get("dropout", 0.0)
        own = options if sinks is None and chosen is None else plain
        return sdpa_attention_forward(module, query, key, value, attention_mask, **own)
    for name in ("dropout", "sliding_window"):
        if options.get(name):
            raise ValueError(f"PackedCache does not support attention with {name}")
    if query.requires_grad:
        raise RuntimeError("PackedCache has no gradient: call the model under torch.no_grad()")
    scale = options.get("scaling")
    if hasattr(module, "expand_kv"):
        scale = scale or query.shape[-1] ** -0.5
        return _attend_to_latents(module, query, key, value.states, attention_mask, scale), None
    return key.layer.attend(
        query, key.states, value.states, attention_mask, scale, sinks, chosen
    ), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)


def _layer_types(model: Any, config: Any) -> list[str]:
    """Refuses a model whose attention the pages cannot serve."""
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    types = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    latent = getattr(config, "kv_lora_rank", None)
    known = {"full_attention", *(() if latent else ("indexed_attention",))}
    if others := set(types) - BOUNDED - known:
        raise ValueError(f"PackedCache does not support layers of {', '.join(sorted(others))}")
    if getattr(config, "attn_logit_softcapping", None):
        raise ValueError("PackedCache does not support attn_logit_softcapping")
    if latent and not any(hasattr(each, "expand_kv") for each in model.modules()):
        raise ValueError(
            f"PackedCache does not support the latent attention of {config.model_type}"
        )
    return types


class PackedCache(transformers.Cache):
    """Keeps a model's keys and values on compressed pages, which attention reads as they are.

    Pass it to `generate` as `cache`. It serves padded batches, beam search and assisted decoding.
    Layers with a sliding window or DeltaNet keep transformers' own floats, which do not grow, as do
    those whose keys later layers read.

    Args:
        model: Gets the attention function "packdot", which is SDPA for every other cache.
        kv: "compact", "f16", a page format, or KvOptions.
        context: The most tokens in a sequence. The default is as trained, up to 32768.
        batch_tokens: A prompt is compressed this many tokens at a time.
    """

    def __init__(
        self,
        model: Any,
        kv: KvOptions | str = "compact",
        *,
        context: int | None = None,
        batch_tokens: int = 512,
    ) -> None:
        config = self._config = model.config.get_text_config(decoder=True)
        own = options_by_layer(kv, config.num_hidden_layers)
        types = _layer_types(model, config)
        model.set_attn_implementation(IMPLEMENTATION)
        if config._attn_implementation != IMPLEMENTATION:
            raise ValueError(f"{type(model).__name__} cannot change its attention function")
        for each in model.modules():
            if hasattr(each, "expand_kv"):
                each.expand_kv = functools.partial(_expand_kv, each)
            if hasattr(getattr(each, "indexer", None), "block_size"):
                pass_on_padding(each)
        context = context or min(config.max_position_embeddings, USUAL_CONTEXT)
        padding = _Padding()
        layers = DynamicCache(config=config).layers
        sharing = getattr(config, "kv_sharing_modes", None) or ()
        paged = [
            number
            for number, kind in enumerate(types)
            if kind not in BOUNDED and not ("reuse" in sharing and sharing[number])
        ]
        for number in paged:
            indexed = types[number] == "indexed_attention"
            kind = _with_index(layers[number]) if indexed else _Layer
            layers[number] = kind(
                kv=own[number], context=context, batch_tokens=batch_tokens, padding=padding
            )
            layers[number].is_last = number == paged[-1]
        super().__init__(layers=layers)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if (name := self._config._attn_implementation) != IMPLEMENTATION:
            raise ValueError(f"PackedCache needs the attention function that it set, not {name}")
        return super().update(*args, **kwargs)

    @property
    def nbytes(self) -> int:
        """What the pages hold now."""
        pages = (layer.pages for layer in self.layers if isinstance(layer, _Layer))
        return sum(each.nbytes for each in itertools.chain.from_iterable(pages))
