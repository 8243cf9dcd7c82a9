"""Where the rows of each of transformers' tensors lie in a GGUF file. It reads no tensor."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

Order = npt.NDArray[np.int64]


class Rows(NamedTuple):
    """Some rows of the file's tensors. A vector has a row for each element."""

    tensors: tuple[tuple[str, int], ...]
    """The name of each without its ".weight", and the number of its rows."""
    taken: Order
    """Counted through all those tensors."""
    columns: Order | None = None
    """For each of the file's columns, transformers' own."""

    @classmethod
    def of(cls, name: str, shape: Sequence[int]) -> Self:
        count = math.prod(shape[:-1]) if len(shape) > 1 else shape[0]
        return cls(((name, count),), np.arange(count))

    def take(self, order: Order | slice) -> Self:
        return self._replace(taken=self.taken[order])

    def split(self, *counts: int) -> list[Self]:
        """Into runs of these lengths, and the rest."""
        return [self._replace(taken=run) for run in np.split(self.taken, np.cumsum(counts))]


def _in_turns(groups: int, *parts: Rows) -> Rows:
    """Each part has that many groups of rows. This has the first group of each, and so on."""
    starts = np.cumsum([0, *(sum(count for _, count in part.tensors) for part in parts[:-1])])
    taken = [(part.taken + at).reshape(groups, -1) for part, at in zip(parts, starts, strict=True)]
    return Rows(sum((part.tensors for part in parts), ()), np.hstack(taken).ravel())


def _transposed(rows: int, cols: int, size: int = 1, count: int = 1) -> Order:
    """Of `count` tables whose cells have `size` elements, one column after another."""
    cells = np.arange(count * rows * cols * size).reshape(count, rows, cols, size)
    return cells.swapaxes(1, 2).ravel()


def _with_halves_apart(rows: Rows, head: int) -> Rows:
    """Where GGUF keeps RoPE's pairs side by side, transformers has them half a head apart."""
    return rows.take(_transposed(head // 2, 2, count=len(rows.taken) // head)) if head else rows


def _unfused(spec: Any, tensor: Any) -> Iterator[tuple[str, Rows]]:
    """Under the names of the tensor table, apart from what only some files fuse."""
    rows, role = Rows.of(tensor.name, tensor.shape), tensor.name.split(".", 2)[-1]
    layer = f"model.layers.{tensor.layer}."
    mixer = spec.layers[tensor.layer].mixer
    if role == "attn_qkv" and mixer.kind == "attention":
        q, k, v = rows.split(mixer.q_rows, mixer.kv_heads * mixer.head_size)
        head = mixer.head_size if spec.ropes[mixer.rope].adjacent else 0
        yield layer + "self_attn.q_proj", _with_halves_apart(q, head)
        yield layer + "self_attn.k_proj", _with_halves_apart(k, head)
        yield layer + "self_attn.v_proj", v
    elif role in ("attn_qkv_gate", "ssm_beta_alpha"):
        names = ("qkv", "z") if role == "attn_qkv_gate" else ("b", "a")
        last = mixer.heads * (mixer.head_size if role == "attn_qkv_gate" else 1)
        for name, part in zip(names, rows.split(len(rows.taken) - last), strict=True):
            yield f"{layer}linear_attn.in_proj_{name}", part
    elif role in ("hc_attn_down_inject", "hc_ffn_down_inject"):
        parent = f"{layer}{'attn' if 'attn' in role else 'mlp'}_hyper_connection."
        down, inject = rows.split(spec.stream_rank)
        yield parent + "input_mix_weight_down", down
        yield parent + "block_inject_weight", inject
    elif role in ("attn_k_b", "attn_v_b"):
        yield f"{tensor.hf_name}.{role}", rows
    else:
        yield tensor.hf_name, _with_halves_apart(rows, tensor.interleaved_head)


def _group_heads(places: dict[str, Rows], parent: str, own: Any) -> None:
    """transformers has the value heads of one key head together, where Qwen3.5's files tile."""
    repeats, keys = own.heads // own.key_heads, 2 * own.key_heads * own.head_size
    heads, values = (_transposed(repeats, own.key_heads, size) for size in (1, own.head_size))
    orders = {
        **dict.fromkeys(("in_proj_qkv", "conv1d"), np.concatenate([range(keys), keys + values])),
        **dict.fromkeys(("in_proj_b", "in_proj_a", "A_log", "dt_bias"), heads),
        "in_proj_z": values,
    }
    for name, order in orders.items():
        places[parent + name] = places[parent + name].take(order)
    places[parent + "out_proj"] = places[parent + "out_proj"]._replace(columns=values.argsort())


# What a module may hold in one tensor: its name, and those of its parts.
_FUSED = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "index_qk_proj": ("q_proj", "k_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "kv_b_proj": ("kv_b_proj.attn_k_b", "kv_b_proj.attn_v_b"),
}


def places_of(spec: Any, renames: Mapping[str, str], wanted: Container[str]) -> dict[str, Rows]:
    """By the names of the model's tensors, less any ".weight". Those are `wanted`.

    A mixture's gates and ups come by expert, with each one's gate and then its up.
    """
    places = {}
    for tensor in spec.tensors:
        for name, rows in _unfused(spec, tensor):
            for published, own in renames.items():
                name = name.replace(published, own)
            places[name] = rows

    for number, layer in enumerate(spec.layers):
        start, mixer = f"model.layers.{number}.", layer.mixer
        if mixer.kind == "delta_net" and mixer.tiled and 1 < mixer.key_heads < mixer.heads:
            _group_heads(places, start + "linear_attn.", mixer)

    for name in list(places):
        for fused, (first, second) in _FUSED.items():
            parent = name.removesuffix(first)
            if not name.endswith(f".{first}") or parent + fused not in wanted:
                continue
            layer = spec.layers[int(name.split(".")[2])]
            parts, groups = [places.pop(name), places.pop(parent + second)], 1
            if fused.startswith("in_proj"):
                groups = layer.mixer.key_heads
                if fused == "in_proj_qkvz":
                    keys = groups * layer.mixer.head_size
                    parts[:1] = parts[0].split(keys, keys)
            elif parent.endswith(".experts."):
                groups = layer.feed_forward.count
            places[parent + fused] = _in_turns(groups, *parts)
    return places
